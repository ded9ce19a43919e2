"""Static outcomes are not predicted from records whose ends can reveal them, unless on purpose."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import phenocourse as pc
from phenocourse.cohort.design import propose_prediction_time
from phenocourse.core.whole_records import check_prediction_time

ROLES = {"id": "id", "time": "t", "features": ["x"], "outcomes": ["died"]}
DIED = np.arange(200) % 4 == 0
RAGGED_ENDS = np.where(DIED, 4 + np.arange(200) % 7, 12 + np.arange(200) % 13)


def build_table(ends, starts=0):
    records = pl.DataFrame({"id": range(200), "died": DIED * 1, "stop": ends, "start": starts})
    rows = records.join(pl.DataFrame({"t": range(100)}), how="cross")
    rows = rows.filter(pl.col("t").is_between("start", "stop"))
    return rows.with_columns(x=np.random.default_rng(0).normal(size=len(rows)))


@pytest.mark.parametrize(
    "estimator", [pc.MultiPar(1), pc.LinearStateSpace(1), pc.HiddenMarkov(2), pc.DeepMarkov(1)]
)
def test_every_model_that_predicts_refuses_whole_records(estimator):
    cohort = pc.read(build_table(RAGGED_ENDS), **ROLES, time_unit="hours")
    with pytest.raises(pc.InputError, match=r"different times.*at 6 \(6 hours\).*'end'"):
        estimator.fit(cohort)
    with pytest.raises(pc.InputError, match="different times"):
        pc.cross_validate(estimator, cohort)


def test_models_that_predict_nothing_take_whole_records():
    cohort = pc.read(build_table(RAGGED_ENDS), **ROLES)
    assert not pc.LinearStateSpace(1, outcomes=[]).fit(cohort).tasks_
    assert pc.Parafac2(1).fit(cohort).rank_ == 1


@pytest.mark.parametrize(
    ("ends", "starts", "options", "message"),
    [
        (47 + np.arange(200) % 2, 0, {}, None),
        (65 + np.arange(200) % 20, 60 + np.arange(200) % 20, {}, None),
        (np.where(np.arange(200) % 16 == 0, 20, 48), 0, {}, "different times"),
        (RAGGED_ENDS, 0, {"prediction_time": 90}, "follow_up"),
        (RAGGED_ENDS, 0, {"prediction_time": 24}, "follow_up"),
        (RAGGED_ENDS, 0, {"prediction_time": 24, "follow_up": 24}, None),
        (12 + np.arange(200) % 13, 0, {"prediction_time": 24}, None),
    ],
)
def test_only_a_common_window_needs_no_design(ends, starts, options, message):
    cohort = pc.read(build_table(ends, starts), **ROLES, **options)
    if message:
        with pytest.raises(pc.InputError, match=message):
            check_prediction_time(cohort)
    else:
        assert check_prediction_time(cohort) is None


def test_whole_records_on_purpose_are_labelled_retrospective(run, tmp_path):
    build_table(RAGGED_ENDS).write_csv(tmp_path / "a.csv")
    command = "fit multipar a.csv --id id --time t --features x --outcome died --rank 1 --out m.pcm"
    assert "--prediction-time" in run(command, code=2).err
    assert "Retrospective" in run(f"{command} --prediction-time end --test 0").err
    model = pc.load(tmp_path / "m.pcm")
    cohort = pc.read(tmp_path / "a.csv", like=model)
    evaluation = pc.evaluate(model, cohort, replicates=100)
    assert evaluation.retrospective and repr(evaluation).startswith("Retrospective")
    assert set(evaluation.table("scores")["design"]) == {"retrospective"}
    assert "Retrospective" in pc.patient_report(model, cohort, "1").html
    pc.read(tmp_path / "a.csv", **ROLES).save(tmp_path / "a.pcc")
    assert pc.read(tmp_path / "a.pcc", prediction_time="end").schema == cohort.schema


@given(st.integers(0, 1000))
def test_the_proposed_time_keeps_most_of_those_who_are_ever_observed_together(seed):
    rng = np.random.default_rng(seed)
    starts = rng.uniform(60, 80, 100) * rng.integers(2)
    ends = starts + rng.exponential(10, 100)
    time, share = propose_prediction_time(starts, ends)
    counts = [((starts <= t) & (t <= ends)).sum() for t in (time, *ends)]
    assert counts[0] == round(100 * share) >= 0.9 * max(counts)
