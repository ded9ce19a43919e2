"""From a cohort's outcomes to the tasks that a model learns."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.align import aligned
from phenocourse.cohort.clock import duration
from phenocourse.cohort.schema import ROW_ROLES, Schema, Variable, categorical
from phenocourse.cohort.shard import Shard, numbered
from phenocourse.core.features import common_categories, people_with
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.core.tasks import Task
from phenocourse.core.time_to_event import TimeToEvent
from phenocourse.core.whole_records import check_prediction_time
from phenocourse.errors import InputError, listing
from phenocourse.files.cells import as_text


def learnable_schema(cohort: Cohort, sample: Shard) -> Schema:
    """With no groups, and no category that few people have."""
    schema = cohort.schema
    return replace(
        schema,
        static_outcomes=_outcomes(cohort, "static_outcomes"),
        dynamic_outcomes=_outcomes(cohort, "dynamic_outcomes"),
        features=common_categories(schema.features, sample.features, sample.person_of_row),
        covariates=common_categories(schema.covariates, sample.covariates, sample.person_of_record),
        groups=(),
    )


def fitted_tasks(cohort: Cohort, schema: Schema, horizon: float | str) -> list[Task]:
    ahead = duration(horizon, schema.time_unit)
    is_censored = any(variable.censored for variable in schema.static_outcomes)
    if ahead < 0 or (ahead and not (schema.dynamic_outcomes or is_censored)):
        raise InputError(
            "horizon must be 0 or more, and needs a time to event, or an outcome that "
            "changes inside records."
        )
    check_prediction_time(cohort)
    ahead = ahead or schema.design.horizon or 0.0
    bare = cohort.outline()
    shards = bare.changed(
        partial(aligned, source=bare.schema, target=replace(schema, features=()))
    ).shards
    tasks = [
        TimeToEvent.of(v, j, ahead, schema, shards)
        if v.censored
        else Task(v, False, j).fitted(shards)
        for j, v in enumerate(schema.static_outcomes)
    ]
    tasks += [Task(v, True, j, ahead).fitted(shards) for j, v in enumerate(schema.dynamic_outcomes)]
    return tasks


def tasks_from_state(states: list[dict[str, Any]]) -> list[Task]:
    return [(TimeToEvent if "edges" in task else Task).from_state(task) for task in states]


def _outcomes(cohort: Cohort, role: str) -> tuple[Variable, ...]:
    """The outcomes, with only the classes that these records have."""
    outcomes = []
    for j, variable in enumerate(cohort.schema.of(role)):
        labels = np.concatenate([shard.of(role)[:, j] for shard in cohort.outline().shards])
        if variable.censored and variable.categories:
            # Events beyond the horizon are learnt from too.
            kinds = np.concatenate([shard.event_kinds for shard in cohort.outline().shards])
            labels = Variable(variable.name).recode(kinds, variable)
        if variable.categories:
            person = np.repeat(numbered(cohort.persons), cohort.lengths if role in ROW_ROLES else 1)
            counts = dict(
                zip(variable.categories, people_with(variable, labels, person), strict=True)
            )
            counts |= {"0": FEWEST_RECORDS} if variable.censored else {}
            if rare := [label for label, count in counts.items() if 0 < count < FEWEST_RECORDS]:
                raise InputError(
                    f"Under {FEWEST_RECORDS} people have the classes {listing(rare, 5)} of "
                    f"{variable.name!r}. Merge them into others, or leave those labels blank."
                )
            variable = replace(variable, categories=tuple(filter(counts.get, counts)))
        outcomes.append(_as_outcome(variable, labels))
    return tuple(outcomes)


def _as_outcome(variable: Variable, labels: np.ndarray) -> Variable:
    """Two values, such as 1 and 2, are classes; which is the event is not guessed."""
    seen = np.unique(labels[~np.isnan(labels)])
    if variable.kind == "continuous" and len(seen) == 2:
        if list(seen) == [0, 1]:
            return replace(variable, kind="binary")
        return categorical(variable.name, as_text(variable.labels(seen)))[0]
    return variable
