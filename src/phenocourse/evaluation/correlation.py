"""Spearman's correlation, as a scorer for the bootstrap."""

import numpy as np

from phenocourse.evaluation.bootstrap import Draws, Scorer, Sums


def rank_correlation(x: np.ndarray, y: np.ndarray, sums: Sums, name: str = "correlation") -> Scorer:
    """Each replicate has its own ranks, from running totals of the distinct values' counts."""
    places = [np.unique(values, return_inverse=True)[1] for values in (x, y)]
    tallies = [sums.by(place, int(place.max()) + 1, np.ones(len(x))) for place in places]

    def score(counts: np.ndarray) -> Draws:
        ranks, squares = [], []
        for place, tally in zip(places, tallies, strict=True):
            ties = tally @ counts
            centred = np.cumsum(ties, axis=0) - (ties + ties.sum(0)) / 2
            ranks.append(centred[place])
            squares.append((ties * centred**2).sum(0))
        products = np.einsum("ib,ib,ib->b", *ranks, counts[sums.person])
        return {name: products / np.sqrt(squares[0] * squares[1])}

    return score
