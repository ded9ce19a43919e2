"""Placing timed events in rows. A row stamped t holds nothing measured after t."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
import scipy.sparse as sp

from phenocourse.cohort.schema import Schema, Variable, get_pooling_kinds
from phenocourse.cohort.shard import ROUNDING, Matrix, Shard, carried_forward, offsets_of
from phenocourse.errors import InputError

MAX_ROWS_A_RECORD = 100_000
MAX_ROWS = 200_000_000
MAX_FEATURES = 1_000_000
MAX_CELLS = 2_000_000_000
USE_CONVERT = (
    "Make it a saved cohort with 'phenocourse convert' (pc.convert), which is read a shard at a "
    "time."
)
POOLED = "values that share a row with another of their feature, pooled"


@dataclass(frozen=True)
class Rows:
    """The rows of some records: every bin from first to last or, with no step, each time."""

    offsets: np.ndarray
    times: np.ndarray
    step: float | None = None

    @classmethod
    def grid(cls, first: np.ndarray, last: np.ndarray, step: float, width: int = 1) -> Rows:
        """From each record's earliest and latest times."""
        first = bins(first, step)
        spans = np.fmax(bins(last, step) - first + 1, 0)
        check_size(spans, width)
        lengths = spans.astype(np.int64)
        offsets = offsets_of(lengths)
        times = (np.arange(offsets[-1]) + np.repeat(first - offsets[:-1], lengths)) * step
        return cls(offsets, times.round(10) + 0.0, step)

    @classmethod
    def place(
        cls, record: np.ndarray, time: np.ndarray, records: int, step: float | None, width: int = 1
    ) -> tuple[Rows, np.ndarray]:
        """The rows that these events make, and the row of each."""
        if step is not None:
            rows = cls.grid(*extent(record, time, records), step, width)
            return rows, rows.locate(record, time)
        rises, later = np.diff(record), np.diff(time)
        order = None
        if ((rises < 0) | ((rises == 0) & (later < 0))).any():
            order = np.argsort(time)
            order = order[
                np.argsort(record[order].astype(np.min_scalar_type(records)), kind="stable")
            ]
            record, time = record[order], time[order]
            rises, later = np.diff(record), np.diff(time)
        is_new = np.ones(len(time), bool)
        is_new[1:] = (rises != 0) | (later != 0)
        row = np.cumsum(is_new) - 1
        if order is not None:
            row[order] = row.copy()
        lengths = np.bincount(record[is_new], minlength=records)
        check_size(lengths, width)
        return cls(offsets_of(lengths), time[is_new]), row

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        lengths = np.concatenate([np.diff(own.offsets) for own in parts])
        return cls(offsets_of(lengths), np.concatenate([own.times for own in parts]), parts[0].step)

    @cached_property
    def _stamps(self) -> np.ndarray:
        """Complex numbers sort by record, then time."""
        return self.record_of_row + 1j * self.times

    @cached_property
    def _shift(self) -> np.ndarray:
        """What turns each record's bins into rows."""
        first = np.append(self.times, 0)[self.offsets[:-1]]
        return self.offsets[:-1] - np.rint(first / (self.step or 1))

    def locate(self, record: np.ndarray, time: np.ndarray) -> np.ndarray:
        """The row of each event, which must be among those that made the rows."""
        if self.step is not None:
            row = bins(time, self.step)
            row += self._shift.take(record)
            return row.astype(np.int64)
        return np.searchsorted(self._stamps, record + 1j * time)

    def find(self, record: np.ndarray, time: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `locate`, for any events; also which of them fall in a row."""
        row = self.locate(record, time)
        is_inside = (row >= self.offsets[record]) & (row < self.offsets[record + 1])
        if self.step is None:
            is_inside[is_inside] = self.times[row[is_inside]] == time[is_inside]
        return row, is_inside

    @property
    def record_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


def bins(time: np.ndarray, step: float) -> np.ndarray:
    scaled = time / step
    scaled -= ROUNDING
    return np.ceil(scaled, out=scaled)


def extent(record: np.ndarray, time: np.ndarray, records: int) -> tuple[np.ndarray, np.ndarray]:
    """Each record's earliest and latest time; NaN if it has none."""
    ends = np.full((2, records), np.nan)
    if len(record):
        starts = np.append(0, np.flatnonzero(record[1:] != record[:-1]) + 1)
        for which, result in zip((np.fmin, np.fmax), ends, strict=True):
            which.at(result, record[starts], which.reduceat(time, starts))
    return ends[0], ends[1]


def pool(
    out: np.ndarray,
    kinds: np.ndarray,
    row: np.ndarray,
    column: np.ndarray,
    time: np.ndarray,
    value: np.ndarray,
    repeats_count: bool = True,
    is_averaged: np.ndarray | None = None,
) -> tuple[int, int]:
    """Fill `out` with the sum of counts, the latest category or flag, and the mean of the rest.

    Returns how many values shared a cell with an earlier one, and how many of those were skipped
    as repeats: unless `repeats_count`, a value given twice for one time weighs once in a mean.
    The columns in which different values were averaged are set in `is_averaged`.
    """
    is_count, is_category = kinds == "count", np.isin(kinds, ["categorical", "binary"])
    out[:] = np.where(is_count, 0, np.nan) if is_count.any() else np.nan
    cells, cell = out.reshape(-1), row * len(kinds) + column
    # Each cell's last writer stands for it, so the work follows the events and not the cells.
    event = np.arange(len(cell))
    cells.view(np.int64)[cell] = event
    leader = cells.view(np.int64).take(cell)
    cells[cell] = value
    is_shared = leader != event
    if not (merged := int(np.count_nonzero(is_shared))):
        return 0, 0
    is_shared[leader[is_shared]] = True
    shared = np.flatnonzero(is_shared)
    if is_averaged is not None:
        differing = column[shared[value.take(shared) != value.take(leader.take(shared))]]
        is_averaged[differing[~(is_count | is_category)[differing]]] = True
    cell, column, time, value, leader = (
        a.take(shared) for a in (cell, column, time, value, leader)
    )
    weights = np.ones(len(shared))
    if not repeats_count:
        is_first = pl.DataFrame([cell, time, value]).hash_rows().is_first_distinct().to_numpy()
        weights *= is_first | is_count[column]
    sums, counts = (np.bincount(leader, w).take(leader) for w in (value * weights, weights))
    cells[cell] = np.where(is_count[column], sums, sums / counts)
    if (at := is_category[column]).any():
        # Ties go to the largest value, so that the order of a table's lines changes nothing.
        order = np.flatnonzero(at)[np.lexsort((value[at], time[at]))]
        cells[cell[order]] = value[order]
    return merged, len(shared) - int(weights.sum())


def pool_columns(
    kinds: np.ndarray,
    row: np.ndarray,
    time: np.ndarray,
    columns: np.ndarray,
    rows: int,
    is_averaged: np.ndarray | None = None,
) -> tuple[np.ndarray, int]:
    """`pool` for a matrix with a line an event; also how many values were merged."""
    if len(row) == rows and (np.diff(row) > 0).all():
        return columns, 0
    is_alone = np.bincount(row, minlength=rows)[row] == 1
    shared = np.flatnonzero(~is_alone)
    line, column = np.nonzero(~np.isnan(columns[shared]))
    line = shared[line]
    out = np.empty((rows, len(kinds)))
    merged, _ = pool(
        out, kinds, row[line], column, time[line], columns[line, column], True, is_averaged
    )
    out[row[is_alone]] = columns[is_alone]
    return out, merged


def latest(row: np.ndarray, time: np.ndarray, columns: np.ndarray, rows: int) -> np.ndarray:
    """Each row's last value, for labels and treatments, whose mean would be neither."""
    return pool_columns(np.full(columns.shape[1], "categorical"), row, time, columns, rows)[0]


def count(row: np.ndarray, column: np.ndarray, value: np.ndarray, shape: tuple[int, int]) -> Matrix:
    """Sums by row, as a sparse matrix."""
    return sp.csr_array((value, (row, column)), shape=shape)


def kinds_of(variables: Sequence[Variable]) -> np.ndarray:
    return np.array([variable.kind for variable in variables], str)


def rebinned(shard: Shard, schema: Schema, step: float, model: Sequence[Variable] = ()) -> Shard:
    """The same records in bins of another width, pooled as the `model`'s features were."""
    width = 1 if shard.is_sparse else len(schema.features)
    rows, row = Rows.place(shard.record_of_row, shard.times, len(shard), step, width)
    size, time = len(rows.times), shard.times
    if shard.is_sparse:
        line, column, value = shard.cells()
        features = count(row[line], column, value, (size, len(schema.features)))
    else:
        kinds = get_pooling_kinds(schema.features, model)
        features = pool_columns(kinds, row, time, shard.features, size)[0]
    return replace(
        shard,
        offsets=rows.offsets,
        times=rows.times,
        features=features,
        treatments=carried_forward(latest(row, time, shard.treatments, size), rows.offsets),
        dynamic_outcomes=latest(row, time, shard.dynamic_outcomes, size),
    )


def check_size(lengths: np.ndarray, width: int = 1) -> None:
    """Refuse, before any memory is taken, what a wrong step or time unit would produce."""
    if lengths.max(initial=0) > MAX_ROWS_A_RECORD:
        raise InputError(
            f"A record would have {lengths.max():,.15g} rows; the limit is {MAX_ROWS_A_RECORD:,}. "
            "Use a wider step, and check time_unit and the table's times."
        )
    check_width(width)
    if (rows := float(lengths.sum())) > MAX_ROWS:
        raise InputError(
            f"The cohort would have {rows:,.0f} rows or more; the limit is {MAX_ROWS:,}. Use a "
            "wider step or an earlier prediction_time."
        )
    if rows * width > MAX_CELLS:
        raise InputError(
            f"The cohort would have {rows:,.0f} rows of {width:,} features; the limit in memory "
            f"is {MAX_CELLS:,} cells. {USE_CONVERT} Or use a wider step, an earlier "
            "prediction_time, or a lower max_features."
        )


def check_width(features: int) -> None:
    if features > MAX_FEATURES:
        raise InputError(
            f"The data has over {MAX_FEATURES:,} features, which is the limit. Check that feature "
            "names the right column."
        )
