"""Parafac2's parameters and presets. Importing them loads no numerical library."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from phenocourse.options import option
from phenocourse.running.settings import checkpoint_option, device_option

# A `splines` of -1 stands for enough of them at any rank.
PRESETS: dict[str, dict[str, Any]] = {
    "als": {},
    "dpar2": {},
    "spartan": {"non_negative": True},
    "copa": {"non_negative": True, "threshold": 0.05, "splines": -1},
    "repair": {"robust": True, "low_rank": 1e-4},
    "logpar": {"loss": "binary", "prior": 0.005, "smoothness": 0.05, "ridge": 0.01},
    "aoadmm": {"non_negative_trajectories": True},
    "clinical": {"preparation": "auto", "smoothness": 2.0, "ridge": 0.01},
}


@dataclass(eq=False, repr=False)
class Parafac2Settings:
    """An option left at None takes its preset's value, and is otherwise off."""

    rank: int | str = option(
        10, "Number of phenotypes, or 'auto'.", least=1, below=501, choices=("auto",)
    )
    _: KW_ONLY
    preset: str | None = option(
        None, f"A published method's settings: {', '.join(PRESETS)}.", choices=tuple(PRESETS)
    )
    loss: str | None = option(
        None, "'squared' (the default), 'poisson', 'binary', 'rayleigh', or a registered loss."
    )
    preparation: str | None = option(
        None,
        "'auto': under the squared loss, normal scores (or logs of counts). 'none': data as given.",
        choices=("auto", "none"),
    )
    signed: bool | None = option(
        None, "Let strengths be negative: by default only if the data needs it."
    )
    non_negative: bool | None = option(None, "Keep phenotypes and strengths at or above zero.")
    non_negative_trajectories: bool | None = option(None, "Keep trajectories so too.")
    sparsity: float | None = option(None, "Weight of the l1 penalty on phenotypes.", least=0)
    threshold: float | None = option(
        None, "Drop weights under this share of a phenotype's largest (l0).", least=0, below=1
    )
    smoothness: float | None = option(
        None,
        "Weight of the change from row to row: by default only if gaps can't be filled without.",
        least=0,
    )
    splines: int | None = option(
        None, "Trajectories are sums of this many cubic splines in time.", least=0, below=1001
    )
    robust: bool | None = option(None, "Give gross errors little weight.")
    ridge: float | None = option(None, "Weight of the l2 penalty on strengths.", least=0)
    low_rank: float | None = option(None, "Weight of the factors' nuclear norms.", least=0)
    prior: float | None = option(
        None, "Share of a binary table's zeros that are unrecorded ones.", least=0, below=1
    )
    starts: int = option(4, "Most starting points to try.", least=1)
    tolerance: float = option(3e-5, "Gain, relative to the error, at which to stop.", least=0)
    max_iterations: int = option(2000, "Most sweeps in each stage of a fit.", least=1)
    device: str = device_option()
    checkpoint: str | None = checkpoint_option()
    random_state: int | None = option(0, "Seed; None draws a new one.", least=0)
    progress: bool | None = option(None, "Show a progress bar: by default on a terminal.")
