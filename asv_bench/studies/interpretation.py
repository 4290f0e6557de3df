"""Bootstrap coverage, the size and power of `drop_one` for "auto", and the run time of both and of `predict`.

python -m asv_bench.studies.interpretation coverage|debiased|drop_one|speed [runs]
"""

import argparse
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit

import fastsdr

from .common import map_in_processes, print_environment, print_table
from .timing import measure_seconds

COLUMN_COUNT = 6
_LAGS = abs(np.subtract.outer(np.arange(COLUMN_COUNT), np.arange(COLUMN_COUNT)))
MIXING_MATRIX = np.linalg.cholesky(0.4**_LAGS).T  # gives correlated columns with variance 1

SOURCE_DISTRIBUTIONS = {
    "normal": lambda rng, n: rng.normal(size=(n, COLUMN_COUNT)),
    "skewed": lambda rng, n: (rng.gamma(4, size=(n, COLUMN_COUNT)) - 4) / 2,
}
# By (method label, dimension): y as a function of the indices u and standard normal noise e.
LINKS = {
    ("sir", 1): lambda u, e: u[0] + np.sin(u[0]) + 0.7 * e,
    ("sir", 2): lambda u, e: u[0] / (0.5 + (u[1] + 1.5) ** 2) + 0.2 * e,
    ("save", 1): lambda u, e: u[0] ** 2 + 0.5 * e,
    ("save", 2): lambda u, e: u[0] ** 2 + u[1] ** 2 + 0.3 * e,
    ("auto", 1): lambda u, e: u[0] + np.sin(u[0]) + 0.7 * e,
    ("auto", 2): lambda u, e: u[0] + u[1] ** 2 + 0.5 * e,
    ("auto, classes", 1): lambda u, e: 2 * u[0] + e > 0,
    ("auto, classes", 2): lambda u, e: u[0] + u[1] ** 2 + 0.5 * e > 1,
}
# The ways in which column 1 affects y. Columns 2 and later are irrelevant.
EFFECTS = {
    "linear term": lambda X, e: X[:, 0] + 0.5 * X[:, 1] + e,
    "quadratic term": lambda X, e: X[:, 0] + 0.5 * X[:, 1] ** 2 + 0.7 * e,
    "variance": lambda X, e: X[:, 0] + 0.5 * np.exp(0.6 * X[:, 1]) * e,
    "two classes": lambda X, e: X[:, 0] + 0.7 * X[:, 1] ** 2 + 0.7 * e > 0.7,
}


def simulate_coverage(label, dimension, distribution, rng, resamples=100, n=500):
    """Return the fraction of true loadings inside their 95% intervals, after Procrustes rotation to the fit."""
    # The named methods are consistent because the indices are independent sources. The columns of X mix them.
    X = SOURCE_DISTRIBUTIONS[distribution](rng, n) @ MIXING_MATRIX
    true_directions = np.linalg.inv(MIXING_MATRIX)[:, [1, 3][:dimension]]
    y = LINKS[label, dimension]((X @ true_directions).T, rng.normal(size=n))
    result = fastsdr.bootstrap(X, y, label.split(",")[0], dimension=dimension, resamples=resamples, rng=rng)
    left, _, right = np.linalg.svd(true_directions.T @ MIXING_MATRIX.T @ MIXING_MATRIX @ result.fit.directions)
    (lower, upper), rotated = result.interval(0.95), true_directions @ left @ right
    return np.mean((lower <= rotated) & (rotated <= upper))


def _compute_coverage_cell(task):
    """Format the mean coverage for one link and distribution, in percent."""
    (label, dimension), distribution, run_count = task
    rng = np.random.default_rng([dimension, *(label + distribution).encode()])
    return f"{100 * np.mean([simulate_coverage(label, dimension, distribution, rng) for _ in range(run_count)]):.1f}"


def print_coverage(run_count):
    """Print the coverage of the bootstrap intervals for each link and distribution."""
    cells = iter(map_in_processes(_compute_coverage_cell, product(LINKS, SOURCE_DISTRIBUTIONS, [run_count])))
    rows = [[*key, *(next(cells) for _ in SOURCE_DISTRIBUTIONS)] for key in LINKS]
    print_table(["method", "dimension", *SOURCE_DISTRIBUTIONS], rows)


LEVEL_PROPORTIONS, LEVEL_COEFFICIENTS = np.array([0.5, 0.3, 0.2]), np.array([0.0, 0.2, 0.6])
CLUSTER_SIZE = 10
# By scenario: the mean of y as a function of the index. The others are linear.
MEAN_FUNCTIONS = {
    "curved link": lambda u: u + np.sin(u) + 0.3 * u**2,
    "skewed columns": lambda u: u + 0.3 * u**2,  # its mean slope is 1 for any distribution of the columns
    "square": lambda u: u**2,
    "classes": lambda u: expit(2 * u),
}
DEBIASED_SCENARIOS = ["weak effects", "dense", *MEAN_FUNCTIONS, "factor", "clusters", "weights"]
DEBIASED_SHAPES = [(1000, 10), (400, 40), (200, 100)]


def _compute_population_values(scenario, coefficients):
    """Return the loadings and marginal effects for independent standard normal columns, followed by any factor."""
    if scenario == "factor":
        level_effects = LEVEL_COEFFICIENTS - LEVEL_PROPORTIONS @ LEVEL_COEFFICIENTS
        variances = LEVEL_PROPORTIONS * (1 - LEVEL_PROPORTIONS)
        # A constant can be added to the coefficients of all levels. The fit has the loadings of least norm.
        level_loadings = np.sqrt(variances) * (level_effects - np.average(level_effects, weights=variances))
        index_sd = np.sqrt(coefficients @ coefficients + LEVEL_PROPORTIONS @ level_effects**2)
        return np.r_[coefficients, level_loadings] / index_sd, np.r_[coefficients, level_effects]
    index_sd = np.linalg.norm(coefficients)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    means = MEAN_FUNCTIONS.get(scenario, np.asarray)(index_sd * nodes)
    mean_slope = np.average(nodes * means, weights=weights) / index_sd  # Stein's identity
    return coefficients / index_sd, mean_slope * coefficients


def simulate_debiased_coverage(scenario, n, p, rng):
    """Return the 95% coverage of "auto" for active and for inactive columns: of loadings, then of marginal effects.

    One column is strong and five are weak, except for "dense". A pair is NaN if `interval` raises an error.
    """
    coefficients = np.r_[1, np.full(5, 0.2), np.zeros(p - 6)]
    if scenario == "dense":
        coefficients = np.repeat([2 / np.sqrt(p), 0], [p // 2, p - p // 2])
    X, noise, options = rng.normal(size=(n, p)), rng.normal(size=n), {}
    if scenario == "clusters":  # Half of the variance of each column and of the noise is shared within a cluster.
        clusters = options["clusters"] = np.arange(n) // CLUSTER_SIZE
        X = (X + rng.normal(size=(n, p))[clusters]) / np.sqrt(2)
        noise = (noise + rng.normal(size=n)[clusters]) / np.sqrt(2)
    elif scenario == "skewed columns":
        X = (rng.gamma(4, size=(n, p)) - 4) / 2
    elif scenario == "weights":
        options["weights"] = rng.gamma(2, size=n)
    mean = MEAN_FUNCTIONS.get(scenario, np.asarray)(X @ coefficients)
    y = rng.random(n) < mean if scenario == "classes" else mean + noise
    if scenario == "factor":
        levels = rng.choice(len(LEVEL_PROPORTIONS), n, p=LEVEL_PROPORTIONS)
        X, y = pd.DataFrame(X).add_prefix("x").assign(level=pd.Categorical(levels)), y + LEVEL_COEFFICIENTS[levels]
    result = fastsdr.bootstrap(X, y, dimension=1, resamples=2, rng=rng, **options)

    loadings, effects = _compute_population_values(scenario, coefficients)
    loadings *= np.sign(loadings @ result.fit.loadings[:, 0])
    coverages = []
    for parameter, expected in [("loadings", loadings), ("marginal_effects", effects)]:
        try:
            lower, upper = (bound.reshape(len(expected), -1)[:, -1] for bound in result.interval(0.95, parameter))
        except ValueError:
            coverages += [np.nan, np.nan]
        else:
            is_covered = (lower <= expected) & (expected <= upper)
            coverages += [is_covered[loadings != 0].mean(), is_covered[loadings == 0].mean()]
    return coverages


def _compute_debiased_row(task):
    """Format the coverages for one scenario and shape, and the runs without an interval, in percent."""
    scenario, (n, p), run_count = task
    rng = np.random.default_rng([n, p, *scenario.encode()])
    runs = np.array([simulate_debiased_coverage(scenario, n, p, rng) for _ in range(run_count)])
    fractions = [*np.nanmean(runs, axis=0), np.isnan(runs).any(axis=1).mean()]
    return [scenario, f"{n} x {p}", *(f"{100 * fraction:.1f}" for fraction in fractions)]


def print_debiased_coverage(run_count):
    """Print the coverage of the intervals of "auto" for p / n from 0.01 to 0.5."""
    rows = map_in_processes(_compute_debiased_row, product(DEBIASED_SCENARIOS, DEBIASED_SHAPES, [run_count]))
    columns = [f"{name}, {group}" for name in ("loadings", "effects") for group in ("active", "inactive")]
    print_table(["scenario", "n x p", *columns, "no interval"], rows)


def simulate_drop_one(effect, distribution, n, rng):
    """Return whether column 1 is significant at 5%, and the fraction of irrelevant columns that are."""
    X = SOURCE_DISTRIBUTIONS[distribution](rng, n) @ MIXING_MATRIX
    is_rejected = fastsdr.drop_one(X, EFFECTS[effect](X, rng.normal(size=n)), "auto").p_value <= 0.05
    return is_rejected[1], is_rejected[2:].mean()


def simulate_proxy_factor(distribution, n, rng):
    """Return whether an irrelevant factor, a noisy binned copy of a relevant column, is significant at 5%."""
    X = SOURCE_DISTRIBUTIONS[distribution](rng, n)[:, :2]
    frame = pd.DataFrame(X).assign(proxy=pd.cut(X[:, 0] + 0.3 * rng.normal(size=n), [-99, -1, 0, 1, 99]))
    return fastsdr.drop_one(frame, np.sin(2 * X[:, 0]) + X[:, 1] ** 2 + 0.3 * rng.normal(size=n)).p_value[2] <= 0.05


def _compute_proxy_cell(task):
    """Format the rejection rate of the proxy factor, in percent."""
    (distribution, n), run_count = task
    rng = np.random.default_rng([n, *distribution.encode()])
    return f"{100 * np.mean([simulate_proxy_factor(distribution, n, rng) for _ in range(run_count)]):.1f}"


def _compute_drop_one_cell(task):
    """Format the power and the size of `drop_one` for one effect, in percent."""
    effect, (distribution, n), run_count = task
    rng = np.random.default_rng([n, *(effect + distribution).encode()])
    power, size = 100 * np.mean([simulate_drop_one(effect, distribution, n, rng) for _ in range(run_count)], axis=0)
    return f"{power:.0f}; {size:.1f}"


def print_drop_one(run_count):
    """Print the power and size of `drop_one` for each effect, distribution and sample size."""
    settings = list(product(SOURCE_DISTRIBUTIONS, (300, 1000)))
    cells = iter(map_in_processes(_compute_drop_one_cell, product(EFFECTS, settings, [run_count])))
    rows = [[effect, *(next(cells) for _ in settings)] for effect in EFFECTS]
    proxy_cells = map_in_processes(_compute_proxy_cell, product(settings, [run_count]))
    header = ["effect (power; size)", *(f"{distribution}, n = {n}" for distribution, n in settings)]
    print_table(header, [*rows, ["none; binned proxy of a relevant column", *proxy_cells]])


def print_speed():
    """Print the run times of `bootstrap`, `drop_one` and `predict`, each relative to a baseline."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    print_environment()
    rng = np.random.default_rng(0)
    large_X = rng.normal(size=(10**6, 20))
    large_y = large_X[:, 0] + large_X[:, 1] ** 2 + 0.5 * rng.normal(size=len(large_X))
    X, y = large_X[:1000, :10].copy(), large_y[:1000]

    def fit_resamples(method):
        """Fit 200 bootstrap resamples in a Python loop."""
        for _ in range(200):
            row_indices = rng.integers(1000, size=1000)
            fastsdr.fit(X[row_indices], y[row_indices], method, dimension=2)

    fit = fastsdr.fit(large_X[:50_000], large_y[:50_000])
    boosting = HistGradientBoostingRegressor().fit(large_X[:50_000], large_y[:50_000])
    comparisons = {
        f"200 resamples of `{method}`, 1000 x 10; a loop over `fit`": (
            partial(fastsdr.bootstrap, X, y, method, dimension=2),
            partial(fit_resamples, method),
        )
        for method in ("sir", "save", "phd_residual")
    } | {
        "200 resamples of `auto`; one fit": (partial(fastsdr.bootstrap, X, y), partial(fastsdr.fit, X, y)),
        "`drop_one` for `auto`; one fit": (partial(fastsdr.drop_one, X, y), partial(fastsdr.fit, X, y)),
        "`predict`, 1e6 x 20; `HistGradientBoostingRegressor`": (
            partial(fit.predict, large_X),
            partial(boosting.predict, large_X),
        ),
    }
    rows = []
    for name, calls in comparisons.items():
        seconds, baseline_seconds = map(measure_seconds, calls)
        rows.append([name, *(f"{x:.3g}" for x in (1e3 * seconds, 1e3 * baseline_seconds, seconds / baseline_seconds))])
    print_table(["call; baseline", "ms", "baseline ms", "ratio"], rows)


def main():
    """Print the table that the command line names."""
    parser = argparse.ArgumentParser()
    parser.add_argument("table", choices=["coverage", "debiased", "drop_one", "speed"])
    parser.add_argument("runs", nargs="?", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.table == "speed":
        print_speed()
    else:
        printers = {"coverage": print_coverage, "debiased": print_debiased_coverage, "drop_one": print_drop_one}
        printers[arguments.table](arguments.runs)


if __name__ == "__main__":
    main()
