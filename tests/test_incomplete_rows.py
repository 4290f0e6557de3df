"""A fit with missing="drop" returns missing values for the incomplete rows of new data."""

import io
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import fastsdr
import fastsdr.dask
from fastsdr._results.migrations import migrate_state
from fastsdr.sklearn import SIR, SDRClassifier, SDRRegressor

from .helpers import assert_close

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 3))
FRAME = pd.DataFrame(X, columns=list("abc")).assign(zone=pd.Categorical(RNG.choice(list("uvw"), 300)))
Y = X[:, 0] + (FRAME.zone == "u").to_numpy() + 0.1 * RNG.normal(size=300)
IS_INCOMPLETE = np.array([False, True, False, False, True])
INCOMPLETE = FRAME[:5].copy()
INCOMPLETE.loc[1, "b"] = INCOMPLETE.loc[4, "zone"] = np.nan

FIT_FUNCTIONS = {
    "fit": lambda: fastsdr.fit(FRAME, Y, "sir", missing="drop"),
    "phd": lambda: fastsdr.fit(FRAME, Y, "phd_y", dimension=1, missing="drop"),
    "auto": lambda: fastsdr.fit(FRAME, Y, missing="drop"),
    "partial": lambda: fastsdr.fit(FRAME, Y, "sir", given=X[:, 2] > 0, missing="drop"),
    "Moments": lambda: fastsdr.Moments(missing="drop").update(FRAME, Y).fit("sir"),
    "fit_batches": lambda: fastsdr.fit_batches(lambda: [(FRAME, Y)], "sir", missing="drop"),
    "fit_batches auto": lambda: fastsdr.fit_batches(lambda: [(FRAME, Y)], missing="drop"),
    "dask": lambda: fastsdr.dask.fit(dd.from_pandas(FRAME, 2), dd.from_pandas(pd.Series(Y), 2), "sir", missing="drop"),
    "fit_many": lambda: pickle.loads(pickle.dumps(fastsdr.fit_many(FRAME, Y[None], "sir", missing="drop")))[0],
    "fit_many auto": lambda: fastsdr.fit_many(FRAME, Y[None], "auto", missing="drop")[0],
    "partial_fit": lambda: SIR(missing="drop").partial_fit(FRAME, Y).fit_,
}


def assert_missing_rows(function):
    actual, expected = function(INCOMPLETE), function(FRAME[:5])
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.size
    assert np.isnan(actual[IS_INCOMPLETE]).all()
    assert_close(actual[~IS_INCOMPLETE].astype(float), expected[~IS_INCOMPLETE].astype(float), 1e-5)
    assert np.isnan(function(INCOMPLETE[IS_INCOMPLETE])).all()


@pytest.mark.parametrize("name", FIT_FUNCTIONS)
def test_transform_returns_nan(name):
    fit, file = FIT_FUNCTIONS[name](), io.BytesIO()
    fit.save(file)
    for restored in (fit, pickle.loads(pickle.dumps(fit)), fastsdr.load(io.BytesIO(file.getvalue()))):
        assert_missing_rows(restored.transform)
    assert_missing_rows(lambda frame: fastsdr.dask.transform(fit, dd.from_pandas(frame, 2)).compute().to_numpy())


@pytest.mark.parametrize("y", [Y, np.c_[Y, X[:, 1] + Y], (1e6 * Y).astype(np.int64).astype("M8[s]")])
def test_numeric_predictions_are_nan(y):
    fit = fastsdr.fit(FRAME, y, missing="drop")
    assert_missing_rows(fit.predict)
    assert_missing_rows(lambda frame: fit.predict_quantiles(frame, [0.1, 0.9]))
    assert_missing_rows(lambda frame: fit.predict_cdf(frame, y.flat[0]))


@pytest.mark.parametrize("classes", [["low", "high"], [3, 7], [3.0, 7.0], [False, True]])
def test_predicted_classes_are_none(classes):
    labels = np.array(classes)[(Y > 0).astype(int)]
    fit = fastsdr.fit(FRAME, labels, slices="classes", missing="drop")
    for model in (fit, SDRClassifier(missing="drop").fit(FRAME, labels)):
        expected = model.predict(FRAME[:5])
        assert expected.dtype == labels.dtype
        assert model.predict(INCOMPLETE).tolist() == np.where(IS_INCOMPLETE, None, expected).tolist()
        assert_missing_rows(model.predict_proba)


def test_regressor_returns_nan():
    model = SDRRegressor(missing="drop").fit(FRAME, Y)
    assert_missing_rows(model.predict)
    assert_missing_rows(model.transform)


def test_masked_sparse_and_infinite_values():
    fit, rows = fastsdr.fit(X, Y, "sir", dimension=1, missing="drop"), X[:5].copy()
    rows[IS_INCOMPLETE, 1] = np.nan
    for converted in (rows, np.ma.array(X[:5], mask=np.isnan(rows)), sparse.csr_array(rows)):
        assert np.isnan(fit.transform(converted)[:, 0]).tolist() == IS_INCOMPLETE.tolist()
    assert fastsdr.fit(X[:, 1:], X[:, 0], "sir", missing="drop").transform(rows[:, 1:]).shape == (5, 0)
    with pytest.raises(ValueError, match="row 1, column 1"):
        fastsdr.fit(X, Y, "sir").transform(rows)
    rows[3, 2] = np.inf
    with pytest.raises(ValueError, match="row 3, column 2; it is infinite"):
        fit.transform(rows)


@pytest.mark.parametrize("dropped_count", [0, 2])
def test_earlier_formats_infer_the_option_from_the_dropped_rows(dropped_count):
    state = migrate_state("fit", 2, {"method": "sir", "found_by": None, "dropped": dropped_count})
    assert state["drops_incomplete_rows"] == (dropped_count > 0)
