"""Who is followed for how long in a database, and what was known at the prediction time."""

from datetime import date, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import cells, counted, estimate_incidence, write_mimic_extract, write_tables
from hypothesis import given, settings
from hypothesis import strategies as st

import phenocourse as pc
from phenocourse.core.regression import Regression
from phenocourse.core.supervision import fitted_tasks

START = date(2010, 1, 1)
PERIOD_HEADER = "person_id,observation_period_start_date,observation_period_end_date"
VISIT_HEADER = (
    "visit_occurrence_id,person_id,visit_concept_id,visit_start_date,visit_end_date,"
    "discharged_to_concept_id,visit_type_concept_id"
)


def format_day(offset):
    return str(START + timedelta(offset))


def join_rows(header, rows):
    return " / ".join([header, *(",".join(map(str, row)) for row in rows)])


def write_omop(directory, person_count, **tables):
    ids = range(1, person_count + 1)
    defaults = {
        "person": join_rows("person_id,year_of_birth", ((i, 1950) for i in ids)),
        "measurement": join_rows(
            "person_id,measurement_concept_id,measurement_date,value_as_number",
            ((i, 42, START, 100 + i) for i in ids),
        ),
    }
    return write_tables(directory, **defaults | tables)


def write_meds(directory, rows):
    rows = [(subject, datetime(2010, 1, 1) + timedelta(day), code) for subject, day, code in rows]
    frame = pl.DataFrame(rows, ["subject_id", "time", "code"], orient="row")
    frame.write_parquet(directory / "data" / "0.parquet", mkdir=True)
    return directory


@settings(max_examples=15)
@given(
    periods=st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12)), min_size=1, max_size=4),
    days_to_death=st.integers(1, 45),
)
def test_omop_follows_the_first_run_of_observed_days(tmp_path_factory, periods, days_to_death):
    observed = {day for start, length in periods for day in range(start, start + length + 1)}
    first = last = min(observed)
    while last + 1 in observed:
        last += 1
    died = first + days_to_death
    directory = write_omop(
        tmp_path_factory.mktemp("omop"),
        1,
        observation_period=join_rows(
            PERIOD_HEADER, ((1, format_day(s), format_day(s + n)) for s, n in periods)
        ),
        death=f"person_id,death_date / 1,{format_day(died)}",
        measurement=f"person_id,measurement_concept_id,measurement_date / 1,42,{format_day(-9)}",
    )
    cohort = pc.read(directory, outcomes=["death"], prediction_time=0, gap=0)
    assert cohort.follow_up.rows() == [("1", min(died, last) - first, died <= last)]
    assert counted(cohort, "deaths after the end of follow-up") == (died > last)


def test_omop_counts_a_death_on_the_last_observed_day(tmp_path):
    write_omop(
        tmp_path,
        3,
        observation_period=f"{PERIOD_HEADER} / 1,{START},2010-01-11 / 2,{START},2010-01-11",
        death="person_id,death_datetime / 1,2010-01-11 12:00 / 2,2010-01-12 00:00 / 3,2011-01-01",
    )
    cohort = pc.read(tmp_path, outcomes=["death"], prediction_time=1, gap=0)
    # Person 3 was never observed, so survival could not have been seen.
    assert cohort.follow_up.rows() == [("1", 9.5, 1), ("2", 9, 0), ("3", None, None)]


def test_omop_follows_an_admission_through_its_own_period(tmp_path):
    periods = [(i, format_day(s), format_day(e)) for i in (1, 2) for s, e in [(-90, -50), (0, 40)]]
    write_omop(
        tmp_path,
        2,
        observation_period=join_rows(PERIOD_HEADER, periods),
        visit_occurrence=join_rows(
            VISIT_HEADER, ((i, i, 9201, START, format_day(5), 0, 0) for i in (1, 2))
        ),
        death=f"person_id,death_date / 1,{format_day(30)} / 2,{format_day(60)}",
    )
    cohort = pc.read(tmp_path, unit="admission", outcomes=["death"])
    assert cohort.follow_up.rows() == [("1", 29 * 24, 1), ("2", 39 * 24, 0)]


def test_omop_tells_discharge_from_a_stay_that_has_not_ended(tmp_path):
    endings = [(4, 4216643, 0), (5, 0, 0), (6, 0, 32220), (20, 0, 32220), (7, "", 0)]
    visits = [(i, i, 9201, START, format_day(n), *rest) for i, (n, *rest) in enumerate(endings, 1)]
    write_omop(tmp_path, 5, visit_occurrence=join_rows(VISIT_HEADER, visits))

    def read_labels(**options):
        return pc.read(tmp_path, outcomes=["hospital_death"], **options).outcomes[:, 1].to_list()

    assert read_labels() == [1, 0, None, None, None]
    assert read_labels(horizon="10d") == [1, 0, None, 0, None]
    assert pc.read(tmp_path, event="hospital_death").follow_up.drop("id").rows() == [
        (3 * 24, 1),
        (4 * 24, 2),
        (5 * 24, 0),
        (19 * 24, 0),
        (None, None),
    ]


def test_omop_counts_values_that_are_limits(tmp_path):
    rows = [
        (1, 42, format_day(day), value, operator)
        for day, (value, operator) in enumerate(
            [(0.01, 4171756), (90, 4172704), (5, 4172703), (6, ""), ("<2", 4171756)]
        )
    ]
    header = "person_id,measurement_concept_id,measurement_date,value_as_number,operator_concept_id"
    periods = f"{PERIOD_HEADER} / 1,{START},2011-01-01"
    cohort = pc.read(
        write_omop(tmp_path, 1, measurement=join_rows(header, rows), observation_period=periods)
    )
    assert [cell[3] for cell in cells(cohort)] == pytest.approx([0.01, 90, 5, 6, 2])
    assert counted(cohort, "given as a limit") == 3


def test_omop_reads_athena_s_unquoted_vocabulary(tmp_path):
    write_omop(tmp_path, 2)
    names = {7: '"Small" for age', 42: '"Office" pressure', 43: 'Needle, 2"'}
    lines = ["concept_id\tconcept_name\tconcept_code", *(f"{i}\t{n}\tc" for i, n in names.items())]
    (tmp_path / "CONCEPT.csv").write_text("\n".join(lines))
    assert pc.read(tmp_path).features == ['"Office" pressure']


def test_meds_follows_survivors_for_as_long_as_it_records_deaths(tmp_path):
    """Everyone has one visit. Deaths are linked for a year, and 20 of 100 people die in it."""
    rows = [(subject, 10 * subject, "VISIT") for subject in range(100)] + [(100, 5000, "VISIT")]
    rows += [(subject, 10 * subject + 18 * (subject + 1), "MEDS_DEATH//X") for subject in range(20)]
    cohort = pc.read(write_meds(tmp_path, rows), event="death", prediction_time=0, gap=0)
    times, kinds = cohort.follow_up["time"], cohort.follow_up["event"]
    assert estimate_incidence(times, kinds, 1, [180, 360]) == pytest.approx([0.1, 0.2])
    assert cohort.features == ["VISIT"]


def test_meds_censors_a_sporadic_late_death(tmp_path):
    rows = [(subject, day, "VISIT") for subject in range(30) for day in (0, 50)]
    rows += [(subject, 50, "MEDS_DEATH") for subject in range(19)] + [(19, 900, "MEDS_DEATH")]
    cohort = pc.read(write_meds(tmp_path, rows), outcomes=["death"], prediction_time=0, gap=0)
    assert cohort.follow_up.drop("id").rows() == [(50, 1)] * 19 + [(50, 0)] * 11


@pytest.fixture
def mimic(tmp_path):
    """Stay 1 ends in death, stay 2 in discharge, and stays 3 and 4 are those of newborns."""
    return write_tables(
        tmp_path,
        PATIENTS="SUBJECT_ID,DOB / 1,2080-01-01 / 2,1840-01-01 / 3,2140-01-01 / 4,2139-12-20",
        ADMISSIONS="""SUBJECT_ID,HADM_ID,ADMITTIME,DISCHTIME,DEATHTIME,ADMISSION_TYPE
            / 1,1,2140-01-01 00:00,2140-01-05 00:00,2140-01-05 20:00,EMERGENCY
            / 2,2,2140-01-01 00:00,2140-01-09 00:00,,ELECTIVE
            / 3,3,2140-01-01 00:00,2140-01-09 00:00,,NEWBORN
            / 4,4,2140-01-01 00:00,2140-01-09 00:00,,EMERGENCY""",
        ICUSTAYS=join_rows(
            "HADM_ID,ICUSTAY_ID,INTIME,OUTTIME",
            ((i, i, "2140-01-01 00:00", "2140-01-05 12:00") for i in range(1, 5)),
        ),
        D_ITEMS="ITEMID,LABEL / 1,Arterial line / 2,Propofol / 3,Bolus",
        PROCEDUREEVENTS_MV="""SUBJECT_ID,ITEMID,STARTTIME,ENDTIME,STORETIME,VALUE,CANCELREASON
            / 1,1,2140-01-01 02:00,2140-01-04 00:00,2140-01-04 00:05,4200,0
            / 2,1,2140-01-01 02:00,2140-01-01 03:00,2140-01-01 03:05,60,0
            / 2,1,2140-01-01 05:00,2140-01-01 06:00,2140-01-01 06:05,60,1
            / 2,1,2140-01-02 00:01,2140-01-02 06:00,2140-01-02 06:05,359,0""",
        INPUTEVENTS_MV="""SUBJECT_ID,ITEMID,STARTTIME,ENDTIME,STORETIME,AMOUNT
            / 1,2,2140-01-01 04:00,2140-01-03 00:00,2140-01-03 00:00,900
            / 2,2,2140-01-01 04:00,2140-01-01 05:00,2140-01-01 04:00,10
            / 1,3,2140-01-01 23:00,2140-01-01 23:01,2140-01-02 01:00,5""",
    )


def test_mimic_counts_what_is_still_running_and_hides_how_it_ends(mimic):
    cohort = pc.read(mimic)
    expected = [(2, "Arterial line", 1), (4, "Propofol", 1)]
    assert cells(cohort) == [(stay, *cell) for stay in "12" for cell in expected]
    assert (counted(cohort, "entered after"), counted(cohort, "cancelled")) == (1, 1)


@pytest.mark.parametrize("unit", ["stay", "admission", "person"])
def test_mimic_excludes_newborns(mimic, unit):
    cohort = pc.read(mimic, unit=unit)
    assert (cohort.ids, counted(cohort, "newborns")) == (["1", "2"], 2)


def test_mimic_discharge_competes_with_death(mimic):
    cohort = pc.read(mimic, event="hospital_death", horizon="20d")
    assert cohort.follow_up.rows() == [("1", 92, 1), ("2", 168, 2)]
    assert cohort.outcomes.rows() == [("1", 1), ("2", 0)]
    model = SimpleNamespace(reading_=cohort.reading, schema_=cohort.schema)
    assert pc.read(mimic, like=model).follow_up.equals(cohort.follow_up)
    assert pc.read(mimic, like=model, outcomes=[]).ids == cohort.ids
    assert pc.read(mimic, event="icu_death").follow_up.rows() == [("1", 84, 2), ("2", 84, 2)]
    with pytest.raises(pc.InputError, match="whose time the database has, not 'ventilation'"):
        pc.read(mimic, event="ventilation")


def test_real_mimic_shows_every_ventilation_that_has_started(real_data):
    directory = real_data / "mimic4_demo"
    cohort = pc.read(directory, tables=["procedureevents"])
    procedures, stays = (
        pl.read_csv(
            directory / f"icu/{name}.csv.gz", try_parse_dates=True, infer_schema_length=None
        )
        for name in ("procedureevents", "icustays")
    )
    started = procedures.join(stays, "stay_id").filter(
        pl.col("starttime") <= pl.col("intime") + timedelta(hours=24), itemid=225792
    )
    expected = set(started["stay_id"].cast(pl.String)) & set(cohort.ids)
    assert set(cohort.to_long().filter(feature="Invasive Ventilation")["id"]) == expected
    assert len(expected) > 30


@pytest.mark.parametrize(
    ("length", "gap", "expected"),
    [(0, 0, "2"), (10, 900, "2"), (200, 0, "2"), (200, 3000, "1"), (600, 0, "1")],
)
def test_eicu_skips_an_administrative_first_stay(tmp_path, length, gap, expected):
    header = (
        "patientunitstayid,patienthealthsystemstayid,uniquepid,hospitaladmitoffset,"
        "unitdischargeoffset,hospitaldischargeoffset,hospitaldischargestatus"
    )
    rows = [
        (1, 9, "a", 0, length, 9000 + length + gap, "Alive"),
        (2, 9, "a", -length - gap, 4000, 9000, "Alive"),
    ]
    write_tables(
        tmp_path,
        patient=join_rows(header, rows),
        vitalPeriodic="patientunitstayid,observationoffset,heartrate / 1,0,80 / 2,5,90",
    )
    cohort = pc.read(tmp_path, prediction_time="1h", gap=0)
    assert (cohort.ids, counted(cohort, "administrative")) == ([expected], expected == "2")
    assert pc.read(tmp_path, outcomes=[]).ids == ["1", "2"]


def test_real_eicu_risk_is_the_fraction_who_die_in_hospital(real_data, tmp_path):
    directory = real_data / "eicu_demo"
    options = {"tables": ["apacheapsvar"], "horizon": "14d"}
    cohort = pc.read(directory, event="hospital_death", **options)
    stays = pl.read_csv(directory / "patient.csv.gz", infer_schema_length=None).filter(
        pl.col("patientunitstayid").cast(pl.String).is_in(cohort.ids),
        pl.col("hospitaldischargestatus").is_in(["Alive", "Expired"]),
    )
    is_early = stays["hospitaldischargeoffset"] <= 15 * 1440
    expected = (is_early & (stays["hospitaldischargestatus"] == "Expired")).mean()
    labels = pc.read(directory, **options).outcomes["hospital_death"]
    assert labels.mean() == cohort.outcomes["hospital_death"].mean() == pytest.approx(expected)
    pc.MultiPar(3).fit(cohort).save(tmp_path / "m.pcm")
    risks = pc.load(tmp_path / "m.pcm").predict(cohort)
    assert risks.columns == ["id", "hospital_death", "no_measurement"]
    assert risks["hospital_death"].mean() == pytest.approx(expected, abs=0.01)


@pytest.mark.filterwarnings("ignore:serializing objects", "ignore:object name is not")
def test_mimic_extract_discharge_competes(tmp_path):
    path = write_mimic_extract(tmp_path / "all_hourly_data.h5", 40)
    stays = pd.read_hdf(path, "patients")
    stays = stays[stays.los_icu > 30 / 24]
    follow_up = pc.read(path, outcomes=[], event="icu_death").follow_up
    assert follow_up["event"].to_list() == (2 - stays.mort_icu).tolist()
    np.testing.assert_allclose(follow_up["time"], 24 * stays.los_icu - 24, atol=1e-3)
    with pytest.raises(pc.InputError, match="needs the time of discharge"):
        pc.read(path, event="hospital_death")


@pytest.fixture
def physionet(tmp_path):
    for stay in range(1, 5):
        text = f"Time,Parameter,Value\n00:00,RecordID,{stay}\n05:10,,7.3\n06:00,HR,8{stay}\n"
        (tmp_path / f"{stay}.txt").write_text(text)
    outcomes = {
        "RecordID": [1, 2, 3, 4],
        "Length_of_stay": [5, 6, 30, 2],
        "Survival": [4, 200, 29, -1],
        "In-hospital_death": [1, 0, 1, 0],
    }
    return tmp_path, pl.DataFrame(outcomes)


def test_physionet2012_skips_and_counts_rows_with_no_parameter(physionet):
    cohort = pc.read(physionet[0])
    assert (cohort.features, counted(cohort, "blank Parameter")) == (["HR"], 4)


def test_physionet2012_discharge_competes(physionet):
    directory, outcomes = physionet
    options = {"records": outcomes, "prediction_time": "48h"}
    death = "In-hospital_death"
    assert pc.read(directory, horizon="7d", **options).outcomes[death].to_list() == [1, 0, 0, 0]
    cohort = pc.read(directory, event=death, **options)
    assert cohort.follow_up.drop("id").rows() == [(48, 1), (96, 2), (648, 1), (1, 2)]
    options["records"] = outcomes.rename({death: "died"})
    cohort = pc.read(directory, event="died", follow_up="Length_of_stay", **options)
    assert cohort.follow_up.drop("id").rows() == [(72, 1), (96, 2), (672, 1), (1, 2)]


def test_real_physionet2012_risk_is_the_fraction_who_die_in_hospital(real_data):
    directory, death = real_data / "physionet2012", "In-hospital_death"
    cohort = pc.read(
        directory / "set-a.tar.gz",
        records=directory / "Outcomes-a.txt",
        outcomes=[death],
        event=death,
        features=["GCS"],
        prediction_time="48h",
    )
    (task,) = fitted_tasks(cohort, cohort.schema, "30d")
    inputs = np.zeros((len(cohort), 1))
    logits = Regression.fit(task, inputs, task.targets(cohort.shards[0])).logits(inputs)
    outcomes = pl.read_csv(directory / "Outcomes-a.txt").filter(pl.col("Length_of_stay") > 0)
    expected = ((outcomes[death] == 1) & (outcomes["Survival"] <= 32)).mean()
    assert task.expected(logits).mean() == pytest.approx(expected, abs=0.005)
