"""Replication of the simulations in chapter 6 of Lu's thesis "Sufficient Dimension Reduction" (2017).

python -m asv_bench.studies.chapter6
"""

from itertools import product

import numpy as np

import fastsdr

from . import designs
from .common import print_environment, print_table
from .timing import measure_seconds

RUN_COUNT = 1000
ALPHA = 0.01
METHODS = {"sir": "SIR", "save": "SAVE", "ols_phd": "pHdres, 1 + d"}

# Published results: the run counts for dimensions 0 to 4, and the mean and sd of |cosine| for each direction.
THESIS_MODELS = {
    ("example 1", "sir"): ([0, 991, 9, 0, 0], [(0.9999061, 7.67e-5)]),
    ("example 1", "save"): ([29, 969, 2, 0, 0], [(0.9998925, 8.54e-5)]),
    ("example 1", "ols_phd"): ([0, 987, 13, 0, 0], [(0.9999998, 1.18e-7)]),
    ("example 2", "sir"): ([0, 0, 987, 13, 0], [(0.998, 2.18e-3), (0.990, 6.66e-3)]),
    ("example 2", "save"): ([59, 932, 9, 0, 0], [(0.998, 1.85e-3), (0.968, 6.04e-2)]),
    ("example 2", "ols_phd"): ([0, 0, 0, 989, 11], [(0.995, 3.57e-3), (0.989, 8.34e-3), (0.989, 9.26e-3)]),
    ("example 3", "sir"): ([0, 978, 21, 1, 0], [(0.992, 5.85e-3), (0.417, 0.284)]),
    ("example 3", "save"): ([0, 906, 93, 1, 0], [(0.976, 2.15e-2), (0.989, 8.47e-3)]),
    ("example 3", "ols_phd"): ([0, 0, 984, 16, 0], [(0.963, 3.22e-2), (0.993, 5.32e-3)]),
}
# The indices of directions whose order is arbitrary.
EXCHANGEABLE_DIRECTIONS = {("example 2", "ols_phd"): [1, 2], ("example 3", "save"): [0, 1]}


def simulate_example(example):
    """Return `RUN_COUNT` data sets of `example`, as stacked X and y."""
    rng = np.random.default_rng(int(example[-1]))
    X, y, _ = zip(*(designs.draw_problem(rng, designs.THESIS_MODELS[example], n=400, p=5) for _ in range(RUN_COUNT)))
    return np.array(X), np.array(y)


def fit_all(X, y, method, test="normal"):
    """Fit the stacked data sets with the thesis's settings. With `test=None`, select the dimension by default."""
    slices = None if method == "ols_phd" else 20
    return fastsdr.fit_many(X, y, method, dimension=3 if test else None, slices=slices, test=test, alpha=ALPHA)


def summarize_fits(example, method, fits):
    """Return the run count for each dimension, and each direction's mean |cosine| with its target in the thesis."""
    dimensions = np.c_[fits.test.p_value > ALPHA, np.ones(RUN_COUNT)].argmax(axis=1) + (method == "ols_phd")
    targets = designs.draw_problem(np.random.default_rng(0), designs.THESIS_MODELS[example], n=1, p=5)[2]
    directions = fits.directions / np.linalg.norm(fits.directions, axis=1, keepdims=True)
    if (example, method) == ("example 2", "ols_phd"):  # the Hessian's eigenvectors are x1 + x2 and x1 - x2
        targets = targets @ [[1, 1, 1], [0, 1, -1]]
    cosines = abs(np.einsum("rpk,pt->rkt", directions, targets / np.linalg.norm(targets, axis=0)))
    exchangeable = EXCHANGEABLE_DIRECTIONS.get((example, method), [])
    mean_cosines = [
        cosines[:, exchangeable if index in exchangeable else [index], index].max(axis=1).mean()
        for index in range(targets.shape[1])
    ]
    return np.bincount(np.minimum(dimensions, 4), minlength=5), mean_cosines


def main():
    """Print the replicated and published results, and the total run time."""
    print_environment()
    datasets, rows = {example: simulate_example(example) for example in designs.THESIS_MODELS}, []
    cases = list(product(datasets, METHODS))
    for example, method in cases:
        counts, cosines = summarize_fits(example, method, fit_all(*datasets[example], method))
        published_counts, published_cosines = THESIS_MODELS[example, method]
        digits = 7 if example == "example 1" else 3
        columns = [
            counts,
            published_counts,
            [f"{mean:.{digits}f}" for mean in cosines],
            [f"{mean:.{digits}f}" for mean, _ in published_cosines],
        ]
        rows.append([example, METHODS[method], *(" ".join(map(str, column)) for column in columns)])
    print_table(["", "method", "runs with dimension 0 to 4", "thesis", "mean cosines", "thesis"], rows)
    correct_rates = [
        np.mean(fit_all(X, y, "ols_phd", None).dimension == len(designs.THESIS_MODELS[example][0]))
        for example, (X, y) in datasets.items()
    ]
    print("ols_phd selects the true dimension in", ", ".join(f"{rate:.1%}" for rate in correct_rates))
    for test, name in [("normal", "normal-theory"), (None, "general")]:
        seconds = measure_seconds(
            lambda test=test: [fit_all(*datasets[example], method, test) for example, method in cases], min_runs=2
        )
        print(f"All {RUN_COUNT * len(cases)} fits with {name} tests: {seconds:.2f} s")


if __name__ == "__main__":
    main()
