"""Null distributions that are weighted sums of chi-squares, and their finite-sample corrections.

The manual's page on tests gives the formula of each correction.
"""

from typing import NamedTuple

import numpy as np

from .._jit import empty, internal_kernel, jitable, kernel
from .._kernels.chi_square_tail import compute_power_sums, compute_quadratic_form_tail, compute_weighted_chi_square_tail
from .._kernels.tridiagonal import Tridiagonal
from .._typing import FloatArray, Vector

MAX_WEIGHT_COUNT = 256  # the most chi-square weights to compute; with more, cumulants are cheaper and accurate enough
RELATIVE_RIDGE = 1e-13  # the fraction of its norm that makes a semidefinite matrix definite despite rounding error


class Corrections(NamedTuple):
    """The constants of the corrections to the published tests. asv_bench/studies/corrections.py varies them.

    Attributes
    ----------
    mean_margin_sd : float
        The null is rescaled only if the alternative estimate exceeds its mean by this many standard deviations.
    min_variance_fraction : float
        The smallest fraction of the null's variance that is retained, however unequal the row weights are.
    weight_floor_factor : float
        The lower bound on SAVE's largest chi-square weight is this factor times h / n.
    max_weight_floor : float
        The upper limit of that lower bound.
    max_leverage : float
        The largest leverage for which the term of a heavily weighted row is corrected.
    min_pooled_ratio : float
        The smallest ratio of the pooled estimate to the trace at which pHd uses that estimate for m > 0. The leading
        eigenvectors overfit the rows with large e, which lowers the terms of those rows by up to this factor.
    """

    mean_margin_sd: float
    min_variance_fraction: float
    weight_floor_factor: float
    max_weight_floor: float
    max_leverage: float
    min_pooled_ratio: float


CORRECTIONS = Corrections(
    mean_margin_sd=0.5,
    min_variance_fraction=0.25,
    weight_floor_factor=10.0,
    max_weight_floor=0.3,
    max_leverage=0.5,
    min_pooled_ratio=1.25,
)
_UNIT_WEIGHT = np.ones(1)  # the weights of a plain chi-square


def get_corrections() -> Corrections:
    """Return the current `CORRECTIONS`, which a study may have patched. Kernels keep the compile-time values."""
    return CORRECTIONS


class HypothesisResult(NamedTuple):
    """The result of testing one hypothesis. `df` is set only if the null is a single chi-square."""

    statistic: float
    p_value: float
    df: int | None = None
    is_approximate: bool = False


class CumulantApproximation(NamedTuple):
    """A weighted sum of chi-squares, represented by the sums of the first, second and third powers of its weights."""

    first: float
    second: float
    third: float

    @property
    def cumulants(self) -> CumulantApproximation:
        """The power sums of the weights, which is this object."""
        return self

    def scale_weights(self, factors: FloatArray) -> CumulantApproximation:
        """Return the distribution whose weights are all pairwise products of the weights and `factors`."""
        return CumulantApproximation(*(total * float((factors**power).sum()) for power, total in enumerate(self, 1)))

    def run_test(self, statistic: float) -> HypothesisResult:
        """Test `statistic` against the shifted and scaled chi-square with the same three cumulants (Pearson 1959).

        The p-value is 1 if a cumulant is not finite or `statistic` is NaN. A sequential test would reject at NaN.
        """
        if np.isnan(statistic) or not np.isfinite(self).all():
            return HypothesisResult(statistic, 1.0, is_approximate=True)
        if not (self.first > 0 and self.second > 0):
            return HypothesisResult(statistic, float(statistic < 1e-12), is_approximate=True)
        # The power sums are estimates, so clip the scale to the range that non-negative weights can produce.
        scale = min(max(self.third / self.second, self.second / self.first), self.second**0.5)
        df = self.second / scale**2
        p_value = compute_weighted_chi_square_tail((statistic - self.first) / scale + df, _UNIT_WEIGHT, df)
        return HypothesisResult(statistic, p_value, is_approximate=True)


class WeightedChiSquare(NamedTuple):
    """The distribution of sum(weights[j] * chi-square(df)), with deviations from its mean scaled by `sd_factor`."""

    weights: Vector
    df: int = 1
    sd_factor: float = 1.0

    @property
    def cumulants(self) -> CumulantApproximation:
        """The power sums of the weights, each weight counted `df` times."""
        return CumulantApproximation(*compute_power_sums(self.weights, float(self.df)))

    def scale_weights(self, factors: FloatArray) -> WeightedChiSquare:
        """Return the distribution whose weights are all pairwise products of the weights and `factors`."""
        return scale_null_weights(self, factors)

    def run_test(self, statistic: float) -> HypothesisResult:
        """Test `statistic` against the upper tail of this distribution."""
        return HypothesisResult(statistic, compute_tail_probability(self, statistic))


type NullDistribution = WeightedChiSquare | CumulantApproximation


@kernel
def shrink_null_variance(null: WeightedChiSquare, concentration: float, corrections: Corrections) -> WeightedChiSquare:
    """Remove from `null` the spurious variance that comes from the product of each row with itself.

    `concentration` is the sum over rows of the squared fraction of the trace that the row contributes. Unequal row
    weights make it large, and the uncorrected test conservative.
    """
    weight_sum, square_sum, _ = compute_power_sums(null.weights, 1.0)
    variance_fraction = (
        max(1 - concentration * weight_sum**2 / square_sum, corrections.min_variance_fraction) if square_sum else 1.0
    )
    return WeightedChiSquare(null.weights, null.df, np.sqrt(variance_fraction))


@kernel
def scale_null_weights(null: WeightedChiSquare, factors: Vector) -> WeightedChiSquare:
    """Return the distribution whose weights are all pairwise products of `null.weights` and `factors`.

    Equal factors multiply the degrees of freedom instead of the number of weights.
    """
    min_factor, max_factor = np.inf, -np.inf
    for factor in factors:
        min_factor, max_factor = min(min_factor, factor), max(max_factor, factor)
    distinct_count = 1 if min_factor >= (1 - 1e-9) * max_factor or len(factors) == 1 else len(factors)
    weights = empty(len(null.weights) * distinct_count)
    for i in range(len(weights)):
        weights[i] = null.weights[i // distinct_count] * factors[i % distinct_count]
    return WeightedChiSquare(weights, null.df * len(factors) // distinct_count, null.sd_factor)


@internal_kernel
def make_singleton(value: float) -> FloatArray:
    """Return an array whose only element is `value`."""
    array = empty(1)
    array[0] = value
    return array


@kernel
def compute_null_mean(null: WeightedChiSquare) -> float:
    """Return the mean of `null`."""
    return compute_power_sums(null.weights, float(null.df))[0]


@kernel
def compute_tail_probability(null: WeightedChiSquare, statistic: float) -> float:
    """Return the probability under `null` of a value above `statistic`; 1 if either is undefined."""
    mean = compute_null_mean(null)
    if np.isnan(statistic) or not np.isfinite(mean * null.sd_factor):
        return 1.0
    rescaled_statistic = statistic if null.sd_factor == 1 else mean + (statistic - mean) / null.sd_factor
    return compute_weighted_chi_square_tail(rescaled_statistic, null.weights, float(null.df))


def run_chi_square_test(statistic: float, df: int) -> HypothesisResult:
    """Test `statistic` against a chi-square with `df` degrees of freedom."""
    return HypothesisResult(statistic, compute_weighted_chi_square_tail(statistic, _UNIT_WEIGHT, float(df)), df)


@jitable
def _compute_mean_correction(mean: float, square_sum: float, alternative_mean: float, margin_sd: float) -> float:
    """Return `alternative_mean / mean` if the difference exceeds `margin_sd` standard deviations, and otherwise 1.

    The variance is `2 * square_sum`. The ratio is inf if `mean` is negligible. The two estimates agree in large
    samples. They differ if a few rows dominate the statistic, and then either can be too small.
    """
    if not alternative_mean > mean + margin_sd * np.sqrt(2 * abs(square_sum)):
        return 1.0
    return np.inf if mean < 1e-9 * alternative_mean else alternative_mean / mean


@kernel
def correct_null_mean(null: WeightedChiSquare, alternative_mean: float, margin_sd: float) -> WeightedChiSquare:
    """Scale `null` up to `alternative_mean` if that exceeds its mean by more than `margin_sd` standard deviations."""
    mean, square_sum, _ = compute_power_sums(null.weights, float(null.df))
    factor = _compute_mean_correction(mean, square_sum, alternative_mean, margin_sd)
    if factor == np.inf:
        return WeightedChiSquare(make_singleton(alternative_mean), 1, 1.0)
    return scale_null_weights(null, make_singleton(factor))


@internal_kernel
def compute_corrected_p_value(statistic: float, null: WeightedChiSquare, alternative_mean: float) -> float:
    """Return the p-value of `statistic` under the mean-corrected `null`, as `StatisticWithNull.run_test` does."""
    return compute_tail_probability(correct_null_mean(null, alternative_mean, CORRECTIONS.mean_margin_sd), statistic)


@internal_kernel
def compute_tridiagonal_p_value(statistic: float, matrix: Tridiagonal, alternative_mean: float) -> float:
    """Return `compute_corrected_p_value` for the null whose weights are the eigenvalues of `matrix`."""
    mean = square_sum = 0.0
    for k in range(len(matrix.diagonal)):
        mean += matrix.diagonal[k]
        square_sum += matrix.diagonal[k] ** 2 + 2 * matrix.squared_off_diagonal[k]
    if np.isnan(statistic) or not np.isfinite(square_sum):
        return 1.0
    factor = _compute_mean_correction(mean, square_sum, alternative_mean, CORRECTIONS.mean_margin_sd)
    if factor == np.inf:
        return compute_weighted_chi_square_tail(statistic, make_singleton(alternative_mean), 1.0)
    diagonal = empty(len(matrix.diagonal))
    for k in range(len(diagonal)):
        diagonal[k] = matrix.diagonal[k] + RELATIVE_RIDGE * np.sqrt(square_sum)
    p_value = compute_quadratic_form_tail(statistic / factor, Tridiagonal(diagonal, matrix.squared_off_diagonal), 1.0)
    return p_value if p_value <= 1 else 1.0  # NaN means that `statistic` is within the rounding error of `matrix`.


def _correct_any_null_mean(null: NullDistribution, alternative_mean: float, margin_sd: float) -> NullDistribution:
    """Apply the correction of `correct_null_mean` to either representation of `null`."""
    if isinstance(null, WeightedChiSquare):
        return correct_null_mean(null, alternative_mean, margin_sd)
    if not np.isfinite(null).all():
        return null
    factor = _compute_mean_correction(null.first, null.second, alternative_mean, margin_sd)
    if factor == np.inf:
        return WeightedChiSquare(np.array([alternative_mean]))
    return null.scale_weights(np.array([factor]))


class StatisticWithNull(NamedTuple):
    """A test statistic and its null distribution, before the mean correction."""

    value: float
    null: NullDistribution
    alternative_mean_estimate: float = 0.0  # a second estimate of the mean of `null`
    is_published_test: bool = True  # if False, the correction has no margin: there is no published p-value to match

    def rescale(self, factor: float) -> StatisticWithNull:
        """Multiply the statistic and its null distribution by `factor`, which preserves the p-value."""
        return StatisticWithNull(
            self.value * factor,
            self.null.scale_weights(np.array([factor])),
            self.alternative_mean_estimate * factor,
            self.is_published_test,
        )

    def run_test(self) -> HypothesisResult:
        """Test the statistic against the mean-corrected null distribution."""
        margin_sd = get_corrections().mean_margin_sd if self.is_published_test else 0.0
        return _correct_any_null_mean(self.null, self.alternative_mean_estimate, margin_sd).run_test(self.value)


def sum_statistics(statistics: list[StatisticWithNull]) -> StatisticWithNull:
    """Return the sum of the independent `statistics`, with its null distribution."""
    if len(statistics) == 1:
        return statistics[0]
    value = sum(statistic.value for statistic in statistics)
    nulls = [
        _correct_any_null_mean(statistic.null, statistic.alternative_mean_estimate, 0.0) for statistic in statistics
    ]
    exact_weights = [np.repeat(null.weights, null.df) for null in nulls if isinstance(null, WeightedChiSquare)]
    if len(exact_weights) == len(nulls):
        return StatisticWithNull(value, WeightedChiSquare(np.concatenate(exact_weights)))
    return StatisticWithNull(value, CumulantApproximation(*np.sum([null.cumulants for null in nulls], axis=0)))
