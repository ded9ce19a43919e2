"""The data of a fit: dense, gapped, sparse or compressed, behind the same two products."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort.shard import Matrix, offsets_of, record_adder, record_runs, rows_of, stacked
from phenocourse.core.penalties import ties
from phenocourse.running.devices import gpu_for
from phenocourse.tensor.parafac2 import kernels
from phenocourse.tensor.parafac2.kernels import CACHED_CELLS, OnHost, runs
from phenocourse.tensor.parafac2.layout import Bases, Index, Layout
from phenocourse.tensor.parafac2.splines import spline_bases
from phenocourse.tensor.parafac2.terms import Terms

if TYPE_CHECKING:
    from phenocourse.tensor.parafac2.accelerator import OnDevice


@dataclass(frozen=True)
class Slices:
    """Stacked rows. `values` is zero where not `known`; `squares` is each record's sum of squares.

    Compressed slices stand for `values @ axes.T`, and keep the squares of the data itself.
    With `gpu`, the values stay on one from their first product, if it has room.
    """

    values: Matrix
    known: np.ndarray | None
    times: np.ndarray
    layout: Layout
    squares: np.ndarray
    axes: np.ndarray | None = None
    gpu: bool = False
    _bases: dict[int, Bases] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, values: Matrix, times: np.ndarray, lengths: np.ndarray, rank: int) -> Slices:
        """From rows with NaN for gaps."""
        layout, known = Layout(lengths, rank), None
        if sp.issparse(values):
            values = values.astype(float, copy=False)
            squares = values.power(2).sum(1)
        elif any(np.isnan(values[part]).any() for part in runs(*values.shape)):
            # Gaps are fitted through residuals, for which single precision is ample.
            values = values.astype(np.float32)
            known = values == values
            bits = values.view(np.uint32)
            bits *= known
            squares = np.vecdot(values, values)
        else:
            values = values.astype(float, copy=False)
            squares = np.vecdot(values, values)
        return cls(values, known, times, layout, layout.totals(squares, layout.real))

    @classmethod
    def joined(cls, parts: Sequence[Slices]) -> Slices:
        """Samples of the data itself, as one."""
        times = np.concatenate([own.times for own in parts])
        lengths = np.concatenate([own.layout.lengths for own in parts])
        return cls.of(
            stacked([own._gapped() for own in parts]), times, lengths, parts[0].layout.rank
        )

    def __reduce__(self) -> Any:
        """Without what it has cached, on a device or here."""
        own = self.values, self.known, self.times, self.layout, self.squares, self.axes, self.gpu
        return Slices, own

    def __sizeof__(self) -> int:
        """Dask goes by it in sparing a worker's memory."""
        return self.cells * (12 if self.is_sparse else 8 if self.known is None else 5)

    def __len__(self) -> int:
        return len(self.squares)

    @property
    def is_sparse(self) -> bool:
        return bool(sp.issparse(self.values))

    @property
    def cells(self) -> int:
        return int(self.values.nnz if self.is_sparse else self.values.size)

    @cached_property
    def on_device(self) -> OnDevice | None:
        if not (self.gpu and (gpu := gpu_for("auto"))):
            return None
        from phenocourse.tensor.parafac2.accelerator import OnDevice, has_room

        return OnDevice(self.values, self.known, gpu) if has_room(gpu, self.__sizeof__()) else None

    @cached_property
    def store(self) -> OnDevice | OnHost:
        return self.on_device or OnHost(self.values, self.known)

    @cached_property
    def offsets(self) -> np.ndarray:
        return offsets_of(self.layout.lengths)

    @cached_property
    def total(self) -> float:
        return float(self.squares.sum())

    @cached_property
    def record_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """For data with gaps: each record's total of each feature, and its count."""
        sums, counts = np.empty((2, len(self), self.values.shape[1]), np.float32)
        for records in record_runs(self.offsets, self.values.shape[1], 4 * CACHED_CELLS):
            offsets = self.offsets[records[0] : records[-1] + 2]
            adder, rows = record_adder(offsets - offsets[0]), slice(offsets[0], offsets[-1])
            sums[records], counts[records] = adder @ self.values[rows], adder @ self.known[rows]  # type: ignore[index]
        return sums, counts

    @cached_property
    def counts(self) -> np.ndarray:
        """Each record's known entries; the zeros of sparse data are known."""
        if self.known is None:
            return self.layout.lengths * self.values.shape[1]
        return self.record_sums[1].sum(1, float)

    def records_by_feature(self) -> np.ndarray:
        """How many records measure each feature."""
        if self.known is None:
            return np.full(self.values.shape[1], np.count_nonzero(self.counts))
        return np.count_nonzero(self.record_sums[1], axis=0)

    def feature_sums(self) -> tuple[np.ndarray, Any]:
        """Each feature's total, and its count."""
        if self.known is None:
            rows = self.values.shape[0]
            return np.ones(rows) @ self.values, rows
        sums, counts = self.record_sums
        return sums.sum(0, float), counts.sum(0, float)

    def record_levels(self, otherwise: np.ndarray, robust: bool = False) -> np.ndarray:
        """For dense data: each record's mean of each feature that it measures, or its median."""
        if not robust:
            sums, counts = self.record_sums
            return np.where(counts > 0, sums / np.maximum(counts, 1), otherwise)
        medians = self._record_medians
        return np.where(np.isnan(medians), otherwise, medians)

    def middle_sums(self) -> tuple[np.ndarray, Any]:
        """Those of the middle half of the records' medians, which gross errors barely move."""
        levels, place = np.sort(self._record_medians, axis=0), np.arange(len(self))[:, None]
        counts = (levels == levels).sum(0)
        is_middle = (place >= counts // 4) & (place < counts - counts // 4)
        return levels.sum(0, where=is_middle), is_middle.sum(0)

    def with_blank_records_as(self, typical: np.ndarray) -> Slices:
        """A record with nothing measured would otherwise follow the penalties down to zero."""
        is_blank = np.repeat(self.counts == 0, self.layout.lengths)
        if self.known is None or not is_blank.any():
            return self
        values = np.where(is_blank[:, None], typical, self._gapped())
        return Slices.of(values, self.times, self.layout.lengths, self.layout.rank)

    def take(self, records: np.ndarray) -> Slices:
        rows = rows_of(self.offsets, records)
        return Slices(
            self.values[rows],
            None if self.known is None else self.known[rows],
            self.times[rows] if len(self.times) else self.times,
            Layout(self.layout.lengths[records], self.layout.rank),
            self.squares[records],
            self.axes,
        )

    def compressed(
        self, scores: np.ndarray, axes: np.ndarray, squares: np.ndarray, splines: int
    ) -> Slices:
        """Square slices that lose nothing of the data's `scores` on these orthonormal axes."""
        layout, rank = self.layout, self.layout.rank
        cores = layout.cores(scores, self.bases(splines))[0].reshape(-1, rank)
        square = Layout(np.minimum(layout.lengths, rank), rank)
        return Slices(cores[square.real], None, np.empty(0), square, squares, axes, self.gpu)

    def product(self, V: np.ndarray) -> np.ndarray:
        """X V, with zeros in the extra rows."""
        right = V if self.axes is None else self.axes.T @ V
        right = np.ascontiguousarray(right, self.values.dtype)
        (result,) = self.store.by_row(kernels.product, [], right)
        return self.layout.extended(result)

    def transposed_product(self, rows: np.ndarray) -> np.ndarray:
        """Xᵀ Z."""
        real = rows[self.layout.real].astype(self.values.dtype, copy=False)
        result = self.store.summed(kernels.transposed_product, [real])
        return result.T if self.axes is None else self.axes @ result.T

    def at_non_zeros(self, real_rows: np.ndarray, V: np.ndarray) -> np.ndarray:
        """Z Vᵀ at the entries that sparse data stores, a few thousand at a time."""
        row, column = self._row_of_entry, self.values.indices
        result = np.empty(len(row))
        for part in runs(len(row), V.shape[1]):
            left, right = real_rows.take(row[part], axis=0), V.take(column[part], axis=0)
            result[part] = np.einsum("ir,ir->i", left, right)
        return result

    def like_non_zeros(self, entries: np.ndarray) -> Matrix:
        values = self.values
        return sp.csr_array((entries, values.indices, values.indptr), shape=values.shape)

    def tracked(self, terms: Terms) -> Index:
        """The rows of Z that a step needs from the one before."""
        return self.layout.extra if self.is_compressible(terms) else slice(None)

    def is_compressible(self, terms: Terms) -> bool:
        return self.known is None and not terms.needs_rows

    def bases(self, splines: int) -> Bases:
        if splines and len(self.times) and splines not in self._bases:
            self._bases[splines] = spline_bases(self.layout, self.times, splines)
        return self._bases.get(splines, ())

    def roughness_slope(self, rows: np.ndarray, terms: Terms) -> np.ndarray:
        """L Z, where tr(Zᵀ L Z) weighs the squared changes between a record's real rows."""
        layout = self.layout
        weights = ties(np.diff(layout.extended(self.times)), terms.usual_gap, terms.smoothness)
        weights *= ((layout.position > 0) & (layout.position < layout.lengths[layout.record]))[1:]
        tension, slope = np.diff(rows, axis=0) * weights[:, None], np.zeros_like(rows)
        slope[1:] = tension
        slope[:-1] -= tension
        return slope

    def _gapped(self) -> np.ndarray:
        return self.values if self.known is None else np.where(self.known, self.values, np.nan)

    @cached_property
    def _record_medians(self) -> np.ndarray:
        """NaN where a record lacks the feature."""
        layout, values = self.layout, self.layout.extended(self._gapped())
        if len(layout.extra):
            values[layout.extra] = np.nan
        medians = []
        for part in layout.bucketed(values):
            part.sort(axis=1)
            counts = (part == part).sum(1, keepdims=True)
            middle = [
                np.take_along_axis(part, at, 1)[:, 0] for at in ((counts - 1) // 2, counts // 2)
            ]
            medians.append(np.mean(middle, axis=0, dtype=float))
        return layout.by_record(np.concatenate(medians))

    @cached_property
    def _row_of_entry(self) -> np.ndarray:
        return np.repeat(np.arange(self.values.shape[0]), np.diff(self.values.indptr))
