"""`fit.json`: what `clipft fit` was asked, what it has tried, and what it chose. A resume goes on from it."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from clipft.checkpoint.format import refuse_newer
from clipft.errors import ConfigError
from clipft.util.files import read_json, write_json

FORMAT = 4
FIT = "fit.json"
TOO_SLOW, DIVERGED = "too slow for the time left", "diverged"
TOO_BIG, KILLED = "does not fit in memory", "killed twice"

Recipe = dict[str, Any]  # config keys and their values
# `head`, `deep` and `curve` are cross-validated, the last on fewer pictures. `reserve` is judged on the
# pictures of `data.reserve`. `earlier` is from format 1 or 2, and its hold-out compares with no other.
Stage = Literal["head", "deep", "curve", "reserve", "earlier"]


@dataclass
class Candidate:
    """A trial's weights at one blend, as the held-out pictures judge them."""

    blend: float
    accuracy: float
    score: float
    drift: float  # how far the embeddings of unrelated pictures and captions have moved
    merit: float  # the score, less what the drift costs; every choice goes by this
    beats_base: bool


@dataclass
class Trial:
    recipe: Recipe
    stage: Stage = "earlier"
    folds: int = 1
    share: float = 1.0  # of each fold's training pictures
    part_of: int | None = None  # the trial that has all of them
    pictures: int = 0  # that it trained on, in a fold
    failure: str | None = None
    candidates: list[Candidate] = field(default_factory=list)
    probability: list[float] = field(default_factory=list)  # of the best candidate, fold after fold
    accuracies: list[float] = field(default_factory=list)  # of the best candidate, in each fold
    seconds: float = 0.0
    step_seconds: float | None = None
    overhead: float = 0.0  # all but the steps, in each fold

    @property
    def best(self) -> Candidate:
        return max(self.candidates, key=lambda candidate: (candidate.beats_base, candidate.merit))

    @property
    def merit(self) -> float:
        return self.best.merit if self.candidates else 0.0

    @property
    def beats_base(self) -> bool:
        return any(candidate.beats_base for candidate in self.candidates)


@dataclass
class Timing:
    """One tune mode's speed on this machine, in seconds."""

    loading: float
    saving: float
    picture: tuple[float, float]  # to embed one for the first time, and again
    caption: tuple[float, float]
    in_fp32: float  # the factor on those for the scores, which are always in fp32
    step: float  # for each sample
    cached_bytes: int  # for each picture; 0 if training has no use for the cache
    has_free_texts: bool  # a caption's features are cached, with one layer at most left to train


@dataclass
class FitRecord:
    typed: list[str]  # the user's overrides, without credentials
    fixed: list[str]  # the keys that the user set
    seconds: float = 0.0  # of all launches so far
    data_fingerprint: str = ""
    timings: dict[str, Timing] = field(default_factory=dict)  # by tune mode
    refused: dict[str, str] = field(default_factory=dict)  # the other modes, with the reason
    pictures: int = 0  # that the trials use
    folds: int = 0  # that those are dealt into; 0 until they are encoded
    is_held_out: bool = True  # or else the starting weights may have trained on those that judge
    attempts: int = 0  # at the trial that is under way
    base: Candidate | None = None
    trials: list[Trial] = field(default_factory=list)
    augment: str | None = None  # as `data.augment`: the most that leaves the labels true
    image_blocks: int | None = None  # that a deep run trains; None is all
    winner: int | None = None  # among the trials; None is the base model
    blend: float = 0.0  # the winner's
    chosen: Recipe | None = None
    most_steps: int = 0  # up to this, the chosen run's length follows the clock
    fallback: Recipe | None = None  # while the chosen run has yet to be judged
    has_abandoned: bool = False  # the run whose checkpoints are still in the folder
    outlook: str = ""  # what more time would give

    def tried(self, stage: Stage) -> list[Trial]:
        return [trial for trial in self.trials if trial.stage == stage]

    def write(self, folder: Path) -> None:
        write_json(folder / FIT, {"format": FORMAT} | asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "FitRecord | None":
        """Earlier formats lack only fields that have a default. The speeds of format 1 are measured again."""
        if not (folder / FIT).exists():
            return None
        values = read_json(folder / FIT)
        refuse_newer(folder / FIT, values, FORMAT)
        try:
            if values.pop("format") < 3 and "tune.mode" not in values["fixed"]:
                values.get("timings", {}).pop("last", None)  # it was of two blocks
            return TypeAdapter(cls).validate_python(values)
        except (KeyError, ValidationError):
            raise ConfigError(f"{folder / FIT} is damaged. Copy it again, or start a new run.") from None
