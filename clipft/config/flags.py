"""For people who come from other trainers: the key that takes the place of a flag."""

from collections.abc import Sequence

from clipft.config.convert import OTHER_NAMES, unknown_key, walk
from clipft.config.schema import Config
from clipft.errors import ConfigError, did_you_mean


def unknown_flags(
    words: Sequence[str], unknown: Sequence[str], own_keys: Sequence[str], flags: Sequence[str]
) -> ConfigError:
    keys, lines = [*own_keys, *(name for name, _, _ in walk(Config))], []
    for word in (word for word in unknown if word.startswith("-")):
        flag, _, value = word.partition("=")
        following = [*words, "-"][words.index(word) + 1]
        value = value or ("" if following.startswith("-") or "=" in following else following)
        name = flag.lstrip("-").replace("-", "_")
        alike = [key for key in keys if name in (key, key.rpartition(".")[2])]
        key = name if name in own_keys else OTHER_NAMES.get(name) or next(iter(alike), None)
        if key is None:
            hint = did_you_mean(flag, flags, 0.8) or str(unknown_key(name, keys)).partition("'.")[2]
            lines.append(f"{flag} is not a flag.{hint}")
        elif " " in key:
            lines.append(f"{flag} is not a flag. {key}")
        else:
            shown = "…" if "://" in value or not value else value
            lines.append(f"{flag} is not a flag. Write {key if '=' in key else f'{key}={shown}'}")
    return ConfigError("\n".join([*lines, "clipft takes its settings as key=value."]))
