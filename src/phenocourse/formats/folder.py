"""A database's tables by name: in any letter case, packed or not, whole or in parts."""

import re
from codecs import BOM_UTF8
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from phenocourse.cohort.built import Ledger
from phenocourse.errors import InputError, listing
from phenocourse.files.archives import File, files_in
from phenocourse.files.identifiers import find_missing_markers
from phenocourse.files.table import Habits, Table
from phenocourse.files.tables import TABLE_ENDINGS, TableSource
from phenocourse.reading_options import ReadOptions

_PART = re.compile(r"(part|data|chunk)?[-_]?\d.*")
_ID_COLUMN = re.compile(r".+_id|.*(stay|item|hospital)id|uniquepid|drughiclseqno")
# Shorter integers survive being saved as a floating-point number or in a spreadsheet.
_INTACT_ID = r"^[0-9]{0,15}$"


def tables_among(files: Iterable[File]) -> dict[str, list[File]]:
    """A file such as `measurement/part-0.parquet` is a part of the table that its folder names."""
    tables = defaultdict(list)
    for file in files:
        if file.kind in TABLE_ENDINGS:
            name = _stem(file.place.name)
            tables[_stem(file.place.parent.name) if _PART.fullmatch(name) else name].append(file)
    return dict(tables)


def _stem(name: str) -> str:
    return name.split(".")[0].lower()


def _is_athena_vocabulary(file: File) -> bool:
    """Return whether `file` is OMOP's CONCEPT as Athena writes it: with tabs, and no quoting."""
    if _stem(file.place.name) != "concept":
        return False
    return next(file.chunks(64), b"").removeprefix(BOM_UTF8).lower().startswith(b"concept_id\t")


def _repair_ids(table: Table) -> Table:
    """Write ids such as 12.0 and 1e+05 as integers, and NA as null. Refuse any that lost digits."""
    repaired = []
    for name in filter(_ID_COLUMN.fullmatch, table.columns):
        cells = table.column(name)
        if cells.dtype == pl.String:
            is_intact = cells.str.contains(_INTACT_ID).all()
        else:
            # A spreadsheet's rounded ids stay integers when they are converted to Parquet.
            is_intact = cells.dtype.is_integer() and (cells.cast(pl.Float64).abs() < 1e15).all()
        if not is_intact:
            ids, codes = table.encode_ids(name, required=False)
            ids = ids.set(find_missing_markers(ids).fill_null(False), None)
            repaired.append(ids.gather(codes).alias(name))
    return table.with_frame(table.frame.with_columns(repaired)) if repaired else table


class Folder:
    """Gives tables whose columns have the lower-case names that were asked for, and sound ids."""

    def __init__(self, path: Path, options: ReadOptions, is_frugal: bool = False) -> None:
        self.path, self.options, self.ledger = path, options, Ledger()
        self._is_frugal = is_frugal
        self.files = list(files_in(path))
        self.tables = tables_among(self.files)
        self.aliases: dict[str, str] = {}
        self.day_first = options.day_first

    def has(self, name: str) -> bool:
        return name in self.tables

    def columns(self, name: str, key: str) -> TableSource:
        return self._source(self._files(name)[0], [key])

    def batches(
        self,
        name: str,
        required: Sequence[str],
        optional: Sequence[str] = (),
        files: Sequence[Any] = (),
    ) -> Iterator[Table]:
        """The first `required` column is the key. An absent `optional` one is blank."""
        wanted, lines = list(dict.fromkeys([*required, *optional])), 0
        is_new = name not in self.ledger.lines
        for file in files or self._files(name):
            source = self._source(file, required[:1])
            spelt = {
                n: self.aliases[n] if n in self.aliases and not source.has(n) else n for n in wanted
            }
            present = {
                source.find(spelt[n]): n for n in wanted if n in required or source.has(spelt[n])
            }
            blank = [pl.lit(None, pl.String).alias(n) for n in wanted if n not in present.values()]
            for table in source.batches(list(present)):
                table = table.with_frame(
                    table.frame.rename(present).with_columns(blank).select(wanted)
                )
                table.notes = self.ledger.notes
                yield _repair_ids(table)
                self.day_first = table.habits.day_first
            lines += source.lines
            if is_new:
                self.ledger.notes.update(source.notes)
        self.ledger.lines[name] = lines

    def table(self, name: str, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
        """A whole table. One that is absent has no lines."""
        if self.has(name) and (tables := list(self.batches(name, required, optional))):
            return Table.joined(tables)
        return Table(pl.DataFrame(schema=dict.fromkeys([*required, *optional], pl.String)), name)

    def needed(self, name: str, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
        """A table with a line for each value of its first column."""
        if not len(table := self.table(name, required, optional)):
            raise InputError(f"{self.path} has no table {name!r}, or an empty one. Export it too.")
        return table.without_repeats(required[0], "is a duplicate id. Keep one line for it.")

    def _files(self, name: str) -> list[File]:
        files = self.tables[name]
        if name == "data":
            return files
        whole = [file for file in files if _stem(file.place.name) == name]
        if len({file.place.parent for file in whole}) > 1:
            raise InputError(
                f"{self.path} holds {name!r} twice: {listing(f.place for f in whole)}. Give the "
                "folder of one database."
            )
        # A file beside its own packed copy is the same table.
        return whole[:1] or files

    def _source(self, file: File, needed: Sequence[str]) -> TableSource:
        habits = Habits(self.day_first, self.options.decimal, mix_zones=True)
        key = [name for name in needed if name not in self.aliases]
        if _is_athena_vocabulary(file):
            frame = pl.scan_csv(
                file.whole(),
                separator="\t",
                quote_char=None,
                infer_schema=False,
                encoding="utf8-lossy",
                truncate_ragged_lines=True,
            )
            return TableSource(frame, key, file.name, habits=habits)
        return TableSource(
            file, key, habits=habits, encoding=self.options.encoding, is_frugal=self._is_frugal
        )
