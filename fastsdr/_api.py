"""Public functions for in-memory data: fitting, hypothesis tests, variable selection and the bootstrap."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from ._argument_types import SeedLike, SlicesLike
from ._data import MissingPolicy, check_count, check_memory, split_survival_records, validate_dataset, validate_options
from ._data.input_types import PredictorInput
from ._data.options import check_choice
from ._estimators import AUTO, NAMED_METHODS, get_method, get_named_method
from ._estimators.in_memory import analyze_each_level, analyze_for_testing
from ._estimators.small_fit import try_fit_small
from ._inference import permutation
from ._inference.coordinate_tests import CoordinateTester
from ._inference.dimension_tests import collect_tests, count_tests, get_max_test_count
from ._jit import disable_interpreter_fallback
from ._kernels.resampling import IDENTITY_SEED
from ._parallel import enter_public_call
from ._results import Bootstrap, CoordinateTest, DimensionTest, DropOne, Fit, Selection


def fit(
    X: PredictorInput,
    y: ArrayLike,
    method: str = "auto",
    *,
    dimension: int | None = None,
    slices: SlicesLike = None,
    events: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency_weights: ArrayLike | None = None,
    shrinkage: float | Literal["auto"] | None = None,
    alpha: float = 0.01,
    select: bool | None = None,
    clusters: ArrayLike | None = None,
    given: ArrayLike | None = None,
    missing: MissingPolicy = "raise",
    splines: bool = False,
    threads: int | None = None,
    progress: bool = False,
) -> Fit:
    """Estimate the few linear combinations of `X` that contain its information about `y`.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors, in any memory layout and dtype. `X` is never modified. The text and categorical columns of a
        DataFrame are treated as factors.
    y : array-like of shape (n_samples,) or (n_samples, n_responses)
        Response: numbers, dates or class labels. Only "auto" and the sliced methods accept several responses.
    method : str, default "auto"
        "auto", which chooses a model by cross-validation, or a named method. The sliced methods are "sir", "save",
        "doc", "directional" and "cume". The principal Hessian methods are "phd_y", "phd_residual", "ols_phd" and
        "phd_quadratic".
    dimension : int, optional
        Number of directions. By default it is chosen from the data, and can be 0.
    slices : int, array-like or {"classes", "numbers"}, optional
        For a sliced method: the number of slices, increasing cut points, or "classes" for one slice per distinct
        value. The default depends on the method and on `n_samples`. For "auto": "classes" or "numbers" states whether
        integer values of `y` are class codes or quantities; by default that is inferred from the data.
    events : array-like of shape (n_samples,), optional
        For "auto" and "sir": True or 1 if the time in `y` was observed, and False or 0 if it is right-censored. The
        subspace is then that of the event time, even if the censoring depends on `X`. A NumPy array of (event, time)
        records as `y`, as in scikit-survival, means the same.
    weights : array-like of shape (n_samples,), optional
        Non-negative row weights. Only their ratios matter.
    frequency_weights : array-like of shape (n_samples,), optional
        Non-negative integers: the number of independent observations that each row represents, as in a table of
        counts. The result is that of the table with each row repeated, and `weights` applies to each repetition.
        Equal rows are then never treated as duplicates.
    shrinkage : float or "auto", optional
        Shrinkage of the correlation matrix of `X` toward the identity, from 0 to 1, or "auto" to estimate it. It
        lets a named method fit more columns than rows. The method "auto" chooses its shrinkage unless this is a number.
    alpha : float, default 0.01
        Significance level of the tests that choose the dimension. For "auto", the level of the test that there is
        any direction.
    select : bool, optional
        For "auto": whether to restrict the directions to a subset of the columns. By default it does so if that
        improves the score on held-out rows.
    clusters : array-like of shape (n_samples,), optional
        For "auto": cluster labels. Rows with the same label may be dependent, and are held out together. By default,
        serial dependence and adjacent replicates are detected from the row order.
    given : array-like of shape (n_samples,), optional
        For "sir" and "save": labels of a factor to condition on, which is not reduced (partial SDR).
    missing : {"raise", "drop", "impute"}, default "raise"
        Handling of missing values. "raise" raises ValueError. "drop" removes each row that has a missing value in
        any argument. "impute" replaces missing values in `X` by a rule that is stored in the fit; missingness itself
        can then be a predictor.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, a quadratic spline that is linear in the
        tails. The column remains one variable in loadings, selection, tests and plots. Sparse columns, and columns
        with fewer than three distinct values, stay linear.
    threads : int, optional
        Maximum number of threads. The default is the number of CPUs available to the process, limited by a
        container's quota, ``OMP_NUM_THREADS``, ``NUMBA_NUM_THREADS`` and ``PYTHON_CPU_COUNT``. The result does not
        depend on it.
    progress : bool, default False
        For "auto": whether to show a progress bar. Requires the ``progress`` extra.

    Returns
    -------
    Fit
        The fitted reduction. Its `transform` method computes the reduced predictors.

    See Also
    --------
    fit_batches : Fit data that is read in batches.
    fit_many : Fit many small problems in one call.
    bootstrap : Estimate the sampling variability of a fit.

    References
    ----------
    Li (1991) for "sir", Cook and Weisberg (1991) for "save", Lee and Lee (2012) for "doc", Li and Wang (2007) for
    "directional", Li (1992) for "phd_y" and "phd_quadratic", Cook (1998) for "phd_residual", and Lu (2017) for
    "ols_phd". Chiaromonte, Cook and Li (2002) and Shao, Cook and Weisberg (2009) for `given`.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 4))
    >>> y = X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=500)
    >>> result = fastsdr.fit(X, y, "sir")
    >>> result.dimension
    1
    >>> abs(result.unit_directions[:, 0]).round(1)
    array([0.7, 0.7, 0. , 0. ])
    >>> result.transform(X).shape
    (500, 1)
    """
    if (
        events is weights is frequency_weights is shrinkage is select is clusters is given is None
        and splines is False
        and type(missing) is str
        and missing == "raise"
        and (threads is None or (type(threads) is int and threads > 0))
        and (small_fit := try_fit_small(X, y, method, dimension, slices, alpha))
    ):
        return small_fit
    options = validate_options(
        dimension=dimension,
        slices=slices,
        shrinkage=shrinkage,
        alpha=alpha,
        threads=threads,
        select=select,
        progress=progress,
    )
    y, events = split_survival_records(y, events)
    resolved_method = get_method(method, options, clusters=clusters, given=given, events=events)
    data = validate_dataset(
        X,
        y,
        weights,
        events=events,
        frequency_weights=frequency_weights,
        threads=threads,
        missing=missing,
        splines=splines,
        clusters=clusters,
        given=given,
    )
    return resolved_method.estimate_in_memory(data, options).fit


def dimension_test(
    X: PredictorInput,
    y: ArrayLike,
    method: str,
    *,
    null: Literal["general", "normal", "permutation"] | None = None,
    slices: SlicesLike = None,
    events: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency_weights: ArrayLike | None = None,
    given: ArrayLike | None = None,
    missing: MissingPolicy = "raise",
    splines: bool = False,
    max_dimension: int | None = None,
    resamples: int = 999,
    rng: SeedLike = None,
    threads: int | None = None,
) -> DimensionTest:
    """Test the hypothesis that the dimension is m, for m = 0, 1, ..., `max_dimension`.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors, as in `fastsdr.fit`.
    y : array-like of shape (n_samples,) or (n_samples, n_responses)
        Response, as in `fastsdr.fit`.
    method : str
        Any method of `fastsdr.fit` except "auto". "ols_phd" tests its Hessian directions, as "phd_residual" does.
    null : {"general", "normal", "permutation"}, optional
        Null distribution: the asymptotic one for any distribution of X, the chi-square that assumes a normal X, or
        the permutation distribution. The default is "general", or "permutation" for a method with no asymptotic
        test. "permutation" cannot be combined with `given`.
    slices : int, array-like or "classes", optional
        Slicing of y, as in `fastsdr.fit`.
    events : array-like of shape (n_samples,), optional
        For "auto" and "sir": whether each time in `y` was observed, or is right-censored, as in `fastsdr.fit`.
    weights : array-like of shape (n_samples,), optional
        Non-negative row weights. Only their ratios matter.
    frequency_weights : array-like of shape (n_samples,), optional
        Number of independent observations that each row represents, as in `fastsdr.fit`.
    given : array-like of shape (n_samples,), optional
        For "sir" and "save": labels of a factor to condition on, which is not reduced (partial SDR).
    missing : {"raise", "drop", "impute"}, default "raise"
        Handling of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    max_dimension : int, optional
        Largest m to test. The default is the largest m that can be tested, up to 9.
    resamples : int, default 999
        Number of permutations, for ``null="permutation"``.
    rng : int or numpy.random.Generator, optional
        Seed or generator for the permutations.
    threads : int, optional
        Maximum number of threads, as in `fastsdr.fit`.

    Returns
    -------
    DimensionTest
        The statistic and the p-value for each m.

    References
    ----------
    Li (1991) and Bura and Cook (2001) for "sir", Shao, Cook and Weisberg (2007) for "save", Li (1992) and Cook (1998)
    for the principal Hessian methods, and Cook and Yin (2001) for the permutation test.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 4))
    >>> y = X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=500)
    >>> test = fastsdr.dimension_test(X, y, "sir", max_dimension=2)
    >>> (test.p_value < 0.01).tolist()
    [True, False, False]
    """
    options = validate_options(slices=slices, threads=threads)
    y, events = split_survival_records(y, events)
    named_method = get_named_method(method, options, given=given, events=events)
    if null is None:
        null = "general" if named_method.test else "permutation"
    check_choice(null, "null", ("general", "normal", "permutation") if given is None else ("general", "normal"))
    check_count(max_dimension, "max_dimension", 0)
    check_count(resamples, "resamples", 1)
    data = validate_dataset(
        X,
        y,
        weights,
        events=events,
        frequency_weights=frequency_weights,
        threads=threads,
        missing=missing,
        splines=splines,
        given=given,
    )
    named_method = named_method.get_variant(data.is_censored)
    options = options._replace(required_test_count=get_max_test_count(max_dimension))
    with enter_public_call(data.X.n, data.X.p, runs_tests=True):
        analysis = analyze_for_testing(named_method, data, options)
        if null == "permutation":
            analysis = analysis.deduplicate(needs_test=True)
            assert analysis.source.data
            generator = np.random.default_rng(rng)
            results = permutation.iterate_dimension_tests(analysis, analysis.source.data, resamples, generator)
        else:
            results = named_method.iterate_dimension_tests(analysis, null)
        return collect_tests(method, null, islice(results, count_tests(analysis, max_dimension)))


@contextmanager
def _open_coordinate_tester(
    X: PredictorInput,
    y: ArrayLike,
    method: str,
    *,
    null: str,
    slices: SlicesLike,
    events: ArrayLike | None,
    weights: ArrayLike | None,
    frequency_weights: ArrayLike | None,
    given: ArrayLike | None,
    missing: MissingPolicy,
    splines: bool,
    threads: int | None,
) -> Iterator[CoordinateTester]:
    """Validate the arguments of `coordinate_test`, and yield a tester to use while BLAS threads are limited."""
    supported_names = tuple(name for name, candidate in NAMED_METHODS.items() if candidate.coordinate_tests)
    check_choice(method, "method", supported_names)
    check_choice(null, "null", ("general", "normal"))
    options = validate_options(slices=slices, threads=threads)
    y, events = split_survival_records(y, events)
    named_method = get_named_method(method, options, events=events)
    data = validate_dataset(
        X,
        y,
        weights,
        events=events,
        frequency_weights=frequency_weights,
        threads=threads,
        missing=missing,
        splines=splines,
        given=given,
    )
    named_method = named_method.get_variant(data.is_censored)
    assert named_method.coordinate_tests
    with enter_public_call(data.X.n, data.X.p, runs_tests=True):
        analyses = analyze_each_level(named_method, data, options)
        if null == "general":
            analyses = [analysis.deduplicate(needs_test=True) for analysis in analyses]
        yield CoordinateTester(method, named_method.coordinate_tests, analyses, null)


def coordinate_test(
    X: PredictorInput,
    y: ArrayLike,
    method: Literal["sir", "save"],
    *,
    drop: str | int | Iterable[str | int],
    null: Literal["general", "normal"] = "general",
    slices: SlicesLike = None,
    events: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency_weights: ArrayLike | None = None,
    given: ArrayLike | None = None,
    missing: MissingPolicy = "raise",
    splines: bool = False,
    threads: int | None = None,
) -> CoordinateTest:
    """Test that `y` is independent of the predictors in `drop`, given the other predictors.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors, as in `fastsdr.fit`.
    y : array-like of shape (n_samples,) or (n_samples, n_responses)
        Response, as in `fastsdr.fit`.
    method : {"sir", "save"}
        Method whose test statistic is used.
    drop : str, int or sequence of str or int
        Names or indices of the columns to test jointly.
    null : {"general", "normal"}, default "general"
        Null distribution: the asymptotic one for any distribution of X, or the one that assumes a normal X.
    slices : int, array-like or "classes", optional
        Slicing of y, as in `fastsdr.fit`.
    events : array-like of shape (n_samples,), optional
        For "auto" and "sir": whether each time in `y` was observed, or is right-censored, as in `fastsdr.fit`.
    weights : array-like of shape (n_samples,), optional
        Non-negative row weights. Only their ratios matter.
    frequency_weights : array-like of shape (n_samples,), optional
        Number of independent observations that each row represents, as in `fastsdr.fit`.
    given : array-like of shape (n_samples,), optional
        For "sir" and "save": labels of a factor to condition on, which is not reduced (partial SDR).
    missing : {"raise", "drop", "impute"}, default "raise"
        Handling of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads, as in `fastsdr.fit`.

    Returns
    -------
    CoordinateTest
        The statistic and the p-value. Both are NaN if the other predictors span those in `drop`.

    See Also
    --------
    drop_one : Test each predictor separately.

    References
    ----------
    Cook (2004).

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 4))
    >>> y = X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=500)
    >>> print(fastsdr.coordinate_test(X, y, "sir", drop=[0]).p_value < 0.01)
    True
    >>> print(fastsdr.coordinate_test(X, y, "sir", drop=[2, 3]).p_value < 0.01)
    False
    """
    with _open_coordinate_tester(
        X,
        y,
        method,
        null=null,
        slices=slices,
        weights=weights,
        events=events,
        frequency_weights=frequency_weights,
        given=given,
        missing=missing,
        splines=splines,
        threads=threads,
    ) as tester:
        return tester.test_columns(drop)


def drop_one(
    X: PredictorInput,
    y: ArrayLike,
    method: Literal["auto", "sir", "save"] = "auto",
    *,
    null: Literal["general", "normal"] = "general",
    slices: SlicesLike = None,
    events: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency_weights: ArrayLike | None = None,
    clusters: ArrayLike | None = None,
    given: ArrayLike | None = None,
    missing: MissingPolicy = "raise",
    splines: bool = False,
    threads: int | None = None,
) -> DropOne:
    """Test, for each predictor, that `y` is independent of it given the other predictors.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors, as in `fastsdr.fit`.
    y : array-like of shape (n_samples,) or (n_samples, n_responses)
        Response, as in `fastsdr.fit`.
    method : {"auto", "sir", "save"}, default "auto"
        "auto" combines score tests for a linear effect, which gets most of the significance level, and for curvature,
        interactions and spread. Its statistic is the decrease in the held-out score (see ``Fit.scores``) without
        the predictor. "sir" and "save" apply `coordinate_test` to each predictor.
    null : {"general", "normal"}, default "general"
        Null distribution, as in `coordinate_test`. "auto" accepts only "general".
    slices : int, array-like or {"classes", "numbers"}, optional
        Slicing of y, as in `fastsdr.fit`.
    events : array-like of shape (n_samples,), optional
        For "auto" and "sir": whether each time in `y` was observed, or is right-censored, as in `fastsdr.fit`.
    weights : array-like of shape (n_samples,), optional
        Non-negative row weights. Only their ratios matter.
    frequency_weights : array-like of shape (n_samples,), optional
        Number of independent observations that each row represents, as in `fastsdr.fit`.
    clusters : array-like of shape (n_samples,), optional
        For "auto": cluster labels. Rows with the same label may be dependent, and are held out together. By default,
        serial dependence and adjacent replicates are detected from the row order.
    given : array-like of shape (n_samples,), optional
        For "sir" and "save": labels of a factor to condition on, which is not reduced (partial SDR).
    missing : {"raise", "drop", "impute"}, default "raise"
        Handling of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads, as in `fastsdr.fit`.

    Returns
    -------
    DropOne
        The statistic and the p-value of each predictor, in the column order of `X`.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 4))
    >>> y = X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=500)
    >>> (fastsdr.drop_one(X, y, "sir").p_value < 0.01).tolist()
    [True, True, False, False]
    """
    options = validate_options(slices=slices, threads=threads)
    y, events = split_survival_records(y, events)
    if get_method(method, options, clusters=clusters, given=given, events=events) is AUTO:
        check_choice(null, "null", ("general",))
        data = validate_dataset(
            X,
            y,
            weights,
            events=events,
            frequency_weights=frequency_weights,
            threads=threads,
            missing=missing,
            splines=splines,
            clusters=clusters,
        )
        with enter_public_call(data.X.n, data.X.p, runs_tests=True):
            return AUTO.drop_one(data, options)
    with _open_coordinate_tester(
        X,
        y,
        method,
        null=null,
        slices=slices,
        weights=weights,
        events=events,
        frequency_weights=frequency_weights,
        given=given,
        missing=missing,
        splines=splines,
        threads=threads,
    ) as tester:
        return tester.drop_one()


def backward_select(
    X: PredictorInput,
    y: ArrayLike,
    method: Literal["sir", "save"],
    *,
    alpha: float = 0.01,
    null: Literal["general", "normal"] = "general",
    slices: SlicesLike = None,
    events: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency_weights: ArrayLike | None = None,
    given: ArrayLike | None = None,
    missing: MissingPolicy = "raise",
    splines: bool = False,
    threads: int | None = None,
) -> Selection:
    """Select predictors by backward elimination.

    Each step removes the predictor with the largest `drop_one` p-value, until every p-value is at most `alpha`.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors, as in `fastsdr.fit`.
    y : array-like of shape (n_samples,) or (n_samples, n_responses)
        Response, as in `fastsdr.fit`.
    method : {"sir", "save"}
        Method whose coordinate test is used.
    alpha : float, default 0.01
        Largest p-value at which a predictor is kept.
    null : {"general", "normal"}, default "general"
        Null distribution: the asymptotic one for any distribution of X, or the one that assumes a normal X.
    slices : int, array-like or "classes", optional
        Slicing of y, as in `fastsdr.fit`.
    events : array-like of shape (n_samples,), optional
        For "auto" and "sir": whether each time in `y` was observed, or is right-censored, as in `fastsdr.fit`.
    weights : array-like of shape (n_samples,), optional
        Non-negative row weights. Only their ratios matter.
    frequency_weights : array-like of shape (n_samples,), optional
        Number of independent observations that each row represents, as in `fastsdr.fit`.
    given : array-like of shape (n_samples,), optional
        For "sir" and "save": labels of a factor to condition on, which is not reduced (partial SDR).
    missing : {"raise", "drop", "impute"}, default "raise"
        Handling of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads, as in `fastsdr.fit`.

    Returns
    -------
    Selection
        The kept predictors, and the dropped ones in order of removal with their statistics and p-values.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 4))
    >>> y = X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=500)
    >>> fastsdr.backward_select(X, y, "sir").kept
    (0, 1)
    """
    alpha = validate_options(alpha=alpha).alpha
    with _open_coordinate_tester(
        X,
        y,
        method,
        null=null,
        slices=slices,
        weights=weights,
        events=events,
        frequency_weights=frequency_weights,
        given=given,
        missing=missing,
        splines=splines,
        threads=threads,
    ) as tester:
        return tester.backward_select(alpha)


def bootstrap(
    X: PredictorInput,
    y: ArrayLike,
    method: str = "auto",
    *,
    resamples: int = 200,
    rng: SeedLike = None,
    dimension: int | None = None,
    slices: SlicesLike = None,
    events: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    frequency_weights: ArrayLike | None = None,
    shrinkage: float | Literal["auto"] | None = None,
    alpha: float = 0.01,
    select: bool | None = None,
    clusters: ArrayLike | None = None,
    given: ArrayLike | None = None,
    missing: MissingPolicy = "raise",
    splines: bool = False,
    threads: int | None = None,
    progress: bool = False,
) -> Bootstrap:
    """Fit a reduction, and estimate the sampling variability of its loadings and subspace by resampling the rows.

    Every resample has the dimension of the fit to all rows. A named method is refitted under random row weights. For
    "auto", the resamples perturb debiased estimates, which use every column and no shrinkage. Its intervals thus hold
    whatever the fit selected, cover the marginal effects too, and require more rows than columns.

    Parameters
    ----------
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors, as in `fastsdr.fit`.
    y : array-like of shape (n_samples,) or (n_samples, n_responses)
        Response, as in `fastsdr.fit`.
    method : str, default "auto"
        Name of the method, as in `fastsdr.fit`.
    resamples : int, default 200
        Number of resamples, at least 2.
    rng : int or numpy.random.Generator, optional
        Seed or generator for the resampling weights.
    dimension : int, optional
        Number of directions. By default it is chosen from the data, and can be 0.
    slices : int, array-like or {"classes", "numbers"}, optional
        Slicing of y, as in `fastsdr.fit`.
    events : array-like of shape (n_samples,), optional
        For "auto" and "sir": whether each time in `y` was observed, or is right-censored, as in `fastsdr.fit`.
    weights : array-like of shape (n_samples,), optional
        Non-negative row weights. Only their ratios matter.
    frequency_weights : array-like of shape (n_samples,), optional
        Number of independent observations that each row represents, as in `fastsdr.fit`.
    shrinkage : float or "auto", optional
        Shrinkage of the correlation matrix toward the identity, from 0 to 1, as in `fastsdr.fit`.
    alpha : float, default 0.01
        Significance level of the tests that choose the dimension. For "auto", the level of the test that there is
        any direction.
    select : bool, optional
        For "auto": whether to restrict the directions to a subset of the columns. By default it does so if that
        improves the score on held-out rows.
    clusters : array-like of shape (n_samples,), optional
        Cluster labels, for any method. Rows with the same label are resampled together. A named method then requires
        `dimension`, because its tests assume independent rows.
    given : array-like of shape (n_samples,), optional
        For "sir" and "save": labels of a factor to condition on, which is not reduced (partial SDR).
    missing : {"raise", "drop", "impute"}, default "raise"
        Handling of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads, as in `fastsdr.fit`.
    progress : bool, default False
        For "auto": whether to show a progress bar. Requires the ``progress`` extra.

    Returns
    -------
    Bootstrap
        The fit to all rows, and the loadings and subspace distance of each resample.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 4))
    >>> y = X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=500)
    >>> result = fastsdr.bootstrap(X, y, "sir", resamples=50, rng=0)
    >>> result.loadings.shape
    (50, 4, 1)
    >>> lower, upper = result.interval(0.95)
    >>> (lower[:2, 0] > 0).tolist()
    [True, True]
    """
    check_count(resamples, "resamples", 2)
    options = validate_options(
        dimension=dimension,
        slices=slices,
        shrinkage=shrinkage,
        alpha=alpha,
        threads=threads,
        select=select,
        progress=progress,
    )
    y, events = split_survival_records(y, events)
    resolved_method = get_method(method, options, given=given, events=events)
    if clusters is not None and dimension is None and not resolved_method.accepts_argument("clusters"):
        raise ValueError(f"with clusters, pass a dimension: the tests of {method!r} need independent rows")
    data = validate_dataset(
        X,
        y,
        weights,
        events=events,
        frequency_weights=frequency_weights,
        threads=threads,
        missing=missing,
        splines=splines,
        clusters=clusters,
        given=given,
    )
    check_memory(8 * resamples * data.X.p * (dimension or 1), f"{resamples} resamples", "use fewer resamples")
    seeds = np.r_[IDENTITY_SEED, np.random.default_rng(rng).integers(1, 2**63, resamples)]
    disable_interpreter_fallback()
    with enter_public_call(data.X.n, data.X.p, runs_tests=True):
        return resolved_method.resample(data, options, seeds)
