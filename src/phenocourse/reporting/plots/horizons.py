"""Maps of features by horizons: the lasso's weights, and how stable they are."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from phenocourse.reporting.plots.style import AS_TYPED, BLUE, RED, SMALL, cut, framed, name_rows

_MOST_WITH_NUMBERS = 8


def weight_map(coefficients: pl.DataFrame, ax: Axes | None = None) -> Axes:
    """`coefficients` has the lines of `model.coefficients()` for the features to show."""
    most = float(np.abs(coefficients["per_sd"].to_numpy()).max(initial=0)) or 1.0
    ax = framed(ax, "Change in the prediction for one SD")
    return _map(ax, coefficients, "per_sd", (BLUE, "white", RED), (-most, most))


def stability_map(coefficients: pl.DataFrame, ax: Axes | None = None) -> Axes:
    """The share of random halves of the people that select each feature at each horizon."""
    ax = framed(ax, "Share of the halves that select it")
    return _map(ax, coefficients, "stability", ("white", BLUE), (0, 1))


def _map(
    ax: Axes, lines: pl.DataFrame, name: str, colours: tuple[str, ...], ends: tuple[float, float]
) -> Axes:
    horizons = lines["horizon"].unique(maintain_order=True).to_list()
    values = lines[name].to_numpy().reshape(-1, len(horizons))
    edges: Any = (np.arange(size + 1) - 0.5 for size in values.shape[::-1])
    shades = LinearSegmentedColormap.from_list("", colours, 255)
    cells = ax.pcolormesh(*edges, values, cmap=shades, clim=ends, edgecolor="white", linewidth=1)
    name_rows(ax, lines["feature"].gather_every(len(horizons)).to_list())
    every = len(horizons) // 16 + 1
    labels = [cut(horizon, 26) for horizon in horizons[::every]]
    slant: dict[str, Any] = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(0, len(horizons), every), labels, **AS_TYPED | slant)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    if len(horizons) > _MOST_WITH_NUMBERS:
        ax.figure.colorbar(cells, ax=ax).ax.tick_params(labelsize=SMALL)
        return ax
    digits = int(np.clip(2 - np.floor(np.log10(ends[1])), 0, 6))
    for (row, column), value in np.ndenumerate(values):
        ax.text(
            column,
            row,
            f"{value:.{digits}f}" if value else "·",
            ha="center",
            va="center",
            fontsize=SMALL - 1,
            color="white" if abs(value) > 0.75 * ends[1] else "black",
        )
    return ax
