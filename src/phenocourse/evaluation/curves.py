"""The points of calibration, ROC and decision curves, and the table of thresholds."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from phenocourse.evaluation import metrics
from phenocourse.evaluation.bootstrap import Resamples, Scorer, with_intervals
from phenocourse.evaluation.persistence import PERSISTENCE
from phenocourse.evaluation.settings import SMALLEST_COUNT
from phenocourse.evaluation.targets import MODEL, Target

Line = dict[str, Any]

_BINS, _CURVE_POINTS, _DECISION_POINTS = 10, 100, 40


def calibration_curve(target: Target, resamples: Resamples) -> Iterator[Line]:
    """Tenths of the predictions, joined where they hold too few people."""
    values = target.values()
    place = np.searchsorted(
        _cuts(target, values, np.quantile(values, np.arange(1, _BINS) / _BINS)), values, "right"
    )
    bins = int(place.max()) + 1
    observed, total = (target.sums.by(place, bins, target.weights * v) for v in (target.truth, 1))
    draws = resamples.draws(lambda counts: {"observed": (observed @ counts) / (total @ counts)})
    for at, own in enumerate(draws["observed"]):
        is_in = place == at
        predicted = float(np.average(values[is_in], weights=target.weights[is_in]))
        sizes = {"people": target.people(is_in), "fewest_people": _fewest(target, is_in)}
        yield sizes | {"predicted": predicted} | with_intervals({"observed": own})


def roc_curves(target: Target, resamples: Resamples) -> Iterator[Line]:
    """Each step takes in several people with the event and several without, so none shows."""
    for predictor in _list_curve_predictors(target):
        values = target.values(predictor)
        levels = np.quantile(values[target.truth], np.arange(1, _CURVE_POINTS) / _CURVE_POINTS)
        thresholds = np.r_[0, _cuts(target, values, levels)].clip(0, 1 - 1e-12)
        found = resamples.estimates(_threshold_scorer(target, predictor, thresholds))
        for at in range(len(thresholds)):
            scores = {
                name: float(found[name][at]) for name in ("sensitivity", "specificity", "ppv")
            }
            yield {"predictor": predictor} | scores


def decision_curves(target: Target, resamples: Resamples) -> Iterator[Line]:
    """Net benefit, up to the thresholds that few people pass."""
    prevalence = np.average(target.truth, weights=target.weights)
    highest = np.clip(np.quantile(target.values(), 0.98), 2 * min(prevalence, 0.4), 0.8)
    thresholds = np.linspace(0, highest, _DECISION_POINTS + 1)[1:]
    curves = {
        predictor: resamples.estimates(_threshold_scorer(target, predictor, thresholds))[
            "net_benefit"
        ]
        for predictor in _list_curve_predictors(target)
    }
    curves["treat all"] = (prevalence - thresholds) / (1 - thresholds)
    for predictor, benefits in curves.items():
        for threshold, benefit in zip(thresholds.tolist(), benefits.tolist(), strict=True):
            yield {"predictor": predictor, "threshold": threshold, "net_benefit": benefit}


def threshold_table(
    target: Target, resamples: Resamples, thresholds: Sequence[float]
) -> Iterator[Line]:
    draws = resamples.draws(_threshold_scorer(target, MODEL, np.array(thresholds)))
    for at, threshold in enumerate(thresholds):
        is_flagged = target.values() >= threshold
        fewest = min(_fewest(target, is_flagged), _fewest(target, ~is_flagged))
        scores = with_intervals({name: values[at] for name, values in draws.items()})
        yield {"threshold": threshold, "fewest_people": fewest} | scores


def _list_curve_predictors(target: Target) -> list[str]:
    """Return the predictors that give probabilities. Persistence is one point, and no curve."""
    return [predictor for predictor in target.predicted if predictor != PERSISTENCE]


def _threshold_scorer(target: Target, predictor: str, thresholds: np.ndarray) -> Scorer:
    return metrics.at_thresholds(
        target.truth, target.values(predictor), target.weights, target.sums, thresholds
    )


def _sides(target: Target) -> list[np.ndarray]:
    is_known = target.weights > 0
    return [is_known & target.truth, is_known & ~target.truth] if target.is_risk else [is_known]


def _fewest(target: Target, chosen: np.ndarray) -> int:
    """The smallest count of people that a rate among these lines stands on.

    None counts as one: else only the perfect rates would be left when small counts are hidden.
    """
    return max(min(target.people(chosen & side) for side in _sides(target)), 1)


def _cuts(target: Target, values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Those of `levels` that leave enough people on each side of the outcome in every bin."""
    levels = np.unique(levels)
    place = np.searchsorted(levels, values, "right")
    members = [target.sums.by(place, len(levels) + 1, side) for side in _sides(target)]
    kept, start = [], 0
    for stop in range(1, len(levels) + 2):
        people = (np.unique(m.indices[m.indptr[start] : m.indptr[stop]]) for m in members)
        if min(map(len, people)) >= SMALLEST_COUNT:
            kept.append(stop - 1)
            start = stop
    # What is left over joins the last bin.
    return levels[kept[:-1]]
