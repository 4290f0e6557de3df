"""Plot the rows in the coordinates of the reduced predictors, with the fitted model."""

from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.typing import ColorType

from .._data import CLASS_SLICES, EMPTY, Dataset, Response, format_label
from .._data.arrays import find_missing, to_array_with_missing, validate_row_vector
from .._data.dataset import check_indexes
from .._data.input_types import PredictorInput
from .._data.response import get_class_order, read_response
from .._moments.slicing import argsort_classes, slice_response
from .._prediction.conditional import NumericModel
from .._prediction.hazard import RiskTable
from .._prediction.predictor import Predictor
from .._prediction.reducer import SINGLE_DRAW
from .._results import Fit
from .._typing import FloatArray, IntArray
from ._canvas import (
    MAX_BAR_COUNT,
    MAX_LEGEND_ENTRIES,
    MAX_POINT_COUNT,
    PLAIN_TEXT,
    compute_marker_size,
    convert_seconds_to_datetime,
    draw_legend,
    draw_points,
    format_direction_name,
    get_axes,
    get_response_name,
    is_datetime,
    plt,
    subsample_values,
    validate_and_transform,
)

MAX_PANEL_COUNT = 5  # Maximum number of directions in a grid of plots.
CURVE_POINT_COUNT = 200  # Number of points at which a fitted curve is evaluated.
CONTOUR_POINT_COUNT = 80  # Number of points along each axis at which a contour plot is evaluated.
HISTOGRAM_BIN_COUNT = 40  # Number of bins in the histogram of each class.
MIN_ROWS_PER_MEAN = 30  # Minimum number of rows per bin of the binned means, unless that gives fewer than 2 bins.
MAX_MEAN_COUNT = 40  # Maximum number of bins of the binned means.
BAND_PROBABILITIES = np.array([0.05, 0.95])  # The conditional quantiles that bound the prediction band.
CENSORED_MARKER = "^"  # It points toward the later, unobserved event time.


class _Groups(NamedTuple):
    """A partition of the rows into colored groups. `codes[i]` is the index in `names` of the group of row i."""

    codes: IntArray
    names: list[str]

    @classmethod
    def from_response(cls, y: Response) -> Self:
        """Return one group per class of `y`, in class order."""
        slicing = slice_response(y, EMPTY, CLASS_SLICES)
        assert slicing.classes is not None
        order = argsort_classes(slicing.classes, y.class_order)
        return cls(np.argsort(order)[slicing.assign_slices((y,))], list(map(format_label, slicing.classes[order])))

    def get_colors(self, codes: int | IntArray) -> ColorType:
        """Return the RGBA color of the group with each of `codes`."""
        palette = plt.get_cmap("tab10" if len(self.names) <= 10 else "tab20")
        return palette(codes % palette.N)

    def sample_rows(self) -> IntArray:
        """Return the indices of the rows to draw, shuffled so that no group covers the others.

        With more than `MAX_POINT_COUNT` rows, each group is subsampled to the same expected size.
        """
        rng = np.random.default_rng(0)
        n = len(self.codes)
        if n > MAX_POINT_COUNT:
            inclusion_probabilities = MAX_POINT_COUNT / len(self.names) / np.bincount(self.codes)
        else:
            inclusion_probabilities = np.ones(len(self.names))
        return rng.permutation(np.flatnonzero(rng.random(n) < inclusion_probabilities[self.codes]))

    def draw_scatter(self, ax: Axes, x_values: FloatArray, y_values: NDArray[Any]) -> None:
        """Draw `y_values` against `x_values` for a sample of the rows, colored by group."""
        rows = self.sample_rows()
        colors = self.get_colors(self.codes[rows])
        ax.scatter(x_values[rows], y_values[rows], c=colors, s=compute_marker_size(len(rows)), alpha=0.7, linewidths=0)

    def add_legend(self, ax: Axes) -> None:
        """Add a legend of the groups to `ax`, unless there are more than `MAX_LEGEND_ENTRIES`."""
        if len(self.names) <= MAX_LEGEND_ENTRIES:
            colors = map(self.get_colors, range(len(self.names)))
            handles = [plt.Line2D([], [], color=color, marker="o", linestyle="") for color in colors]
            draw_legend(ax, handles, self.names)


def _make_axis_grid(u: FloatArray, point_count: int) -> FloatArray:
    """Return `point_count` equally spaced values from the 0.001 quantile to the 0.999 quantile of `u`."""
    low, high = np.quantile(subsample_values(u), [0.001, 0.999])
    return np.linspace(low, high, point_count)


def _compute_binned_means(u: FloatArray, values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the means of `u` and of `values` in equal-frequency bins of `u`."""
    u = subsample_values(u)
    values = subsample_values(values)
    bin_count = int(np.clip(len(u) // MIN_ROWS_PER_MEAN, 2, MAX_MEAN_COUNT))
    edges = np.quantile(u, np.arange(1, bin_count) / bin_count)
    bin_indices = np.unique(np.searchsorted(edges, u), return_inverse=True)[1]  # Ties can leave bins empty.
    bin_sizes = np.bincount(bin_indices)
    return np.bincount(bin_indices, u) / bin_sizes, np.bincount(bin_indices, values) / bin_sizes


def _compute_binned_medians(u: FloatArray, y: Response) -> tuple[FloatArray, FloatArray]:
    """Return the mean of `u` and the Kaplan-Meier median of `y`, or NaN if there is none, in bins of `u`."""
    assert y.events is not None
    u, times, events = subsample_values(u), subsample_values(y.to_numeric()), subsample_values(y.events + 0.0) > 0
    bin_count = int(np.clip(events.sum() // MIN_ROWS_PER_MEAN, 2, MAX_MEAN_COUNT))
    points = []
    for rows in np.array_split(np.argsort(u, kind="stable"), min(bin_count, len(u))):
        risk_table = RiskTable.from_times(times[rows], events[rows], np.ones(len(rows)))
        index = np.searchsorted(risk_table.estimate_cdf(risk_table.times), 0.5 - 1e-9)
        points.append((u[rows].mean(), np.r_[risk_table.times, np.nan][index]))
    return np.array(points)[:, 0], np.array(points)[:, 1]


class _ReducedPlot:
    """A renderer of the response `y` and the model of `fit`. `groups` overrides the default coloring by `y`."""

    def __init__(self, fit: Fit, y: Response, y_name: str, groups: _Groups | None) -> None:
        self.fit = fit
        self.y = y
        self.y_name = y_name
        self.groups = groups
        self.classes = _Groups.from_response(y) if y.is_categorical else None

    def _predict(self, directions: tuple[int, ...], points: FloatArray) -> NDArray[Any] | None:
        """Return the fitted mean, or the probabilities of the plotted classes, at `points`.

        The columns of `points` correspond to `directions`. Return None unless the fit has a model of this one response
        that depends on exactly those directions.
        """
        predictor = self.fit._predictor
        if not predictor or predictor.response_count > 1 or sorted(directions) != list(range(self.fit.dimension)):
            return None
        points = np.pad(points.take(np.argsort(directions), axis=1), ((0, 0), (0, len(predictor.sentinels))))
        if self.fit.classes is None:
            return None if self.classes else predictor.predict_values(points, SINGLE_DRAW)
        fitted_names = list(map(format_label, self.fit.classes))
        if not self.classes or not set(self.classes.names) <= set(fitted_names):
            return None
        return predictor.compute_expectations(points, SINGLE_DRAW)[:, list(map(fitted_names.index, self.classes.names))]

    def _draw_binary_response(self, ax: Axes, direction: int, u: FloatArray, classes: _Groups) -> None:
        """Draw the probability of the second class against `u`, over a rescaled histogram of `u` for each class."""
        edges = _make_axis_grid(u, HISTOGRAM_BIN_COUNT + 1)
        frequencies = [np.histogram(u[classes.codes == k], edges)[0] / np.sum(classes.codes == k) for k in (0, 1)]
        handles = [
            ax.stairs(
                0.9 * frequencies[k] / np.max(frequencies), edges, fill=True, alpha=0.4, color=classes.get_colors(k)
            )
            for k in (0, 1)
        ]
        grid = _make_axis_grid(u, CURVE_POINT_COUNT)
        probabilities = self._predict((direction,), grid[:, None])
        curve = _compute_binned_means(u, classes.codes + 0.0) if probabilities is None else (grid, probabilities[:, 1])
        draw_legend(ax, [*handles, *ax.plot(*curve, color="0.1")], [*classes.names, "probability"])
        ax.set_ylim(0, 1.02)
        ax.set_ylabel(f"probability that {self.y_name} is {classes.names[1]}", **PLAIN_TEXT)

    def _draw_multiclass_response(self, ax: Axes, u: FloatArray, classes: _Groups) -> None:
        """Draw a jittered strip plot of `u`, with one strip per class."""
        jittered_codes = classes.codes + np.random.default_rng(1).uniform(-0.3, 0.3, len(u))
        (self.groups or classes).draw_scatter(ax, u, jittered_codes)
        ticks = range(0, len(classes.names), len(classes.names) // MAX_BAR_COUNT + 1)
        ax.set_yticks(ticks, [classes.names[k] for k in ticks], **PLAIN_TEXT)

    def _predict_band(self, grid: FloatArray) -> NDArray[Any] | None:
        """Return the band's limits at each value of the only reduced predictor, or None if the fit has no quantiles."""
        predictor = self.fit._predictor
        if not isinstance(predictor, Predictor) or not isinstance(model := predictor.models[0], NumericModel):
            return None
        inputs = np.pad(grid[:, None], ((0, 0), (0, len(predictor.sentinels))))
        return model.predict_quantiles(inputs, SINGLE_DRAW, BAND_PROBABILITIES)

    def _draw_censored_points(
        self, ax: Axes, x_values: FloatArray, y_values: NDArray[Any], colors: NDArray[Any], with_legend: bool
    ) -> tuple[list[Artist], list[str]]:
        """Draw a sample of the rows in `colors`, as filled dots for events and otherwise as open triangles.

        Return the legend entries, with those of any groups; none unless `with_legend`.
        """
        assert self.y.events is not None
        rows = np.arange(0, len(x_values), len(x_values) // MAX_POINT_COUNT + 1)
        size = compute_marker_size(len(rows), min_size=4)
        observed, censored = rows[self.y.events[rows]], rows[~self.y.events[rows]]
        style: dict[str, Any] = {"marker": CENSORED_MARKER, "facecolors": "none", "linewidths": 0.6, "alpha": 0.6}
        style["edgecolors"] = colors[censored]
        ax.scatter(x_values[censored], y_values[censored], size, **style)
        ax.scatter(x_values[observed], y_values[observed], size, colors[observed], alpha=0.8, linewidths=0)
        entries: list[tuple[str, ColorType, str, str]] = [
            ("event", "0.3", "o", "full"),
            ("censored", "0.3", CENSORED_MARKER, "none"),
        ]
        if self.groups and len(self.groups.names) <= MAX_LEGEND_ENTRIES:
            entries += [(name, self.groups.get_colors(k), "s", "full") for k, name in enumerate(self.groups.names)]
        entries = entries if with_legend else []
        handles: list[Artist] = [
            plt.Line2D([], [], color=color, marker=marker, fillstyle=fill, linestyle="")
            for _, color, marker, fill in entries
        ]
        return handles, [entry[0] for entry in entries]

    def _draw_censored_response(self, ax: Axes, direction: int, u: FloatArray, with_legend: bool) -> None:
        """Draw the times against `u`, with the fitted median and band up to the horizon, or else binned medians."""
        has_dates = is_datetime(self.y)
        groups = self.groups or _Groups(np.zeros(len(u), np.int64), [])
        colors = np.asarray(groups.get_colors(groups.codes))
        y_values = self.y.to_original() if has_dates else self.y.to_numeric()
        handles, names = self._draw_censored_points(ax, u, y_values, colors, with_legend)
        grid = _make_axis_grid(u, CURVE_POINT_COUNT)
        predictor = self.fit._predictor
        if isinstance(predictor, Predictor) and self._predict((direction,), grid[:1, None]) is not None:
            (model,) = predictor.models
            assert isinstance(model, NumericModel)
            inputs = np.pad(grid[:, None], ((0, 0), (0, len(predictor.sentinels))))
            quantiles = model.predict_quantiles(inputs, SINGLE_DRAW, np.r_[0.5, BAND_PROBABILITIES])
            limits = quantiles[:, 1:] if model.horizon is None else np.fmin(quantiles[:, 1:], model.horizon)
            if quantiles.dtype.kind == "m":
                quantiles, limits = quantiles / np.timedelta64(1, "s"), limits / np.timedelta64(1, "s")
            handles += ax.plot(grid, quantiles[:, 0], color="0.1")
            handles.append(ax.fill_between(grid, *limits.T, facecolor=("0.1", 0.1), linewidth=0, zorder=0))
            names += ["median", "90% interval"]
        else:
            u_means, medians = _compute_binned_medians(u, self.y)
            curve = convert_seconds_to_datetime(medians) if has_dates else medians
            handles += ax.plot(u_means, curve, color="0.1", linestyle="--", marker="_")
            names.append("median")
        if with_legend:
            draw_legend(ax, handles, names)

    def _draw_numeric_response(self, ax: Axes, direction: int, u: FloatArray, with_legend: bool) -> None:
        """Draw y against `u`, with the fitted mean and prediction band, or else the binned means as a dashed line."""
        has_dates = is_datetime(self.y)
        if self.groups:
            self.groups.draw_scatter(ax, u, self.y.to_original() if has_dates else self.y.to_numeric())
        else:
            draw_points(ax, u, self.y)
        grid = _make_axis_grid(u, CURVE_POINT_COUNT)
        predictions = self._predict((direction,), grid[:, None])
        if predictions is not None and predictions.dtype.kind in "fM":
            lines = ax.plot(grid, predictions, color="0.1")
            if (limits := self._predict_band(grid)) is not None:
                band = ax.fill_between(grid, *limits.T, facecolor=("0.1", 0.12), edgecolor="0.3", linewidth=0.6)
                if with_legend and not self.groups:
                    draw_legend(ax, [*lines, band], ["mean", "90% prediction interval"])
        else:
            u_means, y_means = _compute_binned_means(u, self.y.to_numeric())
            ax.plot(
                u_means, convert_seconds_to_datetime(y_means) if has_dates else y_means, color="0.1", linestyle="--"
            )

    def draw_one_direction(self, ax: Axes, direction: int, u: FloatArray, with_legend: bool = True) -> None:
        """Draw y against `u`, the reduced predictor with index `direction`."""
        ax.set_xlabel(format_direction_name(direction))
        ax.set_ylabel(self.y_name, **PLAIN_TEXT)
        if self.y.events is not None:
            self._draw_censored_response(ax, direction, u, with_legend)
            return
        if self.classes and len(self.classes.names) == 2 and not self.groups:
            self._draw_binary_response(ax, direction, u, self.classes)
            if not with_legend and (legend := ax.get_legend()):
                legend.remove()
        elif self.classes:
            self._draw_multiclass_response(ax, u, self.classes)
        else:
            self._draw_numeric_response(ax, direction, u, with_legend)
        if self.groups and with_legend:
            self.groups.add_legend(ax)

    def _draw_contours(self, ax: Axes, directions: tuple[int, int], u: FloatArray, v: FloatArray) -> None:
        """Draw the contours of the fitted mean, or the decision boundaries, over the range of `u` and `v`."""
        u_grid, v_grid = np.meshgrid(_make_axis_grid(u, CONTOUR_POINT_COUNT), _make_axis_grid(v, CONTOUR_POINT_COUNT))
        predictions = self._predict(directions, np.c_[u_grid.ravel(), v_grid.ravel()])
        if predictions is None or predictions.dtype.kind != "f":
            return
        if predictions.ndim == 1:
            contours = ax.contour(u_grid, v_grid, predictions.reshape(u_grid.shape), 7, colors="0.15", linewidths=0.8)
            ax.clabel(contours, fontsize="x-small")
            return
        for k in np.unique(predictions.argmax(axis=1)):
            margin = predictions[:, k] - np.delete(predictions, k, axis=1).max(axis=1, initial=0)
            if margin.min() < 0:
                ax.contour(u_grid, v_grid, margin.reshape(u_grid.shape), [0], colors="0.15", linewidths=0.8)

    def draw_two_directions(
        self, ax: Axes, directions: tuple[int, int], u: FloatArray, v: FloatArray, with_legend: bool = True
    ) -> None:
        """Draw `v` against `u`, the reduced predictors with indices `directions`, colored by group or by y."""
        if self.y.events is not None:
            times = self.y.to_numeric()
            points = plt.cm.ScalarMappable(plt.Normalize(*np.quantile(subsample_values(times), [0.01, 0.99])))
            colors = np.asarray(self.groups.get_colors(self.groups.codes)) if self.groups else points.to_rgba(times)
            handles, names = self._draw_censored_points(ax, u, v, colors, with_legend)
            ax.collections[0].set_norm(points.norm)  # `draw_grid` takes its color bar from this collection
            if with_legend:
                draw_legend(ax, handles, names)
            if with_legend and not self.groups:
                ax.figure.colorbar(points, ax=ax, extend="both").set_label(self.y_name, **PLAIN_TEXT)
        elif groups := self.groups or self.classes:
            groups.draw_scatter(ax, u, v)
            if with_legend:
                groups.add_legend(ax)
        else:
            rows = slice(None, None, len(u) // MAX_POINT_COUNT + 1)
            y_values = self.y.to_numeric()[rows]
            low, high = np.quantile(y_values, [0.01, 0.99])
            marker_size = compute_marker_size(len(y_values), min_size=4)
            points = ax.scatter(u[rows], v[rows], c=y_values, vmin=low, vmax=high, s=marker_size, linewidths=0)
            if with_legend:
                ax.figure.colorbar(points, ax=ax, extend="both").set_label(self.y_name, **PLAIN_TEXT)
        self._draw_contours(ax, directions, u, v)
        ax.set(xlabel=format_direction_name(directions[0]), ylabel=format_direction_name(directions[1]))

    def draw_grid(self, directions: tuple[int, ...], reduced_predictors: list[FloatArray]) -> NDArray[np.object_]:
        """Create and return a grid of axes, with y against each of `directions` on the diagonal and each pair below."""
        size = len(directions)
        _, axes = plt.subplots(size, size, figsize=(2.8 * size, 2.6 * size), squeeze=False, layout="constrained")
        for (row, column), ax in np.ndenumerate(axes):
            if column > row:
                ax.set_axis_off()
            elif column == row:
                self.draw_one_direction(ax, directions[row], reduced_predictors[row], with_legend=row == 0)
            else:
                pair = directions[column], directions[row]
                u, v = reduced_predictors[column], reduced_predictors[row]
                self.draw_two_directions(ax, pair, u, v, with_legend=False)
        if size > 1 and not (self.groups or self.classes):
            colorbar_axes = axes[0, -1].inset_axes((0.1, 0.1, 0.06, 0.8))
            colorbar = colorbar_axes.figure.colorbar(axes[1, 0].collections[0], cax=colorbar_axes, extend="both")
            colorbar.set_label(self.y_name, **PLAIN_TEXT)
        return axes


def _read_groups(data: Dataset, group: ArrayLike) -> _Groups:
    """Partition the rows of `data` by the labels in `group`. Missing labels form a separate group."""
    labels = validate_row_vector(to_array_with_missing(group, "group"), data.X.n + data.dropped_count, "group")
    labels = labels if data.kept_indices is None else labels[data.kept_indices]
    class_order = get_class_order(group)
    is_missing = find_missing(labels, "group")
    if is_missing.any():
        if not class_order:  # Keep the sort order of the labels, which converting them to text would change.
            observed_labels = read_response(labels[~is_missing], "group", True).to_original()
            class_order = tuple(map(format_label, np.unique(observed_labels)))
        labels = np.where(is_missing, "(missing)", np.vectorize(format_label, [object])(labels))
    return _Groups.from_response(read_response(labels, "group", categorical=True)._replace(class_order=class_order))


def reduced(
    fit: Fit,
    X: PredictorInput,
    y: ArrayLike,
    direction: int | tuple[int, ...] | list[int] | Literal["all"] | None = None,
    *,
    events: ArrayLike | None = None,
    group: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes | NDArray[np.object_]:
    """Plot `y` against one reduced predictor, two reduced predictors colored by `y`, or a grid of both.

    If the plotted directions are all the directions of an "auto" fit, the fitted curve or contours are drawn.
    Otherwise a dashed line shows binned means of `y`. The fitted curve of a numeric `y` has a 90% prediction band,
    from the 0.05 to the 0.95 quantile of `Fit.predict_quantiles`. For two classes and one direction, the plot shows a
    histogram of each class and the probability of the second class.

    Censored rows are open triangles. Their curve is the median, cut off with its band at `Fit.horizon`, or else binned
    Kaplan-Meier medians. Their contours are those of the restricted mean.

    Parameters
    ----------
    fit : Fit
        A fitted reduction.
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors, with the columns of `fit`.
    y : array-like of shape (n_samples,)
        A single response, or (event, time) records.
    direction : int, tuple or list of int, or "all", optional
        Zero-based indices of the directions: one index, a pair, or three to five for a grid. "all" draws a grid of
        the first five. The default is (0, 1) for a fit to classes with at least two directions, and otherwise 0.
    events : array-like of shape (n_samples,), optional
        True if the time was observed, and False if it is censored. Required for the times of a fit to censored y.
    group : array-like of shape (n_samples,), optional
        Labels by which the points are colored.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. By default a new figure is created. Must be None for a grid.

    Returns
    -------
    matplotlib.axes.Axes or ndarray of Axes
        The axes that contain the plot. For a grid, a 2-D array of axes.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 4))
    >>> y = X[:, 0] + X[:, 1] + 0.5 * rng.normal(size=500)
    >>> from fastsdr import plot
    >>> ax = plot.reduced(fastsdr.fit(X, y, "sir"), X, y)
    >>> ax.get_xlabel()
    'reduced predictor 1'
    """
    if direction is None:
        direction = (0, 1) if fit.classes is not None and fit.dimension > 1 else 0
    if isinstance(direction, str) and direction == "all":
        directions = tuple(range(min(max(fit.dimension, 1), MAX_PANEL_COUNT)))
        is_grid = True
    else:
        directions = tuple(direction) if isinstance(direction, tuple | list) else (direction,)
        is_grid = len(directions) > 2
    if not 0 < len(directions) <= MAX_PANEL_COUNT or (is_grid and ax is not None):
        raise ValueError(f"direction must hold 1 to {MAX_PANEL_COUNT} directions, and ax must be None for a grid")
    check_indexes(X=X, group=group)
    data, reduced_predictors = validate_and_transform(fit, X, y, *directions, events=events, accepts_events=True)
    groups = None if group is None else _read_groups(data, group)
    renderer = _ReducedPlot(fit, data.y[0], get_response_name(y), groups)
    if is_grid:
        return renderer.draw_grid(directions, reduced_predictors)
    ax = get_axes(ax)
    if len(directions) == 1:
        renderer.draw_one_direction(ax, directions[0], reduced_predictors[0])
    else:
        renderer.draw_two_directions(ax, (directions[0], directions[1]), reduced_predictors[0], reduced_predictors[1])
    return ax
