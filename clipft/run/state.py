"""The state that a launch starts from, and the reasons for which a checkpoint cannot be continued."""

from dataclasses import replace

from clipft.checkpoint.state import RunState
from clipft.config.saved import to_saved
from clipft.data.datasets import Datasets
from clipft.errors import ConfigError, DataError
from clipft.optim.schedule import total_steps, warmup_steps
from clipft.reporting import console
from clipft.run.request import Request


def starting_state(request: Request, datasets: Datasets, precision: str) -> RunState:
    config, train, val = request.config, datasets.train, datasets.val
    total, (plain, withheld) = total_steps(config.train, train.size), to_saved(config)
    if request.checkpoint:
        state = request.checkpoint.state
    else:
        state = RunState(
            plain, withheld, train.fingerprint, precision, warmup_steps(config.optim, total), total
        )
    if state.data_fingerprint != train.fingerprint:
        raise DataError(
            "The training data is not what this run was trained on: samples, captions or their order differ, "
            "so the run cannot continue exactly.\n"
            "Name the original data with data.train=…, or start a new run."
        )
    if val and state.validation_fingerprint not in ("", val.fingerprint):
        raise DataError(
            "The validation data is not what this run was scored on, so its scores could not be compared.\n"
            "Name the original with data.val=…, or none with data.val=[]. `clipft eval` scores on any data."
        )
    if total < state.step:
        raise ConfigError(
            f"This run is at step {state.step}, past the {total} asked for. "
            "Raise train.steps or train.epochs."
        )
    if precision != state.precision:
        console.warn(f"The run was in {state.precision}, and goes on in {precision}.")
    return replace(
        state,
        config=plain,
        withheld=withheld,
        total_steps=total,
        precision=precision,
        validation_fingerprint=val.fingerprint if val else state.validation_fingerprint,
    )
