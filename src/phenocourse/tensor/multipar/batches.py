"""Records as the padded arrays that MultiPar's compiled functions take."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from phenocourse.cohort.shard import Shard, latest_rows, offsets_of
from phenocourse.core.buckets import Bucket, Padding
from phenocourse.core.columns import HighLowColumns, high_low
from phenocourse.core.penalties import ties
from phenocourse.core.preparation import Preparation

# A static head reads exponentially weighted means over time: the last row, late, most, early.
# These are their time constants, in usual record durations; a negative one starts from the front.
_MEMORIES = np.array([1 / 160, 1 / 12, 1 / 2, -1 / 6])
POOLS = len(_MEMORIES)
_RECENCY_LEVELS, _SCORE_LEVELS, _UNKNOWN = 200, 49, -128


class Compact(NamedTuple):
    """High, low and measured columns in 2 bytes a feature, where they would take 15.

    Each is the nearest of some levels, which moves a normal score by at most 0.01.
    """

    scores: Any
    recency: Any


class Inputs(NamedTuple):
    """Each array starts with the records; `present` marks the rows that are not padding.

    `counted` marks those that make up a record's strengths and summaries. `memory` is the share
    of a row's activity that smoothing takes from the row before.
    """

    rows: Any
    known: Any
    present: Any
    counted: Any
    pooling: Any
    memory: Any
    covariates: Any
    clock: Any
    targets: tuple[Any, ...]


@dataclass(frozen=True)
class Batch:
    """`records` are positions in the cohort; `slots` are their rows' places among the padded."""

    records: np.ndarray
    slots: np.ndarray
    held: Inputs

    @property
    def inputs(self) -> Inputs:
        if not isinstance(self.held.rows, Compact):
            return self.held
        rows, known, clock = _expanded(self.held.rows, self.held.present, self.held.clock)
        return self.held._replace(rows=rows, known=known, clock=clock)

    def by_record(self, padded: Any) -> np.ndarray:
        return np.asarray(padded)[: len(self.records)]

    def by_row(self, padded: Any) -> np.ndarray:
        array = np.asarray(padded)
        return array.reshape(-1, *array.shape[2:])[self.slots]


def make_batch(
    preparation: Preparation,
    shard: Shard,
    records: np.ndarray,
    bucket: Bucket,
    labelled: bool,
    capacity: int = 0,
    compact: bool = False,
) -> Batch:
    """`shard` holds just these records."""
    padding = Padding(shard, bucket)
    rows: Any
    if compact and isinstance(preparation.columns, HighLowColumns):
        scores, recency = preparation.columns.carried(shard)
        steps = np.fmax(np.rint(scores * _SCORE_LEVELS), _UNKNOWN).astype(np.int8)
        levels = (recency * _RECENCY_LEVELS + 0.5).astype(np.uint8)
        rows, known = (
            Compact(padding.rows(steps, _UNKNOWN), padding.rows(levels)),
            None,
        )
    else:
        values, known = preparation.columns.prepare(shard)
        rows = padding.matrix(values, capacity)
    tasks, context = preparation.tasks, preparation.context
    counted = padding.rows(_counted(shard, preparation.schema.step))
    inputs = Inputs(
        rows=rows,
        known=None if known is None else padding.rows(known),
        present=padding.present.astype(np.float32),
        counted=counted.astype(np.float32),
        pooling=_pooling(
            np.where(counted, padding.rows(shard.times), np.nan), context.usual_duration
        ),
        memory=padding.rows(_memory(shard, preparation), 1) if preparation.smoothness else None,
        covariates=padding.records(context.covariates(shard)),
        clock=padding.rows(context.clock(shard)) if any(task.dynamic for task in tasks) else None,
        targets=tuple(
            (padding.rows if task.dynamic else padding.records)(task.targets(shard), np.nan)
            for task in tasks
            if labelled
        ),
    )
    if isinstance(rows, Compact) and inputs.clock is not None:
        inputs = inputs._replace(clock=inputs.clock.astype(np.float16))
    return Batch(records, padding.slots, jax.device_put(inputs))


@jax.jit
def _expanded(compact: Compact, present: Any, clock: Any) -> tuple[Any, Any, Any]:
    scores, levels = (part.astype(np.float32) for part in compact)
    scores = jax.numpy.where(scores == _UNKNOWN, np.nan, scores / _SCORE_LEVELS)
    rows, known = high_low(scores, levels / _RECENCY_LEVELS)
    return (
        rows,
        known & (present[..., None] > 0),
        None if clock is None else clock.astype(np.float32),
    )


def in_order(
    batches: Iterable[tuple[np.ndarray, np.ndarray]], repeats: np.ndarray | None = None
) -> np.ndarray:
    """Join (records, results) pairs in the cohort's order; `repeats` is each record's lines."""
    records, results = (np.concatenate(parts) for parts in zip(*batches, strict=True))
    keys = records if repeats is None else np.repeat(records, repeats[records])
    return results[np.argsort(keys, kind="stable")]


def _counted(shard: Shard, step: float | None) -> np.ndarray:
    """Rows with a measurement and, on a grid, those between them, up to the prediction time.

    Any other row is there for a label or an unused column, and could give an outcome away.
    """
    measured = (shard.cells_by_row > 0) & shard.is_in_time
    if step is None:
        return measured
    so_far, record = offsets_of(measured), shard.record_of_row
    return (so_far[1:] > so_far[shard.offsets[record]]) & (
        so_far[:-1] < so_far[shard.offsets[record + 1]]
    )


def _memory(shard: Shard, preparation: Preparation) -> np.ndarray:
    """A row that is there only for a label changes nothing; none of this looks at later rows."""
    is_used, record = shard.cells_by_row > 0, shard.record_of_row
    so_far = offsets_of(is_used)
    has_begun = so_far[:-1] > so_far[shard.offsets[record]]
    is_used |= has_begun & (preparation.schema.step is not None)
    earlier = np.roll(latest_rows(is_used[:, None], shard.offsets)[:, 0], 1)
    weights = ties(
        shard.times - shard.times[earlier], preparation.usual_gap, preparation.smoothness
    )
    return (has_begun * np.where(is_used, weights / (1 + weights), 1)).astype(np.float32)


def _pooling(times: np.ndarray, usual_duration: float) -> np.ndarray:
    to_last = np.fmax.reduce(times, axis=1, keepdims=True) - times
    from_first = times - np.fmin.reduce(times, axis=1, keepdims=True)
    distances = np.stack([to_last if memory > 0 else from_first for memory in _MEMORIES], axis=-1)
    # The cap keeps tiny weights from turning denormal, which processors multiply slowly.
    weights = np.nan_to_num(np.exp(-np.minimum(distances / np.abs(_MEMORIES * usual_duration), 25)))
    return (weights / np.maximum(weights.sum(1, keepdims=True), 1)).astype(np.float32)
