"""Normal scores: each value's place among the training values, whatever its units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from phenocourse.cohort.schema import Variable
from phenocourse.cohort.shard import offsets_of, per_record

# Nothing that a model keeps may describe fewer people than this.
FEWEST_RECORDS = 3
_TAIL = 0.005
# The normal score of the upper tail, and so the largest there is.
HIGHEST_SCORE = 2.5758293035489004
# The normal scores of the 1st, 50th and 99th percentile.
RANGE_SCORES = np.array([-2.326, 0, 2.326])
_SAMPLE_VALUES = 20_000
_ABSURD_RANGES = 5


@dataclass(frozen=True)
class Indicators:
    """Variables as numeric columns: a categorical one has a 0/1 column for each category."""

    variables: tuple[Variable, ...]

    @property
    def owners(self) -> np.ndarray:
        """Each column's variable."""
        return np.repeat(
            np.arange(len(self.variables)), [len(v.categories) or 1 for v in self.variables]
        )

    @property
    def names(self) -> list[str]:
        return [name for variable in self.variables for name in variable.column_names]

    def expand(self, values: np.ndarray) -> np.ndarray:
        if not any(variable.categories for variable in self.variables):
            return values
        return np.hstack(
            [
                np.where(np.isnan(column), np.nan, column == np.arange(len(v.categories)))
                if v.categories
                else column
                for v, column in zip(self.variables, values.T[:, :, None], strict=True)
            ]
        )

    def collapse(self, columns: np.ndarray) -> np.ndarray:
        """Back to variables: the category with the largest column."""
        parts = np.split(columns, np.flatnonzero(np.diff(self.owners)) + 1, axis=1)
        pairs = zip(self.variables, parts, strict=True)
        return np.column_stack(
            [part.argmax(1) if v.categories else part[:, 0] for v, part in pairs]
        )


@dataclass(frozen=True)
class NormalScores:
    """Per column, quantiles and their scores. Values beyond them count as the last one."""

    knots: Sequence[np.ndarray]
    scores: Sequence[np.ndarray]

    @classmethod
    def fit(
        cls, values: np.ndarray, offsets: np.ndarray, person: np.ndarray | None = None
    ) -> NormalScores:
        knots, scores = [], []
        levels = scipy.special.ndtr(np.linspace(-HIGHEST_SCORE, HIGHEST_SCORE, 65))
        for sample in shared_values(values, offsets, person):
            at = np.unique(sample[(levels * len(sample)).astype(int)]) if len(sample) else sample
            middle_rank = (np.searchsorted(sample, at) + np.searchsorted(sample, at, "right")) / 2
            knots.append(at.astype(float))
            scores.append(
                scipy.special.ndtri(np.clip(middle_rank / max(len(sample), 1), _TAIL, 1 - _TAIL))
            )
        return cls(knots, scores)

    def apply(self, values: np.ndarray) -> np.ndarray:
        by_column = np.ascontiguousarray(values.T)
        result = np.full(by_column.shape, np.nan, np.float32)
        for column, scored, knots, scores in zip(
            by_column, result, self.knots, self.scores, strict=True
        ):
            at = np.flatnonzero(column == column)
            scored[at] = np.interp(column[at], knots, scores) if len(knots) else 0
        return np.ascontiguousarray(result.T)

    def invert(self, scored: np.ndarray) -> np.ndarray:
        columns = zip(scored.T, self.scores, self.knots, strict=True)
        return np.column_stack(
            [np.interp(z, s, k) if len(k) else np.zeros(len(z)) for z, s, k in columns]
        )

    @property
    def ranges(self) -> np.ndarray:
        """Lowest and highest knots, as two rows; NaN for a column with none."""
        return (
            np.array([k[[0, -1]] if len(k) else (np.nan, np.nan) for k in self.knots])
            .reshape(-1, 2)
            .T
        )

    def get_ranges(self) -> list[list[float]]:
        """Return each column's 1st, 50th and 99th percentile; NaN for a column with no knots."""
        return [
            np.interp(RANGE_SCORES, scores, knots).tolist() if len(knots) else [np.nan] * 3
            for scores, knots in zip(self.scores, self.knots, strict=True)
        ]

    def count_absurd(self, values: np.ndarray) -> int:
        low, high = self.ranges
        margin = np.where(high > low, _ABSURD_RANGES * (high - low), np.inf)
        return int(np.count_nonzero((values < low - margin) | (values > high + margin)))

    def state(self) -> dict[str, Any]:
        return dict(vars(self))


def round_significant(values: np.ndarray, digits: int = 3) -> np.ndarray:
    """Round `values` to `digits` significant digits, so that none identifies a measurement."""
    return np.char.mod(f"%.{digits}g", values).astype(float)


def shared_values(
    values: np.ndarray, offsets: np.ndarray, person: np.ndarray | None = None
) -> list[np.ndarray]:
    """Each column's sorted values, pulled in so that no person's extreme value is among them.

    `person` numbers each record's; by default each has its own.
    """

    def extremes(which: np.ufunc) -> np.ndarray:
        found = per_record(which, values, offsets, np.nan)
        if person is None or person.max(initial=0) + 1 == len(person):
            return found
        return per_record(which, found[np.argsort(person)], offsets_of(np.bincount(person)), np.nan)

    lows, highs = np.sort(extremes(np.fmin), axis=0).T, -np.sort(-extremes(np.fmax), axis=0).T
    samples = []
    for column, low, high in zip(np.ascontiguousarray(values.T), lows, highs, strict=True):
        records = int(np.count_nonzero(low == low))
        sample = column[column == column] if records >= FEWEST_RECORDS else column[:0]
        if len(sample):
            inward = min(FEWEST_RECORDS, (records + 1) // 2) - 1
            sample = np.sort(sample[:: len(sample) // _SAMPLE_VALUES + 1]).clip(
                low[inward], high[inward]
            )
        samples.append(sample)
    return samples
