"""Bounded samples, for what needs all its features at once.

They depend on the people's names and the data's size alone: not on the records' order, on where
they are kept, or on how much memory there is.
"""

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.lazy import ROW_CELLS
from phenocourse.core.shards import get_min_sample_size

MOST_CELLS = 2**24
_FEWEST_PEOPLE = 100


def bounded(cohort: Cohort, width: int | None = None) -> np.ndarray:
    """The positions of all the records or, if they are too many, of those of random people.

    A row weighs `width` cells: by default, about what it takes to store.
    """
    if width is None:
        width = ROW_CELLS + (ROW_CELLS if cohort.is_sparse else len(cohort.features))
    if cohort.lengths.sum() * width <= MOST_CELLS:
        return np.arange(len(cohort))
    turn = shuffled_people(cohort.persons)
    cells = np.cumsum(np.bincount(turn, cohort.lengths)) * width
    min_size = get_min_sample_size(_FEWEST_PEOPLE, cells[-1] / len(cells))
    return np.flatnonzero(turn < max(np.searchsorted(cells, MOST_CELLS), min_size))


def shuffled_people(persons: list[str] | np.ndarray) -> np.ndarray:
    """A random number from 0 for each record's person."""
    names, person = np.unique(np.array(persons, str), return_inverse=True)
    return np.random.default_rng(0).permutation(len(names))[person]


def part_of(cohort: Cohort, positions: np.ndarray) -> Cohort:
    """At rising positions. With all of them, nothing is copied."""
    return cohort if len(positions) == len(cohort) else cohort[positions]


def sample_words(size: int, records: int) -> str:
    return f"a random sample of {size:,} of the {records:,} records"
