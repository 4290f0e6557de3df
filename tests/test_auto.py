"""Test the automatic method: subspace recovery, dimension and column selection, shrinkage and prediction.

The data are seeded. A bound on a subspace distance is a regression threshold for the sampling error at that sample
size; the distance ranges from 0 (equal subspaces) to 1 (an orthogonal direction).
"""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import fastsdr
from asv_bench.studies import designs

from .helpers import assert_close, compute_true_directions, make_problem


def make_linear_problem(rng, n, p, noise_sd, dense=False):
    """Return X, a linear y and its unit direction, which uses all columns if `dense` and column 0 otherwise."""
    X = rng.normal(size=(n, p))
    direction = np.full(p, p**-0.5) if dense else np.eye(p)[0]
    return X, X @ direction + noise_sd * rng.normal(size=n), direction


@pytest.mark.parametrize("distribution", ["normal", "uniform", "t8", "exponential"])
@pytest.mark.parametrize("model", designs.AXIS_ALIGNED_MODELS)
def test_subspace_is_recovered(model, distribution):
    rng = np.random.default_rng(7)
    datasets = [designs.draw_problem(rng, designs.AXIS_ALIGNED_MODELS[model], distribution) for _ in range(8)]
    errors = np.sort([fastsdr.subspace_distance(fastsdr.fit(X, y), directions) for X, y, directions in datasets])
    assert errors[-1] < 0.4  # A wrong dimension or a missed direction gives a distance near 1.
    # The sampling error depends on the signal-to-noise ratio, so the median has a threshold per model.
    assert errors[4] < {"linear": 0.012, "mixed": 0.025, "square": 0.07, "paraboloid": 0.06}.get(model, 0.22)


@pytest.mark.parametrize("model", designs.DENSE_MODELS)
def test_subspace_is_recovered_for_classes_counts_and_nonsmooth_links(model):
    X, y, directions = designs.draw_correlated_problem(
        np.random.default_rng(7), designs.DENSE_MODELS[model], "skewed", 4000, 8
    )
    assert fastsdr.subspace_distance(fastsdr.fit(X, y), directions, X) < 0.2


@pytest.mark.parametrize(
    "make_response",
    [
        pytest.param(lambda noise: noise, id="continuous"),
        pytest.param(lambda noise: noise > 2, id="rare_class"),
        pytest.param(np.round, id="integers"),
        pytest.param(lambda noise: np.digitize(noise, [-1, 0, 1]).astype(str), id="four_classes"),
    ],
)
def test_noise_has_dimension_0(make_response):
    rng = np.random.default_rng(0)
    datasets = [
        (rng.standard_t(4, (300, 6)), make_response(rng.normal(size=300)), rng.exponential(size=300)) for _ in range(50)
    ]
    false_direction_count = sum(
        fastsdr.fit(X, y).dimension + fastsdr.fit(X, y, weights=weights).dimension for X, y, weights in datasets
    )
    assert false_direction_count <= 2  # a type I error rate of at most 2% in 100 fits


def test_more_than_four_directions_are_recovered():
    X = np.random.default_rng(0).normal(size=(5000, 9))
    assert fastsdr.subspace_distance(fastsdr.fit(X, (X[:, :6] ** 2).sum(axis=1)), np.eye(9)[:, :6]) < 0.1


def test_requested_dimension_returns_directions_by_decreasing_importance():
    X = np.random.default_rng(0).normal(size=(3000, 5))
    y = 0.4 * X[:, 0] + X[:, 1] ** 2
    assert abs(fastsdr.fit(X, y, dimension=1).unit_directions[1, 0]) > 0.95  # Column 1 explains 93% of the variance.
    for dimension in (3, 5):
        fit = fastsdr.fit(X, y, dimension=dimension)
        assert abs(fit.unit_directions[:, :2]).argmax(axis=0).tolist() == [1, 0]
        assert (np.diff(fit.importance) <= 0).all()
        assert fit.importance[2] < 0.01  # y depends on two directions only.
        assert_close(np.cov(fit.transform(X).T, bias=True), np.eye(dimension))
        assert f"fitted with a {fit.found_by[1]} link" in str(fit)


@pytest.mark.parametrize("distribution", ["normal", "exponential"])
def test_error_has_root_n_rate_beyond_subsample_size(distribution):
    n = 640_000
    X, y, directions = designs.draw_problem(
        np.random.default_rng(0), designs.AXIS_ALIGNED_MODELS["ratio"], distribution, n, 8
    )
    assert fastsdr.subspace_distance(fastsdr.fit(X, y), directions) < 4 / n**0.5


def test_negligible_direction_is_excluded_at_large_n():
    X = np.random.default_rng(0).normal(size=(200_000, 4))
    assert fastsdr.fit(X, X[:, 0] + 0.01 * X[:, 1] ** 2).dimension == 1


def test_subsampled_fit_is_invariant_to_row_order_and_units():
    X, y = make_problem(60_000)
    order = np.random.default_rng(0).permutation(60_000)
    rescaled_X = X[order] * [1e-3, 7, 1e5, 1] + 3
    reduced = fastsdr.fit(rescaled_X, 5 * y[order] - 2).transform(rescaled_X)
    assert_close(reduced, fastsdr.fit(X, y).transform(X)[order], 1e-6)  # The optimizer amplifies rounding error.


def test_direction_of_rare_class_is_recovered_at_large_n():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400_000, 6))
    y = X[:, 0] + rng.normal(size=400_000) > 4.9
    assert y.sum() < 130  # A uniform subsample would contain few of these rows.
    assert fastsdr.subspace_distance(fastsdr.fit(X, y), np.eye(6)[0]) < 0.25


def test_subspace_is_recovered_with_few_distinct_rows():
    rng = np.random.default_rng(0)
    X = rng.integers(0, 2, (100_000, 5))
    y = X[:, :3].sum(axis=1) + rng.normal(size=100_000) > 1.5
    assert fastsdr.subspace_distance(fastsdr.fit(X, y), [1, 1, 1, 0, 0]) < 0.05


def test_subspace_is_recovered_with_40_classes():
    X, y = make_problem(5000)
    labels = np.random.default_rng(0).permutation(40)[np.argsort(np.argsort(y)) // 125].astype(str)
    assert fastsdr.subspace_distance(fastsdr.fit(X, labels), compute_true_directions(n=5000)) < 0.1


@pytest.mark.parametrize("n", [2000, 50_000])
def test_rows_with_negligible_weight_do_not_affect_subspace(n):
    X = np.random.default_rng(0).normal(size=(n, 4))
    is_even = np.arange(n) % 2 == 0
    fit = fastsdr.fit(X, np.where(is_even, X[:, 0], X[:, 1]), weights=np.where(is_even, 1, 1e-6))
    assert fastsdr.subspace_distance(fit, np.eye(4)[0]) < 0.01


@pytest.mark.parametrize(("n", "p"), [(20, 3), (60, 45), (50, 400)])
@pytest.mark.parametrize(
    "make_response",
    [
        pytest.param(lambda noise: noise, id="continuous"),
        pytest.param(lambda noise: noise > 0, id="binary"),
        pytest.param(lambda noise: np.argsort(noise) % 5, id="class_codes"),
    ],
)
def test_wide_or_small_noise_has_dimension_0(n, p, make_response):
    rng = np.random.default_rng(0)
    dimensions = [fastsdr.fit(rng.normal(size=(n, p)), make_response(rng.normal(size=n))).dimension for _ in range(12)]
    assert np.count_nonzero(dimensions) <= 1  # Allow one type I error in 12 fits.


@pytest.mark.parametrize(("n", "p", "noise_sd"), [(900, 150, 0.5), (250, 10, 2.0), (14, 6, 0.03)])
@pytest.mark.parametrize("dense", [False, True], ids=["sparse", "dense"])
def test_linear_model_has_dimension_1(n, p, noise_sd, dense):
    rng = np.random.default_rng(1)
    dimensions = [fastsdr.fit(*make_linear_problem(rng, n, p, noise_sd, dense)[:2]).dimension for _ in range(5)]
    assert dimensions.count(1) >= 4  # Allow one selection error in 5 fits.


def test_alpha_is_significance_level_of_first_direction():
    X, y, _ = make_linear_problem(np.random.default_rng(0), 250, 5, 2.0)
    assert (fastsdr.fit(X, y).dimension, fastsdr.fit(X, y, alpha=1e-12).dimension) == (1, 0)


def test_signal_in_minor_principal_component_is_predicted():
    rng = np.random.default_rng(0)
    spectra = np.exp(-((np.arange(300) - rng.uniform(0, 300, (12, 1))) ** 2) / 800)
    concentrations = rng.normal(size=(1080, 12)) * np.geomspace(1, 0.01, 12)
    X = concentrations @ spectra + 1e-4 * rng.normal(size=(1080, 300))
    y = concentrations[:, -1]
    residuals = fastsdr.fit(X[:80], y[:80]).predict(X[80:]) - y[80:]
    assert np.std(residuals) < 0.5 * np.std(y)  # Ridge regression with the optimal penalty gives 0.34.


@pytest.mark.parametrize("n", [40, 2000])
def test_requested_shrinkage_gives_ridge_direction(n):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 3)) @ rng.normal(size=(3, 60)) + 0.5 * rng.normal(size=(n, 60))
    Z = (X - X.mean(axis=0)) / X.std(axis=0)
    y = Z[:, 0] - Z[:, 1]

    def solve_ridge(shrinkage):
        return np.linalg.solve((1 - shrinkage) * Z.T @ Z / n + shrinkage * np.eye(60), Z.T @ y)

    for shrinkage, other_shrinkage in [(0.05, 0.9), (0.9, 0.05)]:
        fit = fastsdr.fit(Z, y, dimension=1, shrinkage=shrinkage, select=False)
        assert fit.shrinkage == pytest.approx(shrinkage)
        # The link is nonlinear, so the direction only approximates the ridge solution.
        distance = fastsdr.subspace_distance(fit, solve_ridge(shrinkage))
        assert distance < fastsdr.subspace_distance(fit, solve_ridge(other_shrinkage)) / 2
        # The link is not shrunk, so the calibration slope is 1 up to sampling error.
        assert np.polyfit(fit.predict(Z), y, 1)[0] == pytest.approx(1, abs=0.25)


def test_informative_columns_of_wide_data_are_selected():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(400, 600))).add_prefix("c")
    y = X.c3 - X.c50 + X.c400**2 + 0.2 * rng.normal(size=400)
    fit = fastsdr.fit(X, y)
    assert (fit.dimension, fit.selected) == (2, ("c3", "c50", "c400"))
    assert len(fastsdr.fit(X, y, select=False, dimension=1).selected) == 600


def test_narrow_or_dense_problem_keeps_all_columns_unless_select_is_true():
    rng = np.random.default_rng(0)
    X, y, _ = make_linear_problem(rng, 3000, 6, 0.5)
    assert fastsdr.fit(X, y).selected == tuple(range(6))
    assert fastsdr.fit(X, y, select=True).selected == (0,)
    assert len(fastsdr.fit(X, y, select=True, dimension=3).selected) == 3
    assert len(fastsdr.fit(*make_linear_problem(rng, 600, 60, 0.5, dense=True)[:2]).selected) == 60


def measure_score_error(seed, n, p, is_categorical):
    """Return the cross-validated score of a fit minus its score on new rows."""
    rng = np.random.default_rng(seed)
    X, y, _ = make_linear_problem(rng, n + 5000, p, 0.7, dense=True)
    y = np.digitize(y, [-1, 0, 1]).astype(str) if is_categorical else np.exp(y / 3)
    fit = fastsdr.fit(X[:n], y[:n])
    if is_categorical:
        observed, predicted = y[n:, None] == fit.classes, fit.predict_proba(X[n:])
    else:
        observed, predicted = y[n:], fit.predict(X[n:])
    test_score = 1 - ((observed - predicted) ** 2).sum() / ((observed - observed.mean(axis=0)) ** 2).sum()
    assert (fit.dimension, fit.scores[0]) == (1, 0)
    assert len(fit.scores) > 2
    assert f"{fit.scores[1]:.3f}" in str(fit)
    assert "explains" not in str(fit)
    return fit.scores[1] - test_score


@pytest.mark.parametrize(
    ("n", "p", "is_categorical", "run_count"), [(3000, 8, False, 1), (500, 100, False, 8), (1500, 30, True, 1)]
)
def test_cross_validated_score_matches_test_set_score(n, p, is_categorical, run_count):
    # With 500 rows, one error has a standard deviation of about 0.05.
    errors = [measure_score_error(seed, n, p, is_categorical) for seed in range(run_count)]
    assert abs(np.mean(errors)) < 0.05


def test_class_probabilities_are_calibrated():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 4))
    true_probabilities = softmax(np.c_[2 * X[:, 0], X[:, 1] ** 2, np.zeros(6000)], axis=1)
    y = np.array(["z", "a", "m"])[(rng.random((6000, 1)) > true_probabilities.cumsum(axis=1)).sum(axis=1)]
    fit = fastsdr.fit(X, y)
    probabilities = fit.predict_proba(X)
    assert fit.classes.tolist() == ["a", "m", "z"]
    assert abs(probabilities - true_probabilities[:, [1, 2, 0]]).mean() < 0.02  # sampling error of 6,000 labels
    assert probabilities.min() > 0
    assert np.array_equal(fit.predict(X), fit.classes[probabilities.argmax(axis=1)])


@pytest.mark.parametrize("shrinkage", [None, 0.01])
def test_predictions_have_units_of_y_and_stay_in_its_range(shrinkage):
    X, y = make_problem(2000, noise=0.1)
    fit = fastsdr.fit(X * 1e6 + 5, 1e-3 * y + 40, shrinkage=shrinkage)
    assert np.std((fit.predict(X * 1e6 + 5) - 40) * 1e3 - y) < 0.2  # twice the noise
    extrapolated = (fit.predict((X - X.mean(axis=0)) * 1e12) - 40) * 1e3
    # The margin covers the rounding error of the change of units.
    assert y.min() - 1e-6 <= extrapolated.min() <= extrapolated.max() <= y.max() + 1e-6


def test_datetime_response_gives_datetime_predictions():
    X, y = make_problem(noise=0.05)
    dates = np.datetime64("2020-01-01") + (100 * y).astype("m8[D]")
    assert np.median(abs(fastsdr.fit(X, dates).predict(X) - dates)) < np.timedelta64(8, "D")  # The noise is 5 days.


def test_unsupported_predictions_raise():
    X, y = make_problem()
    with pytest.raises(ValueError, match=r"'sir' estimates directions but no link.*'auto'"):
        fastsdr.fit(X, y, "sir").predict(X)
    with pytest.raises(ValueError, match="predict_proba needs a fit to one categorical response"):
        fastsdr.fit(X, y).predict_proba(X)


def test_dimension_0_predicts_mean_of_y():
    X, y = make_problem()
    assert_close(fastsdr.fit(X, y, dimension=0).predict(X[:2]), np.full(2, y.mean()))


def test_network_directions_are_refined_on_all_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300_000, 12))
    directions = np.linalg.qr(rng.normal(size=(12, 2))).Q
    class_coefficients = rng.normal(size=(2, 12))
    y = (X @ directions @ class_coefficients + rng.gumbel(size=(300_000, 12))).argmax(axis=1).astype(str)
    assert fastsdr.subspace_distance(fastsdr.fit(X, y), directions) < 0.015  # The subsample alone gives about 0.03.


def test_network_is_invariant_to_row_order_units_labels_and_threads():
    rng = np.random.default_rng(0)
    X, codes, order = rng.normal(size=(400, 12)), np.arange(400) % 10, rng.permutation(400)
    X[:, :3] += 2 * rng.normal(size=(10, 3))[codes]
    rescaled_X = X[order] * np.geomspace(1e-3, 1e5, 12)
    fit = fastsdr.fit(X, codes.astype(str), threads=1)
    rescaled_fit = fastsdr.fit(rescaled_X, np.array(list("qwertyuiop"))[codes[order]], threads=2)
    assert fit.found_by[0] == "network"
    assert_close(rescaled_fit.transform(rescaled_X), fit.transform(X)[order], 1e-6)  # The network uses float32.


def test_progress_is_written_to_stderr(capsys):
    fastsdr.fit(*make_problem(), progress=True)
    assert "cross-validation" in capsys.readouterr().err


def test_weak_trend_in_low_counts_is_detected():
    rng = np.random.default_rng(0)
    predictor_sets = [rng.normal(size=(1500, 8)) for _ in range(8)]
    dimensions = [fastsdr.fit(X, rng.poisson(np.exp(0.5 * X[:, 0] - 2.5))).dimension for X in predictor_sets]
    assert dimensions.count(1) >= 7  # Allow one selection error in 8 fits.


def test_requested_shrinkage_is_used_unchanged():
    X, y, _ = make_linear_problem(np.random.default_rng(0), 500, 5, 0.3)
    fits = [fastsdr.fit(X, y, shrinkage=shrinkage) for shrinkage in (0, 0.9, 1)]
    assert [(fit.dimension, fit.shrinkage) for fit in fits] == [(1, 0), (1, 0.9), (1, 1)]
    wide_X, wide_y, _ = make_linear_problem(np.random.default_rng(0), 40, 90, 0.3)
    assert fastsdr.fit(wide_X, wide_y, shrinkage=0, dimension=1).shrinkage == 0


def test_forced_selection_adds_columns_until_rank_reaches_dimension():
    X, y, _ = make_linear_problem(np.random.default_rng(0), 500, 6, 0.3)
    # Column 0 and its duplicate have rank 1, so dimension 2 needs a third column.
    assert len(fastsdr.fit(np.c_[X, X[:, 0]], y, select=True, dimension=2).selected) == 3


def test_predictions_keep_type_of_each_response():
    X, y = make_problem(noise=0.05)
    dates = np.datetime64("2020-01-01", "ns") + (100 * y).astype("m8[D]")
    predicted = fastsdr.fit(X, pd.DataFrame({"date": dates, "value": y})).predict(X)
    # Both thresholds are twice the noise.
    assert np.median(abs(predicted[:, 0].astype("M8[ns]") - dates)) < np.timedelta64(10, "D")
    assert np.median(abs(predicted[:, 1] - y)) < 0.1


@pytest.mark.parametrize("n", [1000, 40_000])
def test_correlated_heavy_tailed_columns_are_not_further_directions(n):
    rng = np.random.default_rng(0)
    Z = 0.8 * rng.normal(size=(n, 1)) + 0.6 * rng.normal(size=(n, 4))
    fit = fastsdr.fit(np.exp(2.5 * Z), Z[:, 2] + 0.2 * rng.normal(size=n))
    assert fit.dimension == 1
    assert np.flatnonzero(fit.directions).tolist() == [2]
    assert fit.scores[1] > 0.9  # The population R^2 is 0.96.
