"""How many cores a job may use. Every thread pool takes its size from here."""

import math
import os

from phenocourse.running.environment import get_dask_worker, get_integer_variable, read_cgroup_files

# OpenMP and BLAS, Polars, Numba and XLA. Each is read once, when its library starts.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "POLARS_MAX_THREADS", "NUMBA_NUM_THREADS", "PJRT_NPROC")


def get_core_count() -> int:
    """Return the least of the CPU affinity, the cgroup CPU quota and the SLURM allocation.

    A task on a Dask worker has one core, since the worker runs a task on each of its own.
    """
    if get_dask_worker():
        return 1
    limits = [os.process_cpu_count(), get_slurm_core_count()]
    for fields in (
        *read_cgroup_files("", "cpu.max"),
        *read_cgroup_files("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ):
        quota, period = fields
        if quota.isdecimal():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(filter(None, limits), default=1)


def get_slurm_core_count() -> int | None:
    """Return the number of cores that SLURM gave this task, or None outside a SLURM job."""
    return get_integer_variable("SLURM_CPUS_PER_TASK") or get_integer_variable("SLURM_CPUS_ON_NODE")


def limit_library_threads() -> None:
    """Size the thread pools of libraries that are not imported yet, unless the user has.

    They respect the CPU affinity by themselves, but not a SLURM allocation or every cgroup quota.
    """
    if (core_count := get_core_count()) < (os.process_cpu_count() or 1):
        for name in _THREAD_VARIABLES:
            os.environ.setdefault(name, str(core_count))
