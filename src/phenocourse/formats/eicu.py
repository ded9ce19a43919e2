"""The eICU Collaborative Research Database."""

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort.built import Built, Ledger
from phenocourse.files.names import fold
from phenocourse.files.numbers import numbers_in
from phenocourse.files.table import Table
from phenocourse.formats.database import read_database
from phenocourse.formats.folder import Folder
from phenocourse.formats.follow_up import add_event_to_outcomes
from phenocourse.formats.mapping import (
    TOP_AGE,
    Database,
    EventTable,
    Series,
    get_end_column,
    key,
    named,
    numbers,
    text,
    time_of,
    timed,
)
from phenocourse.formats.plan import Plan
from phenocourse.formats.request import Request

_STAY = "patientunitstayid"
_FLAGS = {"intubation": "intubated", "ventilation": "vent", "dialysis": "dialysis"}
_MISSING = -1
_APACHE_DAY = 86400.0
# APACHE scores no stay of under four hours.
_SHORT_STAY_SECONDS = 4 * 3600
_MOMENTARY_STAY_SECONDS = 30 * 60
_APACHE = """eyes motor verbal urine wbc temperature respiratoryrate sodium heartrate meanbp ph
    hematocrit creatinine albumin pao2 pco2 bun glucose bilirubin fio2"""
_PERIODIC = """temperature sao2 heartrate respiration cvp etco2 systemicsystolic systemicdiastolic
    systemicmean pasystolic padiastolic pamean icp"""
_APERIODIC = """noninvasivesystolic noninvasivediastolic noninvasivemean paop cardiacoutput
    cardiacinput svr svri pvr pvri"""
# ICD-9's E codes have three digits to ICD-10's two. Its V codes are far commoner than ICD-10's.
_ICD_9 = re.compile(r"(\d+|E\d{3}|V\d\d)(\.\d{1,2})?")


def is_database(tables: dict[str, object]) -> bool:
    return "patient" in tables


def read(request: Request, folder: Folder) -> Built:
    request = add_event_to_outcomes(request)
    plan = Plan.of(request.options, "stay", ["hospital_death"])
    stays, links = _stays(folder), None
    records = stays
    outcomes = ["hospital_death"]
    if plan.unit == "stay":
        outcomes += ["icu_death", *_FLAGS]
        if not plan.all_stays:
            records = _drop_administrative_stays(records, folder.ledger)
        records = records.join(_flags(folder), "id", "left", maintain_order="left")
        records = plan.narrowed(records, folder.ledger, "age", "year", "admission", "since")
    else:
        records, links = _admissions(stays, plan, folder)
    defaults = plan.defaults() | {"covariates": ["age", "sex"]}
    is_concurrent = plan.outcomes and all(fold(name) in _FLAGS for name in plan.outcomes)
    if is_concurrent or (
        request.expected.schema
        and request.expected.schema.design.concurrent
        and not request.options.gap
    ):
        # Nothing is predicted, so a short stay is as good as any.
        defaults["gap"], records = 0, records.with_columns(at_risk=None)
    records = records.drop("admission", "since", "year", "left", strict=False)
    # The flags describe APACHE's own measurements: a blood gas there all but means intubation.
    has_flag = any(fold(name) in _FLAGS for name in plan.outcomes)
    revealing = [f"APACHE {name}" for name in _APACHE.split() if has_flag]
    database = Database(
        records, _event_tables(folder), defaults, outcomes, list(_FLAGS), links, revealing=revealing
    )
    return read_database(database, folder, request)


def _stays(folder: Folder) -> pl.DataFrame:
    """Times count from the stay's own start; `since` is how long after the hospital admission."""
    ids = [_STAY, "patienthealthsystemstayid", "uniquepid"]
    times = ["hospitaladmitoffset", "unitdischargeoffset", "hospitaldischargeoffset"]
    words = ["ethnicity", "unittype", "unitadmitsource", "hospitalid"]
    sizes = ["admissionheight", "admissionweight"]
    statuses = ["hospitaldischargestatus", "unitdischargestatus"]
    table = folder.needed(
        "patient",
        ids,
        [*times, *words, *sizes, *statuses, "age", "gender", "hospitaldischargeyear"],
    )
    admitted, end, left = (60 * numbers(table, name) for name in times)
    is_over_89 = text("age").str.starts_with(">")
    ages = table.frame.select(
        pl.when(is_over_89).then(pl.lit(str(TOP_AGE))).otherwise(text("age")).alias("age")
    )
    died, died_in_unit = (
        text(name).str.to_lowercase().replace_strict({"expired": 1.0, "alive": 0.0}, default=None)
        for name in statuses
    )
    return table.frame.with_columns(end=end, left=left).select(
        *map(text, words),
        *(numbers(table, name) for name in sizes),
        *timed("hospital_death", died, pl.col("left")),
        *timed("icu_death", died_in_unit, pl.col("end")),
        "end",
        "left",
        id=table.keys(_STAY),
        owner=key(_STAY),
        admission=table.keys(ids[1]),
        person=table.keys("uniquepid"),
        since=-admitted,
        year=numbers(table, "hospitaldischargeyear"),
        origin=0.0,
        at_risk=pl.min_horizontal("end", "left"),
        age=numbers(table.with_frame(ages), "age"),
        sex=text("gender"),
    )


def _drop_administrative_stays(stays: pl.DataFrame, ledger: Ledger) -> pl.DataFrame:
    """Drop the stays that only register a patient before the first real stay of an admission.

    Such a stay is followed by another, and either lasts minutes or lasts under four hours and
    ends within four hours of the next one's start.
    """
    length = pl.col("end")
    gap = pl.col("since").shift(-1) - pl.col("since") - length
    is_administrative = gap.is_not_null() & (
        (length <= _MOMENTARY_STAY_SECONDS)
        | ((length < _SHORT_STAY_SECONDS) & (gap < _SHORT_STAY_SECONDS))
    )
    has_started = (~is_administrative).fill_null(True).cum_sum() > 0
    kept = stays.sort("since", "end", "id", nulls_last=True).filter(has_started.over("admission"))
    ledger.note("short administrative first stays, excluded", len(stays) - len(kept))
    return kept


def _admissions(
    stays: pl.DataFrame, plan: Plan, folder: Folder
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """An admission counts from its first ICU stay, as eICU holds little from before."""
    first = _drop_administrative_stays(stays, folder.ledger).unique("admission", keep="first")
    records = first.with_columns(id="admission", end="left", at_risk="left")
    records = plan.narrowed(
        records.drop("icu_death", time_of("icu_death"), get_end_column("icu_death")),
        folder.ledger,
        "age",
        "year",
    )
    starts = records.select("id", "admission", start="since")
    links = starts.join(stays.select("admission", "owner", "since"), "admission")
    return records, links.select("id", "owner", origin=pl.col("start") - pl.col("since"))


def _flags(folder: Folder) -> pl.DataFrame:
    table = folder.table("apacheapsvar", [_STAY], list(_FLAGS.values()))
    table = table.without_repeats(_STAY, "is a duplicate id. Keep one line a stay.")
    flags = {
        name: numbers(table, column).replace(_MISSING, None) for name, column in _FLAGS.items()
    }
    return table.frame.select(id=key(_STAY), **flags)


def _minutes(column: str, table: Table) -> np.ndarray:
    return 60 * numbers_in(table, column)


def _event_tables(folder: Folder) -> list[EventTable]:
    def events(
        name: str, offset: str, series: list[Series], entered: str = "", **rules: Any
    ) -> EventTable:
        stored = partial(_minutes, entered) if entered else None
        return EventTable(
            name,
            _STAY,
            partial(_minutes, offset),
            [offset],
            series,
            stored,
            more=[entered] * bool(entered),
            **rules,
        )

    def own(prefix: str) -> Callable[[str], tuple[str, str]]:
        return lambda name: (name, f"{prefix} {name}")

    def columns(
        naming: Callable[[str], tuple[str, str]], names: str, missing: int | None = None
    ) -> list[Series]:
        return [
            Series(pl.lit(n), naming, n, is_column=True, missing=missing) for n in names.split()
        ]

    lab = Series(
        text("labname"),
        own("lab"),
        "labresult",
        pl.col("labmeasurenamesystem"),
        pl.col("labresulttext"),
    )
    drug = Series(pl.coalesce(text("drugname"), "HICL " + key("drughiclseqno")), own("drug"))
    treatment = Series(
        text("treatmentstring"), lambda path: (_last_parts(path), f"treatment {path}")
    )
    return [
        events("vitalperiodic", "observationoffset", columns(own("vital"), _PERIODIC)),
        events("vitalaperiodic", "observationoffset", columns(own("vital"), _APERIODIC)),
        events("lab", "labresultoffset", [lab], "labresultrevisedoffset", revised=True),
        events("diagnosis", "diagnosisoffset", [_diagnoses(folder)]),
        events(
            "medication",
            "drugstartoffset",
            [drug],
            "drugorderoffset",
            skip={"of cancelled orders, left out": text("drugordercancelled") == "Yes"},
        ),
        events("infusiondrug", "infusionoffset", [Series(text("drugname"), own("infusion"))]),
        events("treatment", "treatmentoffset", [treatment]),
        # The worst values of the first day are known at its end.
        EventTable(
            "apacheapsvar",
            _STAY,
            lambda t: np.full(len(t), _APACHE_DAY),
            [],
            columns(named("APACHE"), _APACHE, _MISSING),
        ),
    ]


def _last_parts(path: str) -> str:
    """A path's first parts only group it, and its last alone can be a word such as 'acute'."""
    parts = path.split("|")
    return ", ".join(parts[2:] or parts[-1:])


def _diagnoses(folder: Folder) -> Series:
    """A line lists ICD-9 and ICD-10 codes together. One with no code goes by its description."""
    listed = (
        text("icd9code").str.replace_all(" ", "").str.split(",").list.unique(maintain_order=True)
    )

    @cache
    def titles() -> dict[str, str]:
        """The commonest description of a code names it."""
        table = folder.table("diagnosis", [_STAY], ["icd9code", "diagnosisstring"])
        pairs = table.frame.group_by("icd9code", "diagnosisstring").len()
        pairs = pairs.select("len", code=listed, path=text("diagnosisstring")).explode("code")
        ranked = pairs.drop_nulls().group_by("code", "path").sum().sort("len", "path")
        return {code: _last_parts(path) for code, path, _ in ranked.iter_rows()}

    def naming(code: str) -> tuple[str, str]:
        if not re.fullmatch(r"[A-Z]?\d[\dA-Z]*(\.[\dA-Z]*)?", code):
            return _last_parts(code), f"diagnosis {code}"
        full = f"ICD-{9 if _ICD_9.fullmatch(code) else 10} {code}"
        return f"{titles()[code]} ({full})" if code in titles() else full, full

    return Series(pl.coalesce(listed, pl.concat_list(text("diagnosisstring"))), naming)
