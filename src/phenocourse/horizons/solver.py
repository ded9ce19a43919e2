"""FISTA on working sets, for many subsets and penalties at once, stopped by the duality gap."""

import numpy as np

from phenocourse.horizons.penalty import excess, lengths, penalty, proximal
from phenocourse.horizons.squares import Squares, WorkingSet

_FIRST_WIDTH = 32
_GROWTH = 1.4
_STEPS_A_CHECK = 5
# For targets near 1. More could overflow in single precision.
_AS_GOOD_AS_INFINITE = 1e15


class Solver:
    """Each call of `solve` starts from the last one's weights, which makes a path.

    The defaults are for fits that are only compared or counted, in single precision.
    """

    def __init__(
        self,
        squares: Squares,
        candidates: int = 1,
        tolerance: float = 1e-3,
        max_iterations: int = 1000,
    ) -> None:
        self.squares, self.tolerance, self.max_iterations = squares, tolerance, max_iterations
        self._working = WorkingSet(squares, np.empty((len(squares.subsets), 0), int))
        self._pull = squares.first_pull.repeat(candidates, axis=2)
        self._weights = np.zeros_like(self._pull[..., :0])
        self.iterations = 0

    @property
    def weights(self) -> np.ndarray:
        """Horizons by subsets by candidates by features."""
        return self._working.spread(self._weights)

    @property
    def is_stalled(self) -> bool:
        """Whether the last `solve` reached a non-finite objective, which more steps cannot fix."""
        return not np.isfinite(self.objective).all()

    def predictions(self) -> np.ndarray:
        """For all the records, in or out of the subset."""
        fitted = self._working.fitted(self._weights)
        return fitted + (self.squares.means - self.squares.mean(fitted))

    def solve(self, candidates: np.ndarray) -> bool:
        """`candidates` has three lines of penalties. Returns whether all the fits converged."""
        squares, self.iterations = self.squares, 0
        candidates = np.minimum(candidates, _AS_GOOD_AS_INFINITE)
        penalties = (candidates[:, None] * squares.shares)[..., None].astype(squares.x.dtype)
        while True:
            beyond = excess(self._pull, penalties)
            self.objective, self.gap = self._gap(
                self._weights, self._working.taken(self._pull), beyond, penalties
            )
            is_converged = bool((self.gap <= self.tolerance).all())
            if is_converged or self.is_stalled or self.iterations >= self.max_iterations:
                return is_converged
            np.put_along_axis(beyond, self._working.chosen[:, None], 0, axis=-1)
            # A set that has just grown a lot will grow again, so it is not worth a close fit.
            is_far = beyond.any() and self._widen(beyond)
            self._descend(penalties, max(self.tolerance, 0.03 * is_far) * 0.9)
            if self._weights.shape[-1] == squares.x.shape[1]:
                self._pull = self._working.spread(self._working.pull(self._weights))
            else:
                fitted = squares.centred(self._working.fitted(self._weights))
                self._pull = squares.pull(squares.targets - fitted)

    def _widen(self, beyond: np.ndarray) -> bool:
        """Take in the features that want to enter, and the next likeliest. True if some wait."""
        weights, width = self.weights, self._weights.shape[-1]
        is_active, enters = weights.any((0, 2)), beyond.any(1)
        wanted = int((is_active | enters).sum(1).max())
        room = max(3 * int(is_active.sum(1).max()), _FIRST_WIDTH)
        # It grows each time, so that features can't take turns for ever.
        width = max(int(_GROWTH * min(wanted, room)), _FIRST_WIDTH, width + 1)
        width = width if _GROWTH * width < weights.shape[-1] else weights.shape[-1]
        strength = lengths(self._pull) + beyond
        merit = (strength / (strength.max(-1, keepdims=True) + 1e-30)).max(1)
        order = np.argsort(-(merit + 2 * enters + 4 * is_active), axis=1, kind="stable")
        self._working = WorkingSet(self.squares, np.sort(order[:, :width], axis=1))
        self._weights = self._working.taken(weights)
        return wanted > width

    def _descend(self, penalties: np.ndarray, tolerance: float) -> None:
        working, weights = self._working, self._weights
        step = 1 / working.steepness
        # The gradient is linear, so momentum may be added after the gradient step.
        ahead, stepped = weights, weights + step * working.pull(weights)
        aim, speed, first = stepped, np.ones_like(step), None
        while self.iterations < self.max_iterations:
            for _ in range(_STEPS_A_CHECK):
                new = proximal(aim, step * penalties)
                pull, move = working.pull(new), new - weights
                speed = np.where(_inner(ahead - new, move)[..., None] > 0, 1, speed)
                faster = (1 + np.sqrt(1 + 4 * speed**2)) / 2
                momentum, new_stepped = (speed - 1) / faster, new + step * pull
                ahead, aim = new + momentum * move, new_stepped + momentum * (new_stepped - stepped)
                weights, stepped, speed = new, new_stepped, faster
            self.iterations += _STEPS_A_CHECK
            objective, gap = self._gap(weights, pull, excess(pull, penalties), penalties)
            first = objective if first is None else first
            if (objective > first + 0.01 * self.squares.total).any():
                # The power steps missed the steepest direction.
                working.steepness *= 2
                return
            if (gap <= tolerance).all() or np.isnan(objective).any():
                break
        self._weights = weights

    def _gap(
        self, weights: np.ndarray, pull: np.ndarray, beyond: np.ndarray, penalties: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The objective, and the share of it by which it may exceed the least one.

        The pulls that the penalty holds at zero form a convex set with a ball of radius sparsity +
        grouping inside. So residuals that are shrunk by 1 + beyond / radius are dual feasible.
        """
        total, tiny = self.squares.total, np.finfo(weights.dtype).tiny
        agreement = total - _inner(weights, self._working.first_pull)
        error = agreement - _inner(weights, pull)
        objective = error / 2 + penalty(weights, penalties).sum(-1)
        radius, furthest = (penalties[0] + penalties[2])[..., 0], beyond.max(-1)
        shrink = np.where(furthest > 0, radius / (radius + furthest + tiny), 1)
        gap = objective - (shrink * agreement - shrink**2 * error / 2)
        rounding = 30 * np.finfo(weights.dtype).eps * total
        gap = np.maximum(gap - rounding, 0) / np.maximum(objective, rounding + tiny)
        if weights.size and not radius.all():
            # With no such ball there is no bound, and the fit must be a fixed point instead.
            steepness = self._working.steepness
            move = proximal(weights + pull / steepness, penalties / steepness) - weights
            slope = np.maximum(np.abs(steepness * move).max((0, 3)), furthest)
            steepest = np.abs(self.squares.first_pull).max((0, 3)) + tiny
            gap = np.where(radius > 0, gap, slope / steepest)
        return objective, gap


def _inner(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.vecdot(one, other).sum(0)
