"""Figures of an evaluation. Each is of one outcome, by default the first, and names its data."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from phenocourse.errors import InputError, suggestion
from phenocourse.evaluation import wording
from phenocourse.evaluation.result import Evaluation
from phenocourse.evaluation.targets import MODEL
from phenocourse.reporting.plots.style import (
    BLUE,
    GREY,
    framed,
    legend,
    line_style,
    name_rows,
    time_label,
)

Line = dict[str, Any]

_GUIDE: dict[str, Any] = {"color": GREY, "linewidth": 0.8, "zorder": 0}


def roc(evaluation: Evaluation, outcome: str | None = None, ax: Axes | None = None) -> Axes:
    lines, title = _lines(evaluation, "roc", outcome)
    ax = framed(ax, title, "False positives (1 - specificity)", "Sensitivity", "xy")
    ax.plot([0, 1], [0, 1], **_GUIDE)
    curves = {
        name: (np.r_[1 - _column(own, "specificity"), 0], np.r_[_column(own, "sensitivity"), 0])
        for name, own in _by_predictor(lines).items()
    }
    _compare(ax, curves, "lower right")
    ax.set(xlim=(0, 1), ylim=(0, 1.01))
    return ax


def precision_recall(
    evaluation: Evaluation, outcome: str | None = None, ax: Axes | None = None
) -> Axes:
    lines, title = _lines(evaluation, "roc", outcome)
    ax = framed(ax, title, "Sensitivity (recall)", "Positive predictive value", "xy")
    ax.axhline(lines[0]["ppv"], **_GUIDE)
    curves = {
        name: (_column(own, "sensitivity"), _column(own, "ppv"))
        for name, own in _by_predictor(lines).items()
    }
    _compare(ax, curves, "upper right")
    ax.set(xlim=(0, 1), ylim=(0, min(1.6 * np.nanmax(_column(lines, "ppv")), 1.01)))
    return ax


def calibration(evaluation: Evaluation, outcome: str | None = None, ax: Axes | None = None) -> Axes:
    lines, title = _lines(evaluation, "calibration", outcome)
    is_risk = evaluation.about[lines[0]["outcome"]]["kind"] != "continuous"
    ax = framed(ax, title, "Predicted risk" if is_risk else "Predicted", "Observed", "xy" * is_risk)
    predicted, (observed, lower, upper) = _column(lines, "predicted"), _bounds(lines, "observed")
    ax.vlines(predicted, lower, upper, BLUE, linewidth=1)
    ax.plot(predicted, observed, "o-", color=BLUE, markersize=4, linewidth=1)
    shown = np.r_[predicted, observed, lower, upper]
    low, high = 0 if is_risk else np.nanmin(shown), np.nanmax(shown)
    ax.plot([low, high], [low, high], **_GUIDE)
    return ax


def net_benefit(evaluation: Evaluation, outcome: str | None = None, ax: Axes | None = None) -> Axes:
    lines, title = _lines(evaluation, "net_benefit", outcome)
    ax = framed(ax, title, "Risk at which one would act", "Net benefit", "x")
    ax.axhline(0, **_GUIDE)
    curves = {
        name: (_column(own, "threshold"), _column(own, "net_benefit"))
        for name, own in _by_predictor(lines).items()
    }
    _compare(ax, curves, "upper right")
    top = max(np.nanmax(_column(lines, "net_benefit")), 1e-3)
    ax.set(xlim=(0, None), ylim=(-0.1 * top, 1.25 * top))
    return ax


def baselines(
    evaluation: Evaluation,
    outcome: str | None = None,
    ax: Axes | None = None,
    metric: str | None = None,
) -> Axes:
    """The model's score less each baseline's, with the paired interval."""
    lines, title = _lines(evaluation, "baselines", outcome)
    known = list(dict.fromkeys(line["metric"] for line in lines))
    if (metric := metric or known[0]) not in known:
        raise InputError(f"There is no metric {metric!r} here. {suggestion(metric, known)}")
    lines = [line for line in lines if line["metric"] == metric]
    ax = framed(ax, title, f"{wording.METRICS[metric]}: model less baseline")
    return _forest(ax, [line["baseline"] for line in lines], lines, "difference", 0)


def subgroups(evaluation: Evaluation, outcome: str | None = None, ax: Axes | None = None) -> Axes:
    lines, title = _lines(evaluation, "subgroups", outcome)
    metric = _main_metric(evaluation, lines)
    overall = evaluation.outcomes[lines[0]["outcome"]][metric]
    lines = [line for line in lines if line[metric] is not None]
    labels = [f"{line['variable']}: {line['level']}" for line in lines]
    return _forest(framed(ax, title, wording.METRICS[metric]), labels, lines, metric, overall)


def over_time(evaluation: Evaluation, outcome: str | None = None, ax: Axes | None = None) -> Axes:
    lines, title = _lines(evaluation, "over_time", outcome)
    metric, times = _main_metric(evaluation, lines), _column(lines, "median_time")
    ax = framed(ax, title, time_label(evaluation.time_unit), wording.METRICS[metric])
    score, lower, upper = _bounds(lines, metric)
    ax.vlines(times, lower, upper, BLUE, linewidth=1)
    ax.plot(times, score, "o-", color=BLUE, markersize=4, linewidth=1)
    ax.axhline(0.5 if metric == "auroc" else 0, **_GUIDE)
    return ax


def _lines(evaluation: Evaluation, table: str, outcome: str | None) -> tuple[list[Line], str]:
    if not isinstance(evaluation, Evaluation):
        raise InputError("This figure takes what evaluate or cross_validate returns.")
    known = evaluation.table(table)["outcome"].unique(maintain_order=True).to_list()
    if (outcome := outcome or known[0]) not in known:
        raise InputError(f"There is no such figure for {outcome!r}. {suggestion(outcome, known)}")
    return evaluation.lines(
        table, outcome
    ), f"{wording.outcome_title(evaluation, outcome)} ({evaluation.data})"


def _main_metric(evaluation: Evaluation, lines: list[Line]) -> str:
    return "r2" if evaluation.about[lines[0]["outcome"]]["kind"] == "continuous" else "auroc"


def _column(lines: list[Line], name: str) -> np.ndarray:
    return np.array([line[name] for line in lines], float)


def _bounds(lines: list[Line], name: str) -> list[np.ndarray]:
    return [_column(lines, name + ending) for ending in ("", "_lower", "_upper")]


def _by_predictor(lines: list[Line]) -> dict[str, list[Line]]:
    found: dict[str, list[Line]] = {}
    for line in lines:
        found.setdefault(line["predictor"], []).append(line)
    return found


def _compare(ax: Axes, curves: dict[str, tuple[np.ndarray, np.ndarray]], place: str) -> None:
    drawn = []
    for number, (name, curve) in enumerate(curves.items()):
        style = {"color": GREY} if name == "treat all" else line_style(number)
        drawn += ax.plot(
            *curve, **style, linewidth=2 if name == MODEL else 1.1, zorder=2 + (name == MODEL)
        )
    legend(ax, drawn, list(curves), place)


def _forest(ax: Axes, labels: list[str], lines: list[Line], name: str, guide: float) -> Axes:
    places, (score, lower, upper) = name_rows(ax, labels), _bounds(lines, name)
    ax.axvline(guide, **_GUIDE)
    ax.hlines(places, lower, upper, BLUE, linewidth=1.2)
    ax.plot(score, places, "o", color=BLUE, markersize=4.5)
    return ax
