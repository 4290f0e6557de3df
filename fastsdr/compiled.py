"""Transform, predict, accumulate moments and solve SIR or SAVE inside your own Numba functions.

Every function except `export_model` can be called from Python and from `numba.njit` functions, including those with
``cache=True``, ``nogil=True`` or ``parallel=True``. A cached function stays valid when fastsdr is upgraded.

A row is a 1-D array or a tuple of numbers. A float64 array of any stride is read in place; anything else is copied.

In the body of a `prange` loop, Numba may discard an exception and skip the remaining iterations of that thread. Check
the row length before such a loop, and that the arguments of `update_moments` are finite.
"""

# The function bodies below are compiled into the callers' caches, which an upgrade does not invalidate. They must only
# forward their arguments to entry points.

from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import ArrayLike

from ._compiled_api.model import compute_row_prediction, get_model_dimension, pack_fit, write_reduced_row
from ._compiled_api.moments import add_row, allocate_state, compute_save_directions, compute_sir_directions
from ._results import Fit
from ._typing import FloatArray

__all__ = [
    "Model",
    "MomentsState",
    "create_moments",
    "export_model",
    "predict_row",
    "solve_save",
    "solve_sir",
    "transform_row",
    "update_moments",
]


class Model(NamedTuple):
    """A fit in a form that Numba functions accept, from `export_model`. Threads can share it.

    All models have the same Numba type, so one compiled function serves every fit.

    Attributes
    ----------
    parameters : ndarray
        A read-only buffer whose layout is private. To store a model, save its `Fit`.
    """

    parameters: FloatArray


class MomentsState(NamedTuple):
    """The mutable slice moments from `create_moments`. Only one thread at a time may use a state.

    Attributes
    ----------
    statistics : ndarray
        A buffer whose layout is private.
    """

    statistics: FloatArray


@register_jitable
def _require_integer(value: int) -> int:
    """Return `value`, and fail for a float, which Numba would truncate. Numba does not support `operator.index`."""
    return value | 0


def export_model(fit: Fit, *, transform_only: bool = False) -> Model:
    """Convert a fit for `transform_row` and `predict_row`. Call this function from Python.

    Parameters
    ----------
    fit : Fit
        A fit to numeric columns, by any method. Only a fit by "auto" can predict.
    transform_only : bool, default False
        Whether to omit the model of y. This allows any type of response.

    Returns
    -------
    Model
        A copy of the parameters of `fit`.

    Raises
    ------
    ValueError
        If `fit` has factors or splines, or imputes missing values. Unless `transform_only`, also if its prediction is
        not one float: for several responses, dates, durations, or class labels that are not numbers.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> from fastsdr import compiled
    >>> X = np.random.default_rng(0).normal(size=(500, 4))
    >>> fit = fastsdr.fit(X, X[:, 0] ** 3, "sir", dimension=1)
    >>> model = compiled.export_model(fit)
    >>> np.allclose(compiled.transform_row(model, X[0]), fit.transform(X)[0])
    True
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"fit must be a fastsdr.Fit, not {type(fit).__name__}")
    return Model(pack_fit(fit, transform_only))


@register_jitable(inline="always")  # Lets Numba omit the reference counts of the arguments.
def transform_row(model: Model, row: ArrayLike, out: FloatArray | None = None) -> FloatArray:
    """Compute the reduced predictors of one row, as `Fit.transform` does.

    Parameters
    ----------
    model : Model
        The result of `export_model`.
    row : array-like of shape (p,)
        The values, in the order of the fitted columns.
    out : ndarray of float64 of shape (dimension,), optional
        The destination, which must not overlap `row`. With `out` and a float64 `row`, the call allocates nothing.

    Returns
    -------
    ndarray of shape (dimension,)
        `out`, or a new array. Every value is NaN if `row` contains NaN or infinity, or if the result overflows.

    Raises
    ------
    ValueError
        If `row` or `out` has the wrong length.
    """
    reduced = np.empty(get_model_dimension(model.parameters)) if out is None else out
    write_reduced_row(model.parameters, np.asarray(row, np.float64), reduced)
    return reduced


@register_jitable
def predict_row(model: Model, row: ArrayLike) -> float:
    """Predict the mean of y, or the most probable class, for one row, as `Fit.predict` does.

    Parameters
    ----------
    model : Model
        The result of `export_model` for a fit by "auto".
    row : array-like of shape (p,)
        The values, in the order of the fitted columns.

    Returns
    -------
    float
        The mean or the class label. NaN if `row` contains NaN or infinity, or if its reduced predictors overflow.

    Raises
    ------
    ValueError
        If `row` has the wrong length, or `model` has no model of y.
    """
    return compute_row_prediction(model.parameters, np.asarray(row, np.float64))


@register_jitable
def create_moments(p: int, cut_points: ArrayLike) -> MomentsState:
    """Create empty slice moments, for `update_moments`.

    Parameters
    ----------
    p : int
        The number of columns.
    cut_points : array-like of shape (n_slices - 1,)
        The finite, strictly increasing boundaries between slices. A y equal to one belongs to the lower slice.

    Returns
    -------
    MomentsState
        The state, which holds a p x p matrix for each slice.

    Raises
    ------
    ValueError
        If `p` is less than 1, or `cut_points` is empty, not finite or not strictly increasing.

    Examples
    --------
    >>> import numpy as np
    >>> from fastsdr import compiled
    >>> state = compiled.create_moments(4, np.array([-1.0, 0.0, 1.0]))
    >>> for row in np.random.default_rng(0).normal(size=(200, 4)):
    ...     compiled.update_moments(state, row, row[2] ** 3)
    >>> int(abs(compiled.solve_sir(state, 1)).argmax())
    2
    """
    return MomentsState(allocate_state(_require_integer(p), np.asarray(cut_points, np.float64)))


@register_jitable(inline="always")
def update_moments(state: MomentsState, row: ArrayLike, y: float) -> None:
    """Add one row to `state`, in place. With a float64 `row`, the call allocates nothing.

    Parameters
    ----------
    state : MomentsState
        The result of `create_moments`.
    row : array-like of shape (p,)
        The predictors.
    y : float
        The response.

    Raises
    ------
    ValueError
        If `row` has the wrong length or a magnitude above 1e140, or `row` or `y` contains NaN or infinity. `state` is
        then unchanged.
    """
    add_row(state.statistics, np.asarray(row, np.float64), float(y))


@register_jitable
def solve_sir(state: MomentsState, dimension: int) -> FloatArray:
    """Estimate directions by sliced inverse regression from the rows added so far. Empty slices are ignored.

    Parameters
    ----------
    state : MomentsState
        The moments, which are not modified.
    dimension : int
        The number of directions: at most the rank of the rows, and less than the number of nonempty slices.

    Returns
    -------
    ndarray of shape (p, dimension)
        The directions, with the scales and signs of `Fit.directions`.

    Raises
    ------
    ValueError
        If `dimension` is out of range, or `state` has too few rows.
    """
    return compute_sir_directions(state.statistics, _require_integer(dimension))


@register_jitable
def solve_save(state: MomentsState, dimension: int) -> FloatArray:
    """Estimate directions by sliced average variance estimation from the rows added so far. Empty slices are ignored.

    Parameters
    ----------
    state : MomentsState
        The moments, which are not modified.
    dimension : int
        The number of directions: at most the rank of the rows.

    Returns
    -------
    ndarray of shape (p, dimension)
        The directions, with the scales and signs of `Fit.directions`.

    Raises
    ------
    ValueError
        If `dimension` is out of range, `state` has too few rows, or a slice has exactly one row.
    """
    return compute_save_directions(state.statistics, _require_integer(dimension))
