import shutil
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import polars as pl
import pytest
from helpers import cells

import phenocourse as pc

OUTCOMES = (
    "RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death\n1,9,-1,5,-1,0\n2,20,7,3,3,1\n"
)


def stay(id, lines):
    descriptors = f"RecordID,{id} Age,{60 + id} Gender,1 Height,-1 ICUType,{id} Weight,-1".split()
    return "\n".join(
        ["Time,Parameter,Value", *(f"00:00,{line}" for line in descriptors), *lines, ""]
    )


@pytest.fixture
def published(tmp_path):
    folder = tmp_path / "site" / "set-a"
    folder.mkdir(parents=True)
    (folder / "1.txt").write_text(stay(1, ["01:01,HR,70", "02:00,HR,80", "35:19,pH,735"]))
    (folder / "2.txt").write_text(stay(2, []))
    (folder.parent / "Outcomes-a.txt").write_text(OUTCOMES)
    for kind in ("gztar", "zip", "tar"):
        shutil.make_archive(folder, kind, folder.parent, "set-a")
    return folder.parent


@pytest.fixture
def site(published):
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=published)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["set-a", "set-a.tar.gz", "set-a.zip", "set-a.tar"])
def test_2012_layout(published, name):
    cohort = pc.read(published / name, records=published / "Outcomes-a.txt")
    assert cells(cohort) == [("1", 2, "HR", 75), ("1", 36, "pH", 735)]
    assert cohort.lengths.tolist() == [37, 1]
    assert cohort.covariates.rows() == [("1", 61, 1, None, "1"), ("2", 62, 1, None, "2")]
    assert cohort.outcomes.rows() == [("1", 9, None, 5, None, 0), ("2", 20, 7, 3, 3, 1)]


def test_2012_counts_the_lines_that_its_outcomes_table_loses(published):
    (published / "Outcomes-a.txt").write_text("Title\n" + OUTCOMES.replace("\n2,", "\n\n2,"))
    notes = pc.read(published / "set-a", records=published / "Outcomes-a.txt").notes
    assert (notes["lines above a header, skipped"], notes["empty rows, skipped"]) == (1, 1)


def test_2012_options(published):
    cohort = pc.read(
        published / "set-a",
        records=published / "Outcomes-a.txt",
        step="1d",
        features=["HR"],
        covariates=["SOFA"],
    )
    assert cells(cohort) == [("1", 24, "HR", 75)]
    assert cohort.covariates["SOFA"].to_list() == [None, 7]
    assert "SOFA" not in cohort.outcomes.columns
    with pytest.raises(pc.InputError, match="fixes 'time'"):
        pc.read(published / "set-a", time="t")


@pytest.mark.parametrize(
    ("line", "message"),
    [("01:00,HR,fast", r"row 8 of 2\.txt: 'fast'"), ("01:00,HR", r"row 8 of 2\.txt, has too few")],
)
def test_2012_errors_name_the_file_and_row(published, line, message):
    (published / "set-a" / "2.txt").write_text(stay(2, [line]))
    with pytest.raises(pc.InputError, match=message):
        pc.read(published / "set-a")


def test_a_cut_archive_never_gives_fewer_records(published):
    with tarfile.open(published / "set-a.tar") as archive:
        last = archive.getmembers()[-1].offset
    for name, size in (
        ("set-a.tar", last),
        ("set-a.tar", last + 100),
        ("set-a.tar.gz", 200),
        ("set-a.zip", 200),
    ):
        (published / f"cut-{name}").write_bytes((published / name).read_bytes()[:size])
        with pytest.raises(pc.InputError, match="truncated"):
            pc.read(published / f"cut-{name}")


def test_2019_label_is_dynamic_even_where_it_never_changes(tmp_path):
    header = "HR|Temp|Age|Gender|Unit1|Unit2|HospAdmTime|ICULOS|sepsislabel \r\n"
    (tmp_path / "p01.psv").write_text(
        header + "NaN|37|70|0|NaN|NaN|-1|3|0\n90|NaN|70|0|NaN|NaN|-1|4|0\n"
    )
    cohort = pc.read(tmp_path)
    assert cells(cohort) == [("p01", 3, "Temp", 37), ("p01", 4, "HR", 90)]
    assert cohort.dynamic_outcomes.rows() == [("p01", 3, 0), ("p01", 4, 0)]


def test_download(site, published, tmp_path):
    archive, outcomes = pc.download_physionet2012(tmp_path / "data", url=site)
    assert archive.read_bytes() == (published / "set-a.tar.gz").read_bytes()
    assert outcomes.read_text() == OUTCOMES
    (published / "set-a.tar.gz").unlink()
    assert pc.download_physionet2012(tmp_path / "data", url=site) == (archive, outcomes)


@pytest.mark.parametrize("which", ["a", "b"])
def test_a_broken_or_missing_download_keeps_nothing(site, published, tmp_path, which):
    (published / "set-a.tar.gz").write_text("<html>Please log in</html>")
    with pytest.raises(pc.InputError, match="nothing was kept"):
        pc.download_physionet2012(tmp_path / "data", which, site)
    assert list((tmp_path / "data").iterdir()) == []


def test_real_2012_equals_an_independent_query(real_data):
    folder = real_data / "physionet2012"
    cohort = pc.read(folder / "set-a.tar.gz", records=folder / "Outcomes-a.txt")
    expected = (
        pl.read_parquet(folder / "events-a.parquet")
        .select(
            id=pl.col("RecordID").cast(pl.String),
            time=((pl.col("minute") + 59) // 60).cast(float),
            feature=pl.col("Parameter").cast(pl.String),
            value="Value",
        )
        .filter(
            pl.col("value") != -1,
            ~pl.col("feature").is_in(["RecordID", "Age", "Gender", "Height", "ICUType"]),
        )
        .group_by("id", "time", "feature")
        .mean()
        .sort("id", "time", "feature")
    )
    got = cohort.to_long().sort("id", "time", "feature")
    assert (len(cohort), len(cohort.features), cohort.outcomes["In-hospital_death"].sum()) == (
        4000,
        37,
        554,
    )
    assert got.drop("value").equals(expected.drop("value"))
    np.testing.assert_allclose(got["value"], expected["value"], rtol=1e-5, atol=1e-5)


def test_real_2019_files_equal_the_table(real_data):
    cohort = pc.read(real_data / "physionet2019" / "raw")
    table = pl.read_parquet(real_data / "physionet2019" / "hospital-A.parquet").filter(
        pl.col("record").is_in(cohort.ids)
    )
    np.testing.assert_allclose(
        np.vstack(cohort.to_arrays()), table[cohort.features].to_numpy(), rtol=1e-6
    )
    assert cohort.dynamic_outcomes["SepsisLabel"].to_list() == table["SepsisLabel"].to_list()
    assert len(cohort.features) == 34
