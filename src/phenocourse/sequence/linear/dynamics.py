"""How the state moves over a gap: z' = A z + B x + noise, where x is 1, covariates and doses.

In continuous time, dz = (F z + G x) dt + noise with covariance Ω dt. Then A = exp(F gap),
B = (A - I) F⁻¹ G, and the noise has covariance S - A S Aᵀ, where F S + S Fᵀ + Ω = 0.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_continuous_lyapunov

from phenocourse.core.stacks import exponentials, inverses, symmetric

# The most by which one step may change the log of a variance.
_BOLDEST = 1.0


class Moves(NamedTuple):
    """For each distinct gap: [A B], and the covariance of the noise."""

    maps: np.ndarray
    noise: np.ndarray


class Pairs(NamedTuple):
    """For each distinct gap: how many there are, and the sums of squares of (z', z, x)."""

    counts: np.ndarray
    squares: np.ndarray


def covariance_of(root: np.ndarray) -> np.ndarray:
    lower = np.tril(root, -1) + np.diag(np.exp(root.diagonal()))
    return lower @ lower.T


def root_of(covariance: np.ndarray) -> np.ndarray:
    """Cholesky's factor with the logs of its diagonal, whose entries can take any value."""
    lower = np.linalg.cholesky(symmetric(covariance))
    return np.tril(lower, -1) + np.diag(np.log(lower.diagonal()))


def regressed(squares: np.ndarray, count: float, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The first `size` variables on the rest: the weights, and the root of what is left."""
    weights = np.linalg.solve(squares[size:, size:], squares[size:, :size]).T
    return weights, root_of((squares[:size, :size] - weights @ squares[size:, :size]) / count)


def fit_of(moves: Moves, pairs: Pairs) -> tuple[float, np.ndarray, np.ndarray]:
    """The expected log-likelihood of these pairs, and its slopes in the maps and the noise."""
    maps, noise = moves
    size = noise.shape[1]
    precisions, logs = inverses(noise)
    takes = np.concatenate([np.broadcast_to(np.eye(size), noise.shape), -maps], axis=2)
    across = takes @ pairs.squares
    scaled = precisions @ (across @ takes.mT)
    value = -(pairs.counts @ logs + np.einsum("gii->", scaled)) / 2
    return (
        value,
        precisions @ across[..., size:],
        (scaled @ precisions - pairs.counts[:, None, None] * precisions) / 2,
    )


def discrete(drift: np.ndarray, noise: np.ndarray, gaps: np.ndarray) -> Moves:
    """Over whole steps, by repeated doubling."""
    size, steps = len(noise), gaps.astype(int)
    step = np.vstack([drift, np.eye(drift.shape[1])[size:]])
    maps, total = np.tile(np.eye(len(step)), (len(gaps), 1, 1)), np.zeros((len(gaps), size, size))
    for bit in range(int(steps.max(initial=0)).bit_length()):
        A, has = step[:size, :size], (steps >> bit) % 2 == 1
        maps[has], total[has] = step @ maps[has], A @ total[has] @ A.T + noise
        step, noise = step @ step, A @ noise @ A.T + noise
    return Moves(maps[:, :size], total)


def continuous(
    drift: np.ndarray, noise: np.ndarray, gaps: np.ndarray
) -> tuple[Moves, Callable[[Pairs], tuple[np.ndarray, np.ndarray]]]:
    """Also the function that gives a better drift and root from the pairs at these gaps."""
    size = len(noise)
    F, eye = drift[:, :size], np.eye(size)
    if not np.isfinite(drift).all() or not np.isfinite(noise).all():
        raise np.linalg.LinAlgError
    A, pull_back = exponentials(F * gaps[:, None, None])
    level, settled = (
        np.linalg.solve(F, drift[:, size:]),
        symmetric(solve_continuous_lyapunov(F, -noise)),
    )
    moves = Moves(
        np.concatenate([A, (A - eye) @ level], axis=2), symmetric(settled - A @ settled @ A.mT)
    )

    def improved(pairs: Pairs) -> tuple[np.ndarray, np.ndarray]:
        """A scoring step, with the information that short gaps would have."""
        _, by_map, by_noise = fit_of(moves, pairs)
        by_A, by_B = by_map[..., :size], by_map[..., size:]
        if not np.isfinite(by_settled := (by_noise - A.mT @ by_noise @ A).sum(0)).all():
            raise np.linalg.LinAlgError
        by_omega = -symmetric(solve_continuous_lyapunov(F.T, by_settled))
        by_G = np.linalg.solve(F.T, ((A - eye).mT @ by_B).sum(0))
        by_F = np.tensordot(gaps, pull_back(by_A - 2 * by_noise @ A @ settled + by_B @ level.T), 1)
        by_F += 2 * by_omega @ settled - by_G @ level.T
        information = np.tensordot(gaps, pairs.squares[:, size:, size:], 1)
        step = noise @ np.linalg.solve(information, np.hstack([by_F, by_G]).T).T
        lower = np.linalg.cholesky(noise)
        values, vectors = np.linalg.eigh(2 * lower.T @ by_omega @ lower / pairs.counts.sum())
        turned = lower @ vectors
        growth = np.exp(np.log1p(values.clip(-0.9)).clip(-_BOLDEST, _BOLDEST))
        return drift + step, root_of(turned * growth @ turned.T)

    return moves, improved
