"""Parquet files and frames, a batch of lines at a time."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import polars as pl

from phenocourse.errors import InputError
from phenocourse.files.archives import File


class PartFiles(NamedTuple):
    """One table in several Parquet files, whose rows are numbered as if they were one."""

    name: str
    files: Sequence[File]


def parquet_header(file: File) -> list[str]:
    with _undamaged(file) as content:
        return pl.scan_parquet(content, glob=False).collect_schema().names()


def parquet_frames(
    files: Sequence[File], columns: list[str], size: int, is_frugal: bool
) -> Iterator[pl.DataFrame]:
    """Polars is the faster, but holds many whole row groups at once. Arrow holds one batch."""
    for file in files:
        with _undamaged(file) as content:
            if is_frugal:
                yield from _by_arrow(content, columns, size)
            else:
                scan = pl.scan_parquet(content, glob=False).select(pl.selectors.by_name(columns))
                yield from scan.collect_batches(chunk_size=size)


def _by_arrow(content: Path | io.BytesIO, columns: list[str], size: int) -> Iterator[pl.DataFrame]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(content, buffer_size=2**16, pre_buffer=False) as file:
            for batch in file.iter_batches(size, columns=columns):
                yield pl.DataFrame(batch).select(pl.selectors.by_name(columns))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise OSError from error


@contextmanager
def _undamaged(file: File) -> Iterator[Path | io.BytesIO]:
    content = file.whole()
    try:
        yield io.BytesIO(content) if isinstance(content, bytes) else content
    except (pl.exceptions.PolarsError, OSError) as error:
        raise InputError(f"{file.name} is not a whole Parquet file. Copy it again.") from error
