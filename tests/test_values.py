"""Units, text results, repeats and vocabularies in plain tables."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest
from helpers import cells, counted

import phenocourse as pc
from phenocourse.cohort import binning, events

LONG = {"id": "id", "time": "t", "feature": "name", "value": "value"}


def long(*rows, **options):
    columns = ["id", "t", "name", "value", "Units"][: len(rows[0])]
    return pc.read(pl.DataFrame(rows, columns, orient="row"), **LONG | options)


def like(cohort):
    return SimpleNamespace(reading_=cohort.reading, schema_=cohort.schema)


def test_one_feature_in_two_units_is_never_pooled():
    cohort = long(
        ("a", 0, "glucose", "90", "mg/dL"),
        ("a", 0, "Glucose", "110", "MG/DL"),
        ("a", 0, "glucose", "5", "mmol/L"),
        ("a", 1, "glucose", "6 mmol/L", None),
        ("a", 0, "hr", "70", "bpm"),
        ("a", 1, "hr", "80", None),
        ("a", 0, "pH", "7.4", None),
    )
    assert [(t, name.lower(), v) for _, t, name, v in cells(cohort)] == [
        (0, "glucose [mg/dl]", 100),
        (0, "glucose [mmol/l]", 5),
        (0, "hr", 70),
        (0, "ph", 7.4),
        (1, "glucose [mmol/l]", 6),
        (1, "hr", 80),
    ]
    assert (counted(cohort, "split by unit"), counted(cohort, "no unit")) == (1, 1)


def test_a_column_of_units_that_may_list_wards_is_asked_about():
    rows = [("a", t, name, 1.5, ward) for name in "xy" for t, ward in enumerate(["MICU", "CCU"])]
    with pytest.raises(pc.InputError, match="value_unit"):
        long(*rows)
    assert long(*rows, value_unit="").features == ["x", "y"]
    assert len(long(*rows, value_unit="units").features) == 4


def test_units_are_matched_between_cohorts_and_with_a_model():
    rng = np.random.default_rng(0)

    def stays(unit, prefix):
        pairs = ("glucose", unit), ("hr", "bpm"), ("na", "mM")
        return long(
            *[
                (f"{prefix}{i}", t, n, rng.random(), u)
                for i in range(9)
                for t in (0, 1)
                for n, u in pairs
            ]
        )

    usual, other = stays("mg/dL", "a"), stays("mmol/L", "b")
    both = pc.Cohort.concat([usual, other])
    assert both.features == ["glucose", "hr", "na", "glucose [mmol/L]"]
    model = pc.Parafac2(1).fit(usual)
    assert model.summary(other)["features in another unit than the model's, not used"] == 1
    np.testing.assert_allclose(
        model.transform(other, allow_shift=True),
        model.transform(other.with_features(["hr", "na"]), allow_shift=True),
    )
    with pytest.raises(pc.InputError, match="is in 'kg', 'lb'"):
        pc.read(pl.DataFrame({"id": [1, 2], "weight": ["70 kg", "150 lb"]}), id="id")


def test_units_are_found_under_other_names_in_new_data_and_in_wide_tables():
    train = long(("a", 0, "glucose", 90, "mg/dL"))
    new = pl.DataFrame(
        {"id": "b", "t": 0, "name": "glucose", "value": [5], "Result Units": "mmol/L"}
    )
    assert pc.read(new, like=like(train)).schema.features[0].unit == "mmol/L"
    wide = pl.DataFrame(
        {"id": [1, 2], "glucose": [90, 5], "hr": 70, "glucose_unit": ["mg/dL", "mmol/L"]}
    )
    with pytest.raises(pc.InputError, match="one unit"):
        pc.read(wide, id="id")
    assert pc.read(wide, id="id", features=["hr"]).features == ["hr"]
    with pytest.raises(pc.InputError, match="may be a share"):
        pc.read(pl.DataFrame({"id": [1, 2], "ef": ["0.45", "50%"]}), id="id")


def test_remarks_alone_or_among_answers_are_blanks():
    cohort = pc.read(
        pl.DataFrame({"id": [1, 2], "k": "haemolysed", "y": ["yes", "?"]}),
        id="id",
        features=["k"],
        outcomes=["y"],
    )
    assert (cells(cohort), cohort.outcomes["y"].to_list()) == ([], [1, None])


def test_text_results():
    rows = [
        ("a", 0, "culture", "Positive"),
        ("b", 0, "culture", "negative"),
        ("b", 1, "culture", "positive"),
        ("b", 2, "culture", "positive"),
        ("a", 0, "smokes", "Y"),
        ("b", 0, "smokes", "no"),
        ("a", 0, "troponin", "<0.01"),
        ("b", 0, "troponin", "pending"),
        ("a", 0, "stage", "3"),
        ("b", 0, "stage", "3b"),
    ]
    cohort = long(*rows, categorical=["stage"])
    assert [line[2:] for line in cells(cohort[0])] == [
        ("culture=positive", 1),
        ("smokes", 1),
        ("stage=3", 1),
        ("troponin", 0.01),
    ]
    assert (counted(cohort, "as a limit"), counted(cohort, "remarks")) == (1, 1)
    assert counted(long(*rows, stray_text="blank"), "other text") == 1
    new = pl.DataFrame([("c", 0, "troponin", "pending")], list(LONG.values()), orient="row")
    assert pc.read(new, like=like(cohort)).schema.features[0].kind == "continuous"


def test_codes_stay_as_typed(tmp_path):
    (path := tmp_path / "t.csv").write_text(
        "id,t,dx,x\n1,0,0389,1\n1.0,0,389,2\n01,0,250.0,3\n01,1,250.00,4\n"
    )
    cohort = pc.read(path, id="id", time="t", feature="dx")
    assert (cohort.ids, cohort.features) == (["1", "1.0", "01"], ["0389", "250.0", "250.00", "389"])
    assert pc.read(path, id="id", time="t").features == ["x"]
    (dx,) = pc.read(path, id="id", time="t", features=["dx"]).schema.features
    assert list(dx.categories) == cohort.features


def test_features_with_no_value_can_be_counted():
    rows = [("a", 0, "hr", 70.0), ("a", 1, "I10", None), ("a", 1, "I10", None)]
    assert cells(long(*rows)) == [("a", 0, "hr", 70)]
    assert cells(long(*rows, count_codes=True)) == [("a", 0, "hr", 70), ("a", 1, "I10", 2)]


def test_repeated_and_unsorted_rows_change_nothing():
    table = pl.DataFrame(
        {"id": list("aabb"), "t": [0.2, 0.5, 3, 1], "x": [1, 2, 3, 4], "y": [5, 5, None, 6]}
    )
    messy = table[[3, 0, 0, 2, 1, 3]]
    for layout, options in (
        (lambda t: t, {}),
        (lambda t: t.unpivot(index=["id", "t"], variable_name="name"), LONG),
    ):
        clean, got = (
            pc.read(layout(t), **{"id": "id", "time": "t", "step": 1} | options)
            for t in (table, messy)
        )
        assert cells(got) == cells(clean)
        assert counted(got, "repeat") > counted(clean, "repeat")
    assert pc.read(table[[0, 0, 3]].drop("t"), id="id").ids == ["a", "b"]


def test_the_vocabulary_keeps_what_most_records_have_and_new_data_gets_the_same():
    rows = [("a", t, "often in one") for t in range(9)] + [
        (id, 0, code) for id in "abc" for code in "xy"
    ]
    table = pl.DataFrame(rows, ["id", "t", "name"], orient="row")
    cohort = pc.read(table, **LONG | {"value": None}, max_features=2)
    assert (cohort.features, cohort.lengths.tolist()) == (["x", "y"], [1, 1, 1])
    assert counted(cohort, "lines of features beyond") == 9
    new = pc.read(table.filter(pl.col("name") != "x"), like=like(cohort))
    assert (new.features, new.is_sparse) == (["x", "y"], True)


@pytest.mark.parametrize(
    ("limit", "options", "message"),
    [
        (None, {"step": "1s"}, "315,532,801 rows; the limit is 100,000. Use a wider step"),
        ((binning, "MAX_CELLS"), {"step": "1y"}, "max_features"),
        ((binning, "MAX_FEATURES"), {}, "names the right column"),
        ((events, "MAX_EVENTS"), {}, "events, which is the limit"),
    ],
)
def test_input_past_a_limit_is_refused_with_the_fix(monkeypatch, limit, options, message):
    if limit:
        monkeypatch.setattr(*limit, 1)
    with pytest.raises(pc.InputError, match=message):
        long(("a", "2010-01-01", "x", 1), ("a", "2020-01-01", "y", 2), **options)


def test_running_out_of_memory_names_the_fix(monkeypatch):
    def exhausted(*_, **__):
        raise MemoryError

    monkeypatch.setattr(binning.Rows, "grid", exhausted)
    with pytest.raises(pc.InputError, match=r"memory.*wider step"):
        long(("a", 0, "x", 1), step=1)


def test_ehrapy_733_a_static_column_is_no_variable():
    cohort = pc.read(
        pl.DataFrame({"pid": ["a"], "sex": ["F"], "hr": [71]}), id="pid", covariates=["sex"]
    )
    assert (cohort.features, cohort.covariates.rows()) == (["hr"], [("a", "F")])


def test_pypots_141_a_flat_table_becomes_a_ragged_tensor():
    table = pl.DataFrame({"id": list("aaabbbbb"), "t": [0, 1, 2, 0, 1, 2, 3, 4], "x": 2.5})
    assert [rows.shape for rows in pc.read(table, id="id", time="t").to_arrays()] == [
        (3, 1),
        (5, 1),
    ]
