import json
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from polars.testing import assert_frame_equal
from safetensors.numpy import load_file
from scipy import stats
from scipy.interpolate import CubicSpline
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

import phenocourse as pc
from phenocourse.reporting.plots.pseudotime import pseudotime_tree, pseudotime_trend
from phenocourse.simulate.paths import paths
from phenocourse.staging.pseudotime import consensus
from phenocourse.staging.pseudotime.batches import compute_batch_metric
from phenocourse.staging.pseudotime.changes import spline_tests
from phenocourse.staging.pseudotime.curve import Places
from phenocourse.staging.pseudotime.principal import smooth_tree
from phenocourse.staging.pseudotime.tree import Tree

METHODS = pytest.mark.parametrize("method", ["principal", "monocle"])
SEEDS = st.integers(0, 10**6)


def cohort_of(values):
    return pc.Cohort.from_arrays(list(values[:, None]))


def values_of(truth):
    return np.vstack(truth.cohort.to_arrays())


def fitted(cohort, root=None, **options):
    return pc.Pseudotime(root, **{"refits": 0, "test_features": False} | options).fit(cohort)


def order(values, root=None, **options):
    cohort = cohort_of(values)
    return fitted(cohort, root, **options).predict(cohort)["pseudotime"].to_numpy()


def spearman(one, other):
    return stats.spearmanr(one, other).statistic


@pytest.fixture(scope="module")
def fork():
    return paths("fork", 400, 20, noise=0.3, unrelated=20)


@pytest.fixture(scope="module")
def path(fork):
    return pc.Pseudotime("phase=early", refits=5).fit(fork.cohort)


@given(SEEDS, st.integers(2, 60), st.integers(1, 4))
def test_the_tree_s_weight_and_diameter_are_scipy_s(seed, count, width):
    points = np.random.default_rng(seed).normal(size=(count, width))
    theirs = csgraph.minimum_spanning_tree(cdist(points, points))
    # Duplicates join at no cost, where SciPy would take them to be unconnected.
    tree = Tree.spanning(np.vstack([points, points[:3]]))
    lengths = [length for length, _ in tree.paths()]
    assert tree.lengths.sum() == pytest.approx(theirs.sum())
    assert sum(lengths) == pytest.approx(theirs.sum())
    distances = csgraph.shortest_path(theirs, directed=False)
    assert lengths[0] == pytest.approx(distances.max())
    np.testing.assert_allclose(tree.compute_node_distances()[:count, :count], distances, atol=1e-9)


@METHODS
def test_points_along_a_line_recover_their_distances(method):
    distance = np.sort(np.random.default_rng(0).uniform(0, 10, 120))
    found = order(distance[:, None] * [1, -2, 0.5] + 3, root=0, method=method)
    assert np.corrcoef(found, distance)[0, 1] > 0.9999
    assert found.argmin() == 0


@METHODS
def test_a_noiseless_y_gives_three_states(method):
    step = np.linspace(0.02, 1, 50)[:, None]
    cohort = cohort_of(np.vstack([step[::-1] * [-1, 0], step * [0.5, 0.8], step * [0.5, -0.8]]))
    model = fitted(cohort, 0, method=method)
    assert model.branches()["parent"].to_list() == [None, 1, 1]
    assert adjusted_rand_score(np.arange(150) // 50, model.predict(cohort)["branch"]) > 0.85
    assert fitted(cohort, 0, method=method, ends=1).predict(cohort)["branch"].max() == 1


@METHODS
def test_rotation_and_row_order_change_nothing(fork, method):
    values, root = values_of(fork), int(fork.time.argmin())
    plain = {"method": method, "standardise": False}
    turned = values @ stats.ortho_group.rvs(values.shape[1], random_state=0)
    np.testing.assert_allclose(
        order(turned, root, **plain), order(values, root, **plain), atol=1e-4
    )
    # The ids are positions here, so they change too.
    backwards = order(values[::-1], len(values) - 1 - root, method=method)
    np.testing.assert_allclose(backwards[::-1], order(values, root, method=method), atol=1e-4)


@pytest.mark.parametrize("shape", ["line", "arc", "spiral", "waves", "three-way"])
def test_new_samples_are_placed_on_simulated_shapes(shape):
    truth = paths(shape, 600, 10, noise=0.2, random_state=7)
    model = fitted(truth.cohort[:400], truth.cohort.ids[truth.time[:400].argsort()[10]])
    found = model.predict(truth.cohort[400:])
    assert spearman(found["pseudotime"], truth.time[400:]) > 0.97
    assert adjusted_rand_score(found["branch"], truth.branch[400:]) > 0.7


def test_a_root_in_the_middle_starts_two_branches():
    truth = paths("line", 300, 20, noise=0.3)
    found = order(values_of(truth), int(np.abs(truth.time - 0.5).argmin()))
    assert spearman(found, np.abs(truth.time - 0.5)) > 0.9


def test_the_root_shows_the_way_through_stronger_nuisance():
    truth = paths("line", 300, 100, noise=1, nuisance=3, random_state=7)
    led, blind = (fitted(truth.cohort, "phase=early", follow_root=on) for on in (True, False))
    assert "early by construction" in led.result_.message
    assert spearman(led.predict(truth.cohort)["pseudotime"], truth.time) > 0.7
    assert spearman(blind.predict(truth.cohort)["pseudotime"], truth.time) < 0.5


def compute_first_component(values):
    return np.linalg.svd(stats.zscore(values), full_matrices=False)[0][:, 0]


NOISY_COURSES = {
    "heavy tails": {"noise": 4, "heavy_tails": True},
    "dropout": {"noise": 2, "dropout": 0.3, "size_factor": 0.6},
    "batches": {"noise": 1.5, "batch_effect": 0.7},
    "everything": {"noise": 2.5, "heavy_tails": True, "dropout": 0.25, "size_factor": 0.8},
}


@pytest.mark.parametrize("kind", NOISY_COURSES)
def test_a_noisy_straight_course_has_one_branch_and_matches_the_first_component(kind):
    truth = paths("line", 480, 45, time_points=8, random_state=11, **NOISY_COURSES[kind])
    baseline = abs(spearman(compute_first_component(values_of(truth)), truth.time))
    for root in ("phase=early", None):
        model = fitted(truth.cohort, root)
        correlation = spearman(model.predict(truth.cohort)["pseudotime"], truth.time)
        assert (correlation if root else abs(correlation)) > baseline - 0.03
        assert len(model.branches()) == 1


@pytest.mark.parametrize("shape", ["line", "fork"])
def test_the_order_and_the_discoveries_depend_on_neither_seed_nor_row_order(shape):
    truth = paths(shape, 450, 45, time_points=8, noise=1.5, dropout=0.2, random_state=11)
    cohort, permutation = cohort_of(values_of(truth)), np.random.default_rng(0).permutation(450)
    first, second = (
        fitted(
            cohort_of(values_of(truth)[rows]),
            np.flatnonzero(truth.time[rows] == 0).tolist(),
            test_features=shape == "line",
            random_state=seed,
        )
        for seed, rows in enumerate([np.arange(450), permutation])
    )
    assert_frame_equal(first.predict(cohort), second.predict(cohort), abs_tol=1e-4)
    if shape == "line":
        assert_frame_equal(first.changing_features(), second.changing_features(), abs_tol=1e-4)


def test_the_order_survives_the_removal_of_a_fifth_of_the_records():
    truth = paths("waves", 500, 45, time_points=8, **NOISY_COURSES["dropout"])
    orders = [
        fitted(truth.cohort[np.arange(500) % 5 != fold], "phase=early").predict(truth.cohort)
        for fold in range(3)
    ]
    assert np.min(stats.spearmanr([each["pseudotime"] for each in orders], axis=1)[0]) > 0.95


@settings(max_examples=10, derandomize=True)
@given(SEEDS, st.integers(2, 6), st.sampled_from([3, 5, 100]))
def test_an_elliptical_cloud_gives_no_tree(seed, dimensions, degrees_of_freedom):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(300, dimensions)) * rng.uniform(0.3, 1, dimensions)
    points /= np.sqrt(rng.chisquare(degrees_of_freedom, (300, 1)))
    assert consensus.fit_consensus_tree(points, np.arange(300), None, None, 8) is None


def test_a_bent_course_in_two_batches_is_not_folded():
    truth = paths("waves", 400, 45, noise=1, batch_effect=0.7, random_state=11)
    assert abs(spearman(order(values_of(truth)), truth.time)) > 0.95


def test_stages_and_continuous_factors_are_not_batches():
    rng = np.random.default_rng(0)
    points, sign = rng.normal(size=(300, 3)) * [5, 0.5, 0.5], rng.choice([-1, 1], (300, 1))
    for shift, expected_scale in [(0, 1), (3, 0), (20, 1)]:
        metric = compute_batch_metric(points + sign * [0, shift, 0])
        np.testing.assert_allclose(metric.diagonal(), [1, expected_scale, 1], atol=0.1)


def test_a_transient_response_does_not_reorder_a_noisy_course():
    rng, time = np.random.default_rng(3), np.repeat(np.arange(8), 60)
    signals = np.c_[time + rng.normal(0, 1.7, 480), time == 1, np.isin(time, [3, 4])]
    values = stats.zscore(signals) * [1, 0.6, 0.4] @ rng.normal(size=(3, 45))
    values += rng.standard_t(4, values.shape)
    baseline = abs(spearman(compute_first_component(values), time))
    assert spearman(order(values, list(range(60))), time) > baseline - 0.03


def test_a_weak_root_group_orients_a_skewed_course():
    rng = np.random.default_rng(0)
    time = -rng.lognormal(0, 0.7, 400)
    values = np.outer(time, np.ones(10)) + rng.normal(0, 0.3, (400, 10))
    roots = np.argsort(time)[60:140].tolist()
    assert spearman(order(values, roots, ends=1), time) > 0.9


def test_importance_favours_the_features_that_follow_the_path(path):
    weights = dict(path.inputs().select("input", "importance").rows())
    marker, unrelated = (
        [weight for name, weight in weights.items() if name.startswith(prefix)]
        for prefix in ("marker", "unrelated")
    )
    assert min(marker) > max(unrelated)


def test_shifted_inputs_are_refused_unless_allowed(fork, path):
    shifted = pc.Cohort.from_arrays(list(values_of(fork)[:, None] + 100), fork.cohort.features)
    plot = partial(pseudotime_tree, path, ax=Figure().subplots())
    for method in (path.predict, path.predict_over_time, path.trends, plot):
        with pytest.raises(pc.InputError, match="allow_shift"):
            method(shifted)
    assert len(path.predict(shifted, allow_shift=True)) == len(shifted)


def test_smoothing_converges_only_at_a_fixed_point(fork, monkeypatch):
    points = np.random.default_rng(0).normal(size=(300, 2))
    initial = Tree(np.linspace([-0.1, 0], [0.1, 0], 8), np.c_[:7, 1:8])
    assert not smooth_tree(initial, points, 1, max_iterations=2).converged
    result = smooth_tree(initial, points, 1, max_iterations=500)
    assert result.converged
    np.testing.assert_allclose(smooth_tree(result.tree, points, 1, 9).tree.nodes, result.tree.nodes)
    monkeypatch.setattr(consensus, "_MAX_ITERATIONS", 1)
    status = fitted(fork.cohort, "phase=early").result_
    assert status.status == "doubtful"
    assert "iteration limit" in status.message


AWKWARD = {
    "gaps": lambda x, rng: np.where(rng.random(x.shape) < 0.5, np.nan, x),
    "units": lambda x, rng: x * 10 ** rng.uniform(-6, 6, x.shape[1]),
    "abundances": lambda x, rng: np.exp(2 * x + 4),
    "constants": lambda x, rng: np.c_[x, 0.1 + 0 * x, np.nan * x],
    "duplicates": lambda x, rng: np.tile(x, (3, 1)),
    "z of 50": lambda x, rng: np.where(rng.random(x.shape) < 0.002, 50, x),
    "wild sample": lambda x, rng: np.vstack([x, 1e30 + 0 * x[0]]),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_values_keep_the_order(fork, kind):
    found = order(AWKWARD[kind](values_of(fork), np.random.default_rng(0)), fork.time.argmin())
    assert np.isfinite(found).all()
    assert spearman(found[:400], fork.time) > 0.93


def test_a_wild_root_is_pointed_out(caplog):
    values = values_of(paths("line", 100, 3))
    order(values, 0)
    assert not caplog.text
    values[0, 1] = 50
    order(values, 0, standardise=True)
    assert "wrong place" in caplog.text


def test_a_fork_in_two_columns_is_not_drowned_by_standardising_the_rest():
    truth = paths("fork", 300, 4, noise=0.05, unrelated=60)
    assert spearman(order(values_of(truth), truth.time.argmin()), truth.time) > 0.98


def test_sparse_counts_give_what_dense_ones_do():
    truth = paths("waves", 200, 60, counts=True)
    values, root = values_of(truth), truth.time.argmin()
    cohort = pc.Cohort.from_arrays([sp.csr_array(row) for row in values[:, None]])
    model = fitted(cohort, root)
    np.testing.assert_allclose(model.predict(cohort)["pseudotime"], order(values, root), atol=1e-5)
    assert spearman(order(values, root), truth.time) > 0.9
    assert len(model.trends(cohort))


@settings(max_examples=20)
@given(SEEDS, st.integers(8, 40), st.integers(1, 5), st.sampled_from(["principal", "monocle"]))
def test_small_tables_of_ties_and_gaps_give_an_answer_or_an_input_error(seed, count, width, method):
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 1, 50, np.nan], (count, width), p=rng.dirichlet([1] * 4))
    try:
        found = order(values, method=method, refits=2, test_features=True)
    except pc.InputError:
        return
    assert np.isnan(found[np.isnan(values).all(1)]).all()
    found = found[~np.isnan(values).any(1)]
    assert ((found >= 0) & (found <= 1)).all()


def test_bad_input_is_named(fork, path):
    values = values_of(fork)
    for call, words in [
        (lambda: fitted(fork.cohort[:9]), "at least 10 people"),
        (lambda: order(np.tile(values[0], (50, 1))), "duplicate samples"),
        (lambda: fitted(fork.cohort, "nobody"), "no record's id"),
        (lambda: fitted(fork.cohort, []), "names no record"),
        (lambda: order(np.vstack([np.nan * values[0], values]), 0), "root has no measured"),
        (lambda: path.trends(fork.cohort, "marker1"), "Did you mean 'marker_1'"),
        (lambda: fitted(fork.cohort).changing_features(), "test_features=True"),
    ]:
        with pytest.raises(pc.InputError, match=words):
            call()


def test_a_row_is_placed_by_its_own_record_s_past_alone(fork, path):
    visits = values_of(fork)[np.argsort(fork.time)[[10, 200, 390]]]
    gap = np.full((1, visits.shape[1]), np.nan)
    slices = [np.vstack([gap, visits, gap]), visits[:2], gap]
    cohort = pc.Cohort.from_arrays(slices, fork.cohort.features)
    rows, last = (f(cohort)["pseudotime"].to_list() for f in (path.predict_over_time, path.predict))
    assert rows[0] is None
    assert rows[1] < rows[2] < rows[3]
    assert rows[4:7] == pytest.approx([rows[3], rows[1], rows[2]])
    assert last == pytest.approx([rows[3], rows[2], None])
    assert path.predict(cohort[2])["branch"].to_list() == [None]


def test_the_spline_test_is_the_f_test_of_ranks():
    rng = np.random.default_rng(0)
    time = rng.random(80)
    values = np.sin(4 * time)[:, None] + rng.normal(0, 2, (80, 2))
    values[:15, 1] = np.nan
    found = spline_tests(values, Places(time, np.ones(80, int), time))
    basis = CubicSpline(np.linspace(0, 1, 4), np.eye(4), bc_type="natural")(
        stats.rankdata(time) / 80
    )
    for column, (_, _, p_value) in zip(values.T, found, strict=True):
        ranks = stats.rankdata(column[column == column])
        (left,), spare = np.linalg.lstsq(basis[column == column], ranks)[1], len(ranks) - 4
        ratio = (ranks.var() * len(ranks) - left) / 3 / (left / spare)
        assert p_value == pytest.approx(stats.f.sf(ratio, 3, spare))


def test_pure_noise_gives_uniform_p_values_and_a_doubt():
    cohorts = [paths("noise", 100, 40, random_state=seed).cohort for seed in range(15)]
    tests = [fitted(c, "phase=early", test_features=True).changing_features() for c in cohorts]
    assert stats.kstest(pl.concat(tests)["p_value"], "uniform").pvalue > 0.01
    assert sum(own["changes"].any() for own in tests) <= 1
    model = pc.Pseudotime(refits=5).fit(cohorts[0])
    assert model.result_.status == "doubtful"
    assert "unstable" in model.result_.message
    assert pc.hold_out(model, cohorts[0], 0.4).lines("pseudotime")[-1]["value"] < 0.02


def test_a_true_path_is_stable_and_its_features_are_found(fork, path):
    changing = path.changing_features().filter("changes")
    assert changing["feature"].str.starts_with("marker").sum() >= 19
    assert changing["feature"].str.starts_with("unrelated").sum() <= 2
    assert path.stability()["order"].min() > 0.9
    values = dict(zip(fork.cohort.features, values_of(fork).T, strict=True))
    for name, correlation in changing.select("feature", "correlation").rows():
        assert correlation == pytest.approx(spearman(values[name], fork.time), abs=0.1)


def test_repeat_visits_are_no_evidence_of_change():
    rng = np.random.default_rng(0)
    visits = rng.normal(size=(60, 1, 30)) + rng.normal(0, 0.05, (60, 10, 30))
    model = fitted(pc.Cohort.from_arrays(list(visits)), test_features=True)
    assert model.changing_features()["p_value"].median() > 0.2


@METHODS
def test_the_file_holds_the_curve_and_no_one_s_point_or_id(fork, method, tmp_path):
    (shard,) = fork.cohort.shards
    ids = np.array([f"patient-{id}" for id in shard.ids], object)
    cohort = replace(fork.cohort, shards=(replace(shard, ids=ids, persons=ids),))
    model = fitted(cohort, ids[fork.time.argmin()], method=method)
    model.save(tmp_path / "m.pcm")
    loaded = pc.load(tmp_path / "m.pcm")
    assert loaded.predict(cohort).equals(model.predict(cohort))
    assert "patient-" not in json.dumps(
        json.loads(load_file(tmp_path / "m.pcm")["manifest"].tobytes())
    )
    points = loaded.ordering_.space.points(loaded.preparation_.columns.scale(shard.features))
    assert cdist(points, loaded.ordering_.curve.nodes).min() > 1e-4
    # Its copies need a root, though it has forgotten its own.
    assert pc.cross_validate(loaded, cohort, 3).lines("pseudotime")[0]["value"] > 0.7


def test_the_evaluation_s_correlation_is_spearman_s(fork):
    train, test = fork.cohort.split(0.3, random_state=0)
    model = fitted(train, "phase=early")
    line, hidden = pc.evaluate(model, test).lines("pseudotime")
    expected = spearman(model.predict(test)["pseudotime"], test.groups["true_time"])
    assert line["value_lower"] < line["value"] == pytest.approx(expected) != line["value_upper"]
    assert 0 < hidden["value"] < 1


def test_the_evaluation_s_baseline_is_the_first_component_of_the_training_data():
    train, test = paths("arc", 400, 10).cohort.split(0.3, random_state=0)
    train_values, test_values = (np.vstack(part.to_arrays()) for part in (train, test))
    axis = np.linalg.svd(train_values - train_values.mean(0))[2][0]
    axis *= np.sign(spearman(train_values @ axis, train.groups["true_time"]))
    evaluation = pc.evaluate(fitted(train, "phase=early", standardise=False), test)
    line = evaluation.lines("pseudotime")[0]
    expected = spearman(test_values @ axis, test.groups["true_time"])
    assert line["first_component"] == pytest.approx(expected, abs=2e-3)
    assert 0 < line["difference_lower"] < line["difference"]
    assert line["difference"] == pytest.approx(line["value"] - line["first_component"])
    assert "first principal component" in str(evaluation)


def test_a_correlation_that_the_root_alone_makes_is_shown_up():
    rng, hours = np.random.default_rng(0), np.arange(200) % 4
    values = rng.normal(size=(200, 1, 20)) + 3 * (hours == 0)[:, None, None]
    cohort = pc.Cohort.from_arrays(list(values), groups={"hours": hours})
    whole, later, _ = pc.evaluate(fitted(cohort, "hours=0"), cohort).lines("pseudotime")
    assert whole["value"] > 0.5
    assert later["variable"] == "hours, without the root"
    assert later["value_lower"] < 0 < later["value_upper"]


def test_the_figures_draw_the_branches_and_the_means(fork, path):
    assert len(pseudotime_tree(path, fork.cohort, ax=Figure().subplots()).lines) == 4
    trends = path.trends(fork.cohort, "marker_1")
    total = (trends["mean"] * trends["people"]).sum()
    assert total == pytest.approx(values_of(fork)[:, 0].sum(), abs=1e-3)
    drawn = pseudotime_trend(trends, "marker_1", ax=Figure().subplots()).lines
    assert np.concatenate([line.get_ydata() for line in drawn]).tolist() == trends["mean"].to_list()


def test_the_commands(fork, run, tmp_path):
    table = fork.cohort.to_wide().drop("time").join(fork.cohort.groups, "id")
    table.rename({"marker_1": "<b>$x$"}).write_csv(tmp_path / "cells.csv")
    fit = "fit pseudotime cells.csv --id id --group phase --group true_time --root phase=early"
    assert "Pseudotime and true_time" in run(f"{fit} --refits 2 --out m.pcm").out
    assert "<b>$x$" in run("describe m.pcm").out
    assert run("predict m.pcm cells.csv").out.startswith("id,pseudotime,branch\n")
    run("report m.pcm cells.csv --out page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "Features along the path" in page
    assert "<b>$x$" not in page


@pytest.mark.parametrize(
    ("name", "file", "clock", "scanpy"),
    [("hsmm", "expression.csv.gz", "Hours", 0.47), ("guo2010", "expression.csv", "obstime", 0.76)],
)
def test_real_cells_are_ordered_better_than_by_diffusion(real_data, name, file, clock, scanpy):
    cells = pl.read_csv(real_data / name / "cells.csv").select("cell", clock)
    table = pl.read_csv(real_data / name / file, infer_schema_length=None)
    cohort = pc.Cohort.from_wide(table, "cell", records=cells, groups=[clock])
    found = fitted(cohort, f"{clock}=0").predict(cohort)
    assert spearman(found["pseudotime"], cohort.groups[clock]) > scanpy
    other = fitted(cohort[::-1], f"{clock}=0", random_state=1).predict(cohort)
    assert_frame_equal(other, found, abs_tol=1e-3)
    if name == "guo2010":
        assert spearman(found["pseudotime"], cohort.groups[clock]) > 0.94


@pytest.mark.parametrize("features", [10, 50])
def test_copies_of_noise_give_no_discoveries(features):
    values = np.random.default_rng(0).normal(size=(60, 1, features)).repeat(4, axis=0)
    model = pc.Pseudotime(refits=0).fit(pc.Cohort.from_arrays(list(values)))
    assert not model.changing_features()["changes"].any()
