"""The few directions in which samples differ most, and the place of a sample with gaps."""

from dataclasses import dataclass, replace

import numpy as np

_MOST_AXES, FEWEST_AXES = 10, 3
_FILLING_ROUNDS = 3
# Noise itself passes Marchenko and Pastur's edge by a little.
_MARGIN = 1.15


@dataclass(frozen=True)
class Space:
    """Principal `axes` (columns by axes), their `variances`, and that of the `noise` beside them.

    A sample's point is its scores on the axes, times the matrix `metric`.
    """

    centre: np.ndarray
    axes: np.ndarray
    variances: np.ndarray
    noise: float
    metric: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, count: int | None, whitened: bool) -> Space:
        """`values` are about centred, with NaN for gaps. Some column must vary."""
        is_gap = np.isnan(values)
        space = cls._of_complete(np.where(is_gap, 0, values), count)
        for _ in range(_FILLING_ROUNDS * bool(is_gap.any())):
            space = cls._of_complete(space.filled(values), count)
        if whitened:
            return replace(space, metric=np.diag(space.variances**-0.5))
        return space

    @classmethod
    def _of_complete(cls, values: np.ndarray, count: int | None) -> Space:
        rows, width = values.shape
        centre = values.mean(0, dtype=float)
        centred = values - centre.astype(values.dtype)
        variances, axes = _leading_axes(centred, count or _MOST_AXES)
        total = float(np.square(centred).sum(dtype=float)) / rows
        left = (total - np.cumsum(variances)) / (width - np.arange(1, len(variances) + 1)).clip(1)
        if count is None:
            # Beyond that edge, an axis is more than the noise of the rest.
            is_signal = variances > _MARGIN * left * (1 + np.sqrt(width / rows)) ** 2
            count = max(int(np.argmin(np.r_[is_signal & (left > 0), False])), FEWEST_AXES)
        count = min(count, int((variances > 1e-6 * variances[0]).sum()))
        variances, axes = variances[:count], axes[:, :count]
        axes = axes * np.where(axes.sum(0) < 0, -1, 1)
        noise = max(float(left[count - 1]), 1e-4 * float(variances[0]))
        return cls(centre, axes, variances, noise, np.eye(count))

    def filled(self, values: np.ndarray) -> np.ndarray:
        """Gaps get their expected values. Means would pull a sample to the middle of the path."""
        is_gap = np.isnan(values)
        if not len(rows := np.flatnonzero(is_gap.any(1))):
            return values
        count, gaps = len(self.variances), is_gap[rows]
        pairs = (self.axes[:, :, None] * self.axes[:, None]).reshape(-1, count**2)
        prior = self.noise / np.maximum(self.variances - self.noise, 1e-3 * self.noise)
        gram = (~gaps @ pairs).reshape(-1, count, count) + np.diag(prior)
        seen = np.where(gaps, 0, values[rows] - self.centre) @ self.axes
        expected = np.linalg.solve(gram, seen[..., None])[..., 0] @ self.axes.T + self.centre
        filled = values.copy()
        filled[rows] = np.where(gaps, expected, values[rows])
        return filled

    def points(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((self.filled(values) - self.centre) @ self.axes @ self.metric)

    def values(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(points @ np.linalg.inv(self.metric) @ self.axes.T + self.centre)


def compute_principal_axes(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the variances of `points` in decreasing order, and their axes as columns."""
    centred = points - points.mean(0)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(points))
    return variances[::-1], axes[:, ::-1]


def _leading_axes(centred: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    if centred.shape[1] <= 200:
        variances, axes = compute_principal_axes(centred.astype(float))
        return variances[:count], axes[:, :count]
    from sklearn.utils.extmath import randomized_svd

    _, sizes, axes = randomized_svd(centred, count, n_iter=4, random_state=0)
    return np.square(sizes, dtype=float) / len(centred), axes.T.astype(float)
