"""What is proposed for a marker from its values: scale, direction, thresholds and mixture."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from phenocourse.core.scores import shared_values
from phenocourse.staging.sustain.markers import REACH, Standard, log_densities

FEWEST_PEOPLE = 10
_SKEWED = 0.5
_WILD_SPREADS = 6
_USUAL_THRESHOLDS, _USUAL_MAXIMUM = np.array([1.0, 2.0, 3.0]), 5.0
# Standard errors from zero, beyond which a mean z-score is not chance.
_CLEAR = 3.0


def standard_of(values: np.ndarray, covariates: np.ndarray) -> Standard | None:
    """From the controls' measured values; `covariates` start with ones. None if they don't vary."""
    shared = _shared(values)
    knee = None
    if len(shared) and shared[0] >= 0 and len(positive := shared[shared > 0]):
        logged = Standard(knee=float(f"{positive[0] / 2:.1g}"))
        if _skew(shared) > max(_SKEWED, abs(_skew(logged.scaled(shared)))):
            knee = logged.knee
    scaled = Standard(knee=knee).scaled(values)
    residuals = scaled - np.median(scaled)
    for _ in range(2):
        # A slip of the keyboard would otherwise shrink everyone's z-scores.
        limit = _WILD_SPREADS * np.quantile(np.abs(residuals), 0.68)
        is_kept = (np.abs(residuals) <= limit) | (limit == 0)
        weights, _, rank, _ = np.linalg.lstsq(covariates[is_kept], scaled[is_kept], rcond=1e-8)
        residuals = scaled - covariates @ weights
    spread = np.sqrt(np.square(residuals[is_kept]).sum() / max(is_kept.sum() - rank, 1))
    if spread <= 1e-7 * np.abs(scaled[is_kept]).max():
        return None
    return Standard(1.0, knee, tuple(weights.tolist()), float(spread))


def directed(standard: Standard, z: np.ndarray) -> Standard:
    """Z-scores that the user made are turned only where they clearly fall."""
    z = z.clip(-2 * REACH, 2 * REACH)
    is_falling = z.mean() < 0 if standard.weights else z.mean() < -0.3 and is_raised(-z, None)
    return replace(standard, direction=-1.0 if is_falling else 1.0)


def is_raised(z: np.ndarray, controls: int | None) -> bool:
    """Whether patients' z-scores lie above those of so many controls, beyond chance."""
    error = np.sqrt(1 / len(z) + (1 / controls if controls else 0))
    return len(z) >= FEWEST_PEOPLE and z.clip(-REACH, REACH).mean() > _CLEAR * error


def maximum_of(z: np.ndarray) -> float:
    """The 95th percentile, rounded."""
    shared = _shared(z)
    return round(2 * float(np.quantile(shared, 0.95))) / 2 if len(shared) else _USUAL_MAXIMUM


def thresholds_of(z: np.ndarray, maximum: float) -> tuple[float, ...]:
    """1, 2 and 3, spread out if the marker goes much further; the first, and those that enough
    pass.
    """
    levels = _USUAL_THRESHOLDS * max(round(maximum / _USUAL_MAXIMUM), 1)
    is_kept = (levels < maximum) & ((z[:, None] >= levels).sum(0) >= FEWEST_PEOPLE)
    return tuple(levels[is_kept].tolist()) or (min(1.0, maximum),)


def abnormal_of(z: np.ndarray) -> tuple[float, float]:
    """The mean and spread of the abnormal, by EM on patients. The controls have fixed the
    normal.
    """
    z = _shared(z).clip(-REACH, None)
    mean, spread, share = max(float(np.quantile(z, 0.85)), 1.0), 1.0, 0.5
    for _ in range(200):
        weights = (
            expit(np.diff(log_densities(z, mean, spread))[:, 0] + np.log(share / (1 - share)))
            + 1e-12
        )
        share, mean = np.clip(weights.mean(), 0.05, 0.95), max(np.average(z, weights=weights), 1.0)
        spread = max(np.sqrt(np.average((z - mean) ** 2, weights=weights)), 0.5)
    return round(float(mean), 2), round(float(spread), 2)


def crossing(mean: float, spread: float) -> float:
    """Where the abnormal density passes the normal one."""
    grid = np.linspace(0, mean + 2 * spread, 400)
    return round(float(grid[(np.diff(log_densities(grid, mean, spread))[:, 0] > 0).argmax()]), 2)


def _shared(values: np.ndarray) -> np.ndarray:
    return shared_values(values[:, None], np.arange(len(values) + 1))[0]


def _skew(values: np.ndarray) -> float:
    return float(np.mean((values - values.mean()) ** 3) / max(values.std() ** 3, 1e-300))
