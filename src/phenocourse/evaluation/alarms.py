"""A dynamic risk as an alarm: whom it warns, how early, and the 2019 challenge's utility."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from phenocourse.cohort.clock import SECONDS_IN
from phenocourse.cohort.shard import Shard
from phenocourse.core.tasks import Task
from phenocourse.evaluation.bootstrap import Draws, Resamples, Scorer, Sums, units, with_intervals
from phenocourse.evaluation.persistence import find_first_times, get_label_lead, get_time_unit

_FALSE_ALARM = -0.05
# Near the onset an alarm gains 1.5 an hour over silence, on average, and a false one loses 0.05.
# So a calibrated risk pays from 0.05 / 1.55, whatever the data.
UTILITY_THRESHOLD = 0.03


class Onsets:
    """A record's onset is its first row labelled 1, plus the `lead` by which labels run ahead."""

    def __init__(
        self,
        task: Task,
        shard: Shard,
        person: np.ndarray,
        unit: str | None,
        lead: float | str | None,
    ) -> None:
        ahead, unit = get_label_lead(task, unit, lead), get_time_unit(task, unit)
        labels = replace(task, horizon=0.0).labels(shard)
        self.shard, self.person, self.is_labelled = shard, person, labels == labels
        drawn = units(person.max() + 1)[person]
        self.sums = Sums(drawn, drawn.max() + 1)
        first, start = (
            find_first_times(shard, labels == 1),
            find_first_times(shard, self.is_labelled),
        )
        self.onsets, self.is_free = first + ahead, np.isinf(first) & np.isfinite(start)
        # One that is there from the first row began at an unknown time, and can't be warned of.
        self.is_new = np.isfinite(first) & (first > start)
        self.hours = SECONDS_IN[unit] / SECONDS_IN["hours"] if unit else np.nan
        gaps = np.diff(shard.times)[np.diff(shard.record_of_row) == 0]
        # The utility rewards alarms from 12 hours before an onset, which a label must be made for.
        self.has_utility = bool(ahead and len(gaps) and np.isclose(np.median(gaps) * self.hours, 1))

    def utility(self, risks: np.ndarray, threshold: float = UTILITY_THRESHOLD) -> Scorer:
        """0 is that of silence, and 1 that of the best alarms."""
        record = self.shard.record_of_row
        d = ((self.shard.times - self.onsets[record]) * self.hours).clip(-99)
        gain = np.where(d <= -6, np.maximum((d + 12) / 6, _FALSE_ALARM), (3 - d + 2 * (d + 6)) / 9)
        gain = gain * (d <= 3 + 1e-9) * self.is_labelled
        by_row = Sums(self.sums.person[record], self.sums.people)
        matrix = by_row.of(gain * (risks >= threshold), gain, gain.clip(0))

        def score(counts: np.ndarray) -> Draws:
            alarms, always, best = matrix @ counts
            return {"utility": alarms / best, "always_alarm_utility": always / best}

        return score

    def table(
        self, risks: np.ndarray, resamples: Resamples, thresholds: Sequence[float]
    ) -> Iterator[dict[str, Any]]:
        for threshold in thresholds:
            first_alarm = find_first_times(self.shard, risks >= threshold)
            is_warned = self.is_new & (first_alarm < self.onsets)
            is_false = self.is_free & np.isfinite(first_alarm)
            draws = resamples.draws(self._warnings(first_alarm, is_warned, is_false))
            if self.has_utility:
                draws |= resamples.draws(self.utility(risks, threshold))
            cells = is_warned, self.is_new & ~is_warned, is_false, self.is_free & ~is_false
            fewest = max(min(map(self.people, cells)), 1)
            sizes = {"onsets": self.people(self.is_new), "fewest_people": fewest}
            yield {"threshold": threshold} | sizes | with_intervals(draws)

    def people(self, records: np.ndarray) -> int:
        return len(np.unique(self.person[records]))

    def _warnings(
        self, first_alarm: np.ndarray, is_warned: np.ndarray, is_false: np.ndarray
    ) -> Scorer:
        matrix = self.sums.of(is_warned, self.is_new, is_false, self.is_free)
        leads = self.onsets[is_warned] - first_alarm[is_warned]
        leads, place = np.unique(leads, return_inverse=True)
        with_lead = Sums(self.sums.person[is_warned], self.sums.people).by(
            place, len(leads), np.ones(len(place))
        )
        leads = np.append(leads, np.nan)

        def score(counts: np.ndarray) -> Draws:
            warned, new, false, free = matrix @ counts
            running = np.cumsum(with_lead @ counts, axis=0)
            middle = leads[(running < warned / 2).sum(0)] + leads[(running <= warned / 2).sum(0)]
            return {"warned": warned / new, "lead_time": middle / 2, "false_alarms": false / free}

        return score
