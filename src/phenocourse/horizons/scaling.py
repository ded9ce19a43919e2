"""Baseline values as standardised columns, with gaps filled and wild values pulled in."""

from dataclasses import dataclass

import numpy as np

from phenocourse.cohort.shard import offsets_of, per_record
from phenocourse.core.scores import FEWEST_RECORDS

# The range of fewer values than this understates how far ordinary ones reach.
_AMPLE = 100


@dataclass(frozen=True)
class Scaling:
    """A column with no `spread` is unused: too few people differ from the rest."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray
    spread: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, person: np.ndarray) -> Scaling:
        """The bounds lie at least a whole range beyond the third most extreme people."""
        low, high = _nearly_lowest(values, person), -_nearly_lowest(-values, person)
        is_used = high > low
        is_known = ~np.isnan(values)
        margin = (high - low) * np.maximum(1, _AMPLE / np.maximum(is_known.sum(0), 1))
        low, high = np.where(is_used, [low - margin, high + margin], 0)
        bounded = np.where(is_known, values.clip(low, high), 0)
        mean = bounded.sum(0) / np.maximum(is_known.sum(0), 1)
        # In units of the range, so that no square overflows.
        span = np.where(is_used, high - low, 1)
        return cls(low, high, mean, span * ((bounded - mean) / span * is_known).std(0))

    @property
    def is_used(self) -> np.ndarray:
        return self.spread > 0

    def apply(self, values: np.ndarray) -> np.ndarray:
        """The used columns alone. A gap becomes the training mean."""
        used = self.is_used
        bounded = values.compress(used, axis=1).clip(self.low[used], self.high[used])
        bounded -= self.mean[used]
        bounded /= self.spread[used]
        bounded[np.isnan(bounded)] = 0
        return bounded

    def count_wild(self, values: np.ndarray) -> int:
        return int(np.count_nonzero(((values < self.low) | (values > self.high)) & self.is_used))


def _nearly_lowest(values: np.ndarray, person: np.ndarray) -> np.ndarray:
    if person.max() + 1 < len(person):
        offsets = offsets_of(np.bincount(person))
        values = per_record(np.fmin, values[np.argsort(person)], offsets, np.nan)
    if len(values) < FEWEST_RECORDS:
        return np.full(values.shape[1], np.nan)
    return np.partition(values, FEWEST_RECORDS - 1, axis=0)[FEWEST_RECORDS - 1]
