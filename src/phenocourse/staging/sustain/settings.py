"""Sustain's parameters. Importing them loads no numerical library."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from phenocourse.errors import InputError
from phenocourse.options import as_texts, option

MOST_SUBTYPES = 12


def _numbers(name: str, value: Any, depth: int = 0) -> Any:
    """Numbers for all markers, or for each by place or by name. As text: 1,2 or 'a=1,2; b=3'."""
    if isinstance(value, str) and "=" in value and not depth:
        value = {
            key.strip(): own
            for key, _, own in (p.rpartition("=") for p in value.split(";") if p.strip())
        }
    elif isinstance(value, str):
        parts = value.split(",")
        if all(re.fullmatch(r"\s*[+-]?(\d+\.?\d*|\.\d+)\s*", part) for part in parts):
            value = float(value) if len(parts) == 1 else list(map(float, parts))
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        return float(value)
    if isinstance(value, Mapping) and not depth:
        return {str(key): _numbers(name, own, 1) for key, own in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping) and depth < 2:
        return [_numbers(name, own, depth + 1) for own in value]
    raise InputError(
        f"{name} must be numbers: for all markers, as in 1,2,3, or by marker, as in 'ALT=1,2; "
        "AST=2'. "
        f"{value!r} is not."
    )


@dataclass(eq=False, repr=False)
class SustainSettings:
    subtypes: int | str = option(
        "auto",
        "Number of subtypes, or 'auto' to cross-validate it.",
        least=1,
        below=MOST_SUBTYPES + 1,
        choices=("auto",),
    )
    _: KW_ONLY
    thresholds: str | float | Sequence[Any] | Mapping[str, Any] | None = option(
        None,
        "Z-scores that are events: 1,2,3 for all, or 'ALT=1,2; AST=2'. By default proposed.",
        parse=_numbers,
    )
    maxima: str | float | Sequence[float] | Mapping[str, float] | None = option(
        None,
        "Each marker's z-score at the last stage: 5 for all, or 'ALT=6; AST=4'. By default "
        "proposed.",
        parse=_numbers,
    )
    controls: list[str] | None = option(
        None,
        "For raw values, the healthy: ids, or a group such as diagnosis=healthy.",
        parse=as_texts,
    )
    directions: str | float | Sequence[float] | Mapping[str, float] | None = option(
        None,
        "1 where disease raises a marker, -1 where it lowers it: 'albumin=-1'. By default found.",
        parse=_numbers,
    )
    likelihood: str = option(
        "zscore",
        "'zscore', 'event' (normal or abnormal) or 'ordinal' (scores).",
        choices=("zscore", "event", "ordinal"),
    )
    ordinal: list[str] | None = option(None, "Markers that are scores, beside the yes/no ones.")
    accuracy: float | None = option(
        None,
        "The chance that a score is the true level. By default its errors are fitted.",
        above=0.5,
        below=1,
    )
    noise: str = option(
        "auto",
        "Of z-scores: 'unit', 'fitted', or 'auto', which fits it unless you give z-scores and "
        "thresholds.",
        choices=("auto", "unit", "fitted"),
    )
    starts: int = option(25, "Starting points for each number of subtypes.", least=1, below=1001)
    chains: int = option(4, "Chains of the sampler.", least=2, below=65)
    effective_size: int = option(
        400, "Effective sample size at which the sampler may stop.", least=1, below=100_001
    )
    max_iterations: int = option(10_000, "Most steps of each chain.", least=20, below=1_000_001)
    max_subtypes: int = option(
        5, "Most subtypes that 'auto' tries.", least=1, below=MOST_SUBTYPES + 1
    )
    random_state: int | None = option(0, "Seed; None draws a new one.", least=0)
    progress: bool | None = option(None, "Show a progress bar: by default on a terminal.")
