"""The warning not to use a model, and verdicts that do not depend on the seed."""

import numpy as np
import pytest
from helpers import changed

import phenocourse as pc
from phenocourse.cli.printing import print_evaluation
from phenocourse.evaluation.bootstrap import Resamples, interval


def simulate_outcomes(seed):
    """Feature 0 predicts the outcomes whose names start with "real", and no others."""
    rng, count = np.random.default_rng(seed), 500
    x, noise = rng.normal(size=(2, count, 3))
    event_times = rng.exponential(size=count)
    outcomes = {
        "real event": x[:, 0] + noise[:, 0] > 0,
        "real value": x[:, 0] + noise[:, 0],
        "event": noise[:, 1] > 0,
        "value": noise[:, 2],
        "class": rng.choice(["a", "b", "c"], count),
        "death": event_times < 2,
    }
    return pc.Cohort.from_arrays(
        list(x[:, None]),
        outcomes=outcomes,
        ids=[f"{seed}-{index}" for index in range(count)],
        prediction_time=0,
        follow_up=event_times.clip(0, 2),
        event="death",
    )


def test_each_kind_of_outcome_at_chance_says_do_not_use(capsys):
    model, test = pc.MultiPar(3).fit(simulate_outcomes(0)), simulate_outcomes(1)
    evaluation = pc.evaluate(model, test, replicates=200)
    expected = {"event", "value", "class=a", "class=b", "class=c", "death"}
    assert set(evaluation.do_not_use) == expected
    print_evaluation(evaluation)
    report = pc.report(model, test, evaluation=evaluation, repeats=0)
    for text in (capsys.readouterr().out, repr(evaluation), evaluation._repr_html_(), report.html):
        assert text.count("Do not use") == len(expected)
    assert report.sections[0].blocks[0].lead.startswith("Do not use")


def test_a_lasso_no_better_than_the_mean_says_do_not_use():
    train, test = pc.simulate.progression(400).cohort.split(0.5)
    model = pc.FusedSparseGroupLasso(halves=0).fit(train)
    assert pc.evaluate(model, test, replicates=100).do_not_use == {}
    shuffled = changed(test, static_outcomes=np.random.default_rng(0).permutation)
    unusable = pc.evaluate(model, shuffled, replicates=100).do_not_use
    assert set(unusable) == {*model.horizons_, "its horizons as a whole"}


@pytest.mark.parametrize(
    ("correlation", "reasons"), [(0, ["the mean"]), (0.6, []), (0.999, ["the last value"])]
)
def test_forecasts_no_better_than_a_trivial_one_say_do_not_use(correlation, reasons):
    """Three states are too few for a slow, smooth series."""
    series = np.random.default_rng(0).normal(size=(300, 8, 1))
    for row in range(1, 8):
        innovation = np.sqrt(1 - correlation**2) * series[:, row]
        series[:, row] = correlation * series[:, row - 1] + innovation
    train, test = pc.Cohort.from_arrays(list(series)).split(0.5)
    model = pc.HiddenMarkov(3, starts=1, tolerance=1e-3).fit(train)
    found = pc.evaluate(model, test, ahead=1, replicates=100).do_not_use.values()
    assert len(found) == len(reasons)
    assert all(words in reason for words, reason in zip(reasons, found, strict=True))


@pytest.mark.parametrize("z_score", [1.88, 2.04])
def test_a_close_verdict_is_the_same_for_every_seed(z_score):
    """The bootstrap mean of symmetric values is nearly normal, so its verdict turns at 1.96."""
    values = np.linspace(-1, 1, 100)
    values = values / values.std() + z_score / 10
    first_verdicts, verdicts = set(), set()
    for seed in range(20):
        resamples = Resamples(100, 1000, seed)
        draws = resamples.draws(lambda counts: {"mean": values @ counts / 100})["mean"]
        refined = resamples.refine(draws, lambda counts: values @ counts / 100, 0)
        first_verdicts.add(interval(draws)[1] > 0)
        verdicts.add(interval(refined)[1] > 0)
    assert first_verdicts == {True, False} and verdicts == {z_score > 1.96}


def test_baselines_do_not_depend_on_the_seed():
    train, test = pc.simulate.progression(200).cohort.split(0.5)
    model = pc.FusedSparseGroupLasso(outcomes=["score_1"], halves=0).fit(train)
    first, second = (pc.evaluate(model, test, train, random_state=seed) for seed in (1, 2))
    for table, column in (("baselines", "score"), ("across_horizons", "estimate")):
        assert first.table(table)[column].equals(second.table(table)[column])
    assert not first.table("scores")["lower"].equals(second.table("scores")["lower"])


@pytest.mark.parametrize(("signal", "expected"), [(0, {"ordering samples"}), (2, set())])
def test_an_ordering_of_noise_says_do_not_use(signal, expected):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(240, 1, 8)) + signal * rng.uniform(-1, 1, (240, 1, 1))
    train, test = pc.Cohort.from_arrays(list(values)).split(0.5)
    model = pc.Pseudotime(refits=2).fit(train)
    assert set(pc.evaluate(model, test, replicates=100).do_not_use) == expected
