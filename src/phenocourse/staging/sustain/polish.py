"""From a good draw to the best orderings near it."""

import numpy as np

from phenocourse.staging.sustain import kernels
from phenocourse.staging.sustain.chain import Fit
from phenocourse.staging.sustain.likelihood import Likelihood

# Of likelihood cells: one batch of moves, and all that are tried before giving up on a subtype.
_BATCH, _EFFORT = 2**19, 2**23
_MOST_ROUNDS = 200
_LEAST_GAIN = 1e-4


def polished(likelihood: Likelihood, start: Fit, thorough: bool) -> Fit:
    """EM's greedy sweeps, then moves by the exact likelihood: every swap, or if `thorough` more.

    A move's gain under EM is a lower bound on its true gain, and says which to try first.
    """
    quick, events = likelihood.quick, likelihood.events
    orderings, fractions = start.orderings.astype(np.int64), start.fractions
    for _ in range(_MOST_ROUNDS):
        before = orderings.copy()
        _sweep(quick, orderings, fractions, 0.0)
        each = quick.by_ordering(events.places(orderings))
        fractions = _best_fractions(each, fractions)
        if (before != orderings).any():
            continue
        bounds = _sweep(quick, orderings, fractions, np.nan)
        for c in range(len(orderings)):
            weighted = each + np.log(fractions)[:, None]
            others = np.logaddexp.reduce(np.delete(weighted, c, 0), initial=-np.inf) - np.log(
                fractions[c]
            )
            orderings[c], each[c] = _improved(
                quick, orderings[c], each[c], others, bounds[c], thorough
            )
        if (before == orderings).all():
            break
    by_person = likelihood.table(events.places(orderings), fractions)[2]
    return Fit(by_person.sum(), orderings, fractions)


def _sweep(
    likelihood: Likelihood, orderings: np.ndarray, fractions: np.ndarray, noise: float
) -> np.ndarray:
    events, (count, size) = likelihood.events, orderings.shape
    places = events.places(orderings)
    table, totals, _ = likelihood.table(places, fractions)
    moments = likelihood.moments(
        (table @ (likelihood.design / totals[:, None])).reshape(count, size + 1, -1).astype(float)
    )
    gains = np.full((count, size, size), -np.inf)
    # Staying put wins a tie.
    noises = np.full((size, size), noise - _LEAST_GAIN)
    for c in range(count):
        own = noises.copy()
        own[np.arange(size), places[c, :size] - 1] = noise
        kernels.move_events(
            orderings[c], places[c], events.links, events.levels, moments[c], own, gains[c]
        )
    return gains


def _best_fractions(each: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    relative = np.exp(np.maximum(each - each.max(0), -600))
    for _ in range(_MOST_ROUNDS):
        before = fractions
        fractions = np.maximum(
            before * (relative @ (1 / (before @ relative))) / each.shape[1], 1e-12
        )
        if np.abs(fractions - before).max() < 1e-6:
            break
    return fractions / fractions.sum()


def _improved(
    likelihood: Likelihood,
    ordering: np.ndarray,
    own: np.ndarray,
    others: np.ndarray,
    bounds: np.ndarray,
    thorough: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The ordering after any moves that gain, and each person's log-likelihood under it."""
    events, size = likelihood.events, len(ordering)
    event, target = np.nonzero(np.isfinite(bounds))
    home = np.argsort(ordering)[event]
    cells, is_swap = len(likelihood) * (size + 1), target == home + 1
    ranked = np.lexsort((-bounds[event, target], ~is_swap))
    ranked = ranked[target[ranked] != home[ranked] - 1][
        : is_swap.sum() + thorough * _EFFORT // cells
    ]
    is_moved, height = np.zeros(size, bool), np.logaddexp(own, others).sum()
    width = _BATCH // cells + 1
    for batch in np.split(ranked, np.arange(width, len(ranked), width)):
        moves = [
            m
            for m in batch
            if not is_moved[min(home[m], target[m]) : max(home[m], target[m]) + 1].any()
        ]
        if not moves:
            continue
        keys = np.tile(np.arange(size, dtype=float), (len(moves), 1))
        keys[np.arange(len(moves)), home[moves]] = target[moves] + np.sign(target - home)[moves] / 2
        tried = ordering[np.argsort(keys)]
        each = likelihood.by_ordering(events.places(tried))
        heights = _sum_of_both(each, others)
        if heights.max() > height + _LEAST_GAIN:
            best = heights.argmax()
            is_moved |= tried[best] != ordering
            ordering, own, height = tried[best], each[best], heights[best]
    return ordering, own


def _sum_of_both(each: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The sum over people of logaddexp, which NumPy's own takes ten times as long over."""
    return (np.maximum(each, others) + np.log1p(np.exp(-np.abs(each - others).clip(0, 50)))).sum(1)
