"""The bootstrap over people, as matrix products.

A replicate is a count for each person. Every metric is a function of sums over people, so the sums
of many replicates are one product, and nothing is sorted twice.

Very many people are drawn in small random groups. Those are as independent as the people are, so
the intervals mean the same, and the cost stops growing.
"""

from collections.abc import Callable, Iterator
from copy import copy
from typing import Any

import numpy as np
import scipy.sparse as sp

# From counts, people by replicates, to each metric's values, whose last axis is the replicates.
Scorer = Callable[[np.ndarray], dict[str, np.ndarray]]
Draws = dict[str, np.ndarray]

_COUNTS_A_BLOCK = 2**19
MOST_UNITS = 50_000
_MOST_COUNTS = 2**22
# An interval needs a value from nearly every replicate.
_LEAST_DEFINED = 0.9
_AMPLE_PEOPLE = 500
_TAIL = 0.025
# A tail this many standard errors from `_TAIL` would give the same verdict with another seed.
_DECISIVE_ERRORS = 3.5
# Limits on `Resamples.refine`: a multiple of the replicates, and people times replicates.
_MAX_REFINEMENT_FACTOR, _MAX_REFINEMENT_COUNTS = 32, 2**25


def units(people: int) -> np.ndarray:
    """For each person, what is drawn: they themselves, or their group."""
    if people <= MOST_UNITS:
        return np.arange(people)
    return np.random.default_rng(0).permutation(people) % MOST_UNITS


class Resamples:
    """All scorers meet the same replicates, so that their differences are paired.

    With very many people, it is quicker to number them by their `units` first.
    """

    def __init__(self, people: int, replicates: int, random_state: int | None) -> None:
        rng, self.people = np.random.default_rng(random_state), people
        self._unit = units(people) if people > MOST_UNITS else None
        self._blocks = list(_draw_blocks(min(people, MOST_UNITS), replicates, rng))
        self._refinement_seed = int(rng.integers(2**63))

    def among(self, people: np.ndarray) -> Resamples:
        """The same replicates, of these people alone."""
        part = copy(self)
        part.people = len(people)
        if self._unit is not None:
            part._unit = self._unit[people]
            return part
        counts = np.hstack([block[people] for block in self._blocks])
        part._blocks = np.array_split(
            counts, min(counts.size // _COUNTS_A_BLOCK + 1, len(self._blocks)), axis=1
        )
        return part

    def draws(self, scorer: Scorer) -> Draws:
        """Along the last axis: the estimate, then each replicate's value. NaN is undefined."""
        with np.errstate(divide="ignore", invalid="ignore"):
            parts = [scorer(counts) for counts in self._counts()]
        return {name: np.concatenate([part[name] for part in parts], axis=-1) for name in parts[0]}

    def refine(
        self, draws: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray], null: float
    ) -> np.ndarray:
        """Return `draws` with more replicates, while the seed could move an end across `null`.

        Parameters
        ----------
        draws
            The estimate of one statistic, then its replicates.
        statistic
            Computes that statistic from counts, as a `Scorer` does.
        null
            The value with which a verdict compares the interval.
        """
        if self._unit is not None:
            return draws
        limit = min(
            _MAX_REFINEMENT_FACTOR * (len(draws) - 1), _MAX_REFINEMENT_COUNTS // self.people
        )
        rng = np.random.default_rng(self._refinement_seed)
        while (count := min(len(draws) - 1, limit - len(draws) + 1)) > 0:
            tail = min(np.mean(draws[1:] <= null), np.mean(draws[1:] >= null))
            standard_error = np.sqrt(_TAIL * (1 - _TAIL) / (len(draws) - 1))
            if not tail or abs(tail - _TAIL) > _DECISIVE_ERRORS * standard_error:
                break
            with np.errstate(divide="ignore", invalid="ignore"):
                blocks = _draw_blocks(self.people, count, rng)
                draws = np.concatenate([draws, *(statistic(b.astype(float)) for b in blocks)])
        return draws

    def estimates(self, scorer: Scorer) -> Draws:
        with np.errstate(divide="ignore", invalid="ignore"):
            return {name: value[..., 0] for name, value in scorer(next(self._counts())).items()}

    def _counts(self) -> Iterator[np.ndarray]:
        yield np.ones((self.people, 1))
        for block in self._blocks:
            if self._unit is None:
                yield block.astype(float)
                continue
            pieces = min(self.people * block.shape[1] // _MOST_COUNTS + 1, block.shape[1])
            for piece in np.array_split(block, pieces, axis=1):
                yield piece.astype(float)[self._unit]


def _draw_blocks(people: int, replicates: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the counts of `replicates` bootstrap samples, in blocks of people by replicates."""
    width = int(np.clip(_COUNTS_A_BLOCK // people, 32, 128))
    for start in range(0, replicates, width):
        drawn = rng.integers(people, size=(min(width, replicates - start), people), dtype=np.int32)
        counts = np.array([np.bincount(one, minlength=people) for one in drawn], np.uint8)
        yield np.ascontiguousarray(counts.T)


def select_metric(scorer: Scorer, metric: str) -> Callable[[np.ndarray], np.ndarray]:
    return lambda counts: scorer(counts)[metric]


def subtract_metric(
    first: Scorer, second: Scorer, metric: str
) -> Callable[[np.ndarray], np.ndarray]:
    return lambda counts: first(counts)[metric] - second(counts)[metric]


def interval(draws: np.ndarray) -> tuple[float | None, float | None, float | None]:
    """The estimate, and its 95% percentile interval."""
    if not np.isfinite(draws[0]):
        return None, None, None
    defined = draws[1:][np.isfinite(draws[1:])]
    # With no miss in the sample, no replicate has one; that is no proof that there are none.
    if len(defined) < _LEAST_DEFINED * (len(draws) - 1) or not np.ptp(defined):
        return _steady(draws[0]), None, None
    lower, upper = np.quantile(defined, [_TAIL, 1 - _TAIL], method="weibull")
    return _steady(draws[0]), _steady(lower), _steady(upper)


def _steady(value: float) -> float:
    """The last digits of a sum depend on where its terms lie in memory."""
    return float(f"{value:.12g}")


def with_intervals(draws: Draws) -> dict[str, float | None]:
    """Columns `name`, `name_lower` and `name_upper`."""
    return {
        name + ending: value
        for name, values in draws.items()
        for ending, value in zip(("", "_lower", "_upper"), interval(values), strict=True)
    }


class Sums:
    """Adds up values, each of one person, under any counts of the people."""

    def __init__(self, person: np.ndarray, people: int) -> None:
        self.person, self.people = person, people

    def of(self, *values: Any) -> np.ndarray:
        """Its product with counts has a line for each of `values`."""
        return np.array([np.bincount(self.person, each, self.people) for each in values])

    def are_many(self, *sides: np.ndarray) -> bool:
        """Whether so many people are on each side that a score is `linear` in their counts."""
        return all(np.count_nonzero(np.bincount(self.person[s])) >= _AMPLE_PEOPLE for s in sides)

    def by(self, place: np.ndarray, places: int, values: np.ndarray) -> Any:
        """Its product with counts has a line for each place."""
        given = values != 0
        entries = values[given].astype(float), (place[given], self.person[given])
        return sp.csr_array(entries, shape=(places, self.people))


def linear(estimates: dict[str, float], slopes: np.ndarray) -> Scorer:
    """Exact estimates, and replicates to first order: `slopes` has a line for each, by person."""
    start = np.array(list(estimates.values()))[:, None]
    return lambda counts: dict(zip(estimates, start + slopes @ (counts - 1), strict=True))


def together(*scorers: Scorer) -> Scorer:
    return lambda counts: {name: v for scorer in scorers for name, v in scorer(counts).items()}
