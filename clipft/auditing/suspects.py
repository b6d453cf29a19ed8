"""Pick out wrong labels, wrong captions and outliers, in time and memory that grow linearly with the data."""

from collections.abc import Iterator, Sequence

import numpy as np

LIKELY_LABEL = 0.4  # below this score, most suspects are only hard cases
_BLOCK_CELLS = 2**22
_RIDGE = 1.0
_RIVALS, _SUGGESTIONS = 4096, 65536  # how many others each picture or caption is compared with, at most
_NEIGHBOURS, _FEWEST_PICTURES = 3, 20  # with more neighbours, all of a small class would be outliers
_WRONG_CAPTION = 0.03  # the share of the other pairings that fit better
_OUTLIER = 5.0  # robust standard deviations


def wrong_labels(
    images: np.ndarray, labels: Sequence[Sequence[int]], originals: np.ndarray
) -> Iterator[tuple[int, float, int, int]]:
    """A picture, its score, its class and a better one.

    Each picture is classified by a ridge regression on all the others, which is exact in closed form. The
    classes' prompts are left out, because their mistakes crowded out the real ones.
    `originals` gives each row's first copy. Only those are fitted, or a copy would vouch for its twin.
    """
    classes, mean = 1 + max(map(max, labels)), images.mean(0, dtype=float)
    spread, width = np.sqrt(max(1 - mean @ mean, 1e-12)), len(mean) + 1
    fitted = _blocks(np.unique(originals), width + classes)

    def block(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        targets = np.zeros((len(rows), classes))
        for place, row in enumerate(rows):
            targets[place, labels[row]] = 1
        return np.column_stack([(images[rows] - mean) / spread, np.ones(len(rows))]), targets

    gram, moments = _RIDGE * np.eye(width), np.zeros((width, classes))
    for features, targets in map(block, fitted):
        gram += features.T @ features
        moments += features.T @ targets
    inverse = np.linalg.inv(gram)
    weights = inverse @ moments

    def left_out(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        features, targets = block(rows)
        leverage = ((features @ inverse) * features).sum(1, keepdims=True)
        return targets - (targets - features @ weights) / (1 - leverage), targets

    # Ridge scores a rare class low, so each class is measured against what its own pictures get.
    totals, sizes = np.sum([np.sum([scores * own, own], axis=1) for scores, own in map(left_out, fitted)], 0)
    typical = ((totals + totals.sum() / sizes.sum()) / (sizes + 1)).clip(0.05)
    for rows in _blocks(np.arange(len(images)), width + classes):
        for row, scores in zip(rows, left_out(originals[rows])[0] / np.sqrt(typical), strict=True):
            given, scores[labels[row]] = scores[labels[row]], -np.inf
            for own, margin in zip(labels[row], scores.max() - given, strict=True):
                if margin > 0:
                    yield row, margin, own, int(scores.argmax())


def wrong_captions(
    images: np.ndarray, texts: np.ndarray, pairs: np.ndarray
) -> Iterator[tuple[int, float, int]]:
    """A row of `pairs`, its score and a better caption.

    Both must hold: other captions suit the picture better, and other pictures suit the caption better.
    """
    other_images, other_texts = (rows[_some(len(rows), _RIVALS)] for rows in (images, texts))
    candidates = _some(len(texts), _SUGGESTIONS)
    candidate_texts = texts[candidates]
    for rows in _blocks(np.arange(len(pairs)), max(_RIVALS, len(candidates))):
        image, text = images[pairs[rows, 0]], texts[pairs[rows, 1]]
        own = (image * text).sum(1, keepdims=True) + 1e-5  # a pair must not beat itself by rounding
        shares = np.sqrt((image @ other_texts.T > own).mean(1) * (text @ other_images.T > own).mean(1))
        wrong = np.flatnonzero(shares > _WRONG_CAPTION)
        better = candidates[(image[wrong] @ candidate_texts.T).argmax(1)]
        yield from zip(rows[wrong], shares[wrong], better, strict=True)


def outliers(images: np.ndarray) -> dict[int, float]:
    """By row, the pictures that are unusually far from their nearest neighbours. None may be a copy."""
    if len(images) < _FEWEST_PICTURES:
        return {}
    rivals, parts = _some(len(images), _RIVALS), []
    others = images[rivals]
    for rows in _blocks(np.arange(len(images)), len(rivals)):
        cosines = np.where(rows[:, None] == rivals, -1, images[rows] @ others.T)
        parts.append(1 - np.partition(cosines, -_NEIGHBOURS)[:, -_NEIGHBOURS:].mean(1))
    excess = np.concatenate(parts) - np.median(np.concatenate(parts))
    scores = excess / (1.4826 * np.median(abs(excess)) + 1e-6)
    return {row: scores[row] for row in np.flatnonzero(scores > _OUTLIER).tolist()}


def _blocks(rows: np.ndarray, width: int) -> list[np.ndarray]:
    return np.array_split(rows, 1 + len(rows) * width // _BLOCK_CELLS)


def _some(count: int, most: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:most]
