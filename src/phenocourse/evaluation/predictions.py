"""A model's predictions on test records, and the baselines' beside them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.schema import Schema
from phenocourse.cohort.shard import Shard, offsets_of, rows_of
from phenocourse.core.estimator import Estimator
from phenocourse.core.tasks import Task
from phenocourse.core.time_to_event import TimeToEvent
from phenocourse.errors import InputError, listing
from phenocourse.evaluation.layout import LaidOut
from phenocourse.evaluation.persistence import (
    PERSISTENCE,
    OnsetTask,
    add_onset_tasks,
    get_label_lead,
    predict_persistence,
)
from phenocourse.evaluation.settings import BASELINE_SEED, Scoring
from phenocourse.evaluation.targets import MODEL, Predicted


@dataclass(frozen=True)
class Predictions:
    """Of records with these `lengths`, as the model lays them out. `horizons` are those of a time
    to event. `sampled` has the examples that a task's baselines used and had, where those differ.
    """

    lengths: np.ndarray
    schema: Schema
    tasks: Sequence[Task]
    horizons: np.ndarray
    by_task: dict[str, Predicted]
    sampled: dict[str, tuple[int, int]]

    @classmethod
    def of(
        cls,
        model: Estimator,
        cohort: Cohort,
        data: LaidOut,
        train: LaidOut | None,
        options: Scoring,
        persistent: Collection[str],
        horizons: np.ndarray | None = None,
    ) -> Predictions:
        """`data` is the cohort, laid out. With `train`, the baselines are fitted to it. A copy
        takes its original's `horizons`. The `persistent` outcomes are scored before their onset.
        """
        horizons = horizons_of(model, options) if horizons is None else horizons
        everything = [
            replace(t, horizon=float(horizons[0])) if t.intervals else t for t in model.tasks_
        ]
        unit, label_lead = model.schema_.time_unit, options.label_lead
        labelled = [task for task in everything if not np.isnan(task.labels(data.outline)).all()]
        tasks = add_onset_tasks(labelled, persistent, unit, label_lead)
        everything = add_onset_tasks(everything, persistent, unit, label_lead)
        by_task = _of_model(model, cohort, tasks, horizons)
        for task in (task for task in tasks if task.dynamic):
            lead = (
                task.lead if isinstance(task, OnsetTask) else get_label_lead(task, unit, label_lead)
            )
            by_task[task.name][PERSISTENCE] = predict_persistence(task, data.outline, lead)
        sampled: dict[str, tuple[int, int]] = {}
        if train is not None and tasks and options.baselines:
            from phenocourse.evaluation.baselines import baseline_predictions

            check_labelled(model, train.outline, "The training data")
            fitted = [task for task in tasks if not np.isnan(task.labels(train.outline)).all()]
            found, sampled = baseline_predictions(
                model.schema_, fitted, train, data, horizons, BASELINE_SEED
            )
            by_task = {name: own | found.get(name, {}) for name, own in by_task.items()}
        return cls(
            data.outline.lengths, model.schema_, everything, horizons, dict(by_task), sampled
        )

    @classmethod
    def pooled(cls, folds: Sequence[Predictions], order: np.ndarray) -> Predictions:
        """The folds' records, one fold after another, are put in this `order`."""
        lengths = np.concatenate([fold.lengths for fold in folds])
        by_task: dict[str, Predicted] = {}
        for n, task in enumerate(folds[0].tasks):
            if any(fold.tasks[n].outputs != task.outputs for fold in folds):
                raise InputError(
                    f"Some classes of {task.name!r} are in one fold alone. Merge them into others."
                )
            given = [fold.by_task[task.name] for fold in folds if task.name in fold.by_task]
            shared = (
                [name for name in given[0] if all(name in own for own in given)] if given else []
            )
            lines = rows_of(offsets_of(lengths), order) if task.dynamic else order
            by_task[task.name] = {
                name: np.concatenate(
                    [fold._values(task, name, given[0][name].shape[1:]) for fold in folds]
                )[lines]
                for name in shared
            }
        sampled = {name: own for fold in folds[::-1] for name, own in fold.sampled.items()}
        return replace(folds[0], lengths=lengths[order], by_task=by_task, sampled=sampled)

    def _values(self, task: Task, predictor: str, shape: tuple[int, ...]) -> np.ndarray:
        """A fold with no labels has no predictions, and none are read."""
        if task.name in self.by_task:
            return self.by_task[task.name][predictor]
        return np.zeros((self.lengths.sum() if task.dynamic else len(self.lengths), *shape))


def _of_model(
    model: Estimator, cohort: Cohort, tasks: Sequence[Task], horizons: np.ndarray
) -> dict[str, dict[str, np.ndarray]]:
    frames = {
        dynamic: getattr(model, "predict_over_time" if dynamic else "predict")(cohort)
        for dynamic in {task.dynamic for task in tasks if not task.intervals}
    }
    return {
        task.name: {
            MODEL: model._incidence(cohort, horizons)
            if task.intervals
            else frames[task.dynamic][task.outputs].to_numpy()[:, None]
        }
        for task in tasks
    }


def check_labelled(model: Estimator, shard: Shard, which: str = "The data") -> None:
    tasks = model.tasks_
    if tasks and all(np.isnan(task.labels(shard)).all() for task in tasks):
        timed = " A time to event needs follow_up and event too." * any(t.intervals for t in tasks)
        raise InputError(
            f"{which} has no labels for {listing(task.name for task in tasks)}. Give the table "
            f"that holds them as records (--{'train-' * (which != 'The data')}records).{timed}"
        )


def horizons_of(model: Estimator, options: Scoring) -> np.ndarray:
    """The model's own, then the others."""
    for task in model.tasks_:
        if isinstance(task, TimeToEvent):
            others = np.unique(task.checked_horizons(options.horizons, model.schema_.time_unit))
            return np.r_[task.horizon, others[~np.isclose(others, task.horizon)]]
    if options.horizons:
        raise InputError("horizons (--at) is for a time to event, and this model has none.")
    return np.empty(0)
