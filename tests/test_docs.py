import re
from dataclasses import fields
from pathlib import Path

import polars as pl
import pytest

import phenocourse as pc
from phenocourse.evaluation.result import TABLES
from phenocourse.evaluation.settings import Scoring
from phenocourse.loading import ESTIMATORS
from phenocourse.reading_options import ReadOptions

ROOT = Path(__file__).resolve().parents[1]


def run_examples(page):
    names = {"pc": pc}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S):
        exec(code, names)
    return names


def test_the_readme_s_example(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train.to_long().select(
        patient="id",
        taken=pl.datetime(2024, 1, 1) + pl.duration(hours=pl.col("time").cast(int)),
        test="feature",
        result="value",
    ).write_csv("labs.csv")
    patients = train.covariates.join(train.outcomes, "id")
    patients.rename({"id": "patient", "death": "died"}).write_csv("patients.csv")
    assert len(run_examples("README.md")["test"]) == 120


def test_the_manual_s_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/multipar.md")["risk"].shape == (300, 2)
    assert run_examples("docs/parafac2.md")["S"].shape == (60, 4)
    assert run_examples("docs/ranks.md")["search"].best == 4
    assert run_examples("docs/evaluation.md")["evaluation"].data == "held out"
    assert run_examples("docs/report.md")["scores"].records == 720
    assert run_examples("docs/sequences.md")["subtypes"].count == 4
    assert len(run_examples("docs/hidden-markov.md")["model"].states_) == 3


def test_the_examples_of_deep_models_and_treatments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("docs/deep-markov.md")["model"].latent_ == 8
    assert run_examples("docs/treatment-effects.md")["effects"].people == 300


def test_the_examples_of_staging_and_horizons(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(run_examples("docs/sustain.md")["stages"]) == 100
    assert run_examples("docs/pseudotime.md")["places"].shape == (100, 3)
    assert run_examples("docs/lasso.md")["predicted"].shape == (180, 5)


def test_the_worked_studies_say_what_they_find(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = run_examples("docs/studies.md")
    planted = pc.simulate.icu(10).recovery(found["risk"].components_, found["risk"].columns_)
    assert min(planted.values()) > 0.9
    assert found["agreement"] > 0.9
    assert (found["stages"].subtypes_, found["error"] < 2) == (2, True)
    assert 0 < len(found["stable"]) < found["lasso"].coef_.any(0).sum() / 2


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in pc.__all__ if f"::: phenocourse.{name}\n" not in page] == []
    assert f"version: {pc.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")


def test_the_example_of_a_time_to_event(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pbcseq.csv").symlink_to(real_data / "cohorts" / "pbcseq.csv")
    assert len(run_examples("docs/time-to-event.md")["cohort"]) == 278
    assert "Cumulative incidence of status=2" in (tmp_path / "pbc.html").read_text("utf-8")


@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_manual_gives_every_option_and_its_default(name):
    pages = {
        "HiddenMarkov": ["hidden-markov", "sequences"],
        "LinearStateSpace": ["sequences"],
        "FusedSparseGroupLasso": ["lasso"],
        "DeepMarkov": ["deep-markov", "sequences"],
    }.get(name, [name.lower()])
    texts = ((ROOT / f"docs/{page}.md").read_text("utf-8") for page in pages)
    tables = "".join(text.split("## Parameters")[1] for text in texts).replace('"', "'")
    lines = (tables if name == "LinearStateSpace" else tables.split("## Linear")[0]).splitlines()
    for declared in fields(getattr(pc, name)):
        (row,) = (
            line.split("|")
            for line in lines
            if re.match(rf"\|[^|]*`{declared.name}`[^|]*\|.*\|.*\|", line)
        )
        assert repr(declared.default) in row[2].replace("`", "").replace(",", "").split()


def test_the_manual_gives_every_scoring_option_and_table():
    page = (ROOT / "docs/evaluation.md").read_text("utf-8")
    assert [n for n in (*(f.name for f in fields(Scoring)), *TABLES) if f"`{n}`" not in page] == []


def test_the_manual_gives_every_reading_option():
    pages = "".join((ROOT / f"docs/{page}.md").read_text("utf-8") for page in ("data", "databases"))
    assert [f.name for f in fields(ReadOptions) if f"`{f.name}`" not in pages] == []
