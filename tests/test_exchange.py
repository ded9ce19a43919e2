"""MEDS, EHRData and MIMIC-Extract files, read and written."""

import json
import os
import sys
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import meds
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import scipy.sparse as sp
from helpers import assert_close, cells, counted, write_mimic_extract
from sklearn.metrics import roc_auc_score

import phenocourse as pc

# These come from writing the files that the tests read.
pytestmark = pytest.mark.filterwarnings("ignore:serializing objects", "ignore:object name is not")


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py")


@pytest.fixture
def anndata(h5py):
    return pytest.importorskip("anndata")


def day(number, hour=0):
    return datetime(2030, 1, number, hour)


def write_meds(folder, subject="subject_id", numeric=True):
    rows = [
        (1, None, "SEX//F", None, None),
        (1, None, "HEIGHT", 160, None),
        (1, None, "STATUS//DEAD", None, None),
        (1, None, "MRN", None, "12A"),
        (1, datetime(1980, 1, 1), "MEDS_BIRTH", None, None),
        (1, day(1), "LAB//1", 5, None),
        (1, day(2), "LAB//1", 6, None),
        (1, day(2), "RHYTHM", None, "AF"),
        (1, day(2, 1), "LAB//1", 7, None),
        (1, day(9), "DX//I10", None, None),
        (2, None, "SEX//M", None, None),
        (2, day(1), "DX//I10", None, None),
        (2, day(3), "MEDS_DEATH", None, None),
    ]
    schema = {
        subject: pl.Int64,
        "time": pl.Datetime,
        "code": pl.String,
        "numeric_value": pl.Float32,
        "text_value": pl.String,
    }
    events = pl.DataFrame(rows, schema, orient="row").drop([] if numeric else "numeric_value")
    labels = pl.DataFrame(
        {
            subject: [1, 1, 2, 2],
            "prediction_time": [day(2), day(9), day(2), day(4)],
            "boolean_value": [False, True, True, True],
            "float_value": None,
        }
    )
    files = {
        "data/train/0": events[:10],
        "data/held_out/a/0": events[10:],
        "metadata/codes": pl.DataFrame(
            {"code": ["LAB//1", "DX//I10"], "description": ["Lactate", None]}
        ),
        f"metadata/{subject[:-3]}_splits": pl.DataFrame(
            {subject: [1, 2], "split": ["train", "held_out"]}
        ),
        "labels/task/0": labels.clear(),
        "labels/task/1": labels[:1],
        "labels/task/2": labels[1:].drop("float_value"),
    }
    for name, frame in files.items():
        frame.write_parquet(folder / f"{name}.parquet", mkdir=True)
    return folder


@pytest.mark.parametrize("subject", ["subject_id", "patient_id"])
def test_meds_subjects_and_splits(tmp_path, subject):
    cohort = pc.read(write_meds(tmp_path, subject))
    assert cohort.features == ["DX//I10", "Lactate", "RHYTHM"]
    assert sorted(cohort.covariates.rows()) == [("1", 50, 160, "F"), ("2", None, None, "M")]
    assert cells(cohort)[:3] == [
        ("1", 0, "Lactate", 5),
        ("1", 1, "Lactate", 6),
        ("1", 1, "RHYTHM=AF", 1),
    ]
    assert (
        pc.read(tmp_path, split=["held_out"]).ids
        == pc.read(tmp_path, purpose="evaluate").ids
        == ["2"]
    )
    assert pc.read(tmp_path, purpose="fit").ids == ["1"]
    with pytest.raises(pc.InputError, match="no split 'test'"):
        pc.read(tmp_path, split=["test"])


def test_meds_labels_see_events_at_or_before_their_time(tmp_path):
    cohort = pc.read(write_meds(tmp_path), records=tmp_path / "labels" / "task", outcomes=["shock"])
    assert cohort.outcomes.rows() == [
        ("1@2030-01-02T00:00:00", 0),
        ("1@2030-01-09T00:00:00", 1),
        ("2@2030-01-02T00:00:00", 1),
    ]
    assert (cohort.persons, counted(cohort, "no longer at risk")) == (["1", "1", "2"], 1)
    assert [line[1:] for line in cells(cohort[0])] == [
        (-1, "Lactate", 5),
        (0, "Lactate", 6),
        (0, "RHYTHM=AF", 1),
    ]
    recent = pc.read(tmp_path, records=tmp_path / "labels" / "task", lookback="12h")
    assert recent.lengths.tolist() == [1, 1, 0]


def test_a_table_with_the_columns_of_meds_stays_a_table_for_its_model(tmp_path):
    path = write_meds(tmp_path) / "labs.parquet"
    pl.read_parquet(tmp_path / "data/train/0.parquet").drop_nulls("time").write_parquet(path)
    table = pc.read(path, id="subject_id", time="time", feature="code")
    assert pc.read(path).reading["format"] == "meds"
    assert cells(pc.read(path, like=SimpleNamespace(reading_=table.reading))) == cells(table)


def test_meds_0_4_may_have_no_numbers(tmp_path):
    assert ("1", 0, "Lactate", 1) in cells(pc.read(write_meds(tmp_path, numeric=False)))


@pytest.fixture
def mixed():
    table = pl.DataFrame(
        {
            "id": ["007", "007", "b", "b", "c"],
            "who": ["p", "p", "p", "p", "q"],
            "t": [0, 2, 1, 3, 0],
            "=hr/min": [70.5, None, 80, 90, 60],
            "rhythm": ["AF", "sinus", None, "AF", None],
            "sex": ["F", "F", "M", "M", None],
            "dose": [1, 2, 0, 0, 1],
            "vent": [0, 1, 0, None, 1],
            "died": [1, 1, 0, 0, None],
        }
    )
    roles = {
        "covariates": ["sex"],
        "outcomes": ["died", "vent"],
        "treatments": ["dose"],
        "person": "who",
    }
    return pc.read(
        table,
        id="id",
        time="t",
        time_unit="hours",
        features=["=hr/min", "rhythm"],
        prediction_time=2,
        follow_up=9,
        **roles,
    )


def test_an_export_to_meds_keeps_the_standard_and_reads_back(mixed, tmp_path):
    pc.export(mixed, folder := tmp_path / "out")
    meds.DataSchema.validate(data := pq.read_table(folder / "data" / "0.parquet"))
    meds.CodeMetadataSchema.validate(pq.read_table(folder / "metadata" / "codes.parquet"))
    meds.DatasetMetadataSchema.validate(
        json.loads((folder / "metadata" / "dataset.json").read_text())
    )
    for name in ("died", "vent"):
        meds.LabelSchema.validate(pq.read_table(folder / "labels" / f"{name}.parquet"))
    assert pl.from_arrow(data).equals(
        pl.from_arrow(data).sort("subject_id", "time", maintain_order=True)
    )
    back = pc.read(folder, time_unit="hours", features=mixed.features)
    assert (cells(back), back.persons) == (cells(mixed), mixed.persons)
    assert back.covariates.equals(mixed.covariates)
    labelled = pc.read(folder, records=folder / "labels" / "died.parquet", outcomes=["died"])
    assert (labelled.outcomes.rows(), labelled.persons) == (mixed.outcomes.rows()[:2], ["p", "p"])
    with pytest.raises(pc.InputError, match="exists already"):
        pc.export(mixed, folder)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("name", ["meds", "counts.h5ed"])
def test_counts_survive_an_export(tmp_path, name):
    if name.endswith(".h5ed"):
        pytest.importorskip("anndata")
    cohort = pc.Cohort.from_arrays(
        [sp.csr_array([[2, 0], [0, 1]]), sp.csr_array([[0, 3]])], ["a", "b"]
    )
    pc.export(cohort, tmp_path / name)
    back = pc.read(tmp_path / name)
    assert (cells(back), back.is_sparse) == (cells(cohort), True)


def test_an_export_to_ehrdata_has_the_newer_layout_and_reads_back(mixed, tmp_path, h5py, anndata):
    design = replace(mixed.schema.design, horizon=5.0, concurrent=("died",))
    features = tuple(
        replace(v, code=f"c {v.name}", unit="u" * (not v.categories)) for v in mixed.schema.features
    )
    mixed = replace(mixed, schema=replace(mixed.schema, design=design, features=features))
    pc.export(mixed, path := tmp_path / "out.h5ed")
    with h5py.File(path) as file:
        assert (file.attrs["ehrdata-encoding-type"], file.attrs["ehrdata-encoding-version"]) == (
            "ehrdata",
            "0.2.0",
        )
        np.testing.assert_array_equal(file["obsm/_ed_ondisk_X"][1, 0], [np.nan, 80, np.nan, 90])
    back = pc.read(path)
    assert (back.schema, cells(back), back.persons) == (mixed.schema, cells(mixed), mixed.persons)
    for part in ("outcomes", "covariates", "dynamic_outcomes", "treatments", "prediction_times"):
        assert getattr(back, part).equals(getattr(mixed, part))


@pytest.mark.parametrize("place", ["X", "layers/tem_data", "obsm/_ed_ondisk_layers_labs", "sparse"])
def test_both_layouts_of_ehrdata(tmp_path, place, h5py, anndata):
    tensor = np.array([[[1, np.nan], [2, 3]], [[np.nan, np.nan], [np.nan, 4]]])
    with h5py.File(path := tmp_path / "e.h5ad", "w") as file:
        obs = pd.DataFrame(
            {"sex": pd.Categorical(["F", None]), "died": pd.array([True, None])}, ["01", "02"]
        )
        tem = pd.DataFrame(
            {"interval_end_offset": ["0 days 01:00:00", "1 days 00:00:00"]}, ["0", "1"]
        )
        for name, frame in (("obs", obs), ("var", pd.DataFrame(index=["hr", "map"])), ("tem", tem)):
            anndata.io.write_elem(file, name, frame)
        if place == "sparse":
            group, at = file.create_group("obsm/_ed_ondisk_X"), np.nonzero(~np.isnan(tensor))
            group.attrs["binsparse"] = json.dumps({"shape": tensor.shape})
            group.update(
                {f"indices_{axis}": own for axis, own in enumerate(at)}
                | {"values": tensor[at], "fill_value": [np.nan]}
            )
        else:
            parent, _, key = place.rpartition("/")
            anndata.io.write_elem(file.require_group(parent or "/"), key, tensor)
    cohort = pc.read(path, covariates=["sex"], outcomes=["died"])
    assert cells(cohort) == [
        ("01", 1, "hr", 1),
        ("01", 1, "map", 2),
        ("01", 24, "map", 3),
        ("02", 24, "map", 4),
    ]
    assert cohort.outcomes.rows() == [("01", 1), ("02", None)]
    with h5py.File(path, "a") as file:
        file["obs"].attrs["encoding-version"] = "9.0.0"
    with pytest.raises(pc.InputError, match=r"dataframe 9\.0\.0"):
        pc.read(path)


def test_anndata_with_a_line_a_visit(tmp_path, anndata):
    obs = pd.DataFrame({"patient": pd.Categorical(list("aab")), "day": [0, 7, 0]}, list("xyz"))
    anndata.AnnData(sp.csr_matrix([[1.5], [0], [3]]), obs, pd.DataFrame(index=["crp"])).write_h5ad(
        path := tmp_path / "a.h5ad"
    )
    assert pc.read(path).ids == ["x", "y", "z"]
    assert cells(pc.read(path, id="patient", time="day")) == [
        ("a", 0, "crp", 1.5),
        ("a", 7, "crp", 0),
        ("b", 0, "crp", 3),
    ]


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("a.h5ed", "h5py", "ehrdata"), ("a.h5", "tables", "hdf5")]
)
def test_a_missing_extra_or_a_broken_file_is_named(tmp_path, monkeypatch, name, module, extra):
    pytest.importorskip(module)
    (tmp_path / name).write_text("not HDF5")
    with pytest.raises(pc.InputError, match="not a whole HDF5 file"):
        pc.read(tmp_path / name)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(pc.InputError, match=rf"{module}.*pip install '\.\[{extra}\]'"):
        pc.read(tmp_path / name)


@pytest.fixture(scope="module")
def extract(tmp_path_factory):
    return write_mimic_extract(tmp_path_factory.mktemp("extract") / "all_hourly_data.h5", 300)


def test_mimic_extract_equals_a_query(extract):
    cohort = pc.read(extract)
    patients, means = (
        pd.read_hdf(extract, key).reset_index() for key in ("patients", "vitals_labs_mean")
    )
    kept = patients[patients.outtime - patients.intime > pd.Timedelta("30h")]
    assert cohort.outcomes.rows() == [
        (str(id), *rest)
        for id, *rest in kept[["icustay_id", "mort_hosp", "mort_icu", "readmission_30"]].to_numpy()
    ]
    assert cohort.features == ["heart rate", "lactate", "oxygen saturation", "respiratory rate"]
    assert (counted(cohort, "give an outcome away"), cohort.covariates["age"].max()) == (10, 90)
    first = means[means.icustay_id == kept.icustay_id.iloc[0]]
    assert_close(cohort.to_arrays()[0][:, 0], first["heart rate"]["mean"])
    assert cohort.dynamic_outcomes["time"][: len(first)].to_list() == (first.hours_in + 1).tolist()
    deaths = pc.read(extract, outcomes=["mort_hosp"])
    assert (set(deaths.lengths), len(deaths.features)) == ({24}, 14)
    soon = pc.read(extract, outcomes=["hospital_death"], horizon="24h").outcomes["hospital_death"]
    assert soon.to_list() == (kept.deathtime - kept.intime <= pd.Timedelta("48h")).tolist()
    in_unit = pc.read(extract, outcomes=["icu_death"], horizon="24h").outcomes["icu_death"]
    assert in_unit.to_list() == (soon.to_numpy() * kept.mort_icu).tolist()
    for name in ("dnr", "at risk", "hospital_death time", "mort_icu"):
        with pytest.raises(pc.InputError, match="can't be a covariate"):
            pc.read(extract, covariates=[name])


def test_a_pickle_in_a_store_is_never_run(tmp_path):
    class Touching:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = write_mimic_extract(tmp_path / "all_hourly_data.h5", 9)
    with pd.HDFStore(path) as store:
        store.get_node("patients")._v_attrs.extra = Touching()
    with pytest.raises(pc.InputError, match="not safe to open"):
        pc.read(path)
    assert not (tmp_path / "ran").exists()


def test_an_ungrouped_build_has_a_feature_for_each_item(tmp_path):
    path = write_mimic_extract(tmp_path / "all_hourly_data.h5", 9, grouped=False)
    assert pc.read(path).features[0] == "heart rate (200)"


def test_the_paper_s_mimic_extract_study(run, extract):
    scores = json.loads(run(f"study mimic-extract {extract} --rank 3 --out m.pcm --json").out)
    assert (scores["data"], list(scores["outcomes"])) == (
        "held out",
        ["hospital_death", "icu_death", "readmission", "ventilation"],
    )
    assert scores["outcomes"]["ventilation"]["auroc"] > 0.8
    # Deaths show only in the last hours, which the design hides.
    cohort, test = pc.read(extract), pc.paper_study("mimic-extract", extract)[1]
    risks = pc.load("m.pcm").predict(test)["hospital_death"]
    assert roc_auc_score(test.outcomes["hospital_death"], risks) < 0.75
    assert len(run(f"predict m.pcm {extract}").out.splitlines()) == 1 + len(cohort)
    assert (
        len(run(f"predict m.pcm {extract} --result risks-over-time").out.splitlines())
        == 1 + cohort.lengths.sum()
    )
