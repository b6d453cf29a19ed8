"""Score a checkpoint beside its base model, or a base model alone.

clipft eval ckpt=best data.val=held-out.csv
clipft eval model=siglip-b-16 data.val=photos/ eval.templates=imagenet
clipft eval ckpt=latest eval.general=coco.csv alpha=[0.25,0.5,0.75]
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clipft.commands.call import Call
from clipft.errors import ConfigError
from clipft.reporting import console
from clipft.reporting.score_table import score_name, score_rows
from clipft.schema.fields import key

if TYPE_CHECKING:
    from clipft.config.compose import Overrides

JSON = True


@dataclass(frozen=True)
class Arguments:
    ckpt: str | None = key(None, "As for `resume`. Without it, the model of `model=…`, else the latest run.")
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
    title = (
        f"{result['images']:,} images, {result['captions']:,} distinct captions; 95% intervals in brackets"
    )
    console.table(title, ["", *columns], score_rows(*columns.values()))
    for name, change in result.get("change", {}).items():
        if name.endswith("1"):
            low, high = change["interval"]
            console.say(f"Change in {score_name(name)}: {change['value']:+.3f} [{low:+.2f}, {high:+.2f}]")


def evaluate(arguments: Arguments, overrides: "Overrides") -> dict[str, Any]:
    from clipft.launch.requests import for_inference

    config, origin = for_inference(arguments.ckpt, overrides, reads_data=True)
    if arguments.alpha and not origin:
        raise ConfigError("alpha blends a checkpoint with its base model. Add ckpt=….")

    from clipft.build.scoring import build_evaluator, open_general, open_inference
    from clipft.data.datasets import open_validation

    val, general = open_validation(config.data, config.cache, config.seed), open_general(config)
    if val is None:
        raise ConfigError("There is nothing to score on. Add data.val=….")
    with open_inference(config, origin.checkpoint if origin else None) as inference:
        evaluator, skipped = build_evaluator(config, inference.loader, inference.batch_size), {}
        evaluator.on_skips = lambda skips: skipped.update(dict.fromkeys(skips))
        wanted = dict.fromkeys([1.0, *([0.0] if origin and arguments.base else []), *arguments.alpha])
        scores = {alpha: evaluator.score(inference.encoder(alpha), val, general) for alpha in wanted}
    for skip in list(skipped)[:5]:
        console.warn(f"Left out {skip.key} in {skip.source}: {skip.reason} ({len(skipped)} in all)")
    result = scores[1.0].plain()
    if origin and arguments.base:
        result |= {"base": scores[0.0].plain(), "change": scores[1.0].change_from(scores[0.0])}
    if arguments.alpha:
        result["blends"] = [{"alpha": alpha, **scores[alpha].plain()} for alpha in arguments.alpha]
    return result
