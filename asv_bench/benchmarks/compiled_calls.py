"""Run time of `fastsdr.compiled` inside Numba loops, beside hand-written loops, for asv."""

from functools import partial

import numba
import numpy as np

import fastsdr
from fastsdr import compiled

from .entry_points import make_data, parametrize

ROW_COUNT = 2000
CUT_POINTS = np.linspace(-1, 3, 9)


@numba.njit
def transform_with_fastsdr(model, X, out):
    """Write the reduced predictors of each row of `X` to `out`."""
    for i in range(len(X)):
        compiled.transform_row(model, X[i], out[i])


@numba.njit
def transform_by_hand(mean, directions, X, out):
    """Write `(X - mean) @ directions` to `out`, row by row."""
    for i in range(len(X)):
        for c in range(directions.shape[1]):
            total = 0.0
            for j in range(len(mean)):
                total += (X[i, j] - mean[j]) * directions[j, c]
            out[i, c] = total


@numba.njit
def update_with_fastsdr(state, X, y):
    """Add each row of `X` to `state`."""
    for i in range(len(X)):
        compiled.update_moments(state, X[i], y[i])


@numba.njit
def update_by_hand(cut_points, counts, sums, grams, X, y):
    """Add each row of `X` to the uncentered `counts`, `sums` and `grams` of its slice."""
    for i in range(len(X)):
        s = 0
        for cut_point in cut_points:
            s += y[i] > cut_point
        counts[s] += 1
        for j in range(X.shape[1]):
            value = X[i, j]
            sums[s, j] += value
            for k in range(X.shape[1]):
                grams[s, j, k] += value * X[i, k]


@numba.njit
def predict_with_fastsdr(model, X, out):
    """Write the prediction for each row of `X` to `out`."""
    for i in range(len(X)):
        out[i] = compiled.predict_row(model, X[i])


def make_transform_calls(p, dimension):
    """Return the fastsdr call and the hand-written call that transform ROW_COUNT rows."""
    X, y = make_data(ROW_COUNT, p)
    fit, out = fastsdr.fit(X, y, "sir", dimension=dimension), np.empty((ROW_COUNT, dimension))
    return (
        partial(transform_with_fastsdr, compiled.export_model(fit), X, out),
        partial(transform_by_hand, fit.mean, fit.directions, X, out),
    )


def make_update_calls(p):
    """Return the fastsdr call and the hand-written call that accumulate ROW_COUNT rows."""
    X, y = make_data(ROW_COUNT, p)
    h = len(CUT_POINTS) + 1
    return (
        partial(update_with_fastsdr, compiled.create_moments(p, CUT_POINTS), X, y),
        partial(update_by_hand, CUT_POINTS, np.zeros(h), np.zeros((h, p)), np.zeros((h, p, p)), X, y),
    )


def make_predict_call(p):
    """Return a call that predicts ROW_COUNT rows."""
    X, y = make_data(ROW_COUNT, p)
    return partial(predict_with_fastsdr, compiled.export_model(fastsdr.fit(X, y)), X, np.empty(ROW_COUNT))


@parametrize(p=[12, 4, 50], call=["transform_row", "update_moments"], implementation=["fastsdr", "hand_written"])
class CompiledRows:
    """One call for each of ROW_COUNT rows."""

    def setup(self, p, call, implementation):
        """Create the loop and compile it."""
        calls = make_transform_calls(p, 2) if call == "transform_row" else make_update_calls(p)
        self.loop = calls[implementation == "hand_written"]
        self.loop()

    def time_loop(self, *parameters):
        """Measure the run time."""
        self.loop()


class CompiledPrediction:
    """`predict_row` for each of ROW_COUNT rows of 12 columns."""

    def setup(self):
        """Create the loop and compile it."""
        self.loop = make_predict_call(12)
        self.loop()

    def time_loop(self):
        """Measure the run time."""
        self.loop()
