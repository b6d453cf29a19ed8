"""Start a request in this process, or in `parallel.procs` new ones. Their parent imports no torch."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from clipft.checkpoint.bucket import Bucket
from clipft.checkpoint.mirror import Mirror
from clipft.parallel.job import Job, run_ranks
from clipft.reporting import console
from clipft.run.request import Request

if TYPE_CHECKING:
    from clipft.run.launch import Launch

Work = Callable[["Launch"], dict[str, Any]]


def start(request: Request, work: Work | None = None) -> dict[str, Any]:
    """Each rank does the `work`, which by default is to train. Returns what `summary.json` holds."""
    if request.has_ended and request.origin and (run := request.origin.run):
        steps, is_early = run.summary["steps"], run.summary["status"] == "stopped_early"
        longer = "eval.patience=null" if is_early else f"train.steps={2 * steps}"
        console.say(
            f"This run has already finished, at step {steps}; its model is in {run.path / 'model'}.\n"
            f"To extend it: clipft resume ckpt={run.path} {longer}   (or a higher train.epochs)"
        )
        if bucket := Bucket.of(run):  # its last upload may have failed
            with run.locked(), Mirror(run, bucket, request.config.checkpoint.keep, is_resumed=True):
                pass
        return run.summary
    procs = request.config.parallel.procs
    if procs > 1 and Job.from_environment().world == 1:
        return run_ranks(procs, partial(_on_one_rank, request, work))
    return _on_one_rank(request, work)


def _on_one_rank(request: Request, work: Work | None) -> dict[str, Any]:
    from clipft.run.launch import launched
    from clipft.run.loaded import train

    with launched(request) as launch:
        return (work or train)(launch)
