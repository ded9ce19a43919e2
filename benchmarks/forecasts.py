"""Forecasts under repeated cross-validation by person, and the recovery of states and subtypes.

python benchmarks/forecasts.py [real | simulated]
"""

import sys
import warnings

import numpy as np
import polars as pl
from common import machine, marker_cohorts
from sklearn.metrics import adjusted_rand_score

import phenocourse as pc

REPEATS = 3
SCORES = ("rmse_ratio", "crps_ratio", "spread_ratio", "coverage")


def real():
    for name, cohort in marker_cohorts().items():
        for model in (pc.LinearStateSpace(), pc.HiddenMarkov(5)):
            runs = [pc.cross_validate(model, cohort, random_state=seed) for seed in range(REPEATS)]
            lines = pl.concat(run.table("forecasts") for run in runs)
            means = lines.drop("data").group_by("feature", "ahead", maintain_order=True).mean()
            print(
                name,
                model,
                f"{np.mean([run.table('likelihood')[0, 'log_likelihood'] for run in runs]):.3f} a "
                "value",
            )
            for line in means.filter(feature="all features").to_dicts():
                own = means.filter(ahead=line["ahead"])["coverage"]
                print(
                    f"  {line['ahead']} ahead, {line['people']:.0f} people:",
                    *(
                        f"{s} {line[s]:.3f} ({line[s + '_lower'] or np.nan:.2f} to "
                        f"{line[s + '_upper'] or np.nan:.2f})"
                        for s in SCORES
                    ),
                    f"by feature {own.min():.3f} to {own.max():.3f}",
                    flush=True,
                )


def simulated():
    """Seeds that no default was chosen on. Each is scored on new people."""
    for seed in range(100, 105):
        known, new = (pc.simulate.medicated(400, seed + offset) for offset in (0, 1000))
        found = {
            name: pc.HiddenMarkov(3, **options).fit(known.cohort).paths(new.cohort)["state"]
            for name, options in (
                ("plain", {}),
                ("masking", {"masking": True}),
                ("personalized", {"personalized": True}),
            )
        }
        print(
            "states:",
            *(f"{name} {adjusted_rand_score(new.truth, own):.3f}" for name, own in found.items()),
        )
        known, new = (
            pc.simulate.pkpd(1000, seed + offset, covariates=False) for offset in (0, 1000)
        )
        for model in (pc.LinearStateSpace(), pc.HiddenMarkov(6), pc.MultiPar(4)):
            subtypes = pc.subtype(model.fit(known.cohort), known.cohort)
            index = adjusted_rand_score(new.truth, subtypes.predict(new.cohort)["subtype"])
            print(f"  subtypes under {model}: {subtypes.count}, {index:.3f}", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", pc.ConvergenceWarning)
    print(machine())
    for name in sys.argv[1:] or ["real", "simulated"]:
        {"real": real, "simulated": simulated}[name]()
