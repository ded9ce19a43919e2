"""What is scored: one column of predictions, beside the known labels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from phenocourse.cohort.shard import Shard
from phenocourse.core import survival
from phenocourse.core.tasks import Task
from phenocourse.evaluation import metrics
from phenocourse.evaluation.bootstrap import Scorer, Sums, together, units
from phenocourse.evaluation.concordance import concordance
from phenocourse.evaluation.settings import FEWEST_EVENTS

MODEL = "model"
# By predictor: records (or rows) by horizons by outputs. The task's own horizon comes first.
Predicted = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Target:
    """A continuous outcome, or one class against the rest. `lines` are its records, or rows.

    `person` is by record. `sums` are by what the bootstrap draws: a person, or a group of them.
    """

    task: Task
    output: int
    lines: np.ndarray
    labels: np.ndarray
    record: np.ndarray
    person: np.ndarray
    sums: Sums
    predicted: Predicted
    horizon: float
    at: int = 0

    @classmethod
    def all_of(
        cls, task: Task, shard: Shard, person: np.ndarray, predicted: Predicted
    ) -> Iterator[Target]:
        labels = task.labels(shard)
        lines = np.flatnonzero(labels == labels)
        record = shard.record_of_row[lines] if task.dynamic else lines
        # Each has a number for every row, of which there may be millions.
        record, unit = record.astype(np.int32), units(person.max() + 1)[person].astype(np.int32)
        sums, labels = Sums(unit[record], int(unit.max()) + 1), labels[lines]
        for output in range(len(task.outputs) if len(lines) else 0):
            yield cls(task, output, lines, labels, record, person, sums, predicted, task.horizon)

    @property
    def name(self) -> str:
        return self.task.outputs[self.output]

    @property
    def is_risk(self) -> bool:
        return self.task.kind != "continuous"

    @property
    def label(self) -> int:
        """The class that it predicts."""
        return 1 if self.task.kind == "binary" else self.output

    @property
    def is_event_free(self) -> bool:
        """Among competing risks, the chance of none of them."""
        return bool(self.task.intervals) and self.label == 0

    @cached_property
    def _weighed(self) -> tuple[np.ndarray, np.ndarray]:
        if self.task.intervals:
            return survival.state_at(self.labels.real, self.labels.imag, self.horizon)
        return self.labels, np.broadcast_to(1.0, len(self.labels))

    @property
    def truth(self) -> np.ndarray:
        return self._weighed[0] == self.label if self.is_risk else self.labels

    @property
    def weights(self) -> np.ndarray:
        return self._weighed[1]

    def values(self, predictor: str = MODEL) -> np.ndarray:
        return self.predicted[predictor][self.lines, self.at, self.output].astype(float, copy=False)

    def take(self, chosen: np.ndarray) -> Target:
        return replace(
            self,
            lines=self.lines[chosen],
            labels=self.labels[chosen],
            record=self.record[chosen],
            sums=Sums(self.sums.person[chosen], self.sums.people),
        )

    def people(self, chosen: np.ndarray | slice = slice(None)) -> int:
        return int(np.count_nonzero(np.bincount(self.person[self.record[chosen]])))

    @cached_property
    def counts(self) -> dict[str, int]:
        counts = {"labels": len(self.labels), "people": self.people()}
        if not self.is_risk:
            return counts
        is_known = self.weights > 0
        return counts | {
            "events": int((self.truth & is_known).sum()),
            "people_with_event": self.people(self.truth & is_known),
            "people_without": self.people(~self.truth & is_known),
        }

    @property
    def is_scorable(self) -> bool:
        """Censored times also need someone followed to the horizon, to stand for the lost."""
        is_whole = bool(np.isclose(self.weights.sum(), len(self.labels)))
        return is_whole and min(self.counts.values()) >= FEWEST_EVENTS

    def scorer(self, predictor: str = MODEL, without: Sequence[str] = ()) -> Scorer:
        """It can be quicker `without` 'calibration' or 'concordance'."""
        values = self.values(predictor)
        if not self.is_risk:
            return metrics.errors(self.labels, values, self.sums)
        given = self.truth, values, self.weights, self.sums
        scorers = [metrics.totals(*given), metrics.ranking(*given)]
        if "calibration" not in without:
            scorers.append(metrics.calibration(*given))
        if self.task.intervals and "concordance" not in without:
            times, kinds = self.labels.real, self.labels.imag
            is_own = kinds != 0 if self.is_event_free else kinds == self.label
            is_case = is_own & survival.is_within(times, self.horizon)
            risks = -values if self.is_event_free else values
            scorers.append(concordance(times, is_case, (kinds != 0) & ~is_own, risks, self.sums))
        return together(*scorers)
