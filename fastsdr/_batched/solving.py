"""Prepare the inputs and outputs of the compiled loop of `fit_many`, and run it in parallel."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._data import CLASS_SLICES, EMPTY, Dataset, Options, Response, Table
from .._data.column_blocks import CONVERSION_CHUNK_SIZE
from .._data.response import check_not_blank, read_response
from .._data.table import MAX_CYCLES_PER_CALL
from .._decomposition.compiled_solver import Problem, ReductionStack
from .._decomposition.sliced import SlicedEstimator
from .._decomposition.trend import compute_ordered_class_keys
from .._decomposition.whitening import Whitening, compute_checked_whitening, make_empty_whitening
from .._estimators import NamedMethod
from .._kernels.slicing import MAX_INTEGER_VALUE_COUNT, SliceRule
from .._moments.map_reduce import estimate_gram_cycles
from .._moments.slice_moments import check_covariance_memory, compute_slice_moments
from .._moments.slicing import slice_response
from .._parallel import map_parallel, raise_if_cancelled, split_into_blocks
from .._typing import FloatArray
from .problems import ProblemSet
from .shared_predictors import SharedPredictors, solve_responses
from .solver_loop import SolutionArrays, solve_problem_range

CYCLES_PER_PROBLEM = 30_000  # Estimated CPU cycles per problem, in addition to the cost of its rows.
# Maximum number of directions that the output arrays store if tests choose the dimension. A problem with more
# directions is fitted individually.
MAX_COMPILED_DIMENSION = 8
MAX_WHITENED_COPY_SIZE = 2**22  # A shared X with at most this many values may always be copied.
MAX_WHITENED_COPY_ASPECT_RATIO = 16  # So may one with at most this many rows per column.
MAX_RESPONSES_PER_CALL = 256  # Bounds the temporary arrays of `solve_responses`.


class Solutions(NamedTuple):
    """The outputs of the compiled loop, with the slice edges converted to the dtype and labels of the input y."""

    arrays: SolutionArrays
    edges: NDArray[Any]
    are_classes: bool = False  # Whether `edges` holds class labels instead of cut points.


def allocate_solutions(problems: ProblemSet, dimension: int | None, max_slice_count: int = 0) -> Solutions:
    """Return zero-filled solutions for `problems`. If `dimension` is None, include storage for dimension tests."""
    k, p = problems.size, problems.p
    max_dimension = min(p, MAX_COMPILED_DIMENSION) if dimension is None else dimension
    max_test_count = max_dimension + 1 if dimension is None else 0
    arrays = SolutionArrays(
        n=np.zeros(k, np.int64),
        rank=np.zeros(k, np.int64),
        non_eigenvector_count=np.zeros(k, np.int64),
        slice_count=np.zeros(k, np.int64),
        dimension=np.zeros(k, np.int64),
        test_count=np.zeros(k, np.int64),
        tests=np.zeros((k, max_test_count, 2)),
        reductions=ReductionStack.zeros(k, p, max_dimension),
        importance=np.zeros((k, max_dimension)),
        eigenvalues=np.zeros((k, p)),
        statistics=np.zeros((k, p)),
        edges=np.zeros((k, max_slice_count)),
        slice_sizes=np.zeros((k, max_slice_count)),
    )
    return Solutions(arrays, arrays.edges)


def _convert_inputs(problems: ProblemSet) -> tuple[Response, FloatArray]:
    """Return the response and the weights of `problems` as contiguous floats. The compiled loop checks their values."""
    y, weights = problems.y, problems.weights
    if any(array.dtype.kind not in "fiub" for array in (problems.X, weights) if isinstance(array, np.ndarray)):
        raise TypeError("the compiled loop needs X and weights with a numeric dtype")
    response = Response(np.require(y, float, ["C", "A"])) if y.dtype.kind == "f" else read_response(y)
    check_not_blank(response, "y")
    response = response._replace(
        is_categorical=response.is_categorical or problems.is_categorical, class_order=problems.class_order
    )
    return response, EMPTY if weights is None else np.require(weights, float, ["C", "A"])


def _compute_shared_whitening(problems: ProblemSet, threads: int | None) -> Whitening:
    """Return the whitening of X if `problems` share an unweighted X that can be whitened, or else an empty one."""
    X = problems.X
    if problems.shares_X and problems.weights is None and isinstance(X, Table) and X.n > X.p:
        with suppress(ValueError):
            return compute_checked_whitening(compute_slice_moments(Dataset(X, (), threads=threads)), Options())
    return make_empty_whitening()


def _make_shared_predictors(problems: ProblemSet, whitening: Whitening, threads: int | None) -> SharedPredictors | None:
    """Return a whitened copy of the shared X, or None if `whitening` is empty or the copy needs too much memory.

    A large X is copied only if y, or the p x p matrices of the fit, need about as much memory.
    """
    X = problems.X
    if not (whitening.n and isinstance(X, Table)):
        return None
    max_size = max(MAX_WHITENED_COPY_SIZE, len(problems.y), MAX_WHITENED_COPY_ASPECT_RATIO * X.p**2)
    return SharedPredictors.from_table(X, whitening, threads) if X.n * X.p <= max_size else None


def _get_max_slice_count(rule: SliceRule, y: Response) -> int:
    """Return an upper bound on the number of slices that `rule` gives for any problem's part of `y`."""
    if len(rule.cuts):
        return len(rule.cuts) + 1
    if rule.max_class_count:
        class_count = slice_response(y._replace(values=np.nan_to_num(y.values)), EMPTY, CLASS_SLICES).size
        return min(class_count, rule.max_class_count)
    max_default_count = max(MAX_INTEGER_VALUE_COUNT, rule.requirements.default_count, rule.requirements.min_count)
    return min(rule.slice_count, len(y.values)) or max_default_count


def solve_problems(
    method: NamedMethod, problems: ProblemSet, options: Options, needs_statistics: bool, threads: int | None
) -> Solutions:
    """Solve `problems` with the compiled solver of `method`. If `needs_statistics`, also store the test statistics.

    An unsolved problem has `arrays.n == 0`. The caller fits it individually, which gives its result or its error.
    """
    estimator = method.estimator
    bounds = problems.bounds
    solver, alpha = (method.testing_solver, options.alpha) if options.dimension is None else (estimator.solve, 0.0)
    try:
        y, weights = _convert_inputs(problems)
        rule = estimator.make_slice_rule(y, problems.p, options)
    except ValueError, TypeError:
        rule = None
    if rule is None:
        return allocate_solutions(problems, options.dimension)
    max_slice_count = _get_max_slice_count(rule, y) if estimator.uses_slices else 0
    if rule.max_class_count:
        rule = rule._replace(max_class_count=max_slice_count)
    has_explicit_slices = rule.max_class_count or rule.slice_count or len(rule.cuts)
    expected_slice_count = max_slice_count if has_explicit_slices else rule.requirements.default_count
    check_covariance_memory(expected_slice_count if rule.requirements.needs_covariances else 1, problems.p)

    arrays = allocate_solutions(problems, options.dimension, max_slice_count).arrays
    shared_whitening = _compute_shared_whitening(problems, threads)
    class_keys = compute_ordered_class_keys(y)
    is_first_order = isinstance(estimator, SlicedEstimator) and not estimator.is_second_order
    predictors = _make_shared_predictors(problems, shared_whitening, threads) if is_first_order and not alpha else None
    mean_row_count = bounds[-1] / problems.size
    gram_width = estimator.get_gram_width(problems.p)
    # The number of problems per kernel call bounds the size of a converted table and the delay of a cancellation.
    chunk_size = int(CONVERSION_CHUNK_SIZE / (mean_row_count * gram_width * (1 + gram_width / 100))) + 1
    cycles_per_problem = CYCLES_PER_PROBLEM + mean_row_count * estimate_gram_cycles(gram_width)
    if predictors:
        cycles_per_problem = CYCLES_PER_PROBLEM + predictors.Z.size
        chunk_size = min(int(MAX_CYCLES_PER_CALL / cycles_per_problem) + 1, MAX_RESPONSES_PER_CALL)

    def solve_block(block: tuple[int, int]) -> None:
        """Solve the problems in the index range `block`, `chunk_size` at a time."""
        for start in range(*block, chunk_size):
            raise_if_cancelled()
            stop = min(start + chunk_size, block[1])
            rows = slice(bounds[start], bounds[stop])
            output = arrays.select(slice(start, stop))
            if predictors:
                assert isinstance(estimator, SlicedEstimator)
                Y = y.values[rows].reshape(stop - start, -1)
                solve_responses(estimator.compute_matrix_factor, predictors, Y, rule, class_keys, output)
                continue
            table = problems.get_table(start, stop)  # Owns the memory that its view points to.
            concatenated = Problem(
                table.view_all_rows(), y.values[rows], weights[rows], rule, shared_whitening, needs_statistics, alpha
            )
            chunk_bounds = bounds[start : stop + 1] - bounds[start]
            solve_problem_range(solver, concatenated, class_keys, chunk_bounds, problems.shares_X, output)

    map_parallel(solve_block, split_into_blocks(problems.size, cycles_per_problem), threads)
    if (cuts := options.slices.cuts) is not None:
        return Solutions(arrays, np.broadcast_to(cuts, (problems.size, len(cuts))))
    return Solutions(arrays, y._replace(values=arrays.edges).to_original(), are_classes=rule.max_class_count > 0)
