"""Plot the values that a fit stores: eigenvalues, cross-validated scores and loadings."""

from dataclasses import replace
from itertools import compress

import numpy as np
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.container import Container

from .._data import Table, validate_table
from .._data.input_types import PredictorInput
from .._decomposition.whitening import standardize_in_place
from .._prediction.predictor import Predictor
from .._results import Bootstrap, Fit
from .._results.summaries import get_score_name
from .._results.variables import VariableSummary
from .._typing import FloatArray
from ._canvas import MAX_BAR_COUNT, PLAIN_TEXT, draw_legend, get_axes

MAX_DIRECTIONS = 4  # Maximum number of directions in a plot of loadings.
MIN_SPECTRUM_COLUMN_COUNT = 50  # Minimum number of columns for X to be treated as a spectrum.
# Maximum mean absolute difference between the correlations of adjacent columns of a spectrum, as a fraction of the
# standard deviation of those correlations.
MAX_SPECTRUM_ROUGHNESS = 0.4


def eigenvalues(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Plot the leading eigenvalues of `fit` as bars, or its importances if it has no eigenvalues.

    If tests chose the dimension, bar k is labeled with the p-value of the hypothesis that there are fewer than k
    directions.

    Parameters
    ----------
    fit : Fit
        A fitted reduction.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.
    """
    ax = get_axes(ax)
    values = (fit.importance if fit.eigenvalues is None else fit.eigenvalues)[:MAX_BAR_COUNT]
    direction_numbers = np.arange(1, len(values) + 1)
    bars = ax.bar(direction_numbers, values, color=["C0" if k <= fit.dimension else "0.75" for k in direction_numbers])
    if fit.test and fit.eigenvalues is not None:
        labels = [f"p = {p:.2g}" if p >= 1e-4 else "p < 0.0001" for p in fit.test.p_value] + [""] * len(values)
        ax.bar_label(bars, labels[: len(values)], padding=3, fontsize="small", rotation=90 * (len(values) > 6))
        ax.margins(y=0.45 if len(values) > 6 else 0.12)
    ax.set(
        xlabel="direction",
        xticks=direction_numbers[:: 1 + len(values) // 11],
        ylabel="importance" if fit.eigenvalues is None else "eigenvalue",
    )
    ax.set_title(f"{fit.method}: dimension {fit.dimension}")
    return ax


def scores(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Plot the R^2 or Brier skill score on held-out rows against the dimension, and mark the selected dimension.

    The point at the selected dimension is the score of `Fit.predict`. The other points are those of the models that
    the search compared, so they are not strictly comparable with it.

    Parameters
    ----------
    fit : Fit
        A fit with ``method="auto"``.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.
    """
    if fit.scores is None:
        raise ValueError("only an automatic fit has held-out scores; for a named method, see plot.eigenvalues")
    ax = get_axes(ax)
    line = ax.plot(np.arange(len(fit.scores)), fit.scores, marker="o", markersize=4)
    if fit.dimension < len(fit.scores):
        marker = ax.plot(fit.dimension, fit.scores[fit.dimension], "o", markersize=12, fillstyle="none", color="C3")
        if isinstance(fit._predictor, Predictor):  # In a format 2 checkpoint, every score is from the search.
            ax.legend([*line, *marker], ["search", "predict, at the selected dimension"], frameon=False)
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="dimension", title=f"dimension {fit.dimension}")
    ax.set_ylabel(f"{get_score_name(fit)} on held-out rows".replace("^2", "\N{SUPERSCRIPT TWO}"))
    return ax


def _is_spectrum(fit: Fit) -> bool:
    """Return whether the columns' correlations with the first reduced predictor vary smoothly, as for a spectrum."""
    correlations = fit.correlations[:, 0]
    if fit.levels or len(correlations) < MIN_SPECTRUM_COLUMN_COUNT:
        return False
    return bool(np.mean(abs(np.diff(correlations))) < MAX_SPECTRUM_ROUGHNESS * correlations.std())


def _draw_lines(
    ax: Axes, variables: VariableSummary, values: FloatArray, half_widths: FloatArray | None
) -> list[Artist | Container]:
    """Draw each column of `values` as a line, with a band of `half_widths`. Return the legend handles."""
    indices = np.arange(len(values))
    lines = ax.plot(indices, values, linewidth=1)
    if half_widths is not None:
        for line, center, half_width in zip(lines, values.T, half_widths.T):
            lower, upper = center - half_width, center + half_width
            ax.fill_between(indices, lower, upper, color=line.get_color(), alpha=0.25, linewidth=0)
    ticks = indices[:: len(indices) // 8 + 1]
    names = variables.names
    ax.set_xticks(ticks, [names[j] for j in ticks], rotation=30, ha="right", **PLAIN_TEXT)
    ax.axhline(0, color="0.3", linewidth=0.8)
    ax.set_ylabel("loading per standard deviation")
    return list(lines)


def _draw_bars(
    ax: Axes, variables: VariableSummary, values: FloatArray, half_widths: FloatArray | None
) -> list[Artist | Container]:
    """Draw `values` of the most important `variables` as bars with error bars of `half_widths`.

    Correlations are drawn as markers. Return the legend handles: one per direction, and one for the markers.
    """
    indices = variables.rank_by_importance()[:MAX_BAR_COUNT]
    names = variables.names
    correlations = variables.correlations
    is_factor = variables.is_factor[indices]
    bar_height = 0.8 / values.shape[1]
    handles: list[Artist | Container] = []
    for k in range(values.shape[1]):
        y_coordinates = np.arange(len(indices)) + (k + 0.5) * bar_height - 0.4
        errors = None if half_widths is None else half_widths[indices, k]
        error_style = {"linewidth": 1, "ecolor": "0.2"}
        bars = ax.barh(y_coordinates, values[indices, k], bar_height, xerr=errors, error_kw=error_style)
        handles.append(bars)
        for bar in compress(bars, is_factor):
            bar.set(hatch="////", edgecolor="white", linewidth=0)
        markers = ax.plot(
            correlations[indices, k], y_coordinates, "o", markersize=3, color="0.1", markerfacecolor="white"
        )
    ax.set_yticks(range(len(indices)), [names[j] for j in indices], **PLAIN_TEXT)
    factor_note = "\n(hatched: a factor, which has no sign)" if is_factor.any() else ""
    ax.set(xlabel=f"loading per standard deviation{factor_note}", ylim=(len(indices) - 0.5, -0.5))
    ax.axvline(0, color="0.3", linewidth=0.8)
    return [*handles, *markers]


def loadings(
    fit: Fit | Bootstrap, X: PredictorInput | None = None, *, line: bool | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the loadings and correlations of the 20 most important variables, for up to four directions.

    Parameters
    ----------
    fit : Fit or Bootstrap
        A fitted reduction. A `Bootstrap` adds 95% confidence intervals.
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features), optional
        The predictors that were fitted. Needed only if ``fit.sd`` is None, to compute the standard deviations and
        correlations of the columns.
    line : bool, optional
        If True, draw the loadings of all variables as lines, in column order. If False, draw bars in order of
        importance. By default, lines are drawn if the columns vary smoothly, as in a spectrum.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.
    """
    bootstrap, fit = (fit, fit.fit) if isinstance(fit, Bootstrap) else (None, fit)
    if fit.dimension == 0:
        raise ValueError("the fit has dimension 0, so there are no loadings; refit with dimension=1 or more")
    if X is not None and fit.sd is None:
        fit = _add_scale_statistics(fit, validate_table(X, fit._schema))
    variables = VariableSummary(fit)
    values, half_widths = variables.loadings[:, :MAX_DIRECTIONS], None
    if bootstrap is not None:
        values, _, _, high = (matrix[:, :MAX_DIRECTIONS] for matrix in bootstrap._compute_loading_intervals())
        half_widths = high - values
    draw_loadings = _draw_lines if (_is_spectrum(fit) if line is None else line) else _draw_bars
    ax = get_axes(ax)
    handles = draw_loadings(ax, variables, values, half_widths)
    names = [f"direction {k + 1}" for k in range(values.shape[1])] + ["correlation"]
    draw_legend(ax, handles, names[: len(handles)])
    return ax


def _add_scale_statistics(fit: Fit, X: Table) -> Fit:
    """Return a copy of `fit` with the column standard deviations and correlations computed from `X`."""
    reduced_predictors = fit.transform(X)
    normalized_weights = np.full(X.n, 1 / X.n)
    sd_chunks, correlation_chunks = [], []
    for chunk in X.iterate_column_chunks():
        sd_chunks.append(standardize_in_place(chunk, normalized_weights)[1])
        correlation_chunks.append(chunk.T @ reduced_predictors / X.n)
    return replace(fit, sd=np.concatenate(sd_chunks), _correlations=np.concatenate(correlation_chunks))
