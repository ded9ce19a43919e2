"""Descent with momentum. A leap that raises the loss is undone, and the momentum starts afresh."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from phenocourse.tensor.parafac2.records import Solution
from phenocourse.tensor.parafac2.terms import Factors

# Momentum needs this many sweeps to show what a slow descent still holds.
_PATIENCE = 10
# Of the tolerance: two sweeps that gain less than this end a descent at once.
_STANDSTILL = 0.1
# So may larger gains that fade by this factor, where the model fits closely and tails are short.
_FADING, _CLOSE_FIT = 0.7, 0.1
# A loss may end this far above its minimum, relative to the error, as its penalties are rescaled.
_MAX_RELATIVE_INCREASE, _ROUNDING_ERROR = 1e-3, 1e-6


class Descent(NamedTuple):
    """All that the next sweep depends on, so that a checkpoint can hold it.

    `losses` has one for each kept sweep, relative to the data's sum of squares or else to `scale`.
    `trial` is where a leap has led, after a `streak` of sweeps that were kept.
    """

    solution: Solution
    losses: Sequence[float] = ()
    sweeps: int = 0
    streak: int = 0
    converged: bool = False
    is_over: bool = False
    trial: Solution | None = None
    scale: float = 1.0
    stall_reason: str = ""

    def reject_non_finite_sweep(self) -> Descent:
        """Return this descent, ended as stalled at its last finite solution."""
        return self._replace(
            losses=self.losses or (np.inf,),
            converged=False,
            is_over=True,
            trial=None,
            stall_reason="a sweep gave a non-finite loss. Rescale the features, or set ridge.",
        )

    @property
    def loss(self) -> float:
        return self.losses[-1]


def error(loss: Any, total: Any = 1.0) -> Any:
    """The scale of gains worth having. It falls with the loss, but not to 0, so exact fits stop."""
    return np.sqrt((abs(loss) + 1e-8 * total) * total)


def momentum(streak: Any, gain: Any, earlier_gain: Any) -> Any:
    """Nesterov's, held back while the gains shrink so fast that it would only overshoot."""
    slowness = np.minimum(2 * np.maximum(gain, 0), earlier_gain) / (earlier_gain + 1e-300)
    return np.maximum(streak - 1, 0) / (streak + 1) * slowness


def finished(now: Descent, step: Callable[[Descent], Descent]) -> Descent:
    while not now.is_over:
        now = step(now)
    return now


def with_momentum(
    now: Descent, moved: Solution, loss: float, tolerance: float, most: int
) -> Descent:
    """After a sweep. It ends once its last quarter has gained under `tolerance` times the error."""
    sweeps, trial = now.sweeps + 1, None
    if now.trial and not loss <= now.loss:
        return Descent(now.solution, now.losses, sweeps, is_over=sweeps >= most)
    if not np.isfinite(loss):
        return now.reject_non_finite_sweep()
    losses, streak = (*now.losses, float(loss)), now.streak + 1
    if len(losses) >= 3:
        if _has_settled(losses, tolerance):
            reason = _diagnose_stall(losses, tolerance)
            return Descent(
                moved, losses, sweeps, converged=not reason, is_over=True, stall_reason=reason
            )
        if share := momentum(streak, losses[-2] - losses[-1], max(losses[-3] - losses[-2], 0)):
            trial = moved.changed(partial(_leap, share), now.solution)
    return Descent(moved, losses, sweeps, streak, is_over=sweeps >= most, trial=trial)


def _diagnose_stall(losses: Sequence[float], tolerance: float) -> str:
    """Return why constant `losses` are not a minimum, or "" if they are one."""
    increase = losses[-1] - min(losses)
    if increase <= max(tolerance, _MAX_RELATIVE_INCREASE) * error(losses[-1]) + _ROUNDING_ERROR:
        return ""
    return (
        f"the relative loss ended {increase:.2g} above its lowest value. Lower the rank or the "
        "penalties."
    )


def _leap(share: float, best: Factors, before: Factors) -> Factors:
    leap = (new + share * (new - old) for new, old in zip(best, before, strict=True))
    return Factors(*leap).normalised()


def _has_settled(losses: Sequence[float], tolerance: float) -> bool:
    scale, window = error(losses[-1]), max(len(losses) // 4, _PATIENCE)
    if len(losses) > window and abs(losses[-1 - window] - losses[-1]) <= tolerance * scale:
        return True
    gains, share = np.abs(np.diff(losses[-4:])), _STANDSTILL * scale
    if (gains[1:] <= _FADING * gains[:-1]).all():
        share = max(share, _FADING * min(scale, _CLOSE_FIT))
    return bool(gains[-2:].sum() <= tolerance * share)
