"""Continue a run exactly where its checkpoint left it.

  clipft resume ckpt=latest
  clipft resume ckpt=/read-only/run run.dir=runs/again train.epochs=5

Workers, memory settings, the device, the data's location and the run's length may change.
"""

from dataclasses import dataclass

from clipft.commands.call import Call
from clipft.config.schema import key


@dataclass(frozen=True)
class Arguments:
    ckpt: str = key(
        "latest",
        "`latest` or `best` (of `run.dir`, else of the newest run under ./runs), "
        "a run folder or a checkpoint, here or in a bucket.",
    )


def run(call: Call) -> None:
    from clipft.run.request import for_resume
    from clipft.run.start import start

    start(for_resume(call.arguments(Arguments).ckpt, call.overrides()))
