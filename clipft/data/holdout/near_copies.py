"""Measure how much two pictures show the same scene, through a change of light and a small shift or turn.

This is phase correlation on thumbnails whose local contrast is evened out. The lighting and the outline that
all the parts of one product share then count for little, and each part's own marks for much.
"""

import numpy as np

from clipft.data.stream.decode import DETAIL_SIDE
from clipft.util.hashing import permutation

_HIGHEST, _COARSE, _MOST_SHIFT = 11, 6, 5  # cycles across a thumbnail, twice; pixels of a thumbnail
DETAIL = np.dtype(("i1", (2 * _HIGHEST + 1, _HIGHEST + 1, 2)))  # the real and imaginary parts of a spectrum
_BLOCK, _NEIGHBOURS, _THINNING = 1024, 6, 8
_CELL, _PROBES, _ROUNDS = 200, 3, 3  # rows for each centre of the k-means, and centres for each row

_PIXELS, _SHIFTS = np.arange(DETAIL_SIDE), np.arange(-_MOST_SHIFT, _MOST_SHIFT + 1)
_DOWN, _ACROSS = np.mgrid[-_HIGHEST : _HIGHEST + 1, : _HIGHEST + 1]
_BLUR = np.exp(-(np.subtract.outer(_PIXELS, _PIXELS) ** 2) / 4.5)
_BLUR /= _BLUR.sum(1, keepdims=True)
_WIDE_BLUR = np.linalg.matrix_power(_BLUR, 4)
_WINDOW = np.outer(*[np.sin(np.pi * (_PIXELS + 0.5) / DETAIL_SIDE) ** 0.75] * 2)  # crops differ at the edges
# A turn spoils the finest detail first. The first column holds its own mirror image, so it counts half.
_WEIGHTS = np.exp(-(_DOWN**2 + _ACROSS**2) / 92) * np.where(_ACROSS, 1, 0.5**0.5)
_ANGLES = np.multiply.outer(_DOWN, _SHIFTS)[..., None] + np.multiply.outer(_ACROSS, _SHIFTS)[..., None, :]
_WAVES = np.exp(2j * np.pi / DETAIL_SIDE * _ANGLES).reshape(_DOWN.size, -1).T.copy().astype(np.complex64)


def detail(thumbnail: bytes) -> bytes:
    """One `DETAIL`, from the finest result of `thumbnails`."""
    grey = np.frombuffer(thumbnail, np.float32).reshape(DETAIL_SIDE, DETAIL_SIDE)
    marks = grey - _BLUR @ grey @ _BLUR.T
    contrast = np.sqrt(_WIDE_BLUR @ marks**2 @ _WIDE_BLUR.T)
    spectrum = np.fft.rfft2(_WINDOW * marks / (contrast + 0.3 * np.median(contrast) + 0.05))[_DOWN, _ACROSS]
    spectrum /= abs(spectrum) ** 0.7 + 1e-3
    return (spectrum.view(np.float64) * 127 / max(1, abs(spectrum).max())).round().astype("i1").tobytes()


def likenesses(details: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The pairs of rows that are worth comparing, each one's likeness, and that of a typical pair."""
    pairs, spectra = _candidates(details, labels), _spectra(details)
    found = [_correlations(*spectra[block.T]) for block in in_blocks(pairs)]
    order = permutation(len(details), "likeness")
    some = spectra[order[np.count_nonzero(details, (1, 2, 3))[order] > 0][:_BLOCK]]
    by_chance = np.median(_correlations(some[1:], some[:-1])) if len(some) > 1 else 0
    return pairs, np.concatenate(found), float(by_chance)


def copy_likenesses(details: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Each pair's likeness under the mirroring that suits it."""
    found = []
    for block in in_blocks(pairs):
        first, second = (_spectra(details[rows]) for rows in block.T)
        mirrors = second, second[:, ::-1], second.conj(), second[:, ::-1].conj()
        found.append(np.max([_correlations(first, mirror) for mirror in mirrors], axis=0))
    return np.concatenate(found)


def _spectra(details: np.ndarray) -> np.ndarray:
    spectra = details.astype(np.float32).view(np.complex64)[..., 0]
    spectra *= _WEIGHTS
    spectra /= np.linalg.norm(spectra, axis=(1, 2), keepdims=True) + 1e-6
    return spectra


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """At the best shift."""
    products = (first * second.conj()).reshape(len(first), _DOWN.size)
    return (products.view(np.float32) @ _WAVES.view(np.float32).T).max(1)


def _candidates(details: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each picture's nearest by the sizes of its spectrum, which ignore a shift, and by its coarse layout."""
    count, found = len(details), []
    sizes = np.hypot(details[..., 0], details[..., 1], dtype=np.float32).reshape(count, -1) ** 3
    sizes /= sizes.mean(0) + 1
    layouts = details[:, np.hypot(_DOWN, _ACROSS) <= _COARSE].reshape(count, -1).astype(np.float32)
    for vectors in (_directions(each - each.mean(0)) for each in (sizes, layouts)):
        rows = np.argsort(labels, kind="stable")
        while len(rows) > 1:
            for block in _blocks(vectors[rows]):
                own = rows[block]
                nearest = own[_nearest(vectors[own], vectors[own], min(_NEIGHBOURS + 1, len(own)))].T
                found.append((np.minimum(nearest, own) * count + np.maximum(nearest, own)).ravel())
            rows = rows[::_THINNING]  # until then, the frames of a still shot are all each other's nearest
    codes = np.sort(np.concatenate(found))
    pairs = np.stack(np.divmod(codes[np.diff(codes, prepend=-1) > 0], count), axis=1)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def _blocks(vectors: np.ndarray) -> list[np.ndarray]:
    """Rows to compare with each other: neighbours in the data, and those that a k-means puts together."""
    cells, blocks = [], in_blocks(np.arange(len(vectors)))
    centres = vectors[permutation(len(vectors), "centres")[: min(len(vectors) // _CELL, _BLOCK)]]
    for _ in range(_ROUNDS if len(blocks) > 1 else 0):
        nearest = np.concatenate([_nearest(vectors[block], centres, _PROBES) for block in blocks]).ravel()
        cells = np.split(np.argsort(nearest, kind="stable") // _PROBES, np.bincount(nearest).cumsum()[:-1])
        centres = _directions(np.stack([vectors[cell].sum(0) for cell in cells]))
    return blocks + [block for cell in cells if len(cell) for block in in_blocks(cell)]


def _directions(vectors: np.ndarray) -> np.ndarray:
    """In small whole numbers, whose products are exact. A resume on another machine needs the same split."""
    vectors -= vectors.mean(1, keepdims=True)
    vectors *= 64 / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)
    return vectors.round(out=vectors)


def _nearest(queries: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
    scores = queries @ others.T
    scores += np.arange(len(others), dtype=np.float32) / _BLOCK  # processors break ties differently
    return np.argpartition(scores, -count)[:, -count:].copy()


def in_blocks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, 1 + len(rows) // _BLOCK)
