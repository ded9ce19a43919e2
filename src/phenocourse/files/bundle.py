"""The container of models, checkpoints and shards: one safetensors file of JSON and arrays."""

import json
import os
import traceback
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from phenocourse.errors import InputError
from phenocourse.files.disk import PathLike, existing, writable, write_atomically
from phenocourse.files.tables import TABLE_ENDINGS

FORMAT_VERSION = 5
COHORT_MARK = "phenocourse-cohort"
_MANIFEST = "manifest"
_ARRAY = "__array__"
_DATA_SUFFIXES = (*TABLE_ENDINGS, ".psv", ".h5", ".hdf5", ".hdf", ".h5ad", ".h5ed")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz")


def write_bundle(path: PathLike, kind: str, content: Mapping[str, Any]) -> None:
    """Save nested dicts and lists of JSON values and arrays."""
    check_replaceable(path, kind)
    arrays = _arrays_of(content)
    checksum = _crc(arrays, FORMAT_VERSION)
    header = {"phenocourse": kind, "format_version": str(FORMAT_VERSION), "crc32": checksum}
    # A checkpoint may hold patients' factors.
    write_atomically(
        path, safetensors.numpy.save(arrays, header), 0o666 if kind == "model" else 0o600
    )


def check_replaceable(path: PathLike, kind: str) -> None:
    """Refuse to save over a data file. A model does not know which files it was fitted to.

    Parameters
    ----------
    path
        The file to write.
    kind
        "model", "checkpoint" or "cohort". A model or a cohort is replaced only by its own kind.
    """
    target = writable(path)
    if not (os.access(target, os.R_OK) and target.stat().st_size):
        return
    if is_bundle(target):
        if (saved_kind := _read_saved_kind(target)) in {"model", "cohort"} - {kind}:
            raise InputError(
                f"The {kind} would overwrite the {saved_kind} in {path}. Choose another name."
            )
    elif target.suffix.lower() in _DATA_SUFFIXES + _ARCHIVE_SUFFIXES:
        raise InputError(f"The {kind} would overwrite the data in {path}. Choose another name.")


def _read_saved_kind(path: Path) -> str | None:
    """Return None for a damaged file, which saving again repairs."""
    if is_cohort_file(path):
        return "cohort"
    with suppress(SafetensorError, OSError), safe_open(path, "numpy") as file:
        return (file.metadata() or {}).get("phenocourse")
    return None


def packed(content: Mapping[str, Any]) -> bytes:
    """The same, for a member of an archive, which has its own version and checksum."""
    return safetensors.numpy.save(_arrays_of(content))


def unpacked(data: bytes) -> dict[str, Any]:
    return _content_of(safetensors.numpy.load(data))


def _arrays_of(content: Mapping[str, Any]) -> dict[str, np.ndarray]:
    arrays: dict[str, np.ndarray] = {}

    def set_aside(array: np.ndarray) -> dict[str, str]:
        name = str(len(arrays))
        arrays[name] = np.asarray(array, order="C")
        return {_ARRAY: name}

    manifest = json.dumps(content, default=set_aside)
    arrays[_MANIFEST] = np.frombuffer(manifest.encode(), np.uint8)
    return arrays


def read_bundle(path: PathLike, kind: str) -> dict[str, Any]:
    """Open what `write_bundle` saved. Nothing in the file is ever run."""
    found = existing(path)
    with undamaged(found, kind):
        if is_cohort_file(found):
            check_header(found, kind, "cohort", FORMAT_VERSION)
        if found.is_dir():
            raise InputError(f"{found} is a directory, and so is not a phenocourse {kind}.")
        with safe_open(found, "numpy") as file:
            header = file.metadata() or {}
            check_header(found, kind, header["phenocourse"], int(header["format_version"]))
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header.get("crc32") != _crc(arrays, int(header["format_version"])):
            raise ValueError("checksum")
        return _content_of(arrays)


@contextmanager
def undamaged(path: Path, kind: str) -> Iterator[None]:
    """Around the reading of a file, and the building of what it describes.

    An error of the system or of a library's start-up is not the file's, and is not called damage.
    """
    try:
        yield
    except InputError, MemoryError, ImportError, RuntimeError, Warning:
        raise
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        if any(frame.f_code.co_name == "<module>" for frame, _ in frames):
            raise
        if isinstance(error, OSError):
            raise InputError(
                f"The system failed while {path} was being read ({error}). Check the disk, the "
                "permissions and this process's limits, and try again."
            ) from error
        raise InputError(
            f"{path} is not a phenocourse {kind}, or it is truncated or damaged. "
            "Check the path, or copy or save the file again."
        ) from error


def _content_of(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    content: dict[str, Any] = json.loads(
        arrays[_MANIFEST].tobytes(),
        object_hook=lambda entry: arrays[entry[_ARRAY]] if _ARRAY in entry else entry,
    )
    return content


def is_bundle(path: Path) -> bool:
    """Whether the file starts as a bundle does, even if the rest of it is lost."""
    with path.open("rb") as file:
        return file.read(24)[8:] == b'{"__metadata__":' or is_cohort_file(path)


def is_cohort_file(path: Path) -> bool:
    """Whether it is a ZIP archive that starts with `COHORT_MARK`."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(30 + len(COHORT_MARK))
    return start[:2] == b"PK" and start[30:] == COHORT_MARK.encode()


def check_header(path: Path, wanted: str, kind: str, version: int) -> None:
    if version < 1:
        raise ValueError("format version")
    if kind != wanted:
        raise InputError(f"{path} holds a {kind}, but a {wanted} is needed here.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, newer than this release reads "
            f"({FORMAT_VERSION}). Upgrade phenocourse to open it."
        )


def _crc(arrays: Mapping[str, np.ndarray], version: int) -> str:
    # From version 5, the checksum also covers the version.
    crc = version if version >= 5 else 0
    for name, array in sorted(arrays.items()):
        crc = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), crc)
        crc = zlib.crc32(array.reshape(-1).view(np.uint8).data, crc)
    return str(crc)
