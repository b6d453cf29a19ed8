"""Two comparisons of thumbnails, each in about linear time.

`find_copies` recognises a picture that was resized, saved again, converted or mirrored. It sorts the pictures
by random projections, several times over, and compares only those that land side by side.

`likenesses` sees the same scene through a change of light and a small shift or turn. It is phase correlation
on thumbnails whose local contrast is evened out. The lighting and the outline that all the parts of one
product share then count for little, and each part's own marks for much.
"""

import numpy as np
from PIL import Image

from clipft.data.images import opened, orientation, to_rgb, upright
from clipft.util.hashing import permutation, scramble

DETAIL_SIDE, GREY_SIDE, COLOUR_SIDE = 32, 16, 4
SIGNATURE = np.dtype(
    [("grey", "<u2", (GREY_SIDE, GREY_SIDE)), ("colour", "u1", (COLOUR_SIDE, COLOUR_SIDE, 3))]
)
_GREY_STEPS = 256  # in one level of brightness, since a picture of the sea varies by less than a level
_FREQUENCIES, _SORTINGS, _BITS, _NEIGHBOURS = 8, 16, 32, 8
_LEAST_COSINE = 0.7  # between the spectra of two pictures that are worth comparing
_MIRRORS = ((), (1,), (2,), (1, 2))
_HIGHEST, _COARSE, _MOST_SHIFT = 11, 6, 5  # cycles across a thumbnail, twice; pixels of a thumbnail
DETAIL = np.dtype(("i1", (2 * _HIGHEST + 1, _HIGHEST + 1, 2)))  # the real and imaginary parts of a spectrum
_BLOCK, _NEAREST, _THINNING = 1024, 6, 8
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


def looks(data: bytes) -> bytes:
    """A picture's `SIGNATURE`, and then its `DETAIL`."""
    with opened(data) as image:
        exif_orientation, drafted = orientation(image), image.draft(None, (4 * GREY_SIDE, 4 * GREY_SIDE))
        box, rgb = drafted[1] if drafted else None, to_rgb(image)
        whole, sides = rgb.convert("F"), (DETAIL_SIDE, GREY_SIDE)
        greys = [whole.resize((side, side), Image.Resampling.BILINEAR, box, 8.0) for side in sides]
        tints = rgb.resize((COLOUR_SIDE, COLOUR_SIDE), Image.Resampling.BILINEAR, box, 16.0)
        fine, grey, colour = (np.asarray(upright(each, exif_orientation)) for each in (*greys, tints))
    return (grey * _GREY_STEPS).round().astype("<u2").tobytes() + colour.tobytes() + _detail(fine)


def find_copies(signatures: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Pairs of rows, enough of them to connect the copies of each picture."""
    if len(signatures) < 2:
        return np.zeros((0, 2), np.int64)
    pairs = _candidates(np.concatenate([_spectra(block) for block in _in_blocks(signatures)]))
    found = [_are_copies(np.equal(*labels[block.T]), *signatures[block.T]) for block in _in_blocks(pairs)]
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


def _detail(grey: np.ndarray) -> bytes:
    marks = grey - _BLUR @ grey @ _BLUR.T
    contrast = np.sqrt(_WIDE_BLUR @ marks**2 @ _WIDE_BLUR.T)
    spectrum = np.fft.rfft2(_WINDOW * marks / (contrast + 0.3 * np.median(contrast) + 0.05))[_DOWN, _ACROSS]
    spectrum /= abs(spectrum) ** 0.7 + 1e-3
    return (spectrum.view(np.float64) * 127 / max(1, abs(spectrum).max())).round().astype("i1").tobytes()


def likenesses(details: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The pairs of rows that are worth comparing, each one's likeness, and that of a typical pair."""
    pairs, spectra = _nearest_pairs(details, labels), _detail_spectra(details)
    found = [_correlations(*spectra[block.T]) for block in _in_blocks(pairs)]
    order = permutation(len(details), "likeness")
    some = spectra[order[np.count_nonzero(details, (1, 2, 3))[order] > 0][:_BLOCK]]
    by_chance = np.median(_correlations(some[1:], some[:-1])) if len(some) > 1 else 0
    return pairs, np.concatenate(found), float(by_chance)


def copy_likenesses(details: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """Each pair's likeness under the mirroring that suits it."""
    found = []
    for block in _in_blocks(pairs):
        first, second = (_detail_spectra(details[rows]) for rows in block.T)
        mirrors = second, second[:, ::-1], second.conj(), second[:, ::-1].conj()
        found.append(np.max([_correlations(first, mirror) for mirror in mirrors], axis=0))
    return np.concatenate(found)


def _detail_spectra(details: np.ndarray) -> np.ndarray:
    spectra = details.astype(np.float32).view(np.complex64)[..., 0]
    spectra *= _WEIGHTS
    spectra /= np.linalg.norm(spectra, axis=(1, 2), keepdims=True) + 1e-6
    return spectra


def _correlations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """At the best shift."""
    products = (first * second.conj()).reshape(len(first), _DOWN.size)
    return (products.view(np.float32) @ _WAVES.view(np.float32).T).max(1)


def _nearest_pairs(details: np.ndarray, labels: np.ndarray) -> np.ndarray:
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
                nearest = own[_nearest(vectors[own], vectors[own], min(_NEAREST + 1, len(own)))].T
                found.append((np.minimum(nearest, own) * count + np.maximum(nearest, own)).ravel())
            rows = rows[::_THINNING]  # until then, the frames of a still shot are all each other's nearest
    codes = np.sort(np.concatenate(found))
    pairs = np.stack(np.divmod(codes[np.diff(codes, prepend=-1) > 0], count), axis=1)
    return pairs[pairs[:, 0] != pairs[:, 1]]


def _blocks(vectors: np.ndarray) -> list[np.ndarray]:
    """Rows to compare with each other: neighbours in the data, and those that a k-means puts together."""
    cells, blocks = [], _in_blocks(np.arange(len(vectors)))
    centres = vectors[permutation(len(vectors), "centres")[: min(len(vectors) // _CELL, _BLOCK)]]
    for _ in range(_ROUNDS if len(blocks) > 1 else 0):
        nearest = np.concatenate([_nearest(vectors[block], centres, _PROBES) for block in blocks]).ravel()
        cells = np.split(np.argsort(nearest, kind="stable") // _PROBES, np.bincount(nearest).cumsum()[:-1])
        centres = _directions(np.stack([vectors[cell].sum(0) for cell in cells]))
    return blocks + [block for cell in cells if len(cell) for block in _in_blocks(cell)]


def _directions(vectors: np.ndarray) -> np.ndarray:
    """In small whole numbers, whose products are exact. A resume on another machine needs the same split."""
    vectors -= vectors.mean(1, keepdims=True)
    vectors *= 64 / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-6)
    return vectors.round(out=vectors)


def _nearest(queries: np.ndarray, others: np.ndarray, count: int) -> np.ndarray:
    scores = queries @ others.T
    scores += np.arange(len(others), dtype=np.float32) / _BLOCK  # processors break ties differently
    return np.argpartition(scores, -count)[:, -count:].copy()


def _in_blocks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, 1 + len(rows) // _BLOCK)
