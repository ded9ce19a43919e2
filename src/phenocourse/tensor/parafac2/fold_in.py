"""A record's factors with H and V frozen. Its steps and its stop depend on its own data alone."""

from collections.abc import Sequence

import numpy as np

from phenocourse.tensor.parafac2.acceleration import error, momentum
from phenocourse.tensor.parafac2.diagnostics import record_signs
from phenocourse.tensor.parafac2.direct import best_bases, own_sweep
from phenocourse.tensor.parafac2.slices import Slices
from phenocourse.tensor.parafac2.target import target
from phenocourse.tensor.parafac2.terms import Factors, Terms
from phenocourse.tensor.parafac2.updates import inverse_gram
from phenocourse.tensor.polar import orthonormalised

# Chebyshev's step sizes. Four of them settle any row that keeps a third of its information.
_RELAXATIONS = 1 / (0.675 + 0.325 * np.cos(np.pi * np.array([1, 7, 3, 5]) / 8))
_HALVINGS = 12
_TOLERANCE = 5e-7
# Where gains fall threefold a sweep, little is left after a small one.
_HASTE = 50
_MOST_SWEEPS = 300


def row_by_row(slices: Slices, terms: Terms, V: np.ndarray, typical: np.ndarray) -> np.ndarray:
    """Z from regressing each row on V, with gaps first taken as the record's own level."""
    inverse, layout = inverse_gram(V), slices.layout
    solver = V @ inverse
    if slices.known is None and not terms.cutoff:
        return slices.product(solver)
    steps, rows = (
        [(0.0, size) for size in _RELAXATIONS],
        np.zeros((len(layout.record), layout.rank)),
    )
    if terms.cutoff:
        # Each step undoes about as much as the last, larger cutoff let through.
        steps = [(terms.cutoff * 2**power, 1.0) for power in range(_HALVINGS, -1, -1)]
    if slices.known is not None:
        levels = slices.record_levels(typical, terms.robust)
        rows[layout.real] = np.repeat(levels @ solver, layout.lengths, axis=0)
    for cutoff, size in steps:
        step = target(slices, Terms(cutoff=cutoff), V, rows)[1] @ (inverse * size)
        rows *= 1 - size
        rows += step
    return rows


def approximation(slices: Slices, terms: Terms, V: np.ndarray, rows: np.ndarray) -> Slices:
    """The data compressed to V's span, after filling its gaps from these rows."""
    axes, triangle = np.linalg.qr(V)
    scores, squares = rows @ triangle.T, slices.squares
    if slices.known is not None or terms.cutoff:
        # The filled data's squares are unknown; a little over the model's serve for stopping.
        squares = 1.01 * slices.layout.totals(np.einsum("ir,ir->i", scores, scores))
    return slices.compressed(scores, axes, squares, terms.splines)


def first_factors(
    slices: Slices, terms: Terms, H: np.ndarray, V: np.ndarray, rows: np.ndarray
) -> Factors:
    """Strengths from the size of each column of Z, and extra rows of a like size."""
    layout = slices.layout
    W = layout.norms(rows) * np.sqrt(layout.heights / np.maximum(layout.lengths, 1))[:, None]
    if len(extra := layout.extra):
        # Zeros would stay zeros, so any fixed rows in general position serve better.
        rows = rows.copy()
        pattern = _general_rows(layout.rank, layout.rank) @ H / layout.rank**0.5
        rows[extra] = pattern[layout.position[extra]] * W[layout.record[extra]]
    return Factors(H, V, W, rows[slices.tracked(terms)])


def best_folded_in(
    slices: Slices,
    terms: Terms,
    start: Factors,
    shrinkage: np.ndarray,
    tolerance: float,
    usual: Sequence[np.ndarray] | np.ndarray = (),
) -> Factors:
    """Strengths that are signed, or that met their bound, have many minima, and get more starts.

    Those are the signs that Φ suggests and each `usual` pattern of strengths, scaled to the record.
    """
    H, V, W, rows = start
    best, losses = _folded_in(slices, terms, start, shrinkage, tolerance)
    others = []
    if terms.signed or len(usual):
        cores, _ = slices.layout.cores(target(slices, terms, V, rows)[1] @ inverse_gram(V))
        # Were the model exact, ZᵀZ would be S Φ S, and this would have the signs of w wᵀ.
        agreement = cores.mT @ cores * (H.T @ H) / (W[:, None] * W[:, :, None] + 1e-300)
        signs = np.where(np.linalg.eigh(agreement)[1][:, :, -1] < 0, -1, 1)
        others.append(W * signs * record_signs(signs))
    for pattern in usual:
        energy = pattern @ (H.T @ H * (V.T @ V)) @ pattern
        others.append(pattern * np.sqrt(slices.squares / max(energy, 1e-6))[:, None])
    for strengths in others:
        other, rivals = _folded_in(slices, terms, start._replace(W=strengths), shrinkage, tolerance)
        is_better = rivals < losses - tolerance * error(losses, slices.squares)
        take_records(best, other, is_better, slices.layout.record[slices.tracked(terms)])
        losses = np.where(is_better, rivals, losses)
    return best


def take_records(into: Factors, other: Factors, chosen: np.ndarray, owner: np.ndarray) -> None:
    """Overwrite the `chosen` records' factors; `owner` is the record of each row."""
    if chosen.any():
        their_rows = chosen[owner]
        into.W[chosen], into.rows[their_rows] = other.W[chosen], other.rows[their_rows]


def _folded_in(
    slices: Slices,
    terms: Terms,
    start: Factors,
    shrinkage: np.ndarray,
    tolerance: float,
) -> tuple[Factors, np.ndarray]:
    """Sweep with momentum, and put records aside as they settle. Returns their losses too."""
    count, result = len(slices), start._replace(W=start.W.copy(), rows=start.rows.copy())
    records, places, best, trial = np.arange(count), np.arange(len(start.rows)), start, start
    loss, is_open = np.full(count, np.inf), np.ones(count, bool)
    streak, gain, final = np.zeros((3, count))
    for _ in range(_MOST_SWEEPS):
        owner = slices.layout.record[slices.tracked(terms)]
        moved, losses = own_sweep(slices, terms, trial, shrinkage)
        gained = loss - losses
        is_kept = is_open & ((gained >= 0) | (streak < 2))
        enough = tolerance * error(losses, slices.squares) * np.where(3 * gained < gain, _HASTE, 1)
        is_open &= ~(is_kept & (gained <= enough))
        streak = (streak + 1) * is_kept
        shares = momentum(streak, np.minimum(gained, slices.squares), gain)
        loss = np.where(is_kept, losses, loss)
        gain = np.where(is_kept, gained.clip(0, slices.squares), gain)
        best, trial = _stepped(best, moved, is_kept, shares, owner)
        if not is_open.any():
            break
        if 3 * is_open.sum() <= 2 * len(is_open):
            result.W[records], result.rows[places], final[records] = best.W, best.rows, loss
            left, their_rows = np.flatnonzero(is_open), is_open[owner]
            slices, places = slices.take(left), places[their_rows]
            best, trial = (f._replace(W=f.W[left], rows=f.rows[their_rows]) for f in (best, trial))
            records, is_open = records[left], is_open[left]
            loss, gain, streak = loss[left], gain[left], streak[left]
    result.W[records], result.rows[places], final[records] = best.W, best.rows, loss
    return result, final


def new_factors(
    slices: Slices,
    terms: Terms,
    H: np.ndarray,
    V: np.ndarray,
    typical: np.ndarray,
    shrinkage: np.ndarray,
    usual: np.ndarray,
) -> tuple[Factors, np.ndarray]:
    """The folded-in factors, and the data's products with V around them."""
    if not slices.is_compressible(terms):
        start = first_factors(slices, terms, H, V, row_by_row(slices, terms, V, typical))
        factors = best_folded_in(slices, terms, start, shrinkage, terms.slack * _TOLERANCE)
        return factors, target(slices, terms, V, factors.rows)[1]
    axes, triangle = np.linalg.qr(V)
    scores = slices.product(axes)
    cores, products = (
        slices.compressed(scores, axes, slices.squares, terms.splines),
        scores @ triangle,
    )
    start = first_factors(cores, terms, H, V, row_by_row(cores, terms, V, typical))
    factors = best_folded_in(cores, terms, start, shrinkage, _TOLERANCE, usual)
    products[slices.layout.extra] = factors.rows @ (V.T @ V)
    return factors, products


def trajectories(
    slices: Slices, terms: Terms, factors: Factors, products: np.ndarray
) -> np.ndarray:
    """U = Q H for the real rows, with Q orthonormal even where the data leaves it open."""
    layout, (H, _, W, _) = slices.layout, factors
    cores, back = layout.cores(products, bases := slices.bases(terms.splines))
    parts = layout.bucketed(back.rows(best_bases(cores, H, W)))
    pattern = _general_rows(int(layout.heights.max()), layout.rank)

    def fill(number: int, _: slice, out: np.ndarray) -> None:
        nudge = 1e-7 * pattern[: out.shape[1]]
        if bases and (basis := bases[number]) is not None:
            nudge = basis @ (basis.mT @ nudge)
        out[:] = orthonormalised(parts[number], parts[number] + nudge)

    return layout.stacked(fill)[layout.real] @ H


def _stepped(
    best: Factors, moved: Factors, is_kept: np.ndarray, shares: np.ndarray, owner: np.ndarray
) -> tuple[Factors, Factors]:
    W_step, row_step = moved.W - best.W, moved.rows - best.rows
    take_records(moved, best, ~is_kept, owner)
    row_step *= shares[owner, None]
    return moved, moved._replace(W=moved.W + shares[:, None] * W_step, rows=moved.rows + row_step)


def _general_rows(rows: int, rank: int) -> np.ndarray:
    """The same first rows, however many are asked for."""
    return np.random.default_rng(0).normal(size=(rows, rank))
