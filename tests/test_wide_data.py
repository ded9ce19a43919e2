"""MultiPar on more features than a covariance matrix could hold."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st

import phenocourse as pc
from phenocourse.core.preparation import Preparation
from phenocourse.tensor.eigenvectors import compute_leading_eigenpairs
from phenocourse.tensor.multipar import dealing, fitting, start


def make_cohort(feature_count, is_sparse):
    """Three planted phenotypes of different sizes, in 40 records of 4 rows."""
    rng = np.random.default_rng(0)
    owner = rng.choice(4, feature_count, p=[0.2, 0.1, 0.05, 0.65])
    rates = [rng.gamma(1, size=(4, 3)) @ np.eye(3, 4)[:, owner] + 0.05 for _ in range(40)]
    slices = [
        sp.csr_array(rng.poisson(rate)) if is_sparse else rng.normal(rate, 0.3) for rate in rates
    ]
    return pc.Cohort.from_arrays(slices)


def set_up(cohort):
    rng = np.random.default_rng(0)
    preparation = Preparation.fit(cohort, 0, False, rng, 0)
    return fitting.set_up(preparation, cohort, pc.MultiPar(3), rng)


@given(st.integers(1, 300), st.integers(1, 30), st.integers(1, 6))
def test_leading_eigenpairs_equal_a_dense_solver_s(size, matrix_rank, count):
    count = min(count, size)
    factor = np.random.default_rng(size).normal(size=(size, matrix_rank))
    factor *= 0.7 ** np.arange(matrix_rank)
    matrix = factor @ factor.T
    values, vectors = compute_leading_eigenpairs(matrix.__matmul__, size, count)
    expected = np.linalg.eigvalsh(matrix)[-count:]
    np.testing.assert_allclose(values, expected, atol=1e-6 * expected[-1])
    np.testing.assert_allclose(matrix @ vectors, vectors * values, atol=1e-3 * expected[-1])
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(count), atol=1e-8)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_start_is_the_same_without_the_covariance(is_sparse, monkeypatch):
    cohort = make_cohort(150, is_sparse)
    expected = set_up(cohort)[1].V
    monkeypatch.setattr(start, "_MAX_GRAM_COLUMNS", 0)
    np.testing.assert_allclose(set_up(cohort)[1].V, expected, atol=1e-3)


def test_memory_is_not_quadratic_in_the_columns(monkeypatch):
    cohort, column_count = make_cohort(2000, False), 6000
    monkeypatch.setattr(dealing, "_MAX_BATCH_CELLS", 5 * 4 * column_count)
    tracemalloc.start()
    try:
        problem, _ = set_up(cohort)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * column_count**2
    assert {bucket.size for bucket, _ in problem.dealt.plans[0][0].batches} == {5}
