import contextlib
import gzip
import os
import re
import zipfile
from datetime import datetime, timedelta
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from helpers import cells
from hypothesis import given
from hypothesis import strategies as st

import phenocourse as pc
from phenocourse.files import archives, bundle, delimited
from phenocourse.files.disk import write_atomically
from phenocourse.files.writing import csv_text, write_table

CLEAN = "id,day,name,value\n007,2024-01-13,NA,141.5\n007,2024-02-01,Hämo,1200\n8,2024-01-02,NA,\n"
CELLS = [("007", 0, "NA", 141.5), ("007", 19, "Hämo", 1200)]
ROLES = {"id": "id", "time": "day", "feature": "name", "value": "value"}
SEMICOLONS = CLEAN.replace(",", ";")


def read(folder, content, name="data.csv", **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return pc.read(folder / name, **ROLES | options)


def with_dates(first, second, third):
    return (
        CLEAN.replace("2024-01-13", first)
        .replace("2024-02-01", second)
        .replace("2024-01-02", third)
    )


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        SEMICOLONS,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n") + ",,,\n",
        "Laboratory export, by id\n\n" + CLEAN,
        "sep=;\n" + SEMICOLONS,
        CLEAN.replace("id,day,name", "ID ,Day,NAME"),
        CLEAN.replace("NA,\n", "NA,n/a\n"),
        SEMICOLONS.replace("141.5", "141,5"),
        SEMICOLONS.replace("141.5", "141,5").replace("1200", "1.200"),
        CLEAN.replace("1200", '"1,200"'),
        CLEAN.replace("1200", "1 200"),
        CLEAN.replace("1200", "1'200.0"),
        CLEAN.replace("141.5", "<141.5").replace("1200", "> 1200"),
        CLEAN.replace("141.5", "141.5 mmol/L"),
        CLEAN.replace("NA,\n", "NA,Haemolysed\n"),
        CLEAN + "Total,,,1341.5\n\nExported on Monday\n",
        CLEAN + CLEAN,
        CLEAN + "Mean (n=2),,,670\nSD,,,748\n",
        CLEAN.replace("value\n", '"value","note\n(free)",x,x\n'),
        CLEAN.replace("value\n", "value\n,,,(mg/dL)\n"),
        CLEAN.replace("value\n", "value,note\n").replace("141.5", '141.5,"two\nlines, ""quoted"""'),
        CLEAN.replace("value\n", "value,note\n").replace("141.5", "141.5,5'10\""),
        with_dates("20240113", "20240201", "20240102"),
        with_dates("45304", "45323", "45293"),
        with_dates("13.01.2024 08:30", "1.2.2024 08:30", "02.01.2024 10:00"),
        with_dates("1/13/24 12:05 AM", "2/1/24 0:05", "1/2/24 1:00 PM"),
        with_dates("13JAN2024:08:00:00", "01FEB2024:08:00:00", "02JAN2024:08:00:00"),
        with_dates("2024-01-13 10:00 UTC+2", "2024-02-01 09:00 CET", "2024-01-02 09:00 CET"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        with_dates("13/01/2024", "01/02/2024", "02/01/2024"),
        with_dates("1/13/2024", "2/1/2024", "1/2/2024"),
        with_dates("13 Jan 2024", "1 February 2024", "2024/01/02"),
        with_dates("2024-01-13 00:00:00", "2024-02-01", "2024-01-02T00:00"),
        with_dates("2024-01-13T02:00:00+02:00", "2024-02-01T00:00:00Z", "2024-01-02T00:00Z"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    cohort = read(tmp_path, content)
    assert cohort.ids == ["007", "8"]
    assert cells(cohort) == CELLS


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("µg à jeun °C", "cp1252"),
        ("Гемоглобин", "cp1251"),
        ("ヘモグロビン", "cp932"),
        ("血红蛋白", "utf-16"),
    ],
)
def test_code_pages(tmp_path, name, encoding):
    assert name in read(tmp_path, CLEAN.replace("Hämo", name).encode(encoding)).features


def test_a_code_page_can_be_named(tmp_path):
    content = CLEAN.replace("Hämo", "Płytki").encode("cp1250")
    assert "Płytki" in read(tmp_path, content, encoding="cp1250").features


@given(
    st.integers(8, 90),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_where_a_block_ends_changes_nothing(tmp_path_factory, size, encoding, newline):
    noted = CLEAN.replace("value\n", "value,note\n").replace("141.5", '141.5,"a\n""b"",\nc"')
    content = ("A title\n\n" + noted).replace("\n", newline).encode(encoding)
    with mock.patch.object(delimited, "BLOCK_BYTES", 4 * size):
        assert cells(read(tmp_path_factory.mktemp("blocks"), content)) == CELLS


def test_a_late_decimal_comma_never_leaves_earlier_thousands_misread(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 400)
    lines = [f"{i};0;x;1.200" for i in range(100)] + [f"{i};1;x;2,5" for i in range(100)]
    content = "\n".join(["id;day;name;value", *lines])
    with pytest.raises(pc.InputError, match=r"row 2.*can't be told for sure"):
        read(tmp_path, content)
    assert set(read(tmp_path, content, decimal=",").to_long()["value"]) == {1200, 2.5}


def test_late_lines_settle_the_order_of_dates_the_code_page_and_codes(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 400)
    content = "id,day,name,value\n" + "1,01/02/2024,x,389\n" * 99 + "1,13/02/2024,Гемоглобин,0389\n"
    assert cells(read(tmp_path, content.encode("cp1251")))[1] == ("1", 12, "Гемоглобин", 389)
    wide = pc.read(tmp_path / "data.csv", id="id", time="day", features=["value"])
    assert wide.schema.features[0].categories == ("0389", "389")


def test_late_text_in_a_wide_column_of_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 400)
    (path := tmp_path / "t.csv").write_text(
        "id,x\n" + "".join(f"{i},{i / 4}\n" for i in range(200)) + "z,<0.5\n"
    )
    assert pc.read(path, id="id").to_long()["value"].to_list() == [*np.arange(200) / 4, 0.5]


def test_patients_at_the_margins_are_not_taken_for_remarks_or_units(tmp_path):
    (path := tmp_path / "t.csv").write_text("id,x,y\n#1 a,-,-\nP 2,3,4\nP 3,,\nSD,5,6\n")
    assert pc.read(path, id="id").ids == ["#1 a", "P 2", "P 3", "SD"]


def test_true_numbers_among_text_with_decimal_commas_stay_as_they_are(tmp_path):
    rows = [
        ["id", "x", "odd"],
        [1, 1.025, timedelta(hours=1)],
        [2, "<0,01", "soon"],
        [3, -0.5, None],
    ]
    for table in (
        workbook(tmp_path / "b.xlsx", Sheet=rows),
        pd.DataFrame(rows[1:], columns=rows[0]),
    ):
        assert pc.read(table, id="id", features=["x"]).to_long()["value"].to_list() == [
            1.025,
            0.01,
            -0.5,
        ]


def test_a_model_keeps_the_decimal_mark_but_not_another_system_s_order_of_dates(tmp_path):
    train = read(tmp_path, "id;day;name;value\n1;13.01.2024;wbc;14.500\n", decimal=",")
    like = SimpleNamespace(reading_=train.reading)
    assert (
        cells(read(tmp_path, "id;day;name;value\n2;01.02.2024;wbc;9.100\n", like=like))[0][3]
        == 9100
    )
    with pytest.raises(pc.InputError, match="day_first"):
        read(tmp_path, "id;day;name;value\n2;3/1/2024;wbc;9\n", like=like)


def test_times_with_and_without_a_zone_are_never_subtracted(tmp_path):
    content = "id,day,name,value,start\n1,2024-01-13T08:00+09:00,x,1,2024-01-13 07:00\n"
    with pytest.raises(pc.InputError, match="with and without a time zone"):
        read(tmp_path, content, origin="start")
    with pytest.raises(pc.InputError, match="neither a column nor a time like those"):
        read(tmp_path, content, prediction_time="2024-01-13 07:00")


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for at, row in enumerate(rows):
                sheet.write_row(at, 1, row)
    return path


def test_a_workbook_with_a_title_several_sheets_and_mixed_cells(tmp_path):
    labs = [
        [],
        ["Laboratory export"],
        ["ID", "Day", "Name", "Value"],
        ["007", datetime(2024, 1, 13), "NA", 141.5],
        [],
        ["007", "2024-02-01", "Hämo", "<1200"],
        [8, datetime(2024, 1, 2), "NA", None],
    ]
    patients = [["id", "died"], [8, True], ["007", "no"]]
    path = workbook(tmp_path / "b.xlsx", Notes=[["Read me"]], Patients=patients, Labs=labs)
    cohort = pc.read(path, **ROLES, records=path, outcomes=["died"])
    assert (cells(cohort), cohort.outcomes.rows()) == (CELLS, [("007", 0), ("8", 1)])
    assert pc.read(path, **ROLES, records_sheet="patients", outcomes=["died"]).outcomes.equals(
        cohort.outcomes
    )
    with pytest.raises(pc.InputError, match="sheet 'Labs', column 'Name', row 6"):
        pc.read(path, id="id", time="name", features=["value"])
    workbook(path, North=labs, South=labs)
    with pytest.raises(pc.InputError, match=r"'North', 'South'\. Choose one with sheet"):
        pc.read(path, **ROLES)
    assert cells(pc.read(path, **ROLES, sheet="south")) == CELLS
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(pc.InputError, match="not a whole workbook"):
        pc.read(path, **ROLES)


def test_a_table_in_an_archive_is_read_without_extracting_it(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "labs.zip", "w") as archive:
        archive.writestr("../labs.csv", CLEAN)
        archive.writestr("__MACOSX/._labs.csv", "junk")
    assert cells(pc.read(path, **ROLES)) == CELLS
    assert list(tmp_path.iterdir()) == [path]
    assert not (tmp_path.parent / "labs.csv").exists()


def test_a_file_that_unpacks_to_junk_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_UNCHECKED_BYTES", 10**5)
    with pytest.raises(pc.InputError, match="300 times its size"):
        read(tmp_path, gzip.compress(CLEAN.encode() + b"\n" * 10**7), "data.csv.gz")


def test_compressed_and_parquet_files(tmp_path):
    assert cells(read(tmp_path, gzip.compress(CLEAN.encode()), "data.csv.gz")) == CELLS
    pl.read_csv(
        CLEAN.encode(), schema_overrides={"id": pl.String}, try_parse_dates=True
    ).write_parquet(tmp_path / "[1].parquet")
    assert cells(pc.read(tmp_path / "[1].parquet", **ROLES)) == CELLS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("id,day,name,value\n", "no rows"),
        (CLEAN.replace("id,", "pid,"), "no column 'id'. Did you mean 'pid'"),
        (CLEAN.replace("141.5", "141,5"), "row 2, has more cells"),
        (
            CLEAN.replace("141.5", "141").replace("1200", '"1,200"'),
            "row 3: '1,200' has a decimal or",
        ),
        (SEMICOLONS.replace("1200", "12,5"), "row 3: '12,5' has a decimal or"),
        (CLEAN.replace("NA,\n", "NA,high\n"), "row 4: 'high' is text.*stray_text"),
        (SEMICOLONS.replace("1200", "1,020"), "row 3: '1,020' has a decimal or"),
        (SEMICOLONS.replace("141.5", "141").replace("1200", "1.200"), "row 3: '1.200' has a dec"),
        (CLEAN.replace("NA,\n", "NA,N\n"), "'N' is text"),
        (CLEAN.replace("NA,\n", "NA,++\n"), r"'\+\+' is text"),
        (
            CLEAN.replace("value\n", "value,note\n")
            .replace("5\n", '5,"\n')
            .replace("NA,\n", 'NA,,"\n'),
            "ditto",
        ),
        (with_dates("24-01-13", "24-02-01", "24-01-02"), "start with its year"),
        (CLEAN.replace("141.5", '"141.5'), "quotation mark"),
        (with_dates("2024-01-13 8:00 IST", "2024-02-01", "2024-01-02"), "not a time"),
        (with_dates("2024-01-13 25:00", "2024-02-01", "2024-01-02"), "not a time"),
        (CLEAN.replace("value\n", "value,value\n"), "two columns"),
        (with_dates("03/01/2024", "01/02/2024", "02/01/2024"), "day_first"),
        (with_dates("13/01/2024", "01/14/2024", "02/01/2024"), "another order"),
        (with_dates("2024-01-13", "soon", "2024-01-02"), "row 3: 'soon' is not a time"),
        (with_dates("2024-01-13", "March", "2024-01-02"), "'March' is not a time"),
        (with_dates("2024-01-13T00:00Z", "2024-02-01", "2024-01-02"), "time zone"),
        (bytes(range(256)), "not a text table"),
    ],
)
def test_ambiguous_or_broken_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(pc.InputError, match=message):
        read(tmp_path, content)


def test_another_column_never_turns_a_decimal_point_into_thousands(tmp_path):
    (path := tmp_path / "t.csv").write_text('id,sg,wards\n1,1.020,"1,3"\n2,1.015,2\n')
    assert pc.read(path, id="id", features=["sg"]).to_long()["value"].to_list() == [1.02, 1.015]
    path.write_text("id;sg;wards\n1;1.020;1,3\n2;1.015;2\n")
    with pytest.raises(pc.InputError, match="can't be told for sure"):
        pc.read(path, id="id", features=["sg"])


def test_new_data_is_read_with_what_the_training_data_settled():
    def table(days, labels):
        return pl.DataFrame({"id": 1, "day": days, "x": [1, 2], "y": labels})

    train = pc.read(
        table(["13/01/2024", "14/01/2024"], [0, 1]),
        id="id",
        time="day",
        features="all",
        outcomes=["y"],
    )
    new = pc.read(
        table(["01/01/2024", "01/02/2024"], [0, None]), like=SimpleNamespace(reading_=train.reading)
    )
    assert new.dynamic_outcomes.rows() == [("1", 0, 0), ("1", 31, None)]


def test_day_first_settles_ambiguous_dates(tmp_path):
    content = with_dates("01/01/2024", "01/02/2024", "02/01/2024")
    assert [
        read(tmp_path, content, day_first=order).to_long()["time"][1] for order in (True, False)
    ] == [31, 1]


@given(st.integers(0, len(CLEAN)), st.integers(0, 6), st.text(',;"\n 1.:-/aé\t', max_size=4))
def test_a_mangled_table_reads_or_is_refused(tmp_path_factory, at, cut, typed):
    with contextlib.suppress(pc.InputError):
        cohort = read(tmp_path_factory.mktemp("mangled"), CLEAN[:at] + typed + CLEAN[at + cut :])
        assert np.isfinite(cohort.to_long()["time", "value"].to_numpy()).all()


def test_text_that_looks_like_a_formula_stays_text():
    frame = pl.DataFrame({"=id": ["=1+1", "-7", "@x", None], "risk": [-1.0, 0, 0, 0]})
    assert csv_text(frame).splitlines() == ["'=id,risk", "'=1+1,-1.0", "-7,0.0", "'@x,0.0", ",0.0"]


def test_a_workbook_holds_text_as_text(tmp_path):
    texts = ["=1+1", "{=A1}", "007", "http://example.org"]
    write_table(pl.DataFrame({"=id": texts, "risk": [0.5, None, 1, 2]}), tmp_path / "r.xlsx")
    with zipfile.ZipFile(tmp_path / "r.xlsx") as parts:
        assert not re.search(rb"<f[ >]|hyperlink", parts.read("xl/worksheets/sheet1.xml"))
    assert pl.read_excel(tmp_path / "r.xlsx")["=id"].to_list() == texts


def test_an_interrupted_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    path = tmp_path / "file"
    write_atomically(path, b"old")
    path.chmod(0o600)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", interrupt)
        write_atomically(path, b"new")
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [b"old"]
    write_atomically(path, b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_every_truncation_and_changed_byte_of_a_bundle_is_noticed(tmp_path):
    path = tmp_path / "file"
    bundle.write_bundle(path, "model", {"a": [np.arange(3.0), "text"]})
    whole = path.read_bytes()
    np.testing.assert_array_equal(bundle.read_bundle(path, "model")["a"][0], [0, 1, 2])
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(pc.InputError):
                bundle.read_bundle(path, "model")


def test_a_newer_or_other_file_is_refused(tmp_path, monkeypatch):
    pc.Cohort.from_arrays([np.ones((1, 1))]).save(tmp_path / "cohort")
    with pytest.raises(pc.InputError, match="holds a cohort"):
        pc.load(tmp_path / "cohort")
    with monkeypatch.context() as patch:
        patch.setattr(bundle, "FORMAT_VERSION", bundle.FORMAT_VERSION + 1)
        bundle.write_bundle(tmp_path / "model", "model", {})
    with pytest.raises(pc.InputError, match=r"newer.*Upgrade"):
        pc.load(tmp_path / "model")
