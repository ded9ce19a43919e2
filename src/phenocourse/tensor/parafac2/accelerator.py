"""A part's data on a GPU, where JAX runs the same kernels. Nothing else here imports JAX."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np

from phenocourse.cohort.shard import Matrix
from phenocourse.core.buckets import SparseRows
from phenocourse.core.products import product
from phenocourse.tensor.parafac2.kernels import Kernel

# The rest of a device's memory is for the work on one part.
_MOST_FILLED = 0.6


class OnDevice:
    """Rows are padded with zeros, which add nothing to any kernel's sums."""

    def __init__(self, values: Matrix, known: np.ndarray | None, device: Any) -> None:
        self._device, self._height = device, values.shape[0]
        held = _padded(values) if isinstance(values, np.ndarray) else _NonZeros.of(values)
        with jax.enable_x64(True):
            self._data = jax.device_put((held, None if known is None else _padded(known)), device)

    def by_row(self, kernel: Kernel, rows: Sequence[np.ndarray], *shared: Any) -> list[np.ndarray]:
        found = self._run(kernel, *self._data, *map(_padded, rows), *shared)
        return [own[: self._height].astype(float) for own in found]

    def summed(self, kernel: Kernel, rows: Sequence[np.ndarray], *shared: Any) -> np.ndarray:
        return np.array(self._run(kernel, *self._data, *map(_padded, rows), *shared), float)

    def on_stack(self, job: Callable[..., Any], stack: np.ndarray, *shared: Any) -> np.ndarray:
        return np.array(self._run(job, _padded(stack), *shared)[: len(stack)])

    def _run(self, job: Callable[..., Any], *arguments: Any) -> Any:
        """Each product keeps the precision that it has on a CPU: no TF32, and double as double."""
        with (
            jax.enable_x64(True),
            jax.default_matmul_precision("highest"),
            jax.default_device(self._device),
        ):
            return jax.device_get(_compiled(job)(*arguments))


def has_room(device: Any, size: int) -> bool:
    usage = device.memory_stats() or {}
    limit = usage.get("bytes_limit", np.inf)
    return bool(usage.get("bytes_in_use", 0) + size <= _MOST_FILLED * limit)


@dataclass(frozen=True)
class _NonZeros:
    """A sparse matrix, as far as the kernels can tell."""

    entries: SparseRows
    shape: tuple[int, int]

    @classmethod
    def of(cls, values: Matrix) -> _NonZeros:
        found, (height, width) = values.tocoo(), values.shape
        entries = SparseRows(*map(_padded, (found.row, found.col, found.data)))
        return cls(entries, (_rounded_up(height), width))

    def __matmul__(self, right: Any) -> Any:
        return product(self.entries, (1, self.shape[0]), right)[0]

    def __rmatmul__(self, left: Any) -> Any:
        rows, columns, values = self.entries
        return product(SparseRows(columns, rows, values), (1, self.shape[1]), left.T)[0].T


jax.tree_util.register_dataclass(_NonZeros, ["entries"], ["shape"])


@cache
def _compiled(job: Callable[..., Any]) -> Any:
    return jax.jit(job)


def _padded(rows: np.ndarray) -> np.ndarray:
    return np.pad(rows, [(0, _rounded_up(len(rows)) - len(rows))] + [(0, 0)] * (rows.ndim - 1))


def _rounded_up(count: int) -> int:
    """By at most an eighth, so that parts of like size share one compile."""
    step = 1 << max(count.bit_length() - 4, 0)
    return max(-(-count // step), 1) * step
