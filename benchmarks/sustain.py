"""Sustain's speed beside pySuStaIn's recorded times, planted subtypes, and liver disease.

python benchmarks/sustain.py [speed] [large] [counts] [hcv]
"""

import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
from common import data_file, machine
from scipy.stats import kendalltau

import phenocourse as pc

GIVEN = {"thresholds": [1, 2, 3], "maxima": 5}
WHOLE_FIT = """
import sys, polars as pl, phenocourse as pc
cohort = pc.read(pl.read_csv(sys.argv[1])[:, :8].with_row_index("id"), id="id")
model = pc.Sustain({subtypes!r}, thresholds=[1, 2, 3], maxima=5, random_state={seed}).fit(cohort)
print(model.log_likelihood(cohort).sum(), model.result_.effective_size[:-1].min())
"""


def calibration():
    a, times = np.linspace(-3, 3, 100_000), []
    out = np.empty_like(a)
    for _ in range(9):
        start = time.process_time()
        for _ in range(200):
            np.exp(a, out=out).sum()
        times.append(time.process_time() - start)
    return np.median(times)


def speed():
    folder = data_file("../reference/sustain")
    expected = json.loads((folder / "expected.json").read_text())
    theirs, then = expected["pysustain"]["extrapolated_cpu_seconds"], expected["calibration"]
    peer = calibration() * (
        theirs["search"] / then["cpu_seconds_with_search"]["2"]
        + theirs["mcmc"] / then["cpu_seconds_with_evaluation_and_mcmc"]
    )
    print(f"pySuStaIn's {theirs['total']:.0f} s, scaled to this machine: {peer:.0f} s")
    for subtypes in (2, "auto"):
        runs = {"first use, with the compile": [], "later use": []}
        for seed in range(5):
            with tempfile.TemporaryDirectory() as cache:
                for own in runs.values():
                    start = time.perf_counter()
                    printed = subprocess.check_output(
                        [
                            sys.executable,
                            "-c",
                            WHOLE_FIT.format(subtypes=subtypes, seed=seed),
                            folder / "data.csv",
                        ],
                        env=os.environ | {"NUMBA_CACHE_DIR": cache, "OMP_NUM_THREADS": "1"},
                    )
                    own.append([time.perf_counter() - start, *map(float, printed.split())])
        for name, own in runs.items():
            seconds, (_, height, size) = np.median(own, axis=0)[0], np.min(own, axis=0)
            print(
                f"subtypes={subtypes}, {name}: {seconds:.2f} s ({peer / seconds:.0f}x); at worst "
                f"{height:.4f}, effective size {size:.0f}"
            )


def large():
    truth = pc.simulate.staged(1100, 38, [0.5, 0.3, 0.2], 7)
    start = time.perf_counter()
    model = pc.Sustain(3, **GIVEN).fit(truth.cohort)
    taus = [
        kendalltau(np.argsort(a), np.argsort(b))[0]
        for a, b in zip(model.orderings_, truth.orderings, strict=True)
    ]
    print(
        f"1,100 x 38 x 3: {time.perf_counter() - start:.0f} s; Kendall's tau {np.round(taus, 2)}. "
        f"{model.result_.message}"
    )


def counts():
    for fractions in ([1], [0.6, 0.4], [0.5, 0.3, 0.2], [0.4, 0.3, 0.2, 0.1]):
        found = [
            pc.Sustain().fit(pc.simulate.staged(600, 10, fractions, 300 + seed).cohort).subtypes_
            for seed in range(5)
        ]
        print(f"Planted {len(fractions)}; found {found}", flush=True)
    for fractions in ([1], [0.6, 0.4]):
        found = []
        for seed in range(5):
            rng = np.random.default_rng(seed)
            z = np.array(pc.simulate.staged(600, 10, fractions, 200 + seed).cohort.to_arrays())
            z += rng.normal(0, np.sqrt(rng.uniform(1, 2, 10) ** 2 - 1), z.shape)
            found.append(pc.Sustain().fit(pc.Cohort.from_arrays(list(z))).subtypes_)
        print(f"Planted {len(fractions)}, with noise of 1 to 2; found {found}", flush=True)


def hcv():
    cohort = pc.read(
        data_file("cohorts/hcv.csv"), id="column 1", groups=["Category"], covariates=["Age", "Sex"]
    )
    for subtypes in (1, "auto"):
        model = pc.Sustain(
            subtypes, controls=["Category=0=Blood Donor", "Category=0s=suspect Blood Donor"]
        ).fit(cohort)
        print(f"subtypes={subtypes}: {model.subtypes_}")
        for evaluation in (pc.evaluate(model, cohort), pc.cross_validate(model, cohort)):
            print(evaluation, evaluation.table("stage_associations"), sep="\n")


if __name__ == "__main__":
    print(machine())
    for name in sys.argv[1:] or ["speed", "large", "counts", "hcv"]:
        {"speed": speed, "large": large, "counts": counts, "hcv": hcv}[name]()
