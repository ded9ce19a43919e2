"""Running an EM step to convergence, in far fewer steps than it would take by itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from phenocourse.core.stalls import describe_stall
from phenocourse.running.checkpoints import INTERRUPTED, Stage
from phenocourse.running.parts import Parts

# A named tuple of arrays whose entries are free to take any value.

_MEMORY = 8
_PATIENCE = 4
_HALVINGS = 6
_LONGEST_STRIDE = 16
# A decrease within this fraction of the objective is attributed to rounding.
_RELATIVE_ROUNDING_ERROR = 1e-7


@dataclass(frozen=True)
class AscentResult:
    """`objectives` has one for each step that was kept. They never fall."""

    converged: bool
    objectives: np.ndarray
    is_interrupted: bool = False
    stall_reason: str = ""

    def mark_stalled(self, reason: str) -> AscentResult:
        """Return a copy with the status "stalled", whose message gives `reason`."""
        return replace(self, converged=False, stall_reason=reason)

    @property
    def status(self) -> Literal["converged", "iteration limit", "stalled", "interrupted"]:
        if self.is_interrupted:
            return "interrupted"
        if self.stall_reason:
            return "stalled"
        return "converged" if self.converged else "iteration limit"

    @property
    def message(self) -> str:
        if self.is_interrupted:
            return INTERRUPTED
        if self.stall_reason:
            return describe_stall(self.stall_reason)
        if self.converged:
            return f"Converged after {len(self.objectives)} iterations."
        return "The fit had not settled when it stopped. Raise max_iterations."

    def __repr__(self) -> str:
        return f"<AscentResult: {self.message}>"


def flat(parameters: tuple[np.ndarray, ...]) -> np.ndarray:
    return np.concatenate([part.ravel() for part in parameters])


def shaped[Parameters: tuple[np.ndarray, ...]](vector: np.ndarray, like: Parameters) -> Parameters:
    parts = np.split(vector, np.cumsum([part.size for part in like])[:-1])
    return type(like)(*(own.reshape(part.shape) for own, part in zip(parts, like, strict=True)))


class _Progress(NamedTuple):
    """All that the next step depends on. `targets` are where plain steps lead from `points`."""

    points: list[np.ndarray]
    targets: list[np.ndarray]
    objectives: list[float]
    carry: Any
    stride: float = 1.0
    # Steps until the next guess.
    rest: int = 2
    is_stuck: bool = False


class Ascent[Parameters: tuple[np.ndarray, ...]]:
    """`step(parameters, carry)` gives their objective, better parameters, and a new carry.

    Anderson's method guesses where the steps lead. Where that fails, as near a saddle, the steps
    are stretched instead. Nothing is kept that lowers the objective.

    A carry is None, or `Parts` of lists of arrays, which come back from a `snapshot` as a list.
    """

    def __init__(
        self,
        step: Callable[[Parameters, Any], tuple[float, Parameters, Any]],
        start: Parameters,
        snapshot: Any = None,
    ) -> None:
        self._step, self._start = step, start
        self._now = _Progress(*snapshot or ([flat(start)], [], [], None))

    @property
    def parameters(self) -> Parameters:
        return shaped(self._now.points[-1], self._start)

    @property
    def objectives(self) -> list[float]:
        return self._now.objectives

    def snapshot(self) -> Any:
        if isinstance(carry := self._now.carry, Parts):
            carry = list(carry.results(itemgetter(slice(None))))
        return self._now._replace(carry=carry)

    def run(
        self,
        gain: float,
        most: int,
        advance: Callable[[], Any] = lambda: None,
        earlier: Sequence[float] = (),
    ) -> AscentResult:
        """Until a few steps together add less than `gain`, or there are `most` in all.

        `earlier` are the objectives of a fit to a sample, if that gave the start: a model already.
        """
        stage = Stage()
        self._now = _Progress(*stage.saved) if stage.saved else self._now._replace(is_stuck=False)
        try:
            if not self.objectives:
                objective, following, carry = self._step(self._start, None)
                self._now = _Progress(
                    self._now.points, [flat(following)], [float(objective)], carry
                )
            while not self._has_settled(gain) and len(self.objectives) < most:
                self._now = self._next(self._now)
                stage.offer(self.snapshot)
                advance()
            stage.offer(self.snapshot, is_last=True)
            stall_reason = self._diagnose_stall(gain) if self._has_settled(gain) else ""
        except KeyboardInterrupt:
            so_far = self.objectives or earlier
            if not stage.survives_interruption(self.snapshot, bool(so_far)):
                raise
            return AscentResult(False, np.array(so_far), is_interrupted=True)
        result = AscentResult(self._has_settled(gain), np.array(self.objectives))
        return result.mark_stalled(stall_reason) if stall_reason else result

    def _diagnose_stall(self, gain: float) -> str:
        """Return why the objective stopped rising away from an optimum, or "" at an optimum.

        At an optimum the full step is a fixed point. Small gains from shortened steps prove
        nothing, so the full step must not lower the objective by more than `gain`.
        """
        now = self._now
        if not now.is_stuck and now.stride >= 1:
            return ""
        remedy = "Try fewer latents or states, or another random_state."
        evaluation = self._evaluate_point(now.targets[-1], now.carry)
        if evaluation is None or not np.isfinite(now.objectives[-1]):
            return f"an EM step failed or gave non-finite values. {remedy}"
        decrease = now.objectives[-1] - evaluation[0]
        if decrease <= max(gain, _RELATIVE_ROUNDING_ERROR * abs(now.objectives[-1])):
            return ""
        return f"an EM step lowered the log-likelihood by {decrease:.3g}. {remedy}"

    def _has_settled(self, gain: float) -> bool:
        values = self.objectives
        return self._now.is_stuck or (
            len(values) > _PATIENCE and not values[-1] - values[-1 - _PATIENCE] > gain
        )

    def _next(self, now: _Progress) -> _Progress:
        now = now._replace(rest=now.rest - 1)
        if now.rest < 0 and len(now.points) > 1:
            if found := self._leap(now):
                return found
            now = now._replace(rest=2)
        return self._stretch(now) or now._replace(is_stuck=True)

    def _leap(self, now: _Progress) -> _Progress | None:
        targets = np.array(now.targets)
        misses = targets - now.points
        changes = np.diff(misses, axis=0)
        gram = changes @ changes.T
        gram += np.diag(1e-8 * gram.diagonal() + 1e-300)
        guess = targets[-1] - np.linalg.solve(gram, changes @ misses[-1]) @ np.diff(targets, axis=0)
        return self._tried(now, guess) if (guess - now.points[-1]) @ misses[-1] > 0 else None

    def _stretch(self, now: _Progress) -> _Progress | None:
        point, move = now.points[-1], now.targets[-1] - now.points[-1]
        for stride in [now.stride] * (now.stride > 1) + [0.5**n for n in range(_HALVINGS)]:
            if found := self._tried(now, point + stride * move):
                return found._replace(stride=min(1.5 * stride, _LONGEST_STRIDE))
        return None

    def _evaluate_point(
        self, point: np.ndarray, carry: Any
    ) -> tuple[float, np.ndarray, Any] | None:
        """Return the objective, the next point and the carry; None if the step fails."""
        try:
            with np.errstate(all="ignore"):
                objective, following, carry = self._step(shaped(point, self._start), carry)
        except np.linalg.LinAlgError:
            return None
        target = flat(following)
        is_finite = np.isfinite(objective) and np.isfinite(target).all()
        return (objective, target, carry) if is_finite else None

    def _tried(self, now: _Progress, point: np.ndarray) -> _Progress | None:
        evaluation = self._evaluate_point(point, now.carry)
        if evaluation is None or not now.objectives[-1] <= evaluation[0]:
            return None
        objective, target, carry = evaluation
        return now._replace(
            points=[*now.points[-_MEMORY:], point],
            targets=[*now.targets[-_MEMORY:], target],
            objectives=[*now.objectives, float(objective)],
            carry=carry,
        )
