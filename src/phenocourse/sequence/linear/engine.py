"""A linear state-space model's parameters, applied to records."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from phenocourse.cohort.shard import Shard, record_adder
from phenocourse.core.stacks import applied, normal_draws, symmetric
from phenocourse.sequence.engine import Belief, Engine, latent_columns
from phenocourse.sequence.linear import dynamics
from phenocourse.sequence.linear.dynamics import Moves, covariance_of
from phenocourse.sequence.linear.kalman import Records, System
from phenocourse.sequence.mixtures import Mixture
from phenocourse.sequence.preparation import SequencePreparation, gaps_of

# A flag or a count is a rounded normal value. This is the variance of that rounding.
ROUNDING = 1 / 12
_SHORTEST_GAP = 1e-7


class Parameters(NamedTuple):
    """Covariances are held as `dynamics.root_of` gives them."""

    start: np.ndarray
    start_root: np.ndarray
    drift: np.ndarray
    noise_root: np.ndarray
    loadings: np.ndarray
    log_variances: np.ndarray


@dataclass(frozen=True)
class Linear(Engine):
    """A belief is a mean and a covariance."""

    preparation: SequencePreparation
    parameters: Parameters

    @cached_property
    def modelled(self) -> np.ndarray:
        return self.preparation.columns.modelled

    @cached_property
    def rounding(self) -> np.ndarray:
        return ROUNDING * ~self.preparation.columns.of_kind("continuous")[self.modelled]

    @cached_property
    def variances(self) -> np.ndarray:
        return np.maximum(
            np.exp(self.parameters.log_variances), self.preparation.columns.floor[self.modelled]
        )

    def system(self, moves: Moves) -> System:
        own = self.parameters
        return System(own.start, covariance_of(own.start_root), moves, own.loadings, self.variances)

    def moves(self, gaps: np.ndarray) -> Moves:
        given = self.parameters.drift, covariance_of(self.parameters.noise_root), gaps
        return (
            dynamics.continuous(*given)[0]
            if self.preparation.clock.is_continuous
            else dynamics.discrete(*given)
        )

    def log_likelihoods(self, visits: Shard) -> np.ndarray:
        """With flags or counts, a lower bound: the mean over the values that round to them."""
        records, system = self._laid_out(visits)
        is_known = ~np.isnan(visits.features[:, self.modelled])
        rounded = record_adder(visits.offsets) @ (is_known @ (self.rounding / self.variances)) / 2
        return records.states(system, False).evidence - rounded

    def beliefs(self, visits: Shard, smooth: bool) -> Belief:
        records, system = self._laid_out(visits)
        found, packed = records.states(system, smooth), records.packed
        return packed.unpacked(found.means.T), found.covariances[packed.unpacked(records.like)]

    def advanced(
        self, belief: Belief, gaps: np.ndarray, doses: np.ndarray, covariates: np.ndarray
    ) -> Belief:
        (means, covariances), (seen, kind) = belief, np.unique(gaps, return_inverse=True)
        maps, noise = (part[kind] if len(seen) > 1 else part for part in self.moves(seen))
        A = maps[..., : means.shape[1]]
        return (
            applied(maps, np.c_[means, np.ones(len(means)), covariates, doses]),
            symmetric(A @ covariances @ A.mT + noise),
        )

    def expected(self, belief: Belief, doses: np.ndarray) -> Mixture:
        (states, covariances), loadings = belief, self.parameters.loadings[:, :-1]
        shape = len(states), 1, len(self.preparation.columns.kinds)
        means, variances = np.zeros(shape), np.ones(shape)
        means[:, 0, self.modelled] = states @ loadings.T + self.parameters.loadings[:, -1]
        squares = (loadings[:, :, None] * loadings[:, None]).reshape(len(loadings), -1)
        variances[:, 0, self.modelled] = (
            covariances.reshape(-1, squares.shape[1]) @ squares.T + self.variances
        )
        return Mixture(np.ones((len(states), 1)), means, variances)

    def first(self, covariates: np.ndarray) -> Belief:
        means = np.c_[np.ones(len(covariates)), covariates] @ self.parameters.start.T
        return means, covariance_of(self.parameters.start_root)[None]

    @property
    def noise_size(self) -> int:
        return len(self.parameters.start)

    def drawn(self, belief: Belief, noise: np.ndarray) -> Belief:
        return normal_draws(belief[0], belief[1], noise), np.zeros(
            (1, self.noise_size, self.noise_size)
        )

    def columns(self, belief: Belief) -> dict[str, np.ndarray]:
        return latent_columns(belief[0], np.sqrt(np.einsum("nll->nl", belief[1]).clip(0)))

    def state(self) -> dict[str, Any]:
        return self.parameters._asdict()

    def _laid_out(self, visits: Shard) -> tuple[Records, System]:
        steps = np.ones(len(visits.times) + 1)
        steps[:-1][~visits.is_first] = later_gaps(self.preparation, visits)
        gaps, kind = np.unique(steps, return_inverse=True)
        return Records(visits, visits.features[:, self.modelled], kind[:-1]), self.system(
            self.moves(gaps)
        )


def later_gaps(preparation: SequencePreparation, visits: Shard) -> np.ndarray:
    """Those that lead to the rows after each record's first."""
    return np.maximum(preparation.steps(gaps_of(visits)[~visits.is_first]), _SHORTEST_GAP)
