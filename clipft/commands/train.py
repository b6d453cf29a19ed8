"""Fine-tune a model.

  clipft train model=tiny data=demo
  clipft train model=siglip-b-16 data=table data.train=captions.csv data.val_fraction=0.1 train.batch_size=128

Groups: model, data, precision, memory, tune, optim, parallel, experiment. `--cfg job` shows every key.
"""

import argparse
from dataclasses import replace
from pathlib import Path

from clipft.commands.call import Call
from clipft.config.schema import Config, RunConfig
from clipft.errors import ClipftError, Interrupted
from clipft.reporting import console


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cfg", choices=["job"], help="print the resolved config and stop")
    parser.add_argument(
        "--multirun", "-m", action="store_true", help="one run for each combination of key=a,b"
    )


def run(call: Call) -> None:
    import yaml

    from clipft.checkpoint.resolve import new_config
    from clipft.config.checks import refuse_idle
    from clipft.config.compose import Overrides, sweep
    from clipft.config.saved import to_saved
    from clipft.run.request import Request
    from clipft.run.start import start

    words = sweep(call.options.words) if call.options.multirun else [call.options.words]
    configs = [new_config(Overrides.parse(each, call.options.config_dir)) for each in words]
    refuse_idle(configs)
    if call.options.cfg:
        plain = [to_saved(config)[0] for config in configs]
        print(yaml.safe_dump_all(plain, sort_keys=False, allow_unicode=True), end="")
    elif call.options.multirun:
        _train_each(configs, words)
    else:
        start(Request(configs[0]))


def _train_each(configs: list[Config], words: list[list[str]]) -> None:
    """A run that fails does not stop the others; its error ends the command."""
    from clipft.run.request import Request
    from clipft.run.start import start
    from clipft.util.locations import redact

    failures = []
    shared = set.intersection(*map(set, words))
    for number, (config, own) in enumerate(zip(configs, words, strict=True)):
        swept = (word.partition("=") for word in own if word not in shared)
        console.say(
            f"Run {number + 1} of {len(configs)}: "
            f"{' '.join(key + '=' + redact(value) for key, _, value in swept)}"
        )
        if [other.run.dir for other in configs].count(config.run.dir) > 1 and config.run.dir:
            config = replace(config, run=RunConfig(str(Path(config.run.dir) / str(number))))
        try:
            start(Request(config))
        except Interrupted:
            raise
        except ClipftError as error:
            console.fail(str(error))
            failures.append(error)
    if failures:
        raise type(failures[0])(f"{len(failures)} of {len(configs)} runs failed; their messages are above.")
