"""The loss of a global batch, and each chunk's share of its gradient."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipft.losses.contrastive import Pairs
from clipft.losses.objective import Objective
from clipft.models.encoder import Encoded
from clipft.parallel.group import Group
from clipft.training.chunks import MicroBatch
from clipft.training.feed import GlobalBatch
from clipft.util.devices import to_device


class BatchLoss:
    """Every rank gathers all the embeddings and computes the whole loss, so no collective has a gradient."""

    def __init__(
        self, objective: Objective, batch: GlobalBatch, outs: Mapping[MicroBatch, Encoded], group: Group
    ) -> None:
        self.objective, self.batch, self.group = objective, batch, group
        self.last = list(outs)[-1]
        self.scale = outs[self.last].scale.detach()
        self.contrastive = self.similarity = self.captions = torch.zeros_like(self.scale)
        self.agreement = self.scale.new_zeros(0)
        self.grads: dict[tuple[MicroBatch, str], Tensor] = {}
        if objective.contrastive_weight:
            self._contrast(outs)

    def share_of(self, chunk: MicroBatch, out: Encoded) -> Tensor:
        """A scalar whose gradient is this chunk's part of the batch's gradient."""
        share = torch.zeros_like(self.scale)
        if out.caption_loss is not None:
            captions = out.caption_loss * (not chunk.is_filler)
            self.captions = self.captions + captions.detach()
            share = captions * (self.objective.caption_weight / max(1, self.batch.caption_targets))
        for name, rows in chunk.embeddings(out).items():
            share = share + (rows * self.grads.get((chunk, name), 0)).sum()
        # Ranks average their gradients. Each has a part of the towers' gradient, and all of the scalars'.
        share = share * self.group.world + out.scale * self.grads.get((chunk, "scale"), 0)
        return share if out.bias is None else share + out.bias * self.grads.get((chunk, "bias"), 0)

    def metrics(self) -> dict[str, Tensor]:
        metrics = {"loss": self.contrastive, "temperature": 1 / self.scale, "similarity": self.similarity}
        metrics["agreement"] = self.agreement
        if self.batch.caption_targets:
            metrics["caption_loss"] = self.group.sum(self.captions) / self.batch.caption_targets
            metrics["loss"] = self.contrastive + self.objective.caption_weight * metrics["caption_loss"]
        return metrics

    def _contrast(self, outs: Mapping[MicroBatch, Encoded]) -> None:
        group, last = self.group, outs[self.last]
        own: dict[str, dict[MicroBatch, Tensor]] = defaultdict(dict)
        for chunk, out in outs.items():
            for name, part in chunk.embeddings(out).items():
                own[name][chunk] = part.detach()
        counts = group.gather({name: sum(map(len, parts.values())) for name, parts in own.items()})
        rows = {
            name: group.all_rows(torch.cat(list(parts.values())), [each[name] for each in counts])
            for name, parts in own.items()
        }
        scalars = {"scale": last.scale, "bias": self.contrastive if last.bias is None else last.bias}
        texts = sum(len(tensor) for name, tensor in rows.items() if name != "image")
        self.contrastive, grads = self.objective(rows | scalars, self._pairs(texts))
        image, text = rows["image"], rows["text"]
        self.similarity = (centre := image.mean(0)).square().sum()  # the mean cosine between two pictures
        self.agreement = F.cosine_similarity(image - centre, text - text.mean(0))

        self.grads |= {(self.last, name): grads[name] for name in scalars}
        for name, parts in own.items():
            mine = grads[name].split([each[name] for each in counts])[group.rank]
            by_chunk = zip(parts, mine.split([len(part) for part in parts.values()]), strict=True)
            self.grads |= {(chunk, name): grad for chunk, grad in by_chunk}

    def _pairs(self, texts: int) -> Pairs:
        batch, on_device = self.batch, partial(to_device, device=self.scale.device)
        ids = np.concatenate([batch.caption_ids, batch.extra.ids]) if batch.extra else batch.caption_ids
        # Any text with no id of its own gets one that no caption has, and is wrong for every picture.
        ids = np.pad(ids, (0, texts - len(ids)), constant_values=-2)
        also_right = (
            on_device(batch.extra.also_right) if batch.extra and batch.extra.also_right.size else None
        )
        return Pairs(on_device(batch.image_ids), on_device(ids), also_right)
