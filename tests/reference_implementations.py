"""Direct, unoptimized implementations of the published formulas, which import nothing from fastsdr."""

import numpy as np
from scipy.linalg import block_diag, null_space


def compute_quantile_cuts(y, slices, weights=None):
    """Return the cut points of equally weighted slices. No value of `y` may exceed 1 / `slices` of the weight."""
    weights = np.ones(len(y)) if weights is None else weights
    order = np.argsort(y)
    cdf = np.cumsum(weights[order]) / weights.sum()
    # 1e-11 absorbs the rounding error of the cumulative sum.
    cuts = np.unique([y[order][np.argmax(cdf >= s / slices - 1e-11)] for s in range(1, slices)])
    return cuts[cuts < y[weights > 0].max()]


def choose_signs(directions, X, response, weights=None):
    """Return the conventional sign of each of `directions`. `response` increases with y; None if y has no order."""
    w = np.full(len(X), 1 / len(X)) if weights is None else weights / weights.sum()
    X = X - w @ X
    loadings = directions * np.sqrt(w @ X**2)[:, None]
    pivots = np.argmax(abs(loadings) >= (1 - 1e-8) * abs(loadings).max(axis=0), axis=0)
    signs = np.sign(loadings[pivots, np.arange(len(pivots))])
    if response is None:
        return signs
    reduced, response = X @ directions, response - w @ response
    z_scores = (w * response) @ reduced / np.sqrt((w @ reduced**2) * (w @ response**2) * (w @ w))
    return np.where(abs(z_scores) > 3, np.sign(z_scores), signs)


class Problem:
    """Whitened data and its slice moments. Whitening uses QR, which does not square the condition number.

    `w` holds the normalized weights, `W` the whitening matrix and `Z` the whitened rows. `f`, `m` and `C` hold the
    proportion, mean and covariance of each slice of `Z`.
    """

    def __init__(self, X, y, cuts=(), weights=None):
        X = np.asarray(X, float)
        self.y, (self.n, self.p) = np.asarray(y), X.shape
        self.w = np.full(self.n, 1 / self.n) if weights is None else weights / weights.sum()
        self.mean, self.effective_n = self.w @ X, 1 / (self.w @ self.w)
        self.W = np.linalg.inv(np.linalg.qr((X - self.mean) * np.sqrt(self.w)[:, None], "r"))
        self.Z, self.slice_indices = (X - self.mean) @ self.W, np.searchsorted(cuts, y)
        self.slice_masks = [self.slice_indices == s for s in range(len(cuts) + 1)]
        self.f = np.array([self.w[mask].sum() for mask in self.slice_masks])
        self.m = np.array([self.w[mask] @ self.Z[mask] / f for mask, f in zip(self.slice_masks, self.f)])
        self.centered = self.Z - self.m[self.slice_indices]
        self.C = np.array(
            [self.compute_second_moment(self.centered * mask[:, None]) / f for mask, f in zip(self.slice_masks, self.f)]
        )

    def compute_second_moment(self, A):
        """Return the sum of w a a' over the rows a of `A`."""
        return A.T @ (A * self.w[:, None])

    def compute_sandwich(self, A):
        """Return `effective_n` times the sum of w**2 a a' over the rows a of `A`."""
        return self.compute_second_moment(A * np.sqrt(self.w)[:, None]) * self.effective_n

    def compute_ols_coefficients(self):
        """Return the least-squares coefficients of y on `Z`."""
        return self.w @ (self.Z * (self.y - self.w @ self.y)[:, None])

    def compute_residuals(self, method):
        """Return centered y for "phd_y", and the least-squares residuals otherwise."""
        return self.y - self.w @ self.y - (0 if method == "phd_y" else self.Z @ self.compute_ols_coefficients())

    def compute_candidate_matrix(self, method):
        """Return the matrix whose eigenvectors are the whitened directions of `method`."""
        if method == "phd_quadratic":
            products, root_weights = compute_centered_products(self.Z), np.sqrt(self.w)
            products = products - self.Z @ (self.Z.T @ (products * self.w[:, None]))
            # rcond discards the null space, which exists because each cross product appears twice.
            coefficients = np.linalg.lstsq(products * root_weights[:, None], self.y * root_weights, rcond=1e-8)[0]
            return coefficients.reshape(self.p, self.p)
        if method == "cume":
            sums = [self.w[self.slice_indices <= s] @ self.Z[self.slice_indices <= s] for s in range(len(self.f))]
            return sum(f * np.outer(c, c) for f, c in zip(self.f, sums))
        if "phd" in method:
            return self.Z.T @ (self.Z * (self.w * self.compute_residuals(method))[:, None])
        identity, V = np.eye(self.p), self.m.T @ (self.m * self.f[:, None])
        if method == "sir":
            return V
        if method == "directional":
            differences = [C + np.outer(m, m) - identity for C, m in zip(self.C, self.m)]
            return 2 * sum(f * D @ D for f, D in zip(self.f, differences)) + 2 * V @ V + 2 * np.trace(V) * V
        center = identity if method == "save" else np.tensordot(self.f, self.C, 1)
        return sum(f * (center - C) @ (center - C) for f, C in zip(self.f, self.C))

    def spectrum(self, method):
        """Return the eigenvalues and eigenvectors of the candidate matrix, by decreasing magnitude."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.compute_candidate_matrix(method))
        order = np.argsort(-abs(eigenvalues))
        return eigenvalues[order], eigenvectors[:, order]

    def compute_directions(self, method, dimension):
        """Return the first `dimension` directions in the units of X, with the signs for a numeric y."""
        vectors = self.spectrum(method)[1]
        if method == "ols_phd":
            coefficients = self.compute_ols_coefficients()
            vectors = np.c_[coefficients / np.linalg.norm(coefficients), vectors]
        directions = self.W @ vectors[:, :dimension]
        response = self.y if "phd" in method else (np.cumsum(self.f) - self.f / 2)[self.slice_indices]
        return directions * choose_signs(directions, self.Z @ np.linalg.inv(self.W), response, self.w)

    def compute_save_test(self, T, n=None):
        """Return SAVE's statistic in the orthonormal basis `T`, and the chi-square weights of its null distribution."""
        h, identity = len(self.f), np.eye(T.shape[1])
        squared_norm = sum(f * ((identity - T.T @ C @ T) ** 2).sum() for f, C in zip(self.f, self.C))
        statistic = (n or self.effective_n) / 2 * squared_norm
        Q = np.eye(h) - np.sqrt(np.outer(self.f, self.f))
        inflation = np.array([(self.w[mask] ** 2).sum() for mask in self.slice_masks]) * self.effective_n / self.f
        covariance = self.compute_sandwich(compute_centered_products(self.Z @ T))
        return statistic, np.linalg.eigvalsh(np.kron(Q @ np.diag(inflation) @ Q, covariance / 2))

    def compute_general_test(self, method, m):
        """Return the statistic for dimension `m`, and the uncorrected weights of its null's chi-squares of 1 df."""
        eigenvalues, eigenvectors = self.spectrum(method)
        T, n, h = eigenvectors[:, m:], self.effective_n, len(self.f)
        if method == "sir":
            V0 = np.linalg.svd(self.m.T * np.sqrt(self.f))[2][m:].T
            G = np.kron((np.eye(h) - np.sqrt(np.outer(self.f, self.f))) @ V0, np.eye(self.p - m))
            blocks = [
                self.compute_sandwich(self.centered @ T * mask[:, None]) / f
                for mask, f in zip(self.slice_masks, self.f)
            ]
            return n * eigenvalues[m:].sum(), np.linalg.eigvalsh(G.T @ block_diag(*blocks) @ G)
        if method == "save":
            return self.compute_save_test(T)
        if method == "doc":
            within_slices = Problem(self.centered, self.slice_indices, np.arange(h - 1), self.w)
            return within_slices.compute_save_test(within_slices.spectrum("save")[1][:, m:], n=n * (1 - h / self.n))
        e, products = self.compute_residuals(method), compute_centered_products(self.Z @ T)
        if method != "phd_y":
            products = products - self.Z @ (self.Z.T @ (products * self.w[:, None]))
        mean, twice_variance = self.w @ (products * e[:, None]), 2 * (self.w @ e**2) * n / (n - 1)
        covariance = self.compute_sandwich(products * e[:, None]) - np.outer(mean, mean) * (np.ptp(self.w) == 0)
        return n * (eigenvalues[m:] ** 2).sum() / twice_variance, np.linalg.eigvalsh(covariance) / twice_variance

    def compute_coordinate_test(self, method, drop):
        """Return the statistic for dropping the columns in `drop`, and the chi-square weights of its null."""
        T = null_space(np.delete(np.linalg.inv(self.W).T, drop, axis=0))
        if method == "save":
            return self.compute_save_test(T)
        u = (np.array(self.slice_masks).T - self.f - self.f * (self.Z @ self.m.T)) / np.sqrt(self.f)
        features = np.array([np.kron(a, b) for a, b in zip(u, self.Z @ T)])
        statistic = self.effective_n * np.trace(T.T @ self.compute_candidate_matrix("sir") @ T)
        return statistic, np.linalg.eigvalsh(self.compute_sandwich(features))

    def compute_trend_statistic(self, d):
        """Return the statistic for the hypothesis that the OLS direction is in the span of `d` pHd directions."""
        eigenvalues, eigenvectors = self.spectrum("phd_residual")
        L, T, b = eigenvectors[:, :d], eigenvectors[:, d:], self.compute_ols_coefficients()
        e = self.compute_residuals("phd_residual") + self.Z @ T @ T.T @ b
        factors = (e * (1 - self.Z @ L @ (L.T @ b / eigenvalues[:d])) + self.Z @ L @ L.T @ b)[:, None]
        variances, axes = np.linalg.eigh(self.compute_sandwich(self.Z @ T * factors))
        min_variance = self.compute_sandwich(factors).item()
        return self.effective_n * ((b @ T @ axes) ** 2 / np.maximum(variances, min_variance)).sum()


def compute_inverse_sqrt(matrix):
    """Return the symmetric inverse square root of `matrix`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors / np.sqrt(eigenvalues) @ eigenvectors.T


def fit_partial(X, slice_indices, given, method):
    """Return the eigenvalues, the directions and the statistic for each dimension, of partial SIR or SAVE.

    `slice_indices` holds the slice of each row within its level of `given`.
    """
    level_masks = [given == level for level in np.unique(given)]
    centered = X - sum(np.outer(mask, X[mask].mean(axis=0)) for mask in level_masks)
    sd = centered.std(axis=0)
    scaled, identity, blocks = centered / sd, np.eye(X.shape[1]), []
    pooled_whitening = compute_inverse_sqrt(scaled.T @ scaled / len(X))
    for mask in level_masks:
        level_whitening = compute_inverse_sqrt(np.cov(scaled[mask].T, bias=True))
        for index in np.unique(slice_indices[mask]):
            z = scaled[mask & (slice_indices == index)] @ (pooled_whitening if method == "sir" else level_whitening)
            factor = z.mean(axis=0)[None] if method == "sir" else identity - np.cov(z.T, bias=True)
            blocks.append(np.sqrt(len(z) / len(X)) * factor)
    eigenvalues, eigenvectors = np.linalg.eigh(sum(block.T @ block for block in blocks))
    eigenvalues, eigenvectors = eigenvalues[::-1], eigenvectors[:, ::-1]
    statistics = [
        len(X) * eigenvalues[m:].sum()
        if method == "sir"
        else len(X) / 2 * sum(((eigenvectors[:, m:].T @ block @ eigenvectors[:, m:]) ** 2).sum() for block in blocks)
        for m in range(len(eigenvalues))
    ]
    return eigenvalues, pooled_whitening @ eigenvectors / sd[:, None], np.array(statistics)


def compute_centered_products(V):
    """Return kron(v, v) - vec(I) for each row v of `V`.

    Their covariance has the same nonzero eigenvalues as that of the distinct products in the published tests.
    """
    return np.array([np.kron(v, v) for v in V]) - np.eye(V.shape[1]).ravel()
