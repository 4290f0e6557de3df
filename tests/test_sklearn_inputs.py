"""The scikit-learn estimators read input as `fastsdr.fit` does, and work inside meta-estimators."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from sklearn.base import clone
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_validate
from sklearn.multioutput import MultiOutputClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastsdr
from fastsdr.sklearn import PHD, SAVE, SIR, AutoSDR, SDRClassifier, SDRRegressor

from .helpers import assert_close, assert_same_fit

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4))
Y = X[:, 0] + 0.1 * RNG.normal(size=300)
LABELS = np.where(Y > 0, "high", "low")
IS_MISSING = np.arange(300) % 10 == 3

INCOMPLETE_RESPONSES = {
    "masked": (SDRRegressor, np.ma.array(np.where(IS_MISSING, -99999, Y), mask=IS_MISSING)),
    "masked classes": (SDRClassifier, np.ma.array(np.where(IS_MISSING, -1, Y > 0), mask=IS_MISSING)),
    "dictionary": (SDRRegressor, pa.array(Y, mask=IS_MISSING).dictionary_encode()),
    "dictionary classes": (SDRClassifier, pa.array(LABELS, mask=IS_MISSING).dictionary_encode()),
    "nullable": (SDRRegressor, pd.Series(Y, dtype="Float64").mask(IS_MISSING).values),
    "nullable classes": (SDRClassifier, pd.Series(LABELS, dtype="string").mask(IS_MISSING)),
    "polars classes": (SDRClassifier, pl.Series(pa.array(LABELS, mask=IS_MISSING))),
}


@pytest.mark.parametrize("name", INCOMPLETE_RESPONSES)
def test_missing_responses_are_reported_or_dropped(name):
    estimator, y = INCOMPLETE_RESPONSES[name]
    with pytest.raises(ValueError, match=r"y has a missing.* row 3"):
        estimator().fit(X, y)
    complete_y = Y if estimator is SDRRegressor else (Y > 0).astype(int) if name == "masked classes" else LABELS
    expected = estimator().fit(X[~IS_MISSING], complete_y[~IS_MISSING])
    model = estimator(missing="drop").fit(X, y)
    assert model.fit_.dropped == 30
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))


@pytest.mark.parametrize("estimator", [SIR, SDRRegressor])
@pytest.mark.parametrize("convert", [np.ma.asarray, list])
def test_masked_predictors_equal_nan(estimator, convert):
    mask = IS_MISSING[:, None] & (np.arange(4) == 0)
    masked, with_nan = convert(np.ma.array(np.where(mask, -99999, X), mask=mask)), np.where(mask, np.nan, X)
    with pytest.raises(ValueError, match="row 3, column 0"):
        estimator().fit(masked, Y)
    for missing in ("drop", "impute"):
        model, expected = estimator(missing=missing).fit(masked, Y), estimator(missing=missing).fit(with_nan, Y)
        assert_same_fit(model.fit_, expected.fit_)
    assert_close(model.transform(masked), expected.transform(with_nan))


@pytest.mark.parametrize("estimator", [SIR, SDRRegressor, SDRClassifier])
def test_numbers_as_text_are_rejected(estimator):
    with pytest.raises(ValueError, match="numbers as text"):
        estimator().fit(X, Y.astype(str))
    with pytest.raises(TypeError, match="must hold real numbers"):
        estimator().fit(X.astype(str).astype(object), Y > 0)


def test_regressor_reads_booleans_as_numbers_and_rejects_labels():
    assert_close(SDRRegressor().fit(X, Y > 0).predict(X), SDRRegressor().fit(X, 1.0 * (Y > 0)).predict(X))
    with pytest.raises(ValueError, match="use SDRClassifier"):
        SDRRegressor().fit(X, LABELS)


def test_regressor_accepts_partly_missing_responses():
    y = np.column_stack([np.where(IS_MISSING, np.nan, Y), 2 * Y + X[:, 1]])
    expected = fastsdr.fit(X, y, slices="numbers", missing="impute")
    assert_close(SDRRegressor(missing="impute").fit(X, y).predict(X), expected.predict(X))


def test_multi_label_advice_works():
    y = (X[:, :2] > 0).astype(int)
    with pytest.raises(ValueError, match=r"MultiOutputClassifier\(SDRClassifier\(\)\) or AutoSDR\(slices='classes'\)"):
        SDRClassifier().fit(X, y)
    assert MultiOutputClassifier(SDRClassifier()).fit(X, y).score(X, y) > 0.9
    assert AutoSDR(slices="classes").fit(X, y).dimension_ == 2


@pytest.mark.parametrize("estimator", [SIR, SDRRegressor])
@pytest.mark.parametrize("missing", ["raise", "impute"])
def test_feature_importances_have_one_value_per_input_column(estimator, missing):
    codes = np.arange(300) % 5
    frame = pd.DataFrame({"noise": X[:, 1], "zone": np.array(list("abcde"))[codes], "x": X[:, 0], "other": X[:, 2]})
    if missing == "impute":
        frame.loc[IS_MISSING, "x"] = np.nan
    selector = SelectFromModel(estimator(missing=missing)).fit(frame, Y + codes % 3)
    assert selector.get_feature_names_out().tolist() == ["zone", "x"]
    assert selector.estimator_.feature_importances_.sum() == pytest.approx(1)


def test_feature_importances_of_list_columns_and_of_dimension_zero():
    frame = pl.DataFrame({"noise": X[:, 3], "embedding": X[:, :3]})
    assert SIR().fit(frame, Y).feature_importances_ == pytest.approx([0, 1], abs=0.05)
    assert SIR().fit(X[:, 1:], Y).feature_importances_.tolist() == [0, 0, 0]
    assert not hasattr(SIR(), "feature_importances_")


def test_allow_nan_tag():
    tags = [SIR(missing=missing).__sklearn_tags__() for missing in ("raise", "drop", "impute")]
    assert [item.input_tags.allow_nan for item in tags] == [False, True, True]


@pytest.fixture
def metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.usefixtures("metadata_routing")
@pytest.mark.parametrize("estimator", [SIR, SAVE, PHD, AutoSDR])
def test_sample_weight_is_routed_to_transformers(estimator):
    weights = np.exp(X[:, 1])
    reducer = pickle.loads(pickle.dumps(estimator(1).set_fit_request(sample_weight=True)))
    pipeline = clone(make_pipeline(reducer, LinearRegression().set_fit_request(sample_weight=False)))
    assert_same_fit(pipeline.fit(X, Y, sample_weight=weights)[0].fit_, estimator(1).fit(X, Y, weights).fit_)


@pytest.mark.usefixtures("metadata_routing")
@pytest.mark.parametrize(("estimator", "y"), [(SDRRegressor, Y), (SDRClassifier, LABELS)])
def test_sample_weight_and_clusters_are_routed_to_predictors(estimator, y):
    metadata = {"sample_weight": np.exp(X[:, 1]), "clusters": np.arange(300) // 3}
    model = estimator(1).set_fit_request(sample_weight=True, clusters=True).set_score_request(sample_weight=True)
    scaler = StandardScaler(with_mean=False, with_std=False).set_fit_request(sample_weight=False)
    search = GridSearchCV(make_pipeline(scaler, model), {}, cv=KFold(2), error_score="raise").fit(X, y, **metadata)
    assert_same_fit(search.best_estimator_[-1].fit_, estimator(1).fit(X, y, **metadata).fit_)
    assert cross_validate(model, X, y, cv=KFold(2), params=metadata, error_score="raise")["test_score"].min() > 0.8


@pytest.mark.usefixtures("metadata_routing")
def test_metadata_is_requested_by_default():
    weights, clusters = np.exp(X[:, 1]), np.arange(300) // 3
    pipeline = make_pipeline(SIR(1), LinearRegression()).fit(X, Y, sample_weight=weights)
    assert_same_fit(pipeline[0].fit_, SIR(1).fit(X, Y, weights).fit_)
    pipeline = make_pipeline(SIR(1).set_fit_request(sample_weight=False), LinearRegression())
    assert_same_fit(pipeline.fit(X, Y, sample_weight=weights)[0].fit_, SIR(1).fit(X, Y).fit_)
    pipeline = make_pipeline(SDRRegressor(1)).fit(X, Y, sample_weight=weights, clusters=clusters)
    expected = SDRRegressor(1).fit(X, Y, weights, clusters)
    assert pipeline.score(X, Y, sample_weight=weights) == expected.score(X, Y, weights)
