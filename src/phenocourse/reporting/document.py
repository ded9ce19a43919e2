"""A report as one HTML file, and as a folder of SVG and CSV files."""

import io
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any

import matplotlib
import polars as pl
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from matplotlib.figure import Figure

from phenocourse.errors import InputError
from phenocourse.files.disk import PathLike, write_atomically, write_files_atomically
from phenocourse.files.writing import csv_text
from phenocourse.formats.overwrite import check_output_directory, check_output_file
from phenocourse.reporting.blocks import Plot, Section, Table, leaves

# Text stays text, to be searched and edited; a fixed salt makes the same report the same file.
_SVG: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "phenocourse",
    "text.usetex": False,
    "axes.formatter.useoffset": False,
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
# In inches: left, bottom and top of a small panel. Measuring them would double its time.
_MARGINS = 0.45, 0.42, 0.22


@dataclass(frozen=True, repr=False)
class Report:
    """`tables` are frames, and `figures` functions that take `ax` and return it, by name."""

    title: str
    subtitle: str
    badge: str
    sections: Sequence[Section]
    input_paths: Sequence[PathLike] = ()

    @cached_property
    def tables(self) -> dict[str, pl.DataFrame]:
        found = []
        for section in self.sections:
            for block in leaves(section.blocks):
                if isinstance(block, Table) and block.name:
                    found.append((block.name, block.to_frame()))
                elif isinstance(block, Plot) and block.frame is not None:
                    found.append((block.name, block.frame))
            found += section.frames.items()
        return dict(found)

    @property
    def figures(self) -> dict[str, Callable[..., Any]]:
        return {name: plot.draw for name, plot in self._plots.items()}

    @cached_property
    def html(self) -> str:
        templates = Environment(
            loader=PackageLoader("phenocourse.reporting", "templates"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        return templates.get_template("page.html").render(
            report=self, inline=self._inline, kind=lambda block: type(block).__name__
        )

    def save(self, path: PathLike) -> None:
        check_output_file(path, self.input_paths)
        write_atomically(path, self.html.encode())

    def export(self, folder: PathLike) -> None:
        """An SVG file for each figure and a CSV file for each table, over any of those names."""
        check_output_directory(folder, self.input_paths)
        files = {f"{name}.svg": self._svg(name) for name in self._plots}
        files |= {f"{name}.csv": csv_text(frame) for name, frame in self.tables.items()}
        write_files_atomically(folder, {name: text.encode() for name, text in files.items()})

    def written(self, path: PathLike | None, export: PathLike | None) -> Report:
        if path is not None:
            self.save(path)
        if export is not None:
            self.export(export)
        return self

    def __repr__(self) -> str:
        return f"<Report: {self.title}; {len(self._plots)} figures, {len(self.tables)} tables>"

    def _repr_html_(self) -> str:
        style = "width:100%;height:700px;border:0"
        page = escape(self.html)
        return f'<iframe sandbox title="Report" style="{style}" srcdoc="{page}"></iframe>'

    @cached_property
    def _plots(self) -> dict[str, Plot]:
        return {
            b.name: b
            for section in self.sections
            for b in leaves(section.blocks)
            if isinstance(b, Plot)
        }

    @cached_property
    def _drawn(self) -> dict[str, str]:
        return {}

    def _svg(self, name: str) -> str:
        if name not in self._drawn:
            self._drawn[name] = svg_of(self._plots[name])
        return self._drawn[name]

    def _inline(self, plot: Plot) -> Markup:
        """Matplotlib has escaped the text. Ids would repeat from one figure to the next."""
        svg = self._svg(plot.name)
        size = re.search(r'viewBox="[^"]*"', svg)
        body = re.sub(r'<g id="[^"]*"', "<g", svg[svg.index(">", svg.index("<svg")) + 1 :])
        body = re.sub(
            r"<[^>]+>",
            lambda tag: re.sub(r'(\bid="|href="#|url\(#)', rf"\1{plot.name}-", tag[0]),
            body,
        )
        return Markup('<svg role="img" aria-label="{}" {}>').format(
            plot.caption or plot.name, Markup(size and size[0])
        ) + Markup(re.sub(r"\s*\n\s*", " ", body))


def svg_of(plot: Plot) -> str:
    with matplotlib.rc_context(_SVG), warnings.catch_warnings():
        # The browser has fonts for the scripts that Matplotlib's lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        if plot.panels:
            figure, (width, height), (left, bottom, top) = Figure(plot.size), plot.size, _MARGINS
            each = width / plot.panels
            boxes = (
                (
                    (n * each + left) / width,
                    bottom / height,
                    (each - left - 0.08) / width,
                    1 - (bottom + top) / height,
                )
                for n in range(plot.panels)
            )
            plot.draw(ax=[figure.add_axes(box) for box in boxes])
        else:
            figure = Figure(plot.size)
            plot.draw(ax=figure.subplots())
            figure.tight_layout(pad=0.4)
            figure.set_layout_engine(None)
        figure.savefig(text := io.StringIO(), format="svg", metadata=_NO_METADATA)
    return text.getvalue()


def check_places(
    path: PathLike | None, export: PathLike | None, inputs: Sequence[PathLike | None] = ()
) -> None:
    """Before any long work. Neither output may alter one of the `inputs`."""
    if path is not None and check_output_file(path, inputs).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} must end in .html. For a PDF, print that page from a browser.")
    if export is not None:
        check_output_directory(export, [*inputs, path])


class Names:
    """Parts of file names for users' words: safe on any system, and never the same twice."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}

    def __call__(self, words: str) -> str:
        if words not in self._given:
            name = "-".join(re.findall(r"[a-z0-9]+", words.lower()))[:40] or "outcome"
            while name in self._given.values():
                name += f"-{len(self._given) + 1}"
            self._given[words] = name
        return self._given[words]
