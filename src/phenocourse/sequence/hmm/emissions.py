"""What each state expects of the features. A row's log-likelihoods are one product with a design.

`locations` are states by terms by columns: the first term is a mean, a logit, or the log of a
chance or a rate; any others are the effects of doses on a continuous mean.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from phenocourse.sequence.hmm.transitions import PSEUDOCOUNT
from phenocourse.sequence.scales import Scales

# On a dose's effect, in rows. With a constant dose, nothing else would settle it.
_DOSE_RIDGE = 1.0


class Terms(NamedTuple):
    """By state and column: what multiplies value x term, value², and measured x term x term.

    The same shapes hold the weighted sums of those.
    """

    linear: np.ndarray
    square: np.ndarray
    constant: np.ndarray


class Design:
    """Products of values, masks and terms, by packed rows. Complete columns share one mask."""

    def __init__(
        self, values: np.ndarray, squares: np.ndarray, is_known: np.ndarray, terms: np.ndarray
    ) -> None:
        """Each is columns by rows, with zeros for gaps."""
        self.gappy = np.flatnonzero(~is_known.all(1))
        self.mask_of = np.zeros(len(values), int)
        self.mask_of[self.gappy] = np.arange(1, len(self.gappy) + 1)
        self.shapes = (
            (len(terms), len(values)),
            (len(squares),),
            (len(terms), len(terms), len(self.gappy) + 1),
        )
        self.ends = np.cumsum([np.prod(shape) for shape in self.shapes])
        self.matrix = np.empty((self.ends[-1], values.shape[1]))
        linear, square, constant = (
            part.reshape(*shape, values.shape[1])
            for part, shape in zip(np.split(self.matrix, self.ends[:-1]), self.shapes, strict=True)
        )
        np.multiply(terms[:, None], values, out=linear)
        square[:] = squares
        constant[:, :, 0] = terms[:, None] * terms
        np.multiply(constant[:, :, :1], is_known[self.gappy], out=constant[:, :, 1:])

    def logs(self, weights: Terms) -> np.ndarray:
        by_mask = weights.constant @ (self.mask_of[:, None] == np.arange(len(self.gappy) + 1))
        parts = weights.linear, weights.square, by_mask
        return np.hstack([part.reshape(len(part), -1) for part in parts]) @ self.matrix

    def sums(self, states: np.ndarray) -> Terms:
        parts = np.split(states @ self.matrix.T, self.ends[:-1], axis=1)
        linear, square, by_mask = (
            part.reshape(len(states), *shape)
            for part, shape in zip(parts, self.shapes, strict=True)
        )
        return Terms(linear, square, by_mask[..., self.mask_of])


@dataclass(frozen=True)
class Emissions:
    """`columns` are those that it models, with the continuous ones first."""

    scales: Scales
    columns: np.ndarray

    @classmethod
    def of(cls, scales: Scales, without: np.ndarray) -> Emissions:
        columns = np.concatenate(
            [
                np.flatnonzero(scales.of_kind(kind))
                for kind in ("continuous", "binary", "count", "categorical")
            ]
        )
        return cls(scales, columns[~np.isin(columns, without)])

    @cached_property
    def kinds(self) -> dict[str, np.ndarray]:
        return {
            kind: self.scales.of_kind(kind)[self.columns]
            for kind in ("continuous", "binary", "count", "categorical")
        }

    @cached_property
    def normal(self) -> slice:
        return slice(0, int(self.kinds["continuous"].sum()))

    def variances(self, log_variances: np.ndarray) -> np.ndarray:
        return np.maximum(np.exp(log_variances), self.scales.floor[self.columns[self.normal]])

    def means(self, locations: np.ndarray) -> np.ndarray:
        """With no dose."""
        own = locations[:, 0]
        amounts = np.exp(own.clip(-50, 50))
        owners = self.scales.indicators.owners[self.columns]
        totals = (
            np.add.reduceat(amounts, np.flatnonzero(np.diff(owners, prepend=-1)), axis=1)
            if len(owners)
            else amounts
        )
        shares = amounts / totals[:, np.cumsum(np.diff(owners, prepend=-1) != 0) - 1]
        return np.select(
            list(self.kinds.values()), [own, expit(own.clip(-30, 30)), amounts, shares]
        )

    def weights(self, locations: np.ndarray, log_variances: np.ndarray) -> Terms:
        size, terms, _ = locations.shape
        linear, constant = np.zeros(locations.shape), np.zeros((size, terms, *locations.shape[1:]))
        normal, other = self.normal, slice(self.normal.stop, None)
        if normal.stop < len(self.columns):
            means, is_binary = self.means(locations)[:, other], self.kinds["binary"][other]
            constant[:, 0, 0, other] = (
                np.log1p(-means * is_binary) - means * self.kinds["count"][other]
            )
            linear[:, 0, other] = np.log(means) - constant[:, 0, 0, other] * is_binary
        variances, own = self.variances(log_variances), locations[..., normal]
        linear[..., normal] = own / variances[:, None]
        constant[..., normal] = -own[:, None] * linear[:, :, None, normal] / 2
        constant[:, 0, 0, normal] -= np.log(2 * np.pi * variances) / 2
        return Terms(linear, -0.5 / variances, constant)

    def prior(self, terms: int) -> Terms:
        """The sums of a few imaginary rows, so that a state with no real ones is like everyone."""
        linear, constant = (
            np.zeros((terms, len(self.columns))),
            np.zeros((terms, terms, len(self.columns))),
        )
        means = self.scales.mean[self.columns]
        linear[0] = np.where(
            self.kinds["continuous"],
            0,
            np.where(self.kinds["binary"], 0.01 + 0.98 * means, means + 0.01),
        )
        constant[0, 0] = 1
        linear, constant = PSEUDOCOUNT * linear, PSEUDOCOUNT * constant
        constant[1:, 1:, self.normal] = _DOSE_RIDGE * np.eye(terms - 1)[..., None]
        return Terms(linear, np.full(self.normal.stop, PSEUDOCOUNT), constant)

    def penalty(self, weights: Terms) -> float:
        return float(
            sum(
                (w * p).sum()
                for w, p in zip(weights, self.prior(weights.linear.shape[1]), strict=True)
            )
        )

    def updated(self, sums: Terms) -> tuple[np.ndarray, np.ndarray]:
        linear, square, constant = (
            own + p for own, p in zip(sums, self.prior(sums.linear.shape[1]), strict=True)
        )
        normal, other, counts = self.normal, slice(self.normal.stop, None), constant[:, 0, 0]
        locations = np.zeros(linear.shape)
        solved = np.linalg.solve(
            constant[..., normal].transpose(0, 3, 1, 2), linear[..., normal].mT[..., None]
        )
        locations[..., normal] = solved[..., 0].mT
        means = linear[:, 0, other] / counts[:, other]
        locations[:, 0, other] = np.log(means) - np.log1p(-means * self.kinds["binary"][other])
        variances = (square - (locations * linear).sum(1)[:, normal]) / counts[:, normal]
        return locations, np.log(np.maximum(variances, self.scales.floor[self.columns[normal]]))
