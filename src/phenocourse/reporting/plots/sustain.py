"""Figures of subtypes and stages."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from phenocourse.cohort import Cohort
from phenocourse.errors import InputError
from phenocourse.reporting.plots.style import COLOURS, SMALL, framed, legend, line_style, name_rows

_BY_THRESHOLD = [COLOURS[n] for n in (4, 3, 0, 6, 2, 1, 5)]


def positional_variance(model: Any, subtype: int = 1, ax: Axes | None = None) -> Axes:
    """Markers are rows and thresholds colours; the stronger a cell, the surer the event is
    there.
    """
    if subtype not in range(1, _checked(model).subtypes_ + 1):
        raise InputError(f"subtype must be from 1 to {model.subtypes_}, not {subtype!r}.")
    events, names = model.preparation_.events, model.preparation_.names
    image = np.ones((len(names), len(events), 3))
    for (rank, marker), shares in zip(
        events.pairs, model.positional_variance()[subtype - 1], strict=True
    ):
        # The root keeps an event that is spread thinly in sight.
        ink = 1 - np.array(to_rgb(_BY_THRESHOLD[rank % len(_BY_THRESHOLD)]))
        image[marker] *= 1 - np.sqrt(shares)[:, None] * ink
    title = f"Subtype {subtype}: {model.fractions_[subtype - 1]:.0%} of the patients"
    ax = framed(ax, title, "Position in the ordering")
    ax.imshow(
        image,
        aspect="auto",
        interpolation="none",
        extent=(0.5, len(events) + 0.5, len(names) - 0.5, -0.5),
    )
    signs = [
        "" if marker.standard.direction > 0 else " (falls)" for marker in model.preparation_.markers
    ]
    name_rows(ax, [name + sign for name, sign in zip(names, signs, strict=True)])
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    thresholds = {tuple(own) for own in events.thresholds}
    longest = max(thresholds, key=len)
    if len(longest) > 1:
        is_shared = (
            all(own == longest[: len(own)] for own in thresholds)
            and not np.isnan(events.maxima).any()
        )
        labels = [f"z = {z:g}" if is_shared else f"level {n}" for n, z in enumerate(longest, 1)]
        patches = [Patch(color=_BY_THRESHOLD[n % len(_BY_THRESHOLD)]) for n in range(len(labels))]
        ax.legend(
            patches,
            labels,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            fontsize=SMALL,
            handlelength=1,
        )
    return ax


def stage_probabilities(model: Any, cohort: Cohort, ax: Axes | None = None) -> Axes:
    """The chance of each subtype and stage: for one record, or averaged over several."""
    chances = _checked(model).probabilities(cohort).mean(0)
    ax = framed(ax, "Subtype and stage", "Stage", "Probability", percent="y")
    lines = [
        ax.plot(own, drawstyle="steps-mid", **line_style(c))[0] for c, own in enumerate(chances)
    ]
    legend(ax, lines, [f"subtype {c}" for c in range(1, len(lines) + 1)])
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    ax.set_ylim(0)
    return ax


def _checked(model: Any) -> Any:
    if not hasattr(model, "positional_variance"):
        raise InputError(f"This figure is of a Sustain model, not a {type(model).__name__}.")
    return model
