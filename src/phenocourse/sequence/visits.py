"""The records that a fit learns from: whole in memory, or made a part at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from phenocourse.cohort import Cohort, lazy
from phenocourse.cohort.lazy import Changed, Held, Source
from phenocourse.cohort.mingling import mingled, part_numbers, some_of
from phenocourse.cohort.shard import Shard, offsets_of
from phenocourse.core.scores import Indicators
from phenocourse.running.cluster import alone
from phenocourse.running.parts import Parts
from phenocourse.sequence.packing import even_runs, like_lengths

# A cohort in memory with more cells than this, once dense, is prepared a part at a time too.
_WHOLE_CELLS = 2**26
# Of a sample. A cohort that is streamed may have little memory to spare.
_SAMPLE_CELLS, _STREAMED_SAMPLE_CELLS = 2**25, 2**22
# A shard may be a record or so over its size, and is not cut for that.
_SLACK = 1.25
_SLICES = 8


def is_streamed(cohort: Cohort) -> bool:
    return cohort.is_stored or width_of(cohort) * int(cohort.lengths.sum()) > _WHOLE_CELLS


def width_of(cohort: Cohort) -> int:
    return len(Indicators(cohort.schema.features).owners)


@dataclass(frozen=True, repr=False)
class Visits:
    """Its records are those at `places` in the `shards`, and the other arrays follow that order.

    Unless it `is_streamed`, there is one shard, and no `steps` are left to apply to it.
    """

    shards: Sequence[Shard]
    width: int
    is_streamed: bool
    places: np.ndarray
    lengths: np.ndarray
    persons: np.ndarray
    event_kinds: np.ndarray
    is_followed: np.ndarray
    steps: tuple[Callable[[Shard], Shard], ...] = ()

    @classmethod
    def of(cls, cohort: Cohort) -> Visits:
        """In order of id, so that the cohort's own order can't matter."""
        order = np.argsort(np.array(cohort.ids, str))
        if not is_streamed(cohort):
            return replace(cls.held(cohort.stacked().take(order)), width=width_of(cohort))
        kinds, ends = np.hstack([[s.event_kinds, s.follow_up] for s in cohort.outline().shards])
        by_record = cohort.lengths, np.array(cohort.persons, object), kinds, ends == ends
        lengths, persons, kinds, is_followed = (own[order] for own in by_record)
        return cls(
            cohort.shards, width_of(cohort), True, order, lengths, persons, kinds, is_followed
        )

    @classmethod
    def held(cls, shard: Shard) -> Visits:
        return cls(
            (shard,),
            shard.features.shape[1],
            False,
            np.arange(len(shard)),
            shard.lengths,
            shard.persons,
            shard.event_kinds,
            ~np.isnan(shard.follow_up),
        )

    def __len__(self) -> int:
        return len(self.places)

    @property
    def rows(self) -> int:
        return int(self.lengths.sum())

    @property
    def sample_cells(self) -> int:
        """The most that may be gathered in one place."""
        return _STREAMED_SAMPLE_CELLS if self.is_streamed else _SAMPLE_CELLS

    def through(self, step: Callable[[Shard], Shard]) -> Visits:
        """`step` keeps the records and their rows."""
        if self.is_streamed:
            return replace(self, steps=(*self.steps, step))
        return replace(self, shards=(step(self.shards[0]),))

    def only(self, chosen: np.ndarray) -> Visits:
        by_record = ("places", "lengths", "persons", "event_kinds", "is_followed")
        return replace(self, **{name: getattr(self, name)[chosen] for name in by_record})

    def take(self, records: np.ndarray) -> Shard:
        """A few of them, in memory."""
        found = Shard.stack(list(lazy.taken(self.shards, self.places[records])))
        return _through(self.steps, found)

    def bounded(self, rows: int) -> int:
        """So many rows, or as many as a sample of streamed records has room for."""
        return min(rows, self.sample_cells // self.width) if self.is_streamed else rows

    def drawn(self, rows: int, fewest: int, rng: np.random.Generator) -> np.ndarray:
        """Records at random, with about so many rows."""
        return rng.permutation(len(self))[: max(len(self) * rows // self.rows, fewest)]

    def outlines(self) -> Iterator[Shard]:
        """For the times of the rows. They have all the shards' records, with no steps applied."""
        return (source.outline() for source in lazy.sources_of(self.shards))

    def cut(self, is_whole: bool = False) -> list[tuple[Source, np.ndarray]]:
        """Each part, and its records' lengths. None is larger than a shard, once dense."""
        sources = lazy.sources_of(self.shards)
        found: list[tuple[Source, np.ndarray]] = []
        starts, order = offsets_of(np.array([s.records for s in sources])), np.argsort(self.places)
        groups = np.split(order, np.searchsorted(self.places[order], starts[1:-1]))
        most = int(_SLACK * lazy.SHARD_CELLS / (self.width + lazy.ROW_CELLS)) + 1
        for source, start, own in zip(sources, starts, groups, strict=False):
            for run in even_runs(self.lengths[own], self.rows if is_whole else most):
                part = some_of(source, self.places[own[run]] - start)
                stepped = partial(_through, self.steps)
                found.append(
                    (Changed(part, stepped, None, len(run), part.cells), self.lengths[own[run]])
                )
        return found

    def mingled(self, workers: int) -> list[tuple[Source, np.ndarray]]:
        """As `cut`, for gradient steps: each part is drawn from all over the cohort."""
        if not self.is_streamed and workers == 1:
            return self.cut(is_whole=True)
        sources, count = lazy.sources_of(self.shards), len(self.cut())
        slices = min(count, _SLICES) if isinstance(self.shards, lazy.LazyShards) else count
        numbers = part_numbers(sources, count, max(slices, -(-count // len(sources))))
        lengths = np.full(len(numbers), -1)
        lengths[self.places] = self.lengths
        stepped = partial(_through, self.steps)
        return [
            (Changed(part, stepped, None, part.records, part.cells), lengths[positions])
            for part, positions in mingled(sources, np.where(lengths < 0, -1, numbers))
        ]

    def parts(self) -> Parts[Shard]:
        """For one pass."""
        return parts_of([source for source, _ in self.cut()])

    def blocks[Part](
        self, rows: int, build: Callable[[Shard], Part], bytes_a_row: float
    ) -> Parts[list[Part]]:
        """For EM: records of like length together, about so many `rows` at a time.

        The cut depends on the data alone, so the workers and the memory change no sum.
        """
        if self.is_streamed:
            pieces = self.cut()
            job = partial(_blocks, build, rows // 4)
        else:
            (shard,), job = self.shards, partial(_block, build)
            runs = like_lengths(shard.ids[self.places], self.lengths, rows)
            pieces = [(Held(shard, self.places[run]), self.lengths[run]) for run in runs]
        sizes = [bytes_a_row * lengths.sum() for _, lengths in pieces]
        return parts_of([source for source, _ in pieces], sizes).kept(job)


def parts_of(sources: Sequence[Source], sizes: Sequence[float] | None = None) -> Parts[Shard]:
    """A lone part gains nothing from a worker."""
    with alone() if len(sources) == 1 else nullcontext():
        return Parts.of(sources, sizes)


def _through(steps: Sequence[Callable[[Shard], Shard]], shard: Shard) -> Shard:
    for step in steps:
        shard = step(shard)
    return shard


def _block[Part](build: Callable[[Shard], Part], shard: Shard) -> list[Part]:
    return [build(shard)]


def _blocks[Part](build: Callable[[Shard], Part], rows: int, shard: Shard) -> list[Part]:
    return [build(shard.take(run)) for run in like_lengths(shard.ids, shard.lengths, rows)]
