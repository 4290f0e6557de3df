"""Input validation and drawing functions that the plots share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
lazy from matplotlib.artist import Artist
lazy from matplotlib.axes import Axes
lazy from matplotlib.container import Container

from .._data import Dataset, MissingPolicy, Response, check_count, validate_dataset
from .._data.events import split_survival_records
from .._data.input_types import PredictorInput
from .._optional import import_optional
from .._results import Fit
from .._typing import FloatArray

plt = import_optional("matplotlib.pyplot", "plot")

MAX_POINT_COUNT = 10_000  # Maximum number of points in a scatter plot. More rows are drawn as a density or sampled.
MAX_BAR_COUNT = 20  # Maximum number of bars, or of labeled ticks, along an axis.
MAX_LEGEND_ENTRIES = 12  # Maximum number of groups for which a legend is drawn.
BIN_COUNT = 150  # Number of bins along each axis of a density plot.
MAX_QUANTILE_SAMPLE_SIZE = 100_000  # Maximum number of rows from which axis limits and binned means are computed.
# Text properties that keep Matplotlib from parsing user-supplied names as TeX.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def get_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new figure if `ax` is None."""
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def validate_and_transform(
    fit: Fit,
    X: PredictorInput,
    y: ArrayLike,
    *directions: int,
    events: ArrayLike | None = None,
    accepts_events: bool = False,
) -> tuple[Dataset, list[FloatArray]]:
    """Return `X` and `y` as a validated dataset, and the reduced predictor for each index in `directions`.

    Missing values are handled as they were in `fit`, so rows that it would drop are removed. Censored times raise
    ValueError unless the plot `accepts_events`.
    """
    for direction in directions:
        check_count("None" if direction is None else direction, "direction", 0)  # `check_count` accepts None.
        if direction >= fit.dimension:
            raise ValueError(
                f"direction must be below the fit's dimension, {fit.dimension}, not {direction};"
                " refit with a larger dimension to plot more directions"
            )
    times, events = split_survival_records(y, events)
    if not accepts_events and (events is not None or fit.event_count is not None):
        raise ValueError("this plot would treat censored times as observed; use plot.survival or plot.reduced")
    if events is None and fit.event_count is not None:
        raise ValueError("the fit is to censored times, so the plot needs events, or (event, time) records as y")
    impute = fit._encoding and fit._encoding.imputed_values is not None
    missing: MissingPolicy = "drop" if fit._drops_incomplete_rows else "impute" if impute else "raise"
    data = validate_dataset(X, times, events=events, schema=fit._schema, missing=missing)
    if len(data.y) > 1:
        raise ValueError(f"plots take one response at a time, but y has {len(data.y)}")
    if fit.classes is not None:
        data = data._replace(y=(data.y[0]._replace(is_categorical=True),))
    return data, list(np.ascontiguousarray(fit.transform(data.X)[:, list(directions)].T))


def format_direction_name(direction: int) -> str:
    """Return the axis label for the zero-based index `direction`."""
    return f"reduced predictor {direction + 1}"


def get_response_name(y: object) -> str:
    """Return the `name` attribute of `y`, or "y" if it has none."""
    name = getattr(y, "name", None)
    return "y" if name is None else str(name)


def is_datetime(y: Response) -> bool:
    """Return whether the original values of `y` are dates."""
    return y.levels is not None and y.levels.dtype.kind == "M"


def convert_seconds_to_datetime(seconds: FloatArray) -> NDArray[np.datetime64]:
    """Return the dates that are `seconds` after the Unix epoch."""
    return (seconds * 1e6).astype("M8[us]")


def subsample_values(values: FloatArray) -> FloatArray:
    """Return a systematic sample of at most `MAX_QUANTILE_SAMPLE_SIZE` of `values`."""
    return values[:: len(values) // MAX_QUANTILE_SAMPLE_SIZE + 1]


def compute_marker_size(point_count: int, min_size: float = 3) -> float:
    """Return the marker area for a scatter plot of `point_count` points, at least `min_size`."""
    return float(np.clip(6000 / point_count, min_size, 18))


def _assign_bins(values: FloatArray) -> tuple[FloatArray, NDArray[np.int32]]:
    """Return the edges of `BIN_COUNT` equal bins, and the one-based bin index of each of `values`.

    The bins exclude extreme values, which would compress the others into a few bins. Those get index 0 or
    `BIN_COUNT + 1`.
    """
    low, high = np.quantile(subsample_values(values), [0.0005, 0.9995])
    margin = (high - low) / 10 or abs(low) or 1.0
    first_edge = max(low - margin, values.min()) - margin / 50
    last_edge = min(high + margin, values.max()) + margin / 50
    edges = np.linspace(first_edge, last_edge, BIN_COUNT + 1)
    bin_indices = (values - edges[0]) * (BIN_COUNT / (edges[-1] - edges[0])) + 1
    return edges, np.clip(bin_indices, 0, BIN_COUNT + 1).astype(np.int32)


def draw_points(ax: Axes, u: FloatArray, y: Response) -> None:
    """Draw `y` against `u` as a scatter plot, or as a 2-D histogram if there are more than `MAX_POINT_COUNT` rows."""
    if len(u) <= MAX_POINT_COUNT:
        y_values = y.to_original() if is_datetime(y) else y.to_numeric()
        ax.scatter(u, y_values, s=compute_marker_size(len(u)), alpha=0.6, linewidths=0)
        return
    u_edges, u_bins = _assign_bins(u)
    y_edges, y_bins = _assign_bins(y.to_numeric())
    padded_count = BIN_COUNT + 2  # With a bin at each end for values outside the edges.
    padded_counts = np.bincount(y_bins * padded_count + u_bins, minlength=padded_count**2)
    counts = padded_counts.reshape(padded_count, -1)[1:-1, 1:-1]
    y_coordinates = convert_seconds_to_datetime(y_edges) if is_datetime(y) else y_edges
    mesh = ax.pcolormesh(u_edges, y_coordinates, np.ma.masked_equal(counts, 0), norm="log", rasterized=True)
    outside_count = len(u) - counts.sum()
    label = f"rows ({outside_count:,} lie outside the plot)" if outside_count else "rows"
    ax.figure.colorbar(mesh, ax=ax, label=label, format="%d").minorticks_off()


def draw_legend(
    ax: Axes, handles: Sequence[Artist | Container], names: list[str], *, spans_figure: bool = False
) -> None:
    """Draw a legend that labels `handles` with `names`, above `ax` so that it covers no data.

    If `spans_figure`, it is above the whole figure, which must have a constrained layout.
    """
    column_count = max(min(len(names), 60 // (max(map(len, names)) + 6)), 1)
    # The names are set afterward, because Matplotlib treats a label that starts with an underscore specially.
    placeholders = ["-"] * len(names)
    parent: Any = ax.figure if spans_figure else ax
    position = {"loc": "outside upper left"} if spans_figure else {"loc": "lower left", "bbox_to_anchor": (0, 1)}
    legend = parent.legend(handles, placeholders, ncols=column_count, frameon=False, **position)
    for text, name in zip(legend.get_texts(), names):
        text.set(text=name, **PLAIN_TEXT)
