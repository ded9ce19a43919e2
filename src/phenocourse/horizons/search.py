"""Choosing the penalties by cross-validation over people, along warm-started paths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from phenocourse.cohort import splits
from phenocourse.horizons.penalty import entry_scales, lengths
from phenocourse.horizons.solver import Solver
from phenocourse.horizons.squares import Squares

PENALTIES = ("sparsity", "fusion", "grouping")
# A path keeps the proportions of the three: the share of sparsity beside grouping, and fusion.
_SPARSE_SHARES, _FUSIONS = (0.2, 0.8), (0.1, 0.5, 2.0)
PATH = np.geomspace(1, 1e-3, 25)
# A path ends once it has been this much worse than its best for so many steps.
_WORSE, _PATIENCE = 1.01, 3
_LIKELIEST = 200
# The gap is a cautious bound: a closer fit moves the best error by about 0.0001.
_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Search:
    """`penalties` has three lines, with a column for each of the `errors`."""

    penalties: np.ndarray
    errors: np.ndarray

    @property
    def best(self) -> np.ndarray:
        return self.penalties[:, self.errors.argmin()]


def usual_mixes(
    horizons: int, shares: Sequence[float] = _SPARSE_SHARES, fusions: Sequence[float] = _FUSIONS
) -> np.ndarray:
    if horizons == 1:
        return np.array([[1.0], [0], [0]])
    return np.array([(s, f, (1 - s) * np.sqrt(horizons)) for s in shares for f in fusions]).T


def training_folds(
    y: np.ndarray, person: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Folds by records: which ones train. Each fold gets its share of the people who stayed."""
    fold = splits.folds(person, (~np.isnan(y)).sum(1), count, rng)
    return fold != np.arange(count)[:, None]


def searched(
    x: np.ndarray,
    y: np.ndarray,
    folds: np.ndarray,
    mixes: np.ndarray,
    fixed: np.ndarray | None = None,
    advance: Callable[[], object] = lambda: None,
) -> Search:
    """The error is nMSE. `fixed` has the three penalties, NaN for each that is to be chosen."""
    fixed = np.full(3, np.nan) if fixed is None else fixed
    is_free = np.isnan(fixed)[:, None]
    starts = mixes * _first_scales(Squares(x, y).first_pull[:, 0, 0], mixes)
    selects = np.where(is_free, starts, fixed[:, None])[[0, 2]].any(0)
    starts = starts[:, selects] if selects.any() else starts
    solver = Solver(Squares(x.astype(np.float32), y, folds), starts.shape[1], _TOLERANCE)
    is_known, truth = ~np.isnan(y.T), np.nan_to_num(y.T).astype(np.float32)[:, None, None]
    worth = (is_known / np.nanvar(y, axis=0)[:, None])[:, None] * ~folds / is_known.sum()
    tried, errors = [], []
    for scale in PATH:
        tried.append(np.where(is_free, scale * starts, fixed[:, None]))
        solver.solve(tried[-1])
        errors.append((np.square(solver.predictions() - truth) @ worth[..., None]).sum((0, 1, 3)))
        advance()
        if np.min(errors[-_PATIENCE:]) > _WORSE * np.min(errors):
            break
    return Search(np.hstack(tried), np.concatenate(errors))


def _first_scales(pull: np.ndarray, mixes: np.ndarray) -> np.ndarray:
    """For each mix, where the first feature enters."""
    likeliest = pull[:, np.argsort(-lengths(pull))[:_LIKELIEST], None]
    return entry_scales(likeliest.repeat(mixes.shape[1], axis=2), mixes).max(0)
