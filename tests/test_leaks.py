"""Nothing from labels, other records or later rows reaches a prediction."""

from copy import copy
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, changed, numbers
from sklearn.metrics import roc_auc_score

import phenocourse as pc


@pytest.fixture(params=["model", "alternating"])
def fitted(request):
    return request.getfixturevalue(request.param)


def test_flipping_test_labels_changes_nothing(fitted, unseen):
    flipped = changed(unseen, static_outcomes=lambda y: 1 - y, dynamic_outcomes=lambda y: 1 - y)
    for cohort in (flipped, unseen.with_outcomes([])):
        assert fitted.predict(cohort).equals(fitted.predict(unseen))
        assert fitted.predict_over_time(cohort).equals(fitted.predict_over_time(unseen))


def test_changing_other_test_records_changes_nothing(fitted, unseen):
    rows = unseen.lengths[0]
    others = changed(
        unseen,
        features=lambda x: np.r_[x[:rows], 3 * x[rows:]],
        covariates=lambda c: np.r_[c[:1], 0 * c[1:]],
    )
    risks = fitted.predict(others, allow_shift=True)
    over_time = fitted.predict_over_time(others, allow_shift=True)
    assert risks[0].equals(fitted.predict(unseen)[0])
    assert over_time[:rows].equals(fitted.predict_over_time(unseen)[:rows])
    assert not risks[1].equals(fitted.predict(unseen)[1])


@pytest.mark.parametrize("time", [0, 9, 30])
def test_deleting_later_rows_changes_nothing(fitted, unseen, time):
    for results in (fitted.predict_over_time, fitted.trajectories):
        assert_close(
            numbers(results(unseen.until(time))),
            numbers(results(unseen).filter(pl.col("time") <= time)),
        )


@pytest.mark.parametrize("solver", ["encoder", "alternating"])
@pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")
def test_a_random_label_scores_near_a_half(train, solver):
    rng = np.random.default_rng(0)

    def randomised(cohort):
        return changed(cohort, static_outcomes=rng.permutation, dynamic_outcomes=rng.permutation)

    model = pc.MultiPar(6, solver=solver, max_epochs=12).fit(randomised(train))
    scores = pc.evaluate(model, randomised(pc.simulate.icu(3000, 2).cohort)).outcomes
    assert abs(scores["death"]["auroc"] - 0.5) < 0.04
    assert abs(scores["vasopressor"]["auroc"] - 0.5) < 0.02


@pytest.mark.parametrize("step", [None, 1.0])
def test_rows_with_no_measurement_tell_a_static_head_nothing(fitted, unseen, step):
    """Such as a last line, at the time of death, with nothing but the outcome in it."""
    model = copy(fitted)
    model.preparation_ = replace(
        fitted.preparation_, schema=replace(fitted.preparation_.schema, step=step)
    )
    (shard,) = unseen[:20].shards
    blank = np.full((1, len(unseen.features)), np.nan)
    padded = pc.Cohort.from_arrays(
        [np.r_[blank, rows, blank] for rows in shard.split_rows(shard.features)],
        unseen.features,
        [np.r_[-3, times, 55] for times in shard.split_rows(shard.times)],
        covariates={name: unseen.covariates[name][:20] for name in ("age", "sex")},
    )
    assert_close(numbers(model.predict(padded)), numbers(model.predict(unseen[:20])), 1e-3)


def test_outcomes_and_columns_with_no_role_are_never_inputs():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 1200)
    table = pl.DataFrame(
        {
            "id": range(1200),
            "a": rng.normal(size=1200),
            "b": rng.normal(size=1200),
            "y": y,
            "twin": y,
            "no role": y,
        }
    )
    records = pl.DataFrame({"id": range(1200), "also no role": y})
    cohort = pc.Cohort.from_wide(
        table, "id", features=["a", "b"], outcomes=["y", "twin"], records=records
    )
    model = pc.MultiPar(2, ["y"]).fit(cohort[:400])
    assert {column.split()[0] for column in model.columns_} == {"a", "b"}
    assert abs(roc_auc_score(y[400:], model.predict(cohort[400:])["y"]) - 0.5) < 0.06


@pytest.mark.parametrize(
    "estimator", [pc.MultiPar(2), pc.Parafac2(2), pc.Parafac2(2, preset="clinical")]
)
@pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")
def test_one_person_s_many_records_put_nothing_of_theirs_in_a_model(estimator, tmp_path):
    rng, who = np.random.default_rng(0), np.arange(240) // 6
    is_first = who == 0
    table = pl.DataFrame(
        {
            "id": range(240),
            "who": who,
            "x": np.where(is_first, 777.0, rng.normal(size=240)),
            "z": rng.normal(size=240),
            "rare": np.where(is_first, 777.0, np.nan),
            "note": np.where(is_first, "Call Mary", rng.choice(["a", "b"], 240)),
            "y": rng.integers(0, 2, 240),
        }
    )
    cohort = pc.read(
        table, id="id", person="who", features=["x", "z", "rare", "note"], outcomes=["y"]
    )
    estimator.fit(cohort).save(tmp_path / "m.pcm")
    assert b"Mary" not in (tmp_path / "m.pcm").read_bytes()
    columns = estimator.preparation_.columns
    if hasattr(columns, "scores"):
        assert not (np.concatenate(columns.scores.knots) == 777).any()
    else:
        assert columns.means[0] < 1 and "rare" not in estimator.columns_
