"""One command line, split into the command's own arguments and config overrides."""

import argparse
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from clipft.config.convert import walk
from clipft.config.schema import Config

if TYPE_CHECKING:
    from clipft.config.compose import Overrides

CKPT_HELP = "A run, a checkpoint or an export. Without it, the model of `model=…`, or else the newest run."

T = TypeVar("T")


class Call:
    """Hydra is imported on first use, so that `--help` and `doctor` work without it."""

    def __init__(self, options: argparse.Namespace, arguments: type | None, stdout: TextIO) -> None:
        self.options = options
        self.json: bool = getattr(options, "json", False)
        self.own_keys = [name for name, _, _ in walk(arguments)] if arguments else []
        self._stdout = stdout

    def arguments(self, schema: type[T]) -> T:
        from clipft.config.compose import take_arguments

        return take_arguments(schema, self.options.words)[0]

    def overrides(self) -> "Overrides":
        from clipft.config.compose import Overrides

        words = [word for word in self.options.words if word.partition("=")[0] not in self.own_keys]
        return Overrides.parse(words, config_dir=self.options.config_dir)

    def config(self) -> Config:
        from clipft.checkpoint.resolve import new_config

        return new_config(self.overrides())

    def emit(self, value: Any) -> None:
        print(json.dumps(value, indent=2, allow_nan=False), file=self._stdout, flush=True)

    def emit_each(self, values: Iterable[Any]) -> None:
        """A JSON list that is never in memory whole."""
        before = "["
        for value in values:
            print(before, json.dumps(value, allow_nan=False), sep="\n  ", end="", file=self._stdout)
            before = ","
        print("[]" if before == "[" else "\n]", file=self._stdout, flush=True)
