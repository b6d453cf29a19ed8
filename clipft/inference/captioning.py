"""Generate several different captions for each image with a CoCa model.

Sampling is stochastic beam search: a beam search over Gumbel-perturbed scores, which draws sequences without
replacement. So one loop serves sampling and beam search, and neither can repeat a sequence.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipft.models.encoder import CocaEncoder

# Subtracted from the logits outside the top p or k, so those are used only when no new caption is left.
_CUT_PENALTY = 1e4
_WIDTH_FACTORS = (1, 2, 4, 8)


@dataclass(frozen=True)
class SearchOptions:
    method: str
    num: int
    top_p: float
    top_k: int
    beams: int
    temperature: float
    seed: int

    @property
    def width(self) -> int:
        return max(self.num, self.beams) if self.method == "beam" else self.num


class _Beams:
    """One image's captions so far, best first. Each image has its own random generator."""

    def __init__(self, start: int, end: int, seed: list[int]) -> None:
        self.end, self.random = end, np.random.default_rng(seed)
        self.tokens = torch.tensor([[start]])
        self.log_prob = self.score = torch.zeros(1, dtype=torch.float64)

    @property
    def is_unfinished(self) -> Tensor:
        return (self.tokens[:, -1] != self.end) | (self.tokens.shape[1] == 1)

    def extend(self, logits: Tensor, search: SearchOptions, width: int) -> None:
        """Add one token. `logits` has a row for each unfinished caption; a finished one repeats its end."""
        step = logits.new_full((len(self.tokens), logits.shape[1]), -torch.inf)
        step[:, self.end] = 0
        step[self.is_unfinished] = _log_probabilities(logits, search)
        log_prob = self.log_prob[:, None] + step
        if search.method == "beam":  # per token, or the shortest caption would always win
            scores = log_prob / (1 + (self.tokens[:, 1:] != self.end).sum(1, keepdim=True))
        else:
            scores = _truncated_gumbel(
                log_prob + torch.from_numpy(self.random.gumbel(size=step.shape)), self.score
            )
        self.score, best = scores.flatten().topk(min(width, int(scores.isfinite().sum())))
        self.log_prob = log_prob.flatten()[best]
        self.tokens = torch.cat([self.tokens[best // step.shape[1]], best[:, None] % step.shape[1]], dim=1)


@dataclass(frozen=True)
class Captioner:
    encoder: CocaEncoder
    tokenizer: Any
    search: SearchOptions

    @torch.no_grad()
    def __call__(self, images: np.ndarray, image_ids: Sequence[int]) -> list[list[str]]:
        encoder, found = self.encoder, [list[str]() for _ in images]
        with encoder.precision.autocast(encoder.device):
            context = encoder.model(encoder.image.convert(images, encoder.device))["image_embs"]
            # Different tokens can spell the same text, and then the search must be wider.
            for factor in _WIDTH_FACTORS:
                short = [index for index, captions in enumerate(found) if len(captions) < self.search.num]
                ids = [image_ids[index] for index in short]
                for index, beams in zip(short, self._decode(context[short], ids, factor), strict=True):
                    texts = filter(None, map(self._text, beams.tokens.tolist()))
                    found[index] = list(dict.fromkeys(texts))[: self.search.num]
        return found

    def _decode(self, context: Tensor, image_ids: list[int], factor: int) -> list[_Beams]:
        start, end = self.tokenizer.sot_token_id, self.tokenizer.eot_token_id
        searches = [_Beams(start, end, [self.search.seed, image_id]) for image_id in image_ids]
        # The text tower masks the padding id, so it cannot be generated even if it is also a word.
        unusable = list({*self.tokenizer.all_special_ids, self.encoder.model.pad_id} - {end})
        for length in range(1, self.tokenizer.context_length - 1):
            active = {index: beams for index, beams in enumerate(searches) if beams.is_unfinished.any()}
            if not active:
                break
            rows = [beams.tokens[beams.is_unfinished] for beams in active.values()]
            owners = [index for index, own in zip(active, rows, strict=True) for _ in own]
            logits = self._next_logits(context[owners], torch.cat(rows))[:, : self.tokenizer.vocab_size]
            logits[:, [*unusable, end] if length == 1 else unusable] = -torch.inf
            for beams, own in zip(active.values(), logits.split([len(own) for own in rows]), strict=True):
                beams.extend(own.double(), self.search, factor * self.search.width)
        return searches

    def _next_logits(self, context: Tensor, tokens: Tensor) -> Tensor:
        model = self.encoder.model
        hidden = model.text_decoder(context, model.text(tokens.to(context.device))[1], return_hidden=True)
        return F.linear(hidden[:, -1], *model.text_decoder.lm_head_params).float().cpu()

    def _text(self, tokens: list[int]) -> str:
        text = self.tokenizer.decode(tokens[1:], skip_special_tokens=True)
        return re.sub(r" (?=[.,!?;:]|'(s|t|re|ve|m|ll|d)\b)", "", " ".join(text.split()))


def _log_probabilities(logits: Tensor, search: SearchOptions) -> Tensor:
    if search.method == "beam":
        return logits.log_softmax(-1)
    ordered, order = (logits / search.temperature).sort(descending=True)
    if search.method == "top_k":
        is_cut = torch.arange(logits.shape[1]) >= search.top_k
    else:
        is_cut = ordered.softmax(-1).cumsum(-1) - ordered.softmax(-1) >= search.top_p
    return torch.empty_like(logits).scatter_(1, order, (ordered - _CUT_PENALTY * is_cut).log_softmax(-1))


def _truncated_gumbel(draws: Tensor, maximum: Tensor) -> Tensor:
    """Shift each row of Gumbel draws so that its largest equals `maximum`, the parent beam's score."""
    gap = maximum[:, None] - draws + torch.log(-torch.expm1(draws - draws.amax(1, keepdim=True)))
    return maximum[:, None] - F.softplus(gap)
