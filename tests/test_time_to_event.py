"""Censored outcomes and competing risks, from reading to scores."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, changed, compute_concordance, counted, estimate_incidence, numbers
from scipy.special import logit

import phenocourse as pc

TABLE = pl.DataFrame(
    {"id": list("abcde"), "t": 0, "x": 2.5, "end": [1, 4, 5, 20, 30], "status": [1, 0, 2, 1, 0]}
)
READING = {"id": "id", "time": "t", "features": ["x"], "follow_up": "end", "event": "status"}


def competing(records, seed):
    """Constant hazards, whose risks have a closed form. Over half of the records are censored."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(records, 3))
    hazards = np.c_[0.1 * np.exp(x[:, 0]), 0.05 * np.exp(-0.7 * x[:, 1])]
    ends = np.c_[rng.uniform(0, 8, records), rng.exponential(1 / hazards)]
    cohort = pc.Cohort.from_arrays(
        [own + rng.normal(0, 0.1, (2, 3)) for own in x],
        outcomes={"status": ends.argmin(1)},
        time_unit="years",
        prediction_time=1,
        follow_up=1 + ends.min(1),
        event="status",
    )
    total = hazards.sum(1, keepdims=True)
    return cohort, lambda horizon: hazards / total * -np.expm1(-total * horizon)


@pytest.fixture(scope="module")
def fitted():
    return pc.MultiPar(6, horizon="4y").fit(competing(3000, 0)[0])


def test_a_cohort_keeps_follow_up_from_the_prediction_time(tmp_path):
    pytest.importorskip("h5py")
    cohort = pc.read(TABLE, **READING, prediction_time=2, horizon=10, groups=["x"])
    for name in ("c.pcc", "c.h5ed"):
        pc.export(cohort, tmp_path / name)
    for own in (
        cohort,
        pc.read(tmp_path / "c.pcc"),
        pc.read(tmp_path / "c.h5ed"),
        pc.Cohort.concat([cohort[:1], cohort[1:]]),
    ):
        assert own.follow_up.rows() == [("b", 2, 0), ("c", 3, 2), ("d", 18, 1), ("e", 28, 0)]
        assert own.outcomes["status"].to_list() == [None, "2", "0", "0"]
    assert counted(cohort, "censored before the horizon") == 1
    assert cohort.with_outcomes([]).follow_up["time"].is_null().all()


def test_with_no_time_to_count_from_or_to_the_event_is_a_plain_label():
    no_ends = TABLE.with_columns(end=pl.when(pl.col("status") > 0).then("end"))
    for cohort in (pc.read(TABLE, **READING), pc.read(no_ends, **READING, prediction_time=0)):
        assert not cohort.schema.static_outcomes[0].censored
        assert cohort.outcomes["status"].to_list() == list("10210")


def test_risks_by_horizon_come_close_to_the_true_ones(fitted):
    cohort, truth = competing(3000, 1)
    risks = fitted.predict_by_horizon(cohort, ["1y", 4, "72mo"])
    for (horizon,), own in risks.group_by("horizon"):
        ours = own["status=1", "status=2"].to_numpy()
        assert np.abs(ours.mean(0) / truth(horizon).mean(0) - 1).max() < 0.15
        assert np.abs(ours - truth(horizon)).mean() < 0.04
    assert_close(numbers(risks.drop("horizon")).sum(1), 1, 1e-9)
    assert (np.diff(risks["status=1"].to_numpy().reshape(-1, 3)) > 0).all()
    assert_close(risks.filter(horizon=4)["status=1"], fitted.predict(cohort)["status=1"], 1e-9)
    with pytest.raises(pc.InputError, match="too few were followed"):
        fitted.predict_by_horizon(cohort, "20y")


def test_follow_up_never_reaches_a_prediction(fitted, tmp_path):
    cohort = competing(50, 2)[0]
    other = changed(cohort, follow_up=lambda t: t[::-1], event_kinds=lambda k: 2 - k)
    fitted.save(tmp_path / "m.pcm")
    assert (
        pc.load(tmp_path / "m.pcm").predict(other).equals(fitted.predict(cohort.with_outcomes([])))
    )
    assert not np.isin(fitted.tasks_[0].edges, competing(3000, 0)[0].follow_up["time"]).any()


def test_scores_and_curves_equal_statsmodels_and_the_truth(fitted):
    cohort, truth = competing(3000, 1)
    evaluation = pc.evaluate(fitted, cohort, competing(3000, 0)[0], horizons=[2], replicates=100)
    times, kinds = numbers(cohort.follow_up).T
    risks = fitted.predict(cohort)["status=1"].to_numpy()
    scores = evaluation.outcomes["status=1"]
    pair = np.where(kinds == 2, 99, times), risks, (kinds == 1) & (times <= 4)
    assert_close(scores["concordance"], compute_concordance(*pair), 1e-9)
    censored_count = ((kinds == 0) & (times < 4)).sum()
    assert f"{censored_count:,} censored before the horizon" in repr(evaluation)
    chance = truth(4)[:, 0]
    assert_close(
        [scores["prevalence"], scores["brier"]],
        [chance.mean(), np.mean(chance * (1 - chance) + (risks - chance) ** 2)],
        0.02,
    )
    assert evaluation.table("horizons").filter(outcome="status=1")["horizon"].to_list() == [2, 4]
    peers = evaluation.table("baselines").filter(outcome="status=1", metric="brier")
    # Cox is the true model here, and the others should be near it.
    assert (
        peers.filter(~pl.col("baseline").str.contains("alone"))["difference"].abs() < 0.006
    ).sum() == 3
    curve = pc.describe_phenotypes(fitted, cohort).survival.filter(phenotype=0, curve="no event")
    assert_close(
        curve["value"],
        1 - estimate_incidence(times, kinds > 0, 1, curve["time"].to_numpy()),
        1e-9,
    )


@pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")
@pytest.mark.parametrize("solver", ["encoder", "alternating"])
def test_one_kind_of_event_gives_one_column_that_is_explained(solver):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    table = (
        pl.DataFrame(x, ["a", "b"])
        .with_row_index("id")
        .with_columns(end=rng.exponential(900 * np.exp(-x[:, 0])), died=rng.random(300) < 0.8)
    )
    cohort = pc.read(
        table, id="id", features="all", time_unit="days", follow_up="end", event="died"
    )
    model = pc.MultiPar(2, solver=solver, max_epochs=15).fit(cohort)
    sums = model.explain(cohort).group_by("id", maintain_order=True).agg(pl.sum("contribution"))
    assert_close(sums["contribution"], logit(model.predict(cohort)["died"].to_numpy()), 1e-3)
    assert "died within 2 years" in repr(pc.evaluate(model, cohort, replicates=100))
    plain = pc.read(table, id="id", features=["a", "b"], outcomes=["died"], prediction_time=0)
    with pytest.raises(pc.InputError, match="needs follow_up and event"):
        pc.evaluate(model, plain)


def test_a_landmark_on_real_visits_is_as_good_as_cox(real_data):
    cohort = pc.read(
        real_data / "cohorts" / "pbcseq.csv",
        id="id",
        time="day",
        time_unit="days",
        features=["bili", "albumin", "protime", "edema"],
        covariates=["age"],
        follow_up="futime",
        event="status",
        prediction_time="2y",
        horizon="5y",
    )
    evaluation = pc.cross_validate(pc.MultiPar(4), cohort, 3, replicates=200)
    line = evaluation.table("baselines").filter(
        outcome="status=2", metric="concordance", baseline="Cox on last values"
    )
    assert line["model"][0] > 0.8 and line["difference_upper"][0] > 0
