"""A wide table's columns to a cohort's matrix, a run of whole records at a time."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from phenocourse.cohort.binning import POOLED, Rows, pool_columns
from phenocourse.cohort.blocks import Block, Blocks
from phenocourse.cohort.built import Column, Ledger, side_by_side
from phenocourse.cohort.schema import Variable, get_pooling_kinds, mark_averaged
from phenocourse.cohort.scratch import Store, discard
from phenocourse.cohort.shard import Matrix, record_runs
from phenocourse.files.table import REPEATS

# Pooling takes about ten times the bytes of these.
PART_CELLS = 2**21


class _Part(NamedTuple):
    """These `lines` fill the rows from `start` to `end`."""

    lines: slice
    start: int
    end: int


def pooled(
    columns: Sequence[Column],
    rows: Rows,
    record: np.ndarray,
    row: np.ndarray,
    time: np.ndarray,
    store: Store,
    ledger: Ledger,
    model: Sequence[Variable] = (),
) -> tuple[list[Variable], Matrix]:
    """On disk, the lines must be in order of their `record`. It uses the columns up."""
    variables = [variable for variable, _ in columns]
    parts = [_Part(slice(None), 0, len(rows.times))]
    if store.is_on_disk:
        lines = np.searchsorted(record, np.arange(len(rows.offsets), dtype=record.dtype))
        runs = record_runs(lines + rows.offsets, len(columns), 2 * PART_CELLS)
        parts = [
            _Part(slice(*lines[[a, b]].tolist()), *rows.offsets[[a, b]].tolist())
            for a, b in pairwise([*(run[0] for run in runs), len(lines) - 1])
        ]
    store.check_room(8 * len(columns) * (len(row) + len(rows.times)))
    job = partial(
        _pooled,
        columns,
        get_pooling_kinds(variables, model),
        store.keep(row),
        store.keep(time),
        store,
    )
    values, repeats, merged, is_averaged = zip(*store.results(job, parts, "Building"), strict=True)
    discard(*(own for _, own in columns))
    ledger.note(REPEATS, sum(repeats))
    ledger.note(POOLED, sum(merged))
    variables = mark_averaged(variables, np.any(is_averaged, axis=0))
    return variables, Blocks(values) if store.is_on_disk else values[0]


def _pooled(
    columns: Sequence[Column], kinds: np.ndarray, row: Any, time: Any, store: Store, part: _Part
) -> tuple[Matrix, int, int, np.ndarray]:
    row, time = np.asarray(row[part.lines]) - part.start, np.asarray(time[part.lines])
    values = side_by_side([(v, np.asarray(own[part.lines])) for v, own in columns], len(row))
    repeats = shared = np.flatnonzero(np.bincount(row)[row] > 1)
    if len(shared):
        lines = pl.DataFrame(
            np.column_stack([row[shared], time[shared], values[shared]]), orient="row"
        )
        repeats = shared[~lines.hash_rows().is_first_distinct().to_numpy()]
        values[repeats] = np.nan
    is_averaged = np.zeros(len(kinds), bool)
    values, merged = pool_columns(kinds, row, time, values, part.end - part.start, is_averaged)
    matrix = Block.of(values, store.shelf()) if store.is_on_disk else values
    return matrix, len(repeats), merged, is_averaged
