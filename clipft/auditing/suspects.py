"""Pick out wrong labels, wrong captions and outliers, in time and memory that grow linearly with the data."""

from collections.abc import Iterator, Sequence

import numpy as np

_BLOCK_CELLS = 2**22
_RIDGE, _ZERO_SHOT_SCALE = 0.5, 100
_RIVALS, _SUGGESTIONS = 4096, 65536  # how many others each picture or caption is compared with, at most
_NEIGHBOURS, _FEWEST_PICTURES = 3, 20  # with more neighbours, all of a small class would be outliers
_WRONG_CAPTION = 0.03  # the share of the other pairings that fit better
_OUTLIER = 5.0  # robust standard deviations


def wrong_labels(
    images: np.ndarray, prompts: np.ndarray, labels: Sequence[Sequence[int]], originals: np.ndarray
) -> Iterator[tuple[int, float, int, int]]:
    """A picture, its score, its class and a better one.

    Each picture is classified by a ridge regression on all the others, which is exact in closed form.
    `originals` gives each row's first copy. Only those are fitted, or a copy would vouch for its twin.
    """
    fitted, width = np.unique(originals), max(prompts.shape)
    mean = images.mean(0)
    spread = np.sqrt(max(1 - mean @ mean, 1e-12))

    def block(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The features, and two targets: the labels, and the model's own zero-shot answers."""
        answers = np.exp(_ZERO_SHOT_SCALE * (images[rows] @ prompts.T - 1).astype(float))
        targets = np.stack([np.zeros_like(answers), answers / answers.sum(1, keepdims=True)])
        for place, row in enumerate(rows):
            targets[0, place, labels[row]] = 1
        return np.column_stack([(images[rows] - mean) / spread, np.ones(len(rows))]), targets

    gram, moments = _RIDGE * np.eye(len(mean) + 1), np.zeros((2, len(mean) + 1, len(prompts)))
    for features, targets in map(block, _blocks(fitted, width)):
        gram += features.T @ features
        moments += features.T @ targets
    inverse = np.linalg.inv(gram)
    weights = inverse @ moments

    def left_out(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The labels, and how far the fit on the other pictures misses each target."""
        features, targets = block(rows)
        leverage = ((features @ inverse) * features).sum(1, keepdims=True)
        missed, unexplained = (targets - features @ weights) / (1 - leverage)
        return targets[0], missed, unexplained

    # Zero-shot answers count as far as they explain the misses, so names that mean nothing do no harm.
    # Ridge scores a rare class low, so each class is also measured against what its own pictures get.
    sums = np.zeros((5, len(prompts)))
    for truth, missed, extra in map(left_out, _blocks(fitted, width)):
        sums += np.sum([missed * extra, extra**2, truth * (truth - missed), truth * extra, truth], axis=1)
    trust = np.clip(sums[0].sum() / (sums[1].sum() + 1e-9), 0, 1)
    own_scores, sizes = sums[2] + trust * sums[3], sums[4]
    typical = ((own_scores + own_scores.sum() / sizes.sum()) / (sizes + 1)).clip(0.05)

    for rows in _blocks(np.arange(len(images)), width):
        truth, missed, extra = left_out(originals[rows])
        for row, scores in zip(rows, (truth - missed + trust * extra) / np.sqrt(typical), strict=True):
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
