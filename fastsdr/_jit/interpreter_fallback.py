"""Interpret uncached kernels during the first public calls of a process, so that those calls skip compilation.

CPython runs each kernel until its cumulative cost is about that of compiling it. The cost is measured in array elements
passed, not in seconds, and all work stays on the calling thread while the fallback is active. Interpreted and compiled
kernels round differently; this way neither timing nor the thread count determines when the rounding changes.
"""

from dataclasses import dataclass

MAX_INTERPRETED_CALLS = 10  # Public calls per process that may interpret kernels.
MAX_INTERPRETED_SIZE = 2**25  # Elements of X. A larger call needs threads, so it disables the fallback.


@dataclass
class _FallbackState:
    """Process-wide state of the interpreter fallback."""

    call_count: int = 0
    is_disabled: bool = False
    had_cache_miss: bool = False  # Whether a called kernel was missing from the disk cache.


fallback_state = _FallbackState()


def record_public_call(element_count: float) -> None:
    """Count a public call on `element_count` elements, and disable the fallback if either limit is exceeded."""
    if not fallback_state.is_disabled:
        fallback_state.call_count += 1
        fallback_state.is_disabled = (
            fallback_state.call_count > MAX_INTERPRETED_CALLS or element_count > MAX_INTERPRETED_SIZE
        )


def disable_interpreter_fallback() -> None:
    """Compile kernels on all later calls. Call this before a loop that is certain to amortize compilation."""
    fallback_state.is_disabled = True


def is_interpreter_fallback_active() -> bool:
    """Return whether kernels may be interpreted: the fallback is enabled and a kernel was missing from the cache."""
    return fallback_state.had_cache_miss and not fallback_state.is_disabled
