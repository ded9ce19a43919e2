"""`inspect`: what was read, what was left out and why, and what looks wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import Cohort
from phenocourse.cohort.missing_codes import find_doubtful_codes
from phenocourse.cohort.schema import OUTCOME_ROLES, Variable
from phenocourse.cohort.shard import Shard, record_adder
from phenocourse.files.disk import existing
from phenocourse.files.tables import is_frame
from phenocourse.formats.proposal import Proposal, propose
from phenocourse.formats.reader import format_of, lone_table, read
from phenocourse.reading_options import ReadOptions
from phenocourse.running import memory

_SIZES = ("records", "people", "rows", "features")
_FAR = 5
_SHARE_OF_MEMORY = 4


@dataclass(frozen=True)
class Inspection:
    """`lines` counts those of each table that was read. `notes` counts, by reason, what was left
    out or changed; `names` says which features or columns that was. `missing` is a share of cells.
    """

    format: str
    records: int
    people: int
    rows: int
    features: int
    missing: float | None
    step: float | None
    time_unit: str | None
    design: str
    lines: dict[str, int]
    notes: dict[str, int]
    names: dict[str, list[str]]
    outcomes: list[dict[str, Any]]
    covariates: list[dict[str, Any]]
    by_feature: list[dict[str, Any]]
    suspicious: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def table(self) -> pl.DataFrame:
        """A line for each feature."""
        return pl.DataFrame(self.by_feature, infer_schema_length=None)


def inspect(data: Any, format: str | None = None, **options: Any) -> Inspection | Proposal:
    """Describe a cohort, or what `read` makes of a path or frame with these options.

    For a plain table with no `id`, describe its columns and propose the options.
    """
    if not isinstance(data, Cohort):
        given = ReadOptions.of({n: v for n, v in options.items() if n not in ("records", "like")})
        found = data if is_frame(data) else existing(data)
        if not (given.id or options.get("like")) and format_of(found, format, given) == "table":
            return propose(lone_table(found), str(data) if found is not data else "DATA", given)
        data = read(data, format, **options)
    cohort, shard, schema = data, Shard.stack(list(data.outline().shards)), data.schema
    summary = cohort.summary()
    by_feature, suspicious = (
        [],
        [cohort.schema.design.whole_record_warning] * cohort.reads_whole_records,
    )
    for variable, (values, records) in zip(schema.features, _columns(cohort), strict=True):
        by_feature.append(_described(variable, values, len(shard.times)) | {"records": records})
        suspicious += [f"{variable.name}: {doubt}" for doubt in _doubts(variable, values)]
    covariates = []
    for variable, column in zip(schema.covariates, shard.covariates.T, strict=True):
        values = np.sort(column[column == column])
        covariates.append(_described(variable, values, len(shard)))
        suspicious += [f"{variable.name}: {doubt}" for doubt in _doubts(variable, values)]
    for role in OUTCOME_ROLES:
        for variable, column in zip(schema.of(role), shard.of(role).T, strict=True):
            doubts = _describe_codes(variable, column[~np.isnan(column)])[0]
            suspicious += [f"{variable.name}: {doubt}" for doubt in doubts]
    gaps = [line["missing"] for line in by_feature if line["missing"] is not None]
    return Inspection(
        format=cohort.reading.get("format", "arrays"),
        **{size: summary[size] for size in _SIZES},
        missing=float(np.mean(gaps)) if gaps else None,
        step=schema.step,
        time_unit=schema.time_unit,
        design=schema.design.describe(schema.time_unit),
        lines=dict(cohort.details.get("lines", {})),
        notes={reason: count for reason, count in summary.items() if reason not in _SIZES},
        names={why: names for why, names in cohort.details.get("names", {}).items() if names},
        outcomes=list(_outcomes(cohort, shard)),
        covariates=covariates,
        by_feature=by_feature,
        suspicious=suspicious,
    )


def _columns(cohort: Cohort) -> Iterator[tuple[np.ndarray, int]]:
    """Each feature's sorted values (a count's above zero), and how many records have any.

    A cohort on disk is read once for each group of features that fits in memory.
    """
    variables = cohort.schema.features
    size = 8 * sum(source.cells for source in cohort.sources())
    passes = -(-size * _SHARE_OF_MEMORY // memory.limit()) if cohort.is_stored else 1
    width = max(len(variables) // max(passes, 1), 1)
    for start in range(0, len(variables), width):
        by_shard = list(cohort.each(partial(_given, variables[start : start + width], start)))
        for parts in zip(*by_shard, strict=True):
            values, records = zip(*parts, strict=True)
            yield np.sort(np.concatenate(values)), sum(records)
        del by_shard, parts, values


def _given(variables: Sequence[Variable], first: int, shard: Shard) -> list[tuple[np.ndarray, int]]:
    own = replace(shard, features=shard.features[:, first : first + len(variables)])
    return list(_values_and_records(own, variables))


def _values_and_records(
    shard: Shard, variables: Sequence[Variable]
) -> Iterator[tuple[np.ndarray, int]]:
    if shard.is_sparse:
        by_column = shard.features.tocsc()
        records = ((record_adder(shard.offsets) @ abs(shard.features)) > 0).sum(0)
        for values, count in zip(
            np.split(by_column.data, by_column.indptr[1:-1]), records, strict=True
        ):
            yield values, int(count)
        return
    record = shard.record_of_row
    for start in range(0, len(variables), 16):
        block = np.ascontiguousarray(shard.features[:, start : start + 16].T)
        for variable, column in zip(variables[start:], block, strict=False):
            rows = np.flatnonzero(column > 0 if variable.kind == "count" else column == column)
            yield column[rows], int(np.count_nonzero(np.diff(record[rows], prepend=-1)))


def _described(variable: Variable, values: np.ndarray, size: int) -> dict[str, Any]:
    is_number = len(values) and variable.kind != "categorical"
    ends = (
        [float(x) for x in (values[0], np.median(values), values[-1])] if is_number else [None] * 3
    )
    return {
        "name": variable.name,
        "kind": variable.kind,
        "unit": variable.unit or None,
        "values": len(values),
        "missing": None if variable.kind == "count" or not size else 1 - len(values) / size,
        **dict(zip(("lowest", "median", "highest"), ends, strict=True)),
        "categories": len(variable.categories) or None,
    }


def _describe_codes(variable: Variable, values: np.ndarray) -> tuple[list[str], list[float]]:
    """Return messages on the missing-value codes of `variable`, and the codes left in `values`."""
    messages, doubtful = [], []
    if variable.missing_codes:
        codes = ", ".join(f"{code:.10g}" for code in variable.missing_codes)
        messages.append(f"{codes} taken as not measured (missing_codes)")
    if variable.kind == "continuous" and len(values) >= 8:
        doubtful = find_doubtful_codes(variable.name, *np.unique(values, return_counts=True))
    messages += [
        f"{code:.10g} may stand for a blank ({(values == code).sum():,} in all); if so, set "
        "missing_codes"
        for code in doubtful
    ]
    return messages, doubtful


def _doubts(variable: Variable, values: np.ndarray) -> Iterator[str]:
    """Of sorted values."""
    messages, doubtful_codes = _describe_codes(variable, values)
    yield from messages
    if variable.kind != "continuous" or len(values) < 8:
        return
    distinct = values[np.diff(values, prepend=-np.inf) > 0]
    values = values[~np.isin(values, doubtful_codes)]
    tail = max(len(values) // 100, 1)
    if len(values) < 8:
        return
    low, high = values[tail], values[-1 - tail]
    margin = _FAR * max(high - low, abs(high) / 20) or np.inf
    is_absurd = (values < low - margin) | (values > high + margin)
    is_absurd |= (values <= 0) & (low > np.median(values) / 4 > 0)
    if len(far := values[is_absurd]):
        shown = " and ".join(dict.fromkeys(f"{x:g}" for x in far[[0, -1]]))
        yield f"far from the usual {low:g} to {high:g}: {shown} ({len(far):,} in all)"
    middle = values[len(values) // 20 + 1 : -len(values) // 20]
    if (
        len(values) >= 40
        and len(distinct) > 8
        and middle[0] > 0
        and (ratios := middle[1:] / middle[:-1]).max() > 2
    ):
        below, above = np.split(middle, [ratios.argmax() + 1])
        if below[0] < below[-1] < ratios.max() ** 2 * below[0] and above[0] < above[-1]:
            yield f"values cluster near {np.median(below):g} and {np.median(above):g}: two units?"


def _outcomes(cohort: Cohort, shard: Shard) -> Iterator[dict[str, Any]]:
    for role in OUTCOME_ROLES:
        for variable, column in zip(cohort.schema.of(role), shard.of(role).T, strict=True):
            labels = column[column == column]
            is_concurrent = variable.name in cohort.schema.design.concurrent
            line: dict[str, Any] = {
                "name": variable.name,
                "timing": "concurrent" if is_concurrent else role.removesuffix("_outcomes"),
                "kind": variable.kind,
                "labels": len(labels),
                "blank": len(column) - len(labels),
            }
            mean = float(labels.mean()) if len(labels) else None
            if variable.categories:
                counts = np.bincount(labels.astype(int), minlength=len(variable.categories))
                yield line | {
                    "classes": dict(zip(variable.categories, counts.tolist(), strict=True))
                }
            elif variable.kind == "binary":
                yield line | {"events": int(labels.sum()), "rate": mean}
            else:
                yield line | {"mean": mean}
