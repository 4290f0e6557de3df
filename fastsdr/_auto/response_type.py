"""Test whether an integer response is nominal (class codes) or numeric (counts or ratings).

The distribution of X changes smoothly with a numeric response, but not with class codes, whose order is arbitrary.
"""

import numpy as np
from scipy.special import betaincc, chdtrc, chdtri, ndtri
lazy from scipy.sparse import csr_array

from .._data import Response
from .._typing import FloatArray
from .conventions import DIAGNOSTIC_ALPHA
from .ranks import compute_midranks
from .sparse_columns import SampleMatrix

SMOOTH_TERM_COUNT = 3  # terms of a smooth trend: a constant, the rank and its square
POISSON_TOLERANCE = 3  # of the comparison of the values 0, 1 and 2 with the frequencies of a Poisson count
CHUNK_SIZE = 2**18  # approximate number of values processed at a time


def may_be_class_codes(y: Response) -> bool:
    """Return whether `y` holds integers, not dates or classes, with at least two rows per distinct value on average."""
    if y.events is not None:
        return False
    if y.is_categorical or (y.levels is not None and y.levels.dtype.kind in "mM") or (y.values[:64] % 1).any():
        return False
    return not (y.values % 1).any() and 2 * len(np.unique(y.values)) <= len(y.values)


def may_be_rare_counts(y: FloatArray) -> bool:
    """Return whether `y` holds 0, 1 and 2 with frequencies that fall so fast that a Poisson count would stop at 2."""
    values, counts = np.unique(y, return_counts=True)
    if values.tolist() != [0, 1, 2]:
        return False
    zeros, ones, twos = counts.tolist()
    # Under a Poisson distribution, the ratio of the frequencies of k + 1 and k is proportional to 1 / (k + 1).
    expected_twos, expected_threes = ones**2 / (2 * zeros), 2 * twos**2 / (3 * ones)
    is_plausible = expected_twos <= POISSON_TOLERANCE * (twos + 1) and expected_threes <= POISSON_TOLERANCE
    return bool(zeros > ones + twos and ones > twos and is_plausible)


class _ValueGroups:
    """The rows grouped by the distinct values of `y`, in ascending order."""

    def __init__(self, y: FloatArray, weights: FloatArray) -> None:
        order = np.argsort(y, kind="stable")
        self.normalized_weights = weights / weights.sum()
        starts = np.flatnonzero(np.diff(y[order], prepend=-np.inf))
        self.summation_matrix = csr_array((self.normalized_weights[order], order, np.r_[starts, len(y)]))
        self.count = len(starts)
        self.proportions = self.summation_matrix.sum(axis=1)
        self.null_sd = np.sqrt(self.summation_matrix @ self.normalized_weights)

    def compute_contrasts(self, X: FloatArray) -> FloatArray:
        """Return each group's mean of `X` minus the overall mean, scaled so that its null variance is the column's."""
        sums = self.summation_matrix @ X
        return (sums - self.proportions[:, None] * sums.sum(axis=0)) / self.null_sd[:, None]

    def find_informative_contrasts(self, X: SampleMatrix) -> FloatArray:
        """Return the contrasts of the columns of `X` whose values or absolute values differ significantly by group.

        The leading principal components can miss these columns. The values are clipped at a normal quantile and then
        scaled so that one row cannot make a small group significant, as a row of a rare indicator otherwise would.
        """
        chunk_width = CHUNK_SIZE // len(X) + 1
        alpha = DIAGNOSTIC_ALPHA / (2 * X.shape[1])
        threshold, bound = chdtri(self.count - 1, alpha), -ndtri(DIAGNOSTIC_ALPHA)
        significant = []
        for start in range(0, X.shape[1], chunk_width):
            clipped = np.asarray(X[:, start : start + chunk_width]).clip(-bound, bound)
            for features in (clipped, abs(clipped)):
                means = self.normalized_weights @ features
                variances = np.einsum("i,ij,ij->j", self.normalized_weights, features, features) - means**2
                min_variances = (bound - abs(means)) ** 2 / chdtri(1, alpha)
                contrasts = self.compute_contrasts(features) / np.sqrt(np.maximum(variances, min_variances))
                significant.append(contrasts[:, (contrasts**2).sum(axis=0) > threshold])
        return np.concatenate(significant, axis=1)


def are_class_codes(X: SampleMatrix, z: FloatArray, y: FloatArray, weights: FloatArray) -> bool:
    """Return whether the standardized `X` varies between the values of `y` as it would between arbitrary codes.

    For h class codes, a smooth trend leaves the fraction (h - 3) / (h - 1) of the between-group signal unexplained, and
    adjacent groups are uncorrelated. A numeric response violates at least one of the two. `z` holds the leading
    principal components of `X`, with variance 1.
    """
    groups = _ValueGroups(y, weights)
    h, centered = groups.count, y - groups.normalized_weights @ y
    linear_r2 = (((groups.normalized_weights * centered) @ z) ** 2).sum() / (groups.normalized_weights @ centered**2)
    # Even if z determined the class, the R^2 of arbitrary codes would have about a beta distribution.
    residual_df = h - 1 - z.shape[1]
    if residual_df > 0 and betaincc(z.shape[1] / 2, residual_df / 2, min(linear_r2, 1)) < DIAGNOSTIC_ALPHA:
        return False
    contrasts = np.concatenate([groups.compute_contrasts(z), groups.find_informative_contrasts(X)], axis=1)
    rank = compute_midranks(groups.proportions)
    r = contrasts.shape[1]
    # Any three means lie on a parabola, so three values are compared with a line in the value, as for a log link.
    abscissas, smooth_term_count = (rank, SMOOTH_TERM_COUNT) if h > SMOOTH_TERM_COUNT else (np.arange(h), 2)
    trend_basis = (
        np.vander(abscissas, smooth_term_count, increasing=True) * (groups.proportions / groups.null_sd)[:, None]
    )

    def compute_excess_sum_of_squares(term_count: int, scales: FloatArray) -> float:
        """Return the scaled contrasts' residual sum of squares after `term_count` terms, minus its null mean."""
        basis = np.linalg.qr(trend_basis[:, :term_count] * scales).Q
        scaled = contrasts * scales
        null_expectation = r * ((1 - (basis**2).sum(axis=1, keepdims=True)) * scales**2).sum()
        return float((scaled**2).sum() - ((basis.T @ scaled) ** 2).sum() - null_expectation)

    df = (h - smooth_term_count) * r
    statistic = compute_excess_sum_of_squares(smooth_term_count, np.ones((h, 1))) + df
    if not chdtrc(df, max(statistic, 0)) < DIAGNOSTIC_ALPHA:
        return False
    if h <= SMOOTH_TERM_COUNT:
        return True
    # Cap each contrast at the median norm, so that one atypical value, such as the zero of a count, cannot dominate.
    norms = np.linalg.norm(contrasts, axis=1, keepdims=True)
    scales = np.median(norms) / np.maximum(norms, np.median(norms) + 1e-300)
    signal = compute_excess_sum_of_squares(1, scales)
    scaled = contrasts * scales
    is_rough = compute_excess_sum_of_squares(SMOOTH_TERM_COUNT, scales) > (h - SMOOTH_TERM_COUNT) / (h - 1) * signal / 2
    return is_rough and float(np.vdot(scaled[1:], scaled[:-1])) < signal / 2
