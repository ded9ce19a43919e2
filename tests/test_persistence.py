"""Dynamic outcomes: the rows before onset, the persistence baseline and the utility."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import r2_score, roc_auc_score

import phenocourse as pc
from phenocourse.core.tasks import Task
from phenocourse.evaluation import baselines, persistence
from phenocourse.evaluation.layout import LaidOut

ROW_COUNT, HORIZON = 16, 3


def simulate_support(record_count, seed):
    """Ventilation never ends. Feature "a" predicts its onset; "b" only shows that it has begun."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(record_count, ROW_COUNT, 2))
    features[..., 0] += 2 * rng.normal(size=(record_count, 1))
    begins = rng.random(features.shape[:2]) < expit(0.5 * features[..., 0] - 3)
    begins[:, 0] |= rng.random(record_count) < 0.2
    ventilated = np.maximum.accumulate(begins, axis=1)
    features[..., 1] += 4 * ventilated
    outcomes = {
        "ventilated": ventilated,
        "support": np.where(ventilated, np.where(features[:, :1, 0] > 0, "mask", "tube"), "none"),
        "score": 50 + rng.normal(size=ventilated.shape).cumsum(1) + features[..., 0] / 2,
    }
    cohort = pc.Cohort.from_arrays(
        list(features),
        ["a", "b"],
        outcomes={name: list(values) for name, values in outcomes.items()},
        ids=[f"{seed}-{index}" for index in range(record_count)],
        groups={"ward": np.arange(record_count) % 2},
        time_unit="hours",
    )
    return cohort, outcomes


@pytest.fixture(scope="module")
def study():
    """The model, its evaluation, and the current label, later label and prediction of each row."""
    (train, _), (test, outcomes) = simulate_support(300, 0), simulate_support(300, 1)
    model = pc.MultiPar(3, horizon=HORIZON).fit(train)
    predictions = model.predict_over_time(test).filter(pl.col("time") < ROW_COUNT - HORIZON)
    current = {name: values[:, :-HORIZON].ravel() for name, values in outcomes.items()}
    later = {name: values[:, HORIZON:].ravel() for name, values in outcomes.items()}
    evaluation = pc.evaluate(model, test, replicates=100)
    return model, test, evaluation, current, later, predictions


def test_the_headline_and_its_tables_use_the_rows_before_onset(study):
    *_, evaluation, current, later, predictions = study
    at_risk = ~current["ventilated"]
    labels, risks = later["ventilated"][at_risk], predictions["ventilated"].to_numpy()[at_risk]
    scores = evaluation.outcomes["ventilated"]
    assert_close(scores["auroc"], roc_auc_score(labels, risks))
    assert_close(scores["observed_over_expected"], labels.mean() / risks.mean())
    assert evaluation.about["ventilated"]["rows_after_onset"] == (~at_risk).sum()
    for name in ("subgroups", "over_time"):
        assert evaluation.table(name).filter(outcome="ventilated")["labels"].sum() == at_risk.sum()
    line = evaluation.table("thresholds").filter(outcome="ventilated", threshold=0.2)
    assert_close(line["sensitivity"], (risks >= 0.2)[labels].mean())
    assert evaluation.table("calibration").filter(outcome="ventilated")["observed"].max() < 0.6


def test_the_score_on_all_rows_stands_beside_persistence(study):
    model, test, evaluation, current, later, predictions = study
    line = evaluation.table("all_rows").filter(outcome="ventilated", metric="auroc")
    assert_close(line["estimate"], roc_auc_score(later["ventilated"], predictions["ventilated"]))
    assert_close(line["persistence"], roc_auc_score(later["ventilated"], current["ventilated"]))
    assert line["estimate"].item() > evaluation.outcomes["ventilated"]["auroc"] + 0.1
    page = pc.report(model, test, evaluation=evaluation, repeats=0).html
    for text in (repr(evaluation), evaluation._repr_html_(), page):
        assert "ventilated, 3 hours ahead, before onset" in text and "all rows" in text
        assert f"{line['persistence'].item():.3f}" in text
    assert evaluation.concurrent == [] and "utility" not in evaluation.table("scores")["metric"]


def test_classes_and_values_have_a_persistence_baseline(study):
    *_, evaluation, current, later, predictions = study
    lines = evaluation.table("baselines").filter(baseline="persistence")
    accuracy = lines.filter(outcome="support", metric="accuracy")["score"]
    assert_close(accuracy, np.mean(current["support"] == later["support"]))
    r_squared = lines.filter(outcome="score", metric="r2")["score"]
    assert_close(r_squared, r2_score(later["score"], current["score"]))
    at_risk = current["support"] != "tube"
    expected = roc_auc_score(
        later["support"][at_risk] == "tube", predictions["support=tube"].to_numpy()[at_risk]
    )
    assert_close(evaluation.outcomes["support=tube"]["auroc"], expected)
    # Nobody returns to "none".
    assert "support=none" in evaluation.too_few and "score" in evaluation.do_not_use


def test_baselines_are_calibrated_on_the_rows_before_onset():
    cohort, _ = simulate_support(300, 2)
    source = Task(cohort.schema.dynamic_outcomes[0], True, 0, HORIZON)
    (task,) = persistence.add_onset_tasks([source], ["ventilated"], "hours", None)
    data, labels = LaidOut.of(lambda: cohort.shards), task.labels(cohort.shards[0])
    predicted = baselines.baseline_predictions(cohort.schema, [task], data, data, None, 0).predicted
    for risks in predicted["ventilated"].values():
        assert risks[~np.isnan(labels)].mean() == pytest.approx(np.nanmean(labels), rel=0.05)


def test_cross_validation_scores_the_rows_before_onset():
    cohort, outcomes = simulate_support(300, 0)
    model = pc.MultiPar(3, horizon=HORIZON, outcomes=["ventilated"])
    evaluation = pc.cross_validate(model, cohort, 2, replicates=100)
    at_risk = ~outcomes["ventilated"][:, :-HORIZON]
    assert evaluation.outcomes["ventilated"]["labels"] == at_risk.sum()
    lines = evaluation.table("baselines").filter(metric="auroc")
    scores = dict(lines.select("baseline", "score").rows())
    assert scores["persistence"] == 0.5 and 0.65 < scores["logistic regression"] < 0.8


def test_a_horizon_of_zero_is_concurrent_and_has_no_utility(model, unseen):
    evaluation = pc.evaluate(model, unseen, replicates=100)
    assert evaluation.concurrent == ["vasopressor"]
    assert "vasopressor, concurrent" in repr(evaluation)
    assert evaluation.outcomes["vasopressor"]["labels"] == unseen.lengths.sum()
    assert "utility" not in [
        *evaluation.outcomes["vasopressor"],
        *evaluation.table("alarms").columns,
    ]


def test_a_label_with_a_lead_keeps_its_positives_and_has_a_utility(model, unseen):
    evaluation = pc.evaluate(model, unseen, replicates=100, label_lead="4h")
    (shard,), scores = unseen.shards, evaluation.outcomes["vasopressor"]
    records = [labels[:, 0] for labels in shard.split_rows(shard.dynamic_outcomes)]
    expected = sum(labels[: labels.argmax() + 4].sum() for labels in records if not labels[0])
    assert evaluation.concurrent == [] and scores["events"] == expected > 0
    assert scores["always_alarm_utility"] is not None and scores["utility"] is not None


@given(st.integers(0, 2**31), st.sampled_from([(0, 0), (2, 0), (0, 2), (1, 3)]))
def test_rows_before_onset_and_persistence_equal_plain_loops(seed, timing):
    rng, (horizon, lead) = np.random.default_rng(seed), timing
    labels = [rng.choice([0, 1, np.nan], n, p=[0.6, 0.2, 0.2]) for n in rng.integers(2, 9, 6)]
    labels[0][:2] = 0, 1
    times = [rng.integers(1, 3, len(values)).cumsum() for values in labels]
    cohort = pc.Cohort.from_arrays(
        [values[:, None] for values in times], times=times, outcomes={"y": labels}
    )
    source, (shard,) = Task(cohort.schema.dynamic_outcomes[0], True, 0, horizon), cohort.shards
    at_risk, latest = [], []
    for values, record_times in zip(labels, times, strict=True):
        known = [(t, v) for t, v in zip(record_times, values, strict=True) if not np.isnan(v)]
        for time in record_times:
            past = [v for t, v in known if t <= time - lead and (horizon or t < time)]
            starts_free = bool(known) and known[0][1] == 0 and known[0][0] <= time
            at_risk.append(starts_free and not any(past))
            latest.append(past[-1] if past else 0.5)
    assert_close(persistence.predict_persistence(source, shard, lead).ravel(), latest)
    (task,) = persistence.add_onset_tasks([source], ["y"], None, lead)
    expected = source.labels(shard)
    expected = np.where(at_risk, expected, np.nan) if horizon or lead else expected
    assert_close(task.labels(shard), expected)
