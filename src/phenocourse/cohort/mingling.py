"""Parts that each resemble the whole cohort, however it is sorted.

A model that takes many steps on one part would otherwise learn, in turn, that nobody dies and
that everybody does.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from phenocourse.cohort.lazy import Changed, Held, Joined, Source
from phenocourse.cohort.shard import Shard, offsets_of, record_adder

# Of a column's variance: how much may lie between the parts, beyond chance.
_MOST_BETWEEN = 0.002


def part_numbers(sources: Sequence[Source], count: int, slices: int) -> np.ndarray:
    """Each record's part. A shard is cut at random into `slices`, which are dealt out in turn."""
    rng = np.random.default_rng(0)
    return np.concatenate(
        [
            (n * slices + rng.permutation(source.records) % slices) % count
            for n, source in enumerate(sources)
        ]
    )


def even_part_numbers(sources: Sequence[Source], count: int) -> np.ndarray:
    """With as few slices as make the parts alike in all but features, since each slice is a
    read.
    """
    if count == 1 or all(isinstance(source, Held) for source in sources):
        return part_numbers(sources, count, count)
    columns = np.vstack([_by_record(source.outline()) for source in sources])
    columns -= columns.mean(0)
    chance, slices = 3 * count / len(columns), 1
    while True:
        numbers = part_numbers(sources, count, slices)
        sizes = np.bincount(numbers, minlength=count)
        between = [
            (np.bincount(numbers, own, count) ** 2 / sizes.clip(1)).sum() for own in columns.T
        ]
        is_alike = (between <= (_MOST_BETWEEN + chance) * np.square(columns).sum(0)).all()
        if slices >= count or (is_alike and sizes.min() > 0.7 * sizes.max()):
            return numbers
        slices = min(2 * slices, count)


def mingled(sources: Sequence[Source], numbers: np.ndarray) -> list[tuple[Source, np.ndarray]]:
    """Each part that has records, and their positions in the cohort. A number of -1 is left out."""
    starts, order = (
        offsets_of(np.array([s.records for s in sources])),
        np.argsort(numbers, kind="stable"),
    )
    parts: list[tuple[Source, np.ndarray]] = []
    for positions in filter(
        len, np.split(order, np.searchsorted(numbers[order], np.arange(numbers.max() + 1)))[1:]
    ):
        homes, firsts = np.unique(
            np.searchsorted(starts, positions, side="right") - 1, return_index=True
        )
        runs = zip(homes, np.split(positions, firsts[1:]), strict=True)
        parts.append(
            (Joined([some_of(sources[home], own - starts[home]) for home, own in runs]), positions)
        )
    return parts


def some_of(source: Source, records: np.ndarray) -> Source:
    """`records` rise."""
    if len(records) == source.records:
        return source
    if isinstance(source, Held) and source.chosen is None:
        return Held(source.shard, records)
    take = partial(Shard.take, records=records)
    return Changed(source, take, take, len(records), source.cells * len(records) // source.records)


def _by_record(shard: Shard) -> np.ndarray:
    dynamic = record_adder(shard.offsets) @ np.nan_to_num(shard.dynamic_outcomes)
    columns = np.c_[shard.static_outcomes, shard.event_kinds, shard.covariates, shard.groups]
    return np.c_[np.nan_to_num(columns), np.isnan(shard.static_outcomes), dynamic, shard.lengths]
