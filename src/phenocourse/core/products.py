"""A padded batch, dense or sparse, inside a compiled function."""

import jax
import jax.numpy as jnp
from jax import Array

from phenocourse.core.buckets import SparseRows


def product(rows: Array | SparseRows, shape: tuple[int, ...], matrix: Array) -> Array:
    """X·V for a batch of `shape` records by rows; its gradient is the other product, Xᵀ·Z."""
    if not isinstance(rows, SparseRows):
        return rows @ matrix
    terms = rows.values[:, None] * matrix[rows.columns]
    return jax.ops.segment_sum(terms, rows.rows, shape[0] * shape[1]).reshape(*shape, -1)


def densified(rows: Array | SparseRows, shape: tuple[int, ...], width: int) -> Array:
    if not isinstance(rows, SparseRows):
        return rows
    empty = jnp.zeros((shape[0] * shape[1], width))
    return empty.at[rows.rows, rows.columns].add(rows.values).reshape(*shape, width)
