"""Matching names that differ only in how they were typed."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from phenocourse.errors import InputError, suggestion

# Five characters, padded with trailing dots, and an optional term code or vocabulary prefix.
_READ_CODE = re.compile(
    r"(?P<prefix>(?i:.*(?:read|ctv3).*[\s/:_]))?"
    r"(?P<code>(?=[A-Za-z0-9.]{5}(?:[0-9]{2})?$)[A-Za-z0-9]+\.*)(?P<term>[0-9]{2})?"
)
# Shapes that ICD and ATC codes (E1165, C09AA), words (Temp.) and tests (HbA1c, O2Sat) do not have.
_CASE_SENSITIVE_SHAPE = re.compile(
    r"""
    \w+\.\.+ | (?=.*[0-9])\w+\. | (?![A-Z]?[a-z]+\.|[A-Z]+\.)\w+\.     # H33.., 246A., bxdA.
    | (?![0-9]+(?i:mc?g|ml|kg|[cm]m|mins?|hrs?|days?|wks?|yrs?|ohd|hiaa)$)[0-9]\w{4}(?:[0-9]{2})?
    | (?!Xanax)X[abEM0-9]\w{3} | U[ab][0-9]\w\w                          # XaJ0i, Ub0oo
    | (?!..[A-Za-z]{3}|.[0-9]{2}[A-Z]{2})[A-Z][0-9](?=\w*[A-WYZa-wyz])\w{3}(?:[0-9]{2})?  # C10E0
    | [A-Z][uy][0-9]{2}[A-Za-z]                                          # Eu32z
    """,
    re.VERBOSE,
)
_INTEGER_CODE = re.compile(r"[0-9]+(?:\.0)?")


def fold(name: str) -> str:
    """The form under which names are compared: case, spacing and Unicode variants aside.

    Read v2 and CTV3 codes keep their case. The result depends on `name` alone, so a code is read
    alike in every file.
    """
    name = unicodedata.normalize("NFKC", name).strip()
    match = _READ_CODE.fullmatch(name)
    if match and _CASE_SENSITIVE_SHAPE.fullmatch(match["code"]):
        return fold(match["prefix"] or "") + match["code"] + (match["term"] or "")
    return "".join(name.replace("_", " ").casefold().split())


def positions(wanted: Iterable[str], among: Iterable[str]) -> list[int]:
    """Where each wanted name stands, or -1. An exact match goes before a folded one."""
    exact = {name: position for position, name in enumerate(among)}
    folded = {fold(name): position for name, position in exact.items()}
    return [exact[name] if name in exact else folded.get(fold(name), -1) for name in wanted]


def match_codes(codes: Sequence[str], known_codes: Sequence[str]) -> list[int]:
    """Return `positions`, with 12.0 matching 12 if both lists hold only integers.

    Beside 250.1, the code 250.0 is not 250.
    """
    indices = positions(codes, known_codes)
    if -1 not in indices or not all(map(_INTEGER_CODE.fullmatch, [*codes, *known_codes])):
        return indices
    by_integer = {code.removesuffix(".0"): index for index, code in enumerate(known_codes)}
    if any(len({code.endswith(".0") for code in side}) > 1 for side in (codes, known_codes)):
        return indices
    return [by_integer.get(code.removesuffix(".0"), -1) for code in codes]


def is_among(name: str, among: Iterable[str]) -> bool:
    return fold(name) in map(fold, among)


@dataclass
class Header:
    """A table's column names. `name` is what messages call the table."""

    name: str
    columns: Sequence[str]

    def __post_init__(self) -> None:
        self._spellings = {fold(c): c for c in self.columns} | {c: c for c in self.columns}

    def has(self, column: str) -> bool:
        return column in self._spellings or fold(column) in self._spellings

    def find(self, column: str) -> str:
        """The table's own spelling of a column's name."""
        if not self.has(column):
            hint = suggestion(column, self.columns)
            raise InputError(f"{self.name} has no column {column!r}. {hint}")
        return self._spellings.get(column) or self._spellings[fold(column)]
