import math
from collections import defaultdict
from dataclasses import replace
from datetime import date, datetime
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from helpers import cells
from hypothesis import given
from hypothesis import strategies as st

import phenocourse as pc
from phenocourse import Cohort, InputError
from phenocourse.cohort import gathering
from phenocourse.files import tables

LONG = {"id": "id", "time": "t", "feature": "name", "value": "value"}

events = st.lists(
    st.tuples(
        st.sampled_from("abc"), st.integers(-8, 30), st.sampled_from("xyz"), st.integers(-9, 9)
    ),
    min_size=1,
    max_size=40,
)


def long_table(rows):
    return pl.DataFrame(rows, ["id", "t", "name", "value"], orient="row")


@pytest.fixture
def wide():
    return pl.DataFrame(
        {
            "id": ["b", "b", "a", "a", "a"],
            "t": [2, 0, 0, 1, 5],
            "hr": [80, 70, 60, None, 65],
            "rhythm": ["AF", "sinus", None, "Sinus", "sinus"],
            "sex": ["F", "F", "M", "M", "M"],
            "dose": [1.0, 0, 2, None, 3],
            "died": ["yes", "yes", "no", "no", "no"],
            "vent": [1, 0, 0, 0, None],
        }
    )


@given(events, st.sampled_from([None, 1, 4]), st.integers(1, 50), st.integers(1, 50))
def test_long_table_equals_a_plain_loop(rows, step, batch, run):
    pooled = defaultdict(list)
    for id, t, name, value in set(rows):
        pooled[id, math.ceil(t / step) * step if step else t, name].append((t, value))
    continuous = {name for _, _, name, value in rows if value not in (0, 1)}
    expected = [
        (*key, sum(value for _, value in v) / len(v) if key[2] in continuous else max(v)[1])
        for key, v in pooled.items()
    ]
    with patch.object(tables, "BATCH_LINES", batch), patch.object(gathering, "RUN_EVENTS", run):
        cohort = Cohort.from_long(long_table(rows), **LONG, step=step, missing_codes="none")
    assert cells(cohort) == sorted(expected)
    assert cohort.ids == list(dict.fromkeys(row[0] for row in rows))


@given(events, st.integers(-2, 8))
def test_a_row_holds_nothing_measured_after_its_stamp(rows, bins):
    earlier = [row for row in rows if row[1] <= 4 * bins]
    cut = Cohort.from_long(long_table(rows), **LONG, step=4).until(4 * bins)
    assert cells(cut) == (
        cells(Cohort.from_long(long_table(earlier), **LONG, step=4)) if earlier else []
    )


@given(events)
def test_codes_are_counted_into_a_sparse_matrix(rows):
    cohort = Cohort.from_long(long_table(rows), "id", "t", "name")
    keys = [row[:3] for row in rows]
    assert all(map(sp.issparse, cohort.to_arrays()))
    assert cells(cohort) == sorted((*key, keys.count(key)) for key in set(keys))


@given(events, st.data())
def test_indexing_and_concatenating_keep_every_record_whole(rows, data):
    cohort = Cohort.from_long(long_table(rows), **LONG)
    order = data.draw(st.permutations(range(len(cohort))))
    in_shards = replace(cohort, shards=tuple(cohort[i].shards[0] for i in range(len(cohort))))
    for shuffled in (cohort[order], in_shards[order], Cohort.concat(cohort[i] for i in order)):
        assert shuffled.ids == [cohort.ids[i] for i in order]
        assert cells(shuffled) == cells(cohort)
        assert shuffled.digest() == cohort.digest()


def test_rounding_does_not_push_a_time_into_the_next_bin():
    cohort = Cohort.from_long(long_table([("a", 3 * 0.1, "x", 1.0)]), **LONG, step=0.1)
    assert cells(cohort) == [("a", 0.3, "x", 1)]
    assert cohort.until(0.3).lengths == [1]


@pytest.mark.parametrize(
    "as_frame", [pl.DataFrame.clone, pl.DataFrame.lazy, pl.DataFrame.to_pandas]
)
def test_every_role_of_a_wide_table(wide, as_frame):
    cohort = Cohort.from_wide(
        as_frame(wide),
        "ID",
        "t",
        ["hr", "rhythm"],
        covariates=["sex"],
        treatments=["dose"],
        outcomes=["died", "vent"],
        missing_treatment="carry",
    )
    assert cohort.features == ["hr", "rhythm"]
    assert cohort.outcomes.rows() == [("b", 1), ("a", 0)]
    assert cohort.covariates.rows() == [("b", "F"), ("a", "M")]
    assert cohort.dynamic_outcomes["vent"].to_list() == [0, 1, 0, 0, None]
    assert cohort.treatments["dose"].to_list() == [0, 1, 2, 2, 3]
    assert cohort[0].to_long().rows() == [
        ("b", 0, "hr", 70),
        ("b", 0, "rhythm=sinus", 1),
        ("b", 2, "hr", 80),
        ("b", 2, "rhythm=AF", 1),
    ]


def test_blank_treatments(wide):
    roles = {"features": ["hr"], "treatments": ["dose", "rhythm"]}
    with pytest.raises(InputError, match="missing_treatment"):
        Cohort.from_wide(wide, "id", "t", **roles)
    given = Cohort.from_wide(wide, "id", "t", **roles, missing_treatment="none").treatments
    assert given["dose"].to_list() == [0, 1, 2, 0, 3]
    assert given["rhythm"][2] == "none"


def test_features_must_be_chosen_where_there_are_outcomes(wide):
    with pytest.raises(InputError, match="'hr', 'dose', 'vent'"):
        Cohort.from_wide(wide, "id", "t", outcomes=["died"])
    assert Cohort.from_wide(wide, "id", "t", "all", outcomes=["died", "vent"]).features == [
        "hr",
        "dose",
    ]
    assert (
        Cohort.from_wide(wide.drop("died"), "id", "t").summary()["columns with no role, not used"]
        == 2
    )


def test_a_covariate_never_comes_from_a_later_row():
    table = pl.DataFrame(
        {"id": [1, 1, 2, 2], "t": [0, 1, 0, 1], "x": 1, "age": [None, 50, 60, None]}
    )
    cohort = Cohort.from_wide(table, "id", "t", covariates=["age"])
    assert cohort.covariates["age"].to_list() == [None, 60]
    assert sum(cohort.notes.values()) == 1


def test_records_table_is_joined_by_id_and_mismatches_are_counted(wide):
    records = pd.DataFrame(
        {"id": ["z", "a"], "age": [1, 50], "dead": [True, False], "note": ["x", "y"]}
    )
    cohort = Cohort.from_wide(
        wide, "id", "t", ["hr"], records=records, covariates=["age"], outcomes=["dead"]
    )
    assert cohort.outcomes.rows() == [("b", None), ("a", 0)]
    assert [n for reason, n in cohort.notes.items() if "records table" in reason] == [1, 1]


def test_dates_count_from_the_first_row_or_an_origin():
    table = pl.DataFrame(
        {
            "id": "a",
            "at": [datetime(2024, 1, 2, 6), datetime(2024, 1, 3, 18)],
            "x": [1, 2],
            "admitted": date(2024, 1, 1),
        }
    )

    def times(**options):
        return Cohort.from_wide(table, "id", "at", **options).to_long()["time"].to_list()

    assert times() == [0, 1.5]
    assert times(step="12h") == [0, 36]
    assert times(origin="admitted") == [1.25, 2.75]
    assert times(origin="2024-01-02", time_unit="hours") == [6, 42]
    assert Cohort.from_wide(table, "id", "at").until("24h").lengths == [1]


def test_no_split_separates_a_person():
    table = pl.DataFrame({"id": range(200), "who": [i % 50 for i in range(200)], "x": 1.5})
    cohort = Cohort.from_wide(table, "id", person="who")
    train, test = cohort.split(0.2, random_state=0)
    assert cohort.features == ["x"]
    assert (len(train), len(test)) == (160, 40)
    assert not set(train.persons) & set(test.persons)
    assert set(cohort[::-1].split(0.2, random_state=0)[1].ids) == set(test.ids)


@pytest.mark.parametrize("matrix", [np.array, sp.csr_matrix, sp.coo_array])
def test_arrays_round_trip_through_a_file(matrix, tmp_path):
    slices = [np.array([[1, 0], [0, 2]]), np.empty((0, 2), int), np.array([[3, 0]])]
    cohort = Cohort.from_arrays(
        [matrix(s) for s in slices],
        ["u", "v"],
        [[0, 2.5], [], [1]],
        [[1, 0], [], [2]],
        {"kind": ["x", None, "y"], "now": [[0, 1], [], [np.nan]]},
        covariates={"age": [1, 2, None]},
    )
    cohort.save(tmp_path / "saved")
    back = pc.read(tmp_path / "saved")
    assert back.schema == cohort.schema
    for got, wanted in zip(back.to_arrays(), slices, strict=True):
        np.testing.assert_array_equal(got.toarray() if back.is_sparse else got, wanted)
    assert back.outcomes.rows() == [("0", "x"), ("1", None), ("2", "y")]
    assert back.dynamic_outcomes.rows() == [("0", 0, 0), ("0", 2.5, 1), ("2", 1, None)]
    assert back.treatments["treatment_0"].to_list() == [1, 0, 2]
    assert back.summary()["records with no measurement"] == 1


def test_concat_matches_columns_and_categories_by_name():
    def part(id, **columns):
        table = pl.DataFrame({"id": id, "t": [0, 1], **columns})
        return Cohort.from_wide(
            table, "id", "t", "all", covariates=["site"], outcomes=["y"], dynamic=["y"]
        )

    one, other = (
        part("a", x=[1, 2], site="north", y=[0, 0]),
        part("b", z=[5, 6], X=[3, 4], site="east", y=[0, 1]),
    )
    both = Cohort.concat([one, other])
    np.testing.assert_array_equal(
        np.vstack(both.to_arrays()), [[1, np.nan], [2, np.nan], [3, 5], [4, 6]]
    )
    assert both.covariates["site"].to_list() == ["north", "east"]
    assert both.dynamic_outcomes["y"].to_list() == [0, 0, 0, 1]
    with pytest.raises(InputError, match="more than one cohort"):
        Cohort.concat([one, one])


def test_concat_renumbers_only_arrays_that_have_no_ids():
    slices = [np.ones((1, 1))] * 2
    assert Cohort.concat([Cohort.from_arrays(slices)] * 2).ids == ["0", "1", "2", "3"]
    with pytest.raises(InputError, match="more than one cohort"):
        Cohort.concat(Cohort.from_arrays(slices, ids=ids) for ids in (["a", "b"], ["b", "c"]))


def test_lines_that_are_left_out_open_no_row_and_set_no_origin():
    days = [date(2024, 1, day) for day in (1, 5, 6, 30, 2)]
    table = pl.DataFrame({"id": list("aaaab"), "t": days, "name": list("zxxzz"), "value": 1})
    cohort = Cohort.from_long(table, **LONG, features=["x"], step=1)
    assert cells(cohort) == [("a", 0, "x", 1), ("a", 1, "x", 1)]
    assert cohort.lengths.tolist() == [2, 0]


def test_durations_are_times():
    table = pd.DataFrame({"id": 1, "t": pd.to_timedelta([1, 30], unit="h"), "x": [1, 2]})
    assert Cohort.from_wide(table, "id", "t").to_long()["time"].to_list() == [1, 30]


def test_tables_and_arrays_type_their_columns_alike():
    columns = {
        "flag": ["yes", "No", None],
        "smokes": ["yes", "no", "unknown"],
        "arm": ["1", "1.0", "2"],
    }
    table = Cohort.from_wide(
        pl.DataFrame({"id": [0, 1, 2], "x": 1, **columns}),
        "id",
        covariates=list(columns),
        categorical=["arm"],
    )
    arrays = Cohort.from_arrays([np.ones((1, 1))] * 3, covariates=columns, categorical=["arm"])
    expected = [("0", 1, "yes", "1"), ("1", 0, "no", "1"), ("2", None, "unknown", "2")]
    assert table.covariates.rows() == arrays.covariates.rows() == expected


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"features": ["hrr"]}, "no column 'hrr'. Did you mean 'hr'"),
        ({}, {"outcomes": ["dead"]}, "No column 'dead'.*Did you mean 'died'"),
        ({}, {"outcome": ["died"]}, "no option 'outcome'. Did you mean 'outcomes'"),
        ({}, {"outcomes": ["hr"]}, "one role"),
        ({}, {"categorical": ["sx"]}, "no role"),
        ({}, {"covariates": ["vent"]}, "row 1: '1' differs"),
        ({}, {"step": "1h"}, "time_unit"),
        ({}, {"step": -1}, "above 0"),
        ({}, {"step": "1 fortnight"}, "time unit"),
        ({}, {"step": "1s", "time_unit": "years"}, "wider step"),
        ({}, {"time": None}, "repeated id"),
        (
            {},
            {"records": pl.DataFrame({"id": ["a", "a"], "age": [1, 2]})},
            "row 2: 'a' is a duplicate id",
        ),
        ({}, {"records": pl.DataFrame({"id": ["q"]})}, "no id in common"),
        ({"hr": ["1", "2", "high", "4", "5"]}, {}, "column 'hr', row 3: 'high' is text"),
        ({"hr": ["1", "2", "high", "4", "5"]}, {"features": None}, "'high' is text"),
        ({"hr": [1.0, 2, np.inf, 4, 5]}, {}, "row 3: 'inf' is infinite"),
        ({"t": [1, None, 2, 3, 4]}, {}, "column 't', row 2: a blank"),
        ({"id": ["a", None, "b", "b", "b"]}, {}, "column 'id', row 2: a blank"),
    ],
)
def test_bad_tables_name_the_cause(wide, change, options, message):
    table = wide.with_columns(pl.Series(name, values) for name, values in change.items())
    with pytest.raises(InputError, match=message):
        Cohort.from_wide(table, **{"id": "id", "time": "t", "features": ["hr"]} | options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"slices": []}, "empty"),
        ({"slices": [[[1, 2], [3]]]}, "no matrix"),
        ({"outcomes": {"y": 1}}, "dict of names"),
        ({"covariates": pd.DataFrame({"age": [1]})}, "dict of names"),
        ({"categorical": ["typo"]}, "categorical lists 'typo'"),
        ({"slices": [np.ones((2, 2)), np.ones((2, 3))]}, "Slice 1"),
        ({"slices": [np.array([[np.inf]])]}, "infinite"),
        ({"slices": [np.array([["a"]])]}, "not numeric"),
        ({"features": ["a", "a"]}, "different names"),
        ({"times": [[1, 1]]}, "must rise"),
        ({"outcomes": {"y": [1, 0]}}, "one value for each"),
        ({"outcomes": {"y": [[1, 0, 1]]}}, "slice 0"),
        ({"outcomes": {"feature_0": [1]}}, "both an outcome and an input"),
    ],
)
def test_bad_arrays_name_the_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        Cohort.from_arrays(**{"slices": [np.ones((2, 2))]} | arguments)
