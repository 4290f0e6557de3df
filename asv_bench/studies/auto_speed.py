"""The run time of `fit` and `predict` for the automatic method.

python -m asv_bench.studies.auto_speed
"""

from functools import partial

import numpy as np

import fastsdr

from .common import print_environment, print_table
from .timing import measure_seconds

# (n, p, class count). A class count of 0 means a continuous y.
CASES = [
    (1000, 10, 0),
    (1000, 10, 2),
    (1000, 30, 0),
    (100, 1000, 0),
    (3500, 784, 10),
    (10**6, 20, 0),
    (200_000, 768, 0),
]


def _measure_row(n, p, class_count):
    """Return the table row for one of `CASES`."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p), np.float32)
    y = X[:, 0] + (X[:, 1] + X[:, 2]) ** 2 + 0.2 * rng.normal(size=n)
    if class_count:
        y = (np.argsort(np.argsort(y)) * class_count // n).astype(str)
    fit_seconds = measure_seconds(partial(fastsdr.fit, X, y), min_runs=1)
    predict_seconds = measure_seconds(partial(fastsdr.fit(X, y).predict, X), min_seconds=0.2)
    response = f"{class_count} classes" if class_count else "continuous"
    return [f"{n:,} x {p:,}", response, f"{1e3 * fit_seconds:,.0f}", f"{1e3 * predict_seconds:.3g}"]


if __name__ == "__main__":
    print_environment()
    print_table(["n x p", "y", "`fit`, ms", "`predict`, ms"], (_measure_row(*case) for case in CASES))
