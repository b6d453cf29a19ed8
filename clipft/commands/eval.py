"""Score a run or a checkpoint beside its base model, or a base model alone.

clipft eval ckpt=runs/shop data.val=held-out.csv
clipft eval model=siglip-b-16 data.val=photos/ eval.templates=imagenet
clipft eval ckpt=latest eval.general=coco.csv alpha=[0.25,0.5,0.75]
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clipft.commands.call import CKPT_HELP, Call
from clipft.config.schema import key
from clipft.errors import ConfigError, DataError, first_line
from clipft.reporting import console
from clipft.reporting.classes import say_classes
from clipft.reporting.score_table import is_shown, score_name, score_rows
from clipft.reporting.verdict_text import left_out, size_doubts

if TYPE_CHECKING:
    from clipft.config.compose import Overrides

JSON = True


@dataclass(frozen=True)
class Arguments:
    ckpt: str | None = key(None, CKPT_HELP)
    base: bool = key(True, "Also score the checkpoint's base model.")
    alpha: tuple[float, ...] = key(
        (), "Also score these blends: 0 is the base, 1 the fine-tune.", at_least=0, at_most=1
    )


def run(call: Call) -> None:
    result = evaluate(call.arguments(Arguments), call.overrides())
    if call.json:
        call.emit(result)
        return
    columns = {"base": result["base"]} if "base" in result else {}
    columns |= {f"alpha={blend['alpha']:g}": blend for blend in result.get("blends", [])}
    columns["fine-tune" if columns else "score"] = result
    answers = console.counted(result["captions"], "distinct caption")
    if "classes" in result:
        answers = console.counted(result["classes"], "class", "classes")
    if "items" in result:
        answers = console.counted(result["items"], "item")
    title = f"{console.counted(result['images'], 'image')}, {answers}; 95% intervals in brackets"
    console.table(title, ["", *columns], score_rows(*columns.values()))
    say_classes(result.get("by_class", ()))
    changes = {
        name: each
        for name, each in result.get("change", {}).items()
        if name.endswith(("1", "map")) and is_shown(name, result)
    }
    for name, change in changes.items():
        low, high = change["interval"]
        console.say(f"Change in {score_name(name)}: {change['value']:+.3f} [{low:+.2f}, {high:+.2f}]")
    for doubt in size_doubts(result, changes.values()):
        console.warn(doubt)


def evaluate(arguments: Arguments, overrides: "Overrides") -> dict[str, Any]:
    from clipft.inference.open_model import open_model
    from clipft.run.data import open_scored
    from clipft.run.verdict import classes_compared, picked_from, score_blends

    model = open_model(arguments.ckpt, overrides, with_base=True, reads_data=True)
    if arguments.alpha and not model.checkpoint:
        raise ConfigError("alpha blends a checkpoint with its base model. Add ckpt=….")
    validation, with_base = open_scored(model), bool(model.checkpoint and arguments.base)
    if not validation.scored and validation.shared:
        raise DataError(f"{left_out(validation.shared_pictures, 0)} Name other pictures with data.val=….")
    if not validation.scored:
        raise ConfigError("There is nothing to score on. Add data.val=….")
    if validation.shared:
        console.warn(left_out(validation.shared_pictures, len(validation.clusters)))

    if with_base and model.result and not arguments.alpha:
        try:
            model.stored.base()
        except ConfigError as error:
            console.warn(f"To score the base model too, name it with model.pretrained=…: {first_line(error)}")
            with_base = False

    scores = score_blends(model, validation, [1.0, *([0.0] if with_base else []), *arguments.alpha])
    result = scores[1.0].plain()
    if by_class := classes_compared(scores[0.0] if with_base else None, scores[1.0]):
        result["by_class"] = by_class
    if with_base:
        change = scores[1.0].change_from(scores[0.0], picked_from(model, validation))
        result |= {"base": scores[0.0].plain(), "change": change}
    if arguments.alpha:
        result["blends"] = [{"alpha": alpha, **scores[alpha].plain()} for alpha in arguments.alpha]
    return result
