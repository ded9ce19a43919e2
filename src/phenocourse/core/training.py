"""The training loop: epochs, task weights, early stopping and a verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import polars as pl

from phenocourse.core.progress import progress_bar
from phenocourse.core.stalls import describe_stall
from phenocourse.core.task_weights import TaskWeighting
from phenocourse.running.checkpoints import INTERRUPTED, Stage, shaped_like

Status = Literal["converged", "epoch limit", "stalled", "diverged", "interrupted"]

# Scores are relative to a constant model's, so these mean the same for any data.
_IMPROVEMENT = 5e-4
_BLOW_UP = 100
# Held-out scores are noisy, and stopping too soon costs more than stopping a little late.
_AS_GOOD = 5e-3
# Fractions of a score's or loss's magnitude, or of 1 if that is larger.
_MAX_DEGRADATION, _INSTABILITY, _LOSS_NOISE, _ROUNDING_ERROR = 0.1, 0.5, 0.02, 1e-6


@dataclass(frozen=True)
class FitResult:
    """How a fit ended. `losses` and `weights` are epochs by tasks; `scores` decided the stop."""

    status: Status
    best_epoch: int
    tasks: Sequence[str]
    losses: np.ndarray
    weights: np.ndarray
    scores: np.ndarray
    stall_reason: str = ""

    def mark_stalled(self, reason: str) -> FitResult:
        """Return a copy with the status "stalled", whose message gives `reason`."""
        return replace(self, status="stalled", stall_reason=reason)

    @property
    def converged(self) -> bool:
        return self.status == "converged"

    @property
    def epochs(self) -> int:
        return len(self.scores)

    @property
    def message(self) -> str:
        return {
            "converged": f"Converged after {self.epochs} epochs; kept epoch {self.best_epoch}.",
            "epoch limit": f"Still improving after {self.epochs} epochs. Raise max_epochs.",
            "stalled": describe_stall(self.stall_reason),
            "diverged": f"The fit diverged in epoch {self.epochs + 1}; the model is as it was "
            f"after epoch {self.best_epoch}. Lower learning_rate.",
            "interrupted": f"{INTERRUPTED} It is that of epoch {self.best_epoch}.",
        }[self.status]

    def history(self) -> pl.DataFrame:
        """`epoch`, `task`, its training `loss` and `weight`, and the epoch's stopping `score`."""
        return pl.DataFrame(
            {
                "epoch": np.repeat(np.arange(1, self.epochs + 1), len(self.tasks)),
                "task": pl.Series(list(self.tasks) * self.epochs, dtype=pl.String),
                "loss": self.losses.ravel(),
                "weight": self.weights.ravel(),
                "score": np.repeat(self.scores, len(self.tasks)),
            }
        )

    def __repr__(self) -> str:
        return f"<FitResult: {self.message}>"


class _Progress(NamedTuple):
    """All that the next epoch depends on. `own` is what its function keeps between epochs."""

    state: Any
    best: Any
    own: Any
    best_epoch: int = 0
    to_beat: float = np.inf
    last_gain: int = 0
    losses: tuple[np.ndarray, ...] = ()
    weights: tuple[np.ndarray, ...] = ()
    scores: tuple[float, ...] = ()
    status: Status | None = None


class Memory(Protocol):
    """What changes from epoch to epoch beside the state, as JSON values and arrays."""

    def snapshot(self) -> Any: ...

    def restore(self, snapshot: Any) -> None: ...


@dataclass(frozen=True)
class Draws:
    """The memory of epochs that keep nothing but their place in a stream of random numbers."""

    rng: np.random.Generator

    def snapshot(self) -> Any:
        return self.rng.bit_generator.state

    def restore(self, snapshot: Any) -> None:
        self.rng.bit_generator.state = snapshot


@dataclass(frozen=True)
class Loop:
    """Unless it `gives_model`, it only prepares for another, and has nothing to keep on Ctrl-C."""

    tasks: Sequence[str]
    weighting: TaskWeighting
    max_epochs: int
    patience: int
    progress: bool | None
    gives_model: bool = True
    # Whether an earlier loop has given one already.
    has_model: bool = False
    # A start that was computed from the data may be optimal already. A random one never is.
    has_random_start: bool = False

    def run[State](
        self,
        label: str,
        state: State,
        epoch: Callable[[State, np.ndarray], tuple[State, np.ndarray]],
        score: Callable[[State, np.ndarray], float] | None,
        memory: Memory,
        compute_initial_score: Callable[[], float] | None = None,
    ) -> tuple[State, FitResult]:
        """Train until `score` stops falling, and return the last state that was as good as any.

        `compute_initial_score` scores the untrained `state`, to detect a stall. With no `score`,
        all `max_epochs` are run and the training loss decides the status.
        """
        stall_reason = ""
        stage, now = Stage(), _Progress(state, state, memory.snapshot())
        if stage.saved:
            now = _Progress(*stage.saved)
            now = now._replace(
                state=shaped_like(state, now.state), best=shaped_like(state, now.best)
            )
            memory.restore(now.own)
        try:
            with progress_bar(
                label, self.max_epochs - len(now.scores), "epochs", self.progress
            ) as advance:
                while now.status is None:
                    now = self._after_epoch(now, epoch, score)._replace(own=memory.snapshot())
                    stage.offer(partial(tuple, now), is_last=now.status is not None)
                    advance()
            if now.status == "converged":
                stall_reason = self._diagnose_stall(now, bool(score), compute_initial_score)
        except KeyboardInterrupt:
            if not stage.survives_interruption(
                lambda: now, self.has_model or (self.gives_model and now.best_epoch > 0)
            ):
                raise
            now = now._replace(status="interrupted")
        shape = len(now.scores), len(self.tasks)
        assert now.status
        result = FitResult(
            now.status,
            now.best_epoch,
            self.tasks,
            np.reshape(now.losses, shape),
            np.reshape(now.weights, shape),
            np.array(now.scores),
        )
        return now.best, result.mark_stalled(stall_reason) if stall_reason else result

    def _diagnose_stall(
        self, now: _Progress, has_score: bool, compute_initial_score: Callable[[], float] | None
    ) -> str:
        """Return why a plateau is not an optimum, or "" if it is one."""
        losses = np.sum(now.losses, axis=1)
        scores = np.array(now.scores) if has_score else losses
        initial = compute_initial_score() if has_score and compute_initial_score else scores[0]
        scale, improvement = max(abs(initial), 1), initial - scores.min()
        min_improvement = 2 * _IMPROVEMENT if has_score else _LOSS_NOISE * scale
        if improvement < -_MAX_DEGRADATION * scale:
            return "every epoch scored worse than the initial parameters. Lower learning_rate."
        if improvement <= min_improvement:
            # Adam's iterates fluctuate around an optimum. Monotonic scores mean tiny steps.
            if (np.diff(scores) <= _ROUNDING_ERROR * scale).all():
                return "the score barely changed from its initial value. Raise learning_rate."
            if self.has_random_start:
                return "training never improved on the initial parameters. Change learning_rate."
        # Overfitting raises the held-out score alone.
        best = scores.argmin()
        if all(
            values[-1] - values[best] > _INSTABILITY * max(abs(values[best]), 1)
            for values in (scores, losses)
        ):
            return f"the training loss rose after epoch {best + 1}. Lower learning_rate."
        return ""

    def _has_loss_plateau(self, now: _Progress) -> bool:
        """Return whether the last `patience` epochs lowered the training loss only by noise."""
        losses = np.sum(now.losses, axis=1)
        earlier_minimum = losses[: -self.patience].min(initial=np.inf)
        return bool(earlier_minimum - losses.min() <= _LOSS_NOISE * max(abs(losses.min()), 1))

    def _after_epoch[State](
        self,
        now: _Progress,
        epoch: Callable[[State, np.ndarray], tuple[State, np.ndarray]],
        score: Callable[[State, np.ndarray], float] | None,
    ) -> _Progress:
        number, weight = len(now.scores) + 1, self.weighting.after(now.losses)
        state, loss = epoch(now.state, weight.astype(np.float32))
        value = score(state, loss) if score else -float(number)
        if not np.isfinite([value, *loss]).all() or (loss[1:] > _BLOW_UP).any():
            return now._replace(status="diverged")
        if value < min(now.scores, default=np.inf) + _AS_GOOD:
            now = now._replace(best=state, best_epoch=number)
        now = now._replace(
            state=state,
            losses=(*now.losses, loss),
            weights=(*now.weights, weight),
            scores=(*now.scores, value),
        )
        if value < now.to_beat:
            now = now._replace(to_beat=value - _IMPROVEMENT, last_gain=number)
        elif number - now.last_gain >= self.patience:
            return now._replace(status="converged")
        if number < self.max_epochs:
            return now
        is_converged = not score and self._has_loss_plateau(now)
        return now._replace(status="converged" if is_converged else "epoch limit")
