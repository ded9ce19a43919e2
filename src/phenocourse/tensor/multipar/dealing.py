"""Dealing a cohort's records into batches, which stay fixed and stay with their part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from phenocourse.cohort import Cohort, lazy
from phenocourse.cohort.mingling import even_part_numbers, mingled
from phenocourse.cohort.shard import Shard
from phenocourse.core.buckets import Bucket, grouped, training_buckets
from phenocourse.core.folds import held_out
from phenocourse.core.losses import SQUARED
from phenocourse.core.preparation import Preparation
from phenocourse.core.registry import Registered
from phenocourse.running.cluster import active_client, worker_count
from phenocourse.running.devices import on_device
from phenocourse.running.parts import Parts
from phenocourse.tensor.multipar.batches import Batch, make_batch
from phenocourse.tensor.multipar.network import Network, Reading
from phenocourse.tensor.multipar.settings import MultiParSettings

# Enough for most of a part's batches to be full.
_SHARDS_A_PART = 8
# Beyond this many cells, prepared columns are kept compact.
_LARGE = 2**25
# Rows times prepared columns in a default batch, before padding. A step holds several copies.
_MAX_BATCH_CELLS = 2**24
# Labels behind the intercepts: all of them, or so many from all over the cohort.
_MOST_LABELS = 2**21


@dataclass(frozen=True)
class Common:
    """What every part shares. A worker holds one, so that its parts share their compiles."""

    network: Network
    preparation: Preparation
    device: str
    layout: Callable[[Shard], Shard]
    registered: Registered = field(default_factory=Registered)


class Plan(NamedTuple):
    """One part's batches of one side. `numbers` count through all the cohort's."""

    batches: list[tuple[Bucket, np.ndarray]]
    numbers: np.ndarray


@dataclass(repr=False)
class Side:
    """One part's training or validation batches. `frozen` has their readings once V is fixed."""

    common: Common
    batches: list[Batch]
    numbers: np.ndarray
    frozen: dict[int, Reading] = field(default_factory=dict)


@dataclass(frozen=True)
class Dealt:
    """`plans` and `sides` are for training, then validation. `counts` has each side's records,
    rows, and labels of each outcome. `targets` are every `stride`-th known one of each.
    """

    raw: Parts[Shard]
    common: Parts[Common]
    plans: Sequence[Sequence[Plan]]
    sides: Sequence[Parts[Side]]
    counts: np.ndarray
    targets: list[np.ndarray]
    stride: int
    width: int
    positions: Sequence[np.ndarray]


class _Survey(NamedTuple):
    """A line a record, but for `targets`."""

    lengths: np.ndarray
    strata: np.ndarray
    non_zeros: np.ndarray
    labels: np.ndarray
    targets: list[np.ndarray]


def deal(
    cohort: Cohort, common: Common, settings: MultiParSettings, rng: np.random.Generator
) -> Dealt:
    sources, positions = zip(*_sources(cohort, settings), strict=True)
    features = len(common.preparation.columns.indicators.owners)
    rows = int(cohort.lengths.sum())
    compact = rows * features > _LARGE
    # In bytes for each cell, with the padding.
    raw = Parts.of(sources, [source.cells * (4 if compact else 18) for source in sources])
    shared = raw.shared(common)
    is_dynamic = any(task.dynamic for task in common.preparation.tasks)
    stride = (rows if is_dynamic else len(cohort)) // _MOST_LABELS + 1
    surveys = list(raw.results(partial(_survey, settings.loss, stride), shared))
    back = np.argsort(np.concatenate(positions))
    lengths, strata, _, labels = (
        np.concatenate(own)[back] for own in list(zip(*surveys, strict=True))[:4]
    )
    size = settings.batch_size or int(np.clip(len(lengths) // 20, 8, 128))
    stays_sparse = cohort.is_sparse and common.network.loss is SQUARED and not settings.robust
    if not (settings.batch_size or stays_sparse):
        record_cells = max(lengths.mean(), 1) * len(common.preparation.columns.labels())
        size = int(np.clip(_MAX_BATCH_CELLS // record_cells, 1, size))
    shortest = int(settings.rank) if settings.solver == "alternating" else 1
    buckets = training_buckets(lengths, min(size, len(lengths)), shortest, len(sources))
    is_held, ids = (
        held_out(cohort.persons, strata, settings.validation, rng),
        np.array(cohort.ids, object),
    )
    plans: tuple[list[Plan], list[Plan]] = [], []
    number = capacity = 0
    for survey, places in zip(surveys, positions, strict=True):
        order = rng.permutation(np.argsort(ids[places]))
        for held, own in enumerate(plans):
            batches = grouped(order[is_held[places[order]] == held], survey.lengths, buckets)
            own.append(Plan(batches, number + np.arange(len(batches))))
            number += len(batches)
            capacity = max(
                [capacity, *(int(survey.non_zeros[records].sum()) for _, records in batches)]
            )
    by_record = np.c_[np.ones(len(lengths), int), lengths, labels]
    return Dealt(
        raw,
        shared,
        plans,
        [raw.kept(partial(_side, capacity, compact), shared, raw.each(own)) for own in plans],
        np.array([by_record[is_held == held].sum(0) for held in (False, True)]),
        [np.concatenate(own) for own in zip(*(survey.targets for survey in surveys), strict=True)],
        stride,
        worker_count(),
        positions,
    )


def _sources(cohort: Cohort, settings: MultiParSettings) -> list[tuple[lazy.Source, np.ndarray]]:
    """One process takes a cohort in memory as one part. Each worker gets as many as the next."""
    if settings.solver == "alternating" or not (cohort.is_stored or active_client()):
        return [(lazy.Held(cohort.stacked()), np.arange(len(cohort)))]
    workers, cells = worker_count(), sum(source.cells for source in cohort.sources())
    count = workers * -(-cells // (workers * _SHARDS_A_PART * lazy.SHARD_CELLS))
    return mingled(cohort.sources(), even_part_numbers(cohort.sources(), count))


def _survey(loss: str, stride: int, raw: Shard, common: Common) -> _Survey:
    shard, tasks = common.layout(raw), common.preparation.tasks
    common.preparation.check_values(shard, loss)
    strata, labels, targets = np.zeros(len(shard)), np.zeros((len(shard), len(tasks)), np.int32), []
    for n, task in enumerate(tasks):
        # Which of the events a record ever has.
        strata = 2 * strata + task.strata(shard)
        own = task.targets(shard)
        labels[:, n] = (
            np.bincount(shard.record_of_row, own == own, len(shard)) if task.dynamic else own == own
        )
        targets.append(own[own == own][::stride].copy())
    non_zeros = (
        np.diff(shard.features.indptr[shard.offsets])
        if shard.is_sparse
        else np.zeros(len(shard), int)
    )
    return _Survey(shard.lengths, strata, non_zeros, labels, targets)


def _side(capacity: int, compact: bool, raw: Shard, common: Common, plan: Plan) -> Side:
    with on_device(common.device):
        batches = [
            make_batch(
                common.preparation,
                common.layout(raw.take(records)),
                records,
                bucket,
                True,
                capacity,
                compact,
            )
            for bucket, records in plan.batches
        ]
    return Side(common, batches, plan.numbers)
