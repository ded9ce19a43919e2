"""The regressions that predict outcomes from the filtered state."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from phenocourse.cohort.shard import Shard, record_runs
from phenocourse.core.regression import Regression
from phenocourse.core.tasks import Task
from phenocourse.sequence.engine import Engine
from phenocourse.sequence.preparation import SequencePreparation
from phenocourse.sequence.visits import Visits

_ROWS_AT_ONCE, _CELLS_AT_ONCE = 2**14, 2**19


def chunks(preparation: SequencePreparation, shard: Shard) -> Iterator[Shard]:
    """Runs of records that an engine can take at once."""
    rows = min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // len(preparation.columns.kinds) + 1)
    return map(shard.take, record_runs(shard.offsets, 1, rows))


@dataclass(frozen=True)
class Heads:
    """It takes records as the model lays them out, not yet encoded."""

    engine: Engine
    preparation: SequencePreparation

    def fit(self, records: Visits, rng: np.random.Generator) -> list[Regression]:
        tasks, fitted = self.preparation.tasks, {}
        for dynamic in sorted({task.dynamic for task in tasks}):
            own = {n: task for n, task in enumerate(tasks) if task.dynamic == dynamic}
            sample = self._sample(records, list(own.values()), rng)
            found = sample.parts().results(partial(self._examples, list(own.values())))
            inputs, *targets = map(np.concatenate, zip(*found, strict=True))
            for (n, task), labels in zip(own.items(), targets, strict=True):
                fitted[n] = Regression.fit(task, inputs, labels)
        return [fitted[n] for n in range(len(tasks))]

    def inputs(self, shard: Shard, dynamic: bool) -> np.ndarray:
        """The filtered state, its mean so far, the treatments and the covariates."""
        if not dynamic:
            # A row that is there only for a label is no part of the record.
            shard = shard.keep_rows(shard.is_in_time & (shard.cells_by_row > 0))
        visits = self.preparation.encoded(shard)
        columns = self.engine.columns(self.engine.beliefs(visits, False))
        states = np.column_stack([own for name, own in columns.items() if not name.endswith("_sd")])
        start = shard.offsets[shard.record_of_row]
        # One record's huge value would swamp the running sums of those after it.
        states = states.clip(-1e4, 1e4)
        running, counts = np.cumsum(states, axis=0), np.arange(len(start)) - start + 1
        means = (running - running[start] + states[start]) / counts[:, None]
        rows = np.hstack([states, means, visits.treatments])
        if dynamic:
            return np.hstack([rows, visits.covariates[shard.record_of_row]])
        rows = np.vstack([rows, np.full(rows.shape[1], np.nan)])
        return np.hstack(
            [rows[np.where(shard.lengths, shard.offsets[1:] - 1, -1)], visits.covariates]
        )

    def _sample(self, records: Visits, tasks: list[Task], rng: np.random.Generator) -> Visits:
        """All of them, unless their inputs would be too many to hold."""
        covariates, doses = self.preparation.covariates.names, self.preparation.treatments.names
        state = self.engine.columns(self.engine.first(np.zeros((1, len(covariates)))))
        width = 2 * sum(not name.endswith("_sd") for name in state) + len(covariates + doses)
        lines = records.lengths if tasks[0].dynamic else np.ones(len(records), int)
        if lines.sum() * width <= records.sample_cells:
            return records
        is_labelled = np.empty(len(records), bool)
        is_labelled[np.argsort(records.places)] = np.concatenate(
            list(records.parts().results(partial(_is_labelled, tasks)))
        )
        chosen = rng.permutation(np.flatnonzero(is_labelled))
        lines_before = np.cumsum(lines[chosen]) - lines[chosen]
        return records.only(np.sort(chosen[lines_before * width < records.sample_cells]))

    def _examples(self, tasks: list[Task], shard: Shard) -> list[np.ndarray]:
        inputs = [self.inputs(own, tasks[0].dynamic) for own in chunks(self.preparation, shard)]
        return [np.concatenate(inputs), *(task.targets(shard) for task in tasks)]


def _is_labelled(tasks: list[Task], shard: Shard) -> np.ndarray:
    known = np.any([~np.isnan(task.targets(shard)) for task in tasks], axis=0)
    return np.bincount(shard.record_of_row, known, len(shard)) > 0 if tasks[0].dynamic else known
