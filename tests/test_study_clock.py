"""A record is at risk from its entry until its event or censoring, as given."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, estimate_incidence
from hypothesis import given
from hypothesis import strategies as st

import phenocourse as pc
from phenocourse.cohort.risk_set import list_exposure_intervals

NOT_ENTERED = "records not yet under observation at the prediction time, excluded"
PLANS = {"control": {"arm": 0}, "treated": {"arm": 1}}
FOLLOWED = {"id": "id", "time": "t", "features": ["x"], "follow_up": "end", "event": "event"}


def simulate_visits(record_count=600, rate=0.1, entry=0.0, random_state=0):
    """Return visits at times 0 to 10 that go on after the event, for those who reach `entry`."""
    rng = np.random.default_rng(random_state)
    event_times = entry + rng.exponential(1 / rate, record_count)
    records = pl.DataFrame(
        {
            "id": np.arange(record_count),
            "arm": np.arange(record_count) % 2,
            "entry": entry,
            "end": np.minimum(event_times, 10),
            "event": (event_times < 10) * 1,
        }
    )
    visits = records.join(pl.DataFrame({"t": np.arange(11.0)}), how="cross")
    return visits.with_columns(x=rng.normal(size=len(visits)))


def predict_survival(model, cohort, horizon, **options):
    average = pc.compare_treatments(model, cohort, PLANS, [horizon], refits=0, **options).average
    return average.filter(feature="survival")["mean"].mean()


@pytest.mark.parametrize(
    "estimator", [pc.LinearStateSpace(1), pc.HiddenMarkov(1, death="event")], ids=["hazard", "hmm"]
)
@pytest.mark.parametrize("entry", [0.0, 4.0])
def test_rows_outside_follow_up_add_no_time_at_risk(estimator, entry):
    cohort = pc.read(simulate_visits(entry=entry), **FOLLOWED, treatments=["arm"], entry="entry")
    times, events = cohort.follow_up.select("time", "event").to_numpy().T
    expected = 1 - estimate_incidence(times - entry, events, 1, [5])[0]
    assert_close(predict_survival(estimator.fit(cohort), cohort, 5), expected, 0.025)


def test_a_hidden_markov_model_knows_of_an_event_that_precedes_a_row():
    visits = simulate_visits(200)
    cohort = pc.read(visits, **FOLLOWED)
    model = pc.HiddenMarkov(1, death="event").fit(cohort)
    is_later = (visits["t"] > visits["end"]).to_numpy()
    assert_close(model.filter(cohort)["state_dead"], is_later, 1e-9)
    assert_close(model.smooth(cohort)["state_dead"], is_later, 1e-9)
    reason = "rows before entry or after the end of follow-up, not modelled"
    assert model.summary(cohort)[reason] == is_later.sum()
    truncated = pc.read(visits.filter(~is_later), **FOLLOWED)
    assert_close(model.log_likelihood(cohort), model.log_likelihood(truncated), 1e-9)
    event_free = visits.filter(event=0)["id"].unique().cast(str)
    assert set(model.forecast(cohort, steps=1)["id"]) == set(event_free)


@given(st.integers(0, 1000))
def test_exposure_intervals_add_up_to_the_time_at_risk(seed):
    rng = np.random.default_rng(seed)
    times = [np.unique(rng.integers(10, size=4)) for _ in range(20)]
    entries, ends = rng.integers(24, size=(2, 20)) / 2
    events = rng.integers(2, size=20)
    shard = pc.Cohort.from_arrays(
        [np.ones((len(rows), 1)) for rows in times],
        times=times,
        outcomes={"event": events},
        event="event",
        follow_up=ends,
        entry=entries,
    ).stacked()
    rows, starts, stops, is_event = list_exposure_intervals(shard)
    record, first = shard.record_of_row[rows], np.array([rows[0] for rows in times])
    at_risk_from = np.maximum(entries, first)
    assert_close(np.bincount(record, stops - starts, 20), (ends - at_risk_from).clip(0), 1e-9)
    is_observed = (ends > at_risk_from) | ((ends == first) & (entries <= first))
    # An event at the moment of a late entry has no time at risk, and may count or not.
    is_clear = ends != entries
    assert (np.bincount(record, is_event, 20) == events * is_observed)[is_clear].all()


def test_actg175_survival_equals_kaplan_meier(real_data):
    records = pl.read_csv(real_data / "cohorts/actg175.csv")
    visits = pl.concat(
        records.select("pidnum", "days", "cens", arm="treat", day=day, cd4=pl.col(name).cast(float))
        for name, day in (("cd40", 0), ("cd420", 140), ("cd496", 672))
    ).drop_nulls()
    roles = {"follow_up": "days", "event": "cens", "treatments": ["arm"]}
    cohort = pc.read(visits, id="pidnum", time="day", features=["cd4"], **roles)
    average = pc.compare_treatments(
        pc.LinearStateSpace(1).fit(cohort), cohort, PLANS, [672], refits=0
    ).average.filter(feature="survival")
    for arm, survival in enumerate(average["mean"]):
        group = records.filter(treat=arm)
        expected = 1 - estimate_incidence(group["days"], group["cens"], 1, [672])[0]
        assert_close(survival, expected, 0.025)


def test_paquid_has_only_the_enrolled_at_risk(real_data):
    path = real_data / "cohorts/paquid.csv"
    options = {"id": "ID", "time": "age", "features": ["MMSE", "IST"], "follow_up": "agedem"}
    options |= {"event": "dem", "prediction_time": 75, "horizon": 10}
    cohort = pc.read(path, **options)
    assert len(cohort) == 180 and cohort.summary()[NOT_ENTERED] == 260
    assert 0.2 < pc.MultiPar(2).fit(cohort).predict(cohort)["dem"].mean() < 0.25
    enrolled = pl.read_csv(path).filter(pl.col("age_init") <= 75, pl.col("agedem") > 75)
    assert set(pc.read(path, **options, entry="age_init").ids) == set(enrolled["ID"].cast(str))


def test_a_record_that_starts_after_the_prediction_time_is_not_at_risk():
    rows = [("early", 1, 0), ("early", 9, 0), ("late", 7, 0), ("unlabelled", 7, None)]
    rows += [("always", 0, 0), ("always", 9, 0)]
    table = pl.DataFrame(rows, ["id", "t", "y"], orient="row").with_columns(
        x=1.5, joined=pl.Series([6, 6, 2, None, 0, 0])
    )
    options = {"id": "id", "time": "t", "features": ["x"], "outcomes": ["y"], "prediction_time": 5}
    assert pc.read(table, **options).ids == ["early", "unlabelled", "always"]
    assert pc.read(table, **options, entry=0).ids == ["early", "late", "unlabelled", "always"]
    cohort = pc.read(table, **options, entry="joined")
    assert cohort.entry_times.rows() == [("late", 2), ("unlabelled", None), ("always", 0)]
    assert cohort.summary()[NOT_ENTERED] == 1
    arrays = pc.Cohort.from_arrays(
        [np.ones((2, 1))] * 2, times=[[1, 9], [7, 9]], outcomes={"y": [0, 0]}, prediction_time=5
    )
    assert arrays.ids == ["0"]


def test_forecasts_from_a_time_leave_out_those_who_enter_later(tmp_path):
    visits = simulate_visits(60).with_columns(entry=pl.col("arm") * 6.0, end=10.0, event=0)
    pc.read(visits, **FOLLOWED, entry="entry").save(tmp_path / "cohort.pcc")
    cohort = pc.read(tmp_path / "cohort.pcc")
    forecast = pc.LinearStateSpace(1).fit(cohort).forecast(cohort, steps=1, origin=5)
    assert set(forecast["id"]) == set(visits.filter(arm=0)["id"].cast(str))


@pytest.mark.parametrize("start", [{"origin": "enrolled"}, {"entry": "enrolled"}])
def test_a_table_with_no_time_column_takes_dates(start):
    table = pl.DataFrame(
        {"id": [1, 2], "enrolled": ["2020-01-15", "2020-03-01"], "dead": [1, 0], "x": [1.5, 2]}
    ).with_columns(seen=pl.Series(["2020-01-25", "2021-03-01"]))
    cohort = pc.read(table, id="id", features=["x"], follow_up="seen", event="dead", **start)
    assert cohort.follow_up.rows() == [("1", 10, 1), ("2", 365, 0)]
    assert cohort.to_wide().select("time", "x").rows() == [(0, 1.5), (0, 2)]
    assert cohort.schema.time_unit == "days"


@pytest.mark.parametrize("start", [{"origin": "age"}, {"entry": "age"}])
def test_a_table_with_no_time_column_counts_follow_up_from_its_start(start):
    table = pl.DataFrame({"id": [1, 2], "age": [60, 70], "exit": [65, 71], "dead": [1, 0], "x": 2})
    cohort = pc.read(table, id="id", features=["x"], follow_up="exit", event="dead", **start)
    assert cohort.follow_up["time"].to_list() == [5, 1]


def test_an_open_end_is_censored_at_the_latest_date_whatever_the_horizon():
    ends = ["2024-01-11", "9999-12-31", "2024-01-21"]
    table = pl.DataFrame({"id": [1, 2, 3], "t": "2024-01-01", "x": 2.5, "end": ends})
    table = table.with_columns(event=pl.Series([1, 0, 1]))
    cohort = pc.read(table, **FOLLOWED, prediction_time=0, horizon=30)
    assert cohort.follow_up["time"].to_list() == [10, 20, 20]


@pytest.mark.parametrize("code", [-1, 99999])
def test_a_missing_value_code_is_no_end_of_follow_up(code):
    ends = np.r_[np.full(5, code), 100 + 7 * np.arange(95)]
    table = pl.DataFrame({"id": range(100), "t": 0, "x": 2.5, "end": ends, "event": ends % 2})
    cohort = pc.read(table, **FOLLOWED, prediction_time=0)
    assert cohort.follow_up["time"].to_list() == [None] * 5 + list(ends[5:])


@pytest.mark.parametrize("estimator", [pc.LinearStateSpace(1), pc.HiddenMarkov(2, starts=1)])
def test_survival_counts_the_discharged_as_survivors(estimator, tmp_path):
    visits = simulate_visits(rate=0.4).filter(pl.col("t") < pl.col("end"), event=1)
    visits = visits.with_columns(los="end", died=(pl.col("id") % 7 == 0) * 1)
    roles = FOLLOWED | {"follow_up": "los", "event": "died", "treatments": ["arm"]}
    cohort = pc.read(visits, **roles)
    expected = 1 - visits.unique("id").select(pl.col("died") * (pl.col("los") <= 5)).mean().item()
    estimator.fit(cohort).save(tmp_path / "model.pcm")
    assert_close(predict_survival(pc.load(tmp_path / "model.pcm"), cohort, 5), expected, 0.015)
    with pytest.raises(pc.InputError, match="Discharge competes"):
        pc.HiddenMarkov(2, death="died").fit(cohort)


@pytest.mark.parametrize(
    ("column", "expected"), [("los_days", 72), ("FU (weeks)", 504), ("time_28_days", 3), ("end", 3)]
)
def test_follow_up_is_converted_from_the_unit_in_its_name(column, expected):
    table = pl.DataFrame({"id": [1, 2], "t": 0, "x": 2.5, column: 3, "event": 1})
    cohort = pc.read(table, **FOLLOWED | {"follow_up": column}, time_unit="hours")
    assert cohort.follow_up["time"].to_list() == [expected] * 2


def test_a_death_in_the_month_of_entry_stays_in_the_study():
    table = pl.DataFrame({"id": [1, 2], "t": "2024-01-22", "x": 2.5, "event": [1, 0]})
    table = table.with_columns(end=pl.Series(["2024-01", "2024-02-21"]))
    assert pc.read(table, **FOLLOWED, prediction_time=0).follow_up["time"].to_list() == [5, 30]


def test_a_two_digit_year_of_birth_precedes_the_visits():
    table = pl.DataFrame(
        {"id": [1, 2], "t": "15/01/21", "born": ["15/01/45", "15/01/11"], "x": 2.5}
    )
    cohort = pc.read(table, id="id", time="t", features=["x"], origin="born", time_unit="years")
    assert_close(cohort.to_wide()["time"], [76, 10], 0.01)


def test_new_data_with_a_new_missing_value_code_is_refused_and_the_training_data_is_not(caplog):
    visits = simulate_visits(80).with_columns(x=pl.col("x") + 12)
    visits = visits.with_columns(x=pl.when(pl.col("id") % 3 > 0).then("x"))
    model = pc.LinearStateSpace(1).fit(cohort := pc.read(visits, **FOLLOWED))
    model.filter(cohort)
    assert "differs" not in caplog.text
    coded = visits.with_columns(x=pl.when(pl.col("t") == 3).then(-1).otherwise("x"))
    with pytest.raises(pc.InputError, match="missing_codes='x=-1'"):
        model.filter(pc.read(coded, like=model))
    declared = model.filter(pc.read(coded, like=model, missing_codes="x=-1"))
    assert declared.equals(model.filter(pc.read(coded, **FOLLOWED)))
