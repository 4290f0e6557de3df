"""Time `fastsdr.compiled` beside hand-written Numba loops: python -m asv_bench.studies.compiled_calls

The hand-written loops are inlined, and validate nothing. Runs are interleaved, and each time is the minimum.
"""

import time

import numpy as np

from ..benchmarks.compiled_calls import ROW_COUNT, make_predict_call, make_transform_calls, make_update_calls

SECONDS_PER_CASE = 0.5


def measure_row_nanoseconds(*calls):
    """Return the minimum time per row of each of `calls`, over interleaved runs."""
    for call in calls:
        call()
    minima, deadline = np.full(len(calls), np.inf), time.perf_counter() + SECONDS_PER_CASE
    while time.perf_counter() < deadline:
        for index, call in enumerate(calls):
            start = time.perf_counter_ns()
            call()
            minima[index] = min(minima[index], time.perf_counter_ns() - start)
    return minima / ROW_COUNT


def main():
    """Print the time per row of each call, and its ratio to the hand-written loop."""
    cases = {
        f"transform_row, p={p}, dimension={dimension}": make_transform_calls(p, dimension)
        for p, dimension in [(4, 1), (12, 1), (12, 2), (50, 3)]
    }
    cases |= {f"update_moments, p={p}": make_update_calls(p) for p in (4, 12, 50)}
    print(f"{'call':36}{'fastsdr ns':>12}{'by hand ns':>12}{'ratio':>8}")
    for name, calls in cases.items():
        library_time, reference_time = measure_row_nanoseconds(*calls)
        print(f"{name:36}{library_time:12.1f}{reference_time:12.1f}{library_time / reference_time:8.2f}")
    print(f"{'predict_row, p=12':36}{measure_row_nanoseconds(make_predict_call(12))[0]:12.1f}")


if __name__ == "__main__":
    main()
