"""LinearStateSpace against one dense Gaussian, and simulated truth."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import block_diag, expm
from scipy.optimize import minimize
from scipy.stats import multivariate_normal, norm

import phenocourse as pc
from phenocourse.core.ascent import Ascent, flat, shaped
from phenocourse.core.stacks import inverses
from phenocourse.sequence.linear.dynamics import covariance_of
from phenocourse.sequence.linear.fitting import Problem
from phenocourse.sequence.visits import Visits


def simulated(records=80, seed=0, irregular=False, gaps=0.3):
    """A damped oscillator, which a dose pushes."""
    rng = np.random.default_rng(seed)
    F, slices, times, doses = np.array([[-0.2, 0.8], [-0.8, -0.2]]), [], [], []
    for length in rng.integers(1, 8, records):
        times.append(np.cumsum(rng.uniform(0.1, 2, length) if irregular else np.ones(length)))
        doses.append(rng.integers(0, 3, length) * 1.0)
        z = [rng.normal(size=2)]
        for gap, dose in zip(np.diff(times[-1]), doses[-1], strict=False):
            A = expm(F * gap)
            z.append(
                A @ z[-1]
                + np.linalg.solve(F, A - np.eye(2))[0] * dose
                + rng.normal(0, np.sqrt(1 - np.exp(-0.4 * gap)), 2)
            )
        x = np.array(z) @ [[1, 0, 1], [0, 1, 1]] + rng.normal(0, 0.3, (length, 3))
        slices.append(np.where(rng.random(x.shape) < gaps, np.nan, x))
    return pc.Cohort.from_arrays(
        slices,
        times=times,
        treatments={"dose": doses},
        covariates={"age": rng.normal(60, 9, records)},
    )


def joint(model, visits):
    """The mean and covariance of all of one record's states, and then its features."""
    own, size, rows = model._engine.parameters, model.latent_, len(visits.times)
    noise, baseline = covariance_of(own.noise_root), np.r_[1, visits.covariates[0]]
    means, shocks, reach = (
        [own.start @ baseline],
        [covariance_of(own.start_root)],
        np.eye(rows * size),
    )
    for t, gap in enumerate(np.diff(visits.times) / model.preparation_.clock.usual):
        drift = np.vstack([own.drift, np.zeros((len(baseline) + 1, own.drift.shape[1]))])
        if model.preparation_.clock.is_continuous:
            F = own.drift[:, :size]
            loan = expm(np.block([[-F, noise], [0 * F, F.T]]) * gap)
            step, shock = expm(drift * gap)[:size], loan[size:, size:].T @ loan[:size, size:]
        else:
            step, shock = own.drift, noise
        means.append(step @ np.r_[means[-1], baseline, visits.treatments[t]])
        shocks.append(shock)
        reach[(t + 1) * size : (t + 2) * size] += step[:, :size] @ reach[t * size : (t + 1) * size]
    both = np.vstack([np.eye(rows * size), np.kron(np.eye(rows), own.loadings[:, :size])])
    noises = np.diag(np.r_[np.zeros(rows * size), np.tile(model._engine.variances, rows)])
    levels = np.r_[np.zeros(rows * size), np.tile(own.loadings[:, size], rows)]
    return both @ np.concatenate(means) + levels, both @ reach @ block_diag(
        *shocks
    ) @ reach.T @ both.T + noises


def conditioned(mean, covariance, values):
    known = values == values
    gain = np.linalg.solve(covariance[known][:, known], covariance[known]).T
    return mean + gain @ (values - mean)[known], (covariance - gain @ covariance[known]).diagonal()


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("irregular", "gaps"), [(False, 0), (False, 0.05), (False, 0.3), (True, 0.3)]
)
def test_likelihoods_states_and_forecasts_equal_dense_conditioning(irregular, gaps, size):
    cohort = simulated(irregular=irregular, gaps=gaps)
    model = pc.LinearStateSpace(size).fit(cohort)
    scales, likelihoods = model.preparation_.columns, model.log_likelihood(cohort)
    smoothed, filtered = (
        method(cohort).drop("no_measurement", strict=False)
        for method in (model.smooth, model.filter)
    )
    for k in np.flatnonzero(cohort.lengths > 2)[:6]:
        visits = model.preparation_.encoded(cohort[k].shards[0])
        rows, (mean, covariance) = len(visits.times), joint(model, visits)
        values = np.r_[np.full(size * rows, np.nan), visits.features.ravel()]
        known, slopes = (
            values == values,
            np.log(scales.spread) * (visits.features == visits.features),
        )
        assert_close(
            likelihoods[k],
            multivariate_normal.logpdf(values[known], mean[known], covariance[known][:, known])
            - slopes.sum(),
            1e-8,
        )
        means, variances = conditioned(mean, covariance, values)
        assert_close(
            smoothed.filter(id=str(k))[:, 2:],
            np.hstack(
                [
                    part[: size * rows].reshape(-1, size)
                    for part in (means, variances.clip(0) ** 0.5)
                ]
            ),
            1e-8,
        )
        values[size * rows + 3 :] = np.nan
        means, variances = conditioned(mean, covariance, values)
        assert_close(filtered.filter(id=str(k))[0, 2 : 2 + size], means[None, :size], 1e-8)
        plan = cohort[k].shards[0].treatments[None, :-1]
        found = model.forecast(
            cohort[k],
            treatments=plan,
            horizons=visits.times[1:] - visits.times[0],
            origin=visits.times[0],
        )
        upper = (means + norm.ppf(0.95) * np.sqrt(variances.clip(0)))[size * rows + 3 :].reshape(
            -1, 3
        )
        assert_close(found["upper"], (scales.centre + scales.spread * upper).ravel(), 1e-8)
        assert_close(
            found["mean"],
            (scales.centre + scales.spread * means[size * rows + 3 :].reshape(-1, 3)).ravel(),
            1e-8,
        )


@pytest.mark.parametrize("irregular", [False, True])
def test_em_ends_where_the_objective_has_no_slope(irregular):
    cohort = simulated(irregular=irregular)
    model = pc.LinearStateSpace(2).fit(cohort)
    visits = Visits.held(model.preparation_.encoded(cohort.shards[0]))
    problem = Problem(model.preparation_, visits, 2, 2.0)
    ascent = Ascent(problem.step, model._engine.parameters)
    ascent.run(1e-10, 2000)
    point = flat(ascent.parameters)
    for nudge in 1e-5 * np.eye(len(point)):
        up, down = (
            problem.step(shaped(point + own, ascent.parameters))[0] for own in (nudge, -nudge)
        )
        assert abs(up - down) / 2e-5 < 0.02


def simulate_treated_decay(seed, irregular, record_count=500, visit_count=10):
    """One latent that decays at rate 0.25, and a drug of effect -0.5 that goes to the sick."""
    rng = np.random.default_rng(seed)
    shape = visit_count, record_count
    intervals = rng.choice([0.3, 0.7, 1, 1.5, 3], shape) if irregular else np.ones(shape)
    state, markers, doses = 1.5 * rng.normal(size=record_count), [], []
    for decay in np.exp(-0.25 * intervals):
        markers.append(state[:, None] * [1, -0.5] + 0.3 * rng.normal(size=(record_count, 2)))
        doses.append((rng.logistic(size=record_count) < 1.5 * markers[-1][:, 0]) * 1.0)
        level = (0.2 - 0.5 * doses[-1]) / 0.25
        state = level + decay * (state - level) + rng.normal(0, 0.8 * np.sqrt(1 - decay**2))
    return pc.Cohort.from_arrays(
        list(np.stack(markers, 1)),
        features=["a", "b"],
        times=list((np.cumsum(intervals, 0) - intervals).T),
        treatments={"dose": list(np.stack(doses, 1))},
    )


@pytest.mark.parametrize("irregular", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_one_latent_reaches_the_maximum_and_the_true_effect(seed, irregular):
    cohort = simulate_treated_decay(seed, irregular)
    model = pc.LinearStateSpace(1).fit(cohort)
    treated, untreated = (
        model.forecast(cohort, horizons=[3], treatments={"dose": dose}, features=["a"])["mean"]
        for dose in (1, 0)
    )
    assert (treated - untreated).mean() == pytest.approx(2 * np.expm1(-0.75), rel=0.12)
    visits, parameters = model.preparation_.encoded(cohort.shards[0]), model._engine.parameters

    def compute_loss(vector):
        engine = replace(model._engine, parameters=shaped(vector, parameters))
        return -engine.log_likelihoods(visits).mean()

    maximum = minimize(compute_loss, flat(parameters), method="BFGS", options={"maxiter": 8})
    assert len(cohort) * (compute_loss(flat(parameters)) - maximum.fun) < 0.5


def test_an_oscillation_is_recovered_from_irregular_visits():
    model = pc.LinearStateSpace(2).fit(simulated(800, irregular=True))
    rates = (
        np.linalg.eigvals(model._engine.parameters.drift[:, :2]) / model.preparation_.clock.usual
    )
    np.testing.assert_allclose(np.sort_complex(rates), [-0.2 - 0.8j, -0.2 + 0.8j], atol=0.05)


def test_skipped_steps_equal_empty_rows():
    cohort = simulated()
    model, (shard,) = pc.LinearStateSpace(2).fit(cohort), cohort.shards
    is_kept = ~np.isin(shard.times, [2, 3, 4])
    shard = replace(
        shard,
        treatments=0 * shard.treatments + 1,
        features=np.where(is_kept[:, None], shard.features, np.nan),
    )
    assert_close(
        *(
            model.log_likelihood(replace(cohort, shards=(own,)))
            for own in (shard, shard.keep_rows(is_kept))
        ),
        1e-9,
    )


def test_a_flag_s_likelihood_is_never_above_a_probability():
    flags = [np.full((6, 1), k % 2) for k in range(40)]
    cohort = pc.Cohort.from_arrays(flags)
    assert np.exp(pc.LinearStateSpace().fit(cohort).log_likelihood(cohort)[:2]).sum() < 1


@settings(max_examples=15)
@given(st.integers(1, 9), st.sampled_from([1, 5, 70]))
def test_inverses_equal_lapack_s(size, count):
    roots = np.random.default_rng(size).normal(size=(count, size, size + 3))
    found, logs = inverses(roots @ roots.mT)
    assert_close(found, np.linalg.inv(roots @ roots.mT), 1e-9)
    assert_close(logs, np.linalg.slogdet(roots @ roots.mT)[1], 1e-9)
