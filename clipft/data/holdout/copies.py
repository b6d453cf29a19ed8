"""Recognise a picture that was resized, saved again, converted or mirrored, in about linear time.

Pictures are sorted by random projections of their thumbnails, several times over. Only those that land side
by side are compared.
"""

import numpy as np

from clipft.data.holdout.near_copies import in_blocks
from clipft.data.stream.decode import COLOUR_SIDE, GREY_SIDE
from clipft.util.hashing import scramble

SIGNATURE = np.dtype(
    [("grey", "<u2", (GREY_SIDE, GREY_SIDE)), ("colour", "u1", (COLOUR_SIDE, COLOUR_SIDE, 3))]
)
_GREY_STEPS = 256  # in one level of brightness, since a picture of the sea varies by less than a level
_FREQUENCIES, _SORTINGS, _BITS, _NEIGHBOURS = 8, 16, 32, 8
_LEAST_COSINE = 0.7  # between the spectra of two pictures that are worth comparing
_MIRRORS = ((), (1,), (2,), (1, 2))


def signature(grey: bytes, colour: bytes) -> bytes:
    """One `SIGNATURE`, from the coarser results of `thumbnails`."""
    return (np.frombuffer(grey, np.float32) * _GREY_STEPS).round().astype("<u2").tobytes() + colour


def find_copies(signatures: np.ndarray, labels: np.ndarray | None = None) -> np.ndarray:
    """Pairs of rows, enough of them to connect the copies of each picture."""
    if len(signatures) < 2:
        return np.zeros((0, 2), np.int64)
    spectra = np.concatenate([_spectra(block) for block in in_blocks(signatures)])
    pairs = _candidates(spectra)
    labels = np.zeros(len(signatures)) if labels is None else labels
    found = [_are_copies(np.equal(*labels[block.T]), *signatures[block.T]) for block in in_blocks(pairs)]
    return pairs[np.concatenate(found)]


def connected(count: int, pairs: np.ndarray | None, *columns: np.ndarray) -> np.ndarray:
    """For each row, the lowest that it is joined to by pairs, or by equal values other than 0 in a column."""
    links = [] if pairs is None else [pairs]
    for values in columns:
        _, firsts, places = np.unique(values, return_index=True, return_inverse=True)
        links.append(np.stack([named := np.flatnonzero(values), firsts[places[named]]], axis=1))
    pairs = np.concatenate(links)
    roots = np.arange(count)
    while len(pairs := roots[pairs[roots[pairs[:, 0]] != roots[pairs[:, 1]]]]):
        np.minimum.at(roots, pairs.max(1), pairs.min(1))
        while not np.array_equal(roots, roots[roots]):
            roots = roots[roots]
    return roots


def _spectra(signatures: np.ndarray) -> np.ndarray:
    """Unit rows of the sizes of the lowest DCT coefficients, which mirroring does not change."""
    steps, frequencies = np.arange(GREY_SIDE) + 0.5, np.arange(_FREQUENCIES)
    basis = np.cos(np.pi * np.outer(frequencies, steps) / GREY_SIDE)
    # High frequencies are weaker, and would otherwise have no say.
    sizes = abs(basis @ signatures["grey"] @ basis.T) * np.add.outer(frequencies, frequencies)
    spectra = sizes.reshape(len(signatures), -1)[:, 1:].round()
    spectra -= spectra.mean(1, keepdims=True)
    spectra[:, 0] += ~spectra.any(1)  # plain pictures are all alike
    return (spectra / np.linalg.norm(spectra, axis=1, keepdims=True)).astype(np.float32)


def _candidates(spectra: np.ndarray) -> np.ndarray:
    count, centre, found = len(spectra), spectra.mean(0), np.zeros(0, np.int64)
    for sorting in range(_SORTINGS):
        noise = scramble(np.arange(spectra.shape[1] * _BITS, dtype=np.uint64), "copies", sorting)
        planes = (noise / 2.0**64 - 0.5).reshape(-1, _BITS).astype(np.float32)
        codes = np.packbits(spectra @ planes > centre @ planes, axis=1).view(">u4").ravel()
        order = np.argsort(codes, kind="stable")
        ordered, near = spectra[order], [found]
        for gap in range(1, min(_NEIGHBOURS + 1, count)):
            places = np.flatnonzero(np.einsum("ij,ij->i", ordered[:-gap], ordered[gap:]) > _LEAST_COSINE)
            ends = order[places], order[places + gap]
            near.append(np.minimum(*ends) * count + np.maximum(*ends))
        found = np.unique(np.concatenate(near))
    return np.stack(np.divmod(found, count), axis=1)


def _are_copies(has_same_label: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The limits are in levels of brightness. They were set on photographs, satellite tiles and drawings."""
    greys = [each["grey"] / np.float32(_GREY_STEPS) for each in (first, second)]
    means = [grey.mean((1, 2), keepdims=True) for grey in greys]
    one, other = (grey - mean for grey, mean in zip(greys, means, strict=True))
    contrast = np.maximum(one.std((1, 2)), other.std((1, 2)))
    coarse_contrast = np.maximum(_blurred(one).std((1, 2)), _blurred(other).std((1, 2)))
    # With little else to go by, a nearly plain picture must match its colour closely.
    slack = np.minimum(6, 0.2 + 3 * contrast)
    is_as_bright = abs(means[0] - means[1]).ravel() <= slack
    tints = [each["colour"] - each["colour"].mean(3, keepdims=True) for each in (first, second)]
    is_grey = (~tints[0].any((1, 2, 3)) | ~tints[1].any((1, 2, 3))) & (contrast > 1)

    are_copies = np.zeros(len(first), bool)
    for axes in _MIRRORS:
        difference = one - np.flip(other, axes)
        coarse = _blurred(difference)  # a small copy has lost the finest detail
        has_pattern = coarse.std((1, 2)) <= 0.6 * coarse_contrast + 0.01
        rows = np.flatnonzero(is_as_bright & has_pattern & (abs(coarse).max((1, 2)) <= 0.2 * (contrast + 30)))
        # Saving again leaves errors everywhere. Two drawings of one face differ strongly in one place.
        errors = abs(difference[rows]).reshape(len(rows), GREY_SIDE**2)
        limit = 0.15 * (contrast[rows] + 30) + 7 * np.median(errors, axis=1)
        # Where the labels differ, even a faint spot may be the reason.
        has_details = errors.max(1) <= np.where(has_same_label[rows], limit, limit / 4)
        tint_error = abs(tints[0][rows] - np.flip(tints[1][rows], axes)).max((1, 2, 3))
        are_copies[rows] |= has_details & (is_grey[rows] | (tint_error <= 2.5 * slack[rows]))
    return are_copies


def _blurred(greys: np.ndarray) -> np.ndarray:
    down = (greys[:, :-2] + 2 * greys[:, 1:-1] + greys[:, 2:]) / 4
    return (down[..., :-2] + 2 * down[..., 1:-1] + down[..., 2:]) / 4
