"""Each baseline is about as good as the best plain fit of its kind, on the same split."""

import baseline_audit as audit
import numpy as np
import polars as pl
import pytest
from helpers import assert_close, seeds
from sklearn.linear_model import LassoCV

import phenocourse as pc
from phenocourse.core.tasks import Task
from phenocourse.evaluation.baselines import baseline_predictions
from phenocourse.evaluation.layout import LaidOut

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

# In R², AUROC or concordance. The best of several plain fits is chosen with the test labels.
TOLERANCE = 0.03
# A few extreme values among about 85 test people decide the R² of bilirubin.
SKEWED_TOLERANCES = {"pbcseq bilirubin": 0.05}
# Scores are averaged over this many splits. One split's R² is noisy where values are skewed.
SPLIT_COUNTS = {
    "paquid MMSE": 3,
    "pbc death by 4 years": 1,
    "pbcseq bilirubin": 6,
    "actg175 CD4": 1,
    "aids CD4": 1,
    "heart_valve survival": 1,
    "physionet2012 death": 1,
}


def average_over_splits(compute_scores, study, split_count):
    masks = (audit.draw_test_mask(study, seed) for seed in seeds(split_count))
    return pl.DataFrame([compute_scores(study, mask) for mask in masks]).mean().row(0, named=True)


@pytest.mark.parametrize("name", SPLIT_COUNTS)
def test_baselines_match_plain_fits_on_real_cohorts(real_data, name):
    study = audit.load_study(real_data, name)
    shortfalls = average_over_splits(audit.compute_shortfalls, study, SPLIT_COUNTS[name])
    assert max(shortfalls.values()) < SKEWED_TOLERANCES.get(name, TOLERANCE), shortfalls


@pytest.mark.parametrize("name", ["paquid MMSE", "pbcseq bilirubin", "actg175 CD4"])
def test_the_lasso_baselines_match_scikit_learn(real_data, name):
    study = audit.load_study(real_data, name)
    ours, plain = (
        average_over_splits(compute_scores, study, SPLIT_COUNTS[name])
        for compute_scores in (audit.score_lasso_baselines, audit.score_plain_regressions)
    )
    assert ours["separate lassos"] > plain["lasso"] - TOLERANCE
    assert ours["ridge"] > plain["ridge"] - TOLERANCE


def test_the_regression_finds_a_sparse_linear_effect_of_skewed_inputs():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 0.7, (1200, 80))
    y = x[:, :3].sum(1) + rng.normal(size=1200)
    cohort = pc.Cohort.from_arrays(list(x[:, None]), outcomes={"y": y})
    task = Task(cohort.schema.static_outcomes[0], False, 0)
    train, test = (LaidOut.of(lambda c=part: c.shards) for part in (cohort[:200], cohort[200:]))
    predicted = baseline_predictions(cohort.schema, [task], train, test, None, 0).predicted
    ours = 1 - np.mean((predicted["y"]["linear regression"].ravel() - y[200:]) ** 2) / y[200:].var()
    assert ours > LassoCV().fit(x[:200], y[:200]).score(x[200:], y[200:]) - TOLERANCE


def test_the_last_value_of_real_forecasts_equals_a_plain_shift(real_data):
    frame = pl.read_csv(real_data / "cohorts" / "aids.csv", infer_schema_length=None)
    cohort = pc.Cohort.from_wide(frame, "patient", "obstime", ["CD4"], time_unit="months")
    model = pc.HiddenMarkov(2, starts=1, tolerance=1e-2).fit(cohort)
    forecasts = pc.evaluate(model, cohort, ahead=1, replicates=100).table("forecasts")
    line = forecasts.filter(feature="CD4")
    visits = frame.with_columns(change=pl.col("CD4").diff().over("patient")).drop_nulls("change")
    assert_close(line["last_value_rmse"], np.sqrt((visits["change"] ** 2).mean()), 1e-4)
    assert_close(line["mean_ratio"], line["rmse"] / visits["CD4"].std(ddof=0), 1e-4)
