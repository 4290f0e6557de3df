"""Solve a range of problems in compiled code. Those that need the general implementation stay unsolved."""

from typing import NamedTuple

from .._decomposition.compiled_solver import (
    FitArrays,
    Problem,
    ReductionStack,
    Solution,
    Solver,
    apply_class_order,
    make_fit_arrays,
    solve_with_dimension_tests,
    write_reduction,
)
from .._jit import internal_kernel, kernel
from .._kernels.rows import RowRangeView, is_all_finite
from .._kernels.weights import normalize_to_unit_max
from .._typing import IndexVector, MutableIndexVector, MutableMatrix, MutableMatrixStack, Vector


class SolutionArrays(NamedTuple):
    """The outputs of the compiled loop. The first axis indexes the problems, and the other axes are zero-padded."""

    n: MutableIndexVector  # 0 for an unsolved problem.
    rank: MutableIndexVector
    non_eigenvector_count: MutableIndexVector  # As in `Directions`.
    slice_count: MutableIndexVector
    dimension: MutableIndexVector
    test_count: MutableIndexVector  # The number of `tests` that were run to choose the dimension.
    tests: MutableMatrixStack  # The statistic and the p-value of each test.
    reductions: ReductionStack
    importance: MutableMatrix
    eigenvalues: MutableMatrix
    statistics: MutableMatrix  # For m = 0, 1, ..., if the problem has `needs_statistics`.
    edges: MutableMatrix  # Cut points or class values.
    slice_sizes: MutableMatrix

    def select(self, problems: slice) -> SolutionArrays:
        """Return writable views of the entries for the index range `problems`."""
        return SolutionArrays._make(
            field.select(problems) if isinstance(field, ReductionStack) else field[problems] for field in self
        )


@internal_kernel
def store_solution(fit_arrays: FitArrays, solution: Solution, i: int, output: SolutionArrays) -> None:
    """Copy `fit_arrays`, and the statistics and tests of `solution`, to entry `i` of `output`."""
    statistics = solution.statistics
    tests = solution.choice.tests
    for m in range(len(tests)):
        output.tests[i, m, 0] = tests[m, 0]
        output.tests[i, m, 1] = tests[m, 1]
    write_reduction(fit_arrays.reduction, i, output.reductions)
    for c in range(len(fit_arrays.importance)):
        output.importance[i, c] = fit_arrays.importance[c]
    for j in range(len(fit_arrays.eigenvalues)):
        output.eigenvalues[i, j] = fit_arrays.eigenvalues[j]
    for m in range(len(statistics)):
        output.statistics[i, m] = statistics[m]
    for s in range(len(fit_arrays.edges)):
        output.edges[i, s] = fit_arrays.edges[s]
    for s in range(len(fit_arrays.slice_sizes)):
        output.slice_sizes[i, s] = fit_arrays.slice_sizes[s]
    output.n[i] = fit_arrays.n
    output.dimension[i] = len(fit_arrays.importance)
    output.test_count[i] = len(tests)
    output.rank[i] = fit_arrays.rank
    output.non_eigenvector_count[i] = fit_arrays.non_eigenvector_count
    output.slice_count[i] = len(fit_arrays.slice_sizes)


@kernel
def solve_problem_range(
    solve: Solver,
    concatenated: Problem,
    class_keys: Vector,
    bounds: IndexVector,
    shares_X: bool,
    output: SolutionArrays,
) -> None:
    """Apply `solve` to each problem in `concatenated`, and write the solutions to `output`.

    Problem i has the rows `bounds[i]:bounds[i + 1]`; if `shares_X`, it has all rows of X. `output.n[i]` stays 0 if the
    problem is invalid, needs the general implementation, or has more slices or directions than `output` can store.
    `class_keys` is as in `apply_class_order`.
    """
    X, y, weights, rule, shared_whitening, needs_statistics, alpha = concatenated
    max_dimension = output.importance.shape[1]
    max_slice_count = output.slice_sizes.shape[1]
    for i in range(len(bounds) - 1):
        start, stop = bounds[i], bounds[i + 1]
        problem_weights = normalize_to_unit_max(weights[start:stop])
        if stop - start <= X.p or not is_all_finite(y[start:stop]) or (len(weights) and not len(problem_weights)):
            continue
        rows = RowRangeView(X.blocks, X.p, 0 if shares_X else start, stop - start)
        problem = Problem(rows, y[start:stop], problem_weights, rule, shared_whitening, needs_statistics, alpha)
        if alpha:
            fit_arrays, solution = solve_with_dimension_tests(solve, problem, class_keys)
        else:
            solution = apply_class_order(solve(problem), class_keys)
            fit_arrays = make_fit_arrays(solution, max_dimension)
        has_statistics = not needs_statistics or len(solution.statistics) == fit_arrays.rank
        has_capacity = len(fit_arrays.slice_sizes) <= max_slice_count and len(fit_arrays.importance) <= max_dimension
        if fit_arrays.n and has_statistics and has_capacity:
            store_solution(fit_arrays, solution, i, output)
