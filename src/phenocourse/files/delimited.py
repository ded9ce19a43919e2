"""CSV files as people save them, read a block of lines at a time."""

import codecs
import csv
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice, pairwise

import polars as pl

from phenocourse.errors import InputError
from phenocourse.files.archives import File
from phenocourse.files.margins import LINES_SEARCHED, header_line, is_footer_label
from phenocourse.files.names import is_among

BLOCK_BYTES = 2**24
_HEAD_BYTES, _LONGEST_LINE = 2**20, 2**26
_PLAIN_NUMBER = re.compile(r"|NA|NaN|-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_SPARES = 2
_SEPARATORS = ",;\t|"
# A few accented letters fit many code pages. Ties go to the first here.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "cp1251", "cp1253", "cp932", "cp1250", "cp850"]
_HEAD_STARTS = {"utf_8": 10, "cp1252": 0.2}


class Csv:
    """`above` counts the rows over the header, which is the row that names the column `key`."""

    def __init__(
        self, file: File, key: str | None, encoding: str | None, notes: Counter[str]
    ) -> None:
        self.file, self.encoding, self.notes = file, encoding, notes
        head = self._read_head()
        if "\0" in head:
            raise InputError(f"{file.name} is not a text table. Save it as CSV (UTF-8) or Parquet.")
        if not head.strip():
            raise InputError(f"{file.name} is empty. Export the table again.")
        lines = head.replace("\r\n", "\n").split("\n", LINES_SEARCHED)[:LINES_SEARCHED]
        try:
            readings = {separator: _rows(lines, separator) for separator in _SEPARATORS + " "}
        except csv.Error as error:
            raise InputError(
                f"{file.name} is not a text table ({error}). Save it as CSV."
            ) from error
        possible = [
            separator
            for separator, (rows, _) in readings.items()
            if key and any(len(row) > 1 and is_among(key, row) for row in rows)
        ]
        possible = [separator for separator in possible if separator != " "]
        if not possible and _is_space_separated(lines[0], readings[" "][0]):
            possible = [" "]
        self.separator = _sniffed(lines, possible or list(_SEPARATORS))
        rows, ends = readings[self.separator]
        if _has_row_names(lines, rows, self.separator):
            rows[0].insert(0, "")
        self.above = header_line(rows, key)
        (self.header, *rows), self._header_end = rows[self.above :], ends[self.above]
        self._rows = [row for row in rows if len(row) == len(self.header)]
        self._has_short_rows = any(1 < len(row) < len(self.header) for row in rows[:-1])
        self.first_cells = pl.Series([cell for row in rows for cell in row], dtype=pl.String)

    def _read_head(self) -> str:
        """Return the start of the file, with at least two whole lines if it has so many."""
        head = b""
        for chunk in self._utf8(_HEAD_BYTES):
            head += chunk
            if head.count(b"\n") > 1 or len(head) > _LONGEST_LINE:
                break
        return head.decode(errors="ignore")

    def _check_last_line(self, line: bytes) -> None:
        """Refuse a last `line` that lacks cells as well as its line end, unless it is a footer."""
        text = line.decode(errors="ignore")
        # An odd number of quotation marks may end a cell of several lines.
        if not text.strip() or self._has_short_rows or text.count('"') % 2:
            return
        with suppress(csv.Error):
            cells = _rows([text], self.separator)[0][0]
            if len(cells) < len(self.header) and any(cells) and not is_footer_label(cells):
                raise InputError(
                    f"{self.file.name} is truncated: its last line has {len(cells)} of "
                    f"{len(self.header)} cells, and no line end. Copy or export it again. If that "
                    "line is complete, add a line end."
                )

    def blocks(
        self, wanted: Sequence[int], hints: Mapping[int, pl.DataType], first_row: int
    ) -> Iterator[pl.DataFrame]:
        """The cells of these columns: as text or, where they allow it, as `hints` says."""
        # Polars notices rows that are too long only if it reads every column; else spares do.
        spares, is_regular = 0 if len(wanted) == len(self.header) else _SPARES, True
        for block, is_quoted in self._whole_lines(self._titles(spares)):
            cells = None
            if is_regular:
                with suppress(InputError):
                    cells = self._parsed(block, is_quoted, wanted, hints, spares)
            if cells is None:
                is_regular, block = False, self._titles(_SPARES) + block.partition(b"\n")[2]
                cells = self._parsed(block, is_quoted, wanted, {}, _SPARES)
            for spare in cells[:, len(wanted) :]:
                if spare.count() and len(filled := (spare.str.strip_chars() != "").arg_true()):
                    raise InputError(
                        f"{self.file.name}, row {first_row + filled[0]}, has more cells than the "
                        f"header. Put quotes around cells that hold {self.separator!r}."
                    )
            if is_quoted and (
                spanned := block.count(b"\n") + (block[-1:] != b"\n") - 1 - len(cells)
            ):
                self._check_spans(block, spanned)
            first_row += len(cells)
            yield cells.select(map(str, wanted))

    def _titles(self, spares: int) -> bytes:
        return self.separator.join(map(str, range(len(self.header) + spares))).encode() + b"\n"

    def _parsed(
        self,
        block: bytes,
        is_quoted: bool,
        wanted: Sequence[int],
        hints: Mapping[int, pl.DataType],
        spares: int,
    ) -> pl.DataFrame:
        width = len(self.header)
        schema = {str(at): hints.get(at, pl.String()) for at in range(width + spares)}
        try:
            return pl.read_csv(
                block,
                separator=self.separator,
                schema=schema,
                columns=[*sorted(wanted), *range(width, width + spares)] if spares else None,
                quote_char='"' if is_quoted else None,
                null_values={at: "NA" for at, kind in schema.items() if kind.is_float()} or None,
            )
        except pl.exceptions.PolarsError as error:
            raise InputError(
                f"{self.file.name} has rows with more cells than its header, or a stray quotation "
                f"mark. Put quotes around cells that hold {self.separator!r}."
            ) from error

    def _check_spans(self, block: bytes, lines: int) -> None:
        """Two ditto marks would hide the rows between them in one cell."""
        if re.search(rb'^[^"\n]*%b"\r?$' % re.escape(self.separator.encode()), block, re.MULTILINE):
            raise InputError(
                f"{self.file.name} has a cell that is a lone quotation mark, such as a ditto mark. "
                "Replace it."
            )
        self.notes["line breaks inside quoted cells"] += lines

    def starts_with_numbers(self, column: int, need_fraction: bool) -> bool:
        cells = {row[column] for row in self._rows}
        has_fraction = any("." in cell for cell in cells)
        return all(map(_PLAIN_NUMBER.fullmatch, cells)) and (has_fraction or not need_fraction)

    def _whole_lines(self, titles: bytes) -> Iterator[tuple[bytes, bool]]:
        """Blocks that end between rows, each under `titles`; and whether they quote any cell."""
        pending, to_skip, separator = b"", self._header_end, self.separator.encode()
        for chunk, next_chunk in pairwise(chain(filter(None, self._utf8(BLOCK_BYTES)), [b""])):
            is_last = not next_chunk
            if to_skip:
                *skipped, chunk = chunk.split(b"\n", to_skip)
                to_skip -= len(skipped)
                if to_skip:
                    continue
            end = chunk.rfind(b"\n") + 1
            if is_last:
                self._check_last_line(
                    chunk[end:] if end else (pending + chunk).rpartition(b"\n")[2]
                )
                end = len(chunk)
            block = b"".join([titles, pending, memoryview(chunk)[:end]])
            is_quoted = b'"' in block and (separator + b'"' in block or b'\n"' in block)
            if is_quoted and separator + b' "' in block:
                block = block.replace(separator + b' "', separator + b'"')
            cut = len(block) if end or is_last else len(titles)
            is_open = is_quoted and not is_last and block.count(b'"', 0, cut) % 2
            while is_open and cut > len(titles):
                start = block.rfind(b"\n", 0, cut - 1) + 1
                is_open, cut = is_open ^ block.count(b'"', start, cut) % 2, start
            pending = block[cut:] + chunk[end:]
            if len(pending) > _LONGEST_LINE:
                raise InputError(
                    f"{self.file.name} has a row of over {_LONGEST_LINE >> 20} MiB, or a stray "
                    "quotation mark. Export the table again."
                )
            if cut > len(titles):
                yield block[:cut], is_quoted

    def _utf8(self, size: int) -> Iterator[bytes]:
        decoder, ends_with_returns = None, None
        try:
            for chunk in self.file.chunks(size):
                if decoder or self.encoding or not chunk.isascii():
                    encoding = self.encoding or (decoder is None and _encoding_of(chunk, size))
                    decoder = decoder or codecs.getincrementaldecoder(str(encoding))()
                    chunk = decoder.decode(chunk).removeprefix("\ufeff").encode()
                if ends_with_returns is None:
                    ends_with_returns = b"\n" not in chunk
                yield chunk.replace(b"\r", b"\n") if ends_with_returns else chunk
        except (UnicodeError, LookupError) as error:
            raise InputError(
                f"{self.file.name} is not a text table in {self.encoding or 'one encoding'}. "
                "Save it as CSV (UTF-8), or set encoding."
            ) from error


def _rows(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """The rows, and the line that each ends on: a quoted title may be wrapped."""
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, ends = zip(*((row, reader.line_num) for row in reader), strict=True)
    return list(rows), list(ends)


def _is_space_separated(header: str, rows: list[list[str]]) -> bool:
    """Return whether spaces separate the cells, as they do in the output of R's write.table."""
    unquoted = re.sub(r'"[^"]*"', "", header)
    widths = {len(row) for row in rows[1:-1] or rows[1:] if row}
    return (
        len(rows[0]) > 1
        and not any(separator in unquoted for separator in _SEPARATORS)
        and widths in ({len(rows[0])}, {len(rows[0]) + 1})
    )


def _has_row_names(lines: list[str], rows: list[list[str]], separator: str) -> bool:
    """Return whether each row starts with a row name that has no header cell, as R writes it."""
    # The last of the sampled rows may be incomplete.
    body = [row for row in rows[1:-1] or rows[1:] if row]
    if not body or any(len(row) != len(rows[0]) + 1 for row in body):
        return False
    row_names = [row[0] for row in body]
    if len(set(row_names)) < len(body) or not any(row[-1].strip() for row in body):
        return False
    if lines[0].startswith('"') and lines[1].startswith('"'):
        return True
    # Between commas, the extra cell could come from a decimal comma.
    return separator != "," and all(map(str.isdecimal, row_names))


def _encoding_of(chunk: bytes, full_size: int) -> str:
    import charset_normalizer

    # A chunk may end inside a letter.
    end = len(chunk)
    while len(chunk) == full_size and end > 4 and chunk[end - 1] > 127:
        end -= 4
    sample = chunk[:end]
    if b"\0" not in sample[:100]:
        # A few telling lines would be lost among the rest.
        sample = b"\n".join(islice((one for one in sample.split(b"\n") if not one.isascii()), 200))
    matches = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=9)
    mess = {name: match.chaos for match in matches for name in match.could_be_from_charset}
    return min(_ENCODINGS, key=lambda name: mess.get(name, 99) - _HEAD_STARTS.get(name, 0))


def _sniffed(lines: list[str], separators: list[str]) -> str:
    if len(separators) == 1:
        return separators[0]
    sample = "\n".join(line[:4000] for line in lines)
    if sys.version_info >= (3, 15):
        # CleverCSV has no wheel for this Python.
        with suppress(csv.Error):
            return csv.Sniffer().sniff(sample, "".join(separators)).delimiter
    else:
        from clevercsv import Detector

        dialect = Detector().detect(sample, delimiters=separators)
        if dialect and dialect.delimiter in separators:
            return str(dialect.delimiter)
    return separators[0]
