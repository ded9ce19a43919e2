"""Leading eigenvectors of a covariance that is too large to form."""

from collections.abc import Callable

import numpy as np

_OVERSAMPLING, _MAX_PASSES, _TOLERANCE = 8, 10, 1e-6


def compute_leading_eigenpairs(
    multiply: Callable[[np.ndarray], np.ndarray], size: int, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest eigenvalues, in ascending order, and their eigenvectors as columns.

    This is block Lanczos with full reorthogonalisation. Each product is a pass over the data, so it
    multiplies a block of vectors at once, where ARPACK would make a pass for each vector.

    Parameters
    ----------
    multiply
        Returns the product of a symmetric positive semi-definite matrix with a block of columns.
    size
        The order of that matrix.
    count
        The number of eigenpairs, at most `size`.
    """
    block = np.random.default_rng(0).standard_normal((size, min(count + _OVERSAMPLING, size)))
    capacity = min(size, _MAX_PASSES * block.shape[1])
    basis, projected = np.empty((size, capacity), order="F"), np.zeros((capacity, capacity))
    end, previous_sum = 0, -np.inf
    while end < capacity:
        start, block = end, block[:, : capacity - end]
        end = start + block.shape[1]
        # Twice, since the remainder is rounding error once the basis spans the matrix's range.
        for _ in range(2):
            block = np.linalg.qr(block - basis[:, :start] @ (basis[:, :start].T @ block)).Q
        basis[:, start:end] = block
        block = multiply(block)
        projected[start:end, :end] = block.T @ basis[:, :end]
        values, vectors = np.linalg.eigh(projected[:end, :end], UPLO="L")
        value_sum = values[-count:].sum()
        if value_sum - previous_sum <= _TOLERANCE * value_sum:
            break
        previous_sum = value_sum
    return values[-count:], basis[:, :end] @ vectors[:, -count:]
