"""Whether Markov chains agree, and what their draws are worth (Vehtari et al. 2021)."""

import numpy as np
from scipy.special import ndtri


def mixing(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split R-hat and bulk effective sample size, of chains by steps by quantities.

    Both are of rank-normalised draws. A quantity that never changes has 1, and all the draws.
    One with non-finite draws has an infinite R-hat, and a size of 1.
    """
    half = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :half], draws[:, -half:]])
    found = np.array([_of_one(halves[..., q]) for q in range(draws.shape[2])])
    return found[:, 0], found[:, 1]


def _of_one(chains: np.ndarray) -> tuple[float, float]:
    if not np.isfinite(chains).all():
        return np.inf, 1.0
    values, place, ties = np.unique(chains, return_inverse=True, return_counts=True)
    if len(values) == 1:
        return 1.0, chains.size
    ranks = np.cumsum(ties) - (ties - 1) / 2
    scores = ndtri((ranks - 3 / 8) / (chains.size + 1 / 4))[place].reshape(chains.shape)
    steps, means = chains.shape[1], scores.mean(1, keepdims=True)
    size = 1 << (2 * steps).bit_length()
    power = (np.abs(np.fft.rfft(scores - means, size)) ** 2).mean(0)
    covariances = np.fft.irfft(power, size)[:steps] / steps
    within = covariances[0] * steps / (steps - 1)
    whole = covariances[0] + means.var(ddof=1)
    correlations = np.r_[1, 1 - (within - covariances[1:]) / whole]
    # Geyer's rule: sums of pairs, while they are positive, made to fall.
    pairs = correlations[: steps // 2 * 2].reshape(-1, 2).sum(1)
    time = 2 * np.minimum.accumulate(pairs).clip(0).sum() - 1
    return float(np.sqrt(whole / max(within, 1e-6))), chains.size / max(
        time, 1 / np.log10(chains.size)
    )
