"""Wall-clock timing. This module does not import fastsdr, so it works with any revision of it."""

import time

BLAS_IDLE_SECONDS = 0.25  # BLAS worker threads busy-wait for less than this after a call


def measure_seconds(function, min_seconds=1.0, min_runs=3):
    """Return the minimum run time of `function` after a warm-up call, over at least `min_runs` and `min_seconds`."""
    function()
    time.sleep(BLAS_IDLE_SECONDS)
    durations, deadline = [], time.perf_counter() + min_seconds
    while len(durations) < min_runs or time.perf_counter() < deadline:
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)
