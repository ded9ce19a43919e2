"""One spelling of a solution, and the signs that it is not to be trusted. All need only sums."""

from functools import partial
from typing import NamedTuple

import numpy as np

from phenocourse.core.matching import cosines
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.running.parts import Parts
from phenocourse.tensor.parafac2.layout import Index
from phenocourse.tensor.parafac2.records import Solution
from phenocourse.tensor.parafac2.terms import Factors

_DEGENERATE = -0.85
_DEAD = 1e-10
# With this share of the strengths at zero, records have several minima.
RUGGED = 0.003


class Tally(NamedTuple):
    """Of some records' strengths. `zeros` are those of records that have any strength."""

    gram: np.ndarray
    records: int
    zeros: int
    negatives: int

    @classmethod
    def of(cls, factors: Factors, chosen: Index = slice(None)) -> Tally:
        W = factors.W[chosen]
        return cls(W.T @ W, len(W), int((W[W.any(1)] == 0).sum()), int((W < 0).sum()))

    @property
    def bound_share(self) -> float:
        return self.zeros / max(self.records * len(self.gram), 1)


def canonical(solution: Solution) -> Solution:
    """Components by falling size, with strengths and phenotypes mostly above zero."""
    solution = solution.changed(_normalised)
    tally, w_signs = solution.parts.sum(Tally.of), np.ones(len(solution.H))
    if tally.negatives:
        # A record's strengths can all change sign, so only their products tell.
        w_signs = np.where(np.linalg.eigh(_cosines(tally.gram))[1][:, -1] < 0, -1, 1)
    v_signs = np.where((solution.V**3).sum(0) < 0, -1, 1)
    order = np.argsort(-tally.gram.diagonal(), kind="stable")
    return solution.changed(partial(_respelt, v_signs, w_signs, order))


def record_signs(W: np.ndarray) -> np.ndarray:
    """What makes each record's strengths add up to zero or more."""
    return np.where(W.sum(1, keepdims=True) < 0, -1, 1)


def usual_strengths(solution: Solution, unusual: Parts[np.ndarray] | None = None) -> np.ndarray:
    """The leading pattern of all the records, then of the `unusual` ones, as rows.

    There is none unless the strengths are signed, many are at zero, or some components are spare.
    """
    groups = [every := solution.parts.sum(Tally.of)]
    if not (
        every.negatives or every.bound_share >= RUGGED or spare_components(solution.V, every.gram)
    ):
        return every.gram[:0]
    if unusual and (some := solution.parts.sum(Tally.of, unusual)).records >= FEWEST_RECORDS:
        groups.append(some)
    patterns = np.array([np.linalg.eigh(group.gram)[1][:, -1] for group in groups])
    return patterns * record_signs(patterns)


def dead_components(gram: np.ndarray) -> np.ndarray:
    """`gram` is WᵀW, here and below."""
    return np.flatnonzero(gram.diagonal() <= _DEAD * gram.trace())


def spare_components(V: np.ndarray, gram: np.ndarray) -> int:
    """How many are dead, or mere combinations of the others."""
    live = np.delete(V, dead_components(gram), axis=1)
    return len(gram) - int((np.linalg.svdvals(live) > _DEAD**0.5).sum())


def degenerate_pairs(H: np.ndarray, V: np.ndarray, gram: np.ndarray) -> list[list[int]]:
    """Components that have grown to cancel each other: alike in all three factors, but opposed."""
    alike = cosines(H, H) * cosines(V, V) * _cosines(gram)
    return np.argwhere(np.triu(alike < _DEGENERATE)).tolist()


def _cosines(gram: np.ndarray) -> np.ndarray:
    norms = np.outer(sizes := np.sqrt(gram.diagonal()), sizes)
    return gram / np.where(norms > 0, norms, 1)


def _normalised(factors: Factors) -> Factors:
    """Without the rows, which no model keeps."""
    return Factors(factors.H, factors.V, factors.W, factors.W[:0]).normalised()


def _respelt(
    v_signs: np.ndarray, w_signs: np.ndarray, order: np.ndarray, factors: Factors
) -> Factors:
    H, V, W, rows = factors
    H, V, W = (factor[:, order] for factor in (H * v_signs * w_signs, V * v_signs, W * w_signs))
    return Factors(H, V + 0.0, W * record_signs(W), rows)
