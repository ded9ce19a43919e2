"""What outlives a fit that is killed or interrupted: its descents so far, and its best model.

Records' own factors are too many for the checkpoint, which is written from memory. So each descent
has a file in a folder beside it, written a part at a time, and the checkpoint vouches for those.
"""

import os
import secrets
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from phenocourse.errors import notice
from phenocourse.files.bundle import packed, unpacked
from phenocourse.files.disk import draft_of
from phenocourse.running.checkpoints import Stage
from phenocourse.running.parts import Parts
from phenocourse.tensor.parafac2.acceleration import Descent, finished
from phenocourse.tensor.parafac2.records import Solution, joined, same
from phenocourse.tensor.parafac2.terms import Terms

# Saving takes at most a twentieth of the time.
_PATIENCE = 20
_SOLUTIONS = ("solution", "trial")


class Keeper:
    """`best` is the best descent on the data itself so far, with its terms."""

    def __init__(self, checkpoint: str | None) -> None:
        self._stage = Stage()
        self._folder = Path(f"{Path(checkpoint or '').expanduser().resolve()}.factors")
        self._mark: str = self._stage.saved or secrets.token_hex(16)
        self._is_used = bool(self._stage.saved)
        self._count, self._due = 0, 0.0
        self._unsaved: tuple[Path, Descent] | None = None
        self.best: tuple[Descent, Terms] | None = None

    def finished(
        self, start: Descent, step: Callable[[Descent], Descent], kind: Any, terms: Terms | None
    ) -> Descent:
        """`kind` is the class of a part's factors. With no `terms`, the descent gives no model."""
        self._count += 1
        path, rival = self._folder / str(self._count), self.best

        def noted(now: Descent) -> Descent:
            if terms and now.losses and not (rival and rival[0].loss < now.loss):
                self.best = now, terms
            return now

        def kept_step(before: Descent) -> Descent:
            now = noted(step(before))
            self._unsaved = path, now
            if now.is_over or time.monotonic() >= self._due:
                self._stage.offer(self._saved, is_last=now.is_over)
            return now

        self._unsaved = None
        saved = self._stage.saved and self._read(path, start.solution.parts, kind)
        return finished(noted(saved or start), kept_step)

    def survives_interruption(self) -> bool:
        return self._stage.survives_interruption(self._saved, self.best is not None)

    def clear(self) -> None:
        """A fit that serves another has saved nothing, and leaves that one's files alone."""
        if self._is_used:
            with suppress(OSError):
                for path in [*self._folder.glob("[0-9]"), *self._folder.glob(".*.part")]:
                    path.unlink()
                self._folder.rmdir()

    def _saved(self) -> str:
        start, self._is_used = time.monotonic(), True
        if self._unsaved:
            try:
                self._write(*self._unsaved)
            except OSError as error:
                notice(
                    f"The checkpoint could not be written ({error.strerror}). The fit goes on, "
                    "and any earlier one stands."
                )
                start -= _PATIENCE
        self._unsaved, self._due = None, time.monotonic() + _PATIENCE * (time.monotonic() - start)
        return self._mark

    def _write(self, path: Path, now: Descent) -> None:
        solutions = {name: own for name in _SOLUTIONS if (own := getattr(now, name))}
        shared = now._asdict() | {name: own[:2] for name, own in solutions.items()}
        self._folder.mkdir(0o700, exist_ok=True)
        with draft_of(path) as draft, draft.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(self._mark, packed(shared))
                for name, solution in solutions.items():
                    for n, own in enumerate(solution.parts.results(same)):
                        archive.writestr(f"{name} {n}", packed(own._asdict()))
            file.flush()
            os.fsync(file.fileno())

    def _read(self, path: Path, like: Parts[Any], kind: Any) -> Descent | None:
        """With no file of this fit's, the descent starts afresh, and ends where it would have."""
        try:
            with zipfile.ZipFile(path) as archive:
                shared = unpacked(archive.read(self._mark))
                for name in filter(shared.get, _SOLUTIONS):
                    found = (
                        kind(**unpacked(archive.read(f"{name} {n}"))) for n in range(len(like))
                    )
                    lone = [like.take([n]).each([own]).state(same) for n, own in enumerate(found)]
                    H, V = shared[name]
                    shared[name] = Solution(H, V, joined(lone))
        except FileNotFoundError, KeyError:
            return None
        except zipfile.BadZipFile:
            notice("A file of the checkpoint is damaged, so its stage of the fit starts again.")
            return None
        return Descent(**shared)
