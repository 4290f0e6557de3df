"""Latency of a prediction for one row, for asv."""

from functools import partial

import numpy as np

import fastsdr
from fastsdr._jit import disable_interpreter_fallback

from .entry_points import make_data, parametrize

ROW_COUNT = 2000


def make_lightgbm_call():
    """Return a call that predicts one row of 12 columns with LightGBM's default model, on one thread."""
    try:
        import lightgbm
    except ImportError as error:
        raise NotImplementedError from error  # asv skips a benchmark whose setup raises this
    X, y = make_data(ROW_COUNT, 12)
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(X, y))
    return partial(booster.predict, X[:1], num_threads=1)


def make_array_call():
    """Return a call that predicts one row of 12 columns."""
    X, y = make_data(ROW_COUNT, 12)
    return partial(fastsdr.fit(X, y, threads=1).predict, X[:1])


def make_record_call(**replaced_values):
    """Return a call that predicts class probabilities for a dict of 6 floats, 2 integers, a boolean and 4 labels."""
    import pandas as pd

    X, y = make_data(ROW_COUNT, 13)
    frame = pd.DataFrame(X[:, :6]).add_prefix("float")
    frame[["integer0", "integer1"]] = (10 * X[:, 6:8]).astype(int)
    frame["boolean"] = X[:, 8] > 0
    frame[[f"label{j}" for j in range(4)]] = np.char.add("level ", np.digitize(X[:, 9:], [-1, 0, 1]).astype(str))
    fit = fastsdr.fit(frame, y + X[:, 9] > 1, missing="impute", threads=1)
    return partial(fit.predict_proba, frame.iloc[:1].to_dict("records")[0] | replaced_values)


CALL_FACTORIES = {
    "predict, numeric row": make_array_call,
    "predict_proba, mixed dict": make_record_call,
    "predict_proba, mixed dict with an unseen level": partial(make_record_call, label0="unseen"),
    "LightGBM, numeric row": make_lightgbm_call,
}


def make_single_row_calls():
    """Return all calls by name."""
    disable_interpreter_fallback()
    return {name: make_call() for name, make_call in CALL_FACTORIES.items()}


@parametrize(call=list(CALL_FACTORIES))
class SingleRow:
    def setup(self, call):
        """Create the call and run it once, so that loading kernels is not timed."""
        disable_interpreter_fallback()
        self.call = CALL_FACTORIES[call]()
        self.call()

    def time_call(self, call):
        """Measure the run time."""
        self.call()
