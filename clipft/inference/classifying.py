"""Make a `Classifier`: its classes from the data or from the user, its calibration from held-out pictures."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F

from clipft.checkpoint.classifier import Classifier
from clipft.checkpoint.locate import Origin
from clipft.checkpoint.resolve import last_launched
from clipft.config.schema import Config, DataConfig
from clipft.data.datasets import open_dataset
from clipft.data.migration import catalog_of
from clipft.data.sources.cells import is_class_number
from clipft.data.sources.labels import class_of
from clipft.data.sources.tables.rows import text_lines
from clipft.data.stream.order import Dataset
from clipft.errors import ClipftError, ConfigError
from clipft.inference.features import FeatureStore
from clipft.reporting import console
from clipft.util.locations import is_command

_SAMPLES_READ = 20_000
_STRAY_SHARE = 0.05  # of the pictures may be filed under two classes by mistake
_FEWEST_HELD_OUT, _FEWEST_FOR_A_CENTRE = 10, 3
_DECLINED_SHARE = 0.02  # of the held-out pictures
_SCALES = np.geomspace(1, 2000, 100)
_MOST_COSINES = 2**20


def training_classes(config: Config, train: Dataset, val: Dataset | None = None) -> Classifier | None:
    """Of remote data only one shard is read, so its classes need a list or the validation data."""
    labels: dict[int, set[str]] = defaultdict(set)
    is_remote = any(part.remote for part in train.parts)
    stated = [label for source in train.sources_read for label in source.classes or source.findings.labels]
    if is_remote and not (val or config.data.class_names):
        return None
    if train.sources_read and not (is_remote or stated):
        return None
    has_several = any(part.has_several_labels for part in train.parts)
    for dataset in (train, val) if val and is_remote else (train,):
        for sample in dataset.typical_samples(_SAMPLES_READ):
            labels[sample.digest].update(() if sample.problem else sample.labels)
    has_several |= sum(len(own) > 1 for own in labels.values()) > _STRAY_SHARE * len(labels)
    met = set().union(*labels.values())
    if is_remote or (train.size or 0) > _SAMPLES_READ:
        are_numbers = all(map(is_class_number, met))
        met |= {name for name in stated if name and (are_numbers or not is_class_number(name))}
    # A sample's label has lost its underscores, which the name that the user sees must have.
    spellings = {class_of(name): name for name in reversed(stated)}
    classes = sorted({spellings.get(class_of(label), label) for label in met})
    return Classifier(classes, templates_of(config), has_several) if classes else None


def classes_of_run(origin: Origin, config: Config) -> Classifier | None:
    """For a run that has not stored them. Its data is read again, if that needs no download."""
    with contextlib.suppress(ClipftError), console.quiet():
        begun, stored = last_launched(origin)[0], origin.checkpoint.state.catalog if origin.checkpoint else {}
        if begun.data.train and not any("://" in place or is_command(place) for place in begun.data.train):
            catalog = catalog_of(stored, origin.saved_config()[0])
            train = open_dataset(begun.data.train, begun.data, config.cache, catalog=catalog)
            return training_classes(begun, train)
    return None


def templates_of(config: Config, trained: Classifier | None = None) -> list[str]:
    """An export has no config of its own, so its prompts hold unless the user names others."""
    if trained and not config.eval.templates and config.data.template == DataConfig().template:
        return trained.templates
    templates = []
    for entry in config.eval.templates or [config.data.template]:
        if entry == "imagenet":
            from open_clip import OPENAI_IMAGENET_TEMPLATES

            templates += [template("{}") for template in OPENAI_IMAGENET_TEMPLATES]
        else:
            templates.append(entry)
    return templates


def chosen(config: Config, trained: Classifier | None, classes: str | Iterable[str] | None) -> Classifier:
    """`classes` is some names, or a file of them. A choice among the trained ones keeps the calibration."""
    templates = templates_of(config, trained)
    if trained and templates != trained.templates:
        trained = replace(trained.for_other_weights(), templates=templates)
    if classes is None:
        if not trained:
            raise ConfigError(
                "This model has no class names of its own. Give them with classes=[cat,dog], or with a file "
                "that has one on each line."
            )
        return trained
    names = _names(classes, config.data.encoding)
    rows = {class_of(name): row for row, name in enumerate(trained.classes if trained else ())}
    if trained and all(class_of(name) in rows for name in names):
        return replace(trained.among([rows[class_of(name)] for name in names]), classes=names)
    return Classifier(names, templates, bool(trained and trained.multi_label))


def warn_if_uncalibrated(classifier: Classifier) -> None:
    if not classifier.calibrated_on:
        console.warn(
            "These classes were not calibrated on held-out pictures. The confidences are rough, and a "
            "picture of something else gets a label too."
        )


def _names(classes: str | Iterable[str], encoding: str | None) -> list[str]:
    names = [os.fspath(classes)] if isinstance(classes, str | os.PathLike) else list(map(str, classes))
    if len(names) == 1 and os.path.isfile(path := os.path.expanduser(names[0])):
        names = list(text_lines(path, encoding, []))
    distinct: dict[str, str] = {}
    for name in filter(class_of, names):
        distinct.setdefault(class_of(name), name.strip())
    if len(distinct) < 2:
        raise ConfigError(
            f"classes={','.join(names)} is not two names or more, nor a file of them. Write "
            "classes=[cat,dog], or name a file that has one on each line."
        )
    return list(distinct.values())


def embedded(classifier: Classifier, store: FeatureStore) -> Classifier:
    """With the class embeddings and the scale of this model, unless it came with them."""
    if classifier.embeddings is not None:
        return classifier
    texts, rows = store.texts([prompt for own in classifier.prompts for prompt in own])
    means = texts[np.reshape(rows, (len(classifier.classes), -1))].mean(1)
    return replace(classifier, embeddings=_unit(means), scale=store.logit_scale)


def calibrated(
    classifier: Classifier, images: np.ndarray, labels: Sequence[Sequence[int]], clusters: np.ndarray
) -> Classifier:
    """From held-out pictures, with the rows of each one's classes. Copies and groups share a cluster."""
    assert classifier.embeddings is not None
    kept = np.flatnonzero([len(own) or classifier.multi_label for own in labels])  # which may answer none
    kept = np.random.default_rng(0).permutation(kept)[: max(5000, _MOST_COSINES // len(classifier.classes))]
    if len(kept) < _FEWEST_HELD_OUT:
        return classifier.for_other_weights()
    truth = np.zeros((len(kept), len(classifier.classes)), np.float32)
    for row, picture in enumerate(kept.tolist()):
        truth[row, list(labels[picture])] = 1
    cosines = images[kept] @ classifier.embeddings.T
    scale, biases = _platt(cosines, truth) if classifier.multi_label else (_scale(cosines, truth), None)
    fitted = replace(classifier, scale=scale, biases=biases, calibrated_on=len(kept))
    return _with_thresholds(fitted, images[kept], truth, clusters[kept])


def _scale(cosines: np.ndarray, truth: np.ndarray) -> float:
    """Temperature scaling. Platt's soft targets keep a set with no mistake from asking for certainty.

    The doubt goes to the best wrong class. Spread over many classes, it would make the model too modest.
    """
    doubt, scores = 1 / (len(truth) + 2), torch.from_numpy(cosines)
    targets = (1 - doubt) * truth / truth.sum(1, keepdims=True)
    targets[np.arange(len(truth)), np.where(truth > 0, -np.inf, cosines).argmax(1)] += doubt
    losses = [F.cross_entropy(scale * scores, torch.from_numpy(targets)).item() for scale in _SCALES]
    return float(_SCALES[np.argmin(losses)])


def _platt(cosines: np.ndarray, truth: np.ndarray) -> tuple[float, np.ndarray]:
    """A logistic regression with one slope, and a bias for each class that is drawn towards the others'."""
    mean, spread = float(cosines.mean()), float(cosines.std()) + 1e-6
    scores, doubt = torch.from_numpy((cosines - mean) / spread), 1 / (len(truth) + 2)
    targets = torch.from_numpy(truth).clamp(doubt, 1 - doubt)
    log_slope, biases = torch.zeros((), requires_grad=True), torch.zeros(truth.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([log_slope, biases], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        total = F.binary_cross_entropy_with_logits(
            log_slope.exp() * scores + biases, targets, reduction="sum"
        )
        total = (total + 0.05 * (biases - biases.mean()).square().sum()) / len(truth)
        total.backward()
        return total

    optimizer.step(loss)
    scale = log_slope.exp().item() / spread
    return scale, biases.detach().numpy() - scale * mean


def _with_thresholds(
    classifier: Classifier, images: np.ndarray, truth: np.ndarray, clusters: np.ndarray
) -> Classifier:
    """A class's centre is the mean of its held-out pictures, or its prompt where those are too few.

    A new picture is no part of a centre, so each held-out one is measured against the centre of the others.
    """
    assert classifier.embeddings is not None
    best, sums = classifier.confidences(images).argmax(1), truth.T @ images
    sizes = np.array([len(np.unique(clusters[column > 0])) for column in truth.T])
    has_centre = sizes >= _FEWEST_FOR_A_CENTRE
    to_centres = []
    for picture in np.flatnonzero(has_centre[best]):
        own = (clusters == clusters[picture]) & (truth[:, best[picture]] > 0)
        to_centres.append(images[picture] @ _unit(sums[best[picture]] - images[own].sum(0)))
    has_centre &= len(to_centres) >= _FEWEST_HELD_OUT
    to_prompts = (images * classifier.embeddings[best]).sum(1)
    bounds = np.tile(_bounds(to_prompts), (len(sizes), 1))
    if has_centre.any():
        bounds[has_centre] = _bounds(np.array(to_centres))
    centres = np.where(has_centre[:, None], _unit(sums), classifier.embeddings)
    return replace(classifier, centres=centres, typical=bounds[:, 0], thresholds=bounds[:, 1])


def _bounds(cosines: np.ndarray) -> tuple[float, float]:
    """The median and the threshold. Few pictures show little of the tail, so they get more room."""
    typical, low = np.quantile(cosines, [0.5, _DECLINED_SHARE])
    return typical, low - (typical - low) * _FEWEST_HELD_OUT / len(cosines) - 1e-4


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(1e-12)
