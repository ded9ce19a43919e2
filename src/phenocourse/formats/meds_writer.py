"""A cohort as a MEDS 0.4 folder."""

import json
from datetime import datetime
from io import BytesIO
from pathlib import Path

import numpy as np
import polars as pl

import phenocourse
from phenocourse.cohort import Cohort
from phenocourse.cohort.binning import kinds_of
from phenocourse.cohort.clock import SECONDS_IN
from phenocourse.cohort.schema import Variable, names
from phenocourse.cohort.shard import Matrix, Shard, given_cells, per_record
from phenocourse.files.disk import write_and_sync
from phenocourse.formats.meds import OWN_RECORDS

# A cohort has no calendar, and MEDS needs one.
_TIME_ZERO = datetime(2000, 1, 1)


def write_meds(cohort: Cohort, shard: Shard, folder: Path) -> None:
    schema, ids = cohort.schema, pl.Series("id", cohort.ids)
    subjects = ids.cast(pl.Int64, strict=False)
    if not subjects.cast(pl.String).equals(ids):
        subjects = pl.int_range(len(ids), eager=True)
    subjects = subjects.alias("subject_id")

    def stamped(times: np.ndarray) -> pl.Series:
        microseconds = pl.Series(times * SECONDS_IN[schema.time_unit or "days"] * 1e6).round()
        return (microseconds.cast(pl.Int64).cast(pl.Duration("us")) + _TIME_ZERO).alias("time")

    def events(variables: tuple[Variable, ...], values: Matrix, keys: pl.DataFrame) -> pl.DataFrame:
        line, column, value = given_cells(values, variables)
        counted = kinds_of(variables)[column] == "count"
        words = pl.Series([c for v in variables for c in v.categories], dtype=pl.String)
        sizes = np.array([len(v.categories) for v in variables], int)
        is_word = sizes[column] > 0
        word = pl.Series(
            np.where(is_word, (np.cumsum(sizes) - sizes)[column] + value, np.nan), nan_to_null=True
        )
        # A code is a line each time that it occurs, with no value.
        is_code = counted & ((value % 1 == 0) & (value > 0)).all(where=counted)
        frame = keys[line].with_columns(
            code=pl.Series(names(variables), dtype=pl.String).gather(column),
            numeric_value=pl.Series(
                np.where(is_word | is_code, np.nan, value), dtype=pl.Float32, nan_to_null=True
            ),
            text_value=words.gather(word.cast(pl.Int64)),
            unit=pl.Series([v.unit or None for v in variables], dtype=pl.String).gather(column),
        )
        return frame[np.repeat(np.arange(len(frame)), np.where(is_code, value, 1).astype(int))]

    rows = pl.DataFrame([subjects.gather(shard.record_of_row), stamped(shard.times)])
    static = subjects.to_frame().with_columns(time=pl.lit(None, pl.Datetime("us")))
    data = pl.concat(
        [
            events(schema.covariates, shard.covariates, static),
            events(schema.features, shard.features, rows),
            events(schema.treatments, shard.treatments, rows),
        ]
    ).sort("subject_id", "time", maintain_order=True)
    last = per_record(np.maximum, shard.times, shard.offsets, 0)
    predicted = static.with_columns(
        stamped(np.where(np.isinf(shard.prediction_times), last, shard.prediction_times))
    )
    files = {
        "data/0": data,
        "metadata/codes": data.select(pl.col("code").unique().sort()).with_columns(
            description="code", parent_codes=pl.lit([], pl.List(pl.String))
        ),
        f"metadata/{OWN_RECORDS}": pl.DataFrame([subjects, ids]).with_columns(
            person=pl.Series(cohort.persons), origin=_TIME_ZERO
        ),
    }
    if schema.groups:
        files["metadata/groups"] = cohort.groups.with_columns(subjects)
    if any(variable.censored for variable in schema.static_outcomes):
        files["metadata/follow_up"] = cohort.follow_up.with_columns(subjects)
    for role, keys in (("static_outcomes", predicted), ("dynamic_outcomes", rows)):
        for variable, labels in zip(schema.of(role), shard.of(role).T, strict=True):
            name = "".join(
                letter if letter.isalnum() or letter in "-_" else "_" for letter in variable.name
            )
            while f"labels/{name}".lower() in map(str.lower, files):
                name += "_"
            files[f"labels/{name}"] = (
                keys.rename({"time": "prediction_time"})
                .with_columns(_labels(variable, labels))
                .drop_nulls()
            )
    for name, frame in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        _write_parquet(frame, folder / f"{name}.parquet")
    about = {
        "etl_name": "phenocourse",
        "etl_version": phenocourse.__version__,
        "meds_version": "0.4.1",
    }
    write_and_sync(
        folder / "metadata" / "dataset.json",
        json.dumps(about | {"other_extension_columns": ["unit"]}).encode(),
    )


def _labels(variable: Variable, labels: np.ndarray) -> pl.Series:
    kinds = {
        "binary": ("boolean_value", pl.Boolean),
        "categorical": ("categorical_value", pl.String),
    }
    name, dtype = kinds.get(variable.kind, ("float_value", pl.Float32))
    return variable.labels(labels).cast(dtype).alias(name)


def _write_parquet(frame: pl.DataFrame, path: Path) -> None:
    """The standard has Arrow's short strings and lists, where Polars would write long ones."""
    import pyarrow as pa
    import pyarrow.parquet

    short = {
        pa.large_string(): pa.string(),
        pa.large_list(pa.large_string()): pa.list_(pa.string()),
    }
    table = frame.to_arrow()
    types = [
        (f.name, f.type if f.name == "text_value" else short.get(f.type, f.type))
        for f in table.schema
    ]
    pyarrow.parquet.write_table(table.cast(pa.schema(types)), content := BytesIO())
    write_and_sync(path, content.getvalue())
