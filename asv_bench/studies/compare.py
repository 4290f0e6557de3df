"""Fit time compared with optimized NumPy, statsmodels and the roofline bound of the hardware.

python -m asv_bench.studies.compare [--quick] [--no-statsmodels] [--methods ...] [--baseline FILE.py]
"""

import argparse
import runpy
from functools import cache, partial
from pathlib import Path

import numpy as np

import fastsdr
from fastsdr._parallel import get_default_thread_count, map_parallel

from .common import print_environment, print_table
from .designs import make_benchmark_data
from .timing import measure_seconds

SHAPES = [(400, 5), (10_000, 10), (10**6, 10), (10**6, 50), (200_000, 200), (50_000, 1000)]
METHODS = ["sir", "save", "phd_residual"]
SLICE_COUNT = 20
DEFAULT_BASELINE = Path(__file__).with_name("numpy_baseline.py")
MIN_ROOFLINE_SIZE = 10**7  # a smaller X may fit in the CPU cache, where the memory bandwidth is not a bound


@cache
def measure_peak_rates():
    """Return the memory bandwidth in bytes/s (from np.max) and the FLOP/s (from BLAS), on all threads."""
    chunks, matrix = np.array_split(np.ones(2**26), get_default_thread_count()), np.ones((2500, 2500))
    bandwidth = 2**29 / measure_seconds(lambda: map_parallel(np.max, chunks, None))
    return bandwidth, 2 * 2500**3 / measure_seconds(lambda: matrix @ matrix)


def format_roofline_fraction(X, seconds, pass_count=1):
    """Format the roofline bound as a percentage of `seconds`, or return "-" for a small X.

    The bound per pass is the longer of reading X once and computing its Gram matrix at peak FLOP/s.
    """
    if X.size < MIN_ROOFLINE_SIZE:
        return "-"
    (n, p), (bandwidth, flops) = X.shape, measure_peak_rates()
    return f"{pass_count * max(X.nbytes / bandwidth, n * p * (p + 1) / flops) / seconds:.0%}"


def _fit_statsmodels(method, X, y):
    """Fit the statsmodels implementation of `method`."""
    from statsmodels.regression.dimred import PHD, SAVE, SIR

    if method == "phd_residual":
        return PHD(y, X).fit(resid=True)
    return (SIR if method == "sir" else SAVE)(y, X).fit(slice_n=len(y) // SLICE_COUNT)


def add_baseline_argument(parser):
    """Add the --baseline option to `parser`."""
    parser.add_argument("--baseline", default=DEFAULT_BASELINE, help="a file with the functions of numpy_baseline.py")


def load_baseline(path):
    """Return the function fit_<method> of the file at `path` for each of `METHODS`, by method name."""
    namespace = runpy.run_path(str(path))
    return {method: namespace[f"fit_{method}"] for method in METHODS}


def _measure_row(X, y, method, baselines, use_statsmodels):
    """Check the eigenvalues of `method` against the first baseline, and return its table row."""
    options, pass_count = ({}, 2) if "phd" in method else ({"slices": SLICE_COUNT}, 1)
    fit = partial(fastsdr.fit, X, y, method, dimension=2, **options)
    baseline_fits = [partial(baseline[method], X, y, **options) for baseline in baselines]
    np.testing.assert_allclose(fit().eigenvalues, baseline_fits[0]()[0], atol=1e-9)
    seconds = measure_seconds(fit)
    numpy_speedups = " / ".join(f"{measure_seconds(call, min_runs=2) / seconds:.1f}" for call in baseline_fits)
    statsmodels_speedup = "-"
    if use_statsmodels:
        statsmodels_speedup = f"{measure_seconds(partial(_fit_statsmodels, method, X, y), 0.3, 1) / seconds:.0f}"
    roofline = format_roofline_fraction(X, seconds, pass_count)
    return [f"{len(X):,} x {X.shape[1]}", method, f"{1e3 * seconds:.3g}", numpy_speedups, statsmodels_speedup, roofline]


def main():
    """Print the comparison table."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--quick", action="store_true", help="use only the two smallest shapes")
    parser.add_argument("--no-statsmodels", action="store_true")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    add_baseline_argument(parser)
    arguments = parser.parse_args()
    baselines = [load_baseline(path) for path in dict.fromkeys([DEFAULT_BASELINE, arguments.baseline])]
    print_environment()
    rows = []
    for shape in SHAPES[:2] if arguments.quick else SHAPES:
        X, y = make_benchmark_data(*shape)
        rows += [_measure_row(X, y, method, baselines, not arguments.no_statsmodels) for method in arguments.methods]
    header = ["n x p", "method", "ms", "speedup over NumPy", "speedup over statsmodels", "fraction of roofline"]
    print_table(header, rows)
    if not arguments.quick:
        bandwidth, flops = measure_peak_rates()
        print(f"Roofline: {bandwidth / 1e9:.0f} GB/s and {flops / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    main()
