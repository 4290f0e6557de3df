"""Limit BLAS to one thread during a large call. Idle BLAS threads busy-wait, and BLAS sums depend on their number."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial

lazy from threadpoolctl import LibController, ThreadpoolController

from .._jit import record_public_call
from .process_blas_limit import ProcessBlasLimit

MAX_SMALL_MATRIX_ORDER = 32  # Largest matrix order for which BLAS starts no threads.
MAX_SMALL_TEST_COLUMNS = 6  # Largest p for which the matrices of a hypothesis test count as small.
MAX_SMALL_TABLE_SIZE = 2**15  # Largest n * p of a call that does not limit BLAS.


@cache
def _find_blas_libraries() -> list[LibController]:
    """Return the threadpoolctl controllers of the loaded BLAS libraries."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _has_per_thread_count(library: LibController) -> bool:
    """Return whether threadpoolctl sets the thread count of `library` for the calling thread only."""
    if library.internal_api == "openblas":  # The thread count of Visual C++'s OpenMP is process-wide.
        return library.threading_layer == "openmp" and sys.platform != "win32"
    return bool(library.internal_api == "mkl")


def _list_process_wide_libraries() -> list[LibController]:
    """Return the BLAS libraries that have one thread count for the whole process."""
    return [library for library in _find_blas_libraries() if not _has_per_thread_count(library)]


class _ThreadBlasLimit(threading.local):
    """A limit of one thread on the libraries that have a thread count per calling thread."""

    def __init__(self) -> None:
        self.is_active = False
        self._original_counts: list[tuple[LibController, int]] = []

    def set_active(self, is_active: bool) -> None:
        """Limit the libraries on the current thread, or restore their thread counts if `is_active` is False."""
        self.is_active = is_active
        if is_active:
            for library in filter(_has_per_thread_count, _find_blas_libraries()):
                if (count := library.num_threads or 1) > 1:
                    previous_count = library.set_num_threads(1)
                    # MKL returns the thread's own setting, which is 0 if the thread follows the global setting.
                    self._original_counts.append((library, previous_count if library.internal_api == "mkl" else count))
        else:
            while self._original_counts:
                library, count = self._original_counts.pop()
                library.set_num_threads(count)


_process_limit = ProcessBlasLimit(_list_process_wide_libraries)
_thread_limit = _ThreadBlasLimit()
_NO_LIMIT = nullcontext()


@contextmanager
def _override_limits(holds_process_limit: bool, holds_thread_limit: bool) -> Iterator[None]:
    """Make the current thread hold or release each limit within the block."""
    held_process_limit, held_thread_limit = _process_limit.is_holder(), _thread_limit.is_active
    try:
        _process_limit.set_holder(holds_process_limit)
        _thread_limit.set_active(holds_thread_limit)
        yield
    finally:
        _thread_limit.set_active(held_thread_limit)
        _process_limit.set_holder(held_process_limit)


def is_small_call(n: float, p: int, runs_tests: bool) -> bool:
    """Return whether a call on `n` rows of `p` columns needs no BLAS limit. See `enter_public_call`."""
    return p <= (MAX_SMALL_TEST_COLUMNS if runs_tests else MAX_SMALL_MATRIX_ORDER) and n * p <= MAX_SMALL_TABLE_SIZE


def enter_public_call(n: float, p: int, runs_tests: bool = False) -> AbstractContextManager[None]:
    """Record a public call on `n` rows of `p` columns, and return a context that limits BLAS unless the call is small.

    Set `runs_tests` if the call runs hypothesis tests, whose matrices are larger for the same `p`.
    """
    record_public_call(n * p)
    if is_small_call(n, p, runs_tests):
        return _NO_LIMIT
    return _override_limits(holds_process_limit=True, holds_thread_limit=True)


def release_blas_limit() -> AbstractContextManager[None]:
    """Return a context in which the current thread releases the BLAS limit, to run user code inside a public call."""
    return _override_limits(holds_process_limit=False, holds_thread_limit=False)


def make_worker_blas_limit() -> Callable[[], AbstractContextManager[None]]:
    """Return a factory of contexts that give a pool thread the per-thread BLAS limit of the current thread.

    A pool thread does not hold the process-wide limit, because it can outlive an interrupted call.
    """
    if not _thread_limit.is_active:
        return nullcontext
    return partial(_override_limits, holds_process_limit=False, holds_thread_limit=True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_process_limit.reset_after_fork)
