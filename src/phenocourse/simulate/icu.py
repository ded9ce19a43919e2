"""An invented ICU: hourly vitals, sparse labs, six syndromes, death and vasopressors."""

import numpy as np
from scipy.special import expit

from phenocourse.cohort import Cohort
from phenocourse.simulate.truth import Simulation

# Usual value, spread of its logarithm, and the chance of a measurement in any hour.
_FEATURES = {
    "heart rate": (82, 0.09, 0.9),
    "mean pressure": (80, 0.07, 0.9),
    "urine": (90, 0.35, 0.7),
    "lactate": (1.2, 0.28, 0.15),
    "breathing rate": (17, 0.13, 0.9),
    "PaO2": (105, 0.13, 0.2),
    "PaCO2": (39, 0.08, 0.2),
    "temperature": (36.9, 0.009, 0.35),
    "white cells": (8.5, 0.2, 0.1),
    "CRP": (12, 0.55, 0.1),
    "creatinine": (0.9, 0.27, 0.1),
    "BUN": (17, 0.3, 0.1),
    "potassium": (4.1, 0.06, 0.12),
    "bicarbonate": (24, 0.08, 0.12),
    "bilirubin": (0.7, 0.42, 0.08),
    "ALT": (28, 0.5, 0.08),
    "albumin": (3.6, 0.08, 0.08),
    "haemoglobin": (12.5, 0.09, 0.12),
    "platelets": (230, 0.22, 0.1),
    "fibrinogen": (330, 0.2, 0.08),
}
# Each syndrome's terms, and its log odds of death for a unit of late severity.
_SYNDROMES = {
    "shock": (("heart rate high", "mean pressure low", "urine low", "lactate high"), 0.8),
    "respiratory failure": (("breathing rate high", "PaO2 low", "PaCO2 high"), 0.5),
    "infection": (("temperature high", "white cells high", "CRP high"), 0.15),
    "kidney failure": (("creatinine high", "BUN high", "potassium high", "bicarbonate low"), 0.45),
    "liver failure": (("bilirubin high", "ALT high", "albumin low"), 0.55),
    "bleeding": (("haemoglobin low", "platelets low", "fibrinogen low"), 0.25),
}
_HOURS = 48
_PREVALENCE = 0.25


def icu(
    records: int = 2000, random_state: int | None = 0, prediction_time: float | None = None
) -> Simulation:
    """Stays of 24 to 48 hours, with the static outcome "death" and the dynamic "vasopressor"."""
    rng = np.random.default_rng(random_state)
    names = list(_FEATURES)
    usual, spread, chance = np.array(list(_FEATURES.values())).T
    loadings = np.array(
        [
            [(f"{n} high" in terms) - (f"{n} low" in terms) for n in names]
            for terms, _ in _SYNDROMES.values()
        ]
    )

    shape = records, 1, len(_SYNDROMES)
    peak = (rng.random(shape) < _PREVALENCE) * rng.gamma(6, 0.5, shape)
    hours = np.arange(_HOURS)[:, None]
    severity = peak * np.exp(
        -(((hours - rng.uniform(0, 1.2 * _HOURS, shape)) / rng.uniform(20, 50, shape)) ** 2)
    )
    personal = rng.normal(0, 0.4, (records, 1, len(names)))
    deviation = severity @ loadings + personal + rng.normal(0, 0.5, (records, _HOURS, len(names)))
    values = usual * np.exp(spread * deviation)
    is_measured = rng.random(values.shape) < np.where(hours == 0, 0.8, chance)
    values[~is_measured] = np.nan

    lengths = rng.integers(_HOURS // 2, _HOURS + 1, records)
    age = rng.normal(64, 15, records).clip(18, 95).round()
    late = severity[np.arange(records), lengths - 1]
    risks = expit(-3.9 + 1.2 * late @ [odds for _, odds in _SYNDROMES.values()] + 0.03 * (age - 64))
    on_pressor = rng.random((records, _HOURS)) < expit(2 * severity[..., 0] - 5)
    cohort = Cohort.from_arrays(
        [stay[:length] for stay, length in zip(values, lengths, strict=True)],
        names,
        outcomes={
            "death": rng.random(records) < risks,
            "vasopressor": [
                stay[:length] for stay, length in zip(on_pressor, lengths, strict=True)
            ],
        },
        covariates={"age": age, "sex": rng.choice(["female", "male"], records)},
        time_unit="hours",
        prediction_time=prediction_time,
    )
    return Simulation(
        cohort, {name: dict.fromkeys(terms, 1.0) for name, (terms, _) in _SYNDROMES.items()}, risks
    )
