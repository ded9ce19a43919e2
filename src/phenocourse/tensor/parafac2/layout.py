"""Where records' rows lie: stacked for products with the data, in buckets for work by record."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from phenocourse.cohort.shard import offsets_of, rows_of
from phenocourse.core.buckets import Bucket, exact_buckets

Index = np.ndarray | slice
# For each bucket, orthonormal columns that its records' trajectories must lie in, or None.
Bases = Sequence[np.ndarray | None]


class Layout:
    """A record shorter than the rank gets `extra` rows, whose data is missing; the rest are `real`.

    Zeros in their place would bias the fit, since Q needs as many rows as columns.
    """

    def __init__(self, lengths: np.ndarray, rank: int) -> None:
        self.lengths, self.rank, self.heights = lengths, rank, np.maximum(lengths, rank)
        self.offsets = offsets_of(self.heights)
        self.record = np.repeat(np.arange(len(lengths)), self.heights)
        self.position = np.arange(self.offsets[-1]) - self.offsets[self.record]
        is_extra = self.position >= lengths[self.record]
        self.extra = np.flatnonzero(is_extra)
        self.real: Index = np.flatnonzero(~is_extra) if len(self.extra) else slice(None)
        self.is_square = len(self.record) == len(lengths) * rank

    def __reduce__(self) -> Any:
        return Layout, (self.lengths, self.rank)

    def extended(self, real_rows: np.ndarray) -> np.ndarray:
        """With zeros in the extra rows."""
        if not len(self.extra):
            return real_rows
        rows = np.zeros((len(self.record), *real_rows.shape[1:]))
        rows[self.real] = real_rows
        return rows

    def totals(self, values: np.ndarray, at: Index = slice(None)) -> np.ndarray:
        """Each record's sum of a value for each of the rows `at`."""
        return np.bincount(self.record[at], values, len(self.lengths))

    def norms(self, rows: np.ndarray) -> np.ndarray:
        """Of each record's columns."""
        return np.sqrt(np.add.reduceat(rows * rows, self.offsets[:-1]))

    def bucketed(self, rows: np.ndarray, bases: Bases = ()) -> list[np.ndarray]:
        """Records by rows by columns for each bucket, projected on `bases`."""
        parts = self._cut(rows.take(self._rows_by_length, axis=0))
        for part, basis in zip(parts, bases, strict=False):
            if basis is not None:
                np.matmul(basis, basis.mT @ part, out=part)
        return parts

    def stacked(self, fill: Callable[[int, slice, np.ndarray], object]) -> np.ndarray:
        """The rows that `fill(bucket's number, its span of records, out)` writes."""
        rows = np.empty((len(self.record), self.rank))
        for number, (span, out) in enumerate(zip(self._spans, self._cut(rows), strict=True)):
            fill(number, span, out)
        return rows.take(self._rows_by_record, axis=0)

    def cores(self, rows: np.ndarray, bases: Bases = ()) -> tuple[np.ndarray, WayBack]:
        """A square matrix for each record with its rows' Gram matrix, and the way back to rows."""
        rank, (order, _) = self.rank, self._buckets
        if self.is_square:
            return rows.reshape(-1, rank, rank), WayBack(self, [], rows[:0], len(order))
        parts, by_length = self.bucketed(rows, bases), np.empty((len(order), rank, rank))
        for part, span in zip(parts, self._spans, strict=True):
            np.matmul(part.mT, part, out=by_length[span])
        square = len(parts[0]) if parts[0].shape[1] == rank else 0
        by_length[square:] = _triangles(by_length[square:])
        by_length[:square] = parts[0] if square else 0
        return self.by_record(by_length), WayBack(self, parts, by_length, square)

    def by_record(self, by_length: np.ndarray) -> np.ndarray:
        """From the buckets' order of the records to their own."""
        return by_length.take(np.argsort(self._buckets[0]), axis=0)

    def _cut(self, rows: np.ndarray) -> list[np.ndarray]:
        parts, at = [], 0
        for bucket in self._buckets[1]:
            part = rows[at : (at := at + bucket.size * bucket.length)]
            parts.append(part.reshape(bucket.size, bucket.length, *rows.shape[1:]))
        return parts

    @cached_property
    def _buckets(self) -> tuple[np.ndarray, list[Bucket]]:
        return exact_buckets(self.heights)

    @cached_property
    def _spans(self) -> list[slice]:
        ends = offsets_of(np.array([bucket.size for bucket in self._buckets[1]])).tolist()
        return list(map(slice, ends, ends[1:], strict=False))

    @cached_property
    def _rows_by_length(self) -> np.ndarray:
        return rows_of(self.offsets, self._buckets[0])

    @cached_property
    def _rows_by_record(self) -> np.ndarray:
        places = np.empty_like(self._rows_by_length)
        places[self._rows_by_length] = np.arange(len(places))
        return places


class WayBack(NamedTuple):
    """From cores to rows. The first `square` records, by length, are their own cores."""

    layout: Layout
    parts: list[np.ndarray]
    triangles: np.ndarray
    square: int

    def rows(self, squares: np.ndarray) -> np.ndarray:
        layout, parts, triangles, square = self
        if layout.is_square:
            return squares.reshape(-1, layout.rank)
        turns = squares.take(layout._buckets[0], axis=0)
        _back_substitute(triangles[square:], turns[square:])
        return layout.stacked(
            lambda number, span, out: (
                np.copyto(out, turns[span])
                if span.stop == square
                else np.matmul(parts[number], turns[span], out=out)
            )
        )


def _triangles(grams: np.ndarray) -> np.ndarray:
    """The R of a QR decomposition, by Cholesky. A nudge keeps it invertible."""
    diagonal = np.einsum("krr->kr", grams)
    diagonal += 1e-12 * diagonal + 1e-24 * diagonal.sum(1, keepdims=True) + 1e-200
    return np.linalg.cholesky(grams, upper=True)


def _back_substitute(triangles: np.ndarray, right: np.ndarray) -> None:
    """Solves in place, a row of all the records at a time; NumPy has no batched solver for it."""
    for r in reversed(range(triangles.shape[1])):
        right[:, r] -= (triangles[:, r, None, r + 1 :] @ right[:, r + 1 :])[:, 0]
        right[:, r] /= triangles[:, r, r, None]
