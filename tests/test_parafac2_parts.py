"""Parafac2's building blocks, each against an independent answer."""

from itertools import permutations

import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, optimize
from scipy.interpolate import BSpline

import phenocourse as pc
from phenocourse.core.losses import LOSSES, huber, partly_recorded
from phenocourse.core.penalties import nuclear_norm, sparse_direction, unit_columns
from phenocourse.tensor.parafac2 import diagnostics, direct
from phenocourse.tensor.parafac2.direct import own_sweep
from phenocourse.tensor.parafac2.fold_in import first_factors, row_by_row, trajectories
from phenocourse.tensor.parafac2.layout import Layout
from phenocourse.tensor.parafac2.records import Records, Solution
from phenocourse.tensor.parafac2.search import Search
from phenocourse.tensor.parafac2.slices import Slices
from phenocourse.tensor.parafac2.splines import m_splines
from phenocourse.tensor.parafac2.target import target
from phenocourse.tensor.parafac2.terms import Factors, Terms
from phenocourse.tensor.parafac2.updates import Penalties, least_squares
from phenocourse.tensor.polar import polar

seeds = st.integers(0, 2**31)


def sliced(cohort, rank, values=None):
    (shard,) = cohort.shards
    return Slices.of(shard.features if values is None else values, shard.times, shard.lengths, rank)


def started(slices, terms, seed=0):
    rank, width = slices.layout.rank, slices.values.shape[1]
    V = unit_columns(np.random.default_rng(seed).random((width, rank)) ** 3)
    return first_factors(
        slices, terms, np.eye(rank), V, row_by_row(slices, terms, V, np.zeros(width))
    )


def sweep(slices, penalties, factors):
    moved, loss = direct.sweep(Records.of(slices), penalties, Solution.of(factors))
    return moved.local(), loss


def model_of(factors):
    return np.einsum("ir,kr,jr->kij", factors.H, factors.W, factors.V)


@given(seeds, st.integers(1, 12), st.sampled_from([1, 1e3, 1e8]), st.sampled_from([3, 90]))
def test_polar_factors_are_scipy_s(seed, rank, condition, count):
    rng = np.random.default_rng(seed)
    stack = rng.normal(size=(count, rank, rank)) * np.geomspace(1, condition, rank)
    stack[1] = 0
    Q = polar(stack)
    assert_close(Q.mT @ Q, np.broadcast_to(np.eye(rank), Q.shape), 1e-7)
    best = [np.trace(linalg.polar(A)[1]) for A in stack]
    assert_close(np.einsum("kij,kij->k", Q, stack), best, 1e-7)
    if condition == 1:
        assert_close(Q[2:], [linalg.polar(A)[0] for A in stack[2:]], 1e-3)


@given(seeds, st.lists(st.integers(0, 9), min_size=1, max_size=8), st.integers(1, 4))
def test_cores_keep_each_record_s_gram_matrix_and_lead_back(seed, lengths, rank):
    layout = Layout(np.array(lengths), rank)
    rows = np.random.default_rng(seed).normal(size=(len(layout.record), rank))
    cores, back = layout.cores(rows)
    assert_close(cores.mT @ cores, [z.T @ z for z in np.split(rows, layout.offsets[1:-1])])
    assert_close(back.rows(cores.copy()), rows)


@given(seeds, st.integers(4, 9))
def test_m_splines_are_rescaled_b_splines(seed, count):
    times = np.cumsum(np.random.default_rng(seed).exponential(size=15))
    knots = np.r_[[times[0]] * 3, np.quantile(times, np.linspace(0, 1, count - 2)), [times[-1]] * 3]
    expected = BSpline.design_matrix(times, knots, 3).toarray() * 4 / (knots[4:] - knots[:-4])
    assert_close(m_splines(times[None], count)[0], expected)


def test_repeated_non_negative_steps_reach_scipy_s_nnls():
    rng = np.random.default_rng(0)
    design, wanted, solution = rng.normal(size=(12, 4)), rng.normal(size=(20, 12)), np.ones((20, 4))
    for _ in range(40):
        solution = least_squares(wanted @ design, design.T @ design, solution, non_negative=True)
    assert_close(solution, [optimize.nnls(design, row)[0] for row in wanted])


@given(seeds, st.floats(0, 3), st.booleans())
def test_no_unit_vector_beats_the_sparse_direction(seed, soft, signed):
    rng = np.random.default_rng(seed)
    pull, rivals = rng.normal(size=3), np.c_[np.eye(3), unit_columns(rng.normal(size=(3, 2000)))]
    ours, rivals = sparse_direction(pull, soft, 0, signed), rivals if signed else np.abs(rivals)
    assert np.linalg.norm(ours) == pytest.approx(1)
    assert (
        pull @ ours - soft * np.abs(ours).sum()
        >= (pull @ rivals - soft * np.abs(rivals).sum(0)).max() - 1e-9
    )


@given(seeds)
def test_the_nuclear_norm_and_its_bound(seed):
    here, there = np.random.default_rng(seed).normal(size=(2, 7, 3))
    value, P = nuclear_norm(here)
    assert value == pytest.approx(np.linalg.norm(here, "nuc"), 1e-5)
    assert np.trace(here @ P @ here.T) == pytest.approx(value / 2, 1e-5)
    assert np.trace(there @ P @ there.T) + value / 2 >= np.linalg.norm(there, "nuc")


def test_the_gross_part_of_a_residual_is_its_soft_threshold():
    kept, losses = huber(np.array([-5, 0.5, 3]), 1.0)
    assert_close(np.array([-5, 0.5, 3]) - kept, [-4, 0, 2])
    assert_close(losses, [9, 0.25, 5])


@pytest.mark.parametrize(
    "loss", [LOSSES["binary"], partly_recorded(0.6), LOSSES["poisson"], LOSSES["rayleigh"]]
)
def test_slopes_match_finite_differences(loss):
    x, m = np.array([0.0, 1, 0, 1]), np.array([0.2, 0.3, 4, 5])
    assert_close(loss.slope(x, m), (loss.deviance(x, m + 1e-6) - loss.deviance(x, m - 1e-6)) / 2e-6)


def test_the_binary_losses_by_hand():
    x, m = np.array([[1, 0], [0, 1]]), np.log([[3, 3], [9, 9]])  # p is 1/2, then 4/5
    assert_close(LOSSES["binary"].deviance(x, m), -np.log([[0.5, 0.5], [0.2, 0.8]]))
    assert_close(partly_recorded(0.5).deviance(x, m), -np.log([[0.25, 0.75], [0.6, 0.4]]))


def test_a_sweep_is_the_textbook_s_and_its_loss_the_explicit_one():
    cohort = pc.simulate.tensor(60, 9, 3).cohort
    slices, terms, X = sliced(cohort, 3), Terms(), cohort.to_arrays()
    start = started(slices, terms)
    for _ in range(5):
        start, _ = sweep(slices, Penalties(terms, np.ones(3)), start)
    moved, loss = sweep(slices, Penalties(terms, np.ones(3)), start)

    H, V, W, _ = start
    Q = [linalg.polar(x @ V * w @ H.T)[0] for x, w in zip(X, W, strict=True)]
    Y = np.array([q.T @ x for q, x in zip(Q, X, strict=True)])
    W = np.einsum("ir,kij,jr->kr", H, Y, V) @ linalg.inv(H.T @ H * (V.T @ V))
    assert W.min() > 0
    H = np.einsum("kij,jr,kr->ir", Y, V, W) @ linalg.inv(V.T @ V * (W.T @ W))
    V = np.einsum("kij,ir,kr->jr", Y, H, W) @ linalg.inv(H.T @ H * (W.T @ W))
    expected = model_of(Factors(H, V, W, None))
    assert_close(model_of(moved), expected, 1e-4)
    assert loss == pytest.approx(
        sum(((x - q @ m) ** 2).sum() for x, q, m in zip(X, Q, expected, strict=True))
    )


@pytest.mark.parametrize(
    "options", [{}, {"non_negative": True}, {"smoothness": 0.5}, {"splines": 5}]
)
def test_sparse_and_dense_sweeps_agree(options):
    cohort = pc.simulate.tensor(30, 12, 3, rows=(2, 15), kind="counts", density=2).cohort
    values, terms, found = cohort.shards[0].features, Terms(**options), []
    for slices in (sliced(cohort, 3), sliced(cohort, 3, values.toarray())):
        factors = started(slices, terms)
        for _ in range(4):
            factors, loss = sweep(slices, Penalties(terms, np.ones(3)), factors)
        found.append(np.r_[model_of(factors).ravel(), loss])
    assert_close(*found, 1e-4)


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"signed": True},
        {"non_negative": True, "sparsity": 0.02},
        {"cutoff": 0.5},
        {"smoothness": 1.0, "ridge": 0.1},
        {"low_rank": 0.05},
        {"splines": 5},
    ],
)
def test_the_loss_never_rises(options, is_sparse):
    data = {"kind": "counts", "density": 1} if is_sparse else {"missing": 0.2, "corrupted": 0.02}
    slices, terms = (
        sliced(pc.simulate.tensor(30, 10, 3, rows=(1, 14), **data).cohort, 3),
        Terms(**options),
    )
    factors, losses = started(slices, terms), []
    penalties = Penalties(terms, (factors.W**2).sum(0))
    for _ in range(30):
        factors, loss = sweep(slices, penalties, factors)
        losses.append(loss / slices.total)
    assert np.diff(losses).max() < 1e-6
    assert losses[-1] < 0.95 * losses[0]


def test_the_bound_closes_on_the_explicit_objective():
    """With gaps, gross errors, roughness over uneven times, a ridge and short records at once."""
    sim, rng = (
        pc.simulate.tensor(12, 8, 3, rows=(1, 10), missing=0.2, corrupted=0.05),
        np.random.default_rng(0),
    )
    X = sim.cohort.to_arrays()
    times = [np.cumsum(rng.exponential(size=len(x))) for x in X]
    slices, terms = (
        sliced(pc.Cohort.from_arrays(X, times=times), 3),
        Terms(cutoff=0.1, smoothness=0.5, ridge=0.05),
    )
    factors = started(slices, terms)
    for _ in range(600):
        factors, losses = own_sweep(slices, terms, factors, 0.05 * np.eye(3))
    U = trajectories(slices, terms, factors, target(slices, terms, factors.V, factors.rows)[1])
    for x, t, u, w, loss in zip(
        X, times, np.split(U, slices.offsets[1:-1]), factors.W, losses, strict=True
    ):
        m = u * w @ factors.V.T
        misfit = np.abs(x - m)
        misfit = np.nansum(np.where(misfit < 0.1, misfit**2, 0.2 * misfit - 0.01))
        roughness = 0.5 * np.minimum(1, 1 / np.diff(t)) @ (np.diff(m, axis=0) ** 2).sum(1)
        assert loss == pytest.approx(misfit + roughness + 0.05 * w @ w, rel=1e-3)


def test_a_dead_component_is_restarted():
    sim = pc.simulate.tensor(40, 12, 3, kind="non-negative", noise=0.01)
    slices, terms = sliced(sim.cohort, 3), Terms(non_negative=True)
    H, V, W, rows = started(slices, terms)
    # A phenotype on a feature that the data lacks can never gain strength by itself.
    slices = sliced(sim.cohort, 3, np.c_[slices.values, np.zeros(len(slices.values))])
    V = np.r_[V * [1, 1, 0], [[0, 0, 1]]]
    search = Search(pc.Parafac2(3), np.random.default_rng(0), lambda: None)
    problem = Records.of(slices), terms, Solution.of(Factors(H, V, W * [1, 1, 0], rows)), 1e-5
    assert list(diagnostics.dead_components(search.descend(*problem).solution.gram())) == [2]
    assert search.settle(*problem)[0].loss < 1e-3


@given(seeds)
def test_the_canonical_form_keeps_the_model_and_forgets_the_spelling(seed):
    rng = np.random.default_rng(seed)
    H, V, W = rng.normal(size=(3, 3)), rng.normal(size=(6, 3)), rng.random((20, 3)) + 0.5
    order, (a, b) = rng.permutation(3), rng.choice([-2, 0.5], (2, 3))
    one, other = (
        diagnostics.canonical(Solution.of(Factors(*spelling, np.empty((0, 3))))).local()
        for spelling in ((H, V, W), [f[:, order] for f in (H * a, V * b, W / a / b)])
    )
    assert_close(model_of(one), model_of(Factors(H, V, W, None)))
    assert_close(other.V, one.V)
    assert_close(other.W, one.W)
    assert_close(other.H.T @ other.H, one.H.T @ one.H)


def test_a_cancelling_pair_is_flagged():
    rng = np.random.default_rng(0)
    H, V, W = rng.normal(size=(3, 8, 3))
    assert diagnostics.degenerate_pairs(H, V, W.T @ W) == []
    for factor, sign in ((H, -1), (V, 1), (W, 1)):
        factor[:, 2] = sign * factor[:, 0] + 0.05 * factor[:, 2]
    assert diagnostics.degenerate_pairs(H, V, W.T @ W) == [[0, 2]]


@given(seeds, st.integers(1, 5))
def test_factor_match_is_the_best_over_all_orders(seed, rank):
    rng = np.random.default_rng(seed)
    one, other = rng.normal(size=(2, 3, 6, rank))
    alike = np.abs(
        np.prod(
            [unit_columns(a).T @ unit_columns(b) for a, b in zip(one, other, strict=True)], axis=0
        )
    )
    best = max(alike[range(rank), order].mean() for order in permutations(range(rank)))
    respelt = one[..., rng.permutation(rank)] * rng.choice([-3, 2], (3, 1, rank))
    as_triple = lambda f: ([f[0]], f[1], f[2])  # noqa: E731
    assert pc.simulate.factor_match(as_triple(one), as_triple(other)) == pytest.approx(best)
    assert pc.simulate.factor_match(as_triple(one), as_triple(respelt)) == pytest.approx(1)
