"""Every random choice in the data stream, as a pure function of a few integers.

Checkpoints rely on these values, so they come from fixed hashes and never from numpy's generators.
"""

import json

import numpy as np
import xxhash


def draw(*context: int | str) -> int:
    """64 random bits that depend on the context alone."""
    return xxhash.xxh3_64_intdigest("/".join(map(str, context)).encode())


def scramble(values: np.ndarray, *context: int | str) -> np.ndarray:
    """SplitMix64 on uint64 values. It is one-to-one, so distinct values never tie."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15)
    mixed += np.uint64(draw(*context))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def permutation(count: int, *context: int | str) -> np.ndarray:
    return np.argsort(scramble(np.arange(count, dtype=np.uint64), *context))


def digest_of(*values: object) -> str:
    """A hex digest of JSON values, the same in every process and release."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())
