"""The parts from which every reader builds a cohort."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from phenocourse.cohort.binning import Rows
from phenocourse.cohort.schema import Schema, Variable
from phenocourse.cohort.shard import Matrix, Shard
from phenocourse.files.names import fold
from phenocourse.reading_options import ReadOptions
from phenocourse.running.cores import get_core_count

if TYPE_CHECKING:
    from phenocourse.cohort.design import Study

Column = tuple[Variable, np.ndarray]
# Rows that stay in the processor's cache while they are transposed.
_BLOCK = 8192


@dataclass
class Ledger:
    """The account of a reading: counts by reason, the lines of each table, and names by reason.

    Only `notes` may reach a model file, so its reasons hold nothing from the data.
    `meanings` has, by column, the words that a format gives its codes.
    """

    notes: Counter[str] = field(default_factory=Counter)
    lines: dict[str, int] = field(default_factory=dict)
    names: dict[str, list[str]] = field(default_factory=dict)
    meanings: dict[str, dict[str, str]] = field(default_factory=dict)

    def note(self, reason: str, count: Any, names: Sequence[str] = ()) -> None:
        self.notes[reason] += int(count)
        if names:
            self.names[reason] = list(dict.fromkeys([*self.names.get(reason, []), *names]))


@dataclass(frozen=True)
class Expected:
    """What a model asks of new data: its `schema`, and the `optional` names that may be absent.

    Its order of day and month holds only for dates with this `date_mark` between them.
    """

    optional: Sequence[str] = ()
    schema: Schema | None = None
    date_mark: str | None = None

    @property
    def numeric_names(self) -> set[str]:
        """The folded names of the model's numeric features and covariates."""
        inputs = self.schema.features + self.schema.covariates if self.schema else ()
        return {fold(variable.name) for variable in inputs if variable.kind != "categorical"}


@dataclass(frozen=True)
class Records:
    """What is known once for each record."""

    ids: np.ndarray
    persons: np.ndarray
    covariates: Sequence[Column]
    static_outcomes: Sequence[Column]
    groups: Sequence[Column] = ()

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, chosen: np.ndarray) -> Records:
        roles = self.covariates, self.static_outcomes, self.groups
        columns = ([(variable, values[chosen]) for variable, values in role] for role in roles)
        return Records(self.ids[chosen], self.persons[chosen], *columns)


@dataclass(frozen=True)
class Built:
    """`options` are those that would read new data alike."""

    schema: Schema
    shard: Shard
    ledger: Ledger
    options: ReadOptions = field(default_factory=ReadOptions)
    date_mark: str | None = None

    @classmethod
    def of(
        cls,
        study: Study,
        rows: Rows,
        features: Sequence[Variable],
        values: Matrix,
        treatments: Sequence[Column] = (),
        dynamic_outcomes: Sequence[Column] = (),
    ) -> Built:
        records = study.records
        roles = {
            "treatments": (treatments, len(rows.times)),
            "dynamic_outcomes": (dynamic_outcomes, len(rows.times)),
            "covariates": (records.covariates, len(records)),
            "static_outcomes": (records.static_outcomes, len(records)),
            "groups": (records.groups, len(records)),
        }
        variables: dict[str, Any] = {
            role: tuple(variable for variable, _ in columns) for role, (columns, _) in roles.items()
        }
        shard = Shard(
            ids=records.ids,
            persons=records.persons,
            prediction_times=study.times,
            follow_up=study.follow_up,
            event_kinds=study.event_kinds,
            entry_times=study.entry_times,
            offsets=rows.offsets,
            times=rows.times,
            features=values,
            **{role: side_by_side(*columns) for role, columns in roles.items()},
        )
        if study.cuts and rows.step:
            # The last bin holds nothing after the prediction time, and its stamp says so.
            shard = replace(shard, times=np.fmin(rows.times, study.times[shard.record_of_row]))
        schema = Schema(
            tuple(features), **variables, step=rows.step, time_unit=study.unit, design=study.design
        )
        return cls(schema, shard, study.ledger)


def side_by_side(columns: Sequence[Column], length: int) -> np.ndarray:
    matrix = np.empty((length, len(columns)))

    def fill(start: int) -> None:
        matrix[start : start + _BLOCK] = np.array([v[start : start + _BLOCK] for _, v in columns]).T

    with ThreadPoolExecutor(get_core_count()) as workers:
        list(workers.map(fill, range(0, length if columns else 0, _BLOCK)))
    return matrix
