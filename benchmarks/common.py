"""The real data, the peers, and the statistics that the benchmarks share."""

import os
import platform
import sys
from pathlib import Path

import numpy as np

import phenocourse as pc
from phenocourse.cohort.shard import carried_forward

DATA = Path(
    os.environ.get("PHENOCOURSE_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")
)
DEATH, SEPSIS = "In-hospital_death", "SepsisLabel"
RANK = 20


def data_file(name: str) -> Path:
    if not (DATA / name).exists():
        print(f"Skipped: {DATA / name} is absent. Set PHENOCOURSE_DATA to the folder of real data.")
        sys.exit(0)
    return DATA / name


def physionet2012(which: str) -> pc.Cohort:
    return pc.read(
        data_file(f"physionet2012/set-{which}.tar.gz"),
        records=data_file(f"physionet2012/Outcomes-{which}.txt"),
        outcomes=[DEATH],
    )


def physionet2019() -> tuple[pc.Cohort, pc.Cohort]:
    """Hospital A, with every fifth record unseen."""
    cohort = pc.read(
        data_file("physionet2019/hospital-A.parquet"),
        id="record",
        time="ICULOS",
        time_unit="hours",
        features="all",
        covariates=["Age", "Gender", "Unit1", "Unit2", "HospAdmTime"],
        outcomes=[SEPSIS],
    )
    unseen = np.arange(len(cohort)) % 5 == 4
    return cohort[~unseen], cohort[unseen]


def marker_cohorts() -> dict[str, pc.Cohort]:
    markers = ["bili", "albumin", "protime", "platelet", "ast", "alk.phos", "chol"]
    columns = {
        "pbcseq": ("id", "day", "days", markers, "trt", "futime", "status"),
        "aids": ("patient", "obstime", "months", ["CD4"], "drug", "Time", "death"),
        "prothro": ("id", "time", "years", ["pro"], "treat", "Time", "death"),
    }
    return {
        name: pc.read(
            data_file(f"cohorts/{name}.csv"),
            id=id,
            time=time,
            time_unit=unit,
            features=features,
            treatments=[arm],
            follow_up=end,
            event=event,
        )
        for name, (id, time, unit, features, arm, end, event) in columns.items()
    }


def is_hourly(cohort: pc.Cohort) -> bool:
    return bool(cohort.schema.dynamic_outcomes)


def labels(cohort: pc.Cohort) -> np.ndarray:
    return (cohort.dynamic_outcomes if is_hourly(cohort) else cohort.outcomes)[:, -1].to_numpy()


def risks(model: pc.MultiPar, cohort: pc.Cohort) -> np.ndarray:
    return (model.predict_over_time if is_hourly(cohort) else model.predict)(cohort)[
        :, -1
    ].to_numpy()


def peer_inputs(cohort: pc.Cohort) -> np.ndarray:
    """What people give LightGBM: summaries of a record, or of each row's past."""
    (shard,) = cohort.shards
    values, record = shard.features, shard.record_of_row
    carried = carried_forward(values, shard.offsets)
    if is_hourly(cohort):
        first, running = shard.offsets[record], np.cumsum(~np.isnan(values), axis=0)
        counts = running - running[first] + ~np.isnan(values[first])
        trends = carried - carried[np.maximum(np.arange(len(values)) - 6, first)]
        return np.column_stack([carried, counts, trends, shard.covariates[record], shard.times])
    summaries = []
    for rows, times in zip(shard.split_rows(values), shard.split_rows(shard.times), strict=True):
        seen, columns = np.ma.masked_invalid(rows), np.arange(rows.shape[1])
        ends = (
            seen[(~seen.mask).argmax(0), columns],
            seen[::-1][(~seen.mask[::-1]).argmax(0), columns],
        )
        parts = (
            *ends,
            seen.min(0),
            seen.max(0),
            seen.mean(0),
            seen.std(0),
            seen.count(0),
            seen[times > times[-1] - 24].mean(0),
        )
        summaries.append(np.ma.concatenate(parts).filled(np.nan))
    return np.column_stack([summaries, shard.covariates])


def lightgbm_risks(
    train: np.ndarray, outcomes: np.ndarray, test: np.ndarray, hourly: bool
) -> np.ndarray:
    """Its settings were checked on the training parts, and fixed before any test set was scored."""
    from lightgbm import LGBMClassifier

    own = (
        {"n_estimators": 300, "min_child_samples": 300, "reg_lambda": 100}
        if hourly
        else {"n_estimators": 400, "min_child_samples": 30}
    )
    peer = LGBMClassifier(
        learning_rate=0.02,
        num_leaves=15,
        subsample=0.8,
        subsample_freq=1,
        colsample_bytree=0.3,
        random_state=0,
        verbose=-1,
        **own,
    )
    return peer.fit(train, outcomes).booster_.predict(test)


def machine() -> str:
    cores = len(os.sched_getaffinity(0))
    return (
        f"{cores} core{'s' * (cores > 1)}, {platform.machine()}, Python {platform.python_version()}"
    )
