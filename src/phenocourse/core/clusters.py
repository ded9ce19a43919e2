"""Quick k-means, for where a mixture starts."""

import numpy as np

_ROUNDS, _TRIES = 6, 3


def clusters(values: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Greedy k-means++, with distances over what is measured."""
    is_known = (values == values) * 1.0
    values = np.nan_to_num(values)
    squares = np.square(values).sum(1)[:, None]

    def distances(centres: np.ndarray) -> np.ndarray:
        return (squares - 2 * values @ centres.T + is_known @ np.square(centres).T).clip(0)

    centres = values[rng.integers(len(values), size=1)]
    nearest = distances(centres)[:, 0]
    for _ in range(count - 1):
        tried = values[rng.choice(len(values), _TRIES, p=(nearest + 1e-9) / (nearest + 1e-9).sum())]
        after = np.minimum(distances(tried), nearest[:, None])
        best = after.sum(0).argmin()
        centres, nearest = np.vstack([centres, tried[best]]), after[:, best]
    for _ in range(_ROUNDS):
        members = (distances(centres).argmin(1) == np.arange(count)[:, None]) * 1.0
        centres = (members @ values + 1e-6 * centres) / (members @ is_known + 1e-6)
    return distances(centres).argmin(1)
