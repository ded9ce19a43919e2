"""Simulated samples along a path, with known times and branches."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import expit

from phenocourse.cohort import Cohort
from phenocourse.errors import InputError, suggestion

SHAPES = ("line", "arc", "spiral", "waves", "stages", "fork", "three-way", "noise")
_EARLY = 0.1


@dataclass(frozen=True)
class Paths:
    """`time` runs from 0 to 1. `branch` is 1 before a fork, and 2 or more after it.

    The cohort has `time` as the group `true_time`, and the group `phase` is 'early' for its first
    tenth.
    """

    cohort: Cohort
    time: np.ndarray
    branch: np.ndarray


def paths(
    shape: str = "fork",
    records: int = 500,
    features: int = 30,
    *,
    noise: float = 0.5,
    unrelated: int = 0,
    nuisance: float = 0.0,
    counts: bool = False,
    time_points: int | None = None,
    heavy_tails: bool = False,
    size_factor: float = 0.0,
    batch_effect: float = 0.0,
    dropout: float = 0.0,
    random_state: int | None = 0,
) -> Paths:
    """Simulate one row for each record, along a path of a known shape.

    All effect sizes are in standard deviations of a typical feature's signal.

    Parameters
    ----------
    shape : str
        'line', 'arc', 'spiral', 'waves', 'stages', 'fork', 'three-way' or 'noise'.
    records : int
        Number of records.
    features : int
        Number of features that depend on time.
    noise : float
        Standard deviation of the independent noise.
    unrelated : int
        Number of further features that do not depend on time.
    nuisance : float
        Size of five factors that all features share, one of them a batch.
    counts : bool
        Whether the values are negative binomial counts.
    time_points : int or None
        Number of equally spaced collection times. By default, time is continuous.
    heavy_tails : bool
        Whether the noise is Student's t with 3 degrees of freedom, instead of Gaussian.
    size_factor : float
        Size of a left-skewed factor that raises or lowers all of a record's features together.
    batch_effect : float
        Size of each feature's shift, upwards in one of two random batches, downwards in the other.
    dropout : float
        Approximate fraction of values that are undetected and recorded as 0, mostly low ones.
    random_state : int or None
        Seed.

    Returns
    -------
    Paths
        The cohort, with each record's true time and branch.
    """
    if shape not in SHAPES:
        raise InputError(f"There is no shape {shape!r}. {suggestion(shape, SHAPES)}")
    rng = np.random.default_rng(random_state)
    time, branch = rng.random(records), np.ones(records, int)
    if shape == "stages":
        time = (rng.choice(5, records, p=rng.dirichlet([4] * 5)) + rng.normal(0, 0.15, records)) / 4
        time = (time - time.min()) / np.ptp(time)
    if time_points:
        time = np.floor(time * time_points).clip(max=time_points - 1) / max(time_points - 1, 1)
    if shape in ("waves", "stages"):
        since = time[:, None] - rng.random(features)
        switch, pulse = expit(12 * since), np.exp(-np.square(since / 0.2))
        signal: np.ndarray = np.where(rng.random(features) < 0.6, switch, pulse) * rng.choice(
            [-1, 1], features
        )
    else:
        if shape in ("fork", "three-way"):
            branch = np.where(time < 0.4, 1, rng.integers(2, 4 if shape == "fork" else 5, records))
        latent = _latent(shape, time, branch)
        signal = latent @ np.linalg.qr(rng.normal(size=(max(features, 4), 4)))[0][:features].T
    signal = (signal - signal.mean(0)) / (np.sqrt(signal.var(0).mean()) or 1)
    padded = np.pad(signal, ((0, 0), (0, unrelated)))
    errors = rng.normal(0, noise, padded.shape)
    if heavy_tails:
        errors /= np.sqrt(rng.chisquare(3, padded.shape))
    values = padded + errors
    factors = np.c_[rng.standard_t(5, (records, 4)), rng.choice([-1, 1], records)]
    values += nuisance / np.sqrt(5) * factors @ rng.normal(size=(5, values.shape[1]))
    if size_factor:
        sizes = (4 - rng.gamma(4, size=records)) / 2
        values += size_factor * np.outer(sizes, rng.uniform(0.5, 1.5, values.shape[1]))
    if batch_effect:
        batches = rng.choice([-1, 1], records)
        values += batch_effect * np.outer(batches, rng.normal(size=values.shape[1]))
    if counts:
        means = np.exp(0.8 * values + rng.normal(0.5, 1.2, values.shape[1]))
        values = rng.negative_binomial(3, 3 / (3 + means)).astype(float)
    if dropout:
        values = _apply_dropout(values, dropout, rng)
    names = [f"marker_{j}" for j in range(1, features + 1)]
    names += [f"unrelated_{j}" for j in range(1, unrelated + 1)]
    table = pl.DataFrame(values, names, orient="row").with_columns(
        id=np.arange(1, records + 1),
        true_time=time,
        phase=np.where(time <= np.quantile(time, _EARLY), "early", "later"),
    )
    cohort = Cohort.from_wide(table, "id", features=names, groups=["true_time", "phase"])
    return Paths(cohort, time, branch)


def _latent(shape: str, time: np.ndarray, branch: np.ndarray) -> np.ndarray:
    latent = np.zeros((len(time), 4))
    if shape in ("arc", "spiral"):
        radius, turns = (1, 0.7) if shape == "arc" else (np.sqrt(0.1 + time), 1.5)
        angle = 2 * np.pi * turns * (time if shape == "arc" else radius)
        latent[:, :2] = (radius * np.array([np.cos(angle), np.sin(angle)])).T
    elif shape != "noise":
        after = (time - 0.4) * (branch > 1)
        latent[:, 0] = time - after / 2
        latent[np.arange(len(time)), np.maximum(branch - 1, 1)] = after * np.sqrt(0.75)
    return latent


def _apply_dropout(values: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Shift the values to be non-negative, and zero those under a noisy detection limit."""
    scores = (values - values.mean(0)) / (values.std() or 1)
    detection = scores + rng.normal(size=values.shape) + rng.normal(size=values.shape[1])
    return np.where(detection < np.quantile(detection, fraction), 0, values - values.min(0))
