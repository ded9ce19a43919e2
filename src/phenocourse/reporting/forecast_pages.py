"""How well a sequence model forecasts, in words, a table and fans."""

from collections.abc import Iterator
from functools import partial

import polars as pl

from phenocourse.cohort.clock import duration_text
from phenocourse.evaluation import wording
from phenocourse.evaluation.courses import MOST_FORECAST, forecast_fans
from phenocourse.evaluation.wording import ALL_FEATURES, estimate, score
from phenocourse.reporting import plots
from phenocourse.reporting.blocks import (
    MOST_LISTED,
    Block,
    Group,
    Plot,
    Table,
    Text,
)
from phenocourse.reporting.context import Context, data_words, number, percent
from phenocourse.sequence.base import SequenceModel


def forecast_findings(context: Context) -> Iterator[Block]:
    if (
        not (line := next(iter(context.evaluation.lines("forecasts")), None))
        or line["crps_ratio"] is None
    ):
        return

    def against(name: str, rival: str) -> str:
        lower, upper = line[f"{name}_lower"], line[f"{name}_upper"]
        if lower is None or lower <= 1 <= upper:
            return f"not clearly different from {rival}"
        return (
            f"{abs(1 - line[name]):.0%} {'smaller' if line[name] < 1 else 'larger'} than with "
            f"{rival}"
        )

    yield Text("Forecasts", "heading")
    rows = "the next visit" if line["ahead"] == 1 else f"{line['ahead']} visits ahead"
    words = (
        f"For {rows}, the error of its best guess (RMSE) is "
        f"{against('rmse_ratio', 'the last value carried forward')}."
    )
    if line["spread_ratio"] is not None:
        words += (
            " With its uncertainty counted (CRPS), the error is "
            f"{against('spread_ratio', 'the last value and its usual spread')}."
        )
    if line["coverage"] is not None:
        words += f" Its 90% intervals hold {line['coverage']:.0%} of the values."
    worse = [
        f"{own['feature']} ({own['ahead']} ahead)"
        for own in context.evaluation.lines("forecasts")
        if own["feature"] != ALL_FEATURES and (own["rmse_ratio_lower"] or 0) > 1
    ]
    yield Text(
        words
        + f" The last value is clearly the better guess for {wording.some_of(worse, 5)}."
        * bool(worse)
    )


def forecast_blocks(model: SequenceModel, context: Context) -> Iterator[Block]:
    evaluation, unit = context.evaluation, model.schema_.time_unit
    if lines := evaluation.lines("forecasts"):
        short = partial(score, digits=2)
        rows = [
            [
                line["feature"],
                f"{line['ahead']} "
                f"({duration_text(float(format(line['time_ahead'], '.2g')), unit)})",
                *(number(line[name]) for name in ("rmse", "last_value_rmse", "crps")),
                *(estimate(line, name, short) for name in ("crps_ratio", "spread_ratio")),
                estimate(line, "coverage", percent),
            ]
            for line in lines
            if line["feature"] == ALL_FEATURES
            or len(lines) <= MOST_LISTED
            or line["ahead"] == lines[0]["ahead"]
            if line["feature"] != ALL_FEATURES or len(model.schema_.features) > 1
        ]
        note = (
            "Every row is forecast from earlier rows alone. CRPS scores the whole forecast; a "
            "ratio under 1 favours the model. "
            "The usual change is from the training data. Only visits that took place can be "
            "scored, so this says nothing of those who died or left."
        )
        header = [
            "Feature",
            "Visits ahead",
            "RMSE",
            "Last value's RMSE",
            "CRPS",
            "CRPS ratio: to the last value",
            "To the last value with a spread",
            "In the 90% interval",
        ]
        yield Table(
            "forecasts",
            f"Forecast errors ({evaluation.data})",
            header,
            rows,
            evaluation.table("forecasts"),
            2,
            note,
        )
    if len(table := context.privacy.shown(forecast_fans(model, context.cohort))):
        yield Text(
            f"Below, the people in {data_words(context.data)} are cut into thirds by their first "
            "value. Lines and bands are the means of their forecasts "
            "and 90% intervals, from the first visit alone. Dots are the means of those who were "
            "still measured, who are often the healthier." + context.sample_note(MOST_FORECAST),
            "note",
        )
        features = table["feature"].unique(maintain_order=True)
        yield Group(
            "row",
            [
                Plot(
                    f"fan-{context.names(name)}",
                    "",
                    partial(plots.fans, table, name, unit=unit),
                    table.filter(pl.col("feature") == name),
                    (4.4, 2.9),
                )
                for name in features
            ],
        )
