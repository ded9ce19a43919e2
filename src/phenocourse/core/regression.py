"""A ridge regression for a task, on a few inputs: linear, logistic, or of hazards."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from phenocourse.core.minimization import minimize_loss
from phenocourse.core.tasks import Task
from phenocourse.core.time_to_event import TimeToEvent

# On standardised inputs, a prior standard deviation of a third of a logit.
_RIDGE = 10.0
_FARTHEST = 8.0


@dataclass(frozen=True)
class Regression:
    centre: np.ndarray
    spread: np.ndarray
    weights: np.ndarray
    intercepts: np.ndarray
    converged: bool = True

    @classmethod
    def fit(cls, task: Task, inputs: np.ndarray, targets: np.ndarray) -> Regression:
        """A blank input counts as average. The hazards of one kind share their weights."""
        inputs, targets = inputs[targets == targets], targets[targets == targets]
        given = np.ma.masked_invalid(inputs)
        centre, spread = given.mean(0).filled(0), given.std(0).filled(0)
        spread = np.where(spread > 1e-6, spread, np.inf)
        start = task.baseline(targets)[0]
        shape = inputs.shape[1], len(start) // max(task.intervals, 1)
        loss_of, size = _loss(task, targets), shape[0] * shape[1]

        def unpacked(vector: np.ndarray) -> Regression:
            return cls(centre, spread, vector[:size].reshape(shape), start + vector[size:])

        x = unpacked(np.zeros(size + len(start)))._scaled(inputs)

        def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
            own = unpacked(vector)
            loss, slopes = loss_of(own._of_scaled(x))
            by_weight = x.T @ slopes.reshape(len(x), shape[1], -1).sum(2) + _RIDGE * own.weights
            loss += _RIDGE / 2 * np.square(own.weights).sum()
            return loss, np.r_[by_weight.ravel(), slopes.sum(0)]

        solution, converged = minimize_loss(objective, np.zeros(size + len(start)), len(x))
        return replace(unpacked(solution), converged=converged)

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        return self._of_scaled(self._scaled(inputs))

    def _scaled(self, inputs: np.ndarray) -> np.ndarray:
        return np.nan_to_num((inputs - self.centre) / self.spread).clip(-_FARTHEST, _FARTHEST)

    def _of_scaled(self, x: np.ndarray) -> np.ndarray:
        repeats = len(self.intercepts) // self.weights.shape[1]
        return np.repeat(x @ self.weights, repeats, axis=1) + self.intercepts


def _loss(task: Task, targets: np.ndarray) -> Callable[[np.ndarray], tuple[float, np.ndarray]]:
    """From logits to the negative log-likelihood, and its slopes."""
    if isinstance(task, TimeToEvent):
        events, exposures = (
            a.reshape(len(targets), -1) for a in np.broadcast_arrays(*task.tallies(targets))
        )
    else:
        events = (
            targets[:, None] == np.arange(len(task.outputs))
            if task.variable.categories
            else targets[:, None]
        )

    def loss(logits: np.ndarray) -> tuple[float, np.ndarray]:
        if task.intervals:
            totals = expected = np.exp(logits.clip(None, 50)) * exposures
        elif task.kind == "continuous":
            totals, expected = logits**2 / 2, logits
        else:
            expected = task.expected(logits)
            totals = (
                np.logaddexp(0, logits)
                if task.kind == "binary"
                else np.logaddexp.reduce(logits, axis=1)
            )
        return float(totals.sum() - (events * logits).sum()), expected - events

    return loss
