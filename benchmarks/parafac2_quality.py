"""Parafac2's gap filling, its robustness, and its memory on sparse data."""

import time
import tracemalloc
import warnings

import numpy as np
import scipy.sparse as sp
from common import machine, physionet2012

import phenocourse as pc

SEEDS = range(5)


def gaps() -> None:
    """Fitted on set a. The margin is that of a paired 95% t interval."""
    train, test = physionet2012("a"), physionet2012("b")
    for rank, options in ((10, {}), (10, {"preset": "clinical"}), (20, {"preset": "clinical"})):
        began = time.perf_counter()
        model = pc.Parafac2(rank, **options).fit(train)
        seconds = time.perf_counter() - began
        # Twenty disjoint parts of the test set give independent, paired errors.
        parts = [pc.evaluate(model, test[at::20]).hidden_entry_fit for at in range(20)]
        names = "model", "record_means", "carried_forward"
        fits = {name: np.array([part[name] for part in parts]) for name in names}
        print(f"rank {rank} {options}: {seconds:.0f} s. {model.result_.message}")
        for name, values in fits.items():
            gains = fits["model"] - values
            margin = 2.093 * gains.std(ddof=1) / len(gains) ** 0.5
            print(
                f"  {name}: FIT {values.mean():.3f}; gain {gains.mean():+.3f} ± {margin:.3f}",
                flush=True,
            )


def gross_errors() -> None:
    for kind, features in (("signed", 100), ("non-negative", 100), ("non-negative", 30)):
        sims = [
            pc.simulate.tensor(500, features, 5, kind=kind, corrupted=0.05, random_state=seed)
            for seed in SEEDS
        ]
        for preset in ("als", "repair"):
            models = [pc.Parafac2(5, preset=preset).fit(sim.cohort) for sim in sims]
            scores = [
                pc.simulate.factor_match(s.factors, m.factors(s.cohort))
                for s, m in zip(sims, models, strict=True)
            ]
            print(
                f"{kind}, {features} features, {preset}: match {min(scores):.3f} to "
                f"{max(scores):.3f}"
            )


def memory() -> None:
    """Peak of the arrays made by a fit and its factors, with five non-zeros in each row."""
    rng = np.random.default_rng(0)
    for records, features in ((2000, 500), (2000, 50_000), (20_000, 500)):
        rows = 40 * records
        columns = (features * rng.random(5 * rows) ** 3).astype(int)
        X = sp.csr_array((np.ones(5 * rows), (np.arange(5 * rows) // 5, columns)), (rows, features))
        cohort = pc.Cohort.from_arrays([X[at : at + 40] for at in range(0, rows, 40)])
        for options in ({}, {"loss": "poisson"}):
            tracemalloc.start()
            pc.Parafac2(10, max_iterations=20, **options).fit(cohort).factors(cohort)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            print(
                f"{rows:,} rows, {features:,} features {options}: {peak / 1e6:.0f} MB; dense, the "
                f"data is {8e-6 * rows * features:,.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore", pc.ConvergenceWarning)
    print(machine())
    gross_errors()
    memory()
    gaps()
