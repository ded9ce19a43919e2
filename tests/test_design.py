"""Prediction times, gaps and horizons."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, cells, changed, counted, numbers
from hypothesis import given
from hypothesis import strategies as st

import phenocourse as pc

WIDE = {"id": "id", "time": "t", "features": ["x"]}
fates = st.lists(
    st.tuples(st.integers(1, 14), st.sampled_from([0, 1]), st.integers(0, 6)), max_size=8
)


@given(fates, st.booleans(), st.integers(0, 3), st.sampled_from([None, 5, 8]), st.booleans())
def test_the_design_equals_a_plain_loop(people, per_record, gap, horizon, is_long):
    people = [(99, 0, 4), *people]
    records = pl.DataFrame(
        [(i, *p) for i, p in enumerate(people)], ["id", "end", "died", "at"], orient="row"
    )
    table = pl.DataFrame(
        [(i, t, "x", 2.5) for i, p in enumerate(people) for t in range(p[0])],
        ["id", "t", "name", "x"],
        orient="row",
    )
    cohort = pc.read(
        table,
        **WIDE | ({"feature": "name", "value": "x"} if is_long else {}),
        records=records,
        prediction_time="at" if per_record else 4,
        gap=gap,
        horizon=horizon,
        follow_up="end",
        event="died",
    )
    expected = []
    for id, (end, died, at) in enumerate(people):
        at = at if per_record else 4
        if end > at + gap:
            if horizon and died:
                died = end <= at + horizon
            elif horizon and end < at + horizon:
                died = None
            expected.append((str(id), died, at + 1))
    assert [
        (*line, n) for line, n in zip(cohort.outcomes.rows(), cohort.lengths, strict=True)
    ] == expected
    assert counted(cohort, "no longer at risk") == len(people) - len(expected)
    assert counted(cohort, "before the horizon") == sum(died is None for _, died, _ in expected)
    assert counted(cohort, "lines ") == len(table) - cohort.lengths.sum()


def test_records_that_run_until_death_flatter_only_without_a_design():
    rng = np.random.default_rng(0)
    died, ends = rng.integers(0, 2, 900), rng.integers(3, 20, 900)
    rows = [
        (i, t, rng.normal() + 5 * died[i] * (t >= ends[i] - 1), rng.normal(), died[i])
        for i in range(900)
        for t in range(ends[i] + 1)
    ]
    table = pl.DataFrame(rows, ["id", "t", "x", "z", "died"], orient="row")

    def auroc(**design):
        train, test = pc.read(
            table, id="id", time="t", features="all", outcomes=["died"], **design
        ).split(0.5)
        return pc.evaluate(pc.MultiPar(2).fit(train), test).outcomes["died"]["auroc"]

    with pytest.raises(pc.InputError, match=r"prediction_time.*: at 5, 90% of the records"):
        auroc()
    assert auroc(prediction_time="end") > 0.95
    assert abs(auroc(prediction_time=5, gap=2) - 0.5) < 0.09


@pytest.fixture(params=["model", "alternating"])
def timed(request):
    """A model with a dynamic outcome too, so that its cohorts keep their later rows."""
    model = request.getfixturevalue(request.param)
    twin = replace(model)
    vars(twin).update(vars(model))
    design = replace(model.schema_.design, prediction_time=3.0)
    twin.preparation_ = replace(model.preparation_, schema=replace(model.schema_, design=design))
    twin.contract_ = replace(model.contract_, windows=np.full(4, 3.0))
    return twin


def test_a_static_head_sees_nothing_after_the_prediction_time(timed, unseen):
    is_later = unseen.shards[0].times > 3
    altered = changed(unseen, features=lambda x: np.where(is_later[:, None], 3 * x, x))
    assert timed.predict(altered).equals(timed.predict(unseen))
    assert_close(numbers(timed.predict(unseen)), numbers(timed.predict(unseen.until(3))), 1e-4)
    over_time = timed.predict_over_time(altered, allow_shift=True)
    assert not over_time.equals(timed.predict_over_time(unseen))
    with pytest.raises(pc.InputError, match="fitted with a prediction time"):
        pc.evaluate(timed, unseen)


def test_a_dynamic_outcome_keeps_later_rows_and_the_design_is_saved(tmp_path):
    table = pl.DataFrame(
        {"id": list("aaabb"), "t": [0, 1, 2, 0, 1], "x": 2.5, "vent": [0, 1, 1, 0, 0], "died": 1}
    )
    cohort = pc.read(table, **WIDE, outcomes=["vent", "died"], prediction_time=1, gap=0.5)
    cohort.save(tmp_path / "c.pcc")
    for own in (cohort, pc.read(tmp_path / "c.pcc")):
        assert (own.prediction_times.rows(), own.lengths.tolist()) == ([("a", 1)], [3])
        assert own.schema.design.gap == 0.5


def test_dates_as_prediction_times():
    table = pl.DataFrame(
        {
            "id": list("aaabb"),
            "t": ["2024-01-01", "2024-01-03", "2024-01-04", "2024-02-01", "2024-02-02"],
            "x": [1, 2, 3, 4, 5],
            "surgery": ["2024-01-03 10:00"] * 3 + [None] * 2,
        }
    )
    cohort = pc.read(table, **WIDE, prediction_time="surgery")
    # The line of the 3rd has no time of day, and may come after the surgery.
    assert (cells(cohort), counted(cohort, "no prediction time")) == ([("a", 0, "x", 1)], 1)
    assert pc.read(table, **WIDE, prediction_time="2024-01-03").lengths.tolist() == [2, 0]
    assert cells(pc.read(table, **WIDE, step="7d", prediction_time="2d"))[1] == ("a", 2, "x", 2)


def test_a_date_alone_never_comes_before_a_prediction_on_its_day():
    table = pl.DataFrame(
        {
            "id": "a",
            "t": ["2024-01-01 21:00", "2024-01-02", "2024-01-02 00:00"],
            "name": list("xyz"),
            "x": 2.5,
        }
    )
    cohort = pc.read(
        table,
        id="id",
        time="t",
        feature="name",
        value="x",
        origin="2024-01-01 20:00",
        prediction_time="6h",
    )
    assert cohort.features == ["x", "z"]


@pytest.mark.parametrize(
    ("first", "ends"), [(20240101, [20240102, 20240601, 20240120]), (45292, [45293, 45444, 45311])]
)
def test_numbers_that_are_dates_set_the_design_too(first, ends):
    table = pl.DataFrame({"id": [1, 2, 3], "t": first, "x": 2.5, "end": ends, "died": [1, 0, 1]})
    for when in ("2d", first + 2, str(first + 2)):
        cohort = pc.read(
            table,
            **WIDE,
            follow_up="end",
            event="died",
            prediction_time=when,
            horizon="30d",
            step="1h",
        )
        assert (cohort.outcomes.rows(), cohort.prediction_times[0, 1]) == ([("2", 0), ("3", 1)], 48)


def test_a_covariate_never_comes_from_after_the_prediction_time():
    table = pl.DataFrame(
        {"id": list("aabb"), "t": [0, 50, 40, 50], "x": 2.5, "score": [5, 5, 99, 99]}
    )
    assert pc.read(table, **WIDE, covariates=["score"], prediction_time=24).covariates[
        "score"
    ].to_list() == [5, None]


def test_follow_up_for_the_events_alone_is_refused():
    table = pl.DataFrame({"id": [1, 2, 3], "x": 2.5, "end": [3, None, None], "died": [1, 0, 0]})
    with pytest.raises(pc.InputError, match="only events would have labels"):
        pc.read(table, id="id", features=["x"], follow_up="end", event="died", horizon=9)


def test_a_record_with_no_label_is_not_excluded_for_its_last_line():
    table = pl.DataFrame({"id": list("aabc"), "t": [0, 9, 0, 0], "x": 2.5, "y": [1, 1, 0, None]})
    assert pc.read(table, **WIDE, outcomes=["y"], prediction_time=5).ids == ["a", "c"]


def test_with_no_follow_up_the_last_line_tells_who_is_at_risk():
    table = pl.DataFrame({"id": [*range(20), 0], "t": [1] * 20 + [9], "x": 2.5, "y": 1})
    cut = pc.read(table[:20], **WIDE, outcomes=["y"], prediction_time=5)
    assert (len(cut), counted(cut, "too early to tell")) == (20, 20)
    with pytest.raises(pc.InputError, match="unclear who is still at risk"):
        pc.read(table, **WIDE, outcomes=["y"], prediction_time=5)
    assert len(pc.read(table, **WIDE, outcomes=["y"], prediction_time=5, follow_up=5)) == 20
    assert len(pc.read(table, **WIDE, prediction_time=5)) == 20


def test_arrays_take_a_prediction_time():
    slices = [np.ones((n, 1)) for n in (5, 2, 4)]
    cohort = pc.Cohort.from_arrays(
        slices, outcomes={"y": [0, 1, 1]}, prediction_time=[1, 2, 2], gap=1
    )
    assert (cohort.ids, cohort.lengths.tolist()) == (["0", "2"], [2, 3])


def test_a_landmark_on_real_visits_equals_a_query(real_data):
    path = real_data / "cohorts" / "pbcseq.csv"
    cohort = pc.read(
        path,
        id="id",
        time="day",
        time_unit="days",
        features=["bili"],
        follow_up="futime",
        event="status",
        prediction_time="2y",
        horizon="5y",
    )
    people = pl.read_csv(path).unique("id").filter(pl.col("futime") > 730.5)
    deaths = people.filter(pl.col("status") == 2, pl.col("futime") <= 7 * 365.25)
    assert (len(cohort), (cohort.outcomes["status"] == "2").sum()) == (len(people), len(deaths))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gap": 1}, "gap needs prediction_time"),
        ({"prediction_time": 0, "gap": -1}, "0 or more"),
        ({"prediction_time": "24h"}, "time_unit"),
        ({"prediction_time": "sugery"}, "neither a column nor a time"),
        ({"prediction_time": 0, "horizon": 3, "outcomes": ["died"]}, "follow_up and event"),
        ({"event": "died"}, "event needs follow_up"),
        ({"follow_up": "end", "event": "died", "horizon": 3}, "needs a prediction_time"),
        ({"follow_up": "end", "event": "status"}, "Does 1 mean censored"),
        ({"follow_up": "end", "prediction_time": 50}, "No record is still at risk"),
        ({"follow_up": "end", "covariates": ["end"]}, "one role"),
        ({"unit": "stay"}, "not for a plain table"),
        ({"unit": "uom"}, "value_unit"),
    ],
)
def test_bad_designs_name_the_cause(options, message):
    table = pl.DataFrame(
        {"id": [1, 2], "t": 0, "x": 2.5, "end": 9, "died": [0, 1], "status": [1, 2]}
    )
    with pytest.raises(pc.InputError, match=message):
        pc.read(table, **WIDE | options)
