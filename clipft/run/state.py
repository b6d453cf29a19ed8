"""The state that a launch starts from, and the reasons for which a checkpoint cannot be continued."""

from dataclasses import asdict, replace

from clipft.checkpoint.format import RunState
from clipft.config.saved import to_saved
from clipft.config.schema import DataConfig
from clipft.data.datasets import Datasets
from clipft.data.stream.order import Dataset
from clipft.errors import ConfigError, DataError
from clipft.memory.launch_plan import planned_for
from clipft.memory.workload import Plan
from clipft.models.encoder import Encoder
from clipft.models.precision import choose_precision
from clipft.models.stored import StoredModel
from clipft.optim.schedule import total_steps, warmup_steps
from clipft.reporting import console
from clipft.run.launch import Launch


def starting_state(launch: Launch, data: Datasets) -> RunState:
    config, train, val = launch.config, data.train, data.val
    precision = choose_precision(config.precision, launch.device).name
    total, (plain, withheld) = total_steps(config.train, train.size), to_saved(config)
    if launch.checkpoint:
        state = launch.checkpoint.state
    else:
        state = RunState(
            plain, withheld, train.fingerprint, precision, warmup_steps(config.optim, total), total
        )
    if state.data_fingerprint != train.fingerprint:
        state = _on_changed_training_data(state, train, config.data)
        total = total if config.train.steps else max(total, state.step)
    if val and state.validation_fingerprint not in ("", val.fingerprint):
        if state.validation_fingerprint != data.validation.fingerprint:  # else only copies have been left out
            _refuse_changed_validation_data(state, config.data)
        state = replace(state, evaluations=[])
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
        catalog=data.catalog.stored(),
        total_steps=total,
        precision=precision,
        validation_fingerprint=val.fingerprint if val else state.validation_fingerprint,
    )


def with_plan(state: RunState, launch: Launch, stored: StoredModel, encoder: Encoder, plan: Plan) -> RunState:
    """A new run also notes what it needs of the base model."""
    state = replace(state, plan=asdict(plan), planned_for=planned_for(launch.group, launch.device))
    if launch.checkpoint:
        if stored.blend != 1:
            stored.base()  # refuses another base now, and not when the run ends
        return state
    whole = stored.digest_of_base() if launch.config.model.pretrained else ""
    state = replace(state, initial_log_scale=encoder.initial_log_scale, base_digest=whole)
    return replace(state, leaves_out_frozen=stored.source.has_stored_base)


def _on_changed_training_data(state: RunState, train: Dataset, data: DataConfig) -> RunState:
    if not data.allow_changes:
        raise DataError(
            "The training data is not what this run was trained on: samples, captions or their order differ, "
            f"so the run cannot continue exactly.{_about_corrections(state, data)}\n"
            "If you have mended the data, go on with data.allow_changes=true. If it has moved, name it with "
            "data.train=…. If its text is not UTF-8, name the encoding with data.encoding=…."
        )
    console.warn(
        f"The training data has changed. The weights, the optimizer and the schedule go on from step "
        f"{state.step}, but the run is no longer exact: the order is new, so this epoch repeats some samples "
        "and misses others. A length in epochs follows the new size."
    )
    is_past_the_end = train.size is not None and state.sample >= train.size
    position = {"epoch": state.epoch + 1, "sample": 0} if is_past_the_end else {}
    return replace(state, data_fingerprint=train.fingerprint, **position)  # type: ignore[arg-type]


def _refuse_changed_validation_data(state: RunState, data: DataConfig) -> None:
    if not data.allow_changes:
        raise DataError(
            "The validation data is not what this run was scored on, so its scores could not be compared."
            f"{_about_corrections(state, data)}\n"
            "Name the original with data.val=…, or none with data.val=[], or go on with "
            "data.allow_changes=true. `clipft eval` scores on any data."
        )
    console.warn("The validation data has changed, so the scores so far no longer count.")


def _about_corrections(state: RunState, data: DataConfig) -> str:
    if not (data.corrections or state.config["data"].get("corrections")):
        return ""
    return " If its corrections have changed, name the file as it was with data.corrections=…."
