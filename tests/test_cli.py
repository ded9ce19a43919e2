import io
import json
import subprocess
import sys
from dataclasses import fields

import polars as pl
import pytest
from helpers import assert_close

import phenocourse as pc
from phenocourse.reading_options import ReadOptions

READING = (
    "--id id --time time --features all --covariate age,sex --outcome death --prediction-time end"
)


@pytest.fixture
def files(train, unseen, tmp_path):
    for name, cohort in (("train", train), ("new", unseen)):
        table = (
            cohort.to_long()
            .pivot("feature", index=["id", "time"], sort_columns=True)
            .join(cohort.covariates, "id", maintain_order="left")
        )
        table.rename({"CRP": "[b]CRP"}).write_csv(tmp_path / f"{name}.csv")
        cohort.outcomes.write_csv(tmp_path / f"{name}-outcomes.csv")


def test_demo(run, tmp_path):
    printed = run("demo --records 900").out
    assert all(
        word in printed for word in ("creatinine", "AUROC", "none of them seen", "hidden entries")
    )
    assert "gradient boosting" in (tmp_path / "demo-report.html").read_text("utf-8")


def test_fit_predict_and_evaluate_agree_with_python(run, files, tmp_path):
    fitted = run(
        f"fit multipar train.csv --records train-outcomes.csv {READING} --rank 6 --task-weights "
        "death=2 --out m.pcm"
    )
    assert "[b]CRP high" in fitted.out
    assert all(words in fitted.out for words in ("[held out]", "5-fold", "fitted to everyone"))
    assert "Read 600 records" in fitted.err
    model = pc.load("m.pcm")
    assert (model.rank, model.task_weights) == (6, {"death": 2})
    cohort = pc.read("new.csv", records="new-outcomes.csv", like=model)

    run("predict m.pcm new.csv --out risk.csv")
    assert_close(pl.read_csv("risk.csv")["death"], model.predict(cohort)["death"])
    assert (
        json.loads(run("evaluate m.pcm new.csv --records new-outcomes.csv --json").out)
        == pc.evaluate(model, cohort).to_dict()
    )
    assert "training data" in run("evaluate m.pcm train.csv --records train-outcomes.csv").out
    assert "--records" in run("evaluate m.pcm new.csv", 2).err
    assert len(pl.read_csv(io.StringIO(run("phenotypes m.pcm --top 1").out))) == 6
    assert "contribution" in run("predict m.pcm new.csv --result explanations").out

    pl.read_csv("new.csv").drop("lactate").with_columns(extra=1).write_csv("other.csv")
    assert "'lactate' is absent" in run("predict m.pcm other.csv", 2).err
    allowed = run("predict m.pcm other.csv --allow-shift")
    assert "1  features of the model that the data lacks" in allowed.err

    saved = (tmp_path / "m.pcm").read_bytes()
    assert (
        "diverged"
        in run(
            f"fit multipar train.csv --records train-outcomes.csv {READING} --rank 6 "
            "--learning-rate 1e6 --out m.pcm",
            1,
        ).err
    )
    assert (tmp_path / "m.pcm").read_bytes() == saved


def test_reports_and_splits_from_the_command_line(run, files, tmp_path):
    outcomes = pl.read_csv("train-outcomes.csv")
    outcomes.with_columns(site=pl.col("id") % 3).write_csv("train-outcomes.csv")
    train = "train.csv --records train-outcomes.csv"
    fitted = run(
        f"fit multipar {train} {READING} --group site --rank 6 --split-by site --test 2 "
        "--no-baselines --out m.pcm"
    )
    assert "200 records [held out]" in fitted.out and "1 of the 3 values of site" in fitted.out
    assert pc.load("m.pcm").summary_["records"] == 600
    new = f"m.pcm {tmp_path / 'new.csv'} --records new-outcomes.csv"
    assert "--train-records" in run(f"report {new} --train train.csv", 2).err
    assert "own training data" in run(f"report {new} --folds 2", 2).err
    run(
        f"report {new} --train train.csv --train-records train-outcomes.csv --repeats 0 --export ex"
    )
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "phenocourse report m.pcm new.csv" in page and str(tmp_path) not in page
    assert set(pl.read_csv("ex/baselines-death.csv")["data"]) == {"held out"}
    run("report m.pcm new.csv --patient 777 --show-id --out one.html")
    assert "Record 777" in (tmp_path / "one.html").read_text("utf-8")
    folds = json.loads(
        run(f"evaluate m.pcm {train} --folds 3 --split-by site --no-baselines --json").out
    )
    assert sorted(line["fold"] for line in folds["tables"]["folds"]) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit multipar absent.csv --out m", "does not exist"),
        ("fit multipar train.csv --out m", "--id"),
        ("fit multipar train.csv --id idd --out m", "Did you mean 'id'"),
        ("fit multipar train.csv --rank 0 --out m", "at least 1"),
        ("fit multipar train.csv --out no/m", "folder is missing"),
        ("fit multipar train.csv --out train.csv", "overwrite"),
        ("fit multipar train.csv --test 20 --out m", "a share"),
        ("fit multipar train.csv --folds 5 --latest x --out m", "in turn"),
        ("fit multipar train.csv --threshold 5 --out m", "between 0 and 1"),
        ("fit multipar train.csv --report r.pdf --out m", "end in .html"),
        ("report m train.csv --export .", "a directory of its own"),
        ("report m train.csv --show-id", "needs --patient"),
        ("predict train.csv new.csv", "not a phenocourse model"),
    ],
)
def test_bad_input_exits_with_2_and_one_line(run, files, command, message):
    printed = run(command, 2)
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)


@pytest.mark.parametrize("name", ["MultiPar", "Parafac2"])
def test_every_python_option_has_a_flag(run, name):
    text = run(f"fit {name.lower()} --help").out
    for declared in fields(getattr(pc, name)) + fields(ReadOptions):
        assert f"--{declared.metadata['flag'] or declared.name} ".replace("_", "-") in text


def test_help_loads_no_numerical_library():
    code = (
        "import sys, phenocourse.cli.commands; print({'jax', 'numpy', 'polars'} & set(sys.modules))"
    )
    assert (
        subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, check=True
        ).stdout
        == "set()\n"
    )


def test_parafac2_and_the_rank_command(run, tmp_path):
    cohort = pc.simulate.tensor(40, 8, 2, missing=0.1).cohort
    cohort.to_long().write_csv("x.csv")
    reading = "x.csv --id id --time time --feature feature --value value"
    assert "Chosen rank: 2" in run(f"fit parafac2 {reading} --rank auto --robust --out m.pcm").out
    model = pc.load("m.pcm")
    assert (model.rank_, model.robust) == (2, True)

    def result(name):
        return pl.read_csv(io.StringIO(run(f"predict m.pcm x.csv --result {name}").out))

    read = pc.read("x.csv", like=model)
    assert_close(result("strengths").drop("id").to_numpy(), model.transform(read))
    assert_close(result("reconstruction")["value"], model.reconstruct(read).to_long()["value"])
    assert "no outcomes" in run("predict m.pcm x.csv --result risks", 2).err
    assert "record means" in run("evaluate m.pcm x.csv").out

    printed = run(f"rank {reading} --ranks 1-3 --out ranks.csv --plot ranks.png").out
    assert "Chosen rank: 2" in printed and "Stability of each" in printed
    assert pl.read_csv("ranks.csv")["chosen"].to_list() == [False, True, False]
    assert (tmp_path / "ranks.png").read_bytes().startswith(b"\x89PNG")
    for flags, message in (
        ("--ranks 3-1", "look like"),
        ("--plot a.txt", "must end"),
        ("--anchor 1", "no option"),
    ):
        assert message in run(f"rank {reading} {flags}", 2).err
