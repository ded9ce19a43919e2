"""Comparing two sets of factors, whose order, sign and scale mean nothing."""

from collections.abc import Sequence

import numpy as np

Triple = tuple[Sequence[np.ndarray], np.ndarray, np.ndarray]


def cosines(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Between each column of `one` and each of `other`; 0 for an empty column."""
    norms = np.outer(np.linalg.norm(one, axis=0), np.linalg.norm(other, axis=0))
    return one.T @ other / np.where(norms > 0, norms, 1)


def best_matches(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's column and score under the best one-to-one matching; -1 and 0 if it has none."""
    from scipy.optimize import linear_sum_assignment

    rows, columns = linear_sum_assignment(scores, maximize=True)
    partners, matched = np.full(len(scores), -1), np.zeros(len(scores))
    partners[rows], matched[rows] = columns, scores[rows, columns]
    return partners, matched


def matched_cosines(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each column of `one`, its cosine under the best one-to-one matching; 0 if unmatched."""
    return best_matches(cosines(one, other))[1]


def factor_match(one: Triple, other: Triple) -> float:
    """Of two (U, S, V): the mean over matched components of the product of absolute cosines."""
    pairs = zip(*((np.concatenate(U), S, V) for U, S, V in (one, other)), strict=True)
    return float(
        best_matches(np.abs(np.prod([cosines(*pair) for pair in pairs], axis=0)))[1].mean()
    )
