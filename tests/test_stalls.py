"""No optimiser reports a stall as convergence."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize

import phenocourse as pc
from phenocourse.core import minimization
from phenocourse.core.ascent import Ascent, AscentResult
from phenocourse.core.mixing import mixing
from phenocourse.core.task_weights import TaskWeighting
from phenocourse.core.training import Draws, Loop
from phenocourse.horizons import solver as lasso_solver
from phenocourse.sequence.hmm.form import Form
from phenocourse.sequence.linear.fitting import Problem
from phenocourse.sequence.status import combine_status
from phenocourse.staging.sustain import chain as sustain_chain
from phenocourse.tensor.parafac2 import search, splitting
from phenocourse.tensor.parafac2.acceleration import Descent, finished, with_momentum


class Point(NamedTuple):
    x: np.ndarray


def maximize_quadratic(update, start=(10.0, -5.0), gain=1e-3):
    """Run `Ascent` on -|x|², with `update` as the EM step."""
    ascent = Ascent(
        lambda point, _: (-point.x @ point.x, Point(update(point.x)), None), Point(np.array(start))
    )
    return ascent.run(gain, 500)


def fail_near_optimum(x):
    if x @ x < 50:
        raise np.linalg.LinAlgError
    return x / 4


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (lambda x: 2 * x, "lowered"),
        (lambda x: x - [4, 0], "lowered"),
        (lambda x: x * np.nan, "non-finite"),
        (fail_near_optimum, "failed"),
    ],
    ids=["decreasing step", "collapsed step size", "non-finite step", "failed step"],
)
def test_em_reports_a_stall(update, reason):
    result = maximize_quadratic(update)
    assert not result.objectives[-1] > -20
    assert (result.status, result.converged) == ("stalled", False)
    assert reason in result.message


@settings(max_examples=40, derandomize=True)
@given(st.floats(-3, 0.95), st.floats(-3, 0.95), st.sampled_from([0, 1e-6, 1e-3]))
def test_em_with_short_or_overshooting_steps_converges(first, second, gain):
    result = maximize_quadratic(lambda x: x * [first, second], gain=max(gain, 1e-12))
    assert result.converged and result.objectives[-1] > -0.1


@pytest.mark.parametrize(
    ("model", "owner", "field"),
    [(pc.LinearStateSpace(1), Problem, "loadings"), (pc.HiddenMarkov(2), Form, "locations")],
    ids=["linear", "hmm"],
)
def test_a_stalled_model_warns_and_keeps_its_status(model, owner, field, monkeypatch, tmp_path):
    step, cohort = owner.step, pc.simulate.confounded(60).cohort

    def run_biased_step(*arguments, **keywords):
        objective, parameters, carry = step(*arguments, **keywords)
        return objective, parameters._replace(**{field: getattr(parameters, field) + 3}), carry

    monkeypatch.setattr(owner, "step", run_biased_step)
    with pytest.warns(pc.ConvergenceWarning, match="stalled"):
        model.fit(cohort)
    model.save(tmp_path / "model.pcm")
    assert pc.load(tmp_path / "model.pcm").result_.status == "stalled"
    if owner is Problem:
        pc.report(model, cohort, tmp_path / "report.html", replicates=100, baselines=False)
        assert "The fit stalled" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("scores", "losses", "has_random_start", "status"),
    [
        ([1, 1, 1, 1], None, False, "stalled"),
        ([1, 0.9999, 0.9998, 0.9997], None, False, "stalled"),
        ([1, 3, 2, 2.5, 2.2], None, False, "stalled"),
        ([1, 1.02, 1.01, 1.03, 1.02], None, True, "stalled"),
        ([2, 1, 3, 4], None, False, "stalled"),
        ([1, 1.02, 1.01, 1.03, 1.02], None, False, "converged"),
        ([2, 1, 3, 4], [2, 1, 0.8, 0.6], False, "converged"),
        ([2, 1, 1, 1], None, True, "converged"),
    ],
    ids=[
        "no step",
        "tiny steps",
        "worse than the start",
        "no better than a random start",
        "unstable",
        "optimal start",
        "overfitting",
        "optimal after one epoch",
    ],
)
def test_training_tells_a_stall_from_an_optimum(scores, losses, has_random_start, status):
    loop = Loop(
        ["a"], TaskWeighting(np.ones(1), 0, 1.0), 9, 2, False, has_random_start=has_random_start
    )
    _, result = loop.run(
        "",
        0,
        lambda epoch, _: (epoch + 1, np.array([(losses or scores)[epoch + 1]])),
        lambda epoch, _: scores[epoch],
        Draws(np.random.default_rng(0)),
        lambda: scores[0],
    )
    assert result.status == status


@pytest.mark.parametrize(
    ("losses", "status"),
    [
        ([5, 4, 3, 2, 1], "epoch limit"),
        ([5, 1.01, 1, 1.01, 0.99], "converged"),
        ([1, 1.01, 0.99, 1, 1.01], "stalled"),
    ],
)
def test_without_validation_the_training_loss_decides_the_status(losses, status):
    loop = Loop(["a"], TaskWeighting(np.ones(1), 0, 1.0), 5, 2, False, has_random_start=True)
    _, result = loop.run(
        "",
        0,
        lambda epoch, _: (epoch + 1, np.array([losses[epoch]], float)),
        None,
        Draws(np.random.default_rng(0)),
    )
    assert result.status == status


@pytest.mark.parametrize(
    "model",
    [
        pc.MultiPar(2, refit=False),
        pc.MultiPar(2, solver="alternating"),
        pc.DeepMarkov(1, transition="linear", width=2, batch_rows=16),
    ],
    ids=["encoder", "alternating", "deep"],
)
def test_a_negligible_learning_rate_is_a_stall(model):
    cohort = pc.Cohort.from_arrays(list(np.random.default_rng(0).normal(size=(60, 4, 3))))
    with pytest.warns(pc.ConvergenceWarning, match="stalled.*learning_rate"):
        model.set_params(learning_rate=1e-9, patience=1).fit(cohort)
    assert model.result_.status == "stalled"


class FakeSolution(NamedTuple):
    sweep: int

    def changed(self, *_):
        return self


@pytest.mark.parametrize(
    ("losses", "reason"),
    [([0.5, 0.2, 0.4], "above its lowest"), ([0.5, 0.4, np.nan], "non-finite"), ([0.5, 0.2], "")],
)
def test_als_reports_a_stall(losses, reason):
    def run_sweep(descent):
        loss = losses[min(descent.sweeps, len(losses) - 1)]
        return with_momentum(descent, FakeSolution(descent.sweeps), loss, 1e-5, 100)

    descent = finished(Descent(FakeSolution(-1)), run_sweep)
    assert descent.converged == (not reason) == (not descent.stall_reason)
    assert reason in descent.stall_reason and np.isfinite(descent.loss)


def test_admm_that_overflows_while_tightening_is_not_converged(monkeypatch):
    def run_sweep(records, penalties, solution, coupling):
        return solution, np.nan if coupling > 100 else 1.0

    monkeypatch.setattr(splitting, "_sweep", run_sweep)
    descent = finished(Descent(None), lambda now: splitting.step(None, None, 1e-5, 100, now))
    assert not descent.converged and "non-finite" in descent.stall_reason


def test_a_stalled_parafac2_warns(monkeypatch):
    def record_worsening_sweep(descent, solution, loss, *limits):
        return with_momentum(descent, solution, loss + 0.1 * (descent.sweeps > 0), *limits)

    monkeypatch.setattr(search, "with_momentum", record_worsening_sweep)
    cohort = pc.simulate.confounded(30).cohort
    with pytest.warns(pc.ConvergenceWarning, match="stalled"):
        assert pc.Parafac2(1).fit(cohort).result_.status == "stalled"


def test_a_stalled_hazard_warns(monkeypatch):
    monkeypatch.setattr(minimization, "minimize", partial(minimize, options={"maxiter": 1}))
    with pytest.warns(pc.ConvergenceWarning, match="stalled.*hazard"):
        model = pc.LinearStateSpace(1).fit(pc.simulate.confounded(200, deaths=True).cohort)
    assert model.result_.status == "stalled"


def test_fista_stops_at_a_non_finite_objective(monkeypatch):
    cohort = pc.simulate.progression(60).cohort
    monkeypatch.setattr(lasso_solver, "proximal", lambda weights, _: weights * np.nan)
    model = pc.FusedSparseGroupLasso(sparsity=0.01, fusion=0.01, grouping=0.01, halves=0)
    with pytest.warns(pc.ConvergenceWarning, match="stalled"):
        model.fit(cohort)
    assert model.result_.status == "stalled" and model.result_.iterations < 20


def test_non_finite_draws_have_not_mixed():
    assert mixing(np.full((4, 100, 1), np.nan))[0] > 2


def test_frozen_sustain_chains_are_a_stall(monkeypatch):
    def run_frozen_chain(chain, likelihood, steps):
        state = likelihood.events.places(chain.orderings), chain.fractions
        draw = likelihood.table(*state)[2].sum(), chain.orderings, chain.fractions
        return sustain_chain.Fit(*(np.repeat([part], steps, axis=0) for part in draw))

    monkeypatch.setattr(sustain_chain.Chain, "run", run_frozen_chain)
    model = pc.Sustain(1, starts=1)
    with pytest.warns(pc.ConvergenceWarning, match="stalled.*Raise starts"):
        model.fit(pc.simulate.staged(200).cohort)
    assert model.result_.status == "stalled"


def test_lbfgs_with_a_failed_line_search_is_not_converged():
    solution, converged = minimization.minimize_loss(lambda x: (x @ x, 2 * x), np.ones(2), 100)
    assert converged and np.abs(solution).max() < 1e-4
    assert not minimization.minimize_loss(lambda x: (x @ x, -2 * x), np.ones(2), 100)[1]
    assert not minimization.minimize_loss(lambda x: (np.nan, 0 * x), np.ones(2), 100)[1]


def test_a_stalled_hazard_or_outcome_head_stalls_the_model(linear):
    model = pc.LinearStateSpace(1).fit(pc.simulate.confounded(200, deaths=True).cohort)
    result, hazard, heads = AscentResult(True, np.zeros(1)), model._hazard, linear._heads
    assert combine_status(result, hazard, heads).converged
    assert "hazard" in combine_status(result, replace(hazard, converged=False), heads).message
    stalled_head = replace(heads[0], converged=False)
    assert combine_status(result, hazard, [stalled_head]).status == "stalled"
