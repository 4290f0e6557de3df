"""Plot the average prediction as a function of one input column at a time."""

from collections.abc import Iterable, Sequence
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from matplotlib.axes import Axes

from .._data import EMPTY, Table, encode_table, format_label, read_table, validate_table
from .._data.column_blocks import (
    ALL,
    CONVERSION_CHUNK_SIZE,
    MISSING_LEVEL,
    CategoricalColumn,
    ColumnBlock,
    SparseBlock,
    to_dense,
)
from .._data.factors import Factor
from .._data.input_types import PredictorInput
from .._prediction.conditional import ClassModel
from .._prediction.decoders import ClassDecoder
from .._prediction.link_predictor import LinkPredictor
from .._prediction.predictor import Predictor
from .._results import Fit
from .._results.variables import VariableSummary
from .._typing import FloatArray, IntArray
from ._canvas import PLAIN_TEXT, draw_legend, plt

DEFAULT_PANEL_COUNT = 6  # Maximum number of columns that are plotted by default.
MAX_PANEL_COUNT = 24  # Maximum number of columns in a new figure.
PANELS_PER_ROW = 3
MAX_SAMPLE_SIZE = 500  # Maximum number of rows over which the predictions are averaged.
GRID_POINT_COUNT = 40  # Maximum number of values at which a numeric column is evaluated.
MAX_LEVEL_COUNT = 30  # Maximum number of levels at which a factor is evaluated.
MAX_LABEL_LENGTH = 20  # Maximum number of characters in the label of a level.
_MIXED_RESPONSES_MESSAGE = "partial_dependence needs one response, or several numeric ones of one type; fit each alone"


class _Panel(NamedTuple):
    """The average predictions, with one column per curve, at each value or level name in `grid`."""

    label: str
    grid: FloatArray | list[str]
    averages: NDArray[Any]
    deciles: FloatArray = EMPTY


def _has_categorical_response(predictor: Predictor | LinkPredictor) -> bool:
    """Return whether `predictor` predicts a class label for any response."""
    components = predictor.models if isinstance(predictor, Predictor) else predictor.decoders
    return any(isinstance(component, ClassModel | ClassDecoder) for component in components)


def _read_input_table(fit: Fit, X: PredictorInput) -> tuple[Table, IntArray]:
    """Validate `X`, and return it unencoded, with the indices of the rows that `fit` would not drop."""
    impute = bool(fit._encoding and fit._encoding.imputed_values is not None)
    table = read_table(X, fit._schema, allow_masked=impute or fit._drops_incomplete_rows)
    if fit._drops_incomplete_rows:
        table.check_not_infinite()
        row_indices = np.flatnonzero(~table.nonfinite.rows)
    else:
        validate_table(table, fit._schema).check_finite()  # An error then names the row's index in X.
        row_indices = np.arange(table.n)
    if len(row_indices) == 0:
        raise ValueError(f"X has no complete rows: its shape is {(table.n, table.p)}")
    return table, row_indices


def _get_column_names(fit: Fit) -> list[str]:
    """Return the name of each input column of `fit`, as the summary prints it."""
    schema = fit._schema.input_schema
    return list(schema.names or (f"x{j}" for j in range(schema.p)))


def _rank_columns(fit: Fit) -> list[int]:
    """Return the indices of the input columns that have a nonzero coefficient, by decreasing importance."""
    if fit.dimension == 0:
        raise ValueError("the fit has dimension 0, so its prediction depends on no column; refit with dimension=1")
    variables = VariableSummary(fit)
    source_columns = fit._schema.source_columns
    ranked = source_columns[np.flatnonzero(variables.is_first_column)][variables.rank_by_importance()]
    return list(dict.fromkeys(ranked[np.isin(ranked, source_columns[fit.directions.any(axis=1)])].tolist()))


def _find_column_index(column: object, names: list[str]) -> int:
    """Return the index in `names` of `column`, which is a name or an index."""
    if isinstance(column, str):
        if column not in names:
            listed_names = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
            raise ValueError(f"columns holds {column!r}, which is not a column of X; its columns are {listed_names}")
        return names.index(column)
    if isinstance(column, bool) or not isinstance(column, int | np.integer):
        raise TypeError(f"columns must hold names or integer indices, not {column!r}")
    if not -len(names) <= column < len(names):
        raise ValueError(f"columns holds the index {column}, but X has {len(names)} columns")
    return int(column) % len(names)


def _select_columns(block: ColumnBlock, columns: slice) -> ColumnBlock:
    """Return `columns` of the numeric `block`, which stay sparse if they are."""
    return SparseBlock(block.to_csr()[:, columns]) if isinstance(block, SparseBlock) else to_dense(block, ALL, columns)


def _replace_column(table: Table, column: int, replacement: ColumnBlock) -> Table:
    """Return the unencoded `table` with `replacement` as the column at index `column`."""
    blocks = []
    for block, columns in table.iterate_blocks():
        if not columns.start <= column < columns.stop:
            blocks.append(block)
            continue
        offset = column - columns.start
        if offset > 0:
            blocks.append(_select_columns(block, slice(0, offset)))
        blocks.append(replacement)
        if column + 1 < columns.stop:
            blocks.append(_select_columns(block, slice(offset + 1, None)))
    return table.replace_blocks(blocks)


def _average_predictions(fit: Fit, sample: Table, column: int, values: FloatArray | CategoricalColumn) -> NDArray[Any]:
    """Return the mean prediction over the rows of `sample`, with `column` set to each row of `values` in turn.

    The column is replaced before it is encoded, so that every encoded column that derives from it changes too.
    """
    predict = fit.predict if fit.classes is None else fit.predict_proba
    value_count = values.shape[0]
    batch_count = min(ceil(value_count * sample.n * sample.mean_entry_count / CONVERSION_CHUNK_SIZE) or 1, value_count)
    batches = []
    for value_indices in np.array_split(np.arange(value_count), batch_count):
        row_indices = np.tile(np.arange(sample.n), len(value_indices))
        repeated = sample.replace_blocks([block[row_indices] for block in sample.blocks])
        table = _replace_column(repeated, column, values[value_indices.repeat(sample.n)])
        predictions = predict(encode_table(table, fit._encoding)).reshape(len(value_indices), sample.n, -1)
        if predictions.dtype.kind not in "fmM":
            raise ValueError(_MIXED_RESPONSES_MESSAGE)
        first = predictions[:, :1]  # Dates have no sum, but their differences do.
        batches.append(first[:, 0] + (predictions - first).mean(axis=1))
    averages = np.concatenate(batches)
    if averages.dtype.kind == "m":
        return averages / np.timedelta64(1, "s")
    return averages[:, 1:] if fit.classes is not None and len(fit.classes) == 2 else averages


def _compute_factor_panel(fit: Fit, sample: Table, factor: Factor, name: str) -> _Panel:
    """Return the averages at the most frequent levels of `factor`, in increasing order of the first curve."""
    observed_indices = np.flatnonzero(factor.proportions)
    group_indices = observed_indices[:MAX_LEVEL_COUNT]
    levels = [factor.groups[j][0] for j in group_indices]  # The levels of a group have the same encoding.
    values = CategoricalColumn(np.arange(1, len(levels) + 1), [MISSING_LEVEL, *levels], is_declared=True)
    averages = _average_predictions(fit, sample, factor.column, values)
    order = np.argsort(averages[:, 0], kind="stable")
    if len(observed_indices) > MAX_LEVEL_COUNT:
        name = f"{name} (the {MAX_LEVEL_COUNT} most frequent of {len(observed_indices)} levels)"
    level_names = factor.get_group_names()
    return _Panel(name, [level_names[j] for j in group_indices[order]], averages[order])


def _read_observed_values(fit: Fit, table: Table, column: int, name: str) -> FloatArray:
    """Return the values of the numeric `column` of `table`, except those that are missing or that `fit` replaces."""
    block, columns = next((block, columns) for block, columns in table.iterate_blocks() if column < columns.stop)
    offset = column - columns.start
    values = to_dense(block, ALL, slice(offset, offset + 1))[:, 0].astype(np.float64)
    is_observed = np.isfinite(values)
    if bounds := fit._require_predictor().outlier_bounds:
        encoded_index = (fit._schema.source_columns == column).argmax()
        is_observed &= (bounds.low[encoded_index] <= values) & (values <= bounds.high[encoded_index])
    if not is_observed.any():
        raise ValueError(f"every value in column {name!r} of X is missing or an outlier, so it has no range to plot")
    return values[is_observed]


def _make_grid(values: FloatArray) -> FloatArray:
    """Return the distinct `values` if they are few, or else equally spaced points between two extreme percentiles."""
    distinct = np.unique(values)
    if len(distinct) < GRID_POINT_COUNT:
        return distinct
    low, high = np.quantile(values, [0.01, 0.99])
    if low == high:  # Nearly all values are equal, as in a sparse column.
        low, high = distinct[0], distinct[-1]
    return np.linspace(low, high, GRID_POINT_COUNT)


def _compute_panel(fit: Fit, table: Table, sample: Table, column: int, name: str) -> _Panel:
    """Return the partial dependence on `column`, over its range in `table` and averaged over the rows of `sample`."""
    if fit._encoding and (factor := fit._encoding.factors_by_column.get(column)):
        return _compute_factor_panel(fit, sample, factor, name)
    values = _read_observed_values(fit, table, column, name)
    grid = _make_grid(values)
    deciles = np.quantile(values, np.arange(1, 10) / 10, method="inverted_cdf")
    return _Panel(name, grid, _average_predictions(fit, sample, column, grid[:, None]), deciles)


def _draw_panel(ax: Axes, panel: _Panel) -> list[Any]:
    """Draw the curves of `panel`, with its deciles or level names on the x-axis. Return one line per curve."""
    if isinstance(panel.grid, list):
        labels = [name if len(name) <= MAX_LABEL_LENGTH else f"{name[:10]}...{name[-7:]}" for name in panel.grid]
        lines = ax.plot(np.arange(len(labels)), panel.averages, "o", markersize=4)
        is_crowded = len(labels) * max(map(len, labels)) > 30
        font_size = "x-small" if len(labels) > 15 else None
        ax.set_xticks(range(len(labels)), labels, rotation=90 * is_crowded, fontsize=font_size, **PLAIN_TEXT)
        ax.set_xlim(-0.5, len(labels) - 0.5)
    else:
        lines = ax.plot(panel.grid, panel.averages, marker="." if len(panel.grid) < GRID_POINT_COUNT else None)
        ax.vlines(panel.deciles, 0, 0.04, color="0.1", linewidth=0.8, transform=ax.get_xaxis_transform())
        ax.locator_params(axis="x", nbins=5, integer=bool((panel.grid % 1 == 0).all()))
    ax.grid(axis="y", color="0.9")
    ax.set_xlabel(panel.label, **PLAIN_TEXT)
    return lines


def _create_axes(panel_count: int) -> NDArray[np.object_]:
    """Return `panel_count` axes with a common y-axis, in a grid on a new figure."""
    if panel_count > MAX_PANEL_COUNT:
        raise ValueError(
            f"columns holds {panel_count} columns, but a new figure has at most {MAX_PANEL_COUNT}; pass ax"
        )
    row_count = ceil(panel_count / PANELS_PER_ROW)
    column_count = ceil(panel_count / row_count)
    size = (3.6 * column_count + 0.8, 3.1 * row_count + 0.3)
    grid = plt.subplots(row_count, column_count, figsize=size, sharey=True, squeeze=False, layout="constrained")[1]
    for unused_axes in grid.flat[panel_count:]:
        unused_axes.remove()
    return grid.flat[:panel_count]


def _describe_curves(fit: Fit, curve_count: int) -> tuple[str, list[str]]:
    """Return the label of the y-axis, and the name of each of the `curve_count` curves."""
    if fit.classes is None:
        label = "average prediction" if fit.horizon is None else "average restricted mean"
        return label, [f"y{index}" for index in range(curve_count)]
    names = list(map(format_label, fit.classes[-curve_count:]))
    return f"probability of {names[0]}" if curve_count == 1 else "probability", names


def partial_dependence(
    fit: Fit,
    X: PredictorInput,
    columns: str | int | Iterable[str | int] | None = None,
    *,
    ax: Axes | Sequence[Axes] | NDArray[np.object_] | None = None,
) -> Axes | NDArray[np.object_]:
    """Plot the average prediction against each of `columns`, with the other columns at their observed values.

    A point is the mean of `Fit.predict`, or for classes of `Fit.predict_proba`, over a fixed sample of at most 500
    rows of `X` in which the column is set to one value. For two classes, the probability of the second is drawn.

    Parameters
    ----------
    fit : Fit
        A fit with ``method="auto"``, to one response or to several numeric responses.
    X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
        Predictors, with the columns of `fit`. Missing values are handled as they were in `fit`.
    columns : str, int, or iterable of str or int, optional
        Names or zero-based indices of columns of `X`. The default is the six most important columns, or as many as
        `ax` has axes.
    ax : matplotlib.axes.Axes or array-like of Axes, optional
        One axes for each of `columns`. By default a new figure is created, whose axes share the y-axis.

    Returns
    -------
    matplotlib.axes.Axes or ndarray of Axes
        The axes, if `ax` is a single axes, or if it is None and `columns` is a single name or index. Otherwise a 1-D
        array with the axes of each column.

    Notes
    -----
    A numeric column is evaluated from its 1st to its 99th percentile, or at each of its values if it has fewer than
    40. Marks on the x-axis show its deciles. A column of dates is in days since 1970-01-01, and a column of durations
    is in days. A factor is evaluated at its 30 most frequent levels, which are sorted by prediction. A response of
    durations is in seconds.

    If a column is strongly correlated with others, the modified rows are unlike any observed row, and the curve is an
    extrapolation.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> from fastsdr import plot
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(500, 4))
    >>> fit = fastsdr.fit(X, X[:, 2] + 0.5 * rng.normal(size=500))
    >>> plot.partial_dependence(fit, X)[0].get_xlabel()
    'x2'
    """
    predictor = fit._require_predictor()
    if fit.classes is None and _has_categorical_response(predictor):
        raise ValueError(_MIXED_RESPONSES_MESSAGE)
    names = _get_column_names(fit)
    given_axes = None if ax is None else np.asarray(ax, object).ravel()
    is_single_column = isinstance(columns, str) or not isinstance(columns, Iterable | None)
    if columns is None:
        column_indices = _rank_columns(fit)[: DEFAULT_PANEL_COUNT if given_axes is None else len(given_axes)]
    else:
        requested = [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else columns
        column_indices = [_find_column_index(column, names) for column in requested]
        if given_axes is not None and len(given_axes) != len(column_indices):
            raise ValueError(f"ax must hold one axes for each of {len(column_indices)} columns, not {len(given_axes)}")
    if not column_indices:
        raise ValueError("columns and ax must not be empty")

    table, row_indices = _read_input_table(fit, X)
    if len(row_indices) > MAX_SAMPLE_SIZE:
        row_indices = np.random.default_rng(0).choice(row_indices, MAX_SAMPLE_SIZE, replace=False)
    sample = table.replace_blocks([block[row_indices] for block in table.blocks])
    panels = [_compute_panel(fit, table, sample, column, names[column]) for column in column_indices]

    axes = _create_axes(len(panels)) if given_axes is None else given_axes[: len(panels)]
    y_label, curve_names = _describe_curves(fit, panels[0].averages.shape[1])
    for panel_axes, panel in zip(axes, panels):
        lines = _draw_panel(panel_axes, panel)
        if given_axes is not None or panel_axes.get_subplotspec().is_first_col():
            panel_axes.set_ylabel(y_label, **PLAIN_TEXT)
    if 1 < len(curve_names) <= len(plt.rcParams["axes.prop_cycle"]):  # With more curves, colors repeat.
        draw_legend(axes[0], lines, curve_names, spans_figure=ax is None and len(axes) > 1)
    returns_one = is_single_column if ax is None else np.ndim(np.asarray(ax, object)) == 0
    return axes[0] if returns_one else axes
