"""Records drawn from the factor model itself."""

from typing import Literal

import numpy as np
import scipy.sparse as sp
from scipy.special import expit

from phenocourse.cohort import Cohort
from phenocourse.simulate.truth import Simulation


def planted(
    records: int = 500,
    features: int = 30,
    rank: int = 4,
    rows: tuple[int, int] = (8, 24),
    noise: Literal["normal", "poisson", "rayleigh"] = "normal",
    missing: float = 0.0,
    random_state: int | None = 0,
) -> Simulation:
    """X = U S Vᵀ plus noise, with phenotypes that share some features. Poisson data is sparse.

    The binary outcome "event" follows the strengths of the first two phenotypes.
    """
    rng = np.random.default_rng(random_state)
    home = np.arange(features)[:, None] % rank == np.arange(rank)
    shared = rng.random((features, rank)) < 0.3 / rank
    V = (home | shared) * rng.uniform(0.5, 1.5, (features, rank))
    S = rng.gamma(2.0, 0.5, (records, rank))
    slices = []
    for strengths in S:
        model = rng.gamma(0.5, 2.0, (rng.integers(rows[0], rows[1] + 1), rank)) * strengths @ V.T
        if noise == "poisson":
            slices.append(sp.csr_array(rng.poisson(0.3 * model)))
            continue
        values = (
            rng.rayleigh(np.sqrt(2 / np.pi) * (model + 0.01))
            if noise == "rayleigh"
            else rng.normal(model, 0.3)
        )
        slices.append(np.where(rng.random(values.shape) < missing, np.nan, values))
    risks = expit(2 * (S[:, 0] - S[:, 1 % rank]) - 1)
    cohort = Cohort.from_arrays(slices, outcomes={"event": rng.random(records) < risks})
    phenotypes = {
        f"planted_{r}": {
            f"{name} high": float(w) for name, w in zip(cohort.features, weights, strict=True) if w
        }
        for r, weights in enumerate(V.T, 1)
    }
    return Simulation(cohort, phenotypes, risks)
