"""Embed a validation set, shared among the ranks, and rank it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipft.data.batch import Skip
from clipft.data.loading.loader import Loader
from clipft.data.order.dataset import Dataset
from clipft.data.skips import check_skipped
from clipft.errors import DataError, DivergedError, DoesNotFitError
from clipft.inference.embedded import EmbeddedSet
from clipft.inference.ranking import ranks
from clipft.inference.review import review
from clipft.inference.scores import Scores
from clipft.models.encoder import Chunk, Encoder
from clipft.models.precision import cuda_arithmetic
from clipft.parallel.group import Group
from clipft.reporting import console
from clipft.util.devices import unless_out_of_memory
from clipft.util.hashing import digest_of

_TOKENIZE_AT_ONCE = 1024


@dataclass
class _Gallery:
    """Each distinct picture once, with the captions and labels of all its copies."""

    rows: dict[int, int] = field(default_factory=dict)  # by image id
    keys: list[str] = field(default_factory=list)
    embeddings: list[np.ndarray] = field(default_factory=list)
    captions: list[tuple[int, str]] = field(default_factory=list)
    labels: list[tuple[int, str]] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    seen: int = 0


@dataclass(frozen=True)
class Evaluator:
    loader: Loader
    batch_size: int  # for each rank
    templates: Sequence[str]
    general_templates: Sequence[str]
    short_sizes: Sequence[int] = ()
    max_skipped: float = 1.0
    group: Group = field(default_factory=Group)
    is_sharded: bool = False
    in_fp32: bool = True  # else in the encoder's own precision
    doing: str = "Scoring"
    on_skips: Callable[[list[Skip]], None] = lambda skipped: None
    between_batches: Callable[[], None] = lambda: None  # may raise, on every rank together, to abandon it

    def score(self, encoder: Encoder, dataset: Dataset, general: Dataset | None = None) -> Scores:
        with cuda_arithmetic(tf32=False):
            scores = self._rank(self.embed(encoder, dataset))
        if general:
            scores.general = replace(self, templates=self.general_templates).score(encoder, general)
        return scores

    def embed(self, encoder: Encoder, dataset: Dataset) -> EmbeddedSet:
        with encoder.scoring(widen=self.in_fp32):
            gallery = self._embed_pictures(encoder, dataset)
            images = torch.from_numpy(np.stack(gallery.embeddings)).to(encoder.device)
            gallery.embeddings.clear()
            texts, text_rows = self._embed_texts(encoder, [caption for _, caption in gallery.captions])
            classes = sorted({label for _, label in gallery.labels})
            prompts = [template.replace("{}", name) for name in classes for template in self.templates]
            prompted, prompt_rows = self._embed_texts(encoder, prompts) if classes else (texts[:0], [])
        if not all(rows.isfinite().all() for rows in (images, texts, prompted)):
            with self.group.together():  # every rank has all the embeddings
                raise DivergedError("The model's embeddings are not finite, so it has no score.")
        mentions = list(zip(gallery.captions, text_rows, strict=True))
        wordings = {text: caption for (_, caption), text in reversed(mentions)}
        numbers = {name: number for number, name in enumerate(classes)}
        return EmbeddedSet(
            keys=gallery.keys,
            image_ids=list(gallery.rows),
            images=images,
            captions=[wordings[text] for text in range(len(texts))],
            texts=texts,
            pairs=np.array([(row, text) for (row, _), text in mentions]),
            classes=classes,
            prompts=prompted[prompt_rows].view(len(classes), len(self.templates), texts.shape[1]),
            labelled=np.array([(row, numbers[label]) for row, label in gallery.labels]),
        )

    def _rank(self, embedded: EmbeddedSet) -> Scores:
        def at_size(size: int | None) -> Scores:
            return Scores({name: self._ranks(*task) for name, task in embedded.tasks(size).items()})

        scores = at_size(None)
        scores.pictures_digest = digest_of(embedded.image_ids, len(embedded.pairs))
        scores.by_size = {size: at_size(size) for size in self.short_sizes}
        scores.classes, scores.review = len(embedded.classes), review(embedded, scores.ranks)
        return scores

    def _embed_pictures(self, encoder: Encoder, dataset: Dataset) -> _Gallery:
        gallery = _Gallery()
        blank = np.zeros((1, *self.loader.preprocessing.image.size, 3), np.uint8)
        batches = self.loader.eval_batches(dataset, self.batch_size * self.group.world, encoder.cached_images)
        with contextlib.closing(batches), console.progress(self.doing, dataset.size) as advance:
            while True:
                with self.group.together():
                    batch = next(batches, None)
                if not batch:
                    break
                self.between_batches()
                # Under FSDP a rank with nothing to encode must still take part.
                rows = self._encode(encoder, "image", batch.images if batch.keys else blank)
                columns = batch.image_ids.tolist(), batch.keys, rows, batch.captions, batch.labels
                own = list(zip(*columns, strict=False))
                for samples, skipped in self.group.gather((own, batch.skipped)):
                    for sample in samples:
                        _add(gallery, *sample)
                    gallery.skipped += skipped
                    gallery.seen += len(samples) + len(skipped)
                    advance(len(samples) + len(skipped))
        self.on_skips(dataset.skipped + gallery.skipped)
        check_skipped(len(gallery.skipped), gallery.seen, gallery.seen, self.max_skipped, gallery.skipped)
        if not gallery.keys:
            raise DataError("The validation data holds no usable sample. `clipft inspect` says why.")
        return gallery

    def _embed_texts(self, encoder: Encoder, texts: Sequence[str]) -> tuple[Tensor, list[int]]:
        """One embedding for each text that the model can tell from the others, and each text's row."""
        distinct: dict[bytes, int] = {}
        places = [
            distinct.setdefault(tokens.astype(np.int32).tobytes(), len(distinct))
            for start in range(0, len(texts), _TOKENIZE_AT_ONCE)
            for tokens in self.loader.preprocessing.tokenize(texts[start : start + _TOKENIZE_AT_ONCE])
        ]
        everything, parts = list(distinct), []
        for start in range(0, len(everything), self.batch_size * self.group.world):
            self.between_batches()
            first = start + self.group.rank * self.batch_size
            own = everything[first : first + self.batch_size]
            tokens = np.array([np.frombuffer(row, np.int32) for row in own or everything[:1]], np.int64)
            parts += self.group.gather(self._encode(encoder, "text", tokens)[: len(own)])
        return torch.from_numpy(np.concatenate(parts)).to(encoder.device), places

    def _encode(self, encoder: Encoder, side: str, inputs: Any) -> np.ndarray:
        def in_parts(inputs: Any) -> np.ndarray:
            chunk = Chunk(images=inputs) if side == "image" else Chunk(tokens=inputs)
            if (out := unless_out_of_memory(lambda: encoder(chunk), encoder.device)) is not None:
                return out.embeddings[side].cpu().numpy()
            if len(inputs) == 1 or self.is_sharded:
                raise DoesNotFitError(
                    "Memory ran out while scoring. State what is really free with memory.budget."
                )
            half = len(inputs) // 2
            return np.concatenate([in_parts(inputs[:half]), in_parts(inputs[half:])])

        # Sharded ranks wait for each other inside the forward pass, so one cannot stop to tell the others.
        with contextlib.nullcontext() if self.is_sharded else self.group.together():
            return in_parts(inputs)

    def _ranks(self, queries: Tensor, candidates: Tensor, positives: np.ndarray) -> np.ndarray:
        start, stop = (
            len(queries) * rank // self.group.world for rank in (self.group.rank, self.group.rank + 1)
        )
        own = positives[(start <= positives[:, 0]) & (positives[:, 0] < stop)] - [start, 0]
        return np.concatenate(self.group.gather(ranks(queries[start:stop], candidates, own)))


def _add(
    gallery: _Gallery,
    image_id: int,
    key: str,
    embedding: np.ndarray,
    captions: list[str],
    labels: Sequence[str],
) -> None:
    row = gallery.rows.setdefault(image_id, len(gallery.rows))
    if row == len(gallery.keys):
        gallery.keys.append(key)
        gallery.embeddings.append(embedding)
    gallery.captions += [(row, caption) for caption in captions]
    gallery.labels += [(row, label) for label in labels]
