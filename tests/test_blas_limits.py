"""Test that large calls limit BLAS to one thread, and leave the host's setting unchanged when they return."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

from fastsdr._parallel import blas, enter_public_call, map_parallel, release_blas_limit

from .helpers import run_python


@contextmanager
def start_large_call():
    """Enter a large call on a new thread, and yield that thread's executor and a function that exits the call."""
    with ThreadPoolExecutor(1) as executor:
        stack = ExitStack()

        def exit_call():
            executor.submit(stack.close).result()

        executor.submit(stack.enter_context, enter_public_call(100, 100)).result()
        try:
            yield executor, exit_call
        finally:
            exit_call()


@pytest.fixture
def read_real_counts():
    """Set the process-wide OpenBLAS libraries to 3 threads, and return a reader that bypasses their controllers."""
    controller = ThreadpoolController().select(internal_api="openblas").select(threading_layer="pthreads")
    limited_paths = {library.filepath for library in blas._find_blas_libraries()}
    libraries = [library for library in controller.lib_controllers if library.filepath in limited_paths]
    if not libraries:
        pytest.skip("requires OpenBLAS with the pthreads threading layer")
    with controller.limit(limits=3):
        yield lambda: {library._get_symbol("openblas_get_num_threads")() for library in libraries}


def test_process_wide_limit_lasts_until_the_last_call_exits(read_real_counts):
    with ExitStack() as first_call:
        first_call.enter_context(enter_public_call(100, 100))
        with start_large_call():
            first_call.close()
            assert read_real_counts() == {1}
    assert read_real_counts() == {3}


@pytest.mark.parametrize("host_limit", [1, 2])
def test_host_block_that_outlasts_a_call_restores_the_original_count(read_real_counts, host_limit):
    with start_large_call() as (_, exit_call), threadpool_limits(host_limit, "blas"):
        assert read_real_counts() == {1}
        exit_call()
        assert read_real_counts() == {host_limit}
    assert read_real_counts() == {3}


def test_host_block_that_ends_during_a_call_is_not_reapplied(read_real_counts):
    with ExitStack() as host_block:
        host_block.enter_context(threadpool_limits(2, "blas"))
        with start_large_call():
            host_block.close()
            assert read_real_counts() == {1}
    assert read_real_counts() == {3}


def test_count_that_the_host_sets_during_a_call_is_kept(read_real_counts):
    with enter_public_call(100, 100):
        threadpool_limits(2, "blas")
    assert read_real_counts() == {2}


def test_user_code_inside_a_call_runs_with_the_host_count(read_real_counts):
    with enter_public_call(100, 100):
        with release_blas_limit():
            assert read_real_counts() == {3}
        assert read_real_counts() == {1}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_child_forked_during_a_call_controls_its_thread_count(read_real_counts):
    with start_large_call():
        if (child_pid := os.fork()) == 0:
            exit_code = 1
            try:
                with threadpool_limits(2, "blas"):
                    assert read_real_counts() == {2}
                exit_code = int(read_real_counts() != {3})
            finally:
                os._exit(exit_code)
    assert os.waitpid(child_pid, 0)[1] == 0


def test_any_host_thread_can_set_a_limit_after_a_call():
    """Run in a new process, where no thread owns the limit of OpenBLAS yet."""
    output = run_python(
        """
        from concurrent.futures import ThreadPoolExecutor
        from threadpoolctl import threadpool_info, threadpool_limits
        from tests.test_blas_limits import start_large_call

        def get_counts():
            return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

        def get_counts_under_limit():
            with threadpool_limits(3, "blas"):
                return get_counts()

        original_counts = get_counts()
        with start_large_call() as (_, exit_call):
            with threadpool_limits(1, "blas"):
                exit_call()
            print(get_counts() == original_counts, ThreadPoolExecutor().submit(get_counts_under_limit).result())
        """,
        OMP_NUM_THREADS="2",
    )
    assert output == "True {3}"


class MockPerThreadLibrary(threading.local):
    """A controller whose thread count belongs to the calling thread. A `local_count` of 0 selects the default of 4."""

    threading_layer = "openmp"
    local_count = 0

    def __init__(self, internal_api):
        self.internal_api = internal_api

    @property
    def num_threads(self):
        return self.local_count or 4

    def set_num_threads(self, num_threads):
        previous_count, self.local_count = self.local_count, num_threads
        return previous_count if self.internal_api == "mkl" else None


@pytest.fixture(params=["openblas", "mkl"])
def library(request, monkeypatch):
    """Return a `MockPerThreadLibrary` that replaces the loaded BLAS libraries."""
    if request.param == "openblas" and os.name == "nt":
        pytest.skip("OpenMP's thread count is process-wide on Windows")
    library = MockPerThreadLibrary(request.param)
    monkeypatch.setattr(blas, "_find_blas_libraries", lambda: [library])
    return library


def test_overlapping_calls_restore_the_count_of_each_thread(library):
    library.set_num_threads(3)
    with ExitStack() as first_call:
        first_call.enter_context(enter_public_call(100, 100))
        with start_large_call() as (executor, exit_call):
            assert (library.num_threads, executor.submit(lambda: library.num_threads).result()) == (1, 1)
            first_call.close()
            assert (library.num_threads, executor.submit(lambda: library.num_threads).result()) == (3, 1)
            exit_call()
            assert (library.num_threads, executor.submit(lambda: library.num_threads).result()) == (3, 4)


def test_pool_threads_are_limited_only_in_large_calls(library):
    barrier = threading.Barrier(2, timeout=20)  # Forces one item onto a pool thread.

    def get_thread_count(_):
        barrier.wait()
        return library.num_threads

    with enter_public_call(100, 100):
        assert map_parallel(get_thread_count, range(2), 2) == [1, 1]
    with enter_public_call(10, 2):
        assert map_parallel(get_thread_count, range(2), 2) == [4, 4]


def test_nested_calls_and_exceptions_restore_the_per_thread_count(library):
    with pytest.raises(KeyError), enter_public_call(100, 100):
        with release_blas_limit():
            assert library.num_threads == 4
        with enter_public_call(100, 100):
            pass
        assert library.num_threads == 1
        raise KeyError
    assert library.num_threads == 4
    if library.internal_api == "mkl":
        assert library.local_count == 0  # The thread still follows MKL's global setting.
