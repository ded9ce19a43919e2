"""Direct fitting: one sweep of alternating least squares over Q, W, H and V."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from phenocourse.tensor.parafac2.layout import WayBack
from phenocourse.tensor.parafac2.records import Records, Solution, stepped
from phenocourse.tensor.parafac2.slices import Slices
from phenocourse.tensor.parafac2.target import Target, target
from phenocourse.tensor.parafac2.terms import Factors, Terms
from phenocourse.tensor.parafac2.updates import Penalties, least_squares
from phenocourse.tensor.polar import polar

# A strength of zero leaves a column of Q open; it is chosen as for one just above zero.
_FAINT = 1e-3


class Own(NamedTuple):
    """Each record's own factors, in the frame of its core; `back` leads to its rows."""

    cores: np.ndarray
    back: WayBack
    Q: np.ndarray
    W: np.ndarray
    pull: np.ndarray

    def activity(self, H: np.ndarray, W: np.ndarray) -> np.ndarray:
        """Z = Q H S, stacked."""
        return self.back.rows(times(self.Q, H) * W[:, None])

    def shape_pull(self) -> np.ndarray:
        """Σ Qᵀ X V S."""
        rank = self.W.shape[1]
        return self.Q.reshape(-1, rank).T @ (self.cores * self.W[:, None]).reshape(-1, rank)


def times(stack: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """As one large product, which is quicker than many small ones."""
    return (stack.reshape(-1, len(matrix)) @ matrix).reshape(stack.shape)


def best_bases(
    cores: np.ndarray, H: np.ndarray, W: np.ndarray, ignorable: float = 0.0, device: Any = None
) -> np.ndarray:
    """Q = polar(X V S Hᵀ)."""
    faint = W if W.all() else np.where(W == 0, _FAINT * np.abs(W).max(1, keepdims=True), W)
    return polar(times(cores * faint[:, None], H.T), ignorable, device)


def own_factors(
    slices: Slices,
    terms: Terms,
    products: np.ndarray,
    H: np.ndarray,
    W: np.ndarray,
    curvature: np.ndarray,
) -> Own:
    """The best Q for these strengths, then the best strengths for that Q."""
    cores, back = slices.layout.cores(products, slices.bases(terms.splines))
    W = W if terms.signed else np.maximum(W, 0)
    Q = best_bases(cores, H, W, terms.ignorable, slices.on_device)
    pull = np.einsum("kir,kir->kr", times(Q, H), cores)
    W = least_squares(pull, curvature, W, non_negative=not terms.signed)
    own = Own(cores, back, Q, W, pull)
    if terms.signed:
        _flip_signs(own, H, curvature)
    return own


def own_sweep(
    slices: Slices, terms: Terms, factors: Factors, shrinkage: np.ndarray
) -> tuple[Factors, np.ndarray]:
    """With H and V frozen. Returns each record's loss too."""
    aim, own, curvature = _own(slices, terms, factors, shrinkage)
    W = own.W
    losses = aim.constants + (W * (W @ curvature - 2 * own.pull)).sum(1)
    rows = own.activity(factors.H, W)[aim.tracked] if len(factors.rows) else factors.rows
    return factors._replace(W=W, rows=rows), losses


def sweep(records: Records, penalties: Penalties, solution: Solution) -> tuple[Solution, float]:
    """Two rounds over the parts: one for the sums that give H, and one for those that give V.

    Returns the loss too: exact for complete data, and otherwise a bound that closes on it.
    """
    parts, terms, (H, V, factors) = records.parts, penalties.terms, solution
    ridge = terms.ridge and terms.ridge * np.eye(len(H))
    # Only the nuclear norm depends on the strengths, and it costs a round.
    shrinkage = penalties.shrinkage(solution.gram() if terms.low_rank else np.zeros(H.shape))
    halves, (pull, gram, constant) = stepped(parts, partial(_for_shape, terms, shrinkage), factors)
    H, scale = penalties.shape(pull, gram * (terms.weight * V.T @ V + ridge), H)
    gram *= scale * scale[:, None]
    factors, pull = stepped(parts, partial(_for_phenotypes, H, scale), halves)
    V, scale = penalties.phenotypes(pull, gram * (terms.weight * H.T @ H + ridge), V)
    gram *= scale * scale[:, None]
    energy = terms.weight * (gram * (H.T @ H) * (V.T @ V)).sum()
    loss = constant - 2 * np.vdot(pull, V * scale) + energy + penalties.value(H, V, gram)
    return Solution(H, V, factors.lazy(_rescaled, parts.shared((H, V, scale)))), loss


def _for_shape(
    terms: Terms, shrinkage: np.ndarray, slices: Slices, factors: Factors
) -> tuple[tuple[Target, Own], Any]:
    aim, own, _ = _own(slices, terms, factors, shrinkage)
    return (aim, own), (own.shape_pull(), own.W.T @ own.W, aim.constants.sum())


def _for_phenotypes(
    H: np.ndarray, scale: np.ndarray, slices: Slices, half: tuple[Target, Own]
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    aim, own = half
    rows = own.activity(H, W := own.W * scale)
    return (W, rows[aim.tracked]), aim.transposed_product(slices, rows)


def _rescaled(own: tuple[np.ndarray, np.ndarray], shared: tuple[np.ndarray, ...]) -> Factors:
    (W, rows), (H, V, scale) = own, shared
    return Factors(H, V, W * scale, rows * scale)


def _own(
    slices: Slices, terms: Terms, factors: Factors, shrinkage: np.ndarray
) -> tuple[Target, Own, np.ndarray]:
    H, V, W, rows = factors
    aim, products = target(slices, terms, V, rows)
    curvature = terms.weight * (H.T @ H) * (V.T @ V) + shrinkage
    return aim, own_factors(slices, terms, products, H, W, curvature), curvature


def _flip_signs(own: Own, H: np.ndarray, curvature: np.ndarray) -> None:
    """In each record, mirror the one trajectory that gains most, leaving the others as they are.

    No small step does this: zero strength is a ridge between two minima.
    """
    mirrors = np.linalg.pinv(H).T
    mirrors /= np.linalg.norm(mirrors, axis=0) + 1e-300
    images, diagonal = times(own.Q, mirrors), curvature.diagonal()
    change = -2 * (mirrors * H).sum(0) * np.einsum("kir,kir->kr", images, own.cores)
    mirrored = own.W + change / diagonal
    gains = (mirrored**2 - own.W**2) * diagonal
    k = np.flatnonzero(gains.max(1) > 1e-9 * np.abs(own.W * own.pull).sum(1))
    r = gains[k].argmax(1)
    own.Q[k] -= 2 * images[k, :, r][:, :, None] * mirrors.T[r][:, None]
    own.W[k, r] = mirrored[k, r]
    own.pull[k, r] += change[k, r]
