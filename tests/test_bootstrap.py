"""Test `bootstrap`: reproducibility, coverage, interval widths, memory use and argument validation."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import fastsdr
from asv_bench.studies import interpretation

from .helpers import ALL_METHODS, NAMED_METHODS, assert_close, assert_same_fit, make_problem


def compute_mean_width(result):
    """Return the mean width of the 95% intervals of the `Bootstrap` `result`."""
    lower, upper = result.interval()
    return (upper - lower).mean()


@pytest.mark.parametrize("method", ALL_METHODS)
def test_result_depends_on_seed_but_not_on_units_or_threads(method):
    X, y = make_problem()
    options = {"dimension": 2, "resamples": 20}
    result = fastsdr.bootstrap(X, y, method, rng=1, threads=1, **options)
    assert_same_fit(result.fit, fastsdr.fit(X, y, method, dimension=2), 0)
    assert (result.loadings.shape, result.distances.shape) == ((20, 4, 2), (20,))
    multithreaded = fastsdr.bootstrap(X, y, method, rng=np.random.default_rng(1), threads=3, **options)
    assert np.array_equal(pickle.loads(pickle.dumps(multithreaded)).loadings, result.loadings)
    rescaled = fastsdr.bootstrap(X * [1, 1e3, 1e-3, 5] + 9, y, method, rng=1, **options)
    tolerance = 1e-6  # rounding error of the rescaled X, amplified by the optimizer of "auto"
    assert_close(rescaled.loadings, result.loadings, tolerance)
    assert_close(rescaled.distances, result.distances, tolerance)
    assert not np.array_equal(fastsdr.bootstrap(X, y, method, rng=2, **options).loadings, result.loadings)


@pytest.mark.parametrize(("scenario", "dimension"), interpretation.LINKS)
def test_intervals_have_nominal_coverage(scenario, dimension):
    rng = np.random.default_rng(0)
    coverage = np.mean(
        [interpretation.simulate_coverage(scenario, dimension, "skewed", rng, resamples=39) for _ in range(25)]
    )
    assert 0.88 <= coverage <= 0.99  # the level 0.95, with the sampling error of 25 runs


def test_resamples_are_rotated_to_match_fit():
    X = np.random.default_rng(0).normal(size=(4000, 5))
    result = fastsdr.bootstrap(X, X[:, 0] ** 2 + X[:, 1] ** 2, "save", dimension=2, rng=0)
    # The two eigenvalues are equal, so each resample has an arbitrary basis: unaligned widths would be of order 1.
    assert compute_mean_width(result) < 0.12
    assert np.median(result.distances) < 0.08


@pytest.mark.parametrize("method", NAMED_METHODS)
def test_compiled_loop_matches_python_fallback(method, monkeypatch):
    X, y = make_problem()
    options = {"dimension": 1, "resamples": 8, "rng": 0, "weights": np.arange(600) % 3}
    compiled = fastsdr.bootstrap(X, y, method, **options)
    monkeypatch.setattr("fastsdr._inference.bootstrap.run_compiled_resamples", lambda *_: None)
    fallback = fastsdr.bootstrap(X, y, method, **options)
    assert_close(fallback.loadings, compiled.loadings, 1e-8)  # The order of summation differs.


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_interval_width_reflects_effective_sample_size(method):
    X, _ = make_problem(400)
    y = X[:, 0] + np.random.default_rng(1).normal(size=400)
    options = {"dimension": 1, "rng": 0, "resamples": 100}
    baseline_width = compute_mean_width(fastsdr.bootstrap(X, y, method, **options))
    # The margins cover the Monte Carlo error of 100 resamples. Nine independent copies would give a ratio of 1/3.
    duplicated = fastsdr.bootstrap(X.repeat(9, 0), y.repeat(9), method, **options)
    assert compute_mean_width(duplicated) == pytest.approx(baseline_width, rel=0.2)
    jittered_X = X.repeat(9, 0) + 1e-4 * np.random.default_rng(2).normal(size=(3600, 4))
    clustered = fastsdr.bootstrap(jittered_X, y.repeat(9), method, clusters=np.arange(3600) // 9, **options)
    assert 0.75 < compute_mean_width(clustered) / baseline_width < 2
    # A quarter of the rows doubles the width, up to the sampling error of 100 rows.
    weighted = fastsdr.bootstrap(X, y, method, weights=np.arange(400) < 100, **options)
    assert compute_mean_width(weighted) == pytest.approx(2 * baseline_width, rel=0.35)


def test_auto_interval_width_has_root_n_rate_beyond_subsample_size():
    small, large = (fastsdr.bootstrap(*make_problem(n), dimension=2, resamples=40, rng=0) for n in (10_000, 160_000))
    # The margin covers the Monte Carlo error of 40 resamples.
    assert compute_mean_width(small) / compute_mean_width(large) == pytest.approx(4, rel=0.3)


@pytest.mark.parametrize(
    ("p", "make_response", "options"),
    [
        pytest.param(200, np.array, {"method": "sir", "shrinkage": "auto"}, id="sir_wide"),
        pytest.param(4, np.array, {"method": "auto", "shrinkage": 0.05}, id="auto_shrinkage"),
        pytest.param(4, np.array, {"method": "auto", "select": True}, id="auto_select"),
        pytest.param(4, np.array, {"method": "save", "given": np.arange(150) % 2}, id="partial_save"),
        pytest.param(4, lambda y: np.digitize(y, [-1, 1]).astype(str), {"method": "sir"}, id="sir_classes"),
        pytest.param(4, lambda y: np.c_[y, y**2], {"method": "sir"}, id="sir_two_responses"),
        pytest.param(4, lambda y: y > 1, {"method": "phd_y"}, id="phd_binary"),
    ],
)
def test_intervals_contain_estimate_in_each_code_path(p, make_response, options):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, p)) + rng.normal(size=(150, 1))
    y = make_response(X[:, 0] + X[:, 1] + 0.3 * rng.normal(size=150))
    result = fastsdr.bootstrap(pd.DataFrame(X).astype("Float64"), y, dimension=1, resamples=10, rng=0, **options)
    lower, upper = result.interval(0.9)
    assert (lower[:2] < result.fit.loadings[:2]).all()
    assert (result.fit.loadings[:2] < upper[:2]).all()
    assert 0 < np.median(result.distances) < 0.8  # Identical resamples give 0, and unrelated ones nearly 1.
    effect_columns = ["effect", "effect se", "effect low", "effect high"] if options["method"] == "auto" else []
    assert result.to_frame().columns.tolist() == ["loading 1", "low 1", "high 1", *effect_columns]


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_dimension_0_gives_empty_intervals(method):
    result = fastsdr.bootstrap(make_problem()[0], make_problem(seed=1)[1], method)
    assert result.interval()[0].shape == (4, 0)
    assert "No direction" in str(result)


def test_peak_memory_excludes_weights_of_other_resamples():
    X, y = make_problem(50_000)
    fastsdr.bootstrap(X[:500], y[:500], "sir", resamples=2)  # Load the kernels before tracing.
    tracemalloc.start()
    fastsdr.bootstrap(X, y, "sir", dimension=1, resamples=200, threads=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 10 * y.nbytes  # The weights of all resamples would take 200 * y.nbytes.


def test_invalid_arguments_raise():
    X, y = make_problem()
    with pytest.raises(ValueError, match="resamples must be at least 2"):
        fastsdr.bootstrap(X, y, resamples=1)
    with pytest.raises(ValueError, match="with clusters, pass a dimension"):
        fastsdr.bootstrap(X, y, "sir", clusters=np.arange(600))
    with pytest.raises(ValueError, match="between 0 and 1, not 95"):
        fastsdr.bootstrap(X, y, "sir", resamples=5).interval(95)
