"""A plain table's columns, and a guess at their roles for the user to check."""

import csv
import io
import shlex
from dataclasses import asdict, dataclass, replace
from typing import Any

import polars as pl

from phenocourse.cohort import from_tables
from phenocourse.cohort.sources import habits_of
from phenocourse.errors import InputError, listing
from phenocourse.files.table import Table
from phenocourse.files.tables import TableSource
from phenocourse.formats.proposing.design import infer_design
from phenocourse.formats.proposing.inputs import infer_inputs
from phenocourse.formats.proposing.layout import TableLayout, infer_layouts
from phenocourse.formats.proposing.sample import Sample
from phenocourse.reading_options import ReadOptions

_SAMPLE_LINES = 100_000
_MAX_LAYOUT_TRIALS = 3
_OPTION_ORDER = [
    "id",
    "person",
    "time",
    "time_unit",
    "feature",
    "value",
    "value_unit",
    "features",
    "covariates",
    "outcomes",
    "origin",
    "entry",
    "follow_up",
    "event",
    "prediction_time",
]
# An option that a refusal asks for, with its usual value and a note on it.
_REMEDIES = {
    "censor_code": ("1", "The event is taken to be 1 where a record is censored. Check that."),
    "stray_text": ("blank", "Text among numbers is taken as not measured."),
}


@dataclass(frozen=True)
class Proposal:
    """`columns` describes the first `lines`; `options` and `command` would read the table.

    `notes` says what was left out or assumed. If no options read those lines, `command` is empty,
    and `notes` says why.
    """

    lines: int
    columns: list[dict[str, Any]]
    options: dict[str, Any]
    command: str
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def table(self) -> pl.DataFrame:
        """A line for each column."""
        return pl.DataFrame(self.columns, infer_schema_length=None)


def propose(data: Any, shown_as: str, given: ReadOptions) -> Proposal:
    source, sample = _load_sample(data, given, [])
    if layouts := infer_layouts(sample):
        # Rows of units and totals are recognised by their id.
        source, sample = _load_sample(data, given, [layouts[0].id])
    columns = [
        {
            "name": cells.name,
            "kind": sample.kinds[cells.name],
            "distinct": cells.drop_nulls().n_unique(),
            "missing": cells.null_count() / len(cells),
            "examples": ", ".join(
                cell[:24] for cell in cells.drop_nulls().unique(maintain_order=True)[:3]
            ),
        }
        for cells in sample.text
    ]
    failures = []
    for layout in infer_layouts(sample)[:_MAX_LAYOUT_TRIALS]:
        options, notes = _infer_options(sample, layout, given, source)
        try:
            options, assumptions = _read_sample(sample.table, options)
        except InputError as error:
            failures.append(f"The likeliest options, {_command(shown_as, options)}, fail: {error}")
        else:
            command = _command(shown_as, options)
            return Proposal(len(sample.table), columns, options, command, notes + assumptions)
    no_id = "No column identifies a record. Name one with id (--id), or add row numbers."
    return Proposal(len(sample.table), columns, {}, "", failures[:1] or [no_id])


def _load_sample(data: Any, given: ReadOptions, needed: list[str]) -> tuple[TableSource, Sample]:
    """Return the table and its first rows that are not empty. `needed` has its id, if known."""
    source = TableSource(
        data, needed, habits=habits_of(given), encoding=given.encoding, sheet=given.sheet
    )
    if (table := next(source.batches(), None)) is None:
        raise source.no_rows()
    frame = table.frame.head(_SAMPLE_LINES).select(~pl.selectors.nested() & ~pl.selectors.binary())
    table = table.with_frame(frame)
    text = pl.DataFrame([table.text(name) for name in table.columns])
    table = table.take(
        text.select(pl.any_horizontal(pl.all().is_not_null())).to_series().arg_true().to_numpy()
    )
    if not len(table):
        raise source.no_rows()
    return source, Sample.from_table(table, source.unnamed)


def _infer_options(
    sample: Sample, layout: TableLayout, given: ReadOptions, source: TableSource
) -> tuple[dict[str, Any], list[str]]:
    """Return the reading options and notes on them. The `given` options override the inferred."""

    def find_columns(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(find_columns, value))
        return source.find(value) if isinstance(value, str) and source.has(value) else value

    chosen = {name: find_columns(value) for name, value in given.given().items()}
    roles: dict[str, Any] = {
        name: source.find(chosen[name]) for name in ("time", "feature", "value") if name in chosen
    }
    layout = replace(layout, **roles)
    design = infer_design(sample, layout)
    if given.outcomes is not None or given.event:
        design |= {"outcomes": None, "event": None}
    design |= chosen
    inputs, revealing = infer_inputs(sample, layout, design)
    options = layout.columns | inputs | design
    ordered = {name: options.get(name) for name in _OPTION_ORDER} | options
    notes = (
        [f"Left out, as they could reveal an outcome: {listing(revealing)}."] if revealing else []
    )
    if layout.time and not layout.varying and sample.text[layout.time].has_nulls():
        notes.append(
            f"Only the rows with a {layout.time!r} are used, as no column gives the time of the "
            "others. To use them all, add a column of dates or numbers."
        )
    return {name: value for name, value in ordered.items() if value not in (None, [])}, notes


def _read_sample(table: Table, options: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return `options` with any remedies that reading `table` needs, and notes on those."""
    try:
        from_tables.build(table, None, ReadOptions.of(options | {"sheet": None, "encoding": None}))
    except InputError as error:
        for name, (value, note) in _REMEDIES.items():
            if name in str(error) and name not in options:
                options, notes = _read_sample(table, options | {name: value})
                return options, [note, *notes]
        raise
    return options, []


def _command(path: str, options: dict[str, Any]) -> str:
    words = ["phenocourse", "inspect", path]
    for name, value in options.items():
        flag = (ReadOptions.__dataclass_fields__[name].metadata["flag"] or name).replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            csv.writer(line := io.StringIO(), lineterminator="").writerow(value)
            words += [f"--{flag}", line.getvalue()]
        else:
            words += [f"--{flag}", str(value)]
    return shlex.join(words)
