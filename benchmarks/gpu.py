"""The checks of the GPU path: `python benchmarks/gpu.py`. It exits with 1 if any fails.

It needs the extras `cuda` and `benchmarks`. With `cpu` as its argument, it runs a miniature of
itself with no GPU, which shows only that the script works.
"""

import sys
import time
import warnings

import numpy as np

import phenocourse as pc

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "gpu"
SHARE = 1 if DEVICE == "gpu" else 100


def timed(job):
    start = time.perf_counter()
    result = job()
    return result, time.perf_counter() - start


def agreement():
    icu, codes = pc.simulate.icu(600).cohort, pc.simulate.planted(noise="poisson").cohort
    for model, cohort, result in (
        (pc.MultiPar(6, max_epochs=2), icu, "transform"),
        (pc.MultiPar(4, max_epochs=2), codes, "transform"),
        (pc.Parafac2(4), pc.simulate.tensor(missing=0.3).cohort, "transform"),
        (pc.Parafac2(4), codes, "transform"),
        (pc.DeepMarkov(4, max_epochs=1), pc.simulate.pkpd(200).cohort, "log_likelihood"),
    ):
        ours, theirs = (
            getattr(model.set_params(device=own).fit(cohort), result)(cohort)
            for own in (DEVICE, "cpu")
        )
        error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
        yield f"{model!r} differs from the CPU's by {error:.1e} (at most 1e-2)", error <= 1e-2


def multipar():
    drawn = pc.simulate.large(34_472 // SHARE, 104, (12, 240))
    cohort = pc.Cohort(drawn.schema, (drawn.stacked(),))
    model = pc.MultiPar(
        60, max_epochs=50 if SHARE == 1 else 2, patience=50, refit=False, device=DEVICE
    )
    _, seconds = timed(lambda: model.fit(cohort))
    yield f"MultiPar: {model.result_.epochs} epochs in {seconds:.1f} s (under 30)", seconds < 30


def parafac2():
    import tensorly
    import torch
    from tensorly.decomposition import parafac2 as peer

    cohort, rank = pc.simulate.tensor(5000 // SHARE, 100, 10).cohort, 10
    slices = cohort.to_arrays()

    def fit_of(models):
        return (
            1
            - np.square(np.vstack(slices) - np.vstack(models)).sum()
            / np.square(np.vstack(slices)).sum()
        )

    def ours():
        U, S, V = pc.Parafac2(rank, device=DEVICE).fit(cohort).factors(cohort)
        return [u * s @ V.T for u, s in zip(U, S, strict=True)]

    def theirs():
        tensorly.set_backend("pytorch")
        held = [
            torch.tensor(own, dtype=torch.float32, device="cuda" if DEVICE == "gpu" else "cpu")
            for own in slices
        ]
        _, (S, H, V), Q = peer(held, rank, init="svd", random_state=0)
        return [(q @ H * s @ V.T).cpu().numpy() for q, s in zip(Q, S, strict=True)]

    (one, seconds), (other, peers) = timed(ours), timed(theirs)
    words = (
        f"Parafac2: {peers / seconds:.1f}x TensorLy (10x), at FIT {fit_of(one):.4f} against "
        f"{fit_of(other):.4f}"
    )
    yield words, peers >= 10 * seconds and fit_of(one) >= fit_of(other) - 1e-3


def deep_markov():
    cohort = pc.simulate.pkpd(5000 // SHARE).cohort
    ours, theirs = (
        timed(lambda own=own: pc.DeepMarkov(max_epochs=5, device=own).fit(cohort))[1]
        for own in (DEVICE, "cpu")
    )
    yield f"DeepMarkov: {ours:.1f} s, and {theirs:.1f} s on the CPU (no slower)", ours <= theirs


if __name__ == "__main__":
    warnings.simplefilter("ignore", pc.ConvergenceWarning)
    failures = 0
    for check in (agreement, multipar, parafac2, deep_markov):
        for words, passed in check():
            print("ok    " if passed else "MISSED", words, flush=True)
            failures += not passed
    sys.exit(bool(failures))
