"""Labels, guards, splits and baselines."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from helpers import assert_close, changed, counted
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import phenocourse as pc
from phenocourse.core.tasks import Task
from phenocourse.evaluation import baselines, guards
from phenocourse.evaluation.layout import LaidOut
from phenocourse.evaluation.summaries import Summariser

QUICK = {"replicates": 100, "baselines": False}


def held(cohort):
    return LaidOut.of(lambda: cohort.shards)


@pytest.fixture(scope="module")
def evaluation(model, train, unseen):
    return pc.evaluate(model, unseen, train)


def plain(records=600, seed=0, ids=None, **more):
    """The outcome follows the first feature."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(records, 4, 3)) + rng.normal(size=(records, 1, 3))
    y = x[:, -1, 0] + rng.normal(0, 1.5, records) > 1
    return pc.Cohort.from_arrays(
        list(x), list("abc"), outcomes={"y": y}, ids=ids, prediction_time=3, **more
    )


@pytest.fixture(scope="module")
def small():
    train, test = plain(ids=range(600)).split(0.5)
    return pc.MultiPar(3).fit(train), train, test


def test_every_table_is_labelled_and_survives_json(evaluation):
    assert {"scores", "baselines", "alarms", "over_time", "subgroups", "shifts"} < set(
        evaluation.tables
    )
    for table in (evaluation.table(), *evaluation.tables.values()):
        assert set(table["data"]) == {"held out"}
    assert json.loads(json.dumps(evaluation.to_dict(), allow_nan=False)) == evaluation.to_dict()
    scores = evaluation.table("scores")
    assert scores["estimate"].is_between(scores["lower"], scores["upper"]).all()
    with pytest.raises(pc.InputError, match="Did you mean 'alarms'"):
        evaluation.table("alarm")


def test_subgroups_and_spans_of_time_equal_scikit_learn(evaluation, model, unseen):
    women = (unseen.covariates["sex"] == "female").to_numpy()
    rows = model.predict_over_time(unseen).with_columns(y=unseen.dynamic_outcomes["vasopressor"])
    line = evaluation.table("subgroups").filter(outcome="vasopressor", level="female")
    own = rows.filter(np.repeat(women, unseen.lengths))
    assert_close(line["auroc"], roc_auc_score(own["y"], own["vasopressor"]))
    line = evaluation.table("over_time").drop_nulls().row(0, named=True)
    own = rows.filter(pl.col("time").is_between(line["after"], line["until"], "right"))
    assert_close(line["auroc"], roc_auc_score(own["y"], own["vasopressor"]))
    assert evaluation.table("over_time")["labels"].sum() == len(rows)


def test_baselines_are_real_rivals_and_differences_are_paired(evaluation):
    lines = {
        line["baseline"]: line
        for line in evaluation.table("baselines")
        .filter(outcome="vasopressor", metric="auroc")
        .to_dicts()
    }
    assert min(lines[name]["score"] for name in ("logistic regression", "gradient boosting")) > 0.9
    assert max(lines[name]["score"] for name in ("covariates alone", "record length alone")) < 0.68
    line = lines["logistic regression"]
    assert_close(line["difference"], line["model"] - line["score"])
    assert (
        line["difference_upper"] - line["difference_lower"]
        < (line["score_upper"] - line["score_lower"]) / 2
    )


def test_baselines_see_no_test_label_batch_mate_or_later_row(model, train, unseen):
    def predicted(cohort):
        return baselines.baseline_predictions(
            model.schema_, model.tasks_, held(train[:200]), held(cohort), None, 0
        ).predicted

    whole = predicted(unseen)
    relabelled = changed(
        unseen[:50], static_outcomes=lambda y: 1 - y, dynamic_outcomes=lambda y: 1 - y
    )
    is_early = relabelled.shards[0].times <= 9
    for name, own in predicted(relabelled)["death"].items():
        assert_close(own, whole["death"][name][:50])
    for name, own in predicted(relabelled.until(9))["vasopressor"].items():
        assert_close(own, whole["vasopressor"][name][: len(is_early)][is_early])


def test_thinned_baselines_stay_calibrated(model, train, unseen, monkeypatch):
    monkeypatch.setattr(baselines, "_MOST_EXAMPLES", 5000)
    found = baselines.baseline_predictions(
        model.schema_, model.tasks_[1:], held(train), held(train), None, 0
    ).predicted
    for own in found["vasopressor"].values():
        assert 0.85 < own.mean() / train.dynamic_outcomes["vasopressor"].mean() < 1.15


@given(st.integers(0, 2**31))
def test_summaries_equal_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    slices = [
        np.where(rng.random((n, 1)) < 0.4, np.nan, rng.normal(size=(n, 1)))
        for n in (*rng.integers(0, 7, 5), 9)
    ]
    cohort = pc.Cohort.from_arrays(slices, prediction_time=4)
    summariser = Summariser.of(cohort.schema, held(cohort), dynamic=False)
    for own, ours in zip(slices, summariser(cohort.shards[0]), strict=True):
        times = np.flatnonzero(own[:5] == own[:5])
        x = own[times, 0]
        late = x[times >= (times[0] + times[-1]) / 2] if len(x) else x
        expected = (
            [
                x[0],
                x[-1],
                x.min(),
                x.max(),
                x.mean(),
                x.std(),
                late.mean(),
                len(x),
                len(x),
                np.ptp(times),
            ]
            if len(x)
            else [np.nan] * 7 + [0] * 3
        )
        assert_close(ours, expected)


def test_the_three_labels(small, tmp_path):
    model, train, test = small
    test.save(tmp_path / "test.pcc")
    elsewhere = plain(200, 1, range(1000, 1200))
    cases = [
        (train[::-1], None, "training"),
        (train[:100], None, "overlap unchecked"),
        (train[:100], train, "training"),
        (pc.read(tmp_path / "test.pcc"), None, "held out"),
        (test.split()[0], None, "held out"),
        (plain(ids=range(600)).split(0.5, 1)[1], None, "overlap unchecked"),
        (pc.Cohort.concat([test, train[:5]]), None, "overlap unchecked"),
        (elsewhere, None, "overlap unchecked"),
        (elsewhere, train, "held out"),
    ]
    assert [pc.evaluate(model, c, known, **QUICK).data for c, known, _ in cases] == [
        label for *_, label in cases
    ]


def test_people_seen_in_training_are_counted_and_not_scored(small):
    model, train, test = small
    same_ids = changed(train[:7], features=lambda x: x + 1)
    copies = changed(train[7:12], ids=lambda ids: ids + "x", persons=lambda ids: ids + "x")
    evaluation = pc.evaluate(model, pc.Cohort.concat([test, same_ids, copies]), train, **QUICK)
    assert (evaluation.data, list(evaluation.left_out.values())) == ("held out", [12])
    assert evaluation.outcomes == pc.evaluate(model, test[::-1], **QUICK).outcomes
    with pytest.raises(pc.InputError, match="give them other ids"):
        pc.evaluate(model, same_ids, train)
    with pytest.raises(pc.InputError, match="not the cohort that the model was fitted to"):
        pc.evaluate(model, test, train[:100])


@pytest.mark.parametrize("label", [0, 1])
def test_under_20_events_there_are_counts_and_no_scores(small, label):
    model, _, test = small
    is_rare = test.outcomes["y"].to_numpy() == label
    few, enough = (
        pc.evaluate(model, test[~is_rare | (is_rare.cumsum() <= n)], **QUICK) for n in (19, 20)
    )
    assert (few.too_few, few.outcomes["y"]["auroc"], "scores" in few.tables) == (["y"], None, False)
    assert "19" in repr(few) and "AUROC" not in repr(few)
    assert enough.outcomes["y"]["auroc"] > 0.5


def test_many_rows_of_few_people_are_few_events(model, unseen):
    rows = unseen.dynamic_outcomes.group_by("id", maintain_order=True).agg(pl.sum("vasopressor"))[
        "vasopressor"
    ]
    evaluation = pc.evaluate(
        model,
        unseen[((rows == 0) | (rows.rank("ordinal", descending=True) <= 10)).to_numpy()],
        **QUICK,
    )
    assert (
        evaluation.outcomes["vasopressor"]["events"] > 100 and "vasopressor" in evaluation.too_few
    )


def flagged(evaluation, table):
    return evaluation.table(table).filter("flagged")["input"].to_list()


def test_inputs_that_give_the_outcome_away_are_flagged(small):
    model, _, test = small
    assert pc.evaluate(model, test, **QUICK).flags == []
    y, (shard,) = test.outcomes["y"].to_numpy(), test.shards
    by_row, is_even = y[shard.record_of_row], shard.record_of_row % 2 == 0
    leaks = {
        "b": changed(test, features=lambda x: x - 9 * np.outer(by_row, [0, 1, 0])),
        "c": changed(
            test, features=lambda x: np.c_[x[:, :2], np.where(by_row * is_even, x[:, 2], np.nan)]
        ),
        "record length": replace(test, shards=(shard.keep_rows(shard.times < 4 - 2 * by_row),)),
    }
    for name, cohort in leaks.items():
        evaluation = pc.evaluate(model, cohort, **QUICK)
        assert name in flagged(evaluation, "single_inputs") and name in evaluation.flags[0]


def test_shifts_are_flagged_from_the_model_file_alone(small, tmp_path):
    small[0].save(tmp_path / "m.pcm")
    model, other = pc.load(tmp_path / "m.pcm"), plain(seed=1)
    is_even = other.shards[0].record_of_row % 2 == 0
    moved = changed(
        other, features=lambda x: np.c_[x[:, 0], 18 * x[:, 1], np.where(is_even, x[:, 2], np.nan)]
    )
    assert flagged(pc.evaluate(model, other, **QUICK), "shifts") == []
    assert flagged(pc.evaluate(model, moved, **QUICK), "shifts") == ["b", "c"]
    model.reference_ = None
    assert "--train" in pc.evaluate(model, moved, **QUICK).skipped["shifts"]
    assert flagged(pc.evaluate(model, moved, small[1], **QUICK), "shifts") == ["b", "c"]


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from("ABC"), st.integers(1, 28)), max_size=40)
)
def test_splits_by_site_and_date_never_part_a_person(stays):
    stays = [(97, "A", 1), (98, "B", 29), (99, "C", 30), *stays]
    table = pl.DataFrame(
        [(i, p, site, f"2020-01-{day:02}", 2.5) for i, (p, site, day) in enumerate(stays)],
        ["id", "p", "site", "when", "x"],
        orient="row",
    )
    cohort = pc.read(table, id="id", time="when", person="p", groups=["site", "when"])
    assert cohort.features == ["x"]
    assert_close(cohort.groups["when"], [2020 + (day - 1) / 366 for *_, day in stays], 1e-9)
    by_site, named, by_date = (
        cohort.split(by="site"),
        cohort.split(["b"], by="SITE"),
        cohort.split(latest="when"),
    )
    for train, test in (by_site, named, by_date):
        assert not set(train.persons) & set(test.persons)
        assert len(train) + len(test) + counted(test, "in the training data too") == len(stays)
    assert not set(by_site[0].groups["site"]) & set(by_site[1].groups["site"])
    assert set(named[1].groups["site"]) == {"B"}
    assert by_date[0].groups["when"].max() < by_date[1].groups["when"].min()


def test_groups_are_never_inputs(tmp_path):
    cohort = plain(200)
    grouped = plain(200, groups={"fate": np.where(cohort.outcomes["y"], "morgue", "home")})
    model = pc.MultiPar(3).fit(grouped)
    assert model.predict(cohort).equals(pc.MultiPar(3).fit(cohort).predict(cohort))
    model.save(tmp_path / "m.pcm")
    assert b"morgue" not in (tmp_path / "m.pcm").read_bytes()


def test_cross_validation_equals_fitting_each_fold():
    cohort = plain(groups={"site": np.arange(600) % 2})
    evaluation, risks = pc.cross_validate(pc.MultiPar(3), cohort, by="site", **QUICK), np.zeros(600)
    for k in range(2):
        risks[k::2] = pc.MultiPar(3).fit(cohort[1 - k :: 2]).predict(cohort[k::2])["y"]
    y = cohort.outcomes["y"].to_numpy()
    assert (evaluation.data, evaluation.records) == ("held out", 600)
    assert_close(evaluation.outcomes["y"]["auroc"], roc_auc_score(y, risks))
    pairs = [y[k::2].sum() * (1 - y[k::2]).sum() for k in range(2)]
    within = np.average([roc_auc_score(y[k::2], risks[k::2]) for k in range(2)], weights=pairs)
    assert_close(evaluation.outcomes["y"]["auroc_within_sites"], within)
    assert_close(
        evaluation.table("folds").filter(fold="1")["auroc"], roc_auc_score(y[1::2], risks[1::2])
    )


def test_cross_validation_keeps_a_person_s_records_together():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(150, 8)), rng.random(150) < 0.5
    cohort = pc.Cohort.from_arrays(
        list(np.repeat(x, 4, axis=0)[:, None]), outcomes={"y": np.repeat(y, 4)}
    )
    cohort = changed(cohort, persons=lambda ids: (np.arange(600) // 4).astype(str).astype(object))
    evaluation = pc.cross_validate(pc.MultiPar(4), cohort, 2, replicates=100)
    assert evaluation.people == 150
    assert evaluation.table("baselines").filter(metric="auroc")["score"].max() < 0.62


def test_classes_and_values_get_their_own_scores_and_baselines():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(700, 3))
    outcomes = {
        "organ": np.array(["gut", "heart", "lung"])[(2 * x + rng.gumbel(size=x.shape)).argmax(1)],
        "days": 50 + 9 * x[:, 0] + rng.normal(0, 4, 700),
    }
    cohort = pc.Cohort.from_arrays(list(x[:, None]), outcomes=outcomes)
    evaluation = pc.hold_out(pc.MultiPar(6), cohort, 0.4, replicates=100)
    scores = {
        (line["outcome"], line["metric"]): line["estimate"] for line in evaluation.lines("scores")
    }
    assert_close(
        scores["organ", "auroc"],
        np.mean([scores[f"organ={name}", "auroc"] for name in ("gut", "heart", "lung")]),
    )
    peers = evaluation.table("baselines").filter(pl.col("baseline").str.contains("regression"))
    assert (
        peers.filter(metric="r2")["score"][0] > 0.78
        and peers.filter(metric="accuracy")["score"][0] > 0.62
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thresholds": [10]}, "between 0 and 1"),
        ({"replicates": 5}, "at least 100"),
        ({"subgroups": ["race"]}, "no group or covariate"),
        ({"horizons": "1y"}, "time to event"),
        ({"label_lead": -1}, "0 or more"),
        ({"subgroup": "sex"}, "Did you mean"),
    ],
)
def test_bad_options_name_the_cause(model, unseen, options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.evaluate(model, unseen, **options)


def test_copies_with_no_ids_are_recognised_cut_short_or_with_fewer_features():
    train = plain(300)
    model = pc.MultiPar(3).fit(train)
    cases = {
        "training": [train.until(1), train.with_features(["a", "b"]), train[:50]],
        "held out": [plain(300, 1), plain(300, 1).until(1)],
        "overlap unchecked": [plain(300, 1).until(0).with_features(["a"])],
    }
    for label, cohorts in cases.items():
        assert {pc.evaluate(model, c, train, **QUICK).data for c in cohorts} == {label}
    early = pc.MultiPar(3).fit(train.until(1))
    assert pc.evaluate(early, train, train.until(1), **QUICK).data == "training"


def test_our_own_splits_do_not_score_duplicates():
    cohort = plain(300, ids=range(300))
    twins = changed(cohort[:100], ids=lambda ids: ids + "x", persons=lambda ids: ids + "x")
    both = pc.Cohort.concat([cohort, twins])
    train, test = both.split(0.5)
    parted = {id.rstrip("x") for id in train.ids} & {id.rstrip("x") for id in test.ids}
    assert sum(pc.hold_out(pc.MultiPar(3), both, 0.5, **QUICK).left_out.values()) == len(parted)
    evaluation = pc.cross_validate(pc.MultiPar(3), both, 2, **QUICK)
    assert (
        300
        < evaluation.records + 50
        < 400
        == evaluation.records + sum(evaluation.left_out.values())
    )


def test_training_data_with_other_labels_is_refused(small):
    model, train, test = small
    with pytest.raises(pc.InputError, match="same outcomes"):
        pc.evaluate(model, test, changed(train, static_outcomes=lambda y: y[::-1]))


def test_a_filtered_split_and_another_prediction_time_are_named(small):
    model, _, test = small
    assert pc.evaluate(model, test[:200], **QUICK).split.startswith("part of a random 50%")
    (flag,) = pc.evaluate(model, plain(seed=1, gap=0.5), **QUICK).flags
    assert "gap 0.5" in flag and "another task" in flag


def test_a_rare_code_that_gives_the_outcome_away_is_found_among_thousands():
    rng = np.random.default_rng(0)
    x, y = (rng.random((900, 1500)) < 0.1) * 1.0, np.arange(900) % 15 == 0
    x[:, 700] = y
    cohort = pc.Cohort.from_arrays([sp.csr_array(row[None]) for row in x], outcomes={"y": y})
    tasks = [Task(cohort.schema.static_outcomes[0], False, 0)]
    lines = guards.single_inputs(cohort.schema, tasks, held(cohort))
    assert [line["input"] for line in lines if line["flagged"]] == [cohort.features[700]]


def test_a_flag_that_only_events_have_is_found_even_with_few_test_events():
    y = plain().outcomes["y"].to_numpy()
    train, test = plain(covariates={"autopsy": y * (np.arange(600) % 2)}).split(0.05)
    evaluation = pc.evaluate(pc.MultiPar(3).fit(train), test, train, **QUICK)
    assert evaluation.too_few and flagged(evaluation, "single_inputs") == ["autopsy"]
    assert set(evaluation.table("single_inputs")["data"]) == {"training"}
