"""The squared error of several subsets of the same records, each centred on its own.

Weights are horizons by subsets by candidate penalties by features.
"""

from collections.abc import Callable

import numpy as np

_MOST_GRAM_CELLS = 2**26
_POWER_STEPS = 12


class Squares:
    """`y` is records by horizons, NaN where missing. `subsets` marks the records of each."""

    def __init__(self, x: np.ndarray, y: np.ndarray, subsets: np.ndarray | None = None) -> None:
        subsets = np.ones((1, len(x)), bool) if subsets is None else subsets
        is_known, filled = ~np.isnan(y.T), np.nan_to_num(y.T).astype(x.dtype)
        self.x, self.subsets = x, subsets
        self.mask = (is_known[:, None] & subsets)[:, :, None].astype(x.dtype)
        self.counts = np.maximum(self.mask.sum(-1, keepdims=True), 1)
        self.means = self.mean(filled[:, None, None])
        self.targets = self.centred(filled[:, None, None])
        self.total = np.square(self.targets).sum((0, 3))
        self.first_pull = self.pull(self.targets)
        # The error is a sum, so a subset takes its share of a penalty that is meant for everyone.
        self.shares = self.mask.sum((0, 3)) / x.dtype.type(is_known.sum())

    def mean(self, values: np.ndarray) -> np.ndarray:
        return (values * self.mask).sum(-1, keepdims=True) / self.counts

    def centred(self, values: np.ndarray) -> np.ndarray:
        return (values - self.mean(values)) * self.mask

    def pull(self, residuals: np.ndarray) -> np.ndarray:
        """The negative gradient, for every feature."""
        flat = residuals.reshape(-1, len(self.x)) @ self.x
        return flat.reshape(*residuals.shape[:-1], -1)


class WorkingSet:
    """The same error as a function of the `chosen` features alone: subsets by places."""

    def __init__(self, squares: Squares, chosen: np.ndarray) -> None:
        self.squares, self.chosen = squares, chosen
        self.columns = np.stack([squares.x.take(own, axis=1) for own in chosen])
        self.first_pull = self.taken(squares.first_pull)
        self.curved = self._curvature()
        self.steepness = self._largest_eigenvalue()

    def taken(self, everything: np.ndarray) -> np.ndarray:
        return np.take_along_axis(everything, self.chosen[None, :, None], axis=-1)

    def spread(self, own: np.ndarray) -> np.ndarray:
        """With zeros for the other features."""
        everything = np.zeros((*own.shape[:-1], self.squares.x.shape[1]), own.dtype)
        np.put_along_axis(everything, self.chosen[None, :, None], own, axis=-1)
        return everything

    def fitted(self, weights: np.ndarray) -> np.ndarray:
        """For all the records, with no intercept."""
        return _products(weights, self.columns.mT)

    def pull(self, weights: np.ndarray) -> np.ndarray:
        return self.first_pull - self.curved(weights)

    def _curvature(self) -> Callable[[np.ndarray], np.ndarray]:
        """The product with each horizon's Gram matrix, which is formed where that pays."""
        squares, (subsets, records, width) = self.squares, self.columns.shape
        shape = (len(squares.mask), subsets, width, width)
        if width > records or np.prod(shape) > _MOST_GRAM_CELLS:
            columns = self.columns
            return lambda w: _products(squares.centred(_products(w, columns.mT)), columns)
        grams = np.empty(shape, self.columns.dtype)
        for t, subset in np.ndindex(shape[:2]):
            rows = self.columns[subset][squares.mask[t, subset, 0] > 0]
            rows -= rows.sum(0) / squares.counts[t, subset, 0]
            grams[t, subset] = rows.T @ rows
        return lambda weights: weights @ grams

    def _largest_eigenvalue(self) -> np.ndarray:
        """Of each subset, a little raised as power steps approach it from below."""
        direction = np.random.default_rng(0).normal(size=self.first_pull.shape)
        direction = direction.astype(self.columns.dtype)
        for _ in range(_POWER_STEPS):
            direction = self.curved(direction)
            length = np.maximum(np.linalg.norm(direction, axis=-1, keepdims=True), 1e-6)
            direction /= length
        return 1.05 * length.max(0)


def _products(stacked: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """`stacked @ matrices`, as one product a subset rather than one a horizon too."""
    horizons, subsets, candidates, width = stacked.shape
    flat = stacked.swapaxes(0, 1).reshape(subsets, horizons * candidates, width) @ matrices
    shape = subsets, horizons, candidates, matrices.shape[-1]
    return np.ascontiguousarray(flat.reshape(shape).swapaxes(0, 1))
