"""Harrell's concordance for many replicates at once, without forming the pairs."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from phenocourse.evaluation.bootstrap import Draws, Scorer, Sums, linear

# Beyond it, each replicate's own pairs would take too long.
_MOST_RECORDS = 50_000


def concordance(
    times: np.ndarray, is_case: np.ndarray, competes: np.ndarray, risks: np.ndarray, sums: Sums
) -> Scorer:
    """Each case is compared with all who outlast it, and with all who had a competing event.

    In order of falling time, those are a run from the start, which splits into blocks of 1, 2,
    4... records. Each size of block is one sparse product and one running sum.
    """
    times = np.where(competes, np.inf, times)
    order = np.lexsort((is_case, -times))
    cases = np.flatnonzero(is_case[order])
    times, person = times[order], sums.person[order]
    rank = np.unique(risks, return_inverse=True)[1][order]
    # Cases at the same time are not comparable.
    runs = cases[np.searchsorted(-times[cases], -times[cases])]
    in_order, ones = Sums(person, sums.people), np.ones(len(times))

    def by_size() -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
        for level in range(len(times).bit_length()):
            uses = (runs >> level) % 2 == 1
            first = ((runs[uses] >> level) - 1) * len(times)
            own = first + rank[cases[uses]]
            bounds, asked = np.unique([first, own, own + 1], return_inverse=True)
            block = np.arange(len(times)) >> level
            place = np.searchsorted(bounds, block * len(times) + rank, "right")
            matrix = in_order.by(place, len(bounds) + 1, ones * (block % 2 == 0))
            yield matrix, person[cases[uses]], asked.reshape(3, -1)

    ends, asked_end = np.unique(runs, return_inverse=True)
    outlasting = in_order.by(
        np.searchsorted(ends, np.arange(len(times)), "right"), len(ends) + 1, ones
    )
    if len(times) > _MOST_RECORDS and sums.are_many(is_case, ~is_case):
        agreeing = sum(
            _slopes(matrix, people, asked, (-1, 0.5, 0.5)) for matrix, people, asked in by_size()
        )
        comparing = _slopes(outlasting, person[cases], asked_end[None], (1,))
        # A pair is in the slopes of both its people.
        pairs = comparing.sum() / 2
        share = np.sum(agreeing) / 2 / pairs
        return linear({"concordance": share}, (agreeing - share * comparing)[None] / pairs)
    levels = list(by_size())

    def score(counts: np.ndarray) -> Draws:
        agreed = np.zeros(counts.shape[1])
        for matrix, people, (start, below, through) in levels:
            running = np.cumsum(matrix @ counts, axis=0)
            lower = (running[below] + running[through]) / 2 - running[start]
            agreed += np.einsum("cb,cb->b", counts[people], lower)
        compared = np.cumsum(outlasting @ counts, axis=0)[asked_end]
        return {"concordance": agreed / np.einsum("cb,cb->b", counts[person[cases]], compared)}

    return score


def _slopes(
    matrix: Any, people: np.ndarray, asked: np.ndarray, signs: tuple[float, ...]
) -> np.ndarray:
    """By person, the pairs that they are in: as the case, and as the other."""
    running = np.cumsum(matrix.sum(1))
    as_case = np.bincount(people, np.array(signs) @ running[asked], matrix.shape[1])
    uses = np.bincount(asked.ravel(), np.repeat(signs, asked.shape[1]), len(running))
    return as_case + matrix.T @ np.cumsum(uses[::-1])[::-1]
