"""Score a checkpoint beside its base model, or a base model alone.

clipft eval ckpt=best data.val=held-out.csv
clipft eval model=siglip-b-16 data.val=photos/ eval.templates=imagenet
clipft eval ckpt=latest eval.general=coco.csv alpha=[0.25,0.5,0.75]
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from clipft.commands.call import CKPT_HELP, Call
from clipft.config.schema import key
from clipft.errors import ConfigError
from clipft.reporting import console
from clipft.reporting.score_table import score_name, score_rows
from clipft.reporting.verdict_text import size_doubts

if TYPE_CHECKING:
    from clipft.config.compose import Overrides
    from clipft.data.batch import Skip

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
    title = (
        f"{result['images']:,} images, {result['captions']:,} distinct captions; 95% intervals in brackets"
    )
    console.table(title, ["", *columns], score_rows(*columns.values()))
    for name, change in result.get("change", {}).items():
        if name.endswith("1"):
            low, high = change["interval"]
            console.say(f"Change in {score_name(name)}: {change['value']:+.3f} [{low:+.2f}, {high:+.2f}]")
    for doubt in size_doubts(result):
        console.warn(doubt)


def evaluate(arguments: Arguments, overrides: "Overrides") -> dict[str, Any]:
    from clipft.run.request import for_inference

    request = for_inference(arguments.ckpt, overrides, reads_data=True)
    config, with_base = request.config, bool(request.checkpoint and arguments.base)
    if arguments.alpha and not request.checkpoint:
        raise ConfigError("alpha blends a checkpoint with its base model. Add ckpt=….")

    from clipft.data.datasets import open_general, open_validation
    from clipft.inference.session import build_evaluator, open_inference
    from clipft.memory.measure import scored_samples

    val, general = open_validation(config.data, config.cache, config.seed), open_general(config)
    if val is None:
        raise ConfigError("There is nothing to score on. Add data.val=….")
    for note in (*val.notes, *(general.notes if general else ())):
        console.warn(note)
    met: list[Skip] = []
    with open_inference(config, request.checkpoint, scored_samples(val, general)) as inference:
        evaluator = build_evaluator(
            config, inference.loader, inference.batch_size, in_fp32=False, on_skips=met.extend
        )
        wanted = dict.fromkeys([1.0, *[0.0] * with_base, *arguments.alpha])
        scores = {alpha: evaluator.score(inference.encoder(alpha), val, general) for alpha in wanted}
    skipped = list(dict.fromkeys(met))  # each blend meets the same ones
    for skip in skipped[:5]:
        console.warn(f"Left out {skip.key} in {skip.source}: {skip.reason} ({len(skipped)} in all)")
    result = scores[1.0].plain()
    if with_base:
        result |= {"base": scores[0.0].plain(), "change": scores[1.0].change_from(scores[0.0])}
    if arguments.alpha:
        result["blends"] = [{"alpha": alpha, **scores[alpha].plain()} for alpha in arguments.alpha]
    return result
