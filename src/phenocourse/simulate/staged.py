"""Cohorts with known subtypes and stages."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from phenocourse.cohort import Cohort


@dataclass(frozen=True)
class Staged:
    """Each record's `subtype` from 1, and `stage` at its first visit; each subtype's ordering."""

    cohort: Cohort
    orderings: np.ndarray
    subtype: np.ndarray
    stage: np.ndarray


def staged(
    people: int = 500,
    markers: int = 8,
    fractions: Sequence[float] = (0.6, 0.4),
    random_state: int | None = 0,
    *,
    thresholds: Sequence[float] = (1, 2, 3),
    maximum: float = 5,
    visits: int = 1,
) -> Staged:
    """Z-scores under SuStaIn's own model. Each later visit is up to three stages on."""
    rng, size = np.random.default_rng(random_state), markers * len(thresholds)
    shuffled = np.array([rng.permutation(size) for _ in fractions])
    places = np.sort(shuffled.reshape(len(fractions), -1, markers), axis=1) + 1
    curves = np.array(
        [
            [
                np.interp(np.arange(size + 1) + 0.5, [0, *at, size + 1], [0, *thresholds, maximum])
                for at in own.T
            ]
            for own in places
        ]
    )
    subtype, stage = (
        rng.choice(len(fractions), people, p=fractions),
        rng.integers(size + 1, size=people),
    )
    steps = rng.integers(4, size=(people, visits)) * (np.arange(visits) > 0)
    stages = np.minimum(stage[:, None] + steps.cumsum(1), size)
    values = curves.swapaxes(1, 2)[subtype[:, None], stages] + rng.normal(
        size=(people, visits, markers)
    )
    cohort = Cohort.from_arrays(
        list(values), [f"marker_{b + 1}" for b in range(markers)], ids=range(1, people + 1)
    )
    return Staged(cohort, np.argsort(places.reshape(len(fractions), -1)), subtype + 1, stage)
