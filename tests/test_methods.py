"""Test the estimators against the reference implementations, and test their invariances."""

import pickle
import tracemalloc
from dataclasses import FrozenInstanceError

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastsdr

from . import reference_implementations
from .helpers import (
    ALL_METHODS,
    NAMED_METHODS,
    SLICED_METHODS,
    assert_close,
    assert_same_fit,
    assert_same_up_to_sign,
    make_problem,
    make_slice_options,
)

SEEDS = st.integers(0, 2**32)
# The error of an eigenvector is the rounding error divided by the gap to the nearest eigenvalue.
DIRECTION_TOLERANCE = 1e-7
LAYOUTS = {
    "row-major": np.ascontiguousarray,
    "column-major": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, 0), 3, 1)[::2, ::3],
    "reversed": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
}


def assert_matches_reference(X, y, method, slices, weights=None):
    fit = fastsdr.fit(X, y, method, dimension=1, weights=weights, **make_slice_options(method, slices))
    cuts = reference_implementations.compute_quantile_cuts(y, slices, weights) if method in SLICED_METHODS else ()
    reference = reference_implementations.Problem(X, y, cuts, weights)
    if method != "ols_phd":
        assert_close(fit.eigenvalues, reference.spectrum(method)[0])
    assert_close(fit.directions, reference.compute_directions(method, 1), DIRECTION_TOLERANCE)
    assert_close(fit.transform(X), (X - reference.mean) @ fit.directions)


@given(
    SEEDS,
    st.integers(60, 1400),
    st.integers(1, 30),
    st.integers(2, 9),
    st.sampled_from(NAMED_METHODS),
    st.sampled_from(list(LAYOUTS)),
    st.booleans(),
)
def test_fit_matches_reference(seed, n, p, slices, method, layout, weighted):
    X, y = make_problem(n, min(p, 4 + n // 200) if method == "phd_quadratic" else p, seed)
    weights = np.random.default_rng(seed).uniform(0.5, 1.5, n) if weighted else None
    assert_matches_reference(LAYOUTS[layout](X), y, method, slices, weights)


@pytest.mark.parametrize(
    "p", [*range(1, 14), 15, 16, 17, 23, 24, 25, 32, 33, 47, 48, 49, 56, 57, 63, 64, 65, 73, 128, 129, 150, 257]
)
@pytest.mark.parametrize("method", ["sir", "save", "phd_residual"])
def test_fit_matches_reference_at_vector_and_panel_boundaries(p, method):
    assert_matches_reference(*make_problem(700 + p, p, p), method, 3)


@pytest.mark.parametrize("method", ["save", "doc", "directional"])
def test_truncated_eigendecomposition_matches_complete_one(method):
    X, y = make_problem(900, 130)
    truncated, complete = (fastsdr.fit(X, y, method, dimension=k) for k in (4, 130))
    assert_close(truncated.eigenvalues, complete.eigenvalues)
    assert_close(truncated.directions, complete.directions[:, :4], DIRECTION_TOLERANCE)


@pytest.mark.parametrize("n", [1, 7, 512, 1029])
@pytest.mark.parametrize("dimension", [1, 4, 5])
def test_transform_of_column_buffers_matches_row_major_array(n, dimension):
    X, y = make_problem(1029, 6)
    frame = pd.DataFrame(100 * X).astype({1: np.float32, 2: np.int16, 4: bool})
    fit = fastsdr.fit(frame, y, "save", dimension=dimension)
    table = pa.table(frame[:n].astype({4: np.uint8}).rename(columns=str))
    # Only the order of summation differs.
    assert_close(fit.transform(table), fit.transform(np.ascontiguousarray(frame[:n], float)), 1e-13)
    with pytest.raises(ValueError, match=f"row {n - 1}, column '5'"):
        fit.transform(table.set_column(5, "5", [np.r_[X[: n - 1, 5], np.inf]]))


@pytest.mark.parametrize("n", [127, 128, 129, 255, 256, 257, 1023, 1024, 1025, 2049, 70_001])
@pytest.mark.parametrize("method", ["sir", "directional", "phd_y"])
def test_fit_matches_reference_at_tile_and_block_boundaries(n, method):
    assert_matches_reference(*make_problem(n, 6, n), method, 4)


@pytest.mark.parametrize("slices", [31, 32, 33, 34, 300])
def test_fit_matches_reference_with_many_slices(slices):
    assert_matches_reference(*make_problem(3000, 3), "save", slices)


def test_cume_approximates_published_estimator_with_one_slice_per_row():
    X, y = make_problem(5000)
    reference = reference_implementations.Problem(X, y)
    sums = np.cumsum(reference.Z[np.argsort(y)], axis=0) / len(y)
    # The tolerance is the discretization error of the default slices.
    assert_close(
        fastsdr.fit(X, y, "cume", dimension=1).eigenvalues, np.linalg.eigvalsh(sums.T @ sums / 5000)[::-1], 1e-3
    )


def test_cume_uses_category_order():
    X, y = make_problem(1500)
    codes = np.digitize(y, [-0.5, 0.5, 1.2, 2.5])
    labels = pd.Series(pd.Categorical.from_codes(codes, ["lo", "mid", "hi", "vhi", "extreme"], ordered=True))
    expected = fastsdr.fit(X, codes, "cume")
    fits = [
        fastsdr.fit(X, labels, "cume"),
        fastsdr.fit_batches(lambda: [(X[:700], labels[:700]), (X[700:], labels[700:])], "cume"),
        fastsdr.fit_many(X, labels, "cume", dimension=1, groups=np.zeros(1500))[0],
        fastsdr.Moments().update(X, labels).fit("cume", dimension=1),
    ]
    for fit in fits:
        assert_close(fit.eigenvalues, expected.eigenvalues)
        assert (fit.classes[0], fit.slice_sizes.tolist()) == ("lo", np.bincount(codes).tolist())
    assert fits[0].test.statistic == pytest.approx(expected.test.statistic)
    with pytest.raises(ValueError, match="several responses have none"):
        fastsdr.fit(X, X[:, :2], "cume")


def test_phd_quadratic_recovers_exact_quadratic_with_skewed_and_binary_predictors():
    rng = np.random.default_rng(0)
    X = np.c_[rng.exponential(size=(400, 3)), rng.integers(2, size=(400, 2))]
    y = X[:, 2] + (X[:, 0] - X[:, 1]) ** 2
    # y has no noise, so only rounding error remains.
    assert fastsdr.subspace_distance(fastsdr.fit(X[:, :3], y, "phd_quadratic"), [1, -1, 0]) < 1e-9
    assert_close(
        fastsdr.fit(X, y, "phd_quadratic", dimension=1).eigenvalues,
        reference_implementations.Problem(X, y).spectrum("phd_quadratic")[0],
    )


@pytest.mark.parametrize(("n", "p", "max_rank"), [(100, 9, 8), (5000, 51, 50)])
def test_phd_quadratic_rejects_rank_above_limit(n, p, max_rank):
    X, y = make_problem(n, p)
    with pytest.raises(ValueError, match=f"rank {p}, but {n} rows allow at most {max_rank}.*phd_residual"):
        fastsdr.fit(X, y, "phd_quadratic", dimension=1)
    assert not fastsdr.fit_many(X, y[None], "phd_quadratic", dimension=1, on_error="mask").ok[0]


def test_ols_phd_returns_ols_direction_then_hessian_directions():
    X, y = make_problem()
    fit, reference = fastsdr.fit(X, y, "ols_phd", dimension=3), reference_implementations.Problem(X, y)
    assert_close(fit.directions, reference.compute_directions("ols_phd", 3))
    explained_variance = np.r_[
        reference.compute_ols_coefficients() @ reference.compute_ols_coefficients(),
        reference.spectrum("phd_residual")[0][:2] ** 2 / 2,
    ]
    assert_close(fit.importance, explained_variance / y.var())


@given(SEEDS, st.sampled_from(ALL_METHODS))
def test_fit_is_affine_equivariant(seed, method):
    (X, y), rng = make_problem(seed=seed), np.random.default_rng(seed)
    transformed_X = X @ (np.linalg.qr(rng.normal(size=(4, 4)))[0] * rng.uniform(0.1, 10, 4)) + rng.normal(size=4)
    reduced = [
        fastsdr.fit(predictors, y, method, dimension=2).transform(predictors) for predictors in (X, transformed_X)
    ]
    # The affine map has a condition number of up to 100, which amplifies rounding error.
    assert_same_up_to_sign(*reduced, 1e-6)


@given(SEEDS, st.sampled_from(ALL_METHODS), st.sampled_from([0, 1, 8]))
def test_fit_is_invariant_to_row_order(seed, method, decimals):
    X, y = make_problem(seed=seed)
    y, order = y.round(decimals), np.random.default_rng(seed).permutation(len(y))
    assert_same_fit(fastsdr.fit(X[order], y[order], method), fastsdr.fit(X, y, method), DIRECTION_TOLERANCE)


@given(
    SEEDS, st.sampled_from(["auto", *SLICED_METHODS]), st.sampled_from([np.exp, np.cbrt, np.arctan, lambda y: 1e9 + y])
)
def test_directions_are_invariant_to_increasing_transforms_of_y(seed, method, transform):
    X, y = make_problem(seed=seed)
    assert_close(fastsdr.fit(X, transform(y), method).directions, fastsdr.fit(X, y, method).directions)


@given(SEEDS, st.sampled_from(NAMED_METHODS), st.sampled_from([0, 8]))
def test_integer_weights_match_repeated_rows(seed, method, decimals):
    X, y = make_problem(seed=seed)
    y, counts = y.clip(-1, 4).round(decimals), np.random.default_rng(seed).integers(0, 4, len(y))
    weighted = fastsdr.fit(X, y, method, dimension=2, weights=counts, **make_slice_options(method, 5))
    repeated = fastsdr.fit(X.repeat(counts, 0), y.repeat(counts), method, dimension=2, **make_slice_options(method, 5))
    # The two fits sum in different orders, and small eigenvalue gaps amplify the rounding error.
    # Whether a trend is clear enough to set a sign depends on the effective sample size, which differs.
    signs = np.sign((weighted.directions * repeated.directions).sum(axis=0))
    assert_close(weighted.directions * signs, repeated.directions, 1e-8)
    assert weighted.n == np.count_nonzero(counts)


@given(SEEDS, st.integers(2, 8))
def test_save_matrix_equals_doc_matrix_plus_squared_sir_matrix(seed, slices):
    X, y = make_problem(seed=seed)
    cholesky_factor = np.linalg.cholesky(np.cov(X.T, bias=True)).T

    def reconstruct_candidate_matrix(method, k):
        fit = fastsdr.fit(X, y, method, dimension=k, slices=slices)
        return (cholesky_factor @ fit.directions * fit.eigenvalues[:k]) @ (cholesky_factor @ fit.directions).T

    V = reconstruct_candidate_matrix("sir", min(4, slices - 1))
    assert_close(reconstruct_candidate_matrix("save", 4), reconstruct_candidate_matrix("doc", 4) + V @ V)


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize(("n", "p"), [(150_000, 7), (9000, 70)])
def test_directions_are_bitwise_identical_for_any_thread_count(method, n, p):
    X, y = make_problem(n, min(p, 35) if method == "phd_quadratic" else p)
    serial, *parallel = (fastsdr.fit(X, y, method, dimension=2, threads=threads).directions for threads in (1, 2, 5))
    assert all(np.array_equal(serial, directions) for directions in parallel)


@pytest.mark.parametrize("method", ALL_METHODS)
def test_directions_follow_scale_convention(method):
    X, y = make_problem()
    X *= [1, 100, 0.01, 5]
    fit = fastsdr.fit(X, y, method, dimension=2)
    assert_close(fit.transform(X).var(axis=0), np.ones(2))
    assert_close(np.linalg.norm(fit.unit_directions, axis=0), np.ones(2))
    assert (fit.eigenvalues is None) == (method in ("auto", "ols_phd"))
    assert (fit.cut_points is None) == (fit.slice_sizes is None) == (method not in SLICED_METHODS)


@pytest.mark.parametrize("method", ALL_METHODS)
def test_results_are_immutable_and_picklable(method):
    X, y = make_problem(5000)
    original = fastsdr.fit(X, y, method)
    fit = pickle.loads(pickle.dumps(original, protocol=4))
    assert str(fit) == str(original)
    # A result that held a reference to X would exceed this size.
    assert len(pickle.dumps(fit)) < X.nbytes / 4
    with pytest.raises(FrozenInstanceError):
        fit.n = 0
    for array in (fit.directions, original.mean, original.importance):
        with pytest.raises(ValueError, match="read-only"):
            array[...] = 0


@pytest.mark.parametrize("dtype", ["f8", "f4", "i4", ">f8"])
def test_x_is_not_copied(dtype):
    X, y = make_problem(500_000, 40)
    X = np.asfortranarray(10 * X, dtype)
    # Load the kernels before tracing memory.
    fastsdr.fit(X[:500], y[:500], "save", dimension=2)
    tracemalloc.start()
    fastsdr.fit(X, y, "save", dimension=2, threads=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The bounds cover per-row work arrays and, for non-native byte order, the buffer of converted rows.
    assert peak_bytes < X.nbytes * (0.3 if dtype == ">f8" else 0.06)


def test_subspace_distance_is_sine_of_largest_principal_angle():
    axes, angle = np.eye(3), 1e-10
    # The subspaces are equal, so only rounding error remains.
    assert fastsdr.subspace_distance(axes[:, :2], axes[:, :2] @ [[1, 2], [3, 4]]) < 1e-15
    assert fastsdr.subspace_distance(axes[0], [1, angle, 0]) == pytest.approx(angle)
    assert fastsdr.subspace_distance(axes[0], axes[:, :2]) == fastsdr.subspace_distance(axes[0], axes[1]) == 1
    assert fastsdr.subspace_distance(axes[:, :0], axes[:, :0]) == 0
    X, _ = make_problem(p=3)
    assert fastsdr.subspace_distance(axes[0], axes[1], X) == pytest.approx(np.sqrt(1 - np.corrcoef(X.T)[0, 1] ** 2))
    with pytest.raises(ValueError, match="3 rows, but b has 2"):
        fastsdr.subspace_distance(axes[0], [1, 0])


@pytest.mark.parametrize("seed", range(6))
def test_truncated_eigendecomposition_handles_repeated_eigenvalues(seed):
    X, y = np.random.default_rng(seed).normal(size=(2000, 64)), np.arange(2000) % 2
    X[y == 0] = 0
    assert_close(
        fastsdr.fit(X, y, "save", dimension=1).eigenvalues, fastsdr.fit(X, y, "save", dimension=64).eigenvalues
    )
