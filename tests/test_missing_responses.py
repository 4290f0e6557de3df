"""Test several responses with partly missing values under missing="impute"."""

import numpy as np
import pandas as pd
import pytest

import fastsdr
from fastsdr._data import read_batch, validate_dataset
from fastsdr._data.concatenation import concatenate_datasets

X = np.arange(12.0).reshape(6, 2)
Y = pd.DataFrame({"amount": [1.0, None, None, 9.0, 4.0, None], "grade": [None, None, "b", "a", "b", "c"]})


def assert_imputed(data):
    amount, grade = data.y
    assert amount.values.tolist() == [1, 4, 9, 4, 4]
    assert amount.is_missing.tolist() == [False, True, False, False, True]
    assert grade.to_original().tolist() == ["b", "b", "a", "b", "c"]
    assert grade.is_missing.tolist() == [True, False, False, False, False]
    assert data.X.take(slice(None))[:, 0].tolist() == [0, 4, 6, 8, 10]


def test_missing_entries_are_imputed_and_unobserved_rows_are_dropped():
    data = validate_dataset(X, Y, [1, np.nan, 2, 4, 4, 4], missing="impute")
    assert_imputed(data)
    assert data.dropped_count == 1
    assert data.weights.tolist() == [0.25, 0.5, 1, 1, 1]
    assert data.take(np.array([4, 0])).y[0].is_missing.tolist() == [True, False]


@pytest.mark.parametrize("batch_size", [1, 2, 3])
def test_concatenation_preserves_the_mask(batch_size):
    slices = [slice(start, start + batch_size) for start in range(0, 6, batch_size)]
    batches = [read_batch(X[rows], Y[rows], missing="impute", schema=None, threads=None) for rows in slices]
    assert_imputed(concatenate_datasets(batches))


def test_unobserved_response_is_an_error():
    with pytest.raises(ValueError, match="column 'amount' of y has no observed value"):
        validate_dataset(X, Y.assign(amount=np.nan), missing="impute")


def test_single_response_must_be_complete():
    with pytest.raises(ValueError, match="missing or infinite value at row 1"):
        validate_dataset(X, Y[["amount"]], missing="impute")


def test_sliced_method_refuses_imputed_responses():
    with pytest.raises(ValueError, match=r"column 0 of y has a missing .* at row 2; use method='auto'.*missing='drop'"):
        fastsdr.fit(X, Y, "sir", missing="impute")
