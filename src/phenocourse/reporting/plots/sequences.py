"""Figures of states, latents, forecasts and subtypes."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from phenocourse.cohort import Cohort
from phenocourse.cohort.clock import plain_unit
from phenocourse.errors import InputError, suggestion
from phenocourse.evaluation.courses import get_training_reach
from phenocourse.reporting.plots.style import (
    AS_TYPED,
    BLUE,
    COLOURS,
    GREY,
    RED,
    SMALL,
    cut,
    framed,
    legend,
    line_style,
    name_rows,
    time_label,
)

MOST_ROWS = 30
_LOW_TO_HIGH = LinearSegmentedColormap.from_list("", [BLUE, "white", RED])
# Arrows under this share of their state's exits would only be clutter.
_FAINTEST = 0.05
_RADIUS = 15


def state_profiles(model: Any, ax: Axes | None = None) -> Axes:
    """Means in the user's units, coloured by how far each is from everyone's."""
    profiles = _method(model, "profiles")()
    features, states = (
        profiles[name].unique(maintain_order=True).to_list() for name in ("feature", "state")
    )
    shades, means = (
        profiles[name].to_numpy().reshape(len(states), -1).T for name in ("standardised", "mean")
    )
    shades = np.nan_to_num(shades)
    rows = np.sort(np.argsort(-np.ptp(shades, axis=1), kind="stable")[:MOST_ROWS])
    return _heat(
        framed(ax, "State profiles", "State"),
        shades[rows] / 2,
        [[_mean_text(value, row) for value in row] for row in means[rows]],
        [features[j] for j in rows],
        states,
    )


def loadings(model: Any, ax: Axes | None = None) -> Axes:
    table = _method(model, "loadings")()
    values = table.select("^latent_.*$").to_numpy()
    rows = np.sort(np.argsort(-np.abs(values).max(1), kind="stable")[:MOST_ROWS])
    numbers = [str(n + 1) for n in range(values.shape[1])]
    return _heat(
        framed(ax, "Loadings", "Latent"),
        values[rows] / np.abs(values).max().clip(1e-9),
        [[f"{value:z.2f}" for value in row] for row in values[rows]],
        table["feature"][rows].to_list(),
        numbers,
    )


def transitions(model: Any, ax: Axes | None = None) -> Axes:
    """States around a circle, with an arrow for each common move."""
    rates = _method(model, "rates")().filter(
        pl.col("from") != pl.col("to"), pl.nth(2).is_not_null()
    )
    is_rate, states = "rate" in rates.columns, model.states_
    unit, size = rate_unit(model)
    values = rates[:, 2].to_numpy() * (size if is_rate else 1)
    ax = framed(ax, f"Rates for each {unit}" if is_rate else "Chances in one step")
    angles = np.pi * (1 - 2 * (np.arange(len(states)) + 0.5) / len(states))
    places = dict(zip(states, np.c_[np.cos(angles), np.sin(angles)], strict=True))
    for (source, target), value in zip(rates.select("from", "to").rows(), values, strict=True):
        if value >= _FAINTEST * values[rates["from"] == source].sum():
            start, end = places[source], places[target]
            arrow = {
                "arrowstyle": "-|>",
                "connectionstyle": "arc3,rad=0.15",
                "color": GREY,
                "shrinkA": _RADIUS,
                "shrinkB": _RADIUS,
                "linewidth": 0.6 + 2.4 * value / values.max(),
            }
            ax.annotate("", tuple(end), tuple(start), arrowprops=arrow)
            x, y = (
                start
                + 0.42 * (end - start)
                + 0.073 * np.array([end[1] - start[1], start[0] - end[0]])
            )
            ax.text(
                x,
                y,
                f"{value:.2g}",
                fontsize=8,
                ha="center",
                va="center",
                bbox={"color": "white", "pad": 0.8},
            )
    for number, (state, (x, y)) in enumerate(places.items()):
        ax.plot(
            x,
            y,
            "o",
            markersize=2 * _RADIUS - 2,
            markerfacecolor="white",
            markeredgewidth=2.5,
            color=_colour(number, len(states)),
        )
        ax.text(x, y, cut(state, 14), ha="center", va="center", fontsize=SMALL, **AS_TYPED)
    ax.set(xlim=(-1.25, 1.25), ylim=(-1.25, 1.25), aspect="equal")
    ax.set_axis_off()
    return ax


def rate_unit(model: Any) -> tuple[str, float]:
    """The unit in which people would speak of its rates, and its size in the model's."""
    unit, size = plain_unit(6 * model.preparation_.clock.usual, model.schema_.time_unit)
    return (unit or "time unit").removesuffix("s"), size


def occupancy(table: pl.DataFrame, ax: Axes | None = None, unit: str | None = None) -> Axes:
    """Of what `HiddenMarkov.occupancy` gives."""
    _check(table, "share", "HiddenMarkov.occupancy")
    states, times = (table[name].unique(maintain_order=True) for name in ("state", "time"))
    unit, size = plain_unit(times[-1] / 2, unit)
    ax = framed(ax, "Share in each state", time_label(unit, "since the first visit"), percent="y")
    colours = [_colour(n, len(states)) for n in range(len(states))]
    bands = ax.stackplot(
        times / size,
        table["share"].to_numpy().reshape(len(times), -1).T,
        colors=colours,
        edgecolor="white",
        linewidth=0.6,
    )
    legend(ax, bands[::-1], states.to_list()[::-1], (1.01, 0))
    ax.set(xlim=(0, times[-1] / size), ylim=(0, 1))
    return ax


def fans(
    table: pl.DataFrame, feature: str | None = None, ax: Axes | None = None, unit: str | None = None
) -> Axes:
    """Of what `forecast_fans` gives."""
    _check(table, "third", "forecast_fans")
    ax, own, size = _of_feature(table, feature, ax, unit, "since the first visit")
    drawn = {}
    for number, ((third,), lines) in enumerate(own.group_by("third", maintain_order=True)):
        ahead, seen = (lines.filter(kind=kind) for kind in ("forecast", "measured"))
        ends = ahead.select("lower", "upper").to_numpy()
        # The bands overlap, so each needs edges of its own colour.
        ax.fill_between(
            ahead["time"] / size, *ends.T, color=COLOURS[number], alpha=0.05, linewidth=0
        )
        ax.plot(ahead["time"] / size, ends, linewidth=0.7, alpha=0.8, **line_style(number))
        (drawn[str(third)],) = ax.plot(ahead["time"] / size, ahead["mean"], **line_style(number))
        ax.plot(
            seen["time"] / size, seen["mean"], "os^"[number], color=COLOURS[number], markersize=4
        )
    legend(ax, list(drawn.values())[::-1], list(drawn)[::-1], (1.01, 0))
    return ax


def forecast(
    model: Any,
    cohort: Cohort,
    id: Any,
    feature: str | None = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """One record's values, and its fan. `options` are those of `forecast`."""
    run, record = _method(model, "forecast"), cohort.record(id)
    feature = feature or model.schema_.features[0].name
    options = (
        options if {"steps", "horizons"} & set(options) else options | get_training_reach(model)
    )
    wide, narrow = (run(record, features=[feature], level=level, **options) for level in (0.9, 0.5))
    ax, wide, size = _of_feature(wide, None, ax, model.schema_.time_unit, "")
    for band in (wide, narrow.filter(pl.col("feature") == wide["feature"][0])):
        ax.fill_between(
            band["time"] / size, band["lower"], band["upper"], color=BLUE, alpha=0.16, linewidth=0
        )
    ax.plot(wide["time"] / size, wide["mean"], color=BLUE)
    seen = (
        Cohort(model.schema_.without_outcomes(), tuple(model._parts(record)))
        .to_long()
        .filter(pl.col("feature") == wide["feature"][0])
    )
    ax.plot(seen["time"] / size, seen["value"], "o", color="black", markersize=4)
    return ax


def patient_states(model: Any, cohort: Cohort, id: Any, ax: Axes | None = None) -> Axes:
    """One record's state at each row, from the rows up to it."""
    states = _method(model, "filter")(cohort.record(id)).select(pl.exclude("id", "^.*_sd$"))
    unit, size = plain_unit(abs(states["time"][-1]) / 2, model.schema_.time_unit)
    has_states = hasattr(model, "states_")
    scale = "Probability" if has_states else "Value of the latent"
    ax = framed(ax, "The state over time", time_label(unit), scale, percent="y" * has_states)
    names = states.columns[1:]
    lines = [
        ax.plot(states["time"] / size, states[name], marker=".", **line_style(n))[0]
        for n, name in enumerate(names)
    ]
    legend(ax, lines, [name.replace("_", " ", 1) for name in names], (1.01, 0))
    return ax


def subtype_curves(
    table: pl.DataFrame, feature: str | None = None, ax: Axes | None = None, unit: str | None = None
) -> Axes:
    """Of what `Subtypes.curves` gives."""
    _check(table, "subtype", "Subtypes.curves")
    ax, own, size = _of_feature(table, feature, ax, unit, "")
    drawn = {
        f"subtype {number}": ax.plot(
            lines["time"] / size, lines["mean"], marker=".", **line_style(int(str(number)) - 1)
        )[0]
        for (number,), lines in own.sort("subtype", "time").group_by("subtype", maintain_order=True)
    }
    legend(ax, list(drawn.values()), list(drawn), (1.01, 0))
    return ax


def _method(model: Any, name: str) -> Any:
    if not hasattr(model, name):
        raise InputError(f"This figure needs a model with {name}, not a {type(model).__name__}.")
    return getattr(model, name)


def _check(table: Any, column: str, source: str) -> None:
    if not (isinstance(table, pl.DataFrame) and column in table.columns):
        raise InputError(f"This figure takes what {source} returns, if that has any lines.")


def _of_feature(
    table: pl.DataFrame, feature: str | None, ax: Axes | None, unit: str | None, since: str
) -> tuple[Axes, pl.DataFrame, float]:
    known = table["feature"].unique(maintain_order=True).to_list()
    if (feature := feature or known[0]) not in known:
        raise InputError(f"There is no such figure for {feature!r}. {suggestion(feature, known)}")
    unit, size = plain_unit(float(np.abs(table["time"].to_numpy()).max()) / 2, unit)
    return (
        framed(ax, feature, time_label(unit, since)),
        table.filter(pl.col("feature") == feature),
        size,
    )


def _colour(number: int, count: int) -> Any:
    return COLOURS[number] if count < len(COLOURS) else colormaps["viridis"](number / (count - 1))


def _mean_text(value: float, row: np.ndarray) -> str:
    if np.isnan(value):
        return "-"
    if abs(value) >= 1:
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:z.2f}" if np.nanmax(np.abs(row)) >= 0.1 else f"{value:z.2g}"


def _heat(
    ax: Axes, shades: np.ndarray, texts: list[list[str]], rows: list[str], columns: list[str]
) -> Axes:
    edges = (np.arange(size + 1) - 0.5 for size in shades.shape[::-1])
    ax.pcolormesh(
        *edges, shades, cmap=_LOW_TO_HIGH, vmin=-1.3, vmax=1.3, edgecolors="white", linewidth=1
    )
    for row, own in enumerate(texts if len(columns) <= 12 else []):
        for column, text in enumerate(own):
            ax.text(column, row, text, ha="center", va="center", fontsize=7.5)
    name_rows(ax, rows)
    ax.set_xticks(range(len(columns)), [cut(name, 12) for name in columns], **AS_TYPED)
    ax.spines[:].set_visible(False)
    return ax
