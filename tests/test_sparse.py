"""Sparse matrices and list columns give the result of the dense array, without a dense copy of all of X."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import fastsdr
from fastsdr.sklearn import SDRRegressor

from .factor_frames import MIN_HELD_OUT_R2, make_factor_problem
from .helpers import NAMED_METHODS, assert_close, assert_same_fit, make_problem

SPARSE_CLASS_NAMES = [
    f"{layout}_{interface}"
    for layout in ("csr", "csc", "coo", "bsr", "lil", "dok")
    for interface in ("array", "matrix")
]
# Sparse and dense input are summed in different orders, and the eigenvectors amplify the rounding error.
TOLERANCE = 1e-8


def make_sparse_problem(n, p, density, seed=0):
    """Return a dense, integer-valued X in which about the fraction `density` is nonzero, and a response."""
    rng = np.random.default_rng(seed)
    X = np.round(10 * rng.normal(size=(n, p))) * (rng.random((n, p)) < density)
    return X, X[:, :3].sum(axis=1) + X[:, 1] ** 2 / 10 + rng.normal(size=n)


@settings(max_examples=100)
@given(
    seed=st.integers(0, 999),
    method=st.sampled_from(NAMED_METHODS),
    class_name=st.sampled_from(SPARSE_CLASS_NAMES),
    dtype=st.sampled_from(["f8", "f4", "i8", "i2"]),
    density=st.sampled_from([0.1, 0.5, 1]),
)
def test_each_sparse_format_matches_dense(seed, method, class_name, dtype, density):
    X, y = make_sparse_problem(300, 5, density, seed)
    X_sparse = getattr(sparse, class_name)(X.astype(dtype))
    fit, expected = (fastsdr.fit(matrix, y, method, dimension=1) for matrix in (X_sparse, X))
    assert_same_fit(fit, expected, TOLERANCE)
    assert_close(fit.transform(X_sparse), expected.transform(X), TOLERANCE)


@settings(max_examples=12)
@given(seed=st.integers(0, 999), method=st.sampled_from(["sir", "save", "phd_y"]), is_weighted=st.booleans())
def test_sparse_kernels_match_dense(seed, method, is_weighted):
    X, y = make_sparse_problem(4000, 70, 0.03, seed)
    X[:, 5] = 1e6 + X[::-1, :30].sum(axis=1)  # A dense column whose mean would cause cancellation unless shifted.
    X[:, 6] *= 1e-120 if seed % 2 else 1
    X_sparse = sparse.csr_array(X)
    weights = np.random.default_rng(seed).integers(3, size=4000) if is_weighted else None
    fit, expected = (fastsdr.fit(matrix, y, method, dimension=1, weights=weights) for matrix in (X_sparse, X))
    assert_close(fit.loadings, expected.loadings, TOLERANCE)
    assert_close(fit.transform(X_sparse), expected.transform(X), TOLERANCE)


def test_each_entry_point_matches_dense():
    X, y = make_sparse_problem(3000, 40, 0.05)
    X_sparse, row_ranges, cut_points = sparse.csr_array(X), (slice(1000), slice(1000, None)), [-1, 0, 1]
    assert_close(fastsdr.fit(X_sparse, y).predict(X_sparse), fastsdr.fit(X, y).predict(X))
    # The tail probability amplifies the rounding error of the statistic and of the null weights.
    assert_close(fastsdr.drop_one(X_sparse, y, "save").p_value, fastsdr.drop_one(X, y, "save").p_value, 1e-7)
    assert_same_fit(*(fastsdr.fit(matrix[:30], y[:30], "sir", dimension=1, shrinkage=0.5) for matrix in (X_sparse, X)))
    expected, moments = fastsdr.fit(X, y, "sir", slices=cut_points), fastsdr.Moments(cut_points)
    batches = [(X_sparse[rows], y[rows]) for rows in row_ranges]
    for batch in batches:
        moments.update(*batch)
    assert_same_fit(moments.fit("sir"), expected)
    assert_same_fit(fastsdr.fit_batches(lambda: batches, "sir", slices=cut_points), expected)
    groups = np.arange(3000) % 2
    assert_same_fit(*(fastsdr.fit_many(matrix, y, "sir", dimension=1, groups=groups)[1] for matrix in (X_sparse, X)))


def test_duplicate_entries_are_summed_without_mutation_and_indices_are_validated():
    X, y = make_problem()
    column_indices = np.tile([3, 2, 1, 0, 0], 600)
    values = np.c_[X[:, :0:-1], X[:, :1] - 1, np.ones(600)].ravel()
    X_sparse = sparse.csr_array((values, column_indices, np.arange(601) * 5))
    assert_same_fit(fastsdr.fit(X_sparse, y, "sir"), fastsdr.fit(X, y, "sir"))
    assert np.array_equal(X_sparse.indices, np.tile([3, 2, 1, 0, 0], 600))
    X_sparse.indices[7] = 99
    with pytest.raises(ValueError, match="indices must be < 4"):
        fastsdr.fit(X_sparse, y, "sir")


def test_peak_memory_is_below_one_tenth_of_dense_size():
    rng = np.random.default_rng(0)
    X_sparse = sparse.random_array((100_000, 300), density=0.01, format="csr", rng=rng)
    frame = pd.DataFrame({"a": pd.Categorical(rng.integers(300, size=100_000))})
    dense_bytes = 100_000 * 300 * 8
    for X in (X_sparse, frame):
        tracemalloc.start()
        fastsdr.fit(X, rng.normal(size=100_000), "sir", dimension=1).transform(X)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < dense_bytes / 10


def test_regressor_accepts_sparse_output_of_one_hot_encoder():
    frame, y = make_factor_problem()
    encoder = make_column_transformer((OneHotEncoder(), ["region"]), ("passthrough", ["x"]), sparse_threshold=1)
    assert sparse.issparse(encoder.fit_transform(frame))
    assert make_pipeline(encoder, SDRRegressor()).fit(frame, y).score(*make_factor_problem(seed=1)) > MIN_HELD_OUT_R2


FIXED_SIZE_LIST = pa.list_(pa.float64(), 3)
VARIABLE_SIZE_LIST = pa.list_(pa.float64())


def to_list_table(X, list_type=FIXED_SIZE_LIST):
    """Return an Arrow table with X[:, 0] in column "a" and X[:, 1:] in the list column "v". All-NaN lists are null."""
    rows = [None if np.isnan(row).all() else row for row in X[:, 1:].tolist()]
    return pa.table({"a": X[:, 0], "v": pa.array(rows, list_type)})


LIST_CONVERTERS = {
    "arrow": to_list_table,
    "arrow_chunked": lambda X: pa.concat_tables([to_list_table(X[:50]), to_list_table(X).slice(50)]),
    "arrow_variable_size": lambda X: to_list_table(X, VARIABLE_SIZE_LIST),
    "polars": lambda X: pl.from_arrow(to_list_table(X)),
    "polars_chunked": lambda X: pl.concat(
        [pl.from_arrow(to_list_table(rows)) for rows in (X[:50], X[50:])], rechunk=False
    ),
    "polars_variable_size": lambda X: pl.from_arrow(to_list_table(X, VARIABLE_SIZE_LIST)),
    "pandas": lambda X: to_list_table(X).to_pandas(),
}


@pytest.mark.parametrize("convert", LIST_CONVERTERS.values(), ids=LIST_CONVERTERS)
def test_list_column_expands_to_numeric_columns(convert):
    X, y = make_problem()
    frame = convert(X)
    fit = fastsdr.fit(frame, y, "save", dimension=2)
    assert_same_fit(fit, fastsdr.fit(X, y, "save", dimension=2))
    assert fit.feature_names == ("a", "v[0]", "v[1]", "v[2]")
    assert_close(fit.transform(frame.select(["v", "a"]) if hasattr(frame, "select") else frame), fit.transform(X))
    X[60, 1:] = np.nan
    incomplete = convert(X)
    with pytest.raises(ValueError, match=r"row 60, column 'v\[0\]'"):
        fastsdr.fit(incomplete, y, "sir")
    assert_same_fit(*(fastsdr.fit(predictors, y, "sir", missing="drop") for predictors in (incomplete, X)))
    imputed_fit, expected = (fastsdr.fit(predictors, y, "sir", missing="impute") for predictors in (incomplete, X))
    for rows in (slice(0), slice(60, 61)):  # These rows contain no list, so the list length must come from the fit.
        assert_close(imputed_fit.transform(incomplete[rows]), expected.transform(X[rows]))
