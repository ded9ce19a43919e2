"""The arrays of some records: rows stacked one on another, never padded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort.schema import RECORD_ROLES, ROW_ROLES, Variable

# Dense, with NaN for "not measured"; or a CSR array, in which an absent entry is a zero.
Matrix = Any

# Absorbs the rounding of times such as 3 * 0.1, which would otherwise fall a whole bin late.
ROUNDING = 1e-9

_CLOCK = ("entry_times", "prediction_times", "follow_up", "event_kinds")
_BY_RECORD = ("ids", "persons", *_CLOCK, *RECORD_ROLES)
_BY_ROW = ("times", *ROW_ROLES)


@dataclass(frozen=True, eq=False)
class Shard:
    """Record k owns rows `offsets[k]:offsets[k + 1]`, in order of time.

    Its static outcomes are predicted from the rows up to `prediction_times[k]`, which may be inf.
    A censored outcome ends `follow_up[k]` after that, with the user's number `event_kinds[k]`.
    It came under observation at `entry_times[k]`, which is NaN unless the user gave it.
    """

    ids: np.ndarray
    persons: np.ndarray
    offsets: np.ndarray
    times: np.ndarray
    features: Matrix
    treatments: np.ndarray
    dynamic_outcomes: np.ndarray
    covariates: np.ndarray
    static_outcomes: np.ndarray
    prediction_times: np.ndarray
    groups: np.ndarray
    follow_up: np.ndarray
    event_kinds: np.ndarray
    entry_times: np.ndarray

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_sparse(self) -> bool:
        # While data is converted, its features are `Blocks`.
        return bool(getattr(self.features, "is_sparse", False) or sp.issparse(self.features))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def record_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def is_first(self) -> np.ndarray:
        """Which rows begin their record."""
        return np.diff(self.record_of_row, prepend=-1) > 0

    @property
    def person_of_record(self) -> np.ndarray:
        return numbered(self.persons)

    @property
    def person_of_row(self) -> np.ndarray:
        return np.repeat(self.person_of_record, self.lengths)

    def people_with(self, is_known: Matrix) -> np.ndarray:
        """How many people have each column set in any of their rows."""
        rows = len(self.times)
        adder = sp.csr_array(
            (np.ones(rows, np.float32), (self.person_of_row, np.arange(rows))), (len(self), rows)
        )
        return np.asarray(((adder @ is_known) > 0).sum(0))

    @property
    def cells_by_row(self) -> np.ndarray:
        """How many cells of each row are measured (non-zero, if sparse)."""
        if self.is_sparse:
            return np.diff(self.features.indptr)
        runs = np.array_split(self.features, self.features.size // 2**22 + 1)
        return np.concatenate([(own == own).sum(1) for own in runs])

    @property
    def is_in_time(self) -> np.ndarray:
        """Which rows come no later than their record's prediction time."""
        return self.times <= np.repeat(self.prediction_times, self.lengths) + ROUNDING

    def has(self, variables: Sequence[Variable]) -> Matrix:
        """Records by features: whether it was ever recorded. A count of zero was not."""
        is_given = self.features != 0
        if not self.is_sparse:
            is_count = np.array([variable.kind == "count" for variable in variables], bool)
            is_given = (self.features == self.features) & (is_given | ~is_count)
        return (record_adder(self.offsets) @ is_given) > 0

    def of(self, role: str) -> Matrix:
        return getattr(self, role)

    def take(self, records: np.ndarray) -> Shard:
        rows = rows_of(self.offsets, records)
        return replace(
            self,
            offsets=offsets_of(self.lengths[records]),
            **{name: self.of(name)[records] for name in _BY_RECORD},
            **{name: self.of(name)[rows] for name in _BY_ROW},
        )

    def outline(self) -> Shard:
        return replace(self, features=np.empty((len(self.times), 0)))

    def keep_rows(self, keep: np.ndarray) -> Shard:
        offsets = offsets_of(keep)[self.offsets]
        return replace(self, offsets=offsets, **{name: self.of(name)[keep] for name in _BY_ROW})

    def cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Row, column and value of each measured cell (each non-zero one, if sparse)."""
        return cells_of(self.features)

    def split_rows(self, stacked: Matrix) -> list[Matrix]:
        """Cut anything that has a row for each of the shard's rows into records."""
        return [stacked[a:b] for a, b in zip(self.offsets[:-1], self.offsets[1:], strict=True)]

    @staticmethod
    def stack(shards: Sequence[Shard]) -> Shard:
        if len(shards) == 1:
            return shards[0]
        offsets = offsets_of(np.concatenate([shard.lengths for shard in shards]))
        parts = {name: stacked([s.of(name) for s in shards]) for name in _BY_RECORD + _BY_ROW}
        return Shard(offsets=offsets, **parts)

    def state(self) -> dict[str, Any]:
        state = {part.name: self.of(part.name) for part in fields(self)}
        state |= {"ids": self.ids.tolist(), "persons": self.persons.tolist()}
        if self.is_sparse:
            parts = ("data", "indices", "indptr", "shape")
            state["features"] = {part: getattr(self.features, part) for part in parts}
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Shard:
        state = state | {name: np.array(state[name], object) for name in ("ids", "persons")}
        records = len(state["ids"])
        state = {
            "prediction_times": np.full(records, np.inf),
            "groups": np.empty((records, 0)),
            "follow_up": np.full(records, np.nan),
            "event_kinds": np.full(records, np.nan),
            "entry_times": np.full(records, np.nan),
        } | state
        if isinstance(csr := state["features"], dict):
            parts = csr["data"], csr["indices"], csr["indptr"]
            state["features"] = sp.csr_array(parts, shape=tuple(csr["shape"]))
        return cls(**state)


def cells_of(matrix: Matrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if sp.issparse(matrix):
        entries = matrix.tocoo()
        return entries.row, entries.col, entries.data
    rows, columns = np.nonzero(~np.isnan(matrix))
    return rows, columns, matrix[rows, columns]


def given_cells(
    matrix: Matrix, variables: Sequence[Variable]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cells that a long table would have a line for: a count of zero has none."""
    row, column, value = cells_of(matrix)
    is_count = np.array([variable.kind == "count" for variable in variables], bool)
    is_given = (value != 0) | ~is_count[column]
    return row[is_given], column[is_given], value[is_given]


def numbered(labels: Iterable[str]) -> np.ndarray:
    """A number for each label, from 0 in order of first appearance."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(label, len(numbers)) for label in labels], int)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def rows_of(offsets: np.ndarray, records: np.ndarray) -> np.ndarray:
    """The positions of these records' rows."""
    lengths = np.diff(offsets)[records]
    new = offsets_of(lengths)
    return np.arange(new[-1]) + np.repeat(offsets[records] - new[:-1], lengths)


def record_runs(offsets: np.ndarray, width: int, cells: int) -> list[np.ndarray]:
    """Runs of whole records, of about `cells` cells at `width` a row."""
    run = offsets[:-1] * width // cells
    return np.split(np.arange(len(run)), np.flatnonzero(np.diff(run)) + 1)


def stacked(parts: Sequence[Matrix]) -> Matrix:
    if sp.issparse(parts[0]):
        return sp.csr_array(sp.vstack(parts, format="csr"))
    return np.concatenate(parts)


def dense(matrix: Matrix) -> np.ndarray:
    return np.asarray(matrix.toarray() if sp.issparse(matrix) else matrix)


def per_record(reduce: np.ufunc, rows: np.ndarray, offsets: np.ndarray, empty: float) -> np.ndarray:
    """Reduce each record's rows to one; a record with no rows gets `empty`."""
    filled = offsets[1:] > offsets[:-1]
    result = np.full((len(filled), *rows.shape[1:]), empty, rows.dtype)
    if filled.any():
        result[filled] = reduce.reduceat(rows, offsets[:-1][filled], axis=0)
    return result


def record_adder(offsets: np.ndarray) -> Matrix:
    """The sparse matrix whose product with stacked rows is each record's sum."""
    rows = offsets[-1]
    return sp.csr_array(
        (np.ones(rows, np.float32), np.arange(rows), offsets), (len(offsets) - 1, rows)
    )


def latest_rows(measured: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """For each cell, its record's latest measured row so far, or else the record's first row."""
    latest = measured * np.arange(len(measured), dtype=np.int32)[:, None]
    starts = offsets[:-1][offsets[1:] > offsets[:-1]]
    latest[starts] = starts[:, None]
    return np.maximum.accumulate(latest, axis=0, out=latest)


def carried_forward(rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Fill each gap with the record's latest earlier value, never with a later one."""
    return np.take_along_axis(rows, latest_rows(~np.isnan(rows), offsets), axis=0)
