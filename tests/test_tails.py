"""Test the tail probability of a weighted sum of chi-squares against closed forms and high-precision quadrature."""

import mpmath
import numpy as np
import pytest
from scipy import stats

from fastsdr._inference.null_distributions import CumulantApproximation
from fastsdr._kernels.chi_square_tail import compute_weighted_chi_square_tail

TAIL_PROBABILITIES = [1 - 1e-9, 0.99, 0.6, 0.5, 0.3, 0.01, 1e-6, 1e-12, 1e-100]
QUADRATURE_TOLERANCE = 1e-7  # The relative error allowed for the kernel's numerical integration.


@pytest.mark.parametrize(
    ("weight_count", "df"), [(1, 1), (1, 2), (2, 1), (3, 1), (15, 19), (250, 1), (250, 999), (1, 3e7)]
)
@pytest.mark.parametrize("tail_probability", TAIL_PROBABILITIES)
def test_equal_weights_match_scaled_chi_square(weight_count, df, tail_probability):
    x = stats.chi2.isf(tail_probability, weight_count * df)
    assert compute_weighted_chi_square_tail(0.3 * x, np.full(weight_count, 0.3), float(df)) == pytest.approx(
        stats.chi2.sf(x, weight_count * df), rel=QUADRATURE_TOLERANCE, abs=0
    )


@pytest.mark.parametrize(
    "weights", [[1, 0.5], [1, 1e-6], np.geomspace(1, 1e-3, 12), np.r_[1, np.linspace(0.01, 0.02, 100)]]
)
@pytest.mark.parametrize("x", [1e-4, 0.5, 2, 5, 9, 20, 60, 200])
def test_two_degrees_of_freedom_match_closed_form(weights, x):
    # The closed form cancels catastrophically when weights are close.
    with mpmath.workdps(200):
        exact_weights = [mpmath.mpf(float(weight)) for weight in weights]
        expected = sum(
            mpmath.exp(-x / (2 * a)) * mpmath.fprod(a / (a - b) for b in exact_weights if b != a) for a in exact_weights
        )
    assert compute_weighted_chi_square_tail(float(x), np.array(weights, float), 2.0) == pytest.approx(
        float(expected), rel=QUADRATURE_TOLERANCE, abs=0
    )


@pytest.mark.parametrize(("small_weight", "weight_count"), [(0.7, 1), (0.01, 1), (0.2, 7), (0.002, 255)])
@pytest.mark.parametrize("x", [0.05, 1, 3, 12, 55])
def test_tail_matches_high_precision_quadrature(small_weight, weight_count, x):
    def evaluate_integrand(t):
        """Return the density of the small terms' sum at `t`, times the tail probability of the large term."""
        density = (
            t ** (weight_count / 2 - 1)
            * mpmath.exp(-t / 2)
            / (2 ** (weight_count / 2) * mpmath.gamma(weight_count / 2))
        )
        return density * mpmath.erfc(mpmath.sqrt(max(x - small_weight * t, 0) / 2))

    with mpmath.workdps(30):
        knots = sorted({0, x / small_weight, *np.linspace(0, min(x / small_weight, 3 * weight_count + 200), 12)})
        expected = mpmath.quad(evaluate_integrand, knots) + mpmath.gammainc(
            weight_count / 2, x / small_weight / 2, regularized=True
        )
    assert compute_weighted_chi_square_tail(
        float(x), np.r_[1, np.full(weight_count, small_weight)], 1.0
    ) == pytest.approx(float(expected), rel=QUADRATURE_TOLERANCE, abs=0)


def test_tail_handles_extreme_statistics_and_zero_weights():
    assert compute_weighted_chi_square_tail(0.0, np.ones(3), 1.0) == 1
    assert compute_weighted_chi_square_tail(1e9, np.ones(3), 1.0) == 0
    assert compute_weighted_chi_square_tail(1.0, np.zeros(3), 1.0) == 0
    assert compute_weighted_chi_square_tail(2.0, np.array([1, -1e-17, 0]), 1.0) == pytest.approx(stats.chi2.sf(2, 1))


def test_three_cumulant_approximation_is_close_to_exact_tail():
    weights = np.linspace(0.2, 3, 400)
    approximation = CumulantApproximation(*((weights**power).sum() for power in (1, 2, 3)))
    # The tolerance is the approximation error from ignoring the higher cumulants.
    assert approximation.run_test(780.0).p_value == pytest.approx(
        compute_weighted_chi_square_tail(780.0, weights, 1.0), rel=0.01
    )
