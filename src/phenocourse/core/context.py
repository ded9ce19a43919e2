"""What a head reads beside the phenotypes: covariates, and each row's time."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phenocourse.cohort.shard import Shard
from phenocourse.core.scores import Indicators, NormalScores, shared_values

_CLOCK_LEVELS = np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.97, 0.99, 0.999])
# A covariate is one input among many for each phenotype; this evens out their ridge penalties.
_COVARIATE_GAIN = 2.0


@dataclass(frozen=True)
class Context:
    """Both are centred, so that zero stands for the average training record."""

    indicators: Indicators
    scores: NormalScores
    blank_share: np.ndarray
    clock_knots: list[np.ndarray]
    clock_mean: np.ndarray
    usual_duration: float

    @classmethod
    def fit(cls, indicators: Indicators, sample: Shard) -> Context:
        values = indicators.expand(sample.covariates)
        scores = NormalScores.fit(values, np.arange(len(sample) + 1), sample.person_of_record)
        clocks = _clocks(sample)
        knots = [
            np.unique(t[(_CLOCK_LEVELS * len(t)).astype(int)]) if len(t) else t
            for t in shared_values(clocks, sample.offsets, sample.person_of_record)
        ]
        several = sample.lengths > 1
        durations = (
            sample.times[sample.offsets[1:][several] - 1]
            - sample.times[sample.offsets[:-1][several]]
        )
        usual = float(np.median(durations)) if several.any() else 1.0
        mean = _ramps(clocks, knots).mean(0)
        return cls(indicators, scores, np.isnan(values).mean(0), knots, mean, usual)

    @property
    def owners(self) -> np.ndarray:
        """The covariate behind each column of `covariates`."""
        return np.append(self.indicators.owners, self.indicators.owners[self.blank_share > 0])

    def covariates(self, shard: Shard) -> np.ndarray:
        """Normal scores, then a flag for each covariate that was ever blank in training."""
        scored = self.scores.apply(self.indicators.expand(shard.covariates))
        blanks = (np.isnan(scored) - self.blank_share)[:, self.blank_share > 0]
        return np.hstack([_COVARIATE_GAIN * np.nan_to_num(scored), blanks]).astype(np.float32)

    def estimate_std(self) -> np.ndarray:
        """Return the approximate training standard deviation of each column of `covariates`."""
        present, has_blanks = 1 - self.blank_share, self.blank_share > 0
        return np.r_[
            _COVARIATE_GAIN * np.sqrt(present), np.sqrt(present * self.blank_share)[has_blanks]
        ]

    def clock(self, shard: Shard) -> np.ndarray:
        """Time as ramps between its quantiles, so that a head can bend where the data does."""
        return (_ramps(_clocks(shard), self.clock_knots) - self.clock_mean).astype(np.float32)

    def state(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name != "indicators"}
        return kept | {"scores": self.scores.state()}

    @classmethod
    def from_state(cls, indicators: Indicators, state: dict[str, Any]) -> Context:
        return replace(cls(indicators, **state), scores=NormalScores(**state["scores"]))


def _clocks(shard: Shard) -> np.ndarray:
    """Each row's time, and its time since the record's first row."""
    return np.column_stack(
        [shard.times, shard.times - shard.times[shard.offsets[shard.record_of_row]]]
    )


def _ramps(clocks: np.ndarray, knots: list[np.ndarray]) -> np.ndarray:
    ramps = [(t[:, None] - at[:-1]) / np.diff(at) for t, at in zip(clocks.T, knots, strict=True)]
    return np.hstack(ramps).clip(0, 1)
