"""Whether a plain fit can fill the gaps at all.

A row with about as many measurements as the rank is fitted exactly, by wild values elsewhere.
"""

from dataclasses import replace

import numpy as np

from phenocourse.core.losses import LOSSES
from phenocourse.tensor.parafac2.fitting import Fit
from phenocourse.tensor.parafac2.records import Records
from phenocourse.tensor.parafac2.slices import Slices
from phenocourse.tensor.parafac2.start import leading_axes
from phenocourse.tensor.parafac2.terms import Terms

_SMOOTHNESS = 2.0
_WORTHWHILE = 0.6
_RECORDS, _SWEEPS, _HIDDEN_SHARE = 100, 100, 0.1


def needed_smoothness(fit: Fit, records: Records, order: np.ndarray) -> float:
    """0, unless on hidden entries the plain fit loses to means, and smoothing mends that."""
    if not records.has_gaps:
        return 0.0
    sample = records.take(order[:_RECORDS])
    rank, known = sample.layout.rank, sample.known
    if known is None or not _has_open_rows(sample, known, fit.typical):
        return 0.0
    is_hidden = known & (fit.search.rng.random(known.shape) < _HIDDEN_SHARE)
    values = np.where(known & ~is_hidden, sample.values, np.nan)
    shown = Slices.of(values, sample.times, sample.layout.lengths, rank)
    if not (shown.total and is_hidden.any()):
        return 0.0
    settings = replace(fit.search.settings, starts=1, max_iterations=_SWEEPS)
    search = replace(fit.search, settings=settings, keeper=None)

    def error(guesses: np.ndarray) -> float:
        return float(((guesses - sample.values)[is_hidden] ** 2).sum())

    def filled(smoothness: float) -> np.ndarray:
        trial = Fit(search, replace(fit.terms, smoothness=smoothness), fit.typical)
        _, V, _, rows = trial.run(Records.of(shown), np.arange(len(shown))).solution.local()
        return LOSSES[fit.terms.loss].mean(rows[shown.layout.real] @ V.T)

    plain = error(filled(0.0))
    if plain <= error(np.repeat(shown.record_levels(fit.typical), shown.layout.lengths, axis=0)):
        return 0.0
    return _SMOOTHNESS if error(filled(_SMOOTHNESS)) < _WORTHWHILE * plain else 0.0


def _has_open_rows(sample: Slices, known: np.ndarray, typical: np.ndarray) -> bool:
    """Whether many rows have few measurements, or lack a feature that is a phenotype by itself."""
    axes, _, _ = leading_axes(sample, Terms(), typical)
    is_scarce = known.sum(1) < min(2 * len(axes.T), len(axes))
    lacks_pillar = ~known[:, (axes * axes).sum(1) > 0.8].all(1)
    return bool(known.mean() < 0.5 or (is_scarce | lacks_pillar).mean() > 0.1)
