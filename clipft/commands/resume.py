"""Continue a run exactly where its checkpoint left it.

  clipft resume ckpt=latest
  clipft resume ckpt=/read-only/run run.dir=runs/again train.epochs=5

Workers, memory settings, the device, the data's location and the run's length may change.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clipft.commands.call import Call
from clipft.config.schema import key

if TYPE_CHECKING:
    from clipft.config.compose import Overrides


@dataclass(frozen=True)
class Arguments:
    ckpt: str = key(
        "latest",
        "`latest` or `best` (of `run.dir`, else of the newest run under ./runs), "
        "a run folder or a checkpoint, here or in a bucket.",
    )


def run(call: Call) -> None:
    resume(call.arguments(Arguments).ckpt, call.overrides())


def resume(ckpt: str, overrides: "Overrides") -> dict[str, Any]:
    from clipft.fitting import start
    from clipft.run.request import for_resume

    return start.resume(for_resume(ckpt, overrides), overrides)
