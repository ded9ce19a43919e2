"""The defaults beside their neighbours, by cross-validation inside training data only."""

import warnings
from typing import Any

import numpy as np
import polars as pl
from common import (
    RANK,
    data_file,
    is_hourly,
    labels,
    lightgbm_risks,
    peer_inputs,
    physionet2012,
    physionet2019,
    risks,
)
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score
from sklearn.model_selection import KFold

import phenocourse as pc

NEIGHBOURS: list[dict[str, Any]] = [
    {},
    {"parafac2": 1},
    {"ridge": 4},
    {"ridge": 25},
    {"anchor": 0.05},
    {"anchor": 1},
    {"sparsity": 0.015},
    {"dropout": 0.15},
    {"refit": False},
    {"static_head": "linear", "dynamic_head": "linear"},
]


def small_cohorts() -> dict[str, tuple[pc.Cohort, int, int]]:
    visits = pl.read_csv(data_file("cohorts/pbcseq.csv")).filter(
        pl.col("day") <= 730, pl.col("futime") > 730
    )
    liver = pc.Cohort.from_wide(
        visits.with_columns(died=pl.col("status") == 2),
        "id",
        "day",
        [
            "ascites",
            "hepato",
            "spiders",
            "edema",
            "bili",
            "chol",
            "albumin",
            "alk.phos",
            "ast",
            "platelet",
            "protime",
            "stage",
        ],
        covariates=["age", "sex"],
        outcomes=["died"],
    )
    hiv = pc.read(
        data_file("cohorts/actg175.csv"),
        id="pidnum",
        features=["cd40", "cd80", "karnof", "wtkg", "preanti", "symptom", "hemo", "drugs"],
        covariates=["age", "gender", "arms"],
        categorical=["arms"],
        outcomes=["cens"],
    )
    return {"pbcseq": (liver, 5, 5), "actg175": (hiv, 5, 5)}


def cross_validated(
    cohort: pc.Cohort, rank: int, folds: int, settings: dict[str, Any] | None
) -> str:
    """Log loss, AUROC and AUPRC of the pooled out-of-fold risks; no settings means LightGBM."""
    outcomes, predicted = [], []
    for fitted, held in KFold(folds, shuffle=True, random_state=0).split(np.arange(len(cohort))):
        train, test = cohort[fitted], cohort[held]
        outcomes.append(labels(test))
        if settings is None:
            predicted.append(
                lightgbm_risks(
                    peer_inputs(train), labels(train), peer_inputs(test), is_hourly(cohort)
                )
            )
        else:
            predicted.append(risks(pc.MultiPar(rank, **settings).fit(train), test))
    pair = np.concatenate(outcomes), np.concatenate(predicted)
    return (
        f"{log_loss(*pair):.4f} / {roc_auc_score(*pair):.3f} / {average_precision_score(*pair):.3f}"
    )


def main() -> None:
    warnings.simplefilter("ignore", pc.ConvergenceWarning)
    studies = {
        "2012 set a": (physionet2012("a"), RANK, 5),
        "2019 training part": (physionet2019()[0], RANK, 3),
        **small_cohorts(),
    }
    print("| log loss / AUROC / AUPRC |", " | ".join(studies), "|")
    for settings in [*NEIGHBOURS, None]:
        name = (
            "LightGBM"
            if settings is None
            else ", ".join(f"`{k}={v!r}`" for k, v in settings.items()) or "defaults"
        )
        print(
            f"| {name} |",
            " | ".join(cross_validated(*study, settings) for study in studies.values()),
            "|",
            flush=True,
        )


if __name__ == "__main__":
    main()
