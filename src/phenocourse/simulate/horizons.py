"""A score at several horizons, from a few baseline features whose weights are known."""

from dataclasses import dataclass

import numpy as np

from phenocourse.cohort import Cohort


@dataclass(frozen=True)
class Progression:
    """`weights` are the true ones, horizons by features."""

    cohort: Cohort
    weights: np.ndarray


def progression(
    people: int = 400,
    features: int = 40,
    horizons: int = 4,
    relevant: int = 6,
    noise: float = 2.0,
    correlation: float = 0.5,
    dropout: float = 0.3,
    random_state: int | None = 0,
) -> Progression:
    """The outcomes are `score_1`, `score_2` and so on; the share `dropout` lack the last.

    In turn, the `relevant` features matter throughout, ever more, and only late. Neighbouring
    features have this `correlation`. Half of the noise is a person's own, at every horizon.
    """
    rng = np.random.default_rng(random_state)
    x = rng.normal(size=(people, features))
    for j in range(1, features):
        x[:, j] = correlation * x[:, j - 1] + np.sqrt(1 - correlation**2) * x[:, j]
    time = np.arange(1, horizons + 1) / horizons
    shapes = np.array([np.ones(horizons), time, time > 0.5])[np.arange(relevant) % 3]
    weights = np.zeros((horizons, features))
    sizes = rng.uniform(0.5, 1.2, relevant) * rng.choice([-1, 1], relevant)
    weights[:, rng.choice(features, relevant, replace=False)] = shapes.T * sizes
    errors = rng.normal(size=(people, horizons)) + rng.normal(size=(people, 1))
    scores = 20 + 5 * time + x @ weights.T + noise / np.sqrt(2) * errors
    scores[rng.random((people, 1)) < dropout * np.linspace(0, 1, horizons)] = np.nan
    outcomes = {f"score_{t}": score for t, score in enumerate(scores.T, 1)}
    return Progression(Cohort.from_arrays(list(x[:, None]), outcomes=outcomes), weights)
