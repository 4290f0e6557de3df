"""Test the data, labels and layout of the Matplotlib artists that `fastsdr.plot` draws."""

import io
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

import fastsdr
from fastsdr import plot

from .helpers import assert_close, make_problem

# By default, Matplotlib parses "$...$" as mathtext, and omits a label that starts with "_" from the legend.
SPECIAL_LABELS = [r"$\notlatex$", "_under", "<b>", "d"]


@pytest.fixture
def ax():
    """Yield new axes, then render the current figure, which fails if a label is parsed as mathtext."""
    yield plt.subplots()[1]
    plt.gcf().savefig(io.BytesIO())
    plt.close("all")


def get_scatter_points(ax):
    """Return the coordinates of the first scatter plot in `ax`, with shape (point_count, 2)."""
    return np.array(ax.collections[0].get_offsets())


def get_strings(texts):
    """Return the string of each Matplotlib `Text` in `texts`."""
    return [text.get_text() for text in texts]


def test_reduced_and_residuals_draw_expected_points(ax):
    X, y = make_problem()
    fit = fastsdr.fit(X, y, "ols_phd")
    assert plot.reduced(fit, X, pd.Series(y, name=SPECIAL_LABELS[0]), 1, ax=ax) is ax
    assert_close(get_scatter_points(ax), np.c_[fit.transform(X)[:, 1], y])
    design = np.c_[X, np.ones(600)]
    assert_close(get_scatter_points(plot.residuals(fit, X, y))[:, 1], y - design @ np.linalg.lstsq(design, y)[0])
    assert_close(get_scatter_points(plot.reduced(fit, X, y, (1, 0))), fit.transform(X)[:, ::-1])
    with pytest.raises(ValueError, match="below the fit's dimension, 2"):
        plot.reduced(fit, X, y, 2)


@pytest.mark.parametrize("dimension", [1, 2])
def test_reduced_labels_classes_and_keeps_rare_class_when_subsampling(ax, dimension):
    X, y = make_problem(100_000)
    labels = np.array(SPECIAL_LABELS[:3])[np.digitize(y, [1, 14])]
    plot.reduced(fastsdr.fit(X, labels, "save", dimension=dimension), X, labels, ax=ax)
    texts = ax.get_legend().get_texts() if dimension == 2 else ax.get_yticklabels()
    assert get_strings(texts) == sorted(SPECIAL_LABELS[:3])
    point_counts = np.unique(ax.collections[0].get_facecolors(), axis=0, return_counts=True)[1]
    assert point_counts.min() == np.sum(y >= 14)
    assert point_counts.sum() < 10_000


def test_reduced_draws_fitted_curve_and_group_legend(ax):
    X, y = make_problem()
    fit, groups = fastsdr.fit(X, y, dimension=1), np.array(SPECIAL_LABELS)[np.arange(600) % 4]
    u, curve = plot.reduced(fit, X, y, group=groups, ax=ax).lines[0].get_data()
    assert_close(curve, fit.predict(fit.inverse_transform(u[:, None])), 1e-6)  # A network link uses float32.
    assert get_strings(ax.get_legend().get_texts()) == sorted(SPECIAL_LABELS)


def test_reduced_draws_contours_of_predictions(ax):
    X, y = make_problem()
    fit = fastsdr.fit(X, y, dimension=2)
    contours = plot.reduced(fit, X, y, (1, 0)).collections[1]
    for level, path in zip(contours.levels, contours.get_paths()):
        if len(path.vertices):
            predictions = fit.predict(fit.inverse_transform(path.vertices[:, ::-1]))
            assert np.median(predictions) == pytest.approx(level, abs=0.05)  # Contours interpolate on a grid.


@pytest.mark.parametrize("method", ["auto", "sir"])
def test_reduced_draws_class_distributions_and_probability_for_binary_response(ax, method):
    X, _ = make_problem(3000)
    labels = np.array(SPECIAL_LABELS[:2])[(X[:, 0] + np.random.default_rng(1).normal(size=3000) > 0).astype(int)]
    fit = fastsdr.fit(X, labels, method, dimension=1)
    u, probabilities = plot.reduced(fit, X, pd.Series(labels, name=SPECIAL_LABELS[0]), ax=ax).lines[0].get_data()
    assert len(ax.patches) == 2
    assert abs(probabilities - ndtr(u)).max() < 0.15  # maximum sampling error along the probit curve


@pytest.mark.parametrize(
    "make_response",
    [np.array, lambda y: y > 1, lambda y: np.digitize(y, [0, 2]).astype(str)],
    ids=["continuous", "binary", "three_classes"],
)
def test_reduced_draws_lower_triangular_grid_for_all_directions(ax, make_response):
    X, y = make_problem()
    response = make_response(y)
    fit = fastsdr.fit(X, response, "save", dimension=3)
    grid = plot.reduced(fit, X, response, "all")
    assert [[panel.axison for panel in row] for row in grid] == np.tri(3, dtype=bool).tolist()
    assert_close(np.sort(get_scatter_points(grid[2, 1]), axis=0), np.sort(fit.transform(X)[:, 1:], axis=0))
    with pytest.raises(ValueError, match="ax must be None for a grid"):
        plot.reduced(fit, X, response, (0, 1, 2), ax=ax)


def test_loadings_draws_bootstrap_intervals_and_scores_draws_fit_scores(ax):
    X, y = make_problem()
    bootstrap = fastsdr.bootstrap(X, y, dimension=1, resamples=20, rng=0)
    (intervals,) = plot.loadings(bootstrap, ax=ax).collections
    assert_close(np.array(intervals.get_segments())[:, :, 0], bootstrap.to_frame()[["low 1", "high 1"]].to_numpy())
    assert_close(plot.scores(bootstrap.fit).lines[0].get_ydata(), bootstrap.fit.scores)
    with pytest.raises(ValueError, match="only an automatic fit"):
        plot.scores(fastsdr.fit(X, y, "sir", dimension=1))


def test_loadings_draws_line_for_autocorrelated_columns_and_bars_otherwise(ax):
    noise = np.random.default_rng(0).normal(size=(600, 80))
    autocorrelated_fit, independent_fit = (
        fastsdr.fit(X, X[:, 30], "sir", dimension=1) for X in (noise.cumsum(axis=1), noise)
    )
    assert_close(plot.loadings(autocorrelated_fit).lines[0].get_ydata(), autocorrelated_fit.loadings[:, 0])
    assert len(plot.loadings(independent_fit).patches) == 20


def test_reduced_draws_density_for_large_n(ax):
    X, y = make_problem(50_000)
    plot.reduced(fastsdr.fit(X, y, "sir"), X, y, ax=ax)
    assert 49_900 < ax.collections[0].get_array().sum() <= 50_000  # Extreme rows may lie outside the binned range.


def test_eigenvalues_loadings_and_slices_draw_values_of_fit(ax):
    X, y = make_problem()
    frame = pd.DataFrame(X, columns=SPECIAL_LABELS)
    fit = fastsdr.fit(frame, y, "save")
    assert_close([bar.get_height() for bar in plot.eigenvalues(fit).patches], fit.eigenvalues)
    assert plt.gca().texts[2].get_text() == f"p = {fit.test.p_value[2]:.2g}"

    table = fit.to_frame()
    expected_loadings = table[["loading 1", "loading 2"]].to_numpy().T.ravel()
    assert_close([bar.get_width() for bar in plot.loadings(fit, ax=ax).patches], expected_loadings)
    assert get_strings(ax.get_yticklabels()) == table.index.tolist()
    ax.figure.canvas.draw()
    assert ax.get_legend().get_window_extent().y0 >= ax.get_window_extent().y1  # The legend is above the axes.
    format_1_fit = replace(fit, sd=None, _correlations=None)  # Checkpoint format 1 stores neither field.
    assert_close([bar.get_width() for bar in plot.loadings(format_1_fit, frame).patches], expected_loadings)

    by_slice = pd.Series(fit.transform(X)[:, 0]).groupby(np.searchsorted(fit.cut_points, y))
    mean_line, _, (error_bars,) = plot.slices(fit, frame, y).containers[0]
    half_lengths = np.array([np.ptp(segment[:, 1]) / 2 for segment in error_bars.get_segments()])
    assert_close(mean_line.get_ydata().astype(float), by_slice.mean().to_numpy())
    assert_close(half_lengths, by_slice.std(ddof=0).to_numpy())


@pytest.mark.parametrize("n", [600, 20_000])
@pytest.mark.parametrize("dtype", ["timedelta64[s]", "datetime64[D]", "float64"])
def test_temporal_or_large_offset_response_has_distinct_slice_labels(ax, n, dtype):
    X, y = make_problem(n)
    y = (100_000 + 10 * y).astype(dtype)
    fit = fastsdr.fit(X, y, "sir", dimension=1, slices=5)
    assert plot.reduced(fit, X, y, ax=ax).has_data()
    assert len(set(get_strings(plot.slices(fit, X, y).get_xticklabels()))) == 5
