import subprocess
import sys
import warnings

import numpy as np
import pytest
import scipy.sparse as sp
from helpers import assert_close, changed, fit_of, modelled
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy.interpolate import BSpline
from sklearn.metrics import roc_auc_score

import phenocourse as pc
from phenocourse.simulate import factor_match, matched_cosines, tensor
from phenocourse.tensor.parafac2.settings import PRESETS

quiet = pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")


def factors(cohort, rank=4, **options):
    return pc.Parafac2(rank, **options).fit(cohort).factors(cohort)


@pytest.mark.parametrize("data", [{}, {"missing": 0.3}, {"records": 700, "features": 300}])
def test_exact_factors_are_recovered_in_new_records_and_in_the_gaps(data):
    sim = tensor(**{"records": 90, "noise": 0} | data)
    model = pc.Parafac2(4).fit(sim.cohort[20:])
    U, S, _ = found = model.factors(sim.cohort)
    assert factor_match(sim.factors, found) > 0.9999
    assert fit_of(sim.clean[:20], model.reconstruct(sim.cohort[:20]).to_arrays()) > 1 - 1e-6
    assert_close([u.T @ u for u in U], [model.phi_] * len(U), 1e-7)
    assert_close(model.transform(sim.cohort), S, 1e-9)
    assert_close(model.transform(sim.cohort[7]), S[[7]], 1e-5)


def test_the_fit_is_that_of_long_plain_als_and_under_the_svd_s():
    X = tensor(25, 10, 3, noise=0.5).cohort.to_arrays()
    _, sizes, right = np.linalg.svd(np.vstack(X), full_matrices=False)
    H, V, W = np.eye(3), right[:3].T, np.ones((25, 3))
    for _ in range(400):
        parts = [
            np.linalg.svd(x @ V * w @ H.T, full_matrices=False) for x, w in zip(X, W, strict=True)
        ]
        Q = [left @ right for left, _, right in parts]
        Y = np.array([q.T @ x for q, x in zip(Q, X, strict=True)])
        H = np.einsum("kij,jr,kr->ir", Y, V, W) @ np.linalg.inv(V.T @ V * (W.T @ W))
        V = np.einsum("kij,ir,kr->jr", Y, H, W) @ np.linalg.inv(H.T @ H * (W.T @ W))
        W = np.einsum("ir,kij,jr->kr", H, Y, V) @ np.linalg.inv(H.T @ H * (V.T @ V))
    model = pc.Parafac2(3).fit(cohort := pc.Cohort.from_arrays(X))
    ours = fit_of(X, modelled(model.factors(cohort)))
    assert ours == pytest.approx(fit_of(X, modelled(([q @ H for q in Q], W, V))), abs=2e-5)
    assert ours == pytest.approx(1 - model.result_.losses[-1], abs=1e-5)
    assert ours < (sizes[:3] ** 2).sum() / (sizes**2).sum()


def test_order_sign_and_scale_are_canonical():
    cohort = tensor(80, noise=0.05).cohort
    U, S, V = factors(cohort, tolerance=1e-8)
    assert_close(np.linalg.norm(V, axis=0), 1)
    assert_close(np.linalg.norm(U[0], axis=0), 1)
    assert S.min() >= 0 and (V**3).sum(0).min() > 0 and np.diff((S * S).sum(0)).max() < 0
    for scale in (1e-30, -1, 1e30):
        other = factors(
            changed(cohort, features=lambda x, by=scale: x * by), random_state=3, tolerance=1e-8
        )
        assert_close(other[2], V, 1e-3)
        assert_close(other[1] / abs(scale), S, 2e-3)


def test_records_shorter_than_the_rank_are_fitted_without_bias():
    sim = tensor(150, rows=(1, 10), noise=0)
    model = pc.Parafac2(4).fit(sim.cohort)
    rebuilt = model.reconstruct(sim.cohort).to_arrays()
    short = np.flatnonzero(sim.cohort.lengths < 4)
    assert 1 in sim.cohort.lengths
    assert fit_of([sim.clean[k] for k in short], [rebuilt[k] for k in short]) > 0.999
    assert np.abs(model.components_.T @ sim.factors[2]).max(0).min() > 0.9999


def test_strengths_get_signs_only_if_the_data_needs_them():
    sim, rng = tensor(80, rank=3, noise=0.01), np.random.default_rng(0)
    U, S, V = sim.factors
    alike = np.linalg.cholesky(np.full((3, 3), 0.95) + 0.05 * np.eye(3)).T
    U = [np.linalg.qr(u)[0] @ alike for u in U]
    cohort = pc.Cohort.from_arrays(X := modelled((U, S * rng.choice([-1, 1], S.shape), V)))
    assert not pc.Parafac2(3).fit(sim.cohort).signed_
    with warnings.catch_warnings(action="ignore"):
        free, bound = (pc.Parafac2(3, signed=signed).fit(cohort) for signed in (None, False))
    assert free.signed_ and bound.transform(cohort).min() >= 0
    assert (
        fit_of(X, modelled(free.factors(cohort)))
        > fit_of(X, modelled(bound.factors(cohort))) + 0.005
    )


@pytest.mark.parametrize("preset", ["spartan", "aoadmm"])
def test_non_negative_factors(preset):
    sim = tensor(100, kind="non-negative")
    model = pc.Parafac2(4, preset=preset).fit(sim.cohort)
    U, S, V = found = model.factors(sim.cohort)
    assert factor_match(sim.factors, found) > 0.99
    assert min(S.min(), V.min()) >= 0
    assert (np.vstack(U).min() >= 0) == (preset == "aoadmm")
    assert_close([u.T @ u for u in U], [model.phi_] * len(U), 1e-3)
    X = sim.cohort.to_arrays()
    assert fit_of(X, modelled(found)) > fit_of(X, modelled(factors(sim.cohort))) - 1e-3


@pytest.mark.parametrize(
    "options", [{"sparsity": 0.01, "non_negative": True}, {"sparsity": 0.01}, {"threshold": 0.02}]
)
def test_sparse_phenotypes_find_the_planted_zeros(options):
    sim = tensor(100, kind="non-negative", noise=0.05)
    _, _, V = factors(sim.cohort, **options)
    truth = sim.factors[2][:, (V.T @ sim.factors[2]).argmax(1)]
    assert (V[truth == 0] == 0).all()
    assert (V[truth > 0.1] > 0).all()


def smooth_tensor(rng, records=40):
    times = [np.sort(rng.uniform(0, 1, rng.integers(25, 40))) for _ in range(records)]
    V = rng.random((12, 3)) ** 2
    U = [np.linalg.qr(np.sin(np.outer(t, [2, 4, 6]) + rng.uniform(0, 6, 3)))[0] for t in times]
    return modelled((U, rng.uniform(1, 3, (records, 3)), V)), times


@quiet
@pytest.mark.parametrize("options", [{"splines": 7}, {"smoothness": 2}])
def test_smoothing_uses_real_time_in_any_unit_and_removes_noise(options):
    rng = np.random.default_rng(0)
    clean, times = smooth_tensor(rng)
    X = [x + rng.normal(0, 0.15, x.shape) for x in clean]

    def fitted(times, **options):
        return modelled(factors(pc.Cohort.from_arrays(X, times=times), 3, **options))

    smooth = fitted(times, **options)
    assert 1 - fit_of(clean, smooth) < 0.7 * (1 - fit_of(clean, fitted(times)))
    assert fit_of(clean, smooth) > fit_of(clean, fitted(None, **options))
    assert fit_of(smooth, fitted([5 + 3600 * t for t in times], **options)) > 1 - 1e-5


@quiet
def test_copa_s_trajectories_lie_in_the_span_of_their_splines():
    X, times = smooth_tensor(np.random.default_rng(1), 10)
    X[0][:] = 0
    U, _, _ = factors(pc.Cohort.from_arrays(X, times=times), 3, preset="copa")
    for u, t in zip(U, times, strict=True):
        knots = np.r_[[t[0]] * 3, np.quantile(t, np.linspace(0, 1, 5)), [t[-1]] * 3]
        basis = BSpline.design_matrix(t, knots, 3).toarray()
        assert_close(basis @ np.linalg.lstsq(basis, u)[0], u)


@quiet
@pytest.mark.parametrize("data", [{}, {"missing": 0.2}])
def test_the_robust_fit_recovers_what_gross_errors_hide_from_the_plain_one(data):
    sim = tensor(100, corrupted=0.05, **data)
    assert factor_match(sim.factors, factors(sim.cohort, preset="repair")) > 0.98
    assert factor_match(sim.factors, factors(sim.cohort, smoothness=0)) < 0.6


@quiet
def test_gross_counts_in_sparse_data():
    sim, rng = tensor(100, kind="counts", density=1), np.random.default_rng(0)
    X = [x + sp.csr_array(200 * (rng.random(x.shape) < 0.003)) for x in sim.cohort.to_arrays()]
    plain, robust = (factors(pc.Cohort.from_arrays(X), robust=robust) for robust in (False, True))
    assert fit_of(sim.clean, modelled(robust)) > 0.85
    assert fit_of(sim.clean, modelled(plain)) < 0


@quiet
def test_penalties_shrink_what_they_name():
    cohort = tensor(60, noise=0.3).cohort
    assert_close(factors(cohort, 1, ridge=0.25)[1], factors(cohort, 1)[1] / 1.25, 1e-2)
    plain, low = factors(cohort), factors(cohort, low_rank=0.3)
    assert all(
        np.linalg.norm(a, "nuc") < np.linalg.norm(b, "nuc")
        for a, b in zip(low[1:], plain[1:], strict=True)
    )


def test_poisson_rates_beat_least_squares_sparse_or_dense():
    sim = tensor(120, kind="counts", density=0.5)
    found = factors(sim.cohort, loss="poisson")
    dense = factors(
        pc.Cohort.from_arrays([x.toarray() for x in sim.cohort.to_arrays()]), loss="poisson"
    )
    assert matched_cosines(sim.factors[2], found[2]).min() > 0.99
    assert fit_of(sim.clean, modelled(found)) > fit_of(sim.clean, modelled(factors(sim.cohort)))
    assert fit_of(modelled(found), modelled(dense)) > 0.999


def test_hidden_ones_outrank_true_zeros_and_the_prior_counts_them_in():
    sim, rng = tensor(120, 40, kind="counts", density=0.25), np.random.default_rng(0)
    truth = sp.vstack(sim.cohort.to_arrays()).toarray() > 0
    recorded = truth & (rng.random(truth.shape) < 0.7)
    cohort = changed(sim.cohort, features=lambda _: sp.csr_array(recorded * 1.0))
    model = pc.Parafac2(
        4, preset="logpar", ridge=0, prior=truth[~recorded].mean(), max_iterations=60
    )
    with warnings.catch_warnings(action="ignore", category=pc.ConvergenceWarning):
        chances = np.vstack(model.fit(cohort).reconstruct(cohort).to_arrays())
    assert roc_auc_score(truth[~recorded], chances[~recorded]) > 0.7
    assert abs(chances.mean() - truth.mean()) < abs(chances.mean() - recorded.mean())
    assert 0 <= chances.min() <= chances.max() <= 1


@quiet
def test_a_registered_loss_is_fitted_like_its_built_in_twin():
    import jax.numpy as jnp

    pc.register_loss("my poisson", lambda x, m: m - x + x * jnp.log((x + (x == 0)) / m), True)
    cohort = tensor(20, 10, 2, kind="counts", density=2).cohort
    assert (
        fit_of(*(modelled(factors(cohort, 2, loss=loss)) for loss in ("poisson", "my poisson")))
        > 0.999
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"preset": "copa"}, {"robust": True}, {"loss": "poisson"}, {"preset": "clinical"}],
)
@quiet
def test_sparse_data_is_never_made_dense(options, monkeypatch):
    cohort = tensor(30, 40, 2, kind="counts", density=0.2).cohort
    for kind in (sp.csr_array, sp.csc_array, sp.coo_array):
        monkeypatch.setattr(kind, "toarray", None)
    assert np.isfinite(factors(cohort, 2, **options)[1]).all()


@quiet
def test_scarce_rows_are_smoothed_only_where_least_squares_fails(train, unseen):
    default, plain = (
        pc.Parafac2(8, preparation="auto", smoothness=s).fit(train[:100]) for s in (None, 0)
    )
    ours, theirs = (pc.evaluate(model, unseen[:60]).hidden_entry_fit for model in (default, plain))
    assert default.smoothness_ > 0 and "smoothed" in default.result_.message
    assert ours["model"] > ours["carried_forward"] > theirs["model"]
    assert pc.Parafac2(4).fit(tensor(60, missing=0.6).cohort).smoothness_ == 0


@quiet
def test_real_gaps_are_filled_better_than_by_means_or_carrying_forward(real_data):
    cohort = pc.read(real_data / "physionet2012/set-a.tar.gz")
    model = pc.Parafac2(10, preset="clinical").fit(cohort[:250])
    fits = pc.evaluate(model, cohort[250:500]).hidden_entry_fit
    assert fits["model"] > max(fits["record_means"], fits["carried_forward"])


@quiet
@given(
    st.integers(0, 2**31),
    st.lists(st.integers(0, 7), min_size=1, max_size=6),
    st.sampled_from(["float", "integer", "gaps", "sparse", "repeated"]),
    st.sampled_from([None, *PRESETS]),
    st.integers(1, 4),
)
def test_any_ragged_tensor_gives_finite_factors_or_an_input_error(
    seed, lengths, kind, preset, rank
):
    rng = np.random.default_rng(seed)
    X = [
        rng.poisson(rng.choice([0, 0.3, 3]), (n, 4)).clip(0, 1 if preset == "logpar" else None)
        for n in lengths
    ]
    X = {
        "integer": X,
        "float": [x * np.float32(1) for x in X],
        "gaps": [np.where(rng.random(x.shape) < rng.choice([0.3, 1]), np.nan, x) for x in X],
        "sparse": [sp.csr_array(x) for x in X],
        "repeated": [x[:, [0, 0, 1, 1]] for x in X],
    }[kind]
    cohort = pc.Cohort.from_arrays(X)
    try:
        model = pc.Parafac2(rank, preset=preset, max_iterations=40).fit(cohort)
    except pc.InputError as error:
        assert "nothing to fit" in str(error)
        return
    U, S, V = model.factors(cohort)
    assert [len(u) for u in U] == lengths
    assert all(
        np.isfinite(part).all() for part in (*U, S, V, *model.reconstruct(cohort).to_arrays())
    )


def test_empty_records_change_nothing_for_the_others():
    sim = tensor(40)
    X = sim.cohort.to_arrays()
    odd = [np.zeros((5, 30)), np.full((6, 30), np.nan), np.empty((0, 30))]
    U, S, V = factors(pc.Cohort.from_arrays(X + odd))
    assert factor_match(factors(sim.cohort), (U[:40], S[:40], V)) > 0.999
    assert_close(S[[40, 42]], 0)


def test_a_rank_above_the_data_s_own_is_reported_and_still_fits():
    sim = tensor(50, rank=2, noise=0)
    with pytest.warns(pc.ConvergenceWarning, match="no strength"):
        model = pc.Parafac2(4).fit(sim.cohort)
    assert model.result_.spare == 2
    assert fit_of(sim.clean, model.reconstruct(sim.cohort).to_arrays()) > 0.9999


def test_a_model_of_sparse_data_takes_the_gaps_of_dense_data_as_gaps():
    sim = tensor(60, kind="non-negative", noise=0)
    model = pc.Parafac2(4).fit(pc.Cohort.from_arrays(list(map(sp.csr_array, sim.clean))))
    gapped = tensor(60, kind="non-negative", noise=0, missing=0.1).cohort
    assert fit_of(sim.clean, model.reconstruct(gapped).to_arrays()) > 0.9999


def test_degeneracy_and_the_iteration_limit_warn():
    U, S, V = tensor(40, rank=2).factors
    opposed = [np.linalg.qr(u)[0] @ [[1, -1], [0.2, 0.2]] for u in U]
    cancelling = modelled((opposed, S[:, :1] + 0.2 * S, V[:, :1] + 0.2 * V))
    with pytest.warns(pc.ConvergenceWarning, match="1 and 2 are degenerate"):
        pc.Parafac2(2).fit(pc.Cohort.from_arrays(cancelling))
    with pytest.warns(pc.ConvergenceWarning, match="max_iterations"):
        pc.Parafac2(4, max_iterations=2).fit(tensor(40).cohort)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 9}, "above the number of features, 8"),
        ({"rank": "best"}, "whole number or one of 'auto'"),
        ({"preset": "cope"}, "'copa'"),
        ({"loss": "poison"}, "Did you mean 'poisson'"),
        ({"loss": "poisson"}, "no valid count"),
        ({"loss": "binary"}, "not 0 or 1"),
        ({"loss": "poisson", "robust": True}, "robust needs the squared loss"),
        ({"loss": "poisson", "non_negative": False}, "needs non_negative"),
        ({"prior": 0.1}, "prior needs loss='binary'"),
        ({"preset": "spartan", "signed": True}, "does not go with"),
        ({"preset": "aoadmm", "low_rank": 0.1}, "does not go with"),
        ({"rank": 6, "splines": 5}, "at least 6"),
    ],
)
def test_what_does_not_go_together_is_refused(options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.Parafac2(**{"rank": 2} | options).fit(tensor(10, 8).cohort)


@quiet
def test_a_feature_of_one_patient_leaves_no_trace(tmp_path):
    X, saved = [np.c_[x, np.full(len(x), np.nan)] for x in tensor(30).cohort.to_arrays()], []
    for secret in (7.7, 1234.5):
        X[3][0, -1] = secret
        model = pc.Parafac2(4).fit(cohort := pc.Cohort.from_arrays(X))
        model.save(tmp_path / "m")
        saved.append({k: v for k, v in load_file(tmp_path / "m").items() if k != "manifest"})
    np.testing.assert_equal(*saved)
    assert "ignored: 1" in model.result_.message
    assert (
        model.summary(cohort)["values ignored, as under 3 training records have their feature"] == 1
    )


@quiet
@pytest.mark.parametrize(
    "options",
    [{}, {"preset": "repair"}, {"preset": "aoadmm"}, {"ridge": 0.01}, {"loss": "poisson"}],
)
def test_a_blank_record_is_typical_and_a_blank_row_is_no_zero(options):
    rng = np.random.default_rng(0)
    X = [rng.poisson(np.outer(rng.uniform(15, 25, 12), np.arange(1, 9))) * 1.0 for _ in range(30)]
    X[0][:], X[1][4] = np.nan, np.nan
    rebuilt = (
        pc.Parafac2(2, **options).fit(c := pc.Cohort.from_arrays(X)).reconstruct(c).to_arrays()
    )
    assert_close(rebuilt[0].mean(0) / np.arange(1, 9), 20, 0.25)
    assert "ridge" in options or rebuilt[1][4, -1] == pytest.approx(160, rel=0.3)


@quiet
def test_scarce_counts_are_not_filled_wildly():
    sim, rng = tensor(80, 12, 3, rows=(6, 20), kind="counts", density=1.2), np.random.default_rng(0)
    X = [np.where(rng.random(x.shape) < 0.7, np.nan, x.toarray()) for x in sim.cohort.to_arrays()]
    default, plain = (
        modelled(factors(pc.Cohort.from_arrays(X), 3, loss="poisson", smoothness=s))
        for s in (None, 0)
    )
    assert fit_of(sim.clean, plain) < 0 < 0.4 < fit_of(sim.clean, default)


@quiet
def test_binary_data_with_many_ones_keeps_the_parafac2_condition():
    X = [x.toarray() > 0 for x in tensor(60, 12, 3, kind="counts", density=2).cohort.to_arrays()]
    model = pc.Parafac2(3, preset="logpar").fit(cohort := pc.Cohort.from_arrays(X))
    assert_close([u.T @ u for u in model.factors(cohort)[0]], [model.phi_] * 60, 0.01)
    assert model.result_.losses[-1] < model.result_.losses.min() + 0.01


@quiet
def test_a_feature_that_swamps_the_rest_is_named():
    cohort = tensor(30).cohort
    swamped = changed(cohort, features=lambda x: x * np.r_[np.ones(29), 100])
    assert "'feature_29' makes up" in pc.Parafac2(4).fit(swamped).result_.message
    assert pc.Parafac2(4).fit(cohort).result_.message == "Converged."


def test_a_model_of_two_records_fits_but_is_not_saved(tmp_path):
    blank = [np.full((3, 30), np.nan), np.zeros((3, 30))]
    model = pc.Parafac2(2).fit(pc.Cohort.from_arrays(tensor(2, rank=2).cohort.to_arrays() + blank))
    with pytest.raises(pc.InputError, match="show their data"):
        model.save(tmp_path / "m")


def test_fitting_and_loading_need_no_compiler(tmp_path):
    code = (
        "import sys, phenocourse as pc; c = pc.simulate.tensor(20).cohort; "
        "pc.Parafac2(4).fit(c).save(sys.argv[1]); pc.load(sys.argv[1]).factors(c); "
        "assert not {'jax', 'sklearn', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "m"], check=True)
