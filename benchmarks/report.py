"""The time and size of the 2012 report, beside those of the fit and the baselines.

python benchmarks/report.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import RANK, machine, physionet2012

import phenocourse as pc

RUNS = 5


def run(folder):
    """In a process of its own, so that imports and compiles count."""
    train, test = (pc.read(folder / f"{name}.pcc") for name in "ab")

    start = time.perf_counter()
    model = pc.MultiPar(RANK).fit(train)
    seconds = {"fit": time.perf_counter() - start}

    start = time.perf_counter()
    from phenocourse.evaluation import baselines

    seconds["baselines"] = imported = time.perf_counter() - start
    plain = baselines.baseline_predictions

    def timed(*arguments):
        start = time.perf_counter()
        found = plain(*arguments)
        seconds["baselines"] += time.perf_counter() - start
        return found

    baselines.baseline_predictions = timed
    start = time.perf_counter()
    pc.report(model, test, folder / "report.html", train)
    seconds["report with its baselines"] = time.perf_counter() - start + imported
    seconds["report"] = seconds["report with its baselines"] - seconds["baselines"]
    print(json.dumps(seconds))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        for name in "ab":
            physionet2012(name).save(Path(scratch, f"{name}.pcc"))
        runs = [
            json.loads(subprocess.check_output([sys.executable, __file__, scratch]))
            for _ in range(RUNS)
        ]
        size = Path(scratch, "report.html").stat().st_size
    medians = {name: np.median([own[name] for own in runs]) for name in runs[0]}
    allowed = medians["fit"] + medians["baselines"]
    print(machine(), f"{size / 1e6:.2f} MB", sep="\n")
    for name, seconds in medians.items():
        print(f"{name}: {seconds:.1f} s, {seconds / allowed:.2f} of the fit and the baselines")


if __name__ == "__main__":
    run(Path(sys.argv[1])) if sys.argv[1:] else main()
