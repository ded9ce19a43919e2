"""How a fit ended, in words."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from phenocourse.core.stalls import describe_stall
from phenocourse.running.checkpoints import INTERRUPTED

Status = Literal[
    "converged", "iteration limit", "stalled", "degenerate", "rank too high", "interrupted"
]


@dataclass(frozen=True)
class Parafac2Result:
    """`losses` has one for each sweep of the last stage, and `notes` what else a user should know.

    `degenerate` lists pairs of phenotypes that cancel, from 1; `spare` counts needless ones.
    """

    converged: bool
    losses: np.ndarray
    degenerate: list[list[int]]
    spare: int
    notes: list[str]
    interrupted: bool = False
    stall_reason: str = ""

    @property
    def status(self) -> Status:
        if self.interrupted:
            return "interrupted"
        if self.stall_reason:
            return "stalled"
        if self.degenerate or self.spare:
            return "rank too high" if self.spare else "degenerate"
        return "converged" if self.converged else "iteration limit"

    @property
    def message(self) -> str:
        pairs = ", ".join(f"{one} and {other}" for one, other in self.degenerate)
        verdict = {
            "converged": "Converged.",
            "iteration limit": "The fit had not settled when it stopped. Raise max_iterations.",
            "stalled": describe_stall(self.stall_reason),
            "interrupted": INTERRUPTED,
            "degenerate": f"Phenotypes {pairs} are degenerate: they cancel each other, so don't "
            "interpret them. Lower the rank, or set ridge or non_negative.",
            "rank too high": f"{self.spare} of the phenotypes have no strength, or only repeat "
            "the others. Lower the rank.",
        }[self.status]
        return " ".join([verdict, *self.notes])

    def __repr__(self) -> str:
        return f"<Parafac2Result: {self.message}>"
