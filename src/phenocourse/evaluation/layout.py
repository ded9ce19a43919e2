"""A cohort as a model lays it out, with only its outline in memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.shard import Shard
from phenocourse.core.estimator import Estimator


@dataclass(frozen=True)
class LaidOut:
    """`places` are those of the `outline`'s records among all that `read` yields."""

    outline: Shard
    is_sparse: bool
    read: Callable[[], Iterable[Shard]]
    places: np.ndarray

    @classmethod
    def of(cls, read: Callable[[], Iterable[Shard]]) -> LaidOut:
        outlines, sparse = zip(*((s.outline(), s.is_sparse) for s in read()), strict=True)
        outline = Shard.stack(outlines)
        return cls(outline, sparse[0], read, np.arange(len(outline)))

    def __len__(self) -> int:
        return len(self.outline)

    def take(self, records: np.ndarray) -> LaidOut:
        return replace(self, outline=self.outline.take(records), places=self.places[records])

    def pieces(self, wanted: np.ndarray | None = None) -> Iterator[tuple[np.ndarray, Shard]]:
        """The `wanted` records with their features, a shard at a time, and which they are."""
        records = np.arange(len(self)) if wanted is None else wanted
        records = records[np.argsort(self.places[records])]
        places, done = self.places[records], 0
        for shard in self.read():
            start, stop = np.searchsorted(places, [done, done + len(shard)])
            if stop > start:
                is_whole = stop - start == len(shard)
                yield (
                    records[start:stop],
                    shard if is_whole else shard.take(places[start:stop] - done),
                )
            done += len(shard)


def laid_out(model: Estimator, cohort: Cohort, labelled: bool = True) -> LaidOut:
    read = partial(model.preparation_.shards, cohort, labelled)
    shards = read()
    return LaidOut.of(read if cohort.is_stored else list(shards).copy)


def as_timed(model: Estimator, cohort: Cohort) -> Cohort:
    """With the prediction times of a model that sets its own, so that no check looks past them."""
    timed = getattr(model.preparation_, "timed", None)
    return timed(cohort) if timed else cohort


def outline_of(cohort: Cohort) -> Shard:
    return Shard.stack(list(cohort.outline().shards))
