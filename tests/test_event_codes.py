"""Which values of an event column mean censoring."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_close

import phenocourse as pc

TIMES = np.arange(1, 41)
# The longest follow-up times are censored.
EVENTS = ((TIMES % 3 == 0) & (TIMES < 30)) * 1


def read_events(name, values, follow_up="futime", columns=None, **options):
    table = pl.DataFrame(
        {"id": TIMES, "x": TIMES / 7, follow_up: TIMES, name: values} | (columns or {})
    )
    return pc.read(table, id="id", features=["x"], follow_up=follow_up, event=name, **options)


@pytest.mark.parametrize(
    ("name", "values", "options", "expected"),
    [
        ("CNSR", 1 - EVENTS, {}, EVENTS),
        ("CNSR", (1 - EVENTS) * (1 + TIMES % 2), {}, EVENTS),
        ("censored", 1 - EVENTS, {}, EVENTS),
        ("cens", EVENTS, {}, EVENTS),
        ("cens", 1 - EVENTS, {"censor_code": 1}, EVENTS),
        ("status", 1 + EVENTS, {"censor_code": 1}, EVENTS),
        ("status", np.where(EVENTS, "Dead", "alive"), {}, EVENTS),
        ("status", np.where(EVENTS, "died", "Discharged"), {}, 2 - EVENTS),
        ("status", 2 - EVENTS, {"censor_code": "none"}, 2 - EVENTS),
        ("status", 2 - EVENTS, {"time_unit": "hours"}, 2 - EVENTS),
        ("status", 2 - EVENTS, {"follow_up": "length_of_stay"}, 2 - EVENTS),
        ("status", 2 - EVENTS, {"columns": {"died": EVENTS}}, 2 - EVENTS),
        ("died", EVENTS, {"follow_up": "icu_los"}, 2 - EVENTS),
        ("died", EVENTS, {"follow_up": "icu_los", "censor_code": 0}, EVENTS),
        ("died", EVENTS, {"censor_code": "none"}, 2 - EVENTS),
        ("status", np.where(EVENTS, "Expired", "Alive"), {"follow_up": "los"}, 2 - EVENTS),
        ("died", EVENTS, {"follow_up": "days_after_discharge"}, EVENTS),
        ("died", EVENTS, {"follow_up": "days_in_hospital"}, 2 - EVENTS),
        ("in_hospital_death", EVENTS, {}, 2 - EVENTS),
        ("outcome", EVENTS, {"follow_up": "los_days"}, 2 - EVENTS),
        ("discharged", EVENTS, {"follow_up": "los_days"}, EVENTS),
        ("exit_reason", 2 - EVENTS, {}, 2 - EVENTS),
        ("status", 1 + TIMES % 3, {}, 1 + TIMES % 3),
    ],
)
def test_event_codes_are_decoded(name, values, options, expected):
    assert read_events(name, values, **options).follow_up["event"].to_list() == list(expected)


@pytest.mark.parametrize(
    ("name", "values", "options", "message"),
    [
        ("status", 1 + EVENTS, {"time_unit": "hours"}, "Does 1 mean censored"),
        ("status", 2 - EVENTS, {"time_unit": "weeks"}, "Does 1 mean censored"),
        ("status", 1 + EVENTS, {}, "Does 1 mean censored and 2 the event.*censor_code"),
        ("censor", 1 - EVENTS, {}, "named for censoring.*censor_code"),
        ("censored", EVENTS, {}, "named for censoring.*censor_code"),
        ("status", TIMES % 3, {"censor_code": "none"}, "has the value 0"),
        ("status", EVENTS, {"censor_code": 9}, "no record has"),
        ("status", TIMES % 3, {"censor_code": 1}, "Code it 0 for censored"),
    ],
)
def test_ambiguous_event_codes_are_refused(name, values, options, message):
    with pytest.raises(pc.InputError, match=message):
        read_events(name, values, **options)


def test_discharge_competes_with_death_and_new_data_is_decoded_alike():
    rng = np.random.default_rng(0)
    deaths, discharges = rng.exponential(60, 1500), rng.exponential(10, 1500)
    table = pl.DataFrame(
        {"id": range(1500), "x": rng.normal(size=1500), "los": np.minimum(deaths, discharges)}
    ).with_columns(status=np.where(deaths < discharges, 1, 2))
    options = {"id": "id", "features": ["x"], "follow_up": "los", "event": "status", "horizon": 28}
    model = pc.MultiPar(1).fit(cohort := pc.read(table, **options))
    expected = ((deaths < discharges) & (deaths <= 28)).mean()
    assert_close(model.predict(cohort)["status=1"].mean(), expected, 0.01)
    binary = pc.read(table.with_columns(died=2 - pl.col("status")), **options | {"event": "died"})
    assert_close(pc.MultiPar(1).fit(binary).predict(binary)["died"].mean(), expected, 0.01)
    assert binary.outcomes["died"].to_list() == list((deaths < discharges) & (deaths <= 28))
    for kind in (1, 2):
        assert pc.read(table.filter(status=kind)[:1], like=model).follow_up["event"][0] == kind


def test_one_patient_is_decoded_with_the_censor_code_of_training():
    model = pc.MultiPar(1).fit(read_events("status", 1 + EVENTS, censor_code=1))
    for code in (1, 2):
        table = pl.DataFrame({"id": [1], "x": [2.5], "futime": [9], "status": [code]})
        assert pc.read(table, like=model).follow_up["event"][0] == code - 1
    table = pl.DataFrame({"id": TIMES, "x": 2.5, "futime": TIMES, "status": EVENTS})
    with pytest.raises(pc.InputError, match="coded 1 for censored and 2 for the event"):
        pc.read(table, like=model)
    assert pc.read(table, like=model, censor_code=0).follow_up["event"].to_list() == list(EVENTS)


def test_a_competing_discharge_survives_an_export(tmp_path):
    pytest.importorskip("h5py")
    cohort = read_events("died", EVENTS, "los", horizon=20)
    pc.export(cohort, tmp_path / "cohort.h5ed")
    restored = pc.read(tmp_path / "cohort.h5ed")
    assert restored.follow_up.equals(cohort.follow_up) and restored.outcomes.equals(cohort.outcomes)
