"""One timed fit in this process: `python parafac2_peers.py TOOL CASE.pickle`. Prints JSON.

It imports nothing of the project's itself, so another Python can run it for the `parafac2` package.
"""

import json
import pickle
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

Slices = list[np.ndarray]
# A tool imports what it needs and returns the timed job, which returns each U S, and V.
Job = Callable[[], tuple[Slices, np.ndarray]]


def phenocourse(slices: Slices, rank: int, options: dict) -> Job:
    from phenocourse import Cohort, Parafac2

    def job() -> tuple[Slices, np.ndarray]:
        cohort = Cohort.from_arrays(slices)
        U, S, V = Parafac2(rank, **options).fit(cohort).factors(cohort)
        return [u * s for u, s in zip(U, S, strict=True)], V

    return job


def tensorly(slices: Slices, rank: int, options: dict, mask: Slices | None) -> Job:
    from tensorly.decomposition import parafac2

    def job() -> tuple[Slices, np.ndarray]:
        modes = [0, 2] if options.get("non_negative") else None
        _, (S, H, V), Q = parafac2(
            slices, rank, init="svd", nn_modes=modes, mask=mask, random_state=0
        )
        return [q @ H * s for q, s in zip(Q, S, strict=True)], V

    return job


def matcouply(slices: Slices, rank: int, options: dict, mask: Slices | None) -> Job:
    from matcouply.decomposition import parafac2_aoadmm

    def job() -> tuple[Slices, np.ndarray]:
        modes = {0: True, 2: True} if options.get("non_negative") else {0: True}
        modes = True if options.get("non_negative_trajectories") else modes
        _, (S, U, V) = parafac2_aoadmm(slices, rank, non_negative=modes, mask=mask, random_state=0)
        return [u * s for u, s in zip(U, S, strict=True)], V

    return job


def parafac2(slices: Slices, rank: int, options: dict) -> Job:
    import scipy.sparse as sp
    from anndata import AnnData
    from parafac2.parafac2 import parafac2_nd

    def job() -> tuple[Slices, np.ndarray]:
        record = np.repeat(np.arange(len(slices)), [rows.shape[0] for rows in slices])
        data = AnnData(sp.vstack(slices, format="csr"), {"condition_unique_idxs": record})
        (weights, (S, H, V), Q), _ = parafac2_nd(data, rank, random_state=0)
        return [q @ H * s * weights for q, s in zip(Q, S, strict=True)], V

    return job


def dense(rows: np.ndarray) -> np.ndarray:
    return rows if isinstance(rows, np.ndarray) else rows.toarray()


def main(tool: str, path: str) -> None:
    warnings.simplefilter("ignore")
    slices, rank, options = pickle.loads(Path(path).read_bytes())
    arguments = [slices, rank, options]
    if tool in ("tensorly", "matcouply"):
        # They take neither sparse slices nor NaN. Converting is not charged to them.
        full = [dense(rows) for rows in slices]
        has_gaps = any(np.isnan(rows).any() for rows in full)
        mask = [(rows == rows) * 1.0 for rows in full] if has_gaps else None
        arguments = [[np.nan_to_num(rows, copy=has_gaps) for rows in full], rank, options, mask]
    print("started", flush=True)
    began = time.perf_counter()
    job = globals()[tool](*arguments)
    imported = time.perf_counter()
    activity, V = job()
    ended = time.perf_counter()
    error, total = np.sum(
        [
            (np.nansum((x - z @ V.T) ** 2), np.nansum(x**2))
            for x, z in zip(map(dense, slices), activity, strict=True)
        ],
        axis=0,
    )
    print(
        json.dumps(
            {"imports": imported - began, "call": ended - imported, "fit": 1 - error / total}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
