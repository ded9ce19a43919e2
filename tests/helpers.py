import gzip
import os
import re
from dataclasses import replace

import numpy as np
import pytest


def seeds(count):
    """PHENOCOURSE_STRESS=20 tries twenty times as many."""
    return range(count * int(os.environ.get("PHENOCOURSE_STRESS", 1)))


def changed(cohort, **parts):
    """The cohort with some of its shard's arrays passed through functions."""
    (shard,) = cohort.shards
    new = {name: change(getattr(shard, name).copy()) for name, change in parts.items()}
    return replace(cohort, shards=(replace(shard, **new),))


def cells(cohort):
    return sorted(cohort.to_long().rows())


def numbers(frame):
    return frame.drop("id").to_numpy().astype(float)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def modelled(factors):
    U, S, V = factors
    return [u * s @ V.T for u, s in zip(U, S, strict=True)]


def fit_of(slices, models):
    X = np.vstack(slices)
    return 1 - np.nansum((X - np.vstack(models)) ** 2) / np.nansum(X**2)


def write_tables(folder, **tables):
    """Each table is CSV text with ' / ' between its lines; '_gz' ends the name of a packed one."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in tables.items():
        content = re.sub(r"\s+/\s+", "\n", text.strip()).encode()
        if name.endswith("_gz"):
            (folder / f"{name[:-3]}.csv.gz").write_bytes(gzip.compress(content))
        else:
            (folder / f"{name}.csv").write_bytes(content)
    return folder


def counted(cohort, words):
    """The total of the notes whose reasons have these words."""
    return sum(count for reason, count in cohort.notes.items() if words in reason)


VENTILATOR = """peak inspiratory pressure, plateau pressure, positive end-expiratory pressure,
    positive end-expiratory pressure set, tidal volume observed, tidal volume set,
    tidal volume spontaneous, respiratory rate set, fraction inspired oxygen,
    fraction inspired oxygen set"""


def write_mimic_extract(path, stays, grouped=True):
    """Invented stays in the real layout. Ventilation shifts the vitals; death, the last 4 hours."""
    pytest.importorskip("tables")
    import pandas as pd

    rng, ids = np.random.default_rng(0), ["subject_id", "hadm_id", "icustay_id"]
    hours, died = rng.uniform(12, 72, stays), rng.random(stays) < 0.3
    intime = pd.Timestamp("2150-01-01") + pd.to_timedelta(rng.integers(0, 9000, stays), "h")
    outtime = intime + pd.to_timedelta(hours, "h")
    keys = np.arange(stays)[:, None] + [1, 100_000, 200_000]
    patients = {
        "gender": pd.Categorical(rng.choice(["F", "M"], stays)),
        "age": np.where(rng.random(stays) < 0.05, 300, rng.uniform(18, 89, stays)),
        "intime": intime,
        "outtime": outtime,
        "deathtime": outtime.where(died),
        "los_icu": hours / 24,
        "dnr": 1.0 * died,
        "mort_icu": 1 * (died & (rng.random(stays) < 0.7)),
        "mort_hosp": 1 * died,
        "readmission_30": 1 * (~died & (rng.random(stays) < 0.2)),
    }
    stay = np.repeat(np.arange(stays), hours.astype(int) + 1)
    hour = np.concatenate([np.arange(int(n) + 1) for n in hours])
    rows = pd.MultiIndex.from_arrays([*keys[stay].T, hour], names=[*ids, "hours_in"])
    vent = hour < rng.uniform(-20, 40, stays)[stay]
    names = [
        "heart rate",
        "lactate",
        "oxygen saturation",
        "respiratory rate",
        *re.split(r",\s+", VENTILATOR),
    ]
    means = rng.normal(50, 5, (len(hour), len(names)))
    means[:, 1] += 40 * died[stay] * (hour > hours[stay] - 4)
    means[:, 2:4] += np.outer(vent, [8, -8])
    means[:, 1:][rng.random((len(hour), len(names) - 1)) < 0.3] = np.nan
    means[~vent, 4:] = np.nan
    parts = {"count": 1.0 * (means == means), "mean": means, "std": 0 * means}
    levels = ["LEVEL2"] if grouped else ["itemid", "label", "LEVEL1", "LEVEL2"]
    vitals = pd.DataFrame(
        {
            (str(200 + j), n, n, n, how)[-1 - len(levels) :]: part[:, j]
            for j, n in enumerate(names)
            for how, part in parts.items()
        },
        rows,
    ).rename_axis(columns=[*levels, "Aggregation Function"])
    pd.DataFrame(patients, pd.MultiIndex.from_arrays(keys.T, names=ids)).to_hdf(
        path, key="patients", format="table"
    )
    vitals.to_hdf(path, key="vitals_labs")
    if grouped:
        vitals.loc[:, vitals.columns.get_level_values(-1) == "mean"].to_hdf(
            path, key="vitals_labs_mean"
        )
    pd.DataFrame({"vent": 1 * vent, "vaso": rng.integers(0, 2, len(hour))}, rows).to_hdf(
        path, key="interventions"
    )
    return path


def compute_concordance(times, risks, events):
    """Return Harrell's concordance, counted over all pairs. Censoring follows a tied event."""
    is_tied = (times[:, None] == times) & ~events
    is_comparable = events[:, None] & ((times[:, None] < times) | is_tied)
    return (np.sign(risks[:, None] - risks)[is_comparable].mean() + 1) / 2


def estimate_incidence(times, kinds, kind, horizons):
    """Return statsmodels' Aalen-Johansen incidence of `kind` at each of `horizons`."""
    from statsmodels.duration.survfunc import CumIncidenceRight

    with np.errstate(invalid="ignore", divide="ignore"):
        curve = CumIncidenceRight(np.asarray(times, float), np.asarray(kinds, int))
    return np.append(0, curve.cinc[kind - 1])[np.searchsorted(curve.times, horizons, "right")]
