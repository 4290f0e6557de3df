"""Level and power of the automatic method on rows whose order shows dependence.

python -m asv_bench.studies.row_order [--runs COUNT] [--sizes N ...]

A cell gives the fraction of runs in which dependence was detected, and the fractions with dimension 1 and above 1.
"""

import argparse
from functools import partial

import numpy as np
from scipy.signal import lfilter

import fastsdr

from .common import print_table

BURN_IN_LENGTH = 200


def sample_ar1(rng, rho, n, *shape):
    """Return AR(1) series of variance 1 along axis 0, or random walks if `rho` is 1."""
    series = lfilter([1], [1, -rho], rng.normal(size=(n + BURN_IN_LENGTH, *shape)), axis=0)[BURN_IN_LENGTH:]
    return series * np.sqrt(1 - rho**2) if rho < 1 else series


def draw_unrelated_series(rho, rng, n):
    """Return eight series, and a response series that is independent of them."""
    return sample_ar1(rng, rho, n, 8), sample_ar1(rng, rho, n)


def draw_related_series(rho, noise_sd, rng, n):
    """Return eight series, and a linear function of two of them with AR(0.9) noise."""
    X = sample_ar1(rng, rho, n, 8)
    return X, X[:, 0] + 0.5 * X[:, 1] + noise_sd * sample_ar1(rng, 0.9, n)


def draw_triplicates(rng, n):
    """Return three noisy measurements of each of `n // 3` samples, with a response that is independent of them."""
    X = rng.normal(size=(n // 3, 50)).repeat(3, axis=0)
    return X + 0.05 * rng.normal(size=X.shape), rng.normal(size=n // 3).repeat(3)


# The generator of each design, and whether y depends on X.
DESIGNS = {
    **{f"unrelated AR({rho})": (partial(draw_unrelated_series, rho), False) for rho in (0.5, 0.8, 0.95, 1)},
    "unrelated triplicates": (draw_triplicates, False),
    "signal in AR(0.95)": (partial(draw_related_series, 0.95, 1), True),
    "dominant signal in AR(0.95)": (partial(draw_related_series, 0.95, 0.2), True),
    "dominant signal in random walks": (partial(draw_related_series, 1, 0.5), True),
}


def format_cell(generate, n, run_count):
    """Fit `run_count` data sets of `n` rows from `generate`, and format the rates."""
    fits = [fastsdr.fit(*generate(np.random.default_rng([n, seed]), n), threads=1) for seed in range(run_count)]
    outcomes = [("adjacent rows" in " ".join(fit.notes).lower(), fit.dimension == 1, fit.dimension > 1) for fit in fits]
    return ", ".join(f"{rate:.2f}" for rate in np.mean(outcomes, axis=0))


def main():
    """Print the rates for each design and size."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100, 400, 1500])
    arguments = parser.parse_args()
    rows = [
        [name, *(format_cell(generate, n, arguments.runs) for n in arguments.sizes)]
        for name, (generate, _) in DESIGNS.items()
    ]
    print_table(["design", *(f"n = {n}" for n in arguments.sizes)], rows)


if __name__ == "__main__":
    main()
