"""Choosing test records: at random, by site or by date. Each also says how, in words."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from phenocourse.cohort.schema import Variable
from phenocourse.errors import InputError, suggestion
from phenocourse.files.cells import as_text
from phenocourse.files.names import positions

SHARED = "test records of people who are in the training data too, excluded"
_MOST_SITES = 1000


def people_of(persons: Sequence[str]) -> np.ndarray:
    """A number for each record's person, whatever the order of the records."""
    people, person = np.unique(np.array(persons, str), return_inverse=True)
    if len(people) < 2:
        raise InputError("A split needs at least two people.")
    return person


def generator(random_state: int | None) -> np.random.Generator:
    if not (random_state is None or (isinstance(random_state, Integral) and random_state >= 0)):
        raise InputError(f"random_state must be a whole number from 0, not {random_state!r}.")
    return np.random.default_rng(random_state)


def random_people(
    person: np.ndarray, test: Any, rng: np.random.Generator
) -> tuple[np.ndarray, str]:
    people = person.max() + 1
    count = np.clip(round(_share(test) * people), 1, people - 1)
    return rng.permutation(people)[person] < count, f"a random {test:.0%} of the people"


def sites(
    variable: Variable, values: np.ndarray, test: Any, rng: np.random.Generator
) -> tuple[np.ndarray, str]:
    """The sites that `test` names, or random ones that come nearest to that share."""
    site, labels = sites_of(variable, values)
    if isinstance(test, Real):
        order = rng.permutation(len(labels))
        totals = np.cumsum(np.bincount(site)[order])[:-1]
        chosen = order[: np.abs(totals - _share(test) * len(site)).argmin() + 1].tolist()
    else:
        wanted = [test] if isinstance(test, str) else list(map(str, test))
        chosen = positions(wanted, labels)
        for name, at in zip(wanted, chosen, strict=True):
            if at < 0:
                raise InputError(f"{variable.name!r} has no {name!r}. {suggestion(name, labels)}")
        if not 0 < len(set(chosen)) < len(labels):
            raise InputError(f"test must name some values of {variable.name!r}, but not all.")
    how = f"those with {len(set(chosen))} of the {len(labels)} values of {variable.name}"
    return np.isin(site, chosen), how


def sites_of(variable: Variable, values: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """A number for each record's site, and the sites' names."""
    seen, site = np.unique(_filled(variable, values), return_inverse=True)
    if len(seen) > _MOST_SITES or (seen % 1).any():
        raise InputError(
            f"{variable.name!r} does not look like a site: it has decimals, dates, or over "
            f"{_MOST_SITES:,} values. For a split in time, use latest (--latest)."
        )
    return site, as_text(variable.labels(seen), blanks=[]).to_list()


def last(variable: Variable, values: np.ndarray, test: Any) -> tuple[np.ndarray, str]:
    """Records of the same date stay together. Categories count in alphabetical order."""
    if variable.categories and not all(label[:4].isdecimal() for label in variable.categories):
        raise InputError(
            f"{variable.name!r} holds text with no order in time. Give dates or years."
        )
    seen, counts = np.unique(_filled(variable, values), return_counts=True)
    later = 1 - np.cumsum(counts)[:-1] / len(values)
    at = np.abs(later - _share(test)).argmin()
    return values > seen[at], f"the latest {later[at]:.0%} of the records by {variable.name}"


def folds(unit: np.ndarray, strata: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Each record's fold. People, or sites, are dealt out in order of their `strata`."""
    stratum = np.zeros(unit.max() + 1)
    np.maximum.at(stratum, unit, strata)
    order = np.lexsort((rng.permutation(len(stratum)), -stratum))
    return np.argsort(order)[unit] % count


def call(name: str, *words: str, **options: Any) -> str:
    """The Python that repeats a split."""
    given = [
        f"{key}={np.array(value).tolist()!r}" for key, value in options.items() if value is not None
    ]
    return f"{name}({', '.join([*words, *given])})"


def _filled(variable: Variable, values: np.ndarray) -> np.ndarray:
    if blanks := np.isnan(values).sum():
        raise InputError(
            f"{variable.name!r} is blank for {blanks} records, which a split can't place. Fill it "
            "in."
        )
    if not np.ptp(values):
        raise InputError(f"{variable.name!r} is the same for all records. Split by another column.")
    return values


def _share(test: Any) -> float:
    if not (isinstance(test, Real) and 0 < float(test) < 1):
        raise InputError(f"test must be a share between 0 and 1, not {test!r}.")
    return float(test)
