"""Thread scaling of each entry point: milliseconds on one thread, and the speedup for each larger thread count.

python -m asv_bench.studies.thread_scaling [substrings, of which a call's name must contain one]
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from scipy import sparse

import fastsdr
from fastsdr._parallel import get_default_thread_count

from .common import print_environment, print_table
from .designs import make_benchmark_data
from .timing import measure_seconds


def iterate_calls():
    """Yield (name, call) for each benchmark. Every call accepts `threads`."""
    X, y = make_benchmark_data(10**6, 20)
    yield "sir, 1e6 x 20", partial(fastsdr.fit, X, y, "sir", dimension=2)
    yield "phd_residual, 1e6 x 20", partial(fastsdr.fit, X, y, "phd_residual", dimension=2)
    yield "save with dimension selection, 1e6 x 20", partial(fastsdr.fit, X, y, "save")
    yield "auto, 1e6 x 20", partial(fastsdr.fit, X, y)
    yield "`predict`, 1e6 x 20", partial(fastsdr.fit(X[:5000], y[:5000]).predict, X)
    yield "`transform`, 1e6 x 20", partial(fastsdr.fit(X, y, "sir", dimension=2).transform, X)
    yield "`bootstrap`, save, 10,000 x 20", partial(fastsdr.bootstrap, X[:10_000], y[:10_000], "save", dimension=2)
    stack = X[:800_000, :5].reshape(2000, 400, 5), y[:800_000].reshape(2000, 400)
    yield "`fit_many`, save with dimension selection, 2000 of 400 x 5", partial(fastsdr.fit_many, *stack, "save")
    frame = pd.DataFrame(np.digitize(X[:, :10], np.linspace(-2, 2, 19))).astype("category")
    yield "sir, 1e6 x 10 factors", partial(fastsdr.fit, frame, y, "sir", dimension=1)
    matrix = sparse.random_array((10**6, 500), density=0.02, format="csr", rng=0)
    yield "sir, sparse 1e6 x 500", partial(fastsdr.fit, matrix, y, "sir", dimension=1)
    X, y = make_benchmark_data(400_000, 256)
    yield "save, 400,000 x 256", partial(fastsdr.fit, X, y, "save", dimension=2)
    yield "sir, float32 400,000 x 256", partial(fastsdr.fit, X.astype(np.float32), y, "sir", dimension=2)
    yield (
        "save, 50,000 x 1000, 20 slices",
        partial(fastsdr.fit, *make_benchmark_data(50_000, 1000), "save", dimension=2, slices=20),
    )


def main():
    """Print the thread scaling table."""
    fastsdr.warm_up()
    print_environment()
    thread_counts = [2**power for power in range(get_default_thread_count().bit_length())]

    def measure_rows():
        """Yield the table row of each selected call."""
        for name, call in iterate_calls():
            if any(text in name for text in sys.argv[1:] or [""]):
                serial, *parallel = (
                    measure_seconds(partial(call, threads=count), min_seconds=0.2, min_runs=2)
                    for count in thread_counts
                )
                yield [name, f"{1e3 * serial:.3g}", *(f"{serial / seconds:.1f}" for seconds in parallel)]

    print_table(["call", "ms", *(f"{count} threads" for count in thread_counts[1:])], measure_rows())


if __name__ == "__main__":
    main()
