"""Test `Moments`, the one-pass accumulator: updates, merges, coarsening and the fits that it supports."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastsdr
from fastsdr import Moments

from .helpers import SLICED_METHODS, assert_close, assert_same_fit, compute_true_directions, make_problem

CUTS = [-0.3, 0.5, 1.2, 2.5]


def accumulate_moments(X, y, batch_size, slices=None, weights=None):
    """Return a `Moments` updated with consecutive batches of `batch_size` rows."""
    moments = Moments(slices)
    for start in range(0, len(y), batch_size):
        rows = slice(start, start + batch_size)
        moments.update(X[rows], y[rows], None if weights is None else weights[rows])
    return moments


# Each case holds a transform of y and the `slices` argument.
RESPONSES = {
    "cut points": (lambda y: y, CUTS),
    "classes": (lambda y: np.array(["b", "long", "a", "zz", "c"])[np.digitize(y, CUTS)], None),
    "numeric classes": (lambda y: np.digitize(y, CUTS) * 1.5, "classes"),
    "large integers": (lambda y: 2**60 + (y * 100).astype(int), [2**60 + 1, 2**60 + 150]),
    "binary": (lambda y: (y > 1) * 1.0, None),
    "counts": (lambda y: y.round(), None),
    "few values in fewer slices": (lambda y: (3 * y).round().clip(-4, 12) / 3, 6),
}


@given(
    st.data(),
    st.sampled_from(SLICED_METHODS),
    st.sampled_from(list(RESPONSES)),
    st.booleans(),
    st.sampled_from([(0, 1e-10), (1e7, 1e-6)]),  # Offset and tolerance: adding 1e7 to X loses seven digits.
)
def test_any_partition_and_merge_order_matches_in_memory_fit(data, method, response, is_weighted, offset_and_tolerance):
    (X, y), (transform_y, slices), (offset, tolerance) = make_problem(1500), RESPONSES[response], offset_and_tolerance
    order = np.argsort(y) if data.draw(st.booleans()) else np.arange(1500)
    X, y, weights = (
        X[order] + offset,
        transform_y(y[order]),
        np.arange(1500) % 5 * np.geomspace(1, 9, 1500) if is_weighted else None,
    )
    boundaries = [0, *sorted(data.draw(st.lists(st.integers(0, 1500), max_size=7))), 1500]
    accumulators = [
        accumulate_moments(
            X[start:stop],
            y[start:stop],
            data.draw(st.sampled_from([1, 37, 1500])),
            slices,
            None if weights is None else weights[start:stop],
        )
        for start, stop in pairwise(boundaries)
    ]
    while len(accumulators) > 1:
        first, second = (accumulators.pop(data.draw(st.integers(0, len(accumulators) - 1))) for _ in range(2))
        accumulators.append(first.merge(second))
    assert_same_fit(
        accumulators[0].fit(method, dimension=1),
        fastsdr.fit(X, y, method, dimension=1, slices=slices, weights=weights),
        tolerance,
    )


@pytest.mark.parametrize(("scale", "first_row_offset"), [(1e150, 0), (1e-150, 0), (1, 1e6)])
def test_fit_is_accurate_with_extreme_scales_constant_columns_and_outlying_first_row(scale, first_row_offset):
    X, y = make_problem(3000)
    X = np.c_[X, np.full(3000, 0.1), X[:, 0] * (np.arange(3000) > 2000) ** 2] * scale
    X[0, 0] += first_row_offset
    moments = Moments(CUTS).update(X[:1], y[:1]).merge(accumulate_moments(X[1:], y[1:], 700, CUTS))
    # The outlying first row increases the rounding error.
    assert_same_fit(moments.fit("save", dimension=2), fastsdr.fit(X, y, "save", dimension=2, slices=CUTS), 1e-8)


def make_row_order(y, order, rng):
    """Return the row indices in the named `order`."""
    return {
        "shuffled": np.arange(len(y)),
        "ascending": np.argsort(y),
        "descending": np.argsort(-y),
        "drifting": np.argsort(y + 2 * rng.normal(size=len(y))),
    }[order]


@pytest.mark.parametrize("order", ["shuffled", "ascending", "descending", "drifting"])
@pytest.mark.parametrize(
    "transform_y",
    [lambda y: y, lambda y: np.exp(3 * y), lambda y: np.maximum(y - 3.1, 0)],
    ids=["identity", "skewed", "90% zeros"],
)
def test_adaptive_slices_are_nearly_as_accurate_as_exact_quantiles(order, transform_y):
    errors = []
    for seed in range(8):
        X, y = make_problem(20_000, 6, seed)
        row_indices, y = make_row_order(y, order, np.random.default_rng(seed)), transform_y(y)
        accumulators = [
            accumulate_moments(X[partition], y[partition], 700, 10) for partition in np.split(row_indices, [13_000])
        ]
        fits = [
            accumulators[0].merge(accumulators[1]).fit("save", dimension=2),
            fastsdr.fit(X, y, "save", dimension=2, slices=10),
        ]
        errors.append([fastsdr.subspace_distance(fit, compute_true_directions(seed, 6, 20_000)) for fit in fits])
        assert fits[0].cut_points is None
        assert (len(fits[0].slice_sizes) <= 10, fits[0].slice_sizes.sum()) == (True, 20_000)
        assert_close(fits[0].mean, fits[1].mean)
    # Approximate slice boundaries may increase the mean error by at most 20%.
    assert np.mean(errors, axis=0)[0] < 1.2 * np.mean(errors, axis=0)[1]


@pytest.mark.parametrize("batch_size", [1, 100, 5000])
@pytest.mark.parametrize(
    "transform_y",
    [lambda e: e, lambda e: np.maximum(e - 1.28, 0), lambda e: np.exp(2 * e)],
    ids=["normal", "90% zeros", "skewed"],
)
@pytest.mark.parametrize("worker_count", [1, 4])
def test_drift_in_x_is_not_significant(batch_size, transform_y, worker_count):
    rng, n = np.random.default_rng(batch_size), 20_000 if batch_size == 1 else 200_000
    X, y = (
        rng.normal(size=(n, 3)) + np.linspace(0, 30, n)[:, None] * [1, 0, -1],
        transform_y(rng.normal(size=n)),
    )
    moments = reduce(
        Moments.merge,
        [
            accumulate_moments(*partition, batch_size)
            for partition in zip(np.split(X, worker_count), np.split(y, worker_count))
        ],
    )
    # The level is small because the 18 cases run 36 tests of true hypotheses.
    assert moments.dimension_test("sir").p_value[0] > 0.001
    assert moments.dimension_test("save", null="normal").p_value[0] > 0.001


def test_state_size_does_not_grow_with_row_count():
    X, y = make_problem(200_000)
    sizes = [len(pickle.dumps(accumulate_moments(X[:n], np.sort(y[:n]), 2000))) for n in (20_000, 200_000)]
    # The number of histogram bins in use varies slightly.
    assert sizes[1] <= 1.05 * sizes[0]


def test_row_count_can_exceed_32_bits():
    X, y = make_problem()
    moments = Moments(CUTS).update(X, y)
    for _ in range(23):
        moments = moments.merge(moments)
    fit = moments.fit("save", dimension=2)
    assert fit.n == moments.n == fit.slice_sizes.sum() == 600 * 2**23 > 2**32
    # With this many rows even a tiny trend is significant, and so determines the sign.
    expected = fastsdr.fit(X, y, "save", dimension=2, slices=CUTS).directions
    assert_close(fit.directions * np.sign(fit.directions[0] * expected[0]), expected)


def test_supported_tests_match_in_memory_and_others_raise():
    X, y = make_problem()
    moments = accumulate_moments(X, y, 100, CUTS)
    assert_same_fit(moments.fit("sir"), fastsdr.fit(X, y, "sir", slices=CUTS))
    for method, null in [("sir", "general"), ("sir", "normal"), ("save", "normal"), ("doc", "normal")]:
        assert_close(
            moments.dimension_test(method, null=null).p_value,
            fastsdr.dimension_test(X, y, method, null=null, slices=CUTS).p_value,
        )
    weighted = Moments(CUTS).update(X, y, np.arange(600))
    for unsupported_call in (
        lambda: moments.fit("save"),
        lambda: moments.fit("auto"),
        lambda: moments.fit("phd_y", dimension=1),
        lambda: moments.dimension_test("doc"),
        lambda: weighted.fit("sir"),
    ):
        with pytest.raises(ValueError, match="fit_batches"):
            unsupported_call()


def test_coarsened_moments_match_fit_with_fewer_slices():
    X, y = make_problem(1200)
    fine_moments = Moments(np.sort(y)[19:-1:20]).update(X, y)
    for slice_count in (2, 5, 12):
        assert_same_fit(
            fine_moments.coarsen(slice_count).fit("save", dimension=2),
            fastsdr.fit(X, y, "save", dimension=2, slices=slice_count),
        )
    assert_same_fit(
        Moments(CUTS).update(X, y).coarsen(CUTS[1:3]).fit("sir"), fastsdr.fit(X, y, "sir", slices=CUTS[1:3])
    )
    assert len(Moments().update(X, y).coarsen(7).fit("sir").slice_sizes) == 7
    with pytest.raises(ValueError, match="cut points from"):
        fine_moments.coarsen([0.123])


@pytest.mark.parametrize("row_count", [1, 2000])
def test_rejected_batch_leaves_state_unchanged(row_count):
    X, y = make_problem(2000)
    moments = accumulate_moments(X, y, 300)
    expected = accumulate_moments(X, y, 300).fit("save", dimension=2)
    for invalid_batch in [
        (X[:row_count] * [1, np.nan, 1, 1], y[:row_count]),
        (X[:row_count], y[:row_count] + np.inf),
        (X[:row_count, :3], y[:row_count]),
        (X[:row_count], y[:row_count].astype(str)),
        (X[:row_count], y[:row_count], -np.ones(row_count)),
        (X[:row_count], X[:row_count, :2]),
    ]:
        with pytest.raises((ValueError, TypeError)):
            moments.update(*invalid_batch)
    assert_same_fit(moments.fit("save", dimension=2), expected, 0)


def test_update_keeps_no_reference_to_batch_arrays():
    X, y = make_problem(300)
    moments, row, value = Moments(CUTS), np.empty((1, 4)), np.empty(1)
    for row[0], value[0] in zip(X, y):
        moments.update(row, value)
    assert_same_fit(moments.fit("sir"), fastsdr.fit(X, y, "sir", slices=CUTS))


def test_frames_are_matched_by_name_and_merge_does_not_modify_operands():
    X, y = make_problem()
    frame = pd.DataFrame(X, columns=list("abcd"))
    first = Moments(CUTS).update(frame[:100], y[:100]).update(frame[list("dcba")][100:300], y[100:300])
    second = Moments(CUTS).update(frame[list("badc")][300:], y[300:])
    merged = first.merge(second)
    assert merged.fit("sir").feature_names == tuple("abcd")
    assert_same_fit(merged.fit("sir"), fastsdr.fit(X, y, "sir", slices=CUTS))
    merged.update(frame, y)
    assert (first.n, second.n, merged.n) == (300, 300, 1200)
    for other, message in [
        (Moments([0.0]).update(frame, y), "different slices"),
        (Moments(CUTS).update(frame.add_prefix("x"), y), "different columns"),
        (Moments(CUTS).update(X[:, :2], y), "different columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            first.merge(other)


def test_concurrent_updates_are_thread_safe():
    (X, y), moments = make_problem(40_000), Moments(CUTS)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(moments.update, np.split(X, 40), np.split(y, 40)))
    assert_same_fit(moments.fit("sir"), fastsdr.fit(X, y, "sir", slices=CUTS))


@pytest.mark.parametrize(
    "convert",
    [
        lambda ticks: 2**60 + ticks,
        lambda ticks: (18_000 + ticks).astype("M8[D]"),
        lambda ticks: (2**60 + ticks).astype("M8[ns]"),
    ],
)
def test_dates_and_large_integers_keep_their_order(convert):
    X, y = make_problem(3000)
    ticks = (3 * y).astype(int)
    moments = accumulate_moments(X[:1000], convert(ticks[:1000]), 700, 6).merge(
        accumulate_moments(X[1000:], convert(ticks[1000:]), 30, 6)
    )
    expected = fastsdr.fit(X, ticks, "save", dimension=2, slices=6)
    # Streamed slice boundaries approximate the exact quantiles.
    assert_close(moments.fit("save", dimension=2).directions, expected.directions, 0.02)


def test_batches_can_use_different_datetime_units():
    X, y = make_problem(3000)
    days = (18_000 + 3 * y).astype(int).astype("M8[D]")
    batches = [(X[:1500], days[:1500]), (X[1500:], days[1500:].astype("M8[s]"))]
    assert_same_fit(fastsdr.fit_batches(lambda: batches, "ols_phd"), fastsdr.fit(X, days, "ols_phd"))
    streamed_fit = Moments(6).update(*batches[0]).update(*batches[1]).fit("sir", dimension=1)
    assert_close(streamed_fit.directions, fastsdr.fit(X, days, "sir", dimension=1, slices=6).directions)


def test_class_count_can_exceed_batch_size():
    (X, _), labels = make_problem(6000), np.arange(6000) % 1500
    expected = fastsdr.fit(X, labels, "sir", dimension=1, slices="classes")
    assert_same_fit(accumulate_moments(X, labels, 100, "classes").fit("sir", dimension=1), expected)


@pytest.mark.parametrize("seed", range(8))
def test_histogram_bins_are_merged_into_default_slices_of_at_least_two_rows(seed):
    X, y = make_problem(3000, 3, seed)
    assert (
        accumulate_moments(X, np.where(X[:, 0] > 1, X[:, 0], 0), 600, 20).fit("save", dimension=1).slice_sizes.min()
        >= 2
    )
    assert len(Moments().update(X, (10 * y).astype(int)).fit("save", dimension=1).slice_sizes) == 5


@pytest.mark.parametrize("inspect", [lambda moments: moments.n, repr, pickle.dumps, lambda moments: moments.fit("sir")])
def test_inspecting_moments_does_not_change_later_fits(inspect):
    X, y = make_problem(1500)
    inspected, uninspected = fastsdr.Moments(), fastsdr.Moments()
    for rows in np.split(np.arange(1500), 15):
        inspect(inspected.update(X[rows], y[rows]))
        uninspected.update(X[rows], y[rows])
    assert inspected.n == 1500
    assert_same_fit(inspected.fit("save", dimension=2), uninspected.fit("save", dimension=2), 0)


def test_fit_uses_thread_count_of_moments(monkeypatch):
    moments = fastsdr.Moments(20, threads=1).update(*make_problem(9000, 150))
    monkeypatch.setattr(
        fastsdr._parallel.pool, "get_default_thread_count", lambda: pytest.fail("fit ignored threads=1")
    )
    assert moments.fit("save", dimension=1).dimension == 1
