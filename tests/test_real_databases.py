"""The real samples, beside SQL queries that share no code with the readers."""

import io
import json
from pathlib import Path

import duckdb
import polars as pl
import pytest
from helpers import counted

import phenocourse as pc

TASK = "mimic4_demo_meds/tasks/ICU Mortality first 24h.parquet"


def query(folder, sql, **files):
    with duckdb.connect() as database:
        for name, file in files.items():
            database.execute(f"create view {name} as from '{folder / file}'")
        return database.execute(sql).fetchall()


def assert_same(cohort, feature, expected):
    got = cohort.to_long().filter(feature=feature).drop("feature").sort("id", "time")
    wanted = pl.DataFrame(expected, got.schema, orient="row").sort("id", "time")
    assert len(got) > 20 and got["id"].equals(wanted["id"])
    assert got["time", "value"].to_numpy() == pytest.approx(wanted["time", "value"].to_numpy())


def test_mimic_iv(real_data):
    folder = real_data / "mimic4_demo"
    files = {
        "icu": "icu/icustays.csv.gz",
        "adm": "hosp/admissions.csv.gz",
        "lab": "hosp/labevents.csv.gz",
        "people": "hosp/patients.csv.gz",
    }
    stays = """with firsts as (from icu qualify row_number() over (partition by hadm_id order by intime) = 1),
        stays as (from firsts join adm using (subject_id, hadm_id) join people using (subject_id)
            where least(outtime, dischtime, deathtime) > intime + interval 30 hour) """
    cohort = pc.read(folder)
    expected = (
        "select stay_id::text, hospital_expire_flag, least(90, anchor_age + year(intime) - "
        "anchor_year), gender from stays"
    )
    assert sorted(cohort.outcomes.join(cohort.covariates, "id").rows()) == sorted(
        query(folder, stays + expected, **files)
    )
    creatinine = """select stay_id::text, ceil(epoch(charttime - intime) / 3600) as hour, avg(valuenum)
        from stays join lab using (subject_id) where itemid = 50912 and valuenum is not null
        and charttime >= intime - interval 24 hour and greatest(charttime, storetime) <= intime + interval 24 hour group by all"""
    assert_same(cohort, "Creatinine", query(folder, stays + creatinine, **files))
    sizes = [
        len(pc.read(folder, unit=unit, outcomes=[], tables=["labevents"]))
        for unit in ("stay", "admission", "person")
    ]
    assert (sizes, cohort.details["lines"]["labevents"]) == ([140, 275, 100], 107_727)
    diagnoses = pc.read(
        folder,
        unit="admission",
        outcomes=[],
        tables=["diagnoses_icd"],
        lookback=0,
        max_features=10**4,
    )
    assert diagnoses.to_long()["value"].sum() + counted(diagnoses, "left out") >= 4506


def test_eicu(real_data):
    folder = real_data / "eicu_demo"
    files = {"patient": "patient.csv.gz", "vitals": "vitalAperiodic.csv.gz"}
    stays = """with gaps as (select *, unitdischargeoffset as length, hospitaladmitoffset - length
            - lead(hospitaladmitoffset) over (partition by patienthealthsystemstayid
            order by hospitaladmitoffset desc, unitdischargeoffset) as gap from patient),
        firsts as (from gaps where gap is null or not (length <= 30 or (length < 240 and gap < 240))
            qualify row_number() over (partition by patienthealthsystemstayid
            order by hospitaladmitoffset desc) = 1),
        stays as (from firsts where least(unitdischargeoffset, hospitaldischargeoffset) > 1800) """
    cohort = pc.read(folder)
    expected = (
        "select patientunitstayid::text, uniquepid, case hospitaldischargestatus when 'Expired' "
        "then 1 when 'Alive' then 0 end from stays"
    )
    assert set(
        zip(cohort.ids, cohort.persons, cohort.outcomes["hospital_death"], strict=True)
    ) == set(query(folder, stays + expected, **files))
    pressure = """select id::text, ceil(minute / 60), avg(value) from (select distinct patientunitstayid as id,
        observationoffset as minute, noninvasivemean as value from stays join vitals using (patientunitstayid))
        where value is not null and abs(minute) <= 1440 group by all"""
    assert_same(cohort, "noninvasivemean", query(folder, stays + pressure, **files))
    whole = pc.read(folder, outcomes=[], tables=["diagnosis"]).summary()
    assert (whole["records"], whole["people"]) == (2520, 1841)


def test_omop(real_data):
    folder = real_data / "synthea_omop"
    files = {"m": "MEASUREMENT.csv", "period": "OBSERVATION_PERIOD.csv"}
    cohort = pc.read(folder, max_features=1000)
    weights = """select person_id::text, measurement_date - observation_period_start_date + 1, avg(distinct value_as_number)
        from m join period using (person_id) where measurement_concept_id = 3025315 group by all"""
    assert_same(cohort, "Body weight", query(folder, weights, **files))
    deaths = pc.read(folder, outcomes=["death"])
    ((at_risk,),) = query(
        folder,
        "select count(*) from period where observation_period_end_date - "
        "observation_period_start_date > 395",
        **files,
    )
    assert (len(cohort), len(deaths), deaths.outcomes["death"].sum()) == (28, at_risk, 3)


def test_meds(real_data):
    folder = real_data / "mimic4_demo_meds"
    files = {"events": "data/*/*.parquet", "labels": real_data / TASK}
    cohort = pc.read(folder, records=real_data / TASK, step="1d")
    assert (len(cohort), cohort.outcomes["label"].sum(), cohort.details["lines"]["data"]) == (
        74,
        9,
        916_166,
    )
    heart = """select subject_id || '@' || strftime(prediction_time, '%Y-%m-%dT%H:%M:%S'), ceil(epoch(time - prediction_time) / 86400),
        avg(numeric_value) from labels join (select distinct subject_id, time, numeric_value from events
        where code = 'LAB//220045//bpm') using (subject_id) where time <= prediction_time group by all"""
    assert_same(cohort, "LAB//220045//bpm", query(folder, heart, **files))
    assert [len(pc.read(folder, split=[name])) for name in ("train", "tuning", "held_out")] == [
        80,
        10,
        10,
    ]


@pytest.mark.parametrize(
    ("data", "flags", "records"),
    [
        ("mimic4_demo", "", 87),
        ("eicu_demo", "", 1267),
        ("synthea_omop", "--outcome death", 27),
        ("mimic4_demo_meds", "--records '{}' --lookback 2d --step 1h", 74),
        ("physionet2019/raw", "", 20),
        (
            "cohorts/pbcseq.csv",
            "--id id --time day --features bili,albumin,chol --follow-up futime --event status "
            "--prediction-time 365",
            290,
        ),
    ],
)
def test_each_sample_goes_through_inspect_fit_and_predict(run, real_data, data, flags, records):
    path, flags = f"'{real_data / data}'", flags.format(real_data / TASK)
    assert json.loads(run(f"inspect {path} {flags} --json").out)["records"] == records
    run(
        f"fit multipar {path} {flags} --rank 3 --max-epochs 3 --test 0.3 --report r.html --out "
        f"m.pcm {'--no-baselines' if data.startswith('mimic4') else ''}"
    )
    labels = f"--records '{real_data / TASK}'" * ("meds" in data)
    risks = pl.read_csv(io.StringIO(run(f"predict m.pcm {path} {labels}").out))
    assert (
        risks["id"].n_unique() == records
        and risks.drop("no_measurement", strict=False)[:, -1].is_between(0, 1).all()
    )
    assert "Findings" in Path("r.html").read_text("utf-8")
    # The same data, read as --train reads it, is recognised.
    training = f"--train {path}" + f" --train-records '{real_data / TASK}'" * bool(labels)
    assert ("[held out]" if labels else "[training]") in run(
        f"evaluate m.pcm {path} {labels} {training}"
    ).out
    if labels:
        scores = json.loads(run(f"evaluate m.pcm {path} {labels} --json").out)
        fitted = pc.load("m.pcm").summary_["records"]
        assert scores["records"] == records - fitted > 0
        assert len(run(f"predict m.pcm {path}").out.splitlines()) == 1 + 100 - 31


def test_the_paper_s_eicu_study(run, real_data):
    printed = run(f"study eicu '{real_data / 'eicu_demo'}' --out m.pcm").out
    assert "Concurrent, not predictive: intubation, ventilation, dialysis" in printed
    # Under 3 people have 5 of the study's 202 codes.
    assert len(pc.load("m.pcm").schema_.features) == 197
    train, test = pc.paper_study("eicu", real_data / "eicu_demo")
    assert not set(train.persons) & set(test.persons)
    risks = pl.read_csv(
        io.StringIO(run(f"predict m.pcm '{real_data / 'eicu_demo'}'").out), infer_schema=False
    )
    expected = pc.load("m.pcm").predict(test).join(risks, "id")
    assert expected["dialysis"].to_numpy() == pytest.approx(
        expected["dialysis_right"].cast(float).to_numpy(), abs=1e-4
    )


def test_every_real_table_gets_a_command_that_runs(run, real_data):
    for path in [
        *(real_data / "cohorts").iterdir(),
        real_data / "physionet2012" / "events-a.parquet",
    ]:
        command = pc.inspect(path).command.removeprefix("phenocourse ")
        assert "Format table" in run(command).out
