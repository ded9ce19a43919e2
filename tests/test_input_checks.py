"""Every model checks new data against the inputs that it was fitted to."""

import inspect
from annotationlib import Format
from dataclasses import replace
from pathlib import Path

import hypothesis
import numpy as np
import polars as pl
import pytest
from helpers import assert_close, changed
from hypothesis import strategies as st
from test_docs import run_examples
from test_estimators import CASES

import phenocourse as pc
from phenocourse.core.input_contract import InputContract
from phenocourse.loading import ESTIMATORS

FIXTURES = Path(__file__).parent / "fixtures"


def rescale(cohort, name, factor):
    return changed(
        cohort, features=lambda x: x * np.where(np.array(cohort.features) == name, factor, 1)
    )


def rename(cohort, old, new):
    features = tuple(replace(v, name=new) if v.name == old else v for v in cohort.schema.features)
    return replace(cohort, schema=replace(cohort.schema, features=features))


def apply_model(model, cohort, **options):
    name = next(name for name in ("predict", "trajectories") if hasattr(model, name))
    return getattr(model, name)(cohort, **options)


def find_most_important(model):
    return model.inputs().filter(role="feature").sort("importance")["input"][-1]


@pytest.fixture(params=[name for name in CASES if name != "alternating"])
def fitted(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_every_method_that_applies_a_model_is_checked(name):
    # These fit, count or read labels, and give no result of the model.
    exempt = {"fit", "summary", "stability", "targets", "examples", "standardise_inputs"}
    exempt |= {"has_labels_of", "is_fitted_to"}
    for method_name, method in inspect.getmembers(getattr(pc, name), inspect.isfunction):
        parameters = inspect.signature(method, annotation_format=Format.STRING).parameters
        if "cohort" in parameters and method_name not in exempt and method_name[0] != "_":
            assert "allow_shift" in parameters, method_name
            assert method.__code__.co_name == "apply_checked", method_name


def test_the_contract_describes_the_training_inputs(fitted, train):
    inputs, (shard,) = fitted.inputs(), train.shards
    assert inputs.filter(role="feature")["input"].to_list() == train.features
    assert_close(inputs["importance"].sum(), 1)
    if not isinstance(fitted, pc.FusedSparseGroupLasso):
        low, median, high = inputs.filter(role="feature").select("low", "median", "high")
        expected = np.nanquantile(shard.features, [0.01, 0.5, 0.99], axis=0)
        assert (np.abs([low, median, high] - expected) < 0.1 * (expected[2] - expected[0])).all()
        frequency = shard.has(train.schema.features).mean(0)
        assert_close(inputs.filter(role="feature")["frequency"], frequency)


@hypothesis.given(st.integers(0, 2**32 - 1), st.integers(7, 60), st.sampled_from([1e-3, 1, 1e4]))
def test_no_range_holds_an_extreme_value(seed, people, scale):
    values = np.random.default_rng(seed).lognormal(size=(people, 3, 2)).round(1) * scale
    values[0, 0], values[1, 0] = values.max((0, 1)) + 0.1 * scale, -0.1 * scale
    cohort = pc.Cohort.from_arrays(list(values))
    contract = InputContract.from_sample(cohort.schema, cohort.stacked())
    ends = np.array([contract.outer_low, contract.low, contract.high, contract.outer_high])
    assert ((ends > values.min((0, 1))) & (ends < values.max((0, 1)))).all()


def test_another_unit_is_refused_by_name(fitted, unseen, caplog):
    for cohort in (unseen[:40], unseen[7]):
        for factor in (18, 1 / 18):
            with pytest.raises(pc.InputError, match=r"'heart rate' is outside.*allow_shift"):
                apply_model(fitted, rescale(cohort, "heart rate", factor))
    apply_model(fitted, unseen[7])
    assert not caplog.text
    apply_model(fitted, rescale(unseen[7], "heart rate", 18), allow_shift=True)
    assert caplog.text.count("'heart rate' is outside") == 1


def test_an_important_feature_must_be_present(fitted, unseen):
    name, cohort = find_most_important(fitted), unseen[:40]
    with pytest.raises(pc.InputError, match=f"'{name}' is absent.*'Glasgow'"):
        apply_model(fitted, rename(cohort, name, "Glasgow"))
    with pytest.raises(pc.InputError, match=f"'{name}' is blank"):
        apply_model(fitted, rescale(cohort, name, np.nan))
    with pytest.raises(pc.InputError, match=f"Is it the data's '{name}2'"):
        apply_model(fitted, rename(unseen[7], name, f"{name}2"))
    assert len(apply_model(fitted, rescale(unseen[7], name, np.nan)))
    assert len(apply_model(fitted, unseen[7].with_features(set(unseen.features) - {name})))


def test_a_covariate_in_another_unit_is_refused(model, unseen):
    with pytest.raises(pc.InputError, match="'age' is outside"):
        model.predict(changed(unseen, covariates=lambda x: x * [12, 1]))


@pytest.mark.parametrize("fixture", ["model", "hidden_markov", "linear", "deep"])
def test_a_short_window_is_refused_only_for_a_summary_of_the_window(request, fixture, unseen):
    model, early = request.getfixturevalue(fixture), unseen[:20].until(2)
    for cohort in (early, early[7]):
        with pytest.raises(pc.InputError, match="window is too short"):
            model.predict(cohort)
    assert len(model.predict(early, allow_shift=True)) == 20
    assert len(model.predict_over_time(early)) == early.lengths.sum()


def test_a_record_with_no_measurement_is_marked(fitted, unseen, stored):
    cohort = unseen[:12]
    is_blank = cohort.shards[0].record_of_row == 3
    blanked = changed(cohort, features=lambda x: np.where(is_blank[:, None], np.nan, x))
    ordinary = apply_model(fitted, cohort)
    for marked in (apply_model(fitted, blanked), apply_model(fitted, stored(blanked, 2))):
        assert marked.columns == [*ordinary.columns, "no_measurement"]
        assert marked["no_measurement"].to_list() == (marked["id"] == cohort.ids[3]).to_list()


@pytest.mark.parametrize("size", [12, 100])
def test_evaluate_continues_and_names_the_shift(model, unseen, size):
    shifted = rescale(unseen[:size], "heart rate", 1 / 18).until(2)
    flags = " ".join(pc.evaluate(model, shifted).flags)
    assert "'heart rate' is outside" in flags
    assert "window is too short" in flags


def test_a_report_and_a_validation_continue(lasso, train, unseen):
    shifted = rescale(unseen[:60], "heart rate", 18)
    assert "heart rate&#39; is outside" in pc.report(lasso, shifted).html
    cohort = pc.Cohort.concat([train[:60], shifted])
    cohort = changed(cohort, covariates=lambda x: x + np.outer(np.arange(120) >= 60, [1000, 0]))
    assert pc.hold_out(lasso, cohort, 0.4, latest="age").records == 48


def test_a_model_of_a_small_cohort_checks_too(train, unseen):
    model = pc.Parafac2(2, preset="clinical").fit(train[:15])
    assert len(model.transform(unseen)) == len(unseen)
    with pytest.raises(pc.InputError, match="'heart rate' is outside"):
        model.transform(rescale(unseen, "heart rate", 1 / 18))


@pytest.mark.parametrize(
    "name",
    ["v1/icu-encoder", "v1/icu-smooth", "v2/timed-encoder", "v3/visits-hmm", "v4/scores-lasso"],
)
def test_a_released_model_checks_what_its_file_permits(name):
    model = pc.load(FIXTURES / f"{name}.pcm")
    cohort = pc.read(FIXTURES / f"{name.split('-')[0]}.pcc")
    feature = model.inputs().drop_nulls("high")["input"][0]
    with pytest.raises(pc.InputError, match=f"'{feature}' is outside"):
        method = model.filter if "hmm" in name else lambda data: apply_model(model, data)
        method(rescale(cohort, feature, 1e4))


def test_the_commands_refuse_a_shift_unless_it_is_allowed(run):
    rng = np.random.default_rng(0)
    table = pl.DataFrame(
        {"id": np.repeat(np.arange(50), 4), "t": np.tile(np.arange(4), 50)}
        | {"glucose": rng.normal(120, 25, 200), "GCS": rng.integers(3, 16, 200)}
    )
    table.write_csv("a.csv")
    table.with_columns(pl.col("glucose") / 18).write_csv("unit.csv")
    table.rename({"GCS": "Glasgow"}).head(4).write_csv("name.csv")
    run("fit parafac2 a.csv --id id --time t --rank 2 --preset clinical --test 0 --out p.pcm")
    pc.LinearStateSpace(1, tolerance=1e-2).fit(pc.read("a.csv", id="id", time="t")).save("l.pcm")
    assert "'Glasgow'" in run("predict p.pcm name.csv", 2).err
    for command in (
        "predict p.pcm unit.csv --result strengths",
        "forecast l.pcm unit.csv --steps 1",
        "subtype l.pcm unit.csv --subtypes 1 --out s.csv",
        "report p.pcm unit.csv --patient 3",
    ):
        assert "'glucose' is outside" in run(command, 2).err
        assert "'glucose' is outside" not in run(f"{command} --allow-shift").out
    assert "glucose,feature,continuous" in run("describe p.pcm --table inputs").out


def test_the_manual_s_example():
    assert run_examples("docs/new-data.md")["early"].shape == (120, 2)


def test_real_differences_between_patients_pass(real_data, caplog):
    one, other = (
        pc.Cohort.from_long(
            pl.read_parquet(real_data / f"physionet2012/events-{name}.parquet")
            .head(300_000)
            .filter(~pl.col("Parameter").is_in(["RecordID", "Height"]), pl.col("Value") >= 0),
            "RecordID",
            "minute",
            "Parameter",
            "Value",
            step=240,
        )
        for name in "ab"
    )
    icu_type, lactate = (
        np.array(
            [
                np.nanmax(rows[:, other.features.index(name)], initial=0)
                for rows in other.to_arrays()
            ]
        )
        for name in ("ICUType", "Lactate")
    )
    measurements = [name for name in one.features if name != "ICUType"]
    model = pc.LinearStateSpace(1, tolerance=0.1).fit(one.with_features(measurements))
    other, sickest = other.with_features(measurements), np.argsort(-lactate)
    for cohort in (
        other,
        other[icu_type == 2],
        other[sickest[:30]],
        *map(other.__getitem__, sickest[:10]),
    ):
        model.filter(cohort)
    assert "Shifted in values" in caplog.text
    with pytest.raises(pc.InputError, match="'Glucose' is outside"):
        model.filter(rescale(other[sickest[0]], "Glucose", 1 / 18))
