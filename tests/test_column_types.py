"""Test that a fit rejects a column whose type (number, date or duration) differs from that in training."""

import io
import pickle
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import fastsdr

ROW_COUNT = 200
RNG = np.random.default_rng(0)
DAYS = np.c_[RNG.normal(size=ROW_COUNT), RNG.integers(19_000, 19_900, ROW_COUNT), RNG.integers(0, 9, ROW_COUNT)]
Y = DAYS[:, 0] + DAYS[:, 1] / 300 + 0.1 * RNG.normal(size=ROW_COUNT)
FRAME = pd.DataFrame(
    {"area": DAYS[:, 0], "listed": pd.to_datetime(DAYS[:, 1], unit="D"), "delay": pd.to_timedelta(DAYS[:, 2], "D")}
)
TIMESTAMP_FRAME = FRAME.assign(listed=1709251200)
TIMESTAMP_MESSAGE = "column 'listed' of X held dates before, but now holds the number 1709251200"
RECORD = {"area": 0.5, "listed": "2024-03-01", "delay": "P2D"}


def fit_sir(X=FRAME, **options):
    return fastsdr.fit(X, Y, "sir", dimension=1, **options)


def copy_through_checkpoint(original):
    file = io.BytesIO()
    original.save(file)
    file.seek(0)
    return fastsdr.load(file)


@pytest.mark.parametrize("missing", ["raise", "drop", "impute"])
@pytest.mark.parametrize(
    ("key", "value", "expected_type"),
    [
        ("listed", 1709251200, "date"),
        ("listed", 1709251200.0, "date"),
        ("listed", "P2D", "date"),
        ("delay", np.float32(2), "duration"),
        ("delay", date(2024, 3, 1), "duration"),
        ("area", "2024-03-01", "number"),
        ("area", timedelta(2), "number"),
    ],
)
def test_record_with_another_type_is_rejected(missing, key, value, expected_type):
    with pytest.raises(TypeError) as error:
        fit_sir(missing=missing).transform(RECORD | {key: value})
    assert f"{value!r} for {key!r}, but a {expected_type} is expected" in str(error.value)


@pytest.mark.parametrize("library", ["pandas", "object", "polars", "pyarrow"])
def test_frame_with_another_type_is_rejected(library):
    def convert_frame(frame):
        if library in ("pandas", "object"):
            return frame.astype(object) if library == "object" else frame
        module = pytest.importorskip(library)
        return module.from_pandas(frame) if library == "polars" else module.table(frame)

    fit = fit_sir(convert_frame(FRAME), missing="impute")
    assert_allclose(fit.transform(convert_frame(FRAME)), fit.transform(DAYS))
    with pytest.raises(TypeError, match=TIMESTAMP_MESSAGE):
        fit.transform(convert_frame(TIMESTAMP_FRAME))
    with pytest.raises(TypeError, match="'area' of X held numbers before, but now holds the date 202"):
        fit.transform(convert_frame(FRAME.assign(area=FRAME["listed"].mask(FRAME.index < 100))))
    with pytest.raises(TypeError, match="'delay' of X held durations before, but now holds the date"):
        fit.transform(convert_frame(FRAME.assign(delay=FRAME["listed"])))


def test_missing_values_and_arrays_are_accepted():
    fit = fit_sir(missing="impute")
    expected = fit.transform(np.array([[np.nan, np.nan, 2]]))
    for value in (None, np.nan, pd.NaT):
        record = {"area": value, "listed": value, "delay": timedelta(2)}
        assert_allclose(fit.transform(record), expected)
        assert_allclose(fit.transform(pd.DataFrame([record])), expected)
    assert_allclose(fit.transform(np.array([[1, 19783, 2]])), fit.transform(RECORD | {"area": 1}))


@pytest.mark.parametrize("make_copy", [copy_through_checkpoint, lambda value: pickle.loads(pickle.dumps(value))])
def test_types_are_stored(make_copy):
    frame = FRAME.assign(zone=pd.Categorical(["north", "south"] * (ROW_COUNT // 2)))
    moments = make_copy(fastsdr.Moments().update(frame, Y))
    with pytest.raises(TypeError, match=TIMESTAMP_MESSAGE):
        moments.update(frame.assign(listed=1709251200), Y)
    for fit in (
        fit_sir(frame),
        moments.fit("sir", dimension=1),
        fastsdr.fit_batches(lambda: [(frame, Y)], "sir", dimension=1),
        fastsdr.fit_many(frame, Y, "sir", dimension=1, groups=np.zeros(ROW_COUNT))[0],
    ):
        with pytest.raises(TypeError, match=TIMESTAMP_MESSAGE):
            make_copy(fit).transform(frame.assign(listed=1709251200))


def test_first_observed_value_sets_the_type_of_a_stream():
    batches = [(FRAME.assign(listed=np.nan), Y), (FRAME, Y)]
    fit = fastsdr.fit_batches(lambda: batches, "sir", dimension=1, missing="impute")
    with pytest.raises(TypeError, match=TIMESTAMP_MESSAGE):
        fit.transform(TIMESTAMP_FRAME)
    with pytest.raises(TypeError, match=f"batch 2: {TIMESTAMP_MESSAGE}"):
        fastsdr.fit_batches(lambda: [*batches, (TIMESTAMP_FRAME, Y)], "sir", dimension=1, missing="impute")


def test_merge_compares_types_by_column_name():
    moments = fastsdr.Moments().update(FRAME, Y)
    assert moments.merge(fastsdr.Moments().update(FRAME[["delay", "area", "listed"]], Y)).n == 2 * ROW_COUNT
    with pytest.raises(TypeError, match="'listed' of X holds dates in some batches, and numbers in others"):
        moments.merge(fastsdr.Moments().update(FRAME.assign(listed=DAYS[:, 1]), Y))


def test_partial_dependence_accepts_dates():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    import fastsdr.plot

    fit = fastsdr.fit(FRAME, Y, dimension=1)
    with pytest.raises(TypeError, match=TIMESTAMP_MESSAGE):
        fit.predict(TIMESTAMP_FRAME)
    fastsdr.plot.partial_dependence(fit, FRAME, columns=["listed"])
    assert 19_000 <= pyplot.gcf().axes[0].lines[0].get_xdata()[0] < 19_900
    pyplot.close("all")
