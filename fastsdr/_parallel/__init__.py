"""Manage threads: the package's thread pool, the thread limit of BLAS, and fork-safe locks."""

from .blas import MAX_SMALL_MATRIX_ORDER, enter_public_call, release_blas_limit
from .cpu_count import get_default_thread_count
from .locks import create_fork_safe_lock
from .pool import MIN_BLOCK_CYCLES, map_parallel, raise_if_cancelled, split_into_blocks

__all__ = [
    "MAX_SMALL_MATRIX_ORDER",
    "MIN_BLOCK_CYCLES",
    "create_fork_safe_lock",
    "enter_public_call",
    "get_default_thread_count",
    "map_parallel",
    "raise_if_cancelled",
    "release_blas_limit",
    "split_into_blocks",
]
