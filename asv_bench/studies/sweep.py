"""Run time of every entry point across shapes, layouts and responses, relative to NumPy.

python -m asv_bench.studies.sweep [fits|calls|scaling] [--baseline FILE.py]
"""

import argparse
import io
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
from matplotlib.figure import Figure
from scipy import sparse

import fastsdr
from fastsdr import elliptical, plot
from fastsdr.sklearn import SIR

from .common import print_environment, print_table
from .compare import METHODS, add_baseline_argument, format_roofline_fraction, load_baseline
from .designs import make_benchmark_data
from .timing import measure_seconds

LAYOUTS = {
    "column-major": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[:, ::2],
    "float32": lambda X: X.astype(np.float32),
    "int32": lambda X: (100 * X).astype(np.int32),
    "pandas": pd.DataFrame,
    "Polars": lambda X: pl.DataFrame(X, orient="row"),
}
RESPONSES = {
    "heavy-tailed y": lambda X, y: (X, y / X[::-1, 0]),
    "mostly zero y": lambda X, y: (X, np.maximum(y - np.quantile(y, 0.9), 0)),
    "sorted y": lambda X, y: (X[np.argsort(y)], np.sort(y)),
}
# (n, p, slices). MAIN_CASES have n p >= 1e6, p <= 200, at most 50 slices, and n >= 10 slices p.
MAIN_CASES = [
    (10**6, 1, 10),
    (2 * 10**7, 3, 20),
    (150_000, 7, 50),
    (2 * 10**6, 8, 2),
    (400_000, 33, 20),
    (20_000, 64, 5),
    (150_000, 129, 30),
]
EDGE_CASES = [(100, 3, 2), (20_000, 3, 10), (30_000, 600, 5), (10**6, 8, 1000), (300_000, 33, 500)]
measure_briefly = partial(measure_seconds, min_seconds=0.2, min_runs=2)


def _iterate_variants(X, y):
    """Yield (name, X, y, weights) for each layout and response, and for a weighted fit."""
    yield "row-major", X, y, None
    yield from ((name, convert(X), y, None) for name, convert in LAYOUTS.items())
    yield from ((name, *convert(X, y), None) for name, convert in RESPONSES.items())
    yield "weights", X, y, 1 + abs(X[:, 0])


def measure_fits(baseline):
    """Yield the speedup over NumPy on row-major float64 X: for the same input, and for the slowest variant."""
    for n, p, slices in MAIN_CASES + EDGE_CASES:
        X, y = make_benchmark_data(n, p)
        options = {method: {} if "phd" in method else {"slices": slices} for method in METHODS}
        baseline_seconds = {
            method: measure_briefly(partial(baseline[method], X, y, **options[method])) for method in METHODS
        }
        fit_seconds = {
            (method, name): measure_briefly(
                partial(fastsdr.fit, converted_X, response, method, dimension=1, weights=weights, **options[method])
            )
            for name, converted_X, response, weights in _iterate_variants(X, y)
            for method in METHODS
        }
        row = [f"{n:,} x {p}, {slices}", format_roofline_fraction(X, fit_seconds["sir", "row-major"])]
        for method in METHODS:
            max_seconds, slowest_variant = max(
                (seconds, name) for (key, name), seconds in fit_seconds.items() if key == method
            )
            speedup = baseline_seconds[method] / fit_seconds[method, "row-major"]
            row.append(f"{speedup:.1f}; {baseline_seconds[method] / max_seconds:.1f} ({slowest_variant})")
        yield row


def _render_plot(draw):
    """Call `draw` on new axes and rasterize the figure."""
    figure = Figure()
    draw(ax=figure.subplots())
    figure.savefig(io.BytesIO(), format="raw")


def _whiten(X):
    """Return X with mean 0 and identity covariance."""
    centered = X - X.mean(0)
    return centered @ np.linalg.inv(np.linalg.cholesky(centered.T @ centered / len(X))).T


def _compute_fourth_moments(X):
    """Return the covariance of the pairwise products of the whitened columns of X."""
    Z, (i, j) = _whiten(X), np.triu_indices(X.shape[1])
    return np.cov(Z[:, i] * Z[:, j], rowvar=False)


def make_calls(n, p, baseline):
    """Return (fastsdr call, NumPy call for all or part of the same computation or None), by name."""
    X, y = make_benchmark_data(n, p)
    fit, save, sir = (
        fastsdr.fit(X, y, "save", dimension=2),
        partial(baseline["save"], X, y, 5),
        partial(baseline["sir"], X, y, 10),
    )
    labels, frame = np.char.add("class ", (y.argsort().argsort() * 500 // n).astype(str)), pd.DataFrame(X)
    batches, stack = list(zip(np.split(X, 10), np.split(y, 10))), (X.reshape(-1, 500, p), y.reshape(-1, 500))
    groups, rng = np.arange(n) % (n // 500), np.random.default_rng(0)

    text_frame = frame.assign(
        shop=np.char.add("shop ", np.array(list("abcdefghijklmnopqrst")))[rng.integers(20, size=n)]
    )
    incomplete_X = np.where(rng.random(X.shape) < 0.01, np.nan, X)

    def drop_and_fit():
        """Fit NumPy SIR on the complete rows."""
        is_complete = ~np.isnan(incomplete_X).any(axis=1)
        return baseline["sir"](incomplete_X[is_complete], y[is_complete], 10)

    def impute_and_fit():
        """Fit NumPy SIR after median imputation, with missing-value indicators."""
        is_missing = np.isnan(incomplete_X)
        return baseline["sir"](
            np.c_[np.where(is_missing, np.nanmedian(incomplete_X, axis=0), incomplete_X), is_missing], y, 10
        )

    def fit_stream():
        """Fit SAVE from `Moments` that are updated with each batch."""
        moments = fastsdr.Moments()
        for batch in batches:
            moments.update(*batch)
        return moments.fit("save", dimension=2)

    def fit_in_loop():
        """Fit NumPy SAVE to each problem of the stack."""
        return [baseline["save"](*problem, 5) for problem in zip(*stack)]

    return {
        **{
            method: (partial(fastsdr.fit, X, y, method, dimension=2), save) for method in ("save", "doc", "directional")
        },
        **{
            method: (partial(fastsdr.fit, X, y, method, dimension=2), partial(baseline["phd_residual"], X, y))
            for method in ("phd_y", "ols_phd")
        },
        "auto": (partial(fastsdr.fit, X, y), None),
        "sir, 500 text classes": (
            partial(fastsdr.fit, X, labels, "sir", dimension=2),
            partial(baseline["sir"], X, labels, 500),
        ),
        "sir, two responses": (partial(fastsdr.fit, X, np.c_[y, X[:, 1]], "sir", dimension=2), sir),
        "transform": (partial(fit.transform, X), lambda: (X - fit.mean) @ fit.directions),
        "transform, pandas": (partial(fit.transform, frame), lambda: (frame.to_numpy() - fit.mean) @ fit.directions),
        "general sir test": (partial(fastsdr.dimension_test, X, y, "sir"), partial(baseline["save"], X, y, 10)),
        "general save test": (
            partial(fastsdr.dimension_test, X, y, "save"),
            lambda: (save(), _compute_fourth_moments(X)),
        ),
        "general pHd test": (
            partial(fastsdr.dimension_test, X, y, "phd_residual"),
            lambda: (save(), _compute_fourth_moments(X)),
        ),
        "9 permutations": (
            partial(fastsdr.dimension_test, X, y, "sir", null="permutation", resamples=9, max_dimension=0),
            lambda: [baseline["sir"](X, rng.permutation(y), 10) for _ in range(10)],
        ),
        "coordinate_test": (
            partial(fastsdr.coordinate_test, X, y, "save", drop=[1, 2]),
            lambda: (save(), _compute_fourth_moments(X[:, 1:3])),
        ),
        "drop_one": (partial(fastsdr.drop_one, X, y, "sir"), None),
        "Moments": (fit_stream, save),
        "fit_batches": (partial(fastsdr.fit_batches, lambda: batches, "save", dimension=2), save),
        "fit_many": (partial(fastsdr.fit_many, *stack, "save", dimension=2), fit_in_loop),
        "fit_many, groups": (partial(fastsdr.fit_many, X, y, "save", dimension=2, groups=groups), fit_in_loop),
        "scikit-learn, pandas": (partial(SIR(2).fit, frame, y), sir),
        "sir, a text factor": (
            partial(fastsdr.fit, text_frame, y, "sir", dimension=2),
            lambda: baseline["sir"](pd.get_dummies(text_frame, drop_first=True).to_numpy(float), y, 10),
        ),
        **{
            f"sir, missing={missing}": (
                partial(fastsdr.fit, incomplete_X, y, "sir", dimension=2, missing=missing),
                baseline_call,
            )
            for missing, baseline_call in [("drop", drop_and_fit), ("impute", impute_and_fit)]
        },
        "sir, sparse": (partial(fastsdr.fit, sparse.csr_array(np.where(X > 1, X, 0)), y, "sir", dimension=2), sir),
        "predict": (partial(fastsdr.fit(X[:5000], y[:5000]).predict, X), None),
        "bootstrap, 10 resamples": (
            partial(fastsdr.bootstrap, X, y, "sir", dimension=2, resamples=10),
            lambda: [baseline["sir"](X[rows], y[rows], 10) for rows in rng.integers(n, size=(10, n))],
        ),
        "symmetry_test": (partial(elliptical.symmetry_test, X), partial(_compute_fourth_moments, X)),
        "plot.reduced": (
            partial(_render_plot, partial(plot.reduced, fit, X, y)),
            partial(_render_plot, lambda ax: ax.scatter(X @ fit.directions[:, 0], y)),
        ),
        "plot.slices": (partial(_render_plot, partial(plot.slices, fit, X, y)), None),
    }


def measure_calls(baseline):
    """Yield the time of each call and its speedup over NumPy, for two shapes."""
    shapes = [(20_000, 7), (10**6, 8)]
    tables = [make_calls(n, p, baseline) for n, p in shapes]
    for name in tables[0]:
        row = [name]
        for call, baseline_call in (table[name] for table in tables):
            seconds = measure_briefly(call)
            row.append(
                f"{1e3 * seconds:.3g} ms"
                + (f", {measure_briefly(baseline_call) / seconds:.1f}" if baseline_call else "")
            )
        yield row


def measure_scaling(baseline):
    """Yield the time ratio for 10 times as many rows, factor levels, classes or resamples."""
    small, large = (
        {name: measure_briefly(call) for name, (call, _) in make_calls(n, 8, baseline).items()}
        for n in (400_000, 4 * 10**6)
    )
    yield from ([name, f"{large[name] / small[name]:.1f}"] for name in small)
    X, y = make_benchmark_data(200_000, 8)
    ranks, codes = y.argsort().argsort(), np.arange(len(y)) * 7919 % 1009

    def make_factor_call(count):
        """Return a call that fits SIR with a factor of `count` levels."""
        return partial(fastsdr.fit, pd.DataFrame(X).assign(shop=pd.Categorical(codes % count)), y, "sir", dimension=2)

    def make_classification_call(count):
        """Return a call that fits the automatic method to `count` classes."""
        return partial(fastsdr.fit, X[:5000], (ranks[:5000] * count // len(y)).astype(str))

    def make_bootstrap_call(count):
        """Return a call that bootstraps SAVE with `count` resamples."""
        return partial(fastsdr.bootstrap, X[:1000], y[:1000], "save", dimension=2, resamples=count)

    for name, make_call, count in [
        ("sir, levels", make_factor_call, 30),
        ("auto, classes", make_classification_call, 10),
        ("resamples", make_bootstrap_call, 200),
    ]:
        yield [
            f"{name}: {count} to {10 * count}",
            f"{measure_briefly(make_call(10 * count)) / measure_briefly(make_call(count)):.1f}",
        ]


def main():
    """Print the tables that the command line selects."""
    parser = argparse.ArgumentParser()
    parser.add_argument("table", nargs="?", choices=["fits", "calls", "scaling"])
    add_baseline_argument(parser)
    arguments = parser.parse_args()
    print_environment()
    for name, measure_rows, header in [
        ("fits", measure_fits, ["n x p, slices", "fraction of roofline", *METHODS]),
        ("calls", measure_calls, ["call", "20,000 x 7", "1,000,000 x 8"]),
        ("scaling", measure_scaling, ["call", "time at 4e6 x 8 over time at 4e5 x 8"]),
    ]:
        if arguments.table in (None, name):
            print_table(header, measure_rows(load_baseline(arguments.baseline)))


if __name__ == "__main__":
    main()
