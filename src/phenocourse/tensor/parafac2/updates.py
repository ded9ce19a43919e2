"""The best value of one factor, given the others."""

from dataclasses import dataclass

import numpy as np

from phenocourse.core.penalties import nuclear_norm, sparse_direction
from phenocourse.tensor.parafac2.terms import Terms

_SWEEPS = 3
# Components that cancel exactly could otherwise grow on rounding errors alone.
_LEAST_RIDGE = 1e-7


def inverse_gram(V: np.ndarray) -> np.ndarray:
    """(VᵀV)⁻¹, kept finite where phenotypes coincide."""
    return np.linalg.inv(V.T @ V + _LEAST_RIDGE * np.eye(V.shape[1]))


def least_squares(
    pull: np.ndarray, gram: np.ndarray, start: np.ndarray, non_negative: bool = False
) -> np.ndarray:
    """For each row a, lower aᵀ gram a - 2 aᵀ pull. What that leaves open stays at `start`."""
    inertia = 1e-11 * gram.diagonal() + 1e-16 * gram.trace() + 1e-200
    gram, pull = gram + np.diag(inertia), pull + inertia * start
    solution = pull @ np.linalg.inv(gram)
    if non_negative and solution.min(initial=0) < 0:
        # Only rows that meet the bound need descent, a coordinate at a time.
        bound = np.flatnonzero((solution < 0).any(1))
        columns = np.maximum(start[bound].T, 0, order="C")
        wanted, others = (pull[bound] / gram.diagonal()).T.copy(), (gram / gram.diagonal()).T
        np.fill_diagonal(others, 0)
        for r in list(range(len(gram))) * _SWEEPS:
            np.maximum(wanted[r] - others[r] @ columns, 0, out=columns[r])
        solution[bound] = columns.T
    return solution


def _root(gram: np.ndarray) -> np.ndarray:
    """A square matrix with this Gram matrix."""
    squares, axes = np.linalg.eigh(gram)
    return (axes * np.sqrt(np.maximum(squares, 0))).T


@dataclass(frozen=True)
class Penalties:
    """`energies` are the components' sums of squares when a descent began; they set the scale.

    The strengths enter only through their `gram`, WᵀW.
    """

    terms: Terms
    energies: np.ndarray

    @classmethod
    def at(cls, terms: Terms, gram: np.ndarray, total: float) -> Penalties:
        """Components that cancel can add up to far more than the data's `total` of squares."""
        energies = gram.diagonal()
        return cls(terms, energies * min(total / (energies.sum() + 1e-300), 1))

    def shrinkage(self, gram: np.ndarray) -> np.ndarray:
        """The P with which a record's strengths w cost wᵀ P w."""
        matrix = (self.terms.ridge + _LEAST_RIDGE) * np.eye(len(gram))
        if self.terms.low_rank:
            matrix += self._low_rank / self.energies.mean() ** 0.5 * nuclear_norm(_root(gram))[1]
        return matrix

    def value(self, H: np.ndarray, V: np.ndarray, gram: np.ndarray) -> float:
        terms = self.terms
        total = terms.ridge and terms.ridge * gram.trace()
        # `threshold` is a constraint, and costs nothing.
        if terms.sparsity:
            total += 2 * terms.sparsity * np.abs(V).sum(0) @ self.energies
        if terms.low_rank:
            scaled = H, V, _root(gram) / self.energies.mean() ** 0.5
            total += self._low_rank * sum(nuclear_norm(factor)[0] for factor in scaled)
        return float(total)

    def shape(
        self, pull: np.ndarray, gram: np.ndarray, H: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The new H, and the scale that its columns pass to the strengths."""
        return self._unit_factor(pull, gram, H, 0, 0, False)

    def phenotypes(
        self, pull: np.ndarray, gram: np.ndarray, V: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The new V, and the scale that its columns pass to the strengths."""
        terms = self.terms
        return self._unit_factor(pull, gram, V, terms.sparsity, terms.threshold, terms.non_negative)

    @property
    def _low_rank(self) -> float:
        return self.terms.low_rank * float(self.energies.mean())

    def _unit_factor(
        self,
        pull: np.ndarray,
        gram: np.ndarray,
        factor: np.ndarray,
        soft: float,
        hard: float,
        non_negative: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        if not (soft or hard or self.terms.low_rank):
            moved = least_squares(pull, gram, factor, non_negative)
            norms = np.sqrt((moved * moved).sum(0))
            # A dead component keeps its direction, and loses its strength.
            return np.where(norms > 0, moved, factor) / np.where(norms > 0, norms, 1), norms
        # These penalties could be evaded by shrinking a column, so each is solved at unit norm.
        if self.terms.low_rank:
            gram = gram + self._low_rank * nuclear_norm(factor)[1]
        factor = factor.copy()
        for r in list(range(len(gram))) * _SWEEPS:
            own = pull[:, r] - factor @ gram[r] + factor[:, r] * gram[r, r]
            factor[:, r] = sparse_direction(own, soft * self.energies[r], hard, not non_negative)
        return factor, np.ones(len(gram))
