"""Odd data works and is counted; bad data and settings are refused with the cause."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, changed, numbers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import phenocourse as pc


def as_long(cohort, **options):
    def build(table):
        return pc.Cohort.from_long(
            table,
            "id",
            "time",
            "feature",
            "value",
            records=cohort.covariates,
            covariates=["age", "sex"],
            **options,
        )

    return cohort.to_long(), build


def test_oddities_are_fitted_and_counted():
    rng = np.random.default_rng(0)
    slices = [
        np.c_[rng.normal(7.4, 0.05, (n, 3)), np.ones(n), np.full(n, np.nan)]
        for n in [1, 0, 4] + [6] * 97
    ]
    slices[2][:], slices[3][0, 0] = np.nan, 735
    cohort = pc.Cohort.from_arrays(slices, outcomes={"y": rng.integers(0, 2, 100)})
    model = pc.MultiPar(2).fit(cohort)
    assert list(model.summary_.values())[4:] == [1, 2, 1, 1, 1]
    assert np.isfinite(numbers(model.predict(cohort))).all()
    assert model.phenotypes()["mean"].max() < 7.6
    assert np.isfinite(np.vstack(model.reconstruct(cohort).to_arrays())).all()
    assert [len(u) for u in model.factors(cohort[:3], allow_shift=True)[0]] == [1, 0, 4]


def test_new_data_is_matched_by_name(model, unseen, caplog):
    table, build = as_long(unseen, time_unit="hours")
    assert_close(numbers(model.predict(build(table))), numbers(model.predict(unseen)))
    assert not caplog.text

    renamed = build(
        table.with_columns(pl.col("feature").replace({"lactate": "troponin", "urine": "URINE"}))
    )
    blanked = changed(
        unseen, features=lambda x: np.where(np.array(unseen.features) == "lactate", np.nan, x)
    )
    assert_close(*(numbers(model.predict(data, allow_shift=True)) for data in (renamed, blanked)))
    assert [n for reason, n in model.summary(renamed).items() if "the model" in reason] == [1, 1]
    assert "lacks, taken as not measured: 1" in caplog.text


def test_new_data_is_put_in_the_model_s_step_and_unit(train, unseen):
    table, build = as_long(train, step="6h", time_unit="hours")
    model = pc.MultiPar(6).fit(build(table))
    table, in_steps = as_long(unseen, step="6h", time_unit="hours")
    _, in_minutes = as_long(unseen, time_unit="minutes")
    assert_close(
        model.transform(in_minutes(table.with_columns(pl.col("time") * 60))),
        model.transform(in_steps(table)),
    )


def test_a_feature_s_units_change_nothing(model, train, unseen):
    def rescaled(cohort):
        return changed(cohort, features=lambda x: x * 1024)

    assert_close(
        numbers(pc.MultiPar(6).fit(rescaled(train)).predict(rescaled(unseen))),
        numbers(model.predict(unseen)),
    )


def test_categories_are_learnt_by_name_and_rare_ones_are_not_kept(tmp_path):
    rng = np.random.default_rng(0)
    rhythm, site = rng.choice(["AF", "paced", "sinus"], 400), rng.choice(["east", "west"], 400)
    table = pl.DataFrame(
        {
            "id": range(400),
            "rhythm": rhythm,
            "x": rng.normal(size=400),
            "site": [*site[:-1], "Mr Smith's"],
            "y": (rhythm == "AF") & (site == "west"),
        }
    )

    def build(table):
        return pc.Cohort.from_wide(
            table, "id", features=["rhythm", "x"], covariates=["site"], outcomes=["y"]
        )

    model = pc.MultiPar(4).fit(build(table))
    model.save(tmp_path / "m")
    assert b"Smith" not in (tmp_path / "m").read_bytes()
    assert "rhythm=AF present" in model.columns_
    assert (
        model.predict(build(table.filter("y")))["y"].min()
        > 0.5
        > model.predict(build(table.filter(site="east")))["y"].max()
    )


@pytest.mark.parametrize("settings", [{}, {"loss": "poisson"}])
def test_a_value_that_one_record_has_leaves_no_trace_in_the_model(settings, tmp_path):
    slices = np.random.default_rng(0).gamma(2, 1, (40, 3, 3))
    slices[..., 2] = np.nan
    models = []
    for secret in (5, 50):
        slices[0, 0, 2] = secret
        pc.MultiPar(1, **settings).fit(pc.Cohort.from_arrays(list(slices))).save(tmp_path / "m")
        models.append({k: v for k, v in load_file(tmp_path / "m").items() if k != "manifest"})
    np.testing.assert_equal(*models)


@settings(max_examples=15)
@given(
    st.lists(st.integers(0, 70), min_size=1, max_size=4),
    st.floats(0, 1),
    st.sampled_from([1e-20, 1, 1e30]),
)
def test_any_ragged_cohort_is_scored(model, train, lengths, missing, size):
    rng = np.random.default_rng(0)
    slices = [
        np.where(rng.random((n, 20)) < missing, np.nan, rng.normal(size=(n, 20)) * size)
        for n in lengths
    ]
    cohort = pc.Cohort.from_arrays(
        slices,
        train.features,
        covariates={"age": [None] * len(lengths), "sex": ["other"] * len(lengths)},
    )
    risks = np.r_[
        model.predict(cohort, allow_shift=True)["death"],
        model.predict_over_time(cohort, allow_shift=True)["vasopressor"],
    ]
    assert len(risks) == len(lengths) + sum(lengths)
    assert ((risks > 0) & (risks < 1)).all()


def test_a_fit_that_diverges_says_so_and_stays_finite(train, unseen):
    with pytest.warns(pc.ConvergenceWarning, match="diverged.*learning_rate"):
        model = pc.MultiPar(6, learning_rate=1e6).fit(train)
    assert model.result_.status == "diverged"
    assert np.isfinite(numbers(model.predict(unseen))).all()


def test_the_epoch_limit_is_reported_and_progress_goes_to_standard_error(train, capsys):
    with pytest.warns(pc.ConvergenceWarning, match="max_epochs"):
        assert not pc.MultiPar(6, max_epochs=2, progress=True).fit(train).result_.converged
    printed = capsys.readouterr()
    assert ("2/2" in printed.err, printed.out) == (True, "")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"rank": 0}, "rank must be at least 1, not 0"),
        ({"rank": 2.5}, "whole number"),
        ({"rank": 61}, "rank=61 can't be fitted"),
        ({"outcomes": ["deth"]}, "Did you mean 'death'"),
        ({"solver": "als"}, "one of 'encoder', 'alternating'"),
        ({"loss": "poison"}, "Did you mean 'poisson'"),
        ({"static_head": "gru"}, "can't be a static_head"),
        ({"task_weights": {"dead": 1}}, "no task 'dead'"),
        ({"horizon": 100}, "no labels at this horizon"),
        ({"horizon": 3, "outcomes": ["death"]}, "changes inside records"),
    ],
)
def test_bad_settings(train, params, message):
    with pytest.raises(pc.InputError, match=message):
        pc.MultiPar(**params).fit(train)


def test_bad_cohorts(model, train):
    ones = [np.ones((2, 2))] * 9
    for message, use in {
        "only one class": lambda: pc.MultiPar().fit(changed(train, static_outcomes=np.zeros_like)),
        "at least 3 records": lambda: pc.MultiPar().fit(train[:2]),
        "0 prepared columns that vary": lambda: pc.MultiPar(1).fit(pc.Cohort.from_arrays(ones)),
        "'mean pressure' has the value -": lambda: pc.MultiPar(loss="poisson").fit(
            changed(train, features=np.negative)
        ),
        "Most values of 'sex'": lambda: model.predict(
            pc.Cohort.from_arrays(
                train.to_arrays(), train.features, covariates={"age": [1] * 600, "sex": ["m"] * 600}
            )
        ),
        "needs measured values": lambda: model.predict(
            pc.Cohort.from_long(train.to_long(), "id", "time", "feature")
        ),
        "Under 3 people have the classes 'b'": lambda: pc.MultiPar().fit(
            pc.Cohort.from_arrays(ones, outcomes={"y": list("aaaabcccc")})
        ),
        "like must be a fitted model": lambda: pc.read(train.to_long(), like="icu.pcm"),
        "takes one Cohort": lambda: pc.MultiPar().fit(ones),
        "none of the model's features": lambda: model.predict(pc.Cohort.from_arrays(ones)),
        "lacks the covariates 'age', 'sex'": lambda: model.predict(
            pc.Cohort.from_arrays(train.to_arrays(), train.features)
        ),
        "no labels for 'death'": lambda: pc.evaluate(model, train.with_outcomes([])),
        "was 0 or 1 in training": lambda: pc.evaluate(
            model, changed(train, static_outcomes=lambda y: y + 1)
        ),
    }.items():
        with pytest.raises(pc.InputError, match=message):
            use()
