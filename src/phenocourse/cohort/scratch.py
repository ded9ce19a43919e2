"""Where reading keeps its large arrays: in memory, or in private files while data is converted."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from threading import Lock
from typing import Any
from uuid import uuid4

import numpy as np

from phenocourse.cohort.binning import USE_CONVERT
from phenocourse.errors import InputError
from phenocourse.running import memory
from phenocourse.running.cores import get_core_count
from phenocourse.running.parts import Parts

# So few bytes fit wherever the libraries do.
ALWAYS_FITS = 2**27


@dataclass(frozen=True, repr=False)
class Kept:
    """An array in a file. `np.asarray` reads it, and a slice of its rows stays in the file.

    It is not mapped, since mapped pages count as the process's memory.
    """

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Kept:
        start, end, _ = rows.indices(len(self))
        offset = self.offset + start * prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, offset=offset, shape=(end - start, *self.shape[1:]))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        with _opened(self.path, "rb") as file:
            file.seek(self.offset)
            if file.readinto(array.reshape(-1).view(np.uint8)) != array.nbytes:
                raise OSError(f"The scratch file {self.path} was cut short. Convert again.")
        return array


class Store:
    """Memory, in which all the records are one part."""

    is_on_disk = False

    def shelf(self) -> Callable[[np.ndarray], Any]:
        """Keeps arrays that are all discarded together. `np.asarray` gives one back."""
        return _itself

    def keep(self, array: Any) -> Any:
        return array if isinstance(array, Kept) else self.shelf()(array)

    def holder[Item](self) -> Callable[[Item], Callable[[], Item]]:
        """As `shelf`, for any value. Calling the result gives it back."""
        return lambda value: partial(_itself, value)

    def results[Item, Result](
        self, job: Callable[[Item], Result], items: Sequence[Item], label: str
    ) -> Iterator[Result]:
        if len(items) < 2:
            yield from map(job, items)
            return
        with ThreadPoolExecutor(get_core_count()) as workers:
            yield from workers.map(job, items)

    def advance(self, label: str, total: int | None = None) -> None:
        """One more piece of this stage is done."""

    def check_room(self, size: float) -> None:
        """Refuse to go on if reading needs at least so many bytes, and there are fewer."""
        if not self.is_on_disk and size > ALWAYS_FITS and size > (limit := memory.limit()):
            raise InputError(
                f"The data needs over the {limit / 1e9:.3g} GB of memory. {USE_CONVERT}"
            )


class Scratch(Store):
    """A private folder. With a cluster, its workers run the jobs, and must see it too."""

    is_on_disk = True

    def __init__(self, folder: Path, show: Callable[[str, int | None], Any] | None = None) -> None:
        self._folder, self._show = folder, show

    def __reduce__(self) -> Any:
        return Scratch, (self._folder,)

    def shelf(self) -> Callable[[np.ndarray], Any]:
        # A job that runs again after a worker is lost writes a file of its own.
        path, lock = self._folder / uuid4().hex, Lock()

        def put(array: np.ndarray) -> Kept:
            with lock, _opened(path, "ab") as file:
                offset = file.tell()
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            return Kept(path, offset, array.dtype, array.shape)

        return put

    def holder[Item](self) -> Callable[[Item], Callable[[], Item]]:
        put = self.shelf()
        return lambda value: partial(_unpickled, put(np.frombuffer(pickle.dumps(value), np.uint8)))

    def results[Item, Result](
        self, job: Callable[[Item], Result], items: Sequence[Item], label: str
    ) -> Iterator[Result]:
        parts = Parts.of([partial(_itself, item) for item in items])
        for result in parts.results(_applied, parts.shared(job)) if items else ():
            self.advance(label, len(items))
            yield result

    def advance(self, label: str, total: int | None = None) -> None:
        if self._show:
            self._show(label, total)


IN_MEMORY = Store()


def discard(*arrays: Any) -> None:
    """Free the disk that they take, with all else on their shelves."""
    for array in arrays:
        if isinstance(array, Kept):
            array.path.unlink(missing_ok=True)


def _opened(path: Path, mode: str) -> Any:
    try:
        return path.open(mode)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(
            f"The scratch folder {path.parent} can't be reached. Write the cohort to a disk that "
            "all the workers have at that path, and run them as the same user."
        ) from error


def _unpickled(content: Kept) -> Any:
    return pickle.loads(np.asarray(content).data)


def _itself[Item](value: Item) -> Item:
    return value


def _applied[Item, Result](item: Item, job: Callable[[Item], Result]) -> Result:
    return job(item)
