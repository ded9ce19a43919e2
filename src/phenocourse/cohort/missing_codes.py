"""Numbers that stand for a missing value, such as -4 or 999: declared, inferred or a model's."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from phenocourse.cohort.built import Column, Ledger
from phenocourse.cohort.schema import ROLES, Schema, Variable, categorical
from phenocourse.errors import InputError, suggestion
from phenocourse.files.names import fold, is_among
from phenocourse.reading_options import NO_INFERENCE

MISSING_CODES = "missing-value codes, such as -1 or 999, taken as not measured"

_NINES = [10**digits - 1 for digits in range(2, 10)]
_LARGE_CODES = [
    *(code for nines in _NINES for code in (nines, nines - 1, nines - 2)),
    *(nines // 9 * digit for nines in _NINES[:4] for digit in (7, 8)),
    *(99.9, 99.99, 999.9, 999.99, 9999.9, 9999.99),
]
# Both precisions, since a Parquet file may hold 99.9 as a float32.
_POSITIVE_CODES = np.unique([9, *_LARGE_CODES, *np.array(_LARGE_CODES, np.float32).tolist()])
_NEGATIVE_CODES = np.union1d(-_POSITIVE_CODES, np.arange(-9, 0))
# The other small negative numbers are too often the end of a scale to be evidence themselves.
_USUAL_SMALL_CODES = (-1, -3, -4, -7, -8, -9)
_SIGNED_NAME = re.compile(
    r"rass|richmond|excess|change|delta|diff|[zt]score|balance|offset"
    r"|(?<!per)days?$|^days?(to|from|since|of|before|after)|^[a-z]{2,4}dy$"
)
# In a multi-state model, a code such as 99 stands for a set of states.
_STATE_NAME = re.compile(r"(?<!pro)state$")
_MIN_VALUE_COUNT, _MIN_RECORD_COUNT = 20, 3
# A code that lies this many ranges from the other values needs less evidence.
_EXTREME_DISTANCE, _MIN_VALUE_COUNT_IF_EXTREME = 5, 8
_MIN_SCALE_LEVELS, _SPIKE_RATIO = 6, 5
_MIN_TOP_LEVEL_SHARE = 0.05


def may_have_codes(minimum: np.ndarray | float, maximum: np.ndarray | float) -> np.ndarray:
    """Return whether the range of a column ends in a usual code, which inference requires."""
    return np.isin(minimum, _NEGATIVE_CODES) | np.isin(maximum, _POSITIVE_CODES)


def is_usual_code(values: np.ndarray) -> np.ndarray:
    """Mark the `values` that are commonly used as missing-value codes."""
    return np.isin(values, _NEGATIVE_CODES) | np.isin(values, _POSITIVE_CODES)


def infer_codes(name: str, values: np.ndarray, counts: np.ndarray) -> list[float]:
    """Return the usual codes that lie evidently outside the distribution of the other values.

    `values` are a column's sorted distinct values, and `counts` the number of records with each.
    """
    is_high = np.logical_and.accumulate(np.isin(values, _POSITIVE_CODES)[::-1])[::-1]
    is_low = np.logical_and.accumulate(np.isin(values, _NEGATIVE_CODES))
    start = 0
    for end in np.unique([len(values), np.count_nonzero(~is_high)]):
        start = max(start, _count_low_codes(name, values[:end], counts[:end], is_low[:end]))
    high_count = 0
    if not _STATE_NAME.search(fold(name)):
        high_count = _count_distant_codes(values[start:], counts[start:], is_high[start:])
    return [*values[:start].tolist(), *values[len(values) - high_count :].tolist()]


def _count_distant_codes(values: np.ndarray, counts: np.ndarray, is_usual: np.ndarray) -> int:
    """Count the last `values` that are usual codes, and over a whole range beyond the rest."""
    for index in np.flatnonzero(is_usual).tolist():
        if index < 2:
            continue
        code, others = values[index], values[:index]
        distance = (code - others[-1]) / (others[-1] - others[0])
        # Codes come in families, such as 97, 98 and 99.
        support = counts[index:][values[index:] <= 1.3 * code].sum()
        is_extreme = distance > _EXTREME_DISTANCE and code > 9
        min_count = _MIN_VALUE_COUNT_IF_EXTREME if is_extreme else _MIN_VALUE_COUNT
        if distance <= 1 or counts[:index].sum() < min_count:
            continue
        if code == 9 and others[0] >= 0 and (others[0] > 1 or (np.diff(others) != 1).any()):
            continue
        # The few highest values of a count thin out, whereas a scale ends at a common level.
        if code == 9 and counts[index - 1] < _MIN_TOP_LEVEL_SHARE * counts[:index].sum():
            continue
        if index == 2 and support >= counts[:index].max():
            continue
        if support > counts[:index].sum() and not is_extreme:
            continue
        if support >= _MIN_RECORD_COUNT or (is_extreme and code > 900 and index >= 5):
            return len(values) - index
    return 0


def _count_low_codes(
    name: str, values: np.ndarray, counts: np.ndarray, is_usual: np.ndarray
) -> int:
    """Count the first `values` that are negative codes."""
    is_large = is_usual & (values <= -9)
    distant_count = _count_distant_codes(-values[::-1], counts[::-1], is_large[::-1])
    negative_count = int(np.count_nonzero(values < 0))
    others, other_counts = values[negative_count:], counts[negative_count:]
    if len(others) < 2 or other_counts.sum() < _MIN_VALUE_COUNT or _is_signed(name, values):
        return distant_count
    spacing = np.diff(others).min()
    for index in reversed(range(negative_count)):
        code, count = values[index], counts[index]
        is_distant = others[0] - code > others[-1] - others[0]
        if code > -9 and code not in _USUAL_SMALL_CODES and not (is_distant and others[0] > 1):
            continue
        is_detached = values[index + 1] - code >= (2 if code == -1 else 3) * spacing
        # Beside a few levels, a value that is as common as they are may be one more.
        is_detached &= len(others) >= _MIN_SCALE_LEVELS or count < other_counts.mean() / 2
        is_spike = len(others) >= _MIN_SCALE_LEVELS and count >= _SPIKE_RATIO * max(
            other_counts[others <= 1].sum(), 2
        )
        is_supported = count >= _MIN_RECORD_COUNT
        if (is_distant and (is_supported or others[0] > 0 or code < -9)) or (
            is_supported and len(others) > 2 and (is_detached or is_spike)
        ):
            # Beside 0 and 1, the value -1 may be a level. ADNI uses it together with -4.
            are_all_codes = code == -4 or len(others) >= _MIN_SCALE_LEVELS
            return negative_count if are_all_codes else index + 1
    return distant_count


def _is_signed(name: str, values: np.ndarray) -> bool:
    """Return whether a column's negative values, or its name, show a scale that crosses zero."""
    negatives, others = values[values < 0], values[values >= 0]
    has_run = (np.diff(negatives[negatives > -7]) == 1).any() and (others[:1] <= 1).all()
    return bool(
        has_run or not np.isin(negatives, _NEGATIVE_CODES).all() or _SIGNED_NAME.search(fold(name))
    )


def find_doubtful_codes(name: str, values: np.ndarray, counts: np.ndarray) -> list[float]:
    """Return the usual codes that stand out among sorted distinct `values`, but may be real."""
    doubtful = [] if _is_signed(name, values) or values[-1] <= 0 else values[values < 0].tolist()
    if doubtful == [-1] and values[1:].tolist() == [1]:
        doubtful = []
    for index in np.flatnonzero(np.isin(abs(values), _POSITIVE_CODES)).tolist():
        code = values[index]
        is_near = (abs(values - code) <= abs(code) / 5) & ~np.isin(abs(values), _POSITIVE_CODES)
        is_end = index == (0 if code < 0 else len(values) - 1) and len(values) > 2
        is_spike = counts[index] >= 10 * counts[is_near].max(initial=1)
        if (is_end and not is_near.any()) or (abs(code) in _NINES and is_spike and code != 99):
            doubtful.append(code)
    return sorted(set(doubtful))


class MissingCodePolicy:
    """Decides each column's codes, from `declared` entries such as 'MMSE=-4' and a model's schema.

    A column that the model knows gets the model's codes and no inference, so that the values of a
    record never depend on the other records in the file.
    """

    def __init__(self, declared: Sequence[str] | None, model_schema: Schema | None) -> None:
        self._declared = [
            (name, code) for name, _, code in (entry.rpartition("=") for entry in declared or [])
        ]
        variables = [v for role in ROLES for v in model_schema.of(role)] if model_schema else []
        self._model_codes = {_get_identity(v): v.missing_codes for v in variables}
        # New data may lack the unit, or have one where the training data had none.
        self._model_codes_by_name = {_get_identity(v)[0]: v.missing_codes for v in variables}

    def check_names(self, known_names: Sequence[str]) -> None:
        """Refuse a declaration for a column that is not among `known_names`."""
        for name, _ in self._declared:
            if name and not self._model_codes and not is_among(name, known_names):
                raise InputError(
                    f"missing_codes names {name!r}, which has no role. "
                    f"{suggestion(name, known_names)}"
                )

    def _get_entries(self, variable: Variable) -> list[str]:
        own_names = {"", fold(variable.name), fold(variable.code)} if self._declared else ()
        return [code for name, code in self._declared if fold(name) in own_names]

    def get_known_codes(self, variable: Variable) -> list[float]:
        """Return the codes that were declared for `variable`, or that the model has for it."""
        identity = _get_identity(variable)
        entries = self._get_entries(variable)
        saved = self._model_codes.get(identity, self._model_codes_by_name.get(identity[0], ()))
        if NO_INFERENCE in entries:
            saved = ()
        return sorted({*saved, *(float(code) for code in entries if code != NO_INFERENCE)})

    def allows_inference(self, variable: Variable) -> bool:
        """Return whether the codes of `variable` may be inferred from this data."""
        return (
            _get_identity(variable)[0] not in self._model_codes_by_name
            and NO_INFERENCE not in self._get_entries(variable)
            and variable.kind == "continuous"
        )

    def mask(
        self, column: Column, records: np.ndarray, ledger: Ledger, infer: bool = True
    ) -> Column:
        """Return `column` with NaN for its codes. `records` has the record of each value."""
        variable, values = column
        codes = self.get_known_codes(variable)
        if variable.categories:
            return _mask_categories(column, codes, ledger)
        if (
            infer
            and self.allows_inference(variable)
            and may_have_codes(np.fmin.reduce(values, initial=0), np.fmax.reduce(values, initial=0))
        ):
            rows = pl.DataFrame({"value": values, "record": records}).drop_nans()
            counts = rows.unique().group_by("value").len()
            codes = add_inferred_codes(variable.name, counts, codes)
        if not codes:
            return column
        is_code = match_missing_codes(values, codes)
        if is_code.any():
            ledger.note(MISSING_CODES, is_code.sum(), [variable.name])
            values = np.where(is_code, np.nan, values)
        kind = Variable.numeric(variable.name, values).kind
        return replace(variable, kind=kind, missing_codes=tuple(codes)), values


def add_inferred_codes(
    name: str, record_counts: pl.DataFrame, known_codes: list[float]
) -> list[float]:
    """Return `known_codes` and those inferred from each `value` and its record count, `len`."""
    distinct, counts = (c.to_numpy() for c in record_counts.sort("value").select("value", "len"))
    is_value = ~match_missing_codes(distinct, known_codes)
    inferred = infer_codes(name, distinct[is_value], counts[is_value])
    return sorted({*known_codes, *(round(code, 2) for code in inferred)})


def match_missing_codes(values: np.ndarray, codes: Sequence[float]) -> np.ndarray:
    """Mark the `values` that equal a code, in double or, if it has decimals, single precision."""
    return np.isin(values, [*codes, *(float(np.float32(code)) for code in codes if code % 1)])


def match_coded_labels(labels: pl.Series, codes: Sequence[float]) -> np.ndarray:
    """Mark the text `labels` that spell one of `codes`."""
    return match_missing_codes(labels.cast(pl.Float64, strict=False).to_numpy(), codes)


def _mask_categories(column: Column, codes: list[float], ledger: Ledger) -> Column:
    variable, values = column
    if not codes or not match_coded_labels(pl.Series(variable.categories), codes).any():
        return column
    labels = variable.labels(values)
    is_code = match_coded_labels(labels, codes)
    ledger.note(MISSING_CODES, is_code.sum(), [variable.name])
    return categorical(variable.name, labels.set(pl.Series(is_code), None))


def _get_identity(variable: Variable) -> tuple[str, str]:
    return fold(variable.code or variable.name), fold(variable.unit)
