"""Reading, beside the barest library call that touches the same data.

python reading.py [parquet] [csv] [archive] [limits]

Each figure is the median of five new processes, which take turns. Each makes the call twice: the
first counts what the call itself imports, and the system's first touch of new memory.
"""

import json
import resource
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl
from common import data_file, machine

import phenocourse as pc

REPEATS = 5
STAY_EVENTS, FEATURES = 500, 40
LONG = {"id": "id", "time": "time", "feature": "code", "value": "value"}
HOURLY = {"step": "1h", "time_unit": "hours"}


def events(size: int, features: int = FEATURES) -> pl.DataFrame:
    """Two-day stays, in order of stay and time, with five measurements at each time."""
    rng = np.random.default_rng(0)
    stay = np.arange(size) // STAY_EVENTS
    minutes = np.sort(rng.integers(0, 2880, (size // STAY_EVENTS, STAY_EVENTS // 5))).repeat(5)
    names = pl.Series([f"LAB//{50800 + j}" for j in range(features)])
    return pl.DataFrame(
        {
            "id": stay + 100_000,
            "time": pl.Series((stay * 97 + minutes) * 60_000_000 + 16 * 10**14).cast(
                pl.Datetime("us")
            ),
            "code": names.gather(rng.integers(0, features, size)),
            "value": rng.normal(80, 20, size).round(1),
        }
    )


def group_by(path: str, hourly: bool = True, counted: bool = False) -> pl.DataFrame:
    scan = pl.scan_parquet(path if path.endswith(".parquet") else f"{path}/data/*.parquet")
    id, _, _, value = scan.collect_schema().names()
    keys = id, pl.col("time").dt.truncate("1h") if hourly else "time", "code"
    return scan.group_by(keys).agg(pl.len() if counted else pl.col(value).mean()).collect()


def unpack(path: str) -> list[bytes]:
    with tarfile.open(path) as archive:
        return [archive.extractfile(entry).read() for entry in archive if entry.isfile()]


def write_meds(frame: pl.DataFrame, path: Path) -> None:
    (path / "data").mkdir(parents=True)
    frame = frame.rename({"id": "subject_id", "value": "numeric_value"})
    for number, shard in enumerate(frame.iter_slices(len(frame) // 10)):
        shard.write_parquet(path / "data" / f"{number}.parquet")


def write_wide(path: Path) -> None:
    rng = np.random.default_rng(0)
    values = np.where(
        rng.random((10**6, FEATURES)) < 0.3, rng.normal(80, 20, (10**6, FEATURES)), np.nan
    )
    frame = pl.DataFrame(values.round(1), nan_to_null=True).fill_nan(None)
    frame.with_columns(id=np.arange(10**6) // 50, time=np.arange(10**6) % 50).write_csv(path)


def write_csv(size: int, path: Path, **style: object) -> None:
    events(size).write_csv(path, **{"datetime_format": "%Y-%m-%d %H:%M:%S"} | style)


def write_hours(path: Path) -> None:
    hours = (pl.col("time") - pl.col("time").min().over("id")).dt.total_minutes() / 60
    events(10**7).with_columns(time=hours.round(2)).write_csv(path)


def shuffled(frame: pl.DataFrame) -> pl.DataFrame:
    return frame.sample(fraction=1, shuffle=True, seed=0)


Case = tuple[str, Callable[[Path], object] | None, Callable[[str], object], dict]
BIG = 50_000_000
GERMAN = {"separator": ";", "decimal_comma": True}
CASES: dict[str, dict[str, Case]] = {
    "parquet": {
        "50 million events, hourly": (
            "a.parquet",
            lambda p: events(BIG).write_parquet(p),
            group_by,
            LONG | HOURLY,
        ),
        "The same, a row for each time": ("a.parquet", None, partial(group_by, hourly=False), LONG),
        "The same, lines in random order": (
            "b.parquet",
            lambda p: shuffled(events(BIG)).write_parquet(p),
            group_by,
            LONG | HOURLY,
        ),
        "The same, as a MEDS folder": (
            "meds",
            lambda p: write_meds(events(BIG), p),
            group_by,
            HOURLY,
        ),
        "50 million lines of 20,000 codes": (
            "c.parquet",
            lambda p: events(BIG, 20_000).write_parquet(p),
            partial(group_by, counted=True),
            LONG | HOURLY | {"value": None},
        ),
        "5 million events, hourly": (
            "d.parquet",
            lambda p: events(BIG // 10).write_parquet(p),
            group_by,
            LONG | HOURLY,
        ),
    },
    "csv": {
        "10 million lines, numeric times": ("a.csv", write_hours, pl.read_csv, LONG | HOURLY),
        "10 million lines, ISO dates": (
            "b.csv",
            partial(write_csv, 10**7),
            pl.read_csv,
            LONG | HOURLY,
        ),
        "The same, a row for each time": ("b.csv", None, pl.read_csv, LONG),
        "10 million lines, 31.01.2024 08:00 and 7,4": (
            "c.csv",
            partial(write_csv, 10**7, datetime_format="%d.%m.%Y %H:%M", **GERMAN),
            partial(pl.read_csv, **GERMAN),
            LONG | HOURLY,
        ),
        "1 million lines, ISO dates": (
            "d.csv",
            partial(write_csv, 10**6),
            pl.read_csv,
            LONG | HOURLY,
        ),
        "Wide, 1 million lines of 40 features": (
            "e.csv",
            write_wide,
            pl.read_csv,
            {"id": "id", "time": "time"},
        ),
    },
    "archive": {"PhysioNet 2012, set-a.tar.gz": ("physionet2012/set-a.tar.gz", None, unpack, {})},
}


def peak_bytes() -> int:
    """Of this process alone: getrusage would count the peak of the one that started it."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


def measure(group: str, name: str, path: str, side: str) -> None:
    _, write, bare, options = CASES[group][name]
    if side == "write":
        write(Path(path))
        return
    call = bare if side == "bare" else partial(pc.read, **options)
    first, size = timed(call, path)
    peak = peak_bytes()
    print(json.dumps([first, timed(call, path)[0], size, peak]))


def timed(call: Callable[[str], object], path: str) -> tuple[float, int]:
    """The seconds, and the bytes of the cohort if the call gives one."""
    began = time.perf_counter()
    result = call(path)
    seconds = time.perf_counter() - began
    if not isinstance(result, pc.Cohort):
        return seconds, 0
    (shard,) = result.shards
    cells = [shard.features.data, shard.features.indices] if shard.is_sparse else [shard.features]
    return seconds, shard.times.nbytes + sum(array.nbytes for array in cells)


def in_new_process(*arguments: object) -> list[float]:
    command = [sys.executable, __file__, "--measure", *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout or "[]")


def compare(group: str, folder: Path) -> None:
    header = "Bare, s | Ours, s | Ratio | Ratio, second call | Cohort, GB | Peak beyond it, GB"
    print(f"\n| {group} | {header} |\n{'|---' * 7}|")
    for name, (file, write, _, _) in CASES[group].items():
        path = data_file(file) if group == "archive" else folder / file
        if write and not path.exists():
            in_new_process(group, name, path, "write")
        runs = [
            [in_new_process(group, name, path, side) for side in ("bare", "ours")]
            for _ in range(REPEATS)
        ]
        (bare, bare_again, _, _), (ours, ours_again, size, peak) = np.median(runs, axis=0)
        figures = bare, ours, ours / bare, ours_again / bare_again, size / 1e9, (peak - size) / 1e9
        print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


def limits(folder: Path) -> None:
    """A one-second step over ten years, and the like, with 3 GB of address space."""
    (path := folder / "years.csv").write_text(
        "id,time,code,value\n"
        + "".join(f"{i},{y}-01-01,c{i % 50},2\n" for i in range(2000) for y in (2010, 2020))
    )
    flags = [word for name, column in LONG.items() for word in (f"--{name}", column)]
    cap = partial(resource.setrlimit, resource.RLIMIT_AS, (3 * 2**30,) * 2)
    for step in ("1s", "1h", "1d"):
        began = time.perf_counter()
        command = [sys.executable, "-m", "phenocourse", "inspect", path, *flags, "--step", step]
        done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)
        print(
            f"\nstep={step}: exit {done.returncode} in {time.perf_counter() - began:.1f} "
            f"s\n{done.stderr}"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        print(machine())
        with TemporaryDirectory() as scratch:
            for chosen in sys.argv[1:] or [*CASES, "limits"]:
                limits(Path(scratch)) if chosen == "limits" else compare(chosen, Path(scratch))
