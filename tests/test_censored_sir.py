"""SIR for censored times: a naive reference, invariances, the level of its tests, and the entry points."""

import io
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, sparse, stats

import fastsdr
import fastsdr.dask
from asv_bench.studies.censored_sir import make_survival_data
from fastsdr._moments import risk_sets

from .helpers import assert_close, assert_same_fit, assert_same_up_to_sign

X, TIMES, EVENTS, TRUE_DIRECTIONS = make_survival_data("crossing hazards", np.random.default_rng(0))
RECORDS = np.rec.fromarrays([EVENTS, TIMES], names="event,time")


def fit_sir(X=X, times=TIMES, events=EVENTS, **options):
    return fastsdr.fit(X, times, "sir", events=events, **options)


def compute_reference(X, times, events, weights, cut_points):
    """Return the eigenvalues, the eigenvectors, and the sandwich p-value of dimension 0, one event at a time."""
    n, p = X.shape
    h = len(cut_points) + 1
    weights = weights * weights.sum() / (weights @ weights)
    d, g, C, row_scores = np.zeros(h), np.zeros((h, p)), np.zeros((h, p, p)), np.zeros((n, h, p))
    for i in np.flatnonzero(events):
        s = np.sum(cut_points < times[i])
        risk_weights = weights * (times >= times[i]) / weights[times >= times[i]].sum()
        deviations = X - risk_weights @ X
        d[s] += weights[i]
        g[s] += weights[i] * deviations[i]
        C[s] += weights[i] * (deviations.T * risk_weights) @ deviations
        row_scores[i, s] += weights[i] * deviations[i]
        row_scores[:, s] -= weights[i] * risk_weights[:, None] * deviations
    pooled = C.sum(axis=0) / d.sum()
    inverses = []
    for s in range(h):
        values, vectors = linalg.eigh((C[s] + 2 * p * pooled) / (d[s] + 2 * p), pooled)
        inverses.append(vectors / np.maximum(values, 0.1) @ vectors.T)
    b = np.matvec(inverses, g / d[:, None])
    values, vectors = linalg.eigh(pooled @ (b.T * d / d.sum()) @ b @ pooled, pooled)

    row_terms = (np.matvec(inverses, row_scores) / np.sqrt(d)[:, None] @ np.linalg.cholesky(pooled)).reshape(n, -1)
    null_weights = np.linalg.eigvalsh(row_terms.T @ row_terms)
    draws = np.random.default_rng(0).chisquare(1, (20_000, h * p)) @ null_weights
    return values[::-1], vectors[:, ::-1], np.mean(draws > d.sum() * values.sum())


@st.composite
def draw_problems(draw):
    """Draw X, times that may be tied or zero, events, and weights."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    n, p = draw(st.integers(40, 120)), draw(st.integers(1, 4))
    X = rng.normal(size=(n, p))
    times = rng.exponential(np.exp(draw(st.sampled_from([0, 1])) * X[:, 0]))
    times = np.floor(4 * times) if draw(st.booleans()) else times
    events = rng.random(n) < draw(st.sampled_from([0.3, 0.8]))
    events[:4] = True, True, True, False
    return X, times, events, rng.uniform(0.2, 2, n) if draw(st.booleans()) else np.ones(n)


@given(draw_problems(), st.sampled_from([None, 2, 5]))
def test_fit_matches_reference(problem, slices):
    X, times, events, weights = problem
    fit = fit_sir(X, times, events, weights=weights, slices=slices, dimension=1)
    values, vectors, p_value = compute_reference(X, times, events, weights, fit.cut_points)
    assert_close(fit.eigenvalues, values, 1e-8)
    assert fastsdr.subspace_distance(fit, vectors[:, :1]) < 1e-6
    if np.ptp(weights):
        test = fastsdr.dimension_test(X, times, "sir", events=events, weights=weights, slices=slices)
        assert test.p_value[0] == pytest.approx(p_value, abs=0.015)


@given(draw_problems())
@settings(max_examples=25)
def test_fit_is_invariant_to_row_order_affine_x_and_monotone_times(problem):
    X, times, events, weights = problem
    rng = np.random.default_rng(0)
    order = rng.permutation(len(X))
    new_X = X @ (np.eye(X.shape[1]) + 0.2 * rng.normal(size=(X.shape[1],) * 2)) + 1000
    arguments = (X, times, events, weights), (new_X[order], np.log1p(times[order]) - 5, events[order], weights[order])
    fits = [fit_sir(X, times, events, weights=weights, dimension=1) for X, times, events, weights in arguments]
    assert_same_up_to_sign(fits[1].transform(new_X), fits[0].transform(X), 1e-6)
    tests = [fastsdr.dimension_test(X, y, "sir", events=events, weights=weights) for X, y, events, weights in arguments]
    assert_close(tests[1].p_value, tests[0].p_value, 1e-6)


@given(draw_problems())
@settings(max_examples=25)
def test_frequency_weights_equal_expanded_table(problem):
    X, times, events, _ = problem
    counts = np.r_[1, 1, 1, 1, np.random.default_rng(0).integers(4, size=len(X) - 4)]
    rows = np.repeat(np.arange(len(X)), counts)
    actual = fit_sir(X, times, events, frequency_weights=counts)
    expected = fit_sir(X[rows], times[rows], events[rows], frequency_weights=np.ones(len(rows)))
    assert_same_fit(actual, expected, 1e-7)
    assert_close(actual.test.p_value, expected.test.p_value, 1e-7)
    assert actual.event_count == counts @ events


def test_two_groups_in_one_slice_give_log_rank_statistic():
    n = np.flatnonzero(EVENTS)[19]  # Fewer than 20 events give one slice.
    group, times, events = X[:n, 0] > 0, TIMES[:n], EVENTS[:n]
    samples = [stats.CensoredData.right_censored(times[mask], ~events[mask]) for mask in (group, ~group)]
    test = fastsdr.dimension_test(group[:, None], times, "sir", events=events, null="normal")
    assert_close(test.p_value, [stats.logrank(*samples).pvalue], 1e-7)


def test_fit_finds_both_directions_of_crossing_hazards():
    fit = fit_sir()
    assert fit.dimension == 2
    assert fastsdr.subspace_distance(fit, TRUE_DIRECTIONS) < 0.4
    assert_close(np.cov(fit.transform(X).T, bias=True), np.eye(2))
    assert fit.slice_sizes.sum() == 500
    assert "Events: 317; censored: 183 (36.6%)" in str(fit)


def test_reduced_predictor_increases_with_time():
    X, times, events, directions = make_survival_data("proportional hazards", np.random.default_rng(0))
    for sign in (1, -1):
        assert (sign * fit_sir(sign * X, times, events).directions.T @ directions).item() < 0


@pytest.mark.parametrize("model", ["null", "proportional hazards", "crossing hazards"])
def test_censoring_direction_is_not_counted_in_large_sample(model):
    X, times, events, directions = make_survival_data(model, np.random.default_rng(0), 200_000)
    assert fit_sir(X, times, events).dimension == directions.shape[1]


@pytest.mark.parametrize("variant", ["plain", "weighted", "tied", "skewed"])
def test_general_test_holds_level_on_noise(variant):
    p_values = []
    for rng in map(np.random.default_rng, range(120)):
        X, times, events, _ = make_survival_data("null", rng, 400, period=1.0 if variant == "tied" else None)
        weights = rng.exponential(size=400) if variant == "weighted" else None
        p_values.append(
            fit_sir(np.exp(X) if variant == "skewed" else X, times, events, weights=weights).test.p_value[0]
        )
    assert np.mean(np.less(p_values, 0.05)) < 0.1
    assert 0.35 < np.mean(np.less(p_values, 0.5)) < 0.7


def test_binned_times_approximate_exact_times(monkeypatch):
    X, times, events, _ = make_survival_data("crossing hazards", np.random.default_rng(0), 20_000)
    binned = fit_sir(X, times, events)
    monkeypatch.setattr(risk_sets, "BIN_COUNT", 20_000)
    assert 0 < fastsdr.subspace_distance(binned, fit_sir(X, times, events)) < 2e-3


def test_heavy_censoring_is_fitted():
    X, times, events, directions = make_survival_data(
        "proportional hazards", np.random.default_rng(0), 4000, censoring_offset=-4.3
    )
    fit = fit_sir(X, times, events)
    assert fit.event_count < 0.06 * fit.n
    assert fit.dimension == 1
    assert fastsdr.subspace_distance(fit, directions) < 0.3


def test_few_events_give_one_slice_by_default():
    n = np.flatnonzero(EVENTS)[19]
    options = {"events": EVENTS[:n], "dimension": 1}
    fit = fit_sir(X[:n, :2], TIMES[:n], **options)
    assert len(fit.cut_points) == 0
    assert len(fit_sir(X[:n, :2], TIMES[:n], **options, slices=2).cut_points) == 1


def test_single_event_time_gives_one_slice():
    events = X[:, 0] + np.random.default_rng(1).normal(size=500) > 1
    result = fastsdr.bootstrap(X, np.where(events, 1, 2), "sir", events=events, resamples=5, rng=0)
    assert (result.fit.dimension, len(result.fit.slice_sizes)) == (1, 1)
    assert (result.loadings[:, 0, 0] < -0.5).all()


def test_column_that_is_constant_in_risk_sets_is_omitted():
    is_early = np.arange(500) < 5
    times, events = np.where(is_early, -1.0, TIMES), EVENTS & ~is_early
    fit = fit_sir(np.c_[X, is_early], times, events, dimension=2)
    expected = fit_sir(X[5:], times[5:], events[5:], dimension=2)
    assert fastsdr.subspace_distance(fit.directions[:8], expected) < 1e-6
    assert fastsdr.drop_one(np.c_[X, is_early], times, "sir", events=events).p_value[0] < 1e-6
    with pytest.raises(ValueError, match="constant over the rows that are at risk"):
        fit_sir(is_early[:, None], times, events)


def test_duplicate_rows_count_once():
    rows = np.tile(np.arange(500), 3)
    assert_close(fit_sir(X[rows], TIMES[rows], EVENTS[rows]).test.p_value, fit_sir().test.p_value, 1e-6)


def test_zero_weights_remove_rows():
    weights = np.arange(500) % 3 > 0
    assert_same_fit(fit_sir(weights=weights), fit_sir(X[weights], TIMES[weights], EVENTS[weights]))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_column_of_huge_rare_values_is_rescaled(is_streamed):
    indicator = np.isin(np.arange(500), [3, 11, 17, 101, 203, 407]) + 0.0
    extreme_X = np.c_[X, 1e200 * indicator]
    fit = fastsdr.fit_batches(lambda: [(extreme_X, RECORDS)], "sir") if is_streamed else fit_sir(extreme_X)
    assert_close(fit.transform(extreme_X), fit_sir(np.c_[X, indicator]).transform(np.c_[X, indicator]))


def test_missing_value_in_x_is_rejected():
    with pytest.raises(ValueError, match="row 7, column 0"):
        fit_sir(np.where(np.arange(500)[:, None] == 7, np.nan, X))


def test_sparse_x_equals_dense_x():
    dense = X * (abs(X) > 1)
    assert_same_fit(fit_sir(sparse.csr_array(dense)), fit_sir(dense))


def test_factors_missing_values_and_splines_are_fitted():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"curved": X[:, 0], "noise": X[:, 7], "arm": rng.choice(list("abc"), 500)})
    event_times = rng.exponential(np.exp(1 - frame["curved"] ** 2 - (frame["arm"] == "b")))
    frame.loc[::10, "noise"] = np.nan
    options = {"events": event_times < 2, "missing": "impute", "splines": True}
    fit = fastsdr.fit(frame, np.minimum(event_times, 2), "sir", **options)
    assert stats.spearmanr(fit.transform(frame)[:, 0], frame["curved"] ** 2 + (frame["arm"] == "b")).statistic < -0.8
    p_values = fastsdr.drop_one(frame, np.minimum(event_times, 2), "sir", **options).p_value
    assert (p_values < 0.01).tolist() == [True, False, True]


def test_shrinkage_fits_more_columns_than_rows():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=80)
    wide = latent[:, None] * (np.arange(100) < 20) + rng.normal(size=(80, 100))
    event_times = rng.exponential(np.exp(2 * latent))
    fit = fit_sir(wide, np.minimum(event_times, 3), event_times < 3, shrinkage="auto")
    assert fit.dimension == 1
    assert np.corrcoef(fit.transform(wide)[:, 0], latent)[0, 1] > 0.85
    with pytest.raises(ValueError, match="shrinkage"):
        fit_sir(wide, np.minimum(event_times, 3), event_times < 3)


def test_small_shrinkage_is_near_no_shrinkage():
    assert 0 < fastsdr.subspace_distance(fit_sir(dimension=2, shrinkage=1e-4), fit_sir()) < 1e-3


@pytest.mark.parametrize("null", ["general", "normal"])
def test_coordinate_tests_find_columns_of_event_time(null):
    X, times, events, _ = make_survival_data("crossing hazards", np.random.default_rng(0), 3000)
    options = {"events": events, "null": null}
    result = fastsdr.drop_one(X, times, "sir", **options)
    assert np.flatnonzero(result.p_value < 0.01).tolist() == [0, 1, 2, 5]
    assert fastsdr.coordinate_test(X, times, "sir", drop=[3, 4], **options).p_value > 0.01
    selection = fastsdr.backward_select(X, times, "sir", **options)
    assert selection.kept == (0, 1, 2, 5)
    remaining = sorted({*range(8)} - {selection.dropped[0]})
    assert selection.p_value[1] == pytest.approx(
        fastsdr.drop_one(X[:, remaining], times, "sir", **options).p_value.max()
    )


def test_bootstrap_resamples_clusters_together():
    rows = np.repeat(np.arange(500), 4)
    jittered = X[rows] + 1e-3 * np.random.default_rng(0).normal(size=(2000, 8))
    options = {"dimension": 2, "resamples": 60, "rng": 0}
    expected = fastsdr.bootstrap(X, RECORDS, "sir", **options).loadings.std(axis=0).mean()
    actual = fastsdr.bootstrap(jittered, RECORDS[rows], "sir", clusters=rows, **options).loadings.std(axis=0).mean()
    assert actual == pytest.approx(expected, rel=0.15)
    assert 0.04 < expected < 0.15


def test_checkpoint_and_pickle_keep_event_count():
    fit, buffer = fit_sir(), io.BytesIO()
    fit.save(buffer)
    for restored in fastsdr.load(io.BytesIO(buffer.getvalue())), pickle.loads(pickle.dumps(fit)):
        assert (restored.event_count, str(restored)) == (EVENTS.sum(), str(fit))


def test_result_does_not_depend_on_thread_count():
    X, times, events, _ = make_survival_data("crossing hazards", np.random.default_rng(0), 100_000)
    fits = [fit_sir(X, times, events, weights=1 + events, threads=threads) for threads in (1, 3)]
    assert np.array_equal(fits[0].directions, fits[1].directions)
    assert np.array_equal(fits[0].test.p_value, fits[1].test.p_value)


@pytest.mark.parametrize("has_weights", [False, True])
@pytest.mark.parametrize("times", [TIMES, (TIMES * 1e3).astype("m8[s]")], ids=["floats", "durations"])
def test_batches_equal_fit(times, has_weights):
    weights = np.linspace(1, 30, 500) if has_weights else None
    batch_rows = np.split(np.argsort(EVENTS), [0, 50, 300, 301])  # One batch is empty, and one has no event.

    def iterate_batches():
        for rows in batch_rows:
            yield X[rows], times[rows], weights[rows] if has_weights else None, None, EVENTS[rows]

    actual, expected = fastsdr.fit_batches(iterate_batches, "sir"), fit_sir(times=times, weights=weights)
    assert_same_fit(actual, expected)
    assert_close(actual.test.p_value, expected.test.p_value)
    assert actual.event_count == expected.event_count


def test_dask_equals_fit():
    dask_X, times, events, records = (da.from_array(np.asarray(values), 200) for values in (X, TIMES, EVENTS, RECORDS))
    assert_same_fit(fastsdr.dask.fit(dask_X, times, "sir", events=events), fit_sir())
    assert_same_fit(fastsdr.dask.fit(dask_X, records, "sir"), fit_sir())


def test_bootstrap_rejects_too_few_events():
    rng = np.random.default_rng(0)
    X, times = rng.normal(size=(300, 4)), rng.exponential(size=300)
    with pytest.raises(ValueError, match="at least 20 events, not 10"):
        fastsdr.bootstrap(X, times, "sir", events=np.arange(300) < 10, dimension=1)
