"""Notice a run that has diverged, run away, collapsed or stalled."""

import math
from collections import deque
from collections.abc import Mapping

import torch

from clipft.errors import DivergedError
from clipft.models.encoder import Chunk, Encoder
from clipft.parallel.strategies import Strategy
from clipft.reporting import console
from clipft.training.feed import LocalBatch
from clipft.util.devices import is_gpu

BAD_STEPS_ALLOWED = 5
_WINDOW, _LASTING_RISE = 30, 100  # steps
_COLLAPSED_COSINE = 0.9995
_STALLED_WITHIN = 0.005


class Health:
    def __init__(
        self, lr: float, encoder: Encoder, strategy: Strategy, probe: Chunk, total_steps: int
    ) -> None:
        self.encoder, self.strategy, self._probe = encoder, strategy, probe
        self.bad_streak = self._risen_for = 0
        self._fix = f"Start a run with a lower rate, such as optim.lr={lr / 10:.1g}" + (
            ", or with precision=bf16 or fp32." if encoder.precision.name == "fp16" else "."
        )
        self._recent: deque[tuple[bool, bool]] = deque(maxlen=_WINDOW)
        self._total_steps = total_steps
        self._first: Mapping[str, float] | None = None
        self._warned: set[str] = set()

    def observe(self, step: int, pairs: int, metrics: Mapping[str, float]) -> None:
        # While the loss scale can still fall, an overflowing gradient is fp16's normal search for it.
        is_bad = not math.isfinite(metrics["loss"]) or (metrics["skipped"] and metrics["loss_scale"] <= 1)
        self.bad_streak = self.bad_streak + 1 if is_bad else 0
        if self.bad_streak == 1:
            console.warn(f"Step {step} gave a loss or gradient that is not finite; its update was skipped.")
        if self.bad_streak >= BAD_STEPS_ALLOWED:
            raise self._diverged(
                f"the loss or gradient was not finite for {self.bad_streak} steps, up to {step}"
            )
        if pairs > 2 and not is_bad:
            at_chance = abs(metrics["loss"] / math.log(pairs) - 1) < _STALLED_WITHIN
            self._recent.append((metrics["similarity"] > _COLLAPSED_COSINE, at_chance))
            self._first = self._first or metrics
            self._look_for_trouble(step, metrics, self._first)

    def remember(self, batch: LocalBatch) -> None:
        """A real pair is in the feature cache, so on a CPU its check needs no frozen layer."""
        if len(batch) and not is_gpu(self.encoder.device):
            self._probe = Chunk(
                batch.images[:1].fetch(), batch.tokens[:1], None, batch.crops and batch.crops.of(slice(1))
            )

    def check_weights(self, step: int) -> None:
        """Runs the model on one pair, since finite weights can be so large that its output overflows."""
        with self.encoder.scoring(widen=False):
            out = self.encoder(self._probe)
        sums = [self.strategy.local(weight).sum() for weight in self.encoder.weights.trainable().values()]
        lengths = torch.stack([out.image.norm(), out.text.norm()])
        is_sound = bool(torch.stack(sums).isfinite().all() and (lengths > 0.5).all())
        if self.bad_streak >= step or not all(self.strategy.group.gather(is_sound)):
            raise self._diverged(f"the model's output is not finite after step {step}")

    def _diverged(self, symptom: str) -> DivergedError:
        error = DivergedError(f"Training diverged: {symptom}. No such weights were saved.\n{self._fix}")
        error.on_every_rank = True  # all see the same loss and gradient norm
        return error

    def _look_for_trouble(self, step: int, now: Mapping[str, float], first: Mapping[str, float]) -> None:
        # The added 1 allows for the noise between batches, where the first loss is already near zero.
        self._risen_for = self._risen_for + 1 if now["loss"] > 2 * first["loss"] + 1 else 0
        # A loss that leaps in the warm-up mostly falls again, so it must stay up, or still be up at the end.
        share = 0.1 if step == self._total_steps else 0.5
        if self._risen_for >= min(_LASTING_RISE, share * self._total_steps):
            rise = f"The loss has risen from {first['loss']:.2f} to {now['loss']:.2f} at step {step}"
            self._warn_once("rise", f"{rise}, so the model is probably getting worse.\n{self._fix}")
        collapsed, stalled = (sum(column) == _WINDOW for column in zip(*self._recent, strict=True))
        if step == self._total_steps:  # a short run never fills the window
            collapsed |= now["similarity"] > _COLLAPSED_COSINE >= first["similarity"]
        if collapsed or stalled:
            symptom = (
                "all pictures have nearly one embedding" if collapsed else "the loss is at chance, ln(batch)"
            )
            self._warn_once(
                "no signal",
                f"At step {step}, {symptom}. The likely cause is a learning rate that is too high, or "
                "captions that do not tell the pictures apart: see `clipft inspect`.",
            )

    def _warn_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            console.warn(text)
