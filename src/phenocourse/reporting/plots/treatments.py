"""Figures of treatment effects."""

from typing import Any

import polars as pl
from matplotlib.axes import Axes

from phenocourse.cohort.clock import plain_unit
from phenocourse.errors import InputError, suggestion
from phenocourse.evaluation.treatments import SURVIVAL, TreatmentEffects
from phenocourse.reporting.plots.style import GREY, framed, legend, line_style, time_label


def plans(
    effects: TreatmentEffects, feature: str | None = None, id: Any = None, ax: Axes | None = None
) -> Axes:
    """The mean under each plan. With an `id`, that record's, beside what was measured."""
    ax, lines, size = _of(effects, feature, id, ax, "")
    drawn = {
        str(plan): ax.plot(own["horizon"] / size, own["mean"], marker=".", **line_style(n))[0]
        for n, ((plan,), own) in enumerate(lines.group_by("plan", maintain_order=True))
    }
    if id is not None and len(
        seen := effects.measured.filter(id=str(id), feature=lines["feature"][0])
    ):
        (drawn["measured"],) = ax.plot(
            seen["horizon"] / size, seen["value"], "o", color="black", markersize=4
        )
    legend(ax, list(drawn.values()), list(drawn))
    return ax


def treatment_effects(
    effects: TreatmentEffects, feature: str | None = None, id: Any = None, ax: Axes | None = None
) -> Axes:
    """Each plan less the first, with 95% intervals."""
    ax, lines, size = _of(effects, feature, id, ax, ": difference")
    ax.axhline(0, color=GREY, linewidth=0.8)
    drawn = {}
    for n, ((plan,), own) in list(enumerate(lines.group_by("plan", maintain_order=True)))[1:]:
        style = line_style(n)
        ax.vlines(
            own["horizon"] / size,
            own["lower"].to_numpy(),
            own["upper"].to_numpy(),
            style["color"],
            linewidth=1,
        )
        (drawn[f"{plan} less {lines['plan'][0]}"],) = ax.plot(
            own["horizon"] / size, own["effect"], marker="o", markersize=4, **style
        )
    legend(ax, list(drawn.values()), list(drawn))
    return ax


def _of(
    effects: TreatmentEffects, feature: str | None, id: Any, ax: Axes | None, ending: str
) -> tuple[Axes, pl.DataFrame, float]:
    if not isinstance(effects, TreatmentEffects):
        raise InputError("This figure takes what compare_treatments returns.")
    if (
        lines := effects.average if id is None else effects.individual.filter(id=str(id))
    ).is_empty():
        raise InputError(
            "The data has no record with that id, or it was not at risk at the origin."
        )
    known = lines["feature"].unique(maintain_order=True).to_list()
    if (feature := feature or known[0]) not in known:
        raise InputError(f"There is no such figure for {feature!r}. {suggestion(feature, known)}")
    unit, size = plain_unit(lines["horizon"][-1] / 2, effects.time_unit)
    ax = framed(
        ax,
        feature + ending,
        time_label(unit, "since the origin"),
        percent="y" * (feature == SURVIVAL),
    )
    return ax, lines.filter(pl.col("feature") == feature), size
