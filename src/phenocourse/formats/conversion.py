"""`convert`: data of any size to a saved cohort, by way of scratch files beside it."""

import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial, reduce
from operator import and_
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort, lazy
from phenocourse.cohort.blocks import Blocks
from phenocourse.cohort.scratch import Scratch
from phenocourse.cohort.shard import Shard
from phenocourse.core.progress import progress_bar
from phenocourse.errors import within_memory
from phenocourse.files.bundle import check_replaceable
from phenocourse.files.disk import (
    NO_SPACE_ERRNOS,
    PathLike,
    draft_of,
    get_paths,
    translate_write_errors,
)
from phenocourse.formats.overwrite import check_output_file
from phenocourse.formats.reader import read_into


@within_memory()
def convert(
    path: Any,
    out: PathLike,
    format: str | None = None,
    *,
    records: Any = None,
    like: Any = None,
    purpose: str | None = "fit",
    progress: bool | None = None,
    **options: Any,
) -> Cohort:
    """Save at `out` the cohort that `read` would give, and open it. It need not fit in memory.

    Tables and databases pass through private scratch files beside `out`; other formats are read
    whole. A saved cohort has no splits, so by default a format's held-out subjects are left out, as
    for the `purpose` of a fit. By default, `progress` shows on a terminal only.
    """
    inputs = get_paths([path, records])
    target = check_output_file(out, inputs)
    check_replaceable(out, "cohort")
    with (
        _translate_full_disk(out),
        _unwinding_if_terminated(),
        _private_folder(target) as folder,
        _Bars(progress) as bars,
    ):
        scratch = Scratch(folder, bars.advance)
        cohort = read_into(scratch, path, format, records, like, purpose, options)
        sources = cohort.sources(lazy.SHARD_CELLS)
        in_memory = partial(_in_memory, scratch, len(sources))
        shards = [lazy.Changed(own, in_memory, None, own.records, own.cells) for own in sources]
        # The cohort is open to nobody who could not read its source.
        mode = reduce(and_, (own.stat().st_mode | 0o600 for own in inputs), 0o666)
        with translate_write_errors(out), draft_of(target, mode) as draft:
            replace(cohort, shards=lazy.LazyShards(shards, cohort.is_sparse)).save(draft)
    return replace(Cohort.open(target), input_paths=(*inputs, target))


def _in_memory(scratch: Scratch, shards: int, shard: Shard) -> Shard:
    scratch.advance("Writing", shards)
    if isinstance(shard.features, Blocks):
        return replace(shard, features=shard.features[np.arange(len(shard.times))])
    return shard


class _Bars(ExitStack):
    """One for each stage in turn."""

    def __init__(self, wanted: bool | None) -> None:
        super().__init__()
        self._wanted = wanted
        self._stage: tuple[str, int | None] | None = None
        self._done = 0

    def advance(self, label: str, total: int | None) -> None:
        if (label, total) != self._stage or self._done == total:
            self.close()
            self._stage, self._done = (label, total), 0
            self._advance = self.enter_context(progress_bar(label, total, "parts", self._wanted))
        self._done += 1
        self._advance()


@contextmanager
def _private_folder(beside: Path) -> Iterator[Path]:
    folder = Path(mkdtemp(".scratch", f".{beside.name[:50]}.", beside.parent))
    try:
        yield folder
    finally:
        # After an error, workers may still be at work. They can't add to a folder that has moved.
        with suppress(OSError):
            folder = folder.rename(folder.with_suffix(".gone"))
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _translate_full_disk(out: PathLike) -> Iterator[None]:
    """Scratch files are written while the input is read, so other errors may be the input's."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_SPACE_ERRNOS:
            raise
        with translate_write_errors(out):
            raise


@contextmanager
def _unwinding_if_terminated() -> Iterator[None]:
    """A queue ends a job by SIGTERM, which would leave patient data in the scratch folder."""

    def leave(number: int, _: Any) -> None:
        raise SystemExit(128 + number)

    is_ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if is_ours:
        signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
