"""Opening and writing files, with errors that name the file."""

import errno
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from phenocourse.errors import InputError, WriteError

PathLike = str | os.PathLike[str]
NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def get_paths(values: Iterable[object]) -> tuple[Path, ...]:
    """Return the absolute path of each value that is a path.

    Parameters
    ----------
    values
        Arguments that may be paths, frames or None.
    """
    return tuple(
        Path(value).expanduser().absolute()
        for value in values
        if isinstance(value, str | os.PathLike)
    )


def existing(path: PathLike) -> Path:
    """The path of a file or folder that exists and can be read."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected a path, not a {type(path).__name__}.")
    found = Path(path).expanduser()
    if not found.exists():
        raise InputError(f"{found} does not exist. Check the path.")
    if not os.access(found, os.R_OK):
        raise InputError(f"{found} can't be read. Check its permissions.")
    return found


def writable(path: PathLike) -> Path:
    """The path of a file that can be written; lets a long job fail before it starts."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is not an ordinary file. Give the name of a file to write.")
    if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise InputError(f"Can't write {path}: its folder is missing or read-only.")
    return target


def folder_to_fill(path: PathLike) -> Path:
    """The path of a folder that is there to be written in, or can be made."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise InputError(f"{path} is a file. Give the name of a folder.")
    home = target if target.exists() else target.parent
    if not (home.is_dir() and os.access(home, os.W_OK)):
        raise InputError(f"Can't write in {path}: its folder is missing or read-only.")
    return target


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Raise an `OSError` from an atomic write as a `WriteError` that names the output.

    Parameters
    ----------
    path
        The output as the user gave it, rather than its temporary file.
    """
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        if error.errno in NO_SPACE_ERRNOS:
            cause, fix = f"there is no room on its disk ({reason})", "Free some space"
        else:
            cause, fix = reason, "Check the disk and its permissions"
        raise WriteError(
            f"Can't write {path}: {cause}. Any earlier {Path(path).name} is unchanged. {fix}, or "
            "write to another disk.",
            error.errno,
            reason,
        ) from error


def write_atomically(path: PathLike, content: bytes, mode: int = 0o666) -> None:
    """Replace the file whole, or leave the old one as it was."""
    with translate_write_errors(path), draft_of(writable(path), mode) as draft:
        write_and_sync(draft, content)


def write_files_atomically(directory: PathLike, contents: Mapping[str, bytes]) -> None:
    """Write several files, replacing none until all are on disk.

    Parameters
    ----------
    directory
        Where to write them. It is created if it does not exist, and then removed on failure.
    contents
        The content for each file name.
    """
    target = folder_to_fill(directory)
    with ExitStack() as stack:
        if not target.exists():
            with translate_write_errors(directory):
                target.mkdir()
            stack.callback(_remove_if_empty, target)
        for name, content in contents.items():
            with translate_write_errors(Path(directory, name)):
                write_and_sync(stack.enter_context(draft_of(writable(target / name))), content)


def write_and_sync(path: Path, content: bytes) -> None:
    """Write a file and flush it to disk, since a network disk may report being full only then.

    Parameters
    ----------
    path
        A temporary file, or a file in a temporary directory.
    content
        Its content.
    """
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """A folder to fill, which gets its name only once it is whole."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{path} exists already. Give the name of a new folder.")
    parent = writable(target.with_name(".part")).parent
    with translate_write_errors(path), TemporaryDirectory(dir=parent, prefix=".") as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        yield draft
        draft.replace(target)


@contextmanager
def draft_of(target: Path, mode: int = 0o666) -> Iterator[Path]:
    """A file to write, which takes the place of `target` if no error comes.

    A new file allows no more than `mode`.
    """
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        draft.touch(mode, exist_ok=False)
        if target.exists():
            # A file of patient data that was private stays private.
            draft.chmod(target.stat().st_mode)
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
