"""`convert` gives the cohort that `read` gives, with its data on disk in many small parts."""

import errno
import gzip
import os
import signal
import stat
from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers import cells, counted
from test_databases import eicu, mimic3, omop  # noqa: F401  (fixtures)

import phenocourse as pc
from phenocourse.cohort import binning, events, gathering, lazy, piles, scratch, wide_rows
from phenocourse.cohort.shard import Shard, dense
from phenocourse.files import delimited, tables
from phenocourse.formats import conversion

LONG = {"id": "id", "time": "t", "feature": "name", "value": "value"}
WIDE = {"id": "id", "time": "t", "features": "all"}
ROLES = {
    "covariates": ["age", "sex"],
    "outcomes": ["died", "vent"],
    "treatments": ["dose"],
    "missing_treatment": "carry",
}
CUT = {"outcomes": ["died"], "prediction_time": "30h", "step": "6h"}


@pytest.fixture
def small_parts(monkeypatch):
    def small_parts():
        monkeypatch.setattr(delimited, "BLOCK_BYTES", 8000)
        monkeypatch.setattr(tables, "BATCH_LINES", 150)
        monkeypatch.setattr(piles, "PART_LINES", 200)
        monkeypatch.setattr(gathering, "RUN_EVENTS", 60)
        monkeypatch.setattr(wide_rows, "PART_CELLS", 400)
        monkeypatch.setattr(lazy, "SHARD_CELLS", 2000)

    return small_parts


@pytest.fixture
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("out") / "cohort.pcc"


@pytest.fixture
def agrees(small_parts, out):
    """Reads the data in one part, and converts it in many."""

    def agrees(path, **options):
        expected = pc.read(path, **options)
        small_parts()
        found = pc.convert(path, out, **options)
        for name in ("schema", "notes", "reading", "details"):
            assert getattr(found, name) == getattr(expected, name), name
        assert (found.digest(), found.is_sparse) == (expected.digest(), expected.is_sparse)
        ours, theirs = Shard.stack(list(found.shards)), expected.stacked()
        for name in Shard.__dataclass_fields__:
            np.testing.assert_array_equal(dense(ours.of(name)), dense(theirs.of(name)), name)
        assert list(out.parent.iterdir()) == [out]
        return found

    return agrees


def visits():
    """In no order, with repeats, dates that lack a clock, and cells that only late lines show."""
    rng, lines = np.random.default_rng(0), 400
    record = rng.integers(40, size=lines)
    hours = rng.integers(12 * (1 + record % 6))
    stamps = np.datetime64("2024-01-01T05") + hours * np.timedelta64(1, "h")
    table = pl.DataFrame(
        {
            "id": [f"p{k}" for k in record],
            "t": [str(s)[:10] if n % 9 == 0 else f"{s}:00" for n, s in enumerate(stamps)],
            "age": np.where(record % 5, (30 + record).astype(str), ">89"),
            "sex": np.where(record % 2, "M", np.where(np.arange(lines) % 4, "F", "f")),
            "died": record % 3 // 2,
            "vent": rng.integers(2, size=lines),
            "dose": pl.Series(np.where(hours % 3, hours, np.nan), nan_to_null=True),
            "hr": rng.integers(50, 99, lines),
            "flag": np.append(rng.integers(2, size=lines - 1), 1),
            "rare": [None] * (lines - 3) + ["yes", "no", "yes"],
            "almost_flag": np.append(rng.integers(2, size=lines - 1), 2),
            "lactate": [*(rng.integers(9, size=lines - 2) / 4).astype(str), "<0.1", "pending"],
        }
    )
    return pl.concat([table[:7], table])


def long_lines():
    roles = ["id", "t", "age", "sex", "died", "vent", "dose"]
    lines = visits().cast(pl.String).unpivot(index=roles, variable_name="name")
    return lines.drop_nulls("value").sample(fraction=0.6, shuffle=True, seed=0)


def written(table, path):
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(table.write_csv().encode()))
    elif path.suffix == ".parquet":
        table.write_parquet(path)
    else:
        table.write_csv(path)
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.csv", ROLES),
        ("a.csv.gz", ROLES | {"step": "4h", "max_features": 3}),
        ("a.parquet", CUT | {"covariates": ["age"], "features": ["hr", "rare"], "step": "1h"}),
        ("a.parquet", {"value": None, "step": "2h"}),
    ],
)
def test_a_long_table_in_any_order(agrees, tmp_path, name, options):
    assert agrees(written(long_lines(), tmp_path / name), **LONG | options).is_stored


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.csv", ROLES),
        ("a.parquet", ROLES | {"step": "4h", "max_features": 3}),
        ("a.csv.gz", CUT | {"features": ["hr", "sex", "lactate"]}),
    ],
)
def test_a_wide_table_in_any_order(agrees, tmp_path, name, options):
    assert agrees(written(visits(), tmp_path / name), **WIDE | options).is_stored


def test_a_line_a_record_may_repeat_but_not_disagree(agrees, tmp_path, out):
    table = visits().select("hr", "flag").with_row_index("id")
    path = written(pl.concat([table, table[:5]]), tmp_path / "a.csv")
    assert counted(agrees(path, id="id"), "repeat") == 5
    written(pl.concat([table, table[:1].with_columns(pl.col("hr") + 1)]), path)
    with pytest.raises(pc.InputError, match=r"row 409.*repeated id"):
        pc.convert(path, out, id="id")


def test_roles_down_a_long_table_count_every_line_and_keep_each_row_s_last(small_parts, out):
    lines = long_lines().with_columns(t=pl.col("t").rank("dense"))
    small_parts()
    cohort = pc.convert(lines, out, **LONG, covariates=["age", "sex"], outcomes=["vent"], step=10)
    limits = (lines["age"] == ">89").sum() + (lines["value"] == "<0.1").sum()
    assert counted(cohort, "limit") == limits
    assert cohort.schema.covariates[1].categories == ("F", "M")
    last = lines.sort("t", "vent").group_by("id", time=(pl.col("t") + 9) // 10 * 10).last()
    assert sorted(cohort.dynamic_outcomes.drop_nulls().rows()) == sorted(
        last.select("id", "time", pl.col("vent").cast(float)).rows()
    )


def test_a_folder_of_parquet_files_is_one_table(agrees, tmp_path):
    lines = long_lines()
    written(lines[:500], tmp_path / "part-0.parquet")
    written(lines[500:, ::-1], tmp_path / "part-1.parquet")
    assert cells(agrees(tmp_path, **LONG)) == cells(pc.read(lines, **LONG))
    written(lines.select("id", "age"), tmp_path / "patients.parquet")
    with pytest.raises(pc.InputError, match="same columns"):
        pc.read(tmp_path, **LONG)


@pytest.mark.parametrize(
    ("database", "options"),
    [("mimic3", {"outcomes": ["ventilation"]}), ("eicu", {}), ("omop", {"max_features": 2})],
)
def test_a_database(agrees, request, database, options):
    agrees(request.getfixturevalue(database), **options)


def test_a_result_is_revised_from_another_batch(request, out, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 40)
    cohort = pc.convert(request.getfixturevalue("eicu"), out, tables=["lab"])
    assert ("9", 1, "potassium", 4.1) in cells(cohort)
    assert counted(cohort, "revised later") == 1


@pytest.mark.parametrize("name", ["meds", "saved.pcc"])
def test_an_export(agrees, train, tmp_path, name):
    pc.export(train[:12], tmp_path / name)
    agrees(tmp_path / name)


def test_held_out_subjects_are_not_mixed_in(train, tmp_path, out):
    pc.export(train[:4], tmp_path / "meds")
    subjects = pl.read_parquet(tmp_path / "meds/data")["subject_id"].unique()
    splits = pl.DataFrame({"subject_id": subjects, "split": ["train", "held_out"] * 2})
    splits.write_parquet(tmp_path / "meds/metadata/subject_splits.parquet")
    for_fitting = pc.convert(tmp_path / "meds", out)
    assert for_fitting.ids == pc.read(tmp_path / "meds", split=["train"]).ids
    assert len(for_fitting) == 2
    assert len(pc.convert(tmp_path / "meds", out, split=["all"])) == 4


def test_like_a_model(agrees, tmp_path):
    first = pc.read(long_lines(), **LONG, max_features=3)
    model = SimpleNamespace(reading_=first.reading, schema_=first.schema)
    path = written(long_lines().filter(name=first.features[0]), tmp_path / "a.csv")
    assert agrees(path, like=model).features == first.features


@pytest.mark.parametrize(("table", "options"), [(long_lines, LONG | CUT), (visits, WIDE)])
def test_workers_build_the_shards(agrees, client, tmp_path, monkeypatch, table, options):
    """Only this process is barred from writing blocks of the matrix."""
    monkeypatch.setattr("phenocourse.cohort.blocks.Block.of", None)
    agrees(written(table(), tmp_path / "a.parquet"), **options)


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("stage", "mishap", "error", "words"),
    [
        ("Reading", full_disk, pc.InputError, "no room.*earlier cohort.pcc"),
        ("Writing", full_disk, pc.InputError, "cohort.pcc: there is no room"),
        ("Building", lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit, "143"),
    ],
)
def test_scratch_is_private_and_a_failure_leaves_the_earlier_file(
    out, monkeypatch, stage, mishap, error, words
):
    def advance(_, label, total):
        if label == stage:
            (folder,) = (own for own in out.parent.iterdir() if own.is_dir())
            assert stat.S_IMODE(folder.stat().st_mode) == 0o700
            assert any(folder.iterdir())
            mishap()

    out.write_bytes(b"earlier")
    monkeypatch.setattr(conversion._Bars, "advance", advance)
    with pytest.raises(error, match=words):
        pc.convert(long_lines(), out, **LONG)
    assert (list(out.parent.iterdir()), out.read_bytes()) == ([out], b"earlier")


@pytest.mark.parametrize(("table", "options"), [(long_lines, LONG), (visits, WIDE)])
def test_what_is_too_large_to_read_is_converted(out, monkeypatch, table, options):
    expected = pc.read(table(), **options).digest()
    monkeypatch.setattr(scratch, "ALWAYS_FITS", 0)
    monkeypatch.setenv("PHENOCOURSE_MEMORY", "0.02MB")
    with pytest.raises(pc.InputError, match="phenocourse convert"):
        pc.read(table(), **options)
    monkeypatch.setattr(events, "MAX_EVENTS", 1)
    monkeypatch.setattr(binning, "MAX_CELLS", 500)
    assert pc.convert(table(), out, **options).digest() == expected


def test_a_stored_cohort_is_inspected_in_passes_and_too_large_to_export(
    train, stored, monkeypatch, tmp_path
):
    cohort = stored(train[:60])
    monkeypatch.setenv("PHENOCOURSE_MEMORY", "0.5MB")
    assert pc.inspect(cohort) == pc.inspect(train[:60])
    with pytest.raises(pc.InputError, match="all of the cohort in memory"):
        pc.export(cohort, tmp_path / "meds")
    assert not (tmp_path / "meds").exists()


def test_the_command_and_its_progress(run, tmp_path, capsys):
    path = written(long_lines(), tmp_path / "a.csv")
    flags = "--id id --time t --feature name --value value"
    assert "Read 40 records" in run(f"convert a.csv {flags} --out a.pcc").err
    assert "overwrite" in run(f"convert a.csv {flags} --out a.csv", code=2).err
    assert cells(pc.read("a.pcc")) == cells(pc.read(path, **LONG))
    with pytest.raises(pc.InputError, match="overwrite"):
        pc.convert(path, path, **LONG)
    pc.convert(path, "a.pcc", **LONG, progress=True)
    assert {"Reading", "Building", "Writing"} <= set(capsys.readouterr().err.split())
