"""Plot survival curves by groups of a reduced predictor."""

import numpy as np
from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from .._data import check_count
from .._data.input_types import PredictorInput
from .._prediction.decoders import choose_origin, restore_response_dtype
from .._prediction.hazard import RiskTable
from .._results import Fit
from ._canvas import (
    MAX_LEGEND_ENTRIES,
    MAX_POINT_COUNT,
    PLAIN_TEXT,
    draw_legend,
    format_direction_name,
    get_axes,
    get_response_name,
    is_datetime,
    plt,
    validate_and_transform,
)

TIME_POINT_COUNT = 400  # Number of times at which each curve is evaluated.


def survival(
    fit: Fit,
    X: PredictorInput,
    y: ArrayLike,
    direction: int = 0,
    *,
    events: ArrayLike | None = None,
    group_count: int = 3,
    ax: Axes | None = None,
) -> Axes:
    """Plot the Kaplan-Meier curve and the predicted survival curve of each group of a reduced predictor.

    The groups have equal sizes, apart from ties. A group's predicted curve is the average over its rows, and is drawn
    for an "auto" fit only. Each curve ends with the last time of its group. Pass held-out rows to check calibration.
    A Kaplan-Meier curve is biased if, within its group, the censoring depends on the columns that affect the event.

    Parameters
    ----------
    fit : Fit
        A fitted reduction.
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors, with the columns of `fit`.
    y : array-like of shape (n_samples,)
        The times, or (event, time) records.
    direction : int, default 0
        Zero-based index of the direction.
    events : array-like of shape (n_samples,), optional
        True if the time was observed, and False if it is censored. Required for the times of a fit to censored y.
    group_count : int, default 3
        The number of groups, at most 10.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that contain the plot.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 4))
    >>> times = rng.exponential(np.exp(X[:, 0]))
    >>> y, events = np.minimum(times, 2), times < 2
    >>> from fastsdr import plot
    >>> plot.survival(fastsdr.fit(X, y, "sir", events=events), X, y, events=events).get_ylabel()
    'survival probability'
    """
    check_count("None" if group_count is None else group_count, "group_count", 1)  # `check_count` accepts None.
    if group_count > MAX_LEGEND_ENTRIES - 2:
        raise ValueError(f"group_count must be at most {MAX_LEGEND_ENTRIES - 2}, not {group_count}")
    data, (u,) = validate_and_transform(fit, X, y, direction, events=events, accepts_events=True)
    response = data.y[0]
    if response.is_categorical:
        raise ValueError("plot.survival needs times as y, but y is categorical; see plot.reduced")
    origin = choose_origin(response)
    times = response.to_numeric(origin)
    has_event = np.ones(len(u), bool) if response.events is None else response.events
    cuts = np.quantile(u, np.arange(1, group_count) / group_count, method="lower")
    codes = np.unique(np.searchsorted(cuts, u), return_inverse=True)[1]  # Ties can leave groups empty.
    grid = np.linspace(times.min(), times.max(), TIME_POINT_COUNT)
    thresholds = restore_response_dtype(grid, origin)
    x_values = thresholds if is_datetime(response) else grid + (response.to_numeric()[0] - times[0])
    is_predicted = np.ones(len(grid), bool) if fit.horizon is None else thresholds <= fit.horizon
    has_model = fit._predictor is not None and fit._predictor.response_count == 1

    ax = get_axes(ax)
    handles, names = [], []
    for code in range(codes.max() + 1):
        rows = np.flatnonzero(codes == code)
        is_followed, color = grid <= times[rows].max(), f"C{code}"
        cdf = RiskTable.from_times(times[rows], has_event[rows], np.ones(len(rows))).estimate_cdf(grid[is_followed])
        handles += ax.step(x_values[is_followed], 1 - cdf, where="post", color=color, linewidth=1.2)
        names.append(f"{u[rows].min():.2f} to {u[rows].max():.2f}".replace("-", "\N{MINUS SIGN}"))
        if has_model:
            sampled = data.take(rows[:: len(u) // MAX_POINT_COUNT + 1]).X
            is_drawn = is_followed & is_predicted
            predicted = 1 - fit.predict_cdf(sampled, thresholds[is_drawn]).mean(axis=0)
            ax.plot(x_values[is_drawn], predicted, color=color, linestyle="--", linewidth=1.2)
    if has_model:
        handles += [plt.Line2D([], [], color="0.2", linestyle=style) for style in ("-", "--")]
        names += ["Kaplan-Meier", "predicted"]
    draw_legend(ax, handles, names)
    legend = ax.get_legend()
    assert legend
    legend.set_title(f"Groups of {format_direction_name(direction)}")
    legend.set_alignment("left")
    ax.set_ylim(0, 1.02)
    ax.set_xlabel(get_response_name(y), **PLAIN_TEXT)
    ax.set_ylabel("survival probability")
    return ax
