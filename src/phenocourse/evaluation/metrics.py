"""Scorers of risks, values and classes. `weights` are 1, or make up for censoring."""

import numpy as np
from scipy.special import expit, logit

from phenocourse.evaluation.bootstrap import Draws, Scorer, Sums, linear

_SUREST = 1e-9
_NEWTON_STEPS = 60
# Beyond either, each replicate's own ranking would take too long.
_MOST_LEVELS, _MOST_LINES = 20_000, 2**20


def ranking(
    events: np.ndarray, risks: np.ndarray, weights: np.ndarray, sums: Sums, exact: bool = False
) -> Scorer:
    """AUROC, and AUPRC as average precision. Only the events' risks are thresholds that matter."""
    levels = np.unique(-risks[events])
    place = np.searchsorted(levels, -risks)
    is_tied = np.append(levels, np.nan)[place] == -risks
    is_large = len(levels) > _MOST_LEVELS or len(risks) > _MOST_LINES
    if is_large and not exact and sums.are_many(events & (weights > 0), ~events & (weights > 0)):
        return _linear_ranking(events, place, is_tied, weights, sums)
    hits, others, ties = (
        sums.by(place, len(levels) + 1, weights * chosen)
        for chosen in (events, ~events, ~events & is_tied)
    )

    def score(counts: np.ndarray) -> Draws:
        gained = hits @ counts
        true, false = np.cumsum(gained, axis=0), np.cumsum(others @ counts, axis=0)
        above = false - (ties @ counts) / 2 if ties.nnz else false
        precision = true / np.maximum(true + false, 1e-300)
        return {
            "auroc": 1 - np.einsum("tb,tb->b", gained, above) / (true[-1] * false[-1]),
            "auprc": np.einsum("tb,tb->b", gained, precision) / true[-1],
        }

    return score


def _linear_ranking(
    events: np.ndarray, place: np.ndarray, is_tied: np.ndarray, weights: np.ndarray, sums: Sums
) -> Scorer:
    """Each line's slope is its influence. For AUROC, that is DeLong's."""
    gained, others, ties = (
        np.bincount(place, weights * chosen) for chosen in (events, ~events, ~events & is_tied)
    )
    true, false = np.cumsum(gained), np.cumsum(others)
    cases, pairs, flagged = true[-1], true[-1] * false[-1], np.maximum(true + false, 1e-150)
    above, precision = false - ties / 2, true / flagged
    wrong, auprc = gained @ above / pairs, gained @ precision / cases

    def onward(values: np.ndarray) -> np.ndarray:
        return np.cumsum(values[::-1])[::-1]

    def by_person(of_event: np.ndarray, of_other: np.ndarray, of_tie: np.ndarray) -> np.ndarray:
        slopes = of_other[place]
        slopes[is_tied] += of_tie[place[is_tied]]
        slopes[events] = of_event[place[events]]
        return sums.of(slopes * weights)[0]

    of_auroc = by_person(
        wrong / cases - above / pairs,
        wrong / false[-1] - onward(gained) / pairs,
        gained / 2 / pairs,
    )
    of_auprc = by_person(
        (precision + onward(gained * false / flagged**2) - auprc) / cases,
        -onward(gained * true / flagged**2) / cases,
        0 * gained,
    )
    return linear({"auroc": 1 - wrong, "auprc": auprc}, np.array([of_auroc, of_auprc]))


def ranking_within(
    events: np.ndarray, risks: np.ndarray, weights: np.ndarray, sums: Sums, site: np.ndarray
) -> Scorer:
    """AUROC over the pairs that are at one site. Sites are set apart, and their pairs taken off."""
    places = np.unique(risks, return_inverse=True)[1]
    # What is left is a small difference, which a first-order replicate would blur.
    apart = ranking(events, site * float(len(risks)) + places, weights, sums, exact=True)
    sides = [sums.by(site, site.max() + 1, weights * side) for side in (events, ~events)]

    def score(counts: np.ndarray) -> Draws:
        cases, others = (side @ counts for side in sides)
        across = (cases * (np.cumsum(others, axis=0) - others)).sum(0)
        ordered = apart(counts)["auroc"] * cases.sum(0) * others.sum(0)
        return {"auroc_within_sites": (ordered - across) / (cases * others).sum(0)}

    return score


def totals(events: np.ndarray, risks: np.ndarray, weights: np.ndarray, sums: Sums) -> Scorer:
    """Every record has a risk, so the expected events need no weights."""
    matrix = sums.of(weights, weights * events, weights * (risks - events) ** 2, None, risks)

    def score(counts: np.ndarray) -> Draws:
        total, observed, error, records, expected = matrix @ counts
        return {
            "prevalence": observed / total,
            "brier": error / total,
            "observed_over_expected": observed / total / (expected / records),
        }

    return score


def calibration(events: np.ndarray, risks: np.ndarray, weights: np.ndarray, sums: Sums) -> Scorer:
    """The slope of the events on the risks' logits, and the intercept with that slope held at 1.

    A replicate takes one Newton step from the whole sample's fit, which is linear in its counts.
    """
    x = logit(risks.clip(_SUREST, 1 - _SUREST))
    centred = x - x.mean()
    (intercept,), shifted = _logistic(np.broadcast_to(1.0, (1, len(x))), x, events, weights)
    # There may be millions of lines, so few arrays are kept at once.
    matrix = [sums.of(weights * (events - shifted)), sums.of(weights * shifted * (1 - shifted))]
    del x, shifted
    (_, slope), fitted = _logistic(np.vander(centred, 2, True).T, 0, events, weights)
    misses, curvature = weights * (events - fitted), weights * fitted * (1 - fitted)
    matrix += [sums.of(misses * centred**power) for power in range(2)]
    matrix += [sums.of(curvature * centred**power) for power in range(3)]
    stacked = np.vstack(matrix)

    def score(counts: np.ndarray) -> Draws:
        miss, spread, g0, g1, h0, h1, h2 = stacked @ counts
        return {
            "calibration_slope": slope + (h0 * g1 - h1 * g0) / (h0 * h2 - h1**2),
            "calibration_intercept": intercept + miss / spread,
        }

    return score


def _logistic(
    x: np.ndarray, offset: np.ndarray | float, events: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients, and fitted risks. The former are NaN where no finite fit is the best."""
    beta = np.zeros(len(x))
    for _ in range(_NEWTON_STEPS):
        fitted = expit(beta @ x + offset)
        curvature = (x * (weights * fitted * (1 - fitted))) @ x.T
        if np.linalg.det(curvature) < 1e-9:
            break
        step = np.linalg.solve(curvature, x @ (weights * (events - fitted)))
        if np.abs(step).max() < 1e-7:
            return beta, fitted
        beta += step / max(np.abs(step @ x).mean() / 2, 1)
    return beta + np.nan, fitted


def at_thresholds(
    events: np.ndarray, risks: np.ndarray, weights: np.ndarray, sums: Sums, thresholds: np.ndarray
) -> Scorer:
    """A line for each of the rising `thresholds`. A risk at a threshold is flagged."""
    place = np.searchsorted(thresholds, risks, "right")
    sides = [sums.by(place, len(thresholds) + 1, weights * side) for side in (events, ~events)]
    odds = (thresholds / (1 - thresholds))[:, None]

    def score(counts: np.ndarray) -> Draws:
        missed, cleared = (np.cumsum(side @ counts, axis=0) for side in sides)
        cases, others, missed, cleared = missed[-1], cleared[-1], missed[:-1], cleared[:-1]
        true, false, total = cases - missed, others - cleared, cases + others
        return {
            "flagged": (true + false) / total,
            "sensitivity": true / cases,
            "specificity": cleared / others,
            "ppv": true / (true + false),
            "npv": cleared / (cleared + missed),
            "net_benefit": (true - odds * false) / total,
        }

    return score


def errors(labels: np.ndarray, predictions: np.ndarray, sums: Sums) -> Scorer:
    """Of a continuous outcome. The intercept is the mean of observed less predicted."""
    y, x, miss = labels - labels.mean(), predictions - predictions.mean(), labels - predictions
    x = x * (np.ptp(predictions) > 0)
    matrix = sums.of(None, miss, np.abs(miss), miss**2, y, x, y * y, x * x, x * y)

    def score(counts: np.ndarray) -> Draws:
        moments = matrix @ counts
        bias, absolute, squared, y, x, yy, xx, xy = moments[1:] / moments[0]
        yy, xx, xy = yy - y * y, xx - x * x, xy - x * y
        return {
            "rmse": np.sqrt(squared),
            "mae": absolute,
            "r2": 1 - squared / (yy if np.ptp(labels) else np.nan),
            "correlation": xy / np.sqrt(xx * yy),
            "calibration_slope": xy / xx,
            "calibration_intercept": bias,
        }

    return score


def classes(labels: np.ndarray, chances: np.ndarray, sums: Sums) -> Scorer:
    """Of all the classes together. A label that is none of them is always a miss."""
    is_class = labels[:, None] == np.arange(chances.shape[1])
    matrix = sums.of(
        None,
        chances.argmax(1) == labels,
        -np.log((chances * is_class).sum(1).clip(_SUREST)),
        ((chances - is_class) ** 2).sum(1),
    )

    def score(counts: np.ndarray) -> Draws:
        moments = matrix @ counts
        return dict(zip(("accuracy", "log_loss", "brier"), moments[1:] / moments[0], strict=True))

    return score
