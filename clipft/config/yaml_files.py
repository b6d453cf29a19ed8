"""Read YAML files that may come from someone else."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from clipft.errors import ConfigError
from clipft.util.units import MIB

_MOST_BYTES, _MOST_VALUES = MIB, 100_000


class TextLoader(yaml.SafeLoader):
    """Leaves values as text, as on the command line. YAML would make 690 of `11:30`, and false of `no`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        names = Counter(key.value for key, _ in node.value if key.tag == self.DEFAULT_SCALAR_TAG)
        if twice := [name for name in names if names[name] > 1]:
            raise yaml.MarkedYAMLError(
                problem=f"found duplicate key {twice[0]}", problem_mark=node.start_mark
            )
        return super().construct_mapping(node, deep)


def _as_text(loader: TextLoader, node: Any) -> str:
    return str(loader.construct_scalar(node))


for _tag in ("bool", "int", "float", "timestamp"):
    TextLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", _as_text)


def read_yaml(path: Path, loader: Any = yaml.SafeLoader) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise ConfigError(f"{path} is past the limit of {_MOST_BYTES:,} bytes.")
        settings = yaml.load(text := path.read_text("utf-8-sig"), loader)
        # A few lines of aliases can stand for billions of values.
        if any(itertools.islice(leaves(settings), _MOST_VALUES, None)):
            raise ConfigError(f"{path} is past the limit of {_MOST_VALUES:,} values.")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except yaml.YAMLError as error:
        hint = "\nIt has no-break spaces, which YAML does not take for spaces." if "\xa0" in text else ""
        raise ConfigError(f"{path} is not valid YAML: {error}{hint}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} holds no settings. Write each as `key: value`, with the space.")
    return settings


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value with its dotted key, which the items of a list share."""
    if isinstance(tree, dict) and tree:
        for name, value in tree.items():
            yield from leaves(value, f"{key}.{name}".lstrip("."))
    elif isinstance(tree, list | tuple) and tree:
        for item in tree:
            yield from leaves(item, key)
    else:
        yield key, tree
