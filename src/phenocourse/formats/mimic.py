"""Raw MIMIC-III and MIMIC-IV."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import polars as pl

from phenocourse.cohort.built import Built, Ledger
from phenocourse.cohort.clock import SECONDS_IN
from phenocourse.errors import InputError
from phenocourse.files.dates import DAY, epoch_seconds
from phenocourse.files.table import Table
from phenocourse.formats.database import read_database
from phenocourse.formats.folder import Folder
from phenocourse.formats.follow_up import add_event_to_outcomes
from phenocourse.formats.giveaways import is_about_ventilation
from phenocourse.formats.mapping import (
    TOP_AGE,
    Database,
    EventTable,
    Series,
    dates,
    dictionary,
    key,
    latest_moment,
    named,
    numbers,
    text,
    time_of,
    timed,
)
from phenocourse.formats.plan import Plan
from phenocourse.formats.request import Request

_INVASIVE_VENTILATION = "225792"
# Respiratory rate and pulse oximetry, which everyone has; and a blood gas's ventilator notes.
_BREATHING = ["220210", "220277"]
_GAS_SETTINGS = [50801, 50812, 50815, 50816, 50819, 50823, 50826, 50827, 50828]
_AT_ADMISSION = ["admission_type", "admission_location", "insurance", "race"]
# MetaVision gives a bolus a duration of one minute.
_BOLUS_SECONDS = 60
_MIN_AGE_YEARS = 1


def is_database(tables: dict[str, object]) -> bool:
    return {"patients", "admissions"} <= set(tables)


def read(request: Request, folder: Folder) -> Built:
    request = add_event_to_outcomes(request)
    folder.aliases = {"stay_id": "icustay_id", "icd_code": "icd9_code", "race": "ethnicity"}
    plan = Plan.of(
        request.options, "stay" if folder.has("icustays") else "admission", ["hospital_death"]
    )
    admissions = _admissions(folder)
    stays = _stays(folder, admissions) if plan.unit == "stay" else None
    records = _exclude_newborns(admissions if stays is None else stays, folder.ledger)
    records = plan.narrowed(records, folder.ledger, "origin")
    age = pl.col("age at 1970") + pl.col("origin") / SECONDS_IN["years"]
    year = pl.from_epoch(pl.col("origin").cast(pl.Int64)).dt.year()
    records = records.with_columns(
        age=pl.coalesce(pl.col("age in year 0") + year, age.floor()).clip(upper_bound=TOP_AGE),
        owner="person",
    )
    absent = [name for name in ("d_items", "d_labitems") if not folder.has(name)]
    folder.ledger.names["dictionaries that are absent, so that their features go by number"] = (
        absent
    )
    outcomes = ["hospital_death", *["icu_death"] * (stays is not None)]
    database = Database(
        records.drop(
            "age at 1970", "age in year 0", "admission", "died", "left", "recorded", strict=False
        ),
        _event_tables(folder, admissions),
        plan.defaults(dynamic=["ventilation"]) | {"covariates": ["age", "sex"]},
        outcomes,
        periods={} if stays is None else {"ventilation": partial(_ventilation, folder, stays)},
        revealing=_respiratory(folder) if is_about_ventilation(plan.outcomes) else (),
    )
    return read_database(database, folder, request)


def _exclude_newborns(records: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Drop MIMIC-III's neonatal records, unless the export holds nothing else."""
    age = pl.col("age at 1970") + pl.col("origin") / SECONDS_IN["years"]
    is_newborn = (pl.col("admission_type").str.to_uppercase() == "NEWBORN") | (age < _MIN_AGE_YEARS)
    if "first_careunit" in records:
        is_newborn |= pl.col("first_careunit").is_in(["NICU", "NWARD"])
    adults = records.filter(~is_newborn.fill_null(False))
    if adults.is_empty():
        return records
    ledger.note("records of newborns, excluded", len(records) - len(adults))
    return adults


def _admissions(folder: Folder) -> pl.DataFrame:
    people = folder.needed(
        "patients", ["subject_id"], ["gender", "anchor_age", "anchor_year", "dob"]
    )
    patients = people.frame.select(person=key("subject_id"), sex=text("gender")).with_columns(
        (numbers(people, "anchor_age") - numbers(people, "anchor_year")).alias("age in year 0"),
        # Those over 89 are born 300 years earlier, on dates that would pass for placeholders.
        pl.Series(
            "age at 1970", -epoch_seconds(people, "dob") / SECONDS_IN["years"], nan_to_null=True
        ),
    )
    required = ["hadm_id", "subject_id", "admittime"]
    table = folder.needed(
        "admissions", required, ["dischtime", "deathtime", "hospital_expire_flag", *_AT_ADMISSION]
    )
    table = table.without(dates(table, "admittime").is_null(), "admissions with no start, excluded")
    left, died = pl.col("left"), pl.col("died")
    # With no flag, silence means survival only if the export has any death times.
    survived = pl.when(died.count() > 0).then(left * 0)
    label = (
        pl.when(died.is_not_null())
        .then(1.0)
        .otherwise(pl.coalesce(numbers(table, "hospital_expire_flag"), survived))
    )
    return (
        table.frame.select(*map(text, _AT_ADMISSION), id=key("hadm_id"), person=key("subject_id"))
        .with_columns(
            admission="id",
            origin=dates(table, "admittime"),
            left=dates(table, "dischtime"),
            died=dates(table, "deathtime"),
        )
        # The discharge of a patient who died is often dated at the preceding midnight.
        .with_columns(
            left=pl.when(died - left < DAY).then(pl.max_horizontal(left, died)).otherwise(left)
        )
        .with_columns(end=left, at_risk=pl.min_horizontal(left, died))
        .with_columns(timed("hospital_death", label, pl.col("at_risk")))
        .join(patients, "person", "left", maintain_order="left")
    )


def _stays(folder: Folder, admissions: pl.DataFrame) -> pl.DataFrame:
    table = folder.needed(
        "icustays", ["stay_id", "hadm_id", "intime"], ["outtime", "first_careunit", "dbsource"]
    )
    stays = table.frame.select(
        text("first_careunit"),
        id=key("stay_id"),
        admission=key("hadm_id"),
        recorded=text("dbsource").str.to_lowercase().fill_null("metavision") == "metavision",
    ).with_columns(origin=dates(table, "intime"), end=dates(table, "outtime"))
    joined = stays.drop_nulls("origin").join(
        admissions.drop("id", "origin", "end"), "admission", maintain_order="left"
    )
    folder.ledger.note(
        "ICU stays with no start or no admission, excluded", len(stays) - len(joined)
    )
    # The time is infinite for survivors, and null if their fate is unknown.
    died = pl.col(time_of("hospital_death"))
    in_unit = pl.when(died.is_infinite()).then(False).otherwise(died <= pl.col("end"))
    at_risk = pl.min_horizontal("end", "at_risk")
    return joined.with_columns(*timed("icu_death", in_unit, at_risk), at_risk=at_risk)


def _respiratory(folder: Folder) -> set[str]:
    """The codes of all that is charted for a ventilator, much of which has a neutral name."""
    if not folder.has("d_items") and any(
        folder.has(name) for name in ("chartevents", "procedureevents", "procedureevents_mv")
    ):
        raise InputError(
            f"{folder.path} has no table 'd_items', which tells the ventilator's settings from "
            "other items. Export it too."
        )
    items = folder.table("d_items", ["itemid"], ["label", "category"]).frame.filter(
        text("category").str.contains("(?i)respiratory|ventilation|intubation"),
        ~key("itemid").is_in(_BREATHING),
    )
    labels = items.select(text("label")).to_series()
    return {f"{kind} {label}" for kind in ("chart", "procedure") for label in labels} | {
        f"lab {item}" for item in _GAS_SETTINGS
    }


def _ventilation(folder: Folder, stays: pl.DataFrame) -> pl.DataFrame:
    """Only the MetaVision system recorded it as a procedure; elsewhere it is unknown."""
    name = "procedureevents" if folder.has("procedureevents") else "procedureevents_mv"
    table = folder.table(name, ["stay_id", "itemid", "starttime", "endtime"], ["cancelreason"])
    periods = table.frame.with_columns(
        id=key("stay_id"), start=dates(table, "starttime"), stop=dates(table, "endtime")
    ).filter(key("itemid") == _INVASIVE_VENTILATION, key("cancelreason").fill_null("0") == "0")
    unknown = stays.filter(~pl.col("recorded") | (len(table) == 0)).select("id")
    return pl.concat([periods.select("id", "start", "stop"), unknown], how="diagonal")


def _read_store_time(table: Table) -> np.ndarray:
    return latest_moment("storetime")(table)


def _read_input_store_time(table: Table) -> np.ndarray:
    """Return when each bolus was stored, and NaN for an infusion, which counts from its start.

    An infusion's line is stored again when its rate changes or it stops.
    """
    is_bolus = (dates(table, "endtime") - dates(table, "starttime")) <= _BOLUS_SECONDS
    return np.where(is_bolus.fill_null(False).to_numpy(), _read_store_time(table), np.nan)


def _event_tables(folder: Folder, admissions: pl.DataFrame) -> list[EventTable]:
    discharges = dict(admissions.select("id", "left").iter_rows())

    def at_discharge(table: Table) -> np.ndarray:
        times = key("hadm_id").replace_strict(discharges, default=None, return_dtype=pl.Float64)
        return table.frame.select(times).to_series().to_numpy()

    @cache
    def labs() -> dict[str, str]:
        fluid = text("fluid").str.to_lowercase().replace("blood", None)
        name = pl.concat_str(text("label"), fluid, separator=", ", ignore_nulls=True)
        return dictionary(
            folder.table("d_labitems", ["itemid"], ["label", "fluid"]), key("itemid"), name
        )

    @cache
    def items() -> dict[str, str]:
        return dictionary(
            folder.table("d_items", ["itemid"], ["label"]), key("itemid"), text("label")
        )

    def item(prefix: str) -> Callable[[str], tuple[str, str]]:
        """MIMIC-III's two charting systems have their own ids for one label."""

        def naming(code: str) -> tuple[str, str]:
            label = items().get(code, f"item {code}")
            return label, f"{prefix} {label}"

        return naming

    icd = pl.concat_str(
        pl.lit("ICD-"), key("icd_version").fill_null("9"), pl.lit(" "), text("icd_code")
    )

    def billed(name: str, kind: str) -> EventTable:
        @cache
        def titles() -> dict[str, str]:
            table = folder.table(f"d_icd_{name}", ["icd_code"], ["icd_version", "long_title"])
            return dictionary(table, icd, text("long_title"))

        series = Series(icd, lambda code: named(kind, titles())(code))
        return EventTable(f"{name}_icd", "subject_id", at_discharge, ["hadm_id"], [series])

    def charted(
        name: str,
        series: Series,
        time: str = "charttime",
        entered: Callable[[Table], np.ndarray] | None = _read_store_time,
    ) -> EventTable:
        skip = {
            "flagged as errors, left out": (key("error") == "1") | (key("iserror") == "1"),
            "rewritten, left out": text("statusdescription") == "Rewritten",
            "of cancelled orders, left out": key("cancelreason") != "0",
        }
        return EventTable(
            name,
            "subject_id",
            latest_moment(time),
            [time],
            [series],
            entered,
            skip,
            more=["storetime", "endtime"],
        )

    def prescribed(table: Table) -> np.ndarray:
        # MIMIC-III writes a day as its midnight.
        day = dates(table, "startdate").to_numpy()
        return np.fmin(latest_moment("starttime")(table), day - day % DAY + DAY)

    itemid = key("itemid")
    value = {"value": "valuenum", "unit": pl.col("valueuom"), "word": pl.col("value")}
    given, done = Series(itemid, item("input")), Series(itemid, item("procedure"))
    drug = Series(text("drug"), lambda name: (name, f"drug {name}"))
    suffix = "" if folder.columns("patients", "subject_id").has("anchor_age") else "_mv"
    # MetaVision stores a procedure when it ends, so storetime is not when its start was known.
    interventions = [
        charted(f"inputevents{suffix}", given, "starttime", _read_input_store_time),
        *([charted("inputevents_cv", given)] if suffix else []),
        charted(f"procedureevents{suffix}", done, "starttime", entered=None),
    ]
    return [
        charted("chartevents", Series(itemid, item("chart"), **value)),  # type: ignore[arg-type]
        charted("labevents", Series(itemid, lambda code: named("lab", labs())(code), **value)),  # type: ignore[arg-type]
        charted("outputevents", Series(itemid, item("output"), "value", pl.col("valueuom"))),
        *interventions,
        EventTable("prescriptions", "subject_id", prescribed, ["starttime", "startdate"], [drug]),
        billed("diagnoses", "diagnosis"),
        billed("procedures", "procedure"),
    ]
