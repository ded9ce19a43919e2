"""Treatment effects against closed forms and simulated counterfactuals."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from helpers import assert_close, changed
from hypothesis import given, settings
from hypothesis import strategies as st

import phenocourse as pc
from phenocourse.evaluation import caveats, samples
from phenocourse.evaluation.half_samples import HalfSamples
from phenocourse.evaluation.refits import Fit

PLANS = {"never": {"drug": 0}, "always": {"drug": 1}}


@pytest.fixture(scope="module")
def treated():
    return pc.simulate.confounded(3000, deaths=True)


@pytest.fixture(scope="module")
def linear(treated):
    return pc.LinearStateSpace().fit(treated.cohort)


@pytest.mark.parametrize("model", [pc.LinearStateSpace(), pc.DeepMarkov()], ids=repr)
def test_a_drug_that_looks_harmful_is_found_to_help(model, treated):
    cohort, many = treated.cohort, pc.simulate.confounded(40_000, 1, True)
    wide = cohort.to_wide().with_columns(next=pl.col("glucose").shift(-1).over("id"))
    assert wide.filter(drug=1)["next"].mean() > wide.filter(drug=0)["next"].mean() + 5
    (never, left), (always, alive) = (many.under([dose] * 4) for dose in (0, 1))
    plans = PLANS | {"again": {"drug": 0}}
    found = pc.compare_treatments(model.fit(cohort), cohort, plans, [4], refits=0, paths=8)
    glucose, survival = found.average.filter(plan="always")["effect"]
    assert glucose == pytest.approx(
        always[alive[:, -1], -1].mean() - never[left[:, -1], -1].mean(), rel=0.1
    )
    assert survival == pytest.approx(alive[:, -1].mean() - left[:, -1].mean(), abs=0.025)
    assert found.average.filter(plan="never", feature="survival")[0, "mean"] == pytest.approx(
        left[:, -1].mean(), abs=0.02
    )
    assert not found.individual.filter(plan="again")["effect"].to_numpy().any()


@pytest.mark.parametrize(
    "model",
    [pc.LinearStateSpace(), pc.HiddenMarkov(3), pc.HiddenMarkov(2, personalized=True)],
    ids=repr,
)
def test_with_no_death_effects_are_differences_of_forecasts(model):
    cohort = pc.simulate.confounded(300).cohort
    plans = {"late": {"drug": [0, 0, 1]}, "same": {"drug": [0, 0, 1]}, "always": {"drug": 1}}
    found = pc.compare_treatments(
        model.fit(cohort), cohort, plans, steps=3, origin=5, refits=5, paths=128
    )
    late, always = (
        model.forecast(cohort, 3, plans[name], origin=5)["mean"].to_numpy()
        for name in ("late", "always")
    )
    misses = found.individual.filter(plan="always")["effect"].to_numpy() - (always - late)
    assert np.abs(misses).mean() < (1 if getattr(model, "personalized", False) else 1e-8)
    for table in (found.average, found.individual):
        assert not table.filter(plan="same")["effect", "lower", "upper"].to_numpy().any()
    line = found.average.filter(plan="always").row(0, named=True)
    assert line["lower"] < line["effect"] < line["upper"]
    assert "as if nobody died" in found.flags[0]


@settings(max_examples=30, derandomize=True)
@given(st.integers(2, 120), st.integers(1, 40))
def test_half_samples_give_the_exact_variance_of_a_total(person_count, extra_count):
    values = np.random.default_rng(person_count).normal(size=person_count)
    half_samples = HalfSamples.create(person_count, person_count + extra_count)
    counts = np.array([half_samples.get_counts(index) for index in range(len(half_samples))])
    assert (counts.mean(0) == 1).all()
    assert np.var(counts @ values) == pytest.approx(values @ values)


@pytest.mark.parametrize("model", [pc.LinearStateSpace(1), pc.HiddenMarkov(2)], ids=repr)
def test_intervals_do_not_depend_on_the_seed_or_the_order_of_records(model):
    cohort = pc.simulate.confounded(200, deaths=True).cohort
    model.fit(cohort)
    first, second = (
        pc.compare_treatments(model, records, PLANS, [2], refits=8, random_state=seed)
        .average.filter(plan="always")["lower", "upper"]
        .to_numpy()
        for seed, records in enumerate([cohort, cohort[::-1]])
    )
    assert (np.abs(first - second) < 0.02 * np.diff(first)).all()


@pytest.mark.parametrize("is_subsampled", [False, True])
def test_the_interval_of_a_trial_has_the_width_of_the_closed_form(is_subsampled, monkeypatch):
    """Two visits, so that the effect is a difference of means adjusted for the first value."""
    rng, record_count, refit_count = np.random.default_rng(0), 300, 32
    doses, baseline = np.arange(record_count) % 2 * 1.0, rng.normal(size=record_count)
    outcomes = 0.8 * baseline - 0.5 * doses + 0.6 * rng.normal(size=record_count)
    cohort = pc.Cohort.from_arrays(
        list(np.c_[baseline, outcomes][..., None]), treatments={"drug": list(np.c_[doses, doses])}
    )
    model = pc.LinearStateSpace(1).fit(cohort)
    if is_subsampled:
        monkeypatch.setattr(samples, "MOST_CELLS", 1)
    row = pc.compare_treatments(model, cohort, PLANS, [1], refits=refit_count).average[1]
    expected_margin = 1.96 * 0.6 * np.sqrt(4 / record_count)
    assert (row["upper"] - row["effect"])[0] == pytest.approx(expected_margin, rel=0.25)


def test_borderline_intervals_and_stalled_refits_are_flagged():
    average = pl.DataFrame(
        {
            "plan": "b",
            "feature": ["clear", "close", "none"],
            "horizon": 1.0,
            "effect": [3.0, 1.05, 0.2],
        }
    ).with_columns(upper=pl.col("effect") + 1)
    fits = [Fit(None, None, index < 3) for index in range(104)]
    stalled, borderline = caveats.flag_unreliable_intervals(average, fits)
    assert stalled.startswith("3 of the 104 refits stalled")
    assert borderline.startswith("Borderline: close at 1 under 'b'. ")


def test_enumerated_states_give_the_limit_of_sampled_paths():
    cohort = pc.simulate.confounded(300, deaths=True).cohort
    plans = PLANS | {"sampled": {"drug": "1 if glucose > -1 else 1"}}
    for model in (pc.HiddenMarkov(3), pc.HiddenMarkov(3, death="death")):
        average = pc.compare_treatments(
            model.fit(cohort), cohort, plans, [1, 3], refits=0, paths=128
        ).average
        exact, sampled = (average.filter(plan=name)["mean"] for name in ("always", "sampled"))
        np.testing.assert_allclose(exact, sampled, rtol=3e-3)


def test_a_rule_equals_the_simulator_s(linear, treated):
    def following_the_rule(row, usual):
        seen.append(treated._run(lambda at, own: given.get(at, own))[0][:, row])
        given[row] = (seen[-1] > 160) * 1.0
        return given[row]

    seen, given = [], {}
    values, _, ends = treated._run(following_the_rule)
    plans = PLANS | {"rule": {"drug": "1 if Glucose > 160 else 0"}}
    found = pc.compare_treatments(linear, treated.cohort, plans, [4], refits=0, paths=8).average
    assert found.filter(plan="rule")[0, "mean"] == pytest.approx(values[ends > 4, 4].mean(), abs=1)


def test_nothing_after_the_origin_reaches_a_record_s_effect(linear, treated):
    cohort = treated.cohort[:20]
    other = changed(cohort, features=lambda x: x + 30 * (cohort.shards[0].times > 2)[:, None])
    found = [
        pc.compare_treatments(
            linear, own, PLANS, [2], origin=2, train=treated.cohort, refits=0
        ).individual
        for own in (cohort, other, cohort[5])
    ]
    assert found[0].equals(found[1])
    assert_close(found[2]["mean"], found[0].filter(id=cohort.ids[5])["mean"])


def test_a_plan_with_no_support_is_refused(linear, treated):
    def refused(message, model, cohort, plan, **options):
        with pytest.raises(pc.InputError, match=message):
            pc.compare_treatments(
                model, cohort, {"a": {"drug": 0}, "b": plan}, [1, 2], refits=0, **options
            )

    cohort = treated.cohort[:400]
    refused("no support", linear, cohort, {"drug": 0.5})
    refused("far from any", linear, cohort, {"drug": 3})
    refused("A rule must look like", linear, cohort, {"drug": "1 if high"})
    refused("training data", linear, cohort[0], {"drug": 1})
    arms = changed(
        cohort, treatments=lambda u: (cohort.shards[0].record_of_row % 4 == 0)[:, None] * 1.0
    )
    trial = pc.LinearStateSpace().fit(arms)
    assert pc.compare_treatments(trial, arms, PLANS, [2], refits=0).support["rare"].max() == 0
    refused("ever changed to", trial, arms, {"drug": 1}, origin=3)
    refused("made one of its changes", trial, arms, {"drug": [0, 1]})
    refused("made one of its changes", trial, arms, {"drug": "1 if glucose > 160 else 0"})
    late = pc.simulate.pkpd(100).cohort
    refused("began their record with", pc.LinearStateSpace(2).fit(late), late, {"drug": 1})
    with pytest.raises(pc.InputError, match="followed that long"):
        pc.compare_treatments(linear, cohort, PLANS, [40])


def test_other_horizons_and_a_new_cohort_s_deaths_change_no_estimate():
    cohort = pc.simulate.confounded(400, deaths=True).cohort
    model, new = (
        pc.LinearStateSpace(clock="continuous").fit(cohort),
        pc.simulate.confounded(400, 1, True).cohort,
    )
    plans = PLANS | {"rule": {"drug": "1 if glucose > 160 else 0"}}

    def last(cohort, horizons):
        found = pc.compare_treatments(model, cohort, plans, horizons, refits=0)
        assert "not the model's training data" in found.flags[-1]
        return found.average.filter(horizon=2.5)["mean"]

    assert_close(last(new, [0.2, 1, 1.7, 2.5]), last(new, [2.5]), 1e-9)
    assert_close(
        last(changed(new, event_kinds=lambda kinds: 1 - kinds), [2.5]), last(new, [2.5]), 1e-9
    )


def test_paths_that_run_away_are_refused():
    with pytest.raises(pc.InputError, match="without bound"):
        pc.LinearStateSpace().fit(pc.simulate.pkpd(100).cohort).sample(5, 1000)


@pytest.mark.parametrize(
    "simulate", [pc.simulate.confounded, pc.simulate.tumour, pc.simulate.claims]
)
def test_a_simulator_under_the_real_treatments_gives_the_real_record(simulate):
    treated = simulate(30)
    k = treated.cohort.lengths.argmax()
    (shard,) = treated.cohort[k].shards
    assert_close(treated.under(shard.treatments[3:8], 3)[0][k], shard.features[4:9])
    assert not np.allclose(
        *(treated.under(own + 0 * shard.treatments[3:8], 3)[0] for own in (0, 1))
    )


def test_the_command_and_its_page(run, treated):
    cohort = treated.cohort[:300]
    cohort.save("c.pcc")
    run("fit linear c.pcc --out m.pcm --test 0")
    rule = "1 if glucose >= 160 else 0"
    out = run(
        f"compare-treatments m.pcm c.pcc --plan drug=0 --plan '<b>: drug={rule}' --horizons 1,3 "
        "--refits 5 --out e.csv --report e.html"
    ).out
    found = pc.compare_treatments(
        pc.load("m.pcm"), cohort, {"a": {"drug": 0}, "b": {"drug": rule}}, [1, 3], refits=5
    )
    assert_close(pl.read_csv("e.csv")["mean", "lower"], found.average["mean", "lower"])
    page = Path("e.html").read_text("utf-8")
    assert "hidden confounding" in out and "hidden confounding" in page and "<b>" not in page
    assert_close(
        pc.plots.plans(found, id=1).lines[-1].get_ydata(), cohort[0].until(3).to_long()["value"]
    )


def test_survival_far_from_what_happened_is_flagged_from_the_first_row(linear, treated):
    spared = changed(treated.cohort[:400], event_kinds=lambda kinds: 0 * kinds)
    found = pc.compare_treatments(linear, spared, PLANS, [6], refits=0, paths=2)
    assert "100% of these people survived" in " ".join(found.flags)
