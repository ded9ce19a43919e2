"""Stability selection: how often halves of the people select each feature at each horizon."""

from collections.abc import Callable

import numpy as np

from phenocourse.horizons.penalty import entry_scales
from phenocourse.horizons.solver import Solver
from phenocourse.horizons.squares import Squares

STABLE = 0.8
# Multiples of the lowest penalty, from the top down.
_GRID = (4.0, 2.0, 1.4, 1.0)
_NULL_PULLS, _MOST_DRAWS, _REFITS = 2000, 100, 4
_CELLS_A_BATCH, _MOST_A_BATCH = 2**22, 25
# Rounds of halves are added up to this count, and this total of cells over all their fits.
_MAX_ROUND_COUNT, _MAX_FITTED_CELLS = 10, 2**28
_DECISIVE_STANDARD_ERRORS = 2.5


def selection_frequencies(
    x: np.ndarray,
    y: np.ndarray,
    person: np.ndarray,
    mix: np.ndarray,
    halves: int,
    advance: Callable[[], object] = lambda: None,
) -> np.ndarray:
    """Horizons by features: the highest frequency along a path with the proportions of `mix`.

    Further rounds of `halves` are fitted while a frequency is too close to `STABLE` to tell. The
    draws come from a constant seed, so the result depends only on the data and `mix`.
    """
    x, rng = x.astype(np.float32), np.random.default_rng(0)
    # Noise grows as the root of the number of people, and a half takes half of a penalty.
    lowest = np.sqrt(2) * _noise_level(x, y, person, mix, rng) * mix[:, None]
    max_round_count = np.clip(
        _MAX_FITTED_CELLS // (x.size * y.shape[1] * halves), 1, _MAX_ROUND_COUNT
    )
    counts = np.zeros((len(_GRID), y.shape[1], x.shape[1]))
    for fit_count in range(halves, halves * max_round_count + 1, halves):
        counts += _count_selections(x, y, person, lowest, halves, rng, advance)
        frequencies: np.ndarray = counts.max(0) / fit_count
        standard_error = np.sqrt(STABLE * (1 - STABLE) / fit_count)
        if (np.abs(frequencies - STABLE) > _DECISIVE_STANDARD_ERRORS * standard_error).all():
            break
    return frequencies


def _count_selections(
    x: np.ndarray,
    y: np.ndarray,
    person: np.ndarray,
    lowest: np.ndarray,
    halves: int,
    rng: np.random.Generator,
    advance: Callable[[], object],
) -> np.ndarray:
    """Return how many of the `halves` select each cell, at each multiple of `lowest`."""
    people = person.max() + 1
    drawn = [rng.permutation(people)[person] < people // 2 for _ in range(-(-halves // 2))]
    subsets = np.array([side for half in drawn for side in (half, ~half)])[:halves]
    size = int(np.clip(_CELLS_A_BATCH // (y.shape[1] * sum(x.shape)), 1, _MOST_A_BATCH))
    counts = np.zeros((len(_GRID), y.shape[1], x.shape[1]))
    for start in range(0, halves, size):
        solver = Solver(Squares(x, y, subsets[start : start + size]))
        for selected, scale in zip(counts, _GRID, strict=True):
            solver.solve(scale * lowest)
            selected += np.count_nonzero(solver.weights, axis=(1, 2))
        advance()
    return counts


def _noise_level(
    x: np.ndarray, y: np.ndarray, person: np.ndarray, mix: np.ndarray, rng: np.random.Generator
) -> float:
    """The multiple of `mix` at which noise would select √((2 STABLE - 1) d) of the d features.

    At that rate, Meinshausen and Bühlmann's bound expects at most one false stable feature. Noise
    is the residuals with a random sign for each person. They start as the targets themselves, so
    the level is approached from above.
    """
    squares, features = Squares(x, y), x.shape[1]
    solver, residuals = Solver(squares), squares.targets
    draws = min(-(-_NULL_PULLS // features), _MOST_DRAWS)
    signs = rng.choice(np.array([-1, 1], np.float32), (draws, person.max() + 1))[:, person]
    rate = min(np.sqrt((2 * STABLE - 1) / features), 0.2)
    level = np.inf
    for refit in range(_REFITS):
        if refit:
            solver.solve(np.sqrt(2) * level * mix[:, None])
            residuals = squares.targets - squares.centred(solver.predictions())
        pulls = squares.pull(squares.centred(residuals * signs))
        level = float(np.quantile(entry_scales(pulls.reshape(len(pulls), -1), mix), 1 - rate))
    return level
