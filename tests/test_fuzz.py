"""Mangled input to every parser that we wrote gives a result or an InputError, and nothing else."""

import contextlib
import gzip
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import cells, seeds
from test_databases import eicu, mimic3, omop  # noqa: F401  (fixtures)
from test_physionet import published  # noqa: F401

import phenocourse as pc
from phenocourse.cli.flags import whole_numbers
from phenocourse.cohort.clock import duration
from phenocourse.files import bundle
from phenocourse.options import checked
from phenocourse.running.memory import size_of

FIXTURES = Path(__file__).parent / "fixtures"
PIECES = [
    *",;\"'\n\t .:-/=<>%eE+0123456789aTZé\0²٣",
    *[
        "",
        "NaN",
        "inf",
        "-1",
        "1e400",
        "9" * 25,
        "2024-02-30",
        "0001-01-01",
        "9999-12-31 23:59:59",
        "24:61",
        "+05:30",
        "yes",
        "1,5",
        "mg/dL",
        "6h",
        "if",
        "\r\n",
    ],
]
refusable = contextlib.suppress(pc.InputError)


def mangled(text, rng):
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(len(text) + 1)
        text = (
            text[:at] + PIECES[rng.integers(len(PIECES))] + text[at + rng.choice([0, 1, 3, 12]) :]
        )
    return text


def assert_sound(cohort):
    long = cohort.to_long()
    assert np.isfinite(long.select("time", "value").to_numpy()).all()
    assert len(set(cohort.ids)) == len(cohort)


@pytest.mark.parametrize("seed", seeds(4))
def test_durations_sizes_and_lists_of_numbers(seed):
    rng = np.random.default_rng(seed)
    for _ in range(300):
        with refusable:
            assert np.isfinite(duration(mangled("1.5 h", rng), "days"))
        with refusable:
            assert size_of(mangled("1.5GB", rng)) > 0
        with refusable:
            assert min(whole_numbers(mangled("2-5,8", rng), "--ranks")) >= 0
        with refusable:
            checked(pc.Sustain(thresholds=mangled("a=1,2; b=3", rng)))


@pytest.mark.parametrize("seed", seeds(6))
def test_cells_of_dates_and_values(seed):
    rng = np.random.default_rng(seed)
    times = [
        "2024-01-31 10:00",
        "13/02/2024 09:30:15",
        "3 Feb 2024",
        "12:30",
        "2024-01-31T10:00:00+01:00",
        "20240131",
    ]
    for _ in range(15):
        time, value = (
            times[rng.integers(len(times))],
            ["1,200.5", "<0.01", "45%", "7 mg/dL", "Y"][rng.integers(5)],
        )
        lines = [
            ("p1", time, "x", value),
            ("p2", mangled(time, rng) if rng.random() < 0.5 else time, "x", mangled(value, rng)),
        ]
        table = pl.DataFrame(lines, ["id", "time", "feature", "value"], orient="row")
        with refusable:
            assert_sound(pc.read(table, id="id", time="time", feature="feature", value="value"))


@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("name", ["mimic3", "eicu", "omop", "published"])
def test_a_database_with_one_mangled_table(name, seed, request):
    folder, rng = request.getfixturevalue(name), np.random.default_rng(seed)
    folder, options = (
        (folder / "set-a", {"records": folder / "Outcomes-a.txt"})
        if name == "published"
        else (folder, {})
    )
    assert_sound(pc.read(folder, **options))
    for path in rng.permutation(sorted(folder.iterdir()))[:6]:
        original = path.read_bytes()
        pack, unpack = (gzip.compress, gzip.decompress) if path.suffix == ".gz" else (bytes, bytes)
        path.write_bytes(pack(mangled(unpack(original).decode(), rng).encode()))
        with refusable:
            assert_sound(pc.read(folder, **options))
        path.write_bytes(original)


@pytest.mark.parametrize("seed", seeds(2))
def test_a_damaged_cohort_file_is_refused_or_unchanged(seed, stored, tmp_path):
    cohort, rng, path = (
        pc.simulate.staged(6, 2).cohort,
        np.random.default_rng(seed),
        tmp_path / "damaged.pcc",
    )
    stored(cohort, 2)
    original = (tmp_path / "stored-0.pcc").read_bytes()
    # An archive's own lists are at its ends.
    for at in np.r_[rng.integers(-450, 120, 150), rng.integers(len(original), size=30)]:
        content = bytearray(original)
        content[at] ^= int(rng.integers(1, 256))
        path.write_bytes(content[: at if rng.random() < 0.1 else None])
        with refusable:
            assert cells(pc.read(path)) == cells(cohort)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("v4/*.pc[mc]")), ids=lambda path: path.name)
def test_a_file_with_a_sound_checksum_but_other_content(path, tmp_path):
    if path.suffix == ".pcc":
        kind, opened, content = (
            "cohort",
            pc.read,
            bundle.read_bundle(FIXTURES / "v3/visits.pcc", "cohort"),
        )
    else:
        kind, opened, content = "model", pc.load, bundle.read_bundle(path, "model")
    rng = np.random.default_rng(0)
    for _ in seeds(15):
        holder = content
        while True:
            key = (
                list(holder)[rng.integers(len(holder))]
                if isinstance(holder, dict)
                else int(rng.integers(len(holder)))
            )
            if not (isinstance(holder[key], dict | list) and holder[key] and rng.random() < 0.8):
                break
            holder = holder[key]
        kept, holder[key] = holder[key], [None, -1, "x", [], {}, np.zeros(2)][rng.integers(6)]
        bundle.write_bundle(tmp_path / path.name, kind, content)
        holder[key] = kept
        with refusable:
            opened(tmp_path / path.name)


@pytest.mark.parametrize("time", ["12:3٣", "1٣/02/2024", "2024-01-31 1٣:00", "4532٣"])
def test_digits_of_other_scripts(time):
    table = pl.DataFrame(
        {"id": ["a", "b"], "time": [time.replace("٣", "3"), time], "x": ["1", "1٣"]}
    )
    with pytest.raises(pc.InputError):
        pc.read(table, id="id", time="time", features=["x"])
