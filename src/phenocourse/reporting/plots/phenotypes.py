"""Figures of what `describe_phenotypes` returns."""

from collections.abc import Sequence

import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from phenocourse.cohort.clock import plain_unit
from phenocourse.errors import InputError, suggestion
from phenocourse.evaluation.phenotypes import EVERYONE, Phenotypes
from phenocourse.reporting.plots.style import (
    AS_TYPED,
    BLUE,
    GREY,
    RED,
    SMALL,
    cut,
    framed,
    line_style,
    name_rows,
    new_axes,
    time_label,
)


def weights(phenotypes: Phenotypes, phenotype: int, ax: Axes | None = None) -> Axes:
    terms = _of(phenotypes, "terms", phenotype)
    ax = framed(ax, f"Phenotype {phenotype}", "Weight")
    places = name_rows(
        ax, [f"{feature} {way}" for feature, way in terms.select("feature", "direction").rows()]
    )
    ax.barh(places, terms["weight"], color=[direction_colour(way) for way in terms["direction"]])
    return ax


def direction_colour(direction: str) -> str:
    return {"high": RED, "present": RED, "low": BLUE, "absent": BLUE}.get(direction, GREY)


def trajectories(
    phenotypes: Phenotypes, phenotype: int, ax: Sequence[Axes] | Axes | None = None
) -> list[Axes]:
    """A panel for each leading feature: its mean in this phenotype and, dashed, in everyone."""
    own = _of(phenotypes, "trajectories", phenotype)
    features = own.select("feature", "unit", "kind").unique(maintain_order=True).rows()
    axes = (
        new_axes(len(features), (2.2 * len(features), 2.2))
        if ax is None
        else [ax]
        if isinstance(ax, Axes)
        else list(ax)
    )
    time_unit, size = plain_unit(
        float(own["time"].abs().to_numpy().max()) / 2, phenotypes.time_unit
    )
    for panel, (feature, unit, kind) in zip(axes, features, strict=False):
        is_share = kind in ("binary", "categorical")
        framed(panel, x=time_label(time_unit), percent="y" * is_share)
        panel.set_title(
            cut(feature + f" ({unit})" * bool(unit), 20), loc="left", fontsize=8, y=1.0, **AS_TYPED
        )
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        lines = own.filter(pl.col("feature") == feature)
        everyone, lines = lines.drop_nulls("overall_mean"), lines.drop_nulls("mean")
        panel.plot(
            everyone["time"] / size, everyone["overall_mean"], "--", color=GREY, linewidth=1.1
        )
        panel.plot(lines["time"] / size, lines["mean"], ".-", color=BLUE, linewidth=1.8)
        if is_share:
            panel.set_ylim(0, min(1.1 * panel.get_ylim()[1], 1.03))
    for spare in axes[len(features) :]:
        spare.set_visible(False)
    return axes


def survival(phenotypes: Phenotypes, curve: str = "no event", ax: Axes | None = None) -> Axes:
    """Kaplan-Meier curves by phenotype or, for a `curve` such as 'status=2', its incidence."""
    _of(phenotypes, "survival", EVERYONE)
    known = phenotypes.survival["curve"].unique(maintain_order=True).to_list()
    if curve not in known:
        raise InputError(f"There is no curve {curve!r}. {suggestion(curve, known)}")
    lines = phenotypes.survival.filter(pl.col("curve") == curve).drop_nulls("value")
    end = float(phenotypes.survival["time"].to_numpy().max())
    unit, size = plain_unit(end / 2, phenotypes.time_unit)
    title = "Free of any event" if curve == "no event" else f"Cumulative incidence of {curve}"
    ax = framed(
        ax, f"{title} ({phenotypes.data})", time_label(unit, "since the prediction"), percent="y"
    )
    for (r,), own in lines.group_by("phenotype", maintain_order=True):
        times, values = own["time"] / size, own["value"]
        if len(own) == 1:
            continue
        style = (
            {"color": GREY, "linewidth": 3, "alpha": 0.45}
            if r == EVERYONE
            else line_style(int(str(r)) - 1)
        )
        ax.plot(times, values, **style)
        ax.annotate(
            "all" if r == EVERYONE else str(r),
            (times[-1], values[-1]),
            (3, 0),
            textcoords="offset points",
            va="center",
            fontsize=SMALL,
            fontweight="bold",
        )
    ax.set(xlim=(0, 1.08 * end / size), ylim=(0, 1.03 if curve == "no event" else None))
    return ax


def _of(phenotypes: Phenotypes, table: str, phenotype: int) -> pl.DataFrame:
    if not isinstance(phenotypes, Phenotypes):
        raise InputError("This figure takes what describe_phenotypes returns.")
    frame: pl.DataFrame = getattr(phenotypes, table)
    if frame.is_empty() or phenotype not in frame["phenotype"].to_list():
        raise InputError(
            f"The description has no {table} for phenotype {phenotype!r}. They count from 1."
        )
    return frame.filter(pl.col("phenotype") == phenotype)
