"""Write a model for other tools, and check that they compute the same embeddings from it.

clipft export ckpt=runs/shop format=transformers out=my-clip
clipft export ckpt=latest format=onnx alpha=0.5 out=blended
clipft export ckpt=runs/shop format=onnx quantize=int8 towers=image out=small
clipft export model=siglip-b-16 format=open_clip out=siglip
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from clipft.checkpoint.format import RunState
from clipft.commands.call import CKPT_HELP, Call
from clipft.config.schema import REQUIRED, key
from clipft.errors import ConfigError
from clipft.reporting import console
from clipft.util import files

if TYPE_CHECKING:
    from clipft.config.compose import Overrides
    from clipft.inference.open_model import OpenModel


@dataclass(frozen=True)
class Arguments:
    out: str = key(REQUIRED, "A new or empty folder.")
    ckpt: str | None = key(None, CKPT_HELP)
    format: Literal["open_clip", "transformers", "sentence-transformers", "onnx", "peft"] | None = key(
        None,
        "open_clip, transformers, sentence-transformers, onnx, or peft for the adapter of a LoRA run. "
        "The default is the base model's own format.",
    )
    quantize: Literal["int8"] | None = key(
        None, "With `int8`, an ONNX picture tower is made small and fast, and scored on the validation data."
    )
    towers: Literal["both", "image"] = key(
        "both", "With `image`, an ONNX classifier is written without the text tower and the tokenizer."
    )
    alpha: float = key(
        1.0, "Blend with the base weights: 0 is the base, 1 the fine-tune.", at_least=0, at_most=1
    )
    push: str | None = key(None, "Also upload it to this repository of the Hugging Face Hub: OWNER/NAME.")
    private: bool = key(True, "With `false`, the repository that `push` creates is public.")


def run(call: Call) -> None:
    export(call.arguments(Arguments), call.overrides())


def export(arguments: Arguments, overrides: "Overrides") -> Path:
    if "://" in arguments.out:
        raise ConfigError("out must be a folder on this machine, and not an address.")
    if not (arguments.private or arguments.push):
        raise ConfigError("private=false has no effect without push=OWNER/NAME.")
    if arguments.quantize and arguments.format != "onnx":
        raise ConfigError("quantize=int8 needs format=onnx.")
    if arguments.towers == "image" and arguments.format != "onnx":
        raise ConfigError("towers=image needs format=onnx. The other formats load only with both towers.")

    from clipft.exporting import push
    from clipft.exporting.export import write_export
    from clipft.exporting.exported_model import ExportedModel
    from clipft.inference.open_model import open_model
    from clipft.memory.inference import has_room_to_check
    from clipft.run import shipping
    from clipft.run.data import open_scored

    model = open_model(arguments.ckpt, overrides, with_base=True, reads_data=bool(arguments.quantize))
    config = model.config
    if arguments.alpha != 1 and not model.checkpoint:
        raise ConfigError("alpha blends a checkpoint with its base model. Add ckpt=….")
    out, format = Path(arguments.out).expanduser().resolve(), arguments.format or config.model.backend
    files.refuse_unless_empty(out)
    if arguments.push:
        push.check_target(arguments.push)
    classifier = model.classifier(arguments.alpha)
    if arguments.towers == "image" and not classifier:
        raise ConfigError(
            "towers=image exports a classifier, and this model has no classes of its own.\n"
            "Name a run that was trained on labels, or leave out towers=."
        )
    towers = ("image",) if arguments.towers == "image" else ("image", "text")
    exported = ExportedModel(model.stored, arguments.alpha, _scored_state(model), towers)
    check = has_room_to_check(config, exported, format, is_quantized=bool(arguments.quantize))
    validation = open_scored(model) if arguments.quantize else None

    def finish(folder: Path) -> str:
        if classifier:
            shipping.add_classes(model, exported, classifier, folder)
        return shipping.quantize(model, exported, validation, folder) if validation else ""

    console.say(f"Wrote {out}. {write_export(exported, format, out, check=check, finish=finish)}")
    if arguments.push:
        console.say(f"Uploaded it to {push.push(out, arguments.push, arguments.private)}")
    return out


def _scored_state(model: "OpenModel") -> RunState | None:
    """The checkpoint's state with its scores, which are only in the log because it is saved first."""
    from clipft.reporting.journal import logged_evaluations

    if not model.checkpoint:
        return None
    state, log = model.checkpoint.state, logged_evaluations(model.run.path) if model.run else []
    return replace(state, evaluations=[*state.evaluations, *log])
