"""The shortcuts for reading frames and for expanding factors must agree with the general conversions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array

from fastsdr._data import Table
from fastsdr._data.column_blocks import SparseBlock
from fastsdr._data.frames.pandas import MIN_IDENTITY_ROW_COUNT, _factorize_objects
from fastsdr._data.predictors import read_table


@pytest.mark.parametrize("has_equal_objects", [False, True])
def test_factorizing_by_identity_matches_pandas(has_equal_objects):
    objects = ["red", "green", "blue"] + (["".join(["r", "ed"]), None, float("nan")] if has_equal_objects else [])
    indices = np.random.default_rng(0).integers(len(objects), size=2 * MIN_IDENTITY_ROW_COUNT)
    values = np.array(objects, object)[indices][::-2]
    for actual, expected in zip(_factorize_objects(values), pd.factorize(values)):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("row_indices", [None, np.array([0, 2, 2, 0]), np.array([3, 1, 0, 1], np.uint8)])
@pytest.mark.parametrize("rows", [slice(None), slice(1, 3), np.array([3, 0, 0]), np.array([True, False, False, True])])
def test_take_expands_sparse_rows_with_any_entry_count(row_indices, rows):
    dense = np.array([[0, 2, 0], [0.5, 0.25, 0.25], [3, 0, 0], [0, 0, 0]])
    block = SparseBlock(csr_array(dense), row_indices)
    expanded = dense if row_indices is None else dense[row_indices]
    numbers = np.arange(4)[:, None]
    assert_array_equal(Table([numbers, block, block]).take(rows), np.c_[numbers, expanded, expanded][rows])
    assert block.count_nonzero() == np.count_nonzero(expanded)


@pytest.mark.parametrize("missing_label", [None, "", " "])
def test_missing_label_is_located(missing_label):
    frame = pd.DataFrame({"count": [1, 2, 3], "color": pd.Series(["red", missing_label, "blue"], dtype=object)})
    locations = read_table(frame).nonfinite
    assert locations.rows.tolist() == [False, True, False]
    assert locations.columns.tolist() == [False, True]
