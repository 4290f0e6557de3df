"""Latency of one prediction, beside LightGBM's. Run with `python -m asv_bench.studies.serving`."""

import time
import timeit

import lightgbm
import numpy as np

from ..benchmarks.serving import make_single_row_calls

DURATION_SECONDS = 2.0
CALLS_PER_TIMING = 20


def measure_interleaved(calls):
    """Return the minimum seconds per call by name. The calls take turns, so that a change in load affects them all."""
    seconds = dict.fromkeys(calls, np.inf)
    for call in calls.values():
        call()
    deadline = time.perf_counter() + DURATION_SECONDS
    while time.perf_counter() < deadline:
        for name, call in calls.items():
            seconds[name] = min(seconds[name], timeit.timeit(call, number=CALLS_PER_TIMING) / CALLS_PER_TIMING)
    return seconds


def main():
    """Print the latency of each call, and its speed relative to LightGBM."""
    seconds = measure_interleaved(make_single_row_calls())
    print(f"LightGBM {lightgbm.__version__}: 100 trees of 31 leaves, one thread, one row of 12 numeric columns\n")
    print("| Call | Microseconds | Speed relative to LightGBM |\n|---|---|---|")
    for name, duration in seconds.items():
        print(f"| {name} | {duration * 1e6:.1f} | {seconds['LightGBM, numeric row'] / duration:.2f} |")


if __name__ == "__main__":
    main()
