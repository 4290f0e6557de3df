"""The automatic method detects dependent rows from their order, and ignores the order of independent rows."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.signal import lfilter

import fastsdr
from fastsdr._auto import pipeline
from fastsdr._auto.ordered_sample import attach_automatic_clusters
from fastsdr._auto.preprocessing import assign_stratified_folds
from fastsdr._auto.prewhitening import prewhiten_folds
from fastsdr._data import validate_dataset
from fastsdr._moments.source import InMemorySource
from fastsdr._streaming.batches import _CallableSource


def sample_ar1(rng, rho, n, *shape):
    return lfilter([1], [1, -rho], rng.normal(size=(n + 200, *shape)), axis=0)[200:]


def make_triplicates(rng, group_count, p):
    X = rng.normal(size=(group_count, p)).repeat(3, axis=0)
    return X + 0.02 * rng.normal(size=X.shape), rng.normal(size=group_count).repeat(3)


def make_dataset(X, y, weights=None):
    return validate_dataset(X, y, weights, threads=1, missing="raise")


def detect_dependence_type(X, y, weights=None):
    return attach_automatic_clusters(make_dataset(X, y, weights))[1]


def has_serial_note(fit):
    return any("serially dependent" in note for note in fit.notes)


@pytest.mark.parametrize("n", [300, 20_000])
@pytest.mark.parametrize("rho", [0.7, 1])
@pytest.mark.parametrize("has_time_column", [False, True])
def test_autoregressive_rows_are_serial(n, rho, has_time_column):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X, y = sample_ar1(rng, rho, n, 8), sample_ar1(rng, rho, n)
        assert detect_dependence_type(np.c_[np.arange(n), X] if has_time_column else X, y) == "serial"


@pytest.mark.parametrize("n", [300, 20_000])
@pytest.mark.parametrize("correlation", [0, 0.95])
def test_sorted_independent_rows_are_not_dependent(n, correlation):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 5))
    X[:, 1:] = correlation * X[:, :1] + np.sqrt(1 - correlation**2) * X[:, 1:]
    y = X[:, 0] + np.sin(3 * X[:, 0]) + X[:, 1] ** 2 + 0.1 * rng.normal(size=n)
    for order in (np.arange(n), y.argsort(), y.argsort()[::-1], X[:, 0].argsort()):
        assert detect_dependence_type(X[order], y[order]) is None


@pytest.mark.parametrize("class_count", [3, 25])
@pytest.mark.parametrize("separation", [1, 10])
def test_rows_sorted_by_class_are_not_dependent(class_count, separation):
    rng = np.random.default_rng(0)
    classes = rng.permutation(class_count).repeat(20)
    X = separation * rng.normal(size=(class_count, 5))[classes] + rng.normal(size=(len(classes), 5))
    y = 3 * rng.normal(size=class_count)[classes] + X[:, 0] + rng.normal(size=len(classes))
    assert detect_dependence_type(X, classes) is None
    assert detect_dependence_type(np.c_[X, classes], y) is None


def test_blocks_of_a_factorial_design_are_not_dependent():
    rng = np.random.default_rng(0)
    X = np.tile(np.indices((3, 4, 2)).reshape(3, -1).T.repeat(2, axis=0), (6, 1))
    y = X[:, 0] * X[:, 1] + rng.normal(size=6).repeat(48) + 0.3 * rng.normal(size=len(X))
    assert detect_dependence_type(X, y) is None


def test_persistent_columns_with_independent_errors_are_not_dependent():
    rng = np.random.default_rng(0)
    X = sample_ar1(rng, 0.95, 500, 5)
    assert detect_dependence_type(X, X[:, 0] + rng.normal(size=500)) is None


def test_detection_ignores_units_and_rows_of_weight_zero():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3000, 3)), rng.normal(size=3000)
    X[::10], y[::10] = sample_ar1(rng, 0.8, 300, 3), sample_ar1(rng, 0.8, 300)
    assert detect_dependence_type(X, y) is None
    assert detect_dependence_type(X * [1e-100, 1, 1e100], y, 1.0 * (np.arange(3000) % 10 == 0)) == "serial"


@pytest.mark.parametrize("group_count", [40, 5000])
def test_adjacent_replicates_become_clusters(group_count):
    data, dependence_type = attach_automatic_clusters(
        make_dataset(*make_triplicates(np.random.default_rng(0), group_count, 200))
    )
    assert dependence_type == "replicates"
    np.testing.assert_array_equal(data.clusters.values, np.arange(group_count).repeat(3))


def test_replicates_with_unrelated_response_have_no_direction():
    fit = fastsdr.fit(*make_triplicates(np.random.default_rng(0), 40, 200))
    assert fit.dimension == 0
    assert any(note.startswith("40 groups of adjacent rows are replicates") for note in fit.notes)


def test_unrelated_series_have_no_direction_unless_clusters_declare_rows_independent():
    rng = np.random.default_rng(0)
    X, y = sample_ar1(rng, 0.95, 300, 8), sample_ar1(rng, 0.95, 300)
    fit, overridden = fastsdr.fit(X, y), fastsdr.fit(X, y, clusters=np.arange(300))
    assert (fit.dimension, has_serial_note(fit)) == (0, True)
    assert overridden.dimension > 0
    assert not has_serial_note(overridden)


def test_signal_in_persistent_series_is_found_in_memory_and_in_batches():
    rng = np.random.default_rng(0)
    X = sample_ar1(rng, 0.95, 400, 5)
    y = X[:, 0] + 0.5 * X[:, 1] + 0.3 * sample_ar1(rng, 0.9, 400)
    fit = fastsdr.fit(X, y)
    assert (fit.dimension, has_serial_note(fit)) == (1, True)
    assert fastsdr.subspace_distance(fit, np.array([[1, 0.5, 0, 0, 0]]).T) < 0.2
    streamed = fastsdr.fit_batches(lambda: zip(np.split(X, 8), np.split(y, 8)))
    assert streamed.notes == fit.notes
    assert fastsdr.subspace_distance(streamed, fit) < 1e-6


@pytest.mark.parametrize("batch_count", [None, 1, 70])
def test_subsample_has_contiguous_blocks_and_folds(batch_count):
    rng = np.random.default_rng(0)
    n = 70_000
    X, y = np.c_[np.arange(n), sample_ar1(rng, 0.9, n, 2)], sample_ar1(rng, 0.9, n)
    if batch_count:
        source = _CallableSource(
            lambda: zip(np.split(X, batch_count), np.split(y, batch_count)), 1, "raise", False, False
        )
    else:
        source = InMemorySource(make_dataset(X, y))
    sample, *_ = pipeline._draw_search_sample(source)
    assert len(sample.X) < n
    times = sample.X[:, 0]
    np.testing.assert_array_equal(sample.positions.argsort(), times.argsort())
    assert np.count_nonzero(np.diff(sample.clusters[times.argsort()])) == sample.clusters.max() > 20
    folds = assign_stratified_folds(sample, sample.y[0].values)
    assert all(times[earlier].max() < times[later].min() for earlier, later in pairwise(folds))
    assert sum(len(np.unique(sample.clusters[fold])) for fold in folds) == sample.clusters.max() + 1


def test_prewhitening_recovers_the_innovations_of_shuffled_rows():
    rng = np.random.default_rng(0)
    innovations = rng.normal(size=(2000, 2))
    positions = np.r_[rng.permutation(1000), 1000 + rng.permutation(1000)]
    series = lfilter([1], [1, -0.9], innovations, axis=0)[positions]
    filtered = np.hstack(prewhiten_folds(series[:, :1], series[:, 1:], np.split(positions, 2)))
    assert np.sqrt(np.mean((filtered - innovations[positions]) ** 2)) < 0.1
