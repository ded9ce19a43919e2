"""A cohort's file: a ZIP archive with two members a shard, which are read only when they
are used.
"""

import errno
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from phenocourse.cohort.lazy import Held, LazyShards, Source
from phenocourse.cohort.shard import Shard
from phenocourse.errors import InputError
from phenocourse.files import bundle
from phenocourse.files.disk import PathLike, draft_of, existing, translate_write_errors, writable

_ABOUT = "about"


class Packed(NamedTuple):
    """A shard as it is written."""

    outline: bytes
    features: bytes
    records: int
    cells: int
    is_sparse: bool

    @classmethod
    def of(cls, shard: Shard) -> Packed:
        state = shard.state()
        features = bundle.packed({"features": state.pop("features")})
        return cls(bundle.packed(state), features, len(shard), Held(shard).cells, shard.is_sparse)


def write_cohort(path: PathLike, shards: Iterable[Packed], about: Mapping[str, Any]) -> None:
    """One shard at a time. `about` is read last, so making the shards may still fill it in."""
    bundle.check_replaceable(path, "cohort")
    with translate_write_errors(path), draft_of(writable(path)) as draft, draft.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            # A member's default date is fixed, so the same cohort gives the same file.
            archive.writestr(zipfile.ZipInfo(bundle.COHORT_MARK), str(bundle.FORMAT_VERSION))
            sizes, is_sparse = [], False
            for number, shard in enumerate(shards):
                archive.writestr(zipfile.ZipInfo(f"{number}/outline"), shard.outline)
                archive.writestr(zipfile.ZipInfo(f"{number}/features"), shard.features)
                sizes.append((shard.records, shard.cells))
                is_sparse = shard.is_sparse
            archive.writestr(
                zipfile.ZipInfo(_ABOUT),
                bundle.packed({**about, "sizes": sizes, "sparse": is_sparse}),
            )
        file.flush()
        os.fsync(file.fileno())


def open_cohort(path: PathLike) -> tuple[dict[str, Any], tuple[Shard, ...] | LazyShards]:
    """What `write_cohort` was told, and the shards. A lone shard is read at once."""
    found = existing(path).resolve()
    if not bundle.is_cohort_file(found):
        # Up to format version 3, a cohort was one bundle.
        content = bundle.read_bundle(found, "cohort")
        return content, tuple(map(Shard.from_state, content["shards"]))
    with _translate_archive_errors(found):
        file = _File(found, zipfile.ZipFile(found))
        bundle.check_header(found, "cohort", "cohort", int(file.archive.read(bundle.COHORT_MARK)))
        about = file.member(_ABOUT)
        sources = [_Stored(file, number, *size) for number, size in enumerate(about["sizes"])]
        if len(sources) > 1:
            return about, LazyShards(sources, about["sparse"])
        with file.archive:
            return about, (sources[0](),)


@contextmanager
def _translate_archive_errors(path: Path) -> Iterator[None]:
    """zipfile reports corrupt flags, methods and offsets with the errors of a system failure."""
    with bundle.undamaged(path, "cohort"):
        try:
            yield
        except (RuntimeError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise zipfile.BadZipFile from error


@dataclass(frozen=True)
class _File:
    """It stays open, so that saving over it does not pull the data from under this process."""

    path: Path
    archive: zipfile.ZipFile

    def member(self, name: str) -> dict[str, Any]:
        with _translate_archive_errors(self.path):
            return bundle.unpacked(self.archive.read(name))

    def __reduce__(self) -> Any:
        return _Elsewhere, (self.path, _mark(self.archive))


@dataclass(frozen=True)
class _Elsewhere:
    """The same file, as a worker sees it."""

    path: Path
    mark: int

    def member(self, name: str) -> dict[str, Any]:
        return _reopened(self.path, self.mark).member(name)


@lru_cache(maxsize=4)
def _reopened(path: Path, mark: int) -> _File:
    if not path.exists():
        raise InputError(
            f"A worker can't see {path}. Put the cohort on a disk that all the workers have at "
            "that path."
        )
    with _translate_archive_errors(path):
        archive = zipfile.ZipFile(path)
    if _mark(archive) != mark:
        raise InputError(f"{path} has changed since it was opened. Read it again.")
    return _File(path, archive)


def _mark(archive: zipfile.ZipFile) -> int:
    return hash(tuple(member.CRC for member in archive.filelist))


@dataclass(frozen=True, repr=False)
class _Stored(Source):
    file: _File | _Elsewhere
    number: int
    records: int
    cells: int

    def __call__(self) -> Shard:
        return self._shard(self.file.member(f"{self.number}/features"))

    def outline(self) -> Shard:
        return self._shard(None)

    def _shard(self, features: dict[str, Any] | None) -> Shard:
        state = self.file.member(f"{self.number}/outline")
        return Shard.from_state(
            state | (features or {"features": np.empty((len(state["times"]), 0))})
        )
