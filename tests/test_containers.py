"""Test dates in X, and the less common array types of pandas, Polars, Arrow and xarray."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import fastsdr
from fastsdr._data import validate_dataset, validate_table

N = 400
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 4))
Y = X[:, 0] + 0.3 * rng.normal(size=N)
CODES = np.digitize(Y, [-0.5, 0.5])


def fit_sir(X, y, **options):
    return fastsdr.fit(X, y, "sir", dimension=1, **options)


def assert_same_directions(actual, expected):
    assert_allclose(actual.directions, expected.directions, rtol=1e-7, atol=1e-10)


DATES = pd.Series(np.array(["1970-01-03T12", "NaT", "1969-12-31"], "M8[us]"))
TIME_COLUMNS = {
    "naive": DATES,
    "nanoseconds": DATES.astype("M8[ns]"),
    "zoned": DATES.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    "duration": DATES - pd.Timestamp(0),
}
FRAME_CONVERTERS = {
    "pandas": lambda frame: frame,
    "objects": lambda frame: frame.astype(object),
    "pandas on Arrow": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "arrow": pa.table,
    "numpy": lambda frame: frame.to_numpy(),
}


@pytest.mark.parametrize("column", TIME_COLUMNS)
@pytest.mark.parametrize("container", FRAME_CONVERTERS)
def test_dates_and_durations_are_days(column, container):
    table = validate_table(FRAME_CONVERTERS[container](pd.DataFrame({"t": TIME_COLUMNS[column]})))
    assert_allclose(table.take(slice(None))[:, 0], [2.5, np.nan, -1])
    with pytest.raises(ValueError, match="missing or infinite value at row 1"):
        table.check_finite()


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_calendar_dates_are_days(make_frame):
    table = validate_table(make_frame({"t": [date(1970, 2, 1), None]}))
    assert_allclose(table.take(slice(None))[:, 0], [31, np.nan])


def test_months_and_masked_dates_are_days():
    assert validate_table(np.array([["1970-02"]], "M8[M]")).take(slice(None)).item() == 31
    masked = np.ma.array(np.array([[2], [5]], "M8[D]").astype("M8[ns]"), mask=[[0], [1]])
    assert validate_dataset(masked, [0.0, 1.0], missing="impute").X.take(slice(None)).tolist() == [[2], [2]]


def test_dates_at_every_entry_point():
    days = (18_000 + 100 * X).round()
    dates = days.astype(np.int64).astype("M8[D]")
    frame = pd.DataFrame(dates.astype("M8[s]"))
    expected = fit_sir(days, CODES, slices="classes")
    options = {"dimension": 1, "slices": "classes"}
    for fit in (
        fit_sir(frame, CODES, slices="classes"),
        fastsdr.Moments("classes").update(frame, CODES).fit("sir", dimension=1),
        fastsdr.fit_batches(lambda: [(frame, CODES)], "sir", **options),
        fastsdr.fit_many(frame, CODES, "sir", groups=np.zeros(N), **options)[0],
        fastsdr.fit_many(dates[None], CODES[None], "sir", **options)[0],
    ):
        assert_same_directions(fit, expected)
        assert_allclose(fit.transform(frame), expected.transform(days), atol=1e-7)


def test_data_arrays():
    xarray = pytest.importorskip("xarray")
    fit = fit_sir(xarray.DataArray(X), xarray.DataArray(Y), weights=xarray.DataArray(np.ones(N)))
    assert_same_directions(fit, fit_sir(X, Y))
    assert_allclose(fit.transform(xarray.DataArray(X)), fit.transform(X))
    with pytest.raises(TypeError, match="Dask collection"):
        fit_sir(xarray.DataArray(X).chunk(100), Y)


def test_polars_named_categories():
    labels = np.array(["a", "b", "c"])[CODES]
    column = pl.Series(labels, dtype=pl.Categorical(pl.Categories("grades", physical=pl.UInt8)))
    frame = pl.DataFrame({"x": X[:, 1], "g": labels})
    assert_same_directions(fit_sir(frame.with_columns(g=column), Y), fit_sir(frame, Y))
    assert_same_directions(fit_sir(X, column), fit_sir(X, labels))


def make_tensors(values):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(values))


MATRIX_CONVERTERS = {
    "polars series": pl.Series,
    "polars frame": lambda values: pl.DataFrame({"v": pl.Series(values)}),
    "arrow lists": lambda values: make_tensors(values).storage,
    "arrow tensors": make_tensors,
    "arrow table": lambda values: pa.table({"v": make_tensors(values)}),
    "arrow chunks": lambda values: pa.table({"v": pa.chunked_array(map(make_tensors, np.split(values, 2)))}),
}


@pytest.mark.parametrize("container", MATRIX_CONVERTERS)
@pytest.mark.parametrize("response_count", [1, 2])
def test_fixed_size_columns_as_x_and_y(container, response_count):
    convert = MATRIX_CONVERTERS[container]
    y = np.c_[Y, X[:, 1] + X[:, 2] ** 2][:, :response_count]
    assert_same_directions(fit_sir(convert(X), convert(y)), fit_sir(X, y))


@pytest.mark.parametrize("ordered", [False, True])
def test_dictionary_union_exceeds_the_index_type(ordered):
    indices = pa.array(np.arange(600) % 100, pa.int8())
    chunks = [
        pa.DictionaryArray.from_arrays(indices, [f"{prefix}{code}" for code in range(100)], ordered=ordered)
        for prefix in "ab"
    ]
    column = pa.chunked_array(chunks)
    data = validate_dataset(pa.table({"g": column}), column)
    assert data.y[0].to_original().tolist() == column.to_pylist()
    names = np.array(data.X.names)[data.X.take(slice(None)).argmax(axis=1)]
    assert names.tolist() == [f"g={label}" for label in column.to_pylist()]


@pytest.mark.parametrize("dtype", ["Int64", "Float64", "boolean"])
def test_nullable_arrays_with_missing_values(dtype):
    y = (Y > 0).astype(int)
    nullable_y, weights = pd.array([None, *y[1:]], dtype), pd.array([1, None, *[1] * (N - 2)], dtype)
    fit = fit_sir(X, nullable_y, weights=weights, missing="drop")
    assert fit.dropped == 2
    assert_same_directions(fit, fit_sir(X[2:], y[2:]))
    with pytest.raises(ValueError, match="y has a missing or infinite value at row 0"):
        fit_sir(X, nullable_y)
    with pytest.raises(ValueError, match="weights has a missing or infinite value at row 1"):
        fit_sir(X, y, weights=weights)


@pytest.mark.parametrize("convert", [pd.Series, pa.array])
@pytest.mark.parametrize(
    "categories",
    [
        pd.date_range("2020", periods=3),
        pd.date_range("2020", periods=3, tz="Asia/Tokyo"),
        pd.to_timedelta([1, 2, 3], "D"),
    ],
)
def test_ordered_categorical_of_times_keeps_its_order(convert, categories):
    codes = np.repeat([0, 1, 2], [100, 120, 180])
    y = convert(pd.Categorical.from_codes(codes, categories[[2, 0, 1]], ordered=True))
    assert fit_sir(X, y).slice_sizes.tolist() == [100, 120, 180]
