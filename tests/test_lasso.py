"""The fused sparse group lasso: its solver against other solvers, and its use on cohorts."""

import json

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from helpers import assert_close, changed, numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy.optimize import lsq_linear
from sklearn.linear_model import Lasso, MultiTaskLasso, Ridge

import phenocourse as pc
from phenocourse.horizons import fitting, rivals, search
from phenocourse.horizons.penalty import proximal
from phenocourse.horizons.solver import Solver
from phenocourse.horizons.squares import Squares, WorkingSet
from phenocourse.simulate.horizons import progression

Model = pc.FusedSparseGroupLasso
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def fixed(sparsity=5, fusion=5, grouping=5, **options):
    return Model(sparsity=sparsity, fusion=fusion, grouping=grouping, **{"halves": 0} | options)


def arrays(cohort):
    return np.vstack(cohort.to_arrays()).astype(float), numbers(cohort.outcomes)


def cohort_of(x, y, **options):
    outcomes = {f"score_{t}": own for t, own in enumerate(y.T, 1)}
    return pc.Cohort.from_arrays(list(x[:, None]), outcomes=outcomes, **options)


def standardised(x):
    return (x - x.mean(0)) / x.std(0)


def conic(x, y, sparsity, fusion, grouping):
    """cvxpy's least objective, and the objective as a function."""
    cp = pytest.importorskip("cvxpy")
    weights, intercepts = cp.Variable((y.shape[1], x.shape[1])), cp.Variable(y.shape[1])
    objective = (
        sum(
            cp.sum_squares(x[known] @ weights[t] + intercepts[t] - y[known, t]) / 2
            for t, known in enumerate(~np.isnan(y.T))
        )
        + sparsity * cp.sum(cp.abs(weights))
        + fusion * cp.sum(cp.abs(weights[1:] - weights[:-1]))
        + grouping * cp.sum(cp.norm(weights, axis=0))
    )

    def at(*values):
        weights.value, intercepts.value = values
        return objective.value

    return cp.Problem(cp.Minimize(objective)).solve("CLARABEL"), at


@pytest.fixture(scope="module")
def truth():
    return progression(700, 30, 4, 6)


@pytest.fixture(scope="module")
def parts(truth):
    return truth.cohort.split(0.4)


@pytest.fixture(scope="module")
def lasso(parts):
    return Model().fit(parts[0])


@pytest.fixture(scope="module")
def table():
    """Visits near 0, 6, 12 and 24 months, with gaps, dropout, categories and a treatment."""
    rng, people = np.random.default_rng(0), 150
    level, slope, arm = rng.normal(size=people), rng.normal(size=people), rng.random(people) < 0.5
    lines = [
        {
            "id": f"patient-{k}",
            "month": month + (rng.uniform(-1, 1) if month else 0),
            "score": 50 + 3 * level[k] + month * (slope[k] + arm[k]) / 6 + rng.normal(),
            "$a_b$ <i>": slope[k] + rng.normal(0, 0.3) if rng.random() < 0.9 else None,
            "colour": "secret" if k == 0 else "red" if k % 2 else "blue",
            "sex": "fm"[k % 3 > 0],
            "arm": "drug" if arm[k] else "placebo",
        }
        for k in range(people)
        for month in (0, 6, 12, 24)[: 1 if k < 4 else 3 if k % 5 == 0 else 4]
    ]
    return pl.DataFrame(lines)


def visits_of(table, **options):
    roles = {"covariates": ["sex"], "treatments": ["arm"], "time_unit": "months"}
    features = ["score", "$a_b$ <i>", "colour"]
    return pc.Cohort.from_wide(table, "id", "month", **{"features": features} | roles | options)


@pytest.fixture(scope="module")
def visits(table):
    return visits_of(table)


@pytest.fixture(scope="module")
def from_visits(visits):
    return Model(marker="score", times=[6, "1y", "2 years"], halves=20).fit(visits)


def test_the_published_proximal_step():
    found = proximal(np.array([[4.0], [6], [0]]), np.ones((3, 1)))
    assert_close(found.ravel(), [2.792893, 2.792893, 0], 1e-6)


@seeded
@given(st.lists(st.integers(-9, 9), min_size=2, max_size=12), st.floats(0.01, 20))
def test_fusion_agrees_with_its_dual_problem(values, fusion):
    values = np.array(values, float)
    differences = np.diff(np.eye(len(values)), axis=0).T
    dual = lsq_linear(differences, values, (-fusion, fusion), "bvls", tol=1e-14)
    found = proximal(values[:, None], np.array([[0], [fusion], [0]]))
    assert_close(found.ravel(), values - differences @ dual.x, 1e-8)


@pytest.mark.parametrize(
    ("shape", "penalties"),
    [
        ((80, 50, 4), (8, 5, 10)),
        ((80, 20, 5), (0.1, 0.1, 0.1)),
        ((25, 120, 3), (0.5, 1, 0.5)),
        ((60, 10, 3), (0, 20, 0)),
        ((60, 10, 3), (0, 0, 0)),
    ],
)
def test_the_objective_is_cvxpy_s(shape, penalties):
    cohort = progression(*shape).cohort
    x, y = arrays(cohort)
    model = fixed(*penalties).fit(cohort)
    least, at = conic(standardised(x), y, *penalties)
    ours = at(model.coef_ * x.std(0), model.intercept_ + model.coef_ @ x.mean(0))
    assert ours == pytest.approx(least, rel=1e-6)
    assert model.result_.objective == pytest.approx(ours, rel=1e-9)
    assert_close(numbers(model.predict(cohort)), x @ model.coef_.T + model.intercept_, 1e-9)


def test_the_gap_bounds_the_error_of_an_unfinished_fit():
    cohort = progression(60, 50, 3, correlation=0.9).cohort
    x, y = arrays(cohort)
    least, _ = conic(standardised(x), y, 1, 2, 1)
    for iterations in (5, 30, 100):
        with pytest.warns(pc.ConvergenceWarning):
            result = fixed(1, 2, 1, max_iterations=iterations).fit(cohort).result_
        assert result.status == "iteration limit"
        assert 0 < 1 - least / result.objective <= result.gap


def test_the_special_cases(parts):
    x, y = arrays(parts[0])
    z = standardised(x)
    separate = [
        Lasso(30 / known.sum(), tol=1e-12).fit(z[known], y[known, t]).coef_
        for t, known in enumerate(~np.isnan(y.T))
    ]
    assert_close(fixed(30, 0, 0).fit(parts[0]).coef_ * x.std(0), separate)
    y = np.nan_to_num(y, nan=20)
    grouped = MultiTaskLasso(60 / len(x), tol=1e-12).fit(z, y).coef_
    assert_close(fixed(0, 0, 60).fit(cohort_of(x, y)).coef_ * x.std(0), grouped)
    fused = fixed(5, 1e6, 5).fit(parts[0]).coef_
    assert fused.any()
    assert (fused == fused[0]).all()


@settings(seeded, max_examples=8)
@given(st.integers(0, 1000), st.integers(5, 90))
def test_a_batch_along_a_path_equals_each_fit_alone(seed, features):
    x, y = arrays(progression(50, features, 3, 3, random_state=seed).cohort)
    rng = np.random.default_rng(seed)
    subsets, candidates = rng.random((2, 50)) < 0.7, rng.uniform(3, 15, (3, 2))
    batch = Solver(Squares(x, y, subsets), 2, 1e-10)
    assert batch.solve(3 * candidates)
    assert batch.solve(candidates)
    for s, c in np.ndindex(2, 2):
        own = subsets[s]
        alone = Solver(Squares(x[own], y[own]), 1, 1e-10)
        alone.solve(candidates[:, [c]] * np.isfinite(y[own]).sum() / np.isfinite(y).sum())
        assert_close(batch.predictions()[:, s, c, own], alone.predictions()[:, 0, 0], 1e-4)


def test_too_long_a_step_is_shortened(parts, monkeypatch):
    expected, usual = fixed().fit(parts[0]).coef_, WorkingSet._largest_eigenvalue
    monkeypatch.setattr(WorkingSet, "_largest_eigenvalue", lambda self: usual(self) / 2)
    assert_close(fixed().fit(parts[0]).coef_, expected)


def test_the_search_s_errors_are_those_of_unseen_people():
    x, y = arrays(progression(120, 8, 1, 3).cohort)
    y, person = standardised(y), np.arange(120) // 2
    folds = search.training_folds(y, person, 3, np.random.default_rng(0))
    assert (folds[:, ::2] == folds[:, 1::2]).all()
    found = search.searched(x, y, folds, search.usual_mixes(1))
    peer = Lasso(found.best[0] / 120)
    misses = [peer.fit(x[f], y[f, 0]).predict(x[~f]) - y[~f, 0] for f in folds]
    assert found.errors.min() == pytest.approx(np.mean(np.concatenate(misses) ** 2), abs=2e-3)
    ridge = Ridge(120 * rivals._RIDGES[20]).fit(x, y[:, 0])
    assert_close(rivals._ridge_path(x, y[:, 0])[:, 20], ridge.coef_)


def test_it_finds_the_planted_features_and_none_in_noise(lasso, truth):
    is_true, is_stable = truth.weights.any(0), lasso.stability_.max(0) >= 0.8
    assert np.corrcoef(lasso.coef_.ravel(), truth.weights.ravel())[0, 1] > 0.95
    assert (is_stable & is_true).sum() >= 5
    assert not (is_stable & ~is_true).any()
    assert Model().fit(progression(150, 60, 3, 0).cohort).stability_.max() < 0.8


def test_fixed_penalties_stay_and_chosen_ones_repeat_the_fit(lasso, parts):
    assert_close(fixed(**lasso.penalties_).fit(parts[0]).coef_, lasso.coef_, 1e-7)
    partly = Model(fusion=7, sparsity=0, halves=0).fit(parts[0]).penalties_
    assert (partly["sparsity"], partly["fusion"]) == (0, pytest.approx(7))
    assert partly["grouping"] > 0


def test_outcomes_set_the_order_of_the_horizons(parts):
    order = ["score_3", "score_1", "score_4"]
    model, (x, y) = fixed(fusion=60, outcomes=order).fit(parts[0]), arrays(parts[0])
    assert model.predict(parts[1]).columns == ["id", *order]
    assert_close(model.coef_, fixed(fusion=60).fit(cohort_of(x, y[:, [2, 0, 3]])).coef_)


def test_units_and_the_order_of_records_change_nothing(lasso, parts):
    train, test = parts
    backwards = Model().fit(train[::-1])
    np.testing.assert_array_equal(backwards.coef_, lasso.coef_)
    np.testing.assert_array_equal(backwards.stability_, lasso.stability_)
    scaled = changed(train, features=lambda x: x * 1024, static_outcomes=lambda y: y / 2**30)
    assert_close(Model(halves=0).fit(scaled).coef_ * 2**40, lasso.coef_)
    assert_close(numbers(lasso.predict(test[7])), numbers(lasso.predict(test))[[7]], 1e-12)


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 40), st.booleans()), max_size=8, unique_by=lambda v: v[0]),
    st.sampled_from([0, 2, 5, 30]),
)
def test_a_target_is_the_nearest_visit_that_no_other_horizon_has(later, window):
    times, horizons = [0, *sorted(time for time, _ in later)], [6, 12, 24]
    measured = {0} | {time for time, is_measured in later if is_measured}
    rows = [[time if time in measured else np.nan, 1] for time in times]
    cohort = pc.Cohort.from_arrays([np.array(rows, float)], ["m", "other"], [times])
    rng = np.random.default_rng(0)
    train = pc.Cohort.from_arrays(rng.normal(size=(9, 4, 2)), ["m", "other"], [[0, *horizons]] * 9)
    model = fixed(marker="m", times=horizons, window=window).fit(train)
    expected = []
    for horizon in horizons:
        own = [
            time
            for time in sorted(measured - {0})
            if abs(time - horizon) <= window
            and min(horizons, key=lambda h, time=time: abs(time - h)) == horizon
        ]
        expected.append(min(own, key=lambda time, h=horizon: abs(time - h), default=None))
    assert list(model.targets(cohort).row(0)[1:]) == expected


def test_visits_categories_and_treatments(from_visits, visits, table):
    assert from_visits.horizons_ == ["score at 6 months", "score at 1y", "score at 2 years"]
    assert from_visits.columns_ == [
        *("score", "$a_b$ <i>", "colour=blue", "colour=red"),
        *("sex=f", "sex=m", "arm=drug", "arm=placebo"),
    ]
    assert from_visits.people_.tolist() == [[146, 146, 117], [4, 4, 33]]
    effects = from_visits.coef_[:, -2] - from_visits.coef_[:, -1]
    assert effects == pytest.approx([1, 2, 4], abs=0.9)
    in_days = visits_of(table.with_columns(pl.col("month") * 365.25 / 12), time_unit="days")
    assert from_visits.targets(in_days).equals(from_visits.targets(visits))


def test_nothing_after_baseline_reaches_a_prediction_or_a_check(table):
    later = pl.col("month") > 0
    spoilt = table.with_columns(
        pl.when(later).then("score").otherwise("$a_b$ <i>").alias("$a_b$ <i>"),
        arm=pl.when(later).then(pl.lit("drug")).otherwise("arm"),
    )
    found = []
    for cohort in map(visits_of, (table, spoilt)):
        train, test = cohort.split(0.4)
        model = fixed(marker="score", times=[12]).fit(train)
        assert model.predict(test).equals(model.predict(test.until(0)))
        found.append(pc.evaluate(model, test, train, replicates=100))
    assert {"baselines", "shifts", "single_inputs", "across_horizons"} <= set(found[0].tables)
    for name, own in found[0].tables.items():
        assert own.equals(found[1].tables[name]), name


def test_where_baseline_is(table, from_visits):
    late = visits_of(table.filter(pl.col("month") > 0))
    assert from_visits.summary(late)["records with no feature measured at baseline"] == 146
    by_age = table.with_columns(pl.col("month") + pl.col("id").rank("dense"))
    model = fixed(marker="score", times=[6, 12, 24], **from_visits.penalties_)
    assert_close(model.fit(visits_of(by_age)).coef_, from_visits.coef_)
    model = fixed(marker="score", times=[16], baseline="8 months").fit(visits_of(table))
    second = table.filter(pl.col("month") < 8).group_by("id", maintain_order=True).last()
    assert_close(model.preparation_.marker_at_baseline(visits_of(table)), second["score"])


def test_sparse_counts_fit_as_dense_ones_do():
    rng = np.random.default_rng(0)
    x = rng.poisson(0.4, (80, 12)).astype(float)
    y = x[:, :2] @ [[1, 2], [1, 0]] + rng.normal(size=(80, 2))
    slices = [sp.csr_array(np.array([row, row[::-1]])) for row in x]
    counts = pc.Cohort.from_arrays(slices, outcomes={"a": y[:, 0], "b": y[:, 1]})
    dense, model = fixed().fit(cohort_of(x, y)), fixed().fit(counts)
    assert_close(numbers(model.predict(counts)), numbers(dense.predict(cohort_of(x, y))))


def test_duplicates_stay_in_one_fold():
    x, y = arrays(progression(40, 30, 2, 0).cohort)
    copies = cohort_of(np.tile(x, (4, 1)), np.tile(y, (4, 1)))
    model = Model(halves=0).fit(copies)
    assert model.examples(copies).people == 40
    assert model.search_["nmse"].min() > 0.9
    with pytest.raises(pc.InputError, match="No feature varies"):
        Model().fit(cohort_of(x[[0] * 40], y))


def test_a_value_fifty_deviations_out(lasso, parts):
    x, y = arrays(parts[0])
    strongest = np.abs(lasso.coef_).sum(0).argmax()
    x[0, strongest], y[1, 0] = 50, 50 * np.nanstd(y[:, 0])
    model = Model(halves=10).fit(cohort_of(x, y))
    assert "pulled in" in model.result_.message
    assert "'score_1' lie far outside" in model.result_.message
    assert_close(model.coef_[-1, strongest], lasso.coef_[-1, strongest], 0.2)
    assert np.abs(numbers(model.predict(cohort_of(x, y))) - 22).max() < 20


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"marker": "score", "times": [6, 60]}, "'score at 5 years' has no targets"),
        ({"marker": "score", "times": [12, 6]}, "each later than the last"),
        ({"marker": "score", "times": [6], "window": [1, 2]}, "window must be"),
        ({"marker": "score", "times": [6], "baseline": -1}, "baseline must be"),
        ({"marker": "scoer", "times": [6]}, "Did you mean 'score'"),
        ({"marker": "colour", "times": [6]}, "numeric score"),
        ({"times": [6]}, "marker"),
        ({"window": 3}, "Drop it"),
        ({}, "a score at each horizon"),
    ],
)
def test_bad_settings_are_refused_before_any_fit(visits, options, words, monkeypatch):
    monkeypatch.setattr(fitting, "Squares", None)
    monkeypatch.setattr(fitting, "searched", None)
    with pytest.raises(pc.InputError, match=words):
        Model(**options).fit(visits)


def test_bad_outcomes_are_refused(parts):
    x, y = arrays(parts[0])
    for last, words in ((np.nan, "'score_4' has no targets"), (3, "the same for everyone")):
        y[:, -1] = last
        with pytest.raises(pc.InputError, match=words):
            Model().fit(cohort_of(x, y))
    with pytest.raises(pc.InputError, match="twice"):
        Model(["score_1", "score_1"]).fit(parts[0])
    with pytest.raises(pc.InputError, match="10 different people"):
        Model(["score_1"]).fit(parts[0][:8])


def test_a_model_file_repeats_the_model_and_holds_no_patient(from_visits, visits, table, tmp_path):
    from_visits.save(tmp_path / "m.pcm")
    loaded = pc.load(tmp_path / "m.pcm")
    assert loaded.predict(visits).equals(from_visits.predict(visits))
    assert loaded.coefficients().equals(from_visits.coefficients())
    assert loaded.targets(visits).equals(from_visits.targets(visits))
    assert set(vars(loaded)) == set(vars(from_visits))
    stored = load_file(tmp_path / "m.pcm")
    manifest = json.dumps(json.loads(stored.pop("manifest").tobytes()))
    assert "patient-" not in manifest
    assert "secret" not in manifest
    everything = np.concatenate([array.ravel() for array in stored.values()])
    assert not np.isin(table["score"].to_numpy(), everything).any()


def test_nmse_and_weighted_r_follow_their_definitions(lasso, parts):
    train, test = parts
    pairs = [
        (y[y == y], p[y == y])
        for y, p in zip(numbers(test.outcomes).T, numbers(lasso.predict(test)).T, strict=True)
    ]
    count = sum(len(y) for y, _ in pairs)
    expected = {
        "nmse": sum(((y - p) ** 2).sum() / y.var() for y, p in pairs) / count,
        "weighted_r": sum(len(y) * np.corrcoef(y, p)[0, 1] for y, p in pairs) / count,
    }
    found = pc.evaluate(lasso, test, train, replicates=200).table("across_horizons")
    for metric, value in expected.items():
        own, *others = found.filter(metric=metric).to_dicts()
        assert own["lower"] < own["estimate"] == pytest.approx(value)
        assert [line["predictor"] for line in others] == ["separate lassos", "ridge"]
        for line in others:
            assert line["difference"] == pytest.approx(value - line["estimate"])
            assert abs(line["difference"]) < 0.1
    empty = pc.evaluate(fixed(1e9).fit(train), test, replicates=100).table("across_horizons")
    assert empty["estimate"].to_list() == [pytest.approx(1.01, abs=0.01), 0]


def test_cross_validation_and_the_report(from_visits, visits, tmp_path):
    evaluation = pc.cross_validate(from_visits, visits, 2, replicates=100, baselines=False)
    (line,) = evaluation.table("across_horizons").filter(metric="nmse").to_dicts()
    assert (line["people"], line["with_no_target"]) == (146, 4)
    pc.report(from_visits, visits, tmp_path / "r.html", evaluation=evaluation)
    page = (tmp_path / "r.html").read_text("utf-8")
    for words in ("those still seen", "from nothing later", "$a_b$ &lt;i&gt;", "&lt;11"):
        assert words in page
    for words in ("patient-", "secret", ">146<"):
        assert words not in page


def test_the_command_line(table, run):
    table.write_csv("all.csv")
    table.filter(month=0).write_csv("new.csv")
    flags = "--id id --time month --features score --marker score --times 6,12 --halves 4 --test 0"
    assert "Stability" in run(f"fit lasso all.csv {flags} --out m.pcm").out
    assert run("predict m.pcm new.csv").out.startswith("id,score at 6,score at 12\n")
    assert "nMSE of carrying baseline forward" in run("evaluate m.pcm all.csv").out


def test_the_targets_of_real_visits(real_data):
    frame = pl.read_csv(real_data / "cohorts" / "pbcseq.csv", infer_schema_length=None)
    cohort = pc.Cohort.from_wide(frame, "id", "day", ["bili", "albumin"], time_unit="days")
    model = fixed(marker="bili", times=["6 months", "1 year"]).fit(cohort)
    away = (pl.col("day") - 365.25).abs()
    near = frame.filter(away <= 365.25 / 4).sort(away).unique("id", keep="first").sort("id")
    found = model.targets(cohort).drop_nulls("bili at 1 year").sort(pl.col("id").cast(int))
    assert_close(found["bili at 1 year"], near["bili"])


def test_a_horizon_beyond_follow_up_is_refused():
    visits = list(np.random.default_rng(0).normal(size=(40, 3, 2)))
    cohort = pc.Cohort.from_arrays(visits, ["m", "x"], times=[[0, 6, 12]] * 40)
    with pytest.raises(pc.InputError, match="nearest to 20 are typically at 12"):
        pc.FusedSparseGroupLasso(marker="m", times=[20]).fit(cohort)
