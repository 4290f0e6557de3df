"""The level and the power of `drop_one` for "auto", beside the Wald test of a generalized linear model (GLM).

python -m asv_bench.studies.drop_one [--runs N] [--seed N] [--speed] [substrings that a problem's name must contain]

Rates are percentages at the 5% level. The power is that for column 1. Columns 2 and later are irrelevant, and their
mean rejection rate is the level.
"""

import argparse
import time
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, stdtr

import fastsdr

from .common import print_table

ALPHA = 0.05
# By family: the mean as a function of the linear predictor, and the variance as a function of the mean.
FAMILIES = {
    "normal": (lambda eta: eta, np.ones_like),
    "binomial": (expit, lambda mean: mean * (1 - mean)),
    "poisson": (np.exp, lambda mean: mean),
}


class Problem(NamedTuple):
    """Simulated data, the GLM family that is correct for them if any, and further arguments of `drop_one`."""

    X: object
    y: np.ndarray
    family: str | None = None
    options: dict | None = None


def compute_glm_p_value(X, y, family):
    """Return the Wald p-value of column 1 in a GLM with the canonical link of `family`."""
    compute_mean, compute_variance = FAMILIES[family]
    design = np.c_[X, np.ones(len(y))]
    coefficients = np.zeros(design.shape[1])
    for _ in range(15):
        mean = compute_mean(design @ coefficients)
        covariance = np.linalg.inv(design.T * compute_variance(mean) @ design)
        coefficients += covariance @ design.T @ (y - mean)
    dispersion = ((y - mean) ** 2).sum() / (len(y) - len(coefficients)) if family == "normal" else 1
    return 2 * stdtr(len(y) - len(coefficients), -abs(coefficients[1]) / np.sqrt(dispersion * covariance[1, 1]))


def draw_columns(rng, n, p=6, correlation=0.5):
    """Return standard normal columns with equal pairwise `correlation`."""
    return np.sqrt(1 - correlation) * rng.normal(size=(n, p)) + np.sqrt(correlation) * rng.normal(size=(n, 1))


def draw_linear(rng, n, p, z=2.8):
    """Return a linear model in which the OLS statistic of column 1 is about `z`."""
    X = draw_columns(rng, n, p)
    slope = z / np.sqrt(0.55 * (n - p if p < n else n))
    return Problem(X, X[:, 0] + slope * X[:, 1] + rng.normal(size=n), "normal" if p < n else None)


def draw_logistic(rng, intercept, slope):
    """Return a logistic model."""
    X = draw_columns(rng, 800)
    return Problem(X, rng.random(800) < expit(intercept + 1.5 * X[:, 0] + slope * X[:, 1]), "binomial")


def draw_poisson(rng):
    """Return a log-linear model of counts."""
    X = draw_columns(rng, 600)
    return Problem(X, rng.poisson(np.exp(0.6 * X[:, 0] + 0.13 * X[:, 1])), "poisson")


def draw_nonlinear(rng, compute_response, n=600, transform=lambda Z: Z, correlation=0.5):
    """Return y = compute_response(Z, noise) for normal columns Z, which are observed as `transform(Z)`."""
    Z = draw_columns(rng, n, correlation=correlation)
    return Problem(transform(Z), compute_response(Z, rng.normal(size=n)))


def draw_skewed_linear(rng):
    """Return a linear model in correlated lognormal columns."""
    X = np.exp(draw_columns(rng, 600))
    return Problem(X, X[:, 0] + 0.07 * X[:, 1] + rng.normal(size=600), "normal")


def draw_proxies(rng, compute_response, n=600):
    """Return irrelevant columns that are noisy nonlinear functions of the relevant ones."""
    a, b, *noise = rng.normal(size=(6, n))
    binned = pd.cut(a + 0.3 * noise[0], [-9, -1, 0, 1, 9])
    frame = pd.DataFrame({"a": a, "b": b, "binned": binned, "square": (b + 0.3 * noise[1]) ** 2})
    return Problem(frame.assign(exponential=np.exp(a + 0.3 * noise[2])), compute_response(a, b, noise[3]))


def draw_rare_levels(rng):
    """Return three classes, one of them rare, and irrelevant factors with rare levels."""
    X = draw_columns(rng, 600, 2)
    factors = {f"factor {k}": pd.Categorical(rng.geometric(3 / (k + 3), 600).clip(max=k)) for k in (2, 5, 20)}
    y = np.digitize(X[:, 0] + 0.25 * X[:, 1] + rng.normal(size=600), [0, 2.5])
    return Problem(pd.DataFrame(X, columns=["a", "b"]).assign(**factors), np.array(list("uvw"))[y])


def draw_clusters(rng, cluster_count):
    """Return clusters of 10 rows with a random intercept. Columns 2 to 5 are constant within a cluster."""
    clusters = np.arange(10 * cluster_count) // 10
    X = np.c_[draw_columns(rng, len(clusters), 2), draw_columns(rng, cluster_count, 4)[clusters]]
    y = X[:, 0] + 0.25 * X[:, 1] + rng.normal(size=cluster_count)[clusters] + rng.normal(size=len(X))
    return Problem(X, y, options={"clusters": clusters})


def draw_weighted(rng):
    """Return a linear model with lognormal sampling weights."""
    return draw_linear(rng, 600, 6, 5)._replace(family=None, options={"weights": rng.lognormal(size=600)})


PROBLEMS = {
    "linear, 60 x 6": partial(draw_linear, n=60, p=6),
    "linear, 600 x 6": partial(draw_linear, n=600, p=6),
    "linear, 200 x 60": partial(draw_linear, n=200, p=60),
    "linear, 100 x 200": partial(draw_linear, n=100, p=200),
    "linear, lognormal X": draw_skewed_linear,
    "logistic": partial(draw_logistic, intercept=0, slope=0.33),
    "logistic, rare events": partial(draw_logistic, intercept=-4, slope=0.55),
    "Poisson": draw_poisson,
    "curvature": partial(draw_nonlinear, compute_response=lambda Z, e: Z[:, 0] + 0.15 * Z[:, 1] ** 2 + e),
    "interaction": partial(draw_nonlinear, compute_response=lambda Z, e: Z[:, 0] * (1 + 0.3 * Z[:, 1]) + e),
    "product": partial(draw_nonlinear, compute_response=lambda Z, e: Z[:, 0] * Z[:, 1] + 0.5 * e),
    "spread": partial(draw_nonlinear, compute_response=lambda Z, e: Z[:, 0] + np.exp(0.25 * Z[:, 1]) * e),
    "log of lognormal X": partial(
        draw_nonlinear,
        compute_response=lambda Z, e: Z[:, 0] + 0.05 * Z[:, 1] + 0.2 * e,
        transform=lambda Z: np.exp(2.5 * Z),
        n=1000,
        correlation=0.7,
    ),
    "product of logs of lognormal X": partial(
        draw_nonlinear, compute_response=lambda Z, e: Z[:, 0] * Z[:, 1] + 0.5 * e, transform=np.exp, n=2000
    ),
    "weak log of lognormal X": partial(
        draw_nonlinear,
        compute_response=lambda Z, e: 0.2 * Z[:, 1] + e,
        transform=lambda Z: np.exp(2 * Z),
        correlation=0.8,
    ),
    "oscillation": partial(draw_nonlinear, compute_response=lambda Z, e: Z[:, 0] + np.cos(4 * Z[:, 1]) + e),
    "proxies, additive": partial(draw_proxies, compute_response=lambda a, b, e: np.sin(2 * a) + b**2 + 0.3 * e),
    "proxies, product": partial(draw_proxies, compute_response=lambda a, b, e: np.sin(2 * a) * b + 0.3 * e),
    "proxies, classes": partial(draw_proxies, compute_response=lambda a, b, e: np.sin(2 * a) + b**2 + 0.5 * e > 1),
    "rare levels and classes": draw_rare_levels,
    "20 clusters": partial(draw_clusters, cluster_count=20),
    "60 clusters": partial(draw_clusters, cluster_count=60),
    "weights": draw_weighted,
}


def simulate_rejection_rates(draw_problem, run_count, seed=0):
    """Return the power of `drop_one`, that of the GLM (NaN if there is none), and the level of `drop_one`."""
    rates = []
    for run in range(run_count):
        X, y, family, options = draw_problem(np.random.default_rng([seed, run]))
        is_rejected = fastsdr.drop_one(X, y, threads=1, **(options or {})).p_value <= ALPHA
        is_glm_rejected = compute_glm_p_value(X, y, family) <= ALPHA if family else np.nan
        rates.append([is_rejected[1], is_glm_rejected, is_rejected[2:].mean()])
    return np.mean(rates, axis=0)


def measure_cpu_milliseconds(function, n, p):
    """Return the median CPU time of `function` on five problems in which half of the `p` columns are relevant."""
    times = []
    for rng in map(np.random.default_rng, range(5)):
        X = rng.normal(size=(n, p))
        y = X[:, : p // 2].sum(axis=1) / np.sqrt(p // 2) + 0.5 * X[:, 0] ** 2 + rng.normal(size=n)
        start = time.process_time()
        function(X, y, threads=1)
        times.append(1000 * (time.process_time() - start))
    return np.median(times)


def print_speed():
    """Print the CPU times of `fit` and `drop_one` at 10 and at 100 columns."""
    rows = []
    for n in (500, 2000):
        for function in (fastsdr.fit, fastsdr.drop_one):
            narrow, wide = (measure_cpu_milliseconds(function, n, p) for p in (10, 100))
            rows.append([function.__name__, n, f"{narrow:.0f}", f"{wide:.0f}", f"{wide / narrow:.1f}"])
    print_table(["function", "n", "ms at p = 10", "ms at p = 100", "ratio"], rows)


def print_rejection_rates(names, run_count, seed):
    """Print the power and the level for each problem in `names`."""

    def format_row(name):
        """Return the table row of the problem `name`."""
        rates = simulate_rejection_rates(PROBLEMS[name], run_count, seed)
        return [name, *("" if np.isnan(rate) else f"{100 * rate:.1f}" for rate in rates)]

    print_table(["problem", "power", "power of the GLM", "level"], map(format_row, names))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("substrings", nargs="*", default=[""])
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    if arguments.speed:
        print_speed()
    else:
        matching_names = [name for name in PROBLEMS if any(part in name for part in arguments.substrings)]
        print_rejection_rates(matching_names, arguments.runs, arguments.seed)
