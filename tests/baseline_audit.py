"""Real prediction studies, scored with our baselines and with plain fits from other libraries."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl
from helpers import compute_concordance
from sklearn import ensemble, linear_model, metrics
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from statsmodels.duration.hazard_regression import PHReg

import phenocourse as pc
from phenocourse.core.supervision import fitted_tasks
from phenocourse.evaluation.baselines import baseline_predictions
from phenocourse.evaluation.layout import LaidOut
from phenocourse.horizons.rivals import rival_fits

PBC_LABS = "bili albumin protime platelet ast alk.phos chol edema ascites hepato spiders"
PHYSIONET_FEATURES = "GCS HR BUN Urine Temp HCO3 Lactate WBC Na Glucose NISysABP PaO2 Creatinine"
# Columns: id, time, features, covariates, follow-up time and event.
COLUMNS = {
    "paquid": ("ID", "age", "MMSE BVRT IST HIER CESD", "CEP male age_init", "", ""),
    "pbc": ("id", None, f"{PBC_LABS} copper trig", "age sex", "time", "status"),
    "pbcseq": ("id", "day", PBC_LABS, "age sex trt", "futime", "status"),
    "actg175": (
        *("pidnum", None, "cd40 cd80 karnof wtkg preanti"),
        *("age hemo homo drugs race gender str2 symptom treat", "days", "cens"),
    ),
    "aids": ("patient", "obstime", "CD4", "drug gender prevOI AZT", "Time", "death"),
    "heart_valve": (
        *("num", "time", "grad lvmi ef"),
        *("age sex bsa lvh prenyha redo size con.cabg creat dm lv hs", "fuyrs", "status"),
    ),
}
# Cohort, landmark, kind of outcome, its column (None for the event) and horizon.
STUDIES = {
    "paquid MMSE": ("paquid", 0, "continuous", "MMSE", 4),
    "paquid CESD": ("paquid", 3, "continuous", "CESD", 3),
    "paquid dementia": ("paquid", 0, "binary", "dem", None),
    "pbc death by 4 years": ("pbc", 0, "binary", None, 1461),
    "pbc survival": ("pbc", 0, "survival", None, 1826),
    "pbcseq bilirubin": ("pbcseq", 0, "continuous", "bili", 730),
    "pbcseq survival": ("pbcseq", 730, "survival", None, 1826),
    "actg175 CD4": ("actg175", 0, "continuous", "cd420", None),
    "actg175 survival": ("actg175", 0, "survival", None, 730),
    "aids CD4": ("aids", 2, "continuous", "CD4", 4),
    "aids survival": ("aids", 2, "survival", None, 12),
    "heart_valve mass": ("heart_valve", 0, "continuous", "lvmi", 1.5),
    "heart_valve survival": ("heart_valve", 0, "survival", None, 5),
    "physionet2012 death": None,
}


@dataclass(frozen=True)
class Study:
    """`inputs` are what a user would give a plain model. The last columns are the covariates."""

    cohort: pc.Cohort
    kind: str
    inputs: np.ndarray
    covariate_count: int
    labels: np.ndarray
    times: np.ndarray | None = None
    horizon: float = 0.0


@cache
def load_study(data_directory, name):
    if STUDIES[name] is None:
        return load_physionet(data_directory)
    cohort_name, landmark, kind, column, horizon = STUDIES[name]
    id, time, features, covariates, follow_up, event = COLUMNS[cohort_name]
    features, covariates = features.split(), covariates.split()
    frame = pl.read_csv(data_directory / "cohorts" / f"{cohort_name}.csv", infer_schema_length=None)
    frame = frame.with_columns(
        pl.col(pl.String).rank("dense") - 1,
        elapsed=pl.col(time) - pl.col(time).min().over(id) if time else pl.lit(0.0),
    )
    history = frame.filter(pl.col("elapsed") <= landmark)
    records = history.group_by(id, maintain_order=True).agg(pl.all().drop_nulls().last())
    if column is None:
        records = records.with_columns(
            label=pl.col(event) == frame[event].max(), remaining=pl.col(follow_up) - landmark
        ).filter(pl.col("remaining") > 0)
        if kind == "binary":
            is_early = pl.col("remaining") <= horizon
            records = records.filter(pl.col("label") | ~is_early)
            records = records.with_columns(pl.col("label") & is_early)
    elif horizon is None:
        records = records.with_columns(label=column)
    else:
        distance = (pl.col("elapsed") - landmark - horizon).abs()
        nearest = frame.drop_nulls(column).filter(distance < horizon * 0.6).sort(distance, id)
        labels = nearest.unique(id, keep="first").select(id, label=column)
        records = records.join(labels, id, maintain_order="left")
    visits = history.partition_by(id, as_dict=True)
    visits = [visits[key,].unique("elapsed", maintain_order=True) for key in records[id]]
    labels = records["label"].cast(pl.Float64).to_numpy()
    times = records["remaining"].to_numpy() if kind == "survival" else None
    cohort = pc.Cohort.from_arrays(
        [visit[features].to_numpy().astype(float) for visit in visits],
        features,
        [visit["elapsed"].to_numpy() for visit in visits],
        outcomes={"y": labels},
        covariates={name: records[name].cast(pl.Float64).to_numpy() for name in covariates},
        prediction_time=landmark,
        **({} if times is None else {"follow_up": times + landmark, "event": "y"}),
    )
    assert len(cohort) == len(labels)
    inputs = records[features + covariates].to_numpy().astype(float)
    return Study(cohort, kind, inputs, len(covariates), labels, times, horizon)


def load_physionet(data_directory):
    """Return the first 1,500 stays of set a, with the usual summaries as the plain inputs."""
    directory = data_directory / "physionet2012"
    outcomes = pl.read_csv(directory / "Outcomes-a.txt").sort("RecordID").head(1500)
    features = PHYSIONET_FEATURES.split()
    rows = (
        pl.read_parquet(directory / "events-a.parquet")
        .filter(pl.col("RecordID") <= outcomes["RecordID"].max())
        .filter(pl.col("Parameter").cast(pl.String).is_in([*features, "Age"]))
        .with_columns(hour=pl.col("minute") // 60)
        .pivot("Parameter", index=["RecordID", "hour"], values="Value", aggregate_function="last")
        .sort("RecordID", "hour")
    )
    values = pl.col(features)
    summaries = {
        "first": values.drop_nulls().first(),
        "last": values.drop_nulls().last(),
        **{name: getattr(values, name)() for name in ("min", "max", "mean", "count")},
    }
    records = rows.group_by("RecordID", maintain_order=True).agg(
        *(summary.name.suffix(name) for name, summary in summaries.items()), pl.max("Age")
    )
    visits, labels = rows.partition_by("RecordID"), outcomes["In-hospital_death"].to_numpy()
    cohort = pc.Cohort.from_arrays(
        [visit[features].to_numpy().astype(float) for visit in visits],
        features,
        [visit["hour"].to_numpy() for visit in visits],
        outcomes={"y": labels},
        covariates={"age": records["Age"].to_numpy()},
        prediction_time=48,
    )
    return Study(cohort, "binary", records.drop("RecordID").to_numpy().astype(float), 1, labels)


def draw_test_mask(study, seed):
    return np.random.default_rng(seed).permutation(len(study.labels)) % 3 == 0


def compute_score(study, is_test, predictions):
    """Return R², AUROC or Harrell's concordance, by the kind of outcome."""
    labels = study.labels[is_test]
    if study.kind == "survival":
        return compute_concordance(study.times[is_test], predictions, labels == 1)
    score = metrics.r2_score if study.kind == "continuous" else metrics.roc_auc_score
    return score(labels, predictions)


def score_our_baselines(study, is_test, seed=0):
    train, test = study.cohort[~is_test], study.cohort[is_test]
    tasks = fitted_tasks(train, train.schema, study.horizon if study.kind == "survival" else 0)
    predictions = baseline_predictions(
        train.schema,
        tasks,
        LaidOut.of(lambda: train.shards),
        LaidOut.of(lambda: test.shards),
        np.array([study.horizon]),
        seed,
    ).predicted["y"]
    return {
        name: compute_score(study, is_test, values[:, 0, -1])
        for name, values in predictions.items()
    }


def score_plain_regressions(study, is_test, columns=slice(None)):
    """Return the scores of linear models on median-imputed, standardised `columns`."""
    scaler = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    train = scaler.fit_transform(study.inputs[~is_test][:, columns])
    test, labels = scaler.transform(study.inputs[is_test][:, columns]), study.labels[~is_test]
    if study.kind == "survival":
        cox = PHReg(study.times[~is_test], train, labels).fit(method="bfgs", maxiter=200)
        return {"Cox": compute_score(study, is_test, test @ cox.params)}
    models = {
        "least squares": linear_model.LinearRegression(),
        "ridge": linear_model.RidgeCV(np.geomspace(0.01, 1e4, 25)),
        "lasso": linear_model.LassoCV(alphas=30, max_iter=5000),
    }
    if study.kind == "binary":
        models = {
            "logistic": linear_model.LogisticRegression(max_iter=1000),
            "ridge": linear_model.LogisticRegressionCV(
                alphas=np.geomspace(0.1, 1e3, 9), scoring="neg_log_loss", max_iter=1000
            ),
        }
    return {
        name: score_model(study, is_test, model.fit(train, labels), test)
        for name, model in models.items()
    }


def score_plain_boosting(study, is_test):
    """Return the scores of scikit-learn's boosting: at its defaults, and with shallow trees."""
    learner = (
        ensemble.HistGradientBoostingRegressor
        if study.kind == "continuous"
        else ensemble.HistGradientBoostingClassifier
    )
    models = {
        "default": learner(),
        "shallow": learner(learning_rate=0.05, max_depth=3, min_samples_leaf=10),
    }
    train, labels = study.inputs[~is_test], study.labels[~is_test]
    return {
        name: score_model(study, is_test, model.fit(train, labels), study.inputs[is_test])
        for name, model in models.items()
    }


def score_model(study, is_test, model, inputs):
    is_value = study.kind == "continuous"
    predictions = model.predict(inputs) if is_value else model.predict_proba(inputs)[:, 1]
    return compute_score(study, is_test, predictions)


def score_lasso_baselines(study, is_test):
    """Return the scores of the fused lasso's own baselines."""
    train, test = study.cohort[~is_test], study.cohort[is_test]
    model = pc.FusedSparseGroupLasso(sparsity=1, fusion=0, grouping=0, halves=0).fit(train)
    inputs = np.vstack(list(model.standardise_inputs(test)))
    fits = rival_fits(model.examples(train), 5, np.random.default_rng(0))
    return {
        name: compute_score(study, is_test, inputs @ weights[0] + intercepts[0])
        for name, (weights, intercepts) in fits.items()
    }


def compute_shortfalls(study, is_test):
    """Return, for each of our baselines, the best plain fit's score less its own."""
    ours = score_our_baselines(study, is_test)
    regression = "linear regression" if study.kind == "continuous" else "logistic regression"
    plain = {
        regression: score_plain_regressions(study, is_test),
        "covariates alone": score_plain_regressions(
            study, is_test, slice(-study.covariate_count, None)
        ),
    }
    if study.kind == "survival":
        plain["Cox on last values"] = plain[regression]
    else:
        plain["gradient boosting"] = score_plain_boosting(study, is_test)
    return {name: max(scores.values()) - ours[name] for name, scores in plain.items()}
