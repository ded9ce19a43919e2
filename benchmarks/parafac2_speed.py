"""Whole default fits of Parafac2 beside its peers, each the first call in a new process.

python parafac2_speed.py [CASE ...]

PARAFAC2_PYTHON may name a Python 3.13 that has the `parafac2` package, to time that too.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from common import data_file, machine, physionet2012, physionet2019

import phenocourse as pc
from phenocourse.cohort.shard import carried_forward
from phenocourse.core.scores import NormalScores

REPEATS = 5
# A peer is run again only while its runs add up to less than this many seconds.
PEER_SECONDS = 15


def planted(*sizes: int, **options: object) -> Callable[[], list]:
    return lambda: pc.simulate.tensor(*sizes, **options, random_state=3).cohort.to_arrays()


def stays(year: int, form: str, count: int) -> Callable[[], list]:
    """Those of ten rows or more: min-max with zeros for gaps, or scores carried forward."""

    def load() -> list:
        (shard,) = (physionet2012("b") if year == 2012 else physionet2019()[1]).shards
        values = shard.features.astype(float)
        if form == "min-max":
            low, high = np.fmin.reduce(values), np.fmax.reduce(values)
            values = np.nan_to_num((values - low) / np.where(high > low, high - low, 1))
        else:
            values = NormalScores.fit(values, shard.offsets).apply(values).astype(float)
            values = np.nan_to_num(carried_forward(values, shard.offsets))
        return [rows for rows in shard.split_rows(values) if len(rows) >= 10][:count]

    return load


def piano() -> list:
    pieces = json.loads(data_file("music/piano_midi.json").read_text())["train"]
    return [np.array([np.isin(np.arange(21, 109), notes) for notes in p], float) for p in pieces]


CASES = {
    "tiny": (planted(20, 15, 3, rows=(10, 20)), 3, {}),
    "dense-10": (planted(2000, 100, 10), 10, {}),
    "dense-30": (planted(2000, 100, 30), 30, {}),
    "sparse": (planted(5000, 500, 10, kind="counts", density=0.01), 10, {}),
    "missing": (planted(2000, 100, 10, missing=0.3), 10, {}),
    "non-negative": (planted(2000, 100, 10, kind="non-negative"), 10, {"non_negative": True}),
    "trajectories": (
        planted(200, 50, 5, kind="non-negative"),
        5,
        {"non_negative_trajectories": True},
    ),
    "2012-min-max": (stays(2012, "min-max", 4000), 10, {}),
    "2019-min-max": (stays(2019, "min-max", 1000), 8, {}),
    "2019-scores": (stays(2019, "scores", 500), 8, {}),
    "piano": (piano, 10, {}),
}


def run(tool: str, case: Path, limit: float | None = None) -> dict[str, float] | None:
    """None if it is still at work after `limit` seconds."""
    python = os.environ["PARAFAC2_PYTHON"] if tool == "parafac2" else sys.executable
    command = [python, Path(__file__).with_name("parafac2_peers.py"), tool, case]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"CI": "1"}) as child:
        child.stdout.readline()
        try:
            child.wait(limit)
        except subprocess.TimeoutExpired:
            child.kill()
            return None
        return json.loads(child.stdout.read())


def medians(runs: list[dict[str, float]]) -> dict[str, float]:
    runs = [one | {"whole": one["imports"] + one["call"]} for one in runs]
    return {name: median(one[name] for one in runs) for name in runs[0]}


def compare(name: str, case: Path) -> None:
    load, rank, options = CASES[name]
    case.write_bytes(pickle.dumps((load(), rank, options)))
    # TensorLy can't keep trajectories non-negative.
    first = "matcouply" if "non_negative_trajectories" in options else "tensorly"
    runs: dict[str, list] = {"phenocourse": [], first: []}
    for _ in range(REPEATS):
        runs["phenocourse"].append(run("phenocourse", case))
        if sum(one["call"] for one in runs[first]) < PEER_SECONDS:
            runs[first].append(run(first, case))
    # MatCoupLy matters only if it is the faster peer, so it is stopped once it can't be.
    limit = medians(runs[first])["whole"] + 1
    if first == "tensorly":
        runs["matcouply"] = [run("matcouply", case, limit)]
    if name == "sparse" and "PARAFAC2_PYTHON" in os.environ:
        runs["parafac2"] = [run("parafac2", case)]
    ours = medians(runs.pop("phenocourse"))
    print(
        f"{name}: {ours['call']:.3f} s, {ours['whole']:.2f} s with imports, FIT {ours['fit']:.6f}"
    )
    for tool, found in runs.items():
        if None in found:
            print(f"  {tool}: not done after {limit:.0f} s")
            continue
        peer = medians(found)
        print(
            f"  {tool}: {peer['call']:.3f} s ({peer['call'] / ours['call']:.1f} times ours; "
            f"{peer['whole'] / ours['whole']:.1f} with imports); our FIT less its "
            f"{ours['fit'] - peer['fit']:+.1e}; runs: {len(found)}",
            flush=True,
        )


if __name__ == "__main__":
    print(machine())
    with tempfile.TemporaryDirectory() as folder:
        for chosen in sys.argv[1:] or CASES:
            compare(chosen, Path(folder, "case.pickle"))
