"""Checks that an output neither replaces an input nor changes what an input directory holds."""

import mmap
from collections.abc import Iterable
from pathlib import Path

from phenocourse.errors import InputError
from phenocourse.files.bundle import is_bundle
from phenocourse.files.disk import PathLike, folder_to_fill, get_paths, writable
from phenocourse.formats.table_names import is_read_from_directory

# Bytes that occur in every file of this type that phenocourse writes.
_SIGNATURES = {
    ".html": b"Made by phenocourse",
    ".htm": b"Made by phenocourse",
    ".h5ed": b"phenocourse",
    ".png": b"Matplotlib",
    ".svg": b"Matplotlib",
    ".pdf": b"Matplotlib",
}
_REPORT_EXPORT_SUFFIXES = (".csv", ".svg")


def check_output_file(output: PathLike, inputs: Iterable[object]) -> Path:
    """Return the resolved path of an output file, or refuse one that would alter an input.

    Inside an input directory, `output` may be a new file that the reader would not read, or an
    earlier model, cohort, report or figure.

    Parameters
    ----------
    output
        The file to write. Symbolic and hard links count as the file that they refer to.
    inputs
        Files and directories that the job reads, and its other outputs. Values that are not paths,
        such as frames and None, are ignored.
    """
    target = writable(output)
    for source in get_paths(inputs):
        if _is_same_file(target, source):
            raise InputError(f"{output} would overwrite {source}. Choose another name.")
        if not source.is_dir():
            continue
        if _contains_file(source, target) and not _is_earlier_output(target):
            raise InputError(
                f"{output} would overwrite a file of the input directory {source}. Choose another "
                "name, or write outside that directory."
            )
        relative = _get_relative_path(target, source)
        if relative and is_read_from_directory(source, relative):
            raise InputError(
                f"{output} would be read as a table of the input directory {source}. Write it "
                "outside that directory."
            )
    return target


def check_output_directory(
    output: PathLike, inputs: Iterable[object], *, is_dataset: bool = False
) -> None:
    """Refuse an output directory whose files could replace an input, or be read as part of one.

    Parameters
    ----------
    output
        The directory to write in.
    inputs
        As for `check_output_file`.
    is_dataset
        Whether it will hold a MEDS dataset, rather than a report's CSV and SVG files.
    """
    target = folder_to_fill(output)
    replaceable = [
        path for path in target.glob("*") if path.suffix.lower() in _REPORT_EXPORT_SUFFIXES
    ]
    for source in get_paths(inputs):
        if not source.is_dir():
            has_conflict = any(_is_same_file(path, source) for path in (target, *replaceable))
        elif relative := _get_relative_path(target, source):
            names = ["table.csv", *(path.name for path in target.glob("*"))]
            has_conflict = (
                is_dataset
                or not relative.parts
                or any(is_read_from_directory(source, relative / name) for name in names)
            )
        else:
            has_conflict = any(_contains_file(source, path) for path in replaceable)
        if has_conflict:
            raise InputError(
                f"Writing in {output} could overwrite or add to the input {source}. Give a "
                "directory of its own, outside the data."
            )


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return first.resolve() == second.resolve()


def _get_relative_path(target: Path, directory: Path) -> Path | None:
    """Return the path of `target` within `directory`, or None if it lies outside."""
    for ancestor in (target, *target.parents):
        if _is_same_file(ancestor, directory):
            return target.relative_to(ancestor)
    return None


def _contains_file(directory: Path, target: Path) -> bool:
    return target.exists() and any(
        path.is_file() and path.samefile(target) for path in directory.rglob("*")
    )


def _is_earlier_output(path: Path) -> bool:
    if is_bundle(path):
        return True
    signature = _SIGNATURES.get(path.suffix.lower())
    if not (signature and path.stat().st_size):
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(signature) >= 0
