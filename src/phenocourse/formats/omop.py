"""The OMOP Common Data Model, versions 5.3 and 5.4."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import polars as pl

from phenocourse.cohort.built import Built, Ledger
from phenocourse.cohort.clock import SECONDS_IN
from phenocourse.cohort.schema import names
from phenocourse.files.dates import DAY, find_open_ends
from phenocourse.files.names import is_among
from phenocourse.files.partial_dates import find_placeholders
from phenocourse.files.table import Table
from phenocourse.formats.database import read_database
from phenocourse.formats.folder import Folder
from phenocourse.formats.follow_up import (
    add_death_outcome,
    add_event_to_outcomes,
    infer_follow_up_end,
)
from phenocourse.formats.mapping import (
    Database,
    EventTable,
    Series,
    dates,
    key,
    latest_moment,
    numbers,
    read_date_bounds,
    text,
    time_of,
    timed,
)
from phenocourse.formats.plan import FIRST_YEAR, Plan
from phenocourse.formats.request import Request

_INPATIENT, _INTENSIVE_CARE = ["9201", "262", "8717"], ["32037", "581379"]
_PATIENT_DIED, _STILL_PATIENT = "4216643", "32220"
# The operators <=, >=, < and >.
_LIMIT_OPERATORS = ["4171754", "4171755", "4171756", "4172704"]
_BIRTH_YEARS, _PLACEHOLDER_BIRTH_YEAR = (1801, 2499), 1900
_SEXES = {"8507": "M", "8532": "F"}
# Each table's prefix for its concept, and for its time.
_TABLES = {
    "measurement": ("measurement", "measurement"),
    "observation": ("observation", "observation"),
    "condition_occurrence": ("condition", "condition_start"),
    "drug_exposure": ("drug", "drug_exposure_start"),
    "procedure_occurrence": ("procedure", "procedure"),
    "device_exposure": ("device", "device_exposure_start"),
    "visit_occurrence": ("visit", "visit_start"),
}


def is_database(tables: dict[str, object]) -> bool:
    return "person" in tables


def read(request: Request, folder: Folder) -> Built:
    request = add_event_to_outcomes(request)
    folder.aliases = {"discharged_to_concept_id": "discharge_to_concept_id"}
    in_hospital = is_among("hospital_death", request.options.outcomes or [])
    plan = Plan.of(request.options, "admission" if in_hospital else "person", [])
    people, visits = _people(folder), _visits(folder, "visit_occurrence", "visit")
    admissions = visits.filter(pl.col("kind").is_in(_INPATIENT))
    # A model of first admissions says so by its outcome, which new data need not have.
    modelled = names(request.expected.schema.static_outcomes) if request.expected.schema else []
    is_lifelong = plan.unit == "person" and not (in_hospital or "hospital_death" in modelled)
    people = _add_discharge_deaths(people, visits)
    periods = _read_periods(folder, people, visits, is_among("death", plan.outcomes))
    contacts = [visits.select("person", time="left"), periods.select("person", time="followed")]
    people = _date_partial_deaths(people, pl.concat(contacts), folder.ledger)
    if is_lifelong:
        records = _lives(folder, people, periods)
        defaults = {"unit": "person", "outcomes": plan.outcomes} | (
            FIRST_YEAR if plan.outcomes else {}
        )
    else:
        records = _in_hospital(folder, people, admissions, periods, plan)
        records, defaults = plan.narrowed(records, folder.ledger, "origin"), plan.defaults()
    records = add_death_outcome(records).with_columns(
        at_risk=pl.min_horizontal("at_risk", "died"),
        age=((pl.col("origin") - pl.col("born")) / SECONDS_IN["years"]).floor().clip(0),
        owner="person",
    )
    outcomes = ["death"] * folder.has("death") + ["hospital_death"] * (not is_lifelong)
    records = records if folder.has("death") else records.drop("death", time_of("death"))
    database = Database(
        records.drop(
            "born",
            "died",
            "followed",
            "admission",
            "kind",
            "discharged",
            "is_ongoing",
            "left",
            strict=False,
        ),
        _event_tables(folder, admissions),
        defaults | {"covariates": ["age", "sex"], "count_codes": True},
        outcomes,
        censored="death",
    )
    return read_database(database, folder, request)


def _times(prefix: str) -> list[str]:
    return [f"{prefix}_datetime", f"{prefix}_date"]


def _people(folder: Folder) -> pl.DataFrame:
    """Return each person's sex, race and birth, and the bounds `died` and `died_by`."""
    parts = ["year_of_birth", "month_of_birth", "day_of_birth"]
    words = ["gender_concept_id", "gender_source_value", "race_source_value"]
    table = folder.needed("person", ["person_id"], [*parts, "birth_datetime", *words])
    year, month, day = (numbers(table, part) for part in parts)
    is_placeholder = ~year.is_between(*_BIRTH_YEARS) | (year == _PLACEHOLDER_BIRTH_YEAR)
    folder.ledger.note("placeholder years of birth, taken as blank", is_placeholder.sum())
    year = year.set(is_placeholder.fill_null(False), None)
    month, day = (
        part.set(~part.is_between(1, n).fill_null(True), None)
        for part, n in [(month, 12), (day, 31)]
    )
    exact = dates(table, "birth_datetime")
    folder.ledger.note(
        "births known only by their year, taken as its middle",
        (exact.is_null() & month.is_null() & year.is_not_null()).sum(),
    )
    rough = (year - 1970 + (month.fill_null(7) - 1) / 12) * SECONDS_IN["years"] + (
        day.fill_null(1) - 1
    ) * DAY
    people = table.frame.select(
        person=key("person_id"),
        sex=key("gender_concept_id").replace_strict(_SEXES, default=text("gender_source_value")),
        race=text("race_source_value"),
    ).with_columns(born=exact.fill_null(rough))
    table = folder.table("death", ["person_id"], _times("death"))
    is_alive = np.any([find_open_ends(table, column) for column in _times("death")], axis=0)
    table = table.without(is_alive, "deaths with an open date, such as 9999-12-31, left out")
    died, died_by = read_date_bounds(table, *_times("death"))
    problem = "is no date of death. Fill in at least its year, or delete the row."
    table.refuse("death_date", died.is_null(), problem)
    deaths = table.frame.select(person=key("person_id")).with_columns(died=died, died_by=died_by)
    deaths = deaths.sort("died_by").unique("person", keep="first")
    return people.join(deaths, "person", "left", maintain_order="left")


def _blank_placeholders(starts: pl.Series, ends: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Blank the placeholders that only the other column shows, as when every end is 2099-12-31."""
    seconds = pl.concat([starts, ends])
    seconds = seconds.set(pl.Series(find_placeholders(seconds.to_numpy())), None)
    return seconds[: len(starts)], seconds[len(starts) :]


def _date_partial_deaths(
    people: pl.DataFrame, contacts: pl.DataFrame, ledger: Ledger
) -> pl.DataFrame:
    """Date a death in a known month or year at the last contact in it, or else in its middle.

    `contacts` has `person` and `time`.
    """
    earliest, latest, last_contact = pl.col("died"), pl.col("died_by"), pl.col("time")
    people = people.join(contacts.group_by("person").max(), "person", "left", maintain_order="left")
    ledger.note(
        "deaths with a partial date, dated inside its period",
        (people["died"] < people["died_by"]).sum(),
    )
    is_inside = last_contact.is_between(earliest, latest, closed="left")
    died = pl.when(is_inside).then(last_contact).otherwise((earliest + latest) / 2)
    return people.with_columns(died=died).drop("died_by", "time")


def _add_discharge_deaths(people: pl.DataFrame, visits: pl.DataFrame) -> pl.DataFrame:
    """Date a death that the table of deaths lacks at the visit that ended with 'Patient died'."""
    deaths = visits.filter(discharged=_PATIENT_DIED).group_by("person").agg(pl.col("left").max())
    people = people.join(deaths, "person", "left", maintain_order="left")
    return people.with_columns(pl.col("died", "died_by").fill_null(pl.col("left"))).drop("left")


def _read_periods(
    folder: Folder, people: pl.DataFrame, visits: pl.DataFrame, needs_deaths: bool
) -> pl.DataFrame:
    """Return the `start` and the end, `followed`, of each person's observation periods, in order.

    Only inside one does silence mean that there was no event. Periods that overlap or adjoin are
    merged. The visits of a person with no period stand for one.
    """
    ends = [f"observation_period_{end}_date" for end in ("start", "end")]
    table = folder.table("observation_period", ["person_id", *ends])
    start, followed = _blank_placeholders(*(read_date_bounds(table, end)[0] for end in ends))
    # A period with no end lasts for as long as the database does.
    last_time = pl.concat([start, followed, visits["origin"], visits["left"], people["died"]]).max()
    folder.ledger.note(
        "observation periods with no end, ended at the database's last date", followed.null_count()
    )
    periods = table.frame.select(person=key("person_id")).with_columns(
        start=start, followed=followed.fill_null(pl.lit(last_time, pl.Float64))
    )
    spans = visits.group_by("person").agg(
        start=pl.col("origin").min(), followed=pl.max_horizontal("origin", "left").max()
    )
    if needs_deaths and periods.is_empty():
        died = spans.join(people, "person", "left", maintain_order="left")["died"]
        spans = spans.with_columns(
            followed=infer_follow_up_end(spans["followed"], died, folder.ledger)
        )
    periods = periods.join(spans, "person", "left", suffix="_visits").select(
        "person", pl.coalesce("start", "start_visits"), "followed"
    )
    periods = pl.concat([periods, spans.join(periods, "person", "anti")]).sort("person", "start")
    follows_gap = pl.col("start") > pl.col("followed").cum_max().shift() + DAY
    return (
        periods.with_columns(period=follows_gap.fill_null(False).cum_sum().over("person"))
        .group_by("person", "period", maintain_order=True)
        .agg(pl.col("start").min(), pl.col("followed").max())
        .drop("period")
    )


def _visits(folder: Folder, name: str, prefix: str) -> pl.DataFrame:
    """`left` is the earliest that a visit can have ended, and `end` the latest."""
    starts, ends = _times(f"{prefix}_start"), _times(f"{prefix}_end")
    more = [
        "visit_occurrence_id",
        f"{prefix}_concept_id",
        "discharged_to_concept_id",
        f"{prefix}_type_concept_id",
    ]
    table = folder.table(name, ["person_id"], [f"{name}_id", *more, *starts, *ends])
    origin, left = _blank_placeholders(dates(table, *starts), dates(table, *ends))
    return (
        table.frame.select(
            id=key(f"{name}_id"),
            admission=key(more[0]),
            person=key("person_id"),
            kind=key(more[1]),
            discharged=key(more[2]),
            is_ongoing=key(more[3]).eq_missing(_STILL_PATIENT),
        )
        .with_columns(origin=origin, left=left, end=left + DAY * (left % DAY == 0))
        .unique("id", keep="first", maintain_order=True)
    )


def _lives(folder: Folder, people: pl.DataFrame, periods: pl.DataFrame) -> pl.DataFrame:
    """Return a record for each person, followed through their first observation period."""
    first_periods = periods.unique("person", keep="first")
    records = people.join(first_periods, "person", "left", maintain_order="left").with_columns(
        id="person", origin=pl.coalesce("start", "born"), at_risk="followed", end=None
    )
    folder.ledger.note(
        "people with no date to count from, excluded", records["origin"].null_count()
    )
    return records.drop_nulls("origin").drop("start")


def _in_hospital(
    folder: Folder,
    people: pl.DataFrame,
    admissions: pl.DataFrame,
    periods: pl.DataFrame,
    plan: Plan,
) -> pl.DataFrame:
    has_died = (
        (pl.col("discharged") == _PATIENT_DIED)
        | (pl.col("died") < pl.col("end"))
        | (pl.col("died") <= pl.col("left"))
    )
    # Concept 0 is a discharge to home, unless it is the column's only value: then it is a filler.
    discharged = pl.col("discharged")
    is_told = (discharged.is_not_null() & (discharged != "0").any()) | folder.has("death")
    label = pl.when(has_died).then(1.0).when(is_told).then(pl.col("left") * 0)
    stay_end = pl.when(has_died).then(pl.min_horizontal("died", "left")).otherwise("left")
    records = (
        admissions.drop_nulls("origin")
        .join(people, "person")
        .sort("origin")
        .join_asof(
            periods.drop_nulls("start").sort("start"),
            left_on="origin",
            right_on="start",
            by="person",
            check_sortedness=False,
        )
        .drop("start")
        .with_columns(
            *timed("hospital_death", label, stay_end, pl.col("is_ongoing")),
            at_risk="left",
            # An admission is itself under observation, even outside every period.
            followed=pl.max_horizontal("followed", "left"),
        )
    )
    folder.ledger.note(
        "admissions with no start or no person, excluded", len(admissions) - len(records)
    )
    if plan.unit != "stay":
        return records
    stays = _visits(folder, "visit_detail", "visit_detail").filter(
        pl.col("kind").is_in(_INTENSIVE_CARE)
    )
    stays = stays.drop_nulls("origin").select("id", "admission", "origin", "end", at_risk="left")
    return stays.join(records.drop("id", "origin", "end", "at_risk"), "admission")


def _event_tables(folder: Folder, admissions: pl.DataFrame) -> list[EventTable]:
    @cache
    def concepts() -> pl.DataFrame:
        table = folder.table("concept", ["concept_id"], ["concept_name", "concept_code"])
        id = key("concept_id").cast(pl.Int64, strict=False)
        frame = table.frame.select(id=id, name=text("concept_name"), code=text("concept_code"))
        return frame.drop_nulls("id").sort("id").rechunk()

    def looked_up(field: str, ids: pl.Series) -> pl.Series:
        """By a search, as a full vocabulary has millions of concepts. Others go by their id."""
        numbers, known = ids.cast(pl.Int64, strict=False), concepts()
        if known.is_empty():
            return "concept " + ids
        at = known["id"].search_sorted(numbers).clip(0, len(known) - 1)
        found = known[field].gather(at).set(known["id"].gather(at).ne_missing(numbers), None)
        return found.fill_null("concept " + ids)

    @cache
    def title(id: str) -> str:
        return looked_up("name", pl.Series([id]))[0]

    def concept(column: str) -> pl.Expr:
        """0 stands for all that is unmapped, which is not one thing."""
        return key(column).replace("0", None)

    def spelt(column: str, field: str) -> pl.Expr:
        # Read now, and not from inside a query.
        concepts()
        return concept(column).map_batches(partial(looked_up, field), pl.String)

    def naming(kind: str) -> Callable[[str], tuple[str, str]]:
        def name(code: str) -> tuple[str, str]:
            if code.startswith("source "):
                return f"{kind} {code.removeprefix('source ')}", f"{kind} {code}"
            return title(code), f"{kind} {code}"

        return name

    discharges = dict(admissions.select("id", pl.col("end").fill_null(np.nan)).iter_rows())

    def after_discharge(moment: Callable[[Table], np.ndarray]) -> Callable[[Table], np.ndarray]:
        """An admission's diagnoses are coded at its end, whatever date they are given.

        If that end is unknown, they have no time.
        """
        left = key("visit_occurrence_id").replace_strict(
            discharges, default=-np.inf, return_dtype=pl.Float64
        )
        return lambda table: np.maximum(
            moment(table), table.frame.select(left).to_series().to_numpy()
        )

    tables = []
    for name, (kind, prefix) in _TABLES.items():
        code = pl.coalesce(
            concept(f"{kind}_concept_id"),
            concept(f"{kind}_source_concept_id"),
            "source " + text(f"{kind}_source_value"),
        )
        series = Series(code, naming(kind))
        if kind in ("measurement", "observation"):
            unit = pl.coalesce(spelt("unit_concept_id", "code"), text("unit_source_value"))
            word = pl.coalesce(
                text("value_as_string"),
                spelt("value_as_concept_id", "name"),
                text("value_source_value"),
            )
            is_limit = (
                key("operator_concept_id").is_in(_LIMIT_OPERATORS)
                # A sign in the value itself is counted when that is parsed.
                & text("value_as_number").str.contains(r"^[-+.,\d]")
            )
            series = Series(code, naming(kind), "value_as_number", unit, word, is_limit=is_limit)
        moment = latest_moment(*_times(prefix), midnight_is_unknown=True)
        moment = after_discharge(moment) if kind == "condition" else moment
        tables.append(
            EventTable(
                name,
                "person_id",
                moment,
                _times(prefix),
                [series],
                more=["visit_occurrence_id"] if kind == "condition" else [],
            )
        )
    return tables
