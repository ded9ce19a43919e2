"""Laying one cohort's arrays out as another schema does, by name."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort.binning import rebinned
from phenocourse.cohort.clock import SECONDS_IN
from phenocourse.cohort.missing_codes import MISSING_CODES, match_missing_codes
from phenocourse.cohort.schema import (
    OUTCOME_ROLES,
    ROLES,
    Schema,
    Variable,
    check_not_averaged,
    counterparts,
    names,
)
from phenocourse.cohort.shard import Matrix, Shard, dense
from phenocourse.errors import InputError, listing
from phenocourse.files.names import is_among

OTHER_CLASS = -1
UNKNOWN_CATEGORY = "values in a category unknown to the model, taken as blank"
_FEW = 10


def aligned(
    shard: Shard, source: Schema, target: Schema, notes: Counter[str] | None = None
) -> Shard:
    """Columns that `target` lacks are left out, and those that `source` lacks are blank."""
    notes = Counter() if notes is None else notes
    _check_outcomes(source, target)
    scale = 1.0
    if source.time_unit and target.time_unit:
        scale = SECONDS_IN[source.time_unit] / SECONDS_IN[target.time_unit]
        shard = replace(
            shard,
            times=shard.times * scale,
            prediction_times=shard.prediction_times * scale,
            follow_up=shard.follow_up * scale,
            entry_times=shard.entry_times * scale,
        )
    if target.design.prediction_time is not None and not source.design.is_timed:
        shard = replace(shard, prediction_times=np.full(len(shard), target.design.prediction_time))
    if target.step and not (source.step and np.isclose(source.step * scale, target.step)):
        shard = rebinned(shard, source, target.step, target.features)
    # One or two people may well have only a category that is rare.
    is_group = len(set(shard.persons)) > 2
    parts = {
        role: _columns(shard.of(role), source.of(role), target.of(role), role, notes, is_group)
        for role in ROLES
    }
    if not (source.event and is_among(source.event.name, names(target.static_outcomes))):
        parts |= dict.fromkeys(("follow_up", "event_kinds"), np.full(len(shard), np.nan))
    if is_counted(target.features) and not sp.issparse(parts["features"]):
        parts["features"] = sp.csr_array(np.nan_to_num(parts["features"]))
    return replace(shard, **parts)


def is_counted(features: Sequence[Variable]) -> bool:
    """A cohort of counts alone is stored sparse."""
    return bool(features) and all(feature.kind == "count" for feature in features)


def _check_outcomes(source: Schema, target: Schema) -> None:
    """Copying a record's label to its rows would invent labels for those that had none."""
    for wanted, found, fix in (
        (target.static_outcomes, source.dynamic_outcomes, "Give it one value a record."),
        (
            target.dynamic_outcomes,
            source.static_outcomes,
            "Read the data with it in dynamic, or with like=model.",
        ),
    ):
        for variable in wanted:
            if is_among(variable.name, names(found)):
                raise InputError(
                    f"The outcome {variable.name!r} is static in some of the data and dynamic in "
                    f"the rest. {fix}"
                )


def _is_coded_otherwise(
    found: Variable, known: Variable, role: str, unknown: int, given: int
) -> bool:
    """A feature's text results have a long tail of rare ones, and a database has many such."""
    if role != "features":
        return unknown > max(given / 2, _FEW)
    return unknown == given > _FEW and bool(known.categories) and not found.code


def _columns(
    matrix: Matrix,
    source: Sequence[Variable],
    target: Sequence[Variable],
    role: str,
    notes: Counter[str],
    is_group: bool,
) -> Matrix:
    stays_sparse = sp.issparse(matrix) and is_counted(target)
    if source == target:
        return matrix
    found = np.array(counterparts(target, source), int)
    present = np.flatnonzero(found >= 0)
    if stays_sparse:
        entries = np.ones(len(present), matrix.dtype), (found[present], present)
        return matrix @ sp.csr_array(entries, shape=(len(source), len(target)))
    result = np.full((matrix.shape[0], len(target)), np.nan, matrix.dtype)
    result[:, np.array([variable.kind == "count" for variable in target], bool)] = 0
    result[:, present] = dense(matrix[:, found[present]])
    for column in present.tolist():
        variable = source[found[column]]
        if codes := set(target[column].missing_codes) - set(variable.missing_codes):
            is_code = match_missing_codes(result[:, column], list(codes))
            if variable.kind == "continuous":
                notes[MISSING_CODES] += int(is_code.sum())
                result[is_code, column] = np.nan
        if target[column].categories:
            check_not_averaged(variable)
        if variable.categories or target[column].categories:
            recoded = variable.recode(result[:, column], target[column])
            given = ~np.isnan(result[:, column])
            unknown = given & np.isnan(recoded)
            if role in OUTCOME_ROLES:
                # Such a record is still no case of the known classes, and is scored as that.
                recoded = np.where(unknown, OTHER_CLASS, recoded)
            elif is_group and _is_coded_otherwise(
                variable, target[column], role, unknown.sum(), given.sum()
            ):
                raise InputError(
                    f"Most values of {variable.name!r} are categories that the training data lacks "
                    "or seldom has. Code it alike in all the data: "
                    f"{listing(target[column].categories)}."
                )
            else:
                notes[UNKNOWN_CATEGORY] += int(unknown.sum())
            result[:, column] = recoded
    return result
