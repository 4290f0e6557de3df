"""scikit-learn estimators that wrap `fastsdr.fit` and `fastsdr.Moments`."""

import warnings
from inspect import Parameter, signature
from typing import Any, ClassVar, Literal, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._data import (
    CLASS_SLICES,
    Dataset,
    MissingPolicy,
    Options,
    Response,
    SliceSpec,
    Table,
    TooFewRowsError,
    read_table,
    split_survival_records,
    validate_dataset,
    validate_options,
)
from ._data.arrays import check_not_lazy, to_array_with_missing
from ._data.events import has_records
from ._data.frames import is_frame
from ._data.input_types import DenseInput, PredictorInput
from ._data.options import check_boolean, check_choice
from ._estimators import NAMED_METHODS, get_method
from ._estimators.in_memory import estimate_in_memory
from ._moments.slice_statistics import SliceStatistics
from ._optional import import_optional
from ._prediction.concordance import compute_concordance
from ._results import Fit
from ._results.incomplete_rows import insert_missing_rows
from ._results.serialization import unwrap_pickle_state, wrap_pickle_state
from ._results.state import State
from ._results.variables import VariableSummary
from ._streaming.moments import Moments
from ._typing import FloatArray

import_optional("sklearn", "sklearn")

from sklearn.base import (  # noqa: E402
    BaseEstimator,
    ClassifierMixin,
    ClassNamePrefixFeaturesOutMixin,
    RegressorMixin,
    TransformerMixin,
)
from sklearn.exceptions import DataConversionWarning, NotFittedError  # noqa: E402
from sklearn.utils import Tags  # noqa: E402
from sklearn.utils.metadata_routing import MetadataRequest  # noqa: E402
from sklearn.utils.metaestimators import available_if  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, validate_data  # noqa: E402

__all__ = ["DOC", "PHD", "SAVE", "SIR", "AutoSDR", "DirectionalRegression", "SDRClassifier", "SDRRegressor"]

type _Shrinkage = float | Literal["auto"] | None

# The key under which a pickle stores each private attribute. The keys are part of the checkpoint format.
_STORED_KEYS = {
    "_moments": "private.moments",
    "_pending_error": "private.pending_error",
    "_has_sample_weight": "private.has_sample_weight",
    "_selected_fit": "private.selected_fit",
    "_is_target_1d": "private.is_target_1d",
}
_ATTRIBUTE_NAMES = {key: name for name, key in _STORED_KEYS.items()}


def _drop_index(values: Any) -> Any:
    """Return a pandas `values` as an array, and anything else unchanged: scikit-learn pairs rows by position."""
    return values.to_numpy() if hasattr(values, "iloc") else values


def _count_axes(y: DenseInput) -> int:
    """Return the number of axes of the valid response `y`."""
    return 2 if is_frame(y) else to_array_with_missing(y, "y").ndim


def _to_numeric_response(y: Response) -> Response:
    """Return `y` as a numeric response, or raise ValueError if its values are labels that are not numbers."""
    if not y.is_categorical:
        return y
    values = y.to_original()
    if values.dtype.kind not in "fiub":
        raise ValueError(
            f"SDRRegressor requires a numeric y, but y holds labels such as {str(values[0])!r}; convert them to"
            " numbers, or use SDRClassifier"
        )
    return Response(values.astype(np.float64), is_missing=y.is_missing)


class _BaseReduction(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Base class that implements the transformer interface and pickling for every method."""

    _method: ClassVar[str]
    n_components: int | None
    shrinkage: _Shrinkage
    alpha: float
    missing: MissingPolicy
    splines: bool
    threads: int | None

    def _read_array(self, X: PredictorInput) -> Table:
        """Read `X`, which is not a frame, as `fastsdr.fit` does, but raise the errors that scikit-learn specifies."""
        try:
            return read_table(X, allow_masked=self.missing != "raise")
        except (TypeError, ValueError) as error:
            array = check_array(X, accept_sparse=True, dtype=None, ensure_all_finite=False, estimator=self)
            if array.dtype == object and isinstance(error, TypeError):
                try:
                    array.astype(np.float64)
                except (TypeError, ValueError) as conversion_error:
                    raise TypeError(f"{error} ({conversion_error})") from None
            raise

    def _validate_features(self, X: PredictorInput, reset: bool, min_row_count: int = 1) -> Table:
        """Read `X` as a table, which has no index, as scikit-learn pairs rows by position.

        If `reset` is True, record the number and names of the features; otherwise compare `X` with them.
        """
        check_not_lazy(X)
        if is_frame(X):
            validate_data(self, X, reset=reset, skip_check_array=True)
            return read_table(X, self.fit_._schema if not reset and hasattr(self, "fit_") else None)
        table = self._read_array(X)
        placeholder = np.broadcast_to(0.0, (table.n, table.p))  # scikit-learn checks only the shape.
        validate_data(self, placeholder, reset=reset, ensure_all_finite=False, ensure_min_samples=min_row_count)
        return table

    def _prepare_responses(self, data: Dataset, y: DenseInput) -> Dataset:
        """Return `data` with the responses that this estimator fits. `y` is the argument that they were read from."""
        return data

    def _check_target(self, y: DenseInput | None) -> None:
        """Raise ValueError if `y` is None."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")

    def _get_options(self) -> Options:
        """Return the validated options that the parameters of the estimator specify."""
        return validate_options(
            dimension=self.n_components,
            slices=getattr(self, "slices", None),
            shrinkage=self.shrinkage,
            alpha=self.alpha,
            threads=self.threads,
            select=getattr(self, "select", None),
        )

    def _get_method_name(self) -> str:
        """Return the name of the method to fit."""
        return self._method

    def _set_fitted_attributes(self, selected_fit: Fit, transform_fit: Fit) -> Self:
        """Set the fitted attributes from `selected_fit` and `transform_fit`, which differ only at dimension 0."""
        self.fit_ = transform_fit
        self.dimension_ = selected_fit.dimension
        self.test_ = selected_fit.test
        self.components_ = transform_fit.directions.T
        self.mean_ = transform_fit.mean
        self.eigenvalues_ = transform_fit.eigenvalues
        self.n_components_ = self._n_features_out = transform_fit.dimension
        return self

    def _fit(
        self,
        X: PredictorInput,
        y: DenseInput,
        sample_weight: DenseInput | None,
        frequency_weights: DenseInput | None,
        clusters: DenseInput | None = None,
        events: DenseInput | None = None,
    ) -> tuple[SliceStatistics | None, Dataset]:
        """Fit the method and set the fitted attributes. Return its slice statistics, if any, and the data."""
        self._check_target(y)
        options = self._get_options()
        y, events = split_survival_records(y, _drop_index(events))
        method = get_method(self._get_method_name(), options, events=events)
        X = self._validate_features(X, reset=True, min_row_count=2)
        weights, clusters = _drop_index(sample_weight), _drop_index(clusters)
        data = validate_dataset(
            X,
            y,
            weights,
            events=events,
            frequency_weights=_drop_index(frequency_weights),
            threads=self.threads,
            missing=self.missing,
            splines=self.splines,
            clusters=clusters,
        )
        data = self._prepare_responses(data, y)
        fit, statistics = estimate_in_memory(method, data, options._replace(keep_moments=True))
        if self.n_components is None and fit.dimension == 0:
            # Most estimators reject an input without columns, so `transform` uses the leading direction.
            self._set_fitted_attributes(fit, estimate_in_memory(method, data, options._replace(dimension=1)).fit)
        else:
            self._set_fitted_attributes(fit, fit)
        return statistics, data

    def fit(
        self,
        X: PredictorInput,
        y: DenseInput,
        sample_weight: DenseInput | None = None,
        *,
        events: DenseInput | None = None,
        frequency_weights: DenseInput | None = None,
    ) -> Self:
        """Estimate the directions.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.
        y : array-like of shape (n_samples,) or (n_samples, n_responses)
            The response.
        sample_weight : array-like of shape (n_samples,), optional
            Nonnegative row weights. The default is 1 for each row.
        events : array-like of shape (n_samples,), optional
            Whether each time in y was observed, or is right-censored, as in `fastsdr.fit`. An array of (event, time)
            records as y means the same. Only `SIR`, `AutoSDR` and `SDRRegressor` accept censored times.
        frequency_weights : array-like of shape (n_samples,), optional
            The number of independent observations that each row represents, as in `fastsdr.fit`.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._fit(X, y, sample_weight, frequency_weights, events=events)
        return self

    def transform(self, X: PredictorInput) -> FloatArray:
        """Compute the reduced predictors.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.

        Returns
        -------
        ndarray of shape (n_samples, n_components_)
            ``(X - mean_) @ components_.T``.
        """
        if reason := getattr(self, "_pending_error", None):
            raise NotFittedError(f"the batches so far cannot be fitted: {reason}")
        check_is_fitted(self, "fit_")
        return self.fit_.transform(self._validate_features(X, reset=False), threads=self.threads)

    def inverse_transform(self, X: PredictorInput) -> FloatArray:
        """Compute the least-squares reconstruction of the input from reduced predictors.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_components_)
            The reduced predictors.

        Returns
        -------
        ndarray of shape (n_samples, n_columns)
            The reconstruction, with one column per level of a factor and without the basis columns of splines.
        """
        check_is_fitted(self, "fit_")
        return self.fit_.inverse_transform(X)

    @property
    def feature_importances_(self) -> FloatArray:
        """The importance of each input column, as `SelectFromModel` and `RFE` use it.

        It is the sum over the directions of the column's absolute loading, clipped at 1, times the square root of the
        direction's importance. The loading of a factor is the standard deviation of its contribution.

        Returns
        -------
        ndarray of shape (n_features_in_,)
            Nonnegative values that sum to 1, or all 0 if `dimension_` is 0.
        """
        check_is_fitted(self, "fit_")
        variables, schema = VariableSummary(self.fit_), self.fit_._schema
        scores = np.minimum(abs(variables.loadings), 1) @ np.sqrt(self.fit_.importance)
        columns = schema.source_columns[variables.is_first_column]
        if schema.input_schema.p != self.n_features_in_:  # A list column "a" was expanded to "a[0]", "a[1]", ...
            indices = {name: j for j, name in enumerate(self.feature_names_in_)}
            names = map(str, schema.get_column_keys(columns))
            columns = np.array([indices[name if name in indices else name.rpartition("[")[0]] for name in names])
        if self.dimension_ == 0 or not scores.any():
            return np.zeros(self.n_features_in_)
        return np.bincount(columns, scores, self.n_features_in_) / scores.sum()

    def get_metadata_routing(self) -> MetadataRequest:
        """Return the metadata requests, which by default include the weights, `clusters` and `events`.

        Returns
        -------
        MetadataRequest
            The requests of each method. `set_fit_request` and the similar methods override the defaults.
        """
        requests = super().get_metadata_routing()
        for method_name in ("fit", "partial_fit", "score"):
            method_request = getattr(requests, method_name)
            method_request.add_auto_request(
                *method_request.requests.keys() & {"sample_weight", "frequency_weights", "clusters", "events"}
            )
        return requests

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self.missing != "raise"
        return tags

    def __getstate__(self) -> State:
        attributes = super().__getstate__()
        return wrap_pickle_state({_STORED_KEYS.get(name, name): value for name, value in attributes.items()})

    def __setstate__(self, pickled: State) -> None:
        # A parameter that the pickle does not contain takes its default.
        parameters = signature(type(self).__init__).parameters.values()
        defaults = {item.name: item.default for item in parameters if item.default is not Parameter.empty}
        state = unwrap_pickle_state("estimator", pickled)
        super().__setstate__(defaults | {_ATTRIBUTE_NAMES.get(key, key): value for key, value in state.items()})


class _BaseSlicedReduction(_BaseReduction):
    """Base class of the sliced methods, which support `partial_fit`."""

    _can_test_from_moments: ClassVar[bool] = False  # Whether slice moments suffice to select the dimension.
    _pending_error: str | None  # The reason that the batches so far cannot be fitted.

    def __init__(
        self,
        n_components: int | None = None,
        *,
        slices: ArrayLike | None = None,
        shrinkage: _Shrinkage = None,
        alpha: float = 0.01,
        missing: MissingPolicy = "raise",
        splines: bool = False,
        threads: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.slices = slices
        self.shrinkage = shrinkage
        self.alpha = alpha
        self.missing = missing
        self.splines = splines
        self.threads = threads

    def fit(
        self,
        X: PredictorInput,
        y: DenseInput,
        sample_weight: DenseInput | None = None,
        *,
        events: DenseInput | None = None,
        frequency_weights: DenseInput | None = None,
    ) -> Self:
        """Estimate the directions. A later `partial_fit` adds to these rows, with the same slices.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.
        y : array-like of shape (n_samples,) or (n_samples, n_responses)
            The response.
        sample_weight : array-like of shape (n_samples,), optional
            Nonnegative row weights. The default is 1 for each row.
        events : array-like of shape (n_samples,), optional
            Whether each time in y was observed, or is right-censored, as in `fastsdr.fit`. An array of (event, time)
            records as y means the same. Only `SIR`, `AutoSDR` and `SDRRegressor` accept censored times.
        frequency_weights : array-like of shape (n_samples,), optional
            The number of independent observations that each row represents, as in `fastsdr.fit`.

        Returns
        -------
        self
            The fitted estimator.
        """
        statistics, data = self._fit(X, y, sample_weight, frequency_weights, events=events)
        self._moments = None if self.splines else Moments._from_slice_statistics(statistics, data, self.missing)
        self._pending_error = None
        self._has_sample_weight = sample_weight is not None and data.effective_n < data.n * (1 - 1e-9)
        return self

    def _supports_partial_fit(self) -> bool:
        """Return True if the parameters allow `partial_fit`; otherwise raise AttributeError with the reason."""
        if self.missing == "impute":
            raise AttributeError("missing='impute' needs two passes, but partial_fit reads each row once")
        if self.splines:
            raise AttributeError("splines=True needs two passes, but partial_fit reads each row once")
        if (self._can_test_from_moments and self.shrinkage is None) or self.n_components is not None:
            return True
        raise AttributeError("partial_fit needs n_components: choosing it takes a second pass over the rows")

    @available_if(_supports_partial_fit)
    def partial_fit(
        self,
        X: PredictorInput,
        y: DenseInput,
        sample_weight: DenseInput | None = None,
        *,
        frequency_weights: DenseInput | None = None,
    ) -> Self:
        """Add a batch of rows and update the directions.

        While the rows are too few to fit, `transform` raises NotFittedError with the reason.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.
        y : array-like of shape (n_samples,)
            The response.
        sample_weight : array-like of shape (n_samples,), optional
            Nonnegative row weights. The default is 1 for each row.
        frequency_weights : array-like of shape (n_samples,), optional
            The number of independent observations that each row represents, as in `fastsdr.fit`.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._check_target(y)
        options = self._get_options()
        check_boolean(self.splines, "splines")
        is_first_batch = not hasattr(self, "_moments")
        if (sample_weight is not None or getattr(self, "_has_sample_weight", False)) and self.n_components is None:
            raise ValueError("with sample_weight, partial_fit needs n_components: choosing it takes a second pass")
        missing = cast(Literal["raise", "drop"], self.missing)
        moments = Moments(self.slices, missing=missing, threads=self.threads) if is_first_batch else self._moments
        if moments is None:
            raise ValueError(
                "partial_fit cannot continue from a fit with several responses, events, splines or p >= n; clone the"
                " estimator"
            )
        X = self._validate_features(X, reset=is_first_batch, min_row_count=0)
        self._moments = moments.update(
            X, y, _drop_index(sample_weight), frequency_weights=_drop_index(frequency_weights)
        )
        try:
            fit = moments.fit(self._method, dimension=options.dimension, shrinkage=self.shrinkage, alpha=self.alpha)
            is_empty = self.n_components is None and fit.dimension == 0
            self._set_fitted_attributes(fit, moments.fit(self._method, dimension=1) if is_empty else fit)
            self._pending_error = None
        except TooFewRowsError as error:
            self._pending_error = str(error)
        return self


class AutoSDR(_BaseReduction):
    """Transformer that reduces the dimension with the automatic method.

    Parameters
    ----------
    n_components : int, optional
        The number of directions; `dimension` in `fastsdr.fit`. By default it is selected from the data.
    slices : {"classes", "numbers"}, optional
        Whether y is categorical or numeric. By default this is inferred from y.
    select : bool, optional
        Whether to restrict the directions to a subset of the columns. By default cross-validation decides.
    shrinkage : float or "auto", optional
        The shrinkage of the covariance of X, as in `fastsdr.fit`.
    alpha : float, default 0.01
        The significance level of the tests that select the dimension.
    missing : {"raise", "drop", "impute"}, default "raise"
        The treatment of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads. The default is the number of available CPUs.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, len(mean_))
        The directions, as rows.
    mean_ : ndarray
        The mean of each encoded column.
    eigenvalues_ : ndarray or None
        The eigenvalues, if the method has any.
    n_components_ : int
        The number of columns that `transform` returns. It is 1 if the selected dimension is 0.
    dimension_ : int
        The selected dimension.
    test_ : DimensionTest or None
        The tests that selected the dimension.
    fit_ : Fit
        The fit that `transform` applies.

    Examples
    --------
    >>> import numpy as np
    >>> from fastsdr.sklearn import AutoSDR
    >>> X = np.random.default_rng(0).normal(size=(300, 4))
    >>> AutoSDR(n_components=1).fit_transform(X, X[:, 0] ** 2).shape
    (300, 1)
    """

    _method = "auto"

    def __init__(
        self,
        n_components: int | None = None,
        *,
        slices: str | None = None,
        select: bool | None = None,
        shrinkage: _Shrinkage = None,
        alpha: float = 0.01,
        missing: MissingPolicy = "raise",
        splines: bool = False,
        threads: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.slices = slices
        self.select = select
        self.shrinkage = shrinkage
        self.alpha = alpha
        self.missing = missing
        self.splines = splines
        self.threads = threads

    def fit(
        self,
        X: PredictorInput,
        y: DenseInput,
        sample_weight: DenseInput | None = None,
        clusters: DenseInput | None = None,
        *,
        events: DenseInput | None = None,
        frequency_weights: DenseInput | None = None,
    ) -> Self:
        """Estimate the directions.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.
        y : array-like of shape (n_samples,) or (n_samples, n_responses)
            The response.
        sample_weight : array-like of shape (n_samples,), optional
            Nonnegative row weights. The default is 1 for each row.
        clusters : array-like of shape (n_samples,), optional
            A label for each row. Rows with the same label may be dependent. By default, dependence is detected
            from the row order.
        events : array-like of shape (n_samples,), optional
            Whether each time in y was observed, or is right-censored, as in `fastsdr.fit`. An array of (event, time)
            records as y means the same. Only `SIR`, `AutoSDR` and `SDRRegressor` accept censored times.
        frequency_weights : array-like of shape (n_samples,), optional
            The number of independent observations that each row represents, as in `fastsdr.fit`.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._fit(X, y, sample_weight, frequency_weights, clusters, events=events)
        return self


class _BasePredictor(_BaseReduction):
    """Base class of the estimators that predict with the link of the automatic method."""

    _method = "auto"
    _slice_spec: ClassVar[SliceSpec]  # Fixes whether y is numeric or categorical.

    def __init__(
        self,
        n_components: int | None = None,
        *,
        select: bool | None = None,
        shrinkage: _Shrinkage = None,
        alpha: float = 0.01,
        missing: MissingPolicy = "raise",
        splines: bool = False,
        threads: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.select = select
        self.shrinkage = shrinkage
        self.alpha = alpha
        self.missing = missing
        self.splines = splines
        self.threads = threads

    def _get_options(self) -> Options:
        """Return the validated options, with the response type of this class."""
        return super()._get_options()._replace(slices=self._slice_spec)

    def _set_fitted_attributes(self, selected_fit: Fit, transform_fit: Fit) -> Self:
        """Set the fitted attributes, and keep `selected_fit` for prediction: at dimension 0 it predicts the mean."""
        self._selected_fit = selected_fit
        return super()._set_fitted_attributes(selected_fit, transform_fit)

    @property
    def marginal_effects_(self) -> FloatArray:
        """The average change in the prediction with each column, as in `fastsdr.Fit.marginal_effects`.

        Returns
        -------
        ndarray of shape (p,) or (p, n_responses)
            The effects in the units of y.
        """
        return self._get_marginal_effects()

    def _get_marginal_effects(self) -> FloatArray:
        """Return the effects of the fit that predicts, or raise AttributeError if it has none."""
        check_is_fitted(self, "fit_")
        try:
            return self._selected_fit.marginal_effects
        except ValueError as error:  # An older pickle has no effects, and `hasattr` must not raise.
            raise AttributeError(str(error)) from None

    def _prepare_prediction(self, X: PredictorInput) -> tuple[Fit, Any]:
        """Check that the estimator is fitted, and return the fit that predicts and the validated `X`."""
        check_is_fitted(self, "fit_")
        return self._selected_fit, self._validate_features(X, reset=False)


class SDRRegressor(RegressorMixin, _BasePredictor):
    """Regressor based on the automatic method. It always treats y as numeric.

    Parameters
    ----------
    n_components : int, optional
        The number of directions; `dimension` in `fastsdr.fit`. By default it is selected from the data.
    select : bool, optional
        Whether to restrict the directions to a subset of the columns. By default cross-validation decides.
    shrinkage : float or "auto", optional
        The shrinkage of the covariance of X, as in `fastsdr.fit`.
    alpha : float, default 0.01
        The significance level of the tests that select the dimension.
    missing : {"raise", "drop", "impute"}, default "raise"
        The treatment of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads. The default is the number of available CPUs.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, len(mean_))
        The directions, as rows.
    mean_ : ndarray
        The mean of each encoded column.
    eigenvalues_ : ndarray or None
        The eigenvalues, if the method has any.
    n_components_ : int
        The number of columns that `transform` returns. It is 1 if the selected dimension is 0.
    dimension_ : int
        The selected dimension.
    test_ : DimensionTest or None
        The tests that selected the dimension.
    fit_ : Fit
        The fit that `transform` applies.

    Examples
    --------
    >>> import numpy as np
    >>> from fastsdr.sklearn import SDRRegressor
    >>> X = np.random.default_rng(0).normal(size=(300, 4))
    >>> SDRRegressor().fit(X, X[:, 0] ** 2).predict(X[:5]).shape
    (5,)
    """

    _slice_spec = SliceSpec(response_type="numbers")

    def fit(
        self,
        X: PredictorInput,
        y: DenseInput,
        sample_weight: DenseInput | None = None,
        clusters: DenseInput | None = None,
        *,
        events: DenseInput | None = None,
        frequency_weights: DenseInput | None = None,
    ) -> Self:
        """Estimate the directions and the link.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.
        y : array-like of shape (n_samples,) or (n_samples, n_responses)
            The response.
        sample_weight : array-like of shape (n_samples,), optional
            Nonnegative row weights. The default is 1 for each row.
        clusters : array-like of shape (n_samples,), optional
            A label for each row. Rows with the same label may be dependent. By default, dependence is detected
            from the row order.
        events : array-like of shape (n_samples,), optional
            Whether each time in y was observed, or is right-censored, as in `fastsdr.fit`. An array of (event, time)
            records as y means the same. Only `SIR`, `AutoSDR` and `SDRRegressor` accept censored times.
        frequency_weights : array-like of shape (n_samples,), optional
            The number of independent observations that each row represents, as in `fastsdr.fit`.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._fit(X, y, sample_weight, frequency_weights, clusters, events=events)
        return self

    def _prepare_responses(self, data: Dataset, y: DenseInput) -> Dataset:
        """Return `data` with boolean and categorical responses as numbers, and record the number of axes of `y`."""
        responses = tuple(map(_to_numeric_response, data.y))
        self._is_target_1d = _count_axes(y) == 1 and len(responses) == 1
        return data._replace(y=responses)

    def predict(self, X: PredictorInput) -> NDArray[Any]:
        """Predict the conditional mean of y.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_responses)
            The predictions, with as many axes as the y passed to `fit`.
        """
        fit, X = self._prepare_prediction(X)
        predicted = fit.predict(X, threads=self.threads)
        return predicted if self._is_target_1d or predicted.ndim > 1 else predicted[:, None]

    def predict_quantiles(self, X: PredictorInput, quantiles: ArrayLike) -> FloatArray:
        """Predict conditional quantiles of y.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.
        quantiles : float or array-like of shape (k,)
            Probabilities from 0 to 1. ``[0.05, 0.95]`` gives a 90% prediction interval.

        Returns
        -------
        ndarray
            The quantiles, with the shape of `predict` and a last axis of length k unless `quantiles` is a scalar.
        """
        fit, X = self._prepare_prediction(X)
        return self._add_response_axis(fit.predict_quantiles(X, quantiles, threads=self.threads), quantiles)

    def predict_cdf(self, X: PredictorInput, thresholds: ArrayLike) -> FloatArray:
        """Predict P(y <= threshold).

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.
        thresholds : float or array-like of shape (k,)
            Values of y.

        Returns
        -------
        ndarray
            The probabilities, with the shape of `predict` and a last axis of length k unless `thresholds` is a scalar.
        """
        fit, X = self._prepare_prediction(X)
        return self._add_response_axis(fit.predict_cdf(X, thresholds, threads=self.threads), thresholds)

    def score(
        self,
        X: PredictorInput,
        y: DenseInput,
        sample_weight: DenseInput | None = None,
        *,
        events: DenseInput | None = None,
    ) -> float:
        """Compute the R^2 of `predict`, or Harrell's concordance index if y is censored.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.
        y : array-like of shape (n_samples,) or (n_samples, n_responses)
            The response, or an array of (event, time) records.
        sample_weight : array-like of shape (n_samples,), optional
            Nonnegative row weights. The default is 1 for each row.
        events : array-like of shape (n_samples,), optional
            Whether each time in y was observed. It is required after a fit to censored times, unless y holds records.

        Returns
        -------
        float
            The R^2. With events, the fraction of comparable pairs of rows whose predicted times are in the observed
            order, which is 0.5 for a constant prediction.
        """
        check_is_fitted(self, "fit_")
        y, events = split_survival_records(y, _drop_index(events))
        if events is None and self.fit_.event_count is not None:
            raise ValueError(
                "the estimator was fitted to censored times, so score requires events; pass y as an array of (event,"
                " time) records, or call sklearn.set_config(enable_metadata_routing=True) so that cross-validation"
                " passes events to score"
            )
        if events is None:
            return float(super().score(X, y, sample_weight))
        predicted = self.predict(X).ravel()
        check_consistent_length(predicted, y)
        ranks = np.where(np.isnan(predicted), np.nan, np.unique(predicted, return_inverse=True)[1])
        missing = "drop" if self.missing == "drop" else "raise"
        data = validate_dataset(ranks[:, None], y, _drop_index(sample_weight), events=events, missing=missing)
        return compute_concordance(data.X.take(slice(None))[:, 0].astype(np.int64), data.y[0], data.get_full_weights())

    def _add_response_axis(self, values: FloatArray, argument: ArrayLike) -> FloatArray:
        """Return the `values` predicted for `argument`, with an axis of length 1 if y was a single 2-D column."""
        return values if self._is_target_1d or values.ndim > 1 + np.ndim(argument) else values[:, None]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class SDRClassifier(ClassifierMixin, _BasePredictor):
    """Classifier based on the automatic method. It always treats y as categorical.

    Parameters
    ----------
    n_components : int, optional
        The number of directions; `dimension` in `fastsdr.fit`. By default it is selected from the data.
    select : bool, optional
        Whether to restrict the directions to a subset of the columns. By default cross-validation decides.
    shrinkage : float or "auto", optional
        The shrinkage of the covariance of X, as in `fastsdr.fit`.
    alpha : float, default 0.01
        The significance level of the tests that select the dimension.
    missing : {"raise", "drop", "impute"}, default "raise"
        The treatment of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads. The default is the number of available CPUs.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    components_ : ndarray of shape (n_components_, len(mean_))
        The directions, as rows.
    mean_ : ndarray
        The mean of each encoded column.
    eigenvalues_ : ndarray or None
        The eigenvalues, if the method has any.
    n_components_ : int
        The number of columns that `transform` returns. It is 1 if the selected dimension is 0.
    dimension_ : int
        The selected dimension.
    test_ : DimensionTest or None
        The tests that selected the dimension.
    fit_ : Fit
        The fit that `transform` applies.
    """

    _slice_spec = CLASS_SLICES

    def fit(
        self,
        X: PredictorInput,
        y: DenseInput,
        sample_weight: DenseInput | None = None,
        clusters: DenseInput | None = None,
        *,
        events: DenseInput | None = None,
        frequency_weights: DenseInput | None = None,
    ) -> Self:
        """Estimate the directions and the link.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.
        y : array-like of shape (n_samples,)
            The class labels.
        sample_weight : array-like of shape (n_samples,), optional
            Nonnegative row weights. The default is 1 for each row.
        clusters : array-like of shape (n_samples,), optional
            A label for each row. Rows with the same label may be dependent. By default, dependence is detected
            from the row order.
        events : None
            Not supported, because class labels cannot be censored.
        frequency_weights : array-like of shape (n_samples,), optional
            The number of independent observations that each row represents, as in `fastsdr.fit`.

        Returns
        -------
        self
            The fitted estimator.
        """
        if events is not None or has_records(y):
            raise ValueError(
                "SDRClassifier cannot use events or (event, time) records; use SDRRegressor, AutoSDR or SIR"
            )
        self._fit(X, y, sample_weight, frequency_weights, clusters)
        return self

    def _prepare_responses(self, data: Dataset, y: DenseInput) -> Dataset:
        """Check that `data` has one response with at least two classes, set `classes_`, and return `data`."""
        if len(data.y) > 1:
            raise ValueError(
                f"SDRClassifier requires one column of class labels, but y has {len(data.y)} columns; for multi-label"
                " y, use sklearn.multioutput.MultiOutputClassifier(SDRClassifier()) or AutoSDR(slices='classes')"
            )
        if _count_axes(y) == 2:
            message = "A column-vector y was passed when a 1d array was expected; pass y with shape (n_samples,)"
            warnings.warn(message, DataConversionWarning, stacklevel=4)
        response = data.y[0]
        labels = response.to_original()
        if not response.is_categorical:
            check_classification_targets(labels)
        if np.ptp(response.values[data.get_full_weights() > 0]) == 0:
            raise ValueError("y has only one class with nonzero weight, but at least two are required")
        self.classes_ = np.unique(labels)
        return data

    def predict_proba(self, X: PredictorInput) -> FloatArray:
        """Predict class probabilities.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            Column j is the probability of ``classes_[j]``. It is 0 for a class whose total weight was 0.
        """
        fit, X = self._prepare_prediction(X)
        fitted_probabilities = fit.predict_proba(X, threads=self.threads)
        probabilities = self._align_classes(fitted_probabilities)
        probabilities[np.isnan(fitted_probabilities[:, 0])] = np.nan
        return probabilities

    @property
    def marginal_effects_(self) -> FloatArray:
        """The average change in the class probabilities with each column, as in `fastsdr.Fit.marginal_effects`.

        Returns
        -------
        ndarray of shape (p, n_classes)
            Column j is the effect on the probability of ``classes_[j]``.
        """
        return self._align_classes(self._get_marginal_effects())

    def _align_classes(self, values: FloatArray) -> FloatArray:
        """Return `values`, which has a column per fitted class, with a column for each of `classes_` instead."""
        class_indices = np.searchsorted(self.classes_, np.asarray(self._selected_fit.classes, self.classes_.dtype))
        aligned = np.zeros((len(values), len(self.classes_)))
        aligned[:, class_indices] = values
        return aligned

    def predict(self, X: PredictorInput) -> NDArray[Any]:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features)
            Input data.

        Returns
        -------
        ndarray of shape (n_samples,)
            One element of `classes_` per row. If ``missing="drop"`` and some rows are incomplete, it is an object
            array with None for those rows.
        """
        probabilities = self.predict_proba(X)
        is_complete = ~np.isnan(probabilities[:, 0])
        labels = self.classes_[probabilities[is_complete].argmax(axis=1)]
        return labels if is_complete.all() else insert_missing_rows(labels, is_complete, are_labels=True)


class SIR(_BaseSlicedReduction):
    """Transformer for sliced inverse regression. It supports `partial_fit`.

    Parameters
    ----------
    n_components : int, optional
        The number of directions; `dimension` in `fastsdr.fit`. By default it is selected from the data.
    slices : int, array-like or "classes", optional
        The number of slices, their cut points, or one slice per class. By default it is selected from y.
    shrinkage : float or "auto", optional
        The shrinkage of the covariance of X, as in `fastsdr.fit`.
    alpha : float, default 0.01
        The significance level of the tests that select the dimension.
    missing : {"raise", "drop", "impute"}, default "raise"
        The treatment of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads. The default is the number of available CPUs.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, len(mean_))
        The directions, as rows.
    mean_ : ndarray
        The mean of each encoded column.
    eigenvalues_ : ndarray or None
        The eigenvalues, if the method has any.
    n_components_ : int
        The number of columns that `transform` returns. It is 1 if the selected dimension is 0.
    dimension_ : int
        The selected dimension.
    test_ : DimensionTest or None
        The tests that selected the dimension.
    fit_ : Fit
        The fit that `transform` applies.

    Examples
    --------
    >>> import numpy as np
    >>> from fastsdr.sklearn import SIR
    >>> X = np.random.default_rng(0).normal(size=(300, 4))
    >>> SIR(n_components=1).fit_transform(X, X[:, 0] ** 3).shape
    (300, 1)
    """

    _method = "sir"
    _can_test_from_moments = True


class SAVE(_BaseSlicedReduction):
    """Transformer for sliced average variance estimation (Cook and Weisberg 1991).

    Its `partial_fit` requires `n_components`.

    Parameters
    ----------
    n_components : int, optional
        The number of directions; `dimension` in `fastsdr.fit`. By default it is selected from the data.
    slices : int, array-like or "classes", optional
        The number of slices, their cut points, or one slice per class. By default it is selected from y.
    shrinkage : float or "auto", optional
        The shrinkage of the covariance of X, as in `fastsdr.fit`.
    alpha : float, default 0.01
        The significance level of the tests that select the dimension.
    missing : {"raise", "drop", "impute"}, default "raise"
        The treatment of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads. The default is the number of available CPUs.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, len(mean_))
        The directions, as rows.
    mean_ : ndarray
        The mean of each encoded column.
    eigenvalues_ : ndarray or None
        The eigenvalues, if the method has any.
    n_components_ : int
        The number of columns that `transform` returns. It is 1 if the selected dimension is 0.
    dimension_ : int
        The selected dimension.
    test_ : DimensionTest or None
        The tests that selected the dimension.
    fit_ : Fit
        The fit that `transform` applies.
    """

    _method = "save"


class DOC(_BaseSlicedReduction):
    """Transformer for the difference of covariances.

    Its `partial_fit` requires `n_components`.

    Parameters
    ----------
    n_components : int, optional
        The number of directions; `dimension` in `fastsdr.fit`. By default it is selected from the data.
    slices : int, array-like or "classes", optional
        The number of slices, their cut points, or one slice per class. By default it is selected from y.
    shrinkage : float or "auto", optional
        The shrinkage of the covariance of X, as in `fastsdr.fit`.
    alpha : float, default 0.01
        The significance level of the tests that select the dimension.
    missing : {"raise", "drop", "impute"}, default "raise"
        The treatment of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads. The default is the number of available CPUs.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, len(mean_))
        The directions, as rows.
    mean_ : ndarray
        The mean of each encoded column.
    eigenvalues_ : ndarray or None
        The eigenvalues, if the method has any.
    n_components_ : int
        The number of columns that `transform` returns. It is 1 if the selected dimension is 0.
    dimension_ : int
        The selected dimension.
    test_ : DimensionTest or None
        The tests that selected the dimension.
    fit_ : Fit
        The fit that `transform` applies.
    """

    _method = "doc"


class DirectionalRegression(_BaseSlicedReduction):
    """Transformer for directional regression.

    Its `partial_fit` requires `n_components`.

    Parameters
    ----------
    n_components : int, optional
        The number of directions; `dimension` in `fastsdr.fit`. By default it is selected from the data.
    slices : int, array-like or "classes", optional
        The number of slices, their cut points, or one slice per class. By default it is selected from y.
    shrinkage : float or "auto", optional
        The shrinkage of the covariance of X, as in `fastsdr.fit`.
    alpha : float, default 0.01
        The significance level of the tests that select the dimension.
    missing : {"raise", "drop", "impute"}, default "raise"
        The treatment of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads. The default is the number of available CPUs.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, len(mean_))
        The directions, as rows.
    mean_ : ndarray
        The mean of each encoded column.
    eigenvalues_ : ndarray or None
        The eigenvalues, if the method has any.
    n_components_ : int
        The number of columns that `transform` returns. It is 1 if the selected dimension is 0.
    dimension_ : int
        The selected dimension.
    test_ : DimensionTest or None
        The tests that selected the dimension.
    fit_ : Fit
        The fit that `transform` applies.
    """

    _method = "directional"


class PHD(_BaseReduction):
    """Transformer for principal Hessian directions (Li 1992; Cook 1998).

    Parameters
    ----------
    n_components : int, optional
        The number of directions; `dimension` in `fastsdr.fit`. By default it is selected from the data.
    method : str, default "phd_residual"
        The variant: "phd_residual", "phd_y", "ols_phd" or "phd_quadratic".
    shrinkage : float or "auto", optional
        The shrinkage of the covariance of X, as in `fastsdr.fit`.
    alpha : float, default 0.01
        The significance level of the tests that select the dimension.
    missing : {"raise", "drop", "impute"}, default "raise"
        The treatment of missing values, as in `fastsdr.fit`.
    splines : bool, default False
        Whether each numeric column enters through its own smooth function, as in `fastsdr.fit`.
    threads : int, optional
        Maximum number of threads. The default is the number of available CPUs.

    Attributes
    ----------
    components_ : ndarray of shape (n_components_, len(mean_))
        The directions, as rows.
    mean_ : ndarray
        The mean of each encoded column.
    eigenvalues_ : ndarray or None
        The eigenvalues, if the method has any.
    n_components_ : int
        The number of columns that `transform` returns. It is 1 if the selected dimension is 0.
    dimension_ : int
        The selected dimension.
    test_ : DimensionTest or None
        The tests that selected the dimension.
    fit_ : Fit
        The fit that `transform` applies.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        method: str = "phd_residual",
        shrinkage: _Shrinkage = None,
        alpha: float = 0.01,
        missing: MissingPolicy = "raise",
        splines: bool = False,
        threads: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.shrinkage = shrinkage
        self.alpha = alpha
        self.missing = missing
        self.splines = splines
        self.threads = threads

    def _get_method_name(self) -> str:
        """Return `method`, after checking that it names a pHd variant."""
        names = tuple(name for name, method in NAMED_METHODS.items() if not method.accepts_argument("slices"))
        check_choice(self.method, "method", names)
        return self.method
