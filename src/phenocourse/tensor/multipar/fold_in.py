"""The published model's factors for any record: U = Q H, with V and H frozen and no labels."""

import jax
import jax.numpy as jnp
from jax import Array

from phenocourse.tensor.multipar.batches import Inputs
from phenocourse.tensor.multipar.encoding import Codes

_ROUNDS = 6
# Just above zero, so that U can be had back from U S.
_WEAKEST = 1e-15
_STRENGTH_STEPS = 20


def basis_rows(inputs: Inputs, rank: int) -> Array:
    """The rows of Q. A record shorter than the rank gets extra ones, whose data is missing."""
    counted = inputs.counted
    is_extra = jnp.cumsum(1 - counted, axis=1) <= rank - counted.sum(1, keepdims=True)
    return jnp.maximum(counted, is_extra)[..., None]


def nearest_basis(target: Array, rows: Array) -> Array:
    """The Q nearest to `target` whose columns are orthogonal, each with a mean square of 1."""
    # The nudge gives a definite answer, inside `rows`, where the target lacks full rank.
    size = jnp.sqrt((target**2).mean((1, 2), keepdims=True))
    nudged = (
        target
        + (1e-2 * size + 1e-12) * (jnp.cumsum(rows, axis=1) - 1 == jnp.arange(target.shape[2]))
    ) * rows
    left, _, right = jnp.linalg.svd(nudged, full_matrices=False)
    return left @ right * rows * jnp.sqrt(rows.sum(1, keepdims=True))


def folded_in(by_row: Codes, V: Array, H: Array, inputs: Inputs) -> Codes:
    """Bring Q H S Vᵀ close to the row-by-row fit Z Vᵀ, alternating over each record's Q and S."""
    rows, counted = basis_rows(inputs, len(H)), inputs.counted[..., None] > 0
    overlap = V.T @ V
    curvature = (H.T @ H) * overlap
    rate = 1 / (jnp.abs(curvature).sum(1) + 1e-12)

    def improve(model: Codes, _: None) -> tuple[Codes, None]:
        target = jnp.where(counted, by_row.activity, model.activity) @ overlap
        U = nearest_basis(target * model.strengths[:, None] @ H.T, rows) @ H
        pull = (U * target).sum(1) / rows.sum(1)
        strengths = jax.lax.fori_loop(
            0,
            _STRENGTH_STEPS,
            lambda _, s: jnp.maximum(s + rate * (pull - s @ curvature), _WEAKEST),
            model.strengths,
        )
        return Codes(U * strengths[:, None], strengths), None

    activity, strengths = jax.lax.scan(
        improve, by_row._replace(activity=by_row.activity * counted), length=_ROUNDS
    )[0]
    return Codes(jnp.where(counted, activity, by_row.activity), strengths)
