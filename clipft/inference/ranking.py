"""Where each query's best right answer ranks, a block of queries at a time."""

import numpy as np
import torch
from torch import Tensor

BLOCK_SCORES = 2**23


def ranks(queries: Tensor, candidates: Tensor, positives: np.ndarray) -> np.ndarray:
    """`positives` holds (query, candidate) rows. Ranks count from 1, and a tie with a wrong answer loses."""
    positives = positives[np.argsort(positives[:, 0], kind="stable")]
    rows = max(1, BLOCK_SCORES // len(candidates))
    found = np.empty(len(queries), np.int64)
    for start in range(0, len(queries), rows):
        scores = queries[start : start + rows] @ candidates.T
        first, last = np.searchsorted(positives[:, 0], [start, start + rows])
        query, candidate = torch.from_numpy(positives[first:last] - [start, 0]).to(scores.device).T
        best = scores.new_full((len(scores),), -torch.inf).scatter_reduce_(
            0, query, scores[query, candidate], "amax"
        )
        scores[query, candidate] = -torch.inf
        found[start : start + rows] = 1 + scores.ge_(best[:, None]).sum(1).cpu().numpy()
    return found
