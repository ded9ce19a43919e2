"""The PhysioNet/CinC Challenge 2019: hourly ICU records with a sepsis label."""

from dataclasses import replace

from phenocourse.cohort import from_tables
from phenocourse.cohort.built import Built
from phenocourse.files.names import fold
from phenocourse.formats.request import Request
from phenocourse.formats.stays import ID, read_stays

_TIME, _LABEL = "ICULOS", "SepsisLabel"
_COVARIATES = ["Age", "Gender", "Unit1", "Unit2", "HospAdmTime"]
_LAYOUT = {"id": "record", "time": _TIME, "feature": None, "value": None, "time_unit": "hours"}


def is_record(name: str) -> bool:
    return name.lower().endswith(".psv")


def has_header(content: bytes) -> bool:
    return b"|iculos" in content[:4096].lower()


def read(request: Request) -> Built:
    """The label is kept as published: it already turns 1 six hours before the onset."""
    given = request.options
    table = read_stays(request.path, is_record, "|")
    not_features = {fold(name) for name in (ID, _TIME, _LABEL, *_COVARIATES)}
    not_features |= {fold(name) for name in (given.outcomes or []) + (given.treatments or [])}
    measurements = [name for name in table.frame.columns if fold(name) not in not_features]
    table = table.with_frame(table.frame.rename({ID: "record"}))
    defaults = {
        "step": "1h",
        "features": measurements,
        "covariates": _COVARIATES,
        "dynamic": [_LABEL],
        "outcomes": [_LABEL] if table.has(_LABEL) else None,
    }
    options = request.with_defaults(_LAYOUT, defaults)
    if options.features == "all":
        options = replace(options, features=measurements)
    built = from_tables.build(table, request.records, options, request.expecting(_LABEL))
    return replace(
        built, options=replace(given, outcomes=options.outcomes, dynamic=options.dynamic)
    )
