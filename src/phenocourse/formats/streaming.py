"""One table of a database, streamed into the records whose time windows its lines fall in."""

import numpy as np
import polars as pl

from phenocourse.cohort.events import Events
from phenocourse.files.cells import places
from phenocourse.files.numbers import LIMITS, parse
from phenocourse.files.table import Table
from phenocourse.formats.folder import Folder
from phenocourse.formats.mapping import EventTable, Series
from phenocourse.formats.revisions import Revisions

# Dates are held to a microsecond or so.
_SLACK = 1e-5


def stream_events(
    spec: EventTable,
    folder: Folder,
    windows: pl.DataFrame,
    per_unit: float,
    every_row_predicts: bool,
    events: Events,
) -> None:
    """`windows` has `owner`, `origin`, `record`, and in seconds `first`, `last` and `known_by`.

    If `every_row_predicts`, a line counts from when it was entered.
    """
    expressions = [*spec.skip.values()]
    for series in spec.series:
        parts = series.code, series.unit, series.word, series.is_limit
        expressions += [part for part in parts if part is not None]
    optional = [name for expression in expressions for name in expression.meta.root_names()]
    optional += [
        *spec.time_columns,
        *spec.more,
        *(series.value for series in spec.series if series.value),
    ]
    header = folder.columns(spec.name, spec.owner)
    if spec.time_columns and not any(map(header.has, spec.time_columns)):
        header.find(spec.time_columns[0])
    owners = windows["owner"].unique(maintain_order=True)
    windows = windows.with_columns(owner=places(windows["owner"], owners))

    def reason(text: str) -> str:
        return f"{spec.name}: lines {text}, left out"

    revisions = Revisions(events.store)
    for table in folder.batches(spec.name, [spec.owner], optional):
        labels, codes = table.coded(spec.owner, required=False)
        owner = places(labels, owners).take(codes)
        table, owner = (
            table.without(owner < 0, reason("of no record in the cohort")),
            owner[owner >= 0],
        )
        for why, unwanted in spec.skip.items():
            is_unwanted = table.frame.select(unwanted.fill_null(False)).to_series().to_numpy()
            table, owner = (
                table.without(is_unwanted, f"{spec.name}: lines {why}"),
                owner[~is_unwanted],
            )
        if not len(table):
            continue
        time = spec.time(table)
        entered = time if spec.entered is None else np.fmax(spec.entered(table), time)
        lines = pl.DataFrame({"owner": owner, "time": time, "entered": entered}, nan_to_null=True)
        inside = _matched(lines, windows)
        known = inside.filter(pl.col("entered") <= pl.col("known_by") + _SLACK)
        untimed, met = lines["time"].null_count(), inside["line"].n_unique()
        table.notes[reason("with no time")] += untimed
        table.notes[reason("outside their record's time window")] += len(table) - untimed - met
        if len(known) < len(inside):
            table.notes[reason("entered after the prediction time")] += (
                met - known["line"].n_unique()
            )
        known = known.select(
            "line", "record", "entered", time="entered" if every_row_predicts else "time"
        )
        if len(known) != len(table) or met != len(table):
            table = table.take(known["line"].to_numpy())
        if spec.revised:
            revisions.add(table, known, spec.series[0].code)
        else:
            _add(spec, table, known, per_unit, events)
    for table, known in revisions.latest(reason("revised later")):
        _add(spec, table, known, per_unit, events)


def _matched(lines: pl.DataFrame, windows: pl.DataFrame) -> pl.DataFrame:
    """Each `line` once for every window that holds it, with times since that record's origin."""
    return (
        lines.lazy()
        .with_row_index("line")
        .join(windows.lazy().drop("id"), "owner", maintain_order="left")
        .with_columns(pl.col("time", "entered") - pl.col("origin"))
        .filter(pl.col("time").is_between(pl.col("first") - _SLACK, pl.col("last") + _SLACK))
        .select("line", "record", "time", "entered", "known_by")
        .collect()
    )


def _add(
    spec: EventTable, table: Table, known: pl.DataFrame, per_unit: float, events: Events
) -> None:
    record, time = known["record"].to_numpy(), known["time"].to_numpy() / per_unit
    for series in spec.series:
        if series.is_limit is not None:
            table.notes[LIMITS] += table.frame.select(series.is_limit.sum()).item()
        own, lines = _columns_of(series, table)
        if series.is_column:
            values = parse(own, str(series.value)).values if series.missing else None
            is_given = own.frame[str(series.value)].is_not_null().to_numpy()
            lines = np.flatnonzero(
                is_given if values is None else is_given & (values != series.missing)
            )
            own = own.take(lines)
        elif own.frame["code"].has_nulls():
            is_blank = own.frame["code"].is_null().to_numpy()
            lines = np.arange(len(table))[lines][~is_blank]
            own = own.without(is_blank, f"{spec.name}: lines with no code, left out")
        if len(own):
            unit, word = (name if own.has(name) else None for name in ("its unit", "its word"))
            events.add(
                own, record[lines], time[lines], "code", series.value, unit, word, series.naming
            )


def _columns_of(series: Series, table: Table) -> tuple[Table, np.ndarray | slice]:
    """A line for each code, and the line of `table` that it came from."""
    parts = {"code": series.code, "its unit": series.unit, "its word": series.word}
    wanted = {name: part for name, part in parts.items() if part is not None}
    frame = table.frame.with_columns(**wanted).select(*wanted, *filter(None, [series.value]))
    if not frame["code"].dtype.is_nested():
        return table.with_frame(frame), slice(None)
    frame = frame.with_row_index("line").explode("code", empty_as_null=True)
    lines = frame["line"].to_numpy()
    return table.take(lines).with_frame(frame), lines
