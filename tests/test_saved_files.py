"""Files saved by each released format version, from simulated data, still open and agree."""

from pathlib import Path

import polars as pl
import pytest
from helpers import assert_close
from polars.testing import assert_frame_equal

import phenocourse as pc
from phenocourse.files.bundle import FORMAT_VERSION
from phenocourse.loading import ESTIMATORS

FIXTURES = Path(__file__).parent / "fixtures"


def opened(name):
    """A model, its cohort, and the path of its results."""
    cohort = pc.read(FIXTURES / f"{name.split('-')[0]}.pcc")
    return pc.load(FIXTURES / f"{name}.pcm"), cohort, FIXTURES / f"{name}.csv"


def test_every_version_has_fixtures():
    assert sorted(path.name for path in FIXTURES.iterdir()) == [
        f"v{n + 1}" for n in range(FORMAT_VERSION)
    ]


@pytest.mark.parametrize(
    "name",
    [
        "v1/icu-encoder",
        "v1/icu-alternating",
        "v1/codes-poisson",
        "v2/timed-encoder",
        "v3/censored-encoder",
    ],
)
def test_a_released_model_explains_a_released_cohort_as_it_did(name):
    model, cohort, results = opened(name)
    got = model.explain(cohort)
    expected = pl.read_csv(results, schema=got.schema)
    assert got.drop("contribution").equals(expected.drop("contribution"))
    assert_close(got["contribution"], expected["contribution"], 2e-3)
    assert model.schema_.design == cohort.schema.design
    assert cohort.prediction_times["prediction_time"].has_nulls() == name.startswith("v1")


@pytest.mark.parametrize("name", ["v1/icu-parafac2", "v1/codes-parafac2", "v1/icu-smooth"])
def test_a_released_model_gives_the_strengths_that_it_did(name):
    model, cohort, results = opened(name)
    assert_close(model.transform(cohort), pl.read_csv(results).to_numpy(), 1e-2)


@pytest.mark.parametrize("name", ["visits-hmm", "visits-linear", "visits-deep", "courses-subtypes"])
def test_a_released_sequence_model_gives_the_results_that_it_did(name):
    model, cohort, results = opened(f"v3/{name}")
    found = (
        model.predict(cohort) if "subtypes" in name else model.forecast(cohort[:4], horizons=[2])
    )
    expected = pl.read_csv(results)
    assert_close(found.select(expected.columns), expected, 2e-3)


METHODS = {"parafac2": "trajectories", "hmm": "filter", "linear": "filter", "deep": "filter"}


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("v[45]/*.pcm")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_released_model_of_each_kind_gives_the_results_that_it_did(path):
    model, cohort, results = opened(f"{path.parent.name}/{path.stem}")
    found = getattr(model, METHODS.get(path.stem.split("-")[1], "predict"))(cohort)
    assert_frame_equal(found, pl.read_csv(results, schema=found.schema), rel_tol=1e-2, abs_tol=1e-2)


def test_every_kind_has_a_fixture_and_one_cohort_is_in_shards():
    for version in ("v4", "v5"):
        kinds = {type(pc.load(path)).__name__ for path in FIXTURES.glob(f"{version}/*.pcm")}
        assert kinds == set(ESTIMATORS)
    assert pc.read(FIXTURES / "v4/hours.pcc").is_stored


def test_version_5_keeps_the_study_clock_and_the_input_contract():
    model, cohort, _ = opened("v5/visits-linear")
    assert model.schema_.design.retrospective and model._hazard.has_competing_event
    assert model.schema_.features[0].missing_codes == (999,)
    assert not cohort.entry_times["entry"].has_nulls()
    assert model.inputs()["median"].is_between(19, 21).all()
