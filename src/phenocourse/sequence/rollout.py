"""G-computation: paths drawn forward from each record's origin, under a plan."""

import zlib
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from phenocourse.cohort.shard import Shard, carried_forward
from phenocourse.errors import InputError
from phenocourse.sequence.engine import Belief, Engine, taken
from phenocourse.sequence.forecasting import Origins
from phenocourse.sequence.hazard import Hazard
from phenocourse.sequence.mixtures import Predictive
from phenocourse.sequence.plans import Plan
from phenocourse.sequence.preparation import SequencePreparation

_NOISE_LINES = 2**14
_MOST_STEPS = 2000


class _Paths(NamedTuple):
    state: Belief
    alive: np.ndarray
    # In usual gaps, since time zero.
    time: np.ndarray
    # The probability of having left by the competing event, which counts as survival.
    competing: np.ndarray


@dataclass(frozen=True)
class Rollout:
    """Every plan meets the same random numbers, which a record's id alone decides.

    Paths move in usual gaps, and stop also where any plan `changes`: after those horizons. Other
    horizons are side trips, so that listing one changes no other's result.

    Discrete states under a fixed plan are enumerated instead, which is exact: each is one path,
    weighted by its probability.
    """

    engine: Engine
    preparation: SequencePreparation
    hazard: Hazard | None
    ahead: np.ndarray
    changes: np.ndarray
    columns: np.ndarray
    paths: int
    seed: int

    def run(self, shard: Shard, origins: Origins, plan: Plan) -> np.ndarray:
        """Records by horizons by: each column's mean among survivors, and then survival."""
        engine, preparation, scales = self.engine, self.preparation, self.preparation.columns
        if origins.lag.max() > 1e-6 * preparation.clock.usual:
            raise InputError("The origin lies between this model's steps. Choose a row's time.")
        state_count = 0 if plan.rules else engine.discrete_state_count
        path_count = state_count or self.paths
        record = np.repeat(np.arange(len(origins.records)), path_count)
        starts = np.array([zlib.crc32(id.encode()) for id in shard.ids[origins.records]])
        lines = (2 * starts[:, None] + np.arange(path_count)).ravel() % _NOISE_LINES
        last, covariates = origins.treatments[record], origins.covariates[record]

        def noise(size: int, *key: int) -> np.ndarray:
            """In pairs of opposite sign, so that a linear model's means are exact."""
            half = np.random.default_rng([self.seed, *key]).normal(
                size=(_NOISE_LINES // 2, 1, size)
            )
            return np.hstack([half, -half]).reshape(_NOISE_LINES, size)[lines]

        def moved(own: _Paths, gap: float, doses: np.ndarray, move: int) -> _Paths:
            rates, competing = np.zeros(len(record)), own.competing
            if self.hazard:
                rates, competing_rates = self.hazard.rates(own.state, doses, covariates, own.time)
                rates = rates + competing_rates
                leaving = own.alive * -np.expm1(-gap * rates)
                competing = competing + leaving * competing_rates / np.maximum(rates, 1e-300)
            belief, share = engine.survivors(
                engine.advanced(own.state, np.full(len(record), gap), doses, covariates)
            )
            alive = own.alive * share * np.exp(-gap * rates)
            if state_count:
                flows = (alive[:, None] * belief[0]).reshape(-1, state_count, state_count)
                return _Paths(own.state, flows.sum(1).ravel(), own.time + gap, competing)
            state = engine.drawn(belief, noise(engine.noise_size, 1, move))
            return _Paths(state, alive, own.time + gap, competing)

        measured = latest_values(preparation, shard)[origins.rows]
        values = {rule.column: measured[record, rule.column] for rule in plan.rules}
        state: Belief
        if state_count:
            state = (np.tile(np.eye(state_count), (len(origins.records), 1)),)
            alive = state_count * origins.belief[0].ravel()
        else:
            state = engine.drawn(taken(origins.belief, record), noise(engine.noise_size, 0, 0))
            alive = np.ones(len(record))
        now = _Paths(state, alive, origins.times[record] / preparation.clock.usual, 0 * alive)
        ends = np.cumsum(preparation.steps(np.diff(self.ahead, prepend=0))).round(6)
        if ends[-1] > _MOST_STEPS:
            raise InputError(f"The last horizon is over {_MOST_STEPS:,} usual gaps ahead.")
        stops = np.unique(np.r_[np.arange(ends[-1]), ends[self.changes], ends[-1]])
        found: list[np.ndarray] = []
        for move, (start, stop) in enumerate(pairwise(stops)):
            doses = preparation.treatments(plan.given(len(found), last, values))
            for end in ends[(ends > start) & (ends < stop)]:
                found.append(self._means(moved(now, end - start, doses, move), doses, path_count))
            now = moved(now, stop - start, doses, move)
            if stop in ends:
                found.append(self._means(now, doses, path_count))
            if values and not stop % 1:
                seen, own = (
                    Predictive(engine.expected(now.state, doses), scales),
                    noise(len(scales.kinds), 2, move),
                )
                values = {j: seen.of(slice(None), j).drawn(own[:, j]) for j in values}
        return np.stack(found, axis=1)

    def _means(self, own: _Paths, doses: np.ndarray, path_count: int) -> np.ndarray:
        expected = Predictive(
            self.engine.expected(own.state, doses), self.preparation.columns
        ).bounded()
        weights = own.alive.reshape(-1, path_count) + 1e-300
        means = (
            np.average(expected.of(slice(None), j).mean().reshape(weights.shape), 1, weights)
            for j in self.columns
        )
        return np.column_stack([*means, (weights + own.competing.reshape(weights.shape)).mean(1)])


def latest_values(preparation: SequencePreparation, shard: Shard) -> np.ndarray:
    """At each row, each column's latest value that is not wild, in the user's units."""
    return carried_forward(preparation.columns.tame(shard.features), shard.offsets)
