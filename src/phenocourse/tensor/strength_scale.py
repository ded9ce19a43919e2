"""The training distribution of phenotype strengths, against which every record is compared."""

from dataclasses import dataclass

import numpy as np

from phenocourse.core.scores import FEWEST_RECORDS, round_significant

_LEVELS = np.linspace(0.01, 0.99, 50)
_MIN_RECORDS_FOR_QUANTILES = 10


@dataclass(frozen=True)
class StrengthScale:
    """Each phenotype's `mean` and `std` in training, and its `quantiles` at `levels`.

    There are no quantiles for a very small cohort, or in a file of format version 4 or earlier.
    """

    mean: np.ndarray
    std: np.ndarray
    levels: np.ndarray | None = None
    quantiles: np.ndarray | None = None

    @classmethod
    def from_strengths(cls, strengths: np.ndarray) -> StrengthScale:
        """Summarise the training strengths, records by phenotypes, without the extreme records."""
        mean, std = strengths.mean(0, dtype=float), strengths.std(0, dtype=float)
        if len(strengths) < _MIN_RECORDS_FOR_QUANTILES:
            return cls(mean, std)
        tail = FEWEST_RECORDS / len(strengths)
        levels = np.unique(_LEVELS.clip(tail, 1 - tail))
        return cls(mean, std, levels, round_significant(np.quantile(strengths, levels, axis=0)))

    def standardise(self, strengths: np.ndarray) -> np.ndarray:
        """Return `strengths` in training standard deviations from the training mean."""
        return (strengths - self.mean) / (self.std + 1e-12)

    def find_dominant(self, strengths: np.ndarray) -> np.ndarray:
        """Return the index of each record's highest standardised strength."""
        return self.standardise(strengths).argmax(1)

    def compute_percentiles(self, strengths: np.ndarray) -> np.ndarray:
        """Return the share of training records below each of one record's `strengths`, or NaN."""
        if self.levels is None or self.quantiles is None:
            return np.full(len(strengths), np.nan)
        return np.array(
            [
                np.interp(strength, quantiles, self.levels) if strength > quantiles[0] else 0.0
                for strength, quantiles in zip(strengths, self.quantiles.T, strict=True)
            ]
        )
