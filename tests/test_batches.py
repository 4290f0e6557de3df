"""Test `fit_batches`: agreement with `fit`, the number of passes, the quantile sketch of y and source validation."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import fastsdr
from fastsdr._streaming import quantile_sketch

from .helpers import (
    ALL_METHODS,
    SLICED_METHODS,
    assert_close,
    assert_same_fit,
    compute_true_directions,
    make_problem,
    make_slice_options,
)

TOLERANCE = 1e-7  # Batches change the order of summation, and the optimizer of "auto" amplifies the rounding error.
MAX_PASS_COUNT = 4
RESPONSE_TRANSFORMS = {
    "continuous": lambda y: y,
    "datetime": lambda y: (1e6 * y).astype(np.int64).astype("M8[s]"),
    "rare_value": lambda y: (y >= np.sort(y)[-12]).astype(int),
    "class_codes": lambda y: y.argsort().argsort() // 1000 * 37 % 101,
    "zero_inflated": lambda y: np.maximum(y - np.quantile(y, 0.8), 0),
    "rarely_nonzero": lambda y: np.maximum(y - np.sort(y)[-200], 0),
}


class CountingSource:
    """Batch source that splits `arrays` at `split_indices` and counts its passes.

    The default `split_indices` include empty batches and a batch of one row.
    """

    def __init__(self, *arrays, split_indices=(0, 1, 1, 250, 900)):
        self.arrays = arrays
        self.boundaries = [0, *split_indices, None]
        self.pass_count = 0

    def __call__(self):
        self.pass_count += 1
        for start, stop in pairwise(self.boundaries):
            yield tuple(array[start:stop] for array in self.arrays)


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
def test_result_matches_in_memory_fit(method, weighted):
    X, y = make_problem(1500)
    weights = np.r_[0, np.geomspace(1e-30, 1e-29, 1499)] if weighted else None
    source = CountingSource(X, y, weights) if weighted else CountingSource(X, y)
    fit, expected = fastsdr.fit_batches(source, method), fastsdr.fit(X, y, method, weights=weights)
    assert_same_fit(fit, expected, TOLERANCE)
    if method != "auto":
        # A tail probability amplifies the rounding error of its statistic.
        assert np.allclose(fit.test.p_value, expected.test.p_value, rtol=1e-6, atol=0)
    assert source.pass_count <= MAX_PASS_COUNT


@pytest.mark.parametrize(
    ("method", "options", "expected_pass_count"),
    [
        ("sir", {"slices": [0, 1]}, 1),
        ("save", {"slices": [0, 1], "dimension": 2}, 1),
        ("save", {"slices": [0, 1]}, 2),
        ("sir", {}, 2),
        ("directional", {}, 3),
        ("phd_residual", {"dimension": 1}, 2),
        ("phd_residual", {}, 3),
        ("ols_phd", {}, 4),
        ("auto", {}, 1),
    ],
)
@pytest.mark.parametrize("p", [4, 30])
def test_pass_count_matches_documentation(method, options, expected_pass_count, p):
    source = CountingSource(*make_problem(1500, p))
    fastsdr.fit_batches(source, method, **options)
    assert source.pass_count == expected_pass_count


@pytest.mark.parametrize("method", ["auto", *SLICED_METHODS])
def test_frames_with_sorted_classes_or_multiple_responses_match_in_memory_fit(method):
    X, y = make_problem(1500)
    X, y = pd.DataFrame(X[np.argsort(y)], columns=list("abcd")), np.sort(y)
    labels = np.array(["m", "zz", "a"])[np.digitize(y, [0.5, 2])]  # Only the first class occurs in the first batches.
    for response in [labels] if method == "cume" else [labels, np.c_[y, X.c]]:
        fit = fastsdr.fit_batches(CountingSource(X, response), method, dimension=2)
        assert_same_fit(fit, fastsdr.fit(X, response, method, dimension=2), TOLERANCE)
        assert fit.feature_names == tuple("abcd")


@pytest.mark.parametrize("method", ["auto", "save"])
def test_long_sorted_stream_is_as_accurate_as_in_memory_fit(method, monkeypatch):
    monkeypatch.setattr(quantile_sketch, "MAX_EXACT_ROW_COUNT", 4096)
    X, y = make_problem(300_000)
    source = CountingSource(X[np.argsort(y)], np.sort(y), split_indices=range(0, 300_000, 7000))
    options = {"dimension": 2, **make_slice_options(method, 10)}
    fit, in_memory_fit = fastsdr.fit_batches(source, method, **options), fastsdr.fit(X, y, method, **options)
    true_directions = compute_true_directions(n=300_000)
    error, in_memory_error = (fastsdr.subspace_distance(result, true_directions) for result in (fit, in_memory_fit))
    assert error < 1.5 * in_memory_error + 2e-4  # The two fits use different subsamples or cut points.
    assert source.pass_count <= MAX_PASS_COUNT
    if method == "save":
        assert_close(fit.slice_sizes, in_memory_fit.slice_sizes, 0.05)  # The cut points come from the sketch.


@pytest.mark.parametrize("response_name", RESPONSE_TRANSFORMS)
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
def test_quantile_sketch_reproduces_in_memory_slices(response_name, weighted, monkeypatch):
    monkeypatch.setattr(quantile_sketch, "MAX_EXACT_ROW_COUNT", 70_000)
    X, y = make_problem(300_000)
    X, y = X[np.argsort(y)], RESPONSE_TRANSFORMS[response_name](np.sort(y))
    weights = 1e-9 * np.exp(X[:, 0]) if weighted else None
    arrays = (X, y, weights) if weighted else (X, y)
    fit = fastsdr.fit_batches(CountingSource(*arrays, split_indices=range(0, 300_000, 7000)), "sir", dimension=1)
    expected = fastsdr.fit(X, y, "sir", dimension=1, weights=weights)
    max_rank_error = abs(fit.slice_sizes.cumsum() - expected.slice_sizes.cumsum()).max()
    # The sketch is exact if each distinct value has a bin; otherwise allow about three bins of n / BIN_COUNT rows.
    assert max_rank_error <= (2e-4 * len(y) if len(np.unique(y)) > quantile_sketch.BIN_COUNT else 0)
    assert fit.cut_points.dtype == expected.cut_points.dtype


def test_long_stream_keeps_rare_class_of_second_response():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1_200_000, 1)), rng.integers(2, size=(1_200_000, 2))
    y[:20, 1] = 2
    fit = fastsdr.fit_batches(CountingSource(X, y, split_indices=[600_000]), "sir", dimension=1, slices="classes")
    assert np.array_equal(fit.slice_sizes, fastsdr.fit(X, y, "sir", dimension=1, slices="classes").slice_sizes)


def test_long_stream_has_equal_slices_if_slice_count_exceeds_bin_count(monkeypatch):
    monkeypatch.setattr(quantile_sketch, "BIN_COUNT", 1024)
    source = CountingSource(*make_problem(1_200_000, 1), split_indices=[600_000])
    fit = fastsdr.fit_batches(source, "sir", dimension=1, slices=2000)
    assert abs(fit.slice_sizes - 600).max() <= 3  # Cut points from 1,024 bins would be off by hundreds of rows.


def test_reordered_response_columns_raise():
    X, y = make_problem()
    responses = pd.DataFrame({"u": y, "v": X[:, 3]})
    with pytest.raises(ValueError, match="batch 1: the columns of y must have the same names and order"):
        fastsdr.fit_batches(lambda: [(X[:300], responses[:300]), (X[300:], responses[300:][["v", "u"]])])


def test_source_that_cannot_restart_raises_without_consuming_batches():
    X, y = make_problem()
    iterator = iter([(X, y)])
    for source in (iterator, [(X, y)]):
        with pytest.raises(TypeError, match="source must be a function that returns an iterable of batches"):
            fastsdr.fit_batches(source)
    with pytest.raises(TypeError, match="must return a new iterator"):
        fastsdr.fit_batches(lambda: iterator, "sir")
    assert next(iterator)[0] is X


def test_invalid_batch_raises_with_its_index():
    X, y = make_problem()
    incomplete_X = X.copy()
    incomplete_X[12, 1] = np.nan
    with pytest.raises(ValueError, match="batch 1: X has a missing or infinite value at row 12, column 1"):
        fastsdr.fit_batches(lambda: [(X, y), (incomplete_X, y)], "save")
    with pytest.raises(ValueError, match="batch 1: X has 3 columns, but 4"):
        fastsdr.fit_batches(lambda: [(X, y), (X[:, :3], y)])
    with pytest.raises(TypeError, match=r"batch 0: a batch must be \(X, y\)"):
        fastsdr.fit_batches(lambda: [X])


def test_progress_is_written_to_stderr(capsys):
    fastsdr.fit_batches(CountingSource(*make_problem(1500)), "sir", progress=True)
    assert "pass 2: 100%" in capsys.readouterr().err


def test_row_count_that_changes_between_passes_raises():
    X, y = make_problem()
    row_counts = iter([600, 599])

    def read_batches():
        row_count = next(row_counts)
        return [(X[:row_count], y[:row_count])]

    with pytest.raises(ValueError, match="pass 2 saw 599 rows, but pass 1 saw 600"):
        fastsdr.fit_batches(read_batches, "sir")


@pytest.mark.parametrize("column", [0, 3, "y"])
def test_values_that_change_between_passes_raise(column):
    X, y = make_problem()

    def read_batches():
        values = y if column == "y" else X[:, column]
        values *= 2
        yield X, y

    with pytest.raises(ValueError, match="pass 2 saw different values"):
        fastsdr.fit_batches(read_batches, "save")


def test_weights_that_change_between_passes_raise():
    X, y = make_problem()
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="pass 2 saw different values"):
        fastsdr.fit_batches(lambda: [(X, y, rng.random(600))], "save")


def test_row_order_and_batch_sizes_may_change_between_passes():
    X, y = make_problem()
    labels = np.digitize(y, [0, 1, 2, 7]).astype(str)
    rng = np.random.default_rng(0)

    def read_batches():
        return [(X[indices], labels[indices]) for indices in np.array_split(rng.permutation(600), rng.integers(2, 90))]

    assert_same_fit(fastsdr.fit_batches(read_batches, "directional"), fastsdr.fit(X, labels, "directional"))
