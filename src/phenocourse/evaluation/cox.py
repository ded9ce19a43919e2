"""A ridge Cox model for each kind of event, with Breslow's ties and baseline."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize

from phenocourse.core.survival import incidence_from_hazards

_INTERVALS = 100


class RiskSets:
    """Of labels that are a time plus i times the kind of event."""

    def __init__(self, labels: np.ndarray, kind: int) -> None:
        self.times, self.place = np.unique(labels.real, return_inverse=True)
        self.is_case = labels.imag == kind
        self.cases = np.bincount(self.place, self.is_case)

    def steps(self, ratios: np.ndarray) -> np.ndarray:
        """Of the cumulative baseline hazard, at each time."""
        return self.cases / np.cumsum(np.bincount(self.place, ratios)[::-1])[::-1]

    def loss(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Less the log of the partial likelihood, and its slope in each score."""
        scores = (scores - scores.max()).clip(-600)
        ratios = np.exp(scores)
        steps, has_case = self.steps(ratios), self.cases > 0
        at_risk = self.cases[has_case] / steps[has_case]
        loss = self.cases[has_case] @ np.log(at_risk) - scores[self.is_case].sum()
        return float(loss), ratios * np.cumsum(steps)[self.place] - self.is_case


@dataclass(frozen=True)
class Cox:
    """`weights` are inputs by kinds."""

    weights: np.ndarray
    times: np.ndarray
    cumulative: np.ndarray

    @classmethod
    def fit(cls, x: np.ndarray, labels: np.ndarray, kinds: int, ridge: float) -> Cox:
        x, fitted, cumulative = x.astype(float), [], []
        for kind in range(1, kinds + 1):
            sets = RiskSets(labels, kind)

            def objective(w: np.ndarray, sets: RiskSets = sets) -> tuple[float, np.ndarray]:
                loss, slope = sets.loss(x @ w)
                return loss + ridge / 2 * w @ w, slope @ x + ridge * w

            fitted.append(minimize(objective, np.zeros(x.shape[1]), jac=True, method="L-BFGS-B").x)
            cumulative.append(np.r_[0, np.cumsum(sets.steps(np.exp(x @ fitted[-1])))])
        return cls(np.transpose(fitted), sets.times, np.array(cumulative))

    def loss(self, x: np.ndarray, labels: np.ndarray) -> float:
        by_kind = enumerate((x @ self.weights).T, 1)
        return sum(RiskSets(labels, kind).loss(scores)[0] for kind, scores in by_kind)

    def incidence(self, x: np.ndarray, horizons: np.ndarray) -> np.ndarray:
        """Records by horizons by (no event, then each kind)."""
        ends = np.union1d(np.quantile(self.times, np.linspace(0, 1, _INTERVALS)), horizons)
        baseline = np.diff(
            self.cumulative[:, np.searchsorted(self.times, ends, "right")], prepend=0
        )
        hazards = np.exp(x @ self.weights)[:, :, None] * baseline
        return incidence_from_hazards(hazards, ends <= horizons[:, None])
