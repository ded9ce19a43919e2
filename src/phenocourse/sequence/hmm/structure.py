"""Which states there are, which moves are allowed, and what a recorded state says."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.binning import POOLED
from phenocourse.cohort.missing_codes import match_coded_labels
from phenocourse.cohort.schema import Variable, check_not_averaged
from phenocourse.cohort.shard import Shard, dense, numbered
from phenocourse.core.features import people_with
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.errors import InputError, listing, notice, suggestion
from phenocourse.files.cells import as_text
from phenocourse.files.names import fold, positions
from phenocourse.sequence.preparation import SequencePreparation, feature_at
from phenocourse.sequence.settings import MOST_STATES, HiddenMarkovSettings
from phenocourse.sequence.visits import Visits

DEAD = "dead"
# A pattern allows the moves of these many states onward.
_PATTERNS = {
    "free": lambda onward: onward != 0,
    "forward": lambda onward: onward > 0,
    "next": lambda onward: onward == 1,
    "neighbours": lambda onward: np.abs(onward) == 1,
}


@dataclass(frozen=True)
class Structure:
    """`edges` and `errors` are the allowed moves and misrecordings; `death` is a state, or -1.

    `recorded` are the columns of the observed feature, and `sets` the states that each can stand
    for. Without one, death may be the cohort's `event`, of this `event_kind` (0 is any).
    """

    labels: Sequence[str]
    edges: np.ndarray
    errors: np.ndarray
    death: int
    recorded: np.ndarray
    sets: np.ndarray
    exact_first: bool
    event: str
    event_kind: int

    @classmethod
    def of(
        cls, settings: HiddenMarkovSettings, preparation: SequencePreparation, visits: Visits
    ) -> Structure:
        recorded, codes, meanings = np.zeros(0, int), [], _censored(settings)
        if settings.observed:
            at = feature_at(preparation.schema, settings.observed, "observed")
            recorded = np.flatnonzero(preparation.columns.indicators.owners == at)
            codes = list(preparation.schema.features[at].categories)
            labels = [code for code in codes if fold(code) not in meanings]
            if settings.states not in ("auto", len(labels)):
                raise InputError(
                    f"{settings.observed!r} has {len(labels)} states, not {settings.states}. Drop "
                    "states."
                )
        else:
            labels = [str(k + 1) for k in range(int(settings.states))]
        death, event, event_kind = -1, "", 0
        if settings.death is not None:
            (death,) = positions([str(settings.death)], labels) if settings.observed else [-1]
            if death < 0:
                event, event_kind = event_of(settings)
                death, labels = len(labels), [*labels, DEAD]
        sets = np.zeros((len(labels), len(codes)), bool)
        for j, code in enumerate(codes):
            sets[_states(meanings.get(fold(code), [code]), labels, "censored"), j] = True
        edges = _pairs(settings.transitions or ["free"], labels, death, "transitions")
        is_pattern = any(_pattern(words) for words in settings.transitions or ["free"])
        if death >= 0 and is_pattern:
            edges[:, death] = np.arange(len(labels)) != death
        is_left: Any = np.ones(len(labels), bool)
        if codes and is_pattern:
            is_left = sets[:, visits.parts().sum(partial(_rows_that_go_on, recorded)) > 0].any(1)
        for k in np.flatnonzero(~is_left):
            if k != death:
                edges[k] = False
                notice(
                    f"No row ever follows state {labels[k]}, so nobody leaves it. If it is death, "
                    "and exactly timed, say so with death."
                )
        errors = _pairs(settings.misclassified or [], labels, death, "misclassified")
        if death >= 0 and (edges[death].any() or errors[death].any() or errors[:, death].any()):
            raise InputError(
                "Death is final, and never misrecorded. Drop the pairs that say otherwise."
            )
        return cls(
            labels, edges, errors, death, recorded, sets, settings.exact_first, event, event_kind
        )

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    def is_alive(self) -> np.ndarray:
        return np.arange(self.size) != self.death

    @property
    def is_exchangeable(self) -> bool:
        """Whether the living states could be numbered in any order."""
        living = self.edges[self.is_alive]
        return not len(self.recorded) and bool((living.sum(1) == self.size - 1).all())

    @property
    def state_of_code(self) -> np.ndarray:
        """The one state that each recorded code names, or -1."""
        return np.where(self.sets.sum(0) == 1, self.sets.argmax(0), -1)

    def codes(self, features: np.ndarray, is_first: np.ndarray) -> np.ndarray:
        """For each row, its column of `evidence`."""
        count, own = len(self.recorded), features[:, self.recorded]
        codes = np.where((features == features).any(1), 2 * count, 2 * count + 1)
        if count:
            given = own.argmax(1) + count * (is_first & self.exact_first)
            codes = np.where(own[:, 0] == own[:, 0], given, codes)
        return codes

    def evidence(self, confusion: np.ndarray) -> np.ndarray:
        """States by codes: as recorded, as recorded surely, then alive, unknown and dead."""
        misread = np.where(self.state_of_code >= 0, confusion[:, self.state_of_code], self.sets)
        return np.c_[misread, self.sets, self.is_alive, np.ones(self.size), ~self.is_alive]

    @property
    def alive_code(self) -> int:
        return 2 * len(self.recorded)

    @property
    def dead_code(self) -> int:
        return self.alive_code + 2

    def named(self, states: Any) -> list[int]:
        listed = [states] if np.isscalar(states) else list(states)
        return _states(list(map(str, listed)), list(self.labels), "state")


def recorded_states(cohort: Cohort, settings: HiddenMarkovSettings) -> Variable | None:
    """The observed feature as categories: numbers in order, and text in that of `transitions`."""
    if not settings.observed:
        if settings.misclassified or settings.censored or settings.exact_first:
            raise InputError(
                "misclassified, exact_first and censored need observed: the feature that records "
                "the state."
            )
        return None
    at = feature_at(cohort.schema, settings.observed, "observed")
    variable = cohort.schema.features[at]
    check_not_averaged(variable)
    censored = pl.Series(list(_censored(settings)), dtype=pl.String)
    if match_coded_labels(censored, variable.missing_codes).any():
        raise InputError(
            f"A code in censored was read as a missing value of {variable.name!r}. Read the data "
            f"with missing_codes (--missing-codes) set to '{variable.name}=none'."
        )
    # Cohort files before format version 5 do not say which features were averaged.
    if cohort.schema.step and variable.kind == "continuous" and POOLED in cohort.notes:
        raise InputError(
            f"Bins would average the states in {variable.name!r}. Read the data with no step, or "
            "with it in categorical."
        )
    values = np.concatenate(list(cohort.each(partial(_column, at))))
    seen, place = np.unique(values[values == values], return_inverse=True)
    if not 2 <= len(seen) <= MOST_STATES:
        raise InputError(
            f"{variable.name!r} has {len(seen)} values, and states must be 2 to {MOST_STATES}. "
            "Name the feature that records the state."
        )
    labels = as_text(variable.labels(seen), blanks=[])
    person = np.repeat(numbered(cohort.persons), cohort.lengths)[values == values]
    people = people_with(Variable("", "categorical", tuple(labels)), place * 1.0, person)
    if len(rare := labels.filter(people < FEWEST_RECORDS)):
        raise InputError(
            f"Under {FEWEST_RECORDS} people have the states {listing(rare, 3)}. Correct them, or "
            "merge them into others."
        )
    numbers = labels.cast(pl.Float64, strict=False)
    if numbers.has_nulls():
        words = [*(settings.transitions or []), *(settings.misclassified or [])]
        if ordered := [word for word in words if _pattern(word) and fold(word) != "free"]:
            raise InputError(
                f"{ordered[0]!r} needs states with an order, and {variable.name!r} holds text. "
                f"Number the states, or list the moves as from-to."
            )
    else:
        labels = labels.gather(numbers.arg_sort())
    return Variable(
        variable.name, "categorical", tuple(labels), missing_codes=variable.missing_codes
    )


def event_of(settings: HiddenMarkovSettings) -> tuple[str, int]:
    name, _, kind = str(settings.death).rpartition("=")
    return (name, int(kind)) if name and kind.isdecimal() else (str(settings.death), 0)


def _column(at: int, shard: Shard) -> np.ndarray:
    return dense(shard.features[:, [at]]).ravel()


def _rows_that_go_on(columns: np.ndarray, visits: Shard) -> np.ndarray:
    """How many with each of these codes have a next row."""
    has_next = np.diff(visits.record_of_row, append=-1) == 0
    return (visits.features[:, columns][has_next] == 1).sum(0)


def _censored(settings: HiddenMarkovSettings) -> dict[str, list[str]]:
    parts = [entry.partition("=") for entry in settings.censored or []]
    if not all("|" in states for _, _, states in parts):
        raise InputError(
            f"censored must look like 99=1|2|3, not {listing(settings.censored or [])}."
        )
    return {fold(code): states.split("|") for code, _, states in parts}


def _states(wanted: list[str], labels: list[str], option: str) -> list[int]:
    found = positions(wanted, labels)
    if -1 in found:
        name = wanted[found.index(-1)]
        raise InputError(f"{option}: there is no state {name!r}. {suggestion(name, labels)}")
    return found


def _pattern(words: str) -> Any:
    return _PATTERNS.get(fold(words).replace("neighbors", "neighbours"))


def _pairs(given: list[str], labels: list[str], death: int, option: str) -> np.ndarray:
    """A pattern is among the living states."""
    allowed = np.zeros((len(labels), len(labels)), bool)
    living = np.flatnonzero(np.arange(len(labels)) != death)
    for words in given:
        if pattern := _pattern(words):
            order = np.arange(len(living))
            allowed[np.ix_(living, living)] |= pattern(order - order[:, None])
            continue
        # A state's name may have a dash in it too.
        splits = ([words[: m.start()], words[m.end() :]] for m in re.finditer("->|[->]", words))
        found = [pair for ends in splits if -1 not in (pair := positions(ends, labels))]
        if not found or found[0][0] == found[0][1]:
            raise InputError(
                f"{option} must be {listing(_PATTERNS)}, or pairs such as "
                f"{labels[0]}-{labels[-1]}, not {words!r}. The states are {listing(labels)}."
            )
        allowed[found[0][0], found[0][1]] = True
    return allowed
