"""Each pandas, Polars and Arrow dtype gives the float64 result or a clear error. Labels keep their dtype and order."""

import enum
import io
from decimal import Decimal

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastsdr
from fastsdr import plot
from fastsdr._data import Table

from .helpers import assert_close, assert_same_fit, make_problem

ROW_COUNT = 120
INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NULLABLE_INTEGER_DTYPES = [name.replace("ui", "UI").replace("int", "Int") for name in INTEGER_DTYPES]


def make_ragged_lists(values):
    return [[1] * (1 + value % 2) for value in values]


def make_pandas_columns(values):
    """Return `values` in each numeric pandas dtype, and a list of columns that are invalid as predictors."""
    dtypes = [*INTEGER_DTYPES, *NULLABLE_INTEGER_DTYPES, "float16", "float32", "longdouble", "Float32", "Float64"]
    dtypes += ["object", *(f"{name}[pyarrow]" for name in (*INTEGER_DTYPES, "float32", "float64")), "Sparse[float]"]
    numeric = [pd.Series(values).astype(dtype) for dtype in dtypes]
    numeric += [pd.Series(values.astype(dtype)) for dtype in (">f8", ">i4")]
    invalid = [pd.Series(values).astype(dtype) for dtype in ("string", "complex128")]
    invalid += [pd.Series(make_ragged_lists(values)), pd.Series(pd.period_range("2020", periods=ROW_COUNT))]
    return numeric, invalid


def make_polars_columns(values):
    """Return `values` in each numeric Polars dtype, and a list of columns that are invalid as predictors."""
    dtypes = [getattr(pl, name) for name in (*NULLABLE_INTEGER_DTYPES, "Int128", "Float32", "Float64")]
    numeric = [pl.Series(values).cast(dtype) for dtype in (*dtypes, pl.Decimal(9, 2))]
    text = pl.Series(values).cast(pl.String)
    invalid = [pl.Series(values).cast(dtype) for dtype in (pl.Time,)]
    invalid += [text, text.cast(pl.Binary), pl.Series(make_ragged_lists(values)), pl.Series([["a"]] * ROW_COUNT)]
    invalid += [pl.Series([{"a": value} for value in values.tolist()]), pl.Series([None] * ROW_COUNT)]
    return numeric, invalid


def make_arrow_columns(values):
    """Return `values` in each numeric Arrow type, and a list of columns that are invalid as predictors."""
    numeric = [pa.array(values.astype(dtype)) for dtype in (*INTEGER_DTYPES, "float16", "float32", "float64")]
    numeric.append(pa.array([Decimal(value) for value in values.tolist()]))
    invalid = [pa.array(values).cast(dtype) for dtype in (pa.string(), pa.time64("us"))]
    invalid += [pa.array(make_ragged_lists(values)), pa.nulls(ROW_COUNT), pa.array([{"a": 1}] * ROW_COUNT)]
    return numeric, invalid


def make_pandas_frame(columns, split_index):
    """Build a frame. pandas has no chunks, so a nonzero `split_index` selects an unsorted float index instead."""
    return pd.DataFrame(columns).set_axis(np.cos(np.arange(ROW_COUNT)) if split_index else range(ROW_COUNT))


def make_polars_frame(columns, split_index):
    frame = pl.DataFrame(columns)
    return pl.concat([frame[:split_index], frame[split_index:]], rechunk=False)


def make_arrow_table(columns, split_index):
    table = pa.table(columns)
    return pa.concat_tables([table.slice(0, split_index), table.slice(split_index)])


X, y = np.random.default_rng(0).integers(0, 100, (ROW_COUNT, 3)), np.random.default_rng(1).normal(size=ROW_COUNT)
FRAME_FACTORIES = {"pandas": make_pandas_frame, "polars": make_polars_frame, "arrow": make_arrow_table}
COLUMN_FACTORIES = {"pandas": make_pandas_columns, "polars": make_polars_columns, "arrow": make_arrow_columns}
# Both are indexed by library, column of X and dtype.
NUMERIC_COLUMNS = {library: [factory(values)[0] for values in X.T] for library, factory in COLUMN_FACTORIES.items()}
INVALID_COLUMNS = {library: [factory(values)[1] for values in X.T] for library, factory in COLUMN_FACTORIES.items()}


@pytest.mark.parametrize("library", FRAME_FACTORIES)
@settings(max_examples=200)
@given(data=st.data(), p=st.integers(1, 3), split_index=st.sampled_from([0, 1, 50]), is_homogeneous=st.booleans())
def test_numeric_dtypes_match_float64(library, data, p, split_index, is_homogeneous):
    variants = NUMERIC_COLUMNS[library]
    dtype_indices = [data.draw(st.integers(0, len(variants[0]) - 1)) for _ in range(p)]
    columns = {f"x{j}": variants[j][dtype_indices[0 if is_homogeneous else j]] for j in range(p)}
    frame = FRAME_FACTORIES[library](columns, split_index)
    fit, expected = (fastsdr.fit(predictors, y, "save", dimension=1) for predictors in (frame, X[:, :p] + 0.0))
    assert_same_fit(fit, expected)
    assert_close(fit.transform(frame), expected.transform(X[:, :p]))


@pytest.mark.parametrize("library", FRAME_FACTORIES)
@pytest.mark.parametrize("is_only_column", [False, True])
@pytest.mark.parametrize("split_index", [0, 50])
def test_invalid_dtype_error_names_the_column(library, is_only_column, split_index):
    valid_columns = {} if is_only_column else {"x": NUMERIC_COLUMNS[library][0][0]}
    for column in INVALID_COLUMNS[library][1]:
        frame = FRAME_FACTORIES[library]({**valid_columns, "invalid": column}, split_index)
        with pytest.raises((TypeError, ValueError), match="column 'invalid'"):
            fastsdr.fit(frame, y, "sir", dimension=1)


@pytest.mark.parametrize("library", FRAME_FACTORIES)
def test_numeric_dtypes_are_accepted_as_y_and_weights(library):
    expected = fastsdr.fit(X[:, 1:], X[:, 0], "sir", dimension=1, weights=X[:, 0])
    for column in NUMERIC_COLUMNS[library][0]:
        assert_same_fit(fastsdr.fit(X[:, 1:], column, "sir", dimension=1, weights=column), expected)


@pytest.mark.parametrize(
    "blocks",
    [[np.ones((5, 1, 2))], [np.ones(5)], [np.ones((5, 1)), np.ones((4, 1))]],
    ids=["3d", "1d", "unequal_row_counts"],
)
def test_table_rejects_column_blocks_of_invalid_shape(blocks):
    with pytest.raises(ValueError, match="must be 2-D with 5 rows"):
        Table(blocks)


def test_null_in_chunked_dictionary_is_reported_with_its_row():
    labels = pa.chunked_array([pa.array(["a", "b"] * 30), pa.array(["b", None] * 30)]).dictionary_encode()
    with pytest.raises(ValueError, match=r"y has a missing.* row 61"):
        fastsdr.fit(X, labels, "sir")
    with pytest.raises(ValueError, match=r"groups has a missing.* row 61"):
        fastsdr.fit_many(X, y, "sir", groups=labels)


def test_list_of_masked_arrays_preserves_masks():
    masked = np.ma.masked_where(np.arange(3 * ROW_COUNT).reshape(ROW_COUNT, 3) == 22, X + 0.0)
    with pytest.raises(ValueError, match=r"row 7, column 1.*masked"):
        fastsdr.fit(list(masked), y, "sir")
    assert fastsdr.fit_many([masked, X + 0.0], [y, y], "sir", on_error="mask").ok.tolist() == [False, True]


@pytest.mark.parametrize("bases", [(enum.Enum,), (str, enum.Enum), (enum.StrEnum,)], ids=["Enum", "mixin", "StrEnum"])
def test_enum_labels_are_read_as_their_values(bases):
    class Color(*bases):
        RED = "red"
        GREEN = "green"

    fit = fastsdr.fit(X, [Color.RED if value > 0 else Color.GREEN for value in y], "sir", dimension=1)
    assert_same_fit(fit, fastsdr.fit(X, np.where(y > 0, "red", "green"), "sir", dimension=1))


def test_index_attribute_of_non_pandas_array_is_ignored():
    class Coordinate:  # Has `equals`, like an xarray coordinate.
        def equals(self, other):
            return False

    class LabeledArray(np.ndarray):
        index = Coordinate()

    assert_same_fit(fastsdr.fit(X.view(LabeledArray), pd.Series(y), "sir"), fastsdr.fit(X, y, "sir"))


def fit_with_each_entry_point(X, y, checkpoint_path, **options):
    """Yield the "auto" fit of 600 rows, then a SIR fit from each entry point."""
    halves = slice(300), slice(300, None)
    yield fastsdr.fit(X, y, **options)
    yield fastsdr.fit(X, y, "sir", dimension=1, **options)
    yield fastsdr.fit_batches(lambda: [(X[rows], y[rows]) for rows in halves], "sir", **options)
    first, second = (fastsdr.Moments(**options).update(X[rows], y[rows]) for rows in halves)
    first.merge(second).save(checkpoint_path)
    yield fastsdr.load(checkpoint_path).fit("sir")
    for dimension in (None, 1):
        yield fastsdr.fit_many(X, y, "sir", groups=np.zeros(600), dimension=dimension, **options)[0]


def test_classes_preserve_integer_dtype(tmp_path):
    X, y = make_problem()
    labels = np.digitize(y, [0, 1]).astype("i2")
    for fit in fit_with_each_entry_point(X, labels, tmp_path / "checkpoint", slices="classes"):
        assert (fit.classes.dtype, fit.classes.tolist()) == ("i2", [0, 1, 2])


GRADES = ["low", "medium", "high"]


@pytest.mark.parametrize(
    "make_labels",
    [
        lambda codes: pd.Series(pd.Categorical.from_codes(codes, GRADES, ordered=True)),
        lambda codes: pl.Series(np.take(GRADES, codes).tolist(), dtype=pl.Enum(GRADES)),
        lambda codes: pa.DictionaryArray.from_arrays(codes, GRADES, ordered=True),
    ],
    ids=["pandas", "polars", "arrow"],
)
def test_classes_preserve_order_of_ordered_categorical(make_labels, tmp_path):
    X, y = make_problem()
    codes = np.digitize(y, [0, 2])
    labels = make_labels(codes)
    auto_fit, *sir_fits = fit_with_each_entry_point(X, labels, tmp_path / "checkpoint")
    for fit in sir_fits:
        assert (fit.classes.tolist(), fit.slice_sizes.tolist()) == (GRADES, np.bincount(codes).tolist())
    assert auto_fit.classes.tolist() == GRADES
    # Swapping any two probability columns would misclassify about half of the rows or more.
    assert np.mean(auto_fit.predict_proba(X).argmax(axis=1) == codes) > 0.8
    assert [label.get_text() for label in plot.reduced(auto_fit, X, labels, 0).get_yticklabels()] == GRADES
    assert [label.get_text() for label in plot.slices(auto_fit, X, labels).get_xticklabels()] == GRADES
    plt.close("all")


def test_slice_count_below_class_count_is_rejected():
    labels = np.array(list("abcd"))[np.arange(ROW_COUNT) % 4]
    for run_fit in (
        lambda: fastsdr.fit(X, labels, "sir", slices=3),
        lambda: fastsdr.Moments(3).update(X, labels).fit("sir"),
        lambda: fastsdr.fit_many(X, labels[None], "sir", slices=3, dimension=1),
    ):
        with pytest.raises(ValueError, match="4 classes, which cannot be put into 3 slices"):
            run_fit()


NULLABLE_INTEGER_FACTORIES = {
    "pandas": lambda values: pd.Series(values, dtype="Int64"),
    "pandas_arrow": lambda values: pd.Series(values, dtype="int64[pyarrow]"),
    "polars": pl.Series,
    "arrow": pa.array,
}


@pytest.mark.parametrize("make_column", NULLABLE_INTEGER_FACTORIES.values(), ids=NULLABLE_INTEGER_FACTORIES)
@pytest.mark.parametrize("offset", [0, 2**62])  # float64 cannot distinguish consecutive integers near 2**62.
def test_integers_with_null_are_not_converted_to_float(make_column, offset):
    ranks = offset + y.argsort().argsort()
    nullable_ranks = make_column([None, *ranks[1:].tolist()])
    fit, expected = fastsdr.fit(X, nullable_ranks, "sir", missing="drop"), fastsdr.fit(X[1:], ranks[1:], "sir")
    assert_same_fit(fit, expected)
    assert fit.cut_points.dtype == expected.cut_points.dtype
    labels = make_column([None, *(offset + (y[1:] > 1)).tolist()])
    assert fastsdr.fit(X, labels, "sir", slices="classes", missing="drop").classes.dtype == np.int64
    options = {"dimension": 1, "resamples": 3, "rng": 0}
    bootstrap = fastsdr.bootstrap(X, y, "sir", clusters=nullable_ranks, missing="drop", **options)
    expected_bootstrap = fastsdr.bootstrap(X[1:], y[1:], "sir", clusters=ranks[1:], **options)
    assert_close(bootstrap.distances, expected_bootstrap.distances)


def test_integers_above_64_bits_are_rejected_in_y_and_accepted_in_given():
    with pytest.raises(ValueError, match="64 bits cannot distinguish"):
        fastsdr.fit(X, [2**70 + k for k in range(ROW_COUNT)], "sir")
    levels = np.arange(ROW_COUNT) % 2
    fit = fastsdr.fit(X, y, "sir", dimension=1, given=[2**70 + k for k in levels.tolist()])
    assert_same_fit(fit, fastsdr.fit(X, y, "sir", dimension=1, given=levels))


@pytest.mark.parametrize(
    "convert", [np.array, list, pd.Series, pl.Series, pa.array], ids=["numpy", "list", "pandas", "polars", "arrow"]
)
def test_blank_label_is_a_missing_value(convert):
    labels, groups = np.where(y > 1, "a", "b").tolist(), np.zeros(ROW_COUNT)
    labels[3] = " "
    with pytest.raises(ValueError, match=r"blank text counts as missing.* row 3"):
        fastsdr.fit(X, convert(labels), "sir")
    fit = fastsdr.fit(X, convert(labels), "sir", missing="drop")
    assert (fit.classes.tolist(), fit.dropped) == (["a", "b"], 1)
    assert_same_fit(fastsdr.fit_many(X, convert(labels), "sir", groups=groups, missing="drop")[0], fit)
    with pytest.raises(ValueError, match="blank text counts as missing"):
        fastsdr.fit_many(X, convert(labels), "sir", groups=groups, dimension=1)


def test_polars_enum_exported_to_arrow_matches_text_labels():
    labels = np.where(y > 1, "b", "a")
    column = pa.table(pl.DataFrame({"g": pl.Series(labels, dtype=pl.Enum(["b", "a"]))}))["g"]
    assert_close(fastsdr.fit(X, column, "sir").directions, fastsdr.fit(X, labels, "sir").directions)


def test_class_order_is_preserved_with_nulls_and_arrow_storage():
    codes = np.digitize(y, [0.5, 1.5])
    ordered = pd.Series(pd.Categorical([None, *codes[1:]], [2, 0, 1], ordered=True))
    arrow_backed = pd.Series(pd.arrays.ArrowExtensionArray(pa.array(ordered)))
    for labels in (ordered, arrow_backed):
        assert fastsdr.fit(X, labels, "sir", missing="drop").classes.tolist() == [2, 0, 1]
    fit = fastsdr.fit(X, y, "sir", dimension=1)
    nullable_integers = pl.Series([None, *(5 * codes[1:]).tolist()])
    for group, expected_names in [(ordered, ["2", "0", "1"]), (nullable_integers, ["0", "5", "10"])]:
        legend = plot.reduced(fit, X, y, group=group).get_legend()
        assert [text.get_text() for text in legend.get_texts()] == [*expected_names, "(missing)"]
    plt.close("all")


CATEGORIES = {
    "intervals": pd.interval_range(0, 3),
    "periods": pd.period_range("2020-01", periods=3, freq="M"),
    "dates": pd.date_range("2020-01-01", periods=3),
    "large_integers": 2**60 + np.arange(3),
}


@pytest.mark.parametrize("categories", CATEGORIES.values(), ids=CATEGORIES)
def test_levels_are_recognized_after_conversion_to_arrow_or_csv(categories):
    codes = np.arange(ROW_COUNT) % 3
    frame = pd.DataFrame({"a": X[:, 0], "g": pd.Categorical.from_codes(codes, categories)})
    fit = fastsdr.fit(frame, y + 2 * codes, "sir", dimension=1)
    for converted in (pa.table(frame), pd.read_csv(io.StringIO(frame.to_csv(index=False)))):
        assert_close(fit.transform(converted), fit.transform(frame))


def test_integer_enums_and_dictionary_encoded_nulls_are_factor_levels():
    members, codes = list(enum.Enum("Level", "p q r")), np.arange(ROW_COUNT) % 3
    expected = fastsdr.fit(pd.DataFrame({"a": X[:, 0], "g": pd.Categorical(codes)}), y, "sir", dimension=1)
    text = pa.array([[None, "q", "r"][code] for code in codes])
    chunks = [chunk.dictionary_encode(null_encoding="encode") for chunk in (text[:31], text[31:])]
    for frame in (
        pd.DataFrame({"a": X[:, 0], "g": [members[code] for code in codes]}),
        pa.table({"a": X[:, 0], "g": pa.chunked_array(chunks)}),
    ):
        assert_close(fastsdr.fit(frame, y, "sir", dimension=1, missing="impute").eigenvalues, expected.eigenvalues)


@pytest.mark.parametrize("convert", [pa.table, pl.from_arrow], ids=["arrow", "polars"])
def test_all_null_list_column_is_rejected(convert):
    frame = convert(pa.table({"a": X[:, 0], "e": pa.nulls(ROW_COUNT, pa.list_(pa.float64()))}))
    with pytest.raises(ValueError, match="the list length is unknown"):
        fastsdr.fit(frame, y, missing="impute")
