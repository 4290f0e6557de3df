"""The conditional model of y: its kernels, its means, quantiles and CDF, its scores and its marginal effects."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax

import fastsdr
from fastsdr._kernels import mixture
from fastsdr._kernels.network import allocate_float32
from fastsdr._prediction.latent_scale import LatentScale, RankIntervals

from .helpers import make_problem


def compute_r2(expected, predicted):
    return 1 - np.mean((expected - predicted) ** 2) / np.var(expected)


def draw_outputs(rng, n):
    """Locations, log scales and logits."""
    return np.c_[rng.normal(size=(n, 3)), rng.uniform(-2.5, 0.5, (n, 3)), rng.normal(size=(n, 3))]


def compute_reference_cdf(outputs, scores):
    locations, log_scales, logits = np.split(outputs, 3, axis=1)
    return (softmax(logits, axis=1) * expit((scores[:, None] - locations) / np.exp(log_scales))).sum(axis=1)


def apply_softmax(outputs):
    return np.c_[outputs[:, :6], softmax(outputs[:, 6:], axis=1)].astype(np.float32)


@given(st.integers(0, 1000), st.sampled_from([1e-3, 0.3, 50]))
def test_mixture_gradient_matches_finite_differences(seed, width):
    rng = np.random.default_rng(seed)
    outputs, lower = draw_outputs(rng, 16), rng.normal(size=16)
    outputs[:, :3] = lower[:, None] + rng.uniform(-4, 4, (16, 3)) * np.exp(outputs[:, 3:6])  # below the gradient bound

    def compute_loss(values):
        return -np.log(compute_reference_cdf(values, lower + width) - compute_reference_cdf(values, lower))

    expected = np.array(
        [(compute_loss(outputs + step) - compute_loss(outputs - step)) / 2e-5 for step in 1e-5 * np.eye(9)]
    )
    errors = np.empty((9, 16), np.float32)
    intervals = np.array([lower, lower + width], np.float32)
    scratch = allocate_float32(mixture.SCRATCH_ROW_COUNT, 16)
    mixture.compute_mixture_errors(np.ascontiguousarray(outputs.T, np.float32), intervals, errors, scratch)
    assert_allclose(errors, expected, rtol=2e-3, atol=2e-3)  # float32, and a series for exp


@given(st.integers(0, 1000), st.floats(1e-6, 1 - 1e-6))
def test_latent_quantiles_invert_the_cdf(seed, probability):
    outputs, scores = draw_outputs(np.random.default_rng(seed), 8), np.empty((8, 1))
    mixture.compute_latent_quantiles(apply_softmax(outputs), np.ones(1), np.array([probability]), scores)
    assert_allclose(compute_reference_cdf(outputs, scores[:, 0]), probability, atol=1e-5)  # The outputs are float32.


@pytest.mark.parametrize("draw", [lambda rng: rng.lognormal(size=3000), lambda rng: rng.poisson(0.3, 3000) + 0.0])
def test_tabulated_means_match_the_sum_over_observed_values(draw):
    rng = np.random.default_rng(0)
    intervals, outputs = RankIntervals.from_response(draw(rng), np.ones(3000)), draw_outputs(rng, 50)
    cdf = np.array([compute_reference_cdf(outputs, np.full(50, edge)) for edge in intervals.edges])
    means = np.empty(50)
    mixture.compute_means(apply_softmax(outputs), LatentScale.from_intervals(intervals).tabulate_means(), means)
    assert_allclose(means, intervals.values @ np.diff(cdf, axis=0), rtol=5e-3, atol=1e-4)  # bilinear interpolation


RESPONSES = {
    "continuous": lambda rng, x: x + 0.5 * rng.normal(size=len(x)),
    "gamma": lambda rng, x: rng.gamma(5, np.exp(x) / 5),
    "counts": lambda rng, x: rng.poisson(np.exp(0.7 * x)),
    "rare counts": lambda rng, x: rng.poisson(np.exp(0.6 * x - 3)).clip(0, 2),
    "zero-inflated": lambda rng, x: (rng.random(len(x)) < expit(x - 1)) * rng.lognormal(size=len(x)),
    "separate mode": lambda rng, x: np.where(x > 1.6, 9000, 30) * rng.lognormal(0, 0.1, len(x)),
    "large claims": lambda rng, x: (
        np.where(rng.random(len(x)) < 0.01, 7e4, 500 + 100 * x) * rng.uniform(0.9, 1.1, len(x))
    ),
}


@pytest.mark.parametrize("name", RESPONSES)
def test_mean_quantiles_and_cdf_describe_one_distribution_with_the_observed_total(name):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(3000, 4))
    y = RESPONSES[name](rng, X[:, 0])
    fit = fastsdr.fit(X, y)
    means = fit.predict(X)
    assert means.mean() == pytest.approx(y.mean(), abs=2e-3 * y.std())  # interpolation in the table
    assert y.min() <= means.min() < means.max() <= y.max()

    thresholds = np.unique(y)
    cdf = fit.predict_cdf(X[:20], thresholds)
    # The sum over observed values differs from the integral within each bin.
    assert_allclose(np.diff(cdf, prepend=0) @ thresholds, means[:20], rtol=0.02, atol=0.01 * y.std())
    probabilities = np.array([0.05, 0.5, 0.95])
    for row, quantiles in zip(X[:20], fit.predict_quantiles(X[:20], probabilities)):
        assert (fit.predict_cdf([row], quantiles)[0] >= probabilities - 1e-6).all()
        assert (fit.predict_cdf([row], quantiles - 1e-6 * y.std())[0] <= probabilities + 1e-6).all()


def test_direction_that_changes_only_the_spread_sets_the_interval_width():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(13_000, 5))
    y = X[:, 0] + np.exp(0.6 * X[:, 1]) * rng.normal(size=len(X))
    low, high = fastsdr.fit(X[:3000], y[:3000]).predict_quantiles(X[3000:], [0.05, 0.95]).T
    is_covered = (low <= y[3000:]) & (y[3000:] <= high)
    # An interval of constant width would cover over 99% of the first group, and about 70% of the second.
    for group in (X[3000:, 1] < -1, X[3000:, 1] > 1):
        assert 0.85 < is_covered[group].mean() < 0.96


def test_intervals_cover_new_rows_where_the_directions_overfit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5300, 100))
    y = X.sum(axis=1) / 10 + 0.5 * rng.normal(size=len(X))
    fit = fastsdr.fit(X[:300], y[:300])
    low, high = fit.predict_quantiles(X[300:], [0.05, 0.95]).T
    assert 0.84 < np.mean((low <= y[300:]) & (y[300:] <= high)) < 0.96  # In-sample residuals would give about 0.73.


def test_score_counts_large_claims_in_full():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 4))
    fit = fastsdr.fit(X, RESPONSES["large claims"](rng, X[:, 0]))
    assert abs(fit.scores[fit.dimension]) < 0.05  # The claims carry nearly all of the variance, and are unpredictable.


@pytest.mark.parametrize("signs", [[1], [-1, 1]])
@pytest.mark.parametrize("rate", [0.003, 0.01, 0.05])
def test_unpredictable_extreme_values_are_not_attributed_to_extreme_inputs(rate, signs):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 4))
    y = np.where(rng.random(5000) < rate, 7e4 * rng.choice(signs, 5000), 500 + 100 * X[:, 0])
    y *= rng.uniform(0.9, 1.1, 5000)
    assert fastsdr.fit(X, y).predict(X).var() < 0.03 * y.var()  # The true means have under 0.1% of the variance.


@pytest.mark.parametrize("factor", [1e6, -1e6])
def test_isolated_response_is_excluded_with_a_note(factor):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 4))
    y = 10 + X[:, 0] + 0.5 * rng.normal(size=600)
    y[7] *= factor
    fit = fastsdr.fit(X, y)
    assert compute_r2(10 + X[:, 0], fit.predict(X)) > 0.97
    assert any("Excluded 1 isolated value of y" in note for note in fit.notes)


@pytest.mark.parametrize(
    ("link", "draw_x"),
    [
        (lambda x: expit(2 * np.log10(x) + 2), lambda rng: 10 ** rng.uniform(-3, 3, 4000)),
        (lambda x: np.sqrt(x) * (1 + 0.3 * np.sin(8 * np.pi * x)), lambda rng: rng.random(8000)),
        (lambda x: 1.0 * (x > 0), lambda rng: rng.normal(size=4000)),
    ],
    ids=["six decades", "four cycles", "step"],
)
def test_sharp_links_are_resolved(link, draw_x):
    rng = np.random.default_rng(0)
    x = draw_x(rng)
    fit = fastsdr.fit(x[::2, None], link(x[::2]) + 0.03 * rng.normal(size=len(x) // 2))
    assert compute_r2(link(x[1::2]), fit.predict(x[1::2, None])) > 0.97


def test_prediction_does_not_fall_beyond_the_training_range():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (400, 3))
    predictions = fastsdr.fit(X, 10 * X[:, 0] + rng.normal(size=400)).predict([[x, 5, 5] for x in (9, 10, 20, 100)])
    assert (np.diff(predictions) >= 0).all()
    assert predictions[-1] > 97


def test_outlier_affects_only_its_own_column_and_side():
    X, y = make_problem(1000)
    X[0, 3] = -999
    fit = fastsdr.fit(X, y)
    rows = np.array([[500, 0, 0, 0], [0, 0, 0, 999], [0, 0, 0, -999]])
    imputed = np.where(rows == -999, np.sort(X[:, 3])[500], rows)
    assert_allclose(fit.transform(rows), (imputed - fit.mean) @ fit.directions)


def test_rows_that_share_a_sentinel_get_their_own_prediction():
    rng = np.random.default_rng(0)
    X, is_sentinel = rng.normal(size=(2000, 3)), rng.random(2000) < 0.06
    y = X[:, 1] + np.where(is_sentinel, 0.8, 0.2 * X[:, 0]) + 0.5 * rng.normal(size=2000)
    X[is_sentinel, 0] = -999
    # The group's mean has a standard error of 0.05, and the median's prediction would be off by 0.8.
    assert abs((fastsdr.fit(X, y).predict(X) - y)[is_sentinel].mean()) < 0.1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unknown_level_gets_the_average_distribution_of_the_levels():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"plan": rng.choice(list("abc"), 1500, p=[0.6, 0.35, 0.05]), "x": rng.normal(size=1500)})
    fit = fastsdr.fit(X, X.plan.map({"a": 1, "b": 3, "c": 50}) + 0.2 * X.x + 0.2 * rng.normal(size=1500))
    known, unknown = pd.DataFrame({"plan": list("abc"), "x": 0.5}), pd.DataFrame({"plan": ["new"], "x": 0.5})
    proportions = X.plan.value_counts(normalize=True).sort_index().to_numpy()
    assert fit.predict(unknown) == pytest.approx(proportions @ fit.predict(known), rel=1e-4)  # float32
    assert_allclose(fit.predict_cdf(unknown, [2, 4])[0], proportions @ fit.predict_cdf(known, [2, 4]), rtol=1e-4)
    assert_allclose(fit.predict_quantiles(unknown, [0.3, 0.8, 0.98])[0], [1.1, 3.1, 50.1], atol=0.3)  # 1.5 noise sd


def test_dimension_0_predicts_the_empirical_distribution():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 3)), rng.poisson(4, 200)
    fit = fastsdr.fit(X, y, dimension=0)
    assert_allclose(fit.predict(X[:2]), y.mean())
    assert_allclose(fit.predict_cdf(X[:1], [2, 4, 6])[0], [(y <= k).mean() for k in (2, 4, 6)], atol=1e-4)
    assert_array_equal(fit.marginal_effects, np.zeros(3))


def test_marginal_effects_match_linear_coefficients_for_every_kind_of_column():
    rng = np.random.default_rng(0)
    n = 4000
    X = pd.DataFrame(
        {
            "income": 1000 * rng.normal(size=n),
            "dose": rng.choice([1, 2, 5], n),
            "treated": rng.random(n) < 0.3,
            "zone": rng.choice(list("abc"), n, p=[0.5, 0.3, 0.2]),
        }
    )
    zone_effects = X.zone.map({"a": 0.0, "b": 2.0, "c": -1.0})
    y = 0.002 * X.income - 1.5 * X.dose + 3 * X.treated + zone_effects + rng.normal(size=n)
    expected = [2, -1.5 * X.dose.std(), 3 * X.treated.std(), *(np.array([0, 2, -1]) - zone_effects.mean())]
    assert_allclose(fastsdr.fit(X, y).marginal_effects, expected, atol=0.12)  # about 3 standard errors of a level


def test_marginal_effects_on_class_probabilities_follow_the_order_of_the_classes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 3))
    probability = expit(1.5 * X[:, 0])
    y = pd.Categorical(np.where(rng.random(4000) < probability, "high", "low"), ["low", "high"], ordered=True)
    slope = 1.5 * np.mean(probability * (1 - probability))
    assert_allclose(fastsdr.fit(X, y).marginal_effects, [[-slope, slope], [0, 0], [0, 0]], atol=0.025)  # 3 SE


def test_partly_missing_responses_use_only_their_observed_entries():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 5))
    means = X[:, :2] @ rng.normal(size=(2, 18))
    Y = np.where(rng.random(means.shape) < 0.3, np.nan, means + 0.3 * rng.normal(size=means.shape))
    fit = fastsdr.fit(X, Y, missing="impute")
    assert compute_r2(means, fit.predict(X)) > 0.98  # Fitting the imputed medians would give 0.91.
    assert fit.predict_quantiles(X[:3], [0.1, 0.9]).shape == (3, 18, 2)
    assert fit.predict_cdf(X[:3], 0).shape == (3, 18)
    assert fit.marginal_effects.shape == (5, 18)


def test_dates_have_quantiles_and_thresholds():
    X, y = make_problem()
    dates = np.datetime64("2020-01-01") + (100 * y).astype("m8[D]")
    fit = fastsdr.fit(X, dates)
    median = fit.predict_quantiles(X[:1], 0.5)
    assert median.dtype == dates.dtype
    assert fit.predict_cdf(X[:1], median[0]) == pytest.approx(0.5, abs=0.06)  # the mass of one day
    with pytest.raises(TypeError, match="thresholds must be dates"):
        fit.predict_cdf(X, 3)


def test_extreme_quantiles_and_thresholds_give_the_range_of_y():
    X, y = make_problem()
    fit = fastsdr.fit(X, y)
    assert_array_equal(fit.predict_quantiles(X[:1], [0, 1]), [[y.min(), y.max()]])
    assert_array_equal(fit.predict_cdf(X[:1], [-np.inf, y.min() - 1, y.max(), np.inf]), [[0, 0, 1, 1]])
    assert fit.predict_quantiles(X[:0], [0.5]).shape == (0, 1)


def test_invalid_requests_name_the_value():
    X, y = make_problem()
    fit = fastsdr.fit(X, y)
    for quantiles, message in [([0.5, 95], "not 95"), (-0.1, "not -0.1"), (np.nan, "not nan"), ([[0.5]], "shape")]:
        with pytest.raises(ValueError, match=f"quantiles must be.*{message}"):
            fit.predict_quantiles(X, quantiles)
    with pytest.raises(ValueError, match="thresholds has a missing value at index 1"):
        fit.predict_cdf(X, [0, np.nan])
    with pytest.raises(ValueError, match="y is categorical, with the classes high, low"):
        fastsdr.fit(X, np.where(y > 1, "high", "low")).predict_quantiles(X, 0.5)
    with pytest.raises(ValueError, match="method='sir' estimates directions"):
        fastsdr.fit(X, y, "sir").predict_cdf(X, 0)


def test_stored_fit_predicts_the_same_distribution():
    X, y = make_problem()
    X[:10, 2] = -999
    fit, file = fastsdr.fit(X, y), io.BytesIO()
    fit.save(file)
    for loaded in (fastsdr.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(fit))):
        assert_array_equal(loaded.predict(X), fit.predict(X))
        assert_array_equal(loaded.predict_quantiles(X, [0.1, 0.9]), fit.predict_quantiles(X, [0.1, 0.9]))
        assert_array_equal(loaded.marginal_effects, fit.marginal_effects)


def test_three_unordered_codes_stay_classes_even_if_they_are_rare():
    rng = np.random.default_rng(0)
    y = rng.choice(3, 3000, p=[0.9, 0.09, 0.01])
    X = rng.normal(size=(3000, 3)) + np.array([[0, 0, 0], [2, 0, 0], [0, 2, 0]])[y]
    assert fastsdr.fit(X, y).classes.tolist() == [0, 1, 2]


def test_extreme_values_with_negligible_weight_do_not_affect_predictions():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(500, 3)), np.where(np.arange(500) < 20, 1e-12, 1.0)
    y = X[:, 0] + 0.3 * rng.normal(size=500)
    y[:20] += np.linspace(8, 12, 20)
    errors = fastsdr.fit(X, y, weights=weights).predict(X[20:]) - X[20:, 0]
    assert errors.std() < 0.1


def test_intervals_cover_new_rows_if_the_directions_are_overfitted():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2300, 400))
    y = X.sum(axis=1) / 20 + 0.5 * rng.normal(size=2300)
    lower, upper = fastsdr.fit(X[:300], y[:300]).predict_quantiles(X[300:], [0.05, 0.95]).T
    assert 0.86 < np.mean((lower < y[300:]) & (y[300:] < upper)) < 0.95
