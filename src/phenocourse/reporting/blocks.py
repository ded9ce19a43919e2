"""What a page is made of. All their text is escaped when it is written."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

# Rows of a long table on the page. The export has them all.
MOST_LISTED = 60


@dataclass(frozen=True)
class Text:
    """`style` is 'plain', 'note', 'warning', 'heading' or 'code'."""

    words: str
    style: str = "plain"
    lead: str = ""


@dataclass(frozen=True)
class Tiles:
    """Each has a number, its name, and a line beneath."""

    tiles: Sequence[tuple[str, str, str]]


@dataclass(frozen=True)
class Bar:
    """A cell with a bar behind it, of this `share` of its width."""

    words: str
    share: float
    colour: str


@dataclass(frozen=True)
class Table:
    """The first `labels` columns are words. `frame` is what is exported: by default the rows.

    One with no `name` is not exported.
    """

    name: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Bar]]
    frame: pl.DataFrame | None = None
    labels: int = 1
    note: str = ""

    def to_frame(self) -> pl.DataFrame:
        if self.frame is not None:
            return self.frame
        header = [name or f"column {n}" for n, name in enumerate(self.header, 1)]
        return pl.DataFrame(list(self.rows), dict.fromkeys(header, pl.String), orient="row")


@dataclass(frozen=True)
class Plot:
    """`draw(ax=...)` returns the axes. `size` is in inches, and `frame` has its numbers.

    Several `panels` are small, side by side. One that is not `shown` is only exported.
    """

    name: str
    caption: str
    draw: Callable[..., Any]
    frame: pl.DataFrame | None = None
    size: tuple[float, float] = (4.4, 3.3)
    panels: int = 0
    shown: bool = True


@dataclass(frozen=True)
class Group:
    """Blocks set out together. `style` is 'row', 'cards', 'card' or 'flow'."""

    style: str
    blocks: Sequence[Block]
    title: str = ""
    badge: str = ""


Block = Text | Tiles | Table | Plot | Group


@dataclass(frozen=True)
class Section:
    """`frames` are exported too, beside those of its tables and plots."""

    title: str
    blocks: Sequence[Block]
    frames: dict[str, pl.DataFrame] = field(default_factory=dict)


def leaves(blocks: Sequence[Block]) -> Iterator[Block]:
    for block in blocks:
        yield from leaves(block.blocks) if isinstance(block, Group) else [block]
