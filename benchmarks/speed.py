"""The whole fit beside TensorLy, and a warm epoch beside its matrix products."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
from common import RANK, labels, machine, physionet2012

import phenocourse as pc

REPEATS = 3
WARM_REPEATS = 15


def fit_multipar(cohort: pc.Cohort) -> None:
    pc.MultiPar(RANK).fit(cohort)


def fit_tensorly(cohort: pc.Cohort) -> None:
    """Min-max scaling, zeros for gaps, 100 iterations, then logistic regression on the weights."""
    from sklearn.linear_model import LogisticRegression
    from tensorly.decomposition import parafac2

    slices = cohort.to_arrays()
    low, high = (end(np.vstack(slices), axis=0) for end in (np.nanmin, np.nanmax))
    scaled = [np.nan_to_num((rows - low) / np.where(high > low, high - low, 1)) for rows in slices]
    # TensorLy needs at least as many rows as the rank.
    padded = [np.pad(rows, ((0, max(RANK - len(rows), 0)), (0, 0))) for rows in scaled]
    fitted, errors = parafac2(
        padded, RANK, n_iter_max=100, init="svd", tol=1e-30, random_state=0, return_errors=True
    )
    assert errors[-1] != errors[-2], "TensorLy stopped early"
    LogisticRegression(max_iter=1000).fit(fitted.factors[0], labels(cohort))


def seconds(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def whole_fits(cohort: pc.Cohort) -> None:
    """Each in a new process, in turn, from a cohort in memory: imports and compiles count."""
    times: dict[str, list[float]] = {"fit_multipar": [], "fit_tensorly": []}
    with tempfile.TemporaryDirectory() as folder:
        cohort.save(saved := Path(folder, "a.pcc"))
        for _ in range(REPEATS):
            for name, taken in times.items():
                taken.append(
                    float(subprocess.check_output([sys.executable, __file__, name, saved]))
                )
    ours, theirs = map(median, times.values())
    print(
        f"Whole fit: MultiPar {ours:.2f} s, TensorLy {theirs:.1f} s: {theirs / ours:.1f} times as "
        f"fast. All runs: {times}"
    )


def warm_epoch(cohort: pc.Cohort) -> None:
    from phenocourse.core.descent import Descent
    from phenocourse.core.preparation import Preparation
    from phenocourse.tensor.multipar.encoder_solver import EncoderSolver
    from phenocourse.tensor.multipar.fitting import set_up
    from phenocourse.tensor.multipar.problem import BOTH, sampled_rows

    settings, rng = pc.MultiPar(RANK), np.random.default_rng(0)
    preparation = Preparation.fit(cohort, 0, False, rng)
    problem, start = set_up(preparation, cohort, settings, rng)
    solver = EncoderSolver(problem, settings, start, rng, supervised=True)
    sides = problem.at_hand()
    batches = [batch for side in sides for batch in side.batches]

    # Padding does not count, and the reconstruction counts only on the rows that it samples.
    X = np.concatenate([batch.by_row(batch.inputs.rows) for batch in batches])
    sample = len(cohort) * len(sampled_rows(batches[0], 0))
    Z, residual, V = X @ start.V, X[:sample].copy(), start.V

    def encoder() -> object:
        return X @ V, X.T @ Z

    def reconstruction() -> object:
        return Z[:sample] @ V.T, residual @ V, residual.T @ Z[:sample]

    def epoch() -> object:
        return solver.epoch(Descent.start(start), np.ones(2), BOTH)

    times = []
    for _ in range(WARM_REPEATS + 1):
        times.append([])
        for job in (epoch, encoder, reconstruction):
            # The other library's idle threads spin for a while before they sleep.
            time.sleep(0.3)
            job()
            times[-1].append(seconds(job))
    ours, two, three = 1000 * np.median(times[1:], axis=0)
    print(
        f"Warm epoch: {ours:.1f} ms; its five large products in NumPy {two + three:.1f} ms: ratio "
        f"{ours / (two + three):.2f}"
    )
    print(f"  (the encoder's two products alone: {two:.1f} ms; ratio {ours / two:.2f})")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        opened = pc.read(sys.argv[2])
        print(seconds(lambda: globals()[sys.argv[1]](opened)))
    else:
        print(machine())
        set_a = physionet2012("a")
        warm_epoch(set_a)
        whole_fits(set_a)
