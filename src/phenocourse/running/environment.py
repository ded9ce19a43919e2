"""The places where a job's limits are declared: cgroups, environment variables and Dask."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def read_cgroup_files(controller: str, *names: str) -> Iterator[list[str]]:
    """Yield the fields of these files for this process's cgroup and each ancestor that has them.

    A limit on an ancestor binds too: SLURM and systemd set it above the process's own cgroup.

    Parameters
    ----------
    controller
        A cgroup v1 controller, such as "memory", or "" for the cgroup v2 hierarchy.
    *names
        The files to read in each cgroup's directory.
    """
    group = PurePosixPath()
    with suppress(OSError):
        for line in CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
    for ancestor in (group, *group.parents):
        directory = CGROUP_ROOT / controller / ancestor
        with suppress(OSError):
            yield [field for name in names for field in (directory / name).read_text().split()]


def get_integer_variable(name: str) -> int | None:
    """Return an environment variable's value if it is a positive integer, and otherwise None.

    Parameters
    ----------
    name
        The variable's name.
    """
    value = os.environ.get(name, "")
    return (int(value) or None) if value.isdecimal() else None


def get_dask_worker() -> Any:
    """Return the Dask worker that runs the current task, or None. It never imports Dask."""
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):
            return distributed.get_worker()
    return None
