"""The files of a folder or an archive, read as streams and never extracted."""

import bz2
import errno
import gzip
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from phenocourse.errors import InputError

MAX_STREAMED_BYTES = 256 * 2**30
MAX_HELD_BYTES = 4 * 2**30
_ARCHIVE_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError)
# Tables pack to a tenth or so of their size; only junk packs to a three-hundredth.
_MOST_PACKED, _UNCHECKED_BYTES = 300, 2**28


@dataclass(frozen=True)
class File:
    """`place` is its path inside its folder or archive; `path` is None inside an archive."""

    name: str
    place: PurePosixPath
    packed_size: int
    opener: Callable[[], AbstractContextManager[IO[bytes]]]
    path: Path | None = None

    @classmethod
    def at(cls, path: Path, root: Path | None = None) -> File:
        place = PurePosixPath(path.relative_to(root or path.parent).as_posix())
        return cls(str(path), place, path.stat().st_size, lambda: path.open("rb"), path)

    @property
    def kind(self) -> str:
        """Its ending, in lower case and without that of any compression."""
        ending = self.place.suffix.lower()
        return self.place.with_suffix("").suffix.lower() if ending in _UNPACKERS else ending

    def chunks(self, size: int) -> Iterator[bytes]:
        """Its unpacked content, a piece at a time."""
        unpacked, unpack = 0, _UNPACKERS.get(self.place.suffix.lower())
        with _refusing_damage(self.name), self.opener() as stream:
            read = (unpack(stream) if unpack else stream).read
            while chunk := read(size):
                unpacked += len(chunk)
                check_unpacked(self.name, unpacked, self.packed_size, MAX_STREAMED_BYTES)
                yield chunk

    def whole(self) -> Path | bytes:
        """For libraries that must seek: its path if it is a plain file, else its content."""
        if self.path and self.place.suffix.lower() not in _UNPACKERS:
            return self.path
        chunks = []
        for chunk in self.chunks(2**24):
            chunks.append(chunk)
            check_unpacked(self.name, len(chunks) * 2**24, MAX_HELD_BYTES)
        return b"".join(chunks)


def check_unpacked(name: str, size: int, packed: int, most: int = MAX_HELD_BYTES) -> None:
    if size > most:
        raise InputError(
            f"{name} unpacks to over {most >> 30} GiB. Unpack it, or read it in parts."
        )
    if size > max(_UNCHECKED_BYTES, _MOST_PACKED * packed):
        raise InputError(
            f"{name} unpacks to over {_MOST_PACKED} times its size, as no real table does. "
            "If it is sound, unpack it first."
        )


def is_collection(path: Path) -> bool:
    return path.is_dir() or path.name.lower().endswith(_ARCHIVE_ENDINGS)


def files_in(path: Path) -> Iterator[File]:
    """The files of a folder or an archive, at any depth; or a lone file itself."""
    with _refusing_damage(path):
        yield from (file for file, _, _ in _visible(path))


def members(path: Path, wanted: Callable[[str], object]) -> Iterator[tuple[str, bytes]]:
    """The name and content of each file whose name `wanted` accepts, in one pass."""
    unpacked, packed = 0, MAX_HELD_BYTES if path.is_dir() else path.stat().st_size
    with _refusing_damage(path):
        for file, size, read in _visible(path):
            if wanted(file.place.name):
                unpacked += size
                check_unpacked(str(path), unpacked, packed)
                yield file.place.name, read()


@contextmanager
def _refusing_damage(name: object) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        # zipfile seeks to a corrupt offset with EINVAL. Any other errno is the system's.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise InputError(
                f"{name} can't be read ({error.strerror}). Check the disk and its permissions."
            ) from error
        raise InputError(f"{name} is truncated or damaged ({error}). Copy it again.") from error


# A file, its size, and a way to read it that lasts until the next entry.
_Entry = tuple[File, int, Callable[[], bytes]]


def _visible(path: Path) -> Iterator[_Entry]:
    # macOS adds a hidden twin of every file to the archives that it makes.
    for entry in _entries(path):
        if not any(part.startswith(".") and part != ".." for part in entry[0].place.parts):
            yield entry


def _entries(path: Path) -> Iterator[_Entry]:
    def inside(name: str, packed: int, opener: Callable[..., Any], info: object) -> File:
        return File(f"{path}/{name}", PurePosixPath(name), packed, partial(opener, path, info))

    if path.is_dir() or not is_collection(path):
        for found in filter(Path.is_file, sorted(path.rglob("*")) if path.is_dir() else [path]):
            file = File.at(found, path if path.is_dir() else None)
            yield file, file.packed_size, found.read_bytes
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for info in zipped.infolist():
                if info.flag_bits & 1:
                    raise InputError(f"{path} has a password. Unpack it first.")
                if not info.is_dir():
                    file = inside(info.filename, info.compress_size, _zip_member, info)
                    yield file, info.file_size, partial(zipped.read, info)
    else:
        packed = path.stat().st_size
        with tarfile.open(path) as tarred:
            for entry in tarred:
                check_unpacked(str(path), entry.offset + entry.size, packed, MAX_STREAMED_BYTES)
                if entry.isfile() and (stream := tarred.extractfile(entry)):
                    yield inside(entry.name, packed, _tar_member, entry), entry.size, stream.read
            # tarfile takes a cut-off header for the archive's end; the end marker tells them apart.
            if not tarred.fileobj.read(1):
                raise EOFError("its end is missing")


@contextmanager
def _zip_member(path: Path, info: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as zipped, zipped.open(info) as stream:
        yield stream


@contextmanager
def _tar_member(path: Path, entry: tarfile.TarInfo) -> Iterator[Any]:
    with tarfile.open(path) as tarred:
        yield tarred.extractfile(entry)
