"""MultiPar on times to event, by cross-validation, beside statsmodels' Cox model on last values.

python benchmarks/time_to_event.py [pbcseq | defaults]
"""

import sys

import numpy as np
import pandas as pd
from common import data_file, machine
from statsmodels.duration.hazard_regression import PHReg

import phenocourse as pc
from phenocourse.cohort.shard import carried_forward
from phenocourse.core import survival
from phenocourse.core.time_to_event import TimeToEvent
from phenocourse.evaluation import metrics
from phenocourse.evaluation.bootstrap import Resamples, Sums, interval, together
from phenocourse.evaluation.concordance import concordance

YEAR, FOLDS, REPEATS = 365.25, 5, 5
HORIZONS = np.array([1, 3, 5]) * YEAR
LABS = "bili albumin protime ast alk.phos platelet chol ascites hepato spiders edema stage"


def read(name, **options):
    return pc.read(data_file(f"cohorts/{name}.csv"), **options)


def mayo_inputs(cohort):
    """The five terms of the Mayo model, which was built on these very patients."""
    (shard,) = cohort.shards
    last = carried_forward(shard.features, shard.offsets)[shard.offsets[1:] - 1]
    frame = pd.DataFrame(last, columns=cohort.features)
    return np.log(frame[["bili", "albumin", "protime"]]).assign(
        edema=frame["edema"], age=cohort.covariates["age"].to_numpy()
    )


def cox_risks(train, test):
    """A model for each kind of event, combined into the cumulative incidence of death."""
    (shard,), times = train.shards, np.arange(0, HORIZONS[-1] + 1, YEAR / 40)
    hazards = []
    for kind in (1, 2):
        inputs = mayo_inputs(train).to_numpy()
        model = PHReg(shard.follow_up, inputs, shard.event_kinds == kind, ties="efron").fit()
        event_times, baseline, _ = model.baseline_cumulative_hazard[0]
        # statsmodels gives the cumulative hazard just before each event time.
        index = np.searchsorted(event_times, times, "right").clip(None, len(baseline) - 1)
        relative_risks = np.exp(mayo_inputs(test).to_numpy() @ model.params)
        hazards.append(np.outer(relative_risks, np.diff(baseline[index])))
    spent = times[1:] <= HORIZONS[:, None] + 1e-6
    return survival.incidence_from_hazards(np.stack(hazards, axis=1), spent)[..., 2]


def pbcseq():
    cohort = read(
        "pbcseq",
        id="id",
        time="day",
        time_unit="days",
        features=LABS.split(),
        covariates=["age", "sex"],
        follow_up="futime",
        event="status",
        prediction_time="2y",
        horizon="5y",
    )
    (shard,), size = cohort.shards, len(cohort)
    times, kinds, sums = shard.follow_up, shard.event_kinds, Sums(np.arange(size), size)
    resamples, draws = Resamples(size, 1000, 0), {}
    for repeat in range(REPEATS):
        fold = np.random.default_rng(repeat).permutation(size) % FOLDS
        risks = {name: np.zeros((size, len(HORIZONS))) for name in ("MultiPar", "Cox")}
        for k in range(FOLDS):
            train, test = cohort[fold != k], cohort[fold == k]
            ours = pc.MultiPar(4).fit(train).predict_by_horizon(test, HORIZONS)
            risks["MultiPar"][fold == k] = ours["status=2"].to_numpy().reshape(len(test), -1)
            risks["Cox"][fold == k] = cox_risks(train, test)
        for name, own in risks.items():
            for horizon, risk in zip(HORIZONS, own.T, strict=True):
                state, weights = survival.state_at(times, kinds, horizon)
                given = state == 2, risk, weights, sums
                scorer = together(
                    metrics.totals(*given),
                    metrics.ranking(*given),
                    concordance(times, state == 2, kinds == 1, risk, sums),
                )
                for metric, values in resamples.draws(scorer).items():
                    if metric in ("concordance", "auroc", "brier"):
                        draws.setdefault((horizon, metric), {}).setdefault(name, []).append(values)
    print(
        f"{size} people; deaths by each horizon:",
        [int(((kinds == 2) & (times <= h)).sum()) for h in HORIZONS],
    )
    for (horizon, metric), own in draws.items():
        ours, theirs = (np.mean(values, axis=0) for values in own.values())
        gap = "{:+.3f} ({:+.3f} to {:+.3f})".format(*interval(ours - theirs))
        print(f"{horizon / YEAR:g} y, {metric}: MultiPar {ours[0]:.3f}, Cox {theirs[0]:.3f}, {gap}")
    evaluation = pc.cross_validate(pc.MultiPar(4), cohort)
    for line in evaluation.lines("baselines", "status=2"):
        print({key: round(v, 3) if isinstance(v, float) else v for key, v in line.items()})


def defaults():
    """The share of the ridge that a hazard's head gets was chosen on these."""
    baseline = "cd40 cd80 age wtkg karnof preanti symptom str2 drugs treat"
    cohorts = {
        "aids": (
            2,
            read(
                "aids",
                id="patient",
                time="obstime",
                time_unit="months",
                features=["CD4"],
                covariates=["drug", "gender", "prevOI", "AZT"],
                follow_up="Time",
                event="death",
                prediction_time=2,
            ),
        ),
        "prothro": (
            2,
            read(
                "prothro",
                id="id",
                time="time",
                time_unit="years",
                features=["pro"],
                covariates=["treat"],
                follow_up="Time",
                event="death",
                prediction_time=0.5,
            ),
        ),
        "actg175": (
            8,
            read(
                "actg175",
                id="pidnum",
                time_unit="days",
                features=baseline.split(),
                follow_up="days",
                event="cens",
            ),
        ),
    }
    usual = TimeToEvent.ridge_share
    for name, (rank, cohort) in cohorts.items():
        for share in (1.0, 0.1, usual):
            TimeToEvent.ridge_share = share
            found = pc.cross_validate(pc.MultiPar(rank), cohort, baselines=share == usual)
            (own,) = found.outcomes.values()
            print(
                name,
                share,
                *(f"{own[m]:.3f}" for m in ("concordance", "brier", "calibration_slope")),
            )
        for line in found.lines("baselines"):
            if line["metric"] in ("concordance", "brier") and "alone" not in line["baseline"]:
                print(
                    f"  {line['baseline']}, {line['metric']}: {line['score']:.3f}; difference "
                    f"{line['difference_lower']:+.3f} to {line['difference_upper']:+.3f}"
                )


if __name__ == "__main__":
    print(machine())
    for name in sys.argv[1:] or ["pbcseq", "defaults"]:
        {"pbcseq": pbcseq, "defaults": defaults}[name]()
