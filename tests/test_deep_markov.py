"""DeepMarkov against Kalman's filter, quadrature and the mechanisms' own properties."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, changed
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from test_hidden_markov import mixed
from test_linear_state_space import simulated

import phenocourse as pc
from phenocourse.cohort.shard import offsets_of
from phenocourse.sequence.deep import network
from phenocourse.sequence.deep.lanes import lanes_of
from phenocourse.sequence.linear.dynamics import root_of
from phenocourse.sequence.linear.engine import Linear, Parameters

pytestmark = pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")


@pytest.mark.parametrize("inference", ["dks", "prior-sharing"])
def test_with_linear_maps_it_approaches_kalman(inference):
    cohort, new = simulated(600), simulated(60, 1)
    model = pc.DeepMarkov(
        2, transition="linear", inference=inference, samples=1000, max_epochs=30
    ).fit(cohort)
    w = {name: own.astype(float) for name, own in model._engine.weights.items()}
    start, noise = (
        root_of(np.diag(network.softplus(w[name]) + 1e-5)) for name in ("first spread", "spread")
    )
    drift = w["linear"].T[:, [0, 1, 4, 2, 3]] + np.eye(2, 5)
    variances = network.noise_variances(w, model._engine.floors)
    kalman = Linear(
        model.preparation_,
        Parameters(w["first"].T[:, ::-1], start, drift, noise, w["emission"].T, np.log(variances)),
    )
    visits = model.preparation_.encoded(new.shards[0])
    exact, (sampled, elbo) = kalman.log_likelihoods(visits), model._engine.bounds(visits, 1000)
    # The plain combiner is the poorer proposal, so it needs more paths for the same error.
    assert abs(sampled - exact).mean() < (0.3 if inference == "dks" else 0.1)
    assert abs((exact - sampled).mean()) < (exact - elbo).mean() / 5
    assert_close(
        model.filter(new)[:, 2:],
        np.column_stack(list(kalman.columns(kalman.beliefs(visits, False)).values())),
        1e-3,
    )
    twin = pc.LinearStateSpace(2).fit(cohort)
    best = twin.log_likelihood(new).mean()
    twin._engine, twin.preparation_ = kalman, model.preparation_
    ours, theirs = (own.forecast(new, 3, {"dose": 2}) for own in (model, twin))
    assert_close(ours["mean"], theirs["mean"], 1e-3)
    assert_close(ours["upper"], theirs["upper"], 0.1)
    assert model.log_likelihood(new).mean() > best - 0.4


@pytest.fixture(scope="module")
def awkward():
    cohort = mixed(300, irregular=True, covariates=["age"], treatments=["drug"])
    return pc.DeepMarkov(1, transition="pkpd", counts=["falls"], max_epochs=6, samples=1000).fit(
        cohort
    ), cohort


def test_the_likelihood_of_mixed_features_equals_quadrature(awkward):
    model, cohort = awkward
    first, engine = cohort[:25].until(1), model._engine
    first = first[first.lengths == 1]
    visits, scales = model.preparation_.encoded(first.shards[0]), model.preparation_.columns
    grid, w = np.linspace(-8, 8, 801), engine.weights
    out = network.emitted(engine.shape, w, grid[:, None])
    spread = np.sqrt(network.noise_variances(w, engine.floors)[0])
    for row, covariates, found in zip(
        first.to_wide().to_dicts(), visits.covariates, model.log_likelihood(first), strict=True
    ):
        mean, variance = network.first_state(engine.shape, w, covariates)
        terms = {
            "level": lambda x: stats.norm.pdf(
                x, scales.centre[0] + scales.spread[0] * out[:, 0], scales.spread[0] * spread
            ),
            "flag": lambda x: stats.bernoulli.pmf(x, 1 / (1 + np.exp(-out[:, 1]))),
            "falls": lambda x: stats.poisson.pmf(x, np.exp(out[:, 2])),
            "colour": lambda x: (
                np.exp(out[:, 3 + ["blue", "green", "red"].index(x)]) / np.exp(out[:, 3:]).sum(1)
            ),
        }
        density = np.prod(
            [
                stats.norm.pdf(grid, mean, np.sqrt(variance)),
                *(f(row[n]) for n, f in terms.items() if row[n] is not None),
            ],
            axis=0,
        )
        assert found == pytest.approx(np.log(np.trapezoid(density, grid)), abs=0.15)


def test_later_rows_and_batch_mates_change_nothing(awkward):
    model, cohort = awkward[0], awkward[1][:40]
    is_later = cohort.shards[0].times[:, None] > 3
    other = changed(
        cohort,
        features=lambda x: np.where(is_later, np.nan, x),
        treatments=lambda u: np.where(is_later, 1 - u, u),
    )
    found = model.forecast(cohort, horizons=[1, 4], origin=3)
    assert_close(model.forecast(other, horizons=[1, 4], origin=3)[:, 4:], found[:, 4:])
    assert_close(*(model.filter(c).filter(pl.col("time") <= 3)[:, 2:] for c in (cohort, other)))
    assert_close(
        model.forecast(cohort[7], horizons=[1, 4], origin=3)[:, 4:],
        found.filter(id=cohort.ids[7])[:, 4:],
        1e-4,
    )
    assert_close(model.elbo(cohort[7]), model.elbo(cohort)[7], 1e-4)


def test_the_mechanisms_have_their_properties(awkward):
    model, cohort = awkward
    w, clock = model._engine.weights, np.r_[np.linspace(0, 6, 6001), 500]
    control = np.c_[np.ones((len(clock), 2)), np.tile(np.eye(5)[1], (len(clock), 1)), clock]
    z = np.ones((len(clock), 1))
    response = network.mechanisms(w, z, control)[1][2][:, 0]
    assert_close(response[[0, -1]], [0, w["lasting"][0]])
    assert np.abs(np.diff(response[:-1])).max() < 0.01 * np.ptp(response)
    assert_close(sum(network.attended(w, z, control)[0]), 1)
    assert_close(model.mechanisms(cohort[:30]).group_by("feature").agg(pl.sum("share"))["share"], 1)


def test_a_line_of_therapy_begins_when_a_treatment_starts(awkward):
    table = (
        awkward[1][0]
        .to_wide()[[0] * 7]
        .with_columns(time=pl.Series([0, 1, 3, 4, 6, 7, 9]), drug=pl.Series([0, 1, 1, 0, 1, 1, 1]))
    )
    lines = awkward[0].therapy_lines(pc.read(table, like=awkward[0]))
    assert lines["line"].to_list() == [0, 0, 1, 1, 1, 2, 2]
    assert_close(lines["clock"], [0, 1, 2, 3, 5, 1, 3])


def test_samples_read_back_and_resemble_the_data(awkward, tmp_path):
    model, cohort = awkward
    model.sample(500, 4).save(tmp_path / "drawn.pcc")
    found = pc.compare_cohorts(cohort, pc.read(tmp_path / "drawn.pcc"))
    assert len(found) == 6 and found["distance"].max() < 0.2
    shuffled = replace(
        cohort,
        shards=(
            replace(
                cohort.shards[0],
                features=np.random.default_rng(0).permuted(cohort.shards[0].features, axis=0),
            ),
        ),
    )
    apart = pc.compare_cohorts(cohort, shuffled).filter(feature="level")
    assert (
        apart[0, "distance"] == 0
        and apart[0, "correlation_gap"] > 0.5
        and abs(apart[0, "persistence_synthetic"]) < 0.1
    )
    assert "mechanisms" in pc.report(model, cohort[:30], replicates=100).tables


@given(st.lists(st.integers(1, 9), min_size=1, max_size=20))
def test_lanes_hold_each_record_once_and_whole(lengths):
    offsets = offsets_of(np.array(lengths))
    lanes = lanes_of(offsets, 9, np.arange(len(lengths)))
    assert sorted(lanes[lanes >= 0]) == list(range(offsets[-1]))
    is_inside = (lanes >= 0) & ~np.isin(lanes, offsets)
    assert (np.diff(lanes, prepend=-9)[is_inside] == 1).all()
