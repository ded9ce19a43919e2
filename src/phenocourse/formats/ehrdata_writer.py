"""A cohort as an EHRData file, in the newer layout."""

import json
from io import BytesIO
from typing import Any

import numpy as np

from phenocourse.cohort import Cohort
from phenocourse.cohort.binning import MAX_CELLS
from phenocourse.cohort.event_codes import NO_CENSORING
from phenocourse.cohort.schema import RECORD_ROLES, ROLES, names
from phenocourse.cohort.shard import Shard, dense
from phenocourse.errors import InputError, extra
from phenocourse.formats.ehrdata import OWN, TENSOR


def encode_ehrdata(cohort: Cohort, shard: Shard) -> bytes:
    """The time axis has every time that any record has. Outcomes stay out of the tensor.

    The file is built in memory, since HDF5 crashes the process if a write to disk fails.
    """
    h5py, io, pandas = (extra(name, "ehrdata") for name in ("h5py", "anndata.io", "pandas"))
    schema = cohort.schema
    times, step = np.unique(shard.times, return_inverse=True)
    shape = len(shard), len(schema.features), max(len(times), 1)
    if np.prod(shape, dtype=float) > MAX_CELLS:
        raise InputError(
            f"The tensor would have {' by '.join(map(str, shape))} cells; the limit is "
            f"{MAX_CELLS:,}. Read the data with a wider step, or export it as MEDS."
        )

    def padded(values: np.ndarray) -> np.ndarray:
        tensor = np.full((shape[0], values.shape[1], shape[2]), np.nan)
        tensor[shard.record_of_row, :, step] = values
        return tensor

    def frame(columns: dict[str, Any], index: list[str]) -> Any:
        if slashed := [name for name in columns if "/" in name]:
            raise InputError(f"HDF5 can't hold the '/' in the name {slashed[0]!r}. Rename it.")
        return pandas.DataFrame(columns, pandas.Index(index, dtype=object))

    obs: dict[str, Any] = {"person": pandas.Categorical(cohort.persons)}
    for role in RECORD_ROLES:
        for variable, values in zip(schema.of(role), shard.of(role).T, strict=True):
            codes = np.nan_to_num(values, nan=-1).astype(int) if variable.categories else None
            obs[variable.name] = (
                values
                if codes is None
                else pandas.Categorical.from_codes(
                    codes, pandas.Index(variable.categories, dtype=object)
                )
            )
    design = schema.design
    options: dict[str, Any] = {
        "person": "person",
        "step": schema.step,
        "time_unit": schema.time_unit,
    }
    if design.is_timed:
        # Those no longer at risk are already gone.
        obs |= {
            "prediction_time": shard.prediction_times,
            "at_risk_until": np.full(len(shard), np.nan),
        }
        options |= {
            "prediction_time": "prediction_time" if design.per_record else design.prediction_time
        }
        options |= {"follow_up": "at_risk_until", "gap": design.gap}
    for event in (variable.name for variable in schema.static_outcomes if variable.censored):
        # The horizon makes its labels from these again.
        obs |= {"at_risk_until": shard.prediction_times + shard.follow_up, event: shard.event_kinds}
        options |= {"event": event, "horizon": design.horizon, "censor_code": "0"}
        if schema.event and schema.event.is_single_event and 0 not in shard.event_kinds:
            # With nobody censored, a 0 stands for the competing event.
            obs[event] = np.where(shard.event_kinds > 1, 0, shard.event_kinds)
            options["censor_code"] = NO_CENSORING
    if not np.isnan(shard.entry_times).all():
        obs["entry_time"], options["entry"] = shard.entry_times, "entry_time"
    options |= {role: names(schema.of(role)) for role in ("covariates", "treatments", "groups")}
    options |= {
        "outcomes": names(schema.static_outcomes + schema.dynamic_outcomes),
        "dynamic": names(schema.dynamic_outcomes),
    }
    options["categorical"] = [v.name for role in ROLES for v in schema.of(role) if v.categories]
    options["missing_treatment"] = "carry" if schema.treatments else None
    by_row = schema.treatments + schema.dynamic_outcomes
    places = {v.name: v.name.replace("/", "_") for v in by_row}
    own = {
        "options": {name: value for name, value in options.items() if value not in (None, [])},
        "by_row": places,
        "schema": schema.state(),
        "categories": {v.name: v.categories for v in schema.features + by_row if v.categories},
    }
    others = padded(np.hstack([shard.treatments, shard.dynamic_outcomes]))
    elements = {
        "obs": frame(obs, cohort.ids),
        "var": frame(
            {"unit": pandas.Categorical([v.unit for v in schema.features])}, cohort.features
        ),
        "tem": frame({"time": times if len(times) else [0.0]}, list(map(str, range(shape[2])))),
        "obsm": {TENSOR: padded(dense(shard.features))}
        | {at: others[:, j] for j, at in enumerate(places.values())},
        "uns": {OWN: json.dumps(own)},
    }
    with h5py.File(content := BytesIO(), "w") as file:
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        file.attrs.update({"ehrdata-encoding-type": "ehrdata", "ehrdata-encoding-version": "0.2.0"})
        for name, element in elements.items():
            io.write_elem(
                file,
                name,
                element,
                dataset_kwargs={"compression": "gzip"} if name == "obsm" else {},
            )
    return content.getvalue()
