"""Turning axes to simple structure, as a start for non-negative phenotypes."""

import numpy as np


def varimax(loadings: np.ndarray) -> np.ndarray:
    """Each column has a few large entries, and they are positive."""
    rotated, criterion = loadings, 0.0
    for _ in range(500):
        squares = rotated * rotated
        left, singular, right = np.linalg.svd(loadings.T @ (rotated * (squares - squares.mean(0))))
        rotated = loadings @ left @ right
        if singular.sum() <= criterion * (1 + 1e-8):
            break
        criterion = singular.sum()
    return rotated * np.where((rotated**3).sum(0) < 0, -1, 1)
