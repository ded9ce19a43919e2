"""What the figures share: colours, axes, and users' text drawn as it was typed."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator

# Okabe and Ito's, without the yellow. Lines differ in their dashes too.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE, RED, GREY = COLOURS[0], COLOURS[1], "#767676"
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
# Matplotlib would read what stands between two $ as a formula.
AS_TYPED: dict[str, Any] = {"parse_math": False, "usetex": False}
SMALL = 8.5


def line_style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": _DASHES[number % len(_DASHES)]}


def new_axes(count: int = 1, size: tuple[float, float] = (4.6, 3.6)) -> list[Axes]:
    from matplotlib import pyplot

    return list(pyplot.subplots(1, count, figsize=size, layout="constrained", squeeze=False)[1][0])


def framed(ax: Axes | None, title: str = "", x: str = "", y: str = "", percent: str = "") -> Axes:
    """`percent` names the axes that are shares: 'x', 'y' or both."""
    ax = new_axes()[0] if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GREY)
    ax.tick_params(labelsize=SMALL, color=GREY)
    # A title with a place of its own spares a pass over all the ticks.
    ax.set_title(cut(title, 70), loc="left", fontsize=9.5, y=1.0, **AS_TYPED)
    ax.set_xlabel(cut(x, 70), fontsize=9, **AS_TYPED)
    ax.set_ylabel(cut(y, 50), fontsize=9, **AS_TYPED)
    for name, axis in (("x", ax.xaxis), ("y", ax.yaxis)):
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        if name in percent:
            axis.set_major_formatter(FuncFormatter(lambda share, _: f"{round(100 * share, 6):g}%"))
    return ax


def legend(ax: Axes, lines: Sequence[Any], labels: Sequence[str], place: Any = "best") -> None:
    box = ax.legend(
        lines,
        [cut(label) for label in labels],
        loc=place,
        frameon=False,
        fontsize=SMALL,
        labelspacing=0.3,
    )
    for text in box.get_texts():
        text.set(**AS_TYPED)


def name_rows(ax: Axes, labels: Sequence[str]) -> np.ndarray:
    """From the top down."""
    places = np.arange(len(labels))
    ax.set_yticks(places, [cut(label) for label in labels], **AS_TYPED)
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    return places


def cut(text: str, most: int = 42) -> str:
    """The middle goes, as the end often tells two names apart. SVG can't hold control codes."""
    text = re.sub(r"[\x00-\x1f\ufffe\uffff]", " ", text)
    return text if len(text) <= most else f"{text[: most - most // 3 - 1]}…{text[-(most // 3) :]}"


def time_label(unit: str | None, since: str = "") -> str:
    return f"{(unit or 'time').capitalize()} {since}".strip()
