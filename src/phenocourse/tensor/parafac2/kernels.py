"""All that a squared loss does with the data, for NumPy or JAX arrays, and how NumPy runs it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from phenocourse.cohort.shard import Matrix
from phenocourse.core.losses import huber

CACHED_CELLS = 2**16

# It takes some rows of the values, of their mask and of each array by row; then what is shared.
Kernel = Callable[..., Any]


def product(values: Any, _: Any, right: Any) -> tuple[Any]:
    return (values @ right,)


def transposed_product(values: Any, _: Any, rows: Any) -> Any:
    return rows.T @ values


def residual_product(
    values: Any, known: Any, rows: Any, V: Any, opposite: Any, cutoff: Any
) -> tuple[Any, Any, Any]:
    """E V, each row's loss, and ⟨E, M₀⟩, where E is the known X - M₀ less its gross parts."""
    xp, residual = V.__array_namespace__(), _residual(values, known, rows, opposite)
    if cutoff is None:
        losses = xp.vecdot(residual, residual)
    else:
        residual, entries = huber(residual, cutoff)
        losses = entries @ xp.ones(len(V), entries.dtype)
    found = residual @ V
    return found, losses, xp.einsum("ir,ir->i", found, rows)


def transposed_residual_product(
    values: Any, known: Any, rows: Any, new_rows: Any, opposite: Any, cutoff: Any
) -> Any:
    residual = _residual(values, known, rows, opposite)
    return new_rows.T @ (residual if cutoff is None else residual.clip(-cutoff, cutoff))


def _residual(values: Any, known: Any, rows: Any, opposite: Any) -> Any:
    """`opposite` is -Vᵀ, which lets NumPy work in place."""
    residual = rows @ opposite
    residual += values
    if known is not None:
        residual *= known
    return residual


class OnHost(NamedTuple):
    """Data in the processor's memory. `accelerator.OnDevice` does the same on a GPU."""

    values: Matrix
    known: np.ndarray | None

    def by_row(self, kernel: Kernel, rows: Sequence[np.ndarray], *shared: Any) -> list[np.ndarray]:
        if self._is_one_run():
            return [np.asarray(own, float) for own in kernel(*self, *rows, *shared)]
        found: list[np.ndarray] = []
        for at, results in self._results(kernel, rows, shared):
            found = found or [np.empty((len(self.values), *own.shape[1:])) for own in results]
            for whole, own in zip(found, results, strict=True):
                whole[at] = own
        return found

    def summed(self, kernel: Kernel, rows: Sequence[np.ndarray], *shared: Any) -> np.ndarray:
        if self._is_one_run():
            return np.asarray(kernel(*self, *rows, *shared), float)
        results = self._results(kernel, rows, shared)
        total: np.ndarray = next(results)[1].astype(float)
        for _, result in results:
            total += result
        return total

    def _is_one_run(self) -> bool:
        return not isinstance(self.values, np.ndarray) or self.values.size <= CACHED_CELLS

    def _results(self, kernel: Kernel, rows: Sequence[np.ndarray], shared: Any) -> Iterator[Any]:
        values, known = self
        for at in runs(*values.shape):
            mask = None if known is None else known[at]
            yield at, kernel(values[at], mask, *[own[at] for own in rows], *shared)


def runs(rows: int, width: int) -> Iterator[slice]:
    """Runs of rows that stay in the processor's cache."""
    size = max(CACHED_CELLS // width, 64)
    return (slice(at, at + size) for at in range(0, rows, size))
