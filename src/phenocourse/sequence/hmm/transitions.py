"""Moves between states. An edge's rate is exp(inputs · weights), with 1 as the first input.

In discrete time staying is an edge too, and each state's rates are normalised. Either way, EM's
update is a Poisson regression of the expected moves on the expected exposure.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from phenocourse.core.stacks import exponentials
from phenocourse.sequence.packing import distinct

# An imaginary count on each edge, and in continuous time its rate for each usual gap.
PSEUDOCOUNT, _PRIOR_RATE = 0.01, 0.1
# Rates are published, so the prior must not show in their fourth figure.
_FOR_RATES = 0.001
_LOG_RATES = -40.0, 14.0


class Legs(NamedTuple):
    """The distinct ways from one row to the next. One that `is_fatal` ends at a timed death."""

    gaps: np.ndarray
    inputs: np.ndarray
    is_fatal: np.ndarray

    @classmethod
    def of(
        cls, gaps: np.ndarray, inputs: np.ndarray, is_fatal: np.ndarray | None = None
    ) -> tuple[Legs, np.ndarray]:
        """Also which of them each one is."""
        is_fatal = np.zeros(len(gaps), bool) if is_fatal is None else is_fatal
        at, kind = distinct(np.column_stack([gaps, inputs, is_fatal]))
        return cls(gaps[at], np.c_[np.ones(len(at)), inputs[at]], is_fatal[at]), kind


class Flows(NamedTuple):
    """For each edge, sums of the inputs over the moves made, and their squares over those due."""

    made: np.ndarray
    due: np.ndarray


@dataclass(frozen=True)
class Transitions:
    allowed: np.ndarray
    is_continuous: bool
    death: int
    ridge: float

    @cached_property
    def edges(self) -> tuple[np.ndarray, ...]:
        return np.nonzero(
            self.allowed | (np.eye(len(self.allowed), dtype=bool) & (not self.is_continuous))
        )

    @property
    def _pseudocount(self) -> float:
        return _FOR_RATES if self.is_continuous else PSEUDOCOUNT

    def rates(self, weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """A generator for each line of inputs or, in discrete time, the matrix of one step."""
        size = len(self.allowed)
        rates = np.zeros((len(inputs), size, size))
        rates[:, self.edges[0], self.edges[1]] = np.exp((inputs @ weights.T).clip(*_LOG_RATES))
        if not self.is_continuous:
            return rates / rates.sum(2, keepdims=True)
        return rates - rates.sum(2, keepdims=True) * np.eye(size)

    def over(self, rates: np.ndarray, gaps: np.ndarray) -> np.ndarray:
        if self.is_continuous:
            return exponentials(rates * gaps[:, None, None])[0].clip(0)
        moves = rates.copy()
        for steps in np.unique(gaps[gaps != 1]):
            moves[gaps == steps] = np.linalg.matrix_power(rates[gaps == steps], int(steps))
        return moves

    def moves(
        self, weights: np.ndarray, legs: Legs
    ) -> tuple[np.ndarray, Callable[[np.ndarray], Flows]]:
        """The matrices, and what turns the posterior's pairs into flows."""
        rates = self.rates(weights, legs.inputs)
        if not self.is_continuous:
            return self.over(rates, legs.gaps), lambda pairs: self._flows(
                legs, pairs, pairs.sum(2, keepdims=True) * rates
            )
        plain, pull_back = exponentials(rates * legs.gaps[:, None, None])
        moves, fatal = plain.clip(0), np.flatnonzero(legs.is_fatal)
        dying = rates[fatal, :, self.death]
        moves[fatal, :, self.death] = np.einsum("njk,nk->nj", moves[fatal], dying)

        def flows(pairs: np.ndarray) -> Flows:
            slopes = np.divide(pairs, moves, out=np.zeros_like(pairs), where=moves > 1e-290)
            last = slopes[fatal, :, self.death]
            slopes[fatal] = last[:, :, None] * dying[:, None]
            slopes = pull_back(slopes) * legs.gaps[:, None, None]
            made = slopes * rates
            made[fatal, :, self.death] += np.einsum("nj,njk->nk", last, plain[fatal]) * dying
            return self._flows(legs, made, np.einsum("njj->nj", slopes)[:, :, None] * rates)

        return moves, flows

    def penalty(self, weights: np.ndarray) -> float:
        own = self._usual(weights)
        exposure = own.sum() / _PRIOR_RATE if self.is_continuous else 0
        return float(
            self._pseudocount * (np.log(own).sum() - exposure)
            - self.ridge / 2 * np.square(weights[:, 1:]).sum()
        )

    def information(self, weights: np.ndarray, flows: Flows) -> tuple[np.ndarray, np.ndarray]:
        """The objective's slope in each edge's weights, and its curvature were the paths known."""
        made, due = self._with_prior(weights, flows)
        return self._newton(weights, made, due)

    def updated(self, weights: np.ndarray, flows: Flows) -> np.ndarray:
        """The best intercepts, then a Newton step."""
        made, due = self._with_prior(weights, flows)
        ratios = made[:, 0] / due[:, 0, 0]
        slope, curvature = self._newton(weights, made, due * ratios[:, None, None])
        step = np.linalg.solve(curvature, slope[..., None])[..., 0]
        step /= np.maximum(np.linalg.norm(step, axis=1, keepdims=True), 1)
        step[:, 0] += np.log(ratios)
        if not self.is_continuous:
            # Only differences within a state count, so this costs nothing, and eases the ridge.
            same = self.edges[0][:, None] == self.edges[0]
            step -= same @ (weights + step) / same.sum(1, keepdims=True)
        return weights + step

    def _flows(self, legs: Legs, made: np.ndarray, due: np.ndarray) -> Flows:
        x, (source, target) = legs.inputs, self.edges
        squares = due[:, source, target].clip(0).T @ (x[:, :, None] * x[:, None]).reshape(
            len(x), x.shape[1] ** 2
        )
        return Flows(
            made[:, source, target].clip(0).T @ x, squares.reshape(-1, x.shape[1], x.shape[1])
        )

    def _usual(self, weights: np.ndarray) -> np.ndarray:
        return self.rates(weights, np.eye(1, weights.shape[1]))[0][self.edges]

    def _with_prior(self, weights: np.ndarray, flows: Flows) -> Flows:
        made, due = flows.made.copy(), flows.due.copy()
        exposure = (
            1 / _PRIOR_RATE if self.is_continuous else np.bincount(self.edges[0])[self.edges[0]]
        )
        made[:, 0] += self._pseudocount
        due[:, 0, 0] += self._pseudocount * exposure * self._usual(weights)
        return Flows(made, due)

    def _newton(
        self, weights: np.ndarray, made: np.ndarray, due: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        ridge = self.ridge * (np.arange(weights.shape[1]) > 0)
        return made - due[:, 0] - ridge * weights, due + np.diag(ridge)
