"""What a supervised model fixes about its data: features, covariates and outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import aligned, is_counted
from phenocourse.core.columns import AmountColumns, Columns, HighLowColumns
from phenocourse.core.context import Context
from phenocourse.core.features import Features, bounded_sample
from phenocourse.core.penalties import usual_gap
from phenocourse.core.scores import Indicators
from phenocourse.core.supervision import fitted_tasks, learnable_schema, tasks_from_state
from phenocourse.core.tasks import Task


@dataclass(frozen=True)
class Preparation(Features):
    columns: Columns
    context: Context
    tasks: Sequence[Task]
    smoothness: float = 0.0
    usual_gap: float = 1.0
    keeps_gaps: ClassVar[bool] = False

    @classmethod
    def fit(
        cls,
        cohort: Cohort,
        horizon: float | str,
        as_given: bool,
        rng: np.random.Generator,
        smoothness: float = 0.0,
    ) -> Preparation:
        raw = bounded_sample(cohort, rng)
        schema = replace(learnable_schema(cohort, raw), treatments=())
        sample = aligned(raw, cohort.schema, schema)
        indicators = Indicators(schema.features)
        columns: Columns
        if as_given or is_counted(schema.features):
            columns = AmountColumns.fit(indicators, sample, logged=not as_given)
        else:
            columns = HighLowColumns.fit(indicators, sample)
        return cls(
            schema,
            columns,
            Context.fit(Indicators(schema.covariates), sample),
            fitted_tasks(cohort, schema, horizon),
            smoothness,
            usual_gap(sample),
        )

    def get_ranges(self) -> dict[str, list[float]]:
        ranges = zip(self.context.indicators.names, self.context.scores.get_ranges(), strict=True)
        return super().get_ranges() | dict(ranges)

    def get_median_window(self) -> float:
        # With no row after the first, the duration is a placeholder.
        return self.context.usual_duration if len(self.context.clock_knots[1]) > 1 else np.nan

    def state(self) -> dict[str, Any]:
        own = {"context": self.context.state(), "tasks": [task.state() for task in self.tasks]}
        smoothing = {"smoothness": self.smoothness, "usual_gap": self.usual_gap}
        return super().state() | own | {"smoothing": smoothing}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Preparation:
        features = Features.from_state(state)
        return cls(
            features.schema,
            features.columns,  # type: ignore[arg-type]
            Context.from_state(Indicators(features.schema.covariates), state["context"]),
            tasks_from_state(state["tasks"]),
            **state.get("smoothing", {}),
        )
