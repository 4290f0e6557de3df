"""Ablation of the corrections to the published tests: rejection rates at the 5% level as each constant is varied.

python -m asv_bench.studies.corrections [runs]
"""

import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from fastsdr._inference import fourth_moments, null_distributions, permutation

from . import size
from .common import map_in_processes, print_table
from .designs import STANDARDIZED_DISTRIBUTIONS
from .size import Case, make_regular_case, make_stress_case


def draw_weak_quadratic(distribution, is_weighted, n, p, rng, method):
    """Draw a weak quadratic effect: the only direction if `is_weighted`, and otherwise the second."""
    X = STANDARDIZED_DISTRIBUTIONS[distribution](rng, (n, p))
    mean = 0.25 * X[:, 1] ** 2 if is_weighted else X[:, 0] ** 2 + 0.4 * X[:, 1] ** 2
    return X, mean + rng.normal(size=n), {"weights": 1 + X[:, 0] ** 2 if is_weighted else None}


def draw_balanced_binary(rng, method):
    """Draw one balanced binary column and an independent y."""
    return np.arange(400)[:, None] % 2, rng.normal(size=400), {}


def return_zero_bias(traces, eigenvalues, n):
    """Return 0, in place of `estimate_eigenvector_error_bias`."""
    return 0.0


class Ablation(NamedTuple):
    """A correction, its alternative values, and the simulation that shows its effect."""

    name: str  # an attribute of `module`, or a field of null_distributions.CORRECTIONS if `module` is None
    alternatives: list  # the last value disables the correction
    method: str
    case: Case
    run_test: Callable = size.run_default_test
    module: ModuleType | None = None


WEIGHTED_POWER = Case(
    "power: exponential X, weighted", partial(draw_weak_quadratic, "exponential", True, 1000, 5), cost=2
)
SECOND_DIRECTION_POWER = Case(
    "power: m = 1, 1000 x 50", partial(draw_weak_quadratic, "normal", False, 1000, 50), m=1, cost=4
)
MARGINS = [0.0, 1.0, np.inf]
ABLATIONS = [
    Ablation("mean_margin_sd", MARGINS, "sir", make_stress_case("2% ones", "a 2% class", 3000, 1)),
    Ablation("mean_margin_sd", MARGINS, "save", make_stress_case("lognormal", "a 2% class", 1000, 3)),
    Ablation("mean_margin_sd", MARGINS, "save", make_stress_case("normal", "normal", 120, 100, cost=4)),
    Ablation(
        "mean_margin_sd",
        MARGINS,
        "sir",
        make_stress_case("a dummy for one row", "normal", 500, 5),
        size.run_drop_one_test,
    ),
    Ablation("min_variance_fraction", [0.1, 0.5, 1.0], "save", WEIGHTED_POWER),
    Ablation("min_variance_fraction", [0.1, 0.5, 1.0], "save", size.CLASS_WEIGHT_CASES[1]),
    Ablation(
        "weight_floor_factor", [3.0, 30.0, 0.0], "save", Case("a balanced binary X, 400 x 1", draw_balanced_binary)
    ),
    Ablation("max_leverage", [0.1, 0.9, 0.0], "phd_y", size.CLASS_WEIGHT_CASES[2]),
    Ablation("min_pooled_ratio", [1.1, 2.0, 1.0], "phd_y", SECOND_DIRECTION_POWER),
    Ablation(
        "estimate_eigenvector_error_bias",
        [return_zero_bias],
        "phd_y",
        make_regular_case(m=1, n=1000, p=50, cost=4),
        module=fourth_moments,
    ),
    Ablation(
        "ANOVA_LEVEL", [1e-6, 0.05, 1.0], "sir", size.LOGNORMAL_WEIGHT_CASE, size.run_permutation_test, permutation
    ),
]


def _patch_correction(ablation, value):
    """Return a context manager that sets the correction of `ablation` to `value`."""
    if ablation.module:
        return patch.object(ablation.module, ablation.name, value)
    corrections = null_distributions.CORRECTIONS._replace(**{ablation.name: value})
    return patch.object(null_distributions, "CORRECTIONS", corrections)


def _compute_row(task):
    """Return the table row for one index into `ABLATIONS`. Modules cannot be pickled, so the task holds the index."""
    index, run_count = task
    ablation, cells = ABLATIONS[index], []
    default = getattr(ablation.module or null_distributions.CORRECTIONS, ablation.name)
    for value in [default, *ablation.alternatives]:
        with _patch_correction(ablation, value):
            rate = size.measure_rejection_rate(ablation.run_test, ablation.method, ablation.case, run_count)
        cells.append(f"{rate:.1f}" if callable(value) else f"{rate:.1f} ({value:g})")
    label = f"{ablation.method}; {ablation.case.name}"
    return [f"`{ablation.name}`", label, cells[0], cells[-1], ", ".join(cells[1:-1])]


def main():
    """Print one row for each of `ABLATIONS`."""
    run_count = int(sys.argv[1]) if sys.argv[1:] else 1000
    rows = map_in_processes(_compute_row, [(index, run_count) for index in range(len(ABLATIONS))])
    print_table(["constant", "case", "default", "disabled", "other values"], rows)


if __name__ == "__main__":
    main()
