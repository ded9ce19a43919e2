"""Random ragged cohorts: every estimator gives finite, consistent results, or an InputError."""

import json

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from helpers import assert_close, cells, seeds

import phenocourse as pc

pytestmark = pytest.mark.filterwarnings("ignore::phenocourse.ConvergenceWarning")

# How to make one, what it says of each record, and how many seeds it gets. A compile takes seconds.
ESTIMATORS = {
    "multipar": (lambda n: pc.MultiPar(n, max_epochs=2, refit=False), "transform", 2),
    "parafac2": (lambda n: pc.Parafac2(n, max_iterations=20), "transform", 10),
    "clinical": (lambda n: pc.Parafac2(n, preset="clinical", max_iterations=20), "transform", 5),
    "hmm": (lambda n: pc.HiddenMarkov(n, starts=1, max_iterations=8), "log_likelihood", 10),
    "linear": (lambda n: pc.LinearStateSpace(n, max_iterations=8), "log_likelihood", 10),
    "deep": (lambda n: pc.DeepMarkov(n, max_epochs=1, samples=4), "log_likelihood", 1),
    "sustain": (
        lambda n: pc.Sustain(
            n, controls="side=0", maxima=3, directions=1, starts=2, max_iterations=20
        ),
        "predict",
        10,
    ),
    "pseudotime": (lambda n: pc.Pseudotime(ends=n, refits=2), "predict", 10),
    "lasso": (lambda n: pc.FusedSparseGroupLasso(["score", "later"][:n], halves=4), "predict", 10),
}


def ragged(seed):
    """Any mix of empty, short and long records; of constant, blank, binary, tiny and wild
    columns.
    """
    rng = np.random.default_rng(seed)
    records, width = rng.choice([3, 12, 50, 90], p=[0.1, 0.1, 0.4, 0.4]), rng.integers(1, 8)
    lengths = rng.choice([0, 1, 2, 5, 30], records, p=rng.dirichlet([0.3, 1, 1, 2, 0.5]))
    level = rng.gamma(2, 1, records).repeat(lengths)[:, None]
    values = level * rng.normal(size=width) + rng.normal(size=(len(level), width))
    for column in values.T:
        column[:] = [
            column,
            column * 10.0 ** rng.integers(-9, 10),
            np.exp(column),
            column > 0,
            column.round(),
            0 * column + 7,
            np.where(rng.random(len(column)) < 0.02, 1e7, column),
            column + np.nan,
        ][rng.choice(8, p=[0.3] + [0.1] * 7)]
    is_sparse = rng.random() < 0.15
    values[rng.random(values.shape) < rng.choice([0, 0.3, 0.9], p=[0.4, 0.5, 0.1])] = np.nan
    slices = np.split(
        rng.poisson(level + np.zeros(width)) if is_sparse else values, np.cumsum(lengths)[:-1]
    )
    if rng.random() < 0.2:
        slices[1] = slices[0]
    gap = rng.choice([0, 1e-3, 1, 1e4])

    def blanked(own):
        return np.where(rng.random(records) < 0.1, np.nan, own)

    return pc.Cohort.from_arrays(
        list(map(sp.csr_array, slices)) if is_sparse else slices,
        times=[np.cumsum(gap * rng.uniform(0.1, 1, len(own)) + (gap == 0)) for own in slices],
        outcomes={
            "event": blanked(rng.random(records) < 0.4),
            "score": blanked(rng.normal(size=records)),
            "later": blanked(rng.normal(50, 9, records)),
        },
        covariates={"age": blanked(rng.normal(60, 9, records))},
        groups={"side": np.arange(records) % 3},
        ids=[f"r{k}" for k in range(records)],
    )


@pytest.mark.parametrize(
    ("name", "seed"), [(name, seed) for name, own in ESTIMATORS.items() for seed in seeds(own[2])]
)
def test_a_fit_is_finite_and_consistent_or_refused(name, seed, tmp_path):
    make, method, _ = ESTIMATORS[name]
    cohort = ragged(seed)

    def results(model, of, **options):
        found = getattr(model, method)(of, **options)
        # A record with nothing measured has no place on a path.
        if isinstance(found, pl.DataFrame):
            found = found.drop("id", "no_measurement", strict=False).fill_null(0).to_numpy()
        return found.astype(float)

    try:
        model = make(seed % 2 + 1).fit(cohort)
    except pc.InputError:
        return
    whole = results(model, cohort)
    assert len(whole) == len(cohort)
    assert np.isfinite(whole).all()
    model.save(tmp_path / "m.pcm")
    scale = np.abs(whole).max() + 1e-30
    part = results(pc.load(tmp_path / "m.pcm"), cohort[::-2], allow_shift=True)
    assert_close(part / scale, whole[::-2] / scale, 2e-2)
    json.dumps(pc.evaluate(model, cohort, replicates=100).to_dict(), allow_nan=False)


def test_most_of_the_random_cohorts_can_be_fitted():
    """Otherwise the test above would pass by refusing them all."""
    for name in ("parafac2", "hmm", "linear", "sustain", "pseudotime", "lasso"):
        refused = 0
        for seed in range(10):
            try:
                ESTIMATORS[name][0](1).fit(ragged(seed))
            except pc.InputError:
                refused += 1
        assert refused <= 5, name


@pytest.mark.parametrize("seed", seeds(8))
def test_every_way_of_writing_a_cohort_reads_back(seed, tmp_path):
    pytest.importorskip("h5py")
    cohort = ragged(seed)
    expected, long = cells(cohort), cohort.to_long().sample(fraction=1, shuffle=True, seed=seed)
    if not expected:
        return
    cohort.save(tmp_path / "c.pcc")
    long.write_csv(tmp_path / "long.csv", separator=",;\t"[seed % 3])
    long.write_parquet(tmp_path / "long.parquet")
    cohort.to_wide().write_csv(tmp_path / "wide.csv")
    pc.export(cohort, tmp_path / "c.h5ed")
    roles = {
        "id": "id",
        "time": "time",
        "feature": "feature",
        "value": "value",
        "numeric_dates": False,
    }
    measured = long["feature"].unique().to_list()
    for read in (
        lambda: pc.read(tmp_path / "c.pcc"),
        lambda: pc.read(tmp_path / "c.h5ed"),
        lambda: pc.read(tmp_path / "long.csv", **roles),
        lambda: pc.convert(tmp_path / "long.parquet", tmp_path / "converted.pcc", **roles),
        lambda: pc.read(
            tmp_path / "wide.csv", id="id", time="time", features=measured, numeric_dates=False
        ),
    ):
        found = [cell for cell in cells(read()) if cell[3] or not cohort.is_sparse]
        assert [cell[::2] for cell in found] == [cell[::2] for cell in expected]
        np.testing.assert_allclose(
            [cell[1::2] for cell in found], [cell[1::2] for cell in expected], 1e-6
        )
