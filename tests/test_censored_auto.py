"""The automatic method on right-censored times, whose censoring depends on other columns than the event does."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastsdr
from fastsdr import compiled, plot
from fastsdr._auto.hazard_regression import HazardRegression
from fastsdr._data import Response
from fastsdr._prediction.hazard import HazardLoss

COEFFICIENTS = np.array([1.0, 0.5, 0, 0, 0])


def make_data(n, seed=0, coefficients=COEFFICIENTS, log_censoring_mean=1.0):
    """Return X, times and events under proportional hazards. The censoring depends on column 3."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, len(coefficients)))
    event_times = rng.exponential(np.exp(-X @ coefficients))
    censoring_times = rng.exponential(np.exp(log_censoring_mean - 1.5 * X[:, 3]))
    return X, np.minimum(event_times, censoring_times), event_times < censoring_times


def compute_kaplan_meier_cdf(times, events, query_times):
    factors = {t: 1 - np.sum(events & (times == t)) / np.sum(times >= t) for t in times[events]}
    return np.array([1 - np.prod([factor for t, factor in factors.items() if t <= query]) for query in query_times])


@pytest.fixture(scope="module")
def data():
    return make_data(1500)


@pytest.fixture(scope="module")
def fit(data):
    X, times, events = data
    return fastsdr.fit(X, times, events=events)


def test_hazard_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    X, times, events = make_data(200)
    hazard = HazardLoss.from_response(y := Response(times.round(1), events=events), np.ones(200))
    outputs = hazard.encode_response(y)
    assert_allclose(outputs[:, :-1].mean(axis=0), 0, atol=1e-12)
    assert_array_equal(hazard.count_events(outputs).sum(axis=1), events)

    predictions, change = rng.normal(size=(2, *outputs.shape))
    low, high = (
        hazard.compute_deviances(hazard.compute_log_ratios(predictions + step * change), outputs)
        for step in (-1e-6, 1e-6)
    )
    assert_allclose((hazard.compute_errors(predictions, outputs) * change).sum(axis=1), (high - low) / 4e-6, atol=1e-3)

    model = HazardRegression(
        hazard.compute_exposures(outputs),
        hazard.count_events(outputs),
        np.full(200, 0.005),
        X,
        rng.normal(size=(200, 3, 2)),
        hazard.basis,
    )
    coefficients, change = 0.02 * rng.normal(size=(2, model.size))
    _, gradient, hessian = model.compute_derivatives(coefficients)
    low, high = (model.compute_derivatives(coefficients + step * change) for step in (-1e-4, 1e-4))
    assert_allclose(gradient @ change, (high[0] - low[0]) / 2e-4, rtol=1e-5)
    assert_allclose(hessian @ change, (high[1] - low[1]) / 2e-4, atol=1e-8)


def test_direction_is_that_of_the_event_time(fit):
    assert fastsdr.subspace_distance(fit, COEFFICIENTS[:, None]) < 0.12
    assert fit.loadings[0, 0] < 0  # A larger reduced predictor means a later event.


def test_symmetric_and_crossing_effects_are_found():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 5))
    early, late = rng.exponential(np.exp([-X[:, 0], 1 - X[:, 1] ** 2]))
    times, censoring_times = np.where(early < 0.4, early, 0.4 + late), rng.exponential(np.exp(1.5 - X[:, 3]))
    fit = fastsdr.fit(X, np.minimum(times, censoring_times), events=times < censoring_times)
    assert fastsdr.subspace_distance(fit, np.eye(5, 2)) < 0.25


@pytest.mark.parametrize("n", [500, 30_000])
def test_noise_has_dimension_zero_and_the_kaplan_meier_curve(n):
    X, times, events = make_data(n, coefficients=np.zeros(5))
    fit = fastsdr.fit(X, times := times.round(2), events=events)
    assert fit.dimension == 0
    query_times = [0.1, 0.5, 1, 2]
    assert_allclose(
        fit.predict_cdf(X[:1], query_times)[0], compute_kaplan_meier_cdf(times, events, query_times), atol=0.005
    )


def test_predictions_are_calibrated_where_kaplan_meier_is_biased():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 3))
    event_times, censoring_times = rng.exponential(np.exp(-1.5 * X[:, 0]), (2, 4000))
    times, events = np.minimum(event_times, censoring_times), event_times < censoring_times
    expected = 1 - np.exp(-np.exp(1.5 * X[:, 0]))
    assert expected.mean() - compute_kaplan_meier_cdf(times, events, [1])[0] > 0.08
    errors = fastsdr.fit(X, times, events=events).predict_cdf(X, 1) - expected
    assert abs(errors.mean()) < 0.02
    assert errors.std() < 0.04


def test_mean_quantiles_and_cdf_agree(data, fit):
    X, times, events = data
    assert fit.horizon == times[events].max()
    grid = np.linspace(0, fit.horizon, 20_000)
    cdf = fit.predict_cdf(X[:20], grid)
    assert_allclose(fit.predict(X[:20]), np.trapezoid(1 - cdf, grid), rtol=0.02)
    assert_array_equal(fit.predict_cdf(X[:20], np.inf), cdf[:, -1])
    quantiles = fit.predict_quantiles(X, 0.99)
    assert_array_equal(np.isinf(quantiles), fit.predict_cdf(X, fit.horizon) < 0.99)
    assert 0 < np.isinf(quantiles).sum() < len(X)
    assert_allclose(fit.predict_cdf(X[:20], fit.predict_quantiles(X[:20], 0.5)).diagonal(), 0.5, atol=0.02)


def test_score_is_near_that_of_the_true_model(data, fit):
    X, times, events = data
    log_ratios = X @ COEFFICIENTS
    hazard = HazardLoss.from_response(y := Response(times, events=events), np.ones(len(X)))
    outputs = hazard.encode_response(y)
    exposures, counts = hazard.compute_exposures(outputs), hazard.count_events(outputs)
    intercepts = np.log(counts.sum(axis=0) / (np.exp(log_ratios) @ exposures))
    deviance = hazard.compute_deviances(log_ratios[:, None] + intercepts, outputs).sum()
    assert fit.scores[1] == pytest.approx(1 - np.exp(deviance / events.sum()), abs=0.05)


def test_checkpoint_pickle_and_export_preserve_predictions(data, fit, tmp_path):
    X = data[0]
    fit.save(tmp_path / "fit.npz")
    for restored in fastsdr.load(tmp_path / "fit.npz"), pickle.loads(pickle.dumps(fit)):
        assert restored.horizon == fit.horizon
        assert_array_equal(restored.predict_quantiles(X, 0.99), fit.predict_quantiles(X, 0.99))
    assert compiled.predict_row(compiled.export_model(fit), X[0]) == pytest.approx(fit.predict(X[:1])[0], rel=1e-5)


def test_row_order_and_batches_do_not_change_the_fit(data, fit):
    X, times, events = data
    for order in np.argsort(times), np.lexsort([times, events]):
        assert_allclose(fastsdr.fit(X[order], times[order], events=events[order]).predict(X), fit.predict(X), rtol=1e-4)
    records = np.rec.fromarrays([events, times], names="event,time")
    streamed = fastsdr.fit_batches(
        lambda: [(X[rows], records[rows]) for rows in np.array_split(np.arange(len(X)), 3)], "auto"
    )
    assert_allclose(streamed.predict(X), fit.predict(X), rtol=1e-4)


def test_frequency_weights_equal_the_expanded_table():
    X, times, events = make_data(3000)
    table, counts = np.unique(np.c_[X[:, :4] > 0, np.ceil(times).clip(max=4), events], axis=0, return_counts=True)
    fit = fastsdr.fit(table[:, :4], table[:, 4], events=table[:, 5], frequency_weights=counts)
    expanded = table.repeat(counts, axis=0)
    expected = fastsdr.fit(expanded[:, :4], expanded[:, 4], events=expanded[:, 5])
    assert fit.dimension >= 1
    assert_allclose(fit.predict(table[:, :4]), expected.predict(table[:, :4]), rtol=1e-4)


def test_frame_with_durations_factors_splines_weights_and_clusters():
    X, times, events = make_data(400)
    frame = pd.DataFrame(
        {"a": np.where(X[:, 2] > 1.5, np.nan, X[:, 0]), "b": np.where(X[:, 1] > 0, "u", "v"), "c": X[:, 3]}
    )
    options = {"missing": "impute", "splines": True, "weights": 1 + X[:, 4] ** 2, "clusters": np.arange(400) // 2}
    days = (100 * times).astype("m8[D]")
    boot = fastsdr.bootstrap(frame, days, events=events, rng=0, resamples=50, **options)
    assert boot.fit.horizon == days[events].max()
    assert boot.interval(parameter="marginal_effects")[1][0] < 0
    assert np.isnat(boot.fit.predict_quantiles({"a": -3.0, "b": "v", "c": 0.0}, 1.0)).all()
    p_values = fastsdr.drop_one(frame, days, events=events, **options).p_value
    assert p_values[0] < 1e-4 < p_values[2]


@pytest.mark.parametrize("transform", [np.floor, np.zeros_like], ids=["mostly_zero", "all_equal"])
def test_tied_times(transform):
    X, times, events = make_data(600)
    times, events = (times, events) if transform is np.floor else (times, times < 0.5)
    fit = fastsdr.fit(X, transform(times), events=events)
    assert fit.loadings[0, 0] < -0.5
    assert fit.predict_cdf(X, 0).mean() == pytest.approx(np.mean(events & (transform(times) == 0)), abs=0.01)


def test_one_event():
    X, times, _ = make_data(60)
    for index in times.argmin(), times.argmax():
        fit = fastsdr.fit(X, times, events=np.arange(60) == index)
        assert fit.dimension == 0
        assert "1 event" in fit.notes[0]
        assert_allclose(fit.predict(X), times[index])


def test_subsample_retains_rare_events():
    X, times, events = make_data(150_000, log_censoring_mean=-8.5)
    assert events.mean() < 0.002
    assert fastsdr.subspace_distance(fastsdr.fit(X, times, events=events), COEFFICIENTS[:, None]) < 0.3


def test_more_columns_than_rows():
    X, times, events = make_data(150, coefficients=np.r_[1.5, 1.5, np.zeros(298)])
    fit = fastsdr.fit(X, times, events=events)
    assert abs(np.corrcoef(fit.transform(X)[:, 0], X[:, 0] + X[:, 1])[0, 1]) > 0.9


@pytest.mark.parametrize(("n", "p", "signal_sd", "min_skill"), [(500, 600, 1.5, 0.03), (300, 1500, 3.0, -0.03)])
def test_dense_signal_in_wide_data_is_not_predicted_worse_than_by_kaplan_meier(n, p, signal_sd, min_skill):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n + 3000, p))
    event_times = rng.exponential(np.exp(-signal_sd * X.sum(axis=1) / p**0.5))
    censoring_times = rng.exponential(3, len(X))
    times, events = np.minimum(event_times, censoring_times)[:n], (event_times < censoring_times)[:n]
    fit = fastsdr.fit(X[:n], times, events=events)
    edges = np.quantile(times[events], [0.2, 0.4, 0.6, 0.8])
    intervals = np.searchsorted(edges, event_times[n:])
    probabilities = np.diff(fit.predict_cdf(X[n:], edges), prepend=0, append=1)[np.arange(3000), intervals]
    baseline = np.diff(compute_kaplan_meier_cdf(times, events, edges), prepend=0, append=1)[intervals]
    assert np.log(probabilities / baseline).mean() > min_skill
    assert fit.scores[fit.dimension] >= 0


def test_mistyped_event_time_is_censored_with_a_note(data, fit):
    X, times, events = data
    times = times.copy()
    times[np.flatnonzero(events)[0]] = 1e9
    mistyped = fastsdr.fit(X, times, events=events)
    assert mistyped.horizon == fit.horizon
    assert any("1 isolated event time as censored" in note for note in mistyped.notes)


def test_intervals_cover_the_true_loadings_and_effects():
    X, times, events = make_data(4000)
    boot = fastsdr.bootstrap(X, times, events=events, rng=0, resamples=200)
    lower, upper = (limits[:, 0] for limits in boot.interval(0.99))
    expected = -COEFFICIENTS / np.linalg.norm(COEFFICIENTS)
    assert ((lower < expected) & (expected < upper) & (upper - lower < 0.15)).all()
    rates, horizon = np.exp(X @ COEFFICIENTS), boot.fit.horizon
    expected = COEFFICIENTS * np.mean(horizon * np.exp(-rates * horizon) + np.expm1(-rates * horizon) / rates)
    lower, upper = boot.interval(0.99, parameter="marginal_effects")
    assert ((lower < expected) & (expected < upper) & (upper - lower < 1)).all()


def test_effect_that_begins_late_is_not_exaggerated():
    z_scores = []
    for rng in map(np.random.default_rng, range(16)):
        X = rng.normal(size=(500, 3))
        early, late = rng.exponential(np.exp(-X[:, :2].T * [[1.3], [1.4]]))
        event_times = np.where(early < 0.4, early, 0.4 + late)
        censoring_times = rng.exponential(np.exp(1 - 1.7 * X[:, 2]))
        times, events = np.minimum(event_times, censoring_times), event_times < censoring_times
        boot = fastsdr.bootstrap(X, times, events=events, dimension=2, rng=0, resamples=10)
        rates, duration = np.exp(1.4 * X[:, 1]), boot.fit.horizon - 0.4
        slopes = 1.4 * (duration * np.exp(-rates * duration) + np.expm1(-rates * duration) / rates)
        expected = np.mean(np.exp(-0.4 * np.exp(1.3 * X[:, 0])) * slopes) * X[:, 1].std()
        lower, upper = (limits[1] for limits in boot.interval(0.95, parameter="marginal_effects"))
        z_scores.append(((lower + upper) / 2 - expected) / ((upper - lower) / 4))
    assert abs(np.mean(z_scores)) < 0.5, np.mean(z_scores)


def test_drop_one_ignores_a_column_that_affects_only_the_censoring(data):
    X, times, events = data
    result = fastsdr.drop_one(X, times, events=events)
    assert result.p_value[:2].max() < 1e-10
    assert result.p_value[2:].min() > 0.01
    assert result.statistic[0] > result.statistic[1] > 0.03 > abs(result.statistic[2:]).max()


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_plots(data, fit, method):
    X, times, events = data
    fit = fit if method == "auto" else fastsdr.fit(X, times, method, events=events)
    censored, observed = plot.reduced(fit, X, times, events=events).collections[:2]
    assert_array_equal(censored.get_offsets()[:, 1], times[~events])
    assert_array_equal(observed.get_offsets()[:, 1], times[events])

    lines = plot.survival(fit, X, times, events=events, group_count=2).lines
    assert len(lines) == (4 if method == "auto" else 2)
    u = fit.transform(X)[:, 0]
    rows, (grid, curve) = u < np.median(u), lines[0].get_data()
    assert_allclose(curve[:5], 1 - compute_kaplan_meier_cdf(times[rows], events[rows], grid[:5]))
    if method == "auto":
        assert_allclose(lines[1].get_ydata()[:5], curve[:5], atol=0.05)

    for draw in plot.slices, plot.residuals:
        with pytest.raises(ValueError, match="would treat censored times as observed"):
            draw(fit, X, times)
    for draw in plot.reduced, plot.survival:
        with pytest.raises(ValueError, match="needs events"):
            draw(fit, X, times)
    plt.close("all")
