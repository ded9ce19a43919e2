"""The options that say how a job runs. Importing them loads no numerical library."""

import os
from dataclasses import dataclass
from typing import Any

from phenocourse.errors import InputError
from phenocourse.options import option

# They change no result, and a model file keeps neither.
OF_A_RUN = {"device": "auto", "checkpoint": None}


def device_option() -> Any:
    return option(
        "auto", "'cpu', 'gpu', or 'auto' for a GPU if there is one.", choices=("auto", "cpu", "gpu")
    )


def checkpoint_option() -> Any:
    return option(
        None, "A file from which a killed fit resumes. It is deleted at the end.", parse=_path
    )


def _path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be the path of a file, not {value!r}.")
    return str(value)


@dataclass(frozen=True, kw_only=True)
class Resources:
    scheduler: str | None = option(None, "Address of a Dask scheduler, such as tcp://head:8786.")
    workers: int | None = option(
        None, "Start this many one-core workers on this machine.", least=1, below=1025
    )
    max_memory: str | None = option(
        None, "Most memory to use, such as 8GB: by default the machine's."
    )
