"""Choosing between the CPU and a GPU."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from phenocourse.errors import InputError


def gpu_for(device: str) -> Any:
    """The JAX device, or None for the CPU. It imports JAX only where a GPU may be found."""
    found = None if device == "cpu" else _gpu()
    if device == "gpu" and found is None:
        raise InputError(
            "device='gpu', but JAX finds no GPU. Check the driver, and in a clone of phenocourse "
            "run: pip install '.[cuda]'"
        )
    return found


@contextmanager
def on_device(device: str) -> Iterator[None]:
    """For JAX's work in this thread. Products keep all of single precision, which TF32
    would not.
    """
    import jax

    if gpu := gpu_for(device):
        with jax.default_device(gpu), jax.default_matmul_precision("highest"):
            yield
    elif _gpu():
        with jax.default_device(jax.devices("cpu")[0]):
            yield
    else:
        yield


@cache
def _gpu() -> Any:
    if "jax" not in sys.modules and not entry_points(group="jax_plugins"):
        return None
    import jax

    return next((device for device in jax.local_devices() if device.platform == "gpu"), None)
