"""The one training step. It caches embedding gradients across chunks; plain training is one chunk."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from clipft.losses.contrastive import Pairs
from clipft.losses.objective import Embeddings, Objective
from clipft.models.encoder import Chunk, Encoded, Encoder
from clipft.optim.scaler import LossScaler
from clipft.parallel.strategies import Strategy
from clipft.training.chunks import Chunker, Piece
from clipft.training.feed import SharedBatch
from clipft.util.devices import seed_generators, to_device


@dataclass
class Step:
    encoder: Encoder
    forward: Callable[[Chunk], Encoded]  # the encoder, as the strategy wrapped it
    strategy: Strategy
    chunker: Chunker
    objective: Objective
    scaler: LossScaler

    def __call__(self, batch: SharedBatch, number: int) -> dict[str, Tensor]:
        """Leave the whole batch's gradient on the weights, and return the losses."""
        *parked, live = self.chunker.split(batch, number, self.strategy)
        with torch.no_grad():
            recorded = [self._encode(piece) for piece in parked if self.objective.contrastive_weight]
        caption_weight = self.objective.caption_weight / max(1, batch.caption_targets)

        with self.strategy.syncing(final=not parked):
            out = self._encode(live)
            loss, grads, spread = self._contrast([*recorded, out], [*parked, live], batch)
            captions = self._backward(out, live, grads, caption_weight)

        # The live chunk has carried the gradient of the temperature and the bias.
        grads = grads._replace(scale=torch.zeros_like(grads.scale), bias=torch.zeros_like(grads.bias))
        for piece in parked:
            with self.strategy.syncing(final=piece is parked[-1]):
                captions += self._backward(self._encode(piece, replay=True), piece, grads, caption_weight)

        metrics = {"loss": loss, "temperature": 1 / out.scale.detach(), "similarity": spread}
        if batch.caption_targets:
            captions = self.strategy.group.sum(captions) / batch.caption_targets
            metrics |= {"loss": loss + self.objective.caption_weight * captions, "caption_loss": captions}
        return metrics

    def _encode(self, piece: Piece, replay: bool = False) -> Encoded:
        seed_generators(piece.seed, self.strategy.device)
        return self.forward(self.encoder.trained_part(piece.inputs()) if replay else piece.inputs())

    def _contrast(
        self, outs: list[Encoded], pieces: list[Piece], batch: SharedBatch
    ) -> tuple[Tensor, Embeddings, Tensor]:
        """The global loss, its gradient for this rank's rows, and the pictures' mean cosine."""
        group, device, live = self.strategy.group, self.strategy.device, outs[-1]
        assert live.image is not None
        zero = live.image.new_zeros(())
        if not self.objective.contrastive_weight:
            nothing = zero.expand(len(batch.own), 1)
            return zero, Embeddings(nothing, nothing, zero, zero), zero

        def all_rows(side: str) -> Tensor:
            own = [getattr(out, side).detach()[: piece.size] for out, piece in zip(outs, pieces, strict=True)]
            return group.all_rows(torch.cat(own), batch.counts)

        image, text, bias = all_rows("image"), all_rows("text"), zero if live.bias is None else live.bias
        pairs = Pairs(to_device(batch.image_ids, device), to_device(batch.caption_ids, device))
        loss, grads = self.objective(Embeddings(image, text, live.scale, bias), pairs)
        own = slice(sum(batch.counts[: group.rank]), sum(batch.counts[: group.rank + 1]))
        own_grads = grads._replace(image=grads.image[own], text=grads.text[own])
        return loss, own_grads, image.mean(0).square().sum()

    def _backward(self, out: Encoded, piece: Piece, grads: Embeddings, caption_weight: float) -> Tensor:
        """Back-propagate one chunk's share of the gradient; returns its summed caption loss."""
        captions = (
            torch.zeros_like(grads.scale) if out.caption_loss is None else out.caption_loss * bool(piece.size)
        )
        towers = captions * caption_weight
        for rows, grad in ((out.image, grads.image), (out.text, grads.text)):
            if rows is not None:
                towers = towers + (rows[: piece.size] * grad[piece.rows]).sum()
        # Ranks average their gradients. Each holds a part of the towers' sum, and all of the temperature's.
        surrogate = towers * self.strategy.group.world + out.scale * grads.scale
        if out.bias is not None:
            surrogate = surrogate + out.bias * grads.bias
        self.scaler.scaled(surrogate).backward()
        return captions.detach()
