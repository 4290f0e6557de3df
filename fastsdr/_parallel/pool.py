"""Run kernels on a standard thread pool.

The threading layers of Numba's `parallel=True` abort the process on concurrent calls or after a fork. This pool
supports both.
"""

import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import Any

from .._jit import is_interpreter_fallback_active
from .blas import make_worker_blas_limit
from .cpu_count import get_default_thread_count

MIN_BLOCK_CYCLES = 1_000_000  # Minimum CPU cycles per block, to amortize the cost of waking a thread.
MAX_BLOCK_COUNT = 32  # Maximum number of ranges that `split_into_blocks` returns.

_worker_state = threading.local()


def split_into_blocks(n: int, cycles_per_item: float, min_block_size: int = 1) -> list[tuple[int, int]]:
    """Split `n` items into (start, stop) ranges of about equal size, whose number is a power of two.

    The ranges do not depend on the thread count, so sums over them are bitwise identical for any thread count.
    """
    max_block_count = min(int(n * cycles_per_item) // MIN_BLOCK_CYCLES, n // min_block_size, MAX_BLOCK_COUNT)
    if max_block_count < 2:
        return [(0, n)]
    block_count = 1 << (max_block_count.bit_length() - 1)
    return [(b * n // block_count, (b + 1) * n // block_count) for b in range(block_count)]


@cache
def _get_pool() -> ThreadPoolExecutor:
    """Return the process-wide thread pool. If all of its threads are busy, callers process their own items."""
    return ThreadPoolExecutor(os.cpu_count(), "fastsdr")


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: int | None
) -> list[Result]:
    """Return `[function(item) for item in items]`, computed on the calling thread and up to `threads - 1` others."""
    if (
        len(items) < 2
        or is_interpreter_fallback_active()
        or (worker_count := min(threads or get_default_thread_count(), len(items)) - 1) == 0
    ):
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    index_counter = itertools.count()
    cancel_event = threading.Event()
    limit_worker_blas = make_worker_blas_limit()

    def process_items() -> None:
        """Claim and process items until none remains or the call is canceled."""
        while (index := next(index_counter)) < len(items) and not cancel_event.is_set():
            results[index] = function(items[index])

    def run_worker() -> None:
        """Expose `cancel_event` to `raise_if_cancelled` on this pool thread, and process items."""
        _worker_state.cancel_event = cancel_event
        with limit_worker_blas():
            process_items()

    futures = []
    try:
        with suppress(RuntimeError):  # The pool rejects tasks during interpreter shutdown.
            for _ in range(worker_count):
                futures.append(_get_pool().submit(run_worker))
        process_items()
        for future in futures:
            if not future.cancel():
                future.result()
    finally:
        cancel_event.set()  # Stops the workers after an exception, including KeyboardInterrupt.
    return results


def raise_if_cancelled() -> None:
    """Raise CancelledError on a pool thread whose `map_parallel` call has exited. Call this often in a long task."""
    if hasattr(_worker_state, "cancel_event") and _worker_state.cancel_event.is_set():
        raise CancelledError


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
