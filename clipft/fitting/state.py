"""What the stages of `clipft fit` share: the record, the clock, and the configs that recipes make."""

import time
from dataclasses import dataclass

from clipft.config.convert import lookup
from clipft.config.recipes import with_recipe
from clipft.config.schema import Config
from clipft.fitting import text
from clipft.fitting.recipes import DEEP_ONLY
from clipft.fitting.record import FitRecord, Recipe, Trial
from clipft.reporting import console
from clipft.run.launch import Launch


@dataclass
class FitState:
    """Every rank keeps the same record, and decides by the first rank's clock."""

    launch: Launch
    record: FitRecord
    began: float  # as if all launches so far had run without a pause

    @property
    def config(self) -> Config:
        return self.launch.config

    @property
    def minds_drift(self) -> bool:
        config = self.config
        return bool(
            config.fit.keep_general and config.model.pretrained and "train.blend" not in self.record.fixed
        )

    def seconds_left(self) -> float:
        return self.launch.group.gather(self.began + self.config.fit.max_time - time.time())[0]

    def configured(self, recipe: Recipe) -> Config:
        usual = {key: lookup(Config(), key) for key in DEEP_ONLY if key not in self.record.fixed}
        return with_recipe(self.config, self.record.fixed, usual | recipe)

    def add(self, trial: Trial) -> None:
        self.record.trials.append(self.launch.group.gather(trial)[0])
        self.record.attempts = 0
        console.say(text.trial_line(self.record, self.seconds_left()))

    def save(self, counts_time: bool = True) -> None:
        if counts_time:
            self.record.seconds = time.time() - self.began
        self.launch.group.first(self._write)

    def _write(self) -> None:
        folder = self.launch.folder
        folder.note(request=self.launch.name or folder.header.get("request"))
        self.record.write(folder.path)
