"""Cells that hold several numbers: blood pressures, Glasgow Coma Scale components and titres."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from phenocourse.errors import InputError
from phenocourse.files.names import fold
from phenocourse.files.numbers import says_no_result

SPLIT_VALUES = "compound values, such as 128/82, read as numbers"
SINGLE_NUMBERS = "single numbers among compound values, taken as not measured"

_NUMBER = r"[0-9]{1,3}(?:[.,][0-9]{1,2})?"
_ABSENT = r"(?i:[-?]*|p|palp\w*)"
# A monitor adds the mean pressure in brackets.
_PAIR = rf"^({_NUMBER})\s*/\s*(?:({_NUMBER})|{_ABSENT})\s*(?:\([0-9]+\))?\s*(?i:mm\s?hg)?$"
_GCS = r"(?i)^E\s*(?:([1-4])|C|NT)[\s,/+-]*V\s*(?:([1-5])T?|E?T|NT)[\s,/+-]*M\s*(?:([1-6])|NT)$"
_TITRE = r"^(?:[<>]=?|[≤≥])?\s*1\s*:\s*([1-9][0-9]*)$"
# Titres double from a first dilution, unlike durations such as 1:37.
_DILUTIONS = np.outer([1, 5, 25, 125], 2 ** np.arange(20)).ravel()
_PRESSURE_NAME = re.compile(r"bp|pressure|blutdruck|tension|^(rr|ta|pa)$")
_SEVERAL_NUMBERS = rf"^{_NUMBER}(\s*([-\u2013/:x+]|to)\s*{_NUMBER}){{1,2}}(\s*\pL+)?$"
_MAX_COMPOUND_CATEGORIES = 30


class Compound(NamedTuple):
    """A `pattern` with a group for each number, and the name of the variable for each group."""

    pattern: str
    part_names: Sequence[str]

    def matches(self, words: pl.Series) -> np.ndarray:
        """Mark the `words` that have this form."""
        return words.str.contains(self.pattern).fill_null(False).to_numpy()

    def split(self, words: pl.Series) -> np.ndarray:
        """Return a matrix with a row for each word and a column for each part; NaN if absent."""
        parts = words.str.extract_groups(self.pattern).struct.unnest()
        return parts.select(pl.all().str.replace(",", ".").cast(pl.Float64)).to_numpy()


def find_compound(
    name: str, words: pl.Series, counts: np.ndarray, number_count: int, model_names: Collection[str]
) -> Compound | None:
    """Return the form of most values of the column `name`, if they are compound.

    Parameters
    ----------
    name : str
        The column or feature.
    words, counts : Series, ndarray
        Its distinct cells that are no plain numbers, and the number of rows with each.
    number_count : int
        The number of rows with a plain number.
    model_names : collection of str
        The folded names of a model's numeric inputs. If they include the parts, the column is
        split as it was in training, whatever it holds here.
    """
    is_pressure = _PRESSURE_NAME.search(fold(name))
    pair_parts = ("systolic", "diastolic") if is_pressure else ("part 1", "part 2")
    pair = Compound(_PAIR, [f"{name} {part}" for part in pair_parts])
    gcs = Compound(_GCS, [f"{name} {part}" for part in ("eye", "verbal", "motor")])
    titre = Compound(_TITRE, [name])
    if model_names and fold(name) not in model_names:
        for compound in (pair, gcs):
            if any(fold(part) in model_names for part in compound.part_names):
                return compound
    if not words.str.contains("[0-9]").any():
        return None
    is_result = ~says_no_result(words).to_numpy()
    majority = (counts[is_result].sum() + number_count) / 2
    if fold(name) in model_names:
        # The model has one number here, so a pair is stray text.
        majority = np.inf
    # Pairs of single digits, such as the genotype 3/4, are categories.
    if counts[pair.matches(words)].sum() > majority and (
        is_pressure or np.nanmax(pair.split(words)) >= 10
    ):
        return pair
    if counts[gcs.matches(words)].sum() > majority:
        return gcs
    # Beside 'negative', titres are a few categories.
    is_titre = titre.matches(words)
    is_numeric = is_titre[is_result].all() or fold(name) in model_names
    if not (is_titre.any() and is_numeric):
        return None
    is_dilution = np.isin(titre.split(words.filter(is_titre)), _DILUTIONS)
    return titre if is_dilution.mean() > 0.5 or fold(name) in model_names else None


def check_category_count(name: str, categories: Sequence[str]) -> None:
    """Refuse many categories that are ranges or other combinations of numbers."""
    if len(categories) <= _MAX_COMPOUND_CATEGORIES:
        return
    labels = pl.Series(categories)
    if len(compound := labels.filter(labels.str.contains(_SEVERAL_NUMBERS))) > len(labels) / 2:
        raise InputError(
            f"{name!r} has {len(labels):,} different values that hold several numbers, such as "
            f"{compound[0]!r}. Give each number its own column or, if they are categories, list "
            f"{name!r} in categorical (--categorical)."
        )
