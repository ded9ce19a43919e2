"""Lists of matrices to a cohort's arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
import scipy.sparse as sp

from phenocourse.cohort.binning import Rows, check_size
from phenocourse.cohort.built import Built, Column, Ledger, Records
from phenocourse.cohort.clock import duration
from phenocourse.cohort.design import END_OF_RECORD, Study
from phenocourse.cohort.event_codes import NO_CENSORING, EventContext, decode_event
from phenocourse.cohort.schema import Variable
from phenocourse.cohort.shard import Matrix, offsets_of, per_record, stacked
from phenocourse.cohort.sources import typed
from phenocourse.errors import InputError, listing
from phenocourse.files.cells import as_text
from phenocourse.files.table import Table


def build(
    slices: Sequence[Any],
    features: Sequence[str] | None,
    times: Sequence[Any] | None,
    treatments: Mapping[str, Any] | Sequence[Any] | None,
    outcomes: Mapping[str, Any],
    covariates: Mapping[str, Any],
    ids: Sequence[Any] | None,
    categories: Sequence[str],
    time_unit: str | None,
    prediction_time: Any,
    gap: float | str | None,
    groups: Mapping[str, Any],
    follow_up: Any,
    event: str | None,
    entry: Any,
    censor_code: str | None,
) -> Built:
    for role, mapping in (("outcomes", outcomes), ("covariates", covariates), ("groups", groups)):
        if not (
            isinstance(mapping, Mapping) and all(hasattr(v, "__len__") for v in mapping.values())
        ):
            raise InputError(f"{role} must be a dict of names to a value for each record.")
    known = [
        *outcomes,
        *covariates,
        *groups,
        *(treatments if isinstance(treatments, Mapping) else ()),
    ]
    if stray := [name for name in categories if name not in known]:
        raise InputError(
            f"categorical lists {listing(stray)}. For arrays, choose from {listing(known)}."
        )
    values, lengths = _stack_slices(slices)
    offsets = offsets_of(lengths)
    rows, records = offsets[-1], len(lengths)

    def columns(given: Mapping[str, Any], by_row: bool) -> list[Column]:
        return [
            _column(
                name,
                _by_row(name, v, lengths) if by_row else _by_record(name, v, records),
                categories,
            )
            for name, v in given.items()
        ]

    if treatments is not None and not isinstance(treatments, Mapping):
        doses = _by_row("treatments", treatments, lengths).reshape(rows, -1)
        treatments = {f"treatment_{j}": np.split(d, offsets[1:-1]) for j, d in enumerate(doses.T)}
    dynamic = {name: v for name, v in outcomes.items() if any(np.ndim(entry) for entry in v)}
    by_row = {
        "treatments": columns(treatments or {}, True),
        "dynamic_outcomes": columns(dynamic, True),
    }
    by_record: dict[str, Any] = {
        "covariates": columns(covariates, False),
        "static_outcomes": columns({n: v for n, v in outcomes.items() if n not in dynamic}, False),
        "groups": columns(groups, False),
    }
    ledger, ends = Ledger(), None
    if follow_up is not None or event is not None:
        if follow_up is None or event not in set(outcomes) - set(dynamic):
            raise InputError(
                "A time to event needs follow_up, and in event the name of a static outcome."
            )
        ends = _read_record_times("follow_up", follow_up, records)
        context = EventContext(ends, censor_code, time_unit)
        by_record["static_outcomes"] = [
            decode_event(column, context, ledger)[0] if column[0].name == event else column
            for column in by_record["static_outcomes"]
        ]
    for variable, given in by_row["treatments"]:
        if np.isnan(given).any():
            raise InputError(f"The treatment {variable.name!r} has blanks. Use 0 for no treatment.")
    keys = _ids(ids, records)
    stamps = _times(times, lengths)
    study = Study(Records(keys, keys, **by_record), time_unit, ledger)
    if np.ndim(prediction_time):
        study.predict_at(_by_record("prediction_time", prediction_time, records).astype(float), gap)
    elif prediction_time == END_OF_RECORD:
        study.predict_at(None, gap, retrospective=True)
    else:
        study.predict_at(
            None if prediction_time is None else duration(prediction_time, time_unit), gap
        )
    if np.ndim(entry):
        entry = _read_record_times("entry", entry, records)
    elif entry is not None:
        entry = duration(entry, time_unit)
    study.set_entry(entry, per_record(np.fmin, stamps, offsets, np.nan))
    if event is None or ends is None:
        ends = study.ends_of_data(per_record(np.fmax, stamps, offsets, np.nan))
    else:
        study.follow(event, ends, is_competing=censor_code == NO_CENSORING)
    is_kept = study.at_risk(ends)
    whole = Built.of(study, Rows(offsets, stamps), _features(features, values), values, **by_row)
    shard = whole.shard if is_kept.all() else whole.shard.take(np.flatnonzero(is_kept))
    if study.design.is_timed and not dynamic:
        shard = shard.keep_rows(shard.is_in_time)
    return replace(whole, shard=shard)


def _read_record_times(name: str, given: Any, record_count: int) -> np.ndarray:
    variable, times = _column(name, _by_record(name, given, record_count), ())
    if variable.categories:
        raise InputError(f"{name} must be numbers, on the scale of times.")
    return times


def _stack_slices(slices: Sequence[Any]) -> tuple[Matrix, np.ndarray]:
    if len(slices) == 0:
        raise InputError("slices is empty. Give one rows-by-features matrix for each record.")
    as_matrix = sp.csr_array if any(map(sp.issparse, slices)) else np.asarray
    try:
        matrices = [as_matrix(matrix) for matrix in slices]
    except ValueError as error:
        raise InputError("A slice is no matrix. Give all of its rows the same length.") from error
    for position, matrix in enumerate(matrices):
        if matrix.ndim != 2 or not 0 < matrix.shape[1] == matrices[0].shape[1]:
            raise InputError(
                f"Slice {position} has shape {matrix.shape}. Each must be rows by features, "
                "with the same features."
            )
        if matrix.dtype.kind not in "biuf":
            raise InputError(f"Slice {position} is not numeric. Use numbers, with NaN for gaps.")
    lengths = np.array([matrix.shape[0] for matrix in matrices])
    check_size(lengths)
    values = stacked(matrices)
    values = values if values.dtype == np.float32 else values.astype(float, copy=False)
    entries = values.data if sp.issparse(values) else values
    if np.isinf(entries).any():
        raise InputError("The slices hold infinite values. Use NaN for a gap.")
    if sp.issparse(values):
        if np.isnan(entries).any():
            raise InputError("Sparse slices can't hold NaN. Use dense ones for data with gaps.")
        values.sum_duplicates()
        values.eliminate_zeros()
    return values, lengths


def _features(given: Sequence[str] | None, values: Matrix) -> tuple[Variable, ...]:
    width = values.shape[1]
    labels = [f"feature_{j}" for j in range(width)] if given is None else list(map(str, given))
    if not len(labels) == len(set(labels)) == width:
        raise InputError(f"features must be {width} different names, one for each column.")
    if sp.issparse(values):
        return tuple(Variable(name, "count") for name in labels)
    return Variable.numerics(labels, values)


def _ids(given: Sequence[Any] | None, records: int) -> np.ndarray:
    ids = as_text(
        _series(np.arange(records) if given is None else _by_record("ids", given, records)), [""]
    )
    if ids.has_nulls() or ids.n_unique() < records:
        raise InputError("ids has blanks or duplicates. Give each record its own id.")
    return ids.to_numpy()


def _times(given: Sequence[Any] | None, lengths: np.ndarray) -> np.ndarray:
    position = np.arange(lengths.sum()) - np.repeat(offsets_of(lengths)[:-1], lengths)
    if given is None:
        return position.astype(float)
    times = _by_row("times", given, lengths)
    if times.dtype.kind not in "iuf" or times.ndim != 1 or not np.isfinite(times).all():
        raise InputError("times must be finite numbers, one for each row.")
    times = times.astype(float)
    if (np.diff(times)[position[1:] > 0] <= 0).any():
        raise InputError("times must rise within each record. Sort the rows, and merge repeats.")
    return times


def _by_record(name: str, values: Any, records: int) -> np.ndarray:
    if len(values) != records or any(np.ndim(value) for value in values):
        raise InputError(f"{name!r} needs one value for each of the {records} records.")
    return np.asarray(values)


def _by_row(name: str, values: Any, lengths: np.ndarray) -> np.ndarray:
    """Each record's entry has a value a row, or is one value for all of its rows."""
    if len(values) != len(lengths):
        raise InputError(f"{name!r} needs an entry for each of the {len(lengths)} records.")
    parts = [
        np.asarray(v) if np.ndim(v) else np.full(n, v) for v, n in zip(values, lengths, strict=True)
    ]
    for position, (part, length) in enumerate(zip(parts, lengths, strict=True)):
        if len(part) != length or part.shape[1:] != parts[0].shape[1:]:
            raise InputError(
                f"{name!r} has shape {part.shape} for slice {position}, of {length} rows."
            )
    return np.concatenate(parts)


def _series(values: np.ndarray) -> pl.Series:
    if values.dtype != object:
        return pl.Series(values)
    # NaN, and pandas' NA, mark gaps in a list of text too.
    return pl.Series(
        [None if str(value) in ("nan", "<NA>") else value for value in values], strict=False
    )


def _column(name: str, values: np.ndarray, categories: Sequence[str]) -> Column:
    if values.ndim != 1:
        raise InputError(f"{name!r} must have single values, not arrays.")
    table = Table(_series(values).to_frame(name), "The arrays", range(len(values)))
    return typed(table, name, categories)
