"""EHRData and AnnData files in HDF5: a tensor of patients by variables by time, or a matrix."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from phenocourse.cohort import from_tables
from phenocourse.cohort.align import aligned
from phenocourse.cohort.binning import MAX_CELLS
from phenocourse.cohort.built import Built
from phenocourse.cohort.schema import Schema
from phenocourse.cohort.shard import dense
from phenocourse.cohort.sources import joined_records
from phenocourse.errors import InputError, extra, listing, suggestion
from phenocourse.files.table import Table
from phenocourse.files.tables import TableSource
from phenocourse.formats.request import Request
from phenocourse.reading_options import ReadOptions

TENSOR, _LAYER_PREFIX = "_ed_ondisk_X", "_ed_ondisk_layers_"
# In `uns`: the options that read one of our own exports back as it was.
OWN = "phenocourse"
_ID, _TIME = "obs name", "tem time"
_TIMES = ("time", "interval_end_offset", "time_value")


def read(request: Request) -> Built:
    h5py, io = extra("h5py", "ehrdata"), extra("anndata.io", "ehrdata")
    given = request.options
    try:
        with h5py.File(request.path, "r") as file:

            def element(name: str) -> Any:
                return _element(io, file[name], request.path) if name in file else None

            obs, var, tem = map(element, ("obs", "var", "tem"))
            if obs is None or var is None:
                raise InputError(f"{request.path} lacks 'obs' or 'var', so it is not AnnData.")
            values = _values(io, file[_place(file, given.layer, request.path)], request.path)
            own = json.loads(element(f"uns/{OWN}") or "{}")
            by_row = {name: element(f"obsm/{at}") for name, at in own.get("by_row", {}).items()}
    except (OSError, KeyError) as error:
        raise InputError(f"{request.path} is not a whole HDF5 file. Copy it again.") from error
    patients = TableSource(obs.rename_axis(_ID), [_ID], f"{request.path}, obs").whole()
    names, request = list(map(str, var.index)), replace(request, options=replace(given, layer=None))
    defaults = {"features": names} | own.get("options", {})
    if values.ndim == 2:
        # A line an observation, which may be one of a patient's visits.
        columns = pl.DataFrame(values, names, orient="row")
        table = patients.with_frame(patients.frame.drop(names, strict=False).hstack(columns))
        options, records = request.with_defaults({}, defaults | {"id": _ID}), request.records
    else:
        table = _lines(values, names, by_row, patients, tem, given, own.get("categories", {}))
        request = replace(request, options=replace(request.options, time=None))
        options = request.with_defaults({"id": _ID, "time": _TIME, "feature": None}, defaults)
        records = joined_records(patients, request.records, options)
    options = replace(options, features=names) if options.features == "all" else options
    built = from_tables.build(table, records, options, request.expected)
    schema = _as_exported(built.schema, Schema.from_state(own["schema"])) if own else built.schema
    return replace(
        built,
        schema=schema,
        shard=aligned(built.shard, schema, schema),
        options=replace(built.options, id=given.id, time=given.time, layer=given.layer),
    )


def _as_exported(schema: Schema, exported: Schema) -> Schema:
    """What the tensor itself does not say: counts, units, codes, and what the labels mean."""
    known = {variable.name: variable for variable in exported.features}
    features = tuple(v if v.categories else known.get(v.name, v) for v in schema.features)
    features = tuple(replace(v, code=known.get(v.name, v).code) for v in features)
    design = replace(
        schema.design,
        horizon=schema.design.horizon or exported.design.horizon,
        concurrent=exported.design.concurrent,
    )
    units = {variable.name: variable.unit for variable in exported.groups}
    groups = tuple(replace(v, unit=units.get(v.name, v.unit)) for v in schema.groups)
    return replace(schema, features=features, design=design, groups=groups)


def _element(io: Any, stored: Any, path: Path) -> Any:
    from anndata._io.specs.registry import IORegistryError

    try:
        return io.read_elem(stored)
    except IORegistryError as error:
        raise InputError(
            f"{path}: {stored.name} has the encoding {stored.attrs.get('encoding-type')} "
            f"{stored.attrs.get('encoding-version')}, or holds one, that the installed anndata "
            "can't read. Upgrade anndata."
        ) from error


def _place(file: Any, layer: str | None, path: Path) -> str:
    """Newer files keep tensors in `obsm`, and older ones in `X` or `layers`."""
    places = {"X": "X"} if "X" in file and _shape(file["X"]) else {}
    places |= {name: f"layers/{name}" for name in file.get("layers", ())}
    for name in file.get("obsm", ()):
        if name == TENSOR or name.startswith(_LAYER_PREFIX):
            places["X" if name == TENSOR else name.removeprefix(_LAYER_PREFIX)] = f"obsm/{name}"
    if layer is not None and layer not in places:
        raise InputError(f"{path} has no layer {layer!r}. {suggestion(layer, places)}")
    tensors = [name for name, place in places.items() if len(_shape(file[place])) == 3] or list(
        places
    )
    usual = [name for name in ("X", "tem_data") if name in tensors] or tensors
    if layer is None and (not usual or (len(usual) > 1 and usual is tensors)):
        raise InputError(
            f"{path} has the layers {listing(places)}. Choose one with layer (--layer)."
        )
    return places[layer or usual[0]]


def _shape(stored: Any) -> tuple[int, ...]:
    if "binsparse" in stored.attrs:
        description = json.loads(stored.attrs["binsparse"])
        return tuple(description.get("binsparse", description)["shape"])
    return tuple(stored.attrs.get("shape", getattr(stored, "shape", None) or ()))


def _values(io: Any, stored: Any, path: Path) -> np.ndarray:
    shape = _shape(stored)
    if np.prod(shape, dtype=float) > MAX_CELLS:
        raise InputError(
            f"{path} has {' by '.join(map(str, shape))} cells; the limit is {MAX_CELLS:,}. Save "
            "fewer variables or times."
        )
    if hasattr(stored, "keys") and "fill_value" in stored:
        values = np.full(shape, np.ravel(stored["fill_value"])[0], float)
        values[tuple(stored[f"indices_{axis}"][:] for axis in range(len(shape)))] = stored[
            "values"
        ][:]
        return values
    values = dense(_element(io, stored, path))
    return values.astype(str) if values.dtype.kind in "OS" else values


def _lines(
    values: np.ndarray,
    names: list[str],
    by_row: dict[str, np.ndarray],
    patients: Table,
    tem: Any,
    given: ReadOptions,
    categories: dict[str, list[str]],
) -> Table:
    """A wide table of the times at which a patient has anything."""
    is_given = ~np.isnan(values) if values.dtype.kind == "f" else np.ones(values.shape, bool)
    is_row = np.any([is_given.any(1), *(~np.isnan(own) for own in by_row.values())], axis=0)
    # A patient with no measurement is still a record.
    is_row[~is_row.any(1), 0] = True
    patient, step = np.nonzero(is_row)
    times = _times(tem, values.shape[2], given)
    frame = pl.DataFrame(values[patient, :, step], names, orient="row").with_columns(
        *(pl.Series(name, own[patient, step]) for name, own in by_row.items()),
        patients.frame[_ID].gather(patient),
        times.gather(step).alias(_TIME),
    )
    labelled = (
        pl.Series(name, own).gather(frame[name].fill_nan(None).cast(int))
        for name, own in categories.items()
    )
    return Table(frame.with_columns(labelled), patients.name.removesuffix(", obs"))


def _times(tem: Any, length: int, given: ReadOptions) -> pl.Series:
    """An interval is stamped with its end. With no times in `tem`, they are 0, 1, 2 and so on."""
    import pandas

    columns = [] if tem is None else list(tem.columns)
    if given.time and given.time not in columns:
        raise InputError(f"tem has no column {given.time!r}. {suggestion(given.time, columns)}")
    name = given.time or next((name for name in _TIMES if name in columns), None)
    if name is None:
        steps = pl.Series([] if tem is None else list(map(str, tem.index)), dtype=pl.String).cast(
            float, strict=False
        )
        return steps if steps.count() == length else pl.int_range(length, eager=True)
    times = tem[name]
    if name.endswith("_offset") and not pandas.api.types.is_numeric_dtype(times):
        times = pandas.to_timedelta(times.astype(str))
    return pl.Series(times.reset_index(drop=True))
