"""Penalties and constraints on factors. They take NumPy or JAX arrays, and do not load JAX."""

from typing import Any

import numpy as np

from phenocourse.cohort.shard import Shard

# Of a column with unit norm.
_NEGLIGIBLE = 0.02


def unit_columns(matrix: Any) -> Any:
    """Without fixed column norms, an l1 penalty is evaded by shrinking V and growing S."""
    return matrix / ((matrix * matrix).sum(0) + 1e-30) ** 0.5


def non_negative(matrix: Any) -> Any:
    """Clip at zero and rescale. A column never loses its largest entry."""
    xp = matrix.__array_namespace__()
    return unit_columns(xp.maximum(matrix, xp.where(matrix == matrix.max(0), 1e-3, 0)))


def l1(matrix: Any) -> Any:
    """Of a non-negative matrix, by column. A step on it, then the clip, is a soft threshold."""
    return matrix.sum(0).mean()


def sparse_direction(pull: np.ndarray, soft: float, hard: float, signed: bool) -> np.ndarray:
    """The unit vector along `pull`, less `soft` (l1), cut at `hard` of its largest entry (l0)."""
    sizes = np.abs(pull) if signed else pull
    kept = np.maximum(sizes - soft, 0)
    kept *= kept >= hard * kept.max()
    if not kept.any():
        kept[sizes.argmax()] = 1
    kept /= kept.max()
    return (np.copysign(kept, pull) if signed else kept) / np.linalg.norm(kept)


def nuclear_norm(matrix: np.ndarray) -> tuple[float, np.ndarray]:
    """Its value, and the P for which tr(A P Aᵀ) plus half that value bounds it at any A."""
    squares, axes = np.linalg.eigh(matrix.T @ matrix)
    singular = np.sqrt(np.maximum(squares, 0) + 1e-8 * squares.max() + 1e-300)
    return float(singular.sum()), axes / (2 * singular) @ axes.T


def usual_gap(shard: Shard) -> float:
    """The median time between a record's rows."""
    gaps = np.diff(shard.times)[np.diff(shard.record_of_row) == 0]
    return float(np.median(gaps)) if len(gaps) else 1.0


def ties(gaps: np.ndarray, usual: float, smoothness: float) -> np.ndarray:
    """The weight on the squared change across each gap in time: a random walk's, capped."""
    return smoothness * usual / np.maximum(gaps, usual)


def pruned(matrix: np.ndarray, cover: bool) -> np.ndarray:
    """Zero what step noise and averaging leave of the zeros. With `cover`, no row is emptied."""
    kept = (matrix > _NEGLIGIBLE) | (matrix == matrix.max(0))
    if cover:
        kept |= matrix == matrix.max(1, keepdims=True)
    return unit_columns(matrix * kept)


def parafac2_deviation(gram: Any, strengths: Any, phi: Any) -> Any:
    """Each record's mean squared entry of ZᵀZ / I - S Φ S."""
    return ((gram - strengths[:, :, None] * phi * strengths[:, None, :]) ** 2).mean((1, 2))


def ridge(weights: dict[str, Any]) -> Any:
    """Squared weights, averaged over a head's members. Biases are free."""
    return sum((w * w).sum() / len(w) for w in weights.values() if w.ndim > 2)
