"""Series regression on the reduced predictors: a link that is linear in its coefficients, so its leverage is exact."""

from collections.abc import Callable
from functools import cache
from itertools import combinations_with_replacement
from math import comb
from typing import NamedTuple

import numpy as np

from ..._typing import FloatArray, IntArray
from ..conventions import RANK_TOLERANCE
from ..learners.polynomial_regression import MAX_DEGREES, MIN_ROWS_PER_TERM, PARAMETER_PENALTY
from ..least_squares import ROUNDING_TOLERANCE
from .rows import Chunk, Rows

MAX_TERM_COUNT = 70  # maximum number of terms, unless the linear ones are more

type OutputReader = Callable[[IntArray], FloatArray]  # from row indices to one row of outputs each


@cache
def _list_terms(dimension: int) -> tuple[IntArray, tuple[int, ...]]:
    """Return for each term and axis the index of its factor in `evaluate_terms`, and the sizes of the nested bases.

    The polynomials of degree up to 2 come first, followed by those in the bounded coordinates.
    """
    terms, sizes = [np.zeros(dimension, np.int64)], list[int]()
    for degree, offset in [(1, 0), (2, 0), *((degree, 2) for degree in range(1, MAX_DEGREES[0] + 1))]:
        if sizes and len(terms) + comb(dimension + degree - 1, degree) > MAX_TERM_COUNT:
            continue
        for axes in combinations_with_replacement(range(dimension), degree):
            powers = np.bincount(axes, minlength=dimension)
            terms.append(powers + offset * (powers > 0))
        sizes.append(len(terms))
    return np.array(terms), tuple(sizes)


def compute_forward_differences(evaluate: Callable[[FloatArray], FloatArray], u: FloatArray) -> FloatArray:
    """Return the derivatives of `evaluate` in each of the standardized columns of `u`, along a new first axis.

    The step balances the truncation error against a relative error of `RANK_TOLERANCE` in the values.
    """
    values, step = evaluate(u), RANK_TOLERANCE**0.5
    differences = [evaluate(u + shift) - values for shift in step * np.eye(u.shape[1])]
    return np.reshape(differences, (u.shape[1], *values.shape)) / step


class Series(NamedTuple):
    """Basis functions of u: combinations of low powers of u, and of Chebyshev polynomials in a sigmoid of u."""

    terms: IntArray
    scale: FloatArray  # of the sigmoid of each reduced predictor
    transform: FloatArray  # one column of term coefficients per function

    @property
    def size(self) -> int:
        """The number of functions."""
        return int(self.transform.shape[1])

    def evaluate_terms(self, u: FloatArray) -> FloatArray:
        """Return the terms at the rows of `u`, with shape (terms, rows)."""
        values = np.ones((len(self.terms), len(u)))
        for factor_indices, column, scale in zip(self.terms.T, u.T.copy(), self.scale):
            factors, max_index = [np.ones(len(u)), column, column * column], factor_indices.max()
            if max_index > 2:
                doubled = 2 * column / np.sqrt(factors[2] + scale**2)
                previous, current = factors[0], doubled / 2
                while len(factors) <= max_index:
                    factors.append(current)
                    previous, current = current, doubled * current - previous
            values *= np.array(factors)[factor_indices]
        return values

    def evaluate(self, u: FloatArray) -> FloatArray:
        """Return the functions at the rows of `u`, with shape (functions, rows)."""
        return self.transform.T @ self.evaluate_terms(u)

    def compute_gradients(self, u: FloatArray) -> FloatArray:
        """Return the derivatives of the functions at the rows of `u`, with shape (dimension, functions, rows)."""
        return compute_forward_differences(self.evaluate, u)

    def combine(self, coefficients: FloatArray) -> Series:
        """Return the series whose functions are the combinations in the columns of `coefficients`."""
        return self._replace(transform=self.transform @ coefficients)


class SeriesFit(NamedTuple):
    """An orthonormal basis, and the regression on it of the combinations of outputs that it predicts best."""

    basis: Series
    output_weights: FloatArray  # one column per combination, which has variance 1
    coefficients: FloatArray  # one column per combination
    residual_variances: FloatArray
    criterion: float  # the information criterion per row
    effective_count: float  # the number of independent rows that the criterion assumes


def _orthonormalize_in_order(gram: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the Gram-Schmidt coefficients of the terms with Gram matrix `gram`, and the indices of those it keeps."""
    transform, kept_indices = np.zeros_like(gram), list[int]()
    for index in range(len(gram)):
        column = -transform @ (gram[index] @ transform)
        column[index] = 1
        if (squared_norm := column @ gram @ column) > RANK_TOLERANCE * gram[index, index]:
            transform[:, index] = column / np.sqrt(squared_norm)
            kept_indices.append(index)
    return transform[:, kept_indices], np.array(kept_indices)


def _make_terms(rows: Rows, directions: FloatArray, observation_count: float) -> tuple[Series, list[int]]:
    """Return the series of all terms in `X @ directions` that `observation_count` allows, and its nested sizes."""
    terms, all_sizes = _list_terms(directions.shape[1])
    max_size = min(observation_count, rows.effective_count) / MIN_ROWS_PER_TERM
    sizes = [size for size in all_sizes if size <= max(max_size, all_sizes[0])]

    def sum_absolute_values(chunk: Chunk) -> list[FloatArray]:
        """Return the weighted sum of |u|, a scale that long tails inflate less than the standard deviation."""
        return [chunk.weights @ abs(chunk.X @ directions)]

    scale = 2 * rows.sum_over_chunks(sum_absolute_values, len(directions))[0]
    return Series(terms[: sizes[-1]], scale, np.eye(sizes[-1])), sizes


def fit_series(
    rows: Rows, directions: FloatArray, read_outputs: OutputReader, max_output_count: int, coefficient_count: float
) -> SeriesFit:
    """Regress the outputs on the smallest adequate of the nested bases in `X @ directions`.

    The information criterion covers the first `max_output_count` canonical variates of the outputs. A flexible basis
    also fits the noise that the directions have absorbed, so it must gain more than the penalty for their
    `coefficient_count` coefficients.
    """
    series, sizes = _make_terms(rows, directions, rows.observation_count - coefficient_count)
    terms, term_count = series.terms, sizes[-1]

    def compute_gram(chunk: Chunk) -> list[FloatArray]:
        """Return the weighted Gram matrix of the terms and the outputs."""
        table = np.r_[series.evaluate_terms(chunk.X @ directions), read_outputs(chunk.indices).T]
        table *= np.sqrt(chunk.weights)
        return [table @ table.T]

    (gram,) = rows.sum_over_chunks(compute_gram, len(directions) + term_count)
    transform, kept_indices = _orthonormalize_in_order(gram[:term_count, :term_count])
    output_means = gram[0, term_count:]
    variances, axes = np.linalg.eigh(gram[term_count:, term_count:] - np.outer(output_means, output_means))
    is_varying = variances > RANK_TOLERANCE * abs(variances[-1])
    output_whitener = axes[:, is_varying] / np.sqrt(variances[is_varying])
    coefficients = transform.T @ gram[:term_count, term_count:] @ output_whitener

    def fit_first_terms(size: int, effective_count: float) -> SeriesFit:
        """Return the fit on the first `size` terms."""
        count = int(np.searchsorted(kept_indices, size))
        explained, rotation = np.linalg.eigh(coefficients[1:count].T @ coefficients[1:count])
        rotation = rotation[:, ::-1][:, :max_output_count]
        variances = (1 - explained[::-1][:max_output_count]).clip(ROUNDING_TOLERANCE)
        criterion = (np.log(variances) + PARAMETER_PENALTY * count / effective_count).sum()
        basis = series._replace(terms=terms[:size], transform=transform[:size, :count])
        output_weights = output_whitener @ rotation
        return SeriesFit(basis, output_weights, coefficients[:count] @ rotation, variances, criterion, effective_count)

    def select_fit(effective_count: float) -> SeriesFit:
        """Return the fit on the smallest adequate basis for `effective_count` independent rows."""
        fits = [fit_first_terms(size, effective_count) for size in sizes]
        threshold = min(fit.criterion for fit in fits) + PARAMETER_PENALTY * coefficient_count / effective_count
        return next(fit for fit in fits if fit.criterion <= threshold)

    fit = select_fit(rows.effective_count)
    if not rows.has_clusters:
        return fit
    return select_fit(rows.effective_count / _estimate_design_effect(rows, directions, read_outputs, fit))


def make_constant_series() -> Series:
    """Return the series of no functions of no reduced predictors."""
    return Series(np.zeros((1, 0), np.int64), np.zeros(0), np.zeros((1, 0)))


def make_nested_bases(rows: Rows, directions: FloatArray, observation_count: float) -> list[Series]:
    """Return the orthonormal bases in `X @ directions` that `observation_count` allows, without the constant."""
    series, sizes = _make_terms(rows, directions, observation_count)

    def compute_gram(chunk: Chunk) -> list[FloatArray]:
        """Return the weighted Gram matrix of the terms."""
        terms = series.evaluate_terms(chunk.X @ directions)
        return [terms * chunk.weights @ terms.T]

    transform, kept_indices = _orthonormalize_in_order(*rows.sum_over_chunks(compute_gram, len(directions) + sizes[-1]))
    return [
        series._replace(terms=series.terms[:size], transform=transform[:size, 1:count])
        for size, count in zip(sizes, np.searchsorted(kept_indices, sizes))
    ]


def compute_size_penalty(coefficient_count: float, rows: Rows) -> float:
    """Return the penalty per row of the information criterion, for `coefficient_count` coefficients."""
    return PARAMETER_PENALTY * coefficient_count / rows.effective_count


def _estimate_design_effect(rows: Rows, directions: FloatArray, read_outputs: OutputReader, fit: SeriesFit) -> float:
    """Return the factor, at least 1, by which clustering raises the variance of the slopes of `fit`."""

    def sum_squared_scores(chunk: Chunk) -> list[FloatArray]:
        """Return the sums of squares of the scores of the clusters, and of the rows."""
        basis = fit.basis.evaluate(chunk.X @ directions).T
        residuals = read_outputs(chunk.indices) @ fit.output_weights - basis @ fit.coefficients
        scores = (residuals.T * chunk.weights)[:, :, None] * basis[:, 1:]
        return [np.array([(chunk.sum_by_unit(scores) ** 2).sum(), (scores**2 / chunk.frequencies[:, None]).sum()])]

    ((cluster_sum, row_sum),) = rows.sum_over_chunks(sum_squared_scores, len(directions) + fit.coefficients.size)
    return max(float(cluster_sum / (row_sum or 1.0)), 1.0)
