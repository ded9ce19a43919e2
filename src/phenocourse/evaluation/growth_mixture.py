"""A mixture of curves. A record counts for as much as it was followed, so short ones are unsure."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from phenocourse.cohort.shard import record_adder
from phenocourse.core.clusters import clusters
from phenocourse.core.stacks import applied, inverses

_KNOTS = np.array([0.01, 0.25, 0.5, 0.75, 0.97])
_MOST_COLUMNS, _MOST_SCORES = 6, 8
# Of the whole variance: what is negligible, and the least noise.
_NEGLIGIBLE, _LEAST_NOISE = 0.005, 0.01
_ROUNDS, _STARTS, _SETTLED = 40, 4, 1e-3


class Evidence(NamedTuple):
    """What each record's rows say of its scores: their precision, and the scores times that."""

    precisions: np.ndarray
    totals: np.ndarray

    def take(self, records: np.ndarray) -> Evidence:
        return Evidence(self.precisions[records], self.totals[records])


@dataclass(frozen=True)
class Curves:
    """Trajectories, less `centre` and times `axes`, are straight between `knots`.

    Their heights there are `heights` plus a few scores times `shapes`, with `noise` at each row.
    """

    knots: np.ndarray
    centre: np.ndarray
    axes: np.ndarray
    heights: np.ndarray
    shapes: np.ndarray
    noise: np.ndarray

    @classmethod
    def fit(cls, times: np.ndarray, values: np.ndarray, offsets: np.ndarray) -> Curves:
        knots = np.quantile(times, _KNOTS)
        knots = knots[np.diff(knots, prepend=-np.inf) > 0.01 * np.ptp(knots)]
        centre, spread = values.mean(0), np.sqrt(values.var(0).sum()) + 1e-12
        axes = _leading((values - centre) / spread, _MOST_COLUMNS) / spread
        hats, values = _hats(times, knots), (values - centre) @ axes
        grams, products = _sums(hats, values, offsets)
        own = [
            _heights(grams, products[..., j], np.square(values[:, j]).sum(), len(values))
            for j in range(axes.shape[1])
        ]
        heights = np.stack([found for found, _ in own], axis=2).reshape(len(grams), -1)
        shapes = _leading(spread_out := heights - heights.mean(0), _MOST_SCORES)
        lost = np.square(spread_out - spread_out @ shapes @ shapes.T).reshape(-1, len(own)).mean(0)
        noise = np.array([variance for _, variance in own]) + lost
        return cls(
            knots,
            centre,
            axes,
            heights.mean(0).reshape(len(knots), -1),
            shapes.reshape(len(knots), len(own), -1),
            noise,
        )

    def evidence(self, times: np.ndarray, values: np.ndarray, offsets: np.ndarray) -> Evidence:
        hats = _hats(times, self.knots)
        grams, products = _sums(
            hats, (values - self.centre) @ self.axes - hats @ self.heights, offsets
        )
        weighted = self.shapes / self.noise[:, None]
        pairs = np.einsum("acs,bct->abst", weighted, self.shapes)
        return Evidence(np.tensordot(grams, pairs, 2), np.tensordot(products, weighted, 2))


@dataclass(frozen=True)
class Mixture:
    """Normal subtypes of scores, with one covariance."""

    shares: np.ndarray
    means: np.ndarray
    covariance: np.ndarray

    @classmethod
    def fit(cls, evidence: Evidence, count: int, rng: np.random.Generator) -> Mixture:
        size = evidence.totals.shape[1]
        scores = applied(inverses(evidence.precisions + np.eye(size))[0], evidence.totals)
        tries = [cls._around(scores, clusters(scores, count, rng), count) for _ in range(_STARTS)]
        mixture, before = min(tries, key=lambda own: np.trace(own.covariance)), -np.inf
        for _ in range(_ROUNDS):
            logs, chances, means, covariances = mixture.posterior(evidence)
            if logs.mean() < before + _SETTLED:
                break
            mixture, before = cls._of(chances, means, covariances.mean(0)), logs.mean()
        order = np.argsort(-mixture.shares, kind="stable")
        return cls(mixture.shares[order], mixture.means[order], mixture.covariance)

    def posterior(self, evidence: Evidence) -> tuple[np.ndarray, ...]:
        """Each record's log-likelihood (but for a constant), chances, and scores in each."""
        precision = np.linalg.inv(self.covariance)
        covariances, logs = inverses(evidence.precisions + precision)
        pulls = evidence.totals[:, None] + self.means @ precision
        means = pulls @ covariances
        own = (
            np.einsum("nks,nks->nk", pulls, means) - (self.means @ precision * self.means).sum(1)
        ) / 2 + np.log(self.shares)
        total = np.logaddexp.reduce(own, axis=1)
        constant = (logs + np.linalg.slogdet(self.covariance)[1]) / 2
        return total - constant, np.exp(own - total[:, None]), means, covariances

    @property
    def separation(self) -> float:
        """The distance between the nearest two subtypes, in standard deviations within them."""
        gaps = self.means[:, None] - self.means
        squares = (gaps @ np.linalg.inv(self.covariance) * gaps).sum(2)
        return float(np.sqrt(squares[np.triu_indices(len(gaps), 1)].min(initial=np.inf)))

    @classmethod
    def _around(cls, scores: np.ndarray, labels: np.ndarray, count: int) -> Mixture:
        return cls._of(
            np.eye(count)[labels],
            np.repeat(scores[:, None], count, axis=1),
            0.01 * scores.var(0) * np.eye(scores.shape[1]),
        )

    @classmethod
    def _of(cls, chances: np.ndarray, scores: np.ndarray, unsure: np.ndarray) -> Mixture:
        sizes = chances.sum(0) + 0.01
        means = np.einsum("nk,nks->ks", chances, scores) / sizes[:, None]
        misses = ((scores - means) * np.sqrt(chances)[..., None]).reshape(-1, len(unsure))
        return cls(
            sizes / sizes.sum(),
            means,
            misses.T @ misses / len(scores) + unsure + 1e-6 * np.eye(len(unsure)),
        )


def _hats(times: np.ndarray, knots: np.ndarray) -> np.ndarray:
    return np.column_stack([np.interp(times, knots, one) for one in np.eye(len(knots))])


def _sums(
    hats: np.ndarray, values: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    adder = record_adder(offsets)
    grams, products = (
        np.stack([adder @ (hat[:, None] * own) for hat in hats.T], axis=1) for own in (hats, values)
    )
    return grams, products


def _leading(centred: np.ndarray, most: int) -> np.ndarray:
    strengths, vectors = (part[..., ::-1] for part in np.linalg.eigh(centred.T @ centred))
    return vectors[:, : np.clip((strengths > _NEGLIGIBLE * strengths.sum()).sum(), 1, most)]


def _heights(
    grams: np.ndarray, products: np.ndarray, squares: float, rows: int
) -> tuple[np.ndarray, float]:
    """One column's mixed model, by EM: each record's heights at the knots, and the noise."""
    size, variance = products.shape[1], squares / rows + 1e-12
    mean, covariance, noise = np.zeros(size), variance * (np.eye(size) + 1) / 2, variance / 4
    for _ in range(_ROUNDS // 2):
        precision = np.linalg.inv(covariance)
        unsure = inverses(grams / noise + precision)[0]
        heights = applied(unsure, products / noise + precision @ mean)
        mean = heights.mean(0)
        covariance = (
            (heights - mean).T @ (heights - mean) / len(heights)
            + unsure.mean(0)
            + 1e-6 * variance * np.eye(size)
        )
        left = (
            squares
            + (heights * (applied(grams, heights) - 2 * products)).sum()
            + (grams * unsure).sum()
        )
        noise = max(left / rows, _LEAST_NOISE * variance)
    return heights, noise
