"""`fit_batches` detects changed values between passes, and accepts differences in rounding, order and batching."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastsdr
from fastsdr._data import validate_dataset
from fastsdr._streaming.checksum import Checksum

ROW_COUNT = 20_000
LAYOUTS = {
    "dense": lambda X: X,
    "float32": lambda X: X.astype(np.float32),
    "float16": lambda X: X.astype(np.float16),
    "offset": lambda X: X + 1e9,
    "tiny": lambda X: X * 1e-150,
    "huge": lambda X: X * 1e150,
    "outlier": lambda X: np.where(np.arange(len(X))[:, None] == 7, 1e9, X),
    "sparse": lambda X: sparse.csr_array(np.maximum(X, 0)),
    "factor": lambda X: pd.DataFrame({"a": X[:, 0], "f": pd.Categorical((abs(X[:, 5]) * 1e4).astype(int) % 40)}),
}


def make_data(seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(ROW_COUNT, 9))
    return X, X[:, 0] + rng.normal(size=ROW_COUNT), rng


def fit_passes(first_batches, later_batches):
    passes = iter([first_batches])
    return fastsdr.fit_batches(lambda: next(passes, later_batches), "sir", dimension=1)


def compute_checksum(X, y):
    return Checksum.from_dataset(validate_dataset(X, y))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_twenty_changed_cells_are_detected(layout):
    X, y, rng = make_data()
    expected = compute_checksum(LAYOUTS[layout](X), y)
    for _ in range(10):
        changed = X.copy()
        changed[rng.choice(ROW_COUNT, 20), 5] = rng.normal(size=20)
        assert not expected.is_close(compute_checksum(LAYOUTS[layout](changed), y))


def test_changes_that_cancel_within_a_class_are_detected():
    X, y, _ = make_data()
    changed = X.copy()
    rows = np.flatnonzero(y > 0)[:20]
    changed[rows, 5] = X[rows[::-1], 5]
    assert not compute_checksum(X, y > 0).is_close(compute_checksum(changed, y > 0))


@pytest.mark.parametrize("position", [0, 1, 2])
def test_rows_that_are_paired_differently_are_rejected(position):
    X, y, rng = make_data()
    batch = (X, y, rng.random(ROW_COUNT))
    changed = [values.copy() for values in batch]
    changed[position][[10, 11]] = batch[position][[11, 10]]
    with pytest.raises(ValueError, match="pass 2 saw different values"):
        fit_passes([batch], [changed])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_row_order_and_batching_are_ignored(layout):
    X, y, rng = make_data()
    X = LAYOUTS[layout](X)
    weights = rng.integers(3, size=ROW_COUNT)

    def generate_batches():
        for rows in np.split(rng.permutation(ROW_COUNT), [1, 2, 3, 4, *np.sort(rng.integers(4, ROW_COUNT, 30))]):
            yield X.iloc[rows] if layout == "factor" else X[rows], y[rows], weights[rows]

    assert fastsdr.fit_batches(generate_batches, "sir", dimension=1).n == np.count_nonzero(weights)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_rounding_differences_are_accepted(offset):
    X, y, _ = make_data()
    X, y = X + offset, y + offset
    assert fit_passes([(X, y)], [(np.nextafter(X, np.inf), np.nextafter(y, -np.inf))]).n == ROW_COUNT


def test_a_mean_that_differs_in_its_last_bit_is_accepted():
    X, y, _ = make_data()
    X += 2000
    mean = X.mean(axis=0)
    assert fit_passes([(X - mean, y)], [(X - np.nextafter(mean, 0), y)]).n == ROW_COUNT


def test_sparse_and_dense_rows_have_the_same_checksum():
    X, y, _ = make_data()
    X = np.maximum(X, 0)
    assert compute_checksum(X, y).is_close(compute_checksum(sparse.csr_array(X), y))
