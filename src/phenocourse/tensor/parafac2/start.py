"""Where a fit starts: the leading axes of a sample of the records."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from phenocourse.cohort.shard import Matrix
from phenocourse.core.losses import gross_cutoff
from phenocourse.core.penalties import non_negative
from phenocourse.tensor.parafac2.records import Records, Solution
from phenocourse.tensor.parafac2.slices import Slices
from phenocourse.tensor.parafac2.target import target
from phenocourse.tensor.parafac2.terms import Factors, Terms
from phenocourse.tensor.rotation import varimax

_WIDEST_GRAM = 256
_SPARE_AXES = 10
_POWER_STEPS = 5
_REFILLS = 6
_ROBUST_REFILLS = 25
_TRIMMED = 0.1
_MEDIAN_SAMPLE = 20_000


def leading_axes(
    sample: Slices, terms: Terms, typical: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Terms]:
    """Orthonormal axes, the rows' scores on them, and the terms with their cutoff learnt."""
    filled, layout = _first_fill(sample, terms, typical), sample.layout
    axes = _singular_axes(filled, layout.rank)
    rows = layout.extended(filled @ axes)
    if sample.known is None and not terms.robust:
        return axes, rows, terms
    for _ in range(_ROBUST_REFILLS if terms.robust else _REFILLS):
        terms = _with_cutoff(sample, terms, axes, rows)
        aim, products = target(sample, Terms(cutoff=terms.cutoff), axes, rows)
        pull = aim.transposed_product(sample, products)
        axes, triangle = np.linalg.qr(pull @ np.linalg.pinv(products.T @ products))
        rows = products @ triangle.T
    turn = np.linalg.eigh(rows.T @ rows)[1][:, ::-1]
    return axes @ turn, rows @ turn, terms


def _with_cutoff(sample: Slices, terms: Terms, V: np.ndarray, rows: np.ndarray) -> Terms:
    if not terms.robust:
        return terms
    real = rows[sample.layout.real]
    if sample.is_sparse:
        values, model = sample.values.data, sample.at_non_zeros(real, V)
    else:
        known = slice(None) if sample.known is None else sample.known
        values, model = sample.values[known].ravel(), (real @ V.T)[known].ravel()
    some = np.random.default_rng(0).integers(len(values), size=_MEDIAN_SAMPLE * bool(len(values)))
    return replace(terms, cutoff=gross_cutoff(values[some] - model[some], values[some]))


def starting_phenotypes(
    axes: np.ndarray, sizes: np.ndarray, terms: Terms, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """The axes themselves, then turned to simple structure, then random turns of them."""
    rank = len(sizes)
    turned = varimax(axes) if rank > 1 else axes
    if terms.non_negative:
        yield non_negative(turned * np.where(turned.sum(0) < 0, -1, 1))
    else:
        yield from (axes, turned)
    while True:
        turn = np.linalg.qr(rng.normal(size=(rank, rank)))[0]
        yield non_negative(np.abs(axes * sizes @ turn)) if terms.non_negative else axes @ turn


def restarted(
    records: Records, terms: Terms, solution: Solution, dead: np.ndarray, rng: np.random.Generator
) -> Solution:
    """Dead components turn to what the live ones leave of the data, with a little strength."""
    H, V = solution.H.copy(), solution.V.copy()
    live = np.delete(V, dead, axis=1)
    fresh = rng.normal(size=(len(V), len(dead)))
    for _ in range(_POWER_STEPS):
        fresh = records.parts.sum(_powered, records.parts.shared(fresh))
        fresh = np.linalg.qr(fresh - live @ (np.linalg.pinv(live) @ fresh))[0]
    fresh *= np.where((fresh**3).sum(0) < 0, -1, 1)
    V[:, dead] = non_negative(fresh) if terms.non_negative else fresh
    H[:, dead] = np.linalg.qr(np.delete(H, dead, axis=1), mode="complete")[0][:, -len(dead) :]
    return solution.changed(partial(_revived, H, V, dead))


def _powered(slices: Slices, axes: np.ndarray) -> np.ndarray:
    return slices.transposed_product(slices.product(axes))


def _revived(H: np.ndarray, V: np.ndarray, dead: np.ndarray, factors: Factors) -> Factors:
    W, rows = factors.W.copy(), factors.rows.copy()
    W[:, dead], rows[:, dead] = 0.1 * np.abs(W).mean(1, keepdims=True), 0
    return Factors(H, V, W, rows)


def _first_fill(sample: Slices, terms: Terms, typical: np.ndarray) -> Matrix:
    """Gaps take their record's level, and a robust fit first sees no extreme value."""
    values = sample.values
    if sample.is_sparse:
        if not (terms.robust and values.nnz):
            return values
        return sample.like_non_zeros(
            values.data.clip(*np.quantile(values.data, [_TRIMMED, 1 - _TRIMMED]))
        )
    if sample.known is not None:
        guesses = np.repeat(
            sample.record_levels(typical, terms.robust), sample.layout.lengths, axis=0
        )
        values = values + guesses * ~sample.known
    if terms.robust:
        values = values.clip(*np.quantile(values, [_TRIMMED, 1 - _TRIMMED], axis=0))
    return values.astype(float, copy=False)


def _singular_axes(values: Matrix, rank: int) -> np.ndarray:
    width = values.shape[1]
    if isinstance(values, np.ndarray) and width <= _WIDEST_GRAM:
        return _by_gram(values, rank)
    basis = np.random.default_rng(0).normal(size=(width, min(rank + _SPARE_AXES, width)))
    for _ in range(_POWER_STEPS):
        basis = np.linalg.qr(values.T @ (values @ basis))[0]
    return basis @ _by_gram(values @ basis, rank)


def _by_gram(scores: np.ndarray, rank: int) -> np.ndarray:
    return np.linalg.eigh(scores.T @ scores)[1][:, : -rank - 1 : -1]
