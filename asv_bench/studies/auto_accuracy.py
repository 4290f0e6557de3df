"""How often "auto" selects the true dimension, and the distance of its subspace from the true one.

python -m asv_bench.studies.auto_accuracy [first|second] [runs]
"""

import argparse
from itertools import product

import numpy as np

import fastsdr

from . import designs
from .common import map_in_processes, print_table

BASELINE_METHODS = ("sir", "save", "phd_residual")


def _compute_first_grid_cell(task):
    """Format the fraction of runs with the true dimension, and the median subspace distance."""
    model_name, distribution, n, p, run_count = task
    model = (designs.THESIS_MODELS | designs.AXIS_ALIGNED_MODELS | {"noise": designs.NULL_MODEL})[model_name]
    rng, results = np.random.default_rng([1, *(model_name + distribution).encode()]), []
    for _ in range(run_count):
        X, y, true_directions = designs.draw_problem(rng, model, distribution, n, p)
        fit = fastsdr.fit(X, y)
        results.append((fit.dimension == true_directions.shape[1], fastsdr.subspace_distance(fit, true_directions)))
    return f"{np.mean(results, axis=0)[0]:.1%} ({np.median(results, axis=0)[1]:.3f})"


def print_first_grid(run_count):
    """Print the accuracy on the thesis examples and on `designs.FIRST_GRID`."""
    examples = [*designs.THESIS_MODELS, "noise"]
    tasks = [(name, "normal", 400, 5, 5 * run_count) for name in examples]
    print_table(examples, [map_in_processes(_compute_first_grid_cell, tasks)])
    distributions = ["normal", "uniform", "t8", "exponential"]
    tasks = [(*key, 1000, 10, run_count) for key in product(designs.AXIS_ALIGNED_MODELS, distributions)]
    cells = iter(map_in_processes(_compute_first_grid_cell, tasks))
    rows = [[name, *(next(cells) for _ in distributions)] for name in designs.AXIS_ALIGNED_MODELS]
    print_table(["link", *distributions], rows)


def _compute_second_grid_cell(task):
    """Return the true-dimension rates of "auto" and each baseline, and its overestimation rate and median distance."""
    model_name, distribution, (n, p), run_count = task
    rng, results = np.random.default_rng([3, n, p, *(model_name + distribution).encode()]), []
    for _ in range(run_count if n * p < 10**6 else max(run_count // 5, 1)):
        X, y, true_directions = designs.draw_correlated_problem(
            rng, designs.DENSE_MODELS[model_name], distribution, n, p
        )
        dimension, fit = true_directions.shape[1], fastsdr.fit(X, y)
        baseline_results = [
            np.nan if y.dtype.kind == "U" and "phd" in method else fastsdr.fit(X, y, method).dimension == dimension
            for method in BASELINE_METHODS
        ]
        distance = fastsdr.subspace_distance(fit, true_directions, X)
        results.append([fit.dimension == dimension, *baseline_results, fit.dimension > dimension, distance])
    return [*np.mean(results, axis=0)[:-1], np.median(results, axis=0)[-1]]


def _format_second_grid_cell(cell):
    """Format a result of `_compute_second_grid_cell`."""
    auto_rate, *baseline_rates, _, distance = cell
    baseline_text = "/".join("-" if np.isnan(rate) else f"{100 * rate:.0f}" for rate in baseline_rates)
    return f"**{100 * auto_rate:.0f}** {baseline_text} ({distance:.2f})"


def print_second_grid(run_count):
    """Print the accuracy on `designs.SECOND_GRID`: the means by shape, then every cell."""
    shapes, keys = designs.DENSE_MODEL_SHAPES, list(product(designs.DENSE_MODELS, designs.CORRELATED_DISTRIBUTIONS))
    tasks = [(*key, shape, run_count) for key in keys for shape in shapes]
    cells = np.array(map_in_processes(_compute_second_grid_cell, tasks)).reshape(len(keys), len(shapes), -1)
    header = [f"{n:,} x {p}" for n, p in shapes]
    mean_rows = [
        [name, *(f"{rate:.1%}" for rate in np.nanmean(cells[:, :, index], axis=0))]
        for index, name in enumerate(["auto", *BASELINE_METHODS, "auto overestimates"])
    ]
    print_table(["true dimension selected", *header], mean_rows)
    print(f"For n >= 100 p: {cells[:, [n >= 100 * p for n, p in shapes], 0].mean():.1%}\n")
    rows = [[", ".join(key), *map(_format_second_grid_cell, row)] for key, row in zip(keys, cells)]
    print_table(["link, predictors", *header], rows)


def main():
    """Print the grid that the command line names, or both."""
    parser = argparse.ArgumentParser()
    parser.add_argument("grid", nargs="?", choices=["first", "second"])
    parser.add_argument("runs", nargs="?", type=int)
    arguments = parser.parse_args()
    if arguments.grid != "second":
        print_first_grid(arguments.runs or 200)
    if arguments.grid != "first":
        print_second_grid(arguments.runs or 50)


if __name__ == "__main__":
    main()
