"""Phenotypes in words."""

from collections.abc import Callable
from numbers import Integral

import numpy as np

from phenocourse.errors import InputError

_TERMS_IN_A_NAME = 3


def phenotype_name(weights: np.ndarray, term: Callable[[int, float], str]) -> str:
    """Its leading terms, each `term(row, weight)`, down to a third of the largest weight."""
    rows = leading_rows(weights, _TERMS_IN_A_NAME)
    return ", ".join(
        term(row, weights[row]) for row in rows if 3 * abs(weights[row]) >= abs(weights[rows[0]])
    )


def leading_rows(weights: np.ndarray, top: int) -> list[int]:
    if not (isinstance(top, Integral) and top >= 1):
        raise InputError(f"top must be a whole number from 1, not {top!r}.")
    return np.argsort(-np.abs(weights), kind="stable")[
        : min(top, np.count_nonzero(weights))
    ].tolist()
