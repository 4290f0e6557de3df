"""Define the distribution of mean + R A U, where U is uniform on a sphere, A A' = scatter and R >= 0 is independent."""

from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

from .._argument_types import SeedLike
from .._data import check_count
from .._typing import FloatArray, IntArray

# Eigenvalues of the standardized scatter matrix up to this fraction of the largest are treated as zero.
RANK_TOLERANCE = 1e-12


class _FrozenDistribution(Protocol):
    """The methods of a frozen `scipy.stats` distribution that `Elliptical` calls."""

    def support(self) -> tuple[float, float]:
        """Return the lower and upper bounds of the support."""

    def rvs(self, size: int, random_state: np.random.Generator) -> FloatArray:
        """Draw `size` random values."""

    def logpdf(self, x: FloatArray) -> FloatArray:
        """Return the log density at `x`."""

    def mean(self) -> float:
        """Return the mean."""

    def moment(self, order: int) -> float:
        """Return the non-central moment of the given `order`."""


class Shape(NamedTuple):
    """The location and scatter of a distribution derived from an `Elliptical`.

    The derived distribution is elliptical, but in general has a different radial distribution.

    Attributes
    ----------
    location : ndarray of shape (q,)
        Center of the distribution.
    scatter : ndarray of shape (q, q)
        Scatter matrix.
    """

    location: FloatArray
    scatter: FloatArray


def _validate_finite(values: ArrayLike, name: str, shape: tuple[int | None, ...]) -> FloatArray:
    """Return the argument `name` as a finite float64 array of the given `shape`, in which None matches any size."""
    array = np.array(values, np.float64, ndmin=len(shape))
    has_shape = array.ndim == len(shape) and all(expected in (None, size) for expected, size in zip(shape, array.shape))
    if not (has_shape and np.isfinite(array).all()):
        expected_shape = str(shape).replace("None", "any")
        raise ValueError(f"{name} must be finite and of shape {expected_shape}, but has shape {array.shape}")
    return array


def _factor_scatter(scatter: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return a matrix A of full column rank with A A' = `scatter`, and a left inverse of A.

    The matrix is standardized first, so that the rank does not depend on the units of the variables.
    """
    sd = np.sqrt(abs(scatter.diagonal()))
    sd = np.where(sd > 0, sd, 1.0)[:, None]
    standardized = scatter / sd / sd.T
    eigenvalues, eigenvectors = np.linalg.eigh(standardized)
    if not np.allclose(standardized, standardized.T) or eigenvalues[0] < -1e-8 * eigenvalues[-1]:
        raise ValueError("scatter must be symmetric and positive semidefinite")
    is_positive = eigenvalues > RANK_TOLERANCE * eigenvalues[-1]
    basis = eigenvectors[:, is_positive]
    singular_values = np.sqrt(eigenvalues[is_positive])
    return sd * basis * singular_values, (basis / singular_values / sd).T


class Elliptical:
    """An elliptical distribution: that of ``mean + R A U``.

    U is uniform on the unit sphere in k dimensions, ``A A' = scatter``, and the radius R >= 0 is independent of U.

    Parameters
    ----------
    mean : array-like of shape (p,)
        Center of the distribution.
    scatter : array-like of shape (p, p)
        Symmetric positive semidefinite matrix of rank k >= 1.
    radial : {"normal", "t", "ball"} or frozen scipy.stats distribution, default "normal"
        "normal" for the multivariate normal distribution, "t" for the multivariate t, "ball" for the uniform
        distribution in the ellipsoid, or the distribution of R itself, with support in [0, inf).
    df : float, optional
        Degrees of freedom. Required for ``radial="t"``, and not allowed otherwise.

    Attributes
    ----------
    mean : ndarray of shape (p,)
        Center of the distribution.
    scatter : ndarray of shape (p, p)
        Scatter matrix.
    rank : int
        Rank k of `scatter`.
    radial : str or frozen scipy.stats distribution
        The `radial` argument.
    df : float or None
        The `df` argument.

    Examples
    --------
    >>> from fastsdr.elliptical import Elliptical
    >>> distribution = Elliptical([0, 0], [[2, 1], [1, 2]], "t", df=4)
    >>> distribution.covariance
    array([[4., 2.],
           [2., 4.]])
    >>> distribution.sample(100, rng=0).shape
    (100, 2)
    >>> distribution.conditional([1], [2.0]).location
    array([1.])
    """

    def __init__(
        self,
        mean: ArrayLike,
        scatter: ArrayLike,
        radial: Literal["normal", "t", "ball"] | _FrozenDistribution = "normal",
        *,
        df: float | None = None,
    ) -> None:
        self.mean = _validate_finite(mean, "mean", (None,))
        self.scatter = _validate_finite(scatter, "scatter", (len(self.mean),) * 2)
        self._factor, self._factor_inverse = _factor_scatter(self.scatter)
        self.rank = self._factor.shape[1]
        self.radial = radial
        self.df = df
        if self.rank == 0:
            raise ValueError("scatter must not be zero")
        if (radial == "t") != (df is not None) or not (df is None or 0 < df < np.inf):
            raise ValueError(f"radial='t' needs a positive, finite df, and any other radial needs df=None; df is {df}")
        if radial not in ("normal", "t", "ball") and not (hasattr(radial, "rvs") and radial.support()[0] >= 0):
            raise ValueError(
                f"radial must be 'normal', 't', 'ball' or a frozen scipy.stats distribution on [0, inf), not {radial!r}"
            )
        named_distributions = {
            "normal": stats.chi(self.rank),
            "t": stats.f(self.rank, df or 1),
            "ball": stats.powerlaw(self.rank),
        }
        # The distribution of R or, for "t", of R^2 / k.
        self._radial_distribution: _FrozenDistribution = (
            named_distributions[radial] if isinstance(radial, str) else radial
        )

    def __getstate__(self) -> dict[str, Any]:
        """Return the constructor's arguments, so that a pickle does not depend on private attributes."""
        return {"mean": self.mean, "scatter": self.scatter, "radial": self.radial, "df": self.df}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Initialize the distribution from the constructor's arguments in `state`, and ignore any other entry."""
        Elliptical.__init__(self, state["mean"], state["scatter"], state["radial"], df=state["df"])

    def sample(self, n: int, rng: SeedLike = None) -> FloatArray:
        """Draw independent random vectors.

        Parameters
        ----------
        n : int
            Number of vectors.
        rng : int or numpy.random.Generator, optional
            Seed or generator.

        Returns
        -------
        ndarray of shape (n, p)
            One vector per row.
        """
        check_count(n, "n", 0)
        generator = np.random.default_rng(rng)
        radii = self._radial_distribution.rvs(size=n, random_state=generator)
        radii = np.sqrt(self.rank * radii) if self.radial == "t" else radii
        normal = generator.standard_normal((n, self.rank))
        return self.mean + (normal * (radii / np.linalg.norm(normal, axis=1))[:, None]) @ self._factor.T

    def logpdf(self, x: ArrayLike) -> FloatArray:
        """Compute the log density at each row of `x`.

        Parameters
        ----------
        x : array-like of shape (n, p) or (p,)
            Points at which the density is evaluated.

        Returns
        -------
        ndarray of shape (n,)
            Log densities. If `scatter` is singular, the density is defined on the k-dimensional support, and its
            logarithm is -inf elsewhere.
        """
        k = self.rank
        centered = _validate_finite(x, "x", (None, len(self.mean))) - self.mean
        spherical = centered @ self._factor_inverse.T
        radii = np.linalg.norm(spherical, axis=1)
        if self.radial == "t":
            log_density = np.atleast_1d(stats.multivariate_t(np.zeros(k), df=self.df).logpdf(spherical))
        else:  # Divide the radial density by the area of the sphere of that radius.
            radii = np.maximum(radii, 1e-100)  # At the center, use the limit as the radius tends to 0.
            log_unit_sphere_area = np.log(2) + k / 2 * np.log(np.pi) - special.gammaln(k / 2)
            log_density = self._radial_distribution.logpdf(radii) - log_unit_sphere_area - (k - 1) * np.log(radii)
        tolerance = 1e-5 * np.outer(1 + radii, np.sqrt(self.scatter.diagonal()))
        is_in_support = (abs(centered - spherical @ self._factor.T) <= tolerance).all(axis=1)
        log_determinant = np.log(abs(np.linalg.qr(self._factor).R.diagonal())).sum()
        return np.where(is_in_support, log_density - log_determinant, -np.inf)

    def pdf(self, x: ArrayLike) -> FloatArray:
        """Compute the density at each row of `x`.

        Parameters
        ----------
        x : array-like of shape (n, p) or (p,)
            Points at which the density is evaluated.

        Returns
        -------
        ndarray of shape (n,)
            The exponential of `logpdf`.
        """
        return np.exp(self.logpdf(x))

    @property
    def covariance(self) -> FloatArray:
        """Covariance matrix.

        Returns
        -------
        ndarray of shape (p, p)
            ``E[R**2] / k * scatter``.

        Raises
        ------
        ValueError
            If R has no finite second moment.
        """
        distribution = self._radial_distribution
        multiplier = distribution.mean() if self.radial == "t" else distribution.moment(2) / self.rank
        if not np.isfinite(multiplier):
            raise ValueError("the radial distribution has no finite second moment, so there is no covariance")
        return multiplier * self.scatter

    def linear(self, matrix: ArrayLike, offset: ArrayLike | None = None) -> Shape:
        """Compute the location and scatter of ``matrix @ x + offset``.

        Parameters
        ----------
        matrix : array-like of shape (q, p)
            Linear map.
        offset : array-like of shape (q,), optional
            Translation. The default is zero.

        Returns
        -------
        Shape
            Location and scatter of the transformed vector.
        """
        matrix = _validate_finite(matrix, "matrix", (None, len(self.mean)))
        offset = 0.0 if offset is None else _validate_finite(offset, "offset", (len(matrix),))
        return Shape(matrix @ self.mean + offset, matrix @ self.scatter @ matrix.T)

    def _validate_columns(self, columns: ArrayLike) -> IntArray:
        """Return `columns` as non-negative indices. Raise ValueError unless they are distinct and in range."""
        p = len(self.mean)
        indices = np.atleast_1d(columns)
        is_in_range = indices.dtype.kind in "iu" and ((-p <= indices) & (indices < p)).all()
        if not is_in_range or len(set(indices % p)) < len(indices):
            raise ValueError(f"columns must be distinct indices below {p}, not {columns!r}")
        return indices % p

    def marginal(self, columns: ArrayLike) -> Shape:
        """Compute the location and scatter of the marginal distribution of `columns`.

        Parameters
        ----------
        columns : int or array-like of int
            Distinct indices of the variables to keep.

        Returns
        -------
        Shape
            Location and scatter of those variables, in the order of `columns`.
        """
        return self.linear(np.eye(len(self.mean))[self._validate_columns(columns)])

    def conditional(self, columns: ArrayLike, values: ArrayLike) -> Shape:
        """Compute the location and scatter of the other variables, given that `columns` equal `values`.

        Parameters
        ----------
        columns : int or array-like of int
            Distinct indices of the variables to condition on.
        values : float or array-like
            Value of each variable in `columns`.

        Returns
        -------
        Shape
            Location and scatter of the remaining variables, in their original order.
        """
        observed = self._validate_columns(columns)
        remaining = np.delete(np.arange(len(self.mean)), observed)
        _, whitening_matrix = _factor_scatter(self.scatter[np.ix_(observed, observed)])
        cross_scatter = self.scatter[np.ix_(remaining, observed)] @ whitening_matrix.T
        deviation = _validate_finite(values, "values", (len(observed),)) - self.mean[observed]
        location = self.mean[remaining] + cross_scatter @ (whitening_matrix @ deviation)
        return Shape(location, self.scatter[np.ix_(remaining, remaining)] - cross_scatter @ cross_scatter.T)
