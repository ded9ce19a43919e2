"""Each record's own offsets and responses: a normal vector for each continuous feature.

`terms` are what they multiply in a row: 1 for an offset, and a dose for a response.
"""

from typing import NamedTuple

import numpy as np

from phenocourse.core.stacks import inverses
from phenocourse.sequence.engine import Belief
from phenocourse.sequence.packing import Packed, adder_of


class Effects(NamedTuple):
    """Their posterior, as records by features by terms."""

    means: np.ndarray
    covariances: np.ndarray
    divergences: np.ndarray

    @classmethod
    def given(
        cls,
        packed: Packed,
        terms: np.ndarray,
        precisions: np.ndarray,
        pulls: np.ndarray,
        prior: np.ndarray,
    ) -> Effects:
        """From each cell's precision, and its residual times that. `prior` holds variances."""
        features, size = prior.shape
        information = np.empty((packed.records, features, size, size))
        totals = np.empty((packed.records, features, size))
        for a in range(size):
            adder = adder_of(packed.record, packed.records, terms[a])
            totals[..., a] = adder @ pulls.T
            for b in range(a + 1):
                information[..., a, b] = information[..., b, a] = adder @ (precisions * terms[b]).T
        covariances, logs = inverses(
            (information + np.eye(size) / prior[..., None]).reshape(-1, size, size)
        )
        covariances = covariances.reshape(information.shape)
        means = np.einsum("ngab,ngb->nga", covariances, totals)
        squares = means**2 + np.einsum("ngaa->nga", covariances)
        divergences = (squares / prior + np.log(prior) - 1).sum((1, 2)) + logs.reshape(
            -1, features
        ).sum(1)
        return cls(means, covariances, divergences / 2)

    def by_row(self, record: np.ndarray, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the variance of what they add, as features by rows."""
        size = range(len(terms))
        shift = sum(self.means[..., a].T.take(record, axis=1) * terms[a] for a in size)
        spread = sum(
            self.covariances[..., a, b].T.take(record, axis=1)
            * (terms[a] * terms[b] * (1 + (a != b)))
            for a in size
            for b in range(a + 1)
        )
        return np.asarray(shift), np.asarray(spread)


def mixed(belief: Belief, moves: np.ndarray) -> Belief:
    """After a move. Each state keeps one normal for the effects, with its mixture's moments."""
    chances, *effects = belief
    paths = chances[:, :, None] * moves
    after = paths.sum(1)
    if not effects:
        return (after,)
    means, covariances = effects
    back = ((paths + 1e-300) / (paths + 1e-300).sum(1, keepdims=True)).mT

    def averaged(values: np.ndarray) -> np.ndarray:
        return (back @ values.reshape(*chances.shape, -1)).reshape(values.shape)

    squares, means = averaged(covariances + _outer(means)), averaged(means)
    return after, means, squares - _outer(means)


def moments(belief: Belief, terms: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """What the effects add to each state's mean and variance, and their covariance with that."""
    _, means, covariances = belief
    across = np.einsum("nkgab,nb->nkga", covariances, terms)
    return np.einsum("nkga,na->nkg", means, terms), np.einsum("nkga,na->nkg", across, terms), across


def updated(
    belief: Belief,
    terms: np.ndarray,
    residuals: np.ndarray,
    variances: np.ndarray,
    logs: np.ndarray,
) -> Belief:
    """After a row, with its residuals from each state's mean, and the `logs` of all else in it."""
    chances, means, covariances = belief
    shift, spread, across = moments(belief, terms)
    is_known, total = residuals == residuals, variances + spread
    misses = np.where(is_known, residuals - shift, 0)
    logs = (
        logs
        - ((misses**2 / total + np.log(total)) * is_known).sum(2) / 2
        + np.log(chances + 1e-300)
    )
    chances = np.exp(logs - logs.max(1, keepdims=True))
    return (
        chances / chances.sum(1, keepdims=True),
        means + across * (misses / total)[..., None],
        covariances - _outer(across) * (is_known / total)[..., None, None],
    )


def _outer(vectors: np.ndarray) -> np.ndarray:
    return vectors[..., None] * vectors[..., None, :]
