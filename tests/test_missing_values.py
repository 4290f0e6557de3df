"""Missing values raise an error by default, and are dropped or imputed according to the `missing` option."""

import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse
from sklearn.utils.estimator_checks import check_estimator

import fastsdr
import fastsdr.dask
from fastsdr import plot
from fastsdr.sklearn import SIR, SDRClassifier, SDRRegressor

from .factor_frames import MIN_HELD_OUT_R2, make_factor_problem, to_categorical
from .helpers import ALL_METHODS, assert_close, assert_same_fit, make_problem


def make_incomplete_problem():
    """Return `make_factor_problem()` with missing values in 42 rows of the frame."""
    frame, y = make_factor_problem()
    frame.loc[10:39, "x"] = np.nan
    frame.loc[30:49, "region"] = None
    frame.loc[[3, 400], "z"] = np.nan
    return frame, y


def test_error_names_incomplete_columns_and_missing_option():
    with pytest.raises(ValueError, match=r"row 3, column 'z'.* are 'x', 'region', 'z'; .*missing='drop'.*'impute'"):
        fastsdr.fit(*make_incomplete_problem(), "sir")
    with pytest.raises(ValueError, match="missing must be one of"):
        fastsdr.fit(*make_incomplete_problem(), missing="ignore")
    frame, y = make_factor_problem()
    with pytest.raises(ValueError, match=r"all 600 rows because each has a missing value \(600 of them in column 'z'"):
        fastsdr.fit(frame.assign(z=np.nan), y, missing="drop")


@pytest.mark.parametrize("method", ALL_METHODS)
def test_drop_matches_fit_of_complete_rows(method):
    (frame, y), weights = make_incomplete_problem(), np.linspace(1, 2, 600)
    y, weights[101] = np.where(np.arange(600) == 100, np.nan, y), np.nan
    is_complete = frame.notna().all(axis=1).to_numpy() & ~np.isnan(y + weights)
    fit = fastsdr.fit(frame, y, method, dimension=1, weights=weights, missing="drop")
    expected = fastsdr.fit(frame[is_complete], y[is_complete], method, dimension=1, weights=weights[is_complete])
    assert_same_fit(fit, expected)
    assert (fit.n, fit.dropped) == (556, 44)
    assert "Dropped: 44 incomplete rows" in str(fit)


@pytest.mark.parametrize(
    "convert",
    [
        lambda labels: pd.Series(labels, dtype="category"),
        pl.Series,
        lambda labels: pa.array(labels).dictionary_encode(),
        lambda labels: np.ma.masked_equal([label or "?" for label in labels], "?"),
    ],
    ids=["pandas", "polars", "arrow", "masked"],
)
def test_drop_removes_rows_with_missing_label_in_y_or_given(convert):
    X, y = make_problem()
    labels = np.where(y > 1, "high", "low")
    incomplete_labels = convert([None, *labels[1:].tolist()])
    assert_same_fit(fastsdr.fit(X, incomplete_labels, "sir", missing="drop"), fastsdr.fit(X[1:], labels[1:], "sir"))
    expected = fastsdr.fit(X[1:], X[1:, 0], "sir", given=labels[1:])
    assert_same_fit(fastsdr.fit(X, X[:, 0], "sir", given=incomplete_labels, missing="drop"), expected)


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_infinite_value_is_not_treated_as_missing(missing):
    X, y = make_problem()
    X[2, 0], X[7, 1] = np.nan, np.inf
    with pytest.raises(ValueError, match="row 7, column 1; it is infinite"):
        fastsdr.fit(X, y, "sir", missing=missing)


def test_impute_uses_median_and_adds_missing_indicator():
    frame, y = make_incomplete_problem()
    fit = fastsdr.fit(frame, y, "sir", dimension=1, missing="impute")
    medians = frame.quantile(0.5, numeric_only=True, interpolation="lower")
    # z has too few missing values to get an indicator.
    imputed = frame.fillna({**medians, "region": "none"}).assign(is_x_missing=frame.x.isna())
    assert_close(fit.transform(frame), fastsdr.fit(imputed, y, "sir", dimension=1).transform(imputed))
    assert fit.selected == fastsdr.drop_one(frame, y, "sir", missing="impute").predictors == tuple(frame.columns)
    with pytest.raises(ValueError, match=r"y has a missing.*imputes X only"):
        fastsdr.fit(frame, np.r_[np.nan, y[1:]], missing="impute")


def test_missing_value_absent_from_training_data_has_zero_effect():
    frame, y = make_factor_problem()
    fit = fastsdr.fit(frame, y, missing="impute")
    row = pd.DataFrame({"x": [None], "region": [np.nan], "z": [np.nan], "color": [None]})
    for converted in (row, pl.from_pandas(row), pa.table(row)):
        assert abs(fit.transform(converted)).max() < 1e-12  # Zero up to rounding.
    assert abs(fit.predict(row)[0] - y.mean()) < 0.2  # The fitted link is only nearly linear; y has an SD of 1.6.
    with pytest.raises(ValueError, match="missing='impute' imputes X, also in transform"):
        fastsdr.fit(frame, y).predict(row)


@pytest.mark.parametrize("is_informative", [False, True])
def test_missing_indicator_has_large_loading_only_if_informative(is_informative):
    rng = np.random.default_rng(0)
    X, is_missing = rng.normal(size=(3000, 4)), rng.random((3000, 4)) < 0.2
    indicator_effect = 3 * is_informative * is_missing[:, 1]
    y = X[:, 0] + indicator_effect + 0.3 * rng.normal(size=3000)
    conditional_mean = np.where(is_missing[:, 0], 0, X[:, 0]) + indicator_effect
    X[is_missing] = np.nan
    fit = fastsdr.fit(X[:1000], y[:1000], missing="impute")
    # Both thresholds cover the estimation error of 1,000 rows. The informative indicator's effect has an SD of 1.2.
    assert np.std(fit.predict(X[1000:]) - conditional_mean[1000:]) < 0.15
    assert (abs(fit.to_frame().loc["x1=(missing)", "loading 1"]) > 0.1) == is_informative


@pytest.mark.parametrize("missing", ["drop", "impute"])
@pytest.mark.parametrize("n", [600, 600_000])
def test_masks_and_nulls_are_equivalent_to_nan(missing, n):
    X, y = make_problem(n)
    X[::50, 1] = X[7, 2] = np.nan
    expected, columns = fastsdr.fit(X, y, "sir", dimension=1, missing=missing), dict(zip("abcd", X.T))
    for converted in (
        np.ma.masked_equal(np.nan_to_num(X, nan=-9), -9),
        sparse.csr_array(X),
        pd.DataFrame(columns, dtype="Float64"),
        pl.DataFrame(columns).fill_nan(None),
        pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()}),
    ):
        assert_same_fit(fastsdr.fit(converted, y, "sir", dimension=1, missing=missing), expected)


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_each_entry_point_matches_in_memory_fit(missing):
    frame, y = make_incomplete_problem()
    # z gets no indicator, so the fit would depend on the imputed median, which a stream only approximates.
    frame["z"] = frame.z.fillna(0)
    options = {"dimension": 1, "slices": [-1, 0, 1], "missing": missing}
    expected, dask_frame = fastsdr.fit(frame, y, "sir", **options), dd.from_pandas(frame.assign(y=y), 3)
    # In the second batch, region is entirely missing and has a float dtype, as it would if read from a CSV file.
    batches = [
        (frame.iloc[rows].dropna(axis=1, how="all").reindex(columns=frame.columns), y[rows])
        for rows in np.split(np.arange(600), [30, 50])
    ]
    fits = [
        fastsdr.fit_batches(lambda: batches, "sir", **options),
        fastsdr.dask.fit(dask_frame[list(frame)], dask_frame.y, "sir", **options),
        fastsdr.fit_many(frame, y, "sir", groups=np.zeros(600), **options)[0],
        fastsdr.bootstrap(frame, y, "sir", resamples=2, **options).fit,
        SIR(1, slices=[-1, 0, 1], missing=missing).fit(frame, y).fit_,
    ]
    if missing == "drop":
        moments = fastsdr.Moments([-1, 0, 1], missing="drop").update(to_categorical(frame), y)
        fits.append(moments.fit("sir", dimension=1))
    transformable_rows = frame.dropna() if missing == "drop" else frame
    for fit in fits:
        assert (fit.n, fit.dropped) == (expected.n, expected.dropped)
        assert_close(fit.transform(transformable_rows), expected.transform(transformable_rows))
    assert fastsdr.dimension_test(frame, y, "sir", missing=missing).p_value[0] < 1e-9  # The signal is strong.
    assert plot.reduced(expected, frame, y, group=frame.region).has_data()
    plt.close("all")


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_fit_many_on_stacked_problems_matches_separate_fits(missing):
    X, y = make_problem()
    X[:20, 1] = np.nan
    fits = fastsdr.fit_many(X.reshape(2, 300, 4), y.reshape(2, 300), "sir", dimension=1, missing=missing)
    for fit, rows in zip(fits, (slice(300), slice(300, None))):
        expected = fastsdr.fit(X[rows], y[rows], "sir", dimension=1, missing=missing)
        assert_close(fit.transform(X[20:]), expected.transform(X[20:]))


def test_single_pass_interfaces_reject_impute():
    with pytest.raises(ValueError, match="use fit_batches"):
        fastsdr.Moments(missing="impute")
    assert not hasattr(SIR(missing="impute"), "partial_fit")


def test_sklearn_estimators_support_missing_option():
    expected_failures = {f"check_sample_weight_equivalence_on_{layout}_data": "p > n" for layout in ("dense", "sparse")}
    check_estimator(SIR(1, missing="impute"), expected_failed_checks=expected_failures, on_skip=None)
    (frame, y), (test_frame, test_y) = make_incomplete_problem(), make_factor_problem(seed=1)
    assert SDRRegressor(missing="drop").fit(frame, np.r_[np.nan, y[1:]]).score(test_frame, test_y) > MIN_HELD_OUT_R2
    labels = pd.Series([None, *np.where(y > 0, "up", "down")[1:]])
    accuracy = SDRClassifier(missing="drop").fit(frame, labels).score(test_frame, np.where(test_y > 0, "up", "down"))
    assert accuracy > 0.85  # The Bayes accuracy is about 0.9, with a standard error of 0.012 on 600 rows.
