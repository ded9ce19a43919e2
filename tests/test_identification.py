"""A value that the data does not identify is null, and is never printed as an estimate."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import phenocourse as pc

PLANS = {"never": {"drug": 0}, "always": {"drug": 1}}


@pytest.fixture(scope="module")
def progressive():
    """State 1 is left at rate 0.3, or twice that if exposed. Nobody leaves state 2."""
    rng = np.random.default_rng(0)
    is_exposed = np.arange(400) % 2
    onsets = rng.exponential(1 / (0.3 * (1 + is_exposed)))
    states = 1.0 + (onsets[:, None] < np.arange(6))
    return pc.Cohort.from_arrays(list(states[..., None]), ["s"], covariates={"exposed": is_exposed})


@pytest.mark.parametrize(
    "options",
    [{"clock": "continuous"}, {"clock": "continuous", "intervals": False}, {"clock": "discrete"}],
    ids=str,
)
@pytest.mark.parametrize("ridge", [None, 4.0])
def test_a_move_that_nobody_made_has_no_stay_and_no_ratio(progressive, options, ridge, tmp_path):
    pc.HiddenMarkov(observed="s", ridge=ridge, **options).fit(progressive).save(tmp_path / "m.pcm")
    model = pc.load(tmp_path / "m.pcm")
    stays, effects, rates = model.sojourn_times(), model.effects(), model.rates()
    rate = 0.3 * np.sqrt(2)
    expected_stay = 1 / (-np.expm1(-rate) if options["clock"] == "discrete" else rate)
    assert stays[0, "mean"] == pytest.approx(expected_stay, rel=0.2)
    assert effects[0, "ratio"] == pytest.approx(2.1, rel=0.25)
    assert stays.row(1)[1:] == effects.row(1)[3:] == (None, None, None)
    if options["clock"] == "discrete":
        assert rates.filter(pl.col("from") == "2")["probability"].round(3).to_list() == [0, 1]
    else:
        assert rates["rate"].is_null().to_list() == [False, True]


def test_the_report_says_what_is_not_identified(progressive, tmp_path):
    model = pc.HiddenMarkov(observed="s", clock="continuous").fit(progressive)
    pc.report(model, progressive, tmp_path / "report.html", replicates=100, baselines=False)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "The length of a stay is not identified" in page
    assert page.count(">not identified<") == 3


def test_describe_says_what_is_not_identified(progressive, run):
    pc.HiddenMarkov(observed="s", clock="continuous").fit(progressive).save("model.pcm")
    assert "not identified" in run("describe model.pcm").out


def test_a_state_s_mean_of_a_feature_that_it_never_measured_is_null():
    rng = np.random.default_rng(0)
    is_late = np.arange(6) >= rng.integers(1, 6, (80, 1))
    values = rng.normal(size=(80, 6, 2)) + 8 * is_late[..., None]
    values[is_late, 1] = np.nan
    model = pc.HiddenMarkov(2, scale="none").fit(pc.Cohort.from_arrays(list(values), ["a", "b"]))
    assert model.profiles()["mean"].is_null().to_list() == [False, False, False, True]
    assert "nan" not in [text.get_text() for text in pc.plots.state_profiles(model).texts]


def test_paquid_s_last_state_has_no_mean_stay(real_data):
    cohort = pc.read(
        real_data / "cohorts" / "paquid.csv",
        id="ID",
        time="age",
        features=["MMSE", "BVRT", "IST", "CESD"],
    )
    stays = pc.HiddenMarkov(4).fit(cohort).sojourn_times()["mean"]
    assert stays.is_null().to_list() == [False, False, False, True] and stays.max() < 30


def test_survival_under_a_treatment_with_no_expected_event_is_not_identified(tmp_path):
    cohort = pc.simulate.confounded(150, deaths=True).cohort
    (shard,) = cohort.shards
    # Twelve survivors are treated, for one interval each.
    treated_records = np.flatnonzero(shard.event_kinds == 0)[:12]
    doses = np.zeros_like(shard.treatments)
    doses[shard.offsets[treated_records]] = 1
    cohort = replace(cohort, shards=(replace(shard, treatments=doses),))
    plans = PLANS | {"again": {"drug": 0}}
    pc.LinearStateSpace(1).fit(cohort).save(tmp_path / "model.pcm")
    effects = pc.compare_treatments(pc.load(tmp_path / "model.pcm"), cohort, plans, [1], refits=5)
    for table in (effects.average, effects.individual):
        unidentified = table.filter(pl.col("effect").is_null())
        assert unidentified["plan", "feature"].unique().rows() == [("always", "survival")]
        assert not unidentified.select(pl.any_horizontal(pl.nth(-4, -2, -1).is_not_null()))[
            :, 0
        ].any()
    assert "survival at 1 time unit, always less never: not identified" in repr(effects)
    pc.treatment_report(effects, tmp_path / "effects.html")
    assert ">not identified<" in (tmp_path / "effects.html").read_text("utf-8")


def test_a_model_in_which_treatment_cannot_act_reports_no_effect():
    cohort = pc.simulate.confounded(100).cohort
    effects = pc.compare_treatments(pc.HiddenMarkov(1).fit(cohort), cohort, PLANS, [1], refits=0)
    assert effects.average["effect"].to_list() == [0, None]
