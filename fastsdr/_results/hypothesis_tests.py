"""The results of the hypothesis tests."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._typing import FloatArray, IntArray
from . import summaries
from .base import Result

CROSS_VALIDATION_NULL = "cross-validation"  # The value of `null` in the tests of the automatic method.


@dataclass(frozen=True, eq=False, repr=False)
class DimensionTest(Result):
    """Tests of the hypotheses that the dimension is m, for m = 0, 1, and so on.

    Entry m of each array belongs to hypothesis m. In a result of `fit_many`, each array has one row per problem.

    Attributes
    ----------
    method : str
        The method whose directions were tested.
    null : str
        The name of the null distribution.
    statistic : ndarray
        The test statistics.
    p_value : ndarray
        The p-values.
    df : ndarray of int or None
        The degrees of freedom if the null distribution is a single chi-square, and otherwise None.
    approximate : bool
        True if the null distribution has too many weights to compute, and was approximated from three cumulants.
    """

    method: str
    null: str
    statistic: FloatArray
    p_value: FloatArray
    df: IntArray | None = None
    approximate: bool = False

    def _make_table(self) -> dict[str, Any]:
        """Return one row per hypothesis, and per problem if there are several."""
        *problem_indices, m = (indices.ravel() for indices in np.indices(self.statistic.shape))
        columns = {"statistic": self.statistic, "df": self.df, "p-value": self.p_value}
        labels = {"problem": problem_indices[0], "dimension": m} if problem_indices else {"dimension": m}
        return labels | {name: column.ravel() for name, column in columns.items() if column is not None}

    def __repr__(self) -> str:
        return summaries.format_dimension_test(self)


@dataclass(frozen=True, eq=False, repr=False)
class CoordinateTest(Result):
    """The test that y is independent of the predictors in `dropped`, given the other predictors.

    Attributes
    ----------
    method : str
        The method that defines the statistic.
    null : str
        The name of the null distribution.
    dropped : tuple of str or int
        The tested predictors: column names for a DataFrame, and column indices for an array.
    statistic : float
        The test statistic.
    p_value : float
        The p-value.
    approximate : bool
        True if the null distribution was approximated from three cumulants.
    """

    method: str
    null: str
    dropped: tuple[str | int, ...]
    statistic: float
    p_value: float
    approximate: bool = False

    @property
    def aliased(self) -> bool:
        """Whether the tested predictors are linear combinations of the others.

        Returns
        -------
        bool
            If True, the test is undefined, and `statistic` and `p_value` are NaN.
        """
        return bool(np.isnan(self.p_value))

    def _make_table(self) -> dict[str, Any]:
        """Return the test as a table of one row."""
        return {
            "dropped": [", ".join(map(str, self.dropped))],
            "statistic": [self.statistic],
            "p-value": [self.p_value],
        }

    def __repr__(self) -> str:
        title = f"Coordinate test for {self.method!r} ({self.null} null)"
        return summaries.format_predictor_tests(title, self._make_table())


@dataclass(frozen=True, eq=False, repr=False)
class DropOne(Result):
    """One test per predictor that y is independent of it, given the other predictors.

    Attributes
    ----------
    method : str
        The method that defines the statistic.
    null : str
        The name of the null distribution; "cross-validation" for the method "auto".
    predictors : tuple of str or int
        The predictors in the order of X: column names for a DataFrame, and column indices for an array.
    statistic : ndarray of shape (len(predictors),)
        The test statistics. For "auto", the decrease in the held-out score (see ``Fit.scores``) when the
        predictor is dropped; averaged over several responses. It can be slightly negative for an irrelevant
        predictor, and is about 0 for one that affects only the spread of y.
    p_value : ndarray of shape (len(predictors),)
        The p-values. For "auto", they come from score tests of the mean and the spread of y, not from `statistic`.
        For censored y, the tests are of the hazard, and the R^2 is that of `Fit.scores`.
    """

    method: str
    null: str
    predictors: tuple[str | int, ...]
    statistic: FloatArray
    p_value: FloatArray

    @property
    def aliased(self) -> NDArray[np.bool_]:
        """Mask of the predictors that are constant or linear combinations of the others.

        Returns
        -------
        ndarray of bool, of shape (len(predictors),)
            Where it is True, the test is undefined, and `statistic` and `p_value` are NaN.
        """
        return np.isnan(self.p_value)

    def _make_table(self) -> dict[str, Any]:
        """Return one row per predictor, by increasing p-value and then by decreasing statistic."""
        order = np.lexsort([-self.statistic, self.p_value])
        return {
            "dropped": [self.predictors[j] for j in order],
            "statistic": self.statistic[order],
            "p-value": self.p_value[order],
        }

    def __repr__(self) -> str:
        title = f"Drop-one tests for {self.method!r} ({self.null} null)"
        if self.null == CROSS_VALIDATION_NULL:
            title = "Decrease in the held-out score when each column is dropped"
        return summaries.format_predictor_tests(title, self._make_table())


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Result):
    """The result of backward selection of predictors.

    Attributes
    ----------
    method : str
        The method that defines the statistic.
    null : str
        The name of the null distribution.
    kept : tuple of str or int
        The selected predictors: column names for a DataFrame, and column indices for an array.
    dropped : tuple of str or int
        The removed predictors, in the order of removal. Aliased predictors are removed first.
    statistic : ndarray of shape (len(dropped),)
        The statistic of each predictor when it was removed; NaN for an aliased predictor.
    p_value : ndarray of shape (len(dropped),)
        The corresponding p-values; NaN for an aliased predictor.
    """

    method: str
    null: str
    kept: tuple[str | int, ...]
    dropped: tuple[str | int, ...]
    statistic: FloatArray
    p_value: FloatArray

    def _make_table(self) -> dict[str, Any]:
        """Return one row per removed predictor, in the order of removal."""
        return {"dropped": self.dropped, "statistic": self.statistic, "p-value": self.p_value}

    def __repr__(self) -> str:
        title = f"Backward selection for {self.method!r} ({self.null} null) keeps: {summaries.format_list(self.kept)}"
        return summaries.format_predictor_tests(title, self._make_table())
