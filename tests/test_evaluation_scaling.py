"""Evaluations and reports of stored cohorts, on a cluster, and of very many people."""

import logging

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, changed
from polars.testing import assert_frame_equal
from scipy.special import expit

import phenocourse as pc
from phenocourse.cohort.shard import Shard
from phenocourse.core.tasks import Task
from phenocourse.evaluation import (
    baselines,
    bootstrap,
    concordance,
    learners,
    metrics,
    samples,
    summaries,
)
from phenocourse.evaluation.bootstrap import Resamples, Sums, interval, together
from phenocourse.evaluation.layout import LaidOut
from phenocourse.evaluation.overlap import SEEN
from phenocourse.running.cluster import alone

PLANS = {"never": {"drug": 0}, "always": {"drug": 1}}


@pytest.fixture(scope="module")
def treated():
    cohort = pc.simulate.confounded(300, deaths=True).cohort
    return pc.LinearStateSpace(1, tolerance=1e-2).fit(cohort), cohort


def assert_alike(one, other):
    assert (one.data, one.records, one.left_out) == (other.data, other.records, other.left_out)
    assert (one.flags, list(one.tables)) == (other.flags, list(other.tables))
    assert one.hidden_entry_fit == pytest.approx(other.hidden_entry_fit)
    for name, table in one.tables.items():
        assert_frame_equal(table, other.tables[name], abs_tol=1e-5)


def test_a_stored_cohort_gets_the_scores_of_one_in_memory(
    model, train, unseen, stored, monkeypatch
):
    monkeypatch.setattr(baselines, "_MOST_EXAMPLES", 1000)
    monkeypatch.setattr(learners, "_MOST_TREES", 10)
    copies = changed(train[[3, 590]], ids=lambda ids: ids + "x", persons=lambda ids: ids + "x")
    test = pc.Cohort.concat([copies, unseen])
    expected = pc.evaluate(model, test, train, replicates=100)
    assert expected.left_out == {SEEN: 2}
    (flag,) = (flag for flag in expected.flags if "baselines learnt from a sample" in flag)
    assert f"of {train.lengths.sum():,})" in flag
    assert "death" not in flag
    on_disk = stored(train, 5), stored(test, 6)
    # With no room, each task reads the training data for itself.
    monkeypatch.setenv("PHENOCOURSE_MEMORY", "1GB")
    assert_alike(pc.evaluate(model, on_disk[1], on_disk[0], replicates=100), expected)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_telling_features_of_wide_data_are_found_over_shards(is_sparse, stored, monkeypatch):
    monkeypatch.setattr(summaries, "_MOST_COLUMNS", {False: 16})
    cohort = pc.simulate.large(300, 40, (2, 5), sparse=is_sparse, dynamic=False)
    cohort = pc.Cohort(cohort.schema, (cohort.stacked(),))
    tasks = [Task(cohort.schema.static_outcomes[0], False, 0)]
    whole, parts = (LaidOut.of(lambda c=c: c.shards) for c in (cohort, stored(cohort)))
    ours, theirs = (summaries.Summariser.of(cohort.schema, d, False, tasks) for d in (whole, parts))
    assert len(ours.kept) < 40
    assert ours.kept.tolist() == theirs.kept.tolist()
    order, lines = np.arange(300)[::-1], np.arange(5, 300, 7)
    assert_close(theirs.at(parts.take(order), lines), ours(cohort.shards[0])[order[lines]])


def test_a_report_never_holds_all_the_features(model, unseen, stored, monkeypatch):
    whole = pc.describe_phenotypes(model, unseen)
    monkeypatch.setattr(samples, "MOST_CELLS", 1)
    monkeypatch.setattr("phenocourse.tensor.hidden_entries._MOST_RECORDS", 100)
    monkeypatch.setattr("phenocourse.core.reference._MOST_PEOPLE", 100)
    monkeypatch.setattr("phenocourse.core.input_checks._MAX_SAMPLE_RECORDS", 90)
    in_memory, cohort, stack = pc.describe_phenotypes(model, unseen), stored(unseen, 8), Shard.stack

    def watched(shards):
        assert not shards[0].features.shape[1] or sum(map(len, shards)) <= 100
        return stack(shards)

    monkeypatch.setattr(Shard, "stack", watched)
    found = pc.describe_phenotypes(model, cohort)
    assert (whole.sampled, found.sampled) == (None, 100)
    for name in ("sizes", "outcomes"):
        assert_frame_equal(getattr(found, name), getattr(whole, name))
    assert_frame_equal(found.terms, in_memory.terms)
    page = pc.report(model, cohort, replicates=100)
    assert "a random sample of 100 of the 300 records" in str(page.sections)


def test_subtypes_of_a_stored_cohort_are_those_of_one_in_memory(treated, stored, monkeypatch):
    model, cohort = treated
    expected = pc.subtype(model, cohort, 2)
    labels, curves = expected.predict(cohort), expected.curves(cohort)
    monkeypatch.setattr("phenocourse.evaluation.subtypes._ROWS_AT_ONCE", 500)
    found = pc.subtype(model, on_disk := stored(cohort), 2)
    assert_frame_equal(found.predict(on_disk), labels)
    assert_frame_equal(found.curves(on_disk), curves)
    assert_frame_equal(pc.compare_cohorts(on_disk, cohort), pc.compare_cohorts(cohort, cohort))


def test_folds_give_the_same_on_a_cluster_and_from_disk(train, client, stored):
    def scores(cohort):
        model = pc.LinearStateSpace(1, tolerance=0.5)
        return pc.cross_validate(model, cohort, 2, replicates=100, baselines=False, ahead=1)

    with alone():
        expected = scores(train[:150])
        assert_alike(scores(stored(train[:150], 6)), expected)
    assert_alike(scores(train[:150]), expected)


def test_refits_give_the_same_on_a_cluster_and_from_disk(treated, client, stored):
    model, cohort = treated
    with alone():
        expected = pc.compare_treatments(model, cohort, PLANS, steps=2, refits=5)
    found = pc.compare_treatments(model, stored(cohort), PLANS, steps=2, refits=5)
    for name in ("average", "individual", "measured", "support"):
        assert_frame_equal(getattr(found, name), getattr(expected, name))
    assert (
        (found.average.filter(plan="always").select(pl.col("upper") > pl.col("lower")))
        .to_series()
        .all()
    )


def test_effects_are_of_everyone_where_support_is_of_a_sample(treated, monkeypatch):
    expected = pc.compare_treatments(*treated, PLANS, steps=2, refits=0)
    monkeypatch.setattr(samples, "MOST_CELLS", 1)
    found = pc.compare_treatments(*treated, PLANS, steps=2, refits=0)
    assert_frame_equal(found.individual, expected.individual)
    assert sum("sample of 100 of the 300" in flag for flag in found.flags) == 2


def test_stale_records_are_noted_once(caplog):
    cohort = pc.simulate.confounded(300).cohort
    model = pc.LinearStateSpace(1, tolerance=1e-2).fit(cohort)
    short = pc.Cohort.concat([cohort[:20].until(0), cohort[20:]])
    with caplog.at_level(logging.WARNING):
        pc.compare_treatments(model, short, PLANS, steps=1, origin=4, train=cohort, refits=5)
    assert caplog.text.count("20 records were last seen") == 1


def test_groups_and_slopes_give_the_intervals_of_the_full_bootstrap(monkeypatch):
    rng, people = np.random.default_rng(0), 3000
    person = np.repeat(np.arange(people), 3)
    signal = rng.normal(size=people)[person] + rng.normal(0, 0.3, len(person))
    events = rng.random(people)[person] < expit(signal - 1)
    risks, weights = expit(signal).round(2), rng.uniform(0.5, 2, len(person))
    times, sums = rng.integers(1, 30, len(person)) - 3.0 * signal.round(), Sums(person, people)

    def draws():
        ranked = metrics.ranking(events, risks, weights, sums)
        timed = concordance.concordance(times, events, events & False, risks, sums)
        return Resamples(people, 600, 0).draws(together(ranked, timed))

    exact = draws()
    monkeypatch.setattr(metrics, "_MOST_LINES", 0)
    monkeypatch.setattr(concordance, "_MOST_RECORDS", 0)
    sloped = draws()
    monkeypatch.setattr(bootstrap, "MOST_UNITS", 700)
    grouped = draws()
    for name, own in exact.items():
        assert 0 < np.abs(sloped[name] - own).max() < 0.3 * own.std()
        assert sloped[name][0] == pytest.approx(own[0], abs=1e-12)
        assert np.ptp(interval(grouped[name])) == pytest.approx(np.ptp(interval(own)), rel=0.15)


def test_people_in_groups_keep_their_counts_and_scores(model, unseen, monkeypatch):
    expected = pc.evaluate(model, unseen, replicates=100)
    monkeypatch.setattr(bootstrap, "MOST_UNITS", 200)
    found = pc.evaluate(model, unseen, replicates=100)
    for name, own in expected.outcomes.items():
        assert found.outcomes[name] == pytest.approx(own)
    for name in ("subgroups", "alarms"):
        plain = pl.exclude("^.*_(lower|upper)$")
        assert_frame_equal(found.table(name).select(plain), expected.table(name).select(plain))
