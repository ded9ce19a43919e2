"""DeepMarkov's forecasts and likelihoods, and treatment effects under it and the linear model.

python benchmarks/deep_markov.py [cohorts | maps | pkpd | confounding | coverage | tumour | trials]
"""

import logging
import sys
import time
import warnings
from itertools import product

import numpy as np
import polars as pl
from common import machine, marker_cohorts, physionet2012

import phenocourse as pc
from phenocourse.simulate.treated import LARGEST_TUMOUR

DAYS = {0: 1, 1: 1, 3: 3, 7: 5, 14: 9, 27: 17, 44: 18}
ALL = pl.col("feature") == "all features"


def cohorts():
    """The same five folds of people for both models."""
    for name, cohort in marker_cohorts().items():
        for model in (pc.LinearStateSpace(), pc.DeepMarkov()):
            found = pc.cross_validate(model, cohort, random_state=11)
            lines = found.table("forecasts").filter(ALL)
            columns = ("crps_ratio", "crps_ratio_lower", "crps_ratio_upper", "coverage")
            print(
                name,
                model,
                f"{found.table('likelihood')[0, 'log_likelihood']:.3f}",
                *(f"{c} {lines[c].round(3).to_list()}" for c in columns),
                flush=True,
            )


def maps():
    """Held-out log-likelihood of a record, and its paired difference from linear maps."""
    for name, cohort in (
        ("claims", pc.simulate.claims().cohort),
        ("2012 set a", physionet2012("a").with_outcomes([])),
    ):
        (train, test), first = cohort.split(0.2), None
        for transition, emission in product(("linear", "gated"), ("linear", "nonlinear")):
            start = time.perf_counter()
            model = pc.DeepMarkov(transition=transition, emission=emission).fit(train)
            seconds, found = time.perf_counter() - start, model.log_likelihood(test)
            first = found if first is None else first
            margin = 1.96 * (found - first).std() / np.sqrt(len(found))
            print(
                f"{name}, {transition}, {emission}: {found.mean():.1f}, "
                f"{(found - first).mean():+.1f} ± {margin:.1f}; {seconds:.0f} s, "
                f"{model.result_.status}",
                flush=True,
            )


def pkpd():
    """From the first five rows to the other 15, under the drug that each then had."""
    for records, transition in product((100, 1000), ("linear", "gated", "pkpd")):
        found = []
        for seed in range(100, 103):
            train, test = (
                pc.simulate.pkpd(n, seed + offset).cohort
                for n, offset in ((records, 0), (1000, 1000))
            )
            model = pc.DeepMarkov(transition=transition).fit(train)
            plan = test.shards[0].treatments.reshape(1000, 20, 1)[:, 4:19]
            misses = (
                model.forecast(test, 15, plan, origin=4)["mean"].to_numpy()
                - np.array(test.to_arrays())[:, 5:].ravel()
            )
            found.append((np.sqrt(np.mean(misses**2)), -model.log_likelihood(test).mean()))
        print(
            records,
            transition,
            "RMSE",
            np.round(found, 2)[:, 0],
            "NLL",
            np.round(found, 1)[:, 1],
            flush=True,
        )


def confounding():
    """Always treating, less never, after six visits. The truth is from 100,000 people."""
    plans = {"never": {"drug": 0}, "always": {"drug": 1}}
    for deaths in (False, True):
        many = pc.simulate.confounded(100_000, 0, deaths)
        (never, left), (always, alive) = (many.under([dose] * 6) for dose in (0, 1))
        naive = (
            many.cohort.to_wide()
            .with_columns(next=pl.col("glucose").shift(-1).over("id"))
            .group_by("drug")
            .agg(pl.mean("next"))
            .sort("drug")["next"]
            .diff()[1]
        )
        print(
            f"Deaths {deaths}: truth "
            f"{always[alive[:, -1], -1].mean() - never[left[:, -1], -1].mean():.1f}, survival "
            f"{alive[:, -1].mean() - left[:, -1].mean():+.3f}; naive {naive:+.1f}"
        )
        for model in (pc.LinearStateSpace(), pc.DeepMarkov()):
            found = []
            for seed in range(100, 103):
                cohort = pc.simulate.confounded(5000, seed, deaths).cohort
                effects = pc.compare_treatments(model.fit(cohort), cohort, plans, [6], refits=0)
                found.append(effects.average.filter(plan="always")["effect"].round(3).to_list())
            print(" ", model, found, flush=True)


def coverage():
    """How often the linear model's interval holds the true effect after three visits."""
    truth, hits = -20 * 0.35 * (1 + 0.7 + 0.7**2), []
    for seed in range(100, 160):
        cohort = pc.simulate.confounded(400, seed).cohort
        plans = {"never": {"drug": 0}, "always": {"drug": 1}}
        found = pc.compare_treatments(
            pc.LinearStateSpace().fit(cohort), cohort, plans, [3], paths=2
        )
        hits.append(found.average[1, "lower"] <= truth <= found.average[1, "upper"])
    print(f"{sum(hits)} of {len(hits)} intervals cover")


def tumour():
    """100 RMSE / 1150: of all four choices a day ahead, and of one dose slid across six days."""
    ahead = {
        1: [np.array([[a, b]]) for a in (0, 1) for b in (0, 1)],
        6: [np.eye(12)[at].reshape(6, 2) for at in range(10)],
    }
    for confounding in (0, 2, 4):
        found = []
        for seed in range(100, 105):
            model = pc.DeepMarkov(transition="pkpd", scale="log", max_epochs=15).fit(
                pc.simulate.tumour(10_000, confounding, seed).cohort
            )
            test = pc.simulate.tumour(1000, confounding, seed + 1000)
            found.append([tumour_errors(model, test, plans) for plans in ahead.values()])
        print(
            f"Confounding {confounding}: model, last value at 1 and 6 days",
            np.mean(found, 0).round(3).tolist(),
            np.std(found, 0).round(3).tolist(),
            flush=True,
        )


def tumour_errors(model, test, plans):
    """Each origin stands for some days. The errors are largest in the first few."""
    misses, weights, cohort = [], [], test.cohort
    for (origin, days), plan in product(DAYS.items(), plans):
        is_in = cohort.lengths > origin + 1
        truth, own = test.under(plan, origin)[0][is_in, -1, 0], cohort[is_in].until(origin)
        guess = model.forecast(
            own, len(plan), dict(zip(("chemotherapy", "radiotherapy"), plan.T, strict=True))
        ).filter(step=len(plan))["mean"]
        misses.append(
            [
                guess.to_numpy().clip(0, LARGEST_TUMOUR) - truth,
                own.shards[0].features[origin :: origin + 1, 0] - truth,
            ]
        )
        weights += [days] * len(truth)
    return 100 * np.sqrt(np.average(np.square(np.hstack(misses)), 1, weights)) / LARGEST_TUMOUR


def trials():
    """Beside a mixed model of the later values on the first, time and arm, and Kaplan-Meier."""
    import statsmodels.formula.api as smf
    from statsmodels.duration.survfunc import SurvfuncRight

    for name, horizon in (("prothro", 2), ("aids", 12)):
        cohort = marker_cohorts()[name]
        (arm,), (marker,) = cohort.schema.treatments, cohort.features
        wide = cohort.to_wide().with_columns(
            y=marker,
            first=pl.first(marker).over("id"),
            second=pl.col(arm.name) == arm.categories[1],
            t=pl.col("time") - horizon,
        )
        later = wide.filter(pl.col("time") > 0).to_pandas()
        mixed = smf.mixedlm(
            "y ~ first + second * t", later, groups=later["id"], re_formula="~t"
        ).fit(method="powell")
        ends = wide.unique("id")
        estimates = (
            SurvfuncRight(*ends.filter(second=side)["follow_up", "death"].to_numpy().T)
            for side in (False, True)
        )
        curves = [curve.surv_prob[curve.surv_times <= horizon][-1] for curve in estimates]
        print(
            f"{name}, {arm.categories[1]} less {arm.categories[0]} at {horizon}: mixed model "
            f"{mixed.params['second[T.True]']:.2f}",
            mixed.conf_int().loc["second[T.True]"].round(2).tolist(),
            "Kaplan-Meier",
            np.round(curves, 3),
        )
        for model in (pc.LinearStateSpace(), pc.DeepMarkov()):
            effects = pc.compare_treatments(
                model.fit(cohort),
                cohort,
                {own: {arm.name: own} for own in arm.categories},
                [horizon],
            )
            print(
                " ",
                model,
                effects.average.select(
                    "feature", pl.col("mean", "effect", "lower", "upper").round(3)
                ).rows(),
                flush=True,
            )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(machine())
    runs = {
        run.__name__: run for run in (cohorts, maps, pkpd, confounding, coverage, tumour, trials)
    }
    for name in sys.argv[1:] or runs:
        runs[name]()
