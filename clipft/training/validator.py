"""When to score, which checkpoint is the best, and when waiting for a better one is over."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from clipft.config.schema import EvalConfig
from clipft.errors import ConfigError
from clipft.inference.scores import Scores, default_metric
from clipft.reporting import console
from clipft.reporting.journal import Journal
from clipft.reporting.score_table import headline


@dataclass
class Scoreboard:
    config: EvalConfig
    evaluations: list[dict[str, Any]]  # the run state's own list
    measure: Callable[[], Scores] | None
    journal: Journal
    keep_examples: Callable[[str, Scores], None]

    def is_due(self, step: int, is_last: bool) -> bool:
        periodic = self.config.every_steps and step % self.config.every_steps == 0
        is_scored = any(line["step"] == step for line in self.evaluations)
        return bool(self.measure and (step == 0 or is_last or periodic) and not is_scored)

    def score(self, step: int) -> None:
        assert self.measure
        scores = self.measure()
        line: dict[str, Any] = {"step": step, "eval": scores.plain()}
        if self.config.metric and self.config.metric not in line["eval"]:
            raise ConfigError(f"eval.metric={self.config.metric} needs validation data with class labels.")
        self.keep_examples("after" if step else "before", scores)
        self.evaluations.append(line)
        self.journal.metrics(line)
        console.say(f"Step {step}: {headline(line['eval'])}")

    @property
    def metric(self) -> str | None:
        return self.config.metric or (
            default_metric(self.evaluations[0]["eval"]) if self.evaluations else None
        )

    @property
    def best_step(self) -> int | None:
        """The earliest of equals. The base model is no checkpoint, so it does not compete."""
        trained = [line for line in self.evaluations if line["step"]]
        return max(trained, key=lambda line: line["eval"].get(self.metric, 0))["step"] if trained else None

    @property
    def is_out_of_patience(self) -> bool:
        since_best = sum(line["step"] > (self.best_step or 0) for line in self.evaluations)
        return bool(self.config.patience and since_best >= self.config.patience)
