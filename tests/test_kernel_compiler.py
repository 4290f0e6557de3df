"""Test the kernel compiler's replacements for Numba's defaults, and the worker processes of `warm_up`."""

import shutil
import sys

import numba
import numpy as np
import pytest

from fastsdr import _warm_up
from fastsdr._compiled_api.buffers import StridedVector
from fastsdr._jit import Kernel, jitable, zeros
from fastsdr._typing import FloatArray, Matrix, MutableMatrix, Vector

from .helpers import ROOT, run_python


@pytest.fixture
def compile_kernel(monkeypatch):
    """Return a function that compiles its argument as an unregistered kernel, without the disk cache."""
    monkeypatch.setattr(Kernel, "instances", [])
    monkeypatch.setattr("fastsdr._jit.cache._list_cache_directories", lambda function: [])

    def make_compiled_kernel(function):
        kernel = Kernel(function)
        kernel.compile()
        return kernel

    return make_compiled_kernel


def apply_builtins(values: StridedVector, index: int, out: MutableMatrix) -> None:
    value = values[index]
    out[0, 0] = min(value, 1)
    out[0, np.uint64(1)] = min(1, value)
    out[0, -1] = max(1.5, value, 2.5)
    out[-1, 0] = max(value, index)
    out[1, -2] = int(values[np.uint8(0)])
    out[1, 2] = len(values) + int(index > 0)


def test_indexing_and_builtins_match_python(compile_kernel):
    kernel = compile_kernel(apply_builtins)
    values = np.array([-2.7, 0, np.nan, 0, 9.0, 0, 0.5])[::2]
    for index in range(-4, 4):
        actual, expected = np.zeros((2, 2, 3))
        kernel(values, index, actual)
        apply_builtins(values, index, expected)
        np.testing.assert_array_equal(actual, expected)


@jitable
def get_last_row(matrix):
    return matrix[-1]


def select_row(pair: tuple[Matrix, Vector], case: int) -> FloatArray:
    matrix, row = pair
    if case == 0:
        return row
    views = (matrix[0], row[1:])
    if case == 1:
        return views[1]
    if case == 2:
        return get_last_row(matrix)
    selected = views[0]
    for _ in range(case - 3):
        allocated = zeros((2, 3))
        allocated[1, 0] = selected[0] + 1
        selected = allocated[1]
    return selected


def test_results_own_their_memory_and_arguments_are_released(compile_kernel):
    kernel = compile_kernel(select_row)
    pair = (np.arange(6.0).reshape(2, 3).copy(), np.arange(3.0))
    initial_counts = list(map(sys.getrefcount, pair))
    for case in range(7):
        result = kernel(pair, case)
        np.testing.assert_array_equal(result, select_row(pair, case))
        assert (list(map(sys.getrefcount, pair)) != initial_counts) == (case <= 3)
        del result
        assert list(map(sys.getrefcount, pair)) == initial_counts


def test_host_functions_keep_the_default_compiler(compile_kernel):
    compile_kernel(apply_builtins)
    assert numba.njit(lambda n: max([i * i for i in range(n)]))(4) == 9
    with pytest.raises(numba.TypingError, match="get_last_row"):
        numba.njit(lambda matrix: get_last_row(matrix))(np.eye(2))


def test_closures_that_different_processes_cached_keep_their_own_code(tmp_path):
    (tmp_path / "closures.py").write_text(
        "from fastsdr._jit import Kernel\n"
        "def make_kernel(factor):\n"
        "    def scale(value: float) -> float:\n"
        "        return factor * value\n"
        "    kernel = Kernel(scale)\n"
        "    kernel.compile()\n"
        "    return kernel\n"
    )
    outputs = [
        run_python(
            f"import sys; sys.path.append({str(tmp_path)!r}); from closures import make_kernel;"
            f"print([make_kernel(factor)(1.0) for factor in {factors}])",
            NUMBA_CACHE_DIR=str(tmp_path / "cache"),
        )
        for factors in ([2], [3], [2, 3])
    ]
    assert outputs == ["[2.0]", "[3.0]", "[2.0, 3.0]"]


# Prints how many of three kernels the caller compiled. The caller claims no task, so that the count is deterministic.
WARM_UP_SCRIPT = """
    import sys, fastsdr
    from fastsdr import _warm_up
    from fastsdr._jit import Kernel
    _warm_up._import_private_modules()
    Kernel.instances[:] = kernels = list(fastsdr._small_kernels.KERNELS)
    _warm_up.MIN_KERNELS_PER_PROCESS = 1
    _warm_up.get_default_thread_count = lambda: 2
    _warm_up._compile_tasks = lambda task_directory: None
    {statement}
    fastsdr.warm_up()
    assert [kernel(1) for kernel in kernels] == [2, 3, 4]
    print(sum(kernel._dispatcher.stats.cache_misses.total() for kernel in kernels))
"""


@pytest.mark.parametrize(
    ("statement", "expected_count"),
    [
        pytest.param("", 1, id="working"),
        pytest.param("_warm_up._WORKER_SCRIPT = 'raise SystemExit(1)'", 3, id="failing"),
        pytest.param("sys.executable = sys.path[0] + 'missing/python'", 3, id="missing interpreter"),
    ],
)
def test_warm_up_compiles_what_its_worker_does_not(tmp_path, statement, expected_count):
    shutil.copytree(ROOT / "fastsdr", tmp_path / "fastsdr", ignore=shutil.ignore_patterns("*.nbc"))
    (tmp_path / "fastsdr/_small_kernels.py").write_text(
        "from ._jit import kernel\n"
        + "".join(f"@kernel\ndef add_{i}(value: int) -> int:\n    return value + {i}\n" for i in (1, 2, 3))
        + "KERNELS = add_1, add_2, add_3\n"
    )
    code = WARM_UP_SCRIPT.format(statement=statement)
    assert run_python(code, tmp_path, NUMBA_CACHE_DIR=str(tmp_path / "cache")) == str(expected_count)


def test_worker_count_respects_the_thread_limit_and_the_host(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/usr/bin/python3")
    for thread_count, kernel_count, expected in ((1, 300, 0), (2, 300, 1), (64, 300, 3), (64, 20, 0), (64, 0, 0)):
        monkeypatch.setattr(_warm_up, "get_default_thread_count", lambda count=thread_count: count)
        assert _warm_up._count_workers(kernel_count) == expected
    for executable in ("/usr/bin/uwsgi", "", None):
        monkeypatch.setattr(sys, "executable", executable)
        assert _warm_up._count_workers(300) == 0
    monkeypatch.setattr(sys, "executable", "/usr/bin/python3")
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert _warm_up._count_workers(300) == 0
