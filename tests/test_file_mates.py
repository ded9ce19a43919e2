"""Whatever a fitted model says of a record depends on that record alone."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_close
from polars.testing import assert_frame_equal
from test_estimators import CASES

import phenocourse as pc
from phenocourse.core.estimator import Estimator
from phenocourse.evaluation.patient import describe_patient

RECORD_METHODS = {
    "predict": {},
    "predict_over_time": {},
    "transform": {},
    "trajectories": {},
    "explain": {},
    "factors": {},
    "reconstruct": {},
    "log_likelihood": {},
    "filter": {},
    "smooth": {},
    "fill_gaps": {},
    "forecast": {"steps": 2},
    "paths": {},
    "risk_of": {"state": 2, "steps": 2},
    "elbo": {},
    "therapy_lines": {},
    "probabilities": {},
    "z_scores": {},
}


def select_record(result, cohort, id):
    """Return the part of any method's `result` that describes the record `id`."""
    index = cohort.ids.index(id)
    if isinstance(result, tuple):
        return result[0][index] * result[1][index]
    if isinstance(result, np.ndarray):
        return result[index]
    return (result.to_long() if isinstance(result, pc.Cohort) else result).filter(id=id)


def assert_same_result(actual, expected, tolerance):
    if isinstance(expected, pl.DataFrame):
        assert len(expected)
        assert_frame_equal(actual, expected, rel_tol=tolerance, abs_tol=tolerance)
    else:
        assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("fixture", [name for name in CASES if name != "alternating"])
def test_every_result_is_the_same_alone(request, fixture, unseen):
    model, id = request.getfixturevalue(fixture), unseen.ids[7]
    # Parafac2's sweeps magnify the rounding of single precision.
    tolerance = 1e-2 if isinstance(model, pc.Parafac2) else 1e-4
    cohorts = unseen[[30, 7, 31, 32]], unseen[7]
    for name, options in RECORD_METHODS.items():
        if not hasattr(model, name) or (fixture, name) == ("lasso", "predict_over_time"):
            continue
        expected, actual = (
            select_record(getattr(model, name)(cohort, **options), cohort, id) for cohort in cohorts
        )
        assert_same_result(actual, expected, tolerance)


def test_a_subtype_is_the_same_alone(hidden_markov, train, unseen):
    subtypes = pc.subtype(hidden_markov, train[:120], 2)
    assert_frame_equal(subtypes.predict(unseen[7]), subtypes.predict(unseen[:40])[7])


@pytest.mark.parametrize("fixture", ["model", "parafac2"])
def test_the_dominant_phenotype_is_judged_on_the_training_scale(request, fixture, train, unseen):
    model = request.getfixturevalue(fixture)
    training, strengths = model.transform(train), model.transform(unseen)
    scores = (strengths - training.mean(0)) / training.std(0)
    clear = np.flatnonzero(np.diff(np.sort(scores))[:, -1] > 0.2)
    dominant = scores.argmax(1) + 1
    for phenotype in (2, 3):
        members = clear[dominant[clear] == phenotype]
        for cohort in (unseen[members], unseen[members[0]]):
            sizes = pc.describe_phenotypes(model, cohort).sizes
            assert sizes.filter(phenotype=phenotype)["share"].item() == 1
        patient = describe_patient(model, unseen, unseen.ids[members[0]])
        assert patient.phenotypes["phenotype"][0] == phenotype
        expected = (training < strengths[members[0]]).mean(0)
        assert_close(patient.phenotypes.sort("phenotype")["percentile"], expected, 0.03)


@pytest.mark.parametrize("fixture", ["model", "parafac2"])
def test_a_file_without_the_scale_gets_nearly_the_training_one(request, fixture, train):
    model = request.getfixturevalue(fixture)
    content = model.content()
    content["state"].get("profiles", {}).pop("scale", None)
    content["state"].get("model", {}).pop("strength_scale", None)
    scale = Estimator.restored(content, lambda name: getattr(pc, name)).strength_scale_
    strengths = model.transform(train)
    expected = ((strengths - strengths.mean(0)) / strengths.std(0)).argmax(1)
    assert scale.quantiles is None
    assert (scale.find_dominant(strengths) == expected).mean() > 0.9


@pytest.mark.parametrize("fixture", ["parafac2", "sustain"])
def test_a_patient_page_is_the_same_alone(request, fixture, unseen):
    model, id = request.getfixturevalue(fixture), unseen.ids[7]
    alone, among_others = (pc.patient_report(model, c, id) for c in (unseen[7], unseen))
    assert alone.html == among_others.html


def test_a_patient_forecast_page_is_the_same_alone(train):
    cohort = train[:60].with_features(["heart rate"]).with_outcomes([])
    model = pc.LinearStateSpace(1, tolerance=1e-2).fit(cohort)
    shortest = cohort[int(cohort.lengths.argmin())]
    alone, among_others = (pc.patient_report(model, c, shortest.ids[0]) for c in (shortest, cohort))
    assert alone.html == among_others.html


def test_a_lone_patient_may_have_a_category_that_training_lacks():
    table = build_visits().select("id", "hour", "glucose", "rhythm")
    model = pc.Parafac2(1).fit(pc.read(table, id="id", time="hour", categorical=["rhythm"]))
    lone = pl.DataFrame({"id": 99, "hour": np.arange(12.0), "glucose": 100.0, "rhythm": "flutter"})
    alone, among_others = (
        model.transform(pc.read(data, like=model))
        for data in (lone, pl.concat([table, lone], how="vertical_relaxed"))
    )
    assert_close(alone[0], among_others[-1], 1e-2)


def build_visits():
    """Return a wide table in which the first patient alone suggests other types of column."""
    rng = np.random.default_rng(0)
    id, size = np.repeat(np.arange(60), 6), 360
    is_first = id == 0
    return pl.DataFrame(
        {
            "id": id,
            "hour": np.tile([0, 0.4, 0.8, 1.5, 1.9, 3], 60),
            "glucose": rng.normal(120, 20, size).round(),
            "pain": np.where(is_first, np.arange(size) % 2, rng.integers(0, 10, size)),
            "rhythm": np.where(is_first, "1", rng.choice(["1", "paced", "sinus"], size)),
            "lactate": np.where(is_first, np.nan, rng.lognormal(size=size)),
            "sex": np.where(id % 2, "M", "F"),
            "dose": np.where(is_first, 2, rng.integers(0, 4, size)),
            "died": id % 3 == 0,
        },
        nan_to_null=True,
    )


@pytest.mark.parametrize("layout", ["wide", "long"])
def test_a_patient_who_is_read_alone_gets_the_same_results(layout, tmp_path):
    table, features = build_visits(), ["glucose", "pain", "rhythm", "lactate"]
    options = {"features": features}
    if layout == "long":
        table = table.unpivot(features, index=table.drop(features).columns).drop_nulls("value")
        options = {"feature": "variable", "value": "value"}
    table.write_csv(tmp_path / "all.csv")
    roles = {"covariates": ["sex"], "treatments": ["dose"], "missing_treatment": "carry"}
    roles["categorical"] = ["rhythm"]
    cohort = pc.read(tmp_path / "all.csv", id="id", time="hour", step=1, **roles, **options)
    model = pc.LinearStateSpace(1, tolerance=1e-2).fit(cohort)
    expected = model.filter(cohort)
    for id in (0, 1):
        table.filter(id=id).write_csv(tmp_path / "one.csv")
        alone = model.filter(pc.read(tmp_path / "one.csv", like=model))
        assert_same_result(alone, expected.filter(id=str(id)), 1e-6)
