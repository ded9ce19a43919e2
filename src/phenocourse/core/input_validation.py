"""The input check that precedes every application of a fitted model to a cohort."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import TYPE_CHECKING, Any, cast

import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.core.input_checks import InputCheck, Shift
from phenocourse.errors import InputError, notice

if TYPE_CHECKING:
    from phenocourse.core.estimator import Estimator

NO_MEASUREMENT = "no_measurement"
_MAX_MESSAGES = 8
_is_skipping_checks = ContextVar("is_skipping_checks", default=False)


@contextmanager
def skip_input_checks() -> Iterator[None]:
    """Apply models with no check and no `no_measurement` column. It is also a decorator.

    It is for code that has checked the cohort already, or that must continue on shifted data.
    """
    token = _is_skipping_checks.set(True)
    try:
        yield
    finally:
        _is_skipping_checks.reset(token)


def report_shifts(
    model: Estimator, cohort: Cohort, allow_shift: bool, uses_window: bool = False
) -> list[str]:
    """Refuse or log the differences between `cohort` and the training data.

    Parameters
    ----------
    model : Estimator
        The fitted model.
    cohort : Cohort
        The records to which it is applied.
    allow_shift : bool
        Whether to log a severe shift, like any other, instead of raising `InputError`.
    uses_window : bool
        Whether the result summarises each record's window of time, which must then be complete.

    Returns
    -------
    list of str
        The ids of the records with no measurement.
    """
    model.require_fit()
    if _is_skipping_checks.get() or model.is_internal_copy:
        return []
    check = InputCheck.scan(model, cohort, uses_window)
    shifts = check.find_shifts()
    if not allow_shift and (severe := [shift for shift in shifts if shift.is_severe]):
        raise InputError(
            f"{_describe_shifts(severe)} To continue regardless, set allow_shift=True "
            "(--allow-shift)."
        )
    if shifts:
        notice(_describe_shifts(shifts))
    if check.unmeasured_ids:
        notice(
            f"{len(check.unmeasured_ids):,} records have no measurement of the model's features. "
            f"Tables of results mark them in the column {NO_MEASUREMENT}."
        )
    return check.unmeasured_ids


@contextmanager
def validate_inputs(
    model: Estimator, cohort: Cohort, allow_shift: bool, uses_window: bool = False
) -> Iterator[list[str]]:
    """Yield the result of `report_shifts`, and skip any further check in the enclosed block."""
    unmeasured_ids = report_shifts(model, cohort, allow_shift, uses_window)
    with skip_input_checks():
        yield unmeasured_ids


def check_inputs[Method: Callable[..., Any]](
    *, uses_window: bool = False
) -> Callable[[Method], Method]:
    """Decorate a function of a model and a cohort that has the keyword `allow_shift`.

    The function runs inside `validate_inputs`, and a table that it returns is marked.
    """

    def decorate(method: Method) -> Method:
        @wraps(method)
        def apply_checked(model: Any, cohort: Cohort, *arguments: Any, **options: Any) -> Any:
            allow_shift = options.get("allow_shift", False)
            with validate_inputs(model, cohort, allow_shift, uses_window) as unmeasured_ids:
                return mark_unmeasured(method(model, cohort, *arguments, **options), unmeasured_ids)

        return cast(Method, apply_checked)

    return decorate


def mark_unmeasured[Result](result: Result, unmeasured_ids: list[str]) -> Result:
    """Append the column `no_measurement` to a table of records, if there are `unmeasured_ids`."""
    if unmeasured_ids and isinstance(result, pl.DataFrame) and "id" in result.columns:
        is_unmeasured = pl.col("id").is_in(unmeasured_ids).alias(NO_MEASUREMENT)
        return cast(Result, result.with_columns(is_unmeasured))
    return result


def describe_severe_shifts(model: Estimator, cohort: Cohort) -> list[str]:
    """Return the reasons for which `predict` would refuse `cohort`, for an evaluation's flags."""
    check = InputCheck.scan(model, cohort, uses_window=model.summarises_window)
    severe = [shift for shift in check.find_shifts() if shift.is_severe]
    return [_describe_shifts(severe)] if severe else []


def _describe_shifts(shifts: list[Shift]) -> str:
    ordered = sorted(shifts, key=lambda shift: not shift.is_severe)
    sentences = [
        "The data does not match the model's inputs."
        if ordered[0].is_severe
        else "The data differs from the training data.",
        *(shift.message for shift in ordered[:_MAX_MESSAGES]),
    ]
    if len(shifts) > _MAX_MESSAGES:
        sentences.append(f"There are {len(shifts) - _MAX_MESSAGES:,} more differences.")
    return " ".join(sentences)
