"""A fit's records in parts, and the factors that stay with each part."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from phenocourse.cohort.shard import offsets_of
from phenocourse.running.parts import Parts
from phenocourse.tensor.parafac2.slices import Slices
from phenocourse.tensor.parafac2.terms import Factors, Terms


@dataclass(frozen=True)
class Records:
    """`lengths` has each part's records' numbers of rows, and `total` is the sum of squares.

    `cells` counts the values that are stored. Some parts may have gaps, and others none.
    """

    parts: Parts[Slices]
    lengths: Sequence[np.ndarray]
    total: float
    cells: int
    has_gaps: bool

    @classmethod
    def of(cls, slices: Slices) -> Records:
        """One part, in this process."""
        has_gaps = slices.known is not None
        return cls(Here(slices), [slices.layout.lengths], slices.total, slices.cells, has_gaps)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def is_compressible(self, terms: Terms) -> bool:
        return not (self.has_gaps or terms.needs_rows)

    def take(self, records: np.ndarray) -> Slices:
        """A sample, which comes to this process."""
        home = np.searchsorted(self._starts, records, side="right") - 1
        parts = self.parts.take(homes := np.unique(home).tolist())
        chosen = parts.each([records[home == n] - self._starts[n] for n in homes])
        found = list(parts.results(Slices.take, chosen))
        if len(found) == 1:
            return found[0]
        return Slices.joined(found).take(np.argsort(np.argsort(home, kind="stable")))

    def whole(self) -> Slices:
        """All of them, where they are few."""
        if len(self.parts) == 1 and not (found := next(self.parts.results(same))).gpu:
            return found
        return self.take(np.arange(len(self)))

    def dealt(self, by_record: np.ndarray) -> Parts[np.ndarray]:
        return self.parts.each(np.split(by_record, self._starts[1:-1]))

    @cached_property
    def _starts(self) -> np.ndarray:
        return offsets_of(np.array([len(own) for own in self.lengths]))


class Solution(NamedTuple):
    """Each of the `parts` has these H and V too, beside its own W and rows."""

    H: np.ndarray
    V: np.ndarray
    parts: Parts[Any]

    @classmethod
    def of(cls, factors: Factors) -> Solution:
        return cls(factors.H, factors.V, Here(factors))

    def local(self) -> Factors:
        """Those of a sample, which is one part."""
        (factors,) = self.parts.results(same)
        return Factors(*factors[:4])

    def gram(self) -> np.ndarray:
        """WᵀW."""
        return self.parts.sum(_gram)

    def changed(self, change: Callable[..., Factors], *others: Solution) -> Solution:
        """For a change in which H and V owe nothing to the records. Parts make it when used."""
        parts = self.parts.lazy(change, *[own.parts for own in others])
        if isinstance(parts, Here):
            return Solution(parts.value.H, parts.value.V, parts)
        H, V, _, _ = change(*(own._shell() for own in (self, *others)))
        return Solution(H, V, parts)

    def _shell(self) -> Factors:
        return Factors(self.H, self.V, self.H[:0], self.H[:0])


class Here[Value](Parts[Value]):
    """A lone part, which stays in this process whatever cluster there is.

    Its jobs run at once: a small fit's sweeps are so short that planning them would show.
    """

    value: Value

    def __init__(self, value: Value) -> None:
        self.value = value

    def __len__(self) -> int:
        return 1

    def __repr__(self) -> str:
        return "<one part>"

    def take(self, chosen: Sequence[int]) -> Parts[Value]:
        return self

    def shared[Result](self, value: Result) -> Parts[Result]:
        return Here(value)

    def each[Result](self, values: Sequence[Result]) -> Parts[Result]:
        return Here(*values)

    def lazy[Result](self, job: Callable[..., Result], *others: Any) -> Parts[Result]:
        return Here(self.sum(job, *others))

    kept = state = lazy

    def results[Result](self, job: Callable[..., Result], *others: Any) -> Iterator[Result]:
        yield self.sum(job, *others)

    def sum[Result](self, job: Callable[..., Result], *others: Any) -> Result:
        return job(self.value, *[own.value for own in others])


def joined[Value](lone: Sequence[Parts[Value]]) -> Parts[Value]:
    """Undoes taking the parts one by one."""
    if len(lone) == 1:
        return lone[0]
    recipes, places = [own.recipes[0] for own in lone], [own.places[0] for own in lone]
    return replace(lone[0], recipes=recipes, places=places)


def stepped[Value](
    parts: Parts[Any], job: Callable[..., tuple[Any, Value]], *others: Parts[Any]
) -> tuple[Parts[Any], Value]:
    """One round. Of the job's two results, the first stays with its part; the second is summed."""
    if isinstance(parts, Here):
        own, sums = parts.sum(job, *others)
        return Here(own), sums
    both = parts.state(job, *others)
    return both.lazy(itemgetter(0)), both.sum(itemgetter(1))


def same[Value](value: Value) -> Value:
    return value


def _gram(factors: Factors) -> np.ndarray:
    return factors.W.T @ factors.W
