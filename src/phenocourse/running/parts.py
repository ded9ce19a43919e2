"""A job's data in parts, which stay where they are: in memory, on disk, or on Dask's workers.

A model maps functions over the parts, and only their results come back. The results never depend
on where the parts are, or on which are kept.
"""

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np

from phenocourse.errors import WriteError
from phenocourse.running import cluster, memory

# Results that may be on their way at once, for each worker.
_IN_FLIGHT = 8


class _Recipe(NamedTuple):
    """What is worked out each time it is needed. With no `job`, the one input is the value itself,
    or its future.
    """

    job: Callable[..., Any] | None
    inputs: tuple[Any, ...]

    def value(self, given: dict[int, Any] | None = None) -> Any:
        if self.job:
            return self.job(*(own.value(given) for own in self.inputs))
        return self.inputs[0] if given is None else given[self.inputs[0]]

    def hollowed(self, futures: list[Any]) -> _Recipe:
        """With a place in `futures` for each, so that Dask can see them."""
        if self.job:
            return _Recipe(self.job, tuple(own.hollowed(futures) for own in self.inputs))
        futures.append(self.inputs[0])
        return _Recipe(None, (len(futures) - 1,))


class _Place(NamedTuple):
    home: str | None
    has_room: bool


@dataclass(frozen=True)
class Parts[Part]:
    """Each method calls `job(part, *the same part of each of the others)`.

    A job must not change its arguments: it may be run again. Bind all else with `partial`.
    """

    recipes: Sequence[_Recipe]
    places: Sequence[_Place]
    client: Any = None

    @classmethod
    def of(
        cls, sources: Sequence[Callable[[], Part]], sizes: Iterable[float] | None = None
    ) -> Parts[Part]:
        """`sizes` are the bytes that each part takes with all that is `kept` of it.

        Those that fit in memory are kept, and the rest made again at each pass. With no `sizes`,
        none is kept. Parts are dealt to the workers in turn.
        """
        client = cluster.active_client()
        rooms: dict[Any, float] = (
            {
                home: memory.room(own["memory_limit"])
                for home, own in cluster.workers(client).items()
            }
            if client
            else {None: 0 if sizes is None else memory.room()}
        )
        homes, places = list(rooms), []
        for n, size in enumerate([float("inf")] * len(sources) if sizes is None else sizes):
            rooms[home := homes[n % len(homes)]] -= size
            # A lone part is in memory whenever it is used.
            places.append(
                _Place(home, rooms[home] >= 0 or (len(sources) == 1 and sizes is not None))
            )
        held = [
            cluster.submitted(client, partial(_same, source), home=place.home) if client else source
            for source, place in zip(sources, places, strict=True)
        ]
        return cls([_Recipe(_called, (_Recipe(None, (own,)),)) for own in held], places, client)

    def __len__(self) -> int:
        return len(self.recipes)

    def take(self, chosen: Sequence[int]) -> Parts[Part]:
        return replace(
            self, recipes=[self.recipes[n] for n in chosen], places=[self.places[n] for n in chosen]
        )

    def shared[Result](self, value: Result) -> Parts[Result]:
        """The one value beside every part. It travels to each worker once, and stays one object."""
        held = cluster.submitted(self.client, partial(_same, value)) if self.client else value
        return Parts([_Recipe(None, (held,))] * len(self), self.places, self.client)

    def each[Result](self, values: Sequence[Result]) -> Parts[Result]:
        """A value for each part, which travels with every job that uses it."""
        return Parts([_Recipe(partial(_same, own), ()) for own in values], self.places, self.client)

    def lazy[Result](self, job: Callable[..., Result], *others: Parts[Any]) -> Parts[Result]:
        """Worked out each time it is used."""
        inputs = zip(self.recipes, *(own.recipes for own in others), strict=True)
        return Parts([_Recipe(job, own) for own in inputs], self.places, self.client)

    def kept[Result](self, job: Callable[..., Result], *others: Parts[Any]) -> Parts[Result]:
        """Worked out once where there is room, and otherwise lazy."""
        lazy = self.lazy(job, *others)
        pairs = zip(lazy.recipes, self.places, strict=True)
        return replace(
            lazy,
            recipes=[
                self._held(_Spill(), own, place) if place.has_room else own for own, place in pairs
            ],
        )

    def state[Result](self, job: Callable[..., Result], *others: Parts[Any]) -> Parts[Result]:
        """Worked out once, for what builds on itself from pass to pass. With no room, it
        goes to disk.
        """
        lazy = self.lazy(job, *others)
        return replace(
            lazy,
            recipes=list(
                map(partial(self._held, _Spill()), lazy.recipes, self.places, strict=False)
            ),
        )

    def results[Result](self, job: Callable[..., Result], *others: Parts[Any]) -> Iterator[Result]:
        """In the parts' order. They travel, so they should be small."""
        recipes = self.lazy(job, *others).recipes
        if not self.client:
            yield from (recipe.value() for recipe in recipes)
            return
        width = _IN_FLIGHT * len({place.home for place in self.places})
        waiting: list[Any] = []
        for at in range(0, len(self), max(width, 1)):
            later = list(
                map(
                    self._submitted,
                    recipes[at : at + width],
                    self.places[at : at + width],
                    strict=False,
                )
            )
            yield from cluster.collected(self.client, waiting) if waiting else ()
            waiting = later
        yield from cluster.collected(self.client, waiting)

    def sum[Result](self, job: Callable[..., Result], *others: Parts[Any]) -> Result:
        return total(self.results(job, *others))

    def _held(self, spill: _Spill, recipe: _Recipe, place: _Place) -> _Recipe:
        if self.client:
            return _Recipe(None, (self._submitted(recipe, place),))
        return (
            _Recipe(None, (recipe.value(),))
            if place.has_room
            else _Recipe(spill.add(recipe.value()), ())
        )

    def _submitted(self, recipe: _Recipe, place: _Place) -> Any:
        futures: list[Any] = []
        hollow = recipe.hollowed(futures)
        return cluster.submitted(self.client, partial(_filled, hollow), *futures, home=place.home)


class _Spill:
    """A temporary file with no name, so that nobody else can open it and no crash can leave it."""

    @cached_property
    def _file(self) -> IO[bytes]:
        file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _discard_file, file)
        return file

    def add(self, value: Any) -> Callable[[], Any]:
        """Returns the function that reads it back."""
        try:
            start = self._file.seek(0, os.SEEK_END)
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise WriteError(
                f"Can't write a temporary file in {tempfile.tempdir or 'any temporary directory'} "
                f"({error.strerror}). Free some space, set TMPDIR to another private disk, or "
                "allow more memory.",
                error.errno,
                error.strerror,
            ) from error
        return partial(self._read, start)

    def _read(self, start: int) -> Any:
        self._file.seek(start)
        return pickle.load(self._file)


def _discard_file(file: IO[bytes]) -> None:
    # After a failed write, closing tries to flush the buffer again.
    with suppress(OSError):
        file.close()


def rounds(count: int, width: int, rng: np.random.Generator) -> list[list[int]]:
    """Every part's number once, shuffled, in rounds whose parts are on different workers."""
    if count == 1:
        return [[0]]
    lanes = [
        rng.permutation(range(first, count, width)).tolist() for first in range(min(width, count))
    ]
    return [[lane[n] for lane in lanes if n < len(lane)] for n in range(len(lanes[0]))]


def total[Result](results: Iterable[Result]) -> Result:
    """Add up arrays, or tuples of them, holding one at a time."""
    return reduce(_added, results)


def _added(one: Any, other: Any) -> Any:
    if not isinstance(one, tuple):
        return one + other
    return getattr(type(one), "_make", tuple)(map(_added, one, other, strict=False))


def _same[Result](value: Result) -> Result:
    return value


def _called[Result](source: Callable[[], Result]) -> Result:
    return source()


def _filled(recipe: _Recipe, *values: Any) -> Any:
    return recipe.value(dict(enumerate(values)))
