"""Balanced half-samples of people: replicate weights that need no random seed."""

from dataclasses import dataclass
from itertools import count
from math import isqrt

import numpy as np


@dataclass(frozen=True)
class HalfSamples:
    """Balanced repeated replication: a person counts twice in half of the replicates, else never.

    Each person follows a column of a Hadamard matrix. Columns are orthogonal, so with more
    replicates than people, the variance of a linear statistic among the replicates is its sandwich
    variance. With fewer, people share columns, which leaves one degree of freedom for each column.

    Attributes
    ----------
    design : ndarray of bool
        Replicates by columns.
    column_indices : ndarray of int
        Each person's column.
    is_inverted : ndarray of bool
        Whether each person follows the complement of that column.
    """

    design: np.ndarray
    column_indices: np.ndarray
    is_inverted: np.ndarray

    @classmethod
    def create(cls, person_count: int, min_replicate_count: int) -> HalfSamples:
        """Return the smallest of Paley's designs that has `min_replicate_count` replicates.

        Parameters
        ----------
        person_count : int
            Number of people.
        min_replicate_count : int
            It is rounded up to one more than a prime that is 3 modulo 4, such as 8, 20, 32 or 200.
        """
        prime = next(
            candidate
            for candidate in count(max(min_replicate_count - 1, 3))
            if candidate % 4 == 3
            and all(candidate % divisor for divisor in range(3, isqrt(candidate) + 1))
        )
        indices = np.arange(prime)
        is_square = np.isin(indices, indices**2 % prime)
        design = np.vstack([is_square[(indices[:, None] + indices) % prime], np.zeros(prime, bool)])
        # A constant shuffle, so that people with neighbouring ids do not share columns or signs.
        rng = np.random.default_rng(0)
        return cls(design, rng.permutation(person_count) % prime, rng.random(person_count) < 0.5)

    def __len__(self) -> int:
        return len(self.design)

    def get_counts(self, replicate_index: int) -> np.ndarray:
        """Return how often each person appears in replicate `replicate_index`: 0 or 2."""
        counts: np.ndarray = 2 * (
            self.design[replicate_index, self.column_indices] != self.is_inverted
        )
        return counts
