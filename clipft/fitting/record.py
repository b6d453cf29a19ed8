"""`fit.json`: what `clipft fit` was asked, what it has found, and what it chose. A resume goes on from it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from clipft.checkpoint.format import refuse_newer
from clipft.config.recipes import as_overrides
from clipft.errors import ConfigError
from clipft.util.files import read_json, write_json
from clipft.util.units import format_seconds

FORMAT = 5
FIT = "fit.json"

Settings = dict[str, Any]  # config keys and their values
HeldOut = list[tuple[int, int, int]]  # each picture's digest, its cluster, and the first of its copies


class Speed(NamedTuple):
    """The seconds of one forward pass."""

    picture: float
    caption: float
    in_fp32: float = 1.0  # the factor on those for the scores


@dataclass
class Judgement:
    """The lists have a value for each held-out picture, together with its copies or its group."""

    accuracy: float
    probability: list[float]  # of a right answer
    above_chance: list[float]  # less what the same answers would earn with the pairs shuffled
    chance_variance: list[float]  # of those earnings

    @property
    def score(self) -> float:
        return fmean(self.probability)


@dataclass
class Fold:
    pictures: int  # that it trained on
    steps: int
    seconds: float
    blends: dict[float, Judgement]  # 0 is the base model


@dataclass
class Trial:
    """One recipe, cross-validated."""

    settings: Settings
    share: float = 1.0  # of each fold's training pictures
    planned: int = 0  # the folds that a deep run is to make
    seconds: float = 0.0  # of its steps, by the time of a forward pass
    folds: list[Fold] = field(default_factory=list)
    failure: str | None = None

    def judged(self, blend: float | None = None, folds: int | None = None) -> Judgement:
        """On all its folds or on the first few, and by default at its best blend."""
        each = [fold.blends[self.blend if blend is None else blend] for fold in self.folds[:folds]]
        accuracy = fmean([one.accuracy for one in each], [len(one.probability) for one in each])
        lists = zip(*((one.probability, one.above_chance, one.chance_variance) for one in each), strict=True)
        return Judgement(accuracy, *([value for part in parts for value in part] for parts in lists))

    @property
    def blend(self) -> float:
        return max(filter(None, self.folds[0].blends), key=lambda each: self.judged(each).score, default=0)


@dataclass
class FitRecord:
    typed: list[str]  # the user's overrides, without credentials
    fixed: list[str]  # the keys that the user set
    seconds: float = 0.0  # of all launches so far
    max_time: float = 0.0  # of the last one
    data_fingerprint: str = ""
    speeds: dict[str, Speed] = field(default_factory=dict)  # by the kind of device
    pictures: int = 0  # that the trials use; 0 until they are encoded
    folds: int = 0  # that those are dealt into
    is_held_out: bool = True  # or else the starting weights may have trained on those that judge
    heads: Trial | None = None
    smaller: list[Trial] = field(default_factory=list)  # the heads on fewer pictures
    augment: str | None = None  # as `data.augment`: the most that leaves the labels true
    deep: Trial | None = None
    chosen: Settings | None = None
    reserve: HeldOut = field(default_factory=list)  # the first fold, if the deep run is to be judged on it
    most_steps: int = 0  # up to this, the deep run's length follows the clock
    closing: float = 0.0  # the seconds that it leaves for scoring and saving
    is_repeatable: bool = True  # no length was set after the decay had begun
    fallback: Settings | None = None  # if the deep run cannot be finished
    has_abandoned: bool = False  # the run whose checkpoints are still in the folder
    outlook: str = ""  # what more time would give
    earlier_rows: list[list[str]] = field(default_factory=list)  # the report's, for trials of formats 1 to 4
    earlier_curve: list[tuple[int, float]] = field(default_factory=list)

    @property
    def is_base(self) -> bool:
        return (self.chosen or {}).get("train.blend") == 0

    @property
    def trials(self) -> list[Trial]:
        return [one for one in (self.heads, *self.smaller, self.deep) if one and (one.folds or one.failure)]

    @property
    def curve(self) -> list[tuple[int, float]]:
        """The pictures and the accuracy, on the folds that all the points have in common."""
        if not (self.heads and (smaller := [trial for trial in self.smaller if trial.folds])):
            return self.earlier_curve
        folds, blend = min(len(trial.folds) for trial in smaller), self.heads.blend
        trials = *smaller, self.heads
        return sorted({one.folds[0].pictures: one.judged(blend, folds).accuracy for one in trials}.items())

    def forget_trials(self) -> None:
        self.pictures, self.heads, self.smaller, self.deep, self.reserve = 0, None, [], None, []

    def write(self, folder: Path) -> None:
        write_json(folder / FIT, {"format": FORMAT} | asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "FitRecord | None":
        if not (folder / FIT).exists():
            return None
        values = read_json(folder / FIT)
        refuse_newer(folder / FIT, values, FORMAT)
        try:
            return TypeAdapter(cls).validate_python(_migrated(values) if values["format"] < 5 else values)
        except (KeyError, ValidationError):
            raise ConfigError(f"{folder / FIT} is damaged. Copy it again, or start a new run.") from None


def _migrated(old: dict[str, Any]) -> dict[str, Any]:
    """A chosen run goes on at the length that it has, unless nothing but its reserve was to vouch for it."""
    kept = ("typed", "fixed", "seconds", "data_fingerprint", "chosen", "fallback", "has_abandoned")
    values = {key: old[key] for key in kept if key in old}
    trials, values["earlier_rows"] = old.get("trials", []), []
    for trial in trials:
        best: Settings = max(
            trial["candidates"], key=lambda each: (each["beats_base"], each["merit"]), default={}
        )
        figures = (f"{best[name]:.3g}" if best else "" for name in ("blend", "score", "accuracy"))
        name = " ".join(as_overrides(trial["recipe"]))
        judged = trial["failure"] or len(trial["probability"])
        values["earlier_rows"].append([name, str(judged), *figures, format_seconds(trial["seconds"])])
    if curve := [trial for trial in trials if trial.get("stage") == "curve" and trial["candidates"]]:
        curve.append(trials[curve[0]["part_of"] or 0])
        folds = min(len(trial["accuracies"]) for trial in curve)
        points = sorted((trial["pictures"], fmean(trial["accuracies"][:folds])) for trial in curve)
        values["earlier_curve"] = points if old.get("is_held_out", True) else []
    if old.get("fallback") and old.get("winner") is None:
        values |= {"chosen": None, "fallback": None, "has_abandoned": True}
    return values
