"""Simulated courses of disease, with known states and subtypes."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from phenocourse.cohort import Cohort


@dataclass(frozen=True)
class Courses:
    """`truth` has each row's state, or each record's subtype, from 1."""

    cohort: Cohort
    truth: np.ndarray


def medicated(records: int = 400, random_state: int | None = 0) -> Courses:
    """Three stages, read from four symptoms. The sicker get more of a drug that hides them.

    Each person has their own level of each symptom, and their own response.
    """
    rng = np.random.default_rng(random_state)
    lengths = rng.integers(8, 21, records)
    record = np.repeat(np.arange(records), lengths)
    moves = np.split(rng.random(len(record)) < 0.14, np.cumsum(lengths)[:-1])
    stage = np.concatenate([np.minimum(np.cumsum(own) - own[0], 2) for own in moves])
    dose = (rng.random(len(record)) < 0.3 + 0.2 * stage) * rng.uniform(0.5, 1.5, len(record))
    untreated = np.array([[0, 0, 0, 0], [2, 1.5, 2, 1], [4, 3.5, 3, 3]])
    effects = -np.array([[0.5, 0.5, 0.5, 0.3], [2, 1.5, 2, 1], [3, 2.5, 2.5, 2.5]])
    offsets, responses = rng.normal(0, [[[0.8]], [[0.3]]], (2, records, 4))[:, record]
    values = (
        10
        + untreated[stage]
        + offsets
        + (effects[stage] + responses) * dose[:, None]
        + rng.normal(0, 0.5, (len(record), 4))
    )
    values[rng.random(values.shape) < 0.1] = np.nan
    slices, doses = (np.split(own, np.cumsum(lengths)[:-1]) for own in (values, dose))
    symptoms = ["tremor", "rigidity", "slowness", "gait"]
    return Courses(
        Cohort.from_arrays(
            slices,
            symptoms,
            treatments={"dose": doses},
            ids=range(1, records + 1),
            time_unit="months",
        ),
        stage + 1,
    )


def pkpd(records: int = 1000, random_state: int | None = 0, covariates: bool = True) -> Courses:
    """The benchmark of Hussain, Krishnan and Sontag (2021): four subtypes, two markers, a drug.

    The signs of the first two of six `covariates` are the subtype.
    """
    rng, t = np.random.default_rng(random_state), np.arange(20)
    baseline = rng.normal(size=(records, 6))
    rises = baseline[:, :2] < 0
    kind = 2 * rises[:, 0] + rises[:, 1]
    curves = np.where(
        rises[:, None], (-2 + 0.0002 * t + 0.1 * t**2)[:, None], (4 - 0.1 * t - 0.1 * t**2)[:, None]
    )
    start = rng.integers(4, 20, (records, 1))
    start[start == 19] = 16
    size, switch, clock = (
        np.array([10, 5, -5, -10])[kind, None],
        np.minimum(start + 3, 19),
        t - start - 1,
    )
    before = -size * expit(-0.3 * switch)
    rising = before + size * expit(0.6 * (clock - switch / 2))
    fading = 3 + (size + 2 * before - 3) * expit(0.3 * switch) * expit(
        -0.6 * (clock - 1.5 * switch)
    )
    values = (
        curves / 2
        + (np.where(t >= switch, fading, rising) * (t > start))[..., None]
        + rng.normal(0, 0.5, curves.shape)
    )
    cohort = Cohort.from_arrays(
        list(values),
        ["marker_1", "marker_2"],
        treatments={"drug": list((t >= start) * 1.0)},
        covariates={f"baseline_{j}": own for j, own in enumerate(baseline.T, 1) if covariates},
        ids=range(1, records + 1),
    )
    return Courses(cohort, kind + 1)
