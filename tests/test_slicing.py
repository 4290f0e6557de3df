"""Test how y is divided into slices, and the quantile kernel that computes the cut points."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastsdr
from fastsdr._kernels.quantiles import compute_quantiles

from . import reference_implementations
from .helpers import assert_close, make_problem

DISTRIBUTIONS = {
    "normal": lambda z: z,
    "ascending": np.sort,
    "descending": lambda z: -np.sort(z),
    "cauchy": lambda z: z / np.roll(z, 1),
    "extreme dynamic range": lambda z: 10.0 ** (60 * z),
    "signed extreme dynamic range": lambda z: np.sign(np.roll(z, 1)) * 10.0 ** (60 * z),
    "large offset": lambda z: 1e12 + z,
    "near float64 maximum": lambda z: np.tanh(z) * 1.7e308,
    "two tight clusters": lambda z: np.sign(z) + 1e-9 * np.roll(z, 1),
}


def fit_with_slices(y, slices, method="sir", **options):
    """Fit `y` on random predictors, for tests that inspect only the slices."""
    X = np.random.default_rng(0).normal(size=(len(y), 2))
    return fastsdr.fit(X, y, method, dimension=1, slices=slices, **options)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("n", "slices"), [(41, 3), (1000, 20), (100_003, 7), (30_000, 1000)])
def test_cut_points_are_exact_quantiles(distribution, n, slices):
    y = DISTRIBUTIONS[distribution](np.random.default_rng(n).normal(size=n))
    fit = fit_with_slices(y, slices)
    assert np.array_equal(fit.cut_points, reference_implementations.compute_quantile_cuts(y, slices))
    assert np.array_equal(fit.slice_sizes, np.bincount(np.searchsorted(fit.cut_points, y)))


VALUES_WITH_TIES = st.floats(allow_nan=False, allow_infinity=False) | st.integers(-3, 3).map(float)


@given(
    st.lists(st.tuples(VALUES_WITH_TIES, st.integers(0, 3)), min_size=1, max_size=300),
    st.integers(1, 40),
    st.booleans(),
)
def test_quantile_selection_matches_sorting(rows, repeat_count, is_weighted):
    y, weights = np.tile(np.array([*rows, (1.0, 1)]).T, repeat_count).copy()
    weights = weights if is_weighted else np.ones(len(y))
    targets = np.linspace(0.3, weights.sum() - 0.3, 9)
    cuts = np.sort(y.repeat(weights.astype(int)))[np.ceil(targets).astype(int) - 1]
    expected = [(cut, weights[y < cut].sum(), weights[y == cut].sum()) for cut in cuts]
    assert np.array_equal(
        np.transpose(compute_quantiles(y, weights if is_weighted else weights[:0], targets)), expected
    )


@pytest.mark.parametrize("n", [1000, 200_000])
def test_point_mass_gets_separate_slice_and_other_slices_are_equal(n):
    rng, nonzero_count = np.random.default_rng(0), n // 10
    assert (
        fit_with_slices(
            rng.permutation(np.r_[np.zeros(n - nonzero_count), 1 : nonzero_count + 1]), 5
        ).slice_sizes.tolist()
        == [n - nonzero_count] + [nonzero_count // 4] * 4
    )
    y = rng.permutation(np.r_[-nonzero_count // 4 : 0, np.zeros(n - nonzero_count), 1 : 3 * nonzero_count // 4 + 1])
    assert (
        fit_with_slices(y, 5).slice_sizes.tolist() == [nonzero_count // 4, n - nonzero_count] + [nonzero_count // 4] * 3
    )


def test_signed_zeros_are_one_value():
    assert fit_with_slices(np.tile([-0.0, 0.0, 1.0], 50), 5).slice_sizes.tolist() == [100, 50]
    assert fit_with_slices(np.r_[np.tile([-0.0, 0.0], 50), 1:101], 5).slice_sizes.tolist() == [100, 25, 25, 25, 25]


def test_few_distinct_values_get_one_slice_each():
    assert fit_with_slices(np.repeat([0.5, 2, 7], [3, 90, 7]), 3).slice_sizes.tolist() == [3, 90, 7]
    assert len(fit_with_slices(np.arange(1000) % 50, None).slice_sizes) == 50
    assert len(fit_with_slices(np.arange(1020) % 51, None).slice_sizes) == 10
    assert len(fit_with_slices(np.arange(1000) % 50 / 2, None).slice_sizes) == 10


def test_small_default_slices_are_merged_with_adjacent_slice():
    y = np.repeat([0, 1, 2, 3], [1, 60, 40, 2])
    assert fit_with_slices(y, None, "save").slice_sizes.tolist() == [61, 42]
    assert fit_with_slices(y, None, "save", weights=np.linspace(1, 2, len(y))).slice_sizes.tolist() == [61, 42]


@pytest.mark.parametrize(
    ("n", "sir_slice_count", "save_slice_count"), [(12, 2, 2), (45, 4, 2), (70, 7, 3), (5000, 10, 5)]
)
def test_default_slice_count_depends_on_row_count(n, sir_slice_count, save_slice_count):
    y = np.sqrt(np.arange(n) + 0.1)
    assert [len(fit_with_slices(y, None, method).slice_sizes) for method in ("sir", "save")] == [
        sir_slice_count,
        save_slice_count,
    ]


def test_default_slice_count_supports_requested_dimension():
    assert fastsdr.fit(*make_problem(900, 14), "sir", dimension=12).dimension == 12


@pytest.mark.parametrize(
    "convert",
    [
        lambda ranks: ranks + 2**62,
        lambda ranks: ranks.astype("u8") + np.uint64(2**63),
        lambda ranks: (ranks + 2**60).astype("M8[ns]"),
        lambda ranks: ranks.astype("m8[s]"),
    ],
)
def test_large_integers_and_dates_are_sliced_without_rounding(convert):
    X, y = make_problem()
    ranks = y.argsort().argsort()
    rank_fit, converted_fit = (
        fastsdr.fit(X, response, "save", dimension=2, slices=7) for response in (ranks, convert(ranks))
    )
    assert_close(converted_fit.directions, rank_fit.directions)
    assert np.array_equal(converted_fit.cut_points, convert(rank_fit.cut_points.astype(int)))
    assert np.array_equal(
        fastsdr.fit(X, convert(ranks), "save", dimension=2, slices=converted_fit.cut_points).slice_sizes,
        rank_fit.slice_sizes,
    )


def test_binary_y_has_one_nonzero_sir_eigenvalue():
    X, y = make_problem()
    assert np.count_nonzero(fastsdr.fit(X, (y > 1) * 1, "sir").eigenvalues) == 1


def test_quantile_selection_is_exact_on_many_random_samples():
    """Many samples are needed to reach the rare pivot choices of the selection algorithm."""
    rng, no_weights = np.random.default_rng(0), np.empty(0)
    for _ in range(1500):
        y = rng.normal(size=4000)
        assert np.array_equal(compute_quantiles(y, no_weights, np.arange(1, 20) * 200.0).values, np.sort(y)[199:-1:200])
