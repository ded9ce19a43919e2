"""The commands that `inspect` proposes: right for the usual layouts, and ready to fit."""

from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

import phenocourse as pc
from phenocourse.core.whole_records import check_prediction_time

PERSON_COUNT = 60


@pytest.fixture(scope="module")
def visits():
    """Three or more visits a person, with columns that each layout picks from and renames."""
    rng, rows = np.random.default_rng(0), []
    for person in range(PERSON_COUNT):
        start, age = date(2020, 1, 1) + timedelta(int(rng.integers(300))), rng.uniform(50, 80)
        days = np.r_[0, np.cumsum(rng.integers(60, 120, rng.integers(2, 6)))].tolist()
        end, died = days[-1] + int(rng.integers(1, 90)), int(rng.random() < 0.4)
        constant = {
            "id": 100 + person, "study": "S1", "site": person // 20, "age": round(age),
            "sex": "FM"[person % 2], "died": died, "censored": 1 - died, "status12": 1 + died,
            "end": end, "start_date": start, "end_date": start + timedelta(end),
            "entry_age": age - 0.1, "end_age": age + end / 365, "stay_offset": -rng.uniform(0, 90),
            "twin": died + rng.normal(0, 0.05),
        }  # fmt: skip
        rows += [
            constant | {
                "row": len(rows) + visit, "day": day, "date": start + timedelta(day),
                "visit": visit, "label": f"m{3 * visit:02}" if visit else "bl",
                "years": day / 365, "age_now": age + day / 365, "remaining": end - day,
                "x": rng.normal(10, 2), "y": rng.normal(5, 1), "complete": visit % 3,
            }
            for visit, day in enumerate(days)
        ]  # fmt: skip
    return pl.DataFrame(rows)


def select_renamed(frame, columns):
    """`columns` lists pairs such as 'USUBJID=id', or a bare name."""
    pairs = (pair.partition("=") for pair in columns.split())
    return frame.select(pl.col(source or name).alias(name) for name, _, source in pairs)


def assert_proposal(run, path, expected):
    """`expected` lists the options but for the prediction time, which must allow a fit."""
    proposal = pc.inspect(path)
    options = {
        name: ",".join(value) if isinstance(value, list) else value
        for name, value in proposal.options.items()
        if name != "prediction_time"
    }
    assert options == dict(pair.split("=") for pair in expected.split())
    check_prediction_time(pc.read(path, **proposal.options))
    assert "Format table" in run(proposal.command.removeprefix("phenocourse ")).out


@pytest.mark.parametrize(
    ("shape", "columns", "expected"),
    [
        (
            "long",
            "STUDYID=study USUBJID=id LBSEQ=row LBTESTCD=test LBORRES=value LBORRESU=unit "
            "LBSTRESN=value LBSTRESU=unit VISITNUM=visit VISIT=label LBDTC=date LBDY=day",
            "id=USUBJID time=LBDY time_unit=days feature=LBTESTCD value=LBSTRESN",
        ),
        (
            "long",
            "STUDYID=study SITEID=site USUBJID=id AGE=age AVISIT=label AVISITN=visit ADY=day "
            "PARAM=test PARAMCD=test AVAL=value CHG=y",
            "id=USUBJID time=ADY time_unit=days feature=PARAMCD value=AVAL covariates=AGE",
        ),
        (
            "long",
            "row_id=row subject_id=id itemid=item charttime=date valuenum=value died",
            "id=subject_id time=charttime feature=itemid value=valuenum outcomes=died",
        ),
        (
            "baseline",
            "STUDYID=study USUBJID=id SEX=sex BMIBL=x AVAL=end CNSR=censored",
            "id=USUBJID features=BMIBL covariates=SEX follow_up=AVAL event=CNSR",
        ),
        (
            "wide",
            "RID=id SITE=site VISCODE=label EXAMDATE=date AGE=age PTGENDER=sex MMSE=x ADAS13=y "
            "Years_bl=years update_stamp=date",
            "id=RID time=Years_bl time_unit=years features=MMSE,ADAS13 covariates=AGE,PTGENDER",
        ),
        (
            "wide",
            "number=id redcap_event_name=label redcap_repeat_instance=visit lab_date=date hb=x "
            "labs_complete=complete",
            "id=number time=lab_date features=hb",
        ),
        (
            "wide",
            "rat=id Time=day weight=x",
            "id=rat time=Time features=weight",
        ),
        (
            "wide",
            "pid=id score=x reaction_time=y age=age_now ageMI=end_age MI=died age_entry=entry_age",
            "id=pid time=age time_unit=years features=score,reaction_time entry=age_entry "
            "follow_up=ageMI event=MI",
        ),
        (
            "wide",
            "patient=id hr=x q=remaining AdmTime=stay_offset day death=died",
            "id=patient time=day time_unit=days features=hr outcomes=death",
        ),
        (
            "wide",
            "id visit_date=date crp=x last_seen=end_date dead=died",
            "id=id time=visit_date features=crp follow_up=last_seen event=dead",
        ),
        (
            "baseline",
            "id enrolled=start_date last_contact=end_date dead=died crp=x z=twin crp_6m=y",
            "id=id features=crp origin=enrolled follow_up=last_contact event=dead",
        ),
        (
            "baseline",
            "id inst=site time=end status=status12 age karno=x",
            "id=id features=karno covariates=age follow_up=time event=status censor_code=1",
        ),
        (
            "baseline",
            "id smoking_status=censored OS_MONTHS=end OS_STATUS=died size=x",
            "id=id time_unit=months features=size follow_up=OS_MONTHS event=OS_STATUS",
        ),
    ],
)
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_usual_layouts(run, visits, tmp_path, shape, columns, expected, is_shuffled):
    if shape == "baseline":
        visits = visits.filter(visit=0)
    elif shape == "long":
        visits = pl.concat(
            visits.with_columns(test=pl.lit(name), item=item, value=name, unit=pl.lit("g/L"))
            for item, name in enumerate("xy", 50001)
        ).with_columns(row=pl.int_range(pl.len()))
    if is_shuffled:
        visits = visits.sample(fraction=1, shuffle=True, seed=0)
    select_renamed(visits, columns).write_csv(tmp_path / "table.csv")
    assert_proposal(run, tmp_path / "table.csv", expected)


def test_a_table_that_cannot_be_read_gets_a_reason_and_no_command(run, visits, tmp_path):
    for columns, reason in [("x y", "No column identifies"), ("RID=id VISCODE=label x y", "time")]:
        select_renamed(visits, columns).write_csv(tmp_path / "table.csv")
        proposal = pc.inspect(tmp_path / "table.csv")
        assert not proposal.command and reason in proposal.notes[0]


def test_given_options_shape_the_rest(visits):
    options = pc.inspect(visits["id", "day", "x", "y", "died"], outcomes=["Y"]).options
    assert (options["features"], options["outcomes"]) == (["x"], ["y"])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "cohorts/paquid.csv",
            "id=ID time=age time_unit=years features=MMSE,BVRT,IST,HIER,CESD covariates=male "
            "entry=age_init follow_up=agedem event=dem",
        ),
        (
            "exports/redcap/longitudinal-with-repeating-instrument/data.csv",
            "id=record_id time=visit_date feature=lab value=conc",
        ),
        (
            "cohorts/aids.csv",
            "id=patient time=obstime features=CD4 covariates=gender follow_up=Time event=death",
        ),
        (
            "cohorts/sanad.csv",
            "id=id time=time features=anxiety,depress,aep follow_up=with.time event=with.status",
        ),
        (
            "cohorts/heart_valve.csv",
            "id=num time=time time_unit=years features=grad,lvmi,ef covariates=sex,age "
            "follow_up=fuyrs event=status",
        ),
    ],
)
def test_real_cohorts(run, real_data, name, expected):
    assert_proposal(run, real_data / name, expected)


def test_real_columns_that_reveal_the_outcome_are_no_features(real_data):
    features = set(pc.inspect(real_data / "cohorts/actg175.csv").options["features"])
    assert {"cd40", "cd80", "karnof"} <= features
    assert not {"cd420", "cd496", "cd820", "r", "offtrt", "days", "cens"} & features
    # ALP is blank only for people with liver disease.
    options = pc.inspect(real_data / "cohorts/hcv.csv").options
    assert (options["outcomes"], options["features"][:2]) == (["Category"], ["ALB", "ALT"])
    options = pc.inspect(real_data / "physionet2019/hospital-A.parquet").options
    assert (options["time"], options["outcomes"]) == ("ICULOS", ["SepsisLabel"])
    assert "HospAdmTime" not in str(options)


def test_an_exposure_and_its_duration_are_no_event(visits):
    table = visits.filter(visit=0).select(
        "id",
        smoking=pl.col("id") % 2,
        smoking_years=pl.col("id") % 2 * pl.col("x"),
        dead="died",
        futime="end",
        stroke=pl.col("id") % 3 // 2,
        stroke_time="y",
    )
    options = pc.inspect(table).options
    assert (options["event"], options["follow_up"]) == ("dead", "futime")
    assert options["features"] == ["smoking", "smoking_years"]


def test_undated_redcap_events_leave_the_baseline(visits):
    is_first = pl.col("visit") == 0
    table = visits.select(
        record_id="id",
        redcap_event_name="label",
        enrolled=pl.when(is_first).then("date"),
        height=pl.when(is_first).then("x"),
        potassium="y",
    )
    proposal = pc.inspect(table)
    assert proposal.options == {"id": "record_id", "time": "enrolled", "features": ["height"]}
    assert "Only the rows with a 'enrolled'" in proposal.notes[0]


def test_rows_of_units_and_totals_change_nothing(visits, tmp_path):
    table = select_renamed(visits, "id age=age_now x age_entry=entry_age")
    header, body = table.write_csv().split("\n", 1)
    (tmp_path / "table.csv").write_text(
        f"{header}\n,(years),mg/dL,(years)\n{body}Total,9000,900,8000\n"
    )
    assert pc.inspect(tmp_path / "table.csv").options == pc.inspect(table).options
