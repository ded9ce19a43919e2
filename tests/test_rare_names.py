"""A name that under 3 people have is in no model file and no report."""

from dataclasses import replace

import hypothesis
import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from hypothesis import strategies as st

import phenocourse as pc
from phenocourse.core.rare_features import find_rare_features

pytestmark = pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")

PEOPLE, VISITS = 60, 3
MODELS = {
    "MultiPar": {"rank": 2, "max_epochs": 2},
    "Parafac2": {"rank": 2, "preset": "clinical"},
    "HiddenMarkov": {"states": 2, "starts": 1, "tolerance": 1e-2},
    "LinearStateSpace": {"latent": 1, "tolerance": 1e-2},
    "DeepMarkov": {"latent": 1, "max_epochs": 1, "samples": 10},
    "Sustain": {"subtypes": 1, "thresholds": [1], "starts": 1, "max_iterations": 40},
    "Pseudotime": {"root": ["site=PLANTED_site"], "refits": 0},
    "FusedSparseGroupLasso": {"marker": "a", "times": [1, 2], "halves": 0},
}


def build_table():
    """Return a wide table in which two people, with four records, have every planted name."""
    rng = np.random.default_rng(0)
    id = np.repeat(np.arange(PEOPLE), VISITS)
    is_rare, severity = id < 4, rng.uniform(-1, 3, PEOPLE)[id]
    return pl.DataFrame(
        {"id": id, "person": np.where(is_rare, id // 2, id), "t": np.tile(range(VISITS), PEOPLE)}
        | {name: severity + rng.normal(0, 0.5, len(id)) for name in "abc"}
        | {
            "PLANTED_lab": np.where(is_rare, rng.normal(size=len(id)), np.nan),
            "PLANTED_flag": 1.0 * is_rare,
            "PLANTED_text": [{True: "seen"}.get(flag) for flag in is_rare.tolist()],
            "finding": np.where(is_rare, "PLANTED_finding", "normal"),
            "job": np.where(is_rare, "PLANTED_job", np.where(id % 2, "nurse", "cook")),
            "site": np.where(is_rare, "PLANTED_site", np.where(id % 2, "north", "south")),
        },
        nan_to_null=True,
    )


def read_table(path, layout):
    table = build_table()
    features = table.columns[3:-2]
    options = {"features": features}
    if layout == "long":
        table = table.unpivot(features, index=table.drop(features).columns).drop_nulls("value")
        is_rare = (pl.col("id") < 4) & (pl.col("variable") == "b")
        table = table.filter(pl.col("value") != "0.0").with_columns(
            unit=pl.when(is_rare).then(pl.lit("PLANTED/L")).otherwise(pl.lit("mg/L"))
        )
        options = {
            "feature": "variable",
            "value": "value",
            "value_unit": "unit",
            "max_features": 50,
        }
    table.write_csv(path)
    roles = {"person": "person", "covariates": ["job"], "groups": ["site"]}
    return pc.read(
        path, id="id", time="t", categorical=["finding", "PLANTED_text"], **roles, **options
    )


@pytest.mark.parametrize("name", MODELS)
def test_no_file_or_report_has_a_rare_name(name, tmp_path):
    layout = "long" if list(MODELS).index(name) % 2 else "wide"
    cohort = read_table(tmp_path / "data.csv", layout)
    assert "PLANTED_lab" in cohort.features
    model = getattr(pc, name)(**MODELS[name]).fit(cohort)
    model.save(tmp_path / "model.pcm")
    # DeepMarkov's report has the other sequence models' sections, and is slow to compile.
    if name != "DeepMarkov":
        pc.report(model, cohort, tmp_path / "page.html", export=tmp_path / "export", repeats=0)
    if name == "Parafac2":
        pc.subtype(model, cohort, 1).save(tmp_path / "subtypes.pcm")
    for path in tmp_path.rglob("*.*"):
        assert (b"planted" in path.read_bytes().lower()) == (path.name == "data.csv"), path.name


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_the_training_file_is_recognised_without_its_rare_features(layout, tmp_path):
    pc.Parafac2(2).fit(read_table(tmp_path / "data.csv", layout)).save(tmp_path / "model.pcm")
    assert b"planted" not in (tmp_path / "model.pcm").read_bytes().lower()
    model = pc.load(tmp_path / "model.pcm")
    again = pc.read(tmp_path / "data.csv", like=model)
    assert "PLANTED_lab" not in again.features
    assert pc.evaluate(model, again).data == "training"
    assert not model.is_fitted_to(again[1:])


def test_settings_for_each_feature_keep_their_features(tmp_path):
    cohort = read_table(tmp_path / "data.csv", "wide").with_features(["a", "PLANTED_lab", "b"])
    model = pc.Sustain(**MODELS["Sustain"] | {"thresholds": [[1], [3], [1, 2]]}).fit(cohort)
    assert model.params_["thresholds"] == {"a": [1], "b": [1, 2]}


@hypothesis.given(st.integers(0, 2**32 - 1), st.booleans())
def test_people_are_counted_once_across_records_and_shards(seed, is_sparse):
    rng = np.random.default_rng(seed)
    counts, persons = rng.poisson(0.12, (12, 2, 9)) * 1.0, rng.integers(0, 6, 12)
    slices = [sp.csr_array(rows) if is_sparse else rows for rows in counts]
    cohort = pc.Cohort.from_arrays(slices, list("abcdefghi"))
    shard = replace(cohort.shards[0], persons=persons.astype(str).astype(object))
    cohort = replace(cohort, shards=tuple(map(shard.take, np.split(np.arange(12), 3))))
    expected = [len(set(persons[column.any(0)])) < 3 for column in counts.T]
    assert find_rare_features(cohort).tolist() == expected
