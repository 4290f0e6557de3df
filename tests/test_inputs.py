"""Fits are invariant to the container, dtype, memory layout, scale and offset of the input."""

import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fastsdr
from fastsdr._data import validate_table

from . import reference_implementations
from .helpers import (
    ALL_METHODS,
    NAMED_METHODS,
    SLICED_METHODS,
    assert_close,
    assert_same_fit,
    assert_same_up_to_sign,
    make_problem,
)

COLUMN_NAMES = ["age", "a $b$ <i>", "_c", "größe"]


def make_integer_problem(n=600, p=4):
    """Return a problem whose X holds integers from 0 to 120, which every tested dtype represents exactly."""
    X, y = make_problem(n, p)
    return (X * 12).round().clip(-60, 60) + 60, y


def to_unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), offset=1).reshape(array.shape)


def to_column_dict(X):
    return dict(zip(COLUMN_NAMES, X.T))


def to_chunked_table(X):
    return pa.concat_tables([pa.table(to_column_dict(X[:100])), pa.table(to_column_dict(X[100:]))])


DTYPES = ["f2", "f4", "g", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", ">f8", ">i4", "O"]
X_CONVERTERS = {
    **{dtype: lambda X, dtype=dtype: X.astype(dtype) for dtype in DTYPES},
    "column_major_int32": lambda X: np.asfortranarray(X, "i4"),
    "list": np.ndarray.tolist,
    "unaligned_read_only": to_unaligned,
    "masked_with_empty_mask": np.ma.masked_invalid,
    "decimal": lambda X: [[Decimal(value) for value in row] for row in X],
    "pandas": lambda X: pd.DataFrame(X, columns=COLUMN_NAMES),
    "pandas_mixed_dtypes": lambda X: pd.DataFrame(to_column_dict(X)).astype(
        dict(zip(COLUMN_NAMES, ["Int64", "Float32", "uint8", "double[pyarrow]"]))
    ),
    "pandas_object": lambda X: pd.DataFrame(to_column_dict(X), dtype=object),
    "polars": lambda X: pl.DataFrame(to_column_dict(X)).cast({"age": pl.Int16, "_c": pl.Decimal(10, 2)}),
    "polars_chunked": lambda X: pl.from_arrow(to_chunked_table(X), rechunk=False),
    "arrow_chunked": to_chunked_table,
    "arrow_record_batch": lambda X: pa.record_batch(to_column_dict(X)),
}


@pytest.mark.parametrize("container", X_CONVERTERS)
@pytest.mark.parametrize("method", ["auto", "save", "ols_phd"])
def test_fit_is_invariant_to_container_of_x(container, method):
    X, y = make_integer_problem()
    converted, expected = X_CONVERTERS[container](X), fastsdr.fit(X, y, method)
    fit = fastsdr.fit(converted, y, method)
    assert_same_fit(fit, expected)
    assert_close(fit.transform(converted), expected.transform(X))
    assert fit.feature_names == (tuple(COLUMN_NAMES) if hasattr(converted, "columns") else None)


@pytest.mark.parametrize("dtype", ["?", "f4", "i2", "u1", "i8"])
def test_rows_wider_than_a_simd_vector_match_float64(dtype):
    X, y = make_integer_problem(p=19)
    X = (X > 60 if dtype == "?" else X).astype(dtype)
    assert_same_fit(fastsdr.fit(X, y, "save", dimension=2), fastsdr.fit(X.astype(float), y, "save", dimension=2))


def test_big_endian_memory_map_converted_in_chunks_matches_native_array(tmp_path):
    X, y = make_problem(120_000, 40)
    np.save(tmp_path / "X.npy", X.astype(">f8"))
    memory_map = np.load(tmp_path / "X.npy", mmap_mode="r")
    assert_same_fit(fastsdr.fit(memory_map, y, "sir", threads=1), fastsdr.fit(X, y, "sir"))


VECTOR_CONVERTERS = {
    "list": list,
    "unaligned": to_unaligned,
    "pandas": pd.Series,
    "polars": pl.Series,
    "arrow": pa.array,
    "pandas_frame": pd.DataFrame,
    "column_vector": lambda vector: vector[:, None],
    "pandas_nullable": lambda vector: pd.Series(vector, dtype="Float64"),
    "object": lambda vector: vector.astype(object),
    "big_endian": lambda vector: vector.astype(">f8"),
}


@pytest.mark.parametrize("convert", VECTOR_CONVERTERS.values(), ids=VECTOR_CONVERTERS)
def test_fit_is_invariant_to_container_of_y_and_weights(convert):
    (X, y), weights = make_problem(), np.linspace(1, 2, 600)
    fit = fastsdr.fit(X, convert(y), "sir", weights=convert(weights))
    assert_same_fit(fit, fastsdr.fit(X, y, "sir", weights=weights))


LABEL_CONVERTERS = {
    "numpy": np.array,
    "list": list,
    "pandas": pd.Series,
    "pandas_categorical": pd.Categorical,
    "polars": pl.Series,
    "arrow": pa.array,
    "bytes": lambda labels: labels.astype("S"),
    "string_dtype": lambda labels: labels.astype("T"),
    "polars_categorical": lambda labels: pl.Series(labels, dtype=pl.Categorical),
    "arrow_dictionary": lambda labels: pa.array(labels).dictionary_encode(),
    "pandas_integer_categorical": lambda labels: pd.Series(labels.astype(int), dtype="category"),
    "pandas_frame": lambda labels: pd.DataFrame({"y": pd.Categorical(labels.astype(int))}),
}


@pytest.mark.parametrize("convert", LABEL_CONVERTERS.values(), ids=LABEL_CONVERTERS)
def test_text_or_categorical_response_gets_one_slice_per_class(convert):
    X, y = make_problem()
    codes = np.digitize(y, [0, 1, 2])
    fit = fastsdr.fit(X, convert(codes.astype(str)), "save")
    assert_close(fit.directions, fastsdr.fit(X, codes, "save", slices="classes").directions)
    assert [int(label) for label in fit.classes] == [0, 1, 2, 3]
    assert fit.cut_points is None


@pytest.mark.parametrize("class_count", [3, 256, 257, 5000])
def test_text_classes_and_counts_match_numpy_unique(class_count):
    labels = np.char.add("é", np.random.default_rng(0).integers(0, class_count, 40_000).astype(str))[::2]
    fit = fastsdr.fit(make_problem(20_000)[0], labels, "sir", dimension=1)
    expected_classes, expected_sizes = np.unique(labels, return_counts=True)
    assert fit.classes.tolist() == expected_classes.tolist()
    assert fit.slice_sizes.tolist() == expected_sizes.tolist()


DATETIME_CONVERTERS = {
    "pandas": pd.Series,
    "polars": pl.Series,
    "arrow": pa.array,
    "pandas_utc": lambda timestamps: pd.Series(timestamps).dt.tz_localize("UTC"),
    "datetime_list_utc": lambda timestamps: [value.replace(tzinfo=datetime.UTC) for value in timestamps.tolist()],
    "date_list": lambda timestamps: timestamps.astype("M8[D]").tolist(),
}


@pytest.mark.parametrize("convert", DATETIME_CONVERTERS.values(), ids=DATETIME_CONVERTERS)
def test_datetime_response_matches_numeric_response(convert):
    X, y = make_problem()
    days = y.argsort().argsort()
    assert_close(
        fastsdr.fit(X, convert(days.astype("M8[D]").astype("M8[us]")), "sir").directions,
        fastsdr.fit(X, days, "sir").directions,
    )


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize(
    ("scale", "offset", "tolerance"),
    # Adding 1e9 rounds the data to about 1e-7, and scaling to about 1e-16. The fit amplifies either error.
    [(1, 1e9, 2e-5), (1e150, 0, 1e-8), (1e-150, 0, 1e-8), ([1e-150, 1, 1e150, 1e-9], 0, 1e-8)],
    ids=["large_offset", "large_scale", "small_scale", "mixed_scales"],
)
def test_reduced_predictors_are_invariant_to_scale_and_offset(method, scale, offset, tolerance):
    X, y = make_problem()
    X_affine = X * scale + offset
    expected, fit = fastsdr.fit(X, y, method), fastsdr.fit(X_affine, y * np.max(scale) + offset, method)
    assert_close(fit.transform(X_affine), expected.transform(X), tolerance)
    assert_close(np.linalg.norm(fit.unit_directions, axis=0), np.ones(fit.dimension))


@pytest.mark.parametrize(
    "outlier_indices", [[0], np.arange(1, 18, 2) * 600 // 18], ids=["first_row", "rows_sampled_to_estimate_the_shift"]
)
def test_outliers_with_tiny_weights_cause_no_cancellation(outlier_indices):
    (X, y), weights = make_problem(), np.ones(600)
    X[outlier_indices] += 1e7
    weights[outlier_indices] = 1e-15
    fit = fastsdr.fit(X, y, "save", dimension=2, slices=[0.5, 2], weights=weights)
    expected = reference_implementations.Problem(X, y, [0.5, 2], weights).spectrum("save")[0]
    assert_close(fit.eigenvalues, expected, 1e-7)  # Values near 1e7 have a rounding error of about 1e-9.


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_eigenvalues_are_invariant_to_extreme_scale_of_mostly_zero_column(scale):
    X, y = make_problem()
    X[5:, 3] = 0
    assert_close(fastsdr.fit(X * [1, 1, 1, scale], y, "save").eigenvalues, fastsdr.fit(X, y, "save").eigenvalues)


@pytest.mark.parametrize("method", ALL_METHODS)
def test_rank_deficient_x_matches_its_full_rank_columns(method):
    X, y = make_problem()
    dummies = np.eye(3)[np.arange(600) % 3]
    X_full_rank = np.c_[X, dummies[:, :2]]
    X_redundant = np.c_[
        np.full(600, 0.1), X, np.zeros(600), X[:, 0], X[:, 1] + 3 * X[:, 2], dummies, np.tile([0.3, 0.1 + 0.2], 300)
    ]
    fit, expected = fastsdr.fit(X_redundant, y, method), fastsdr.fit(X_full_rank, y, method)
    assert fit.rank == 6
    # The two whitening matrices round differently, and the iterations of "auto" amplify the difference.
    assert_same_up_to_sign(fit.transform(X_redundant), expected.transform(X_full_rank), 1e-7)
    assert_close(fit.directions[1], fit.directions[6])  # Minimum norm gives duplicate columns equal coefficients.
    assert not fit.directions[[0, 5, -1]].any()


@pytest.mark.parametrize("method", NAMED_METHODS)
@pytest.mark.parametrize("seed", range(3))
def test_fit_matches_reference_at_condition_number_1e10(method, seed):
    tolerance = 1e-5  # About 5 * condition number * machine epsilon.
    Z, y = make_problem(2000, 6, seed)
    X = Z @ np.linalg.qr(np.random.default_rng(seed).normal(size=(6, 6)))[0] * np.geomspace(1, 1e-5, 6)
    X = X @ np.linalg.qr(np.random.default_rng(seed + 9).normal(size=(6, 6)))[0]
    assert 2e9 < np.linalg.cond(np.corrcoef(X.T)) < 5e10
    fit = fastsdr.fit(X, y, method, dimension=1)
    reference = reference_implementations.Problem(X, y, fit.cut_points if method in SLICED_METHODS else ())
    assert fit.rank == 6
    assert_same_up_to_sign(fit.transform(X), (X - reference.mean) @ reference.compute_directions(method, 1), tolerance)
    if fit.eigenvalues is not None:
        assert_close(fit.eigenvalues, reference.spectrum(method)[0], tolerance)


def test_phd_sorts_eigenvalues_by_absolute_value():
    X = np.random.default_rng(0).normal(size=(2000, 4))
    fit = fastsdr.fit(X, -(X[:, 0] ** 2), "phd_residual", dimension=1)
    # The population values are -2 and 1. The margins cover the sampling error of 2,000 rows.
    assert fit.eigenvalues[0] < -1.5
    assert fit.unit_directions[0, 0] > 0.99


@pytest.mark.parametrize("method", ALL_METHODS)
def test_independent_response_gives_dimension_zero(method):
    X, y = make_problem()[0], make_problem(seed=1)[1]
    fit = fastsdr.fit(X, y, method)
    assert fit.transform(X).shape == (600, 0)
    assert "No direction" in str(fit)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_phd_finds_no_curvature_in_exactly_linear_response(offset):
    X = make_problem()[0] + offset
    y = X @ [1, 2, 0, -1]
    assert fastsdr.fit(X, y, "phd_residual").dimension == 0
    assert not fastsdr.dimension_test(X, y, "phd_residual", null="permutation", resamples=9).statistic.any()
    # At offset 1e9, y has a rounding error of about 2e-7. A quadratic term of 1e-4 is well above it.
    assert fastsdr.subspace_distance(fastsdr.fit(X, y, "ols_phd"), [1, 2, 0, -1]) < 1e-6
    assert fastsdr.fit(X, y + 1e-4 * (X[:, 2] - offset) ** 2, "phd_residual").dimension == 1


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize("weight_scale", [1e-200, 0.3, 1e200])
def test_fit_is_invariant_to_zero_weight_rows_and_weight_scale(method, weight_scale):
    tolerance = 1e-7  # Scaling rounds the weights, and the iterations of "auto" amplify the difference.
    (X, y), weights = make_problem(), np.random.default_rng(1).uniform(-0.5, 2, 600).clip(0)
    has_weight = weights > 0
    expected = fastsdr.fit(X[has_weight], y[has_weight], method, weights=weights[has_weight])
    X[~has_weight], y[~has_weight] = 1e100, -1e100
    fit = fastsdr.fit(X, y, method, weights=weights * weight_scale)
    assert_same_fit(fit, expected, tolerance)
    if expected.test:
        assert_close(np.log(fit.test.p_value), np.log(expected.test.p_value), tolerance)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])
def test_transform_matches_columns_by_name(make_frame):
    X, y = make_problem()
    frame, reordered = make_frame(to_column_dict(X)), make_frame(dict(reversed(to_column_dict(X).items())))
    fit = fastsdr.fit(frame, y, "sir")
    assert np.array_equal(fit.transform(reordered), fit.transform(frame))
    assert all(name in str(fit) for name in COLUMN_NAMES)
    with pytest.raises(ValueError, match=r"missing \['age'\], unexpected \['years'\]"):
        fit.transform(make_frame(dict(zip(["years", *COLUMN_NAMES[1:]], X.T))))


@pytest.mark.parametrize(
    "make_frame",
    [pd.DataFrame, pl.DataFrame, pa.table, lambda columns: pd.DataFrame(columns, copy=False)],
    ids=["pandas", "polars", "arrow", "pandas_unconsolidated"],
)
def test_float_frames_are_read_without_copying(make_frame):
    frame = make_frame(to_column_dict(np.asfortranarray(make_problem(600_000)[0])))  # Small frames may be copied.
    table = validate_table(frame)
    assert table.is_kernel_readable
    assert np.shares_memory(table.blocks[0], np.asarray(frame["age"]))


def test_fit_does_not_mutate_inputs():
    (X, y), weights, cut_points = make_problem(), np.linspace(1, 2, 600), np.array([0.0, 1.0])
    inputs = X, y, weights, cut_points
    originals = [array.copy() for array in inputs]
    for method in ALL_METHODS:
        fastsdr.fit(X, y, method, weights=weights, slices=cut_points if method in SLICED_METHODS else None)
    for array, original in zip(inputs, originals):
        assert np.array_equal(array, original)
        assert array.flags.writeable


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_interval_labels_and_singleton_classes_are_accepted(method):
    X, y = make_problem()
    quartiles = pd.qcut(pd.Series(y), 4)
    assert_close(
        fastsdr.fit(X, quartiles, method).importance,
        fastsdr.fit(X, quartiles.cat.codes, method, slices="classes").importance,
        1e-6,  # Another order of the classes changes rounding, which the iterations of "auto" amplify.
    )
    labels = np.where(X[:, 0] > 0, "a", "b")
    labels[:3] = list("xyz")
    assert fastsdr.fit(X, labels, method).dimension == 1


def test_summary_prints_all_digits_of_integer_classes():
    X, y = make_problem()
    assert "Classes: 1000000, 1000001" in str(fastsdr.fit(X, 10**6 + (y > 1), "sir", slices="classes"))


def test_extreme_weights_are_normalized_or_rejected():
    X, y = make_problem()
    assert_same_fit(fastsdr.fit(X, y, "sir", weights=np.full(600, 1e305)), fastsdr.fit(X, y, "sir"))
    with pytest.raises(ValueError, match="rescale"):
        fastsdr.Moments().update(X, y, np.full(600, 1e305))
    with pytest.raises(ValueError, match="weights is degenerate: all rows except row 0"):
        fastsdr.fit(X, y, weights=np.r_[1e14, np.ones(599)])
