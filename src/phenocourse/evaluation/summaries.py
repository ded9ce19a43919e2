"""What people give an ordinary model: summaries of each record, or of each row's past."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort.schema import Schema, Variable
from phenocourse.cohort.shard import (
    Shard,
    dense,
    latest_rows,
    per_record,
    record_adder,
    record_runs,
    rows_of,
)
from phenocourse.core.reference import record_means
from phenocourse.core.scores import Indicators
from phenocourse.core.shards import chunks, map_sum
from phenocourse.core.tasks import Task
from phenocourse.evaluation.layout import LaidOut
from phenocourse.evaluation.targets import Target

COVARIATE, LENGTH, LAST, COUNT = "covariate", "record length", "last value", "times measured"
_OF_RECORDS = ("first value", LAST, "lowest", "highest", "mean", "spread", "late mean", COUNT)
_OF_ROWS = (LAST, "recent change", "rows since measured", COUNT)
_OF_CODES = (LAST, COUNT)
_RECENT_ROWS = 6
_MOST_COLUMNS = {False: 2400, True: 600}
_CELLS_AT_ONCE = 2**23


@dataclass(frozen=True)
class Summariser:
    """`kept` are the features' columns that it reads: all, or the commonest and most telling."""

    schema: Schema
    dynamic: bool
    kinds: tuple[str, ...]
    kept: np.ndarray

    @classmethod
    def of(
        cls, schema: Schema, data: LaidOut, dynamic: bool, tasks: Sequence[Task] = ()
    ) -> Summariser:
        kinds = _OF_CODES if data.is_sparse else _OF_ROWS if dynamic else _OF_RECORDS
        kept, most = (
            np.arange(len(Indicators(schema.features).owners)),
            _MOST_COLUMNS[dynamic] // len(kinds),
        )
        if len(kept) > most:
            places = np.argsort(np.argsort(-_merits(schema, data, tasks), kind="stable"))
            kept = np.sort(np.argsort(places.min(0), kind="stable")[:most])
        return cls(schema, dynamic, kinds, kept)

    @property
    def columns(self) -> list[tuple[str, str]]:
        """Each one's input, and its kind."""
        features = Indicators(self.schema.features).names
        columns = [(features[j], kind) for kind in self.kinds for j in self.kept]
        columns += [(name, COVARIATE) for name in Indicators(self.schema.covariates).names]
        return [*columns, ("rows", LENGTH), ("duration", LENGTH)]

    def of_kind(self, *kinds: str) -> np.ndarray:
        return np.flatnonzero([kind in kinds for _, kind in self.columns])

    def batches(
        self, data: LaidOut, wanted: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Of the `wanted` records, a few at a time: which lines they are, and their summaries."""
        width, offsets = len(self.columns), data.outline.offsets
        for records, shard in data.pieces(wanted):
            starts = shard.offsets if self.dynamic else np.arange(len(shard) + 1)
            runs = record_runs(starts, width, _CELLS_AT_ONCE)
            for run in runs:
                if len(lines := rows_of(offsets, records[run]) if self.dynamic else records[run]):
                    yield lines, self(shard.take(run) if len(runs) > 1 else shard)

    def at(self, data: LaidOut, wanted: np.ndarray) -> np.ndarray:
        """Of these records or rows alone, which are distinct and rising."""
        found = np.empty((len(wanted), len(self.columns)), np.float32)
        records = (
            np.unique(np.searchsorted(data.outline.offsets, wanted, "right") - 1)
            if self.dynamic
            else wanted
        )
        for lines, summaries in self.batches(data, records):
            place = np.searchsorted(wanted, lines).clip(None, len(wanted) - 1)
            is_wanted = wanted[place] == lines
            found[place[is_wanted]] = summaries[is_wanted]
        return found

    def __call__(self, shard: Shard) -> np.ndarray:
        """Nothing comes from after a record's prediction time, or after a row."""
        is_kept = (
            slice(None)
            if len(self.kept) == len(Indicators(self.schema.features).owners)
            else self.kept
        )
        if shard.is_sparse:
            shard, is_kept = (
                replace(shard, features=sp.csr_array(shard.features[:, is_kept])),
                slice(None),
            )
        indicators, parts = Indicators(self.schema.features), []
        for chunk in chunks([shard], 2**19):
            if not self.dynamic:
                # As for the model, a row that is there only for a label is no part of the record.
                chunk = chunk.keep_rows(chunk.is_in_time & (chunk.cells_by_row > 0))
            values = (
                dense(chunk.features)
                if chunk.is_sparse
                else indicators.expand(chunk.features)[:, is_kept]
            )
            values = values.clip(-1e15, 1e15).astype(np.float32)
            own = (_of_rows if self.dynamic else _of_records)(chunk, values)
            covariates = (
                Indicators(self.schema.covariates).expand(chunk.covariates).clip(-1e15, 1e15)
            )
            record, start = chunk.record_of_row, chunk.offsets[chunk.record_of_row]
            lengths = np.c_[np.arange(len(record)) - start + 1, chunk.times - chunk.times[start]]
            rest = (
                [covariates[record], lengths]
                if self.dynamic
                else [covariates, per_record(np.maximum, lengths, chunk.offsets, 0)]
            )
            parts.append(np.hstack([*own, *rest], dtype=np.float32))
        return np.concatenate(parts)


def _merits(schema: Schema, data: LaidOut, tasks: Sequence[Task]) -> np.ndarray:
    """For each column: how many records have it, and how far it goes with any outcome."""
    shard = data.outline
    columns: list[np.ndarray] = [np.zeros(len(shard))]
    for target in (
        t for task in tasks for t in Target.all_of(task, shard, shard.person_of_record, {})
    ):
        misses = (target.truth - target.truth.mean()) * (target.weights > 0)
        columns.append(np.bincount(target.record, misses, len(shard)))
    signals = np.column_stack(columns)
    signals /= np.linalg.norm(signals, axis=0) + 1e-12
    indicators = Indicators(schema.features)

    def sums(piece: tuple[np.ndarray, Shard]) -> tuple[np.ndarray, ...]:
        own, has = signals[piece[0]], piece[1].has(schema.features).astype(float)
        moments = () if data.is_sparse else _moments(_means(indicators, piece[1]), own)
        return np.asarray(has.sum(0)), has.T @ own, *moments

    counts, shared, *moments = map_sum(sums, data.pieces())
    telling = np.abs(shared).max(1) / np.sqrt(counts * (1 - counts / len(shard)) + 1e-3)
    counts, telling = counts[indicators.owners], telling[indicators.owners]
    if moments:
        known, total, squares, with_known, with_means = moments
        mean = total / known.clip(1)
        # The floor is what rounding leaves of a constant's spread.
        spread = np.sqrt(np.maximum(squares - total * mean, 1e-12 * squares)) + 1e-12
        telling = np.maximum(
            telling, np.abs(with_means - mean[:, None] * with_known).max(1) / spread
        )
    return np.array([counts, telling])


def _means(indicators: Indicators, shard: Shard) -> np.ndarray:
    """Categories go in as plain numbers: whether one is rare must not depend on the shard."""
    plain = tuple(map(Variable, indicators.names))
    expanded = (
        replace(own, features=indicators.expand(own.features), covariates=own.covariates[:, :0])
        for own in chunks([shard])
    )
    return np.vstack([record_means(own, plain, ())[1] for own in expanded], dtype=float)


def _moments(means: np.ndarray, signals: np.ndarray) -> tuple[np.ndarray, ...]:
    is_known, x = np.isfinite(means), np.nan_to_num(means, posinf=0, neginf=0)
    return is_known.sum(0), x.sum(0), (x * x).sum(0), is_known.T @ signals, x.T @ signals


def _of_records(shard: Shard, values: np.ndarray) -> list[np.ndarray]:
    adder, offsets = record_adder(shard.offsets), shard.offsets
    padded = np.vstack([values, np.full(values.shape[1], np.nan, np.float32)])
    if shard.is_sparse:
        return [padded[np.where(shard.lengths, offsets[1:] - 1, -1)], adder @ values]
    is_known, row = values == values, np.arange(len(values), dtype=np.int32)[:, None]
    first = per_record(np.minimum, np.where(is_known, row, len(values)), offsets, len(values))
    last = per_record(np.maximum, np.where(is_known, row, -1), offsets, -1)
    start, end = (shard.times[offsets[shard.record_of_row + at] - at] for at in (0, 1))
    is_late = (shard.times >= (start + end) / 2)[:, None]

    def mean(of: np.ndarray, where: np.ndarray) -> np.ndarray:
        counts = adder @ where.astype(np.float32)
        return adder @ np.where(where, of, 0) / np.where(counts, counts, np.nan)

    means = mean(values, is_known)
    return [
        *(np.take_along_axis(padded, rows, axis=0) for rows in (first, last)),
        *(per_record(which, values, offsets, np.nan) for which in (np.fmin, np.fmax)),
        means,
        np.sqrt(mean((values - means[shard.record_of_row]) ** 2, is_known)),
        mean(values, is_known & is_late),
        adder @ is_known.astype(np.float32),
    ]


def _of_rows(shard: Shard, values: np.ndarray) -> list[np.ndarray]:
    start, row = shard.offsets[shard.record_of_row], np.arange(len(values))
    given = values if shard.is_sparse else values == values
    running = np.cumsum(given, axis=0, dtype=float)
    counts = running - running[start] + given[start]
    if shard.is_sparse:
        return [values, counts]
    latest = latest_rows(given, shard.offsets)
    carried = np.take_along_axis(values, latest, axis=0)
    change = carried - carried[np.maximum(row - _RECENT_ROWS, start)]
    return [carried, change, np.where(counts > 0, row[:, None] - latest, np.nan), counts]
