"""The PhysioNet/CinC Challenge 2012: the first 48 hours of ICU stays."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import from_tables
from phenocourse.cohort.built import Built, Ledger
from phenocourse.cohort.event_codes import NO_CENSORING
from phenocourse.cohort.sources import joined_records, open_records
from phenocourse.errors import InputError
from phenocourse.files.dates import elapsed_seconds, kind_of_time
from phenocourse.files.names import fold, is_among
from phenocourse.files.numbers import numbers_in
from phenocourse.files.table import Table
from phenocourse.formats.mapping import get_end_column, numbers, time_of, timed
from phenocourse.formats.request import Request
from phenocourse.formats.stays import ID, read_stays
from phenocourse.reading_options import ReadOptions

_ID = "RecordID"
_DESCRIPTORS = ["Age", "Gender", "Height", "ICUType"]
_DEATH, _DURATIONS = "In-hospital_death", ["Length_of_stay", "Survival"]
_OUTCOMES = ["SAPS-I", "SOFA", *_DURATIONS, _DEATH]
_FOLLOW_UP = "follow-up in hours"
# Durations are in whole days, and every stay outlasted its 48 hours of data.
_MIN_STAY_HOURS = 49
_MISSING = -1
_MEANINGS = {
    "Gender": {"0": "female", "1": "male"},
    "ICUType": {"1": "coronary", "2": "cardiac surgery", "3": "medical", "4": "surgical"},
}
# Not Mg, whose values are those of mg/dL where the publisher says mmol/L.
_UNITS = {
    "%": "HCT SaO2",
    "/min": "HR RespRate",
    "/nL": "Platelets WBC",
    "IU/L": "ALP ALT AST",
    "cm": "Height",
    "g/dL": "Albumin",
    "kg": "Weight",
    "mL": "Urine",
    "mg/dL": "Bilirubin BUN Cholesterol Creatinine Glucose",
    "mmHg": "DiasABP MAP NIDiasABP NIMAP NISysABP PaCO2 PaO2 SysABP",
    "mmol/L": "HCO3 K Lactate Na",
    "years": "Age",
    "°C": "Temp",
    "µg/L": "TroponinI TroponinT",
}
_LAYOUT = {
    "id": _ID,
    "time": "Time",
    "feature": "Parameter",
    "value": "Value",
    "time_unit": "hours",
}


def is_record(name: str) -> bool:
    return re.fullmatch(r"\d+\.txt", name.lower()) is not None


def has_header(content: bytes) -> bool:
    return b"time,parameter,value" in content[:64].lower()


def read(request: Request) -> Built:
    """Hourly rows; descriptors are covariates, and the columns of `records` are outcomes."""
    given, lines = request.options, read_stays(request.path, is_record, ",")
    lines = lines.without(
        lines.text("Parameter", blanks=[""]).is_null(), "lines with a blank Parameter, skipped"
    )
    if kind_of_time(lines, "Time") != "elapsed":
        raise InputError(
            f"{request.path}: the times are not HH:MM, as they are in the published files."
        )
    values = numbers_in(lines, "Value")
    labels, codes = lines.coded("Parameter")
    events = pl.DataFrame(
        {
            _ID: lines.frame[ID],
            "Time": elapsed_seconds(lines, "Time") / 3600,
            "Parameter": labels.gather(codes),
            "Value": np.where(values == _MISSING, np.nan, values),
        }
    )
    name = pl.col("Parameter")
    stays = (
        events.filter(labels.is_in(_DESCRIPTORS).to_numpy()[codes])
        .group_by(_ID)
        .agg(
            pl.col("Value").filter(name == descriptor).first().alias(descriptor)
            for descriptor in _DESCRIPTORS
        )
    )
    stays = lines.coded(ID)[0].to_frame(_ID).join(stays, _ID, "left", maintain_order="left")
    series = sorted(set(labels) - {_ID, *_DESCRIPTORS})

    # Every stay lasted at least as long as the data.
    defaults: dict[str, Any] = {"step": "1h", "features": series, "follow_up": "48h"}
    per_stay = Table(stays, "the stays' descriptors")
    if outcomes := open_records(request.records, _ID, given, Ledger(per_stay.notes)):
        inputs = {fold(str(name)) for name in [*(given.covariates or []), given.follow_up]}
        published = [outcomes.find(name) for name in _OUTCOMES if outcomes.has(name)]
        defaults["outcomes"] = [name for name in published if fold(name) not in inputs]
        cleaned = (pl.Series(n, numbers_in(outcomes, n)).replace(_MISSING, None) for n in published)
        descriptors = (outcomes.find(name) for name in _DESCRIPTORS if outcomes.has(name))
        outcomes = outcomes.with_frame(outcomes.frame.with_columns(cleaned).drop(descriptors))
    options = request.with_defaults(_LAYOUT, defaults | {"covariates": _DESCRIPTORS})
    options = replace(
        options,
        features=series if options.features == "all" else options.features,
        categorical=list(dict.fromkeys(["ICUType", *(options.categorical or [])])),
    )
    per_stay = joined_records(per_stay, outcomes, options)
    death = _find_timed_death(per_stay, options)
    per_stay, design = _add_stay_ends(per_stay, options, death)
    built = from_tables.build(
        lines.with_frame(events),
        per_stay,
        design,
        request.expecting("ICUType"),
        [_ID, *_DESCRIPTORS],
        timed_by={death: time_of(death)} if death else None,
    )
    built.ledger.meanings = _MEANINGS
    units = {name: unit for unit, listed in _UNITS.items() for name in listed.split()}
    roles: dict[str, Any] = {
        role: tuple(replace(v, unit=units.get(v.name, v.unit)) for v in built.schema.of(role))
        for role in ("features", "covariates")
    }
    schema = replace(built.schema, **roles)
    return replace(built, schema=schema, options=replace(given, outcomes=options.outcomes))


def _find_timed_death(stays: Table, options: ReadOptions) -> str | None:
    """Return the column of in-hospital death, if `event` or `horizon` asks for its time."""
    name = options.event or _DEATH
    is_requested = options.event or (options.horizon and is_among(name, options.outcomes or []))
    has_times = stays.has(_DURATIONS[0]) or stays.has(str(options.follow_up))
    if not (is_requested and has_times and stays.has(name)):
        return None
    # Discharge also competes with a renamed copy, and with any event followed only until then.
    is_copy = stays.has(_DEATH) and stays.text(name).equals(stays.text(_DEATH))
    ends_at_discharge = is_among(str(options.follow_up), _DURATIONS[:1])
    is_binary = stays.text(name).drop_nulls().is_in(["0", "1"]).all()
    return stays.find(name) if is_copy or (ends_at_discharge and is_binary) else None


def _add_stay_ends(
    stays: Table, options: ReadOptions, death: str | None
) -> tuple[Table, ReadOptions]:
    """Add when follow-up ends, in hours, and return the options that read it.

    The published durations are in days. Any other `follow_up` column is in hours already.
    """

    def read_hours(column: str) -> pl.Series:
        values = numbers(stays, column)
        return (24 * values).clip(_MIN_STAY_HOURS) if is_among(column, _DURATIONS) else values

    column = str(options.follow_up)
    if death is None:
        if not (is_among(column, _DURATIONS) and stays.has(column)):
            return stays, options
        frame = stays.frame.with_columns(read_hours(column).alias(_FOLLOW_UP))
        return stays.with_frame(frame), replace(options, follow_up=_FOLLOW_UP)
    length_of_stay, survival = _DURATIONS
    label = pl.lit(numbers(stays, death))
    if stays.has(column) and not (is_among(column, [survival]) and stays.has(length_of_stay)):
        end = pl.lit(read_hours(column))
    else:
        end = pl.lit(read_hours(length_of_stay))
        if stays.has(survival):
            end = pl.coalesce(pl.when(label == 1).then(read_hours(survival)), end)
    return stays.with_frame(stays.frame.with_columns(timed(death, label, end))), replace(
        options,
        follow_up=get_end_column(death),
        censor_code=options.censor_code or (NO_CENSORING if options.event else None),
    )
