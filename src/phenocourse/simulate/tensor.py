"""Irregular tensors that follow PARAFAC2 exactly, before noise."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy.sparse as sp

from phenocourse.cohort import Cohort

_OVERLAP = 0.3


@dataclass(frozen=True)
class PlantedTensor:
    """`factors` is the true (U, S, V), laid out as `Parafac2.factors` gives them."""

    cohort: Cohort
    factors: tuple[list[np.ndarray], np.ndarray, np.ndarray]

    @property
    def clean(self) -> list[np.ndarray]:
        """The slices without noise, gaps or gross errors."""
        U, S, V = self.factors
        return [u * s @ V.T for u, s in zip(U, S, strict=True)]


def tensor(
    records: int = 200,
    features: int = 30,
    rank: int = 4,
    rows: tuple[int, int] = (20, 60),
    kind: Literal["signed", "non-negative", "counts"] = "signed",
    noise: float = 0.1,
    missing: float = 0.0,
    corrupted: float = 0.0,
    density: float = 0.05,
    random_state: int | None = 0,
) -> PlantedTensor:
    """`noise` is relative to the signal; the share `corrupted` is off by 10 to 30 times the signal.

    Counts are sparse Poisson draws with a mean of `density`, and take no other noise or gaps.
    """
    rng = np.random.default_rng(random_state)
    lengths = rng.integers(rows[0], rows[1] + 1, records)
    S = rng.uniform(0.2, 2, (records, rank))
    H = np.eye(rank) + _OVERLAP * rng.random((rank, rank)) * (4 / rank) ** 0.5
    if kind == "signed":
        V = rng.normal(size=(features, rank))
        bases = [np.linalg.qr(rng.normal(size=(max(n, rank), rank)))[0] for n in lengths]
    else:
        home = np.arange(features)[:, None] % rank == np.arange(rank)
        V = (home | (rng.random(home.shape) < 1 / rank)) * rng.gamma(2, 1, home.shape)
        # Non-negative columns are orthogonal only if they share no row.
        homes = [rng.permutation(max(n, rank))[:, None] % rank == np.arange(rank) for n in lengths]
        bases = [each * rng.uniform(0.2, 1, each.shape) for each in homes]
        bases = [basis / np.linalg.norm(basis, axis=0) for basis in bases]
    H, V = H / np.linalg.norm(H, axis=0), V / np.linalg.norm(V, axis=0)
    U = [basis[:n] @ H for basis, n in zip(bases, lengths, strict=True)]
    activity = np.concatenate([u * s for u, s in zip(U, S, strict=True)])
    cuts = np.cumsum(lengths)[:-1]
    if kind == "counts":
        scale = density * features / (activity @ V.sum(0)).mean()
        slices = [sp.csr_array(rng.poisson(scale * z @ V.T)) for z in np.split(activity, cuts)]
        return PlantedTensor(Cohort.from_arrays(slices), (U, S * scale, V))
    values = activity @ V.T
    signal = np.sqrt((values**2).mean())
    values += rng.normal(0, noise * signal, values.shape)
    is_wrong = rng.random(values.shape) < corrupted
    values[is_wrong] += signal * rng.uniform(10, 30, is_wrong.sum())
    values[rng.random(values.shape) < missing] = np.nan
    return PlantedTensor(Cohort.from_arrays(np.split(values, cuts)), (U, S, V))
