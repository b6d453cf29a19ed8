"""The loss of a global batch, and each chunk's share of its gradient."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from clipft.losses.objective import Objective
from clipft.models.encoder import Encoded
from clipft.parallel.group import Group
from clipft.training.prepare import StepInputs
from clipft.util.transfer import on_device


class BatchLoss:
    """Every rank gathers all the embeddings and computes the whole loss, so no collective has a gradient."""

    def __init__(
        self, objective: Objective, batch: StepInputs, outs: Mapping[int, Encoded], group: Group
    ) -> None:
        """`outs` are by the chunk's number."""
        self.objective, self.batch, self.group = objective, batch, group
        self.last = list(outs)[-1]
        self.scale = outs[self.last].scale.detach()
        self.contrastive = self.similarity = self.captions = torch.zeros_like(self.scale)
        self.grads: dict[tuple[int, str], Tensor] = {}
        if objective.contrastive_weight:
            self._contrast(outs)

    def share_of(self, chunk: int, out: Encoded) -> Tensor:
        """A scalar whose gradient is this chunk's part of the batch's gradient."""
        share = torch.zeros_like(self.scale)
        if out.caption_loss is not None:
            captions = out.caption_loss * (not self.batch.chunks[chunk].is_filler)
            self.captions = self.captions + captions.detach()
            share = captions * (self.objective.caption_weight / max(1, self.batch.caption_targets))
        for name, rows in self.batch.chunks[chunk].embeddings(out).items():
            share = share + (rows * self.grads.get((chunk, name), 0)).sum()
        # Ranks average their gradients. Each has a part of the towers' gradient, and all of the scalars'.
        share = share * self.group.world + out.scale * self.grads.get((chunk, "scale"), 0)
        return share if out.bias is None else share + out.bias * self.grads.get((chunk, "bias"), 0)

    def metrics(self) -> dict[str, Tensor]:
        metrics = {"loss": self.contrastive, "temperature": 1 / self.scale, "similarity": self.similarity}
        if self.batch.caption_targets:
            metrics["caption_loss"] = self.group.sum(self.captions) / self.batch.caption_targets
            metrics["loss"] = self.contrastive + self.objective.caption_weight * metrics["caption_loss"]
        return metrics

    def _contrast(self, outs: Mapping[int, Encoded]) -> None:
        group, last = self.group, outs[self.last]
        own: dict[str, dict[int, Tensor]] = defaultdict(dict)
        for chunk, out in outs.items():
            for name, part in self.batch.chunks[chunk].embeddings(out).items():
                own[name][chunk] = part.detach()
        counts = group.gather({name: sum(map(len, parts.values())) for name, parts in own.items()})
        rows = {
            name: group.all_rows(torch.cat(list(parts.values())), [each[name] for each in counts])
            for name, parts in own.items()
        }
        scalars = {"scale": last.scale, "bias": self.contrastive if last.bias is None else last.bias}
        pairs, matches = on_device((self.batch.pairs, self.batch.matches), self.scale.device)
        self.contrastive, grads = self.objective(rows | scalars, pairs, matches)
        self.similarity = pairs.mean(rows["image"]).square().sum()  # the mean cosine between two pictures

        self.grads |= {(self.last, name): grads[name] for name in scalars}
        for name, parts in own.items():
            mine = grads[name].split([each[name] for each in counts])[group.rank]
            by_chunk = zip(parts, mine.split([len(part) for part in parts.values()]), strict=True)
            self.grads |= {(chunk, name): grad for chunk, grad in by_chunk}
