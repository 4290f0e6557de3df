"""The validation of `events`, and its path through streams and the scikit-learn estimators."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fastsdr
from asv_bench.studies.censored_sir import make_survival_data
from fastsdr._data import Response
from fastsdr._prediction.concordance import compute_concordance
from fastsdr.sklearn import PHD, SAVE, SIR, AutoSDR, SDRClassifier, SDRRegressor

from .helpers import assert_close, assert_same_fit

X, TIMES, EVENTS, _ = make_survival_data("proportional hazards", np.random.default_rng(0), 300)
RECORDS = np.array(list(zip(EVENTS, TIMES)), [("event", "?"), ("time", "f8")])
ALL_EVENTS = np.ones(300, bool)
IS_ROW_7 = np.arange(300) == 7


def fit_sir(times=TIMES, events=EVENTS, **options):
    return fastsdr.fit(X, times, "sir", events=events, **options)


def fit_stream(times=TIMES, events=EVENTS, method="sir", **options):
    return fastsdr.fit_batches(lambda: [(X, times, None, None, events)], method, **options)


VALID_INPUTS = {
    "list": (TIMES.tolist(), EVENTS.tolist()),
    "floats": (TIMES, EVENTS + 0.0),
    "integers": (TIMES, EVENTS.astype(np.uint8)),
    "objects": (TIMES, EVENTS.astype(object)),
    "column": (TIMES[:, None], EVENTS[:, None]),
    "pandas_nullable": (pd.Series(TIMES), pd.Series(EVENTS, dtype="boolean")),
    "pandas_categorical": (TIMES, pd.Series(EVENTS + 0, dtype="category")),
    "polars": (pl.Series(TIMES), pl.Series(EVENTS)),
    "arrow": (pa.array(TIMES), pa.chunked_array([EVENTS[:9], EVENTS[9:]])),
    "durations": (pd.to_timedelta(TIMES, "D"), EVENTS),
    "log_times": (np.log(TIMES), EVENTS),
    "zero_time": (TIMES - TIMES.min(), EVENTS),
    "records": (RECORDS, None),
    "records_time_first": (np.rec.fromarrays([TIMES, EVENTS]), None),
}


@pytest.mark.parametrize("case", VALID_INPUTS)
def test_equivalent_inputs_give_same_directions(case):
    assert_close(fit_sir(*VALID_INPUTS[case]).directions, fit_sir().directions)


MISSING_EVENTS = {
    "nan": np.where(IS_ROW_7, np.nan, EVENTS),
    "masked": np.ma.masked_array(EVENTS, IS_ROW_7),
    "pandas": pd.Series(EVENTS, dtype="boolean").mask(IS_ROW_7),
    "polars": pl.Series(EVENTS).scatter(7, None),
    "arrow": pa.array(EVENTS, mask=IS_ROW_7),
}


@pytest.mark.parametrize("case", MISSING_EVENTS)
def test_missing_event_follows_missing_option(case):
    for missing in ("raise", "impute"):
        with pytest.raises(ValueError, match=r"events has a missing .* at row 7"):
            fit_sir(events=MISSING_EVENTS[case], missing=missing)
    fit = fit_sir(events=MISSING_EVENTS[case], missing="drop")
    assert fit.dropped == 1
    assert_close(fit.directions, fit_sir(weights=~IS_ROW_7).directions)


INVALID_INPUTS = {
    "one_and_two": (TIMES, EVENTS + 1, r"values 1, 2; .*events == 2"),
    "competing_risks": (TIMES, np.arange(300) % 3, "values 0, 1, 2;"),
    "text": (TIMES, np.where(EVENTS, "dead", "alive"), "'(dead|alive)', '(dead|alive)'"),
    "times_as_events": (TIMES, TIMES, r"values 0\.\d+, .*, \.\.\."),
    "no_event": (TIMES, ~ALL_EVENTS, "False for all 300 rows"),
    "length": (TIMES, EVENTS[1:], r"each of the 300 rows.*\(299,\)"),
    "index": (pd.Series(TIMES), pd.Series(EVENTS)[::-1], "indexes of y and events differ"),
    "several_responses": (np.c_[TIMES, TIMES], EVENTS, "y has 2 columns"),
    "labels": (np.where(EVENTS, "a", "b"), EVENTS, "class labels, such as 'a', 'b'"),
    "swapped": (EVENTS, TIMES, "class labels, such as False, True"),
    "records_and_events": (RECORDS, EVENTS, "field 'event' gives the events"),
    "integer_field": (RECORDS.astype([("event", "i8"), ("time", "f8")]), None, "one boolean field"),
}


@pytest.mark.parametrize("entry_point", [fit_sir, fit_stream])
@pytest.mark.parametrize("case", INVALID_INPUTS)
def test_invalid_input_is_rejected(entry_point, case):
    times, events, pattern = INVALID_INPUTS[case]
    with pytest.raises((ValueError, TypeError), match=pattern):
        entry_point(times, events)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: fastsdr.fit(X, TIMES, "save", events=EVENTS), "events applies to 'auto', 'sir' only, not to 'save'"),
        (lambda: fastsdr.dimension_test(X, RECORDS, "phd_y"), "'auto', 'sir' only"),
        (lambda: fastsdr.coordinate_test(X, RECORDS, "save", drop=0), "'auto', 'sir' only"),
        (lambda: fastsdr.bootstrap(X, RECORDS, "cume"), "'auto', 'sir' only"),
        (lambda: fit_stream(method="doc"), "'auto', 'sir' only"),
        (lambda: SAVE().fit(X, RECORDS), "'auto', 'sir' only"),
        (lambda: PHD().fit(X, TIMES, events=EVENTS), "'auto', 'sir' only"),
        (lambda: SDRClassifier().fit(X, RECORDS), "cannot use events.*SDRRegressor"),
        (lambda: fastsdr.Moments().update(X, RECORDS), "not by fit_many, Moments"),
        (lambda: fastsdr.fit_many(X, RECORDS, "sir", groups=np.arange(300) % 2), "not by fit_many"),
        (lambda: fastsdr.fit_many(X[None], RECORDS[None], "sir"), "not by fit_many"),
        (lambda: SIR(1).partial_fit(X, RECORDS), "or partial_fit"),
        (lambda: SIR(1).fit(X, RECORDS).partial_fit(X, TIMES), "cannot continue from a fit with .*events"),
        (lambda: fit_sir(given=X[:, 0] > 0), "given cannot be combined with events"),
        (lambda: fastsdr.drop_one(X, RECORDS, "sir", given=X[:, 0] > 0), "given cannot be combined with events"),
        (lambda: fastsdr.dimension_test(X, RECORDS, "sir", null="permutation"), "not 'permutation'"),
        (lambda: fit_sir(slices="classes"), "with events, slices must be"),
        (lambda: fastsdr.fit(X, RECORDS, slices="classes"), "events"),
        (lambda: fit_sir(slices=[0.5, 1e9]), r"slice 2 .* has no event"),
        (lambda: fit_sir(slices=2, dimension=3), "at most 2, not 3"),
        (lambda: fit_sir(weights=~EVENTS), "with positive weight, so there is no event"),
        (lambda: fastsdr.fit_batches(lambda: [(X, RECORDS), (X, TIMES)], "sir"), "batch 1: either every batch or none"),
        (lambda: fastsdr.fit_batches(lambda: [(X, TIMES), (X, RECORDS)], "sir"), "batch 1: either every batch or none"),
    ],
)
def test_unsupported_use_of_events_is_rejected(call, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        call()


@pytest.mark.parametrize("method", ["sir", "auto"])
def test_all_events_give_uncensored_fit(method):
    expected = fastsdr.fit(X, TIMES, method)
    assert np.array_equal(fastsdr.fit(X, TIMES, method, events=ALL_EVENTS).directions, expected.directions)
    streamed = fit_stream(events=ALL_EVENTS, method=method)
    assert_same_fit(streamed, expected)
    assert streamed.event_count is None


def test_auto_on_batches_equals_fit():
    fit = fastsdr.fit_batches(lambda: [(X[:100], RECORDS[:100]), (X[100:], RECORDS[100:])])
    assert_same_fit(fit, fastsdr.fit(X, RECORDS), 1e-6)
    assert fit.event_count == EVENTS.sum()


def test_events_that_change_between_passes_are_rejected():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="different values than pass 1"):
        fastsdr.fit_batches(lambda: [(X, TIMES, None, None, rng.permutation(EVENTS))], "sir")


@pytest.mark.parametrize(("estimator", "method"), [(SIR(), "sir"), (AutoSDR(), "auto")])
def test_transformer_equals_fit(estimator, method):
    expected = fastsdr.fit(X, RECORDS, method).transform(X)
    assert_close(clone(estimator).fit_transform(X, RECORDS), expected)
    assert_close(clone(estimator).fit_transform(X, TIMES, events=pd.Series(EVENTS, np.arange(300)[::-1])), expected)


def test_pipeline_is_cross_validated_by_concordance():
    pipeline = make_pipeline(StandardScaler(), SIR(), SDRRegressor(1))
    scores = cross_val_score(pipeline, X, RECORDS, cv=2, error_score="raise")
    assert (scores > 0.68).all()
    with sklearn.config_context(enable_metadata_routing=True):
        assert_close(cross_val_score(pipeline, X, TIMES, cv=2, params={"events": EVENTS}, error_score="raise"), scores)
    with pytest.raises(ValueError, match="score requires events"):
        SDRRegressor(1).fit(X, RECORDS).score(X, TIMES)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 5), st.booleans(), st.integers(0, 3)), min_size=1))
def test_concordance_matches_sum_over_pairs(rows):
    ranks, times, events, weights = map(np.array, zip(*rows))
    is_comparable = events[:, None] & ((times[:, None] < times) | ((times[:, None] == times) & ~events))
    pair_weights = is_comparable * np.outer(weights, weights)
    arguments = ranks, Response(times + 0.0, events=events), weights + 0.0
    if pair_weights.any():
        expected = np.average((1 + np.sign(ranks - ranks[:, None])) / 2, weights=pair_weights)
        assert compute_concordance(*arguments) == pytest.approx(expected)
    else:
        with pytest.raises(ValueError, match="concordance is undefined"):
            compute_concordance(*arguments)


def test_misaligned_events_error_shows_python_labels():
    events = pd.Series(EVENTS, index=np.roll(np.arange(300), 1))
    with pytest.raises(ValueError, match="indexes of y and events differ: row 0 is labeled 0 and 299;"):
        fit_sir(pd.Series(TIMES), events)


def test_polars_records_error_names_the_events_argument():
    with pytest.raises(TypeError, match="the times as y with events="):
        fit_sir(pl.DataFrame({"event": EVENTS, "time": TIMES}).to_struct(), None)


def test_score_reports_the_lengths_of_X_and_y():
    estimator = SDRRegressor(1).fit(X, RECORDS)
    with pytest.raises(ValueError, match=r"inconsistent numbers of samples: \[300, 299\]"):
        estimator.score(X, RECORDS[1:])
