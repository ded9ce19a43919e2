"""Length buckets: few padded shapes, since each shape costs a compile."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort.shard import Matrix, Shard

# Compiling a shape takes about as long as a whole fit spends on this many rows.
_ROWS_A_COMPILE = 150_000
_SCORING_ROWS = 4096
_DENSE_CELLS = 2**24


@dataclass(frozen=True)
class Bucket:
    """A batch's shape: `size` records, each padded to `length` rows."""

    size: int
    length: int


class SparseRows(NamedTuple):
    """The non-zeros of a padded batch; `rows` counts through all of its records."""

    rows: Any
    columns: Any
    values: Any


def training_buckets(
    lengths: np.ndarray, batch_size: int, shortest: int = 1, parts: int = 1
) -> list[Bucket]:
    """The buckets with the least cost in padding and compiles, each with like rows a batch.

    Each of several `parts` leaves a batch or so of each bucket empty.
    """
    lengths = np.sort(np.maximum(lengths, shortest))
    overhead = _ROWS_A_COMPILE + (parts - 1) * batch_size * int(lengths.mean())
    edges = np.unique(
        np.append(np.quantile(lengths, np.linspace(0, 1, 201), method="higher"), lengths[-5:])
    )
    below = np.append(0, np.searchsorted(lengths, edges, side="right"))
    best: list[tuple[int, list[int]]] = [(0, [])]
    for end, edge in enumerate(edges.tolist(), 1):
        best.append(
            min(
                (cost + (below[end] - below[start]) * edge + overhead, [*chosen, edge])
                for start, (cost, chosen) in enumerate(best)
            )
        )
    chosen = best[-1][1]
    rows = batch_size * np.array(chosen)[np.searchsorted(chosen, lengths)].mean()
    return [Bucket(max(round(rows / length), 1), length) for length in chosen]


def scoring_buckets(usual: int, longest: int, width: int) -> list[Bucket]:
    """A fixed ladder, so that a record's shape depends on nothing but its own length."""
    rungs = [usual]
    while rungs[-1] < longest:
        rungs.append(rungs[-1] * 4)
    rows = min(_SCORING_ROWS, _DENSE_CELLS // width)
    return [Bucket(max(rows // length, 1), length) for length in rungs]


def exact_buckets(lengths: np.ndarray) -> tuple[np.ndarray, list[Bucket]]:
    """The records by length, and a bucket for each length: NumPy needs no padding."""
    found, counts = np.unique(lengths, return_counts=True)
    return np.argsort(lengths, kind="stable"), list(
        map(Bucket, counts.tolist(), found.tolist(), strict=False)
    )


def grouped(
    records: np.ndarray, lengths: np.ndarray, buckets: list[Bucket]
) -> list[tuple[Bucket, np.ndarray]]:
    """Deal `records` into evenly filled batches, each in the shortest bucket that holds it."""
    rung = np.searchsorted([bucket.length for bucket in buckets], lengths[records])
    return [
        (bucket, batch)
        for index, bucket in enumerate(buckets)
        if len(members := records[rung == index])
        for batch in np.array_split(members, -(-len(members) // bucket.size))
    ]


class Padding:
    """Moves a few records' arrays into a bucket's shape, and results back out."""

    def __init__(self, shard: Shard, bucket: Bucket) -> None:
        self.bucket = bucket
        self.present = np.arange(bucket.length) < self.records(shard.lengths)[:, None]
        self.slots = np.flatnonzero(self.present)

    def records(self, values: np.ndarray, fill: float = 0) -> np.ndarray:
        padded = np.full((self.bucket.size, *values.shape[1:]), fill, values.dtype)
        padded[: len(values)] = values
        return padded

    def rows(self, values: np.ndarray, fill: float = 0) -> np.ndarray:
        padded = np.full((self.present.size, *values.shape[1:]), fill, values.dtype)
        padded[self.slots] = values
        return padded.reshape(*self.present.shape, *values.shape[1:])

    def matrix(self, values: Matrix, capacity: int = 0) -> np.ndarray | SparseRows:
        """Dense rows, or the non-zeros of sparse ones with room for `capacity`."""
        if not sp.issparse(values):
            return self.rows(values)
        entries = values.tocoo()
        spare = (capacity or 4 ** int(np.ceil(np.log2(max(entries.nnz, 2**14)) / 2))) - entries.nnz
        parts = self.slots[entries.row].astype(np.int32), entries.col.astype(np.int32), entries.data
        return SparseRows(*(np.pad(part, (0, spare)) for part in parts))
