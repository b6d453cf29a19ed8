"""The phases of `clipft fit`. Each notes its result in the record, where a later launch finds it."""

import contextlib
import math
from dataclasses import replace
from functools import partial
from typing import Any

from clipft.config.convert import replaced
from clipft.config.saved import to_saved
from clipft.data.datasets import combine, without_reserve
from clipft.data.holdout.apart import Validation
from clipft.data.holdout.split import sample_pictures
from clipft.errors import ConfigError, Interrupted
from clipft.fitting import text
from clipft.fitting.criterion import beats_base, deep_wins
from clipft.fitting.driver import Driver
from clipft.fitting.folds import FEWEST_JUDGED, FOLDS, MOST_JUDGED, Folds
from clipft.fitting.pictures import at_most, is_remote, unseen_pictures
from clipft.fitting.probes import harmless_flips
from clipft.fitting.recipes import LABELS, Deep
from clipft.fitting.record import FitRecord, Settings, Trial
from clipft.fitting.trials import FEWEST_PICTURES, Trials
from clipft.memory.measure import feature_bytes
from clipft.models.feature_cache import MOST_AT_ONCE
from clipft.optim.schedule import total_steps
from clipft.reporting import console
from clipft.run import loaded
from clipft.run.folder import describe
from clipft.run.launch import Launch
from clipft.run.result import conclude
from clipft.run.trainer import FittedHeads
from clipft.training.loop import OutOfTime
from clipft.util import files

_SLICE_SECONDS, _SHORTEST_LAUNCH = 20.0, 30.0
_ENCODING_SHARE, _START_SHARE = 0.8, 0.15  # of the time that is left; the second is for a deep run's heads
_PROOF_SHARE, _JUDGING_SHARE, _FLIPS_SHARE = 0.05, 0.04, 0.0075  # of all the time, where that is short
_UNTRUSTED_SHARE = 0.55  # of the time, for a deep run that needs a trial first
_ITEMS_JUDGED = 16  # in a fold, or any model would tell them apart
_ROOM_FOR_DEPTH = 4  # times the least gain, since a run that helps mends only a part of the mistakes
_CURVE_SHARES, _ENOUGH_FOR_A_CURVE = (0.5, 0.25), 200


def fit(launch: Launch, record: FitRecord) -> dict[str, Any]:
    """All that `clipft fit` does on one rank. Returns what `summary.json` holds."""
    with contextlib.ExitStack() as stack:
        driver, data, start = Driver(launch, record, stack), None, None
        try:
            if not record.chosen:
                phases = Phases(driver)
                phases.encode()
                phases.fit_heads()
                start = phases.try_deep()
                phases.choose()
                data = phases.trials.data
            launch, result = driver.train(data, start)
        except (Interrupted, OutOfTime) as stop:
            return driver.pause(stop)
    return conclude(launch, result, text.remarks(record, launch))


class Phases:
    def __init__(self, fit: Driver) -> None:
        self.fit, self.record, self.trials = fit, fit.record, Trials(fit)
        self.recipes, self.max_time = self.trials.recipes, fit.config.fit.max_time
        self.base = FittedHeads({})  # the start of a deep run without heads

    def encode(self) -> None:
        """The validation pictures, and as many others as the time allows. A GPU's first epoch does this."""
        fit, record, trials, config = self.fit, self.record, self.trials, self.fit.config
        fit.save()  # first, or a kill would leave what looks like a plain run
        fit.group.first(partial(describe, fit.launch.folder, *to_saved(config), trials.data))
        console.say(f"Run: {fit.launch.folder.path}")
        if not record.pictures:
            count = self._fill_cache() if trials.is_cached else int(trials.spare() / trials.pair)
            record.pictures = min(trials.pictures, max(FEWEST_PICTURES, count))
            judged = min(MOST_JUDGED, max(FEWEST_JUDGED, _JUDGING_SHARE * self.max_time / trials.pair))
            folds, items = round(record.pictures / judged), self.recipes.items
            record.folds = max(FOLDS + 1, min(folds, items // _ITEMS_JUDGED)) if items else max(FOLDS, folds)
            fit.save()
        self.has_all = trials.has_all and record.pictures == trials.pictures
        sources = trials.sources if self.has_all else at_most(record.pictures, trials.data, config)
        unseen = fit.group.first(partial(unseen_pictures, fit.launch, sources))
        self.reserve, reserved = {"data.reserve": round(1 / record.folds, 3)}, Validation()
        if self.recipes.items and "data.reserve" not in record.fixed and not config.eval.every_steps:
            data = replaced(config, self.reserve).data
            with fit.group.together():
                reserved = without_reserve(trials.data.sources, data, config.cache, config.seed)[1]
        self.folds = Folds.of(config, sources, record.folds, unseen, reserved.clusters)
        if self.folds.pictures(0)[0][0] not in reserved.clusters:
            self.reserve = {}
        record.is_held_out = self.folds.is_held_out
        console.say(f"Fit: the trials use {record.pictures:,} pictures of the training data")

    def fit_heads(self) -> None:
        """Cross-validate them, write a first model, and draw the learning curve."""
        if not self.trials.has_heads or self.record.deep:
            return
        record = self.record
        heads = record.heads = record.heads or Trial(self.recipes.heads(len(self.folds.digests)))
        for number in range(self.folds.enough):
            if not self._judge_heads(heads, number):
                return
            if not beats_base(heads):
                continue
            if not record.augment and number + 1 == len(heads.folds) and self._deep_run():
                self._give_first_model(heads)
            if record.is_held_out and number * len(heads.judged(folds=1).probability) < _ENOUGH_FOR_A_CURVE:
                record.smaller = record.smaller or [Trial(heads.settings, share) for share in _CURVE_SHARES]
                for smaller in record.smaller:
                    self._judge_heads(smaller, min(number, len(smaller.folds)))

    def try_deep(self) -> FittedHeads | None:
        """Cross-validate the deep run if it is cheap, or if nothing vouches for it. Returns its heads."""
        fit, record, trials = self.fit, self.record, self.trials
        while trial := record.deep or self._plan_deep():
            sets = [self.folds.fold(number) for number in range(len(trial.folds), trial.planned)]
            launch = fit.launch_of(trial.settings)
            starts: list[FittedHeads | None] = [*[None] * len(sets), self.base]
            if launch.config.tune.head_steps:  # all of them now, while it is the heads that are loaded
                fit_heads = partial(loaded.fit_heads, launch, model=fit.model)
                with console.quiet():
                    starts = [*map(fit_heads, sets), fit_heads(trials.data, scores_base=True)]
            if not trials.can_load(trial.settings, trials.data):
                record.deep = None
                continue
            for data, start in zip(sets, starts, strict=False):
                each = trial.folds[-1].seconds if trial.folds else trial.seconds
                if trial.failure or ((trial.folds or self._is_trusted) and trials.spare(True) < 2.5 * each):
                    break
                settings, share = dict(trial.settings), (data.train.size or 0) / len(self.folds.digests)
                if record.most_steps:
                    settings["train.steps"] = math.ceil(share * settings["train.steps"])
                trials.run(trial, settings, data, start)
            if self._is_judged_last and not (trial.folds or trial.failure):
                trial.settings, record.reserve = trial.settings | self.reserve, self.folds.pictures(0)
                return None if launch.config.tune.head_steps else self.base  # such heads know the reserve
            return starts[-1] if self._deep_wins else None
        return None

    def choose(self) -> None:
        record, recipes, heads, deep = self.record, self.recipes, self.record.heads, self.record.deep
        if heads and beats_base(heads) and recipes.may_keep_heads:
            chosen = self._heads_on_all(heads) | recipes.unless_fixed({"train.blend": heads.blend})
        elif (tried := heads or deep) and (deep or not beats_base(heads)):
            chosen = tried.settings | {"train.steps": 1, "train.blend": 0.0}
        else:
            advice = f"Use {self._time_for_depth()} or more, or a smaller model."
            raise ConfigError(f"This model cannot be trained in that time.\n{advice}")
        record.chosen, record.outlook, record.is_repeatable = chosen, "", True
        if deep and self._deep_wins:
            blend = deep.blend if deep.folds else recipes.blends(recipes.task.deep)[-1]
            judging = len(record.reserve) * self.trials.speed.picture
            record.fallback, record.closing = chosen, self.trials.closing(True) + judging
            record.chosen = deep.settings | recipes.unless_fixed({"train.blend": blend})
        else:
            record.most_steps = 0
            is_settled = deep or self._is_solved or self.trials.refused or chosen.keys() & record.fixed
            if recipes.deep_modes and not is_settled:
                record.outlook = text.ONLY_HEADS.format(self._time_for_depth())
            if not (self.has_all or record.is_base) and "data.max_pictures" in chosen:
                record.outlook = text.TOO_FEW_PICTURES.format(chosen["data.max_pictures"])
        self.fit.save()
        self.fit.check()

    def _fill_cache(self) -> int:
        """Returns how many pictures it holds: the first of those that `data.max_pictures` would take."""
        fit, trials, config, trainer = self.fit, self.trials, self.fit.config, self.fit.model.trainer
        stops, began = trainer.stop_conditions(fit.signals), fit.seconds_left()

        def check() -> None:
            """Thanks to the cache, a launch can stop here and lose nothing."""
            stops.check()
            fit.check(0 if began - fit.seconds_left() > _SHORTEST_LAUNCH else None)

        if trials.data.val:
            scores = trainer.score(check)
            self.base = FittedHeads({}, scores if trials.sources is trials.data.sources else None)
            trials.note_speed(began - fit.seconds_left(), trials.scoring)
        size = feature_bytes(trainer.encoder, trainer.memory.measured.profile, "image")
        most = min(trials.pictures, 0.8 * config.cache.features / size)
        seconds = _ENCODING_SHARE * trials.spare()
        # Only a sample of local, unweighted data holds every smaller one, so that the clock can end it.
        can_end, end = not (config.data.weights or is_remote(trials.data)), fit.seconds_left() - seconds
        most = int(max(FEWEST_PICTURES, most if can_end else min(most, seconds / trials.pair)))
        pictures = sample_pictures(at_most(most, trials.data, config), most, config.seed)
        done, each, count = 0, trials.pair, len(pictures)
        with (
            trainer.evaluator(1.0, check, in_fp32=False) as evaluator,
            console.progress("Encoding", count) as advance,
        ):
            while done < count:
                before = fit.seconds_left()
                affordable = (before - end) / each if can_end else math.inf
                # Half, since the machine may be about to slow down.
                groups = int(min(affordable / 2, _SLICE_SECONDS / each) / MOST_AT_ONCE)
                size = min(count - done, MOST_AT_ONCE * max(1, groups))
                if affordable < size and done >= FEWEST_PICTURES:
                    break
                with console.quiet():
                    evaluator.store.fill(combine(pictures[done : done + size], config.data))
                # An earlier launch may have cached these, but not the next.
                done, each = done + size, max(trials.pair, (before - fit.seconds_left()) / size)
                advance(size)
        trials.note_speed(end + seconds - fit.seconds_left(), done * trials.pair)
        return most if done == count else done

    def _judge_heads(self, trial: Trial, number: int) -> bool:
        """Whether the trial now has that fold. Proof takes the time that the final run cannot use."""
        record = self.record
        if number < len(trial.folds) or trial.failure:
            return not trial.failure
        if record.heads and record.heads.folds:
            each, seconds = record.heads.folds[-1].seconds, self.trials.spare()
            if deep := self._deep_run():
                spent = sum(fold.seconds for one in (record.heads, *record.smaller) for fold in one.folds)
                share = _PROOF_SHARE if beats_base(record.heads) else 3 * _PROOF_SHARE
                seconds = max(share * self.max_time - spent, seconds - 4 * deep.seconds)
            if seconds < (each if deep else 2.5 * each) and (number or not deep):  # a curve needs one fold
                return False
        data = self.folds.fold(number, trial.share)
        self.trials.run(trial, self.recipes.heads(data.train.size or 1), data)
        return not trial.failure

    def _give_first_model(self, heads: Trial) -> None:
        """From the heads that are loaded, which also tell the flips that leave a label true."""
        fit, trainer, model = self.fit, self.fit.model.trainer, self.fit.launch.folder.path / "model"
        if not trainer.state.step:
            data = self.folds.fold(len(heads.folds) - 1)  # an earlier launch has judged them
            trainer = self.trials.borrow(self.recipes.heads(data.train.size or 1), data)
            trainer.rehearse(replace(trainer.stop_conditions(fit.signals), deadline=None))
        tuned = replace(trainer.stored, tuned=trainer.stored.base() | dict(trainer.trained_weights()))

        def write() -> None:
            if not model.exists():
                with files.replacing(model) as target:
                    replace(tuned, blend=heads.blend).write(target)

        fit.group.first(write)
        console.say(text.FIRST_MODEL.format(model))
        affordable = _FLIPS_SHARE * self.max_time / self.trials.speed.picture
        with console.quiet():
            flips = harmless_flips(
                trainer,
                0 if "data.augment" in self.record.fixed or self.recipes.items else affordable,
                fit.check,
            )
        self.record.augment = fit.group.gather(flips)[0]
        fit.save()

    def _heads_on_all(self, heads: Trial, share: float = 1.0) -> Settings:
        """On as many pictures, and for as many steps, as this `share` of the time has room for."""
        trials, last, samples = self.trials, heads.folds[-1], len(self.folds.digests)
        seconds, limit = share * trials.spare(), Settings()
        if not self.has_all:
            each = max(6 * trials.pair, (self.max_time - self.fit.seconds_left()) / samples)
            samples = min(self.recipes.samples, max(samples, int(seconds / each)))
            if samples < self.recipes.samples:
                limit["data.max_pictures"] = self.record.pictures * samples // len(self.folds.digests)
        settings = self.recipes.heads(samples) | limit
        if "train.steps" in settings:
            affordable = int(last.steps * max(1, seconds / last.seconds))
            settings["train.steps"] = min(settings["train.steps"], affordable)
        return settings

    def _deep_run(self) -> Deep | None:
        """In the time that is left, or None if that is too short or no deep run could help."""
        record, heads, speed = self.record, self.record.heads, self.trials.speed
        modes = [mode for mode in self.recipes.deep_modes if mode not in self.trials.refused]
        if not modes or self._is_solved:
            return None
        start = None
        has_gained = heads and heads.folds and heads.judged().score > heads.judged(0.0).score
        if heads and has_gained and self.recipes.task is LABELS:
            start = self.fit.launch_of(self._heads_on_all(heads, _START_SHARE)).config
            samples = total_steps(start.train, self.recipes.samples) * start.train.batch_size
            if not self.has_all and samples * self.trials.pair > _START_SHARE * self.trials.spare():
                start = None  # on all the data, they would mostly meet pictures that are yet to be encoded
        seconds = self.trials.spare(True) - (heads.folds[0].seconds if heads and start else 0)
        seconds *= 1 if self._is_trusted else _UNTRUSTED_SHARE
        deep = self.recipes.deep(modes[0], seconds, speed, start, record.augment)
        has_heads_in_hand = heads and heads.folds and self.recipes.may_keep_heads
        return deep if deep.is_worthwhile or (deep.is_possible and not has_heads_in_hand) else None

    def _plan_deep(self) -> Trial | None:
        """Only the folds that have judged the heads can compare the two."""
        record, heads = self.record, self.record.heads
        if deep := self._deep_run():
            most = len(heads.folds) if heads and beats_base(heads) else self.folds.enough
            # Half as much again goes to its heads, its graphs and its scores.
            cheap = min(most, int(self.trials.spare(True) / (1.5 * deep.seconds) - 1))
            planned = max(cheap, int(not self._is_trusted))
            record.deep = Trial(deep.settings, planned=planned, seconds=deep.seconds)
            record.most_steps = deep.most_steps
            self.fit.save()
        return record.deep

    def _time_for_depth(self) -> str:
        deep = self.recipes.deep(self.recipes.deep_modes[0], 0, self.trials.speed)
        needed = deep.useful_seconds / (1 if self._is_trusted else _UNTRUSTED_SHARE)
        return text.max_time(self.max_time - self.trials.spare(True) + 1.2 * needed)

    @property
    def _is_trusted(self) -> bool:
        """The heads show that the data can be learnt, and the recipe has the rate that was measured."""
        is_usual = beats_base(self.record.heads) and not {"optim.lr", "optim.name"} & {*self.record.fixed}
        return self._is_judged_last or (is_usual and not self.recipes.task.least_gain)

    @property
    def _is_judged_last(self) -> bool:
        """A short trial cannot tell whether depth does harm, so the run itself leaves out a fold."""
        return bool(self.reserve and self.record.heads and self.record.heads.folds)

    @property
    def _is_solved(self) -> bool:
        heads = self.record.heads
        if not (heads and heads.folds and self.recipes.may_keep_heads):
            return False
        best = heads.judged(None if beats_base(heads) else 0.0, 1 if self._is_judged_last else None)
        return best.accuracy == 1 or 1 - best.score < _ROOM_FOR_DEPTH * (self.recipes.task.least_gain or 0)

    @property
    def _deep_wins(self) -> bool:
        deep, heads = self.record.deep, self.record.heads
        if not deep or deep.failure:
            return False
        if not deep.folds:
            return bool(self.record.reserve) if self.recipes.task.least_gain else self._is_trusted
        return deep_wins(deep, heads, self.recipes.may_keep_heads, self.recipes.task.least_gain)
