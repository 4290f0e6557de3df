"""The automatic method on wide X: sparse storage, the scaling of rare columns, and truncation to a Krylov subspace."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csc_array, csr_array, random_array
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import fastsdr
from fastsdr._auto import columns, cross_validation, krylov, pipeline, sparse_columns
from fastsdr._auto.elastic_net_path import ElasticNetProblem, SparseElasticNetProblem
from fastsdr._auto.preprocessing import preprocess_sample
from fastsdr._auto.sparse_columns import SparseColumns, standardize_sparse, take_sparse_rows
from fastsdr._auto.stepwise_selection import select_columns
from fastsdr._data import validate_dataset


@pytest.fixture
def small_basis(monkeypatch):
    """Truncate from 129 rows and columns, so that the exact decomposition is quick enough to be the reference."""
    for module in (columns, cross_validation, krylov):
        monkeypatch.setattr(module, "MIN_BASIS_SIZE", 32)


def make_documents(n, p, seed=0):
    """Return the counts of 40 Zipf-distributed words per row, and a class that changes the frequency of each word."""
    rng = np.random.default_rng(seed)
    y = rng.random(n) < 0.5
    frequencies = np.exp(np.outer([-0.25, 0.25], rng.normal(size=p))) / np.arange(20, p + 20)
    words = np.where(y[:, None], *(rng.choice(p, (n, 40), p=each / each.sum()) for each in frequencies))
    return csr_array((np.ones(words.size), (np.arange(n).repeat(40), words.ravel())), (n, p)), y


def make_sparse_columns(rng, n=60, p=300):
    weights = rng.dirichlet(np.full(n, 5))
    return standardize_sparse(random_array((n, p), density=0.08, format="csc", rng=rng), weights)[0], weights


def compute_r2(y, predicted):
    return 1 - np.mean((y - predicted) ** 2) / y.var()


def test_sparse_columns_match_the_dense_matrix():
    rng = np.random.default_rng(0)
    X, _ = make_sparse_columns(rng)
    dense = X.stored.toarray() - X.offsets
    left, right = rng.normal(size=(3, 60)), rng.normal(size=(300, 2))
    for actual, expected in [
        (left @ X, left @ dense),
        (left[0] @ X, left[0] @ dense),
        (X @ right, dense @ right),
        (X * X, dense * dense),
        (X * right[:, 0], dense * right[:, 0]),
        (X[np.array([5, 2])], dense[[5, 2]]),
        (X[:, 7], dense[:, 7]),
        (X[:, np.array([9, 3])], dense[:, [9, 3]]),
        (X.any(axis=0), dense.any(axis=0)),
        (X.compute_gram(left[0] ** 2), dense.T * left[0] ** 2 @ dense),
        (X.compute_row_gram(), dense @ dense.T),
        (X.multiply_by_row_gram(left), left @ dense @ dense.T),
    ]:
        assert_allclose(np.asarray(actual), expected, atol=1e-9)


def test_sparse_preprocessing_matches_dense_preprocessing():
    rng = np.random.default_rng(1)
    X = random_array((80, 400), density=0.04, rng=rng).toarray()
    X[:, 0] = 1e9 + rng.normal(size=80).round(2)
    X[:, 1] = 0.1
    X[:, 2] *= 1e150
    X[:, 3] *= -1e-150
    X[:30, 4] = 1 + rng.random(30)
    X[:, 5] = rng.normal(size=80)
    X[3, 4], X[9, 5] = 1e6, -999
    X, y = np.r_[X, X[20:25]], rng.normal(size=80)[np.r_[:80, 20:25]]
    data = validate_dataset(X, y, weights=np.r_[0, 1 + rng.random(84)])
    actual, expected = preprocess_sample(take_sparse_rows(data)), preprocess_sample(data.expand_rows())
    assert isinstance(actual.X, SparseColumns)
    assert (actual.excluded_count, actual.duplicate_count) == (2, 5)
    assert_array_equal(actual.outlier_counts, expected.outlier_counts)
    assert_array_equal(actual.y[0].values, expected.y[0].values)
    assert_allclose(np.asarray(actual.X), expected.X, atol=1e-9)
    assert_allclose([actual.mean, actual.sd], [expected.mean, expected.sd], rtol=1e-9)


@pytest.mark.parametrize("target_count", [1, 3])
def test_sparse_elastic_net_matches_the_dense_solver(target_count):
    rng = np.random.default_rng(2)
    X, weights = make_sparse_columns(rng)
    X, weights = X[np.arange(50)], weights[:50]
    targets = X[:, np.arange(4)] @ rng.normal(size=(4, target_count)) + rng.normal(size=(50, target_count))
    actual = SparseElasticNetProblem(X, targets, weights)
    expected = ElasticNetProblem(np.asarray(X), np.arange(300), targets, weights)
    assert actual.max_penalty == pytest.approx(expected.max_penalty)
    for penalty in expected.max_penalty * np.array([0.7, 0.3]):
        summaries = []
        for problem in (actual, expected):
            problem.solve(penalty, tolerance=1e-10)
            coefficients = problem.to_column_coefficients(problem.state.coefficients)
            summaries.append(np.r_[coefficients.ravel(), problem.compute_loss(), problem.estimate_df(penalty)])
        assert_allclose(*summaries, atol=1e-4)


def test_stepwise_selection_of_sparse_columns_matches_dense_columns():
    rng = np.random.default_rng(3)
    X, weights = make_sparse_columns(rng, 300, 1300)
    targets = (X[:, 4] - X[:, 900] + X[:, 17] + 0.3 * rng.normal(size=300))[:, None]
    for matrix in (X, np.asarray(X)):
        assert_array_equal(select_columns(matrix, np.arange(300), targets, weights, [], 1, 40), [4, 17, 900])


def test_wide_text_is_level_with_ridge_regression_without_a_dense_copy(small_basis):
    X, y = make_documents(2400, 30_000)
    fastsdr.fit(X[:400], y[:400], threads=1)  # compiles the kernels
    tracemalloc.start()
    fit = fastsdr.fit(X[:400], y[:400], threads=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.3 * 8 * 400 * 30_000
    ridge_auc = roc_auc_score(y[400:], Ridge(100).fit(X[:400], y[:400]).predict(X[400:]))
    assert roc_auc_score(y[400:], fit.predict_proba(X[400:])[:, 1]) > ridge_auc - 0.01


def test_wide_sparse_fit_depends_on_neither_container_nor_units_nor_origin(small_basis):
    X, y = make_documents(200, 1500)
    y = y + X @ np.random.default_rng(0).normal(size=1500) / 20
    expected = fastsdr.fit(X, y, dimension=1, select=False)
    assert_array_equal(fastsdr.fit(X.toarray(), y, dimension=1, select=False).directions, expected.directions)
    transformed = (X.toarray() + 3) * np.geomspace(1e-6, 1e6, 1500)
    fit = fastsdr.fit(transformed, y, dimension=1, select=False)
    assert_allclose(fit.transform(transformed), expected.transform(X), atol=0.02)


@pytest.mark.parametrize("n, sample_size", [(1400, 2**14), (4000, 2000)])
def test_factor_with_many_levels_matches_dense_storage(monkeypatch, n, sample_size):
    monkeypatch.setattr(pipeline, "SAMPLE_SIZE", sample_size)
    rng = np.random.default_rng(8)
    codes = np.arange(n) % 280
    X = pd.DataFrame({"level": pd.Categorical(codes), "x": rng.normal(size=n)}).sample(frac=1, random_state=0)
    y = rng.normal(size=280)[codes[X.index]] + X.x.to_numpy() + 0.5 * rng.normal(size=n)
    X.iloc[0, 1] = np.nan
    samples = []
    monkeypatch.setattr(
        pipeline, "preprocess_sample", lambda *args: samples.append(preprocess_sample(*args)) or samples[-1]
    )
    fit = fastsdr.fit(X, y, missing="impute")
    monkeypatch.setattr(sparse_columns, "MAX_DENSITY", 0.0)
    expected = fastsdr.fit(X, y, missing="impute")
    assert [type(sample.X) for sample in samples] == [SparseColumns, np.ndarray]
    assert (fit.rank, fit.dimension) == (expected.rank, expected.dimension)
    assert compute_r2(expected.predict(X), fit.predict(X)) > 0.99
    assert np.corrcoef(fit.marginal_effects, expected.marginal_effects)[0, 1] > 0.99


def test_inference_accepts_wide_sparse_columns():
    X = random_array((80, 330), density=0.09, format="csr", rng=0)
    y = X[:, [0]].toarray()[:, 0] + 0.02 * np.random.default_rng(0).normal(size=80)
    assert fastsdr.drop_one(X, y).p_value.argmin() == 0
    assert fastsdr.bootstrap(X, y, resamples=20, rng=0).fit.dimension == 1


def test_nonfinite_value_in_wide_sparse_columns_is_located():
    X = csc_array(([1.0, np.inf], ([0, 7], [3, 90])), (20, 300))
    with pytest.raises(ValueError, match=r"row 7.*90"):
        fastsdr.fit(X, np.arange(20.0))


@pytest.mark.parametrize("n, p, noise_sd", [(400, 400, 0.5), (400, 220, 0.01), (300, 900, 0.1)])
def test_truncation_matches_the_full_decomposition(small_basis, monkeypatch, n, p, noise_sd):
    rng = np.random.default_rng(4)
    X = rng.normal(size=(n + 1000, p)) + rng.normal(size=(n + 1000, 10)) @ rng.normal(size=(10, p)) / 4
    X[1] = X[0]
    y = X @ rng.normal(size=p) / p**0.5 + noise_sd * rng.normal(size=len(X))
    weights = 1 + rng.random(n)
    fit = fastsdr.fit(X[:n], y[:n], weights=weights, select=False)
    for module in (columns, pipeline):
        monkeypatch.setattr(module, "is_large_and_wide", lambda n, p: False)
    expected = fastsdr.fit(X[:n], y[:n], weights=weights, select=False)
    assert fit.rank == expected.rank == min(n - 2, p)
    assert not np.array_equal(fit.directions, expected.directions)
    assert compute_r2(y[n:], fit.predict(X[n:])) > compute_r2(y[n:], expected.predict(X[n:])) - 0.02


def test_truncation_supports_a_low_rank_and_a_requested_dimension(small_basis):
    rng = np.random.default_rng(5)
    factors = rng.normal(size=(200, 60))
    X = factors @ rng.normal(size=(60, 200))
    fit = fastsdr.fit(X, factors[:, 0] + 0.1 * rng.normal(size=200), dimension=40, select=False)
    assert (fit.rank, fit.dimension) == (60, 40)
    assert compute_r2(factors[:, 0], fit.predict(X)) > 0.9


def test_truncation_finds_no_direction_in_noise(small_basis):
    rng = np.random.default_rng(6)
    assert fastsdr.fit(rng.normal(size=(300, 300)), rng.poisson(3, 300)).dimension == 0


def test_marginal_effects_of_many_weak_columns_match_finite_differences():
    rng = np.random.default_rng(7)
    X = rng.normal(size=(250, 1)) + rng.normal(size=(250, 300)) * rng.uniform(0.5, 2, 300)
    fit = fastsdr.fit(X, X.mean(axis=1) + 0.1 * rng.normal(size=250), select=False)
    steps = 0.05 * np.diag(fit.sd)[:20]
    expected = [(fit.predict(X + step) - fit.predict(X - step)).mean() / 0.1 for step in steps]
    assert_allclose(fit.marginal_effects[:20], expected, rtol=0.02)
