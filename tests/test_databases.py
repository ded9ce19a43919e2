"""MIMIC, eICU and OMOP, on small invented exports."""

import shutil
from types import SimpleNamespace

import polars as pl
import pytest
from helpers import cells, counted, write_tables

import phenocourse as pc


def values(cohort, feature):
    return [(id, time, value) for id, time, name, value in cells(cohort) if name == feature]


@pytest.fixture
def mimic3(tmp_path):
    """Admission 900 comes before 100, and stay 77 before 33."""
    return write_tables(
        tmp_path / "mimic",
        PATIENTS="SUBJECT_ID,GENDER,DOB / 1,F,2080-01-01 00:00:00 / 2,M,1840-02-03",
        ADMISSIONS_gz="""SUBJECT_ID,HADM_ID,ADMITTIME,DISCHTIME,DEATHTIME,ETHNICITY,HOSPITAL_EXPIRE_FLAG
            / 1,100,2140-06-01 00:00:00,2140-06-09 00:00:00,2140-06-09 00:00:00,ASIAN,1
            / 1,900,2140-01-10 00:00:00,2140-01-20 00:00:00,,ASIAN,0
            / 2,500,2140-02-03 08:00:00,2140-02-04 14:00:00,2140-02-04 14:00:00,WHITE,1""",
        ICUSTAYS="""SUBJECT_ID,HADM_ID,ICUSTAY_ID,INTIME,OUTTIME,DBSOURCE
            / 1,100,33,2140-06-06 00:00:00,2140-06-09 01:00:00,metavision
            / 1,100,77,2140-06-01 00:00:00,2140-06-03 00:00:00,metavision
            / 1,900,55,2140-01-10 00:00:00,2140-01-12 00:00:00,carevue
            / 2,500,11,2140-02-03 08:00:00,2140-02-04 20:00:00,carevue""",
        D_ITEMS="""ITEMID,LABEL,CATEGORY / 7,Slope,Respiratory / 8,Goals / 211,Heart Rate / 220045,Heart Rate / 506,PEEP Set
            / 128,Code Status / 225792,Invasive Ventilation""",
        CHARTEVENTS="""SUBJECT_ID,ITEMID,CHARTTIME,STORETIME,VALUE,VALUENUM,VALUEUOM,ERROR
            / 1,211,2140-01-10 00:30:00,,70,70,BPM,
            / 1,220045,2140-06-01 01:00:00,2140-06-01 03:00:00,80,80,bpm,0
            / 1,220045,2140-06-01 01:00:00,,999,999,bpm,1
            / 1,220045,2140-06-01 23:30:00,2140-06-02 00:30:00,90,90,bpm,0
            / 1,220045,2140-06-02 00:00:01,,95,95,bpm,0
            / 1,506,2140-06-01 02:00:00,,5,5,cmH2O,0
            / 1,7,2140-06-06 02:00:00,,1,1,,0 / 1,8,2140-06-06 02:00:00,,DNR,,,0
            / 1,128,2140-06-01 02:00:00,,Comfort Measures,,,0
            / 2,211,2140-02-03 09:00:00,,60,60,BPM,""",
        D_LABITEMS="ITEMID,LABEL,FLUID / 50931,Glucose,Blood / 51478,Glucose,Urine",
        LABEVENTS="""SUBJECT_ID,HADM_ID,ITEMID,CHARTTIME,VALUE,VALUENUM,VALUEUOM
            / 1,,50931,2140-01-09 22:00:00,<20,,mg/dL
            / 1,900,51478,2140-01-10,NEG,,mg/dL""",
        DIAGNOSES_ICD="SUBJECT_ID,HADM_ID,ICD9_CODE / 1,900,0389 / 1,100,4275",
        D_ICD_DIAGNOSES="ICD9_CODE,LONG_TITLE / 0389,Septicemia / 389,Hearing loss",
        PROCEDUREEVENTS_MV="""SUBJECT_ID,ICUSTAY_ID,ITEMID,STARTTIME,ENDTIME
            / 1,77,225792,2140-06-01 01:30:00,2140-06-01 04:00:00""",
    )


def test_mimic_defaults_are_the_first_day_of_each_admission_s_first_stay(mimic3):
    cohort = pc.read(mimic3)
    assert cohort.outcomes.rows() == [("55", 0), ("77", 1)]
    assert (cohort.persons, cohort.covariates.rows()[0]) == (["1", "1"], ("55", 60, "F"))
    assert cells(cohort) == [
        ("55", -2, "Glucose", 20),
        ("55", 1, "Heart Rate", 70),
        ("55", 24, "Glucose, urine=NEG", 1),
        ("77", 1, "Heart Rate", 80),
        ("77", 2, "Invasive Ventilation", 1),
        ("77", 2, "PEEP Set", 5),
    ]
    for reason in (
        "later ICU stays",
        "no longer at risk",
        "errors",
        "entered after",
        "give an outcome away",
    ):
        assert counted(cohort, reason) == 1, reason


def test_pyhealth_373_dates_and_times_mix_and_the_precision_is_reported(mimic3):
    assert counted(pc.read(mimic3), "date alone") == 1


def test_pyhealth_366_tables_are_found_packed_or_not_and_in_archives(mimic3, tmp_path):
    assert {path.name for path in mimic3.iterdir()} > {"PATIENTS.csv", "ADMISSIONS.csv.gz"}
    expected = cells(pc.read(mimic3))
    for kind in ("zip", "gztar"):
        assert (
            cells(pc.read(shutil.make_archive(tmp_path / "packed", kind, tmp_path, "mimic")))
            == expected
        )
    for path in list(mimic3.iterdir()):
        table = pl.read_csv(path, try_parse_dates=True, infer_schema="ICD" not in path.name)
        path.unlink()
        (part := mimic3 / path.name.split(".")[0].lower()).mkdir()
        table.rename(str.lower).write_parquet(part / "part-0.parquet")
    assert values(pc.read(mimic3), "Heart Rate") == [("55", 1, 70), ("77", 1, 80)]


def test_pyhealth_306_admissions_are_ordered_by_time_and_never_by_id(mimic3):
    assert pc.read(mimic3, unit="admission").ids == ["900", "100"]
    assert pc.read(mimic3, unit="person").outcomes.rows() == [("1", 0)]


def test_mimic_options(mimic3):
    assert pc.read(mimic3, outcomes=["icu_death"]).outcomes.rows() == [
        ("55", 0),
        ("77", 0),
        ("33", 1),
    ]
    assert pc.read(mimic3, horizon="2d").outcomes.rows() == [("55", 0), ("77", 0)]
    early = pc.read(mimic3, prediction_time="2h", gap=0, lookback=0, covariates=["age", "race"])
    assert early.covariates.rows()[-1] == ("11", 90, "WHITE")
    assert values(early, "Heart Rate") == [("11", 1, 60), ("55", 1, 70)]
    mine = pl.DataFrame({"id": [77, 55], "delirium": ["yes", "no"], "at": [1, 30]})
    cohort = pc.read(mimic3, records=mine, outcomes=["delirium"], prediction_time="at")
    assert (cohort.outcomes.rows(), cohort.prediction_times.rows()) == (
        [("55", 0), ("77", 1)],
        [("55", 30), ("77", 1)],
    )


def test_diagnoses_are_dated_at_discharge(mimic3):
    lives = pc.read(mimic3, unit="person", outcomes=[], tables=["diagnoses_icd"])
    assert cells(lives) == [("1", 10, "Septicemia", 1), ("1", 151, "diagnosis ICD-9 4275", 1)]


def test_ventilation_is_predicted_without_its_settings(mimic3):
    cohort = pc.read(mimic3, outcomes=["ventilation"])
    assert not {"PEEP Set", "Slope", "Invasive Ventilation"} & set(cohort.features)
    labels = cohort.dynamic_outcomes
    assert labels.filter(id="77")["ventilation"].to_list()[:4] == [1, 1, 1, 0]
    assert labels.filter(id="55")["ventilation"].count() == 0
    # Every row is a prediction time here, so a value counts from when it was entered.
    assert ("77", 3, 80) in values(cohort, "Heart Rate")


def test_a_word_can_give_an_outcome_away(mimic3):
    features = pc.read(mimic3, outcomes=["icu_death"]).features
    assert "Slope" in features and "Goals" not in features


def test_what_an_export_does_not_tell_is_a_blank_label(mimic3, omop):
    admissions = (
        "SUBJECT_ID,HADM_ID,ADMITTIME,DISCHTIME,DEATHTIME / 1,100,2140-06-01,2140-06-09, / "
        "1,900,2140-01-10,2140-01-20,"
    )
    write_tables(
        mimic3,
        ADMISSIONS_gz=admissions,
        PROCEDUREEVENTS_MV="SUBJECT_ID,ICUSTAY_ID,ITEMID,STARTTIME,ENDTIME",
    )
    cohort = pc.read(mimic3, outcomes=["hospital_death", "icu_death", "ventilation"], horizon="7d")
    assert cohort.outcomes[:, 1:].count().row(0) == (0, 0)
    assert cohort.dynamic_outcomes["ventilation"].count() == 0
    (omop / "death.csv").unlink()
    assert pc.read(omop, outcomes=["hospital_death"]).outcomes["hospital_death"].count() == 0


def test_the_user_s_outcome_never_gets_the_database_s_times(mimic3):
    mine = pl.DataFrame({"id": [77, 55], "hospital_death": [1, 1]})
    with pytest.raises(pc.InputError, match="these outcomes have none"):
        pc.read(mimic3, records=mine, horizon="30d")


def test_new_data_is_read_as_the_training_data_was(mimic3):
    cohort = pc.read(mimic3)
    new = pc.read(
        mimic3, like=SimpleNamespace(reading_=cohort.reading, schema_=cohort.schema), outcomes=[]
    )
    assert (new.ids, cells(new)) == (cohort.ids, cells(cohort))


@pytest.mark.parametrize(
    ("tables", "options", "message"),
    [
        ({}, {"outcomes": ["death"]}, "no outcome 'death'.*'hospital_death'"),
        ({}, {"covariates": ["hospital_death"], "outcomes": []}, "can't be a covariate"),
        ({}, {"covariates": ["discharge_location"]}, "can't be a covariate"),
        ({}, {"lookback": "-5h"}, "0 or more"),
        ({}, {"dynamic": ["hospital_death"]}, "one label a record"),
        ({}, {"tables": ["prescriptions"]}, "has no table 'prescriptions'"),
        ({}, {"time": "charttime"}, "fixed by this format"),
        ({}, {"tables": ["labevent"]}, "Did you mean 'labevents'"),
        (
            {"LABEVENTS": "SUBJECT_ID,ITEMID,CHARTTIME / 1,5,2140-01-10 / 1,5,soon"},
            {},
            "'charttime', row 3: 'soon'",
        ),
        ({"LABEVENTS": "SUBJECT_ID,ITEMID,VALUENUM / 1,5,7"}, {}, "no column 'charttime'"),
        ({"ICUSTAYS": "ICUSTAY_ID,HADM_ID / 1,100"}, {}, "no column 'intime'"),
    ],
)
def test_bad_databases_name_the_cause(mimic3, tables, options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.read(write_tables(mimic3, **tables), **options)


@pytest.fixture
def eicu(tmp_path):
    """Stay 9 comes before stay 2 in one admission."""
    return write_tables(
        tmp_path,
        patient="""patientunitstayid,patienthealthsystemstayid,uniquepid,age,gender,hospitaladmitoffset,unitdischargeoffset,hospitaldischargeoffset,hospitaldischargestatus,unitdischargestatus
            / 2,10,002-1,> 89,Female,-3060,2000,2000,Expired,Expired
            / 9,10,002-1,> 89,Female,-60,2000,5000,Expired,Alive
            / 5,20,002-2,40,Male,0,3000,4000,,Alive
            / 6,30,002-2,41,Male,0,600,4000,Alive,Alive""",
        vitalPeriodic="""patientunitstayid,observationoffset,heartrate,sao2
            / 9,5,80, / 9,10,90,97""",
        apacheApsVar="""patientunitstayid,intubated,vent,dialysis,ph,fio2
            / 9,1,1,0,7.31,50 / 5,-1,0,0,-1,-1 / 2,0,0,1,7.41,-1""",
        diagnosis="""patientunitstayid,diagnosisoffset,diagnosisstring,icd9code
            / 9,-30,cardiovascular|vascular|hypertension,"401.9, I10"
            / 5,10,toxicology|overdose|sedative,"E980.2, E87.1, V08"
            / 5,20,neurologic|pain|severe,""",
        lab="""patientunitstayid,labresultoffset,labname,labresult,labresulttext,labmeasurenamesystem,labresultrevisedoffset
            / 9,30,potassium,9.9,9.9,mmol/L,40 / 9,30,potassium,4.1,4.1,mmol/L,90
            / 9,30,potassium,5,5,mmol/L,1500 / 9,50,PEEP,5,5,cm H2O,50
            / 2,60,potassium,3,3,mmol/L,60""",
    )


def test_eicu_defaults(eicu):
    cohort = pc.read(eicu)
    assert (cohort.outcomes.rows(), cohort.persons) == ([("9", 1), ("5", None)], ["002-1", "002-2"])
    assert cohort.covariates["age"].to_list() == [90, 40]
    assert values(cohort, "potassium") == [("9", 1, 4.1)]
    assert (values(cohort, "heartrate"), values(cohort, "sao2")) == ([("9", 1, 85)], [("9", 1, 97)])
    admissions = pc.read(eicu, unit="admission", prediction_time="60h")
    assert values(admissions, "potassium") == [("10", 1, 5), ("10", 51, 3)]
    assert pc.read(eicu, unit="person").ids == ["002-1", "002-2"]


def test_eicu_code_176_a_list_of_codes_is_split_by_system(eicu):
    cohort = pc.read(eicu, tables=["diagnosis"])
    assert [line[1:3] for line in cells(cohort[0])] == [
        (0, "hypertension (ICD-10 I10)"),
        (0, "hypertension (ICD-9 401.9)"),
    ]
    assert [line[2] for line in cells(cohort[1])] == [
        "sedative (ICD-10 E87.1)",
        "sedative (ICD-9 E980.2)",
        "sedative (ICD-9 V08)",
        "severe",
    ]


def test_eicu_code_85_minus_one_is_missing(eicu):
    measured = pc.read(eicu, outcomes=[]).to_long().filter(feature="APACHE ph")
    assert measured["value"].mean() == pytest.approx(7.36)
    cohort = pc.read(eicu, outcomes=["intubation", "ventilation", "dialysis"])
    assert cohort.outcomes.rows() == [
        ("9", 1, 1, 0),
        ("2", 0, 0, 1),
        ("5", None, 0, 0),
        ("6", None, None, None),
    ]
    assert not {"PEEP", "APACHE fio2", "APACHE ph"} & set(cohort.features)
    assert {outcome["timing"] for outcome in pc.inspect(cohort).outcomes} == {"concurrent"}


@pytest.fixture
def omop(tmp_path):
    return write_tables(
        tmp_path / "omop",
        person="person_id,year_of_birth,gender_concept_id / 7,1961,8532 / 8,1950,8507",
        death="person_id,death_date / 8,2031-04-12",
        concept="concept_id,concept_name,concept_code / 3004501,Glucose,2345-7 / 8840,milligram per deciliter,mg/dL / 9191,Positive,10828004",
        visit_occurrence="""visit_occurrence_id,person_id,visit_concept_id,visit_start_date,visit_start_datetime,visit_end_date,discharge_to_concept_id
            / 1,7,9201,2031-04-09,2031-04-09 04:00:00,2031-04-15,0
            / 2,8,9201,2031-04-09,2031-04-09 04:00:00,2031-04-12,0
            / 3,8,9202,2029-01-01,,2029-01-01,0""",
        measurement="""person_id,measurement_concept_id,measurement_date,measurement_datetime,value_as_number,value_as_concept_id,unit_concept_id,measurement_source_value
            / 7,3004501,2031-04-09,2031-04-09 06:15:00+00:00,90,,8840,
            / 7,3004501,2031-04-09,2031-04-09 09:15:00+02:00,100,,8840,
            / 7,3004501,2031-04-09,,110,,8840,
            / 7,3004501,2031-04-10,2031-04-10 00:00:00+00:00,120,,8840,
            / 8,0,2031-04-09,,1,,,local A / 8,0,2031-04-09,,2,,,local B / 8,0,2031-04-09,,3,,,
            / 8,42,2031-04-09,,,9191,,""",
        condition_occurrence="person_id,condition_concept_id,condition_start_date,visit_occurrence_id / 8,321042,2031-04-09,2",
    )


def test_meds_etl_61_offsets_are_parsed_and_a_bad_time_is_an_error(omop):
    cohort = pc.read(omop, outcomes=["hospital_death"])
    # A date alone counts as its day's end, which for the 10th is after the first 24 hours.
    assert values(cohort, "Glucose") == [("1", 3, 90), ("1", 4, 100), ("1", 20, 110)]
    path = omop / "measurement.csv"
    path.write_text(path.read_text().replace("06:15:00+00:00", "morning"))
    with pytest.raises(pc.InputError, match="'measurement_datetime', row 2: '2031-04-09 morning'"):
        pc.read(omop)


def test_meds_etl_30_a_year_of_birth_is_enough(omop):
    cohort = pc.read(omop)
    assert (cohort.covariates.rows()[0], counted(cohort, "only by their year")) == (
        ("7", 69, "F"),
        2,
    )


def test_meds_etl_18_deaths_and_names_need_no_vocabulary(omop):
    (omop / "concept.csv").unlink()
    cohort = pc.read(omop, outcomes=["death"])
    assert cohort.outcomes.rows() == [("8", 1)]
    assert "concept 3004501" in pc.read(omop).features


def test_omop_admissions(omop):
    cohort = pc.read(omop, outcomes=["hospital_death"])
    assert cohort.outcomes.rows() == [("1", 0), ("2", 1)]
    assert [line[2] for line in cells(cohort[1])] == [
        "concept 9201",
        "concept 42=Positive",
        "measurement local A",
        "measurement local B",
    ]
    assert counted(cohort, "no code") == 1
    assert "concept 321042" in pc.read(omop).features


def test_database_ids_and_dates_in_other_notations(tmp_path):
    def read(person, date):
        tables = {
            "person": "person_id,gender_concept_id,year_of_birth / 1e+05,8507,1950",
            "observation_period": "person_id,observation_period_start_date,"
            "observation_period_end_date / 100000,2020-01-01,2021-01-01",
            "measurement": "person_id,measurement_concept_id,measurement_date,value_as_number / "
            f"{person},5,2020-01-01,1.5 / {person},5,{date},2.5",
        }
        return pc.read(write_tables(tmp_path / "omop", **tables), unit="person")

    expected = cells(read("100000", "2020-06-30"))
    assert len(expected) == 2
    assert cells(read("1e+05", "2020-06")) == expected
    with pytest.raises(pc.InputError, match="lost digits"):
        read("1.23457E+15", "2020-06-30")
