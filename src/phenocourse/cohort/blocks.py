"""A cohort's features while they are converted: one matrix, in blocks of rows on disk."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort.shard import Matrix, offsets_of, stacked


class Block(NamedTuple):
    """The dense matrix, or a sparse one's three arrays."""

    arrays: tuple[Any, ...]
    shape: tuple[int, int]

    @classmethod
    def of(cls, matrix: Matrix, put: Callable[[np.ndarray], Any]) -> Block:
        arrays = (matrix.data, matrix.indices, matrix.indptr) if sp.issparse(matrix) else (matrix,)
        return cls(tuple(map(put, arrays)), matrix.shape)

    def rows(self, chosen: slice) -> Matrix:
        if len(self.arrays) == 1:
            return np.asarray(self.arrays[0][chosen])
        return sp.csr_array(tuple(map(np.asarray, self.arrays)), shape=self.shape)[chosen]


class Blocks:
    """As much of a matrix as cutting a shard into smaller ones needs."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._starts = offsets_of(np.array([block.shape[0] for block in blocks]))
        self.shape = int(self._starts[-1]), blocks[0].shape[1]
        self.is_sparse = len(blocks[0].arrays) > 1
        self.nnz = sum(len(block.arrays[0]) for block in blocks) if self.is_sparse else None

    def __getitem__(self, rows: np.ndarray) -> Matrix:
        if not len(rows):
            return self._blocks[0].rows(slice(0))
        start, end = int(rows.min()), int(rows.max()) + 1
        first, last = np.searchsorted(self._starts, [start, end - 1], side="right") - 1
        span = stacked(
            [
                self._blocks[n].rows(slice(max(start - int(at), 0), end - int(at)))
                for n, at in enumerate(self._starts[first : last + 1], first)
            ]
        )
        return span if np.array_equal(rows, np.arange(start, end)) else span[rows - start]
