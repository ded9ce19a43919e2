"""The rules by which an evaluation says "do not use": no better than a trivial predictor."""

from collections.abc import Iterable, Mapping
from typing import Any

from phenocourse.evaluation.persistence import PERSISTENCE

Line = Mapping[str, Any]

# The score of a predictor that knows nothing about the record.
CHANCE_SCORES = {"auroc_within_sites": 0.5, "auroc": 0.5, "r2": 0.0}
NOT_BETTER_THAN_CHANCE = "It is not clearly better than chance."
NOT_BETTER_THAN_MEAN = "It is not clearly better than predicting the mean for everyone."
NOT_BETTER_THAN_LAST_VALUE = "It is no better than carrying the last value forward."


def get_bound(line: Line, bound: str, estimate: str) -> float | None:
    """Return the column `bound`, or `estimate` for a score that every replicate shares."""
    return line[estimate] if line[bound] is None else line[bound]


def find_unusable_outcomes(
    about: Mapping[str, Line], scores: Iterable[Line], baselines: Iterable[Line]
) -> dict[str, str]:
    """Return the reason not to use the model, for each scored outcome that has one.

    Parameters
    ----------
    about
        The description of each outcome, as in `Evaluation.about`.
    scores, baselines
        The lines of the tables of those names.
    """
    by_key = {(line["outcome"], line["metric"]): line for line in scores}
    behind_persistence = {
        line["outcome"]
        for line in baselines
        if (line["baseline"], line["metric"]) == (PERSISTENCE, "rmse") and line["difference"] >= 0
    }
    reasons = {}
    for name, description in about.items():
        lines = [by_key.get((name, metric)) for metric in CHANCE_SCORES]
        line = next((line for line in lines if line and line["estimate"] is not None), None)
        if line is None or description["repeats_others"]:
            continue
        if (get_bound(line, "lower", "estimate") or 0) <= CHANCE_SCORES[line["metric"]]:
            is_value = line["metric"] == "r2"
            reasons[name] = NOT_BETTER_THAN_MEAN if is_value else NOT_BETTER_THAN_CHANCE
        elif name in behind_persistence and not description["concurrent"]:
            reasons[name] = NOT_BETTER_THAN_LAST_VALUE
    return reasons
