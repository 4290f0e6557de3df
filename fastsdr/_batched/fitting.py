"""Implement `fit_many`: solve problems in the compiled loop, and fit the remaining ones individually."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
lazy from scipy.special import chdtrc

from .._argument_types import SlicesLike
from .._data import MissingPolicy, Options, validate_options
from .._data.input_types import PredictorInput
from .._data.options import check_choice
from .._decomposition.compiled_solver import ReductionStack
from .._estimators import NAMED_METHODS, Method, NamedMethod, get_method
from .._estimators.in_memory import analyze_for_testing
from .._inference.dimension_tests import collect_tests
from .._parallel import enter_public_call
from .._results import DimensionTest, Fit
from .._typing import FloatArray, IntArray
from .fits import Fits
from .problems import ProblemSet, validate_problems
from .solver_loop import SolutionArrays
from .solving import Solutions, allocate_solutions, solve_problems

# Maps (rank, contrast count, tested dimension m) to the degrees of freedom, with broadcasting.
type _DegreesOfFreedomFunction = Callable[[IntArray, IntArray, IntArray], IntArray]


def _get_normal_df_function(method: Method, options: Options) -> _DegreesOfFreedomFunction:
    """Return the degrees-of-freedom function of the normal-theory test of `method`, or raise ValueError."""
    df_functions = {
        name: candidate.test.compute_normal_df
        for name, candidate in NAMED_METHODS.items()
        if candidate.test and candidate.test.compute_normal_df
    }
    if method.name not in df_functions or options.shrinkage:
        raise ValueError(f"test='normal' needs one of {list(df_functions)}, and no shrinkage")
    return df_functions[method.name]


def _compute_normal_tests(
    method_name: str,
    compute_df: _DegreesOfFreedomFunction,
    arrays: SolutionArrays,
    fallback_tests: dict[int, DimensionTest | None],
) -> DimensionTest:
    """Return the normal-theory dimension tests of all problems, as arrays of shape (k, p).

    `fallback_tests` has the tests of the problems that are not in `arrays`, and None for each problem that failed.
    """
    statistic = arrays.statistics.copy()
    rank = arrays.rank[:, None]
    m = np.arange(statistic.shape[1])
    contrast_counts = np.maximum(arrays.slice_count[:, None] - 1, 1)  # Without slices, y is the only contrast.
    df = np.where(m < rank, np.maximum(compute_df(rank, contrast_counts, m), 0), 0)
    for i, test in fallback_tests.items():
        if test:
            statistic[i, : len(test.statistic)] = test.statistic
            df[i, : len(test.statistic)] = test.df
    p_value = np.where(df > 0, chdtrc(np.maximum(df, 1), statistic), 1.0)
    failed_indices = [i for i, test in fallback_tests.items() if not test]
    statistic[failed_indices] = p_value[failed_indices] = np.nan
    return DimensionTest(method_name, "normal", statistic, p_value, df)


def _resize_last_axis(array: FloatArray, width: int) -> FloatArray:
    """Return `array` with its last axis truncated or zero-padded to `width`."""
    if array.shape[-1] == width:
        return array
    padding = np.zeros((*array.shape[:-1], max(width - array.shape[-1], 0)))
    return np.concatenate([array[..., :width], padding], axis=-1)


def _assemble_fits(
    method: Method,
    problems: ProblemSet,
    requested_dimension: int | None,
    solutions: Solutions,
    fallback_results: dict[int, Fit | Exception],
    test: DimensionTest | None,
) -> Fits:
    """Merge the compiled `solutions` and the `fallback_results` into one `Fits`, with NaN for failed problems."""
    arrays = solutions.arrays
    fallback_fits = {i: result for i, result in fallback_results.items() if isinstance(result, Fit)}
    compiled_dimension = requested_dimension or int(arrays.dimension.max())
    max_dimension = max([compiled_dimension, *(fit.dimension for fit in fallback_fits.values())])
    mean, sd, directions, correlations = arrays.reductions
    reductions = ReductionStack(
        mean, sd, _resize_last_axis(directions, max_dimension), _resize_last_axis(correlations, max_dimension)
    )
    importance = _resize_last_axis(arrays.importance, max_dimension)
    arrays = arrays._replace(reductions=reductions, importance=importance)
    for i, fit in fallback_fits.items():
        arrays.dimension[i] = fit.dimension
        reductions.set_item(i, fit)
        importance[i, : fit.dimension] = fit.importance
        arrays.eigenvalues[i, : fit.rank] = 0 if fit.eigenvalues is None else fit.eigenvalues
    is_fitted = np.ones(problems.size, bool)
    for i in fallback_results.keys() - fallback_fits.keys():
        is_fitted[i] = False
        arrays.dimension[i] = 0
        for array in (*reductions, importance, arrays.eigenvalues):
            array[i] = np.nan
    return Fits(
        method=method.name,
        directions=reductions.directions,
        correlations=reductions.correlations,
        importance=importance,
        dimension=arrays.dimension,
        mean=reductions.mean,
        sd=reductions.sd,
        eigenvalues=arrays.eigenvalues if method.has_eigenvalues else None,
        ok=is_fitted,
        test=test,
        groups=problems.groups,
        _solutions=solutions._replace(arrays=arrays),
        _fallback_results=fallback_results,
        _metadata=problems.metadata,
    )


def fit_many(
    X: PredictorInput,
    y: ArrayLike,
    method: str = "auto",
    *,
    dimension: int | None = None,
    slices: SlicesLike = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    shrinkage: float | Literal["auto"] | None = None,
    alpha: float = 0.01,
    select: bool | None = None,
    missing: MissingPolicy = "raise",
    test: Literal["normal"] | None = None,
    on_error: Literal["raise", "mask"] = "raise",
    threads: int | None = None,
) -> Fits:
    """Apply `fastsdr.fit` to each of k independent problems.

    A named method without shrinkage runs in compiled code, in parallel across problems, if `dimension` is set, or if
    the method has an asymptotic test and there are no `weights`. Otherwise the problems are fitted one at a time.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame
        Predictors: an array of shape (k, n, p) with one matrix per problem, one matrix of shape (n, p) that all
        problems share, or, with `groups`, a matrix of shape (n_samples, p).
    y : array-like of shape (k, n), or (n_samples,) with `groups`
        Response of each problem.
    method : str, default "auto"
        Name of the method, as in `fastsdr.fit`.
    dimension : int, optional
        Number of directions. By default it is chosen from the data, and can be 0.
    slices : int, array-like or {"classes", "numbers"}, optional
        Slicing of y, as in `fastsdr.fit`.
    weights : array-like, optional
        Non-negative row weights, with the shape of `y`, or with shape (n,) to use the same weights in all problems.
    groups : array-like of shape (n_samples,), optional
        Problem label of each row. The rows with the same label form one problem.
    shrinkage : float or "auto", optional
        Shrinkage of the correlation matrix toward the identity, from 0 to 1, as in `fastsdr.fit`.
    alpha : float, default 0.01
        Significance level of the tests that choose the dimension. For "auto", the level of the test that there is
        any direction.
    select : bool, optional
        For "auto": whether to restrict the directions to a subset of the columns. By default it does so if that
        improves the score on held-out rows.
    missing : {"raise", "drop", "impute"}, default "raise"
        Handling of missing values, as in `fastsdr.fit`.
    test : {"normal"}, optional
        If "normal", also compute each problem's normal-theory dimension tests, in compiled code, as `Fits.test`.
    on_error : {"raise", "mask"}, default "raise"
        Handling of a problem that cannot be fitted. "raise" raises an error that names the first such problem. "mask"
        sets its entry of `Fits.ok` to False, and stores the message in `Fits.errors`.
    threads : int, optional
        Maximum number of threads, as in `fastsdr.fit`.

    Returns
    -------
    Fits
        The stacked results. Indexing returns the `Fit` of one problem.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(20, 100, 4))
    >>> y = X[:, :, 0] + 0.5 * rng.normal(size=(20, 100))
    >>> fits = fastsdr.fit_many(X, y, "sir", dimension=1)
    >>> fits
    Fits('sir'): 20 of 20 problems fitted, directions (20, 4, 1)
    >>> fits[0].directions.shape
    (4, 1)
    """
    check_choice(on_error, "on_error", ("raise", "mask"))
    options = validate_options(
        dimension=dimension, slices=slices, shrinkage=shrinkage, alpha=alpha, threads=threads, select=select
    )
    resolved_method = get_method(method, options)
    problems = validate_problems(X, y, weights, groups, missing)
    if problems.size == 0:
        raise ValueError("there are no problems: y has no rows")
    if (options.dimension or 0) > problems.p:
        raise ValueError(f"dimension can be at most p = {problems.p}, not {dimension}")
    if test is not None:
        check_choice(test, "test", ("normal",))
    compute_df = _get_normal_df_function(resolved_method, options) if test else None

    fallback_results: dict[int, Fit | Exception] = {}
    fallback_tests: dict[int, DimensionTest | None] = {}
    is_weighted = weights is not None
    with enter_public_call(len(problems.y) / problems.size, problems.p, runs_tests=options.dimension is None):
        if isinstance(resolved_method, NamedMethod) and resolved_method.has_compiled_solver(options, is_weighted):
            solutions = solve_problems(resolved_method, problems, options, bool(test), threads)
        else:
            solutions = allocate_solutions(problems, options.dimension or 0)
        for i in np.flatnonzero(solutions.arrays.n == 0).tolist():
            try:
                data = problems.get_dataset(i, threads)
                fallback_results[i] = resolved_method.estimate_in_memory(data, options).fit
                if test:
                    named_method = NAMED_METHODS[method]
                    analysis = analyze_for_testing(named_method, data, options)
                    fallback_tests[i] = collect_tests(
                        method, test, named_method.iterate_dimension_tests(analysis, test)
                    )
            except (ValueError, TypeError) as error:
                error_type = ValueError if isinstance(error, ValueError) else TypeError
                if on_error == "raise":
                    raise error_type(f"{problems.describe_problem(i)}: {error}") from error
                fallback_results[i] = error_type(str(error))
                fallback_tests[i] = None
    stacked_tests = _compute_normal_tests(method, compute_df, solutions.arrays, fallback_tests) if compute_df else None
    return _assemble_fits(resolved_method, problems, options.dimension, solutions, fallback_results, stacked_tests)
