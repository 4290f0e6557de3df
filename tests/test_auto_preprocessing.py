"""Test how the automatic method handles duplicate rows, clusters, outliers, integer responses and subsampling.

The data are seeded. A bound on a subspace distance is a regression threshold for the sampling error at that sample
size; the distance ranges from 0 (equal subspaces) to 1 (an orthogonal direction).
"""

import numpy as np
import pandas as pd
import pytest

import fastsdr

from .helpers import assert_close, assert_same_fit, make_problem


def join_notes(fit):
    """Return `fit.notes` as one string, without the line wrapping of the summary."""
    return " ".join(fit.notes)


def make_clustered_problem(rng, slope):
    """Return X, y and cluster ids for 40 clusters of 20 rows, with random cluster effects in both X and y."""
    cluster_ids = np.arange(800) // 20
    X = rng.normal(size=(40, 8))[cluster_ids] + 0.5 * rng.normal(size=(800, 8))
    return X, slope * X[:, 0] + rng.normal(size=40)[cluster_ids] + 0.5 * rng.normal(size=800), cluster_ids


@pytest.mark.parametrize(
    "draw_predictors",
    [
        pytest.param(lambda rng: rng.normal(size=(150, 8)), id="normal_X"),
        pytest.param(lambda rng: rng.random((150, 30)) < 0.5, id="binary_X"),
    ],
)
@pytest.mark.parametrize(
    "make_response", [lambda noise: noise, lambda noise: noise > 0], ids=["continuous_y", "binary_y"]
)
def test_duplicated_noise_has_dimension_0(draw_predictors, make_response):
    rng = np.random.default_rng(0)
    fits = [
        fastsdr.fit(draw_predictors(rng).repeat(4, 0), make_response(rng.normal(size=150)).repeat(4)) for _ in range(5)
    ]
    assert [fit.dimension for fit in fits] == [0] * 5
    assert fits[0].n == 600
    assert "450 rows duplicated other rows" in str(fits[0])


@pytest.mark.parametrize(("level_count", "p"), [(2, 10), (5, 4)])
def test_resampled_discrete_noise_has_dimension_0(level_count, p):
    rng = np.random.default_rng(0)
    for row_indices in rng.integers(150, size=(4, 150)):
        X, y = rng.integers(level_count, size=(150, p)), rng.normal(size=150)
        assert fastsdr.fit(X[row_indices], y[row_indices]).dimension == 0


def test_duplicated_rows_give_fit_of_distinct_rows():
    X, y = make_problem()
    fit, expected = fastsdr.fit(np.tile(X, (3, 1)), np.tile(y, 3)), fastsdr.fit(X, y)
    assert_close(fit.directions, expected.directions)
    assert_close(fit.scores, expected.scores)


def test_subspace_is_recovered_with_oversampled_class():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 8))
    y = X[:, 0] + rng.normal(size=1500) > 2.3  # about 80 distinct rows in the minority class
    row_indices = np.r_[np.flatnonzero(~y), rng.choice(np.flatnonzero(y), 1400)]
    assert fastsdr.subspace_distance(fastsdr.fit(X[row_indices], y[row_indices]), np.eye(8)[0]) < 0.35


@pytest.mark.parametrize("flip_probability", [0, 0.3])
def test_random_matches_in_discrete_data_are_not_duplicates(flip_probability):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(600, 3))
    fit = fastsdr.fit(X, (X[:, 0] == 1) ^ (rng.random(600) < flip_probability))
    assert fit.dimension == 1
    assert "duplicated" not in join_notes(fit)


def test_rows_of_one_cluster_are_held_out_together():
    rng = np.random.default_rng(0)
    null_datasets = [make_clustered_problem(rng, slope=0) for _ in range(6)]
    # In shuffled rows without `clusters`, the cluster effects appear as a dependence of y on X.
    order = np.random.default_rng(1).permutation(len(null_datasets[0][0]))
    assert all(fastsdr.fit(X[order], y[order]).dimension for X, y, _ in null_datasets)
    assert not any(fastsdr.fit(X, y, clusters=cluster_ids).dimension for X, y, cluster_ids in null_datasets)
    X, y, cluster_ids = make_clustered_problem(rng, slope=2)
    fit = fastsdr.fit(X, y, clusters=cluster_ids)
    assert fit.dimension == 1
    assert "clusters are assumed independent" in join_notes(fit)
    cluster_labels = [f"ward {99 - cluster_id}" for cluster_id in cluster_ids]
    assert_same_fit(fastsdr.fit(X, y, clusters=cluster_labels), fit, 0)


@pytest.mark.parametrize("n", [800, 60_000])
@pytest.mark.parametrize(
    ("index", "outlier", "excluded_count"),
    [
        pytest.param((5, 1), -99999, 1, id="one_value"),
        pytest.param((slice(16), 1), -999, 16, id="repeated_sentinel"),
        pytest.param(5, 1e9, 1, id="whole_row"),
        pytest.param((slice(3), 0), 1e30, 3, id="extreme_magnitude"),
    ],
)
def test_rows_with_outliers_are_excluded(n, index, outlier, excluded_count):
    X, y = make_problem(n)
    contaminated_X = X.copy()
    contaminated_X[index] = outlier
    is_inlier = (contaminated_X == X).all(axis=1)
    fit = fastsdr.fit(pd.DataFrame(contaminated_X, columns=list("abcd")), y)
    expected = fastsdr.fit(X[is_inlier], y[is_inlier])
    # At the smaller n only rounding differs; at the larger n the two fits may draw different subsamples.
    assert fastsdr.subspace_distance(fit.directions, expected) < (1e-9 if n < 1000 else 0.01)
    assert f"Excluded {excluded_count} row" in join_notes(fit)
    assert_close(fit.mean, X[is_inlier].mean(axis=0))
    assert_close(np.cov(fit.transform(X[is_inlier]).T, bias=True), np.eye(2))
    imputed_X = np.where(contaminated_X == X, X, np.median(X, axis=0))
    # The fit replaces an outlier with the median of its own sample, which differs slightly from that of X.
    assert abs(fit.transform(contaminated_X) - fit.transform(imputed_X)).max() < 0.1
    if excluded_count < 5:  # A larger group gets its own prediction.
        assert abs(fit.predict(contaminated_X) - fit.predict(imputed_X)).max() < 0.1


def test_outliers_are_replaced_with_median_if_most_rows_have_one():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 40))
    y = X[:, 0] + X[:, 1] + 0.3 * rng.normal(size=1000)
    X[rng.random(X.shape) < 0.025] = -999
    fit = fastsdr.fit(X, y)
    assert fastsdr.subspace_distance(fit, np.arange(40) < 2) < 0.12
    assert "with the column median" in join_notes(fit)


@pytest.mark.parametrize("scenario", ["wrong_units", "sentinel_in_skewed_column", "small_sample"])
def test_subspace_is_robust_to_outliers(scenario):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100 if scenario == "small_sample" else 1000, 8))
    if scenario == "sentinel_in_skewed_column":
        X[:, 0] = np.exp(1.5 * X[:, 0]) / 5
    y = X[:, 0] + X[:, 1] + 0.3 * rng.normal(size=len(X))
    X[:8, 0] = 1000 * X[:8, 0] if scenario == "wrong_units" else -9999
    assert fastsdr.subspace_distance(fastsdr.fit(X, y), np.arange(8) < 2) < 0.12


def test_extreme_value_that_identifies_class_is_kept():
    X, y = np.random.default_rng(0).normal(size=(500, 4)), np.arange(500) < 20
    X[y, 0] = 500
    assert np.array_equal(fastsdr.fit(X, y).predict(X), y)


def test_heavy_tails_rare_indicators_and_separated_groups_are_not_outliers():
    rng = np.random.default_rng(0)
    y = np.where(np.arange(1000) < 8, "rare", np.where(rng.random(1000) < 0.5, "a", "b"))
    columns = [
        rng.lognormal(0, 3, 1000),
        rng.standard_cauchy(1000),
        np.arange(1000) == 17,
        rng.lognormal(size=1000) * (rng.random(1000) < 0.02),
        rng.normal(size=1000) + 2000 * (y == "rare"),
        rng.normal(size=1000) + 100 * (rng.random(1000) < 0.04),
    ]
    assert "outlier" not in join_notes(fastsdr.fit(np.transpose(columns), y))


@pytest.mark.parametrize("class_count", [2, 3, 6, 25])
@pytest.mark.parametrize("dtype", [int, float])
def test_class_codes_give_fit_of_string_labels(class_count, dtype):
    rng = np.random.default_rng(class_count)
    X, codes = rng.normal(size=(1000, 6)), np.arange(1000) % class_count
    X[:, :4] += rng.normal(size=(class_count, 4))[codes]
    fit = fastsdr.fit(X, (7 * rng.permutation(class_count))[codes].astype(dtype))
    assert_close(fit.directions, fastsdr.fit(X, codes.astype(str)).directions, 0)
    assert "interpreted as class codes" in str(fit)


@pytest.mark.parametrize(
    "make_response",
    [
        pytest.param(lambda u, rng: rng.poisson(np.exp(1 + u / 2)), id="counts"),
        pytest.param(lambda u, rng: np.digitize(u + rng.normal(size=len(u)) / 2, [-1, -0.3, 0.3, 1]), id="ratings"),
        pytest.param(lambda u, rng: np.round(10 * u), id="rounded"),
        pytest.param(lambda u, rng: np.where(u > 1.5, 0, np.round(50 + 10 * u)), id="rounded_with_zero_sentinel"),
    ],
)
def test_ordered_integers_are_interpreted_as_numeric(make_response):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 6))
    y = make_response(X[:, 0], rng)
    fit = fastsdr.fit(X, y)
    assert_same_fit(fit, fastsdr.fit(X, y + 0.5))
    assert "interpreted as numeric" in str(fit)


def test_integer_response_of_discrete_predictors_is_numeric():
    rng = np.random.default_rng(0)
    binary_X, levels = rng.integers(2, size=(2000, 6)), rng.integers(5, size=2000)
    counts = rng.poisson(np.array([2, 10, 30, 60, 100])[levels])
    for fit in (fastsdr.fit(binary_X, binary_X @ [1, 2, 5, 10, 3, 0]), fastsdr.fit(np.eye(5)[levels], counts)):
        assert (fit.dimension, fit.classes) == (1, None)


def test_class_codes_are_detected_from_variances_or_sparse_mean_differences():
    rng = np.random.default_rng(0)
    codes, narrow_X, wide_X = np.arange(1200) % 6, rng.normal(size=(1200, 8)), rng.normal(size=(90, 500))
    narrow_X[:, :3] *= np.exp(0.5 * rng.normal(size=(6, 3)))[codes]
    wide_X[:, :3] += 3 * rng.normal(size=(6, 3))[codes[:90]]
    assert len(fastsdr.fit(narrow_X, codes).classes) == 6
    assert len(fastsdr.fit(wide_X, codes[:90]).classes) == 6


def test_slices_argument_overrides_response_type():
    X, y = make_problem()
    assert fastsdr.fit(X, (y > 1) * 1, slices="numbers").classes is None
    assert fastsdr.fit(X, y.clip(0, 4).round(), slices="classes").classes.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("n", "p", "clusters", "expected"),
    [
        pytest.param(3, 2, None, "Too few rows to determine whether y depends on X: 3 independent rows", id="3_rows"),
        pytest.param(15, 2, None, "Too few rows", id="15_rows"),
        pytest.param(60, 200, None, "60 independent rows for 200 columns", id="wide"),
        pytest.param(400, 2, np.arange(400) % 3, "3 clusters", id="3_clusters"),
        pytest.param(400, 2, np.zeros(400), "1 cluster for", id="1_cluster"),
        pytest.param(400, 2, None, "No direction was found", id="sufficient_rows"),
    ],
)
def test_summary_distinguishes_insufficient_data_from_independence(n, p, clusters, expected):
    rng = np.random.default_rng(0)
    summary = str(fastsdr.fit(rng.normal(size=(n, p)), rng.normal(size=n), clusters=clusters))
    assert expected in summary
    assert ("No direction" in summary) != ("Too few" in summary)


def test_large_effect_of_rare_indicator_is_not_attenuated():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(3000, 2)), np.arange(3000) < 30]
    true_mean = X[:, 0] + 30 * X[:, 2]
    fit = fastsdr.fit(X, true_mean + 0.5 * rng.normal(size=3000))
    assert fit.dimension == 1
    assert fit.predict(X[:30]).mean() == pytest.approx(true_mean[:30].mean(), abs=1)  # 3% of the effect


@pytest.mark.parametrize(
    ("link", "fallback_method"),
    [(lambda u: 0.012 * u, "sir"), (lambda u: 0.012 * u**2, "save")],
    ids=["linear", "quadratic"],
)
def test_fallback_method_detects_dependence_too_weak_for_subsample(link, fallback_method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600_000, 3))
    y = link(X[:, 1]) + rng.normal(size=len(X))
    batches = list(zip(np.split(X, 6), np.split(y, 6)))
    bootstrap = fastsdr.bootstrap(X, y, resamples=5, rng=0)
    # The effect is about 10 standard errors, so the direction has a large sampling error.
    for fit in (bootstrap.fit, fastsdr.fit_batches(lambda: batches)):
        assert fit.dimension == 1
        assert fit.loadings[1, 0] > 0.9
        assert f"{fallback_method!r} found it" in fit.notes[0]
    assert 0 < bootstrap.distances.max() < 0.6


def test_fallback_method_finds_no_direction_in_duplicated_noise():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(30_000, 3)), (10, 1)), np.tile(rng.normal(size=30_000), 10)
    assert fastsdr.fit(X, y).dimension == 0
    assert fastsdr.fit_batches(lambda: zip(np.split(X, 10), np.split(y, 10))).dimension == 0


@pytest.mark.parametrize("classes", [np.array(["a", "b", "rare"]), np.arange(3)], ids=["strings", "integers"])
def test_singleton_class_is_kept_when_subsampling(classes):
    X = np.random.default_rng(0).normal(size=(200_000, 2))
    y = classes[np.r_[2, (X[1:, 0] > 0).astype(int)]]
    for fit in (fastsdr.fit(X, y), fastsdr.fit_batches(lambda: zip(np.split(X, 8), np.split(y, 8)))):
        assert fit.classes.tolist() == classes.tolist()
        assert fit.predict_proba(X[:1000])[:, 2].mean() < 0.01  # The class has one row in 200,000.


def test_source_error_in_second_pass_propagates():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(20_000, 1)), rng.normal(size=20_000)
    pass_count = 0

    def read_batches():
        nonlocal pass_count
        pass_count += 1
        if pass_count == 2:
            raise ValueError("corrupt input file")
        return [(X, y)]

    with pytest.raises(ValueError, match="corrupt input file"):
        fastsdr.fit_batches(read_batches)
