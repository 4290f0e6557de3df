"""The inputs, outputs and entry points of solvers, which run a whole fit in compiled code for callers that fit often.

A solver raises no errors: it marks a problem that it cannot handle as unsolved. The caller then falls back to `fit`,
which returns the result or raises the error.
"""

from typing import Annotated, Any, NamedTuple, Protocol, Self

import numpy as np

from .._jit import empty, internal_kernel, kernel, make_kernel_type
from .._kernels.row_hashes import has_repeated_rows
from .._kernels.rows import RowRangeView, append_column, is_all_finite, view_matrix
from .._kernels.slicing import SliceRequirements, SliceRule
from .._typing import (
    FloatArray,
    IndexVector,
    IntArray,
    Matrix,
    MutableMatrix,
    MutableMatrixStack,
    StridedMatrix,
    Vector,
)
from .whitening import Reduction, Whitening, convert_to_input_units, make_empty_whitening


class Spectrum(NamedTuple):
    """The eigendecomposition of a candidate matrix in z, by decreasing absolute eigenvalue."""

    values: Vector
    vectors: Matrix  # one eigenvector per column


class Directions(NamedTuple):
    """All directions that a method can report, in z and in the method's order."""

    vectors: Matrix
    importance: Vector  # one value per direction
    eigenvalues: Vector  # in the units of y; may be empty
    non_eigenvector_count: int  # the number of leading directions that are not eigenvectors


class Problem(NamedTuple):
    """The input of a solver."""

    X: RowRangeView
    y: Vector
    weights: Vector
    rule: SliceRule
    shared_whitening: Whitening  # the whitening of X, if several problems share it; otherwise its n is 0
    needs_statistics: bool
    alpha: float  # the significance level of the dimension tests, or 0


class DimensionChoice(NamedTuple):
    """The result of a method's compiled dimension tests."""

    directions: Directions
    dimension: int
    tests: Matrix  # one (statistic, p-value) row per test; no rows if the tests were not run


class Solution(NamedTuple):
    """The output of a solver. If `is_solved` is False, the other fields are placeholders."""

    is_solved: bool
    whitening: Whitening
    choice: DimensionChoice
    statistics: Vector  # for the null dimensions m = 0, 1, ..., if `Problem.needs_statistics`
    edges: Vector  # cut points or classes
    slice_sizes: Vector
    trend: Vector  # defined in the module `trend`; two classes are in the order of `edges`


class FitArrays(NamedTuple):
    """The arrays and counts from which a `Fit` is constructed."""

    n: int  # 0 if the problem needs the fallback
    rank: int
    non_eigenvector_count: int
    reduction: Reduction
    importance: Vector
    eigenvalues: Vector
    edges: Vector
    slice_sizes: Vector


class ReductionLike(Protocol):
    """An object with the attributes of `Reduction`."""

    @property
    def mean(self) -> FloatArray:
        """The mean of each column."""

    @property
    def sd(self) -> FloatArray | None:
        """The standard deviation of each column."""

    @property
    def directions(self) -> FloatArray:
        """The directions, one per column."""

    @property
    def correlations(self) -> FloatArray:
        """The correlation of each column with each reduced predictor."""


class ReductionStack(NamedTuple):
    """The fields of many `Reduction` objects, stacked along the first axis."""

    mean: MutableMatrix
    sd: MutableMatrix
    directions: MutableMatrixStack
    correlations: MutableMatrixStack

    @classmethod
    def zeros(cls, count: int, p: int, k: int) -> Self:
        """Allocate a zero-filled stack of `count` reductions with `p` columns and `k` directions."""
        return cls(np.zeros((count, p)), np.zeros((count, p)), np.zeros((count, p, k)), np.zeros((count, p, k)))

    def select(self, index_range: slice) -> ReductionStack:
        """Return a view of the reductions in `index_range`."""
        return ReductionStack._make(array[index_range] for array in self)

    def set_item(self, i: int, reduction: ReductionLike) -> None:
        """Copy `reduction` to index `i`, from Python. It may have fewer directions than the stack."""
        k = reduction.directions.shape[1]
        self.mean[i] = reduction.mean
        self.sd[i] = reduction.sd
        self.directions[i, :, :k] = reduction.directions
        self.correlations[i, :, :k] = reduction.correlations


@internal_kernel
def write_reduction(reduction: Reduction, i: int, stack: ReductionStack) -> None:
    """Copy `reduction` to index `i` of `stack`."""
    for j in range(len(reduction.mean)):
        stack.mean[i, j] = reduction.mean[j]
        stack.sd[i, j] = reduction.sd[j]
        for c in range(reduction.directions.shape[1]):
            stack.directions[i, j, c] = reduction.directions[j, c]
            stack.correlations[i, j, c] = reduction.correlations[j, c]


type Solver = Annotated[Any, make_kernel_type([Problem], Solution)]


@internal_kernel
def make_untested_choice(directions: Directions) -> DimensionChoice:
    """Return a `DimensionChoice` with `directions`, dimension 0 and no test results."""
    return DimensionChoice(directions, 0, empty((0, 2)))


@internal_kernel
def make_fallback_solution(problem: Problem) -> Solution:
    """Return the `Solution` that marks `problem` as unsolved."""
    empty_vector = empty(0)
    choice = make_untested_choice(Directions(empty((0, 0)), empty_vector, empty_vector, 0))
    return Solution(False, problem.shared_whitening, choice, empty_vector, empty_vector, empty_vector, empty_vector)


@internal_kernel
def is_whitening_usable(whitening: Whitening) -> bool:
    """Return whether `0 < rank < n - 1`, so that X is neither constant nor able to fit every y exactly."""
    return 0 < whitening.matrix.shape[1] < whitening.n - 1


@internal_kernel
def apply_class_order(solution: Solution, class_keys: Vector) -> Solution:
    """Return `solution`, with its trend negated if it has two classes and `class_keys` lists them in reverse order.

    `class_keys` is the result of `compute_ordered_class_keys`.
    """
    is_solved, whitening, choice, statistics, edges, slice_sizes, trend = solution
    if len(edges) != 2:
        return solution
    for key in class_keys:
        if key == edges[0]:
            break
        if key == edges[1]:
            negated_trend = empty(len(trend))
            for j in range(len(trend)):
                negated_trend[j] = -trend[j]
            return Solution(is_solved, whitening, choice, statistics, edges, slice_sizes, negated_trend)
    return solution


@internal_kernel
def make_fit_arrays(solution: Solution, k: int) -> FitArrays:
    """Convert the first `k` directions of `solution` to the units of X. If it is unsolved or has fewer, n is 0."""
    whitening = solution.whitening
    directions = solution.choice.directions
    empty_vector = empty(0)
    if not solution.is_solved or len(directions.importance) < k:
        empty_reduction = Reduction(empty_vector, empty_vector, empty((0, 0)), empty((0, 0)))
        return FitArrays(0, 0, 0, empty_reduction, empty_vector, empty_vector, empty_vector, empty_vector)
    return FitArrays(
        n=whitening.n,
        rank=whitening.matrix.shape[1],
        non_eigenvector_count=directions.non_eigenvector_count,
        reduction=convert_to_input_units(whitening, directions.vectors, k, solution.trend),
        importance=directions.importance[:k],
        eigenvalues=directions.eigenvalues,
        edges=solution.edges,
        slice_sizes=solution.slice_sizes,
    )


@kernel
def fit_at_dimension(
    solve: Solver, X: RowRangeView, y: Vector, weights: Vector, rule: SliceRule, class_keys: Vector, k: int
) -> FitArrays:
    """Fit `k` directions to `X` and `y` with `solve`. `class_keys` is as in `apply_class_order`."""
    solution = solve(Problem(X, y, weights, rule, make_empty_whitening(), False, 0.0))
    return make_fit_arrays(apply_class_order(solution, class_keys), k)


@internal_kernel
def solve_with_dimension_tests(solve: Solver, problem: Problem, class_keys: Vector) -> tuple[FitArrays, Solution]:
    """Solve `problem`, and return the fit at the dimension that the tests choose, with the solution.

    A problem with repeated rows needs the fallback, because only `fit` can decide whether they are duplicates.
    """
    if has_repeated_rows(append_column(problem.X, problem.y)):
        solution = make_fallback_solution(problem)
    else:
        solution = apply_class_order(solve(problem), class_keys)
    if len(solution.choice.tests) == 0:
        solution = make_fallback_solution(problem)
    return make_fit_arrays(solution, solution.choice.dimension), solution


@kernel
def fit_with_dimension_tests(
    solve: Solver, X: RowRangeView, y: Vector, rule: SliceRule, class_keys: Vector, alpha: float
) -> tuple[FitArrays, Matrix]:
    """Return the unweighted fit at the dimension that tests of level `alpha` choose, and the test results."""
    problem = Problem(X, y, empty(0), rule, make_empty_whitening(), False, alpha)
    fit_arrays, solution = solve_with_dimension_tests(solve, problem, class_keys)
    return fit_arrays, solution.choice.tests


def pack_slice_rule(rule: SliceRule) -> IntArray:
    """Return a `rule` without cut points or classes as an array, which Numba unboxes faster than nested tuples."""
    return np.array([*rule.requirements, rule.slice_count], np.int64)


@kernel
def fit_array(
    solve: Solver, X: StridedMatrix, y: Vector, packed_rule: IndexVector, k: int, alpha: float
) -> tuple[FitArrays, Matrix]:
    """Return the unweighted fit of `k` directions and no tests or, if `k` is negative, `fit_with_dimension_tests`.

    `packed_rule` is a result of `pack_slice_rule`. If `y` is not finite, the problem needs the fallback.
    """
    empty_vector = empty(0)
    requirements = SliceRequirements(packed_rule[0], packed_rule[1], packed_rule[2], packed_rule[3], packed_rule[4] > 0)
    rule = SliceRule(requirements, empty_vector, 0, packed_rule[5])
    problem = Problem(view_matrix(X), y, empty_vector, rule, make_empty_whitening(), False, alpha if k < 0 else 0.0)
    if not is_all_finite(y):
        solution = make_fallback_solution(problem)
    elif k < 0:
        fit_arrays, solution = solve_with_dimension_tests(solve, problem, empty_vector)
        return fit_arrays, solution.choice.tests
    else:
        solution = solve(problem)
    return make_fit_arrays(solution, k), solution.choice.tests
