"""A censored outcome as a task: a hazard for each kind of event, in each of a few intervals.

Its labels are complex numbers, so that there is one a record, as for other tasks: the time, plus
i times the kind of event.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from phenocourse.cohort.clock import duration, duration_text, rounded_down
from phenocourse.cohort.schema import Schema, Variable
from phenocourse.cohort.shard import Shard
from phenocourse.core import survival
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.core.tasks import Task
from phenocourse.errors import InputError

_MOST_INTERVALS = 12
_EVENTS_AN_INTERVAL = 15
# Hazards are learnt for as long as this share of the records is still followed.
_LEAST_FOLLOWED = 0.05
_MOST_HORIZONS = 1000


def tallies(targets: Any, kinds: int, intervals: int) -> tuple[Any, Any]:
    """Events and time at risk, as records by kinds by intervals. It takes NumPy or JAX arrays."""
    targets = targets.__array_namespace__().where(targets == targets, targets, 0)[..., None, None]
    into = targets.real - np.arange(intervals, dtype=np.float32)
    is_kind = targets.imag == np.arange(1, kinds + 1, dtype=np.float32)[:, None]
    return is_kind & (into > 0) & (into <= 1), into.clip(0, 1)


@dataclass(frozen=True)
class TimeToEvent(Task):
    """`horizon` is that of `expected`; `edges` bound the intervals, from the prediction time.

    With `has_competing_event`, a binary outcome has a second hazard, such as that of discharge
    alive. It enters the cumulative incidence of the outcome, and has no output of its own.
    """

    edges: Sequence[float] = ()
    has_competing_event: bool = False
    # With the whole ridge, cross-validated risks stayed too near the average.
    ridge_share: ClassVar[float] = 0.3

    @classmethod
    def of(
        cls,
        variable: Variable,
        column: int,
        horizon: float,
        schema: Schema,
        shards: Sequence[Shard],
    ) -> TimeToEvent:
        """With no `horizon`, it is a round time by which under half are lost, or have an event."""
        task, unit, gap = cls(variable, False, column), schema.time_unit, schema.design.gap
        labels = np.concatenate([task.labels(shard) for shard in shards])
        labels = np.sort(labels[labels == labels])
        times, kinds = labels.real, labels.imag
        has_competing_event = not variable.categories and bool((kinds > 1).any())
        is_outcome = kinds == 1 if has_competing_event else kinds != 0
        if np.count_nonzero(is_outcome) < FEWEST_RECORDS:
            raise InputError(
                f"Under {FEWEST_RECORDS} records have the event {task.name!r} while they are at "
                "risk. Add records, or choose an earlier prediction_time."
            )
        # Edges are rounded, and away from the ends, so that none is a person's own time.
        end = times[-max(int(_LEAST_FOLLOWED * len(times)), FEWEST_RECORDS)]
        if not horizon:
            followed = survival.still_followed(times, kinds, times)
            ended = survival.cumulative_incidence(times, kinds, is_outcome, times)
            half = min(times[(followed >= 0.5) & (ended <= 0.5)].max(initial=times[0]), end)
            first = times[is_outcome][FEWEST_RECORDS - 1]
            rounded = (rounded_down(max(half, first), unit, digits) for digits in (1, 2, 3))
            horizon = next((time for time in rounded if time >= first), first)
        if horizon <= gap or not survival.still_followed(times, kinds, np.array(horizon)):
            raise InputError(
                f"The horizon, {duration_text(horizon, unit)}, must be longer than the gap, and "
                "some record must be followed that long. Choose another."
            )
        last = max(rounded_down(end, unit, 2), horizon)
        happened = times[is_outcome & (times <= last)]
        count = int(np.clip(len(happened) // _EVENTS_AN_INTERVAL, 1, _MOST_INTERVALS))
        inner = {
            rounded_down(happened[len(happened) * k // count], unit, 2) for k in range(1, count)
        }
        # An edge at the horizon lets the risks by then add up to what happened.
        inner = {edge for edge in inner if gap < edge < last and abs(edge / horizon - 1) > 0.1}
        return replace(
            task,
            horizon=float(horizon),
            edges=sorted(map(float, {gap, *inner, horizon, last})),
            has_competing_event=has_competing_event,
        )

    @property
    def kinds(self) -> list[int]:
        """The user's number for each kind of event."""
        if self.has_competing_event:
            return [1, 2]
        return [int(label) for label in self.variable.categories[1:]] or [1]

    @property
    def head_outputs(self) -> int:
        return 2 * len(self.kinds)

    @property
    def intervals(self) -> int:
        return len(self.edges) - 1

    def labels(self, shard: Shard) -> np.ndarray:
        """Kinds count from 1. One that the model lacks comes after its own, and competes."""
        kinds = np.full(len(shard), len(self.kinds) + 1)
        for code, kind in enumerate([0, *self.kinds]):
            kinds[shard.event_kinds == kind] = code
        return shard.follow_up + 1j * kinds

    def targets(self, shard: Shard) -> np.ndarray:
        """Time counts in intervals, and follow-up stops at the last edge."""
        labels = self.labels(shard)
        place = np.interp(labels.real, self.edges, np.arange(len(self.edges)))
        place = np.maximum(place.round(5), 1e-5)
        kinds = labels.imag * survival.is_within(labels.real, self.edges[-1])
        return (np.where(labels == labels, place, np.nan) + 1j * kinds).astype(np.complex64)

    def tallies(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return tallies(targets, len(self.kinds), self.intervals)

    def strata(self, shard: Shard) -> np.ndarray:
        kinds = self.targets(shard).imag
        return kinds == 1 if self.has_competing_event else kinds > 0

    def signals(self, targets: np.ndarray) -> list[np.ndarray]:
        """Each kind's events, less those expected in that time at risk."""
        events, exposures = self.tallies(targets.ravel())
        rates = events.sum(0) / np.maximum(exposures.sum(0), 1)
        return list((events - rates * exposures).sum(2).T[:, :, None])

    def baseline(self, targets: np.ndarray) -> tuple[np.ndarray, float]:
        logits = self.intercept_shift(
            np.zeros((len(targets), len(self.kinds) * self.intervals)), targets
        )
        events = self.tallies(targets)[0].sum(0).ravel()
        # Where hazards pass 1, the loss itself could fall below zero.
        return logits, float(events @ (1 - np.minimum(logits, 0)) / len(targets))

    def intercept_shift(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Half an event is added to each interval, at the rate of the kind in all of them."""
        events, exposures = self.tallies(targets)
        observed, expected = events.sum(0), (self._hazards(logits) * exposures).sum(0)
        overall = (observed.sum(1) + 0.01) / (expected.sum(1) + 0.01)
        return np.log((observed + 0.5) / (expected + 0.5 / overall[:, None])).ravel()

    def incidence(self, logits: np.ndarray, horizons: np.ndarray) -> np.ndarray:
        """Records by horizons by outputs. Beyond the last edge, the last hazard goes on."""
        spent = (horizons[:, None] - self.edges[:-1]) / np.diff(self.edges)
        spent = spent.clip(0, np.r_[np.ones(self.intervals - 1), np.inf])
        return self.select_outputs(survival.incidence_from_hazards(self._hazards(logits), spent))

    def select_outputs(self, states: np.ndarray) -> np.ndarray:
        """Return the probabilities of `outputs`, from those of no event and of each kind."""
        return states if self.variable.categories else states[..., 1:2]

    def expected(self, logits: np.ndarray) -> np.ndarray:
        flat = self.incidence(logits.reshape(-1, logits.shape[-1]), np.array([self.horizon]))
        return flat.reshape(*logits.shape[:-1], -1)

    def explainable(self, logits: np.ndarray) -> np.ndarray:
        risks = self.expected(logits).clip(1e-12, 1 - 1e-12)
        return np.log(risks if self.variable.categories else risks / (1 - risks))

    def explained(self, labels: np.ndarray, expected: np.ndarray) -> float | None:
        """Among those whose state at the horizon is known."""
        known = labels == labels
        if not known.any():
            return None
        state, weights = survival.state_at(labels[known].real, labels[known].imag, self.horizon)
        is_scored = (weights > 0) & (state <= len(self.kinds))
        if self.has_competing_event:
            state = state == 1
        return super().explained(np.where(is_scored, state, np.nan), expected[known])

    def checked_horizons(self, given: Any, unit: str | None) -> np.ndarray:
        """By default, a few round ones beside the model's own."""
        if given is None:
            earlier = [rounded_down(self.horizon * share, unit) for share in (0.2, 0.6)]
            later = min(rounded_down(2 * self.horizon, unit), rounded_down(self.edges[-1], unit))
            times = np.unique([*earlier, self.horizon, max(later, self.horizon)])
            return times[times > self.edges[0]]
        listed: list[Any] = [given] if np.isscalar(given) else list(given)
        times = np.array([duration(time, unit) for time in listed])
        is_learnt = (times > 0) & survival.is_within(times, self.edges[-1])
        if not (0 < len(times) <= _MOST_HORIZONS and is_learnt.all()):
            raise InputError(
                f"horizons must be 1 to {_MOST_HORIZONS:,} times above 0 and up to "
                f"{duration_text(self.edges[-1], unit)}: too few were followed for longer in "
                "training."
            )
        return times

    def _hazards(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(logits.astype(float).clip(-50, 50)).reshape(
            -1, len(self.kinds), self.intervals
        )
