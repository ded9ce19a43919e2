"""The Medical Event Data Standard, versions 0.3 and 0.4."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from phenocourse.cohort.built import Built
from phenocourse.cohort.clock import SECONDS_IN
from phenocourse.errors import InputError, listing, suggestion
from phenocourse.files.archives import File, files_in
from phenocourse.files.disk import existing
from phenocourse.files.names import is_among
from phenocourse.files.table import Table
from phenocourse.files.tables import PARQUET_ENDINGS, TableSource, is_frame
from phenocourse.formats.database import read_database
from phenocourse.formats.folder import Folder
from phenocourse.formats.follow_up import (
    add_death_outcome,
    add_event_to_outcomes,
    infer_follow_up_end,
)
from phenocourse.formats.mapping import (
    Database,
    EventTable,
    Series,
    dates,
    dictionary,
    key,
    numbers,
    read_date_bounds,
    text,
    time_of,
)
from phenocourse.formats.meds_static import LABEL, with_static
from phenocourse.formats.plan import FIRST_YEAR
from phenocourse.formats.request import Request

BIRTH, DEATH = "MEDS_BIRTH", "MEDS_DEATH"
# Both are reserved as prefixes too, as in MEDS_DEATH//HOSPITAL.
_IS_BIRTH, _IS_DEATH = (
    pl.col("code").cast(pl.String).str.starts_with(prefix) for prefix in (BIRTH, DEATH)
)
# Our own exports list each subject's id, person and time zero in this file of `metadata`.
OWN_RECORDS = "phenocourse_records"
_VALUES = ["boolean_value", "integer_value", "float_value", "categorical_value"]
HELD_OUT = ["held_out", "test"]


def event_files(path: Path, files: Sequence[File]) -> list[File]:
    parquet = [file for file in files if file.kind in PARQUET_ENDINGS]
    inside = [file for file in parquet if "data" in map(str.lower, file.place.parts[:-1])]
    return parquet if path.name.lower() == "data" or path.suffix in PARQUET_ENDINGS else inside


def has_events(file: File) -> bool:
    source = TableSource(file)
    return (
        source.has("time")
        and source.has("code")
        and (source.has("subject_id") or source.has("patient_id"))
    )


def read(request: Request, folder: Folder) -> Built:
    request = add_event_to_outcomes(request)
    options = request.options
    options.refuse("unit all_stays tables", "is not for MEDS, whose records are subjects or labels")
    files = folder.files
    folder.tables = {n: own for n, own in folder.tables.items() if "metadata" in own[0].place.parts}
    folder.tables["data"] = event_files(request.path, files)
    if not folder.tables["data"]:
        raise InputError(f"{request.path} has no Parquet files in a folder 'data', as MEDS has.")
    folder.aliases = {"subject_id": "patient_id"}
    subjects, static = _subjects(folder)
    labels = _label_files(request.records)
    followed = subjects["last"]
    if not labels and is_among("death", options.outcomes or []):
        followed = infer_follow_up_end(subjects["last"], subjects["died"], folder.ledger)
    subjects = _as_exported(subjects.with_columns(followed=followed), folder)
    subjects, splits = _in_splits(subjects, folder, request)
    defaults: dict[str, Any] = {"count_codes": True}
    if options.origin not in (None, "first", "last"):
        raise InputError("For MEDS, origin is 'first' or 'last': which of a subject's events.")
    origin = "last" if labels else options.origin
    died = pl.col("died")
    if labels:
        outcomes = options.outcomes or [LABEL]
        records, categorical = _labelled(folder, subjects, labels, outcomes)
        defaults |= {"outcomes": outcomes, "categorical": categorical}
        request = replace(request, records=None)
    else:
        outcomes = ["death"]
        records = add_death_outcome(subjects).with_columns(
            origin=pl.coalesce("last" if origin == "last" else "start", "first", 0.0),
            # Nobody who died is at risk after their last event.
            at_risk=pl.when(died.is_not_null()).then("last")
            if origin == "last"
            else time_of("death"),
        )
        if (
            origin == "last"
            and "death" in (options.outcomes or [])
            and request.records is None
            and not request.expected.schema
        ):
            raise InputError("Nothing is known after a subject's last event. Drop origin.")
        if options.outcomes and origin != "last":
            defaults |= FIRST_YEAR
        tasks = [
            str(f.place)
            for f in files
            if f.kind in PARQUET_ENDINGS and {"labels", "tasks"} & set(f.place.parts)
        ]
        folder.ledger.names["label files, any of which can be given as records"] = tasks
    if origin == "last":
        defaults["prediction_time"] = 0
    age = ((pl.col("origin") - pl.col("born")) / SECONDS_IN["years"]).floor()
    records = records.with_columns(age=age, end=None).drop(
        "born", "died", "first", "last", "followed", "start", strict=False
    )
    if labels:
        if outcomes[0] != LABEL and outcomes[0] in records:
            raise InputError(f"The name {outcomes[0]!r} is taken. Call the outcome something else.")
        records = records.rename({LABEL: outcomes[0]})
    records, covariates = with_static(records, static, request, folder)
    codes = folder.table("codes", ["code"], ["description"])
    names = dictionary(codes, pl.col("code"), text("description").str.replace_all(r"\s+", " "))
    series = Series(
        pl.col("code"),
        lambda code: (names.get(code, code), code),
        "numeric_value",
        pl.col("unit"),
        pl.col("text_value"),
    )
    skip = {
        "that are static or a birth, taken for covariates": pl.col("time").is_null() | _IS_BIRTH
    }
    events = EventTable(
        "data",
        "subject_id",
        lambda table: _read_times(table).to_numpy(),
        ["time"],
        [series],
        skip=skip,
    )
    database = Database(
        records,
        [events],
        defaults | {"covariates": covariates},
        outcomes,
        censored=None if labels else "death",
    )
    built = read_database(database, folder, replace(request, options=replace(options, origin=None)))
    return replace(built, options=replace(built.options, origin=origin, split=splits))


def _read_times(table: Table) -> pl.Series:
    return read_date_bounds(table, "time")[1]


def _subjects(folder: Folder) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Each subject's birth, death, and first and last other events; and the static lines."""
    spans, static = [], []
    code, time = pl.col("code"), pl.col("time")
    for table in folder.batches(
        "data", ["subject_id", "time", "code"], ["numeric_value", "text_value"]
    ):
        # A line with a placeholder for its time is not static: it may come from any time.
        is_static = table.column("time").is_null()
        frame = table.frame.with_columns(code.cast(pl.String), time=_read_times(table))
        living = pl.when(~_IS_BIRTH & ~_IS_DEATH).then(time)
        spans.append(
            frame.group_by("subject_id", maintain_order=True)
            .agg(
                born=pl.when(_IS_BIRTH).then(time).min(),
                died=pl.when(_IS_DEATH).then(time).min(),
                first=living.min(),
                last=living.max(),
                undated=(_IS_DEATH & time.is_null()).any(),
            )
            .select(pl.exclude("subject_id"), owner=key("subject_id"))
        )
        lines = table.take(is_static.arg_true().to_numpy())
        static.append(
            lines.frame.select(
                code.cast(pl.String), owner=key("subject_id"), word=text("text_value")
            ).with_columns(value=numbers(lines, "numeric_value"))
        )
    if not spans:
        raise InputError(f"{folder.path} has no events. Check the export.")
    subjects = (
        pl.concat(spans)
        .group_by("owner", maintain_order=True)
        .agg(pl.col("born", "died", "first").min(), pl.col("last", "undated").max())
    )
    # A death with no date comes, for all that is known, at the last event.
    died = pl.coalesce("died", pl.when("undated").then("last"))
    subjects = subjects.with_columns(pl.col("first", "last").fill_null(died), died=died)
    return subjects.drop("undated").drop_nulls("owner"), pl.concat(static)


def _as_exported(subjects: pl.DataFrame, folder: Folder) -> pl.DataFrame:
    """With `id`, `person` and, if the export is our own, the `start` that times count from."""
    own = folder.table(OWN_RECORDS, ["subject_id"], ["id", "person", "origin"])
    known = own.frame.select("id", "person", owner=key("subject_id"), start=dates(own, "origin"))
    return subjects.join(known, "owner", "left", maintain_order="left").with_columns(
        id=pl.coalesce("id", "owner"), person=pl.coalesce("person", "owner")
    )


def _in_splits(
    subjects: pl.DataFrame, folder: Folder, request: Request
) -> tuple[pl.DataFrame, list[str] | None]:
    """Unless splits are named, a fit leaves the held-out subjects to its evaluation."""
    name = "subject_splits" if folder.has("subject_splits") else "patient_splits"
    splits = folder.table(name, ["subject_id", "split"]).frame.select(
        text("split"), owner=key("subject_id")
    )
    known, wanted = splits["split"].drop_nulls().unique().sort().to_list(), request.options.split
    folder.ledger.names["splits"] = known
    held_out = [split for split in known if split in HELD_OUT]
    if wanted is None and request.purpose and 0 < len(held_out) < len(known):
        wanted = (
            held_out if request.purpose == "evaluate" else [s for s in known if s not in held_out]
        )
    if wanted is None or wanted == ["all"]:
        return subjects, None
    for split in wanted:
        if split not in known:
            raise InputError(
                f"{folder.path} has no split {split!r}. {suggestion(split, [*known, 'all'])}"
            )
    chosen = subjects.join(
        splits.filter(pl.col("split").is_in(wanted)), "owner", "semi", maintain_order="left"
    )
    folder.ledger.note(
        f"subjects outside the splits {listing(wanted)}, excluded", len(subjects) - len(chosen)
    )
    return chosen, wanted


def _label_files(records: Any) -> list[Any]:
    """The files or frame of labels; none if `records` is an ordinary table."""
    if records is None:
        return []
    sources = (
        [records]
        if is_frame(records)
        else [f for f in files_in(existing(records)) if f.kind in (*PARQUET_ENDINGS, ".csv")]
    )
    headers = map(TableSource, sources[:1])
    is_labels = any(
        h.has("prediction_time") and (h.has("subject_id") or h.has("patient_id")) for h in headers
    )
    return sources if is_labels else []


def _labelled(
    folder: Folder, subjects: pl.DataFrame, sources: list[Any], outcomes: list[str]
) -> tuple[pl.DataFrame, list[str] | None]:
    """A record for each label, whose time zero is its prediction time; and if it is a category."""
    if len(outcomes) > 1:
        raise InputError("A file of MEDS labels holds one outcome. Give it one name.")
    tables = list(folder.batches("labels", ["subject_id", "prediction_time"], _VALUES, sources))
    if not tables:
        raise InputError("The label files are empty. Check records.")
    table = Table.joined(tables)
    given = [name for name in _VALUES if table.frame[name].count()]
    if len(given) > 1:
        raise InputError(f"{table.name} has labels in {listing(given)}. Keep one kind.")
    time = dates(table, "prediction_time")
    table.refuse("prediction_time", time.is_null(), "is no time. Fill it in or delete the row.")
    value = table.frame[(given or _VALUES)[0]].alias(LABEL)
    lines = table.frame.select(value, owner=key("subject_id"), origin=time)
    labels = lines.unique(maintain_order=True)
    folder.ledger.note("labels that repeat another, used once", len(lines) - len(labels))
    if labels.select("owner", "origin").is_duplicated().any():
        raise InputError(
            f"{table.name} has two labels for one subject and time. Give one task's files."
        )
    stamp = pl.from_epoch((pl.col("origin") * 1e6).round().cast(pl.Int64), "us").dt.to_string(
        "%Y-%m-%dT%H:%M:%S%.f"
    )
    id = pl.col("id") if labels["owner"].is_unique().all() else pl.col("id") + "@" + stamp
    records = labels.join(subjects, "owner", maintain_order="left")
    folder.ledger.note(
        "labels of subjects that were not read, left out", len(labels) - len(records)
    )
    if records.is_empty():
        raise InputError(f"{table.name} has no label for these subjects. Check records and split.")
    records = records.with_columns(id=id, at_risk="died")
    return records, outcomes if given == ["categorical_value"] else None
