"""Large cohorts: the paper's sizes, growth, a memory cap, two workers, and a projection.

python benchmarks/large.py [paper] [growth] [cap] [workers] [projection]

Each measurement is a new process. The files, up to 10 GB, go in the temporary folder.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from common import machine

import phenocourse as pc
from phenocourse.running.cluster import local_cluster

PAPER = {
    "34,472 x 104 x up to 240 hours": {"records": 34_472, "features": 104, "rows": (12, 240)},
    "145,426 x 202 codes": {
        "records": 145_426,
        "features": 202,
        "rows": (2, 24),
        "sparse": True,
        "dynamic": False,
    },
}
# The same work at each size, and on each number of workers.
FIXED = {
    "MultiPar": {"rank": 20, "max_epochs": 3, "refit": False},
    "Parafac2": {"rank": 10, "max_iterations": 30, "tolerance": 0},
    "HiddenMarkov": {
        "states": 4,
        "max_iterations": 30,
        "tolerance": 0,
        "starts": 1,
        "outcomes": [],
    },
}
CAP = 1.5e9


def child(job, *arguments):
    command = [sys.executable, __file__, "--child", job.__name__, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command) or "null")


def write(path, options):
    pc.simulate.large(**options).save(path)


def write_export(folder, options):
    """A long table of measurements, a Parquet file a shard, and a table of outcomes."""
    cohort = pc.simulate.large(**options)
    Path(folder, "events").mkdir()
    for number, shard in enumerate(cohort.shards):
        pc.Cohort(cohort.schema, (shard,)).to_long().write_parquet(
            f"{folder}/events/{number:04}.parquet"
        )
    cohort.outcomes.write_parquet(f"{folder}/outcomes.parquet")


def in_memory(cohort):
    """As float32 arrays, filled a shard at a time."""
    outline = cohort.outline().stacked()
    values, at = np.empty((len(outline.times), len(cohort.features)), np.float32), 0
    for shard in cohort.shards:
        values[at : (at := at + len(shard.times))] = shard.features
    return pc.Cohort(cohort.schema, (replace(outline, features=values),))


def fit(path, name, options, workers=0, is_held=False):
    warnings.simplefilter("ignore", pc.ConvergenceWarning)
    with local_cluster(workers) if workers else nullcontext() as client:
        for core, address in enumerate(client.nthreads() if client else ()):
            client.run(pin, core, workers=[address])
        cohort = in_memory(pc.read(path)) if is_held else pc.read(path)
        start = time.perf_counter()
        model = getattr(pc, name)(**options).fit(cohort)
        seconds = time.perf_counter() - start
        sent = (
            client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
            if client
            else {}
        )
    scores = getattr(model.result_, "scores", None)
    return {
        "seconds": seconds,
        "peak": peak(),
        "raw": int(cohort.lengths.sum()) * len(cohort.features) * 4,
        "message": model.result_.message,
        "score": None if scores is None else float(scores.min()),
        "sent": sum(sent.values()),
    }


def pin(core):
    for thread in Path("/proc/self/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})


def peak():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def paper(folder):
    for name, options in PAPER.items():
        child(write, path := f"{folder}/paper.pcc", options)
        found = child(fit, path, "MultiPar", {"rank": 60}, 0, not options.get("sparse"))
        print(
            f"{name}: {found['seconds']:.0f} s, {found['peak'] / 1e9:.2f} GB "
            f"({found['raw'] / 1e9:.2f} GB as dense float32). {found['message']}",
            flush=True,
        )


def growth(folder):
    sizes = [(n, 20) for n in (10_000, 100_000, 1_000_000)] + [
        (10_000, width) for width in (200, 2000)
    ]
    for records, features in sizes:
        child(
            write,
            path := f"{folder}/growth.pcc",
            {"records": records, "features": features, "rows": (4, 12), "dynamic": False},
        )
        found = child(fit, path, "MultiPar", FIXED["MultiPar"])
        print(
            f"{records:,} x {features}: {found['seconds']:.1f} s, {found['peak'] / 1e9:.2f} GB",
            flush=True,
        )


def cap(folder):
    child(write_export, folder, {"records": 120_000, "features": 100, "dynamic": False})
    for command in (
        "convert events --id id --time time --feature feature --value value --records "
        "outcomes.parquet --outcome death --out c.pcc",
        "fit multipar c.pcc --rank 20 --max-epochs 3 --no-refit --test 0 --out m.pcm",
        "predict m.pcm c.pcc --out risk.parquet",
        "evaluate m.pcm c.pcc",
    ):
        start = time.perf_counter()
        words = [
            sys.executable,
            "-m",
            "phenocourse",
            *command.split(),
            "--max-memory",
            f"{CAP / 1e9}GB",
        ]
        process = subprocess.Popen(
            words, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, f"{command} failed"
        print(
            f"{command.split()[0]}: {time.perf_counter() - start:.0f} s, "
            f"{1024 * usage.ru_maxrss / 1e9:.2f} GB",
            flush=True,
        )
    print(
        f"The cohort is {Path(folder, 'c.pcc').stat().st_size / CAP:.1f} times the cap; "
        f"{len(pl.read_parquet(f'{folder}/risk.parquet')):,} scored"
    )


def workers(folder):
    child(
        write,
        path := f"{folder}/workers.pcc",
        {"records": 40_000, "features": 30, "dynamic": False},
    )
    for name, options in (
        FIXED | {"MultiPar": FIXED["MultiPar"] | {"max_epochs": 20, "patience": 20}}
    ).items():
        one, two = (child(fit, path, name, options, count) for count in (1, 2))
        print(
            f"{name}: {one['seconds']:.1f} s on one worker, {two['seconds']:.1f} s on two: "
            f"{one['seconds'] / two['seconds']:.2f}x. Losses {one['score']}, {two['score']}",
            flush=True,
        )


def projection(folder):
    """What a further epoch costs one worker, from the difference between two fits."""
    records = 40_000
    child(write, path := f"{folder}/projection.pcc", {"records": records, "features": 100})
    options = {"rank": 20, "refit": False, "patience": 20}
    short, long = (child(fit, path, "MultiPar", options | {"max_epochs": n}, 1) for n in (1, 5))
    epoch, sent = ((long[name] - short[name]) / 4 / records for name in ("seconds", "sent"))
    once, disk = short["seconds"] / records - epoch, Path(path).stat().st_size / records
    print(
        f"A record: {1e3 * once:.2f} ms once, {1e3 * epoch:.3f} ms and {sent:.0f} bytes an epoch, "
        f"{disk / 1e3:.0f} kB on disk"
    )
    for people, count in ((1e7, 64), (1e8, 512)):
        figures = (
            np.array([disk / 1e12, once / count / 60, epoch / count / 60, 2 * sent / 1e9]) * people
        )
        print(
            f"{people:,.0f} on {count} workers: TB, minutes once, minutes an epoch, GB an epoch: "
            f"{figures.round(2)}"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]](*json.loads(sys.argv[3]))))
    else:
        print(machine())
        for part in sys.argv[1:] or ["paper", "growth", "cap", "workers", "projection"]:
            with tempfile.TemporaryDirectory() as scratch:
                globals()[part](scratch)
