"""A cohort as the lasso sees it: one row at baseline, with a static outcome for each horizon."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort import Cohort
from phenocourse.cohort.binning import bins
from phenocourse.cohort.clock import SECONDS_IN
from phenocourse.cohort.schema import Schema, names
from phenocourse.cohort.shard import Shard, dense, record_adder
from phenocourse.core.features import Features
from phenocourse.core.scores import Indicators
from phenocourse.core.tasks import Task
from phenocourse.horizons.visits import Schedule, first_times, latest

_BLANK = "records with no feature measured at baseline"


@dataclass(frozen=True)
class Layout(Features):
    """`source` is how a cohort is read, and `schema` what it becomes: treatments join covariates.

    Baseline is `delay` after the `start`, which is "zero" or "first row". Or the start is "given",
    and baseline is the cohort's own prediction time.
    """

    source: Schema
    start: str
    delay: float
    marker: str | None
    schedule: Schedule | None
    tasks: Sequence[Task] = ()
    keeps_gaps: ClassVar[bool] = False

    @property
    def column_names(self) -> list[str]:
        return Indicators(self.schema.features + self.schema.covariates).names

    def timed(self, cohort: Cohort) -> Cohort:
        """With baseline as its prediction time, which Table 1 and the check for shifts keep to."""
        if self.start == "given" or not isinstance(cohort, Cohort):
            return cohort
        ours, theirs = self.source.time_unit, cohort.schema.time_unit
        scale = SECONDS_IN[theirs] / SECONDS_IN[ours] if ours and theirs else 1.0

        def baselines(shard: Shard) -> np.ndarray:
            start = first_times(shard) * scale * (self.start == "first row")
            step = self.source.step
            return ((bins(start, step) * step if step else start) + self.delay) / scale

        fixed = self.delay / scale if self.start == "zero" else None
        design = replace(
            cohort.schema.design, prediction_time=fixed, per_record=fixed is None, gap=0.0
        )
        return cohort.changed(
            lambda s: replace(s, prediction_times=baselines(s)),
            schema=replace(cohort.schema, design=design),
        )

    def shards(
        self, cohort: Cohort, labelled: bool = False, notes: Counter[str] | None = None
    ) -> Iterator[Shard]:
        notes = Counter() if notes is None else notes
        return (self._laid_out(s, labelled, notes) for s in self._visits(cohort, labelled, notes))

    @property
    def input_schema(self) -> Schema:
        return self.source

    def map_inputs[Result](
        self, cohort: Cohort, measure: Callable[[Shard], Result]
    ) -> Iterator[Result]:
        self.shards(cohort)
        bare = replace(cohort, shards=(), details={})
        return cohort.each(partial(self._measure_baseline, bare, measure))

    def _measure_baseline[Result](
        self, bare: Cohort, measure: Callable[[Shard], Result], shard: Shard
    ) -> Result:
        (visits,) = self._visits(replace(bare, shards=(shard,)), False, None)
        return measure(visits.keep_rows(visits.is_in_time))

    def values(self, shard: Shard) -> np.ndarray:
        """A column for each of `column_names`, from one of `shards`."""
        both = np.hstack([dense(shard.features), shard.covariates], dtype=float)
        return Indicators(self.schema.features + self.schema.covariates).expand(both)

    def marker_at_baseline(self, cohort: Cohort) -> np.ndarray:
        early = (s.keep_rows(s.is_in_time) for s in self._visits(cohort, True, None))
        if self.marker in names(self.source.covariates):
            at = names(self.source.covariates).index(str(self.marker))
            return np.concatenate([shard.covariates[:, at] for shard in early])
        return np.concatenate([latest(self._marker(s)[:, None], s.offsets)[:, 0] for s in early])

    def times_of_targets(self, cohort: Cohort) -> np.ndarray:
        """Records by horizons: how long after baseline each target was really measured."""
        assert self.schedule
        return np.concatenate(
            [
                self.schedule.targets(
                    s, s.times - s.prediction_times[s.record_of_row] + 0 * self._marker(s)
                )
                for s in self._visits(cohort, True, None)
            ]
        )

    def differences(self, cohort: Cohort, notes: Counter[str]) -> Counter[str]:
        return super().differences(cohort, notes) + Counter({_BLANK: notes[_BLANK]})

    def summary(self, cohort: Cohort) -> dict[str, int]:
        found = super().summary(cohort)
        # They are used, as covariates.
        unused = len(cohort.schema.treatments) - len(self.source.treatments)
        return {k: n for k, n in found.items() if not k.startswith("treatments, not")} | (
            {"treatments that the model does not know, not used": unused} if unused else {}
        )

    def state(self) -> dict[str, Any]:
        return super().state() | {
            "source": self.source.state(),
            "baseline": {"start": self.start, "delay": self.delay, "marker": self.marker},
            "schedule": self.schedule and vars(self.schedule),
            "tasks": [task.state() for task in self.tasks],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Layout:
        features = Features.from_state(state)
        return cls(
            features.schema,
            features.columns,
            Schema.from_state(state["source"]),
            **state["baseline"],
            schedule=state["schedule"] and Schedule(**state["schedule"]),
            tasks=[Task.from_state(task) for task in state["tasks"]],
        )

    def _visits(
        self, cohort: Cohort, labelled: bool, notes: Counter[str] | None
    ) -> Iterator[Shard]:
        reader = replace(self, schema=self.source)
        return Features.shards(reader, self.timed(cohort), labelled, notes)

    def _marker(self, shard: Shard) -> np.ndarray:
        if self.source.dynamic_outcomes:
            return shard.dynamic_outcomes[:, 0]
        at = names(self.source.features).index(str(self.marker))
        return dense(shard.features[:, [at]])[:, 0].astype(float)

    def _laid_out(self, shard: Shard, labelled: bool, notes: Counter[str]) -> Shard:
        early, nothing = shard.keep_rows(shard.is_in_time), np.empty((len(shard), 0))
        outcomes = shard.static_outcomes
        if labelled and self.schedule:
            outcomes = self.schedule.targets(shard, self._marker(shard))
        if shard.is_sparse:
            features = sp.csr_array(record_adder(early.offsets) @ early.features)
        else:
            features = latest(early.features, early.offsets)
            is_count = np.array([v.kind == "count" for v in self.source.features])
            counts = np.nan_to_num(early.features[:, is_count])
            features[:, is_count] = record_adder(early.offsets) @ counts
            notes[_BLANK] += int(np.isnan(features).all(1).sum())
        return replace(
            shard,
            offsets=np.arange(len(shard) + 1),
            times=np.zeros(len(shard)),
            prediction_times=np.zeros(len(shard)),
            features=features,
            covariates=np.hstack([shard.covariates, latest(early.treatments, early.offsets)]),
            treatments=nothing,
            dynamic_outcomes=nothing,
            static_outcomes=outcomes,
        )
