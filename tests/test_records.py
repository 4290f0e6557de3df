"""`transform` and the predictions accept records, and give the result for the equivalent data frame."""

import json
import pickle
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import fastsdr
from fastsdr._data import Table
from fastsdr._jit import disable_interpreter_fallback
from fastsdr._jit.numba_internals import global_compiler_lock
from fastsdr._prediction.conditional import ConditionalNetwork

from .helpers import make_problem, run_python

TIMEOUT_SECONDS = 60
RECORD = {
    "area": 0.5,
    "rooms": 3,
    "is_new": True,
    "zone": "east side",
    "code": 20,
    "listed": "2024-03-01",
    "delay": "P1DT12H",
    "vector": [0.25, -1],
}


def make_frame(n, seed, missing_fraction=0.0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": rng.normal(size=n),
            "rooms": rng.integers(1, 9, n),
            "is_new": pd.array(rng.random(n) < 0.5, "boolean"),
            "zone": rng.choice(["north", "south", "east side"], n),
            "code": pd.Categorical(rng.choice([10, 20, 2**60 + 1], n)),
            "listed": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, n), unit="s"),
            "delay": pd.to_timedelta(rng.integers(-(10**5), 10**6, n), unit="s"),
            "vector": list(rng.normal(size=(n, 2)).round(3)),
        }
    )
    signal = frame["area"] + (frame["zone"] == "north") + (frame["code"] == 20) + frame["listed"].dt.month / 4
    return frame.mask(rng.random(frame.shape) < missing_fraction), signal.to_numpy() + 0.2 * rng.normal(size=n)


@cache
def make_fit(variant):
    frame, y = make_frame(400, 0, 0.0 if variant == "raise" else 0.03)
    if variant == "outliers":
        frame.loc[:15, "area"] = -9999.0
    options = {"missing": variant if variant in ("raise", "drop") else "impute", "splines": variant == "splines"}
    if variant in ("raise", "splines"):
        return fastsdr.fit(frame, y, "sir", dimension=2, **options)
    return fastsdr.fit(frame, y > 1.5 if variant == "classes" else y, dimension=1, threads=1, **options)


def get_methods(fit):
    if fit.method != "auto":
        return [fit.transform]
    if fit.classes is not None:
        return [fit.transform, fit.predict_proba]
    return [fit.transform, fit.predict, lambda X: fit.predict_quantiles(X, [0.1, 0.9]), lambda X: fit.predict_cdf(X, 1)]


def to_json_records(frame, rng):
    """Return the rows of `frame` as JSON gives them, with shuffled keys and an extra key."""
    frame = frame.astype({"code": object, "is_new": object})
    records = json.loads(frame.to_json(orient="records", date_format="iso", double_precision=15))
    return [
        {key: (record | {"id": {}})[key] for key in rng.permutation([*record, "id"]).tolist()} for record in records
    ]


def assert_same_rows(actual, expected):
    """The network computes in float32, so a rounding error in its input can change the last digits."""
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("variant", ["raise", "drop", "impute", "splines", "outliers", "classes"])
def test_records_equal_frame(variant):
    fit, rng = make_fit(variant), np.random.default_rng(1)
    frame = make_frame(30, 1, 0.0 if variant == "raise" else 0.08)[0]
    frame.loc[:3, "zone"] = ["unseen", " NORTH", "east  side", "South"]
    frame["code"] = frame["code"].cat.add_categories(99)
    frame.loc[4, "code"] = 99
    frame.loc[5:6, "area"] = [-9999.0, 40.0]
    records = to_json_records(frame, rng)
    if variant == "outliers":
        assert fit._predictor.outlier_bounds and len(fit._predictor.sentinels)
    for method in get_methods(fit):
        expected = method(frame)
        assert_same_rows(method(records), expected)
        assert_same_rows(np.concatenate([method(record) for record in records]), expected)
        assert_same_rows(method(records[7:]), expected[7:])
        assert_same_rows(method(tuple(frame.to_dict("records"))), expected)
        assert_same_rows(method([]), expected[:0])


@pytest.mark.parametrize("variant", ["raise", "drop", "impute", "splines", "outliers"])
def test_ordinary_record_builds_no_table(variant, monkeypatch):
    fit = make_fit(variant)
    record = RECORD if variant in ("raise", "drop") else RECORD | {"area": None, "zone": None}
    expected = [method((record,)) for method in get_methods(fit)]
    monkeypatch.delattr(Table, "__init__")
    for method, values in zip(get_methods(fit), expected):
        assert_same_rows(method(record), values)


@pytest.mark.parametrize("options", [{}, {"missing": "impute"}, {"missing": "drop"}, {"splines": True}], ids=str)
def test_small_arrays_equal_rows_of_large_array(options):
    X, y = make_problem()
    if "missing" in options:
        X[::7, 1] = np.nan
    fit = fastsdr.fit(X, y, "sir", dimension=2, **options)
    expected = fit.transform(X)
    for rows in (slice(0, 1), slice(1, 2), slice(1, 12, 2), slice(0, 20)):
        np.testing.assert_allclose(fit.transform(np.asfortranarray(X)[rows]), expected[rows], atol=1e-12, strict=True)
    with pytest.raises(ValueError, match="infinite value at row 0, column 2"):
        fit.transform(np.array([[0, 0, np.inf, 0]]))
    with pytest.raises(ValueError, match="X has 3 columns"):
        fit.transform(X[:1, :3])


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("rooms", [3, 3.0, Decimal(3), np.int8(3), [3]]),
        ("is_new", [True, 1, 1.0, np.True_]),
        ("code", [20, 20.0, "20", "20.0", np.int64(20)]),
        ("code", [2**60 + 1, str(2**60 + 1)]),
        ("area", [None, np.nan, pd.NA, " "]),
        ("zone", [None, np.nan, pd.NA, ""]),
        ("listed", [date(2024, 3, 1), "2024-03-01", "2024-03-01T02:00+02:00", datetime(2024, 3, 1, tzinfo=UTC)]),
        ("delay", [timedelta(days=-1.5), "-P1DT12H", "P-2DT12H0M0S", "-PT129600.0S"]),
        ("vector", [None, np.nan, [None, None]]),
    ],
)
def test_equivalent_values_give_one_result(key, values):
    fit, records = make_fit("splines"), [RECORD | {key: value} for value in values]
    expected = np.repeat(fit.transform(records[0]), len(values), axis=0)
    np.testing.assert_allclose(np.concatenate([fit.transform(record) for record in records]), expected, atol=1e-10)
    np.testing.assert_allclose(fit.transform(tuple(records)), expected, atol=1e-10)


@pytest.mark.parametrize(
    ("replaced", "error", "message"),
    [
        ({"area": "1500"}, ValueError, "record 1 of X has '1500' for 'area', but a number is expected"),
        ({"listed": "03/01/2024"}, ValueError, "'listed', but .* ISO 8601"),
        ({"listed": "20240301"}, ValueError, "'listed', but .* ISO 8601"),
        ({"listed": "2024-02-30"}, ValueError, "'listed', but .* ISO 8601"),
        ({"delay": "P1M"}, ValueError, "'delay', but .* ISO 8601"),
        ({"area": 10**400}, ValueError, "'area', but it is outside"),
        ({"area": [1, 2]}, TypeError, "'area', but one value"),
        ({"area": {"value": 1}}, TypeError, "'area', but a number"),
        ({"area": None}, ValueError, "missing or infinite value at row 1, column 'area'"),
        ({"area": np.inf}, ValueError, "row 1, column 'area'; it is infinite"),
        ({"zone": None}, ValueError, "row 1, column 'zone'"),
        ({"zone": 3}, TypeError, "'zone' of X held labels"),
        ({"zone": ["north"]}, TypeError, "'zone', but one label"),
        ({"vector": [1, 2, 3]}, ValueError, "'vector', but a list of 2"),
        ({"vector": 1}, ValueError, "'vector', but a list of 2"),
    ],
)
def test_invalid_value_is_reported_with_its_record_and_key(replaced, error, message):
    with pytest.raises(error, match=message):
        make_fit("raise").transform([RECORD, RECORD | replaced])


def test_missing_keys_are_named():
    fit = make_fit("splines")
    record = {key: value for key, value in RECORD.items() if key not in ("rooms", "vector")}
    for incomplete_record in (record, defaultdict(float, record)):
        with pytest.raises(ValueError, match=r"record 1 .* missing \['rooms', 'vector'\]"):
            fit.transform([RECORD, incomplete_record])
    with pytest.raises(TypeError, match="element 1 has the type list"):
        fit.transform([RECORD, [1, 2]])


def test_keys_match_integer_names_date_levels_and_unobserved_columns():
    X, y = make_problem()
    frame = pd.DataFrame(X)
    frame["day"] = pd.Categorical(np.where(X[:, 0] > 0, np.datetime64("2024-01-01"), np.datetime64("2024-01-02")))
    frame["empty"] = None
    fit = fastsdr.fit(frame, y, "sir", dimension=2, missing="impute")
    frame = frame.iloc[:5].assign(empty="text")
    assert_same_rows(fit.transform(frame.to_dict("records")), fit.transform(frame))
    assert_same_rows(
        fit.transform(json.loads(frame.to_json(orient="records", date_format="iso"))), fit.transform(frame)
    )


def test_fit_without_names_rejects_records_but_accepts_dok_matrix():
    X, y = make_problem()
    fit = fastsdr.fit(X, y, "sir", dimension=1)
    with pytest.raises(ValueError, match=r"no column names .* \(n_samples, 4\)"):
        fit.transform(dict(enumerate(X[0])))
    assert_same_rows(fit.transform(sparse.dok_array(X[:3])), fit.transform(X[:3].tolist()))


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, pa.table], ids=["pandas", "polars", "arrow"])
def test_extra_columns_are_ignored_except_by_streams(make_table):
    X, y = make_problem()
    columns = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2:].tolist()}
    frame, extended = make_table(columns), make_table({"id": [{"key": 1}] * len(y), **dict(reversed(columns.items()))})
    fit = fastsdr.fit(frame, y, "sir", dimension=1)
    assert np.array_equal(fit.transform(extended), fit.transform(frame))
    moments = fastsdr.Moments()
    moments.update(frame, y)
    with pytest.raises(ValueError, match=r"unexpected \[.*'id'\]"):
        moments.update(extended, y)


def test_serving_a_checkpoint_imports_no_frame_library(tmp_path):
    fit, records = make_fit("impute"), [RECORD, RECORD | {"zone": "unseen", "area": None}]
    fit.save(tmp_path / "fit.npz")
    output = run_python(
        f"import sys, fastsdr; fit = fastsdr.load({str(tmp_path / 'fit.npz')!r})\n"
        f"print([fit.predict(record).item() for record in {records!r}])\n"
        "assert not {'pandas', 'polars', 'pyarrow'} & set(sys.modules)"
    )
    assert_same_rows(np.array(json.loads(output)), fit.predict(records))


def test_eight_threads_get_identical_results():
    """The copy of the fit has no lookup tables yet, so the threads also race to build them."""
    disable_interpreter_fallback()
    frame = make_frame(40, 2, 0.05)[0]
    inputs = [*to_json_records(frame, np.random.default_rng(0)), RECORD | {"zone": "unseen"}, frame]
    expected = np.concatenate([make_fit("impute").predict(X) for X in inputs])
    fit, barrier = pickle.loads(pickle.dumps(make_fit("impute"))), threading.Barrier(8)

    def predict_all(_):
        barrier.wait(TIMEOUT_SECONDS)
        return np.concatenate([fit.predict(X) for X in inputs])

    with ThreadPoolExecutor(8) as pool:
        assert all(np.array_equal(result, expected) for result in pool.map(predict_all, range(8)))


@pytest.mark.parametrize("row_count", [None, 2**15 + 1], ids=["record", "frame that limits BLAS"])
def test_no_lock_is_held_while_computing(row_count, monkeypatch):
    """Eight threads can meet inside the network only if none excludes the others, from its start to that point."""
    disable_interpreter_fallback()
    fit, barrier = make_fit("impute"), threading.Barrier(8)
    X = RECORD
    if row_count:
        X = make_frame(1, 0)[0].drop(columns="vector").assign(**{"vector[0]": 0.0, "vector[1]": 0.0})
        X = X.iloc[np.zeros(row_count, int)]
    fit.predict(X)
    compute_outputs = ConditionalNetwork.compute_outputs

    def compute_after_barrier(*arguments):
        barrier.wait(TIMEOUT_SECONDS)
        return compute_outputs(*arguments)

    monkeypatch.setattr(ConditionalNetwork, "compute_outputs", compute_after_barrier)
    with ThreadPoolExecutor(8) as pool, global_compiler_lock:
        futures = [pool.submit(fit.predict, X, threads=1) for _ in range(8)]
        assert all(len(future.result(TIMEOUT_SECONDS)) == (row_count or 1) for future in futures)
