"""What a fit minimises, and the factors that it moves."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# No eigenvalue of a chain's Laplacian exceeds four times its largest weight.
ROUGHNESS_BOUND = 4


@dataclass(frozen=True)
class Terms:
    """The settings with their preset applied, then what a fit learns about the data's scale.

    `cutoff` is where gross errors begin, or 0 for a plain fit. `recorded` is the share of true
    ones that binary data holds. `stiffness` is the loss's usual curvature in U S.
    `ignorable` is the share of a record that a step may leave unresolved.
    """

    loss: str = "squared"
    signed: bool = False
    non_negative: bool = False
    non_negative_trajectories: bool = False
    sparsity: float = 0.0
    threshold: float = 0.0
    splines: int = 0
    smoothness: float = 0.0
    ridge: float = 0.0
    low_rank: float = 0.0
    robust: bool = False
    prior: float = 0.0
    usual_gap: float = 1.0
    cutoff: float = 0.0
    recorded: float = 1.0
    stiffness: float = 1.0
    ignorable: float = 0.0

    @property
    def weight(self) -> float:
        """Of ‖M‖², in the least-squares problem that bounds the loss."""
        return 1 + ROUGHNESS_BOUND * self.smoothness

    @property
    def needs_rows(self) -> bool:
        """Whether a step needs all of the last one's Z, even where the data has no gaps."""
        return bool(self.cutoff or self.smoothness or self.non_negative_trajectories)

    @property
    def slack(self) -> float:
        """Times any tolerance. These descents have long tails, which change no hidden entry."""
        return 15.0 if self.smoothness or self.splines or self.non_negative_trajectories else 1.0


class Factors(NamedTuple):
    """H and V have unit columns, and W holds each record's strengths.

    `rows` are those rows of Z = U S that the next step needs, to refill what is not measured.
    """

    H: np.ndarray
    V: np.ndarray
    W: np.ndarray
    rows: np.ndarray

    def normalised(self) -> Factors:
        """The same model, with the scale of H and V passed to the strengths."""
        h, v = (np.sqrt((factor * factor).sum(0)) for factor in (self.H, self.V))
        return Factors(self.H / h, self.V / v, self.W * (h * v), self.rows * v)
