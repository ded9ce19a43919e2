"""The errors and warnings that users meet."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from importlib import import_module
from typing import Any

_is_quiet = ContextVar("is_quiet", default=False)


class InputError(ValueError):
    """Bad input. The message names the cause and the fix."""


class RankError(InputError):
    """The data can't hold this many phenotypes."""


class WriteError(OSError, InputError):
    """A file could not be written. It has the `errno` and `strerror` of the failed call.

    Parameters
    ----------
    message
        The file, the cause and the fix.
    errno, strerror
        As for `OSError`.
    """

    def __init__(self, message: str, errno: int | None = None, strerror: str | None = None) -> None:
        self.args, self.errno, self.strerror = (message, errno, strerror), errno, strerror

    def __str__(self) -> str:
        return str(self.args[0])


class ConvergenceWarning(UserWarning):
    """A fit stopped before it had settled, or settled on factors not to be trusted."""


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return (", ".join(quoted[:most]) or "nothing") + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """Say what a misspelt name might have been."""
    by_lower_case = {option.lower(): option for option in known}
    close = get_close_matches(name.lower(), by_lower_case, n=1)
    guess = f"Did you mean {by_lower_case[close[0]]!r}? " if close else ""
    return f"{guess}Choose from {listing(by_lower_case.values())}."


@contextmanager
def within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise InputError(
            "The cohort does not fit in this machine's memory. Use a wider step, an earlier "
            "prediction_time, or a lower max_features."
        ) from error


def extra(module: str, name: str) -> Any:
    """Import a library that only the extra `name` installs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"This needs the package {error.name or module}. In a clone of phenocourse, run: "
            f"pip install '.[{name}]'"
        ) from error


def notice(words: str) -> None:
    """A doubt about a result, on standard error unless logging is set up. It names no patient."""
    if not _is_quiet.get():
        logging.getLogger("phenocourse.notices").warning(words)


@contextmanager
def quietly() -> Iterator[None]:
    """For copies of a model, which would repeat its notices."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
