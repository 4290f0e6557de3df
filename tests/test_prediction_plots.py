"""Partial dependence plots and prediction bands, checked against the predictions of the fit."""

import io
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.sparse import csr_array

import fastsdr
from fastsdr import plot

from .checkpoints.generate import make_data
from .helpers import assert_close

INVALID_MATHTEXT = r"$\notlatex$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def make_array(row_count=300):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(row_count, 4))
    return X, np.exp(0.5 * X[:, 2] + 0.3 * X[:, 1] + 0.2 * rng.normal(size=row_count))


def replace_column(X, column, value):
    return np.where(np.arange(X.shape[1]) == column, value, X)


def get_level_names(ax):
    return [label.get_text() for label in ax.get_xticklabels()]


@pytest.fixture(scope="module")
def array_fit():
    return fastsdr.fit(*make_array(), dimension=1)


@pytest.fixture(scope="module")
def frame_problem():
    rng = np.random.default_rng(0)
    dose, is_missing = rng.normal(size=400), rng.random(400) < 0.2
    region, days = rng.choice(["north", INVALID_MATHTEXT, None], 400), rng.integers(18_000, 19_000, 400)
    X = pd.DataFrame({"dose": np.where(is_missing, np.nan, dose), INVALID_MATHTEXT: region})
    X["date"] = pd.to_datetime(days, unit="D")
    y = np.where(is_missing, 4, dose) + (region == "north") + days / 500 + 0.3 * rng.normal(size=400)
    return fastsdr.fit(X, y, missing="impute", dimension=1), X


@pytest.mark.parametrize("convert", [np.asarray, csr_array])
def test_curves_are_mean_predictions_in_order_of_importance(array_fit, convert):
    X, _ = make_array()
    axes = plot.partial_dependence(array_fit, convert(X))
    assert [ax.get_xlabel() for ax in axes[:2]] == ["x2", "x1"]
    for ax in axes:
        column = int(ax.get_xlabel()[1:])
        grid, curve = ax.lines[0].get_data()
        assert_close(grid[[0, -1]], np.quantile(X[:, column], [0.01, 0.99]))
        assert_close(curve, [array_fit.predict(replace_column(X, column, value)).mean() for value in grid], 1e-5)
    deciles = np.array(axes[0].collections[0].get_segments())[:, 0, 0]
    assert_close((X[:, [2]] <= deciles).mean(axis=0), np.arange(1, 10) / 10, 0.01)


def test_spline_basis_follows_the_column():
    X, y = make_array()
    fit = fastsdr.fit(X, y + np.sin(3 * X[:, 0]), splines=True, dimension=1)
    assert len(fit.mean) > 4
    grid, curve = plot.partial_dependence(fit, X, 0).lines[0].get_data()
    assert_close(curve, [fit.predict(replace_column(X, 0, value)).mean() for value in grid], 1e-5)
    assert sorted(ax.get_xlabel() for ax in plot.partial_dependence(fit, X)[:3]) == ["x0", "x1", "x2"]


def test_missing_indicator_follows_the_column(frame_problem):
    fit, X = frame_problem
    assert "dose=(missing)" in fit.feature_names
    grid, curve = plot.partial_dependence(fit, X, "dose").lines[0].get_data()
    assert_close(curve[::13], [fit.predict(X.assign(dose=value)).mean() for value in grid[::13]], 1e-5)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_levels_and_dates(frame_problem, convert):
    fit, X = frame_problem
    factor_axes, date_axes = plot.partial_dependence(fit, convert(X.iloc[:, ::-1]), [INVALID_MATHTEXT, "date"])
    factor_axes.figure.savefig(io.BytesIO())  # Raises if a name is parsed as mathtext.
    levels = [None if name == "(missing)" else name for name in get_level_names(factor_axes)]
    assert set(levels) == {"north", INVALID_MATHTEXT, None}
    expected = [fit.predict(X.assign(**{INVALID_MATHTEXT: level})).mean() for level in levels]
    assert_close(factor_axes.lines[0].get_ydata(), expected, 1e-5)
    days, curve = date_axes.lines[0].get_data()
    assert 18_000 < days[0] < days[-1] < 19_000
    assert curve[0] == pytest.approx(fit.predict(X.assign(date=pd.to_datetime(days[0], unit="D"))).mean(), 1e-5)


@pytest.mark.parametrize("cut_points", [[1], [0.8, 1.3]])
def test_classes_show_probabilities(cut_points):
    X, y = make_array()
    fit = fastsdr.fit(X, np.array(list("abc"))[np.digitize(y, cut_points)], dimension=1)
    ax = plot.partial_dependence(fit, X, 2)
    expected = np.array([fit.predict_proba(replace_column(X, 2, x)).mean(axis=0) for x in ax.lines[0].get_xdata()])
    is_binary = len(cut_points) == 1
    assert_close(np.array([line.get_ydata() for line in ax.lines]).T, expected[:, int(is_binary) :], 1e-5)
    assert ax.get_ylabel() == ("probability of b" if is_binary else "probability")


def test_several_responses_must_be_numeric():
    X, y = make_array()
    fit = fastsdr.fit(X, np.c_[y, -X[:, 2] + y], dimension=2)
    lines = plot.partial_dependence(fit, X, 2).lines
    expected = fit.predict(replace_column(X, 2, lines[0].get_xdata()[0])).mean(axis=0)
    assert_close(np.array([line.get_ydata()[0] for line in lines]), expected, 1e-5)
    fit = fastsdr.fit(X, pd.DataFrame({"a": y, "b": np.where(y > 1, "high", "low")}), dimension=1)
    with pytest.raises(ValueError, match="several numeric ones"):
        plot.partial_dependence(fit, X)


def test_dates_in_y_stay_dates():
    X, y = make_array()
    fit = fastsdr.fit(X, np.datetime64("2020-01-01", "s") + (1e7 * y).astype("m8[s]"), dimension=1)
    ax = plot.partial_dependence(fit, X, 2)
    assert ax.get_ylim()[0] > 18_000  # The decile marks do not extend the axis to 1970.
    grid, curve = ax.lines[0].get_data()
    expected = fit.predict(replace_column(X, 2, grid[0])).astype(np.int64).mean()
    assert abs(curve[0] - np.datetime64(int(expected), "s")) < np.timedelta64(100, "s")


def test_sample_of_many_rows_is_deterministic(array_fit):
    X, _ = make_array(20_000)
    first, second = (plot.partial_dependence(array_fit, X, 1).lines[0].get_xydata() for _ in range(2))
    assert (first == second).all()
    assert first[0, 1] == pytest.approx(array_fit.predict(replace_column(X, 1, first[0, 0])).mean(), 0.1)


def test_incomplete_rows_are_dropped_only_if_the_fit_dropped_them(array_fit):
    X, y = make_array()
    X[7, 0] = np.nan
    with pytest.raises(ValueError, match="row 7"):
        plot.partial_dependence(array_fit, X)
    fit = fastsdr.fit(X, y, missing="drop", dimension=1)
    value, average = plot.partial_dependence(fit, X, 2).lines[0].get_xydata()[0]
    assert average == pytest.approx(fit.predict(replace_column(np.delete(X, 7, axis=0), 2, value)).mean(), 1e-5)


def test_given_axes_are_used(array_fit):
    X, _ = make_array()
    axes = plt.subplots(1, 3)[1]
    assert plot.partial_dependence(array_fit, X, ax=axes[0]) is axes[0]
    assert plot.partial_dependence(array_fit, X, ["x0", -1], ax=axes[1:]).tolist() == axes[1:].tolist()
    assert [ax.get_xlabel() for ax in axes] == ["x2", "x0", "x3"]
    with pytest.raises(ValueError, match="each of 2 columns, not 3"):
        plot.partial_dependence(array_fit, X, [0, 1], ax=axes)


@pytest.mark.parametrize(
    ("columns", "error", "message"),
    [
        ("size", ValueError, "'size', which is not a column"),
        ([0, 4], ValueError, "index 4, but X has 4 columns"),
        (1.5, TypeError, "not 1.5"),
        ([], ValueError, "must not be empty"),
    ],
)
def test_invalid_columns_are_named(array_fit, columns, error, message):
    with pytest.raises(error, match=message):
        plot.partial_dependence(array_fit, make_array()[0], columns)


def test_named_method_has_no_partial_dependence():
    X, y = make_array()
    with pytest.raises(ValueError, match="method='sir' estimates directions but no link"):
        plot.partial_dependence(fastsdr.fit(X, y, "sir"), X)


def test_band_is_bounded_by_predicted_quantiles(array_fit):
    ax = plot.reduced(array_fit, *make_array())
    u = ax.lines[0].get_xdata()
    vertices = pd.DataFrame(ax.collections[1].get_paths()[0].vertices)
    expected = array_fit.predict_quantiles(array_fit.inverse_transform(u[:, None]), [0.05, 0.95])
    assert_close(vertices.groupby(0)[1].agg(["min", "max"]).to_numpy(), expected, 1e-4)


def test_no_band_without_a_fitted_curve():
    X, y = make_array()
    for fit in (fastsdr.fit(X, y, "sir", dimension=1), fastsdr.fit(X, y, dimension=2)):
        assert len(plot.reduced(fit, X, y).collections) == 1


def test_format_2_fit_has_curves_but_no_band():
    fit = fastsdr.load(Path(__file__).parent / "checkpoints/format_2/linear.npz")
    X, y = make_data()[:2]
    ax = plot.reduced(fit, X, y)
    assert (ax.lines[0].get_linestyle(), len(ax.collections)) == ("-", 1)
    value, average = plot.partial_dependence(fit, X[:200], 0).lines[0].get_xydata()[0]
    assert average == pytest.approx(fit.predict(replace_column(X[:200], 0, value)).mean())
    assert plot.scores(fit).get_legend() is None


def test_scores_legend_names_predict(array_fit):
    assert plot.scores(array_fit).get_legend().get_texts()[1].get_text().startswith("predict")
