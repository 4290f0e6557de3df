"""Reduce an X with more columns than rows to its principal component scores, without forming a p x p matrix."""

from collections.abc import Iterator

import numpy as np

from .._data import Dataset, Options, Table, check_memory
from .._kernels.linear_algebra import decompose_symmetric
from .._kernels.whitening import RANK_TOLERANCE
from .._moments.source import InMemorySource
from .._typing import FloatArray
from .whitening import (
    CONSTANT_X_MESSAGE,
    Reduction,
    estimate_oas_shrinkage,
    make_exact_fit_error,
    make_oriented_reduction,
    standardize_in_place,
)

EXACT_FIT_LEVERAGE = 1 - 1e-6  # A row whose leverage exceeds this is fitted exactly, whatever its y.


class DualPCA:
    """The principal components of the standardized X, computed from the n x n Gram matrix of its rows."""

    def __init__(self, data: Dataset) -> None:
        self.data = data
        weights = data.get_full_weights()
        self.row_indices = np.flatnonzero(weights)
        self.normalized_weights = weights[self.row_indices] / weights.sum()
        n = len(self.row_indices)
        sqrt_weights = np.sqrt(self.normalized_weights)[:, None]
        check_memory(6 * n * n, f"the inner products of {n} rows", "use fewer rows or predictors")
        gram = np.zeros((n, n))
        self.nonconstant_count = 0
        for chunk, _, sd in self._iterate_standardized_chunks():
            gram += chunk @ chunk.T
            self.nonconstant_count += int(np.count_nonzero(sd))
        if not self.nonconstant_count:
            raise ValueError(CONSTANT_X_MESSAGE)
        self.variances, vectors = decompose_symmetric(sqrt_weights * gram * sqrt_weights.T, True)
        is_nonzero = self.variances > RANK_TOLERANCE * self.variances[0]
        # The principal axes are X.T @ dual_coefficients, for the standardized X.
        self.dual_coefficients = sqrt_weights * vectors[:, is_nonzero] / np.sqrt(self.variances[is_nonzero])
        self.scores = gram @ self.dual_coefficients
        self.leverages = self.normalized_weights + (vectors[:, is_nonzero] ** 2).sum(axis=1)

    def _iterate_standardized_chunks(self) -> Iterator[tuple[FloatArray, FloatArray, FloatArray]]:
        """Yield each chunk of columns standardized, with its means and standard deviations (0 if constant)."""
        for chunk in self.data.X.iterate_column_chunks():
            if not np.isfinite(chunk).all():
                self.data.X.check_finite()
            chunk = chunk if len(self.row_indices) == len(chunk) else chunk[self.row_indices]
            yield chunk, *standardize_in_place(chunk, self.normalized_weights)

    def resolve_options(self, options: Options) -> Options:
        """Return `options` with `shrinkage="auto"` replaced by its estimate.

        Raises TooFewRowsError if there is no shrinkage and X fits more than half of the rows exactly.
        """
        n = self.data.n
        if options.shrinkage == "auto":
            return options._replace(
                shrinkage=estimate_oas_shrinkage(float(self.variances @ self.variances), self.nonconstant_count, n)
            )
        # The rank is no criterion: a few repeated rows lower it, while the other rows are still fitted exactly.
        is_exact = self.leverages > EXACT_FIT_LEVERAGE
        if self.data.has_frequencies:
            is_exact &= self.data.frequencies[self.row_indices] == 1
        if not options.shrinkage and 2 * np.count_nonzero(is_exact) > n:
            raise make_exact_fit_error(n, self.data.X.p)
        return options

    def make_source(self) -> InMemorySource:
        """Return a source of the rows with positive weight, whose predictors are the principal component scores."""
        data = self.data
        y = tuple(response.take(self.row_indices) for response in data.y)
        weights = data.weights[self.row_indices] if len(data.weights) else data.weights
        frequencies = data.frequencies[self.row_indices] if data.has_frequencies else data.frequencies
        return InMemorySource(
            data._replace(X=Table([self.scores]), y=y, weights=weights, frequencies=frequencies), True
        )

    def convert_to_input_units(self, score_directions: FloatArray, trend_z_scores: FloatArray) -> Reduction:
        """Convert `score_directions`, which are coefficients of the scores, to a reduction of the original columns.

        `trend_z_scores` is as in `choose_signs`.
        """
        dual_directions = self.dual_coefficients @ score_directions
        weighted_predictors = self.scores @ score_directions * self.normalized_weights[:, None]
        chunk_results = [
            (chunk.T @ dual_directions, chunk.T @ weighted_predictors, mean, sd)
            for chunk, mean, sd in self._iterate_standardized_chunks()
        ]
        loadings, correlations, mean, sd = map(np.concatenate, zip(*chunk_results))
        return make_oriented_reduction(mean, sd, loadings, correlations, trend_z_scores)
