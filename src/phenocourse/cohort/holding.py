"""How a cohort holds its records: in shards, which are in memory or on disk."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from phenocourse.cohort.align import is_counted
from phenocourse.cohort.digests import cohort_digest, record_digests
from phenocourse.cohort.lazy import (
    Changed,
    LazyShards,
    Outline,
    Source,
    results_of,
    sources_of,
    taken,
)
from phenocourse.cohort.schema import (
    Schema,
    names,
)
from phenocourse.cohort.shard import Shard
from phenocourse.errors import InputError
from phenocourse.running import memory


@dataclass(frozen=True, eq=False, repr=False)
class Holding:
    schema: Schema
    shards: Sequence[Shard]
    notes: Mapping[str, int] = field(default_factory=dict)
    reading: Mapping[str, Any] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    # The files and directories that it was read from, which no output may replace. Never saved.
    input_paths: tuple[Path, ...] = ()

    def __len__(self) -> int:
        return sum(source.records for source in self.sources())

    def __getitem__(self, key: Any) -> Self:
        """The records at these positions: an integer, a slice, a list or a Boolean mask."""
        if not isinstance(key, slice):
            key = np.atleast_1d(key) if np.size(key) else np.empty(0, int)
            if key.dtype.kind not in "biu":
                raise InputError(
                    "Choose records by position or by a mask; cohort.ids gives their order."
                )
        return replace(self, shards=taken(self.shards, np.arange(len(self))[key]))

    @property
    def is_stored(self) -> bool:
        """Whether its shards stay on disk until they are used."""
        return isinstance(self.shards, LazyShards)

    def sources(self, cells: int | None = None) -> Sequence[Source]:
        """For `Parts`. Shards in memory are cut to about so many `cells`."""
        return sources_of(self.shards, cells)

    def each[Result](self, measure: Callable[[Shard], Result]) -> Iterator[Result]:
        """Its result for each shard. Workers read those on disk, if there is a cluster."""
        return results_of(self.shards, measure)

    def outline(self) -> Self:
        """The same with no features, which is far less to read."""
        shards = (
            LazyShards(list(map(Outline, self.sources())), False)
            if self.is_stored
            else tuple(shard.outline() for shard in self.shards)
        )
        return replace(self, schema=replace(self.schema, features=()), shards=shards)

    def changed(
        self,
        change: Callable[[Shard], Shard],
        of_outline: Callable[[Shard], Shard] | None = None,
        **fields: Any,
    ) -> Self:
        """With each shard passed through `change`, which keeps its records; on disk, lazily.

        `of_outline` does the same to an outline. `fields` are other changes, such as the schema.
        """
        if not isinstance(self.shards, LazyShards):
            return replace(self, shards=tuple(map(change, self.shards)), **fields)
        sources = [Changed(s, change, of_outline, s.records, s.cells) for s in self.sources()]
        is_sparse = is_counted(fields["schema"].features) if "schema" in fields else self.is_sparse
        return replace(self, shards=LazyShards(sources, is_sparse), **fields)

    def stacked(self) -> Shard:
        """All of it as one shard, for what can't stream."""
        if (
            self.is_stored
            and (size := 8 * sum(s.cells for s in self.sources())) > memory.limit() // 3
        ):
            raise InputError(
                f"This needs all of the cohort in memory, and its {size / 1e9:.1f} GB are over a "
                "third of what there is. Use a part of it, such as cohort[:100_000]."
            )
        return Shard.stack(list(self.shards))

    @property
    def ids(self) -> list[str]:
        if isinstance(self.shards, LazyShards):
            return self.shards.keys.ids.copy()
        return [id for shard in self.shards for id in shard.ids]

    @property
    def persons(self) -> list[str]:
        if isinstance(self.shards, LazyShards):
            return self.shards.keys.persons.copy()
        return [person for shard in self.shards for person in shard.persons]

    @property
    def lengths(self) -> np.ndarray:
        """The number of rows of each record."""
        if isinstance(self.shards, LazyShards):
            return self.shards.keys.lengths.copy()
        return np.concatenate([shard.lengths for shard in self.shards])

    @property
    def features(self) -> list[str]:
        return names(self.schema.features)

    @property
    def is_sparse(self) -> bool:
        return (self.shards if isinstance(self.shards, LazyShards) else self.shards[0]).is_sparse

    def digest(self) -> str:
        """One hash of all the ids and measurements, whatever the order of the records."""
        return self._digest

    @cached_property
    def _digest(self) -> str:
        return cohort_digest(self.each(record_digests))
