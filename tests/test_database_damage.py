"""Ids and dates that were damaged on their way out of a database."""

from datetime import datetime

import polars as pl
import pytest
from helpers import cells, counted, write_tables

import phenocourse as pc

MEASUREMENT = "person_id,measurement_concept_id,measurement_date,value_as_number"
PERIOD = "person_id,observation_period_start_date,observation_period_end_date"
VISIT = "visit_occurrence_id,person_id,visit_concept_id,visit_start_date,visit_end_date"
CONDITION = "person_id,condition_concept_id,condition_start_date,visit_occurrence_id"
FROM_ENTRY = {"outcomes": ["death"], "prediction_time": "10d", "gap": 0}


@pytest.fixture
def omop(tmp_path):
    return write_tables(
        tmp_path,
        person="person_id,year_of_birth / 12,1950 / 100000,1960",
        observation_period=f"{PERIOD} / 12,2010-01-01,2010-12-31 / 100000,2010-01-01,2010-06-20",
        measurement=f"{MEASUREMENT} / 12,3000000,2010-01-02,1.5 / 100000,3000000,2010-01-02,2.5",
        death="person_id,death_date / 100000,2010-06-20",
    )


@pytest.mark.parametrize("table", ["person", "observation_period", "measurement", "death"])
@pytest.mark.parametrize(
    "spelling", [{"12,": "12.0,", "00000,": "00000.00,"}, {"100000": "1e+05", "3000000": "3e+06"}]
)
def test_float_notation_in_one_table_changes_nothing(omop, table, spelling):
    expected, path = pc.read(omop, **FROM_ENTRY), omop / f"{table}.csv"
    path.write_text(pl.Series([path.read_text()]).str.replace_many(spelling).item())
    cohort = pc.read(omop, **FROM_ENTRY)
    assert (cells(cohort), cohort.follow_up.rows()) == (cells(expected), expected.follow_up.rows())
    assert cohort.outcomes.rows() == [("12", 0), ("100000", 1)]


@pytest.mark.parametrize(
    ("tables", "column"),
    [
        ({"death": "person_id,death_date / 1.23457E+15,2010-06-20"}, "person_id"),
        ({"measurement": f"{MEASUREMENT} / 1.23457E+15,1,2010-01-02,1"}, "person_id"),
        ({"visit_occurrence": f"{VISIT} / 1.23457E+15,12,9201,2010-01-02,"}, "visit_occurrence_id"),
        ({"condition_occurrence": f"{CONDITION} / 12,5,2010-01-02,1.2E+15"}, "visit_occurrence_id"),
    ],
)
def test_rounded_ids_are_refused_in_any_table(omop, tables, column):
    with pytest.raises(pc.InputError, match=rf"{next(iter(tables))}.csv, column '{column}', row 2"):
        pc.read(write_tables(omop, **tables))


def test_rounded_floats_are_refused_in_parquet(omop):
    (omop / "death.csv").unlink()
    deaths = pl.DataFrame({"person_id": [2.0**60], "death_date": ["2010-06-20"]})
    deaths.write_parquet(omop / "death.parquet")
    with pytest.raises(pc.InputError, match="lost digits"):
        pc.read(omop)


def test_partial_and_placeholder_dates_never_precede_the_prediction(omop):
    rows = ["12,1,2010-01-02,1", "12,1,2010-01,2", "12,1,1900-01-01,3", "12,1,9999-12-31,4"]
    write_tables(omop, measurement=" / ".join([MEASUREMENT, *rows]))
    cohort = pc.read(omop, **FROM_ENTRY)
    assert [cell[3] for cell in cells(cohort)] == [1]
    assert (counted(cohort, "partial date"), counted(cohort, "with no time")) == (1, 2)
    assert [cell[1::2] for cell in cells(pc.read(omop))] == [(2, 1), (31, 2)]


@pytest.mark.parametrize("end", ["9999-12-31", "2099-12-31", ""])
def test_an_open_period_ends_with_the_database(omop, end):
    periods = f"{PERIOD} / 12,2010-01-01,{end} / 100000,2010-01-01,{end}"
    cohort = pc.read(write_tables(omop, observation_period=periods), **FROM_ENTRY)
    assert cohort.follow_up.rows() == [("12", 160, 0), ("100000", 160, 1)]


def test_inexact_dates_of_death_and_birth(omop):
    write_tables(
        omop,
        death="person_id,death_date / 100000,2010-06 / 12,9999-12-31",
        person="person_id,year_of_birth / 12,1900 / 100000,1960",
    )
    cohort = pc.read(omop, **FROM_ENTRY)
    assert cohort.follow_up.rows() == [("12", 354, 0), ("100000", 160, 1)]
    assert cohort.covariates["age"].to_list() == [None, 49]
    with pytest.raises(pc.InputError, match="row 2: '1900-01-01' is no date of death"):
        pc.read(write_tables(omop, death="person_id,death_date / 12,1900-01-01"))


def test_diagnoses_of_an_admission_with_no_end_have_no_time(omop):
    write_tables(
        omop,
        visit_occurrence=f"{VISIT} / 1,12,9201,2010-01-02,9999-12-31 / 2,12,9202,2010-01-02,",
        condition_occurrence=f"""{CONDITION} / 12,5,2010-01-02,1 / 12,6,2010-01-02,2
            / 12,7,2010-01-02,NA""",
    )
    assert pc.read(omop, tables=["condition_occurrence"]).features == ["concept 6", "concept 7"]


def test_a_meds_placeholder_is_no_static_line(tmp_path):
    rows = [(1, datetime(2010, 1, 1), "HR", 80.0), (1, datetime(1900, 1, 1), "LACTATE", 9.0)]
    frame = pl.DataFrame(rows, ["subject_id", "time", "code", "numeric_value"], orient="row")
    frame.write_parquet(tmp_path / "data" / "0.parquet", mkdir=True)
    cohort = pc.read(tmp_path)
    assert (cells(cohort), cohort.covariates.columns) == ([("1", 0, "HR", 80)], ["id"])
