"""No output may replace an input, or become part of one."""

import os
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import phenocourse as pc
from phenocourse.formats.folder import Folder
from phenocourse.formats.overwrite import check_output_file
from phenocourse.formats.table_names import SCHEMA_TABLES, is_read_from_directory


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An OMOP directory whose person table is a symbolic link, and a model of it."""
    monkeypatch.chdir(tmp_path)
    for name in ("omop", "shared"):
        Path(name).mkdir()
    person = {"person_id": range(12), "gender_concept_id": 8507, "year_of_birth": 1950}
    pl.DataFrame(person).write_csv("shared/person.csv")
    Path("omop/person.csv").symlink_to("../shared/person.csv")
    person_id, day, concept = np.indices((12, 3, 2)).reshape(3, -1)
    measurement = {
        "person_id": person_id,
        "measurement_concept_id": concept + 11,
        "measurement_date": [f"2020-01-0{number + 1}" for number in day],
        "value_as_number": np.random.default_rng(0).random(len(day)),
    }
    pl.DataFrame(measurement).write_csv("omop/measurement.csv")
    for name in ("README", "index.html", "notes.csv"):
        Path("omop", name).write_text("a,b\n1,2\n")
    Path("symlink.csv").symlink_to("omop/measurement.csv")
    Path("alias").symlink_to("omop")
    os.link("omop/measurement.csv", "hardlink.csv")
    pc.Parafac2(1).fit(pc.read("omop")).save("m.pcm")
    return tmp_path


def test_commands_refuse_to_alter_an_input(workspace, run):
    expected = read_tree(workspace)
    existing = ["omop/measurement.csv", "omop/README", "omop/notes.csv", "shared/person.csv"]
    links = ["symlink.csv", "hardlink.csv", "alias/measurement.csv"]
    new_tables = ["omop/death.csv", "omop/MEASUREMENT.parquet"]
    commands = [f"predict m.pcm omop --out {out}" for out in existing + links + new_tables]
    commands += [
        f"{command} omop/measurement.csv"
        for command in (
            "fit parafac2 omop --out",
            "fit parafac2 omop --out new.pcm --checkpoint",
            "convert omop --out",
            "convert other.csv --records omop --out",
            "export omop --to ehrdata --out",
            "rank omop --out",
            "study eicu omop --out",
            "forecast m.pcm omop --out",
            "simulate m.pcm --like omop --out",
            "subtype m.pcm omop --save",
            "compare-treatments m.pcm other.csv --plan a=1 --train omop --individual",
        )
    ]
    commands += [
        "predict m.pcm omop --out m.pcm",
        "predict m.pcm omop/measurement.csv --out hardlink.csv",
        "report m.pcm omop --out omop/index.html",
        "report m.pcm omop --export alias",
        "report m.pcm omop --export shared",
        "report m.pcm other.csv --train omop/measurement.csv --export omop",
        "export omop --out omop/meds",
    ]
    for command in commands:
        assert re.search("overwrite|be read as a table", run(command, code=2).err), command
    assert read_tree(workspace) == expected


def test_functions_refuse_to_alter_an_input(workspace):
    cohort, model = pc.read("omop"), pc.load("m.pcm")
    cohort.save("cohort.pcc")
    expected = read_tree(workspace)
    for write in (
        lambda: pc.convert("omop", "omop/README"),
        lambda: pc.export(cohort[:5], "omop/README", "cohort"),
        lambda: pc.export(cohort, "omop/meds"),
        lambda: pc.export(pc.Cohort.open("cohort.pcc"), "cohort.pcc", "ehrdata"),
        lambda: pc.report(model, cohort, "omop/index.html"),
        lambda: pc.report(model, cohort.split()[0], export="omop"),
        lambda: pc.patient_report(model, cohort, "1", export="shared"),
        lambda: cohort.save("omop/measurement.csv"),
        lambda: model.save("symlink.csv"),
        lambda: model.save("cohort.pcc"),
        lambda: pc.convert("omop", "m.pcm", like=model),
    ):
        with pytest.raises(pc.InputError, match="overwrite"):
            write()
    assert read_tree(workspace) == expected


def test_results_may_be_written_beside_the_tables_repeatedly(workspace, run):
    expected = pc.read("omop").digest()
    run("predict m.pcm omop --out omop/strengths.csv")
    for _ in range(2):
        run("fit parafac2 omop --rank 1 --test 0 --out omop/model.pcm")
        run("convert omop --out omop/cohort.pcc")
        run("report omop/model.pcm omop --patient 1 --out omop/report.html --export omop/figures")
    assert pc.read("omop").digest() == expected


def test_any_new_table_would_alter_a_directory_of_one_table(tmp_path):
    (tmp_path / "labs.csv").write_text("id,x\n1,2\n")
    with pytest.raises(pc.InputError, match="be read as a table"):
        check_output_file(tmp_path / "risks.csv", [tmp_path])
    check_output_file(tmp_path / "risks.csv", [tmp_path / "labs.csv"])


@pytest.mark.parametrize(
    ("name", "format"), [("synthea_omop", "omop"), ("mimic4_demo", "mimic"), ("eicu_demo", "eicu")]
)
def test_every_table_that_a_reader_looks_for_is_listed(name, format, real_data, monkeypatch):
    requested, has_table = set(), Folder.has
    monkeypatch.setattr(
        Folder, "has", lambda self, table: requested.add(table) or has_table(self, table)
    )
    pc.read(real_data / name)
    assert requested
    assert requested <= set(SCHEMA_TABLES[format].split())
    assert not is_read_from_directory(real_data / name, Path("risks.csv"))
