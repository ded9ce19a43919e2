"""The predictions of any model that has logits for its tasks."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.frames import record_keys, row_keys
from phenocourse.cohort.shard import Shard
from phenocourse.core.by_part import by_part
from phenocourse.core.estimator import Estimator
from phenocourse.core.input_validation import check_inputs
from phenocourse.core.tasks import Task
from phenocourse.core.time_to_event import TimeToEvent
from phenocourse.errors import InputError, notice


class Predictor(Estimator):
    summarises_window: ClassVar[bool] = True

    @check_inputs(uses_window=True)
    def predict(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """Predict each record's static outcomes.

        Parameters
        ----------
        cohort : Cohort
            The records, which are first checked against `inputs()`.
        allow_shift : bool, default False
            Whether to continue although the data does not match the model's inputs. Every method
            that applies the model to a cohort has this parameter.

        Returns
        -------
        polars.DataFrame
            `id` and a column for each static outcome: a probability where it is binary. If any
            record has no measurement, a last column `no_measurement` marks which.
        """
        predictions = self._predict(cohort, dynamic=False)
        if self.schema_.design.retrospective:
            notice(self.schema_.design.whole_record_warning)
        return predictions

    @check_inputs()
    def predict_over_time(self, cohort: Cohort, *, allow_shift: bool = False) -> pl.DataFrame:
        """`id`, `time` and a column for each dynamic outcome, from the rows up to that time."""
        return self._predict(cohort, dynamic=True)

    @check_inputs(uses_window=True)
    def predict_by_horizon(
        self,
        cohort: Cohort,
        horizons: Sequence[float | str] | None = None,
        *,
        allow_shift: bool = False,
    ) -> pl.DataFrame:
        """`id`, `horizon` and the risk of each kind of event within that long of the prediction."""
        task = self._time_to_event()
        times = task.checked_horizons(horizons, self.schema_.time_unit)
        risks = self._incidence(cohort, times).reshape(-1, len(task.outputs))
        keys = pl.DataFrame({"id": cohort.ids}).join(
            pl.DataFrame({"horizon": times}), how="cross", maintain_order="left_right"
        )
        return keys.hstack(pl.DataFrame(risks, task.outputs, orient="row"))

    @abstractmethod
    def _logits(self, cohort: Cohort, dynamic: bool) -> Iterator[tuple[Shard, list[np.ndarray]]]:
        """Each part of the cohort, with the logits of the static tasks, or of the dynamic ones."""

    def _tasks(self, dynamic: bool | None = None) -> list[Task]:
        self.require_fit()
        if not self.tasks_:
            raise InputError("This model has no outcomes. Use trajectories, or fit it with some.")
        if not (tasks := [task for task in self.tasks_ if dynamic in (None, task.dynamic)]):
            kind, other = ("dynamic", "predict") if dynamic else ("static", "predict_over_time")
            raise InputError(f"This model has no {kind} outcome. Use {other}.")
        return tasks

    def _time_to_event(self) -> TimeToEvent:
        for task in self._tasks():
            if isinstance(task, TimeToEvent):
                return task
        raise InputError(
            "This model has no time to event. Fit it to data read with follow_up, event and "
            "prediction_time."
        )

    @by_part
    def _incidence(self, cohort: Cohort, horizons: np.ndarray) -> np.ndarray:
        task = self._time_to_event()
        at = self._tasks(False).index(task)
        logits = np.concatenate([each[at] for _, each in self._logits(cohort, False)])
        return task.incidence(logits, horizons)

    @by_part
    def _predict(self, cohort: Cohort, dynamic: bool) -> pl.DataFrame:
        tasks = self._tasks(dynamic)
        return pl.concat(
            (row_keys if dynamic else record_keys)(shard).with_columns(
                column
                for task, logits in zip(tasks, each, strict=True)
                for column in task.predictions(logits)
            )
            for shard, each in self._logits(cohort, dynamic)
        )
