"""The nearest orthogonal matrix to each of many small ones.

LAPACK takes a hundred times as long for a small SVD as for a product, so a stack is brought to its
polar factors by products alone (scaled Newton-Schulz), and the SVD serves only for stragglers.
"""

from functools import cache
from typing import Any

import numpy as np

_FEW = 40
_PILOTS = 6
_CACHED_CELLS = 2**16
# In single precision, smaller singular values than this are mostly rounding.
_FINEST = 2.0**-21
# A step that shrank the largest singular value further would lose its digits.
_BOLDEST = 0.04


def polar(stack: np.ndarray, ignorable: float = 0.0, device: Any = None) -> np.ndarray:
    """The Q with orthonormal columns that maximises tr(QᵀA), for each A.

    Directions whose singular value is under `ignorable` of A's norm may come out short, and the
    steps then suit the stack. With 0 they are fixed, so no matrix affects another's rounding.
    A `device` takes the steps in single precision, by its `on_stack`.
    """
    if ignorable and len(stack) < _FEW:
        return _by_svd(stack)
    norms, low = np.sqrt(np.einsum("kij,kij->k", stack, stack))[:, None, None] + 1e-150, _FINEST
    if ignorable:
        every = len(stack) // _PILOTS
        smallest = np.linalg.svdvals(stack[::every] / norms[::every])[:, -1]
        low = max(np.sort(smallest)[1] / 4, ignorable, _FINEST)
    steps = _steps(int(np.log2(low)))
    result = np.empty_like(stack)
    size = len(stack) if device else max(_CACHED_CELLS // stack[0].size, 1)
    for at in range(0, len(stack), size):
        part = slice(at, at + size)
        rough = (stack[part] / norms[part]).astype(np.float32)
        rough = device.on_stack(_stepped, rough, steps) if device else _stepped(rough, steps)
        nearly = rough.astype(float)
        result[part] = (
            _cubic(nearly, 1.5, -0.5) if low == ignorable else orthonormalised(nearly, stack[part])
        )
    return result


def orthonormalised(nearly: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """One step squares a small error. Where it is not small, take the polar factor of `exact`."""
    result = _cubic(nearly, 1.5, -0.5)
    is_rough = np.abs(np.einsum("kij,kij->k", result, result) - nearly.shape[2]) > 1e-8
    if is_rough.any():
        result[is_rough] = _by_svd(exact[is_rough])
    return result


def _by_svd(stack: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(stack, full_matrices=False)
    return left @ right


def _stepped(stack: Any, steps: list[tuple[float, float]]) -> Any:
    for linear, cubic in steps:
        stack = _cubic(stack, linear, cubic)
    return stack


def _cubic(stack: Any, linear: float, cubic: float) -> Any:
    """Turn each singular value s into linear s + cubic s³."""
    factor = stack.mT @ (stack * cubic)
    if isinstance(factor, np.ndarray):
        factor.reshape(len(factor), -1)[:, :: factor.shape[1] + 1] += linear
    else:
        factor += linear * np.eye(factor.shape[1], dtype=factor.dtype)
    return stack @ factor


@cache
def _steps(exponent: int) -> list[tuple[float, float]]:
    """The cubics that bring singular values from 2^exponent to 1 quickest."""
    steps, low = [], 2.0**exponent
    while low < 1 - 1e-5:
        bound = max(low, _BOLDEST)
        gain = (3 / (1 + bound + bound * bound)) ** 0.5
        linear, cubic = 1.5 * gain, -0.5 * gain**3
        steps.append((linear, cubic))
        low = min(linear * low + cubic * low**3, linear + cubic)
    return steps
