"""Subsets of the standardized columns, and their principal components on subsets of the rows."""

from copy import copy
from functools import cached_property, reduce
from operator import iadd
from typing import NamedTuple, Self

import numpy as np

from .._data import Options, check_memory
from .._kernels.linear_algebra import compute_gram
from .._kernels.whitening import EPSILON, compute_principal_axes, compute_rounding_error
from .._moments.sampling import make_projection_vector
from .._parallel import map_parallel, split_into_blocks
from .._typing import FloatArray, IntArray
from .preprocessing import SearchSample
from .row_gram import RowGram
from .sparse_columns import MIN_COLUMN_COUNT, SampleMatrix, SparseColumns

MAX_ABSOLUTE_DEVIATION = 0.5  # mean absolute value of a standardized heavy-tailed column; a normal one has 0.8
CHUNK_ROW_COUNT = 1024  # maximum number of rows copied at a time
MIN_BASIS_SIZE = 256  # initial dimension of a Krylov subspace


def compute_stable_signs(vectors: FloatArray) -> FloatArray:
    """Return a sign for each column of `vectors` that gives it an orientation that rounding cannot flip."""
    return np.where(make_projection_vector(len(vectors))[:, 0] @ vectors < 0, -1.0, 1.0)


def is_large_and_wide(n: int, p: int) -> bool:
    """Return whether `n` rows of `p` columns need a ridge penalty, and far exceed a Krylov subspace in rank."""
    return 2 * p > n and min(n, p) > 4 * MIN_BASIS_SIZE


def check_search_memory(n: int, p: int) -> None:
    """Raise ValueError if the principal components of `n` rows of `p` columns exceed the memory limit."""
    check_memory(12 * min(n, p) ** 2, f"'auto' on {n} rows of {p} columns", "use fewer rows or columns")


class PrincipalComponents(NamedTuple):
    """The nonzero eigenvalues and the eigenvectors of a covariance matrix."""

    variances: FloatArray
    axes: FloatArray  # one eigenvector per column

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.variances)


class Spectrum(NamedTuple):
    """A discrete approximation of the distribution of the eigenvalues of a covariance matrix."""

    variances: FloatArray
    multiplicities: FloatArray  # the number of eigenvalues that each variance represents


class ColumnSubset:
    """The standardized columns `column_indices` of `sample`, exposed as `values`.

    If there are more columns than rows, `values` holds their principal component scores instead (dual PCA),
    unless `allows_dual` is false. Coefficients of the scores cannot represent a sparse direction.

    If `needs_truncation` is true, computing `values` or `components` is slow; use `krylov.truncate_columns`.
    """

    def __init__(
        self,
        sample: SearchSample,
        column_indices: IntArray,
        threads: int | None = 1,
        allows_dual: bool = True,
        allows_truncation: bool = False,
    ) -> None:
        self.indices = column_indices
        self.has_spline_basis = bool((column_indices >= sample.schema.basis_start).any())
        self._weights = sample.weights
        self._encoding = sample.schema.encoding
        self._threads = threads
        X = sample.X
        n, p = len(X), len(column_indices)
        if p < X.shape[1]:
            X = (
                X.take_columns(column_indices)
                if isinstance(X, SparseColumns) and p >= MIN_COLUMN_COUNT
                else X[:, column_indices]
            )
        self._X = X
        self.needs_truncation = allows_truncation and is_large_and_wide(n, p)
        if not self.needs_truncation:
            check_search_memory(n, p)
        self.is_dual = self.needs_truncation or (p > n and allows_dual)
        self.spectrum: Spectrum | None = None  # set if `values` holds the scores in a Krylov subspace
        self.total_variance = float(p)
        self._rounding_variance = (compute_rounding_error(sample.mean[column_indices]) / sample.sd[column_indices]) ** 2
        if self.is_dual:
            self.row_gram = RowGram(X, self._rounding_variance)
            self.total_variance = float(self.row_gram.scales @ self.row_gram.scales)

    @classmethod
    def from_sample(cls, sample: SearchSample, n: int, options: Options, threads: int | None) -> Self:
        """Return all nonconstant columns of `sample`, which was drawn from `n` rows.

        Refinement on further rows and a requested shrinkage both need all principal components.
        """
        allows_truncation = n == len(sample.X) and not isinstance(options.shrinkage, float)
        return cls(sample, np.flatnonzero(sample.sd), threads, allows_truncation=allows_truncation)

    @cached_property
    def _dual_scores(self) -> tuple[FloatArray, FloatArray]:
        """The principal component scores, and the coefficients of the rows of `row_gram` that give them."""
        eigenvalues, eigenvectors = compute_principal_axes(
            self.row_gram.matrix, np.full(len(self._X), self.row_gram.rounding_variance)
        )
        eigenvectors *= compute_stable_signs(eigenvectors)
        return eigenvectors * np.sqrt(eigenvalues), eigenvectors / np.sqrt(eigenvalues)

    @cached_property
    def values(self) -> FloatArray:
        """The columns, or their scores if `is_dual`."""
        return self._dual_scores[0] if self.is_dual else np.asarray(self._X)

    @cached_property
    def heavy_tailed_indices(self) -> IntArray:
        """The indices in `values` of the columns whose variance comes from a few rows, unless they have two values."""
        indices = np.arange(len(self.indices))
        if self._encoding:
            indices = indices[~self._encoding.is_indicator[self.indices]]
        values = self.values if len(indices) == len(self.indices) else self.values.take(indices, axis=1)
        is_heavy_tailed = abs(values).mean(axis=0) < MAX_ABSOLUTE_DEVIATION
        values = values[:, is_heavy_tailed]
        return indices[is_heavy_tailed][((values.min(axis=0) < values) & (values < values.max(axis=0))).any(axis=0)]

    @property
    def rank(self) -> int:
        """The rank of the columns."""
        return self.row_gram.rank if self.needs_truncation else self.components.rank

    def restrict_to_scores(self, scores: FloatArray, row_coefficients: FloatArray, spectrum: Spectrum) -> Self:
        """Return a copy whose `values` are `scores`, which equal `row_gram.matrix @ row_coefficients`."""
        restricted = copy(self)
        for name in ("values", "gram", "components"):
            vars(restricted).pop(name, None)
        restricted._dual_scores = scores, row_coefficients
        restricted.spectrum = spectrum
        restricted.needs_truncation = False
        return restricted

    def convert_directions(self, directions: FloatArray, source: ColumnSubset) -> FloatArray:
        """Project `directions`, which are coefficients of `source.values` for the same columns, onto `values`."""
        return self._dual_scores[1].T @ (source.values @ directions) if self.spectrum else directions

    def to_column_directions(self, directions: FloatArray) -> FloatArray:
        """Convert `directions` from coefficients of `values` to coefficients of the columns in `indices`."""
        return self.row_gram.to_column_directions(self._dual_scores[1] @ directions) if self.is_dual else directions

    def take_rows(self, row_indices: IntArray) -> SampleMatrix:
        """Return `values[row_indices]`, as `SparseColumns` if that makes products faster."""
        return (self.values if self.is_dual else self._X)[row_indices]

    def _compute_gram(self, row_indices: IntArray) -> FloatArray:
        """Return the weighted Gram matrix of `values[row_indices]`."""
        if isinstance(self._X, SparseColumns) and not self.is_dual:
            return self._X[row_indices].compute_gram(self._weights[row_indices])
        chunks = (row_indices[start : start + CHUNK_ROW_COUNT] for start in range(0, len(row_indices), CHUNK_ROW_COUNT))
        grams = (compute_gram(self.values[chunk] * np.sqrt(self._weights[chunk, None])) for chunk in chunks)
        return reduce(iadd, grams, np.zeros((self.values.shape[1],) * 2))

    @cached_property
    def gram(self) -> FloatArray:
        """The weighted Gram matrix of all rows of `values`."""
        n, p = self.values.shape
        blocks = [np.arange(*bounds) for bounds in split_into_blocks(n, p * p / 64, max(4 * p, n // 4))]
        return reduce(iadd, map_parallel(self._compute_gram, blocks, self._threads))

    @cached_property
    def components(self) -> PrincipalComponents:
        """The principal components of all rows of `values`."""
        return self.compute_components_without(np.empty(0, np.int64))

    def compute_components_without(self, held_out_indices: IntArray) -> PrincipalComponents:
        """Return the principal components of `values` without the rows in `held_out_indices`."""
        normalizer = 1 / (self._weights.sum() - self._weights[held_out_indices].sum())
        # The difference of two Gram matrices has the rounding error of the full one.
        rounding_variance = 16 * EPSILON * self.gram.diagonal() * normalizer
        if not self.is_dual:
            rounding_variance += self._rounding_variance
        variances, axes = compute_principal_axes(
            (self.gram - self._compute_gram(held_out_indices)) * normalizer, rounding_variance
        )
        return PrincipalComponents(variances, axes * compute_stable_signs(axes))
