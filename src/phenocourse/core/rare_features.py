"""Features that too few people have. Their names could identify a patient, so no model has them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
import scipy.sparse as sp

from phenocourse.cohort import Cohort
from phenocourse.cohort.digests import record_digests
from phenocourse.cohort.schema import Variable
from phenocourse.cohort.shard import Matrix, Shard
from phenocourse.core.scores import FEWEST_RECORDS
from phenocourse.core.shards import chunks
from phenocourse.errors import InputError
from phenocourse.files.names import fold


def find_rare_features(cohort: Cohort) -> np.ndarray:
    """Return whether each feature has a value other than 0 or blank in under 3 people."""
    has_positional_names = all(name == f"feature_{j}" for j, name in enumerate(cohort.features))
    if has_positional_names:
        return np.zeros(len(cohort.features), bool)
    is_categorical = np.array([bool(variable.categories) for variable in cohort.schema.features])
    is_common, feature_people = np.zeros(len(cohort.features), bool), set[tuple[int, str]]()
    for is_common_in_shard, pairs in cohort.each(partial(_find_holders, is_categorical)):
        is_common |= is_common_in_shard
        feature_people = {pair for pair in feature_people | pairs if not is_common[pair[0]]}
        is_common |= _count_people(feature_people, len(is_common)) >= FEWEST_RECORDS
    return ~is_common


def drop_rare_features(cohort: Cohort) -> Cohort:
    """Return `cohort` without its rare features, whose names leave its reading options too."""
    is_rare = find_rare_features(cohort)
    # A model of so few people is refused by its own fit, or else by `save`.
    if not is_rare.any() or len(set(cohort.persons)) < FEWEST_RECORDS:
        return cohort
    if is_rare.all():
        raise InputError(
            f"There is nothing to fit. No feature varies from 0 or blank in {FEWEST_RECORDS} or "
            "more people. Add data, or choose other features."
        )
    rare, common = (
        [v for v, flag in zip(cohort.schema.features, is_rare, strict=True) if flag == side]
        for side in (True, False)
    )
    hidden = _fold_labels(rare) - _fold_labels(common) - {""}
    options = {
        name: [
            entry for entry in value if not {fold(entry), fold(entry.rpartition("=")[0])} & hidden
        ]
        if name in ("features", "categorical", "missing_codes") and isinstance(value, list)
        else value
        for name, value in cohort.reading.get("options", {}).items()
    }
    reading = {**cohort.reading, "options": options} if options else cohort.reading
    return replace(cohort.with_features([v.name for v in common]), reading=reading)


def digest_measured_rows(shard: Shard) -> pl.DataFrame:
    """Return `record_digests` without the rows that only a dropped feature could have opened."""
    return record_digests(shard.keep_rows(_find_nonzero(shard.features).sum(1) > 0))


def _find_nonzero(values: Matrix) -> Matrix:
    return values != 0 if sp.issparse(values) else (values != 0) & ~np.isnan(values)


def _find_holders(
    is_categorical: np.ndarray, shard: Shard
) -> tuple[np.ndarray, set[tuple[int, str]]]:
    """Return which features are common in `shard`, and the (feature, person) pairs of the rest."""
    is_common, feature_people = np.zeros(len(is_categorical), bool), set[tuple[int, str]]()
    for chunk in chunks([shard]):
        # A category is stored as its index, which may be 0.
        values = chunk.features + is_categorical if is_categorical.any() else chunk.features
        is_nonzero = _find_nonzero(values)
        is_common |= chunk.people_with(is_nonzero) >= FEWEST_RECORDS
        if is_common.all():
            return is_common, set()
        undecided = np.flatnonzero(~is_common)
        row, column = is_nonzero[:, undecided].nonzero()
        persons = chunk.persons[chunk.record_of_row[row]]
        feature_people |= set(zip(undecided[column].tolist(), persons, strict=True))
    return is_common, feature_people


def _count_people(feature_people: set[tuple[int, str]], feature_count: int) -> np.ndarray:
    return np.bincount([feature for feature, _ in feature_people], minlength=feature_count)


def _fold_labels(variables: Iterable[Variable]) -> set[str]:
    return {fold(label) for variable in variables for label in (variable.name, variable.code)}
