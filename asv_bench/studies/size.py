"""The size (type I error rate) of each test at the 5% level, with default slices.

python -m asv_bench.studies.size [runs] [substrings that the name of a table and case must contain]
"""

import sys
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import fastsdr
from fastsdr._estimators import NAMED_METHODS

from .common import map_in_processes, print_table
from .designs import STANDARDIZED_DISTRIBUTIONS

RESAMPLE_COUNT = 39  # makes P(p-value <= 5%) exactly 5% under the null
ALPHA = 0.05
MAX_COST_BY_METHOD = {"cume": 4, "phd_quadratic": 2}  # their permutation tests are too slow for costlier cases


class Case(NamedTuple):
    """A simulation in which y depends on `m` directions, and not on the last column of X."""

    name: str  # also seeds the generator
    draw: Callable  # draw(rng, method) returns X, y and keyword arguments
    m: int = 0
    cost: int = 1  # divides the run count


def draw_response(X, m, method, rng):
    """Return noise if m is 0, and otherwise a function of column 0 that `method` can detect, plus noise."""
    if not m:
        return rng.normal(size=len(X))
    return X[:, 0] ** (1 if method in ("sir", "cume") else 2) + 0.5 * rng.normal(size=len(X))


def draw_regular_data(distribution, is_weighted, m, n, p, rng, method):
    """Draw standardized columns, optionally with weights that depend on column 0."""
    X = STANDARDIZED_DISTRIBUTIONS[distribution](rng, (n, p))
    return X, draw_response(X, m, method, rng), {"weights": 1 + X[:, 0] ** 2 if is_weighted else None}


def make_regular_case(distribution="normal", is_weighted=False, m=0, n=1000, p=5, cost=1):
    """Return the `Case` for `draw_regular_data`."""
    name = f"m = {m}, {distribution}{', weighted' if is_weighted else ''}, {n} x {p}"
    return Case(name, partial(draw_regular_data, distribution, is_weighted, m, n, p), m, cost)


def _draw_nearly_collinear(rng, shape):
    """Return normal columns and a last column that equals their sum in all rows but the first."""
    X = rng.normal(size=shape)[:, 1:]
    return np.c_[X, X.sum(axis=1) + (np.arange(shape[0]) < 1)]


PREDICTORS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "lognormal": lambda rng, shape: rng.lognormal(size=shape),
    "2% ones": lambda rng, shape: rng.random(shape) < 0.02,
    "a dummy for one row": lambda rng, shape: np.c_[rng.normal(size=shape)[:, 1:], np.arange(shape[0]) < 1],
    "a dummy for five rows": lambda rng, shape: np.c_[rng.normal(size=shape)[:, 1:], np.arange(shape[0]) < 5],
    "collinear except in one row": _draw_nearly_collinear,
}
RESPONSES = {
    "normal": lambda rng, n: rng.normal(size=n),
    "lognormal": lambda rng, n: rng.lognormal(size=n),
    "a 2% class": lambda rng, n: rng.permutation(n) < 0.02 * n,
    "100 codes": lambda rng, n: rng.integers(100, size=n),
}
ROW_SAMPLERS = {
    "": lambda rng, y: slice(None),
    "each row three times": lambda rng, y: np.repeat(np.arange(len(y)), 3),
    "resampled": lambda rng, y: rng.integers(len(y), size=len(y)),
    "the class oversampled": lambda rng, y: np.r_[np.flatnonzero(~y), rng.choice(np.flatnonzero(y), len(y))],
}


def draw_independent_data(predictors, response, sampler, n, p, rng, method):
    """Draw independent X and y, and select their rows with `ROW_SAMPLERS[sampler]`."""
    X, y = PREDICTORS[predictors](rng, (n, p)), RESPONSES[response](rng, n)
    row_indices = ROW_SAMPLERS[sampler](rng, y)
    return X[row_indices], y[row_indices], {}


def make_stress_case(predictors, response, n, p, sampler="", cost=2):
    """Return the `Case` for `draw_independent_data`."""
    name = f"X: {predictors}, y: {response}, {n} x {p}{', ' if sampler else ''}{sampler}"
    return Case(name, partial(draw_independent_data, predictors, response, sampler, n, p), cost=cost)


def draw_three_levels(distribution, m, rng, method):
    """Draw a conditioning factor with three levels of unequal size, which differ in the means of X and y."""
    levels = rng.choice(3, 1000, p=[0.5, 0.3, 0.2])
    X = STANDARDIZED_DISTRIBUTIONS[distribution](rng, (1000, 5))
    return X + levels[:, None], draw_response(X, m, method, rng) + levels, {"given": levels}


def draw_small_levels(level_size, rng, method):
    """Draw independent X and y, with a conditioning factor that has `level_size` rows per level."""
    return rng.normal(size=(600, 3)), rng.normal(size=600), {"given": np.arange(600) // level_size}


def draw_lognormal_weights(rng, method):
    """Draw independent X and y, with weights exp(1.5 * X[:, 0])."""
    X = rng.normal(size=(200, 3))
    return X, rng.normal(size=200), {"weights": np.exp(1.5 * X[:, 0])}


def draw_class_weights(minority_size, p, rng, method):
    """Draw X and an independent binary y, with weights that balance the two classes."""
    y = np.arange(1000) < minority_size
    return rng.normal(size=(1000, p)), y, {"weights": np.where(y, 1000 / minority_size, 1)}


def run_dimension_test(null, X, y, method, options, m, rng):
    """Return whether `dimension_test` rejects dimension m."""
    test = fastsdr.dimension_test(
        X, y, method, null=null, max_dimension=m, resamples=RESAMPLE_COUNT, rng=rng, **options
    )
    return test.p_value[m] <= ALPHA


def run_default_test(X, y, method, options, m, rng):
    """Return whether the default test rejects dimension m. For "ols_phd", test the least-squares direction."""
    if method == "ols_phd":
        return "least squares" in fastsdr.fit(X, y, method, alpha=ALPHA, **options).found_by
    return run_dimension_test(None, X, y, method, options, m, rng)


def run_coordinate_test(X, y, method, options, m, rng):
    """Return whether `coordinate_test` rejects for the last two columns."""
    return fastsdr.coordinate_test(X, y, method, drop=[-2, -1], **options).p_value <= ALPHA


def run_drop_one_test(X, y, method, options, m, rng):
    """Return whether `drop_one` rejects for the last column."""
    return fastsdr.drop_one(X, y, method, **options).p_value[-1] <= ALPHA


run_permutation_test = partial(run_dimension_test, "permutation")

DISTRIBUTION_CASES = [
    make_regular_case(distribution, is_weighted)
    for is_weighted in (False, True)
    for distribution in ("normal", "uniform", "laplace", "exponential")
] + [make_regular_case(m=1)]
SHAPE_CASES = [
    make_regular_case(m=m, n=n, p=p, cost=cost)
    for n, p, cost in [(200, 5, 1), (1000, 50, 4), (4000, 200, 8)]
    for m in (0, 1)
]
# Cases in which duplicates or a few high-leverage rows dominate the statistic.
HIGH_LEVERAGE_CASES = [
    make_stress_case("normal", "normal", 200, 10, "each row three times"),
    make_stress_case("normal", "normal", 400, 10, "resampled"),
    make_stress_case("normal", "a 2% class", 1000, 5, "the class oversampled"),
    make_stress_case("2% ones", "a 2% class", 3000, 1),
    make_stress_case("2% ones", "a 2% class", 3000, 20, cost=4),
    make_stress_case("lognormal", "a 2% class", 1000, 3),
    make_stress_case("lognormal", "a 2% class", 1000, 20, cost=4),
    make_stress_case("lognormal", "lognormal", 300, 10),
    make_stress_case("a dummy for one row", "normal", 500, 5),
    make_stress_case("a dummy for five rows", "a 2% class", 500, 5),
    make_stress_case("collinear except in one row", "normal", 500, 5),
    make_stress_case("normal", "100 codes", 2000, 5),
]
SMALL_SAMPLE_CASES = [
    make_stress_case("normal", "normal", 30, 11),
    make_stress_case("normal", "normal", 120, 100, cost=4),
]
CLASS_WEIGHT_CASES = [
    Case(f"weights that balance a class of {size}, 1000 x {p}", partial(draw_class_weights, size, p), cost=cost)
    for size, p, cost in [(20, 5, 2), (100, 5, 2), (50, 20, 4)]
]
LOGNORMAL_WEIGHT_CASE = Case("weights exp(1.5 x1), 200 x 3", draw_lognormal_weights)
GIVEN_LEVEL_CASES = [
    Case(f"m = {m}, {distribution}, 1000 x 5, given three levels", partial(draw_three_levels, distribution, m), m)
    for m, distribution in [(0, "normal"), (1, "normal"), (0, "exponential")]
] + [
    Case(f"m = 0, normal, 600 x 3, given levels of {size} rows", partial(draw_small_levels, size), cost=4)
    for size in (6, 20)
]
METHODS_WITH_TESTS = [name for name, method in NAMED_METHODS.items() if method.test and name != "ols_phd"]
# Each table is (the test function, the methods, the cases).
TABLES = {
    "default test": (run_default_test, list(NAMED_METHODS), DISTRIBUTION_CASES + SHAPE_CASES),
    "default test, stress cases": (
        run_default_test,
        list(NAMED_METHODS),
        HIGH_LEVERAGE_CASES + SMALL_SAMPLE_CASES + CLASS_WEIGHT_CASES,
    ),
    "partial test": (run_default_test, ["sir", "save"], GIVEN_LEVEL_CASES),
    "coordinate test": (run_coordinate_test, ["sir", "save"], DISTRIBUTION_CASES + GIVEN_LEVEL_CASES),
    "drop_one": (run_drop_one_test, ["sir", "save"], HIGH_LEVERAGE_CASES + CLASS_WEIGHT_CASES),
    "permutation test": (run_permutation_test, METHODS_WITH_TESTS, [*DISTRIBUTION_CASES, LOGNORMAL_WEIGHT_CASE]),
}


def measure_rejection_rate(run_test, method, case, max_run_count):
    """Return the rejection rate of `run_test` on `case` in percent, or NaN if `method` raises ValueError."""
    rng = np.random.default_rng(zlib.crc32((method + case.name).encode()))
    run_count, rejection_count = max_run_count // case.cost, 0
    for _ in range(run_count):
        X, y, options = case.draw(rng, method)
        try:
            rejection_count += run_test(X, y, method, options, case.m, rng)
        except ValueError:
            return np.nan
    return 100 * rejection_count / run_count


def _compute_cell(task):
    """Format the rejection rate for one test, method and case."""
    run_test, method, case, max_run_count = task
    if case.cost > MAX_COST_BY_METHOD.get(method, np.inf):
        return "-"
    rejection_rate = measure_rejection_rate(run_test, method, case, max_run_count)
    return "unsupported" if np.isnan(rejection_rate) else f"{rejection_rate:.1f}"


def main():
    """Print each table, restricted to the cases that match the command line."""
    max_run_count = int(sys.argv[1]) if sys.argv[1:] else 2000
    for title, (run_test, methods, all_cases) in TABLES.items():
        cases = [case for case in all_cases if all(text in f"{title} {case.name}" for text in sys.argv[2:])]
        if cases:
            tasks = [(run_test, method, case, max_run_count) for case in cases for method in methods]
            cells = iter(map_in_processes(_compute_cell, tasks))
            rows = [[case.name, max_run_count // case.cost, *(next(cells) for _ in methods)] for case in cases]
            print_table([title, "runs", *methods], rows)


if __name__ == "__main__":
    main()
