"""How often the 95% intervals cover a simulated truth, and how fast the bootstrap is.

python benchmarks/intervals.py [coverage | speed | treatments | seeds]
"""

import sys
import time

import numpy as np
from common import machine, marker_cohorts
from scipy.special import expit, stdtrit
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

import phenocourse as pc
from phenocourse.core import survival
from phenocourse.evaluation import metrics
from phenocourse.evaluation.bootstrap import Resamples, Sums, interval, together
from phenocourse.evaluation.concordance import concordance

TRIALS, REPLICATES, POPULATION = 2000, 1000, 1_000_000


def risk_scorer(events, risks, weights, sums):
    given = events, risks, weights, sums
    return together(
        metrics.totals(*given),
        metrics.ranking(*given),
        metrics.calibration(*given),
        lambda counts: {
            name: values[0]
            for name, values in metrics.at_thresholds(*given, np.array([0.2]))(counts).items()
            if name in ("sensitivity", "ppv", "net_benefit")
        },
    )


def binary(rng, people, rows=1):
    """A person's rows share most of their risk, and their luck."""
    person = np.repeat(np.arange(people), rows)
    x = rng.normal(size=people)[person] + 0.3 * rng.normal(size=len(person))
    events = rng.random(people)[person] < expit(1.4 * x - 2.3)
    sums, ones = Sums(person, people), np.ones(len(x))
    own = risk_scorer(events, expit(1.6 * x - 2.3), ones, sums)
    other = metrics.ranking(events, expit(x + 0.7 * rng.normal(size=len(x))), ones, sums)

    def score(counts):
        found = own(counts)
        return found | {"paired auroc": found["auroc"] - other(counts)["auroc"]}

    return score


def censored(rng, people):
    x = rng.normal(size=people)
    ends = np.c_[
        rng.uniform(0, 3, people), rng.exponential(3 * np.exp(-x)), rng.exponential(8, people)
    ]
    times, kinds = ends.min(1), ends.argmin(1)
    state, weights = survival.state_at(times, kinds, 1.0)
    risks, sums = -np.expm1(-np.exp(x) / 3), Sums(np.arange(people), people)
    return together(
        risk_scorer(state == 1, risks, weights, sums),
        concordance(times, state == 1, kinds == 2, risks, sums),
    )


def continuous(rng, people):
    x = rng.normal(size=people)
    return metrics.errors(x + rng.normal(size=people), 1.1 * x, Sums(np.arange(people), people))


CASES = {
    "binary, 1,000 people": (binary, 1000),
    "binary, 200 people": (binary, 200),
    "5 rows each, 1,000 people": (lambda rng, people: binary(rng, people, 5), 1000),
    "censored, 1,000 people": (censored, 1000),
    "continuous, 300 people": (continuous, 300),
}


def coverage():
    rng = np.random.default_rng(0)
    for name, (simulate, people) in CASES.items():
        truth = {k: v[0] for k, v in simulate(rng, POPULATION)(np.ones((POPULATION, 1))).items()}
        covered = dict.fromkeys(truth, 0)
        for trial in range(TRIALS):
            draws = Resamples(people, REPLICATES, trial).draws(simulate(rng, people))
            for metric, own in draws.items():
                _, lower, upper = interval(own)
                covered[metric] += lower is not None and lower <= truth[metric] <= upper
        print(
            name, ", ".join(f"{k} {100 * n / TRIALS:.1f}" for k, n in covered.items()), flush=True
        )


def speed():
    """Both draw their own samples, and give AUROC, AUPRC and the Brier score."""
    rng = np.random.default_rng(0)
    for people, rows in ((400, 1), (4000, 1), (40_000, 1), (4000, 40)):
        person = np.repeat(np.arange(people), rows)
        risks = expit(1.4 * rng.normal(size=len(person)) - (2.3 if rows == 1 else 4.7))
        events = rng.random(len(risks)) < risks

        def ours(person=person, people=people, risks=risks, events=events):
            given = events, risks, np.ones(len(risks)), Sums(person, people)
            Resamples(people, REPLICATES, 0).draws(
                together(metrics.totals(*given), metrics.ranking(*given))
            )

        def loop(people=people, rows=rows, risks=risks, events=events):
            for _ in range(REPLICATES):
                at = (rng.integers(people, size=(people, 1)) * rows + np.arange(rows)).ravel()
                for metric in (roc_auc_score, average_precision_score, brier_score_loss):
                    metric(events[at], risks[at])

        seconds = np.median([[timed(run) for run in (ours, loop)] for _ in range(3)], axis=0)
        print(
            f"{people:,} people of {rows} rows: {seconds[0]:.3f} s, {seconds[1]:.1f} s, "
            f"{seconds[1] / seconds[0]:.0f}x",
            flush=True,
        )


def measure_treatment_coverage(cohort_count=60, record_count=200, refit_count=8):
    """Print the coverage of `compare_treatments`, and its standard error over the true one."""
    plans = {"never": {"drug": 0}, "always": {"drug": 1}}
    population = pc.simulate.confounded(200_000, 1, deaths=True)
    outcomes = [population.under([dose] * 3) for dose in (0, 1)]
    untreated, treated = (
        np.array([values[is_alive[:, -1], -1].mean(), is_alive[:, -1].mean()])
        for values, is_alive in outcomes
    )
    rows = []
    for seed in range(100, 100 + cohort_count):
        cohort = pc.simulate.confounded(record_count, seed, deaths=True).cohort
        model = pc.LinearStateSpace().fit(cohort)
        average = pc.compare_treatments(model, cohort, plans, [3], refits=refit_count).average
        rows.append(average.filter(plan="always")["effect", "lower", "upper"].to_numpy())
    effect, lower, upper = np.transpose(rows, (2, 0, 1))
    covered_counts = ((lower <= treated - untreated) & (treated - untreated <= upper)).sum(0)
    errors = (upper - effect) / stdtrit(refit_count - 1, 0.975)
    ratios = np.sqrt(np.nanmean(errors**2, 0)) / np.nanstd(effect, 0, ddof=1)
    for name, count, ratio in zip(("glucose", "survival"), covered_counts, ratios, strict=True):
        print(f"{name}: {count} of {cohort_count} cover; standard error ratio {ratio:.2f}")


def measure_seed_dependence():
    """Print the linear model's default intervals on two trials, for four seeds."""
    for name, horizons in (("aids", [2, 12]), ("prothro", [2])):
        cohort = marker_cohorts()[name]
        (arm,), model = cohort.schema.treatments, pc.LinearStateSpace().fit(cohort)
        plans = {category: {arm.name: category} for category in arm.categories}
        for seed in range(4):
            effects = pc.compare_treatments(model, cohort, plans, horizons, random_state=seed)
            rows = effects.average.filter(plan=arm.categories[1]).to_dicts()
            texts = (f"{r['feature']} at {r['horizon']:g}: {effects.effect_text(r)}" for r in rows)
            print(name, seed, *texts, sep="; ", flush=True)


def timed(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(machine())
    benchmarks = {
        "coverage": coverage,
        "speed": speed,
        "treatments": measure_treatment_coverage,
        "seeds": measure_seed_dependence,
    }
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
