"""Every entry point rejects invalid input with an error message that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import fastsdr

from .helpers import ALL_METHODS, make_problem

X, y = make_problem(200)
ONES = np.ones(200)
LABELS = np.where(y > 1, "a", "b")


def replace_element(array, index, value):
    """Return a copy of `array` with `value` at `index`. The copy has the object dtype if `value` requires it."""
    array = np.array(array, object if value is None or value is pd.NA or isinstance(value, str) else None)
    array[index] = value
    return array


def to_column_dict(array):
    return dict(zip("abcd", array.T))


COLUMNS = to_column_dict(X)
X_WITH_NAN = replace_element(X, (7, 2), np.nan)
RECORDS_MESSAGE = "y holds records"

# Each case is (X, y, weights, message pattern).
NONFINITE_X_CASES = {
    "x_nan": (X_WITH_NAN, y, None, "row 7, column 2"),
    "x_infinite": (replace_element(X, ([199, 30], [0, 3]), -np.inf), y, None, "row 30, column 3"),
    "x_nan_in_zero_weight_row": (X_WITH_NAN, y, replace_element(ONES, 7, 0), "row 7, column 2"),
    "x_none": (replace_element(X, (7, 2), None), y, None, "row 7, column 2"),
    "x_masked": (np.ma.masked_invalid(X_WITH_NAN), y, None, "row 7, column 2.*masked"),
    "x_pandas_float_na": (
        pd.DataFrame(to_column_dict(replace_element(X, (7, 2), pd.NA)), dtype="Float64"),
        y,
        None,
        "row 7, column 'c'",
    ),
    "x_pandas_boolean_na": (
        pd.DataFrame(COLUMNS).assign(c=pd.array(replace_element(y > 0, 7, None), "boolean")),
        y,
        None,
        "row 7, column 'c'",
    ),
    "x_polars_null": (pl.DataFrame(to_column_dict(X_WITH_NAN)).fill_nan(None), y, None, "row 7, column 'c'"),
    "x_arrow_null": (
        pa.table({**COLUMNS, "c": pa.array(replace_element(y, 7, None).tolist())}),
        y,
        None,
        "row 7, column 'c'",
    ),
}
INVALID_DATA_CASES = {
    **NONFINITE_X_CASES,
    "y_infinite": (X, replace_element(y, 5, np.inf), None, "y has a missing or infinite value at row 5"),
    "y_text_none": (X, replace_element(LABELS, 5, None), None, "y has a missing.* row 5"),
    "y_text_nan": (X, [*"ab" * 99, np.nan, "a"], None, "y has a missing.* row 198"),
    "y_pandas_na": (X, pd.Series(replace_element(LABELS, 5, pd.NA), dtype="string"), None, "y has a missing.* row 5"),
    "y_nat": (
        X,
        replace_element(np.arange(200).astype("M8[D]"), 5, np.datetime64("NaT", "D")),
        None,
        "y has a missing.* row 5",
    ),
    "y_mixed_types": (X, replace_element(y, 5, "five"), None, "only numbers, only dates or only text"),
    "y_complex": (X, y + 0j, None, "complex"),
    "weights_nan": (X, y, replace_element(ONES, 3, np.nan), "weights has a missing.* row 3"),
    "weights_negative": (X, y, replace_element(ONES, 3, -1), "negative, but row 3"),
    "weights_wrong_length": (X, y, ONES[1:], r"200 rows, but has shape \(199,\)"),
    "y_wrong_length": (X, y[1:], None, r"\(200, 4\), but y has 199"),
    "x_1d": (X[:, 0], y, None, r"2-D.*\(200,\)"),
    "y_3d": (X, y[:, None, None], None, r"\(200, 1, 1\)"),
    "x_ragged": ([[1, 2], [3]], [1, 2], None, "differ in length"),
    "index_mismatch": (
        pd.DataFrame(X),
        pd.Series(y)[::-1],
        None,
        "indexes of X and y differ: row 0 is labeled 0 and 199",
    ),
    "x_complex": (X + 0j, y, None, "column 0 of X.*complex"),
    "x_string_element": (replace_element(X, (7, 2), "1.5"), y, None, "column 2 of X.*str at row 7, such as '1.5'"),
    "x_numeric_text": (pd.DataFrame(COLUMNS).assign(c="3,5"), y, None, "column 'c' of X holds numbers as text.*'3,5'"),
    "x_identifier": (
        pd.DataFrame(COLUMNS).assign(c=pd.Categorical(np.arange(200))),
        y,
        None,
        "column 'c' of X.*identifier",
    ),
    "x_time_of_day": (pl.DataFrame(COLUMNS).with_columns(c=pl.time(10, 30)), y, None, "column 'c' of X"),
    "x_sparse_nan": (sparse.csr_array(X_WITH_NAN), y, None, "row 7, column 2"),
    "x_sparse_complex": (sparse.csr_array(X + 0j), y, None, "complex"),
    "y_sparse": (X, sparse.csr_array(y[:, None]), None, r"y.toarray\(\)"),
    "y_record_array": (X, np.rec.fromarrays([y, abs(y)], names="first,second"), None, RECORDS_MESSAGE),
    "y_polars_struct": (X, pl.DataFrame({"event": y > 0, "time": y}).to_struct(), None, RECORDS_MESSAGE),
    "weights_all_zero": (X, y, 0 * ONES, "weight|no rows"),
    "no_rows": (X[:0], y[:0], None, "no rows|0 rows"),
    "y_constant": (X, ONES / 10, None, "y is constant.*nothing to estimate"),
    "x_constant": (X * 0 + 0.1, y, None, "rank 0.*nothing to estimate"),
}

ENTRY_POINTS = {
    **{
        method: lambda X, y, weights, method=method: fastsdr.fit(X, y, method, weights=weights)
        for method in ("auto", "sir", "doc", "ols_phd")
    },
    "dimension_test": lambda X, y, weights: fastsdr.dimension_test(X, y, "save", weights=weights),
    "drop_one": lambda X, y, weights: fastsdr.drop_one(X, y, "sir", weights=weights),
    "Moments": lambda X, y, weights: fastsdr.Moments().update(X, y, weights).fit("sir", dimension=1),
    "fit_batches": lambda X, y, weights: fastsdr.fit_batches(lambda: [(X, y, weights)], "sir"),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("case", INVALID_DATA_CASES)
def test_invalid_data_is_rejected(entry_point, case):
    *arguments, pattern = INVALID_DATA_CASES[case]
    with pytest.raises((ValueError, TypeError), match=pattern):
        ENTRY_POINTS[entry_point](*arguments)


@pytest.mark.parametrize("entry_point", [name for name in ENTRY_POINTS if name != "auto"])
def test_named_method_with_too_few_rows_suggests_shrinkage(entry_point):
    with pytest.raises(ValueError, match=r"n = 5.*p = 4.*shrinkage"):
        ENTRY_POINTS[entry_point](X[:5], y[:5], None)


@pytest.mark.parametrize("dimension", [0, 2])
@pytest.mark.parametrize("case", NONFINITE_X_CASES)
def test_transform_and_predict_reject_nonfinite_x(case, dimension):
    X_invalid, _, _, pattern = NONFINITE_X_CASES[case]
    with pytest.raises(ValueError, match=pattern):
        fastsdr.fit(X, y, "sir", dimension=dimension).transform(X_invalid)
    with pytest.raises(ValueError, match=pattern):
        fastsdr.fit(X, y, dimension=dimension).predict(X_invalid)


@pytest.mark.parametrize(
    ("method", "options", "pattern"),
    [
        ("sir", {"dimension": 3, "slices": 3}, "at most 2, not 3.*slices - 1"),
        ("save", {"dimension": 5}, "at most 4.*rank"),
        ("auto", {"dimension": 5}, "at most 4.*rank"),
        ("sir", {"dimension": -1}, "at least 0"),
        ("sir", {"dimension": 1.5}, "dimension must be an integer"),
        ("sir", {"dimension": True}, "dimension must be an integer"),
        ("sir", {"slices": [0, 99]}, r"slice 2 \(99.0 < y\) has 0 rows"),
        ("save", {"slices": [y.min()]}, "slice 0 .* has 1 row, and this method needs at least 2"),
        ("save", {"slices": 150}, "has 1 row"),
        ("sir", {"slices": "classes"}, "class .* has 1 row.*continuous"),
        ("auto", {"slices": "classes"}, "class .* has 1 row.*continuous"),
        ("sir", {"slices": [2, 1]}, "strictly increasing"),
        ("sir", {"slices": [1, np.nan]}, "finite"),
        ("sir", {"slices": 1}, "at least 2"),
        ("sir", {"slices": "many"}, "a count, a sequence of cut points, 'classes' or 'numbers'"),
        ("phd_y", {"slices": 5}, "'sir'.*does not slice"),
        ("auto", {"slices": 5}, "None, 'classes' or 'numbers'"),
        ("auto", {"select": "yes"}, "None, True or False"),
        ("sir", {"select": True}, "'auto' only.*backward_select"),
        ("sir", {"clusters": np.arange(200) // 2}, "'auto' only"),
        ("auto", {"clusters": np.arange(199)}, r"200 rows, but has shape \(199,\)"),
        ("auto", {"clusters": replace_element(ONES, 3, np.nan)}, "clusters has a missing.* row 3"),
        ("SIR", {}, "one of.*'auto', 'sir'"),
        ("sir", {"alpha": 1}, "between 0 and 1"),
        ("sir", {"alpha": np.nan}, "between 0 and 1"),
        ("sir", {"threads": 0}, "at least 1"),
        ("sir", {"shrinkage": 2}, "from 0 to 1"),
    ],
)
def test_invalid_options_are_rejected(method, options, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        fastsdr.fit(X, y, method, **options)


def test_categorical_response_is_rejected_where_unsupported():
    labels = replace_element(LABELS, 0, "rare")
    with pytest.raises(ValueError, match="pHd needs a numeric y"):
        fastsdr.fit(X, labels, "phd_y")
    with pytest.raises(ValueError, match="class 'rare' has 1 row"):
        fastsdr.fit(X, labels, "save")
    with pytest.raises(ValueError, match="not cut points"):
        fastsdr.fit(X, labels, "sir", slices=[0.5])


def test_memory_limit_is_checked_before_allocation():
    X_large = np.broadcast_to(np.arange(3000.0), (100_000, 3000))
    with pytest.raises(ValueError, match=r"would need 134\.11 GiB"):  # 4 copies of 500 matrices of 3000 x 3000.
        fastsdr.fit(X_large, np.arange(100_000.0), "save", dimension=1, slices=500)


def test_memory_limit_is_configurable_and_error_suggests_valid_remedy(monkeypatch):
    X, y = make_problem(3000, 100)
    monkeypatch.setenv("FASTSDR_MEMORY_GIB", "0.005")
    with pytest.raises(ValueError, match=r"pass cut points.*FASTSDR_MEMORY_GIB"):
        fastsdr.Moments(2).update(X, y)
    assert fastsdr.Moments([1]).update(X, y).n == 3000
    monkeypatch.setenv("FASTSDR_MEMORY_GIB", "0.00001")
    with pytest.raises(ValueError, match="; use fewer predictors, or raise"):
        fastsdr.fit(X, y, "sir", dimension=1)


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize("n", [1, 2, 3, 4, 6, 9])
def test_tiny_sample_gives_finite_fit_or_explanatory_error(method, n):
    try:
        fit = fastsdr.fit(X[:n, :1], y[:n], method)
    except ValueError as error:
        assert n < (6 if method == "phd_quadratic" else 4)  # A quadratic fit needs 2 rows for each of its 3 terms.
        assert any(cause in str(error) for cause in ("nothing to estimate", "fits any y", "has 1 row", "its (p + 1)"))
    else:
        assert np.isfinite(fit.directions).all()
        assert fit.test is None or np.isfinite(fit.test.p_value).all()
