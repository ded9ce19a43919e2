"""The plot of a search for the rank."""

import io

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from phenocourse.errors import InputError, listing
from phenocourse.files.disk import PathLike, writable, write_atomically
from phenocourse.tensor.ranks import STABLE, RankSearch

_FORMATS = (".png", ".svg", ".pdf")
_PANELS = {
    "hidden_entry_fit": "FIT on hidden entries",
    "core_consistency": "Core consistency (0 if negative)",
    "stability": "Split-half stability",
    "validation": "Validation score",
}


def plot_ranks(search: RankSearch, path: PathLike | None = None) -> Figure:
    """A panel for each measure, with the chosen rank marked; saved too, if given a path."""
    if not isinstance(search, RankSearch):
        raise InputError("plot_ranks takes what choose_rank returns, or ranks_ of rank='auto'.")
    table = search.table()
    ranks, measures = table["rank"], [name for name in _PANELS if name in table.columns]
    figure = Figure((3.3 * len(measures), 3.2), layout="constrained")
    for axes, measure in zip(figure.subplots(1, len(measures)), measures, strict=True):
        values = table[measure].cast(float)
        values = values.clip(0) if measure == "core_consistency" else values
        axes.plot(ranks, values, "o-", label="mean" if measure == "stability" else "model")
        axes.axvline(search.best, color="0.85", linewidth=6, zorder=0)
        axes.set(title=_PANELS[measure], xlabel=f"Rank (chosen: {search.best})")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if measure == "stability":
            axes.plot(ranks, table["least_stable"], ".--", label="least stable")
            axes.axhline(STABLE, color="0.4", linestyle=":")
            axes.set_ylim(0, 1.05)
            axes.legend(frameon=False)
        elif measure == "hidden_entry_fit":
            if guesses := [
                (fit, name) for name, fit in search.baselines.items() if fit is not None
            ]:
                fit, name = max(guesses)
                axes.axhline(fit, color="0.4", linestyle=":", label=name.replace("_", " "))
            axes.legend(frameon=False)
    if path is not None:
        figure.savefig(content := io.BytesIO(), format=figure_format(path), dpi=150)
        write_atomically(path, content.getvalue())
    return figure


def figure_format(path: PathLike) -> str:
    if (suffix := writable(path).suffix.lower()) not in _FORMATS:
        raise InputError(f"{path} must end in one of {listing(_FORMATS)}.")
    return suffix[1:]
