"""Ids, dates and layouts as spreadsheets, R, REDCap and SDTM write them."""

from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from helpers import cells, counted
from hypothesis import given, settings
from hypothesis import strategies as st

import phenocourse as pc
from phenocourse.files import delimited, tables

LONG = {"id": "id", "time": "t", "feature": "name", "value": "x"}
WIDE = {"id": "id", "time": "t", "features": ["x"]}
LAYOUTS = pytest.mark.parametrize("layout", [LONG, WIDE], ids=["long", "wide"])


def make_table(ids, times=0, values=1.5, **columns):
    return pl.DataFrame({"id": ids, "t": times, "name": "x", "x": values, **columns})


def write_text(directory, text):
    (path := directory / "table.csv").write_text(text)
    return path


DAMAGED_IDS = [
    ["1.23457E+15", "1.23458E+15"],
    ["1,23457E+11", "12"],
    ["1E+15", "7"],
    ["1.23457e+06", "1234567"],
    ["1.23e+08", "1.24e+08"],
    ["1.2345678901234568e+17", "5"],
    ["1234567890123450", "1234567890123460"],
    ["123456789012345000", "5"],
    ["12345678901234568.0", "5.0"],
    [str(int(float(id))) for id in (1234567890123456789, 2234567890123456789)],
    [2.0**53, 5.0],
    pl.Series([2.0**24, 5], dtype=pl.Float32),
    ["01-Mar", "100-6"],
    ["Jan-13", "Feb-14"],
    ["2024-01-02 00:00:00", "100-6"],
    [date(2024, 1, 2), date(2024, 1, 3)],
]


@pytest.mark.parametrize("damaged", DAMAGED_IDS)
def test_damaged_ids_and_codes_are_refused_in_every_column(damaged):
    valid = make_table(["a", "b"])
    for table, options, column in [
        (make_table(damaged), LONG, "id"),
        (make_table(damaged), WIDE, "id"),
        (valid, WIDE | {"records": make_table(damaged)}, "id"),
        (make_table(["a", "b"], who=damaged), LONG | {"person": "who"}, "who"),
        (make_table(["a", "b"], code=damaged), LONG | {"feature": "code"}, "code"),
    ]:
        with pytest.raises(pc.InputError, match=rf"column '{column}', row 1.*column as text"):
            pc.read(table, **options)


def test_rounded_ids_in_a_workbook_and_rounded_categories_are_refused(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "book.xlsx") as book:
        sheet = book.add_worksheet()
        for index, row in enumerate([["id", "x"], [1234567890123450, 1], [1234567890123460, 2]]):
            sheet.write_row(index, 0, row)
    with pytest.raises(pc.InputError, match="only zeros after digit 15"):
        pc.read(path, id="id")
    options = {"id": "id", "features": ["x"], "categorical": ["x"]}
    with pytest.raises(pc.InputError, match="lost digits"):
        pc.read(make_table([1, 2], values=["1.08751E+14", "22298006"]), **options)
    assert len(pc.read(make_table([1, 2], values=["1.5E+05", "1E+03"]), **options)) == 2


@pytest.mark.parametrize(
    "ids",
    [
        ["12E3", "1e5", "A+1"],
        ["1234567890123450"],
        ["1234567890123450", "1234567890123451"],
        ["1234567890123456789", "2234567890123456768"],
        ["Mar-01", "Ber-01", "May-02"],
        ["NA", "JB"],
        ["1.1", "1.10", "1.0"],
        ["007", "7"],
    ],
)
def test_unusual_ids_are_kept(ids):
    assert pc.read(make_table(ids), **LONG).ids == ids


@LAYOUTS
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (["12.0", "13.0"], ["12", "13"]),
        (["12,0", "13,0"], [12, 13]),
        (["1e+05", "99999"], [100000, 99999]),
        (["1.2e+07", "12000001"], ["12000000.0", "12000001.0"]),
        (["1.00E+05", "100001"], ["100000", "100001"]),
        ([1234567890123456.0, 5.0], ["1234567890123456", "5"]),
        (["007", "120"], [7, 120]),
    ],
)
def test_ids_in_different_notations_are_joined(layout, first, second):
    for main, other in [(first, second), (second, first)]:
        records = pl.DataFrame({"id": other[::-1], "y": [0, 1]})
        cohort = pc.read(make_table(main), **layout, records=records, outcomes=["y"])
        assert cohort.outcomes["y"].to_list() == [1, 0]
        assert counted(cohort, "leading zeros") == ("007" in first)


def test_ids_that_differ_only_in_leading_zeros_are_not_joined():
    records = pl.DataFrame({"id": ["7"], "y": [1]})
    cohort = pc.read(make_table(["007", "7"]), **WIDE, records=records, outcomes=["y"])
    assert cohort.outcomes["y"].to_list() == [None, 1]


def test_missing_ids_are_not_one_person():
    with pytest.raises(pc.InputError, match=r"'who', row 2.*missing id"):
        pc.read(make_table([1, 2, 3], who=["5", "NA", "NA"]), **WIDE, person="who")


def test_codes_in_float_notation_match_integer_codes():
    parts = [
        make_table([id] * 2, code=codes) for id, codes in [(1, [50, 51]), (2, ["50.0", "51.0"])]
    ]
    cohort = pc.Cohort.concat(pc.read(part, **LONG | {"feature": "code"}) for part in parts)
    assert cohort.features == ["50", "51"]


READ_CODES = [
    "246A.",
    "246a.",
    "XaJ0i",
    "XaJ0I",
    "C10E.",
    "C10e.",
    "G30y0",
    "G30Y0",
    "bxdA.",
    "bxda.",
]


def test_read_codes_are_case_sensitive():
    table = make_table([1] * 10, range(10), code=READ_CODES)
    options = {"id": "id", "time": "t", "feature": "code"}
    assert sorted(pc.read(table, **options).features) == sorted(READ_CODES)
    assert cells(pc.read(table, **options, features=["246a."])) == [("1", 1, "246a.", 1)]
    (variable,) = pc.read(table, id="id", time="t", features=["code"]).schema.features
    assert sorted(variable.categories) == sorted(READ_CODES)
    other = pc.read(table[1::2].with_columns(id=2), **options)
    combined = pc.Cohort.concat([pc.read(table[::2], **options), other])
    assert cells(combined[1]) == cells(other)


@pytest.mark.parametrize(
    "name", ["Glucose", "E11.9", "E1165", "T401X", "C09AA", "HbA1c", "O2Sat", "Temp.", "100MG"]
)
def test_other_names_and_codes_are_case_insensitive(name):
    table = make_table([1, 2, 3], code=[name, name.lower(), name.upper()])
    assert len(pc.read(table, id="id", time="t", feature="code").features) == 1


JUNE = ["2021-06", "2021-06-UN", "UNK-JUN-2021", "UNJUN2021", "Jun 2021", "June 2021", "06/2021"]
JUNE += ["2021-06-00", "2021-06-99", "UN/06/2021", "99/06/2021", "2021/6", "2021-06--"]
JUNE += ["2021-06-03/2021-06-30"]
YEAR = ["2021", "2021---15", "2021-UN-UN", "UN-UNK-2021", "05-UNK-2021", "2021-00-00", "99/99/2021"]


@LAYOUTS
@pytest.mark.parametrize(
    ("partial", "end"), [*((text, 42) for text in JUNE), *((text, 226) for text in YEAR)]
)
def test_a_partial_date_is_seen_only_after_its_period(layout, partial, end):
    table = make_table([1, 1], [partial, "2021-05-20"], [7.5, 1.5])
    options = layout | {"origin": "2021-05-20"}
    for prediction_time, expected in [(end - 0.5, []), (end, [("1", end, "x", 7.5)])]:
        cohort = pc.read(table, **options, prediction_time=prediction_time)
        assert cells(cohort) == [("1", 0, "x", 1.5), *expected]
        assert counted(cohort, "partial date") == 1


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 700), st.sampled_from([4, 7, 10, 16])), min_size=1),
    st.integers(1, 700),
)
def test_no_value_from_after_the_prediction_time_is_seen(events, limit):
    start = datetime(2020, 1, 1)
    times = [(start + timedelta(day, hours=9)).isoformat()[:length] for day, length in events]
    table = make_table(1, ["2020-01-01", *times], [0.5, *(day + 0.5 for day, _ in events)])
    cohort = pc.read(table, **LONG, origin="2020-01-01", prediction_time=limit + 0.25)
    assert cohort.to_long()["value"].max() < limit


def test_compact_dates_may_be_partial():
    table = make_table(1, [20210520, 20210600, 202107, 99999999], [1.5, 2.5, 3.5, 4.5])
    assert pc.read(table, **WIDE).to_long()["time"].to_list() == [0, 42, 73]


PLACEHOLDERS = ["1900-01-01", "1899-12-30", "9999-12-31", "0000-00-00", "0001-01-01", "01JAN1960"]
PLACEHOLDERS += ["1970-01-01", "2099-12-31", "1900-01-00", "31/12/9999", "01/01/1900", "--06-15"]


@LAYOUTS
@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_a_placeholder_is_never_a_time(layout, placeholder):
    table = make_table([1, 1, 1, 2], [placeholder, "2021-05-20", "2021-05-22", placeholder])
    cohort = pc.read(table, **layout)
    assert cells(cohort) == [("1", 0, "x", 1.5), ("1", 2, "x", 1.5)]
    assert (cohort.ids, counted(cohort, "placeholder")) == (["1", "2"], 2)

    table = make_table([1, 2], "2021-05-20", day=["2021-05-30", placeholder], died=1)
    with pytest.raises(pc.InputError, match="origin 'day'"):
        pc.read(table, **layout, origin="day")
    assert pc.read(table, **layout, prediction_time="day").ids == ["1"]
    cohort = pc.read(table, **layout, prediction_time=0, follow_up="day", event="died")
    np.testing.assert_array_equal(cohort.shards[0].follow_up, [10, np.nan])
    assert counted(cohort, "placeholder") == 1


@LAYOUTS
def test_open_follow_up_is_censored_at_the_latest_date_in_the_data(layout):
    ends = ["2021-05-30", "9999-12-31", "1900-01-01", "2021-07-19", "9999-12-31"]
    table = make_table(range(5), "2021-05-20", end=ends, died=[1, 0, 0, 0, 1])
    cohort = pc.read(table, **layout, prediction_time=0, follow_up="end", event="died")
    np.testing.assert_array_equal(cohort.shards[0].follow_up, [10, 60, np.nan, 60, np.nan])
    assert counted(cohort, "open end") == 1


def test_placeholders_in_typed_and_serial_dates():
    for times in (
        [date(1900, 1, 1), date(2021, 5, 20), date(2021, 5, 22)],
        [0, 44336, 44338],
        [2958465, 44336, 44338],
    ):
        assert pc.read(make_table(1, times), **WIDE).to_long()["time"].to_list() == [0, 2]


def test_a_real_date_that_is_sometimes_a_placeholder_is_kept():
    table = make_table([1, 2], "2020-01-01", born=["1970-01-01", "1981-03-02"])
    assert pc.read(table, **WIDE, origin="born").to_long()["time"][0] == 18262


def test_a_partial_prediction_date_is_the_start_of_its_period():
    table = make_table(1, ["2021-05-20", "2021-06-10"], [1.5, 2.5], at="2021-06")
    cohort = pc.read(table, **WIDE, prediction_time="at")
    assert cells(cohort) == [("1", 0, "x", 1.5)]
    assert counted(cohort, "start of their period") == 2


def test_years_are_not_taken_for_days_of_follow_up():
    table = make_table(range(6), "2015-05-20", last=range(2016, 2022), died=1)
    with pytest.raises(pc.InputError, match="may be a year"):
        pc.read(table, **WIDE, prediction_time=0, follow_up="last", event="died")


@pytest.mark.parametrize(
    "labels", [["bl", "m06"], ["Screening", "Week 12"], ["baseline_arm_1", "visit_2_arm_1"]]
)
def test_visit_labels_are_refused_with_the_fix(labels):
    with pytest.raises(pc.InputError, match=r"is a label.*column of dates or numbers"):
        pc.read(make_table(1, labels), **WIDE)


def test_a_month_with_two_digits_is_ambiguous():
    with pytest.raises(pc.InputError, match="four-digit year"):
        pc.read(make_table(1, ["Jan-21", "Mar-21"]), **WIDE)


REDCAP = """id,redcap_repeat_instrument,redcap_repeat_instance,age,arm,died,t,name,x,labs_complete
1,,,51,1,1,,,,
1,labs,1,,,,2023-01-15,x,13.5,2
1,labs,2,,,,2023-01-18,x,14.5,2
2,,,52,0,0,,,,
2,labs,1,,,,2023-02-15,x,12.5,2
3,,,53,0,0,,,,
"""


@pytest.mark.parametrize("layout", [LONG, WIDE, WIDE | {"features": "all"}])
def test_undated_rows_give_the_values_of_a_record(tmp_path, layout):
    options = layout | {"covariates": ["age"], "treatments": ["arm"], "outcomes": ["died"]}
    options |= {"prediction_time": 5, "follow_up": 30}
    path = write_text(tmp_path, REDCAP)
    for cohort in (pc.read(path, **options), pc.convert(path, tmp_path / "c.pcc", **options)):
        assert cells(cohort) == [("1", 0, "x", 13.5), ("1", 3, "x", 14.5), ("2", 0, "x", 12.5)]
        assert cohort.covariates["age"].to_list() == [51, 52, 53]
        assert cohort.outcomes["died"].to_list() == [1, 0, 0]
        assert cohort.treatments["arm"].to_list() == [1, 1, 0]
        assert counted(cohort, "no time or no feature") == 3
    with pytest.raises(pc.InputError, match="column 't', row 4: a blank is no time"):
        pc.read(write_text(tmp_path, REDCAP.replace("2023-01-18", "")), **options)


@LAYOUTS
def test_a_covariate_with_an_unknown_date_is_not_seen(layout):
    table = make_table(1, ["2021-05-20", "1900-01-01"], stage=[None, 4])
    cohort = pc.read(table, **layout, covariates=["stage"], prediction_time=1)
    assert cohort.covariates["stage"].to_list() == [None]


@LAYOUTS
def test_repeating_instruments_get_the_date_of_their_event(layout, monkeypatch):
    monkeypatch.setattr(tables, "BATCH_LINES", 3)
    table = make_table(
        1,
        ["2023-01-15", None, "2023-01-25", None],
        [None, 1.5, None, 2.5],
        redcap_event_name=["v1", "v1", "v2", "v2"],
        redcap_repeat_instrument=[None, "labs"] * 2,
    )
    assert cells(pc.read(table, **layout)) == [("1", 0, "x", 1.5), ("1", 10, "x", 2.5)]
    with pytest.raises(pc.InputError, match="is no time"):
        pc.read(table.with_columns(lab_date=pl.lit("2023-03-01")), **layout)


def test_a_real_redcap_export(real_data):
    path = real_data / "exports/redcap/longitudinal-with-repeating-instrument/data.csv"
    cohort = pc.read(
        path, id="record_id", time="visit_date", feature="lab", value="conc", covariates=["county"]
    )
    expected = pd.read_csv(path).dropna(subset=["lab", "conc"])
    assert sorted(cohort.to_long()["value"]) == sorted(expected["conc"])
    assert cohort.covariates["county"][0] == "Adair"


def test_an_sdtm_table(tmp_path):
    path = write_text(
        tmp_path,
        "USUBJID,LBTESTCD,LBORRES,LBORRESU,LBSTRESN,LBSTRESU,LBDTC,LBDY\n"
        "01,GLUC,90,mg/dL,5.0,mmol/L,2021-05-20T00:00,1\n"
        "01,GLUC,5.5,mmol/L,5.5,mmol/L,2021-05-22T-:15,3\n"
        "01,GLUC,108,mg/dL,6.0,mmol/L,2021-06,\n",
    )
    options = {"id": "USUBJID", "feature": "LBTESTCD"}
    standard = pc.read(path, **options, time="LBDTC", value="LBSTRESN")
    assert cells(standard) == [("01", t, "GLUC", x) for t, x in [(0, 5), (2, 5.5), (42, 6)]]
    assert standard.schema.features[0].unit == "mmol/L"
    original = pc.read(path, **options, time="LBDY", value="LBORRES")
    assert cells(original) == [("01", 1, "GLUC [mg/dL]", 90), ("01", 3, "GLUC [mmol/L]", 5.5)]
    assert counted(original, "unknown date") == 1


@pytest.mark.parametrize(
    "text",
    [
        '"","id","t","x","y"\n"1",1e+05,0,1.5,TRUE\n"2",1e+05,1,NA,TRUE\n"3",7,0,2.5,FALSE\n',
        '"";"id";"t";"x";"y"\n"1";1e+05;0;1,5;TRUE\n"2";1e+05;1;NA;TRUE\n"3";7;0;2,5;FALSE\n',
        '"id" "t" "x" "y"\n"1" 1e+05 0 1.5 TRUE\n"2" 1e+05 1 NA TRUE\n"3" 7 0 2.5 FALSE\n',
        '"id","t","x","y"\n"1",1e+05,0,1.5,TRUE\n"2",1e+05,1,NA,TRUE\n"3",7,0,2.5,FALSE\n',
        "id\tt\tx\ty\n1\t1e+05\t0\t1.5\tTRUE\n2\t1e+05\t1\tNA\tTRUE\n3\t7\t0\t2.5\tFALSE\n",
        "id t x y\n1e+05 0 1.5 TRUE\n1e+05 1 NA TRUE\n7 0 2.5 FALSE\n",
    ],
)
def test_tables_written_by_r(tmp_path, text):
    cohort = pc.read(write_text(tmp_path, text), id="id", time="t", features="all", outcomes=["y"])
    assert cells(cohort) == [("100000", 0, "x", 1.5), ("7", 0, "x", 2.5)]
    assert cohort.outcomes["y"].to_list() == [1, 0]


def test_a_decimal_comma_in_every_row_is_no_row_name(tmp_path):
    with pytest.raises(pc.InputError, match="more cells"):
        pc.read(write_text(tmp_path, "id,x\n1,1,5\n2,2,5\n3,3,5\n"), id="id")


@pytest.mark.parametrize("block_bytes", [16, 2**24])
def test_a_truncated_file_is_refused(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", block_bytes)
    text = "id,t,x,y\n" + "11,0,125.5,80\n" * 3 + "12,1,125.5,80"
    for cut in range(3, 13):
        with pytest.raises(pc.InputError, match="truncated"):
            pc.read(write_text(tmp_path, text[:-cut]), **WIDE)
    assert pc.read(write_text(tmp_path, text), **WIDE).ids == ["11", "12"]


def test_a_footer_with_no_line_end_is_skipped(tmp_path):
    text = "id,t,x,y\n11,0,125.5,80\n12,1,125.5,80"
    for ending in ("\nTotal,1", "\nTotal,1,251,160", "\nExported on Monday", "\n```", "\nEND\n"):
        assert pc.read(write_text(tmp_path, text + ending), **WIDE).ids == ["11", "12"]


def test_a_table_that_fills_a_sheet_is_reported(tmp_path, monkeypatch, caplog):
    path = write_text(tmp_path, "id,x\n1,1.5\n2,2.5\n")
    assert not counted(pc.read(path, id="id"), "Excel")
    monkeypatch.setattr(tables, "_SHEET_ROWS", 3)
    monkeypatch.setattr(tables, "_SHEET_COLUMNS", 2)
    assert counted(pc.read(path, id="id"), "Excel") == 2
    assert "exactly 3 rows" in caplog.text


def test_a_header_longer_than_the_first_block_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 64)
    names = [f"gene_{index}" for index in range(40)]
    text = "\n".join([",".join(["id", *names]), *(f"{id}" + ",1.5" * 40 for id in range(3))])
    assert pc.read(write_text(tmp_path, text), id="id").features == names
