"""Simulation designs: distributions of X, and models of y given the indices u = X @ true_directions."""

import numpy as np
from scipy.special import expit


def make_benchmark_data(n, p):
    """Return a reproducible normal X, and a y with one linear and one quadratic term."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    return X, X[:, 0] + X[:, p // 2] ** 2 + 0.5 * rng.normal(size=n)


def _draw_t8(rng, shape):
    """Return rows from a multivariate t distribution with 8 degrees of freedom and identity covariance."""
    return rng.normal(size=shape) * np.sqrt(6 / rng.chisquare(8, (shape[0], 1)))


# Columns have mean 0 and variance 1. They are independent, except that those of t8 are only uncorrelated.
STANDARDIZED_DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: (rng.random(shape) - 0.5) * 12**0.5,
    "t8": _draw_t8,
    "exponential": lambda rng, shape: rng.exponential(size=shape) - 1,
    "laplace": lambda rng, shape: rng.laplace(size=shape) / 2**0.5,
}

# Each model is (the columns summed in each index, y as a function of the indices u and standard normal noise e).
THESIS_MODELS = {
    "example 1": ([[0, 1, 2]], lambda u, e: u[0] + 0.01 * e),
    "example 2": ([[0], [1]], lambda u, e: u[0] / (1 + (u[1] + 2) ** 2) + 0.01 * e),
    "example 3": ([[0, 1], [2, 3]], lambda u, e: u[0] + u[1] ** 2 + 0.01 * e),
}
AXIS_ALIGNED_MODELS = {
    "linear": ([[0, 1, 2]], lambda u, e: u[0] + 0.1 * e),
    "ratio": ([[0], [1]], lambda u, e: u[0] / (1 + (u[1] + 2) ** 2) + 0.1 * e),
    "mixed": ([[0, 1], [2, 3]], lambda u, e: u[0] + u[1] ** 2 + 0.1 * e),
    "square": ([[0]], lambda u, e: u[0] ** 2 + 0.5 * e),
    "paraboloid": ([[0], [1]], lambda u, e: u[0] ** 2 + u[1] ** 2 + 0.3 * e),
    "product": ([[0], [1]], lambda u, e: u[0] * u[1] + 0.3 * e),
    "quadratic": ([[0], [1]], lambda u, e: u[0] * (u[0] + u[1] + 1) + 0.5 * e),
    "variance": ([[0]], lambda u, e: np.exp(u[0]) * e),
    "mean+variance": ([[0], [1]], lambda u, e: u[0] + 0.5 * np.exp(u[1]) * e),
}
NULL_MODEL = ([], lambda u, e: e)


def draw_problem(rng, model, distribution="normal", n=1000, p=10):
    """Return X, y and the true directions as columns, for a `model` of `THESIS_MODELS` or `AXIS_ALIGNED_MODELS`."""
    index_columns, link = model
    true_directions = np.array([np.isin(np.arange(p), columns) for columns in index_columns], float).reshape(-1, p).T
    X = STANDARDIZED_DISTRIBUTIONS[distribution](rng, (n, p))
    return X, link((X @ true_directions).T, rng.normal(size=n)), true_directions


def _correlate_columns(X):
    """Transform uncorrelated columns so that columns i and j have correlation 0.6**|i - j|."""
    indices = np.arange(X.shape[1])
    return X @ np.linalg.cholesky(0.6 ** abs(np.subtract.outer(indices, indices))).T


def _draw_partly_binary(rng, shape):
    """Return correlated normal columns, of which every second one is thresholded to 0 or 1."""
    X = _correlate_columns(rng.normal(size=shape))
    X[:, ::2] = X[:, ::2] > 0.5
    return X


CORRELATED_DISTRIBUTIONS = {
    "correlated": lambda rng, shape: _correlate_columns(rng.normal(size=shape)),
    "skewed": lambda rng, shape: _correlate_columns(rng.gamma(2, size=shape)),
    "partly binary": _draw_partly_binary,
}


def _draw_three_classes(u, e, rng):
    """Return labels from a multinomial logit model with two indices."""
    logits = 2 * np.r_[u, -u[:1] - u[1:]]
    return np.array(list("abc"))[(logits + rng.gumbel(size=(3, len(e)))).argmax(0)]


# Each model is (the dimension, y as a function of standardized indices u, standard normal noise e and a generator).
DENSE_MODELS = {
    "absolute value": (1, lambda u, e, rng: abs(u[0] - 0.5) + 0.2 * e),
    "two hinges": (2, lambda u, e, rng: np.maximum(u[0], 0) + np.maximum(u[1], 0) * np.sign(u[0]) + 0.2 * e),
    "sine": (1, lambda u, e, rng: np.sin(2 * u[0]) + 0.3 * e),
    "cosine+linear": (2, lambda u, e, rng: np.cos(2 * u[0]) + 0.7 * u[1] + 0.3 * e),
    "logistic": (1, lambda u, e, rng: rng.random(len(e)) < expit(2.5 * u[0])),
    "circular boundary": (2, lambda u, e, rng: u[0] ** 2 + u[1] ** 2 + 0.3 * e > 1.4),
    "three classes": (2, _draw_three_classes),
    "counts": (1, lambda u, e, rng: rng.poisson(np.exp(0.5 + 0.7 * np.minimum(u[0], 5)))),
    "three additive": (3, lambda u, e, rng: u[0] + 0.7 * u[1] ** 2 + np.tanh(2 * u[2]) * u[0] + 0.3 * e),
    "three products": (3, lambda u, e, rng: u[0] * u[1] + u[2] + 0.3 * e),
}
DENSE_MODEL_SHAPES = [(200, 5), (1000, 5), (1000, 10), (1000, 30), (5000, 30), (10_000, 100), (100_000, 20)]


def draw_correlated_problem(rng, model, distribution, n, p):
    """Return correlated X, y and dense random true directions, for a `model` of `DENSE_MODELS`.

    The indices are uncorrelated and have variance 1.
    """
    dimension, link = model
    X = CORRELATED_DISTRIBUTIONS[distribution](rng, (n, p))
    directions = rng.normal(size=(p, dimension)) / X.std(axis=0)[:, None]
    directions = directions @ np.linalg.inv(np.linalg.cholesky(np.atleast_2d(np.cov((X @ directions).T)))).T
    return X, link(((X - X.mean(axis=0)) @ directions).T, rng.normal(size=n), rng), directions
