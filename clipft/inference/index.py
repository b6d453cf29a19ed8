"""Pictures that are embedded once and searched exactly: what `Model.index` returns."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic_core import to_jsonable_python

from clipft.data.picture_rows import PictureRows
from clipft.data.sample import Sample
from clipft.errors import ConfigError, DataError, did_you_mean
from clipft.inference.features import FeatureStore, readable, shortened
from clipft.inference.results import Results

_ROUNDING = 1e-6  # of a cosine


@dataclass(frozen=True, eq=False, repr=False)
class Index:
    """A folder's only column is `image`, and its hits have no `row`."""

    _encode: Callable[[Any], np.ndarray]
    _vectors: np.ndarray
    _columns: Mapping[str, Any]  # lists, or Arrow's arrays
    _picture: Callable[[int], Any]  # of a row, for a page or a notebook
    _has_rows: bool = True
    _groups: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(
        cls, encode: Callable[[Any], np.ndarray], rows: PictureRows, store: FeatureStore, dim: int | None
    ) -> "Index":
        kept: list[Any] = []
        pictures, vectors = [], np.empty(0)
        for samples, embeddings in embedded(rows, store, dim):
            if not kept:
                vectors = np.empty((rows.pictures.size or 0, embeddings.shape[1]), np.float32)
            vectors[len(kept) : len(kept) + len(samples)] = embeddings
            kept += rows.keys(samples)
            pictures += [sample.picture for sample in samples]
        columns = {name: [cells[row] for row in kept] for name, cells in rows.columns.items()}
        has_rows = bool(rows.layout)
        return cls(encode, vectors[: len(kept)], columns or {"image": kept}, pictures.__getitem__, has_rows)

    def __len__(self) -> int:
        return len(self._vectors)

    def search(self, query: Any, top: int = 5, distinct: str | None = None) -> Results:
        """The nearest to a text, an image or an embedding; one for each value of the column `distinct`."""
        if top < 1:
            raise ConfigError(f"top={top} must be at least 1.")
        groups = self._groups_by(distinct) if distinct else None
        scores = self._vectors @ (embedding := self._embedding(query))
        rows = np.arange(len(scores)) if groups is None else _best_of_each(groups, scores)
        if top < len(rows):
            rows = rows[scores[rows] >= np.partition(scores[rows], -top)[-top] - _ROUNDING]
        # BLAS rounds a row by its place, and copies of a picture must tie to keep the table's order.
        scores[rows] = np.einsum("ij,j", self._vectors[rows], embedding)
        found = rows[np.argsort(-scores[rows], kind="stable")[:top]].tolist()
        return Results([self._hit(row, float(scores[row])) for row in found], list(map(self._picture, found)))

    def _embedding(self, query: Any) -> np.ndarray:
        is_given = isinstance(query, np.ndarray) and query.shape[:-1] in ((), (1,))
        embedding = query.ravel().astype(np.float32) if is_given else self._encode(query)
        size = self._vectors.shape[1]
        if not (len(embedding) >= size and 0 < (length := np.linalg.norm(embedding[:size])) < math.inf):
            raise DataError(f"An embedding that is a query must have {size} finite numbers, and not all 0.")
        return embedding[:size] / length

    def _hit(self, number: int, score: float) -> dict[str, Any]:
        row = {name: _plain(cells[number : number + 1])[0] for name, cells in self._columns.items()}
        hit = {"image": row["image"], "score": score}
        return hit | {"row": _as_json(row)} if self._has_rows else hit

    def _groups_by(self, name: str) -> np.ndarray:
        """For each row, the first that has its value. A blank is no value, so such rows stay apart."""
        if name not in self._columns:
            raise ConfigError(
                f"distinct={name} is not a column.{did_you_mean(name, self._columns)}\n"
                f"The columns are: {', '.join(self._columns)}."
            )
        if name not in self._groups:
            firsts: dict[str, int] = {}
            texts = ("" if v is None or v != v else str(v).strip() for v in _plain(self._columns[name]))
            groups = (firsts.setdefault(text, row) if text else row for row, text in enumerate(texts))
            self._groups[name] = np.fromiter(groups, np.intp)
        return self._groups[name]


def embedded(rows: PictureRows, store: FeatureStore, dim: int | None) -> Iterator[tuple[list[Sample], Any]]:
    """Batches of the pictures that can be read. Every row of a table that is left out is named."""
    ids, counts = np.unique(rows.pictures.parts[0].picture_digests() >> 1, return_counts=True)
    batches = store.remembering(set(ids[counts > 1].tolist())).image_batches(rows.pictures)
    for batch in readable(batches, names_all=bool(rows.layout)):
        yield batch.samples, shortened(batch.embeddings, dim)


def _best_of_each(groups: np.ndarray, scores: np.ndarray) -> np.ndarray:
    best, first = np.full_like(scores, -np.inf), np.full_like(groups, len(groups))
    np.maximum.at(best, groups, scores)
    rows = np.flatnonzero(scores == best[groups])
    np.minimum.at(first, groups[rows], rows)
    return rows[first[groups[rows]] == rows]


def _plain(cells: Any) -> Sequence[Any]:
    return cells.to_pylist() if hasattr(cells, "to_pylist") else cells


def _as_json(value: Any) -> Any:
    """Dates and decimals become text, and NaN becomes None."""
    if isinstance(value, dict):
        return {name: _as_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str) else to_jsonable_python(value, bytes_mode="base64", fallback=str)
