"""The page on which a person accepts, changes or drops labels, for `audit` and for `classify`."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from clipft.checkpoint.locate import Origin
from clipft.checkpoint.resolve import last_launched
from clipft.config.checks import finalize
from clipft.config.compose import KEY_TYPES, PRESETS, Overrides
from clipft.config.convert import lookup
from clipft.config.recipes import as_overrides
from clipft.config.schema import Config, DataConfig
from clipft.data.sample import Sample
from clipft.data.sources.labels import class_of
from clipft.errors import ConfigError
from clipft.inference import exports
from clipft.inference.open_model import OpenModel
from clipft.inference.results import thumbnail
from clipft.reporting.pages import relative, render
from clipft.util.hashing import digest_of

MOST_CARDS = 2000
_PIXELS, _SIDES = 2e8, (384, 1600)  # all the pictures of a page share those, which is about 30 MB
_LEFT_TO_FIT = [f"data.{key}" for key in ("augment", "max_pictures", "reserve", "val_fraction")]
_FOR_THE_SCRIPT = "picture", "label", "suggested", "is_unwanted", "likeliest", "takes", "kinds", "is_folded"


@dataclass
class Card:
    sample: Sample
    picture: str  # what the saved file knows it by
    advice: str
    suggested: Sequence[str]
    nearest: Sequence[Sample]
    label: str = ""  # that it has now
    is_unwanted: bool = False  # the advice is to drop it
    likeliest: Sequence[str] = ()
    takes: str = "class"  # or `caption`, or nothing if it can only be dropped
    kinds: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    other: Sample | None = None  # which it repeats
    is_folded: bool = False


def review_page(
    cards: Sequence[Card],
    saving: Mapping[str, Any],
    kinds: Mapping[str, str],
    title: str,
    note: str,
    nearest_title: str = "Nearest labelled pictures",
) -> str:
    """`saving` tells the page's script the classes, what to save, and the command that takes it."""
    spellings = {class_of(name): name for name in saving["classes"]}

    def shown(sample: Sample | None, side: int = _SIDES[0]) -> dict[str, Any] | None:
        if not sample:
            return None
        texts = sample.labels or sample.captions[:1]
        return {
            "jpeg": thumbnail(sample.picture, side),
            "name": relative(sample.name, sample.source),
            "label": ", ".join(spellings.get(class_of(each), each) for each in texts),
        }

    def drawn(number: int, card: Card) -> dict[str, Any]:
        own = shown(card.sample, side) or {}
        return own | vars(card) | {"number": number, "other": shown(card.other)}

    side = min(max(_SIDES[0], math.isqrt(int(_PIXELS / max(1, len(cards))))), _SIDES[1])
    neighbours = {each.name: each for card in cards for each in card.nearest}
    numbers = {name: number for number, name in enumerate(neighbours)}
    plain = [
        {name: getattr(card, name) for name in _FOR_THE_SCRIPT}
        | {"nearest": [numbers[each.name] for each in card.nearest]}
        for card in cards
    ]
    identity = digest_of(ascii((saving, plain, [card.advice for card in cards])))  # of the edits in a browser
    with ThreadPoolExecutor() as pool:
        return render(
            "review.html",
            cards=list(pool.map(drawn, range(len(cards)), cards)),
            neighbours=pool.map(shown, neighbours.values()),
            data={**saving, "cards": plain, "id": identity},
            kinds={kind: name for kind, name in kinds.items() if any(kind in card.kinds for card in cards)},
            title=title,
            note=note,
            nearest_title=nearest_title,
        )


def as_trained(model: OpenModel, overrides: Overrides) -> Config:
    """The base model, the data and the time that a run began with, unless the overrides name other data.

    A new `fit` starts there too: a fine-tune has learnt its pictures, so they could not judge a trial.
    """
    config = replace(model.config, data=DataConfig(template=model.config.data.template))
    if model.run or model.checkpoint:
        with contextlib.suppress(ConfigError):
            begun = last_launched(Origin(model.run, None if model.run else model.checkpoint))[0]
            config = replace(config, model=begun.model, data=begun.data, fit=begun.fit)
    elif model.export and exports.is_onnx(model.export):
        config = replace(config, model=replace(config.model, name=None))  # it cannot be trained
    if overrides.touched.get("data.train"):  # a run's own `data` keys describe other data
        return replace(config, data=finalize(overrides.compose()).data)
    return config


def fit_command(config: Config, *left_out: str) -> list[str]:
    """The words of a `fit` that reads the data as this config does."""
    name, presets = config.model.name, sorted(PRESETS.glob("model/*.yaml"))
    preset = next((path.stem for path in presets if f"name: {name}\n" in path.read_text("utf-8")), None)
    choices = ({"model": preset} if preset else {}) | {"data": config.data.kind}
    usual, groups = Overrides(choices).compose(), ("data.", "fit.", *["model."] * bool(name))
    keys = [key for key in KEY_TYPES if key.startswith(groups) and key not in (*left_out, *_LEFT_TO_FIT)]
    changed = {key: lookup(config, key) for key in keys if lookup(config, key) != lookup(usual, key)}
    return ["clipft", "fit", *([] if name else ["model=MODEL"]), *as_overrides(choices | changed)]
