"""Test kernel compilation: the disk cache, digests, lazy imports and the interpreter fallback."""

import os
import shutil
import site
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from textwrap import dedent
from unittest.mock import patch

import numpy as np
import pytest
import scipy

import fastsdr
from fastsdr._jit import Kernel
from fastsdr._jit.interpreter_fallback import MAX_INTERPRETED_CALLS
from fastsdr._jit.lapack import load_routine
from fastsdr._prediction import fitting

from .helpers import (
    ALL_METHODS,
    ROOT,
    SUBPROCESS_TIMEOUT_SECONDS,
    assert_close,
    make_problem,
    run_python,
    start_python,
    wait_for_output,
)

UNPRIVILEGED_ID = 65534  # The uid and gid of "nobody".

requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")

# Two modules that are added to a copy of the package. Their kernels compile quickly, and tests edit their source.
CALLEE_SOURCE = '''
from typing import Annotated, NamedTuple

from numba import types

from ._jit import internal_kernel, jitable, kernel, zeros
from ._typing import FloatArray, Vector

FACTOR = 2.0
OFFSET = 0.0

type Count = Annotated[int, types.int64]


class Interval(NamedTuple):
    start: int
    stop: int


@jitable
def square(value):
    """Square value."""
    return value * value


@internal_kernel
def scale_square(values: Vector) -> FloatArray:
    """Scale the first square."""
    result = zeros(1)
    result[0] = FACTOR * square(values[0]) + 0.0
    return result


@kernel
def count_rows(interval: Interval) -> int:
    return interval.stop - interval.start


@kernel
def increment(count: Count) -> float:
    return count + 1.0
'''
CALLER_SOURCE = """
from . import _callee
from ._callee import scale_square
from ._jit import kernel
from ._typing import Vector


@kernel
def compute_result(values: Vector) -> float:
    return scale_square(values)[0] + _callee.OFFSET
"""
# Prints the kernel's result, and whether its machine code came from the disk cache.
CALL_KERNEL = """
    import numpy as np
    from fastsdr._caller import compute_result
    from fastsdr._jit import disable_interpreter_fallback
    disable_interpreter_fallback()
    values = np.full(1, 3.0)
    values.setflags(write={writable})
    print(compute_result(values), "miss" if compute_result._dispatcher.stats.cache_misses else "hit")
"""


@pytest.fixture
def install_directory(tmp_path):
    """Return a directory with an uncached copy of the package, extended by `_callee` and `_caller`."""
    shutil.copytree(ROOT / "fastsdr", tmp_path / "fastsdr", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "fastsdr/_callee.py").write_text(CALLEE_SOURCE)
    (tmp_path / "fastsdr/_caller.py").write_text(CALLER_SOURCE)
    return tmp_path


def call_kernel(directory, writable=True, **environment):
    """Run CALL_KERNEL in a new process that uses Numba's default cache location, and return its output."""
    return run_python(CALL_KERNEL.format(writable=writable), directory, NUMBA_CACHE_DIR=None, **environment)


def list_cached_kernels(directory):
    """Return the kernel name of each cache file under `directory`."""
    return sorted(path.name.split(".")[-3] for path in directory.rglob("*.nbc"))


def edit_module(directory, file_name, old_text, new_text):
    """Replace `old_text` by `new_text` in one module of the package in `directory`."""
    path = directory / "fastsdr" / file_name
    source = path.read_text()
    assert old_text in source
    path.write_text(source.replace(old_text, new_text))
    # Python would reuse the bytecode after an edit of equal size within the same second.
    for bytecode_path in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
        bytecode_path.unlink()


def find_invalidated_kernels(directory, file_name, old_text, new_text):
    """Apply `edit_module`, and return the names of the kernels in `_callee` and `_caller` whose digest changed."""
    code = """
        import fastsdr._caller
        from fastsdr._jit import Kernel
        print(*(kernel.symbol for kernel in Kernel.instances if kernel.__module__.startswith("fastsdr._calle")))
    """
    original_symbols = set(run_python(code, directory).split())
    assert len(original_symbols) == 4
    edit_module(directory, file_name, old_text, new_text)
    return {symbol.split(".")[-2] for symbol in original_symbols - set(run_python(code, directory).split())}


def test_kernels_compile_without_a_writable_directory(install_directory):
    # Permissions do not restrict root, so a regular file takes the path of each cache directory.
    for path in list(install_directory.rglob("__init__.py")):
        (path.parent / "__pycache__").touch()
    assert call_kernel(install_directory, **make_read_only_environment(install_directory)) == "18.0 miss"
    assert not list_cached_kernels(install_directory)


def test_failed_cache_write_is_ignored(install_directory):
    limit_file_size = "    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    code = limit_file_size + CALL_KERNEL.format(writable=True)
    assert run_python(code, install_directory, NUMBA_CACHE_DIR=None, PYTHONDONTWRITEBYTECODE="1") == "18.0 miss"
    assert not list_cached_kernels(install_directory)


def test_corrupt_cache_files_are_replaced(install_directory):
    call_kernel(install_directory)
    for corrupt in (
        lambda content: b"",
        lambda content: content[:2000],
        lambda content: content[:900] + bytes(byte ^ 1 for byte in content[900:999]) + content[999:],
    ):
        for path in install_directory.rglob("*.nbc"):
            path.write_bytes(corrupt(path.read_bytes()))
        assert [call_kernel(install_directory) for _ in range(2)] == ["18.0 miss", "18.0 hit"]


def test_kernels_compile_from_a_zip_file(install_directory):
    archive = shutil.make_archive(install_directory / "zipped", "zip", install_directory, "fastsdr")
    shutil.rmtree(install_directory / "fastsdr")
    code = CALL_KERNEL.format(writable=True) + "    import fastsdr; print(fastsdr.__file__)"
    output = run_python(
        code, install_directory, PYTHONPATH=archive, NUMBA_CACHE_DIR=None, XDG_CACHE_HOME=str(install_directory)
    )
    assert output.startswith("18.0")
    assert "zipped.zip" in output


def test_concurrent_threads_compile_a_kernel_once(monkeypatch):
    built_kernels = []
    build_dispatcher = Kernel._build_dispatcher

    def double_value(value: float) -> float:
        return 2 * value

    def record_build(kernel):
        built_kernels.append(kernel)
        build_dispatcher(kernel)

    monkeypatch.setattr(Kernel, "_build_dispatcher", record_build)
    monkeypatch.setattr(Kernel, "instances", [])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(Kernel(double_value), [1.0] * 4)) == [2.0] * 4
    assert len(built_kernels) == 1


@requires_fork
def test_child_forked_during_compilation_can_compile(install_directory):
    code = """
        import os, signal, threading, warnings
        from fastsdr._callee import increment
        from fastsdr._jit.numba_internals import global_compiler_lock
        from fastsdr._kernels.linear_algebra import decompose_symmetric
        warnings.simplefilter("ignore")
        lock_acquired = threading.Event()

        def compile_large_kernel():
            with global_compiler_lock:
                lock_acquired.set()
                decompose_symmetric.compile()

        threading.Thread(target=compile_large_kernel).start()
        lock_acquired.wait()
        if (child_pid := os.fork()) == 0:
            signal.alarm(60)  # Terminates the child if it deadlocks.
            increment.compile()
            os._exit(int(increment(1) != 2))
        print(os.waitpid(child_pid, 0)[1])
    """
    assert run_python(code, install_directory, NUMBA_CACHE_DIR=None) == "0"


def test_concurrent_processes_write_one_valid_file_per_kernel(install_directory):
    processes = [
        start_python(CALL_KERNEL.format(writable=writable), install_directory, NUMBA_CACHE_DIR=None)
        for writable in (True, False, True)
    ]
    assert [wait_for_output(process).split()[0] for process in processes] == ["18.0"] * 3
    assert list_cached_kernels(install_directory) == ["compute_result", "scale_square"]
    assert call_kernel(install_directory, writable=False) == "18.0 hit"


def test_edit_recompiles_only_dependent_kernels(install_directory):
    call_kernel(install_directory)
    edit_module(install_directory, "_callee.py", "count + 1.0", "count + 2.0")
    edit_module(install_directory, "_callee.py", "FACTOR = 2.0", "\nFACTOR = 2.0")  # Shifts the line numbers.
    assert call_kernel(install_directory) == "18.0 hit"
    edit_module(install_directory, "_callee.py", "+ 0.0", "+ 1.0")
    assert call_kernel(install_directory) == "19.0 miss"
    assert list_cached_kernels(install_directory) == ["compute_result"] * 2 + ["scale_square"] * 2


def make_read_only_environment(directory):
    """Return variables that place the user's cache below a regular file in `directory`, where nobody can write."""
    (directory / "home").touch()
    return {"XDG_CACHE_HOME": str(directory / "home/cache"), "HOME": str(directory / "home/user")}


def call_kernel_as_other_user(directory, code=CALL_KERNEL, **environment):
    """Run `code` in `directory` with a uid that owns none of its files, and return the output."""
    defaults = {"NUMBA_CACHE_DIR": "", "PYTHONPATH": os.pathsep.join(site.getsitepackages())}
    process = subprocess.run(
        # A virtual environment may link to its interpreter through a directory that only root can enter.
        [os.path.realpath(sys.executable), "-c", dedent(code.format(writable=True))],
        cwd=directory,
        env=os.environ | make_read_only_environment(directory) | defaults | environment,
        user=UNPRIVILEGED_ID,
        group=UNPRIVILEGED_ID,
        extra_groups=[],
        capture_output=True,
        text=True,
        timeout=SUBPROCESS_TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout.strip()


@pytest.fixture
def public_install_directory(install_directory):
    """Return a copy of `install_directory` that root owns and all users can read. Only its owner can enter tmp_path."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        pytest.skip("only root can start a process as another user")
    original_umask = os.umask(0o022)
    try:
        with tempfile.TemporaryDirectory() as name:
            directory = shutil.copytree(install_directory, Path(name), dirs_exist_ok=True)
            for path in (directory, *directory.rglob("*")):
                path.chmod(0o755)
            try:
                call_kernel_as_other_user(directory, "import numba")
            except (OSError, AssertionError) as error:
                pytest.skip(f"uid {UNPRIVILEGED_ID} cannot run this Python environment: {error}")
            yield directory
    finally:
        os.umask(original_umask)


@pytest.mark.parametrize("cache_name", ["", "cache"], ids=["__pycache__", "NUMBA_CACHE_DIR"])
def test_other_user_reads_the_cache_that_root_warmed(public_install_directory, cache_name):
    directory = public_install_directory
    cache_directory = cache_name and str(directory / cache_name)
    assert run_python(CALL_KERNEL.format(writable=True), directory, NUMBA_CACHE_DIR=cache_directory) == "18.0 miss"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (directory / cache_name).rglob("*.nbc")] == [0o644] * 2
    # With the interpreter fallback enabled, the kernel has a dispatcher only if it found its cache file.
    code = CALL_KERNEL.replace("    disable_interpreter_fallback()\n", "")
    assert call_kernel_as_other_user(directory, code, NUMBA_CACHE_DIR=cache_directory) == "18.0 hit"


@pytest.mark.parametrize("damage", ["unreadable", "corrupt"])
def test_new_entries_go_to_the_first_writable_directory(public_install_directory, damage):
    directory = public_install_directory
    call_kernel(directory)
    (caller_path,) = directory.rglob("*.compute_result.*.nbc")
    if damage == "unreadable":
        caller_path.chmod(0o600)
    else:
        caller_path.write_bytes(b"corrupt")
    user_cache = directory / "user_cache"
    user_cache.mkdir()
    os.chown(user_cache, UNPRIVILEGED_ID, UNPRIVILEGED_ID)
    environment = {"NUMBA_CACHE_DIR": str(directory / "read_only"), "HOME": str(user_cache)}
    outputs = [call_kernel_as_other_user(directory, XDG_CACHE_HOME=str(user_cache), **environment) for _ in range(2)]
    assert outputs == ["18.0 miss", "18.0 hit"]
    assert list_cached_kernels(user_cache) == ["compute_result"]  # The callee came from root's cache.


def test_package_cache_is_read_if_another_cache_directory_is_set(install_directory):
    call_kernel(install_directory)
    code, cache_directory = CALL_KERNEL.format(writable=True), str(install_directory / "cache")
    assert run_python(code, install_directory, NUMBA_CACHE_DIR=cache_directory) == "18.0 hit"
    only_configured = {"NUMBA_CACHE_DIR": cache_directory, "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    assert run_python(code, install_directory, **only_configured) == "18.0 miss"


def test_scipy_with_64_bit_lapack_integers_is_rejected(monkeypatch):
    monkeypatch.setitem(scipy.__config__.CONFIG["Build Dependencies"]["blas"], "cython blas ilp64", True)
    for library, name in (("lapack", "dpotrf"), ("blas", "dgemm")):
        with pytest.raises(ImportError, match=r"64-bit integers \(ILP64\)"):
            load_routine(library, name)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        pytest.param("FACTOR = 2.0", "FACTOR = 4.0", {"scale_square", "compute_result"}, id="global constant"),
        pytest.param("OFFSET = 0.0", "OFFSET = 1.0", {"compute_result"}, id="module attribute"),
        pytest.param("value * value", "value + value", {"scale_square", "compute_result"}, id="jitable function"),
        pytest.param("start: int\n    stop: int", "stop: int\n    start: int", {"count_rows"}, id="field order"),
        pytest.param("types.int64", "types.int32", {"increment"}, id="type alias"),
    ],
)
def test_editing_a_dependency_changes_the_digest(install_directory, old_text, new_text, expected):
    assert find_invalidated_kernels(install_directory, "_callee.py", old_text, new_text) == expected


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text"),
    [
        pytest.param("_callee.py", "Square value.", "Return the square.", id="changed"),
        pytest.param("_callee.py", '    """Scale the first square."""\n', "", id="removed"),
        pytest.param("_jit/allocation.py", "Allocate a zero-filled", "Return a zero-filled", id="compiler source"),
    ],
)
def test_editing_a_docstring_keeps_the_digest(install_directory, file_name, old_text, new_text):
    assert not find_invalidated_kernels(install_directory, file_name, old_text, new_text)


def test_warm_up_compiles_every_kernel():
    fastsdr.warm_up()
    assert all(len(kernel._dispatcher.signatures) == 1 for kernel in Kernel.instances)


def test_warm_up_finds_every_kernel_with_lazy_imports():
    code = """
        import fastsdr
        from fastsdr._jit import Kernel
        Kernel.compile = lambda kernel: print(kernel.symbol)
        fastsdr.warm_up()
    """
    expected = sorted(run_python(code).split())
    assert expected
    assert sorted(run_python(code, PYTHON_LAZY_IMPORTS="all").split()) == expected


@pytest.mark.parametrize("lazy_imports", ["normal", "all"])
def test_first_small_calls_are_interpreted_and_later_calls_are_compiled(install_directory, lazy_imports):
    output = run_python(
        f"""
        import pathlib, sys, numpy as np, fastsdr
        assert sys.get_lazy_imports() == {lazy_imports!r}
        X = np.random.default_rng(0).normal(size=(400, 5))
        y = X[:, 0] + X[:, 1] ** 2
        directions = []
        for call_index in range({MAX_INTERPRETED_CALLS + 1}):
            directions.append(fastsdr.fit(X, y, "save", dimension=2 if call_index else None, slices=[0, 1]).directions)
            print(int(any(pathlib.Path({str(install_directory)!r}).rglob("*.nbc"))), end="")
        # The interpreted and compiled results differ only by rounding.
        assert np.allclose(directions[-1], directions[-2], rtol=0, atol=1e-9)
        """,
        install_directory,
        NUMBA_CACHE_DIR=None,
        PYTHON_LAZY_IMPORTS=lazy_imports,
    )
    assert output == "0" * MAX_INTERPRETED_CALLS + "1"


def compute_entry_point_results():
    """Return one array from each combination of entry point and method, on small data."""
    X, y = make_problem(130, 9)
    X_float32 = X[:, :3].astype("f4")
    weights = 1 + np.arange(130) % 3
    labels = np.digitize(y, [0.5, 2]).astype(str)
    results = []
    for method in ALL_METHODS[1:]:
        results.append(fastsdr.fit(X, y, method, dimension=2, weights=weights).directions)
        results.append(fastsdr.fit_many(X_float32, np.array([y, -y]), method, dimension=1).directions)
        results.append(fastsdr.dimension_test(X_float32, y, method, weights=weights, resamples=3, rng=0).p_value)
    for method in ("sir", "save"):
        results.append(fastsdr.drop_one(np.asfortranarray(X_float32), labels, method).p_value)
        results.append(fastsdr.fit((9 * X).astype("i2"), y, method, given=weights, dimension=1).directions)
    results.append(fastsdr.fit_batches(lambda: [(X_float32, y), (X_float32, y)], "ols_phd").directions)
    results.append(fastsdr.Moments().update(X_float32, y).update(X_float32, -y).fit("doc", dimension=1).directions)
    # Longer training amplifies rounding errors until they are visible in the predictions.
    with patch.object(fitting, "STEPS_PER_ROOT_VALUE", 0.4):
        results.append(fastsdr.fit(X_float32, y).predict(X_float32).astype(np.float32))
    return results


@pytest.mark.parametrize("lanes", ["4", "8"])
def test_interpreted_results_match_compiled_results(tmp_path, lanes):
    path = tmp_path / "results.npz"
    code = f"""
        import numpy
        from tests.test_compiling import compute_entry_point_results
        numpy.savez({str(path)!r}, *compute_entry_point_results())
    """
    run_python(code, NUMBA_DISABLE_JIT="1", FASTSDR_LANES=lanes, PYTHONWARNINGS="error::RuntimeWarning")
    with np.load(path) as interpreted_results:
        for interpreted, compiled in zip(interpreted_results.values(), compute_entry_point_results(), strict=True):
            # Summation order and fused multiply-adds differ. Eigenvectors and iterative fits amplify that rounding.
            assert_close(interpreted, compiled, 1e-5 if compiled.dtype == np.float32 else 1e-7)
