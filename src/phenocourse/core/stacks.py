"""Linear algebra on stacks of small matrices, for which a LAPACK call each would be slow."""

from collections.abc import Callable

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

_FEW, _WIDEST = 48, 24
_CACHED_CELLS = 2**17
# A Taylor series of this order is exact to rounding, up to this norm.
_ORDER, _NORM = 11, 0.3


def inverses(stack: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of positive definite matrices, with the logs of their determinants."""
    count, size = stack.shape[:2]
    if count == 1:
        lower, failed = dpotrf(stack[0], lower=True)
        if failed:
            raise np.linalg.LinAlgError
        root = dtrtri(lower, lower=True)[0]
        return (root.T @ root)[None], 2 * np.log(lower.diagonal()).sum(keepdims=True)
    if count < _FEW or size > _WIDEST:
        return symmetric(np.linalg.inv(stack)), np.linalg.slogdet(stack)[1]
    found, logs = np.empty(stack.shape), np.empty(count)
    step = count // (stack.size // _CACHED_CELLS + 1) + 1
    for own in (slice(at, at + step) for at in range(0, count, step)):
        # With the matrices along the last axis, each step is a long loop.
        turned = stack[own].transpose(1, 2, 0).copy()
        logs[own] = _invert(turned)
        found[own] = turned.transpose(2, 0, 1)
    return found, logs


def _invert(turned: np.ndarray) -> np.ndarray:
    """In place, by halves and their Schur complement."""
    if (half := len(turned) // 2) == 0:
        np.reciprocal(turned, out=turned)
        return -np.log(turned[0, 0])
    if len(turned) == 2:
        (a, b), (_, d) = turned
        determinants = a * d - b * b
        turned[:] = np.array([[d, -b], [-b, a]]) / determinants
        return np.log(determinants)
    first, across, last = turned[:half, :half], turned[:half, half:], turned[half:, half:]
    logs = _invert(first)
    solved = np.einsum("ijn,jkn->ikn", first, across)
    last -= np.einsum("jin,jkn->ikn", across, solved)
    logs += _invert(last)
    np.negative(np.einsum("ijn,jkn->ikn", solved, last), out=across)
    first -= np.einsum("ijn,kjn->ikn", across, solved)
    turned[half:, :half] = across.transpose(1, 0, 2)
    return logs


def applied(stack: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each matrix times its vector. A stack of one serves them all."""
    return vectors @ stack[0].T if len(stack) == 1 else np.einsum("nij,nj->ni", stack, vectors)


def normal_draws(means: np.ndarray, covariances: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """From standard normal `noise`."""
    return means + applied(roots(covariances), noise)


def roots(covariances: np.ndarray, rounding: float = 1e-9) -> np.ndarray:
    """Cholesky's factors, of matrices that are positive up to this relative `rounding`."""
    jitter = rounding * np.einsum("nll->n", covariances)[:, None, None] + 1e-30
    return np.linalg.cholesky(covariances + jitter * np.eye(covariances.shape[1]))


def symmetric(stack: np.ndarray) -> np.ndarray:
    return (stack + stack.mT) / 2


def exponentials(stack: np.ndarray) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
    """By scaling and squaring. The function turns a gradient in the results into one in `stack`."""
    norms = np.abs(stack).sum(2).max(1, initial=0)
    halvings = np.ceil(np.log2(np.nan_to_num(norms / _NORM).clip(1, 2.0**60))).astype(int)
    shrink = 0.5 ** halvings[:, None, None]
    small, eye = stack * shrink, np.eye(stack.shape[1])
    sums = [small / _ORDER + eye]
    for power in range(_ORDER - 1, 0, -1):
        sums.append(small @ sums[-1] / power + eye)
    result, squared = sums.pop(), []
    for level in range(halvings.max(initial=0)):
        chosen = np.flatnonzero(halvings > level)
        squared.append((chosen, root := result[chosen]))
        result[chosen] = root @ root

    def pull_back(gradient: np.ndarray) -> np.ndarray:
        # Transposed throughout, so that the products read memory in order.
        gradient = gradient.mT.copy()
        for chosen, root in reversed(squared):
            own = gradient[chosen]
            gradient[chosen] = root @ own + own @ root
        total = np.zeros_like(gradient)
        for power, inner in enumerate(reversed(sums), 1):
            gradient /= power
            total += inner @ gradient
            gradient = gradient @ small
        return (total + gradient / _ORDER).mT * shrink

    return result, pull_back
