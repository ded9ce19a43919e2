"""`read`: recognise a format from its path, and hand it to its module."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from phenocourse.cohort import Cohort, from_tables
from phenocourse.cohort.built import Built, Expected
from phenocourse.cohort.design import END_OF_RECORD
from phenocourse.cohort.scratch import IN_MEMORY, Store
from phenocourse.errors import InputError, listing, suggestion, within_memory
from phenocourse.files.archives import File, files_in, is_collection
from phenocourse.files.bundle import is_bundle
from phenocourse.files.disk import existing, get_paths
from phenocourse.files.parquet import PartFiles
from phenocourse.files.tables import PARQUET_ENDINGS, TABLE_ENDINGS, TableSource, is_frame
from phenocourse.formats import (
    ehrdata,
    eicu,
    meds,
    mimic,
    mimic_extract,
    omop,
    physionet2012,
    physionet2019,
)
from phenocourse.formats.folder import Folder, tables_among
from phenocourse.formats.request import Request
from phenocourse.reading_options import ReadOptions

_PHYSIONET = {"physionet2012": physionet2012, "physionet2019": physionet2019}
_DATABASES = {"mimic": mimic, "omop": omop, "eicu": eicu}
_ALIASES = {
    "mimic3": "mimic",
    "mimic4": "mimic",
    "anndata": "ehrdata",
    "excel": "table",
    "csv": "table",
}


def _read_table(request: Request) -> Built:
    return from_tables.build(
        lone_table(request.path),
        request.records,
        request.options,
        request.expected,
        store=request.store,
    )


def _in_folder(read: Callable[[Request, Folder], Built]) -> Callable[[Request], Built]:
    return lambda r: read(r, Folder(r.path, r.options, r.store.is_on_disk))


_READERS: dict[str, Callable[[Request], Built]] = {
    "table": _read_table,
    "meds": _in_folder(meds.read),
    "mimic-extract": mimic_extract.read,
    "ehrdata": ehrdata.read,
    **{name: _in_folder(module.read) for name, module in _DATABASES.items()},
    **{name: module.read for name, module in _PHYSIONET.items()},
}
FORMATS = (*_READERS, "cohort")


@within_memory()
def read(
    path: Any,
    format: str | None = None,
    *,
    records: Any = None,
    like: Any = None,
    purpose: str | None = None,
    **options: Any,
) -> Cohort:
    """Read a file or folder in any supported format, or a Polars or pandas frame.

    For a plain table, `options` are those of `Cohort.from_long` (with `feature=`) or
    `Cohort.from_wide`. With `like=model`, the data is read as the model's training data was.
    `purpose` ('fit' or 'evaluate') chooses among a format's own splits, if it has any.
    Data that does not fit in memory needs `convert`.
    """
    cohort = read_into(IN_MEMORY, path, format, records, like, purpose, options)
    return replace(cohort, input_paths=get_paths([path, records]))


def read_into(
    store: Store,
    path: Any,
    format: str | None,
    records: Any,
    like: Any,
    purpose: str | None,
    options: dict[str, Any],
) -> Cohort:
    """The cohort's features last only as long as the `store`."""
    found = path if is_frame(path) else existing(path)
    given = ReadOptions.of(options)
    # A table that a model read by its columns is a table still, whatever those are called.
    was_table = getattr(like, "reading_", {}).get("format") == "table"
    if format is None and was_table and not is_frame(found) and found.suffix in PARQUET_ENDINGS:
        format = "table"
    format = format_of(found, format, given)
    if format == "cohort":
        # The command line's --outcome also chooses among the outcomes that a cohort has.
        is_retrospective = given.prediction_time == END_OF_RECORD
        allowed = {"outcomes", "prediction_time"} if is_retrospective else {"outcomes"}
        if records is not None or set(given.given()) - allowed:
            raise InputError(
                f"{found} is a saved cohort, whose roles are fixed. Drop the reading options."
            )
        cohort = Cohort.open(found).with_outcomes(given.outcomes)
        return cohort.as_retrospective() if is_retrospective else cohort
    expected = Expected()
    if like is not None:
        if not hasattr(like, "reading_"):
            raise InputError(
                "like must be a fitted model. Open a model file with phenocourse.load."
            )
        date_mark = like.reading_.get("date_mark") if given.day_first is None else None
        given, optional = _like(like.reading_, format, given)
        expected = Expected(optional, getattr(like, "schema_", None), date_mark)
        if "split" not in like.reading_.get("options", {}):
            purpose = None
    return Cohort.from_built(
        _READERS[format](Request(found, records, given, expected, purpose, store)), format
    )


def format_of(path: Any, format: str | None, options: ReadOptions) -> str:
    """The format that is named, or else the one that the path shows."""
    if is_frame(path):
        return "table"
    if format is None:
        return _recognise(path, options)
    name = format.lower().replace("_", "-")
    if (name := _ALIASES.get(name, name)) not in FORMATS:
        raise InputError(f"There is no format {format!r}. {suggestion(format, FORMATS)}")
    return name


def lone_table(path: Any) -> Any:
    """The path or frame itself, or the one table in a folder or an archive, whole or in parts."""
    if is_frame(path) or not is_collection(path):
        return path
    files = [file for file in files_in(path) if file.kind in TABLE_ENDINGS]
    are_parts = len(files) > 1 and all(file.kind in PARQUET_ENDINGS for file in files)
    if are_parts and len({frozenset(TableSource(file).columns) for file in files}) == 1:
        return PartFiles(str(path), files)
    if len(files) != 1:
        raise InputError(
            f"{path} holds no database or PhysioNet records that can be recognised; its tables are "
            f"{listing((file.place for file in files), 6)}. MIMIC needs 'patients' and "
            "'admissions', eICU 'patient', OMOP 'person', and MEDS a folder 'data'. For a plain "
            "table, give the path of the file itself, or a folder of Parquet files that all have "
            "the same columns."
        )
    return files[0]


def _like(
    reading: dict[str, Any], format: str, given: ReadOptions
) -> tuple[ReadOptions, list[str]]:
    """A model's reading options under the user's, and the names that new data may lack."""
    remembered = {
        name: value for name, value in reading.get("options", {}).items() if name != "split"
    }
    if reading.get("format") != format:
        remembered = {
            name: remembered[name] for name in ("outcomes", "dynamic") if name in remembered
        }
    elif given.feature and not remembered.get("feature"):
        remembered.pop("features", None)
    if given.outcomes == []:
        remembered.pop("event", None)
    if given.event not in (None, remembered.get("event")):
        remembered.pop("censor_code", None)
    single = ("person", "entry", "follow_up", "event", "value_unit")
    optional = [remembered[role] for role in single if isinstance(remembered.get(role), str)]
    for role in ("features", "treatments", "outcomes", "groups", "dynamic", "categorical"):
        if isinstance(remembered.get(role), list) and getattr(given, role) is None:
            optional += remembered[role]
    return ReadOptions.of(remembered | given.given()), optional


def _recognise(path: Path, options: ReadOptions) -> str:
    ending = path.suffix.lower()
    if path.is_file() and (ending == ".pcc" or is_bundle(path)):
        return "cohort"
    if ending in (".h5ed", ".h5ad"):
        return "ehrdata"
    if ending in (".h5", ".hdf5", ".hdf"):
        return "mimic-extract"
    files: list[File] = []
    for file in files_in(path):
        for name, challenge in _PHYSIONET.items():
            if challenge.is_record(file.place.name) and challenge.has_header(
                next(file.chunks(4096), b"")
            ):
                return name
        files.append(file)
    is_laid_out = options.id and (options.time or not is_collection(path))
    if not (ending in PARQUET_ENDINGS and is_laid_out) and any(
        map(meds.has_events, meds.event_files(path, files)[:1])
    ):
        return "meds"
    tables = tables_among(files) if is_collection(path) and not is_laid_out else {}
    return next(
        (name for name, module in _DATABASES.items() if module.is_database(tables)), "table"
    )
