"""`fit_batches` concatenates small batches and screens y for duplicates, without changing its results or errors."""

import numpy as np
import pytest

import fastsdr


def make_batches(count=30, size=40):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(count * size, 5))
    y = X[:, 0] + rng.normal(size=len(X))
    return X, y, list(zip(np.split(X.copy(), count), np.split(y.copy(), count)))


def test_a_source_may_overwrite_its_arrays():
    X, y, batches = make_batches()

    def generate_batches():
        X_buffer, y_buffer = np.empty((40, 5)), np.empty(40)
        for X_buffer[:], y_buffer[:] in batches:
            yield X_buffer, y_buffer

    fit = fastsdr.fit_batches(generate_batches, "sir", dimension=2)
    np.testing.assert_allclose(fit.directions, fastsdr.fit(X, y, "sir", dimension=2).directions, atol=1e-10)


def test_an_error_names_the_batch_and_its_row():
    *_, batches = make_batches()
    batches[17][1][3] = np.nan
    with pytest.raises(ValueError, match=r"^batch 17: .*row 3\b"):
        fastsdr.fit_batches(lambda: batches, "sir", dimension=1)


def test_length_mismatches_that_cancel_are_rejected():
    X, y, _ = make_batches()
    with pytest.raises(ValueError, match=r"^batch 0: "):
        fastsdr.fit_batches(lambda: [(X[:50], y[:51]), (X[50:], y[51:])], "sir", dimension=1)


@pytest.mark.parametrize(("slices", "ties"), [([-1, 0, 1], "none"), (None, "none"), (None, "in one batch")])
def test_duplicates_across_batches_without_ties_are_merged(slices, ties):
    X, y, _ = make_batches(1, 400)
    if ties == "in one batch":
        y[:200] = y[:200].round(1)
    # Alternating dtypes keep the batches from being concatenated.
    X = X.astype(np.float32).astype(float)
    batches = [(X[:200], y[:200]), (X[200:].astype(np.float32), y[200:])] * 2
    fit = fastsdr.fit_batches(lambda: batches, "sir", slices=slices)
    expected = fastsdr.fit(np.r_[X, X], np.r_[y, y], "sir", slices=slices)
    np.testing.assert_allclose(fit.test.p_value, expected.test.p_value, rtol=1e-6)
