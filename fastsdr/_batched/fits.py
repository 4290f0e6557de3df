"""Define `Fits`, the result of `fit_many`."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._data import DataMetadata, Table, check_count
from .._data.input_types import PredictorInput
from .._decomposition.compiled_solver import FitArrays
from .._decomposition.whitening import Reduction
from .._estimators import NAMED_METHODS
from .._inference.dimension_tests import convert_compiled_tests
from .._moments.map_reduce import CHUNK_SIZE
from .._moments.slicing import Slicing, make_class_slicing
from .._results import DimensionTest, Fit, Result
from .._typing import FloatArray, IntArray
from .solving import Solutions
from .transforming import read_stack, transform_groups


@dataclass(frozen=True, eq=False, repr=False)
class Fits(Result):
    """The fits of k problems with p predictors each, as stacked arrays.

    ``fits[i]`` returns the `Fit` of problem i, or raises its error if the problem is masked. Below, d is the largest
    dimension of any problem. Columns beyond a problem's dimension are 0, and the floating-point entries of a masked
    problem are NaN.

    Attributes
    ----------
    method : str
        Name of the method.
    directions : ndarray of shape (k, p, d)
        `Fit.directions` of each problem.
    correlations : ndarray of shape (k, p, d)
        Correlation of each column with each reduced predictor.
    importance : ndarray of shape (k, d)
        `Fit.importance` of each problem.
    dimension : ndarray of int of shape (k,)
        Dimension of each problem.
    mean, sd : ndarray of shape (k, p)
        Mean and standard deviation of each column.
    eigenvalues : ndarray of shape (k, p) or None
        `Fit.eigenvalues` of each problem, with zeros beyond its rank. None for a method without eigenvalues.
    ok : ndarray of bool of shape (k,)
        True for the problems that were fitted, and False for the masked ones.
    test : DimensionTest or None
        With ``test="normal"``, the tests of every dimension m, as arrays of shape (k, p). An m that cannot be tested
        has 0 degrees of freedom and p-value 1.
    groups : ndarray of shape (k,) or None
        If `groups` was passed, the label of each problem, in sorted order.
    """

    method: str
    directions: FloatArray
    correlations: FloatArray
    importance: FloatArray
    dimension: IntArray
    mean: FloatArray
    sd: FloatArray
    eigenvalues: FloatArray | None
    ok: NDArray[np.bool_]
    test: DimensionTest | None
    groups: NDArray[Any] | None
    _solutions: Solutions
    _fallback_results: dict[int, Fit | Exception]  # By index, for the problems that the compiled loop did not solve.
    _metadata: DataMetadata

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """Column names of X.

        Returns
        -------
        tuple of str or None
            One name per column, as in `Fit.feature_names`. None if X has no column names.
        """
        return self._metadata.schema.names

    @property
    def loadings(self) -> FloatArray:
        """Standardized coefficients: `directions` multiplied by the standard deviation of each column.

        Returns
        -------
        ndarray of shape (k, p, d)
            `Fit.loadings` of each problem.
        """
        return self.directions * self.sd[:, :, None]

    @property
    def errors(self) -> dict[int, str]:
        """Error messages of the masked problems.

        Returns
        -------
        dict of int to str
            The message of each masked problem, by problem index.
        """
        return {i: str(result) for i, result in self._fallback_results.items() if isinstance(result, Exception)}

    def transform(
        self, X: PredictorInput, *, groups: ArrayLike | None = None, threads: int | None = None
    ) -> FloatArray:
        """Compute the reduced predictors of each problem, as `Fit.transform` does.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame
            An array of shape (k, n, p) with one matrix per problem, one matrix of shape (n, p) that all problems
            transform, or, with `groups`, a matrix of shape (n_samples, p). DataFrame columns are matched by name.
        groups : array-like of shape (n_samples,), optional
            The label of the problem that transforms each row. Each label must be in `Fits.groups`.
        threads : int, optional
            Maximum number of threads. The default is the number of available CPUs.

        Returns
        -------
        ndarray of shape (k, n, d), or (n_samples, d) with `groups`
            The reduced predictors. Columns beyond a problem's dimension are 0, and those of a masked problem are NaN.

        Examples
        --------
        >>> import numpy as np
        >>> import fastsdr
        >>> X = np.random.default_rng(0).normal(size=(20, 100, 4))
        >>> fastsdr.fit_many(X, X[:, :, 0], "sir", dimension=1).transform(X).shape
        (20, 100, 1)
        """
        check_count(threads, "threads", 1)
        schema, dimension = self._metadata.schema, self.directions.shape[2]
        transform_problem = partial(self._transform_problem, threads=threads)
        if groups is not None:
            if self.groups is None:
                raise ValueError("groups applies only to the result of fit_many(..., groups=...)")
            return transform_groups(X, groups, self.groups, schema, transform_problem, dimension)
        stack = read_stack(X, len(self), schema)
        if isinstance(stack, Table):
            return np.stack([transform_problem(i, stack) for i in range(len(self))])
        matrices = np.broadcast_to(stack, (len(self), *stack.shape[-2:]))
        is_linear = self.method in NAMED_METHODS and schema.encoding is None
        if not (is_linear and stack.dtype.kind in "fiub" and np.isfinite(stack).all()):
            return np.stack([transform_problem(i, matrix) for i, matrix in enumerate(matrices)])
        reduced = np.empty((*matrices.shape[:2], dimension))
        chunk_size = CHUNK_SIZE // max(matrices[0].size, 1) + 1
        for start in range(0, len(self), chunk_size):
            chunk = slice(start, start + chunk_size)
            reduced[chunk] = (matrices[chunk] - self.mean[chunk, None]) @ self.directions[chunk]
        return reduced

    def _transform_problem(self, i: int, X: Table | NDArray[Any], threads: int | None) -> FloatArray:
        """Return the reduced predictors of `X` for problem `i`, padded to the largest dimension; NaN if masked."""
        shape = (X.n if isinstance(X, Table) else len(X), self.directions.shape[2])
        if not self.ok[i]:
            return np.full(shape, np.nan)
        reduced = np.zeros(shape)
        try:
            reduced[:, : self.dimension[i]] = self[i].transform(X, threads=threads)
        except ValueError as error:
            raise ValueError(f"problem {i} (row indices are relative to the problem): {error}") from error
        return reduced

    def _make_table(self) -> dict[str, Any]:
        """Return the columns of `to_frame`, with one row per problem."""
        columns = {"problem": range(len(self)) if self.groups is None else self.groups, "dimension": self.dimension}
        importances = {f"importance {k + 1}": column for k, column in enumerate(self.importance.T)}
        errors = self.errors
        return columns | importances | {"error": [errors.get(i) for i in range(len(self))]}

    def __len__(self) -> int:
        """Return the number of problems, including masked ones."""
        return len(self.ok)

    def __iter__(self) -> Iterator[Fit]:
        """Iterate over the `Fit` of each problem. A masked problem raises its error."""
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: int) -> Fit:
        """Return the `Fit` of the problem at `index`, or raise its error if it is masked."""
        i = range(len(self))[operator.index(index)]
        fallback_result = self._fallback_results.get(i)
        if isinstance(fallback_result, Exception):
            raise type(fallback_result)(*fallback_result.args)
        if fallback_result:
            return fallback_result
        arrays, edges, are_classes = self._solutions
        rank = int(arrays.rank[i])
        h = int(arrays.slice_count[i])
        d = int(self.dimension[i])
        mean, sd, directions, correlations = (stack[i] for stack in arrays.reductions)
        fit_arrays = FitArrays(
            n=int(arrays.n[i]),
            rank=rank,
            non_eigenvector_count=int(arrays.non_eigenvector_count[i]),
            reduction=Reduction(mean.copy(), sd.copy(), directions[:, :d].copy(), correlations[:, :d].copy()),
            importance=self.importance[i, :d].copy(),
            eigenvalues=arrays.eigenvalues[i, :rank].copy(),
            edges=arrays.edges[i],
            slice_sizes=arrays.slice_sizes[i, :h],
        )
        slicing = make_class_slicing(edges[i, :h].copy()) if are_classes else Slicing(edges[i, : h - 1].copy())
        test_count = arrays.test_count[i]
        test = convert_compiled_tests(self.method, arrays.tests[i, :test_count]) if test_count else None
        return NAMED_METHODS[self.method].make_fit(fit_arrays, slicing if h else None, self._metadata, test)

    def __repr__(self) -> str:
        """Return a one-line summary with the number of fitted problems."""
        return (
            f"Fits({self.method!r}): {self.ok.sum()} of {len(self)} problems fitted, directions {self.directions.shape}"
        )
