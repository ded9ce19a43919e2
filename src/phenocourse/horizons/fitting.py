"""One fit, on standardised arrays: the penalties, then the weights, then their stability."""

import warnings
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from phenocourse.cohort import splits
from phenocourse.cohort.shard import Shard, numbered
from phenocourse.core.progress import progress_bar
from phenocourse.core.stalls import describe_stall
from phenocourse.errors import ConvergenceWarning, InputError
from phenocourse.horizons.search import PATH, PENALTIES, searched, training_folds, usual_mixes
from phenocourse.horizons.settings import FusedSparseGroupLassoSettings as Settings
from phenocourse.horizons.solver import Solver
from phenocourse.horizons.squares import Squares
from phenocourse.horizons.stability import selection_frequencies

_FEWEST_TO_HALVE = 20


@dataclass(frozen=True)
class LassoResult:
    """`objective` exceeds the least possible by at most the share `gap`."""

    converged: bool
    objective: float
    gap: float
    iterations: int
    notes: list[str]

    @property
    def status(self) -> str:
        if not np.isfinite(self.objective):
            return "stalled"
        return "converged" if self.converged else "iteration limit"

    @property
    def message(self) -> str:
        unsettled = "The fit had not settled when it stopped. Raise max_iterations, or a penalty."
        if self.status == "stalled":
            unsettled = describe_stall("the objective is not finite. Check for extreme values.")
        return " ".join(["Converged." if self.converged else unsettled, *self.notes])


@dataclass(frozen=True)
class Examples:
    """The records that have a target, in order of id. Exact duplicates share a `person`."""

    x: np.ndarray
    y: np.ndarray
    person: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, shard: Shard) -> Examples:
        has_target = ~np.isnan(shard.static_outcomes).all(1)
        x, y = x[has_target], shard.static_outcomes[has_target].astype(float)
        # A duplicate in another fold would reward the penalties that memorise it.
        content = numbered(row.tobytes() for row in np.hstack([x, np.nan_to_num(y, nan=np.inf)]))
        person = splits.people_of(shard.persons[has_target].tolist())
        links = sp.coo_array((np.ones(len(x)), (person, len(x) + content)), (2 * len(x),) * 2)
        linked = connected_components(links, directed=False)[1][person]
        return cls(x, y, np.unique(linked, return_inverse=True)[1])

    @property
    def people(self) -> int:
        return int(self.person.max()) + 1

    def intercepts(self, weights: np.ndarray) -> np.ndarray:
        return np.nanmean(self.y - self.x @ weights.T, axis=0)


@dataclass(frozen=True)
class Fit:
    """`weights` and `stability` are horizons by columns. `search` has penalties, then errors."""

    weights: np.ndarray
    intercepts: np.ndarray
    penalties: np.ndarray
    search: np.ndarray | None
    stability: np.ndarray | None
    result: LassoResult


def fitted(examples: Examples, settings: Settings) -> Fit:
    x, person, rng = examples.x, examples.person, splits.generator(settings.random_state)
    # Single precision needs targets near 1. Weights and penalties scale with them.
    centres = np.nanmean(examples.y, axis=0)
    size = np.nanstd(examples.y - centres)
    y = (examples.y - centres) / size
    penalties = np.array([getattr(settings, name) for name in PENALTIES], float) / size
    search, stability, notes = None, None, []
    if np.isnan(penalties).any():
        if examples.people < 2 * settings.penalty_folds:
            raise InputError(
                f"Choosing the penalties needs targets for {2 * settings.penalty_folds} different "
                "people. Add some, lower penalty_folds, or fix sparsity, fusion and grouping."
            )
        folds = training_folds(y, person, settings.penalty_folds, rng)
        with progress_bar("Choosing penalties", len(PATH), "steps", settings.progress) as advance:
            found = searched(x, y, folds, usual_mixes(y.shape[1]), penalties, advance)
        penalties, search = found.best, np.vstack([found.penalties * size, found.errors])
    solver = Solver(Squares(x, y), 1, settings.tolerance, settings.max_iterations)
    converged = solver.solve(penalties[:, None])
    weights = np.nan_to_num(solver.weights[:, 0, 0], posinf=0, neginf=0) * size
    if not weights.any() and not solver.is_stalled:
        notes.append("No feature was selected, so each prediction is that horizon's mean.")
    if settings.halves and (examples.people < _FEWEST_TO_HALVE or not penalties[[0, 2]].any()):
        notes.append(
            f"Stability selection was skipped: it needs {_FEWEST_TO_HALVE} people with targets, "
            "and sparsity or grouping above 0."
        )
    elif settings.halves:
        mix = penalties / penalties[[0, 2]].sum()
        with progress_bar("Stability selection", None, "batches", settings.progress) as advance:
            stability = selection_frequencies(x, y, person, mix, settings.halves, advance)
    result = LassoResult(
        converged,
        float(solver.objective.item() * size**2),
        float(solver.gap.item()),
        solver.iterations,
        notes,
    )
    if not converged:
        warnings.warn(result.message, ConvergenceWarning, stacklevel=5)
    return Fit(weights, examples.intercepts(weights), penalties * size, search, stability, result)
