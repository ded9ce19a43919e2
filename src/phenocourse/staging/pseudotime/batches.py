"""Detection of two batches: separate groups of samples that are shifted copies of one another."""

from collections.abc import Iterator

import numpy as np
from scipy.spatial import KDTree

from phenocourse.staging.pseudotime.tree import Tree

_MIN_POINTS, _MAX_POINTS = 50, 500
_MIN_BATCH_FRACTION = 0.15
_MAX_SPLITS = 4
# The distance between the groups' means, in standard deviations within the groups.
_MIN_SEPARATION = 4
# The fraction of nearest neighbours in the other group, relative to that under perfect mixing.
_MIN_MIXING = 0.7
# Not 0, as a metric must have an inverse.
_BATCH_SCALE = 0.01


def compute_batch_metric(points: np.ndarray) -> np.ndarray:
    """Return a matrix that removes the shift between two batches, or the identity if none is found.

    Otherwise a tree would run along one batch and back along the other. Groups that differ by more
    than they vary within themselves may be stages, and are left as they are.
    """
    identity = np.eye(points.shape[1])
    # Copies would be their own nearest neighbours.
    points = np.unique(points[:: len(points) // _MAX_POINTS + 1], axis=0)
    if len(points) < _MIN_POINTS:
        return identity
    for is_second in _generate_gap_splits(points):
        shift = points[is_second].mean(0) - points[~is_second].mean(0)
        if _is_batch_shift(points, is_second, shift):
            projection = np.outer(shift, shift) / (shift @ shift)
            return np.asarray(identity - (1 - _BATCH_SCALE) * projection)
    return identity


def _is_batch_shift(points: np.ndarray, is_second: np.ndarray, shift: np.ndarray) -> bool:
    """Return whether two groups are separate, and overlap once `shift` is subtracted."""
    aligned, balance = points - np.outer(is_second, shift), is_second.var()
    precision = np.linalg.pinv(np.atleast_2d(np.cov(aligned.T)), hermitian=True)
    neighbour = KDTree(aligned).query(aligned, k=2)[1][:, 1]
    return bool(
        shift @ precision @ shift >= _MIN_SEPARATION**2
        and balance * shift @ shift <= aligned.var(0).sum()
        and np.mean(is_second != is_second[neighbour]) >= _MIN_MIXING * 2 * balance
    )


def _generate_gap_splits(points: np.ndarray) -> Iterator[np.ndarray]:
    """Yield masks of the points beyond the longest spanning-tree edges between large groups."""
    walk = Tree.spanning(points).walk(0)
    fractions = walk.sums_below(np.ones(len(points))) / len(points)
    balanced = np.flatnonzero(np.minimum(fractions, 1 - fractions) >= _MIN_BATCH_FRACTION)
    lengths = walk.distance - walk.distance[walk.parent]
    for first in balanced[np.argsort(-lengths[balanced])[:_MAX_SPLITS]]:
        is_beyond = np.arange(len(points)) == first
        for node in walk.order[1:]:
            is_beyond[node] |= is_beyond[walk.parent[node]]
        yield is_beyond
