"""Test the scikit-learn estimators: API conformance, pipelines, sample weights, prediction and `partial_fit`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fastsdr
import fastsdr.sklearn
from fastsdr.sklearn import SAVE, SIR, AutoSDR, SDRClassifier, SDRRegressor

from .helpers import assert_close, assert_same_fit, make_problem

ESTIMATOR_CLASSES = [getattr(fastsdr.sklearn, name) for name in fastsdr.sklearn.__all__]
TRANSFORMER_CLASSES = [cls for cls in ESTIMATOR_CLASSES if cls not in (SDRClassifier, SDRRegressor)]
CUT_POINTS = [0, 1, 2]


def make_null_problem():
    """Return X and a y that is independent of it."""
    return make_problem()[0], make_problem(seed=1)[1]


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("n_components", [None, 1])
def test_check_estimator(estimator_class, n_components):
    expected_failures = {
        f"check_sample_weight_equivalence_on_{storage}_data": "the data of this check have p > n"
        for storage in ("dense", "sparse")
    }
    if estimator_class is SDRClassifier and n_components == 1:
        expected_failures["check_classifiers_train"] = "the three classes of this check need two directions"
    check_estimator(estimator_class(n_components), expected_failed_checks=expected_failures, on_skip=None)


@pytest.mark.parametrize("transformer_class", TRANSFORMER_CLASSES)
def test_integer_sample_weights_are_equivalent_to_repeated_rows(transformer_class):
    X, y = make_problem(2000)
    counts = np.random.default_rng(0).integers(0, 4, 2000)
    weighted = transformer_class(2).fit(X, y, counts)
    repeated = transformer_class(2).fit(X.repeat(counts, 0), y.repeat(counts))
    assert fastsdr.subspace_distance(weighted.fit_, repeated.fit_) < 1e-8  # rounding error


@pytest.mark.parametrize("transformer_class", TRANSFORMER_CLASSES)
def test_transformer_supports_grid_search_and_feature_names(transformer_class):
    X, y = make_problem()
    frame = pd.DataFrame(X, columns=list("abcd"))
    prefix = transformer_class.__name__.lower()
    pipeline = make_pipeline(transformer_class(), KNeighborsRegressor())
    search = GridSearchCV(pipeline, {f"{prefix}__n_components": [1, 2]}, cv=2, n_jobs=2, error_score="raise")
    assert search.fit(frame, y).best_score_ > 0.2  # A method may find only the linear direction, with R^2 near 0.3.
    transformer = clone(transformer_class(2)).set_output(transform="pandas").fit(frame, y)
    reduced = transformer.transform(frame)
    assert transformer.feature_names_in_.tolist() == list("abcd")
    assert reduced.columns.tolist() == [f"{prefix}0", f"{prefix}1"]
    assert_close(reduced.to_numpy(), (X - transformer.mean_) @ transformer.components_.T)
    with pytest.raises(ValueError, match="same order"):
        transformer.transform(frame[list("dcba")])


@pytest.mark.parametrize("transformer_class", TRANSFORMER_CLASSES)
def test_pipeline_receives_one_component_at_dimension_0(transformer_class):
    X, y = make_null_problem()
    pipeline = make_pipeline(transformer_class(), LinearRegression()).fit(X, y)
    assert (pipeline[0].dimension_, pipeline[0].n_components_) == (0, 1)
    assert abs(pipeline.score(X, y)) < 0.05  # The in-sample R^2 of noise is of order p / n.


def test_estimator_class_determines_response_type():
    rng = np.random.default_rng(0)
    X, codes = rng.normal(size=(900, 5)), rng.integers(3, size=900)
    X[:, :2] += 3 * np.array([[0, 0], [1, 1], [1, -1]])[codes]
    labels = np.array([5, 70, 9])[codes]

    regressor = SDRRegressor().fit(X, codes)
    assert regressor.fit_.classes is None
    assert_close(regressor.predict(X), fastsdr.fit(X, codes, slices="numbers").predict(X))

    classifier = SDRClassifier().fit(X, labels)
    assert classifier.classes_.tolist() == [5, 9, 70]
    assert classifier.score(X, labels) > 0.95  # The Bayes accuracy is about 0.98.
    # Columns 0 and 1 span the subspace, so they are reconstructed up to the sampling error of the directions.
    assert_close(classifier.inverse_transform(classifier.transform(X))[:, :2], X[:, :2], 0.1)

    # A class with zero weight keeps its column. The other probabilities approach 1 without reaching it.
    weighted_classifier = SDRClassifier().fit(X, codes, sample_weight=codes != 1)
    assert weighted_classifier.predict_proba(X).max(axis=0) == pytest.approx([1, 0, 1], abs=0.01)


def test_regressor_predicts_mean_at_dimension_0():
    X, y = make_null_problem()
    regressor = SDRRegressor().fit(X, y)
    assert regressor.transform(X).shape == (600, 1)
    assert regressor.predict(X) == pytest.approx(y.mean())


def test_auto_sdr_forwards_options_to_fit():
    X, y = make_problem()
    codes, clusters = y.clip(0, 4).round(), np.arange(600) // 3
    transformer = AutoSDR(slices="classes", select=True).fit(X, codes, clusters=clusters)
    expected = fastsdr.fit(X, codes, slices="classes", select=True, clusters=clusters)
    assert_same_fit(transformer.fit_, expected, 0)
    assert transformer.fit_.notes == expected.notes


@pytest.mark.parametrize(
    "transformer", [SIR(slices=CUT_POINTS), SIR(2, slices=CUT_POINTS), SAVE(2, slices=CUT_POINTS)], ids=repr
)
def test_partial_fit_matches_fit(transformer):
    X, y = make_problem()
    expected = clone(transformer).fit(X, y).fit_
    incremental = clone(transformer).partial_fit(X[:1], y[:1])
    with pytest.raises(NotFittedError, match="so far"):
        incremental.transform(X)
    assert_same_fit(incremental.partial_fit(X[1:], y[1:]).fit_, expected)
    assert_same_fit(clone(transformer).fit(X[:300], y[:300]).partial_fit(X[300:], y[300:]).fit_, expected)


def test_save_has_no_partial_fit_without_n_components():
    assert not hasattr(SAVE(), "partial_fit")


def test_partial_fit_continues_from_dimension_0():
    X, y = make_problem(3000)
    transformer = SIR().fit(X[:600], make_null_problem()[1])
    assert transformer.dimension_ == 0
    assert transformer.partial_fit(X[600:], y[600:]).dimension_ > 0
    assert transformer.transform(X).shape[0] == 3000


def test_partial_fit_raises_errors_that_more_rows_cannot_resolve():
    X, y = make_problem()
    transformer = SIR().fit(X, y, np.arange(600.0))
    expected = transformer.transform(X)
    with pytest.raises(ValueError, match="needs n_components"):
        transformer.partial_fit(X, y)
    assert_close(transformer.transform(X), expected, 0)
    with pytest.raises(ValueError, match="at most 4"):
        SAVE(5).partial_fit(X, y)


def test_pandas_indexes_are_ignored():
    X, y = make_problem()
    # In each fold, the scaler returns a frame with a default index, while y keeps its original index.
    pipeline = make_pipeline(StandardScaler(), SIR(1), LinearRegression()).set_output(transform="pandas")
    assert cross_val_score(pipeline, X, pd.Series(y), error_score="raise").mean() > 0.1  # Misaligned rows give about 0.
