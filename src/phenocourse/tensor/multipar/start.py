"""The start of V, from sums over the rows.

It has no random choice and few local optima, so like cohorts start from like phenotypes.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort.shard import Matrix, dense
from phenocourse.core.buckets import SparseRows
from phenocourse.core.penalties import unit_columns
from phenocourse.errors import InputError, RankError
from phenocourse.tensor.eigenvectors import compute_leading_eigenpairs
from phenocourse.tensor.multipar.batches import Inputs
from phenocourse.tensor.multipar.dealing import Side
from phenocourse.tensor.rotation import varimax

_LARGEST_DENSE_PROBLEM = 1000
# XᵀX takes 8 bytes for each pair of columns. Beyond this many, only its products are formed.
_MAX_GRAM_COLUMNS = 3072
_SMALLEST_SHARE = 0.1
# Normal scores give all features one variance; a lean towards the outcomes breaks those ties.
_RELEVANCE = 0.5
_LARGEST_EMPHASIS = 6.0


class Moments(NamedTuple):
    """Sums over rows. `products` is XᵀX, or is empty beyond `_MAX_GRAM_COLUMNS`.

    For each output of each task, with labels y and row weights w: `label_products` holds the
    sums of w x and w y x, and `label_totals` those of w, w y, w y², and the labelled records.
    """

    products: Matrix
    squares: np.ndarray
    totals: np.ndarray
    rows: float
    label_products: np.ndarray
    label_totals: np.ndarray


def _get_matrix(inputs: Inputs, width: int) -> Matrix:
    if isinstance(inputs.rows, SparseRows):
        row, column, value = map(np.asarray, inputs.rows)
        return sp.csr_array((value, (row, column)), shape=(inputs.present.size, width))
    return np.asarray(inputs.rows).reshape(-1, width)


def multiply_by_gram(block: np.ndarray, side: Side, index: int, _: bool) -> np.ndarray:
    """Return XᵀX·`block` for the batch at `index`, without forming XᵀX."""
    x = _get_matrix(side.batches[index].inputs, len(block))
    return (x.T @ (x @ block)).astype(float)


def moments(side: Side, index: int, use_labels: bool) -> Moments:
    batch, preparation = side.batches[index], side.common.preparation
    inputs, rows = batch.inputs, len(batch.slots)
    width, tasks = len(preparation.columns.labels()), preparation.tasks
    x = _get_matrix(inputs, width)
    present = np.asarray(inputs.present)
    weights, totals = [present], []
    for task, targets in zip(tasks, map(np.asarray, inputs.targets), strict=True):
        targets = targets.reshape(len(present), -1)
        w = present * (targets == targets) * use_labels
        w = w if task.dynamic else w / np.maximum(present.sum(1, keepdims=True), 1)
        for y in task.signals(targets):
            weights += [w, w * y]
            totals.append([w.sum(), (w * y).sum(), (w * y * y).sum(), w.any(1).sum()])
    with np.errstate(over="ignore", invalid="ignore"):
        sums = (np.reshape(weights, (len(weights), -1)) @ x).astype(float)
        if width <= _MAX_GRAM_COLUMNS:
            products = (x.T @ x).astype(float)
            squares = products.diagonal()
        else:
            products, squares = np.empty((0, 0)), (x * x).sum(0, dtype=float)
    return Moments(
        products,
        squares,
        sums[0],
        rows,
        sums[1:].reshape(-1, 2, width),
        np.reshape(totals, (-1, 4)).astype(float),
    )


def starting_phenotypes(
    sums: Moments, rank: int, cover: bool, multiply: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The leading axes of the covariance, turned to simple structure and cut at zero.

    With `cover`, every column gets some weight, as a loss that needs positive rates requires.
    `multiply` gives XᵀX times a block of columns, and is called only if `sums` lacks XᵀX.
    """
    mean, squares = sums.totals / sums.rows, sums.squares / sums.rows
    if not np.isfinite(squares).all():
        raise InputError(
            "The data has values too large to fit as they are. Correct or rescale them."
        )
    variance = squares - mean**2
    varying = np.flatnonzero(variance > 1e-5 * squares)
    if rank > min(len(varying), sums.rows):
        raise RankError(
            f"rank={rank} can't be fitted: the data has {sums.rows:,.0f} rows, and {len(varying)} "
            "prepared columns that vary. Lower the rank, or add data."
        )
    emphasis = _emphasis(sums, varying, variance[varying])
    if sums.products.shape[0]:
        products = sums.products[varying][:, varying] / sums.rows
        variances, axes = _leading_axes(products, mean[varying], emphasis, rank)
    else:

        def multiply_by_covariance(block: np.ndarray) -> np.ndarray:
            scaled = np.zeros((len(mean), block.shape[1]), np.float32)
            scaled[varying] = emphasis[:, None] * block
            product = multiply(scaled) / sums.rows - np.outer(mean, mean @ scaled)
            return emphasis[:, None] * product[varying]

        variances, axes = compute_leading_eigenpairs(multiply_by_covariance, len(varying), rank)
    loadings = varimax(axes * np.sqrt(np.maximum(variances, 1e-3 * variances.max())))
    loadings = loadings[:, np.argsort(-(loadings**2).sum(0))] / emphasis[:, None]
    V = np.zeros((len(mean), rank))
    V[varying] = unit_columns(loadings * (loadings > _SMALLEST_SHARE * loadings.max(0)))
    if cover:
        V = unit_columns(V + _SMALLEST_SHARE * unit_columns(np.maximum(mean, 0)[:, None]))
    return V.astype(np.float32)


def _emphasis(sums: Moments, varying: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Grows with a column's squared correlations with the outcomes, beyond what chance gives."""
    shares = []
    for products, (weight, total, squares, records) in zip(
        sums.label_products, sums.label_totals, strict=True
    ):
        if records and (label_variance := squares / weight - (total / weight) ** 2) > 1e-9:
            covariance = (products[1] - products[0] * total / weight)[varying] / weight
            explained = np.maximum(covariance**2 / (variance * label_variance) - 1 / records, 0)
            shares.append(explained / (explained.mean() + 1 / records))
    relevance = np.mean(shares, axis=0) if shares else np.zeros(len(varying))
    return np.sqrt(np.minimum(1 + _RELEVANCE * relevance, _LARGEST_EMPHASIS))


def _leading_axes(
    products: Matrix, mean: np.ndarray, emphasis: np.ndarray, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    if len(mean) <= max(_LARGEST_DENSE_PROBLEM, 2 * rank):
        covariance = (dense(products) - np.outer(mean, mean)) * np.outer(emphasis, emphasis)
        variances, axes = np.linalg.eigh(covariance)
        return variances[-rank:], axes[:, -rank:]
    from scipy.sparse.linalg import LinearOperator, eigsh

    def times(vector: np.ndarray) -> np.ndarray:
        return emphasis * (products @ (emphasis * vector) - mean * (mean @ (emphasis * vector)))

    variances, axes = eigsh(
        LinearOperator(products.shape, times, dtype=float),
        rank,
        which="LA",
        v0=np.ones(len(mean)),
        tol=1e-6,
    )
    return variances, axes
