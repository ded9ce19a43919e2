"""Features on the scale on which samples are compared: logged if skewed, centred and bounded."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phenocourse.cohort.shard import Matrix, Shard, dense
from phenocourse.core.scores import Indicators, shared_values

# Standard deviations from the mean at which a value is cut off.
FARTHEST = 6.0
_TAIL = 0.005
_SKEWED = 1.0
# Values that all stay under this may be logarithms already.
_LARGEST_LOGARITHM = 20
_COMPARED_ROWS, _NEIGHBOURS, _FOLDS = 1000, 10, 5
# Features whose spreads are within this factor of the median may well share a unit.
_ALIKE = 6
_LEAST_NOISE = 0.15
# Over more features than this the noise averages out, and evening it favours large modules.
_MOST_EVENED = 200


@dataclass(frozen=True)
class ScaledColumns:
    """A column with no `spread` is constant, or too few people have it, and is not used.

    `importance` is a column's standard deviation once it is scaled.
    """

    indicators: Indicators
    logged: np.ndarray
    means: np.ndarray
    spread: np.ndarray
    importance: np.ndarray

    @classmethod
    def fit(
        cls,
        indicators: Indicators,
        sample: Shard,
        log: bool | None,
        standardise: bool | None,
    ) -> ScaledColumns:
        values = indicators.expand(dense(sample.features))
        columns = [
            own.astype(float).clip(own[tail], own[-1 - tail]) if len(own) else np.zeros(1)
            for own in shared_values(values, sample.offsets, sample.person_of_record)
            for tail in [int(_TAIL * len(own))]
        ]
        logged = _to_log(columns, log)
        columns = [np.log1p(own) if yes else own for own, yes in zip(columns, logged, strict=True)]
        means = np.array([own.mean() for own in columns])
        spread = np.array([own.std() if own[0] < own[-1] else 0 for own in columns])
        # Rounding error in a constant is not variation.
        spread *= spread > 1e-7 * np.abs(means)
        fitted = cls(indicators, logged, means, spread, np.ones(np.count_nonzero(spread)))
        if standardise or len(fitted.used) < 2:
            return fitted
        as_given = spread[fitted.used] / spread.max()
        if standardise is not None:
            return replace(fitted, importance=as_given)
        scores = np.vstack([fitted.scale(sample.features[rows]) for rows in blocks(*values.shape)])
        scores = scores[argsort_rows(scores)[:: -(len(scores) // -_COMPARED_ROWS)]]
        return replace(fitted, importance=_importance(scores, as_given))

    @property
    def used(self) -> np.ndarray:
        return np.flatnonzero(self.spread)

    @property
    def names(self) -> list[str]:
        """Of the columns in use."""
        every = self.indicators.names
        return [every[at] for at in self.used]

    @property
    def owners(self) -> np.ndarray:
        return np.asarray(self.indicators.owners[self.used])

    def scale(self, values: Matrix) -> np.ndarray:
        scores = self._scores(values).clip(-FARTHEST, FARTHEST)
        return np.asarray(scores * self.importance, np.float32)

    def _scores(self, values: Matrix) -> np.ndarray:
        used = self.used
        columns = self.indicators.expand(dense(values)).take(used, axis=1).astype(float)
        if (logged := self.logged[used]).any():
            np.log1p(columns.clip(0), out=columns, where=logged)
        columns -= self.means[used]
        columns /= self.spread[used]
        return columns

    def oddities(self, shard: Shard) -> Counter[str]:
        far = sum(
            np.count_nonzero(np.abs(self._scores(shard.features[rows])) > FARTHEST)
            for rows in blocks(*shard.features.shape)
        )
        return Counter({f"values over {FARTHEST:g} standard deviations out, taken as that": far})

    def state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "indicators"}


def blocks(rows: int, width: int) -> list[slice]:
    """Runs of rows, each small enough to make dense."""
    size = int(np.clip(2**19 // width, 16, 2048))
    return [slice(start, start + size) for start in range(0, rows, size)]


def argsort_rows(values: np.ndarray) -> np.ndarray:
    """Return row indices sorted by distance from the mean, whatever the order of the input."""
    centred = np.nan_to_num(values)
    centred -= centred.mean(0, dtype=float)
    return np.lexsort((centred.sum(1), np.square(centred).sum(1, dtype=float)))


def _to_log(columns: list[np.ndarray], log: bool | None) -> np.ndarray:
    """`columns` are sorted. If most are skewed amounts, they are all treated alike."""
    low, high = np.array([own[[0, -1]] for own in columns]).T
    can = (low >= 0) & (high > low)
    if log is not None:
        return np.asarray(can & log)
    is_skewed = can.copy()
    for at in np.flatnonzero(can):
        centred = (columns[at] - columns[at].mean()) / (high[at] - low[at])
        is_skewed[at] = (centred * centred * centred).mean() > _SKEWED * centred.var() ** 1.5
    is_large = high > _LARGEST_LOGARITHM
    if 2 * is_skewed.sum() > (high > low).sum() and is_large.any():
        return np.asarray(can)
    return np.asarray(is_skewed & is_large)


def _importance(scores: np.ndarray, as_given: np.ndarray) -> np.ndarray:
    """The features' own sizes if those find neighbours as well as standard scores do.

    Otherwise, weights that even out the noise: plain standardising blows up that of weak features.
    """
    equal, unequal = (_predictability(scores, w) for w in (np.ones(len(as_given)), as_given))
    needed = 0.9 if _ALIKE * np.median(as_given) > 1 else 1.1
    if unequal.mean() > needed * equal.mean() + 0.002:
        return as_given
    weights = (1 - equal * (len(equal) <= _MOST_EVENED)).clip(_LEAST_NOISE) ** -0.5
    return np.asarray(weights / weights.max())


def _predictability(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each column's squared correlation with its neighbours' mean. Other columns find those."""
    scores = np.nan_to_num(scores)
    fold, found = np.argsort(np.argsort(-weights, kind="stable")) % _FOLDS, np.zeros(len(weights))
    count = max(min(_NEIGHBOURS, len(scores) // 4), 1)
    for held in (fold == number for number in np.unique(fold)):
        rest = scores[:, ~held] * weights[~held].astype(np.float32)
        closeness = rest @ rest.T - np.square(rest).sum(1) / 2
        np.fill_diagonal(closeness, -np.inf)
        own = scores[:, held] - scores[:, held].mean(0)
        guess = own[np.argpartition(-closeness, count)[:, :count]].mean(1)
        sizes = (own.std(0) * guess.std(0)).clip(1e-9)
        found[held] = np.square(((own * guess).mean(0) / sizes).clip(0))
    return found
