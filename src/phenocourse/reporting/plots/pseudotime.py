"""The tree of a Pseudotime model, and a feature's trend along it."""

from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from phenocourse.cohort import Cohort
from phenocourse.core.features import sampled_records
from phenocourse.core.input_validation import report_shifts
from phenocourse.errors import InputError, suggestion
from phenocourse.reporting.plots.style import SMALL, framed, legend, line_style
from phenocourse.staging.pseudotime.sampling import is_placed

if TYPE_CHECKING:
    from phenocourse.staging.pseudotime.estimator import Pseudotime

_MOST_POINTS = 3000
# A longer legend would hide the trend. Its colours are those of the tree.
_MOST_NAMED = 5


def tree_frame(model: Pseudotime) -> pl.DataFrame:
    """Each node's place in the figure, with its `parent`, `branch` and `pseudotime`."""
    model.require_fit()
    curve = model.ordering_.curve
    x, y = (curve.nodes @ _view(curve.nodes)).T
    return pl.DataFrame(
        {
            "parent": curve.parent,
            "branch": curve.branches,
            "pseudotime": curve.times,
            "x": x,
            "y": y,
        }
    ).with_row_index("node")


def pseudotime_tree(
    model: Pseudotime,
    cohort: Cohort | None = None,
    *,
    allow_shift: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """The curve, seen from its widest side. With a cohort, each of its samples is a dot.

    A cohort that does not match the model's inputs is refused, unless `allow_shift` is true.
    """
    nodes = tree_frame(model)
    if cohort is not None:
        report_shifts(model, cohort, allow_shift)
    ax = framed(ax, "The path", "First direction", "Second direction")
    if cohort is not None:
        _draw_samples(model, cohort, ax)
    places, lines, labels = nodes.select("x", "y").to_numpy(), [], []
    for (branch,), own in nodes[1:].sort("branch", "node").group_by("branch", maintain_order=True):
        path = places[[own["parent"][0], *own["node"]]]
        lines += ax.plot(*path.T, linewidth=2.2, **line_style(branch - 1))
        labels.append(f"Branch {branch}")
    lines += ax.plot(*places[0], "o", color="black", markersize=7)
    legend(ax, lines, [*labels, "Start" if model.params_["root"] else "Start (arbitrary)"])
    ax.set_aspect("equal", "datalim")
    return ax


def pseudotime_trend(trends: pl.DataFrame, feature: str, *, ax: Axes | None = None) -> Axes:
    """One feature of `model.trends(cohort)`: its means, with two standard errors either side."""
    if feature not in trends["feature"]:
        known = trends["feature"].unique(maintain_order=True)
        raise InputError(f"The trends have no feature {feature!r}. {suggestion(feature, known)}")
    ax, lines, labels = framed(ax, feature, "Pseudotime", "Mean"), [], []
    for (branch,), own in trends.filter(feature=feature).group_by("branch", maintain_order=True):
        style, margin = line_style(branch - 1), 2 * own["standard_error"]
        lines += ax.plot(own["pseudotime"], own["mean"], marker="o", markersize=3, **style)
        ends = own["mean"] - margin, own["mean"] + margin
        ax.vlines(own["pseudotime"], *ends, color=style["color"], linewidth=0.9, alpha=0.6)
        labels.append(f"Branch {branch}")
    if 1 < len(lines) <= _MOST_NAMED:
        legend(ax, lines, labels)
    ax.set_xlim(0, 1)
    return ax


def _view(nodes: np.ndarray) -> np.ndarray:
    """The two directions in which the nodes spread most."""
    directions = np.linalg.svd(nodes - nodes.mean(0))[2][:2].T
    return np.pad(directions, ((0, 0), (0, 2 - directions.shape[1])))


def _draw_samples(model: Pseudotime, cohort: Cohort, ax: Axes) -> None:
    rng, ordering = np.random.default_rng(0), model.ordering_
    (shard,) = model._shards(sampled_records(cohort, len(cohort.features), _MOST_POINTS, rng))
    values = np.vstack(list(model._features.scaled_rows(shard)))
    points = ordering.space.points(rng.permutation(values[is_placed(values)])[:_MOST_POINTS])
    x, y = (points @ _view(ordering.curve.nodes)).T
    colours = ordering.curve.place(points).pseudotime
    dots = ax.scatter(x, y, 9, colours, vmin=0, vmax=1, alpha=0.45, linewidths=0)
    bar = ax.figure.colorbar(dots, ax=ax)
    bar.set_label("Pseudotime", fontsize=9)
    bar.ax.tick_params(labelsize=SMALL)
