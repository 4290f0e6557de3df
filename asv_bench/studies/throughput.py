"""Run time and memory of dimension tests, the automatic method, streams and `fit_many`, relative to baseline.

python -m asv_bench.studies.throughput [--billion] [--baseline FILE.py]
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import fastsdr
from fastsdr._estimators import NAMED_METHODS
from fastsdr.sklearn import SAVE

from .common import print_environment, print_table
from .compare import add_baseline_argument, load_baseline
from .designs import make_benchmark_data
from .timing import measure_seconds


def _measure_row(name, call, baseline_name, baseline_call, row_count=1):
    """Return a table row with the times of `call` and `baseline_call`, each divided by `row_count`, and their ratio."""
    ms, baseline_ms = (1e3 * measure_seconds(function) / row_count for function in (call, baseline_call))
    ratio = f"{ms / baseline_ms:.2f}" if ms > baseline_ms / 10 else f"1/{baseline_ms / ms:.0f}"
    return [name, f"{ms:.3g}", baseline_name, f"{baseline_ms:.3g}", ratio]


def _fit_stream(X, y, slices, batch_size):
    """Fit SAVE from `Moments` that are updated with `batch_size` rows at a time."""
    moments = fastsdr.Moments(slices, threads=1)
    for start in range(0, len(y), batch_size):
        moments.update(X[start : start + batch_size], y[start : start + batch_size])
    return moments.fit("save", dimension=2)


def _sum_outer_products(X):
    """Accumulate X.T @ X one row at a time."""
    total = np.zeros((X.shape[1],) * 2)
    for x in X:
        total += np.outer(x, x)


def measure_ratios(baseline):
    """Yield a table row for each call and its baseline."""
    (X, y), A = make_benchmark_data(100_000, 20), make_benchmark_data(100_000, 210)[0]
    for method in ("save", "phd_residual"):
        tests = partial(fastsdr.dimension_test, X, y, method, max_dimension=3)
        yield _measure_row(
            f"General {method} tests for m = 0 to 3, 1e5 x 20", tests, "`A.T @ A`, 1e5 x 210", lambda: A.T @ A
        )
    X, y = make_benchmark_data(200_000, 200)
    for method in ("sir", "save"):
        fit = partial(fastsdr.fit, X, y, method)
        yield _measure_row(
            f"{method} with dimension selection, 2e5 x 200", fit, "`dimension=2`", partial(fit, dimension=2)
        )
    fit = partial(fastsdr.fit, *make_benchmark_data(10**6, 50), "save", dimension=2, slices=20)
    yield _measure_row("save on one thread, 1e6 x 50", partial(fit, threads=1), "two threads", partial(fit, threads=2))
    X, y = make_benchmark_data(10**6, 20)
    fit_in_memory = partial(fastsdr.fit, X, y, "save", dimension=2, slices=10, threads=1)
    yield _measure_row("auto, 1e6 x 20", partial(fastsdr.fit, X, y), "NumPy SAVE", partial(baseline["save"], X, y, 20))
    yield _measure_row(
        "`fastsdr.sklearn.SAVE`, 1e6 x 20",
        partial(SAVE(2, slices=10).fit, X, y),
        "`fit`",
        partial(fit_in_memory, threads=None),
    )
    for name, slices in [("`Moments(cut_points)`", fit_in_memory().cut_points), ("`Moments()`", None)]:
        yield _measure_row(
            f"{name}, 100 batches of 1e4 x 20",
            partial(_fit_stream, X, y, slices, 10_000),
            "`fit` on one thread",
            fit_in_memory,
        )
        row_by_row = partial(_fit_stream, X[:20_000], y[:20_000], slices, 1)
        yield _measure_row(
            f"{name}, one row of 20",
            row_by_row,
            "`S += np.outer(x, x)`",
            partial(_sum_outer_products, X[:20_000]),
            20_000,
        )
    X, y = make_benchmark_data(800_000, 5)
    X, y = X.reshape(2000, 400, 5), y.reshape(2000, 400)
    fit_many = partial(fastsdr.fit_many, X, y, "save", dimension=2, slices=20)
    yield _measure_row(
        "`fit_many`, 2000 of 400 x 5",
        fit_many,
        "a loop over NumPy SAVE",
        lambda: [baseline["save"](*problem, 20) for problem in zip(X, y)],
    )


def print_selection_overhead():
    """Print the time of a fit that selects the dimension relative to one with `dimension=2`, at 1e6 rows."""
    methods = [name for name, method in NAMED_METHODS.items() if method.test]
    rows = []
    for p in (5, 20, 50, 200):
        fits = [partial(fastsdr.fit, *data, method) for data in [make_benchmark_data(10**6, p)] for method in methods]
        rows.append(
            [
                p,
                *(
                    f"{measure_seconds(fit, 0.2, 2) / measure_seconds(partial(fit, dimension=2), 0.2, 2):.1f}"
                    for fit in fits
                ),
            ]
        )
    print_table(["p", *methods], rows)


def _run_python(code, **environment):
    """Run `code` in a new interpreter with additional `environment` variables, and return its output."""
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, check=True, capture_output=True, text=True
    ).stdout


def measure_extra_memory(n, p, method):
    """Return the result of `_measure_peak_growth` in a new process."""
    code = f"from {__spec__.name} import _measure_peak_growth; print(_measure_peak_growth({n}, {p}, {method!r}))"
    return float(_run_python(code, MALLOC_MMAP_THRESHOLD_="131072"))


def _measure_peak_growth(n, p, method):
    """Return the growth of peak resident memory during one fit, as a fraction of the size of X. Requires Linux."""

    def read_kilobytes(field):
        """Return the value of `field` in /proc/self/status."""
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0])

    (X, y), options = make_benchmark_data(n, p), {} if method == "auto" else {"dimension": 2}
    fastsdr.fit(X[:50_000], y[:50_000], method, **options)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read_kilobytes("VmRSS:")
    fastsdr.fit(X, y, method, **options)
    return 1024 * (read_kilobytes("VmHWM:") - before) / X.nbytes


def stream_billion_rows():
    """Yield the row count, the time spent in `Moments.update` and the peak memory after 1e7, 1e8 and 1e9 rows."""
    rng, moments, X, update_seconds = np.random.default_rng(0), fastsdr.Moments(), np.empty((10**6, 10)), 0
    for batch in range(1, 1001):
        rng.random(out=X)
        y, start = X[:, 0] + X[:, 1] + 0.1 * X[:, 9] * rng.choice([-1, 1], 10**6), time.perf_counter()
        moments.update(X, y)
        update_seconds += time.perf_counter() - start
        if batch in (10, 100, 1000):
            yield [
                f"{moments.n:,}",
                f"{update_seconds:.1f}",
                resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
            ]


def main():
    """Print the tables that the command line selects."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--billion", action="store_true", help="only stream 1e9 rows of 10 predictors")
    add_baseline_argument(parser)
    arguments = parser.parse_args()
    print_environment()
    if arguments.billion:
        print_table(["rows", "seconds in `update`", "peak memory of the process, MB"], stream_billion_rows())
        return
    print_table(["call", "ms", "baseline", "ms", "ratio"], measure_ratios(load_baseline(arguments.baseline)))
    print_selection_overhead()
    cases = [(4 * 10**6, 40, "sir"), (4 * 10**6, 40, "save"), (4 * 10**6, 40, "phd_residual"), (10**6, 20, "auto")]
    print_table(
        ["fit", "extra memory, as a fraction of X"],
        [[f"{method}, {n:,} x {p}", f"{measure_extra_memory(n, p, method):.1%}"] for n, p, method in cases],
    )


if __name__ == "__main__":
    main()
