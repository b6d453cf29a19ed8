"""What an export gets after it has been checked: its classes, and with `quantize` a measured int8 tower."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from clipft.checkpoint.classifier import Classifier
from clipft.config.checks import default_metric
from clipft.config.convert import replaced
from clipft.data.datasets import combine, sampled
from clipft.data.holdout.apart import Validation
from clipft.data.sources.labels import class_of
from clipft.errors import ClipftError
from clipft.exporting.exported_model import ExportedModel, pictures
from clipft.inference import exports
from clipft.inference.classifying import embedded
from clipft.inference.evaluator import Evaluator
from clipft.inference.features import FeatureStore, embedding_with
from clipft.inference.model import Model
from clipft.inference.open_model import OpenModel
from clipft.inference.scores import Scores
from clipft.reporting.score_table import score_name
from clipft.run.verdict import kept_scores, score_blends

_LEAST_COSINE, _MOST_LOST = 0.9, 0.01
_TRIED_AS_STRANGERS = 64


def add_classes(model: OpenModel, exported: ExportedModel, classifier: Classifier, folder: Path) -> None:
    """An ONNX folder always has their embeddings, so that it can classify without its text tower."""
    if exports.is_onnx(folder):
        classifier = embedded(classifier, _features(model, exported, folder))
    classifier.write(folder)


def quantize(model: OpenModel, exported: ExportedModel, validation: Validation, folder: Path) -> str:
    """Says what it cost, or refuses a tower that is much worse. The classes are calibrated anew."""
    from clipft.exporting import onnx_format

    model, size = replace(model, config=replaced(model.config, {"eval.general": ()})), _tower_bytes(folder)
    before = Model(model, _features(model, exported, folder)).encode_images(pictures())
    declined = _declined(model, exported, validation, folder)
    onnx_format.quantize(exported, folder)
    said = f"Its picture tower was then made int8, at {_tower_bytes(folder) / size:.0%} of the size."
    store = _features(model, exported, folder)
    with store.loader:
        cosine = (before * Model(model, store).encode_images(pictures())).sum(1).min()
        if not cosine >= _LEAST_COSINE:
            raise _refusal(f"its embeddings match at a cosine of only {cosine:.3f}")
        if not validation.scored:
            return f"{said} It matches at a cosine of {cosine:.4f}. Without data.val, it was not scored."
        evaluator = Evaluator(model.config, store, validation, classes=model.classifier(exported.alpha))
        int8 = evaluator.score(validation.scored)
    del store, evaluator
    fp32 = _fp32_scores(model, exported.alpha, validation, int8)
    name = default_metric(plain := int8.plain())
    change = int8.change_from(fp32)[name]
    scores = (
        f"{score_name(name)} is {plain[name]:.3f} on {plain['images']:,} validation pictures, against "
        f"{fp32.plain()[name]:.3f} in fp32"
    )
    low, high = change["interval"]
    if change["value"] < -_MOST_LOST and high < 0:
        raise _refusal(f"its {scores}")
    if int8.classifier and int8.classifier.calibrated_on:
        int8.classifier.write(folder)
    said += f" Its {scores}: a change of {change['value']:+.3f} [{low:+.3f}, {high:+.3f}]."
    if not declined:
        return said
    count, in_fp32, in_int8 = (
        len(declined),
        sum(declined),
        sum(_declined(model, exported, validation, folder)),
    )
    declines = (
        f"declines {in_int8} of {count} pictures whose class it is not given, against {in_fp32} in fp32"
    )
    if in_fp32 - in_int8 > max(4, count / 10):  # fewer may be chance
        raise _refusal(f"it {declines}")
    return f"{said} It {declines}."


def _declined(model: OpenModel, exported: ExportedModel, validation: Validation, folder: Path) -> list[bool]:
    """Whether the folder declines some validation pictures, each made a stranger by hiding its own class."""
    if not (validation.scored and (classifier := Classifier.read(folder)) and classifier.calibrated_on):
        return []
    some = sampled([list(validation.scored.parts)], _TRIED_AS_STRANGERS, (), model.config.seed)
    with (store := _features(model, exported, folder)).loader:
        samples, _, images, _ = store.images(combine(some, model.config.data))
    found = []
    for sample, image in zip(samples, images, strict=True):
        own = set(map(class_of, sample.labels))
        if others := [row for row, name in enumerate(classifier.classes) if class_of(name) not in own]:
            found.append(classifier.among(others).records(image[None])[0]["label"] is None)
    return found


def _features(model: OpenModel, exported: ExportedModel, folder: Path) -> FeatureStore:
    """The folder's picture tower, beside the model's own text tower, which the folder need not have."""
    store = exports.onnx_features(folder, model.config, exported.source.preprocessing.tokenize)
    own = cache(
        lambda: embedding_with(exported.stored.encoder(store.device, None, exported.alpha, defers=True))
    )
    return replace(store, embed=lambda side, inputs: (own() if side == "text" else store.embed)(side, inputs))


def _fp32_scores(model: OpenModel, alpha: float, validation: Validation, int8: Scores) -> Scores:
    """The run has kept them, if the weights, the data and the prompts are those that it scored."""
    if model.run and model.checkpoint and validation.scored and alpha == 1:
        state, kept = model.checkpoint.state, kept_scores(model.run.path, model.checkpoint.state.step)
        is_same = state.validation_fingerprint == validation.scored.fingerprint
        is_same &= tuple(state.config["eval"]["templates"]) == model.config.eval.templates
        if kept and is_same and kept.pictures_digest == int8.pictures_digest:
            return kept
    return score_blends(model, validation, [alpha])[alpha]


def _tower_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("image.onnx*"))


def _refusal(reason: str) -> ClipftError:
    return ClipftError(
        f"In int8 this model is much worse: {reason}.\nNothing was written. Leave out quantize=."
    )
