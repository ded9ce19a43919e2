"""From rows to phenotype activity Z, row by row, and the loss of the way back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from phenocourse.core.buckets import SparseRows
from phenocourse.core.losses import SQUARED, Loss, huber
from phenocourse.core.products import densified, product
from phenocourse.tensor.multipar.batches import Inputs

RIDGE = 0.1
_REFINEMENTS = 8
_TINY = 1e-10
_CUTOFF_FACTORS = np.maximum(2.0 ** np.arange(7, -5, -1), 1, dtype=np.float32)


class Codes(NamedTuple):
    """Z = U S, a line a row, and the strengths S, a line a record."""

    activity: Array
    strengths: Array


def encode(
    V: Array, inputs: Inputs, loss: Loss, refine: bool, baseline: Array, keep: Array | None = None
) -> Codes:
    """Z = X V (VᵀV + λI)⁻¹, refined for gaps or another loss. `keep` drops input columns."""
    shape = inputs.present.shape
    if loss.positive:
        activity = _multiplicative(V, *_dense(inputs, len(V), keep), loss, baseline)
    else:
        solver = _solver(V)
        if refine:
            activity = _refilled(V, solver, *_dense(inputs, len(V), keep))
        else:
            activity = product(
                inputs.rows, shape, solver if keep is None else solver * keep[:, None]
            )
    if inputs.memory is not None:
        activity = _smoothed(activity, inputs.memory) * inputs.present[..., None]
    return Codes(
        activity,
        jnp.sqrt(
            (activity * activity * inputs.counted[..., None]).sum(1) / row_counts(inputs)[:, None]
            + _TINY
        ),
    )


def without_gross_errors(V: Array, baseline: Array, cutoff: Array | None, inputs: Inputs) -> Inputs:
    """Each entry, pulled to within `cutoff` of its row's Huber regression on V."""
    if cutoff is None:
        return inputs
    x, residuals = robust_residuals(V, baseline, cutoff, inputs)
    return inputs._replace(rows=jax.lax.stop_gradient(x - residuals + huber(residuals, cutoff)[0]))


@jax.jit
def robust_residuals(
    V: Array, baseline: Array, cutoff: Array, inputs: Inputs
) -> tuple[Array, Array]:
    """The dense rows, and their residuals. A falling cutoff gets there in few steps."""
    (x, known), solver = _dense(inputs, len(V)), _solver(V)

    def residuals(activity: Array) -> Array:
        return jnp.where(known, x - baseline - activity @ V.T, 0)

    def improve(activity: Array, factor: Array) -> tuple[Array, None]:
        return activity + huber(residuals(activity), factor * cutoff)[0] @ solver, None

    start = jnp.zeros((*x.shape[:-1], V.shape[1]))
    return x, residuals(jax.lax.scan(improve, start, _CUTOFF_FACTORS)[0])


def row_counts(inputs: Inputs) -> Array:
    return jnp.maximum(inputs.counted.sum(1), 1)


def gram(activity: Array, inputs: Inputs) -> Array:
    """ZᵀZ / I for each record."""
    fixed = jax.lax.stop_gradient(activity) * inputs.counted[..., None]
    half = jnp.einsum("ktr,kts->krs", activity, fixed) / row_counts(inputs)[:, None, None]
    # The same value and gradient as ZᵀZ itself, with one product on the way back instead of two.
    return half + half.swapaxes(1, 2) - jax.lax.stop_gradient(half)


def reconstructed(activity: Any, V: Any, loss: Loss, baseline: Any) -> Any:
    model = activity @ V.T
    return (model.clip(0) if loss.positive else model) + baseline


def deviance(
    activity: Array,
    V: Array,
    inputs: Inputs,
    loss: Loss,
    baseline: Array,
    rows: Array | None = None,
) -> Array:
    """Each record's loss, summed over its known entries. A sample of `rows` gives an estimate."""
    if isinstance(inputs.rows, SparseRows) and loss is SQUARED:
        # Expanding the square avoids ever forming rows by features.
        records, length = inputs.present.shape
        squares = jax.ops.segment_sum(inputs.rows.values**2, inputs.rows.rows // length, records)
        projected = product(inputs.rows, (records, length), V)
        return squares + (activity * (activity @ (V.T @ V) - 2 * projected)).sum((1, 2))
    x, known = _dense(inputs, len(V))
    share = 1.0
    if rows is not None:
        share = len(rows) / x.shape[1]
        x, known, activity = (
            part.at[:, rows].get(mode="promise_in_bounds", unique_indices=True)
            for part in (x, known, activity)
        )
    return (
        jnp.where(known, loss.deviance(x, reconstructed(activity, V, loss, baseline)), 0).sum(
            (1, 2)
        )
        / share
    )


def _solver(V: Array) -> Array:
    return V @ jnp.linalg.inv(V.T @ V + RIDGE * jnp.eye(V.shape[1]))


def _smoothed(activity: Array, memory: Array) -> Array:
    """A filter, not a smoother: no row sees a later one."""

    def advance(earlier: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        now = row[0] + row[1][:, None] * (earlier - row[0])
        return now, now

    rows = activity.swapaxes(0, 1)
    return jax.lax.scan(advance, rows[0], (rows, memory.T))[1].swapaxes(0, 1)


def _dense(inputs: Inputs, width: int, keep: Array | None = None) -> tuple[Array, Array]:
    x = densified(inputs.rows, inputs.present.shape, width)
    known = inputs.present[..., None] > 0 if inputs.known is None else inputs.known
    return x, known if keep is None else known & (keep > 0)


def _refilled(V: Array, solver: Array, x: Array, known: Array) -> Array:
    """Least squares on the known entries, by filling the others from the model in turn."""

    def refill(activity: Array, _: None) -> tuple[Array, None]:
        residual = jnp.where(known, x - activity @ V.T, 0)
        return activity + residual @ solver, None

    return jax.lax.scan(refill, x @ solver, length=_REFINEMENTS)[0]


def _multiplicative(V: Array, x: Array, known: Array, loss: Loss, baseline: Array) -> Array:
    """Scale Z by the ratio of what pushes it up to what pulls it down, as NMF does.

    The pull is the loss's slope where the data is zero, and the push is the rest of its slope.
    """

    def slope(data: Array, model: Array) -> Array:
        return jnp.where(known, loss.slope(data, model), 0)

    def improve(activity: Array, _: None) -> tuple[Array, None]:
        model = reconstructed(activity, V, loss, baseline)
        pull = slope(jnp.zeros_like(x), model)
        push = jnp.maximum((pull - slope(x, model)) @ V, 0)
        return activity * ((push + _TINY) / (pull @ V + _TINY)) ** loss.power, None

    start = x @ V / (V.T @ V).sum(0)
    return jax.lax.scan(improve, start, length=_REFINEMENTS)[0]
