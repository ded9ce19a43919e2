"""Each metric, and each replicate of it, against a peer or a plain loop."""

import numpy as np
import pytest
from helpers import assert_close, compute_concordance, estimate_incidence
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn import metrics as peer
from sklearn.linear_model import LogisticRegression
from statsmodels.duration.hazard_regression import PHReg

import phenocourse as pc
from phenocourse.core import survival
from phenocourse.core.tasks import Task
from phenocourse.evaluation import metrics
from phenocourse.evaluation.alarms import Onsets
from phenocourse.evaluation.bootstrap import Resamples, Sums, interval, together
from phenocourse.evaluation.concordance import concordance
from phenocourse.evaluation.cox import Cox

seeds = st.integers(0, 2**31)


def resampled(rng, lines=120, people=40):
    """Lines of people, a replicate's counts, and the lines that it stands for."""
    person, counts = rng.integers(people, size=lines), rng.integers(0, 4, (people, 1)) * 1.0
    return Sums(person, people), counts, np.repeat(np.arange(lines), counts[person, 0].astype(int))


def one(scorer, counts):
    return {name: values[..., 0] for name, values in scorer(counts).items()}


@given(seeds, st.sampled_from([1, 6]))
def test_scores_of_risks_equal_scikit_learn_s(seed, digits):
    rng = np.random.default_rng(seed)
    sums, counts, at = resampled(rng)
    risks = rng.random(120).round(digits)
    events, weights = rng.random(120) < risks, rng.choice([0, 1, 2.5], 120, p=[0.1, 0.6, 0.3])
    given = events, risks, weights, sums
    ours = one(together(metrics.ranking(*given), metrics.totals(*given)), counts)
    ours |= one(metrics.at_thresholds(*given, np.array([0.3])), counts)
    y, p, w = events[at], risks[at], {"sample_weight": weights[at]}
    (_, false), (_, true) = peer.confusion_matrix(y, p >= 0.3, normalize="all", **w)
    expected = {
        "auroc": peer.roc_auc_score(y, p, **w),
        "auprc": peer.average_precision_score(y, p, **w),
        "brier": peer.brier_score_loss(y, p, **w),
        "sensitivity": peer.recall_score(y, p >= 0.3, **w),
        "specificity": peer.recall_score(~y, p < 0.3, **w),
        "ppv": peer.precision_score(y, p >= 0.3, **w),
        "npv": peer.precision_score(~y, p < 0.3, **w),
        "net_benefit": true - false * 0.3 / 0.7,
    }
    for name, value in expected.items():
        assert_close(ours[name], value, 1e-9)


def test_calibration_equals_a_logistic_regression():
    rng = np.random.default_rng(0)
    x = rng.normal(-1, 1.5, 3000)
    events, sums = rng.random(3000) < expit(0.6 * x + 0.3), Sums(np.arange(3000), 3000)
    scorer = metrics.calibration(events, expit(x), np.ones(3000), sums)
    # A replicate takes one Newton step, and so is only close.
    for counts, tolerance in ((np.ones(3000), 1e-5), (rng.poisson(1, 3000) * 1.0, 3e-3)):
        fit = LogisticRegression(alpha=0, tol=1e-10).fit(x[:, None], events, counts)
        shift = brentq(lambda a, counts=counts: counts @ (events - expit(x + a)), -5, 5)
        assert_close(
            list(one(scorer, counts[:, None]).values()), [fit.coef_[0, 0], shift], tolerance
        )
    perfect = metrics.calibration(x > 0, expit(x), np.ones(3000), sums)
    assert np.isnan(Resamples(3000, 100, 0).estimates(perfect)["calibration_slope"])


@given(seeds)
def test_scores_of_values_and_classes_equal_scikit_learn_s(seed):
    rng = np.random.default_rng(seed)
    sums, counts, at = resampled(rng)
    x = rng.normal(1e4, 2, 120)
    y = x + rng.normal(1, 1, 120)
    expected = [
        f(y[at], x[at])
        for f in (peer.root_mean_squared_error, peer.mean_absolute_error, peer.r2_score)
    ]
    expected += [
        np.corrcoef(x[at], y[at])[0, 1],
        np.polyfit(x[at], y[at], 1)[0],
        np.mean((y - x)[at]),
    ]
    assert_close(list(one(metrics.errors(y, x, sums), counts).values()), expected, 1e-8)
    labels, chances = rng.integers(3, size=120), rng.dirichlet([2, 2, 2], 120)
    y, p = labels[at], chances[at]
    expected = [
        peer.accuracy_score(y, p.argmax(1)),
        peer.log_loss(y, p),
        peer.brier_score_loss(y, p),
    ]
    assert_close(list(one(metrics.classes(labels, chances, sums), counts).values()), expected, 1e-8)


@given(seeds, st.integers(2, 3), st.sampled_from([0, 6]))
def test_concordance_equals_the_pairwise_count(seed, kinds, digits):
    rng = np.random.default_rng(seed)
    sums, counts, at = resampled(rng)
    times, risks = rng.exponential(5, (2, 120)).round(digits)
    kind = rng.integers(kinds, size=120)
    ours = one(concordance(times, kind == 1, kind == 2, risks, sums), counts)["concordance"]
    # Those with a competing event never have this one.
    assert_close(
        ours,
        compute_concordance(np.where(kind == 2, 1e9, times)[at], risks[at], kind[at] == 1),
        1e-9,
    )


@given(seeds)
def test_curves_equal_statsmodels_and_weights_give_the_same_risk(seed):
    rng = np.random.default_rng(seed)
    times, kinds = rng.exponential(5, 150), rng.integers(3, size=150)
    at, tied = np.array([1.0, 4.0]), np.ceil(times)
    incidence = estimate_incidence(times, kinds, 2, at)
    assert_close(survival.cumulative_incidence(times, kinds, kinds == 2, at), incidence, 1e-9)
    free = 1 - estimate_incidence(tied, kinds > 0, 1, at)
    assert_close(1 - survival.cumulative_incidence(tied, kinds, kinds > 0, at), free, 1e-9)
    state, weights = survival.state_at(tied, kinds, 4.0)
    risk = survival.cumulative_incidence(tied, kinds, kinds == 2, at)[1]
    assert_close([weights.mean(), np.mean(weights * (state == 2))], [1, risk], 1e-9)


def test_the_censored_brier_score_finds_the_uncensored_one():
    rng = np.random.default_rng(0)
    x = rng.normal(size=100_000)
    times, lost, risks = rng.exponential(np.exp(-x)), rng.exponential(1, len(x)), expit(x)
    state, weights = survival.state_at(np.minimum(times, lost), times < lost, 1.0)
    given = state == 1, risks, weights, Sums(np.zeros(len(x), int), 1)
    ours = one(together(metrics.totals(*given), metrics.ranking(*given)), np.ones((1, 1)))
    truth = [f(times <= 1, risks) for f in (peer.brier_score_loss, peer.roc_auc_score)]
    assert_close([ours["brier"], ours["auroc"]], truth, 3e-3)


def test_cox_equals_statsmodels():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    times, events = rng.exponential(np.exp(-x[:, 0])), rng.random(300) < 0.7
    ours, theirs = Cox.fit(x, times + 1j * events, 1, 0), PHReg(times, x, events).fit()
    assert_close(ours.weights[:, 0], theirs.params, 1e-3)
    at = np.sort(times)[[100, 200]]
    # statsmodels gives the cumulative hazard just before each event time.
    event_times, hazards, _ = theirs.baseline_cumulative_hazard[0]
    hazard = hazards[np.searchsorted(event_times, at, "right")]
    expected = np.exp(-np.outer(np.exp(x @ theirs.params), hazard))
    assert_close(ours.incidence(x, at)[..., 0], expected, 1e-3)


def challenge_utility(labels, alarms):
    """The published table, hour by hour."""
    total = 0
    for hour, alarm in enumerate(alarms):
        d = hour - (np.argmax(labels) + 6)
        if not labels.any():
            total += -0.05 * alarm
        elif d <= -6:
            total += max((d + 12) / 6, -0.05) * alarm
        elif d <= 3:
            total += (3 - d) / 9 if alarm else -2 * (d + 6) / 9
    return total


@given(seeds)
def test_utility_and_lead_times_equal_plain_loops(seed):
    rng = np.random.default_rng(seed)
    labels = [
        np.arange(n) >= start
        for n, start in zip(
            rng.integers(20, 40, 12), [5, 99, 0, *rng.integers(0, 60, 9)], strict=True
        )
    ]
    risks = [rng.random(len(own)) ** 6 for own in labels]
    cohort = pc.Cohort.from_arrays(
        [own[:, None] for own in risks], outcomes={"SepsisLabel": labels}
    )
    task = Task(cohort.schema.dynamic_outcomes[0], True, 0)
    onsets = Onsets(task, cohort.shards[0], np.arange(12), None, None)
    (line,) = onsets.table(np.concatenate(risks), Resamples(12, 100, 0), [0.6])

    def total(alarms):
        return sum(map(challenge_utility, labels, alarms, strict=False))

    offsets = [np.arange(len(own)) - own.argmax() - 6 for own in labels]
    best = total(
        [(d >= -12) & (d <= 3) & own.any() for d, own in zip(offsets, labels, strict=True)]
    )
    alarms, silent = [own >= 0.6 for own in risks], total([own * 0 for own in risks])
    assert_close(line["utility"], (total(alarms) - silent) / (best - silent), 1e-9)
    always = total([own >= 0 for own in risks])
    assert_close(line["always_alarm_utility"], (always - silent) / (best - silent), 1e-9)
    new = [
        (own.argmax() + 6, a)
        for own, a in zip(labels, alarms, strict=True)
        if own.any() and not own[0]
    ]
    leads = [onset - a.argmax() for onset, a in new if a[:onset].any()]
    assert line["lead_time"] == (np.median(leads) if leads else None)
    false = [a.any() for own, a in zip(labels, alarms, strict=True) if not own.any()]
    assert_close([line["warned"], line["false_alarms"]], [len(leads) / len(new), np.mean(false)])


@pytest.mark.parametrize("rows", [1, 4])
def test_intervals_cover_the_truth(rows):
    """With 4 alike rows a person, intervals over rows would cover two times in three."""
    rng = np.random.default_rng(0)

    def scorer(people):
        person, x = np.repeat(np.arange(people), rows), rng.normal(-1, 1.3, people)
        events = (rng.random(people) < expit(x))[person]
        given = events, expit(1.2 * x)[person], np.ones(len(person)), Sums(person, people)
        return together(
            metrics.totals(*given), metrics.ranking(*given), metrics.calibration(*given)
        )

    truth = one(scorer(400_000), np.ones((400_000, 1)))
    assert_close([truth["calibration_slope"], logit(truth["prevalence"])], [1 / 1.2, -0.76], 0.01)
    resamples, covered = Resamples(400, 400, 0), []
    for _ in range(1500):
        bounds = {name: interval(own) for name, own in resamples.draws(scorer(400)).items()}
        covered.append([low <= truth[name] <= high for name, (_, low, high) in bounds.items()])
    assert (np.abs(np.mean(covered, axis=0) - 0.95) <= 0.02).all()
