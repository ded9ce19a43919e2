"""Reconstruction losses, written as deviances: task weights need losses that stay above zero.

They take NumPy or JAX arrays, and importing them does not load JAX.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from phenocourse.core.registry import Registry

Entrywise = Callable[[Any, Any], Any]

# A residual is a gross error beyond this many robust standard deviations.
_GROSS = 2.0
_MEDIAN_TO_SD = 1.4826
# Of the data's usual size. Without it, data with no noise would have nothing but gross errors.
_LEAST_CUTOFF = 0.02


@dataclass(frozen=True)
class Loss:
    """`deviance(x, m)` compares data with the model, entry by entry; `slope` is its derivative.

    A `positive` loss needs m > 0, and takes multiplicative steps raised to `power`. `mean` turns m
    into the expected value.
    """

    deviance: Entrywise
    slope: Entrywise
    positive: bool = False
    power: float = 0.5
    allows_zero: bool = True
    is_binary: bool = False
    mean: Callable[[Any], Any] = lambda m: m


def _log(x: Any) -> Any:
    return x.__array_namespace__().log(x)


def _poisson(x: Any, m: Any) -> Any:
    return m - x + x * _log((x + (x == 0)) / m)


def _rayleigh(x: Any, m: Any) -> Any:
    quarter_pi = np.pi / 4
    return quarter_pi * ((x / m) ** 2) - _log(quarter_pi * ((x + (x == 0)) / m) ** 2) - 1


def _chance(m: Any) -> Any:
    return m.__array_namespace__().tanh(m / 2)


def _binary(x: Any, m: Any) -> Any:
    """-log p for a one and -log(1 - p) for a zero, with p = tanh(m / 2)."""
    p = _chance(m)
    return (1 - x) * (m - m.__array_namespace__().log1p(p)) - x * _log(p)


def _binary_slope(x: Any, m: Any) -> Any:
    p = _chance(m)
    return (1 + p) * (p - x) / (2 * p)


SQUARED = Loss(lambda x, m: (x - m) ** 2, lambda x, m: 2 * (m - x))
POISSON = Loss(_poisson, lambda x, m: 1 - x / m, positive=True, power=1.0)
BINARY = Loss(_binary, _binary_slope, positive=True, power=1.0, is_binary=True, mean=_chance)
RAYLEIGH = Loss(
    _rayleigh,
    lambda x, m: (2 - np.pi / 2 * (x / m) ** 2) / m,
    positive=True,
    power=1 / 3,
    allows_zero=False,
)
LOSSES = Registry(
    "loss", {"squared": SQUARED, "poisson": POISSON, "binary": BINARY, "rayleigh": RAYLEIGH}
)


def partly_recorded(share: float) -> Loss:
    """The binary loss where only this share of the true ones is recorded; p is still the truth."""

    def deviance(x: Any, m: Any) -> Any:
        recorded = share * _chance(m)
        return -_log(x * recorded + (1 - x) * (1 - recorded))

    def slope(x: Any, m: Any) -> Any:
        p = _chance(m)
        return (1 - p * p) / 2 * ((1 - x) * share / (1 - share * p) - x / p)

    return replace(BINARY, deviance=deviance, slope=slope) if share < 1 - 1e-6 else BINARY


def register_loss(name: str, deviance: Entrywise, positive: bool = False) -> None:
    """Make `loss=name` available.

    `deviance(x, m)` is an elementwise JAX function, zero at a perfect fit and above it elsewhere.
    Set `positive` if it is for non-negative data and needs m > 0.
    """
    import jax

    slope = jax.grad(lambda x, m: deviance(x, m).sum(), argnums=1)
    LOSSES.add(name, Loss(deviance, slope, positive))


def huber(residual: Any, cutoff: Any) -> tuple[Any, Any]:
    """The residual without its gross part, and its loss: squared up to `cutoff`, then linear."""
    kept = residual.clip(-cutoff, cutoff)
    return kept, kept * (2 * residual - kept)


def gross_cutoff(residuals: np.ndarray, values: np.ndarray) -> float:
    """Where gross errors begin, from medians, which those errors barely move."""
    usual = np.median(np.abs(values[values != 0])) if values.any() else 1.0
    noise = _MEDIAN_TO_SD * np.median(np.abs(residuals)) if residuals.size else 0.0
    return float(max(_GROSS * noise, _LEAST_CUTOFF * usual))
