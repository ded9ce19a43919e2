"""What the PhysioNet challenges share: a folder or archive with one small file a stay."""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars as pl

from phenocourse.errors import InputError, listing
from phenocourse.files.archives import members
from phenocourse.files.table import Table

ID = "record file"
_BLANK_LINES = re.compile(rb"[\r\n]\s*")


class _Places:
    """Names a row of the joined table by its own file and line."""

    def __init__(self, files: list[str], counts: list[int]) -> None:
        self.files, self.ends = files, np.cumsum(counts)

    def __getitem__(self, row: int) -> str:
        file = int(np.searchsorted(self.ends, row, side="right"))
        return f"{row - (self.ends[file - 1] if file else 0) + 2} of {self.files[file]}"


def read_stays(path: Path, is_record: Callable[[str], object], separator: str) -> Table:
    """All the files as one table of text, parsed in one call; `ID` holds each file's stem."""
    files = sorted(members(path, is_record))
    if not files:
        raise InputError(f"{path} holds no record of this format. Check the path and the format.")
    stems = pl.Series(ID, [name.rsplit(".", 1)[0] for name, _ in files])
    if stems.is_duplicated().any():
        twice = listing(stems.filter(stems.is_duplicated()).unique(maintain_order=True), 3)
        raise InputError(f"{path} holds the records {twice} twice. Keep one copy of each.")
    texts = [content.removeprefix(BOM_UTF8).strip().replace(b"\r\n", b"\n") for _, content in files]
    parts = [
        _BLANK_LINES.sub(b"\n", text).partition(b"\n")
        if b"\n\n" in text or b"\r" in text
        else text.partition(b"\n")
        for text in texts
    ]
    header = parts[0][0].strip()
    for (name, _), (title, _, body) in zip(files, parts, strict=True):
        if not body or title.strip().lower() != header.lower():
            raise InputError(
                f"{path}: {name} has no rows, or another header than {files[0][0]}. Copy it again."
            )
    counts = [body.count(b"\n") + 1 for _, _, body in parts]
    content = b"\n".join([header, *(body for _, _, body in parts)])
    places = _Places([name for name, _ in files], counts)
    if content.count(separator.encode()) != header.count(separator.encode()) * (sum(counts) + 1):
        cells = np.array([line.count(separator.encode()) for line in content.split(b"\n")])
        row = int(np.argmax(cells[1:] != cells[0]))
        raise InputError(
            f"{path}, row {places[row]}, has too few or too many cells. Copy the file again."
        )
    try:
        frame = pl.read_csv(
            io.BytesIO(content), separator=separator, infer_schema=False, quote_char=None
        )
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"{path} holds a file that is not a plain table. Copy it again."
        ) from error
    ids = stems.gather(np.repeat(np.arange(len(files)), counts))
    return Table(frame.rename(str.strip).with_columns(ids), str(path), places)
