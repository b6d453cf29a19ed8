"""When to score the model, which step is the best, and when to stop waiting for a better one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clipft.checkpoint.format import RunState
from clipft.config.checks import default_metric
from clipft.config.schema import EvalConfig
from clipft.errors import ConfigError
from clipft.reporting import console
from clipft.reporting.journal import Journal
from clipft.reporting.score_table import headline


@dataclass(frozen=True)
class Validator:
    config: EvalConfig
    state: RunState
    score: Callable[[], Any] | None  # None without validation data
    journal: Journal
    keep: Callable[[int, Any], None] = lambda step, scores: None  # those of the base and of each new best

    def is_due(self) -> bool:
        step, every = self.state.step, self.config.every_steps
        is_wanted = step == 0 or self.state.is_complete or (every and step % every == 0)
        return bool(self.score and is_wanted and all(line["step"] != step for line in self.state.evaluations))

    def validate(self) -> None:
        assert self.score
        measured = self.score()
        scores = measured.plain()
        if self.config.metric and self.config.metric not in scores:
            raise ConfigError(f"eval.metric={self.config.metric} needs validation data with class labels.")
        self.state.evaluations.append({"step": self.state.step, "eval": scores})
        if self.state.step in (0, self.best_step):
            self.keep(self.state.step, measured)
        self.journal.metrics(self.state.evaluations[-1])
        console.say(f"Step {self.state.step}: {headline(scores)}")

    @property
    def metric(self) -> str | None:
        if self.config.metric or not self.state.evaluations:
            return self.config.metric
        return default_metric(self.state.evaluations[0]["eval"])

    @property
    def best_step(self) -> int | None:
        """The earliest of equals. The base model is no checkpoint, so it does not compete."""
        trained = [line for line in self.state.evaluations if line["step"]]
        return max(trained, key=lambda line: line["eval"].get(self.metric, 0))["step"] if trained else None

    @property
    def is_out_of_patience(self) -> bool:
        if not self.config.patience:
            return False
        best = self.best_step or 0
        return sum(line["step"] > best for line in self.state.evaluations) >= self.config.patience
