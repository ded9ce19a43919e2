"""Options that choose records: by their ids, or by a column, as in 'diagnosis=healthy'."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.schema import names
from phenocourse.errors import InputError, suggestion
from phenocourse.files.names import positions
from phenocourse.files.numbers import TRUTH

# It stands for ids wherever a model's parameters are saved or shown.
IDS = "<ids>"


def chosen_records(cohort: Cohort, wanted: Sequence[str], option: str) -> np.ndarray:
    """Which records any entry of `wanted` names."""
    if IDS in wanted:
        raise InputError(
            f"A model file keeps no ids, so {option} is not known. Set it again, or choose the "
            "records by a column, as in 'group=value'."
        )
    ids = cohort.ids
    asked, known = set(wanted), set(ids)
    is_chosen = np.array([id in asked for id in ids], bool)
    for entry in sorted(asked - known):
        if "=" not in entry:
            raise InputError(
                f"{option} has {len(asked - known):,} entries that are no record's id. Give ids, "
                "or a column that was read as a group (--group) and its value: 'diagnosis=healthy'."
            )
        column, value = entry.split("=", 1)
        is_chosen |= _with_value(cohort, column.strip(), value.strip(), option)
    if not is_chosen.any():
        raise InputError(f"{option} names no record.")
    return is_chosen


def chosen_if_any(cohort: Cohort, wanted: Sequence[str]) -> np.ndarray:
    """The same for new data, which may have none of them."""
    is_chosen = np.isin(np.array(cohort.ids, str), list(wanted))
    for entry in wanted:
        if "=" in entry:
            with suppress(InputError):
                is_chosen |= chosen_records(cohort, [entry], "")
    return is_chosen


def can_tell(cohort: Cohort, wanted: Sequence[str]) -> bool:
    """Whether the ids are still known, and the cohort has the columns."""
    schema = cohort.schema
    columns = names(schema.groups + schema.covariates + schema.static_outcomes)
    asked = [entry.split("=")[0].strip() for entry in wanted if "=" in entry]
    return IDS not in wanted and -1 not in positions(asked, columns)


def without_ids(cohort: Cohort, wanted: Sequence[str]) -> list[str]:
    ids = set(cohort.ids)
    return list(dict.fromkeys(e if "=" in e and e not in ids else IDS for e in wanted))


def within(part: Cohort, wanted: Sequence[str]) -> list[str]:
    """The entries that still apply to a part of the cohort."""
    ids = {IDS, *part.ids}
    return [entry for entry in wanted if "=" in entry or entry in ids]


def _with_value(cohort: Cohort, column: str, value: str, option: str) -> np.ndarray:
    outcomes = cohort.schema.static_outcomes
    (at,) = positions([column], names(outcomes))
    variable, values = (
        (outcomes[at], np.concatenate([s.static_outcomes[:, at] for s in cohort.outline().shards]))
        if at >= 0
        else cohort.column(column)
    )
    labels = cohort.labels(variable, values)
    seen = labels.drop_nulls().unique().sort().to_list()
    (at,) = positions([value], seen)
    if at < 0 and not variable.categories:
        truth = TRUTH.get(value.lower())
        (at,) = positions([value.removesuffix(".0") if truth is None else f"{truth:g}"], seen)
    if at < 0:
        raise InputError(
            f"{option}: no record has {variable.name}={value}. {suggestion(value, seen)}"
        )
    return (labels == seen[at]).fill_null(False).to_numpy()
