"""Estimates from censored times. Kind 0 is censoring, which at a tie comes after any event."""

import numpy as np

# A time that reaches a horizon by another sum may miss it by this share.
_ROUNDING = 1e-9


def is_within(times: np.ndarray, horizon: float) -> np.ndarray:
    return times <= horizon * (1 + _ROUNDING)


def reaches(times: np.ndarray, horizon: float) -> np.ndarray:
    return times >= horizon * (1 - _ROUNDING)


def still_followed(times: np.ndarray, kinds: np.ndarray, at: np.ndarray) -> np.ndarray:
    """The chance of not being censored before each time `at`: Kaplan-Meier, reversed."""
    seen, place, leaving = np.unique(times, return_inverse=True, return_counts=True)
    censored = np.bincount(place, kinds == 0)
    at_risk = len(times) - np.cumsum(leaving) + censored
    curve = np.cumprod(1 - censored / np.maximum(at_risk, 1))
    return np.r_[1, curve][np.searchsorted(seen, at * (1 - _ROUNDING))]


def state_at(times: np.ndarray, kinds: np.ndarray, horizon: float) -> tuple[np.ndarray, np.ndarray]:
    """Each record's kind of event by the horizon, or 0; and its weight.

    Those censored earlier weigh 0, and the rest stand in for them, by the inverse of the chance
    of being followed that long.
    """
    state = np.where(is_within(times, horizon), kinds, 0)
    is_known = (state != 0) | reaches(times, horizon)
    followed = still_followed(times, kinds, np.minimum(times, horizon))
    return state, is_known / np.where(is_known, followed, 1)


def cumulative_incidence(
    times: np.ndarray, kinds: np.ndarray, is_counted: np.ndarray, at: np.ndarray
) -> np.ndarray:
    """Aalen-Johansen, of the events `is_counted`. Of all events, it is 1 - Kaplan-Meier."""
    seen, place, leaving = np.unique(times, return_inverse=True, return_counts=True)
    at_risk = len(times) - np.cumsum(leaving) + leaving
    free = np.cumprod(1 - np.bincount(place, kinds != 0) / at_risk)
    steps = np.r_[1, free[:-1]] * np.bincount(place, is_counted) / at_risk
    return np.r_[0, np.cumsum(steps)][np.searchsorted(seen, at * (1 + _ROUNDING), "right")]


def incidence_from_hazards(hazards: np.ndarray, spent: np.ndarray) -> np.ndarray:
    """From records by kinds by intervals, to records by horizons by (no event, then each kind).

    A hazard is constant in its interval; `spent` is the share of each that a horizon covers.
    """
    total = hazards.sum(1)
    shares = hazards / np.maximum(total, 1e-300)[:, None]
    states = []
    for covered in spent:
        used = total * covered
        ending = np.exp(used - np.cumsum(used, axis=1)) * -np.expm1(-used)
        states.append(np.c_[np.exp(-used.sum(1)), (shares * ending[:, None]).sum(2)])
    return np.stack(states, axis=1)
