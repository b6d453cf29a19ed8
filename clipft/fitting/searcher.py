"""Carry out the search: time the model, encode the pictures, and run each trial that `Search` asks for."""

import math
import time
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from clipft.checkpoint.run_folder import OWN_DATA
from clipft.config.convert import replaced
from clipft.config.saved import to_saved
from clipft.data.datasets import Datasets, combine, open_datasets, open_general, sampled, without_reserve
from clipft.data.holdout.apart import History, Validation, has_unknown, without_copies
from clipft.data.holdout.split import Sources, sample_pictures
from clipft.data.stream.order import Dataset
from clipft.errors import ConfigError, DataError, DoesNotFitError, Interrupted, first_line
from clipft.fitting import text
from clipft.fitting.costs import Costs, Size
from clipft.fitting.deep import FEWEST_SAMPLES
from clipft.fitting.depth import measure_depth
from clipft.fitting.encoding import encode_in_time, fold_count, most_pictures, refuse_long_scoring
from clipft.fitting.flips import harmless_flips
from clipft.fitting.recipes import Recipes, Traits
from clipft.fitting.record import KILLED, TOO_BIG, Recipe, Trial
from clipft.fitting.search import Search
from clipft.fitting.splits import Folds, validation_share
from clipft.fitting.state import FitState
from clipft.fitting.timing import measure_timing
from clipft.fitting.trials import TrialRunner
from clipft.models import build
from clipft.models.stored import StoredModel
from clipft.optim.schedule import total_steps
from clipft.reporting import console
from clipft.run.data import earlier_pictures, open_data
from clipft.run.folder import describe
from clipft.run.launch import Launch
from clipft.run.trainer import Trainer, with_trainer
from clipft.training.stops import OutOfTime
from clipft.util import files
from clipft.util.signals import StopSignals

MOST_ATTEMPTS = 2  # a trial that is killed twice may be what the system kills for
_FEWEST_PICTURES, _SAMPLES_READ = 10, 2000
_FEWEST_TIMED, _MOST_TIMED, _TIMED_SECONDS = 4, 32, 1.0
_LEAST_ENCODING_SECONDS = 30.0
_FLIPS_SHARE, _DEPTH_SHARE = 0.015, 0.025  # of the time
_EARLIER_PICTURES = f"{OWN_DATA}/earlier-pictures.npz"
# A small sample can have more than its share of skips.
_IN_A_TRIAL = {"eval.general": (), "data.max_skipped": 1.0}


class Searcher:
    def __init__(self, fit: FitState, runner: TrialRunner) -> None:
        self.fit, self.runner, self.record, self.group = fit, runner, fit.record, fit.launch.group
        self.signals, self.has_tried = StopSignals(), False  # in this launch
        # This also imports the model's library, which must not be timed as its loading.
        with self.group.together():
            encoder = build.skeleton(fit.config, build.stored_model(fit.config, None).source)
        self.traits = Traits(len(encoder.image.layers.blocks), encoder.logit_bias is not None)
        if (
            fit.config.data.val_fraction
            and "data.val_fraction" not in self.record.fixed
            and not fit.launch.origin
        ):
            self._choose_validation_share()
        self.data = open_data(fit.launch)
        fit.launch = replace(fit.launch, config=self.data.applied_to(fit.config))
        size, scored = Size.of(self.data.train), Size.of(self.data.val, open_general(fit.config))
        self._refuse_unfit(size)
        self.recipes = self._recipes(size)
        self.costs = Costs(fit.config, self.record, size.captions / size.pictures, scored)
        self.first = self._first_recipe(self.data, size)
        refuse_long_scoring(self.costs, self.first)

    def run(self) -> None:
        """Leaves the choice in the record."""
        fit, record, data, config = self.fit, self.record, self.data, self.fit.config
        if record.data_fingerprint not in ("", data.train.fingerprint):
            console.warn("The training data has changed, so the trials start again.")
            record.trials, record.base, record.folds = [], None, 0
        record.data_fingerprint = data.train.fingerprint
        fit.save()  # first, or a kill would leave what looks like a plain run
        self.group.first(partial(describe, fit.launch.folder, *to_saved(config), data))
        console.say(f"Run: {fit.launch.folder.path}")
        with self.signals:
            if not record.folds:
                record.pictures = self._encode()
                record.folds = fold_count(self.costs, self.first, record.pictures)
            with self.group.together():
                sources = self._sample(record.pictures)
            unseen = self.group.first(partial(self._unseen, sources))
            folds = Folds.of(config, sources, record.folds, unseen)
            record.is_held_out = folds.is_held_out
            console.say(text.plan_line(record, fit.seconds_left()))
            search = Search(
                self.costs,
                self.recipes,
                partial(self._is_usable, data, self.recipes),
                fit.seconds_left,
                samples=len(folds.digests),
                independent=folds.independent,
                all_samples=sum(part.count or math.inf for part in data.train.parts),
                can_reserve=not (self._is_remote or config.eval.every_steps or "data.reserve" in record.fixed)
                and unseen is None,
            )
            while trial := search.next_trial():
                self._run_trial(search, trial, folds, sources if search.is_limited else data.sources)
                if not record.augment and trial.stage == "head" and search.winner and search.may_go_deep:
                    self._give_first_answer(search.winner, folds.fold(0), search.deep.is_short_of_time)
            if not search.choose():
                raise ConfigError(text.too_little_time(search.deep.missing_seconds(), config))
            fit.save()
            self._check_signals()

    def _choose_validation_share(self) -> None:
        fit, config = self.fit, self.fit.config
        everything = replace(config.data, val_fraction=None, max_pictures=None)
        with self.group.together(), console.quiet():
            whole = open_datasets(everything, config.cache, config.seed)
        size = Size.of(whole.train)
        mode = self._recipes(size).mode_of(self._first_recipe(whole, size))
        share = validation_share(config, size, self.record.timings[mode])
        self.record.typed.append(f"data.val_fraction={share}")
        fit.launch = replace(fit.launch, config=replaced(config, {"data.val_fraction": share}))

    def _refuse_unfit(self, size: Size) -> None:
        config, data = self.fit.config, self.data
        if "train.epochs" in self.record.fixed:
            total_steps(config.train, data.train.size)  # refuses data of unknown size before the trials
        if size.pictures > 1 and _has_one_caption(data.train):
            raise DataError("Every picture has the same caption or label, so there is nothing to tell apart.")
        with self.group.together():
            count = len(sample_pictures(data.sources, _FEWEST_PICTURES, config.seed))
        if (count := count + (0 if config.data.val else len(data.validation.clusters))) < _FEWEST_PICTURES:
            raise DataError(
                f"`clipft fit` needs {_FEWEST_PICTURES} different pictures or more, to set some aside, and "
                f"there are {count}. Add pictures, or use `clipft train`."
            )

    def _recipes(self, size: Size) -> Recipes:
        return Recipes(self.fit.config, self.record, self.traits, size.captions < size.pictures / 2)

    def _first_recipe(self, data: Datasets, size: Size) -> Recipe:
        """About what the first trial will be."""
        recipes = self._recipes(size)
        mode = next(mode for mode in recipes.modes if self._is_usable(data, recipes, mode))
        if mode == "head":
            return recipes.head(0) | {"train.steps": 100}
        return recipes.with_length(recipes.plain(mode), FEWEST_SAMPLES)

    def _is_usable(self, data: Datasets, recipes: Recipes, mode: str) -> bool:
        """Times a tune mode when it is first asked for. A model may have no head, or no blocks."""
        record, timings = self.record, self.record.timings
        if mode in timings or mode in record.refused:
            return mode in timings
        try:
            config = self.fit.configured(recipes.plain(mode) | _IN_A_TRIAL | {"train.blend": 0.5})
            measure = partial(measure_timing, self.fit.launch, config, data.sources)
            known = next(iter(timings.values()), None) or measure(_FEWEST_TIMED)
            # A fast device is only at its best with many pictures.
            count = min(_MOST_TIMED, max(_FEWEST_TIMED, int(_TIMED_SECONDS / known.picture[0])))
            timings[mode] = measure(count) if timings or count > 2 * _FEWEST_TIMED else known
        except (ConfigError, DoesNotFitError) as error:
            is_too_big = isinstance(error, DoesNotFitError)
            has_no_other = not timings and (is_too_big or mode == recipes.modes[-1])
            if has_no_other or (self.group.world > 1 and not error.on_every_rank):
                raise
            record.refused[mode] = TOO_BIG if is_too_big else first_line(error)
            console.say(f"Passing over tune={mode}: {record.refused[mode]}")
        return mode in timings

    @property
    def _is_remote(self) -> bool:
        return any(part.remote for part in self.data.train.parts)

    def _sample(self, count: int) -> Sources:
        config, data = self.fit.config, self.data
        if not self._is_remote and len(sample_pictures(data.sources, count, config.seed)) <= count:
            return data.sources
        return sampled(data.sources, count, config.data.weights, config.seed)

    def _encode(self) -> int:
        """Returns how many pictures the trials use."""
        fit, config, started = self.fit, self.fit.config, time.monotonic()
        count = most_pictures(self.costs, self.first, fit.seconds_left())
        with self.group.together():
            sources = self._sample(count)
        if sources is self.data.sources:
            count = len(sample_pictures(sources, count, config.seed))
        if not self.costs.is_cached(self.first):
            return count

        def check(trainer: Trainer) -> None:
            """Only now can a launch stop for `train.max_time` and lose nothing, thanks to the cache."""
            trainer.stop_conditions(self.signals).check()
            with self.group.together():
                is_late = fit.launch.deadline and time.time() > fit.launch.deadline.at
                if is_late and time.monotonic() > started + _LEAST_ENCODING_SECONDS:
                    raise OutOfTime("train.max_time is reached.")

        # Only a sample of local, unweighted data holds every smaller one, so that the clock can end it.
        can_end = not (config.data.weights or self._is_remote)
        encode = partial(
            encode_in_time,
            self.costs,
            self.first,
            self.data.sources if can_end else sources,
            fit.seconds_left if can_end else lambda: math.inf,
            check,
        )
        encoded = with_trainer(
            self._rehearsal(self.first), Datasets(combine(sources, config.data), Validation()), encode
        )
        return encoded if can_end or not config.data.weights else count

    def _unseen(self, sources: Sources) -> Collection[int] | None:
        """The pictures that the starting weights surely have not trained on. None for a base model."""
        launch, config = self.fit.launch, self.fit.config
        kept = launch.folder.path / _EARLIER_PICTURES
        if not launch.origin and (record := earlier_pictures(launch)):
            with files.replacing(kept) as temporary:
                temporary.write_bytes(record.read_bytes())
        if not kept.exists():
            return None
        if has_unknown(kept):
            return ()
        return set(
            without_copies(
                combine(sources, config.data), [], config.data, config.cache, History(kept)
            ).clusters
        )

    def _run_trial(self, search: Search, trial: Trial, folds: Folds, sources: Sources) -> None:
        fit, record, deadline = self.fit, self.record, self.fit.launch.deadline
        self._check_signals()
        with self.group.together():  # every launch makes a trial, or a short limit would never let it end
            needed = trial.folds * self.costs.fold(trial.recipe)
            if self.has_tried and deadline and time.time() + needed > deadline.at:
                raise OutOfTime("train.max_time is reached.")
        self.has_tried, record.attempts = True, record.attempts + 1
        fit.save()
        blends = self.costs.blends(trial.recipe, record.pictures / record.folds)
        blends = (trial.recipe["train.blend"],) if "train.blend" in trial.recipe else blends
        # With a blend, the memory plan leaves room for scoring it.
        launch = self._rehearsal(trial.recipe | {"train.blend": min(blends)})
        config = launch.config
        if trial.stage == "reserve":
            data = iter([Datasets(*without_reserve(sources, config.data, config.cache, config.seed))])
        else:
            data = (folds.fold(number, trial.share) for number in range(min(trial.folds, len(folds))))
        if record.attempts > MOST_ATTEMPTS:
            trial.failure = KILLED
        else:
            is_needed = not (search.winner or record.tried(trial.stage))
            seconds = math.inf if trial.stage == "reserve" else search.seconds_for(trial)
            has_rival = any(each.candidates for each in record.tried(trial.stage))
            self.runner.run(launch, trial, data, blends, self.signals, seconds, is_needed, has_rival)
        if self.runner.base and not record.base:
            record.base = self.group.gather(self.runner.base)[0]
            console.say(text.base_line(record.base))
        fit.add(trial)
        fit.save()
        self.group.first(partial(fit.launch.folder.note, has_trained=True))

    def _give_first_answer(self, heads: Trial, fold: Datasets, is_short_of_time: bool) -> None:
        """Write these heads to `model/`, and learn from them the deep run's flips and its depth."""
        fit, record, folder = self.fit, self.record, self.fit.launch.folder.path
        in_all_the_time = fit.config.fit.max_time / self.costs.timing(self.first).picture[0]
        chooses_depth = is_short_of_time and not {"tune.mode", "tune.image_blocks"} & {*record.fixed}

        def write(model: StoredModel) -> None:
            with files.replacing(folder / "model") as target:
                model.write(target)

        def work(trainer: Trainer) -> tuple[str, int | None]:
            stops, stored = trainer.stop_conditions(self.signals), trainer.stored
            trainer.rehearse(stops)
            tuned = {**stored.base(), **trainer.trained_weights()}
            self.group.first(partial(write, replace(stored, tuned=tuned, blend=heads.best.blend)))
            for_flips = 0 if "data.augment" in record.fixed else _FLIPS_SHARE * in_all_the_time / 2
            for_depth = _DEPTH_SHARE * in_all_the_time if chooses_depth else 0
            augment = harmless_flips(trainer, for_flips, stops.check)
            return augment, measure_depth(trainer, for_depth, stops.check)

        with console.quiet():
            found = with_trainer(self._rehearsal(heads.recipe), fold, work)
        record.augment, record.image_blocks = self.group.gather(found)[0]
        console.say(text.first_answer_line(folder))

    def _rehearsal(self, recipe: Recipe) -> Launch:
        return replace(
            self.fit.launch, config=self.fit.configured(recipe | _IN_A_TRIAL), origin=None, deadline=None
        )

    def _check_signals(self) -> None:
        with self.group.together():
            if self.signals.received:
                raise Interrupted(self.signals.received)


def _has_one_caption(dataset: Dataset) -> bool:
    """A rare class may be in no sample of a large set, but its source lists it."""
    captions = {caption for sample in dataset.typical_samples(_SAMPLES_READ) for caption in sample.captions}
    return (
        len(captions) == 1 and len({name for source in dataset.sources_read for name in source.classes}) < 2
    )
