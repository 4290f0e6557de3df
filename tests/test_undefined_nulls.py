"""Test that an undefined null distribution or statistic never gives a significant result."""

import numpy as np
import pytest

from fastsdr._inference.null_distributions import CumulantApproximation, StatisticWithNull, WeightedChiSquare


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("index", range(3))
def test_nonfinite_null_gives_p_value_one(value, index):
    values = np.full(3, 4.0)
    assert CumulantApproximation(*values).run_test(500.0).p_value < 1e-9
    values[index] = value
    for null in (CumulantApproximation(*values), WeightedChiSquare(values)):
        assert null.run_test(500.0).p_value == 1
        assert StatisticWithNull(500.0, null).run_test().p_value == 1


def test_nan_statistic_gives_p_value_one():
    for null in (CumulantApproximation(4.0, 4.0, 4.0), WeightedChiSquare(np.ones(4))):
        assert null.run_test(np.nan).p_value == 1
