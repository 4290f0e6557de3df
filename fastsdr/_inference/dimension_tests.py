"""Test "the dimension is m" for m = 0, 1, ..., for any named method.

The sequence runs in Python (`choose_dimension`) or, for small unweighted problems, inside a kernel (`record_test` and
`make_dimension_choice`). Both routes stop by `_is_accepted` and derive the dimension by `_infer_dimension`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._decomposition.analysis import Analysis
from .._decomposition.compiled_solver import DimensionChoice, Directions, Problem
from .._jit import empty, internal_kernel, jitable
from .._results import DimensionTest
from .._typing import FloatArray, Matrix, MutableMatrix
from .null_distributions import HypothesisResult, run_chi_square_test

DEFAULT_MAX_DIMENSION = 9  # the largest m that `dimension_test` tests if max_dimension is None

# Maps (rank, contrast_count, m) to degrees of freedom. Each is an int, or an array in `fit_many`.
type DegreesOfFreedomFunction = Callable[[Any, Any, Any], Any]


class DimensionTestSpec(NamedTuple):
    """The functions that implement a method's large-sample dimension test.

    Attributes
    ----------
    iterate_general_tests : callable
        Takes the method's subclass of `Analysis`, and yields the tests of m = 0, 1, ... under the general null.
    compute_normal_df : callable or None
        Returns the degrees of freedom of the normal-theory null. None if the method has no such null.
    choose_dimension : kernel or None
        Runs the general tests on a small unweighted problem. Takes the problem and the estimator's compiled state.
        None if the estimator has no compiled solver.
    """

    iterate_general_tests: Callable[[Any], Iterator[HypothesisResult]]
    compute_normal_df: DegreesOfFreedomFunction | None
    choose_dimension: Callable[[Problem, Any], DimensionChoice] | None = None


def iterate_normal_tests(analysis: Analysis, compute_df: DegreesOfFreedomFunction) -> Iterator[HypothesisResult]:
    """Yield the chi-square tests of m = 0, 1, ... for `analysis`, with degrees of freedom from `compute_df`."""
    statistics = analysis.compute_statistics().tolist()
    for m in range(analysis.max_dimension):
        if m < len(statistics):
            yield run_chi_square_test(statistics[m], compute_df(len(statistics), analysis.contrast_count, m))
        else:
            yield HypothesisResult(0.0, 1.0, df=0)


def get_max_test_count(max_dimension: int | None) -> int:
    """Return the number of hypotheses m = 0, ..., `max_dimension`; None means `DEFAULT_MAX_DIMENSION`."""
    return 1 + (DEFAULT_MAX_DIMENSION if max_dimension is None else max_dimension)


def count_tests(analysis: Analysis, max_dimension: int | None) -> int:
    """Return the number of tests to run on `analysis`; raise ValueError if `max_dimension` cannot be tested."""
    if max_dimension is not None and max_dimension >= analysis.max_dimension:
        raise ValueError(
            f"max_dimension can be at most {analysis.max_dimension - 1}: {analysis.explain_max_dimension()}"
        )
    return min(analysis.max_dimension, get_max_test_count(max_dimension))


def collect_tests(method: str, null: str, results: Iterable[HypothesisResult]) -> DimensionTest:
    """Combine the `results` for m = 0, 1, ... into a `DimensionTest`."""
    statistic, p_value, df, is_approximate = zip(*results)
    return DimensionTest(
        method=method,
        null=null,
        statistic=np.array(statistic),
        p_value=np.array(p_value),
        df=None if df[0] is None else np.array(df),
        approximate=any(is_approximate),
    )


@jitable
def _is_accepted(p_value: float, alpha: float) -> bool:
    """Return whether a hypothesis with `p_value` is not rejected at level `alpha`, which ends the sequence."""
    return p_value > alpha


@jitable
def _infer_dimension(test_count: int, last_p_value: float, alpha: float) -> int:
    """Return the number of rejected hypotheses in a finished sequence of `test_count` tests."""
    return test_count - 1 if _is_accepted(last_p_value, alpha) else test_count


def choose_dimension(
    method: str, null: str, results: Iterable[HypothesisResult], alpha: float
) -> tuple[int, DimensionTest]:
    """Consume `results` up to the first p-value above `alpha`; return the dimension and the consumed tests."""
    consumed = []
    for result in results:
        consumed.append(result)
        if _is_accepted(result.p_value, alpha):
            break
    test = collect_tests(method, null, consumed)
    return _infer_dimension(len(consumed), consumed[-1].p_value, alpha), test


@internal_kernel
def allocate_tests(directions: Directions) -> FloatArray:
    """Allocate one (statistic, p-value) row for each of `directions`."""
    return empty((len(directions.importance), 2))


@internal_kernel
def record_test(tests: MutableMatrix, m: int, statistic: float, p_value: float, alpha: float) -> bool:
    """Store `statistic` and `p_value` in row `m` of `tests`, and return whether the sequence is finished."""
    tests[m, 0], tests[m, 1] = statistic, p_value
    return _is_accepted(p_value, alpha) or m + 1 == len(tests)


@internal_kernel
def make_dimension_choice(tests: Matrix, directions: Directions, alpha: float) -> DimensionChoice:
    """Return `directions` with the dimension that the finished sequence `tests` selects at level `alpha`."""
    return DimensionChoice(directions, _infer_dimension(len(tests), tests[-1, 1], alpha), tests)


def convert_compiled_tests(method: str, tests: FloatArray) -> DimensionTest:
    """Convert a kernel's (statistic, p-value) rows `tests` to a `DimensionTest`."""
    return DimensionTest(method, "general", *tests.T.copy())
