"""The lasso's scores over all its horizons, beside those of models that take each alone."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort, splits
from phenocourse.evaluation import wording
from phenocourse.evaluation.bootstrap import (
    Draws,
    Resamples,
    Sums,
    interval,
    select_metric,
    subtract_metric,
    with_intervals,
)
from phenocourse.evaluation.families import FamilyScores, family_scores
from phenocourse.evaluation.settings import BASELINE_SEED, FEWEST_EVENTS, Scoring
from phenocourse.evaluation.targets import MODEL
from phenocourse.evaluation.usability import (
    NOT_BETTER_THAN_LAST_VALUE,
    NOT_BETTER_THAN_MEAN,
    get_bound,
)
from phenocourse.horizons.estimator import STILL_SEEN, FusedSparseGroupLasso
from phenocourse.horizons.rivals import rival_fits

Line = dict[str, Any]

TABLE = "across_horizons"
METRICS = {"nmse": "nMSE", "weighted_r": "weighted R"}
# The scores of each horizon's mean.
_NULLS = {"nmse": 1.0, "weighted_r": 0.0}
CARRIED = "carrying baseline forward"
# A variance under this share of the targets' is rounding.
_CONSTANT = 1e-10


@dataclass(frozen=True)
class HorizonScores(FamilyScores):
    """Records by horizons, so that folds can be pooled before the bootstrap."""

    persons: list[str] = field(default_factory=list)
    truth: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    predicted: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def pooled(cls, folds: list[Any]) -> HorizonScores:
        return cls(
            persons=[person for fold in folds for person in fold.persons],
            truth=np.vstack([fold.truth for fold in folds]),
            predicted={
                name: np.vstack([fold.predicted[name] for fold in folds])
                for name in folds[0].predicted
            },
        )

    def tables(self, scoring: Scoring) -> dict[str, list[Line]]:
        """A horizon with too few targets for a score of its own is left out of these too."""
        everyone, person = np.unique(np.array(self.persons, str), return_inverse=True)
        is_known = ~np.isnan(self.truth)
        scored = [
            t
            for t, own in enumerate(is_known.T)
            if len(set(person[own])) >= FEWEST_EVENTS and np.ptp(self.truth[own, t])
        ]
        if not scored:
            return {}
        resamples = Resamples(len(everyone), scoring.replicates, scoring.random_state)
        scorers = {}
        for name, predicted in self.predicted.items():
            sums = [_sums(self.truth[:, t], predicted[:, t], person) for t in scored]
            scorers[name] = partial(_scores, np.stack(sums, axis=1))
        draws = {name: resamples.draws(scorer) for name, scorer in scorers.items()}

        def compare(name: str, metric: str) -> Line:
            own, difference = draws[name][metric], draws[MODEL][metric] - draws[name][metric]
            if name == MODEL:
                own = resamples.refine(own, select_metric(scorers[name], metric), _NULLS[metric])
                difference = difference * np.nan
            else:
                statistic = subtract_metric(scorers[MODEL], scorers[name], metric)
                difference = resamples.refine(difference, statistic, 0)
            bounds = dict(zip(("estimate", "lower", "upper"), interval(own), strict=True))
            return bounds | with_intervals({"difference": difference})

        people = len(set(person[is_known[:, scored].any(1)]))
        sizes = {
            "horizons": len(scored),
            "people": people,
            "with_no_target": len(everyone) - people,
        }
        lines = [
            {"metric": metric, "predictor": name} | sizes | compare(name, metric)
            for metric in METRICS
            for name in draws
        ]
        return {TABLE: lines}

    def findings(self, tables: dict[str, list[Line]]) -> dict[str, str]:
        found: dict[str, str] = {}
        for line in (lines := tables.get(TABLE, [])):
            metric = METRICS[line["metric"]]
            if line["predictor"] == MODEL:
                found[f"{metric} over {horizons_text(line)}"] = wording.estimate(line)
            else:
                found[f"{metric} of {line['predictor']}"] = (
                    f"{wording.score(line['estimate'])}; the model less this is "
                    f"{wording.difference(line)}, {verdict(line)}"
                )
        if lines:
            found["Scored"] = (
                f"{wording.people(lines[0]['people'])}; {lines[0]['with_no_target']:,} more have "
                f"no target at these horizons. {STILL_SEEN}"
            )
        return found

    def find_unusable(self, tables: dict[str, list[Line]]) -> dict[str, str]:
        nmse = {
            line["predictor"]: line for line in tables.get(TABLE, []) if line["metric"] == "nmse"
        }
        if not nmse:
            return {}
        subject = "its horizons as a whole"
        if (get_bound(nmse[MODEL], "upper", "estimate") or 0) >= _NULLS["nmse"]:
            return {subject: NOT_BETTER_THAN_MEAN}
        if CARRIED in nmse and nmse[CARRIED]["difference"] >= 0:
            return {subject: NOT_BETTER_THAN_LAST_VALUE}
        return {}


def horizons_text(line: Line) -> str:
    return f"{line['horizons']} horizon{'s' * (line['horizons'] > 1)}"


def verdict(line: Line) -> str:
    """nMSE is an error, as RMSE is."""
    return wording.verdict(line | {"metric": "rmse"} if line["metric"] == "nmse" else line)


def _sums(truth: np.ndarray, predicted: np.ndarray, person: np.ndarray) -> np.ndarray:
    known = ~np.isnan(truth)
    y, p = ((own[known] - truth[known].mean()) / truth[known].std() for own in (truth, predicted))
    centred, sums = p - p.mean(), Sums(person[known], person.max() + 1)
    return sums.of(np.ones(len(y)), y, centred, y * y, centred**2, y * centred, (y - p) ** 2)


def _scores(sums: np.ndarray, counts: np.ndarray) -> Draws:
    totals = sums @ counts
    y, p, yy, pp, yp, error = totals[1:] / totals[0]
    shares, variance, spread = totals[0] / totals[0].sum(0), yy - y**2, pp - p**2
    # A constant prediction tells nothing, which is a correlation of 0.
    correlation = np.where(spread > _CONSTANT, (yp - y * p) / np.sqrt(variance * spread), 0)
    return {"nmse": (shares * error / variance).sum(0), "weighted_r": (shares * correlation).sum(0)}


@family_scores.register
def _(
    model: FusedSparseGroupLasso, cohort: Cohort, train: Cohort | None, scoring: Scoring
) -> HorizonScores:
    predicted = {MODEL: model.predict(cohort)[model.horizons_].to_numpy()}
    if train is not None and scoring.baselines:
        rng = splits.generator(BASELINE_SEED)
        fits = rival_fits(model.examples(train), model.params_["penalty_folds"], rng)
        for name, (weights, intercepts) in fits.items():
            predicted[name] = np.vstack(
                [x @ weights.T + intercepts for x in model.standardise_inputs(cohort)]
            )
    if model.preparation_.marker and scoring.baselines:
        then = model.preparation_.marker_at_baseline(cohort)[:, None]
        predicted[CARRIED] = np.where(np.isnan(then), [task.mean for task in model.tasks_], then)
    truth = model.targets(cohort)[model.horizons_].to_numpy().astype(float)
    return HorizonScores(persons=cohort.persons, truth=truth, predicted=predicted)
