"""Fits that survive: a checkpoint to resume from, and Ctrl-C that keeps the best model so far.

A fit is deterministic, so a second run repeats its set-up, and meets its loops in the same order.
Each loop is a `Stage`, which hands back what the first run saved of it.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from phenocourse.errors import InputError, notice
from phenocourse.files.bundle import read_bundle, write_bundle
from phenocourse.files.disk import writable

INTERRUPTED = "The fit was interrupted, so the model is only the best so far."
# Saving takes at most a twentieth of the time.
_LEAST_SECONDS, _PATIENCE = 1.0, 20


@dataclass
class _Run:
    path: Path | None
    identity: Any
    stages: list[Any] = field(default_factory=list)
    begun: int = 0
    due: float = 0.0
    is_interrupted: bool = False

    def write(self) -> None:
        start = time.monotonic()
        try:
            write_bundle(
                str(self.path), "checkpoint", {"identity": self.identity, "stages": self.stages}
            )
        except OSError as error:
            notice(
                f"The checkpoint could not be written ({error.strerror}). The fit goes on, and "
                "any earlier one stands."
            )
            start -= _PATIENCE
        self.due = time.monotonic() + max(_LEAST_SECONDS, _PATIENCE * (time.monotonic() - start))


_current: ContextVar[_Run | None] = ContextVar("run", default=None)
_is_inner = ContextVar("is_inner", default=False)


class Stage:
    """`saved` is what an earlier run left of this loop, or None. Tuples come back as lists."""

    def __init__(self) -> None:
        self._run = run = None if _is_inner.get() else _current.get()
        self.saved: Any = None
        if run and run.path:
            self._number, run.begun = run.begun, run.begun + 1
            run.stages += [None] * (run.begun - len(run.stages))
            self.saved = run.stages[self._number]

    def offer(self, state: Callable[[], Any], is_last: bool = False) -> None:
        """After each step. `state` gives JSON values and arrays, and is called only if they
        are needed.
        """
        if (run := self._run) and run.path and (is_last or time.monotonic() >= run.due):
            run.stages[self._number] = state()
            if time.monotonic() >= run.due:
                run.write()

    def survives_interruption(self, state: Callable[[], Any], has_model: bool) -> bool:
        """Call it on KeyboardInterrupt. If it says False, raise that again."""
        if run := self._run:
            run.due = 0.0
            self.offer(state)
            run.is_interrupted = has_model
        return bool(run and has_model)


def is_interrupted() -> bool:
    """Once it is, a fit does only what its model can't do without."""
    return bool((run := _current.get()) and run.is_interrupted and not _is_inner.get())


@contextmanager
def surviving(path: str | None, identity: Callable[[], Any]) -> Iterator[None]:
    """Around a user's own fit. `identity` tells it from any other."""
    if _is_inner.get():
        yield
        return
    run = _Run(writable(path), identity()) if path else _Run(None, None)
    if run.path and run.path.exists():
        content = read_bundle(run.path, "checkpoint")
        if content["identity"] != run.identity:
            raise InputError(
                f"{path} is the checkpoint of a fit with other data or settings, another number "
                "of workers, or another "
                "release. Delete it, or name another file."
            )
        run.stages = content["stages"]
        notice("Resuming from the checkpoint.")
    token = _current.set(run)
    try:
        yield
    finally:
        _current.reset(token)
    if run.path and not run.is_interrupted:
        run.path.unlink(missing_ok=True)


@contextmanager
def inner() -> Iterator[None]:
    """Around a fit that serves another. It saves nothing, and Ctrl-C ends it: half a fit would
    give a wrong score or a wrong choice.
    """
    token = _is_inner.set(True)
    try:
        yield
    finally:
        _is_inner.reset(token)


def shaped_like(template: Any, saved: Any) -> Any:
    """Saved lists, as the tuples that `template` has in their places."""
    if isinstance(template, dict):
        return {name: shaped_like(own, saved[name]) for name, own in template.items()}
    if isinstance(template, list | tuple):
        parts = [shaped_like(*pair) for pair in zip(template, saved, strict=True)]
        return getattr(type(template), "_make", type(template))(parts)
    return saved
