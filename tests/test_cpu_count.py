"""Test the default thread count: environment variables, CPU affinity and cgroup quotas."""

import os
from math import inf

import pytest

from fastsdr._parallel import cpu_count, get_default_thread_count

from .helpers import run_python


@pytest.mark.parametrize(
    ("environment", "cpu_quota", "expected"),
    [
        ({}, inf, 6),
        ({"OMP_NUM_THREADS": "2,1"}, inf, 2),
        ({"NUMBA_NUM_THREADS": "3", "OMP_NUM_THREADS": "64"}, inf, 3),
        ({"OMP_NUM_THREADS": ""}, inf, 6),
        ({"OMP_NUM_THREADS": "0"}, inf, 6),
        ({"PYTHON_CPU_COUNT": "4"}, inf, 4),
        ({"PYTHON_CPU_COUNT": "default"}, inf, 6),
        ({}, 2.5, 3),
    ],
)
def test_default_thread_count_is_the_lowest_limit(environment, cpu_quota, expected, monkeypatch):
    monkeypatch.setattr(cpu_count, "_count_available_cpus", lambda: 6)
    monkeypatch.setattr(cpu_count, "_read_cpu_quota", lambda: cpu_quota)
    monkeypatch.setattr(os, "environ", environment)
    assert get_default_thread_count() == expected


def test_python_cpu_count_lowers_the_default_thread_count_but_never_raises_it():
    code = """
        from fastsdr._parallel import cpu_count
        cpu_count._read_cpu_quota = lambda: float("inf")
        print(cpu_count.get_default_thread_count())
    """
    unset = {"OMP_NUM_THREADS": None, "NUMBA_NUM_THREADS": None}
    assert run_python(code, PYTHON_CPU_COUNT="1", **unset) == "1"
    assert run_python(code, PYTHON_CPU_COUNT="4096", **unset) == run_python(code, PYTHON_CPU_COUNT=None, **unset)


@pytest.mark.skipif(os.name != "posix", reason="mountinfo holds POSIX paths")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("cgroup_path", "mount_root", "quotas", "expected"),
    [
        pytest.param("/", "/", {}, inf, id="no quota file"),
        pytest.param("/", "/", {"": None}, inf, id="unlimited"),
        pytest.param("/", "/", {"": 1.5}, 1.5, id="namespace root"),
        pytest.param("/a/b", "/", {"a": None, "a/b": 2}, 2, id="nested"),
        pytest.param("/a/b", "/", {"": 8, "a": 0.5, "a/b": 4}, 0.5, id="lower ancestor"),
        pytest.param("/a/b", "/", {"a": 3, "a/c": 1, "a/b/d": 1}, 3, id="sibling and child"),
        pytest.param("/docker/id/job", "/docker/id", {"": 4, "job": 2}, 2, id="mounted subtree"),
        pytest.param("/", "/docker/id", {"": 4}, 4, id="path outside the mount"),
    ],
)
def test_cpu_quota_is_the_lowest_among_ancestors(version, cgroup_path, mount_root, quotas, expected, tmp_path):
    mount_point = tmp_path / "cgroup mount"
    for name, quota in quotas.items():
        directory = mount_point / name
        directory.mkdir(parents=True, exist_ok=True)
        microseconds = quota and int(quota * 100_000)
        if version == 1:
            (directory / "cpu.cfs_quota_us").write_text(f"{microseconds or -1}\n")
            (directory / "cpu.cfs_period_us").write_text("100000\n")
        else:
            (directory / "cpu.max").write_text(f"{microseconds or 'max'} 100000\n")
    membership, file_system = {
        1: (f"2:cpu,cpuacct:{cgroup_path}\n1:cpuset:/other\n0::/other\n", "cgroup cgroup rw,cpu,cpuacct"),
        2: (f"0::{cgroup_path}\n", "cgroup2 cgroup2 rw"),
    }[version]
    escaped_mount_point = str(mount_point).replace(" ", r"\040")
    (tmp_path / "cgroup").write_text(membership)
    (tmp_path / "mountinfo").write_text(
        "20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"30 20 0:26 {mount_root} {escaped_mount_point} rw shared:9 - {file_system}\n"
    )
    assert cpu_count._read_cpu_quota(tmp_path) == expected


def test_cpu_quota_is_infinite_without_procfs(tmp_path):
    assert cpu_count._read_cpu_quota(tmp_path) == inf
