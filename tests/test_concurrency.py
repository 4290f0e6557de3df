"""Test fastsdr inside a host process: threads, BLAS limits, forks, signals and imports."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import fastsdr
from fastsdr._kernels.slicing import write_slice_indices
from fastsdr._parallel import pool

from .helpers import make_problem, run_python, start_python, wait_for_output

requires_posix = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork and POSIX signals")

# Repeated fits of the same data may differ by rounding: a new process can interpret kernels that another has compiled,
# and BLAS can run on a different number of threads. Fits of different data differ by many orders of magnitude more.
ROUNDING_TOLERANCE = 1e-10


def make_large_problem(seed):
    """Return X and y large enough to use the thread pool and the BLAS limit."""
    return make_problem(30_000, 40, seed)


def fit_directions(X, y):
    return fastsdr.fit(X, y, "save", dimension=2, threads=2).directions


def test_concurrent_fits_match_serial_fits_and_restore_blas_threads():
    problems = [make_large_problem(seed) for seed in range(4)]
    expected = [fit_directions(X, y) for X, y in problems]
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(8) as executor:
        original_info = threadpool_info()
        actual = list(executor.map(lambda data: fit_directions(*data), problems * 4))
        assert threadpool_info() == original_info
    assert np.allclose(actual, expected * 4, rtol=0, atol=ROUNDING_TOLERANCE)


def test_large_calls_succeed_during_interpreter_shutdown():
    output = run_python("""
        import atexit, threading, numpy as np, fastsdr
        X = np.random.default_rng(0).normal(size=(200_000, 40))
        print_dimension = lambda: print(fastsdr.fit(X, X[:, 0], "sir", dimension=1, threads=2).dimension)
        threading.Thread(target=lambda: (threading.main_thread().join(), print_dimension())).start()
        atexit.register(print_dimension)
    """)
    assert output.split() == ["1", "1"]


def test_pool_size_is_bounded_by_cpu_count():
    for _ in range(4000):
        pool.map_parallel(abs, range(4), 4)
    assert sum(thread.name.startswith("fastsdr") for thread in threading.enumerate()) <= os.cpu_count()


def can_run_two_threads():
    """Return True if `map_parallel` runs two items concurrently. Otherwise the barrier times out."""
    barrier = threading.Barrier(2, timeout=20)
    return sorted(pool.map_parallel(lambda _: barrier.wait(), range(2), 2)) == [0, 1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", [pytest.param("fork", marks=requires_posix), "spawn"])
def test_child_process_can_use_threads_after_the_parent_has(start_method):
    X, y = make_large_problem(0)
    expected = fit_directions(X, y)
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as executor:
        actual = executor.submit(fit_directions, X, y).result(timeout=240)
        assert np.allclose(actual, expected, rtol=0, atol=ROUNDING_TOLERANCE)
        assert executor.submit(can_run_two_threads).result(timeout=60)


@requires_posix
def test_sigint_interrupts_a_long_call():
    process = start_python("""
        import signal, numpy as np, fastsdr
        signal.signal(signal.SIGINT, signal.default_int_handler)
        values = np.random.default_rng(0).normal(size=20_000_000)
        # Overlapping rows take minutes to fit but need little memory.
        X, y = np.lib.stride_tricks.sliding_window_view(values, 1000), values[999:]
        fit_subset = lambda: fastsdr.fit(X[:3000, :40], y[:3000], "sir", dimension=1, slices=[0]).directions
        expected = fit_subset()
        try:
            print("ready", flush=True)
            fastsdr.fit(X, y, "sir", dimension=1, slices=[0], threads=2)
        except KeyboardInterrupt:
            # The first fit may have been interpreted, which changes the rounding.
            print(np.allclose(fit_subset(), expected, rtol=0, atol=1e-9))
    """)
    assert process.stdout.readline() == "ready\n"
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    assert wait_for_output(process) == "True"


@requires_posix
def test_interrupt_at_any_time_raises_keyboard_interrupt():
    output = run_python("""
        import signal, numpy as np, fastsdr
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        X = np.random.default_rng(0).normal(size=(4000, 8))
        run_fits = lambda: [fastsdr.fit(X, X[:, 0] + X[:, 1] ** 2, method, threads=1) for method in ("sir", "auto")]
        fastsdr.warm_up()
        run_fits()
        exception_names = set()
        for delay in np.linspace(0.0001, 0.01, 800):
            try:
                signal.setitimer(signal.ITIMER_REAL, delay, 1)
                while True:
                    run_fits()
            except BaseException as error:
                signal.setitimer(signal.ITIMER_REAL, 0)
                exception_names.add(type(error).__name__)
        print(exception_names)
    """)
    assert output == "{'KeyboardInterrupt'}"


def test_returning_arrays_does_not_call_numba_unpickler():
    X, y = make_problem()
    fastsdr.warm_up()
    fastsdr.fit(X, y)
    executed_files = set()
    sys.setprofile(lambda frame, event, value: executed_files.add(frame.f_code.co_filename))
    try:
        fastsdr.fit(X, y, threads=1)
    finally:
        sys.setprofile(None)
    assert any(name.endswith("decorators.py") for name in executed_files)
    assert not any(name.endswith("serialize.py") for name in executed_files)


def test_exception_in_the_caller_cancels_pool_threads():
    start_barrier = threading.Barrier(2, timeout=20)
    calling_thread = threading.current_thread()
    completed_iterations = []

    def process_item(item):
        start_barrier.wait()
        if threading.current_thread() is calling_thread:
            raise KeyboardInterrupt
        for iteration in range(2000):
            pool.raise_if_cancelled()
            completed_iterations.append(iteration)
            time.sleep(0.005)

    with pytest.raises(KeyboardInterrupt):
        pool.map_parallel(process_item, range(2), 2)
    time.sleep(0.3)  # Lasts 60 iterations, so the pool thread has time to finish its current one.
    iteration_count = len(completed_iterations)
    time.sleep(0.3)
    assert len(completed_iterations) == iteration_count < 2000


def test_kernels_release_the_gil():
    """The main thread can observe a partially written output only if the kernel has released the GIL."""
    y = np.ones(20_000_000)
    slice_indices = np.zeros(len(y), np.uint32)
    write_slice_indices(y[:1], np.zeros(1), np.zeros(1, np.uint32))  # Compiles the kernel.
    thread = threading.Thread(target=write_slice_indices, args=(y, np.linspace(-1, 0, 31), slice_indices))
    thread.start()
    observed_endpoints = set()
    while thread.is_alive():
        observed_endpoints.add(tuple(slice_indices[[0, -1]].tolist()))
    assert (31, 0) in observed_endpoints


def test_small_calls_start_no_threads_and_import_no_optional_modules():
    output = run_python("""
        import sys, threading, numpy as np, fastsdr
        X = np.random.default_rng(0).normal(size=(400, 5))
        for method in ("auto", "sir", "save", "ols_phd"):
            fastsdr.fit(X, X[:, 0] + X[:, 1] ** 2, method).transform(X)
        optional_modules = {"threadpoolctl", "scipy.sparse", "sklearn", "pandas", "scipy.stats"}
        print(threading.active_count(), sorted(optional_modules & set(sys.modules)))
    """)
    assert output == "1 []"


@pytest.mark.parametrize(("extra", "dependency"), [("sklearn", "sklearn"), ("dask", "dask"), ("plot", "matplotlib")])
def test_import_error_names_the_missing_extra(extra, dependency):
    output = run_python(f"""
        import sys
        sys.modules["{dependency}"] = None
        try:
            import fastsdr.{extra}
        except ImportError as error:
            print(error)
    """)
    assert f'pip install ".[{extra}]"' in output


@requires_posix
def test_fork_waits_for_a_concurrent_moments_update():
    code = """
        import os, signal, threading, warnings, numpy, fastsdr
        warnings.simplefilter("ignore")
        fastsdr.warm_up()
        X = numpy.random.default_rng(0).normal(size=(100_000, 5))
        moments = fastsdr.Moments().update(X, X[:, 0].copy())
        stop_event = threading.Event()

        def update_until_stopped():
            while not stop_event.wait(1e-4):
                moments.update(X, X[:, 0].copy())

        threading.Thread(target=update_until_stopped).start()
        for _ in range(5):
            if (child_pid := os.fork()) == 0:
                signal.alarm(20)  # Terminates the child if it deadlocks.
                os._exit(moments.update(X, X[:, 0].copy()).n % len(X))
            print(os.waitpid(child_pid, 0)[1], end="")
        stop_event.set()
    """
    assert run_python(code) == "00000"


@requires_posix
@pytest.mark.parametrize("lazy_imports", ["normal", "all"])
def test_fork_does_not_deadlock_with_a_lock_holder_that_needs_the_compiler_and_pool(lazy_imports):
    code = """
        import os, signal, threading, time, warnings
        from fastsdr._parallel import create_fork_safe_lock, map_parallel
        from fastsdr._jit.numba_internals import global_compiler_lock
        warnings.simplefilter("ignore")
        signal.alarm(60)  # Terminates the process if it deadlocks.
        lock = create_fork_safe_lock()
        map_parallel(abs, range(2), 2)
        lock_acquired = threading.Event()

        def use_compiler_and_pool():
            with lock:
                lock_acquired.set()
                time.sleep(0.3)  # Lets the main thread enter the fork handlers.
                with global_compiler_lock:
                    map_parallel(abs, range(2), 2)

        threading.Thread(target=use_compiler_and_pool).start()
        lock_acquired.wait()
        if (child_pid := os.fork()) == 0:
            os._exit(0)
        print(os.waitpid(child_pid, 0)[1])
    """
    assert run_python(code, PYTHON_LAZY_IMPORTS=lazy_imports) == "0"
