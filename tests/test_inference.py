"""Test the dimension tests, coordinate tests and permutation tests, and their null distributions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import fastsdr
from asv_bench.studies import chapter6, designs
from fastsdr._data import Options, validate_dataset
from fastsdr._estimators import ols_phd
from fastsdr._inference import fourth_moment_kernels, fourth_moments, null_distributions, sir_test
from fastsdr._kernels.chi_square_tail import compute_weighted_chi_square_tail
from fastsdr._moments.source import InMemorySource

from . import reference_implementations
from .helpers import METHODS_WITH_TEST, NAMED_METHODS, assert_close, make_problem, make_slice_options

CUTS = [-0.3, 0.5, 1.2, 2.5]
# The methods that have one large-sample test; "directional" and "ols_phd" combine two.
SINGLE_TEST_METHODS = ["sir", "save", "doc", "phd_y", "phd_residual"]
QUADRATURE_TOLERANCE = 1e-7  # The relative error allowed for the numerical integration of a tail probability.
P_VALUE_TOLERANCE = 1e-6  # A small tail probability also amplifies the relative rounding error of its statistic.


def make_skewed_problem(n=500, p=4, is_weighted=False, seed=0):
    """Return gamma-distributed X, a y with a linear and a quadratic direction, and weights or None."""
    rng = np.random.default_rng(seed)
    X = rng.gamma(4, size=(n, p)) / 2 - 2
    return X, 0.4 * X[:, 0] + 0.4 * X[:, 1] ** 2 + rng.normal(size=n), 1 + X[:, -1] ** 2 / 2 if is_weighted else None


@pytest.fixture
def disable_corrections(monkeypatch):
    """Use the published null distributions. test_type_one_error.py tests the finite-sample corrections."""
    monkeypatch.setattr(null_distributions, "_correct_any_null_mean", lambda null, *_: null)
    monkeypatch.setattr(
        null_distributions, "CORRECTIONS", null_distributions.CORRECTIONS._replace(min_variance_fraction=1.0)
    )


def assert_matches_reference(statistic, p_value, reference_test):
    """Assert that `statistic` and `p_value` match `reference_test`, a statistic and its null's chi-square weights."""
    expected_statistic, null_weights = reference_test
    assert statistic == pytest.approx(expected_statistic, rel=1e-9)  # Rounding error.
    assert p_value == pytest.approx(
        compute_weighted_chi_square_tail(expected_statistic, null_weights, 1.0), rel=P_VALUE_TOLERANCE, abs=1e-200
    )


@pytest.mark.parametrize("method", SINGLE_TEST_METHODS)
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize(("n", "p"), [(300, 2), (500, 4), (900, 11)])
def test_general_dimension_test_matches_reference(method, is_weighted, n, p, disable_corrections):
    X, y, weights = make_skewed_problem(n, p, is_weighted)
    test = fastsdr.dimension_test(X, y, method, weights=weights, **make_slice_options(method, CUTS))
    reference = reference_implementations.Problem(X, y, CUTS, weights)
    assert test.df is None
    assert not test.approximate
    assert len(test.statistic) == min(p, 4 if method == "sir" else 10)
    for m, (statistic, p_value) in enumerate(zip(test.statistic, test.p_value)):
        assert_matches_reference(statistic, p_value, reference.compute_general_test(method, m))


@pytest.mark.parametrize("method", SINGLE_TEST_METHODS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_normal_theory_dimension_test_matches_chi_square(method, is_weighted):
    X, y, weights = make_skewed_problem(is_weighted=is_weighted)
    test = fastsdr.dimension_test(X, y, method, null="normal", weights=weights, **make_slice_options(method, CUTS))
    df = {"sir": [16, 9, 4, 1], "save": [40, 24, 12, 4], "doc": [40, 24, 12, 4]}.get(method, [10, 6, 3, 1])
    assert test.df.tolist() == df
    assert_close(
        test.statistic,
        [reference_implementations.Problem(X, y, CUTS, weights).compute_general_test(method, m)[0] for m in range(4)],
    )
    assert_allclose(test.p_value, stats.chi2.sf(test.statistic, df), rtol=QUADRATURE_TOLERANCE)


@pytest.mark.parametrize("method", SINGLE_TEST_METHODS)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_cumulant_approximation_is_close_to_exact_null(method, is_weighted, monkeypatch, disable_corrections):
    X, y, weights = make_skewed_problem(20_000, 11, is_weighted)
    y = np.random.default_rng(1).normal(size=len(y)) + 0.02 * X[:, 0] ** 2
    exact = fastsdr.dimension_test(X, y, method, weights=weights)
    for module in (fourth_moment_kernels, sir_test):
        monkeypatch.setattr(module, "MAX_WEIGHT_COUNT", 0)
    # The exact null omits this term. test_phd_corrects_for_error_in_leading_eigenvector covers it.
    monkeypatch.setattr(fourth_moments, "estimate_eigenvector_error_bias", lambda *_: 0.0)
    estimated = fastsdr.dimension_test(X, y, method, weights=weights)
    assert estimated.approximate
    assert_close(estimated.statistic, exact.statistic)
    # The tolerance covers the approximation error and the sampling error of the estimated cumulants.
    assert_allclose(estimated.p_value, exact.p_value, atol=0.07)


@pytest.mark.parametrize("method", SINGLE_TEST_METHODS)
def test_cumulant_approximation_is_invariant_to_row_order_and_units(method):
    X, y = make_problem(3000, 40)
    order = np.random.default_rng(0).permutation(3000)
    first, second = (
        fastsdr.dimension_test(*data, method, max_dimension=2)
        for data in [(X, y), (X[order] * np.arange(1, 41) + 5, 3 * y[order])]
    )
    assert first.approximate
    assert_allclose(first.p_value, second.p_value, rtol=P_VALUE_TOLERANCE)


@pytest.mark.parametrize("method", SINGLE_TEST_METHODS)
def test_null_p_values_are_approximately_uniform_at_large_p(method):
    rng = np.random.default_rng(0)
    p_values = [
        fastsdr.dimension_test(rng.normal(size=(700, 35)), rng.normal(size=700), method, max_dimension=0).p_value[0]
        for _ in range(60)
    ]
    # Uniform p-values have mean 0.5 and standard deviation 0.29. The mean of 60 has standard error 0.037.
    assert 0.35 < np.mean(p_values) < 0.65
    assert np.std(p_values) > 0.2


@pytest.mark.parametrize("method", METHODS_WITH_TEST)
def test_fit_stops_at_first_nonsignificant_test(method):
    X, y = make_problem(3000)
    fit, test = fastsdr.fit(X, y, method, alpha=0.001), fastsdr.dimension_test(X, y, method)
    assert fit.dimension == (1 if method in ("sir", "phd_y", "phd_residual") else 2)
    assert_close(fit.test.p_value, test.p_value[: len(fit.test.p_value)])
    assert fit.test.p_value[-1] > 0.001 >= fit.test.p_value[:-1].max()
    assert "p-value" in str(fit)


@pytest.mark.parametrize("method", SINGLE_TEST_METHODS)
def test_corrections_leave_p_values_unchanged_on_normal_data(method):
    X, y = make_problem(2000)
    test = fastsdr.dimension_test(X, y, method, **make_slice_options(method, 5))
    reference = reference_implementations.Problem(X, y, reference_implementations.compute_quantile_cuts(y, 5))
    for m, (statistic, p_value) in enumerate(zip(test.statistic, test.p_value)):
        assert_matches_reference(statistic, p_value, reference.compute_general_test(method, m))


@pytest.mark.parametrize("method", sorted(set(NAMED_METHODS) - set(METHODS_WITH_TEST)))
def test_method_without_asymptotic_test_uses_permutation_test(method):
    X, y = make_problem(1000)
    fit = fastsdr.fit(X, y, method)
    assert (fit.dimension, fit.test.null, fit.test.p_value[0]) == (1, "permutation", 1 / 200)
    assert fastsdr.dimension_test(X, y, method, max_dimension=0, rng=0).null == "permutation"
    assert fastsdr.fit(X, y[::-1], method).dimension == 0
    with pytest.raises(ValueError, match="no large-sample test"):
        fastsdr.dimension_test(X, y, method, null="general")


def test_directional_applies_bonferroni_correction_to_sir_and_save_tests():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 5))
    for y, component_method in [
        (0.2 * X[:, 0] + rng.normal(size=400), "sir"),
        (X[:, 0] ** 2 + 2 * rng.normal(size=400), "save"),
    ]:
        combined_p_value, component_p_value = (
            fastsdr.dimension_test(X, y, method, slices=5).p_value[0] for method in ("directional", component_method)
        )
        assert combined_p_value == pytest.approx(2 * component_p_value)


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("d", [0, 1, 2])
def test_trend_p_value_matches_reference(is_weighted, d):
    X, y, weights = make_skewed_problem(is_weighted=is_weighted)
    analysis = ols_phd.OLS_PHD.estimator.analyze(InMemorySource(validate_dataset(X, y, weights)), Options(), True)
    expected = stats.chi2.sf(reference_implementations.Problem(X, y, (), weights).compute_trend_statistic(d), 4 - d)
    assert ols_phd.compute_trend_p_value(analysis, d) == pytest.approx(expected, rel=P_VALUE_TOLERANCE, abs=0)


@pytest.mark.parametrize("example", designs.THESIS_MODELS)
def test_ols_phd_selects_true_dimension_of_thesis_examples(example):
    rng = np.random.default_rng(0)
    samples = [designs.draw_problem(rng, designs.THESIS_MODELS[example], n=400, p=5) for _ in range(300)]
    is_correct = [fastsdr.fit(X, y, "ols_phd").dimension == directions.shape[1] for X, y, directions in samples]
    # Tests at the 5% level select the true dimension in about 95% of runs; 300 runs have a standard error of 1.3%.
    assert np.mean(is_correct) >= 0.92


@pytest.mark.parametrize("method", METHODS_WITH_TEST)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_permutation_test_is_reproducible_and_close_to_general_test(method, is_weighted):
    X, y = make_problem(1500)
    options = {"weights": 1 + X[:, 3] ** 2 / 4 if is_weighted else None, "max_dimension": 2}
    test = fastsdr.dimension_test(X, y, method, null="permutation", resamples=299, rng=1, threads=1, **options)
    threaded = fastsdr.dimension_test(
        X, y, method, null="permutation", resamples=299, rng=np.random.default_rng(1), threads=3, **options
    )
    general = fastsdr.dimension_test(X, y, method, **options)
    assert np.array_equal(test.p_value, threaded.p_value)
    assert_close(test.statistic, general.statistic)
    assert test.p_value[0] == 1 / 300
    if method not in ("directional", "phd_y") and not (is_weighted and "phd" in method):
        # The tolerance covers the Monte Carlo error of 299 permutations (up to 0.03) and the asymptotic approximation.
        assert test.p_value[2] == pytest.approx(general.p_value[2], abs=0.15)
    assert test.p_value[2] > 0.02


def test_permutation_p_values_are_uniform_under_null():
    rng = np.random.default_rng(0)
    results = [
        fastsdr.dimension_test(
            rng.exponential(size=(40, 2)), rng.normal(size=40), "directional", null="permutation", resamples=4, rng=rng
        )
        for _ in range(500)
    ]
    counts = np.bincount([round(5 * result.p_value[0]) for result in results], minlength=6)[1:]
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize("weights_depend_on", ["X", "y"])
def test_weighted_permutation_p_values_are_uniform_under_null(weights_depend_on):
    """Weights that depend on X change the quantiles of each permutation; those that depend on y move with y."""
    rng, counts = np.random.default_rng(0), np.zeros(5)
    for _ in range(1500):
        X, y = rng.normal(size=(100, 2)), rng.normal(size=100)
        weights, slices = (np.exp(X[:, 0]), 5) if weights_depend_on == "X" else (np.where(y > 0.8, 30.0, 1.0), [0, 0.8])
        options = {"weights": weights, "slices": slices, "resamples": 4, "max_dimension": 0, "rng": rng}
        counts[round(5 * fastsdr.dimension_test(X, y, "sir", null="permutation", **options).p_value[0]) - 1] += 1
    assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("method", ["sir", "save"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_general_coordinate_test_matches_reference(method, is_weighted, disable_corrections):
    X, y, weights = make_skewed_problem(is_weighted=is_weighted)
    reference, options = reference_implementations.Problem(X, y, CUTS, weights), {"slices": CUTS, "weights": weights}
    for drop in ([2], [0, 3], [1, 2, 3]):
        test = fastsdr.coordinate_test(X, y, method, drop=drop, **options)
        assert_matches_reference(test.statistic, test.p_value, reference.compute_coordinate_test(method, drop))
    table = fastsdr.drop_one(X, y, method, **options)
    for j in range(4):
        assert_matches_reference(table.statistic[j], table.p_value[j], reference.compute_coordinate_test(method, [j]))


def test_normal_theory_coordinate_test_matches_chi_square_null():
    X, y, _ = make_skewed_problem(p=3)
    sir, save = (
        fastsdr.coordinate_test(X, y, method, drop=[1, 2], null="normal", slices=CUTS) for method in ("sir", "save")
    )
    weights = 1 - np.r_[reference_implementations.Problem(X, y, CUTS).spectrum("sir")[0], 0]
    assert sir.p_value == pytest.approx(
        compute_weighted_chi_square_tail(sir.statistic, weights, 2.0), rel=QUADRATURE_TOLERANCE, abs=0
    )
    assert save.p_value == pytest.approx(stats.chi2.sf(save.statistic, 4 * 3), rel=QUADRATURE_TOLERANCE, abs=0)
    table = fastsdr.drop_one(X, y, "save", null="normal", slices=CUTS)
    assert_allclose(table.p_value, stats.chi2.sf(table.statistic, 4), rtol=QUADRATURE_TOLERANCE)


@pytest.mark.parametrize("method", ["sir", "save"])
def test_duplicate_columns_are_aliased_individually_but_not_jointly(method):
    X, y, _ = make_skewed_problem()
    redundant_X = np.c_[X, X[:, 0], np.ones(500)]
    table = fastsdr.drop_one(redundant_X, y, method)
    assert table.aliased.tolist() == [True, False, False, False, True, True]
    assert str(table).count("aliased") == 3
    assert fastsdr.coordinate_test(redundant_X, y, method, drop=4).aliased
    assert fastsdr.backward_select(redundant_X, y, method).dropped[:2] == (5, 4)
    joint, single = (
        fastsdr.coordinate_test(redundant_X, y, method, drop=[0, 4]),
        fastsdr.coordinate_test(X, y, method, drop=0),
    )
    assert (joint.statistic, joint.p_value) == pytest.approx((single.statistic, single.p_value))


@pytest.mark.parametrize("method", ["sir", "save"])
def test_backward_selection_matches_repeated_drop_one(method):
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.normal(size=(1500, 5)), columns=list("abcde"))
    y = frame.b / (0.5 + (frame.d + 1.5) ** 2) + 0.1 * rng.normal(size=1500)
    selection = fastsdr.backward_select(frame, y, method)
    assert selection.kept == ("b", "d")
    for name, p_value in zip(selection.dropped, selection.p_value):
        table = fastsdr.drop_one(frame, y, method)
        assert (table.predictors[table.p_value.argmax()], table.p_value.max()) == (name, pytest.approx(p_value))
        assert fastsdr.coordinate_test(frame, y, method, drop=name).p_value == pytest.approx(p_value)
        frame = frame.drop(columns=name)


def test_doc_ignores_predictor_that_is_constant_within_classes():
    X, y = make_problem()
    labels = np.digitize(y, [0.5, 1.5])
    with_label, without_label = (
        fastsdr.dimension_test(predictors, labels, "doc") for predictors in (np.c_[X, labels], X)
    )
    assert_close(with_label.statistic, np.r_[without_label.statistic, 0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: fastsdr.dimension_test(X, y, "auto"), "one of"),
        (lambda X, y: fastsdr.dimension_test(X, y, "sir", null="exact"), "'general', 'normal', 'permutation'"),
        (lambda X, y: fastsdr.dimension_test(X, y, "directional", null="normal"), "no normal-theory test"),
        (lambda X, y: fastsdr.dimension_test(X, y, "sir", slices=3, max_dimension=2), "at most 1"),
        (lambda X, y: fastsdr.dimension_test(X, y, "sir", resamples=0), "at least 1"),
        (lambda X, y: fastsdr.dimension_test(X[:3], y[:3], "sir"), "shrinkage"),
        (lambda X, y: fastsdr.coordinate_test(X, y, "doc", drop=0), "'sir', 'save'"),
        (lambda X, y: fastsdr.coordinate_test(X, y, "sir", drop=["age"]), "column indices below 4"),
        (lambda X, y: fastsdr.coordinate_test(X, y, "sir", drop=[]), "at least one"),
    ],
)
def test_invalid_arguments_raise_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call(*make_problem())


@pytest.mark.parametrize("example", designs.THESIS_MODELS)
@pytest.mark.parametrize("method", chapter6.METHODS)
def test_simulation_reproduces_thesis_chapter_6(example, method):
    X, y = chapter6.simulate_example(example)
    counts, cosines = chapter6.summarize_fits(example, method, chapter6.fit_all(X, y, method))
    published_counts, published_cosines = chapter6.THESIS_MODELS[example, method]
    # The standard error of the difference between two binomial counts, each of 1000 runs.
    standard_error = np.sqrt((counts + published_counts) * (1 - (counts + published_counts) / 2000))
    assert (abs(counts - published_counts) <= 3 * standard_error + 1).all()
    for cosine, (mean, sd) in zip(cosines, published_cosines):
        # About three standard errors of a difference of means, plus the rounding of the published value.
        assert cosine == pytest.approx(mean, abs=0.15 * sd + (5e-4 if sd > 1e-3 else 1e-7))


def count_false_positives(draw_data, method, run_count=100):
    """Return how many fits select a positive dimension. `draw_data(rng)` returns X, an independent y and weights."""
    rng = np.random.default_rng(0)
    return sum(
        fastsdr.fit(*data[:2], method, weights=data[2]).dimension > 0
        for data in (draw_data(rng) for _ in range(run_count))
    )


@pytest.mark.parametrize(
    ("method", "draw_data"),
    [
        ("ols_phd", lambda rng: (rng.normal(size=(100, 20)), rng.normal(size=100), None)),
        ("ols_phd", lambda rng: (rng.random((500, 10)) < 0.01, rng.normal(size=500), None)),
        ("save", lambda rng: (np.arange(400)[:, None] % 2, rng.normal(size=400), None)),
        ("directional", lambda rng: (rng.integers(0, 2, (400, 1)), rng.normal(size=400), None)),
        ("sir", lambda rng: (rng.normal(size=(500, 5)), (np.arange(500) // 5).astype(str), None)),
        ("sir", lambda rng: (rng.normal(size=(500, 5)), rng.normal(size=500), np.exp(3 * rng.normal(size=500)))),
        ("save", lambda rng: (rng.normal(size=(500, 5)), rng.normal(size=500), np.exp(2 * rng.normal(size=500)))),
        (
            "phd_residual",
            lambda rng: (rng.normal(size=(500, 5)), rng.normal(size=500), np.exp(2 * rng.normal(size=500))),
        ),
        ("auto", lambda rng: (rng.normal(size=(2000, 5)), (np.arange(2000) % 20).astype(str), None)),
        ("auto", lambda rng: (rng.normal(size=(2000, 10)), (np.arange(2000) % 150).astype(str), None)),
    ],
)
def test_noise_has_dimension_zero_where_asymptotics_are_inaccurate(method, draw_data):
    # The bounds are 5% of the runs, rounded up.
    run_count, max_false_positives = (15, 1) if method == "auto" else (100, 5)  # "auto" is slow with many classes.
    assert count_false_positives(draw_data, method, run_count) <= max_false_positives


def test_irrelevant_binary_predictor_is_not_significant():
    X, y = make_problem(2000)
    assert fastsdr.drop_one(np.c_[X, np.arange(2000) % 2], y, "save").p_value[-1] > 0.01


@pytest.mark.parametrize("outlier", [1e30, 1e60, 1e100])
def test_single_response_outlier_is_not_significant(outlier):
    X, y = make_problem(200, 13)
    y[0] = outlier
    assert 0.05 < fastsdr.dimension_test(X, y, "phd_residual").p_value[0] < 0.95


def test_sir_cumulant_approximation_is_close_to_exact_null(monkeypatch, disable_corrections):
    X, y, _ = make_skewed_problem(3000, 6)
    monkeypatch.setattr(sir_test, "MAX_WEIGHT_COUNT", 0)
    statistic, weights = reference_implementations.Problem(X, y, CUTS).compute_general_test("sir", 2)
    p_values = fastsdr.dimension_test(X, y, "sir", slices=CUTS).p_value
    # The approximation error grows in the far tail, so the significant p-value is compared on the log scale.
    assert p_values[2] == pytest.approx(compute_weighted_chi_square_tail(statistic, weights, 1.0), rel=0.03)
    significant_test = reference_implementations.Problem(X, y, CUTS).compute_general_test("sir", 1)
    assert np.log(p_values[1]) == pytest.approx(
        np.log(compute_weighted_chi_square_tail(*significant_test, 1.0)), rel=0.15
    )


def test_rejecting_every_test_selects_max_dimension():
    X, y = make_problem(2000, 2)
    assert (fastsdr.fit(X, y, "save").dimension, fastsdr.fit(X, y > 1, "sir").dimension) == (2, 1)


@pytest.mark.parametrize("method", ["cume", "phd_quadratic"])
@pytest.mark.parametrize("seed", range(4))
def test_early_stopping_of_permutations_does_not_change_dimension(method, seed, monkeypatch):
    X, y = make_problem(300, seed=seed, noise=1.5)
    early = fastsdr.fit(X, y, method, alpha=0.1)
    monkeypatch.setattr("fastsdr._inference.permutation.STOPPING_POINTS", [])
    complete = fastsdr.fit(X, y, method, alpha=0.1)
    assert early.dimension == complete.dimension
    assert np.array_equal(early.test.p_value[:-1], complete.test.p_value[:-1])
    # A p-value from an early stop has a relative standard error of up to 1/3.
    assert early.test.p_value[-1] == pytest.approx(complete.test.p_value[-1], rel=0.5)


def test_phd_corrects_for_error_in_leading_eigenvector():
    rng, p_values = np.random.default_rng(0), []
    for _ in range(150):
        X = rng.normal(size=(600, 30))
        y = X[:, 0] ** 2 + 0.5 * rng.normal(size=600)
        p_values.append(fastsdr.dimension_test(X, y, "phd_y", max_dimension=1).p_value[1])
    # Uniform p-values have mean 0.5, with a standard error of 0.024 in 150 runs. A larger mean is conservative.
    assert 0.44 < np.mean(p_values) < 0.6


@pytest.mark.parametrize("method", ["save", "doc", "phd_y", "phd_residual"])
@pytest.mark.parametrize("case", ["skewed", "weighted", "sparse column", "binary", "wide"])
def test_null_weights_from_importance_sample_match_those_from_all_rows(method, case, monkeypatch):
    rng = np.random.default_rng(0)
    X, y = rng.exponential(size=(150_000, 24 if case == "wide" else 6)), rng.normal(size=150_000)
    X = X > 1 if case == "binary" else X
    if case == "sparse column":
        X[30:, 0] = 0
    weights = rng.exponential(size=len(y)) if case == "weighted" else None
    sampled = fastsdr.dimension_test(X, y, method, weights=weights).p_value
    reordered = fastsdr.dimension_test(X[::-1], y[::-1], method, weights=None if weights is None else weights[::-1])
    # The sample does not depend on the row order, except through rounding.
    assert_close(reordered.p_value, sampled, 1e-4)
    monkeypatch.setattr(fourth_moments, "MAX_UNSAMPLED_ROW_COUNT", np.inf)
    # The bound is the error from sampling about 8192 rows.
    assert abs(sampled - fastsdr.dimension_test(X, y, method, weights=weights).p_value).max() < 0.02
