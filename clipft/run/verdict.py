"""Compare a run's model with its base model, query by query."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from clipft.checkpoint.classifier import Classifier
from clipft.data.datasets import open_general
from clipft.data.holdout.apart import Validation
from clipft.data.sample import Skip
from clipft.data.stream.order import Dataset
from clipft.inference.evaluator import Evaluator
from clipft.inference.open_model import OpenModel
from clipft.inference.scores import Outcomes, Scores
from clipft.memory.measure import scored_samples
from clipft.reporting import console
from clipft.reporting.classes import compared
from clipft.reporting.journal import logged_evaluations
from clipft.run.examples import write_review
from clipft.run.folder import RANKS
from clipft.util import allocator
from clipft.util.files import read_json, write_json
from clipft.util.hashing import digest_of

FORMAT = 2
_NAMED_SKIPS = 5


def keep_scores(folder: Path, step: int, scores: Scores, val: Dataset) -> None:
    """The run folder holds each query's outcome under the base model and under the best step."""
    write_review(folder, scores.review, val, is_base=not step)
    outcomes = {task: [column.tolist() for column in each] for task, each in scores.outcomes.items()}
    stored = read_json(folder / RANKS)
    kept = {"step": step, "pictures": scores.pictures_digest, "outcomes": outcomes}
    kept["review"] = {
        name: scores.review[name] for name in ("classes", "among_earlier") if name in scores.review
    }
    if scores.classifier:
        scores.classifier.write(folder)
        kept["classifier"] = _digest(scores.classifier)
    write_json(
        folder / RANKS, {"format": FORMAT, "base": stored.get("base"), "best" if step else "base": kept}
    )


def kept_scores(folder: Path, step: int) -> Scores | None:
    kept = read_json(folder / RANKS).get("best" if step else "base")
    if not kept or kept["step"] != step or ("zero_shot" in kept["outcomes"] and "review" not in kept):
        return None
    outcomes = {task: Outcomes(*map(np.array, columns)) for task, columns in kept["outcomes"].items()}
    scores = Scores(outcomes, kept["pictures"], review=kept.get("review", {}))
    # The folder's classifier is that of the last step that was kept, which a kill may have parted from it.
    if (classifier := Classifier.read(folder)) and _digest(classifier) == kept.get("classifier"):
        scores.classifier = classifier
    return scores


def _digest(classifier: Classifier) -> str:
    return digest_of(classifier.classes, np.asarray(classifier.thresholds).tolist())


def score_blends(
    model: OpenModel, validation: Validation, alphas: Iterable[float], classes: Classifier | None = None
) -> dict[float, Scores]:
    """0 is the base model, and 1 the fine-tune."""
    val, general, scores = validation.scored, open_general(model.config), {}
    assert val
    for note in (*val.notes, *(general.notes if general else ())):
        console.warn(note)
    met: list[Skip] = []
    classes = classes or model.classifier()
    for alpha in dict.fromkeys(alphas):
        allocator.release_memory()  # an earlier blend
        with model.features(alpha, scored_samples(val, general)) as store:
            scores[alpha] = Evaluator(model.config, store, validation, met.extend, classes).score(
                val, general
            )
        del store  # before the next blend is loaded
    skipped = list(dict.fromkeys(met))  # each blend meets the same ones
    for skip in skipped[:_NAMED_SKIPS]:
        console.warn(f"Left out {skip.name or skip.source}: {skip.reason} ({len(skipped)} in all)")
    return scores


def classes_compared(base: Scores | None, tuned: Scores) -> list[dict[str, Any]]:
    """An earlier run's model is judged as it was used: it gave only its own classes."""
    before = (base.review.get("among_earlier") or base.review.get("classes", [])) if base else []
    return compared(before, tuned.review.get("classes", []))


def picked_from(model: OpenModel, validation: Validation) -> int:
    """How many steps the model was chosen among, if that was done on this data."""
    if not (model.run and model.checkpoint and validation.scored):
        return 1
    state = model.checkpoint.state
    if state.validation_fingerprint != validation.scored.fingerprint:
        return 1
    steps = {line["step"] for line in logged_evaluations(model.run.path)} - {0}
    return max(1, len(steps)) if state.step == model.run.header.get("best_step") else 1
