"""One record: its phenotypes and risks over time, and the reasons."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.shard import Shard, dense
from phenocourse.core.input_validation import validate_inputs
from phenocourse.core.scores import Indicators
from phenocourse.core.time_to_event import TimeToEvent
from phenocourse.errors import InputError
from phenocourse.evaluation.phenotypes import check_factor_model

_MOST_TIMES, _HORIZONS, _TERMS, _LEADING = 48, 20, 3, 4


@dataclass(frozen=True)
class Patient:
    """`phenotypes` start with the dominant one; a `percentile` is among the training records.

    `predictions` are the latest. `over_time` has those from the rows up to each time, and
    `by_horizon` those of a time to event. `continuous` names the outcomes that are no risks.
    The `leading` phenotypes are those that stand out most, or move the first outcome most.
    """

    time_unit: str | None
    continuous: list[str]
    leading: list[int]
    covariates: dict[str, str]
    phenotypes: pl.DataFrame
    measurements: pl.DataFrame
    activity: pl.DataFrame
    predictions: pl.DataFrame
    over_time: pl.DataFrame
    by_horizon: pl.DataFrame
    reasons: pl.DataFrame


def describe_patient(model: Any, cohort: Cohort, id: Any, *, allow_shift: bool = False) -> Patient:
    """The result depends on the record with this `id` alone, and not on the rest of `cohort`."""
    check_factor_model(model, cohort)
    record = cohort.record(id)
    with validate_inputs(model, record, allow_shift, uses_window=True):
        return _describe_record(model, record)


def _describe_record(model: Any, record: Cohort) -> Patient:
    (shard,) = model.preparation_.shards(record)
    if not shard.cells_by_row[shard.is_in_time].any():
        raise InputError("That record has no measurement in time for a prediction.")
    tasks = model.tasks_
    shown = [
        name
        for task in tasks
        for name in task.outputs[bool(task.intervals and task.variable.categories) :]
    ]
    over_time = (
        [_long(model.predict_over_time(record), "time", shown)]
        if any(t.dynamic for t in tasks)
        else []
    )
    if any(not task.dynamic for task in tasks):
        over_time.insert(0, _long(_as_rows_came(model, shard), "time", shown))
    risks = pl.concat(over_time) if tasks else pl.DataFrame()
    by_horizon = pl.DataFrame()
    for task in tasks:
        if isinstance(task, TimeToEvent):
            horizons = np.linspace(0, task.edges[-1], _HORIZONS + 1)[1:]
            by_horizon = _long(model.predict_by_horizon(record, horizons), "horizon", shown)
    phenotypes = _strengths(model, record)
    reasons = _reasons(model.explain(record), shown) if tasks else pl.DataFrame()
    terms: Any = reasons.filter(kind="phenotype")["term"][:_TERMS] if tasks else []
    standing_out = phenotypes["phenotype"].to_list()
    leading = [standing_out[0], *(int(term.split(":")[0]) for term in terms), *standing_out]
    return Patient(
        model.schema_.time_unit,
        [task.name for task in tasks if task.kind == "continuous"],
        list(dict.fromkeys(leading))[:_LEADING],
        {
            v.name: record.labels(*record.column(v.name))[0] or "not recorded"
            for v in record.schema.covariates
        },
        phenotypes,
        _measurements(model, shard),
        model.trajectories(record).drop("id"),
        risks.unique("outcome", keep="last", maintain_order=True) if tasks else risks,
        risks,
        by_horizon,
        reasons,
    )


def _as_rows_came(model: Any, shard: Shard) -> pl.DataFrame:
    """Static predictions, from copies of the record that stop at ever later rows."""
    times = shard.times[shard.is_in_time & (shard.cells_by_row > 0)]
    times = times[np.unique(np.linspace(0, len(times) - 1, _MOST_TIMES).round().astype(int))]
    copies = shard.take(np.zeros(len(times), int))
    copies = replace(
        copies.keep_rows(copies.times <= times[copies.record_of_row]),
        ids=np.arange(len(times)).astype(str).astype(object),
    )
    return model.predict(Cohort(model.schema_.without_outcomes(), (copies,))).with_columns(
        time=times
    )


def _long(predictions: pl.DataFrame, key: str, outcomes: list[str]) -> pl.DataFrame:
    return pl.concat(
        pl.DataFrame({"outcome": name, key: predictions[key], "prediction": predictions[name]})
        for name in outcomes
        if name in predictions.columns
    )


def _strengths(model: Any, record: Cohort) -> pl.DataFrame:
    (own,), scale = model.transform(record), model.strength_scale_
    columns = {
        "phenotype": range(1, len(own) + 1),
        "name": model.names_,
        "strength": own.astype(float),
        "percentile": scale.compute_percentiles(own),
    }
    return pl.DataFrame(columns).fill_nan(None)[np.argsort(-scale.standardise(own), kind="stable")]


def _measurements(model: Any, shard: Shard) -> pl.DataFrame:
    """The record's values of each phenotype's leading features."""
    indicators = Indicators(model.schema_.features)
    rows = indicators.expand(dense(shard.features))
    rows = rows if all(task.dynamic for task in model.tasks_) else rows[shard.is_in_time]
    place, lines = {name: j for j, name in enumerate(indicators.names)}, []
    for r, feature in dict.fromkeys(model.phenotypes(_TERMS).select("phenotype", "feature").rows()):
        values, variable = (
            rows[:, place[feature]],
            indicators.variables[indicators.owners[place[feature]]],
        )
        values = values[values == values]
        ends = (
            [float(values[-1]), float(values.min()), float(values.max())]
            if len(values)
            else [None] * 3
        )
        lines.append((r, feature, variable.unit, len(values), *ends))
    header = ["phenotype", "feature", "unit", "values", "last", "lowest", "highest"]
    return pl.DataFrame(lines, header, orient="row", infer_schema_length=None)


def _reasons(explanations: pl.DataFrame, outcomes: list[str]) -> pl.DataFrame:
    terms = explanations.drop("id").filter(pl.col("kind") != "intercept")
    return pl.concat(
        terms.filter(pl.col("outcome") == name).sort(pl.col("contribution").abs(), descending=True)
        for name in outcomes
    )
