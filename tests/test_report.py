"""The page, its figures and tables, and what it keeps to itself."""

import os
import re
import shutil
from dataclasses import dataclass, replace
from html import unescape
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, changed
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

import phenocourse as pc
from phenocourse.core.estimator import Estimator
from phenocourse.core.preparation import Preparation
from phenocourse.core.training import FitResult
from phenocourse.evaluation.families import FamilyScores, family_scores
from phenocourse.options import option
from phenocourse.reporting.blocks import Section, Text
from phenocourse.reporting.families import FamilyPages, family_pages
from phenocourse.reporting.privacy import Privacy

ODD, OUTCOME, SITE = "<b>x</b> & $y_$", "_$\\bad{$</svg>死", "=1+1<script>"


@pytest.fixture(scope="module")
def odd():
    """Awkward names, ids that stand out, and a site of three people."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 6, 3)) + rng.normal(size=(900, 1, 3))
    x[..., 1] += x[..., 0]
    sites = np.where(np.arange(900) % 150 == 0, "Dr Rare", rng.choice(["north", SITE], 900))
    cohort = pc.Cohort.from_arrays(
        list(x),
        [ODD, "b", "c"],
        outcomes={OUTCOME: x[:, -1, 0] + rng.normal(0, 1.5, 900) > 1},
        covariates={"age": rng.normal(60, 9, 900)},
        groups={"site": sites},
        ids=[f"MRN{k}" for k in range(900)],
        prediction_time=5,
    )
    train, test = cohort.split(0.5)
    return pc.MultiPar(3).fit(train), train, test


@pytest.fixture(scope="module")
def written(odd, tmp_path_factory):
    (model, train, test), folder = odd, tmp_path_factory.mktemp("report")
    pc.patient_report(model, test, test.ids[0], folder / "one.html")
    return pc.report(model, test, folder / "all.html", train, export=folder / "files"), folder


@pytest.mark.parametrize("name", ["all.html", "one.html"])
def test_in_a_browser_it_is_quiet_offline_and_as_typed(written, name):
    program = os.environ.get("PHENOCOURSE_BROWSER") or shutil.which("chromium")
    if not program:
        pytest.skip("no Chromium on the PATH or in PHENOCOURSE_BROWSER")
    address, requests, complaints = (written[1] / name).as_uri(), [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(
            viewport={"width": 360, "height": 700}
        )
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        page.goto(address, wait_until="networkidle")
        for place in ("td", "svg text"):
            assert any(ODD in text for text in page.locator(place).all_text_contents())
        assert any(OUTCOME in text for text in page.locator("svg text").all_text_contents())
        assert page.locator("b, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert (requests, complaints) == ([address], [])


def test_every_part_is_there_and_no_id_or_rare_name(written, odd):
    report, folder = written
    titles = "Findings Participants Phenotypes Performance Checks Training Provenance TRIPOD+AI"
    assert [section.title for section in report.sections] == titles.split()
    assert odd[0].digest_ in report.html and "Skipped" not in report.html
    for path in folder.rglob("*.*"):
        assert not re.search("MRN|Dr Rare", path.read_text("utf-8")), path
    model, _, test = odd
    assert "Dr Rare" in pc.report(model, test, min_count=0, replicates=100).html
    assert "MRN" in pc.patient_report(model, test, test.ids[0], show_id=True).html


def test_the_export_has_every_figure_and_table(written):
    report, folder = written
    files = {path.name for path in (folder / "files").iterdir()}
    assert files == {f"{name}.svg" for name in report.figures} | {
        f"{name}.csv" for name in report.tables
    }
    words = [
        text
        for path in (folder / "files").glob("*.svg")
        for text in ElementTree.parse(path).getroot().itertext()
    ]
    assert any(ODD in text for text in words)
    assert f"'{SITE}" in (folder / "files" / "subgroups-bad-svg.csv").read_text("utf-8")
    for name, draw in report.figures.items():
        ax = Figure().subplots()
        assert draw(ax=ax) == ([ax] if "trajectories" in name else ax)
    for table in report.tables.values():
        for name in {"people", "events", "records", "people_with_event", "people_without"} & set(
            table.columns
        ):
            assert not table[name].is_between(1, 10).any()


def test_figures_draw_the_evaluation_s_numbers(odd):
    model, _, test = odd
    evaluation = pc.evaluate(model, test, replicates=100)
    ax = pc.plots.calibration(evaluation)
    assert isinstance(ax, Axes)
    assert_close(
        ax.lines[0].get_xydata(),
        evaluation.table("calibration")["predicted", "observed"].to_numpy(),
    )
    x, y = pc.plots.roc(evaluation).lines[1].get_data()
    assert abs(-np.trapezoid(y, x) - evaluation.outcomes[OUTCOME]["auroc"]) < 0.02
    with pytest.raises(pc.InputError, match="--train"):
        pc.plots.baselines(evaluation)


def test_cards_equal_a_query(odd):
    model, train, test = odd
    found, strengths = pc.describe_phenotypes(model, test), model.transform(test)
    training = model.transform(train)
    is_first = ((strengths - training.mean(0)) / training.std(0)).argmax(1) == 0
    term = found.terms.row(0, named=True)
    values = np.array(test.to_arrays())[is_first][..., test.features.index(term["feature"])]
    assert_close(found.sizes["share"][1], is_first.mean())
    assert_close(
        found.outcomes.filter(phenotype=1)["value"],
        test.outcomes[OUTCOME].to_numpy()[is_first].mean(),
    )
    assert_close(term["mean"], values.mean(), 0.02)
    assert_close(
        found.trajectories.filter(phenotype=1, feature=term["feature"])["mean"],
        values.mean(0),
        0.05,
    )


@given(st.lists(st.integers(0, 60), min_size=2, max_size=5))
def test_no_small_count_shows_or_follows_from_the_rest(counts):
    privacy = Privacy(11)
    shown, is_rounded = privacy.parts(counts, counts)
    assert [count is None for count in shown] == [0 < count < 11 for count in counts]
    if is_rounded:
        assert all(count % 10 == 0 and count != 10 for count in filter(None, shown))
    else:
        assert not 0 < sum(counts) - sum(filter(None, shown)) < 11


def test_the_findings_warn_of_what_flatters(odd):
    model, train, test = odd

    def findings(cohort):
        return " ".join(
            b.lead + b.words
            for b in pc.report(model, cohort, repeats=0, replicates=100).sections[0].blocks
            if isinstance(b, Text)
        )

    assert "flatter the model" in findings(train)
    assert "unchecked" in (words := findings(replace(test, details={}))) and "--train" in words
    assert (
        "Under 11 people had the event;" in (words := findings(test[:20]))
        and "Ranking" not in words
    )
    inverted = findings(changed(test, static_outcomes=lambda y: 1 - y))
    assert "no better than chance" in inverted and "run too low" in inverted
    assert "In use" not in inverted and "slope" not in inverted


def test_the_program_in_the_provenance_repeats_the_scores(tmp_path, monkeypatch, train):
    monkeypatch.chdir(tmp_path)
    data = train.to_long()
    cohort = pc.read(
        data,
        records=train.outcomes,
        id="id",
        time="time",
        feature="feature",
        value="value",
        outcomes=["death"],
        prediction_time=20,
    )
    known, test = cohort.split(0.5, random_state=3)
    report = pc.report(pc.MultiPar(4, ridge=5).fit(known), test, replicates=200, repeats=0)
    names = {"DATA": data, "RECORDS": train.outcomes}
    exec(unescape(re.findall("<pre>(.*?)</pre>", report.html, re.S)[-1]), names)
    assert (tmp_path / "report.html").read_text("utf-8") == report.html


def test_a_patient_s_risks_are_the_model_s_at_each_time(model, unseen):
    patient, record = pc.describe_patient(model, unseen, unseen.ids[4]), unseen[4]
    death = patient.over_time.filter(outcome="death")
    assert_close(death.filter(time=9)["prediction"], model.predict(record.until(9))["death"])
    assert_close(
        patient.predictions["prediction"],
        [model.predict(record)[0, 1], model.predict_over_time(record)[-1, 2]],
    )
    with pytest.raises(pc.InputError, match="no record with that id"):
        pc.patient_report(model, unseen, "nobody")


def test_other_models_have_reports_too(model, parafac2, unseen):
    assert "As an alarm" in pc.report(model, unseen, replicates=100).html
    sections = [section.title for section in pc.report(parafac2, unseen).sections]
    assert "Phenotypes" in sections and "Performance" not in sections
    assert "Stands out most" in pc.patient_report(parafac2, unseen, unseen.ids[0]).html


def test_a_new_family_adds_its_sections_to_the_frame(train, unseen):
    @dataclass(eq=False, repr=False)
    class Ages(Estimator):
        random_state: int | None = option(0, "")
        progress: bool | None = option(None, "")
        _state = _restore = None

        def _fit(self, cohort, settings):
            self.preparation_ = Preparation.fit(
                cohort.with_outcomes("death"), 0, False, np.random.default_rng(0)
            )
            self.result_ = FitResult("converged", 1, [], *np.zeros((3, 1)))

        def predict(self, cohort):
            return cohort.covariates.select("id", death=pl.col("age") / 400)

    family_scores.register(Ages, lambda *_: FamilyScores(lines={"own": [{"answer": 42}]}))
    family_pages.register(
        Ages,
        lambda _, c: FamilyPages(
            "Ages", results=[Section("Own", [Text(f"It is {c.evaluation.table('own')[0, 0]}")])]
        ),
    )
    page = pc.report(Ages().fit(train), unseen, train=train, replicates=100).html
    assert "It is 42" in page and "model worse" in page


def test_bad_requests_write_nothing(odd, model, unseen, tmp_path):
    ours, _, test = odd
    for message, options in {
        "end in .html": {"path": tmp_path / "r.pdf"},
        "whole number": {"path": tmp_path / "r.html", "min_count": -1},
        "missing or read-only": {"path": tmp_path / "r.html", "export": tmp_path / "no" / "files"},
        "not of this model": {
            "path": tmp_path / "r.html",
            "evaluation": pc.evaluate(model, unseen, replicates=100),
        },
    }.items():
        with pytest.raises(pc.InputError, match=message):
            pc.report(ours, test, **options)
    assert not list(tmp_path.iterdir())


def test_a_notebook_shows_names_as_text_and_no_id(odd, written):
    model, _, test = odd
    for shown in (model, test):
        assert ODD in unescape(shown._repr_html_())
    for shown in (model, test, pc.MultiPar(), pc.evaluate(model, test, replicates=100), written[0]):
        assert not re.search("<b>x|</svg>|MRN", shown._repr_html_())


def test_hidden_thresholds_are_named_and_perfect_ones_are_not_what_is_left(odd):
    model, _, test = odd
    report = pc.report(model, test, thresholds=[1e-6, 0.3], replicates=100)
    assert "under 11 people: 0.0001%" in report.html
    assert report.tables["thresholds-bad-svg"]["sensitivity"].is_null().to_list() == [True, False]


def test_a_higher_min_count_hides_the_scores_that_stand_on_fewer(odd):
    model, _, test = odd
    report = pc.report(model, test, min_count=200, replicates=100)
    assert "Under 200 people had the event" in report.html and "Had the outcome" not in report.html


def test_an_evaluation_of_other_labels_is_refused(odd):
    model, _, test = odd
    other = pc.evaluate(model, changed(test, static_outcomes=lambda y: 1 - y), replicates=100)
    with pytest.raises(pc.InputError, match="not of this model"):
        pc.report(model, test, evaluation=other)
