"""Tokenize in a process of its own, where it does not hold the trainer's interpreter lock.

The decoding workers do not do it: a tokenizer imports its library, which would multiply their size.
"""

from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from clipft.data.loading.pool import WorkerPool
from clipft.util.preprocessing import Tokenize

_in_worker: list[Tokenize] = []


class TokenizerWorker:
    def __init__(self, tokenize: Tokenize) -> None:
        self._pool = WorkerPool(1)
        self._pool.submit(_keep, tokenize)

    def submit(self, captions: Sequence[str]) -> Future[np.ndarray]:
        return self._pool.submit(_tokenize, captions)

    def close(self) -> None:
        self._pool.close()


def _keep(tokenize: Tokenize) -> None:
    _in_worker.append(tokenize)


def _tokenize(captions: Sequence[str]) -> np.ndarray:
    return _in_worker[0](captions)
