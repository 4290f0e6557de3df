"""The percentage of runs in which "auto" selects a direction although y is independent of X.

python -m asv_bench.studies.auto_false_positives [runs]
"""

import sys
from itertools import product

import numpy as np

import fastsdr

from .common import map_in_processes, print_table

RESPONSES = {
    "continuous": lambda rng, n: rng.normal(size=n),
    "counts": lambda rng, n: rng.poisson(2, n),
    "two classes": lambda rng, n: rng.random(n) < 0.5,
    "many classes": lambda rng, n: (np.arange(n) % min(n // 4, 12)).astype(str),
}
ROW_COUNTS = (20, 100, 500, 5000)
COLUMNS_PER_ROW = (0.01, 0.1, 1, 10)
MAX_SIZE = 5000 * 500  # limit on n * p; one fit of 5,000 x 5,000 takes minutes
SUBSAMPLED_SHAPE = (20_000, 2)  # has more rows than the subspace search uses
MAX_FULL_RUN_SIZE = 10_000  # for larger n * p, the run count decreases as 1 / sqrt(n * p)


def _count_false_positives(task):
    """Return the number of runs with a positive dimension, and the number of runs."""
    (n, p), response, max_run_count = task
    rng = np.random.default_rng([n, p, *response.encode()])
    run_count = max(round(max_run_count * min(MAX_FULL_RUN_SIZE / (n * p), 1) ** 0.5), 1)
    datasets = ((rng.standard_normal((n, p), np.float32), RESPONSES[response](rng, n)) for _ in range(run_count))
    return sum(fastsdr.fit(X, y).dimension > 0 for X, y in datasets), run_count


def main():
    """Print the false positive rate for each shape and response type."""
    max_run_count = int(sys.argv[1]) if sys.argv[1:] else 200
    shapes = sorted({(n, max(round(n * ratio), 1)) for n, ratio in product(ROW_COUNTS, COLUMNS_PER_ROW)})
    shapes = [(n, p) for n, p in shapes if n * p <= MAX_SIZE] + [SUBSAMPLED_SHAPE]
    counts = np.array(map_in_processes(_count_false_positives, product(shapes, RESPONSES, [max_run_count])))
    rows = [
        [f"{n:,} x {p:,}", row[0, 1], *(f"{100 * positive_count / run_count:.1f}" for positive_count, run_count in row)]
        for (n, p), row in zip(shapes, counts.reshape(len(shapes), len(RESPONSES), 2))
    ]
    print_table(["n x p", "runs", *RESPONSES], rows)
    print(f"Total: {counts[:, 0].sum()} of {counts[:, 1].sum()} runs")


if __name__ == "__main__":
    main()
