"""Held-out log-likelihoods of trees, and of the straight null models that a tree must beat."""

import numpy as np

from phenocourse.core.clusters import clusters
from phenocourse.staging.pseudotime.space import compute_principal_axes
from phenocourse.staging.pseudotime.tree import Tree

_DEGREES_OF_FREEDOM = 8
# A floor on the residual variance, as a fraction of the total variance.
_MIN_VARIANCE = 3e-4
# Above 1, so that winding through a thick band is less likely than running along it.
_LENGTH_COST = 1.25
_MAX_BATCHES = 3
_NULL_NODES = 12


def score_tree(tree: Tree, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Return each `test` point's log-density, up to a constant, in a tube around `tree`.

    The cross-section is Student's t, with the full covariance of the `train` residuals. Nuisance
    factors and outliers thus count as noise, and a tree gains nothing by bending towards them.
    """
    dimensions = train.shape[1]
    tree = tree.with_longer_tips(np.full(len(tree.tips), tree.lengths.mean()))
    residuals = train - tree.project_points(train)
    covariance = residuals.T @ residuals / len(train)
    covariance += _MIN_VARIANCE * train.var(0).sum() * np.eye(dimensions)
    # Residuals are orthogonal to the tree, so noise along it is set to the median of the others.
    tangents = tree.steps / np.sqrt(tree.lengths.clip(1e-300))[:, None]
    tangent_variance = np.median(np.linalg.eigvalsh(covariance)[1:])
    covariance += tangent_variance * tangents.T @ tangents / tree.lengths.sum()
    variances, axes = np.linalg.eigh(covariance)
    whitening = axes / np.sqrt(variances)
    whitened = Tree(tree.nodes @ whitening, tree.edges)
    squared = whitened.projections(test @ whitening)[1].min(1)
    # Beyond each tip, the tube has a cap whose volume is that of this much more length.
    length = whitened.lengths.sum() + np.sqrt(np.pi / 2) * len(tree.tips)
    return np.asarray(
        -(_DEGREES_OF_FREEDOM + dimensions - 1) / 2 * np.log1p(squared / _DEGREES_OF_FREEDOM)
        - np.log(variances).sum() / 2
        - _LENGTH_COST * np.log(length)
    )


def score_straight_models(
    train: np.ndarray, test: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the `test` log-densities of 1, 2 and 3 parallel lines, in a row for each.

    The lines run along the first principal component. Several are a straight course in batches.
    """
    direction = compute_principal_axes(train)[1][:, 0]
    positions = train @ direction
    offsets = train - np.outer(positions, direction)
    # `score_tree` extends the tips, so this covers nearly all the points.
    low, high = np.quantile(positions, [0.08, 0.92])
    grid = np.linspace(low, high, _NULL_NODES)
    edges = np.c_[: _NULL_NODES - 1, 1:_NULL_NODES]
    line, scores = np.outer(grid, direction), []
    for batch_count in range(1, _MAX_BATCHES + 1):
        labels = clusters(offsets, batch_count, rng)
        shifts = [offsets[labels == label].mean(0) for label in np.unique(labels)]
        lines = Tree(
            np.vstack([line + shift for shift in shifts]),
            np.vstack([edges + index * _NULL_NODES for index in range(len(shifts))]),
        )
        scores.append(score_tree(lines, train, test))
    return np.array(scores)
