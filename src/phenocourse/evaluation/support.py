"""How much of the data speaks to a plan of treatment."""

from typing import Any

import numpy as np

from phenocourse.cohort.schema import Variable
from phenocourse.cohort.shard import ROUNDING, Shard, carried_forward
from phenocourse.core.regression import Regression
from phenocourse.core.tasks import Task
from phenocourse.errors import InputError
from phenocourse.sequence.forecasting import Origins
from phenocourse.sequence.plans import Plan
from phenocourse.sequence.preparation import SequencePreparation
from phenocourse.sequence.rollout import latest_values

FEWEST_PEOPLE, RARE = 10, 0.02
# A dose counts as the plan's within this share of a typical dose.
_NEAR = 0.25
_MOST_RARE = 0.5
_MOST_ROWS = 50_000


class Support:
    """`known` are the records that the model learnt from, as it lays them out."""

    def __init__(self, preparation: SequencePreparation, known: Shard) -> None:
        self.preparation, self.known = preparation, known
        self.values, self.person = latest_values(preparation, known), known.person_of_row
        self.is_later = ~known.is_first
        self.has_next = np.append(self.is_later[1:], False)
        self.inputs = self._inputs(known)
        typical = [
            np.median(np.abs(own[own != 0])) if own.any() else 0 for own in known.treatments.T
        ]
        is_dose = np.array([v.kind == "continuous" for v in preparation.schema.treatments])
        self.near = np.where(is_dose, _NEAR * np.array(typical), 0)

    def of(
        self, name: str, plan: Plan, reach: float, shard: Shard, origins: Origins
    ) -> dict[str, Any]:
        """For a plan that starts at these origins of a shard, and runs this far. It may refuse."""
        known, own, rows = self.known, plan.is_set, origins.rows
        spans = (
            np.fmax(known.times[known.offsets[1:] - 1], known.follow_up)
            - known.times[known.offsets[:-1]]
        )
        if len(np.unique(known.person_of_record[spans >= reach * (1 - 1e-6)])) < FEWEST_PEOPLE:
            raise InputError(
                f"The last horizon has no support in the data: under {FEWEST_PEOPLE} people were "
                "followed that long. Choose a nearer one."
            )
        if not own.any():
            raise InputError(
                f"The plan {name!r} sets no treatment. Give one, such as {{'dose': 0}}."
            )
        prescribed = [
            plan.given(h, known.treatments, dict(enumerate(self.values.T)))
            for h in range(len(plan.fixed))
        ]
        follows = [self._matches(known.treatments, given, own) for given in prescribed]
        counts = [self._people(is_so & self.has_next) for is_so in follows]
        for given, is_so in zip(prescribed, follows, strict=True):
            for rule in plan.rules:
                # Over several visits, a rule moves people both ways.
                moves = (
                    self._switches(given, own) if reach > self.preparation.clock.usual else is_so
                )
                counts += [
                    self._people(moves & (given[:, rule.treatment] == value))
                    for value in rule.values
                ]
        changes = plan.changes
        counts += [
            self._people(np.roll(follows[h], 1) & follows[h + 1] & self.is_later) for h in changes
        ]
        if min(counts) < FEWEST_PEOPLE:
            raise InputError(
                f"The plan {name!r} has no support in the data: under {FEWEST_PEOPLE} people had "
                "one of its "
                "treatments, or made one of its changes. Choose a plan like those that people had."
            )
        first = plan.given(
            0,
            shard.treatments[rows],
            dict(enumerate(latest_values(self.preparation, shard)[rows].T)),
        )
        self._check_start(name, first, own, shard, origins)
        rare = self._is_rare(first, own, self._inputs(shard)[rows]).mean()
        if rare > _MOST_RARE:
            raise InputError(
                f"The plan {name!r} has no support in the data for {rare:.0%} of these records: "
                "people with their "
                "history almost never got that treatment. If nobody changes treatment, start "
                "from the first row."
            )
        later = np.flatnonzero(self.is_later & np.roll(follows[-1], 1))
        if len(later) and (plan.rules or reach > self.preparation.clock.usual):
            rare = max(rare, self._is_rare(prescribed[-1][later], own, self.inputs[later]).mean())
        is_steady = not len(changes)
        return {
            "plan": name,
            "people": min(counts),
            "followers": self._followers(
                follows[0], reach, bool(np.isin(rows, shard.offsets).all())
            )
            if is_steady
            else None,
            "rare": float(rare),
        }

    def _matches(self, actual: np.ndarray, given: np.ndarray, own: np.ndarray) -> np.ndarray:
        return (np.abs(actual - given) <= self.near * (given != 0))[:, own].all(1)

    def _switches(self, given: np.ndarray, own: np.ndarray) -> np.ndarray:
        """The rows at which someone changed to what is `given` there."""
        now, before = (
            self._matches(actual, given, own)
            for actual in (self.known.treatments, np.roll(self.known.treatments, 1, axis=0))
        )
        return now & ~before & self.is_later

    def _check_start(
        self, name: str, first: np.ndarray, own: np.ndarray, shard: Shard, origins: Origins
    ) -> None:
        """People must have been seen to begin with the plan's first choice, or to change to it."""
        rows, is_after = origins.rows, origins.times > shard.times[origins.rows] + ROUNDING
        is_new, before = (
            np.isin(rows, shard.offsets) & ~is_after,
            shard.treatments[rows - ~is_after],
        )
        for at in _by_choice(first, own):
            choice = first[at.argmax()]
            seen = {
                "began their record with": (
                    is_new,
                    self._matches(self.known.treatments, choice, own) & ~self.is_later,
                ),
                "ever changed to": (
                    ~is_new & ~self._matches(before, choice, own),
                    self._switches(choice, own),
                ),
            }
            for words, (needs, did) in seen.items():
                if (needs & at).any() and self._people(did) < FEWEST_PEOPLE:
                    raise InputError(
                        f"The plan {name!r} has no support in the data: under {FEWEST_PEOPLE} "
                        f"people {words} its treatment. Choose another origin, such as the first "
                        "row in a trial."
                    )

    def _people(self, rows: np.ndarray) -> int:
        return len(np.unique(self.person[rows]))

    def _followers(self, follows: np.ndarray, reach: float, from_first: bool) -> int:
        """Those who kept to it for the whole horizon, from their first row or from any."""
        times, row = self.known.times, np.arange(len(follows))
        follow_up = self.known.follow_up[self.known.record_of_row]
        # A last row's treatment goes on until the end of follow-up.
        ends = np.where(follows & ~self.has_next, np.fmax(times, follow_up), times)
        kept = np.roll(follows, 1) & self.is_later
        since = np.maximum.accumulate(np.where(kept, 0, row))
        return self._people(
            (ends - times[since] >= reach * (1 - 1e-6)) & ~(self.is_later[since] & from_first)
        )

    def _is_rare(self, given: np.ndarray, own: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """By a logistic regression for each choice of the plan's."""
        is_rare, every = np.zeros(len(given), bool), len(self.inputs) // _MOST_ROWS + 1
        task = Task(Variable("", "binary"), False, 0)
        for at in _by_choice(given, own):
            got = self._matches(self.known.treatments, given[at.argmax()], own) * 1.0
            model = Regression.fit(
                task, self._with_past(self.inputs, given[at.argmax()], own)[::every], got[::every]
            )
            is_rare[at] = (
                task.expected(model.logits(self._with_past(inputs[at], given[at.argmax()], own)))[
                    :, 0
                ]
                < RARE
            )
        return is_rare

    def _with_past(self, inputs: np.ndarray, choice: np.ndarray, own: np.ndarray) -> np.ndarray:
        """The treatments before become two flags: they were this choice, or were another."""
        before, had = inputs[:, : len(own)], self._matches(inputs[:, : len(own)], choice, own)
        return np.c_[had, ~had & ~np.isnan(before[:, 0]), inputs[:, len(own) :]]

    def _inputs(self, shard: Shard) -> np.ndarray:
        """At each row: the treatments before, the latest values, the covariates and the time."""
        visits, is_later = (
            self.preparation.encoded(shard),
            ~shard.is_first,
        )
        before = np.where(is_later[:, None], np.roll(shard.treatments, 1, axis=0), np.nan)
        return np.c_[
            before,
            carried_forward(visits.features, visits.offsets),
            visits.covariates[shard.record_of_row],
            np.log1p(shard.times.clip(0) / self.preparation.clock.usual),
        ]


def _by_choice(given: np.ndarray, own: np.ndarray) -> list[np.ndarray]:
    return [(given[:, own] == choice).all(1) for choice in np.unique(given[:, own], axis=0)]
