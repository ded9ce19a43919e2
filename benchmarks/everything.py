"""Every call that users make, timed in a new process: `python benchmarks/everything.py [NAME...]`.

It writes the table in docs/timings.md; with names, it only prints their lines. The cohorts are
simulated, in shapes that no default was tuned to. Each figure is one run.
"""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

from common import machine

PAGE, MARK = Path(__file__).resolve().parents[1] / "docs" / "timings.md", "<!-- table -->"
SIZES = (200, 2000, 20_000)
# The command's name, its parameters, and the kind of cohort.
MODELS = {
    "MultiPar": ("multipar", {"rank": 8, "outcomes": ["death"]}, "hours"),
    "Parafac2": ("parafac2", {"rank": 8, "preset": "clinical"}, "hours"),
    "HiddenMarkov": ("hmm", {"states": 4}, "visits"),
    "LinearStateSpace": ("linear", {"latent": 4}, "visits"),
    "DeepMarkov": ("deep", {"latent": 4}, "visits"),
    "Sustain": ("sustain", {"subtypes": 2}, "z-scores"),
    "Pseudotime": ("pseudotime", {}, "samples"),
    "FusedSparseGroupLasso": ("lasso", {}, "scores"),
}
LONG = {"id": "id", "time": "time", "feature": "feature", "value": "value"}
READERS = {
    "long.csv": LONG,
    "long.parquet": LONG,
    "wide.csv": {"id": "id", "time": "time", "features": "all"},
    "wide.xlsx": {"id": "id", "time": "time", "features": "all"},
    "meds": {},
    "c.h5ed": {},
    "c.pcc": {},
}
STEPS = ("fit", "predict", "evaluate", "report", "save", "load")


def simulated(kind, records):
    import phenocourse as pc

    cohort = {
        "hours": lambda n: pc.simulate.large(n, 27, (6, 40), dynamic=False, random_state=5),
        "visits": lambda n: pc.simulate.medicated(n, 5).cohort,
        "z-scores": lambda n: pc.simulate.staged(n, 9, random_state=5).cohort,
        "samples": lambda n: pc.simulate.paths("fork", records=n).cohort,
        "scores": lambda n: pc.simulate.progression(n).cohort,
    }[kind](records)
    return pc.Cohort(cohort.schema, (cohort.stacked(),), reading=cohort.reading)


def write_cohorts(kind, records):
    train, test = simulated(kind, records * 5 // 4).split(0.2)
    train.save("train.pcc")
    test.save("test.pcc")


def write_files(records):
    import phenocourse as pc

    cohort = simulated("hours", records)
    cohort.to_long().write_csv("long.csv", float_precision=3)
    cohort.to_long().write_parquet("long.parquet")
    wide = cohort.to_wide().select("id", "time", *cohort.features)
    wide.write_csv("wide.csv", float_precision=3)
    if records < SIZES[-1]:
        wide.write_excel("wide.xlsx")
    for name in ("meds", "c.h5ed", "c.pcc"):
        pc.export(cohort, name)


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def in_python(name):
    """In turn, as a script would: each step pays for the imports and compiles that it is
    first to need.
    """
    import numpy as np

    import phenocourse as pc

    train, test, made = pc.read("train.pcc"), pc.read("test.pcc"), {}
    method = {"Parafac2": "transform"}.get(
        name, "filter" if MODELS[name][2] == "visits" else "predict"
    )
    jobs = (
        lambda: made.update(model=getattr(pc, name)(**MODELS[name][1]).fit(train)),
        lambda: getattr(made["model"], method)(test),
        lambda: made.update(scores=pc.evaluate(made["model"], test, train)),
        lambda: pc.report(made["model"], test, "r.html", train, evaluation=made["scores"]),
        lambda: made["model"].save("m.pcm"),
        lambda: made.update(model=pc.load("m.pcm")),
    )
    found = list(map(seconds, jobs))
    each = [seconds(lambda one=test[k]: getattr(made["model"], method)(one)) for k in range(40)]
    return [*found, 1000 * float(np.median(each)), 1000 * max(each[1:])]


def read(name):
    import phenocourse as pc

    return seconds(lambda: pc.read(name, **READERS[name]))


def child(folder, job, *arguments):
    command = [sys.executable, __file__, "--child", job.__name__, json.dumps(arguments)]
    return json.loads(subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL))


def command(folder, words, options=None):
    for name, value in (options or {}).items():
        flag = {"outcomes": "outcome"}.get(name, name)
        words += f" --{flag} {','.join(value) if isinstance(value, list) else value}"
    arguments = [sys.executable, "-m", "phenocourse", *words.split()]
    return seconds(lambda: subprocess.run(arguments, cwd=folder, capture_output=True, check=True))


def line(*cells):
    words = (
        "| "
        + " | ".join(
            f"{own:.2g}"
            if isinstance(own, float) and own < 10
            else f"{own:,.0f}"
            if not isinstance(own, str)
            else own
            for own in cells
        )
        + " |"
    )
    print(words, flush=True)
    return words


def model_lines(name):
    short, options, kind = MODELS[name]
    for records in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            child(folder, write_cohorts, kind, records)
            times = child(folder, in_python, name)
            commands = [
                # The fit is the same work, so the smallest shows what the command adds.
                command(folder, f"fit {short} train.pcc --test 0 --out c.pcm", options)
                if records == SIZES[0]
                else "",
                command(folder, "predict m.pcm test.pcc --out p.csv"),
                command(folder, "evaluate m.pcm test.pcc"),
                command(folder, "report m.pcm test.pcc --out r.html"),
            ]
        yield line(name, records, *times, *commands)


def reader_lines():
    for records in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            child(folder, write_files, records)
            yield line(
                records,
                *(
                    f"{child(folder, read, name):.2g}, "
                    f"{command(folder, f'convert {name} --out out.pcc', options):.2g}"
                    if Path(folder, name).exists()
                    else ""
                    for name, options in READERS.items()
                ),
            )


def header(*names):
    return [line(*names), "|" + "---|" * len(names)]


def main(wanted):
    columns = [*STEPS, "one patient, ms", "the slowest of 40", *(f"`{step}`" for step in STEPS[:4])]
    lines = [f"On {machine()}.", "", *header("Model", "Records", *columns)]
    lines += [own for name in MODELS if name in (wanted or MODELS) for own in model_lines(name)]
    if not wanted or "readers" in wanted:
        lines += ["", *header("Records", *READERS), *reader_lines()]
    helps = sorted(command(".", "--help") for _ in range(5))
    imports = sorted(
        seconds(lambda: subprocess.run([sys.executable, "-c", "import jax"], check=True))
        for _ in range(5)
    )
    lines += [
        "",
        f"`--help` takes {helps[2]:.2f} s, and importing JAX {imports[2]:.2f} s (medians of 5).",
    ]
    print(lines[-1])
    if not wanted:
        PAGE.write_text(
            PAGE.read_text("utf-8").split(MARK)[0] + "\n".join([MARK, "", *lines, ""]), "utf-8"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        warnings.simplefilter("ignore")
        print(json.dumps(globals()[sys.argv[2]](*json.loads(sys.argv[3]))))
    else:
        main(sys.argv[1:])
