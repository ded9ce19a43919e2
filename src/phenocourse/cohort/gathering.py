"""Events to a cohort's rows and cells, a run of whole records at a time."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from phenocourse.cohort.align import is_counted
from phenocourse.cohort.binning import POOLED, Rows, check_size, count, pool
from phenocourse.cohort.blocks import Block, Blocks
from phenocourse.cohort.built import Ledger
from phenocourse.cohort.events import EVENT_BYTES, Events
from phenocourse.cohort.piles import Lines, Pile, Run
from phenocourse.cohort.schema import Variable, get_pooling_kinds, mark_averaged
from phenocourse.cohort.scratch import IN_MEMORY, Store
from phenocourse.cohort.shard import Matrix, stacked
from phenocourse.cohort.vocabulary import Vocabulary
from phenocourse.files.table import REPEATS

# A run's arrays stay in the processor's cache.
RUN_EVENTS = 2**16
# A run that goes to disk has at most so many cells for each event that it could have.
_CELLS_AN_EVENT = 64


def gather(
    events: Events, vocabulary: Vocabulary, records: int, step: float | None, ledger: Ledger
) -> tuple[Rows, list[Variable], Matrix]:
    """The rows, the features, and their values. It uses the events up."""
    if not vocabulary.opens.all():
        events.each(partial(_opening, vocabulary.opens))
    variables, store = vocabulary.variables, events.store
    kinds = get_pooling_kinds(variables, vocabulary.model_features)
    job = _Gatherer(store, step, kinds, is_counted(variables), vocabulary.column, vocabulary.value)
    parts = list(store.results(job, events.parts(records), "Building"))
    events.clear()
    rows = Rows.joined([part.rows for part in parts])
    check_size(np.diff(rows.offsets))
    repeats = sum(part.repeats for part in parts)
    ledger.note(REPEATS, repeats)
    ledger.note(POOLED, sum(part.merged for part in parts) - repeats)
    variables = mark_averaged(variables, np.any([part.is_averaged for part in parts], axis=0))
    values = [block for part in parts for block in part.values]
    return rows, variables, Blocks(values) if store.is_on_disk else values[0]


class _Gathered(NamedTuple):
    """`is_averaged` marks the features of which different values were averaged."""

    rows: Rows
    values: list[Matrix]
    is_averaged: np.ndarray
    merged: int
    repeats: int


@dataclass(frozen=True, repr=False)
class _Gatherer:
    """Of one part of the records. `column` and `value` are the vocabulary's, by key."""

    store: Store
    step: float | None
    kinds: np.ndarray
    is_sparse: bool
    column: np.ndarray
    value: np.ndarray

    def __call__(self, part: Run) -> _Gathered:
        events, is_on_disk = Pile(IN_MEMORY), self.store.is_on_disk
        events.batches = part.batches
        if is_on_disk:
            record, *rest = part.joined()
            events.batches = [Lines(record - part.first, *rest)]
            del record, rest
        records, step = part.end - part.first, self.step
        width = 1 if self.is_sparse else len(self.kinds)
        # Only a matrix that is whole in memory has a limit to its cells.
        held, taken = (1, 0) if is_on_disk else (width, EVENT_BYTES * len(events))
        weights = lengths = events.sizes(records)
        if step is not None:
            rows = Rows.grid(*events.extent(records), step, held)
            lengths = np.diff(rows.offsets)
        if is_on_disk:
            weights = np.maximum(weights, lengths * width // _CELLS_AN_EVENT)
        runs = events.runs(weights, RUN_EVENTS)
        if step is None:
            placed = list(IN_MEMORY.results(_placed, runs, ""))
            rows = Rows.joined([own for own, _ in placed])
            check_size(np.diff(rows.offsets), held)
        self.store.check_room(taken + 8 * len(rows.times) * held)
        out = np.empty((0 if self.is_sparse or is_on_disk else len(rows.times), width))
        is_averaged, put = np.zeros(len(self.kinds), bool), self.store.shelf()

        def fill(n: int) -> tuple[Matrix, int, int]:
            record, time, key, value = runs[n].joined()
            start, end = rows.offsets[[runs[n].first, runs[n].end]].tolist()
            row = (
                placed[n][1].astype(np.int64) if step is None else rows.locate(record, time) - start
            )
            row, column, time, value = self._cells(row, key, time, value)
            if self.is_sparse:
                own, counts = count(row, column, value, (end - start, len(self.kinds))), (0, 0)
            else:
                own = np.empty((end - start, width)) if is_on_disk else out[start:end]
                counts = pool(
                    own,
                    self.kinds,
                    row,
                    column,
                    time,
                    value,
                    repeats_count=False,
                    is_averaged=is_averaged,
                )
            return Block.of(own, put) if is_on_disk else own, *counts

        blocks, merged, repeats = zip(*IN_MEMORY.results(fill, range(len(runs)), ""), strict=True)
        values = list(blocks) if is_on_disk else [stacked(blocks) if self.is_sparse else out]
        return _Gathered(rows, values, is_averaged, sum(merged), sum(repeats))

    def _cells(
        self, row: np.ndarray, key: np.ndarray, time: np.ndarray, value: np.ndarray
    ) -> list[np.ndarray]:
        """The row, column, time and value of the events that have a column."""
        column = self.column.take(key)
        if not np.isnan(self.value).all():
            given = self.value.take(key)
            value = np.where(given == given, given, value)
        cells = [row, column, time, value]
        return [own[column >= 0] for own in cells] if len(column) and column.min() < 0 else cells


def _placed(run: Run) -> tuple[Rows, np.ndarray]:
    record, time = run.joined(2)
    rows, row = Rows.place(record - run.first, time, run.end - run.first, None)
    return rows, row.astype(np.int32)


def _opening(opens: np.ndarray, lines: Lines) -> Lines:
    is_kept = opens.take(lines.key)
    return lines if is_kept.all() else lines.take(is_kept)
