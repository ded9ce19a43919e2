"""Gaps, gross errors and roughness, all as one plain least-squares problem around the last model.

Each is bounded above by `Terms.weight` ‖M‖² - 2 ⟨T, M⟩ + a constant, with equality at the last
model M₀. T is the data (or its residuals) plus a part of low rank, and is never formed.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from phenocourse.core.losses import huber
from phenocourse.tensor.parafac2 import kernels
from phenocourse.tensor.parafac2.layout import Index
from phenocourse.tensor.parafac2.slices import Slices
from phenocourse.tensor.parafac2.terms import ROUGHNESS_BOUND, Terms


class _Residuals(NamedTuple):
    """X - M₀ on the known entries, less their gross parts. Making it twice beats storing it."""

    rows: np.ndarray
    opposite: np.ndarray
    cutoff: float | None

    def transposed_product(self, slices: Slices, rows: np.ndarray) -> np.ndarray:
        both = self.rows, rows[slices.layout.real].astype(self.rows.dtype)
        kernel = kernels.transposed_residual_product
        return slices.store.summed(kernel, both, self.opposite, self.cutoff).T


class _Cleaned(NamedTuple):
    """Sparse data less its gross errors. Only stored entries can be such, so it stays sparse."""

    entries: np.ndarray

    def of(self, slices: Slices) -> Slices:
        return replace(slices, values=slices.like_non_zeros(self.entries), gpu=False)

    def transposed_product(self, slices: Slices, rows: np.ndarray) -> np.ndarray:
        return self.of(slices).transposed_product(rows)


class Target(NamedTuple):
    """T is the data or its `stand_in`, plus `carried` Vᵀ in the rows `tracked`.

    It holds no slices, since it waits between the rounds of a sweep while they may be forgotten.
    """

    stand_in: _Residuals | _Cleaned | None
    carried: np.ndarray
    tracked: Index
    V: np.ndarray
    constants: np.ndarray

    def transposed_product(self, slices: Slices, rows: np.ndarray) -> np.ndarray:
        """Tᵀ Z."""
        of_data = (
            self.stand_in.transposed_product(slices, rows)
            if self.stand_in
            else slices.transposed_product(rows)
        )
        return of_data + self.V @ (self.carried.T @ rows[self.tracked])


def target(
    slices: Slices, terms: Terms, V: np.ndarray, rows: np.ndarray
) -> tuple[Target, np.ndarray]:
    """T V comes too."""
    layout, tracked = slices.layout, slices.tracked(terms)
    stand_in: _Residuals | _Cleaned | None = None
    carried, constants = rows, slices.squares
    if not slices.is_sparse and (slices.known is not None or terms.cutoff):
        stand_in, products, constants = _residuals(slices, rows[layout.real], V, terms.cutoff)
    else:
        data = slices
        if terms.cutoff:
            cleaned, constants = _cleaned(slices, rows[layout.real], V, terms.cutoff)
            stand_in, data = cleaned, cleaned.of(slices)
        products = data.product(V)
        if isinstance(tracked, slice):
            carried = np.zeros_like(rows)
            carried[layout.extra] = rows[layout.extra]
    if weight := ROUGHNESS_BOUND * terms.smoothness:
        carried = carried + weight * rows - slices.roughness_slope(rows, terms)
    if len(carried):
        pull = carried @ (V.T @ V)
        products[tracked] += pull
        constants = constants + layout.totals(np.einsum("ir,ir->i", pull, rows), tracked)
    return Target(stand_in, carried, tracked, V, constants), products


def _residuals(
    slices: Slices, rows: np.ndarray, V: np.ndarray, cutoff: float
) -> tuple[_Residuals, np.ndarray, np.ndarray]:
    layout, precision = slices.layout, slices.values.dtype
    found = _Residuals(rows.astype(precision), (-V.T).astype(precision, "C"), cutoff or None)
    products, losses, overlaps = slices.store.by_row(
        kernels.residual_product, [found.rows], V.astype(precision, "C"), *found[1:]
    )
    return found, layout.extended(products), layout.totals(losses + 2 * overlaps, layout.real)


def _cleaned(
    slices: Slices, rows: np.ndarray, V: np.ndarray, cutoff: float
) -> tuple[_Cleaned, np.ndarray]:
    model = slices.at_non_zeros(rows, V)
    kept, losses = huber(slices.values.data - model, cutoff)
    clean, layout = model + kept, slices.layout
    constants = slices.like_non_zeros(clean * clean + losses - kept * kept).sum(1)
    return _Cleaned(clean), layout.totals(constants, layout.real)
