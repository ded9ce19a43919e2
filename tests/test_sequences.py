"""What all the sequence models share: forecasts, evaluation, subtypes, reports and commands."""

import io
import re
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from helpers import assert_close, changed
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy import stats
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score

import phenocourse as pc
from phenocourse.sequence.mixtures import Marginal

MODELS = [
    pc.LinearStateSpace(2),
    pc.HiddenMarkov(3),
    pc.HiddenMarkov(3, personalized=True, transitions="forward"),
]


def markers(records=200, seed=0, irregular=True):
    """Log-normal bilirubin, with an outcome that follows it."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 9, records)
    walks = [rng.normal() + np.cumsum(rng.normal(0, 0.3, n)) for n in lengths]
    slices = [np.c_[np.exp(z + rng.normal(0, 0.2, len(z))), rng.normal(-z, 0.5)] for z in walks]
    return pc.Cohort.from_arrays(
        [np.where(rng.random(x.shape) < 0.15, np.nan, x) for x in slices],
        ["bili", "<b>$a_$"],
        [np.cumsum(rng.uniform(0.5, 1.5, n) if irregular else np.ones(n)) for n in lengths],
        {"dose": [rng.integers(0, 2, n) * 5.0 for n in lengths]},
        {"sick": [z + rng.normal(0, 0.5, len(z)) > 0.5 for z in walks]},
        covariates={"age": rng.normal(60, 9, records)},
        ids=[f"MRN{seed}-{k}" for k in range(records)],
        time_unit="months",
    )


@pytest.fixture(scope="module", params=MODELS, ids=repr)
def fitted(request):
    return clone(request.param).fit(markers())


@pytest.fixture(scope="module")
def new():
    return markers(seed=1)


def test_nothing_later_reaches_a_forecast_a_filter_or_a_risk(fitted, new):
    is_later = new.shards[0].times[:, None] > 3
    other = changed(
        new,
        features=lambda x: np.where(is_later, 2 * x, x),
        treatments=lambda u: np.where(is_later, 5 - u, u),
        dynamic_outcomes=lambda y: 1 - y,
    )
    results = (
        lambda c: fitted.forecast(c, horizons=[1, "1y"], origin=3).drop("id", "feature"),
        lambda c: fitted.filter(c).filter(pl.col("time") <= 3).drop("id"),
        lambda c: fitted.predict_over_time(c).filter(pl.col("time") <= 3).drop("id"),
        lambda c: fitted.fill_gaps(c).until(3).shards[0].features,
    )
    for result in results:
        assert_close(result(other), result(new), 1e-9)
        assert_close(result(new.until(3)), result(new), 1e-9)
    assert not np.allclose(
        *(fitted.smooth(c).filter(pl.col("time") <= 3)[:, 2] for c in (new, other))
    )


def test_units_change_only_the_likelihood_s_constant(fitted, new):
    def converted(cohort):
        scaled = changed(
            cohort,
            features=lambda x: x * [17.1, 1.8] + [4, -3],
            covariates=lambda b: 365 * b - 9,
            treatments=lambda u: u / 1000,
            times=lambda t: 30 * t,
        )
        return replace(scaled, schema=replace(cohort.schema, time_unit="days"))

    other, counts = (
        clone(fitted).fit(converted(markers())),
        np.array([(x == x).sum(0) for x in new.to_arrays()]),
    )
    assert_close(
        other.log_likelihood(converted(new)),
        fitted.log_likelihood(new) - counts @ np.log([17.1, 1.8]),
        5e-3,
    )
    ours, theirs = fitted.forecast(new, horizons=2), other.forecast(converted(new), horizons=60)
    assert_close(
        (theirs.filter(feature="bili")["upper"] - 4) / 17.1,
        ours.filter(feature="bili")["upper"],
        5e-3,
    )


def test_a_skewed_marker_s_density_is_in_its_own_units_and_never_negative(fitted, new):
    grid = np.r_[np.linspace(-1, 0.01, 300), np.geomspace(0.0101, 500, 900)]
    single = pc.Cohort.from_arrays(
        [np.array([[x, np.nan]]) for x in grid],
        new.features,
        treatments={"dose": [[0]] * len(grid)},
        covariates={"age": [60] * len(grid)},
    )
    total = np.trapezoid(np.exp(fitted.log_likelihood(single, allow_shift=True)), grid)
    assert 0.6 < total < 1.001 if fitted.get_params().get("personalized") else abs(total - 1) < 1e-3
    found = fitted.forecast(new, horizons=[1, 50], features=["bili"])
    assert (
        found["lower"].min() >= 0 and found["mean"].is_between(found["lower"], found["upper"]).all()
    )


def test_gaps_are_filled_better_than_by_the_mean_and_values_are_kept(fitted):
    new = fitted.sample(1500, 6)
    values = new.shards[0].features
    is_hidden = (np.arange(len(values)) % 5 == 0)[:, None] & [False, True]
    errors = []
    for look_ahead in (False, True):
        filled = (
            fitted.fill_gaps(
                changed(new, features=lambda x: np.where(is_hidden, np.nan, x)), look_ahead
            )
            .shards[0]
            .features
        )
        assert (
            np.isfinite(filled).all() and (filled == values)[~is_hidden & (values == values)].all()
        )
        errors.append(np.square(filled - values)[is_hidden].mean())
    assert errors[1] < errors[0] < 0.6 * values[is_hidden].var()


def test_a_model_s_intervals_cover_its_own_samples(fitted):
    drawn = fitted.sample(1500, 4, {"dose": 5})
    truth = drawn.to_long().filter(pl.col("time") == pl.max("time"))
    found = fitted.forecast(drawn.until(0), horizons=truth["time"][0])
    assert 0.875 < truth["value"].is_between(found["lower"], found["upper"]).mean() < 0.925


def test_the_evaluation_equals_a_loop_over_forecasts(fitted, new):
    cohort = new[:60]
    evaluation = pc.evaluate(fitted, cohort, markers(), ahead=[2], replicates=100)
    misses, covered, last = [], [], []
    for k in range(len(cohort)):
        rows = cohort[k].to_wide()
        for t in range(len(rows) - 2):
            before, truth = rows["bili"][: t + 1].drop_nulls(), rows["bili"][t + 2]
            if len(before) and truth is not None:
                own = fitted.forecast(
                    cohort[k].until(rows["time"][t]),
                    horizons=rows["time"][t + 2] - rows["time"][t],
                    features="bili",
                )
                misses.append(own[0, "mean"] - truth)
                covered.append(own[0, "lower"] <= truth <= own[0, "upper"])
                last.append(abs(before[-1] - truth))
    line = evaluation.table("forecasts").filter(feature="bili")
    assert_close(
        line["rmse", "coverage", "last_value_crps"],
        [[np.sqrt(np.mean(np.square(misses))), np.mean(covered), np.mean(last)]],
    )
    assert_close(evaluation.table("likelihood")["total"], fitted.log_likelihood(cohort).sum())
    assert (
        evaluation.table("likelihood")[0, "gain_lower"] > 0
        and evaluation.outcomes["sick"]["auroc"] > 0.85
    )


@given(st.floats(-4, 4), st.floats(0.3, 3))
def test_crps_equals_the_normal_s_closed_form(truth, spread):
    one = Marginal(
        np.array([[0.3, 0.7]]), np.zeros((1, 2)), np.full((1, 2), spread), "normal", lambda x: x
    )
    z = truth / spread
    exact = spread * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    assert one.crps(np.array([truth]))[0] == pytest.approx(exact, rel=0.005)


@settings(max_examples=25)
@given(
    st.integers(0, 2**31),
    st.sampled_from([*MODELS, pc.HiddenMarkov(9), pc.LinearStateSpace(6)]),
    st.booleans(),
    st.sampled_from(["auto", "none"]),
)
@pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")
def test_awkward_records_give_no_nan_and_no_falling_objective(seed, model, irregular, scale):
    """Empty and single-visit records; constant, blank and twin columns; a wild value."""
    rng = np.random.default_rng(seed)
    lengths = np.r_[0, 1, 1, 4, rng.integers(1, 6, 12)]
    slices = [
        np.c_[
            (x := rng.normal(size=n)), x, np.full(n, 7.0), np.full(n, np.nan), rng.random(n) < 0.1
        ]
        for n in lengths
    ]
    slices = [np.where(rng.random(x.shape) < 0.2, np.nan, x) for x in slices]
    slices[3][2, 0] = 10.0 ** rng.integers(1, 7)
    times = [np.cumsum(10 ** rng.uniform(-3, 2, n) if irregular else np.ones(n)) for n in lengths]
    cohort = pc.Cohort.from_arrays(slices, times=times)
    model = clone(model).set_params(scale=scale, max_iterations=60).fit(cohort)
    assert (np.diff(model.result_.objectives) >= 0).all()
    results = (
        model.log_likelihood(cohort),
        model.smooth(cohort)[:, 1:],
        model.forecast(cohort, horizons=2)["mean", "lower", "upper"],
    )
    assert all(np.isfinite(np.asarray(own)).all() for own in results)


def test_a_wild_value_moves_nothing_and_is_counted(new):
    def with_first(value):
        return changed(
            new, features=lambda x: np.where(np.arange(x.size).reshape(x.shape) == 1, value, x)
        )

    wild, blank = (pc.LinearStateSpace(2).fit(with_first(value)) for value in (735, np.nan))
    assert_close(
        wild.forecast(new, horizons=1)["mean"], blank.forecast(new, horizons=1)["mean"], 0.02
    )
    assert wild.summary(with_first(735))["wild values, taken as not measured"] == 1
    assert wild.log_likelihood(with_first(735))[0] < wild.log_likelihood(with_first(np.nan))[0] - 15


@pytest.mark.parametrize("model", MODELS[:2], ids=repr)
def test_codes_and_a_time_to_event(model):
    rng = np.random.default_rng(0)
    sick, lost = rng.random(500) < 0.4, rng.uniform(0, 9, 500)
    dies = rng.exponential(np.where(sick, 2, 12))
    slices = [sp.csr_array(rng.poisson([0.2 + 2 * own, 1, 1 - 0.8 * own], (3, 3))) for own in sick]
    cohort = pc.Cohort.from_arrays(
        slices,
        outcomes={"death": dies < lost},
        event="death",
        follow_up=2 + np.minimum(dies, lost),
        prediction_time=2,
    )
    model = clone(model).fit(cohort)
    risks = model.predict_by_horizon(cohort, [2])["death"].to_numpy()
    np.testing.assert_allclose(
        [risks[sick].mean(), risks[~sick].mean()], 1 - np.exp([-1, -1 / 6]), atol=0.09
    )
    assert model.sample(5, 3).is_sparse and model.forecast(cohort, 1)["lower"].min() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "one of steps and horizons"),
        ({"steps": 2}, "not evenly spaced"),
        ({"horizons": [2, 1]}, "rising times"),
        ({"horizons": 1, "origin": -5}, "No record has a row"),
        ({"horizons": 1, "treatments": {"dos": 1}}, "Did you mean 'dose'"),
        ({"horizons": 1, "treatments": {"dose": [1, 2]}}, "one for each of the 1 steps"),
        ({"horizons": 1, "treatments": np.zeros((3, 1, 1))}, "records by steps"),
        ({"horizons": 1, "treatments": {"dose": -5}}, "far from any in training"),
        ({"horizons": 1, "origin": "2003-01-01"}, "since each record's start"),
        ({"horizons": 1, "level": 90}, "between 0 and 1"),
    ],
)
def test_bad_forecasts_name_the_cause(fitted, new, options, message):
    with pytest.raises(pc.InputError, match=message):
        fitted.forecast(new, **options)


@pytest.mark.parametrize("model", [pc.LinearStateSpace(), pc.MultiPar(4)], ids=repr)
def test_planted_subtypes_are_found_and_new_people_assigned(model, tmp_path):
    known, others = (pc.simulate.pkpd(400, seed, covariates=False) for seed in (0, 1))
    pc.subtype(clone(model).fit(known.cohort), known.cohort).save(tmp_path / "s.pcm")
    subtypes = pc.load(tmp_path / "s.pcm")
    assert subtypes.count == 4 and subtypes.table["stability"].min() > 0.95 and not subtypes.flags
    assert adjusted_rand_score(others.truth, subtypes.predict(others.cohort)["subtype"]) >= 0.95
    assert_close(subtypes.predict(others.cohort[3])[:, 1:], subtypes.predict(others.cohort)[3, 1:])


def test_one_spread_is_one_subtype_however_long_people_are_followed(new):
    model = pc.LinearStateSpace(2).fit(new)
    assert pc.subtype(model, new).count == 1
    assert "no gap between them" in " ".join(pc.subtype(model, new, 3).flags)


def test_subtypes_that_follow_the_length_of_follow_up_are_flagged():
    known = pc.simulate.pkpd(200, covariates=False)
    (shard,) = known.cohort.shards
    cut = replace(
        known.cohort, shards=(shard.keep_rows(shard.times < 5 * known.truth[shard.record_of_row]),)
    )
    assert "length of follow-up" in " ".join(
        pc.subtype(pc.LinearStateSpace().fit(cut), cut, 4).flags
    )


def test_the_report_has_its_sections_and_no_id(fitted, new, tmp_path):
    report = pc.report(fitted, new, train=markers(), subtypes=2, replicates=100, export=tmp_path)
    own = (
        {"state-profiles", "transitions", "occupancy"}
        if hasattr(fitted, "states_")
        else {"loadings"}
    )
    assert own | {"fan-bili", "subtypes-bili", "roc-sick"} <= set(report.figures)
    pages = report.html + pc.patient_report(fitted, new, new.ids[3]).html
    assert "usual spread" in pages and "&lt;b&gt;$a_$" in pages
    assert not re.search("MRN|<b>", pages) and not any(
        "MRN" in path.read_text("utf-8") for path in tmp_path.iterdir()
    )


def test_the_commands_give_what_python_does(run):
    cohort = markers(irregular=False)
    cohort.to_wide().write_csv("visits.csv")
    reading = "visits.csv --id id --time time --time-unit months --features bili --treatment dose"
    out, _ = run(f"fit hmm {reading} --states 2 --out m.pcm")[-2:]
    assert "Chances in one step" in out and "[held out]" in out and "CRPS" in out
    model = pc.load("m.pcm")

    def table(command):
        return pl.read_csv(io.StringIO(run(command)[-2]))

    assert_close(
        table("forecast m.pcm visits.csv --steps 2 --from 3 --plan dose=5,0")["upper"],
        model.forecast(cohort, 2, {"dose": [5, 0]}, origin=3)["upper"],
    )
    assert_close(
        table("forecast m.pcm visits.csv --horizons 1y --reach 2")["risk"],
        model.risk_of(cohort, 2, 12)["risk"],
    )
    assert_close(table("predict m.pcm visits.csv")["state_1"], model.filter(cohort)["state_1"])
    assert_close(
        table("describe m.pcm --table sojourn-times")["mean"], model.sojourn_times()["mean"]
    )
    run("simulate m.pcm --records 60 --steps 4 --out drawn.csv")
    assert_close(
        table("predict m.pcm drawn.csv --result likelihoods")["log_likelihood"],
        model.log_likelihood(model.sample(60, 4)),
    )
    run("subtype m.pcm visits.csv --subtypes 2 --out s.csv --save s.pcm")
    assert table("predict s.pcm visits.csv").equals(pl.read_csv("s.csv"))
    assert "Loadings" in run(f"fit linear {reading} --out l.pcm --report r.html")[-2]


@pytest.mark.parametrize("model", MODELS[:2], ids=repr)
def test_one_wild_count_or_dose_moves_nobody_else_and_is_not_saved(model, tmp_path):
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.where(rng.random((200, 1, 1)) < 0.5, 4, 0.5), (200, 5, 2)) * 1.0
    doses = rng.integers(0, 3, (200, 5)) * 1.0

    def forecast():
        cohort = pc.Cohort.from_arrays(
            list(map(sp.csr_array, counts)), treatments={"dose": list(doses)}
        )
        clone(model).fit(cohort).save(tmp_path / "m.pcm")
        return pc.load(tmp_path / "m.pcm").forecast(cohort[1:], 1)["mean"]

    clean = forecast()
    counts[0, 2, 0] = doses[0, 2] = 98765
    assert np.abs(forecast().to_numpy() - clean.to_numpy()).mean() < 0.05
    arrays = load_file(tmp_path / "m.pcm")
    assert max(np.abs(own[np.isfinite(own)]).max(initial=0) for own in arrays.values()) < 9000


def test_rare_real_peaks_are_kept_and_wild_outcomes_are_misses(new):
    model = pc.LinearStateSpace(2).fit(new)
    is_hit = (np.arange(new.lengths.sum()) % 25 == 3)[:, None]
    jumps = changed(new, features=lambda x: np.where(is_hit, x + np.array([0, 1e4]), x))
    assert pc.evaluate(model, jumps, replicates=100).table("forecasts")["rmse"].max() > 1000
    values = np.random.default_rng(0).uniform(0.01, 0.04, (400, 6, 1))
    values[:9, 3, 0] = np.linspace(2, 10, 9)
    troponin = pc.Cohort.from_arrays(list(values))
    assert "wild" not in " ".join(pc.LinearStateSpace(1).fit(troponin).summary(troponin))


def test_a_treatment_that_the_model_knows_nothing_of_is_refused():
    def treated(arms):
        return pc.Cohort.from_arrays(
            markers().to_arrays(),
            treatments={
                "arm": [[arms[k % 2]] * n for k, n in enumerate(markers().lengths)],
                "dose": [[1] * n for n in markers().lengths],
            },
        )

    model = pc.LinearStateSpace(2).fit(treated(["placebo", "prednisone"]))
    with pytest.raises(pc.InputError, match="'prednisolone'"):
        model.filter(treated(["placebo", "prednisolone"]))
    with pytest.raises(pc.InputError, match="did not vary"):
        model.forecast(treated(["placebo", "prednisone"]), 1, {"dose": 0})


@pytest.mark.parametrize("name", ["aids", "prothro"])
def test_real_forecasts_beat_the_last_value_and_cover(real_data, name):
    columns = {"aids": ("patient", "obstime", "CD4"), "prothro": ("id", "time", "pro")}[name]
    cohort = pc.read(
        real_data / "cohorts" / f"{name}.csv", id=columns[0], time=columns[1], features=[columns[2]]
    )
    line = pc.cross_validate(pc.LinearStateSpace(), cohort, 2, replicates=100).lines("forecasts")[0]
    assert line["crps_ratio_upper"] < 0.8 and 0.85 < line["coverage"] < 0.95


def test_a_new_patient_needs_no_follow_up_though_it_was_called_time():
    table = (
        markers().to_wide().with_columns(Time=pl.max("time").over("id"), death=pl.col("age") > 70)
    )
    cohort = pc.read(
        table, id="id", time="time", features=["bili"], follow_up="Time", event="death"
    )
    model = pc.LinearStateSpace().fit(cohort)
    assert len(model.forecast(pc.read(table["id", "time", "bili"], like=model), horizons=1)) == 200
    today = cohort[(cohort.outcomes["death"] == 0).to_numpy()][0]
    assert len(model.forecast(today, horizons=1, origin=today.follow_up[0, "time"])) == 1
