"""Batches of timed lines, in memory or on disk, and passes over them by batch or by record."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from phenocourse.cohort.binning import extent
from phenocourse.cohort.scratch import Store, discard
from phenocourse.cohort.shard import offsets_of

# Of the lines on disk, a job holds about so many at once.
PART_LINES = 2**22


class Lines(NamedTuple):
    """24 bytes a line. The arrays may be on disk, so a job reads only those that it needs."""

    record: Any
    time: Any
    key: Any
    value: Any

    def take(self, chosen: np.ndarray | slice) -> Lines:
        return Lines(
            *(part[chosen] for part in (self if isinstance(chosen, slice) else self.read()))
        )

    def read(self) -> Lines:
        return Lines(*map(np.asarray, self))


class Pile:
    """Jobs may run on workers, so they are plain functions, with all else bound by `partial`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.batches: list[Lines] = []

    def __len__(self) -> int:
        return sum(len(lines.record) for lines in self.batches)

    def append(self, lines: Lines) -> None:
        self.batches.append(_kept(self.store, lines))

    def put(self, at: int, lines: Lines) -> None:
        old, new = self.batches[at], _kept(self.store, lines)
        self.batches[at] = new
        if self.store.is_on_disk:
            discard(*(was for was, now in zip(old, new, strict=True) if was != now))

    def clear(self) -> None:
        for lines in self.batches:
            discard(*lines)
        self.batches.clear()

    def each(self, change: Callable[[Lines], Lines], label: str = "Sifting") -> None:
        """Replace the batches, holding few of the old ones at a time."""
        job = partial(_changed, self.store, change)
        for at, lines in enumerate(self.store.results(job, self.batches, label)):
            self.put(at, lines)

    def results[Result](self, measure: Callable[[Lines], Result], label: str) -> Iterator[Result]:
        return self.store.results(measure, self.batches, label)

    def sizes(self, records: int = 0) -> np.ndarray:
        """How many lines each record has, for at least so many `records`."""
        sizes = np.zeros(records, np.int64)
        for start, own in self.results(_sizes, "Counting"):
            if (more := start + len(own) - len(sizes)) > 0:
                sizes = np.append(sizes, np.zeros(more, np.int64))
            sizes[start : start + len(own)] += own
        return sizes

    def extent(
        self, size: int, keys: np.ndarray | None = None, by: str = "record"
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each record's (or key's) earliest and latest time, among lines whose `keys` are set."""
        first, last = np.full((2, size), np.nan)
        job = partial(_extent, by, None if keys is None or keys.all() else keys)
        for start, low, high in self.results(job, "Timing"):
            own = slice(start, start + len(low))
            first[own], last[own] = np.fmin(first[own], low), np.fmax(last[own], high)
        return first, last

    def runs(self, weights: np.ndarray, most: int) -> list[Run]:
        """The records in runs whose `weights` add up to about `most`.

        Each record's lines keep their order.
        """
        starts = np.unique(offsets_of(weights)[:-1] // most, return_index=True)[1]
        bounds = np.append(starts, len(weights)).astype(np.int32)
        run_of = np.repeat(
            np.arange(len(starts), dtype=np.min_scalar_type(len(starts))), np.diff(bounds)
        )
        self.each(partial(_grouped, run_of), "Sorting")
        ends = np.array(list(self.results(partial(_ends, bounds), "Dividing")))
        runs = []
        for n, (start, end) in enumerate(pairwise(bounds.tolist())):
            filled = np.flatnonzero(ends[:, n] < ends[:, n + 1]) if len(ends) else np.empty(0, int)
            batches = [self.batches[at] for at in filled.tolist()]
            runs.append(Run(start, end, batches, ends[filled, n : n + 2] if batches else None))
        return runs

    def parts(self, records: int = 1) -> list[Run]:
        """Runs that each fit in memory. If all the lines are there already, they are one."""
        if self.store.is_on_disk:
            return self.runs(self.sizes(records), PART_LINES)
        return [Run(0, records, self.batches, None)]


@dataclass(frozen=True, repr=False)
class Run:
    """The records from `first` to `end`. Their lines are these `spans` of the `batches`, or all."""

    first: int
    end: int
    batches: list[Lines]
    spans: np.ndarray | None

    def slices(self) -> list[Lines]:
        if self.spans is None:
            return self.batches
        pairs = zip(self.batches, self.spans.tolist(), strict=True)
        return [lines.take(slice(*span)) for lines, span in pairs]

    def joined(self, fields: int = 4) -> list[np.ndarray]:
        """The first `fields` of its `Lines`."""
        parts = list(zip(*(self.slices() or [_NO_LINES]), strict=True))[:fields]
        return [
            np.asarray(part[0]) if len(part) == 1 else np.concatenate(list(map(np.asarray, part)))
            for part in parts
        ]


_NO_LINES = Lines(*(np.empty(0, kind) for kind in (np.int32, float, np.int32, float)))


def _kept(store: Store, lines: Lines) -> Lines:
    return Lines(*map(store.keep, lines))


def _changed(store: Store, change: Callable[[Lines], Lines], lines: Lines) -> Lines:
    return _kept(store, change(lines))


def _from_least(numbers: np.ndarray) -> tuple[int, np.ndarray]:
    """A batch's result then grows with the records that it spans, and not with all of them."""
    least = int(numbers.min()) if len(numbers) else 0
    return least, numbers - least if least else numbers


def _sizes(lines: Lines) -> tuple[int, np.ndarray]:
    start, record = _from_least(np.asarray(lines.record))
    return start, np.bincount(record)


def _extent(by: str, keys: np.ndarray | None, lines: Lines) -> tuple[int, np.ndarray, np.ndarray]:
    owner, time = np.asarray(getattr(lines, by)), np.asarray(lines.time)
    if keys is not None:
        is_chosen = keys.take(lines.key)
        owner, time = owner[is_chosen], time[is_chosen]
    start, owner = _from_least(owner)
    return start, *extent(owner, time, owner.max(initial=-1) + 1)


def _grouped(run_of: np.ndarray, lines: Lines) -> Lines:
    record = np.asarray(lines.record)
    if (record[1:] >= record[:-1]).all():
        return lines
    run = run_of.take(record)
    return lines if (run[1:] >= run[:-1]).all() else lines.take(np.argsort(run, kind="stable"))


def _ends(bounds: np.ndarray, lines: Lines) -> np.ndarray:
    # The records need not be sorted inside a run for its ends to be found.
    return np.searchsorted(np.asarray(lines.record), bounds).astype(np.int32)
