"""Which figures an outcome has, and their captions."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from phenocourse.evaluation.result import Evaluation
from phenocourse.evaluation.settings import SMALLEST_COUNT
from phenocourse.reporting import plots
from phenocourse.reporting.blocks import Plot

_JOINED = (
    f"Steps are joined to hold {SMALLEST_COUNT} people on each side of the outcome, which the "
    "scores are not."
)
# Each figure's name, its table, what draws it, and its caption.
_FIGURES = (
    (
        "roc",
        "roc",
        plots.roc,
        f"ROC curves. The nearer to the top left, the better. {_JOINED}",
    ),
    (
        "precision-recall",
        "roc",
        plots.precision_recall,
        f"Precision and recall. The flat line is the prevalence. {_JOINED}",
    ),
    (
        "calibration",
        "calibration",
        plots.calibration,
        "Calibration. Points on the diagonal are right; bars are 95% intervals.",
    ),
    (
        "net-benefit",
        "net_benefit",
        plots.net_benefit,
        "Decision curves. A model helps where it is above both 'treat all' and zero.",
    ),
    ("over-time", "over_time", plots.over_time, "The score in each span of time."),
    (
        "baselines",
        "baselines",
        plots.baselines,
        "Paired differences. Right of the line, the model is ahead.",
    ),
    (
        "subgroups",
        "subgroups",
        plots.subgroups,
        "Subgroups. The line is the score of everyone.",
    ),
)


def outcome_plots(
    evaluation: Evaluation, outcome: str, file_name: str, is_risk: bool, is_drawn: bool
) -> Iterator[Plot]:
    for name, table, draw, caption in _FIGURES:
        lines = evaluation.lines(table, outcome)
        if table in ("subgroups", "over_time"):
            lines = [line for line in lines if line["auroc" if is_risk else "r2"] is not None]
        if table == "calibration":
            lines = [line for line in lines if line["observed"] is not None]
        if lines:
            height = {"baselines": 2.2, "subgroups": 0.9 + 0.17 * len(lines)}.get(name, 3.3)
            yield Plot(
                f"{name}-{file_name}",
                caption,
                partial(draw, evaluation, outcome),
                evaluation.table(table).filter(pl.col("outcome") == outcome),
                (4.4, max(height, 2.2)),
                shown=is_drawn,
            )
