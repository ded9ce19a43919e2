"""Shards that are made only when they are used, and forgotten after."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from phenocourse.cohort.shard import Shard, offsets_of, record_runs
from phenocourse.running.parts import Parts

# Of a shard on disk: 32 MB of numbers. A row weighs this many cells more, for what models keep of
# it.
SHARD_CELLS, ROW_CELLS = 2**22, 16


class Source(ABC):
    """Calling it gives its shard. It is small to send to a worker, unless its data is in memory."""

    records: int
    cells: int

    @abstractmethod
    def __call__(self) -> Shard: ...

    @abstractmethod
    def outline(self) -> Shard:
        """The shard with no features, which are most of its bytes."""


class Held(Source):
    """A shard in memory, or some of its records."""

    def __init__(self, shard: Shard, chosen: np.ndarray | None = None) -> None:
        self.shard, self.chosen = shard, chosen
        lengths = shard.lengths if chosen is None else shard.lengths[chosen]
        self.records, self.cells = len(lengths), int(lengths.sum()) * row_cells(shard)

    def __call__(self) -> Shard:
        return self.shard if self.chosen is None else self.shard.take(self.chosen)

    def outline(self) -> Shard:
        return Held(self.shard.outline(), self.chosen)()

    def __reduce__(self) -> Any:
        return Held, (self(),)


@dataclass(frozen=True, repr=False)
class Changed(Source):
    """`of_outline` does to an outline what `change` does to the whole; None reads the whole
    for it.
    """

    source: Source
    change: Callable[[Shard], Shard]
    of_outline: Callable[[Shard], Shard] | None
    records: int
    cells: int

    def __call__(self) -> Shard:
        return self.change(self.source())

    def outline(self) -> Shard:
        return self.of_outline(self.source.outline()) if self.of_outline else self().outline()


class Outline(Source):
    def __init__(self, source: Source) -> None:
        self.source, self.records, self.cells = source, source.records, source.cells

    def __call__(self) -> Shard:
        return self.source.outline()

    outline = __call__


class Joined(Source):
    """Several as one."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.records, self.cells = sum(s.records for s in sources), sum(s.cells for s in sources)

    def __call__(self) -> Shard:
        return Shard.stack([source() for source in self.sources])

    def outline(self) -> Shard:
        return Shard.stack([source.outline() for source in self.sources])


class Keys(NamedTuple):
    ids: list[str]
    persons: list[str]
    lengths: np.ndarray


class LazyShards(Sequence[Shard]):
    """Only the records' `keys` stay in memory."""

    def __init__(self, sources: Sequence[Source], is_sparse: bool) -> None:
        self.sources, self.is_sparse = tuple(sources), is_sparse

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, number: Any) -> Any:
        return self.sources[number]()

    def __iter__(self) -> Iterator[Shard]:
        return (source() for source in self.sources)

    def __reduce__(self) -> Any:
        return LazyShards, (self.sources, self.is_sparse)

    @cached_property
    def keys(self) -> Keys:
        ids: list[str] = []
        persons: list[str] = []
        lengths = []
        for shard in (source.outline() for source in self.sources):
            ids += shard.ids.tolist()
            persons += (shard.ids if (shard.ids == shard.persons).all() else shard.persons).tolist()
            lengths.append(shard.lengths)
        return Keys(ids, persons, np.concatenate(lengths))


def row_cells(shard: Shard) -> int:
    stored = (
        2 * shard.features.nnz // max(len(shard.times), 1)
        if shard.is_sparse
        else shard.features.shape[1]
    )
    return int(stored) + ROW_CELLS


def pieces(shard: Shard, cells: int) -> list[Source]:
    """Even runs of whole records, of at most about so many cells."""
    whole = Held(shard)
    if (count := -(-whole.cells // max(cells, 1))) <= 1:
        return [whole]
    return [
        Held(shard, run) for run in record_runs(shard.offsets, 1, len(shard.times) // count + 1)
    ]


def sources_of(shards: Sequence[Shard], cells: int | None = None) -> Sequence[Source]:
    if isinstance(shards, LazyShards):
        return shards.sources
    return [own for shard in shards for own in (pieces(shard, cells) if cells else [Held(shard)])]


def results_of[Result](
    shards: Sequence[Shard], measure: Callable[[Shard], Result]
) -> Iterator[Result]:
    return (
        Parts.of(shards.sources).results(measure)
        if isinstance(shards, LazyShards)
        else map(measure, shards)
    )


def taken(shards: Sequence[Shard], chosen: np.ndarray) -> Sequence[Shard]:
    """The records at these positions. Many of those on disk, in their own order, stay there."""
    sources = sources_of(shards)
    starts = offsets_of(np.array([source.records for source in sources]))
    home = np.searchsorted(starts, chosen, side="right") - 1
    order = np.argsort(home, kind="stable")
    by_source = np.split(chosen[order], np.searchsorted(home[order], np.arange(1, len(sources))))
    parts: list[Source] = []
    for source, start, own in zip(sources, starts, by_source, strict=False):
        if len(own) or (not len(chosen) and not parts):
            take = partial(Shard.take, records=own - start)
            parts.append(
                Changed(
                    source, take, take, len(own), source.cells * len(own) // max(source.records, 1)
                )
            )
    is_in_order = bool((np.diff(home) >= 0).all())
    if isinstance(shards, LazyShards):
        found = LazyShards(parts, shards.is_sparse)
        if is_in_order and sum(part.cells for part in parts) > 2 * SHARD_CELLS:
            return found
        whole = Shard.stack(list(results_of(found, _itself)))
    else:
        whole = Shard.stack([part() for part in parts])
    return (whole if is_in_order else whole.take(np.argsort(order)),)


def _itself(shard: Shard) -> Shard:
    return shard
