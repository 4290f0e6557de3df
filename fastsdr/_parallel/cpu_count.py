"""Determine how many CPUs the process may use."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import ceil, inf
from pathlib import Path, PurePosixPath

# For the file system type of cgroup v2 and v1: the files that hold the CPU quota and its period.
_QUOTA_FILE_NAMES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def _read_lines(path: Path) -> list[str]:
    """Return the lines of the file at `path`, or an empty list if it cannot be read."""
    with suppress(OSError):
        return os.fsdecode(path.read_bytes()).splitlines()
    return []


def _unescape_mount_path(path: str) -> str:
    """Decode the octal escapes with which `mountinfo` writes whitespace and backslashes in `path`."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _iterate_cgroup_directories(process_directory: Path) -> Iterator[tuple[Path, str]]:
    """Yield the directory and file system type of the process's CPU cgroup and of each visible ancestor."""
    cgroup_paths = {}
    for line in _read_lines(process_directory / "cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or "cpu" in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_lines(process_directory / "mountinfo"):
        mount_fields, _, file_system_fields = (part.split(" ") for part in line.partition(" - "))
        file_system, options = file_system_fields[0], file_system_fields[-1].split(",")
        if file_system == "cgroup2" or (file_system == "cgroup" and "cpu" in options):
            # A container may mount only a subtree of the hierarchy, which starts at `mount_root`.
            mount_root, mount_point = map(_unescape_mount_path, mount_fields[3:5])
            cgroup_path = cgroup_paths.get(file_system, PurePosixPath(mount_root))
            names = cgroup_path.relative_to(mount_root).parts if cgroup_path.is_relative_to(mount_root) else ()
            for depth in range(len(names) + 1):
                yield Path(mount_point, *names[:depth]), file_system


@cache
def _read_cpu_quota(process_directory: Path = Path("/proc/self")) -> float:
    """Return the lowest CPU quota of the process's cgroup and its ancestors, in CPUs, or inf if there is none."""
    min_quota = inf
    for directory, file_system in _iterate_cgroup_directories(process_directory):
        with suppress(OSError, ValueError):  # The file is missing, or the quota is "max".
            text = " ".join((directory / name).read_text() for name in _QUOTA_FILE_NAMES[file_system])
            quota, period = map(int, text.split())
            if quota > 0:
                min_quota = min(min_quota, quota / period)
    return min_quota


def _count_available_cpus() -> int:
    """Return `os.process_cpu_count()`, capped by the real CPU count, which PYTHON_CPU_COUNT may exceed."""
    cpu_count = os.process_cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        return min(cpu_count, len(os.sched_getaffinity(0)))
    if hasattr(os, "sysconf"):
        return min(cpu_count, max(os.sysconf("SC_NPROCESSORS_ONLN"), 1))
    return min(cpu_count, _read_count_variable("NUMBER_OF_PROCESSORS") or cpu_count)  # Set by Windows.


def _read_count_variable(name: str) -> int:
    """Return the first comma-separated integer of the environment variable `name`, or 0 if there is none."""
    value = os.environ.get(name, "").split(",")[0].strip()
    return int(value) if value.isdecimal() else 0


def get_default_thread_count() -> int:
    """Return the CPU count, capped by the cgroup quota, NUMBA_NUM_THREADS, OMP_NUM_THREADS and PYTHON_CPU_COUNT."""
    limits = map(_read_count_variable, ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "PYTHON_CPU_COUNT"))
    return ceil(min(_count_available_cpus(), _read_cpu_quota(), *filter(None, limits)))
