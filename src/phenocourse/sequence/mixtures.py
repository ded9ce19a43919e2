"""What a model expects of a row: for each feature, a mixture of simple distributions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri, pdtr, pdtrik

from phenocourse.errors import InputError
from phenocourse.sequence.scales import Scales

_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(16)
_BISECTIONS = 22
_ATOMS = 64
# In standard deviations.
_RUNAWAY = 100


class Mixture(NamedTuple):
    """`weights` are rows by components. The rest add columns, and may have one row for all.

    A flag's mean is its chance. A count is Poisson where its variance is NaN.
    """

    weights: np.ndarray
    means: np.ndarray
    variances: np.ndarray


@dataclass(frozen=True)
class Marginal:
    """One column's mixture. Each result has a value for each row, in the user's units."""

    weights: np.ndarray
    means: np.ndarray
    deviations: np.ndarray
    kind: str
    decoded: Callable[[np.ndarray], np.ndarray]

    def mean(self) -> np.ndarray:
        own = self.means
        if self.kind == "normal":
            nodes = self.decoded(own[..., None] + self.deviations[..., None] * _NODES)
            own = nodes @ (_NODE_WEIGHTS / _NODE_WEIGHTS.sum())
        return (self.weights * own).sum(1)

    def quantile(self, level: float) -> np.ndarray:
        if self.kind == "flag":
            return (self.mean() > 1 - level) * 1.0
        own = self._quantiles(np.array([level]))[..., 0]
        low, high = own.min(1) - (self.kind == "poisson"), own.max(1)
        for _ in range(_BISECTIONS if own.shape[1] > 1 else 0):
            middle = (low + high) / 2
            is_short = (self.weights * self._below(middle[:, None])).sum(1) < level
            low, high = np.where(is_short, middle, low), np.where(is_short, high, middle)
        return np.broadcast_to(
            high.round() if self.kind == "poisson" else self.decoded(high), len(self.weights)
        )

    def covers(self, truth: np.ndarray, level: float) -> np.ndarray:
        return (self.quantile(0.5 - level / 2) <= truth) & (truth <= self.quantile(0.5 + level / 2))

    def crps(self, truth: np.ndarray) -> np.ndarray:
        """The continuous ranked probability score. A flag's is its Brier score."""
        if self.kind == "flag":
            return np.square(self.mean() - truth)
        count = max(_ATOMS // int(np.sqrt(self.weights.shape[1])), 4)
        atoms = self.decoded(self._quantiles((np.arange(count) + 0.5) / count))
        return crps_of_atoms(
            atoms.reshape(len(atoms), -1), np.repeat(self.weights / count, count, axis=1), truth
        )

    def drawn(self, noise: np.ndarray) -> np.ndarray:
        """From standard normal values, where the weights are all on one component."""
        means, deviations = ((self.weights * own).sum(1) for own in (self.means, self.deviations))
        if self.kind == "normal":
            return self.decoded(means + deviations * noise)
        return (
            (ndtr(noise) < means) * 1.0
            if self.kind == "flag"
            else _poisson_quantiles(ndtr(noise), means)
        )

    def _quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Of each component, along a new last axis."""
        if self.kind == "normal":
            return self.means[..., None] + self.deviations[..., None] * ndtri(levels)
        rates, place = np.unique(self.means, return_inverse=True)
        return _poisson_quantiles(levels, rates[:, None])[place.reshape(self.means.shape)]

    def _below(self, values: np.ndarray) -> np.ndarray:
        if self.kind == "normal":
            return ndtr((values - self.means) / self.deviations)
        return pdtr(np.floor(values).clip(0), self.means) * (values >= 0)


@dataclass(frozen=True)
class Predictive:
    """Each result is rows by columns, in the user's units."""

    mixture: Mixture
    scales: Scales

    def bounded(self) -> Predictive:
        """Itself, unless a simulation has run away."""
        if not (
            np.abs(self.mixture.means[..., self.scales.of_kind("continuous")]) < _RUNAWAY
        ).all():
            raise InputError(
                "The model's paths grow without bound so far ahead. Ask for fewer steps, or "
                "nearer horizons."
            )
        return self

    def of(self, rows: Any, column: Any) -> Marginal:
        weights, means, variances = (
            own[rows] if len(own) == len(self.mixture.weights) else own for own in self.mixture
        )
        kind, own, deviations = (
            self.scales.kinds[column],
            means[..., column],
            np.sqrt(variances[..., column]),
        )

        def decoded(scaled: np.ndarray) -> np.ndarray:
            values = self.scales.decoded(scaled[..., None], [column])[..., 0]
            return values.round() if kind == "count" else values

        if kind in ("binary", "categorical") and self.scales.is_modelled[column]:
            owners = self.scales.indicators.owners
            total = (
                means[..., owners == owners[column]].clip(1e-12, 1).sum(2)
                if kind == "categorical"
                else 1
            )
            return Marginal(weights, own.clip(1e-12, 1) / total, deviations, "flag", decoded)
        return Marginal(
            weights, own, deviations, "poisson" if np.isnan(deviations).any() else "normal", decoded
        )

    def mean(self) -> np.ndarray:
        return self._each(Marginal.mean)

    def quantile(self, level: float) -> np.ndarray:
        return self._each(lambda one: one.quantile(level))

    def drawn(self, rng: np.random.Generator) -> np.ndarray:
        """A stored value for each variable."""
        values = self._each(lambda one: one.drawn(rng.normal(size=len(one.weights))))
        for j in np.flatnonzero(self.scales.of_kind("categorical")):
            values[:, j] = np.log(self.of(slice(None), j).mean()) + rng.gumbel(size=len(values))
        return self.scales.indicators.collapse(values)

    def _each(self, result: Callable[[Marginal], np.ndarray]) -> np.ndarray:
        return np.column_stack(
            [result(self.of(slice(None), j)) for j in range(len(self.scales.kinds))]
        )


def crps_of_atoms(atoms: np.ndarray, weights: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Of a distribution that has these weights on these values, in each row."""
    order = np.argsort(atoms, axis=1, kind="stable")
    misses, weights = (
        np.take_along_axis(atoms, order, axis=1) - truth[:, None],
        np.take_along_axis(weights, order, axis=1),
    )
    return 2 * (weights * misses * ((misses > 0) - np.cumsum(weights, axis=1) + weights / 2)).sum(1)


def _poisson_quantiles(levels: np.ndarray, rates: np.ndarray) -> np.ndarray:
    return np.where(
        np.exp(-rates) >= levels, 0, np.ceil(np.nan_to_num(pdtrik(levels, rates)) - 1e-9)
    )
