"""Non-negative trajectories, by ADMM: one copy of Z = U S meets the data, another is Q H S.

Their coupling is loose while the loss falls, then tightens until they agree.
"""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from phenocourse.core.losses import LOSSES
from phenocourse.core.penalties import unit_columns
from phenocourse.tensor.parafac2.acceleration import Descent
from phenocourse.tensor.parafac2.direct import Own, own_factors
from phenocourse.tensor.parafac2.fold_in import first_factors, row_by_row
from phenocourse.tensor.parafac2.forces import forces_on_phenotypes, forces_on_rows
from phenocourse.tensor.parafac2.records import Records, Solution, stepped
from phenocourse.tensor.parafac2.slices import Slices
from phenocourse.tensor.parafac2.target import Target, target
from phenocourse.tensor.parafac2.terms import ROUGHNESS_BOUND, Factors, Terms
from phenocourse.tensor.parafac2.updates import Penalties, least_squares

# Couplings, relative to the loss's curvature.
_LOOSE = 2.0
_RISING = _LOOSE * np.geomspace(0.02, 1, 15)
_TIGHTENING = np.geomspace(_LOOSE, 1000, 40)
_SETTLING = 20
_PATIENCE = 10
# Multiplicative steps never leave zero, so they start a little way off it.
_COVER = 0.1
_FAINTEST = 1e-9


class Split(NamedTuple):
    """`rows` is the non-negative copy of Z, and `dual` is in units of the last `coupling`."""

    H: np.ndarray
    V: np.ndarray
    W: np.ndarray
    rows: np.ndarray
    dual: np.ndarray
    coupling: float = 0.0


def started(
    records: Records, terms: Terms, H: np.ndarray, V: np.ndarray, typical: np.ndarray
) -> tuple[Solution, Penalties]:
    if is_positive := LOSSES[terms.loss].positive:
        # Every feature gets some weight, as a loss that needs positive rates requires.
        V = unit_columns(V + _COVER * unit_columns(np.maximum(typical, 0)[:, None]) + _FAINTEST)
    start = Solution(H, V, records.parts.state(partial(_first, terms, H, V, typical)))
    if is_positive:
        # Fixed once: were it to follow factors that grow, the penalties would fade with it.
        pull, size = records.parts.sum(partial(_stiffness, terms), start.parts)
        terms = replace(terms, stiffness=pull / (size + 1e-300) or terms.stiffness)
    return start, Penalties.at(terms, start.gram(), records.total)


def step(
    records: Records, penalties: Penalties, tolerance: float, most: int, now: Descent
) -> Descent:
    """One sweep. The losses are relative to the first, and `streak` counts the tightening ones."""
    loose = now.sweeps - len(_RISING)
    may_tighten = loose >= 0 and loose % _PATIENCE == 0 and (now.converged or now.sweeps >= most)
    streak = now.streak + bool(now.streak or may_tighten)
    coupling = _TIGHTENING[streak - 1] if streak else _RISING[now.sweeps] if loose < 0 else _LOOSE
    solution, loss = _sweep(records, penalties, now.solution, coupling)
    if not np.isfinite(loss):
        return now.reject_non_finite_sweep()
    scale = now.scale if now.losses else abs(loss) + 1e-300
    losses, converged = (*now.losses, loss / scale), now.converged
    if not streak and loose >= 0 and (loose + 1) % _PATIENCE == 0:
        earlier, latest = (np.mean(losses[at:][:_PATIENCE]) for at in (-2 * _PATIENCE, -_PATIENCE))
        converged = bool(abs(earlier - latest) <= tolerance * (latest + 1e-3))
    is_over = streak == len(_TIGHTENING)
    return Descent(solution, losses, now.sweeps + 1, streak, converged, is_over, scale=scale)


def ended(records: Records, solution: Solution) -> Solution:
    return solution._replace(parts=records.parts.state(_ended, solution.parts))


def folded_in(
    slices: Slices, terms: Terms, H: np.ndarray, V: np.ndarray, typical: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """U's real rows, and S. The steps are fixed in advance, so no record affects another."""
    split, layout = _first(terms, H, V, typical, slices), slices.layout
    for coupling in (*_RISING, *[_LOOSE] * _SETTLING, *_TIGHTENING):
        split, _ = _moved(terms, coupling, slices, split, _own(terms, slices, split))
    _, _, W, rows = _ended(slices, split)
    return (rows / np.where(W > 0, W, 1)[layout.record])[layout.real], W


def _sweep(
    records: Records, penalties: Penalties, solution: Solution, coupling: float
) -> tuple[Solution, float]:
    parts, terms, (H, V, splits) = records.parts, penalties.terms, solution
    owns, (pull, energies) = stepped(parts, partial(_for_shape, terms), splits)
    H, scale = penalties.shape(pull, np.diag(energies), H)
    splits, sums = stepped(parts, partial(_for_phenotypes, terms, coupling, H, scale), splits, owns)
    if LOSSES[terms.loss].positive:
        pull, push, loss = sums
        V = np.maximum(V * ((push + 1e-30) / (pull + 1e-30)) ** LOSSES[terms.loss].power, _FAINTEST)
        V, scale = unit_columns(V), np.linalg.norm(V, axis=0)
    else:
        pull, gram, constant = sums
        V, scale = penalties.phenotypes(pull, gram, V)
        loss = constant + np.vdot(V * scale, V * scale @ gram - 2 * pull)
    return Solution(H, V, splits.lazy(_rescaled, parts.shared((V, scale)))), float(loss)


def _first(
    terms: Terms, H: np.ndarray, V: np.ndarray, typical: np.ndarray, slices: Slices
) -> Split:
    rows = row_by_row(slices, terms, V, typical).clip(0)
    if LOSSES[terms.loss].positive:
        rows += _COVER * slices.product(V / (V.T @ V).sum(0))
    _, _, W, rows = first_factors(slices, terms, H, V, rows)
    return Split(H, V, W, np.abs(rows), np.zeros_like(rows))


def _stiffness(terms: Terms, slices: Slices, split: Split) -> tuple[float, float]:
    pull, _ = forces_on_rows(slices, terms, split.rows, split.V)
    return float(np.vdot(pull, split.rows)), float(np.vdot(split.rows, split.rows))


def _own(terms: Terms, slices: Slices, split: Split) -> Own:
    goal = split.rows + split.dual
    return own_factors(slices, terms, goal, split.H, split.W, np.eye(len(split.H)))


def _for_shape(terms: Terms, slices: Slices, split: Split) -> tuple[Own, Any]:
    own = _own(terms, slices, split)
    return own, (own.shape_pull(), (own.W * own.W).sum(0))


def _for_phenotypes(
    terms: Terms,
    coupling: float,
    H: np.ndarray,
    scale: np.ndarray,
    slices: Slices,
    split: Split,
    own: Own,
) -> tuple[Split, Any]:
    split, aim = _moved(terms, coupling, slices, split._replace(H=H), own._replace(W=own.W * scale))
    rows = split.rows
    if aim is None:
        pull, push, loss = forces_on_phenotypes(slices, terms, rows, split.V)
        # V's scale passes to the rows, so it must answer for their penalties too.
        slope = terms.ridge * rows + (
            slices.roughness_slope(rows, terms) if terms.smoothness else 0
        )
        energies = terms.stiffness * (slope * rows).sum(0)
        return split, (pull + split.V * energies, push, loss + energies.sum() / 2)
    gram = rows.T @ rows * (terms.weight + terms.ridge * np.eye(len(H)))
    return split, (aim.transposed_product(slices, rows), gram, aim.constants.sum())


def _moved(
    terms: Terms, coupling: float, slices: Slices, split: Split, own: Own
) -> tuple[Split, Target | None]:
    """The dual, then the non-negative copy. A squared loss gives its target too."""
    (H, V, _, rows, dual, earlier), aim = split, None
    structured = own.activity(H, own.W)
    dual = dual + (rows - structured)
    dual *= earlier / coupling
    drawn = coupling * (structured - dual)
    if LOSSES[terms.loss].positive:
        rows = _multiplied(slices, terms, rows, V, coupling, drawn)
    else:
        aim, products = target(slices, terms, V, rows)
        gram = terms.weight * V.T @ V + (coupling + terms.ridge) * np.eye(len(H))
        rows = least_squares(products + drawn, gram, rows, non_negative=True)
    return Split(H, V, own.W, rows, dual, float(coupling)), aim


def _multiplied(
    slices: Slices,
    terms: Terms,
    rows: np.ndarray,
    V: np.ndarray,
    coupling: float,
    drawn: np.ndarray,
) -> np.ndarray:
    """Near z₀ the loss is below pull (z - z* log z), and the rest is quadratic: one root."""
    power, (pull, push) = LOSSES[terms.loss].power, forces_on_rows(slices, terms, rows, V)
    weight = coupling + terms.ridge
    if terms.smoothness:
        weight += ROUGHNESS_BOUND * terms.smoothness
        drawn += ROUGHNESS_BOUND * terms.smoothness * rows - slices.roughness_slope(rows, terms)
    a, b = terms.stiffness * weight, pull - terms.stiffness * drawn
    c = rows * (push if power == 1 else pull ** (1 - power) * push**power)
    root = np.sqrt(b * b + 4 * a * c) + np.abs(b)
    rows = np.where(b > 0, 2 * c / (root + 1e-300), root / (2 * a))
    # Tiny values would turn denormal, which processors multiply slowly.
    rows *= rows > 1e-20
    return rows


def _rescaled(split: Split, phenotypes: tuple[np.ndarray, np.ndarray]) -> Split:
    V, scale = phenotypes
    return split._replace(V=V, W=split.W * scale, rows=split.rows * scale, dual=split.dual * scale)


def _ended(slices: Slices, split: Split) -> Factors:
    return Factors(split.H, split.V, slices.layout.norms(split.rows), split.rows)
