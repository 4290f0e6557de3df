"""Plot the statistics that the named methods use: slice moments and least-squares residuals."""

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from .._data import EMPTY, Options, Response, SliceSpec, Table, format_label
from .._data.input_types import PredictorInput
from .._decomposition.hessian import append_response, compute_joint_moments, drop_response, fit_linear_trend
from .._decomposition.whitening import compute_checked_whitening
from .._moments.map_reduce import Projection
from .._moments.slice_moments import compute_slice_moments
from .._moments.slicing import Slicing, argsort_classes, require_slice_count, slice_response
from .._results import Fit
from ._canvas import (
    MAX_BAR_COUNT,
    PLAIN_TEXT,
    draw_points,
    format_direction_name,
    get_axes,
    get_response_name,
    validate_and_transform,
)


def slices(fit: Fit, X: PredictorInput, y: ArrayLike, direction: int = 0, *, ax: Axes | None = None) -> Axes:
    """Plot the mean and the standard deviation of a reduced predictor in each slice of `y`.

    SIR detects differences between these means, and SAVE also detects differences between the standard deviations.

    Parameters
    ----------
    fit : Fit
        A fitted reduction. Its cut points or classes define the slices, if it has any.
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors, with the columns of `fit`.
    y : array-like of shape (n_samples,)
        A single response.
    direction : int, default 0
        Zero-based index of the direction.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.
    """
    data, (u,) = validate_and_transform(fit, X, y, direction)
    response = data.y[0]
    slicing = slice_response(
        response, EMPTY, SliceSpec(cuts=fit.cut_points), require_slice_count(10, min_default_size=5)
    )
    reduced_data = data._replace(X=Table([u[:, None]]))
    moments = compute_slice_moments(reduced_data, *slicing.get_keys_and_cuts(data.y), per_slice_covariances=True)
    (shift,), (scale,) = moments.scaler
    means = np.where(moments.sizes > 0, shift + moments.means[:, 0] / scale, np.nan)
    sd = np.sqrt(abs(moments.covariances[:, 0, 0])) / scale
    names = _format_slice_names(slicing)
    x_coordinates = np.arange(slicing.size)
    order = x_coordinates if slicing.classes is None else argsort_classes(slicing.classes, response.class_order)
    ax = get_axes(ax)
    ax.errorbar(x_coordinates, means[order], sd[order], fmt="o", capsize=3 * (slicing.size < 40))
    ax.axhline(0, color="0.6", linewidth=0.8)
    ax.axhspan(-1, 1, color="0.93", zorder=0)
    tick_stride = slicing.size // MAX_BAR_COUNT + 1
    tick_labels = [names[s] for s in order[::tick_stride]]
    ax.set_xticks(x_coordinates[::tick_stride], tick_labels, rotation=45, ha="right", **PLAIN_TEXT)
    ax.set_xlabel(get_response_name(y), **PLAIN_TEXT)
    ax.set_ylabel(f"{format_direction_name(direction)}: mean and sd")
    return ax


def _format_slice_names(slicing: Slicing) -> list[str]:
    """Return a tick label for each slice of `slicing`: its class, or its bound."""
    if slicing.classes is not None:
        return list(map(format_label, slicing.classes))
    if slicing.size == 1:
        return ["all"]
    for digit_count in range(4, 18):  # Use the lowest precision at which the cut points are distinct.
        edges = [f"{edge:.{digit_count}g}" if isinstance(edge, float) else str(edge) for edge in slicing.edges]
        if len(set(edges)) == len(edges):
            break
    return [f"\N{LESS-THAN OR EQUAL TO} {edge}" for edge in edges] + [f"> {edges[-1]}"]


def residuals(fit: Fit, X: PredictorInput, y: ArrayLike, direction: int = 0, *, ax: Axes | None = None) -> Axes:
    """Plot the residuals of the least-squares regression of `y` on `X` against a reduced predictor.

    A true principal Hessian direction appears as curvature in the residuals.

    Parameters
    ----------
    fit : Fit
        A fitted reduction.
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors, with the columns of `fit`.
    y : array-like of shape (n_samples,)
        A single response.
    direction : int, default 0
        Zero-based index of the direction.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.
    """
    data, (u,) = validate_and_transform(fit, X, y, direction)
    if data.X.p >= data.X.n - 1:
        raise ValueError(
            f"least squares on {data.X.p} predictors fits {data.X.n} rows exactly, and leaves no residuals"
        )
    joint_moments = compute_joint_moments(data)
    whitening = compute_checked_whitening(drop_response(joint_moments), Options(shrinkage=fit.shrinkage))
    regression = fit_linear_trend(joint_moments, whitening, True)
    coefficients = regression.residual_coefficients[:, None] / joint_moments.scaler.scale[-1]
    projection = Projection(joint_moments.scaler, coefficients, regression.mean @ coefficients)
    ax = get_axes(ax)
    draw_points(ax, u, Response(projection(append_response(data), None)[:, 0]))
    ax.axhline(0, color="0.5", linewidth=0.8)
    ax.set(xlabel=format_direction_name(direction), ylabel="least-squares residual")
    return ax
