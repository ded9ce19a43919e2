"""The penalty, and its exact proximal step.

Horizons lie along the first axis of the weights. `penalties` has three lines, for sparsity, fusion
and grouping, each of which broadcasts against one horizon's weights.
"""

import numpy as np

_BISECTIONS = 30


def penalty(weights: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Of each feature."""
    sparsity, fusion, grouping = penalties
    return (
        sparsity * np.abs(weights).sum(0)
        + fusion * np.abs(np.diff(weights, axis=0)).sum(0)
        + grouping * lengths(weights)
    )


def lengths(weights: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("t...,t...->...", weights, weights))


def proximal(values: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """The weights that minimise ½‖weights - values‖² + their penalty."""
    sparsity, fusion, grouping = penalties
    weights = _soft(_fused(values, fusion) if np.any(fusion) else values, sparsity)
    if np.any(grouping):
        length = np.maximum(lengths(weights), np.finfo(weights.dtype).tiny)
        weights *= np.maximum(length - grouping, 0) / length
    return weights


def excess(pull: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """How far each feature's pull is beyond what the penalty can hold at zero."""
    found = lengths(_soft(pull, penalties[0])) - penalties[2]
    # Fusion only adds to what can be held, so most features need no more work.
    is_open = found > 0
    if penalties[1].any():
        own = np.broadcast_to(penalties, (3, *found.shape))[:, is_open]
        found[is_open] = lengths(proximal(np.ascontiguousarray(pull[:, is_open]), own))
    return np.maximum(found, 0)


def entry_scales(pull: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """The multiple of the penalties `mix` below which each feature leaves zero."""
    high = lengths(pull) / (mix[0] + mix[2])
    low = np.zeros_like(high)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        enters = excess(pull, np.array([part * middle for part in mix])) > 0
        low, high = np.where(enters, middle, low), np.where(enters, high, middle)
    return high


def _soft(values: np.ndarray, threshold: np.ndarray) -> np.ndarray:
    return values - np.minimum(np.maximum(values, -threshold), threshold)


def _fused(values: np.ndarray, fusion: np.ndarray) -> np.ndarray:
    """Total-variation denoising by dynamic programming, with no branch on any feature's values.

    With the horizons before t minimised out, the slope of the cost at t is
    s_t(u) = u - v_t + clip(s_t-1(u), ±fusion). Horizon t follows t + 1 between the two points where
    s_t = ±fusion. Slopes rise, so the root of a clipped one is the clipped root: each point is a
    chain of clips by the means of the runs that end at t.
    """
    count = len(values)
    totals = values.copy()
    for t in range(1, count):
        totals[t] += totals[t - 1]
    ends = np.stack([totals - fusion, totals + fusion])
    ends[:, -1] = totals[-1]
    shares = 1 / np.arange(1, count + 1, dtype=values.dtype).reshape(-1, *[1] * (values.ndim - 1))
    points = ends * shares
    for first in range(1, count):
        later = points[:, first:]
        for before, clip in ((fusion, np.maximum), (-fusion, np.minimum)):
            bound = ends[:, first:] - (totals[first - 1] + before)
            bound *= shares[:-first]
            clip(later, bound, out=later)
    low, high = points
    for t in range(count - 2, -1, -1):
        np.minimum(np.maximum(low[t + 1], low[t]), high[t], out=low[t])
    return low
