"""MIMIC-Extract's `all_hourly_data.h5`: hourly means for the first ICU stays of MIMIC-III."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import from_tables
from phenocourse.cohort.built import Built
from phenocourse.cohort.design import END_OF_RECORD
from phenocourse.cohort.event_codes import NO_CENSORING
from phenocourse.cohort.sources import joined_records
from phenocourse.errors import InputError, suggestion
from phenocourse.files.disk import existing
from phenocourse.files.hdf import open_store
from phenocourse.files.names import fold, is_among
from phenocourse.files.table import Table
from phenocourse.files.tables import TableSource
from phenocourse.formats.database import check_covariate
from phenocourse.formats.follow_up import add_event_to_outcomes
from phenocourse.formats.giveaways import giving_away
from phenocourse.formats.mapping import TOP_AGE, dates, get_end_column, numbers, time_of, timed
from phenocourse.formats.plan import FIRST_DAY
from phenocourse.formats.request import Request

_ID, _HOUR = "icustay_id", "hours_in"
_STATIC = {"hospital_death": "mort_hosp", "icu_death": "mort_icu", "readmission": "readmission_30"}
_DEATHS = ("hospital_death", "mort_hosp", "icu_death", "mort_icu")
_VENTILATION = {"ventilation": "vent"}
_AT_ADMISSION = ["ethnicity", "insurance", "admission_type", "first_careunit"]
_LAYOUT = {"id": _ID, "time": _HOUR, "feature": None, "value": None, "time_unit": "hours"}
_LAYOUT |= {"person": "subject_id", "follow_up": "at risk", "censor_code": None, "origin": None}


def read(request: Request) -> Built:
    """The file's own names for outcomes, such as `mort_hosp` and `vent`, work too."""
    request = add_event_to_outcomes(request)
    given, event = request.options, request.options.event
    if event and not is_among(event, _DEATHS):
        raise InputError(
            f"event (--event) must be a death, not {event!r}. {suggestion(event, _DEATHS)}"
        )
    given.refuse("unit all_stays lookback tables", "is fixed by MIMIC-Extract's own pipeline")
    if request.path.is_dir():
        request = replace(request, path=existing(request.path / "all_hourly_data.h5"))
    patients, means, interventions = _frames(request)
    stays = _stays(patients)
    # Hour 0 holds what was measured up to the end of that hour.
    lines = pl.DataFrame(
        {name: means.index.get_level_values(name).to_numpy() for name in (_ID, _HOUR)}
    )
    lines = lines.with_columns(pl.col(_HOUR) + 1)
    features = _names(means.columns)
    lines = lines.hstack(pl.DataFrame(means.to_numpy(float), features, orient="row"))
    by_hour = {} if interventions is None else {fold(name): name for name in interventions.columns}
    by_hour |= {ours: theirs for ours, theirs in _VENTILATION.items() if theirs in by_hour}
    usual = [name for name in (*_STATIC, *_VENTILATION) if name in stays.columns or name in by_hour]
    outcomes = usual if given.outcomes is None else given.outcomes
    listed = given.features if isinstance(given.features, list) else []
    wanted = {
        n: by_hour[fold(n)]
        for n in (*outcomes, *listed, *(given.treatments or []))
        if fold(n) in by_hour
    }
    if wanted:
        aligned = interventions.reorder_levels(means.index.names).reindex(means.index)
        lines = lines.with_columns(
            pl.Series(n, aligned[own].to_numpy(float)) for n, own in wanted.items()
        )
    gives_away = giving_away(outcomes)
    unsafe = [] if listed else [name for name in features if gives_away(name)]
    dynamic = [name for name in outcomes if name in wanted]
    defaults: dict[str, Any] = {"step": "1h", "covariates": ["age", "sex"], "outcomes": outcomes}
    defaults |= {"dynamic": dynamic or None} | (FIRST_DAY if len(outcomes) > len(dynamic) else {})
    if given.prediction_time == END_OF_RECORD:
        defaults.pop("gap", None)
    asked = request.with_defaults(_LAYOUT, defaults)
    options = replace(asked, features=listed or [n for n in features if n not in unsafe])
    table = Table(lines.drop(unsafe), str(request.path))
    by_stay = joined_records(Table(stays, "the table 'patients'"), request.records, options)
    known = [*(n for n in _AT_ADMISSION if n in stays), "age", "sex"]
    for name in options.covariates or []:
        if not by_stay.has(name) or is_among(name, stays.columns):
            check_covariate(name, known)
    timed_by = {name: time_of(name) for name in stays.columns if time_of(name) in stays}
    if event and is_among(event, stays.columns):
        end_column = get_end_column(Table(stays, "").find(event))
        if 2 * stays[end_column].null_count() > len(stays):
            raise InputError(
                f"event={event!r} needs the time of discharge, which most stays in {request.path} "
                "lack. Give the name in outcomes (--outcome) instead."
            )
        options = replace(options, follow_up=end_column, censor_code=NO_CENSORING)
    built = from_tables.build(table, by_stay, options, request.expected, timed_by=timed_by)
    built.ledger.note("features that could give an outcome away, left out", len(unsafe), unsafe)
    return replace(built, options=replace(asked, **dict.fromkeys(_LAYOUT)))


def _frames(request: Request) -> tuple[Any, Any, Any]:
    with open_store(request.path) as store:
        hourly = next((key for key in ("vitals_labs_mean", "vitals_labs") if key in store), None)
        if hourly is None or "patients" not in store:
            raise InputError(
                f"{request.path} lacks 'patients' or 'vitals_labs', so it is not MIMIC-Extract's "
                "all_hourly_data.h5. For EHRData, end the name in .h5ed."
            )
        values = store[hourly]
        means = values.loc[:, values.columns.get_level_values(-1) == "mean"]
        interventions = store.select("interventions") if "interventions" in store else None
        return store["patients"], means, interventions


def _names(columns: Any) -> list[str]:
    """An ungrouped build has a column for each item."""
    groups = columns.get_level_values("LEVEL2" if "LEVEL2" in columns.names else 0)
    if "itemid" not in columns.names:
        return list(map(str, groups))
    return [
        f"{group} ({item})"
        for group, item in zip(groups, columns.get_level_values("itemid"), strict=True)
    ]


def _stays(patients: Any) -> pl.DataFrame:
    """Only what is known at admission, and the outcomes. The rest tells how the stay ended."""
    table = TableSource(patients, [_ID], "The table 'patients'").whole()

    def hours_to(column: str) -> pl.Series:
        if not (table.has(column) and table.has("intime")):
            return pl.Series(np.full(len(table), np.nan), nan_to_null=True)
        return (dates(table, column) - dates(table, "intime")) / 3600

    left, died = hours_to("outtime"), pl.lit(hours_to("deathtime"))
    if table.has("los_icu"):
        left = left.fill_null(24 * numbers(table, "los_icu"))
    columns = {
        name: table.column(name) for name in (_ID, "subject_id", *_AT_ADMISSION) if table.has(name)
    }
    for ours, theirs in _STATIC.items():
        if table.has(theirs):
            columns |= dict.fromkeys((ours, theirs), table.column(theirs))
    deaths = []
    for name in filter(columns.__contains__, _DEATHS):
        discharged = left if "icu" in name else hours_to("dischtime")
        end = pl.when(pl.col(name) == 1).then(pl.coalesce(died, discharged)).otherwise(discharged)
        deaths += timed(name, pl.col(name), end)
    return pl.DataFrame(columns).with_columns(
        pl.min_horizontal(left, died).alias("at risk"),
        *deaths,
        age=numbers(table, "age").clip(upper_bound=TOP_AGE),
        sex=table.column("gender"),
    )
