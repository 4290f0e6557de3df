"""A checkpoint of `Moments` corrects for duplicates without holding the values of the sampled rows."""

import pickle

import numpy as np
import pytest

import fastsdr
from fastsdr._streaming.row_sampling import KEY, PREDICTOR_HASH, RESPONSE, ROW_HASH, TIE_BREAK_MASK

from .helpers import copy_through_checkpoint

CUTS = [-0.8, -0.2, 0.3, 0.9]


def get_effective_sizes(moments):
    source = moments._make_source(moments._take_snapshot()).deduplicate()
    return source and (source.state.moments.weights / source.state.moments.weight_norms) ** 2


def draw_noise(n, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, 4)), rng.normal(size=n)


@pytest.mark.parametrize("n", [500, 20_000])
@pytest.mark.parametrize("copy", [copy_through_checkpoint, lambda moments: pickle.loads(pickle.dumps(moments))])
def test_stored_samples_have_no_response_or_hash_of_a_single_value(n, copy):
    X, y = draw_noise(n)
    moments = fastsdr.Moments(CUTS).update(X, y)
    original, stored = (item._take_snapshot().duplicate_counts for item in (moments, copy(moments)))
    for sample, stored_sample in zip(original[1:], stored[1:]):
        assert np.isin(sample.values[:, RESPONSE], y).all()
        assert not np.isin(stored_sample.values[:, RESPONSE], y).any()
        assert not np.isin(stored_sample.hashes[:, PREDICTOR_HASH], sample.hashes[:, PREDICTOR_HASH]).any()
        assert np.isin(stored_sample.hashes[:, KEY] | TIE_BREAK_MASK, sample.hashes[:, KEY] | TIE_BREAK_MASK).sum() <= 1
        assert set(stored_sample.hashes[:, ROW_HASH]) == set(sample.hashes[:, ROW_HASH])
    assert np.isin(stored.by_value.column_codes[:, 0], original.by_value.column_codes[:, 0]).mean() < 0.05


def test_stored_codes_of_discrete_columns_are_detached_from_the_rows():
    X, y = draw_noise(800)
    X[:, 0] = X[:, 1] = X[:, 0] > 0
    moments = copy_through_checkpoint(fastsdr.Moments(CUTS).update(X, y))
    codes = moments._take_snapshot().duplicate_counts.by_value.column_codes
    assert np.mean(codes[:, 0] == codes[:, 1]) == pytest.approx(0.5, abs=0.08)


@pytest.mark.parametrize("n", [400, 20_000])
@pytest.mark.parametrize("response_type", ["numbers", "few fractions", "labels", "dates"])
@pytest.mark.parametrize("has_cuts", [False, True])
def test_a_checkpoint_preserves_the_correction(n, response_type, has_cuts):
    X, values = draw_noise(n)
    days = np.datetime64("2020-01-01") + (1000 * np.r_[CUTS, values]).astype("m8[D]")
    y, cuts = {
        "numbers": (values, CUTS),
        "few fractions": (values.round() + 1 / 3, CUTS[1::2]),
        "labels": (np.where(values > 0, "a", "b"), "classes"),
        "dates": (days[4:], days[:4]),
    }[response_type]
    moments = fastsdr.Moments(cuts if has_cuts else None).update(X, y).update(X[::3], y[::3])
    np.testing.assert_allclose(get_effective_sizes(copy_through_checkpoint(moments)), get_effective_sizes(moments))


def test_duplicates_are_counted_across_checkpoints_while_the_sample_shrinks():
    X, y = draw_noise(60_000)
    moments = fastsdr.Moments(CUTS)
    for rows in 2 * np.split(np.arange(60_000), 6):
        moments = copy_through_checkpoint(moments.update(X[rows], y[rows]))
    assert get_effective_sizes(moments).sum() == pytest.approx(60_000, rel=0.08)


@pytest.mark.parametrize("p", [4, 12])
def test_discrete_rows_of_merged_checkpoints_are_not_duplicates(p):
    rng, total = np.random.default_rng(0), fastsdr.Moments([0.5])
    for _ in range(20):
        part = fastsdr.Moments([0.5]).update(rng.integers(2, size=(500, p)), rng.integers(2, size=500))
        total = total.merge(copy_through_checkpoint(part))
    assert get_effective_sizes(total) is None
