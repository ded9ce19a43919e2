"""EM for the linear state-space model."""

from dataclasses import replace
from functools import partial

import numpy as np

from phenocourse.cohort.shard import Shard, carried_forward
from phenocourse.core.ascent import Ascent, AscentResult
from phenocourse.core.progress import progress_bar
from phenocourse.core.shards import map_sum
from phenocourse.sequence.linear import dynamics
from phenocourse.sequence.linear.dynamics import (
    Moves,
    Pairs,
    covariance_of,
    fit_of,
    regressed,
    root_of,
)
from phenocourse.sequence.linear.engine import Linear, Parameters
from phenocourse.sequence.linear.gaps import Gaps
from phenocourse.sequence.linear.kalman import Moments, Records, System
from phenocourse.sequence.preparation import SequencePreparation
from phenocourse.sequence.settings import LinearStateSpaceSettings
from phenocourse.sequence.visits import Visits

_BLOCK_CELLS = 2**23
# Of each latent over a usual gap, in the prior and at the start.
_PERSISTENCE = 0.9
# The prior's weight on the loadings is slight, as it has no more to do than fix their scale.
_ON_LOADINGS = 0.01
_START_ROWS = 20_000
_MANY_ROWS, _FIRST_ROWS = 1_000_000, 50_000


class Problem:
    """The prior is a few imaginary visits, whose moments are added to the real ones."""

    def __init__(
        self, preparation: SequencePreparation, visits: Visits, size: int, weight: float
    ) -> None:
        self.preparation, self.size = preparation, size
        gaps, columns = Gaps.of(preparation, visits), preparation.columns.modelled
        baseline, doses = 1 + len(preparation.covariates.names), len(preparation.treatments.names)
        self.gaps, self.blocks = (
            gaps.lengths,
            visits.blocks(
                max(_BLOCK_CELLS // max(size**2, len(columns)), 2000),
                partial(_records, preparation, gaps),
                8 * (3 * len(columns) * (1 + len(visits) / visits.rows) + baseline + doses + 12),
            ),
        )
        joint = np.eye(2 * size + baseline + doses)
        joint[:size, size : 2 * size] = joint[size : 2 * size, :size] = _PERSISTENCE * np.eye(size)
        self.prior_pairs = Pairs(np.full(1, weight), weight * joint[None])
        means, variances = (
            own[columns] for own in (preparation.columns.mean, preparation.columns.variance)
        )
        products = np.c_[np.zeros((len(columns), size)), means]
        emitted = (
            np.tile(np.eye(size + 1), (len(columns), 1, 1)),
            products,
            means**2 + variances + 0.01,
        )
        self.prior = Moments(
            weight * np.eye(size + baseline), *(_ON_LOADINGS * weight * part for part in emitted)
        )

    def step(self, parameters: Parameters, _: None = None) -> tuple[float, Parameters, None]:
        engine, size = Linear(self.preparation, parameters), self.size
        improved = None
        if self.preparation.clock.is_continuous:
            moves, improved = dynamics.continuous(
                parameters.drift, covariance_of(parameters.noise_root), self.gaps
            )
        else:
            moves = engine.moves(self.gaps)
        system = engine.system(moves)
        evidence, moments, pairs = self.blocks.sum(partial(_expected, system))
        usual = np.flatnonzero(self.gaps == 1)
        evidence += (
            fit_of(Moves(*(part[usual] for part in moves)), self.prior_pairs)[0]
            + fit_of(
                Moves(system.start[None], system.spread[None]),
                Pairs(self.prior_pairs.counts, self.prior.first[None]),
            )[0]
            - (self.prior.grams[:, -1, -1] @ np.log(system.variances)) / 2
            - (
                (_misses(self.prior, system.loadings) + moments.grams[:, -1, -1] * engine.rounding)
                / system.variances
            ).sum()
            / 2
        )
        for whole, prior in zip(pairs, self.prior_pairs, strict=True):
            whole[usual] += prior
        rounded = moments.grams[:, -1, -1] * engine.rounding
        moments = Moments(*(own + prior for own, prior in zip(moments, self.prior, strict=True)))
        loadings = np.linalg.solve(moments.grams, moments.products[..., None])[..., 0]
        variances = (_misses(moments, loadings) + rounded) / moments.grams[:, -1, -1]
        return (
            evidence,
            Parameters(
                *regressed(moments.first, moments.first[size, size], size),
                *(
                    improved(pairs)
                    if improved
                    else regressed(pairs.squares[0], pairs.counts[0], size)
                ),
                loadings,
                np.log(np.maximum(variances, self.preparation.columns.floor[engine.modelled])),
            ),
            None,
        )


def fitted(
    preparation: SequencePreparation,
    visits: Visits,
    size: int,
    settings: LinearStateSpaceSettings,
    rng: np.random.Generator,
) -> tuple[Linear, AscentResult]:
    start, problems = first_guess(preparation, visits, size, rng), [visits]
    if visits.rows > _MANY_ROWS:
        # Most of the way is as well walked on a sample, where a step is far shorter.
        records = visits.drawn(visits.bounded(_FIRST_ROWS), 50, rng)
        problems.insert(0, Visits.held(visits.take(records)))
    earlier: list[float] = []
    with progress_bar("Fitting", None, "iterations", settings.progress) as advance:
        for own in problems:
            problem = Problem(preparation, own, size, settings.prior)
            ascent = Ascent(problem.step, start)
            gain = settings.tolerance * own.rows
            result = ascent.run(gain, settings.max_iterations, advance, earlier)
            start, earlier = ascent.parameters, ascent.objectives
            if result.is_interrupted:
                break
    return _in_standard_form(Linear(preparation, ascent.parameters), problem), result


def first_guess(
    preparation: SequencePreparation, visits: Visits, size: int, rng: np.random.Generator
) -> Parameters:
    """Principal components. Latents beyond the features repeat them, and fade sooner."""
    scales = preparation.columns
    sample = visits.take(visits.drawn(visits.bounded(_START_ROWS), 50, rng))
    means, spreads = (
        scales.mean[scales.is_modelled],
        np.sqrt(scales.variance[scales.is_modelled] + 1e-3),
    )
    values = np.nan_to_num(
        (carried_forward(sample.features[:, scales.is_modelled], sample.offsets) - means) / spreads
    ).clip(-5, 5)
    strengths, vectors = np.linalg.eigh(values.T @ values / len(values))
    vectors *= np.sign(vectors[np.abs(vectors).argmax(0), np.arange(len(vectors))])
    repeat, place = np.divmod(np.arange(size), len(means))
    loadings = (vectors * np.sqrt(0.8 * strengths.clip(0.01)))[:, ::-1][:, place] / (1 + repeat)
    variances = (1 - np.square(loadings).sum(1)).clip(0.2) * spreads**2
    persistence = _PERSISTENCE ** (1 + 5 * repeat + np.arange(size) / size)
    drift = np.zeros((size, size + 1 + sample.covariates.shape[1] + sample.treatments.shape[1]))
    is_continuous = preparation.clock.is_continuous
    drift[:, :size] = np.diag(np.log(persistence) if is_continuous else persistence)
    noise = np.diag(-2 * np.log(persistence) if is_continuous else 1 - persistence**2)
    start = np.zeros((size, 1 + sample.covariates.shape[1]))
    return Parameters(
        start,
        np.zeros((size, size)),
        drift,
        root_of(noise),
        np.c_[loadings * spreads[:, None], means],
        np.log(variances),
    )


def _records(preparation: SequencePreparation, gaps: Gaps, visits: Shard) -> Records:
    values = visits.features[:, preparation.columns.modelled]
    return Records(visits, values, gaps.of_rows(preparation, visits))


def _expected(system: System, blocks: list[Records]) -> tuple[float, Moments, Pairs]:
    """One part's E-step. A wild guess may overflow, and is then turned down."""

    def sums(records: Records) -> tuple[float, Moments, Pairs]:
        states = records.states(system, True)
        return states.evidence.sum(), *records.moments(states, len(system.moves.maps))

    with np.errstate(all="ignore"):
        return map_sum(sums, blocks)


def _squares(system: System, blocks: list[Records]) -> np.ndarray:
    """Of the smoothed states, and 1."""

    def sums(records: Records) -> np.ndarray:
        states = records.states(system, True)
        extended = np.c_[states.means.T, np.ones(states.means.shape[1])]
        squares = extended.T @ extended
        squares[:-1, :-1] += np.tensordot(records.repeats, states.covariances, 1)
        return squares

    return map_sum(sums, blocks)


def _misses(moments: Moments, loadings: np.ndarray) -> np.ndarray:
    return moments.squares + np.einsum(
        "di,di->d",
        loadings,
        np.einsum("dij,dj->di", moments.grams, loadings) - 2 * moments.products,
    )


def _in_standard_form(engine: Linear, problem: Problem) -> Linear:
    """The same model, with uncorrelated latents in order of how much they move the features.

    Each is then in the features' standard deviations, as a principal component is.
    """
    own, size, scales = engine.parameters, problem.size, engine.preparation.columns
    system = engine.system(engine.moves(problem.gaps))
    squares = problem.blocks.sum(partial(_squares, system))
    lower = np.linalg.cholesky(covariance_of(regressed(squares, squares[-1, -1], size)[1]))
    standard = (
        own.loadings[:, :size]
        / np.sqrt(scales.variance[engine.modelled].clip(1e-3))[:, None]
        @ lower
    )
    strengths, vectors = (part[..., ::-1] for part in np.linalg.eigh(standard.T @ standard))
    turned = standard @ vectors
    vectors = vectors * np.where(turned[np.abs(turned).argmax(0), np.arange(size)] < 0, -1, 1)
    back = lower @ vectors / np.sqrt(strengths.clip(0.01 * strengths[0] + 1e-12))
    forth = np.linalg.inv(back)
    return replace(
        engine,
        parameters=Parameters(
            forth @ own.start,
            root_of(forth @ covariance_of(own.start_root) @ forth.T),
            forth @ np.c_[own.drift[:, :size] @ back, own.drift[:, size:]],
            root_of(forth @ covariance_of(own.noise_root) @ forth.T),
            np.c_[own.loadings[:, :size] @ back, own.loadings[:, size]],
            own.log_variances,
        ),
    )
