"""COPA's smoothness: trajectories lie in the span of cubic splines at a record's own times."""

import numpy as np

from phenocourse.tensor.parafac2.layout import Bases, Layout

_ORDER = 4


def spline_bases(layout: Layout, times: np.ndarray, count: int) -> Bases:
    """A record with no more rows than splines is left free."""
    return [
        np.linalg.qr(m_splines(part, count))[0] if part.shape[1] > count else None
        for part in layout.bucketed(layout.extended(times))
    ]


def m_splines(times: np.ndarray, count: int) -> np.ndarray:
    """Records by rows by splines, with knots at even quantiles of each record's rising times."""
    levels = np.pad(np.linspace(0, 1, count - _ORDER + 2), _ORDER - 1, "edge")
    knots, t = np.quantile(times, levels, axis=1).T[:, None], times[..., None]

    def over_span(values: np.ndarray, order: int) -> np.ndarray:
        span = knots[..., order:] - knots[..., :-order]
        return values / np.where(span > 0, span, np.inf)

    is_last = knots[..., 1:] == knots[..., -1:]
    splines = over_span((knots[..., :-1] <= t) & ((t < knots[..., 1:]) | is_last), 1)
    for order in range(2, _ORDER + 1):
        rising = (t - knots[..., :-order]) * splines[..., :-1]
        falling = (knots[..., order:] - t) * splines[..., 1:]
        splines = over_span(order / (order - 1) * (rising + falling), order)
    return splines
