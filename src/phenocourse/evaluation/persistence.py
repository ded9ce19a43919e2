"""Dynamic outcomes that persist: the rows before their onset, and the persistence baseline."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from phenocourse.cohort.clock import duration
from phenocourse.cohort.schema import Variable
from phenocourse.cohort.shard import ROUNDING, Shard, carried_forward, per_record
from phenocourse.core.tasks import Task
from phenocourse.errors import InputError
from phenocourse.files.names import fold

PERSISTENCE = "persistence"
# An outcome persists if its presence raises its probability at the next label by this much.
_MIN_RISK_DIFFERENCE = 0.2
_SEPSIS_NAME, _SEPSIS_LEAD = fold("SepsisLabel"), "6h"


@dataclass(frozen=True, kw_only=True)
class OnsetTask(Task):
    """One output of the dynamic task `source`, labelled only in the rows before its first onset.

    The onset is `lead` after the record's first row with the outcome. A record that starts with
    the outcome has an unknown onset, and so no labels.
    """

    source: Task
    output: int
    lead: float

    def labels(self, shard: Shard) -> np.ndarray:
        current = self._compute_indicator(replace(self.source, horizon=0.0).labels(shard))
        start = find_first_times(shard, ~np.isnan(current))[shard.record_of_row]
        first = find_first_times(shard, current == 1)[shard.record_of_row]
        is_at_risk = (first > start) & (shard.times >= start)
        is_at_risk &= shard.times < first + self.lead - ROUNDING
        return np.where(is_at_risk, self._compute_indicator(self.source.labels(shard)), np.nan)

    def _compute_indicator(self, labels: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(labels), np.nan, labels == _list_classes(self.source)[self.output])


def find_first_times(shard: Shard, row_mask: np.ndarray) -> np.ndarray:
    """Return the time of each record's first row in `row_mask`, or infinity if it has none."""
    return per_record(np.minimum, np.where(row_mask, shard.times, np.inf), shard.offsets, np.inf)


def get_time_unit(task: Task, time_unit: str | None) -> str | None:
    """Return `time_unit`, or hours for the 2019 challenge's label in a cohort with no unit."""
    return time_unit or ("hours" if fold(task.name) == _SEPSIS_NAME else None)


def get_label_lead(task: Task, time_unit: str | None, label_lead: float | str | None) -> float:
    """Return how long before its onset the label of `task` turns 1, in the cohort's time unit."""
    if not (task.dynamic and task.kind == "binary"):
        return 0.0
    if label_lead is None:
        label_lead = _SEPSIS_LEAD if fold(task.name) == _SEPSIS_NAME else 0
    lead = duration(label_lead, get_time_unit(task, time_unit))
    if lead < 0:
        raise InputError("label_lead must be 0 or more.")
    return lead


def find_persistent_outcomes(tasks: Sequence[Task], shard: Shard) -> list[str]:
    """Return the names of the dynamic events and classes that tend to last once they begin."""
    return [
        task.name
        for task in tasks
        if task.dynamic and task.kind != "continuous" and _is_persistent(task, shard)
    ]


def add_onset_tasks(
    tasks: Sequence[Task],
    persistent: Collection[str],
    time_unit: str | None,
    label_lead: float | str | None,
) -> list[Task]:
    """Return `tasks`, with an `OnsetTask` for each output of a `persistent` one predicted ahead.

    A binary task is replaced. A task of classes stays, for the scores of all its classes together.
    """
    result: list[Task] = []
    for task in tasks:
        lead = get_label_lead(task, time_unit, label_lead)
        has_onset = task.name in persistent and bool(task.horizon or lead)
        if not (has_onset and task.kind == "binary"):
            result.append(task)
        if has_onset:
            result += [
                OnsetTask(
                    Variable(name, "binary"),
                    True,
                    task.column,
                    task.horizon,
                    source=task,
                    output=output,
                    lead=lead,
                )
                for output, name in enumerate(task.outputs)
            ]
    return result


def select_headline_tasks(tasks: Sequence[Task]) -> list[Task]:
    """Return `tasks` without those whose outputs are scored through an `OnsetTask`."""
    sources = [task.source for task in tasks if isinstance(task, OnsetTask)]
    return [task for task in tasks if task not in sources]


def predict_persistence(task: Task, shard: Shard, lead: float) -> np.ndarray:
    """Return the latest label known at each row, as rows by one horizon by outputs.

    A label with a `lead` is known only that long after its row. For a concurrent outcome the row's
    own label is the target, so the previous one is used. Before any label, the prediction is the
    training mean, or the same probability for each class.
    """
    if isinstance(task, OnsetTask):
        return predict_persistence(task.source, shard, lead)[..., [task.output]]
    record = shard.record_of_row
    source_rows = np.arange(len(record)) - (0 if task.horizon else 1)
    if lead:
        # Complex keys sort by record, then by time.
        cutoffs = record + 1j * (shard.times - lead + ROUNDING)
        source_rows = np.searchsorted(record + 1j * shard.times, cutoffs, "right") - 1
    known = _carry_labels(task, shard, source_rows)[:, None, None]
    if task.kind == "continuous":
        return np.where(np.isnan(known), task.mean, known)
    uniform = 1 / max(len(task.outputs), 2)
    return np.where(np.isnan(known), uniform, known == _list_classes(task)).astype(np.float32)


def _list_classes(task: Task) -> list[int]:
    """Return the label that each output predicts."""
    return [1] if task.kind == "binary" else list(range(len(task.outputs)))


def _carry_labels(task: Task, shard: Shard, source_rows: np.ndarray) -> np.ndarray:
    """Return the latest label at or before each of `source_rows`; NaN if outside the record."""
    labels = replace(task, horizon=0.0).labels(shard)
    carried = carried_forward(labels[:, None], shard.offsets)[:, 0]
    return np.where(source_rows >= shard.offsets[shard.record_of_row], carried[source_rows], np.nan)


def _is_persistent(task: Task, shard: Shard) -> bool:
    current = replace(task, horizon=0.0).labels(shard)
    previous = _carry_labels(task, shard, np.arange(len(current)) - 1)
    is_pair = ~np.isnan(current + previous)
    for label in _list_classes(task):
        is_present, was_present = current[is_pair] == label, previous[is_pair] == label
        if was_present.any() and not was_present.all():
            difference = is_present[was_present].mean() - is_present[~was_present].mean()
            if difference >= _MIN_RISK_DIFFERENCE:
                return True
    return False
