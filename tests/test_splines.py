"""Test `splines=True`: the basis, the statistics per variable, and every interface that accepts it."""

import io
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import fastsdr
from fastsdr._auto.stepwise_selection import select_columns
from fastsdr._data import validate_dataset
from fastsdr._data.splines import QuantileSummary, choose_basis_size

NO_WEIGHTS = np.empty(0)


def compute_mean(X):
    return np.sin(3 * X[:, 0]) + X[:, 1] ** 2 / 2 - X[:, 2]


def generate_data(row_count=1500, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 5))
    return X, compute_mean(X) + 0.3 * rng.normal(size=row_count)


def make_spline(values, weights=NO_WEIGHTS):
    return QuantileSummary.from_column(values, weights, 1.0).to_spline(0)


def encode_columns(X, **options):
    return validate_dataset(X, np.zeros(X.shape[0]), splines=True, **options).X


def compute_contribution(fit, X, column):
    """Return the part of the reduced predictors that varies with `column`, using only `transform`."""
    varied = np.tile(np.median(X, axis=0), (len(X), 1))
    varied[:, column] = X[:, column]
    return fit.transform(varied)


@pytest.fixture(scope="module")
def data():
    return generate_data()


@pytest.fixture(scope="module")
def auto_fit(data):
    return fastsdr.fit(*data, splines=True, dimension=1)


def test_basis_is_cumulative_and_has_continuous_derivative():
    spline = make_spline(np.random.default_rng(0).normal(size=2000))
    assert spline.width == choose_basis_size(2000)
    x, step = np.linspace(-5, 5, 100_001, retstep=True)
    basis = spline.compute_basis(x)
    assert (basis[x <= spline.nodes[0]] == 0).all()
    assert_allclose(basis[x >= spline.nodes[-1]], 1)
    slopes = np.diff(basis, axis=0) / step
    assert slopes.min() > -1e-9
    assert abs(np.diff(slopes, axis=0)).max() < 0.01 * slopes.max()


def test_knots_are_weighted_quantiles():
    values = np.linspace(0, 1, 5000)
    spline = make_spline(values, values)
    tail_probability = 0.5 / (spline.width + 1)
    assert_allclose(
        np.square([spline.nodes[0], spline.nodes[-1]]), [tail_probability, 1 - tail_probability], atol=0.002
    )


def test_point_mass_uses_one_knot():
    rng = np.random.default_rng(0)
    spline = make_spline(rng.exponential(size=20_000) * (rng.random(20_000) < 0.1))
    assert spline.width == choose_basis_size(20_000)
    assert spline.nodes[0] == 0


@pytest.mark.parametrize("distinct_count", [1, 2, 3, 4, 7, 8, 9, 10, 30])
def test_discrete_column_is_not_collinear_with_its_basis(distinct_count):
    X = (np.arange(1500) % distinct_count)[:, None] ** 2.0
    encoded = encode_columns(X).take(slice(None))
    assert encoded.shape[1] == max(min(distinct_count - 1, choose_basis_size(1500) + 1), 1)
    assert np.linalg.matrix_rank(encoded - encoded.mean(axis=0)) == encoded.shape[1] - (distinct_count == 1)


def test_sparse_columns_stay_linear(data):
    assert encode_columns(csr_array(data[0])).p == 5


def test_merged_summaries_give_knots_of_all_rows():
    values = np.sort(np.random.default_rng(0).lognormal(size=20_000))
    summary, *others = (QuantileSummary.from_column(batch, NO_WEIGHTS, 1.0) for batch in np.split(values, 20))
    for other in others:
        summary = summary.merge(other)
    assert_allclose(summary.to_spline(0).nodes, make_spline(values).nodes, rtol=0.02)


def test_fit_predicts_additive_function(auto_fit):
    X, _ = generate_data(seed=1)
    assert np.median(abs(auto_fit.predict(X) - compute_mean(X))) < 0.12


def test_fit_is_invariant_to_row_order_and_units(data):
    X, y = data
    rng = np.random.default_rng(1)
    weights, order = rng.integers(1, 4, len(y)) / 7, rng.permutation(len(y))
    rescaled = X * [1e-30, 0.1, 1, 7, 1e30] + [0, 5, -100, 0, 0]
    expected = fastsdr.fit(X, y, "sir", dimension=1, weights=weights, splines=True)
    actual = fastsdr.fit(rescaled[order], y[order], "sir", dimension=1, weights=weights[order], splines=True)
    assert_allclose(actual.transform(rescaled), expected.transform(X), atol=1e-7)
    assert_allclose(actual.loadings, expected.loadings, atol=1e-7)


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_loadings_and_correlations_describe_whole_variables(data, auto_fit, method):
    X, y = data
    fit = auto_fit if method == "auto" else fastsdr.fit(X, y, method, dimension=2, splines=True)
    assert len(fit.directions) == len(fit.mean) == len(fit.sd) == len(fit.feature_names) > 5
    assert fit.loadings.shape == fit.correlations.shape == (5, fit.dimension)
    reduced = fit.transform(X)
    for j in range(3):
        for k, contribution in enumerate(compute_contribution(fit, X, j).T):
            loading = np.copysign(contribution.std(), np.corrcoef(contribution, X[:, j])[0, 1])
            assert fit.loadings[j, k] == pytest.approx(loading, abs=0.002)
            assert fit.correlations[j, k] == pytest.approx(
                np.corrcoef(contribution / loading, reduced[:, k])[0, 1], abs=0.005
            )
    assert fit.inverse_transform(reduced).shape == X.shape
    assert {0, 1, 2} <= set(fit.selected) <= set(range(5))


def test_marginal_effects_match_finite_differences(data):
    X, y = data
    fit = fastsdr.fit(X, y + np.tanh(3 * X[:, 3]), splines=True, dimension=1)
    steps = 0.05 * np.diag(X.std(axis=0))
    expected = [(fit.predict(X + step) - fit.predict(X - step)).mean() / 0.1 for step in steps]
    assert expected[3] > 0.6
    assert_allclose(fit.marginal_effects, expected, atol=0.02)


def test_outlier_is_replaced_in_basis_columns(data):
    X, y = data
    X = X.copy()
    X[:3, 0] = -999
    fit = fastsdr.fit(X, y, splines=True, dimension=1)
    imputed = X[:3].copy()
    imputed[:, 0] = np.sort(X[:, 0])[len(X) // 2]
    assert_allclose(fit.transform(X[:3]), fit.transform(imputed), atol=1e-9)
    assert abs(fit.loadings[0, 0]) == pytest.approx(compute_contribution(fit, X[3:], 0).std(), rel=0.02)


def test_frame_with_factor_and_missing_values(data):
    pd = pytest.importorskip("pandas")
    X, y = data
    frame = pd.DataFrame({"color": np.where(X[:, 4] > 0, "red", "blue"), "a": X[:, 0], "b": X[:, 1], "c": X[:, 2]})
    frame.loc[::10, "a"] = np.nan
    fit = fastsdr.fit(frame, y, splines=True, missing="impute", dimension=1)
    assert fit.feature_names[2:7] == ("a", "b", "c", "a=(missing)", "a=(spline 1)")
    assert fit.loadings.shape == (6, 1)
    assert fit.marginal_effects.shape == (6,)
    assert len(fit.to_frame()) == 5
    assert "Splines: 3 columns" in repr(fit)
    assert "(spline" not in repr(fit)
    assert np.isfinite(fit.predict(frame)).all()


def test_stepwise_selection_takes_basis_only_for_curved_variable():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 8))
    y = np.cos(4 * X[:, 0]) + X[:, 1] + 0.3 * rng.normal(size=1500)
    table = encode_columns(X)
    encoded = table.take(slice(None))
    encoded = (encoded - encoded.mean(axis=0)) / encoded.std(axis=0)
    groups, splines = table.schema.get_variable_indices(), table.encoding.spline_indices
    selected = select_columns(encoded, np.arange(1500), y[:, None], np.ones(1500), groups, 1, 4, splines)
    assert selected.tolist() == sorted([1, *splines[0]])


def test_hypothesis_tests_treat_spline_as_one_variable():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800, 3))
    y = np.cos(3 * X[:, 0]) + 0.5 * X[:, 1] + 0.5 * rng.normal(size=800)
    for method in ("sir", "auto"):
        assert (fastsdr.drop_one(X, y, method, splines=True).p_value < 0.01).tolist() == [True, True, False]
    assert fastsdr.coordinate_test(X, y, "sir", drop=0).p_value > 0.01
    assert fastsdr.coordinate_test(X, y, "sir", drop=0, splines=True).p_value < 1e-6
    assert fastsdr.backward_select(X, y, "sir", splines=True).kept == (0, 1)
    assert fastsdr.dimension_test(X, y, "sir", splines=True).p_value[0] < 1e-6


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_bootstrap_intervals_exclude_zero_only_for_relevant_variables(method):
    result = fastsdr.bootstrap(*generate_data(600), method, dimension=1, splines=True, resamples=20, rng=0)
    assert result.loadings.shape == (20, 5, 1)
    low, high = result.interval(0.95)
    assert (low * high > 0)[:, 0].tolist() == [True, True, True, False, False]
    assert "(spline" not in repr(result)


@pytest.mark.parametrize("method", ["save", "doc", "directional", "cume", "phd_y", "phd_residual", "ols_phd"])
def test_named_method_equals_fit_to_expanded_columns(method):
    X, y = generate_data(400)
    fit = fastsdr.fit(X, y, method, dimension=1, splines=True)
    expected = fastsdr.fit(encode_columns(X).take(slice(None)), y, method, dimension=1)
    assert_allclose(fit.directions, expected.directions, atol=1e-6)


def test_subspace_distance_compares_fits_with_and_without_splines(data, auto_fit):
    X, y = data
    linear_fit = fastsdr.fit(X, y, "sir", dimension=1)
    correlation = np.corrcoef(auto_fit.transform(X)[:, 0], linear_fit.transform(X)[:, 0])[0, 1]
    assert fastsdr.subspace_distance(auto_fit, linear_fit, X) == pytest.approx(np.sqrt(1 - correlation**2))


def test_checkpoint_and_pickle_keep_splines(data, auto_fit):
    file = io.BytesIO()
    auto_fit.save(file)
    file.seek(0)
    for restored in (fastsdr.load(file), pickle.loads(pickle.dumps(auto_fit))):
        assert_array_equal(restored.predict(data[0]), auto_fit.predict(data[0]))
        assert_array_equal(restored.loadings, auto_fit.loadings)


def test_loadings_plot_has_one_bar_per_variable(auto_fit):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    from fastsdr import plot

    axes = plot.loadings(auto_fit, ax=figure.subplots())
    assert sorted(label.get_text() for label in axes.get_yticklabels()) == [f"x{j}" for j in range(5)]


def test_partial_dependence_follows_spline(data, auto_fit):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    from fastsdr import plot

    panels = {axes.get_xlabel(): axes for axes in plot.partial_dependence(auto_fit, data[0], ax=figure.subplots(3))}
    assert sorted(panels) == ["x0", "x1", "x2"]
    grid, averages = panels["x0"].lines[0].get_data()
    assert np.corrcoef(np.sin(3 * grid), averages)[0, 1] > 0.9


@pytest.mark.parametrize("interface", ["fit_batches", "dask"])
def test_stream_is_close_to_in_memory_fit(data, auto_fit, interface):
    X, y = data
    if interface == "dask":
        da = pytest.importorskip("dask.array")
        from fastsdr.dask import fit as fit_partitions

        fit = fit_partitions(da.from_array(X, (400, 5)), da.from_array(y, 400), splines=True, dimension=1)
    else:
        fit = fastsdr.fit_batches(lambda: zip(np.split(X, 3), np.split(y, 3)), splines=True, dimension=1)
    assert fit.feature_names == auto_fit.feature_names
    assert_allclose(fit.loadings, auto_fit.loadings, atol=0.02)
    assert_allclose(fit.marginal_effects, auto_fit.marginal_effects, atol=0.02)
    differences = fit.predict_quantiles(X, [0.1, 0.9]) - auto_fit.predict_quantiles(X, [0.1, 0.9])
    assert abs(differences).mean() < 0.03


def test_sklearn_regressor_matches_fit(data, auto_fit):
    pytest.importorskip("sklearn")
    from fastsdr.sklearn import SDRRegressor

    X, y = data
    regressor = SDRRegressor(1, splines=True)
    assert not hasattr(regressor, "marginal_effects_")
    regressor.fit(X, y)
    assert_allclose(regressor.marginal_effects_, auto_fit.marginal_effects)
    assert_allclose(regressor.predict_quantiles(X, [0.1, 0.9]), auto_fit.predict_quantiles(X, [0.1, 0.9]))
    assert_allclose(regressor.predict_cdf(X, 0.0), auto_fit.predict_cdf(X, 0.0))
    regressor.fit(X[:200], y[:200, None])
    assert regressor.predict_quantiles(X[:4], [0.1, 0.9]).shape == (4, 1, 2)
    assert regressor.predict_cdf(X[:4], 0.0).shape == (4, 1)


def test_sklearn_classifier_effects_follow_classes():
    pytest.importorskip("sklearn")
    from fastsdr.sklearn import SDRClassifier

    X, y = generate_data(400)
    labels = np.where(y > 0.5, "high", "low")
    labels[:5] = "a"
    classifier = SDRClassifier(1, splines=True).fit(X, labels, sample_weight=labels != "a")
    assert np.sign(classifier.marginal_effects_[2]).tolist() == [0, -1, 1]


def test_partial_fit_refuses_splines(data):
    pytest.importorskip("sklearn")
    from fastsdr.sklearn import SIR

    estimator = SIR(1, splines=True).fit(*data)
    with pytest.raises(AttributeError) as error:
        estimator.partial_fit(*data)
    assert "splines=True needs two passes" in str(error.value.__cause__)
    with pytest.raises(ValueError, match="splines"):
        estimator.set_params(splines=False).partial_fit(*data)


@pytest.mark.parametrize("value", [1, "yes", None])
def test_splines_must_be_boolean(data, value):
    with pytest.raises(TypeError, match=f"splines must be True or False, not {value!r}"):
        fastsdr.fit(*data, splines=value)
    with pytest.raises(TypeError, match="splines must be True or False"):
        fastsdr.fit_batches(lambda: [data], splines=value)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_value_is_reported_in_its_input_column(data, value):
    X = data[0].copy()
    X[7, 3] = value
    with pytest.raises(ValueError, match=r"row 7, column 3"):
        fastsdr.fit(X, data[1], "sir", splines=True)


def test_basis_columns_are_unused_if_they_do_not_improve_held_out_loss():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 5))
    fit = fastsdr.fit(X, X @ [1, 2, 3, 4, 5] + rng.normal(size=600), splines=True, select=False)
    assert fit.directions[:5].all()
    assert len(fit.directions) > 5
    assert not fit.directions[5:].any()
