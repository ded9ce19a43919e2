"""What the ties between horizons must beat: each horizon alone, with a penalty of its own."""

from collections.abc import Callable

import numpy as np

from phenocourse.horizons.fitting import Examples
from phenocourse.horizons.search import searched, training_folds, usual_mixes
from phenocourse.horizons.solver import Solver
from phenocourse.horizons.squares import Squares

# For each record, as the features have unit variance.
_RIDGES = np.geomspace(1e-5, 1e4, 46)
# On little data one division into folds chooses a penalty by luck, so it is repeated.
_AMPLE_CELLS, _MAX_REPEATS = 50_000, 4


def rival_fits(
    examples: Examples, folds: int, rng: np.random.Generator
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each one's weights and intercepts."""
    x, y = examples.x, examples.y
    repeats = int(np.clip(_AMPLE_CELLS // x.size, 1, _MAX_REPEATS))
    trains = np.vstack(
        [
            training_folds(y, examples.person, min(folds, examples.people), rng)
            for _ in range(repeats)
        ]
    )
    centres, sizes = np.nanmean(y, axis=0), np.nanstd(y, axis=0)
    fits = {}
    for name, fit in _RIVALS.items():
        weights = sizes[:, None] * [
            fit(x[is_known], own[is_known], trains[:, is_known])
            for own, is_known in zip(((y - centres) / sizes).T, ~np.isnan(y.T), strict=True)
        ]
        fits[name] = weights, examples.intercepts(weights)
    return fits


def _lasso(x: np.ndarray, y: np.ndarray, trains: np.ndarray) -> np.ndarray:
    solver = Solver(Squares(x, y[:, None]), tolerance=1e-6)
    solver.solve(searched(x, y[:, None], trains, usual_mixes(1)).best[:, None])
    return solver.weights[0, 0, 0]


def _ridge(x: np.ndarray, y: np.ndarray, trains: np.ndarray) -> np.ndarray:
    errors = np.zeros(len(_RIDGES))
    for train in filter(np.any, trains):
        predicted = (x[~train] - x[train].mean(0)) @ _ridge_path(x[train], y[train])
        errors += np.square(predicted + y[train].mean() - y[~train, None]).sum(0)
    return _ridge_path(x, y)[:, errors.argmin()]


def _ridge_path(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Features by ridges, from one decomposition."""
    left, values, right = np.linalg.svd(x - x.mean(0), full_matrices=False)
    shrunk = values[:, None] / (values[:, None] ** 2 + len(x) * _RIDGES)
    return right.T @ (shrunk * (left.T @ (y - y.mean()))[:, None])


_RIVALS: dict[str, Callable[..., np.ndarray]] = {"separate lassos": _lasso, "ridge": _ridge}
