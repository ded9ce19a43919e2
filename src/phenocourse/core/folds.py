"""Holding people out of a cohort, for early stopping."""

from collections.abc import Sequence

import numpy as np

_FEWEST_HELD_OUT = 3


def held_out(
    persons: Sequence[str], strata: np.ndarray, share: float, rng: np.random.Generator
) -> np.ndarray:
    """Mark `share` of the people, evenly through the strata, so that both sides get events."""
    people, person = np.unique(np.array(persons, str), return_inverse=True)
    if share * len(people) < _FEWEST_HELD_OUT:
        return np.zeros(len(person), bool)
    stratum = np.zeros(len(people))
    np.maximum.at(stratum, person, strata)
    order = np.lexsort((rng.permutation(len(people)), -stratum))
    is_held = np.empty(len(people), bool)
    is_held[order] = np.diff(np.floor(np.arange(len(people) + 1) * share + 0.25)) > 0
    return is_held[person]
