"""How much memory a job may use."""

import os
import re

from phenocourse.errors import InputError
from phenocourse.running.cores import get_slurm_core_count
from phenocourse.running.environment import get_dask_worker, get_integer_variable, read_cgroup_files

VARIABLE = "PHENOCOURSE_MEMORY"
# For the libraries, and one part's work.
_RESERVE = 10**9


def limit() -> int:
    """In bytes: the least that the machine, a cgroup, SLURM, a Dask worker or the user allows."""
    import psutil

    limits = [psutil.virtual_memory().total]
    for (size,) in (
        *read_cgroup_files("", "memory.max"),
        *read_cgroup_files("memory", "memory.limit_in_bytes"),
    ):
        if size.isdecimal():
            limits.append(int(size))
    for name, count in (
        ("SLURM_MEM_PER_NODE", 1),
        ("SLURM_MEM_PER_CPU", get_slurm_core_count() or os.process_cpu_count()),
        ("SLURM_MEM_PER_GPU", get_integer_variable("SLURM_GPUS_ON_NODE")),
    ):
        if count and (mebibytes := get_integer_variable(name)):
            limits.append(count * mebibytes * 2**20)
    if (worker := get_dask_worker()) and worker.memory_manager.memory_limit:
        limits.append(worker.memory_manager.memory_limit)
    if asked := os.environ.get(VARIABLE):
        limits.append(size_of(asked))
    return min(limits)


def room(total: int | None = None) -> int:
    """For data that is kept between passes, by a process that has `total` bytes."""
    return max(((total or limit()) - _RESERVE) // 3, 0)


def size_of(text: str) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*([MGT])(i?)B?\s*", text, re.IGNORECASE)
    if not (found and float(found[1])):
        raise InputError(f"The most memory must be a size such as 8GB or 500MB, not {text!r}.")
    return int(
        float(found[1]) * (1024 if found[3] else 1000) ** (2 + "MGT".index(found[2].upper()))
    )
