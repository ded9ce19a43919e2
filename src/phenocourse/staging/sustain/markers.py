"""Each kind of marker, and what its values say about a person's stage."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

# In noise's standard deviations. Further from its curve, one wrong value could outvote a person's
# rest.
REACH = 5.0


@dataclass(frozen=True)
class Standard:
    """z = `direction` * (x, or its log, less what `weights` give for the covariates) / `spread`.

    Under its `knee` the log goes on as a straight line; with none, there is no log.
    """

    direction: float = 1.0
    knee: float | None = None
    weights: tuple[float, ...] = ()
    spread: float = 1.0

    def scaled(self, values: np.ndarray) -> np.ndarray:
        if self.knee is None:
            return values
        return np.log(np.maximum(values, self.knee)) + np.minimum(values / self.knee - 1, 0)

    def z_scores(self, values: np.ndarray, covariates: np.ndarray) -> np.ndarray:
        expected = covariates @ self.weights if len(self.weights) else 0
        return self.direction * (self.scaled(values) - expected) / self.spread

    def value_at(self, z: float) -> float:
        """In the user's units, for a control's average covariates."""
        scaled = self.direction * z * self.spread + (self.weights[0] if len(self.weights) else 0)
        if self.knee is None:
            return scaled
        above = scaled - np.log(self.knee)
        return float(self.knee * (np.exp(np.clip(above, 0, 200)) + min(above, 0)))


@dataclass(frozen=True)
class Marker:
    """Of the feature `column`. A 'zscore' rises through `thresholds` to `maximum`, with `noise`.

    For 'event', abnormal values are normal around `maximum`, with `spread`; the one threshold is
    where they become the likelier. For 'ordinal', `scores` are its values from the healthiest on,
    and `thresholds` are all but the first. `errors` has the chance of each score at each true
    level; with none, a score is true with the chance `accuracy`.
    """

    column: int
    kind: str
    standard: Standard
    thresholds: tuple[float, ...]
    maximum: float | None = None
    spread: float = 1.0
    scores: tuple[float, ...] = ()
    accuracy: float = 1.0
    noise: float = 1.0
    errors: list[list[float]] | None = None

    def bounded(self, z: np.ndarray) -> np.ndarray:
        if self.maximum is None:
            return z
        low, high = -REACH, self.maximum + REACH * self.spread
        if self.kind == "event" and self.spread != 1:
            # Past here the wider density would win again, on the wrong side.
            turn = self.maximum / (1 - self.spread**2)
            low, high = (max(low, turn), high) if self.spread > 1 else (low, min(high, turn))
        return z.clip(low, high)

    def evidence(self, z: np.ndarray) -> np.ndarray:
        """The z-scores themselves, or the log-probability of each value at each level."""
        if self.kind == "zscore":
            return z
        if self.kind == "event":
            return log_densities(z, self.maximum or 0, self.spread)
        return np.where(np.isnan(z)[:, None], np.nan, np.log(self.chances).T[self.levels(z)])

    def levels(self, z: np.ndarray) -> np.ndarray:
        """A score that training lacked counts as the nearest."""
        return np.abs(self.standard.direction * z[:, None] - self.scores).argmin(1)

    @property
    def chances(self) -> np.ndarray:
        is_true = np.eye(len(self.scores), dtype=bool)
        return np.array(
            self.errors
            or np.where(is_true, self.accuracy, (1 - self.accuracy) / len(self.thresholds))
        )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Marker:
        return replace(cls(**state), standard=Standard(**state["standard"]))


def log_densities(z: np.ndarray, mean: float, spread: float) -> np.ndarray:
    """Normal, then abnormal."""
    return (
        np.c_[-(z**2) / 2, -(((z - mean) / spread) ** 2) / 2 - np.log(spread)]
        - np.log(2 * np.pi) / 2
    )
