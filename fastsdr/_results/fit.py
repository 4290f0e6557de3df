"""The result of `fit`: the estimated directions, and the methods that apply them to new data."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._data import ColumnSchema, DataMetadata, Encoding, Table, check_count, describe_case_variants, validate_table
from .._data.arrays import check_not_lazy
from .._data.column_types import ColumnTypes
from .._data.frames import is_frame
from .._data.input_types import PredictorInput, Records
from .._data.predictors import drop_extra_columns
from .._data.records import is_records
from .._data.row_encoder import RowEncoder
from .._jit import record_public_call
from .._moments.slicing import argsort_classes
from .._prediction.arguments import validate_probabilities, validate_thresholds
from .._prediction.conditional import NumericModel
from .._prediction.decoders import stack_responses
from .._prediction.link_predictor import LinkPredictor
from .._prediction.predictor import Predictor
from .._prediction.reducer import SINGLE_DRAW, PredictFunction, Reducer
from .._typing import FloatArray, IntArray
from . import summaries
from .base import Result
from .hypothesis_tests import DimensionTest
from .incomplete_rows import insert_missing_rows, read_complete_rows
from .serialization import PathOrFile, write_checkpoint
from .spline_terms import merge_spline_rows
from .variables import VariableSummary

type NewData = PredictorInput | Records | Table


def _make_not_stored_error(description: str) -> ValueError:
    """Return the error for the values in `description`, which the checkpoint of a loaded fit did not contain."""
    return ValueError(f"{description} are not stored in this checkpoint; fit again")


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Result):
    """A fitted dimension reduction. Print it for a summary.

    Below, p is the number of columns after encoding: a factor has one column per level. The summary, `to_frame` and
    `selected` treat a factor as one variable. With ``splines=True``, the basis columns come last. `loadings`,
    `correlations`, `marginal_effects` and `inverse_transform` omit them, so that a column keeps its index.

    After ``missing="drop"``, `transform` and the predictions return NaN for a row of X that has a missing value. A
    predicted date is NaT instead, and a predicted class is None, in an object array.

    Attributes
    ----------
    method : str
        The name of the method.
    n : int
        The number of rows with positive weight.
    event_count : int or None
        The number of those rows whose time was observed. None if no row is censored.
    rank : int
        The rank of X.
    mean : ndarray of shape (p,)
        The mean of each column.
    sd : ndarray of shape (p,) or None
        The standard deviation of each column. None only if the checkpoint of a loaded fit did not contain it.
    directions : ndarray of shape (p, dimension)
        The coefficients of the reduced predictors, scaled so that each reduced predictor has variance 1.
    importance : ndarray of shape (dimension,)
        For each direction, the magnitude of its eigenvalue. For "ols_phd", the fraction of variance that it
        explains. For "auto", its fraction of the mean squared gradient of the link.
    eigenvalues : ndarray of shape (rank,) or None
        All eigenvalues. None for "auto" and "ols_phd".
    feature_names : tuple of str or None
        The column names of a DataFrame. The columns of a factor are named "column=level", and basis columns
        "column=(spline 1)" and so on.
    dropped : int
        The number of incomplete rows that ``missing="drop"`` removed.
    cut_points : ndarray or None
        The boundaries between the slices of a numeric response.
    classes : ndarray or None
        The class labels of a categorical response.
    slice_sizes : ndarray of int or None
        The number of rows in each slice. None if the method does not slice y.
    test : DimensionTest or None
        The tests that selected the dimension, if any.
    found_by : tuple of str or None
        One entry per direction. For "ols_phd", how the direction was found. For "auto", the link that it was fitted
        with: "linear", "polynomial", "network" or "piecewise linear".
    shrinkage : float
        The shrinkage that was applied, from 0 to 1.
    scores : ndarray or None
        For "auto", the cross-validated scores: entry k is the R^2, or for classes the Brier skill score, on held-out
        rows at dimension k. Entry `dimension` is that of `predict`, and the others are from the search.
        For censored y, it is 1 - exp(-D / events), where D is the decrease in deviance from the Nelson-Aalen hazard.
        These are not the projected data, which `transform` returns.
    notes : tuple of str
        The notes in the summary. For "auto": what was excluded, how y was interpreted, and what is assumed.
    title : str
        The full name of the method.
    assumes : str
        The assumptions of the method.

    Examples
    --------
    >>> import numpy as np
    >>> import fastsdr
    >>> X = np.random.default_rng(0).normal(size=(500, 4))
    >>> fit = fastsdr.fit(X, X[:, 0] ** 3, "sir", dimension=1)
    >>> fit.transform(X).shape
    (500, 1)
    >>> int(abs(fit.loadings).argmax())
    0
    """

    method: str
    n: int
    rank: int
    mean: FloatArray
    directions: FloatArray
    importance: FloatArray
    eigenvalues: FloatArray | None = None
    feature_names: tuple[str, ...] | None = None
    cut_points: NDArray[Any] | None = None
    classes: NDArray[Any] | None = None
    slice_sizes: IntArray | None = None
    test: DimensionTest | None = None
    found_by: tuple[str, ...] | None = None
    shrinkage: float = 0.0
    scores: FloatArray | None = None
    notes: tuple[str, ...] = ()
    _predictor: Predictor | LinkPredictor | None = None
    title: str = "Reduction"
    assumes: str = ""
    sd: FloatArray | None = None
    _correlations: FloatArray | None = None
    _encoding: Encoding | None = None
    dropped: int = 0
    _marginal_effects: FloatArray | None = None
    _drops_incomplete_rows: bool = False  # Whether `missing` was "drop".
    _column_types: ColumnTypes = None
    event_count: int | None = None

    @classmethod
    def _from_reduction(cls, reduction: tuple[FloatArray, ...], metadata: DataMetadata, **other_fields: Any) -> Self:
        """Create a fit from a `Reduction`, `metadata` and `other_fields`, in which the classes are sorted."""
        mean, sd, directions, correlations = reduction
        schema, class_order, dropped_count, drops_incomplete_rows, event_count = metadata
        fit = object.__new__(cls)  # The `__init__` of a frozen dataclass would take a tenth of a small fit's time.
        vars(fit).update(
            other_fields,
            mean=mean,
            sd=sd,
            directions=directions,
            _correlations=correlations,
            feature_names=schema.names,
            _encoding=schema.encoding and schema.encoding.attach_neutral_values(mean),
            _column_types=schema.column_types,
            dropped=dropped_count,
            event_count=event_count,
            _drops_incomplete_rows=drops_incomplete_rows,
        )
        if fit._encoding or (fit.classes is not None and fit.classes.dtype.kind == "U"):
            case_notes = describe_case_variants(() if fit.classes is None else fit.classes)
            case_notes += fit._encoding.describe_case_variants() if fit._encoding else []
            vars(fit)["notes"] = (*fit.notes, *case_notes)
        fit.__post_init__()
        return fit if class_order is None else fit._reorder_classes(class_order)

    @property
    def dimension(self) -> int:
        """The number of directions.

        Returns
        -------
        int
            0 if no dependence of y on X was detected.
        """
        return int(self.directions.shape[1])

    @property
    def unit_directions(self) -> FloatArray:
        """The directions scaled to unit length, as R prints them.

        Returns
        -------
        ndarray of shape (p, dimension)
            Each column has Euclidean norm 1.
        """
        return self.directions / np.hypot.reduce(self.directions, axis=0, initial=0.0)

    def _get_scale_statistics(self) -> tuple[FloatArray, FloatArray]:
        """Return `sd` and the correlations, or raise ValueError if a checkpoint did not contain them."""
        if self.sd is None or self._correlations is None:
            raise _make_not_stored_error("the standard deviations and correlations of X")
        return self.sd, self._correlations

    def _compute_encoded_statistics(self) -> tuple[FloatArray, FloatArray]:
        """Return the loadings and the correlations of all encoded columns, including the basis columns of splines."""
        sd, correlations = self._get_scale_statistics()
        return self.directions * sd[:, None], correlations

    def _compute_column_statistics(self) -> tuple[FloatArray, FloatArray]:
        """Return `loadings` and `correlations`."""
        statistics = self._compute_encoded_statistics()
        return merge_spline_rows(self, *statistics) if self._encoding and self._encoding.splines else statistics

    @property
    def loadings(self) -> FloatArray:
        """The standardized coefficients of the reduced predictors, which do not depend on the units of X.

        Returns
        -------
        ndarray of shape (p, dimension)
            ``directions * sd[:, None]``: the change in each reduced predictor per standard deviation of each column.
            For a column with a spline, the standard deviation of its whole contribution to the reduced predictor, with
            the sign of that contribution's correlation with the column.
        """
        return self._compute_column_statistics()[0]

    @property
    def correlations(self) -> FloatArray:
        """The correlation of each column with each reduced predictor.

        Returns
        -------
        ndarray of shape (p, dimension)
            The row of a constant column is 0. A column with a spline is represented by its contribution to the
            reduced predictor, divided by its loading.
        """
        return self._compute_column_statistics()[1]

    @property
    def levels(self) -> dict[str, tuple[str | None, ...]]:
        """The levels of each factor that have an indicator column. Any other level is encoded as the average.

        Returns
        -------
        dict
            Maps each factor's name to its levels as text, by decreasing frequency. None represents a missing value.
        """
        return self._encoding.get_levels() if self._encoding else {}

    def _make_table(self) -> dict[str, Any]:
        """Return each variable's loadings, correlations and any marginal effects; without `sd`, unit directions."""
        variables = VariableSummary(self)
        if self.sd is None:
            return summaries.make_variable_table(variables, direction=self.unit_directions)
        table = summaries.make_variable_table(variables, loading=variables.loadings, correlation=variables.correlations)
        return table | summaries.make_effect_columns(variables)

    @property
    def selected(self) -> tuple[str | int, ...]:
        """The columns of X that have a nonzero coefficient in any direction.

        Returns
        -------
        tuple of str or int
            Column names for a DataFrame, and column indices for an array.
        """
        return self._schema.get_column_keys(np.unique(self._schema.source_columns[self.directions.any(axis=1)]))

    @cached_property
    def _schema(self) -> ColumnSchema:
        """The schema that new data must match."""
        return ColumnSchema(len(self.mean), self.feature_names, self._encoding, self._column_types)

    def transform(self, X: NewData, *, threads: int | None = None) -> FloatArray:
        """Compute the reduced predictors ``(X - mean) @ directions``.

        If "auto" found outliers in a column, the column's median replaces any value as extreme as those.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features), dict or list of dict
            Input data. Columns and keys are matched by name, and extra ones are ignored. A dict is one row.
        threads : int, optional
            Maximum number of threads. The default is the number of available CPUs.

        Returns
        -------
        ndarray of shape (n_samples, dimension)
            The reduced predictors.
        """
        check_count(threads, "threads", 1)
        reducer, is_complete = self._transform_reducer, None
        if (inputs := self._try_compute_inputs(X, reducer)) is None:
            table, is_complete = self._validate_input(X)
            record_public_call(table.n * table.p)
            inputs = reducer.compute_inputs(table, threads)
        return insert_missing_rows(np.ascontiguousarray(inputs[:, : self.dimension]), is_complete)

    def inverse_transform(self, Z: PredictorInput) -> FloatArray:
        """Compute the least-squares reconstruction of X from reduced predictors.

        Parameters
        ----------
        Z : array-like of shape (n_samples, dimension)
            The reduced predictors.

        Returns
        -------
        ndarray of shape (n_samples, p)
            The reconstruction. Its columns correspond to `feature_names`, without the basis columns of splines.
        """
        sd = self._get_scale_statistics()[0]
        loadings, correlations = self._compute_encoded_statistics()
        columns = slice(self._schema.basis_start)
        if self.dimension == 0 and np.shape(Z)[1:] == (0,):
            return np.tile(self.mean[columns], (np.shape(Z)[0], 1))
        table = validate_table(Z)
        if table.p != self.dimension:
            raise ValueError(f"Z must have a column for each of the {self.dimension} directions, but has {table.p}")
        table.check_finite()
        slopes = np.linalg.solve(loadings.T @ correlations, correlations.T) * sd
        return self.mean[columns] + table.take(slice(None)) @ slopes[:, columns]

    @cached_property
    def _row_encoder(self) -> RowEncoder:
        """The encoder of small inputs."""
        return RowEncoder(self._schema)

    def _try_compute_inputs(self, X: NewData, reducer: Reducer) -> FloatArray | None:
        """Return the inputs of the predictor if `X` is a few ordinary rows, or None if it must be read as a `Table`."""
        rows = self._row_encoder.try_encode(X)
        if rows is None or (inputs := reducer.try_compute_inputs(rows)) is None:
            return None
        record_public_call(rows.size)
        return inputs

    def _validate_input(self, X: NewData) -> tuple[Table, NDArray[np.bool_] | None]:
        """Validate `X`. Return the encoded rows to process, and their mask, or None for all rows."""
        if is_records(X):
            X = self._row_encoder.record_reader.read_table(X)
        elif is_frame(X) and (names := self._schema.input_schema.names):
            check_not_lazy(X)
            X = drop_extra_columns(X, names)
        if self._drops_incomplete_rows:
            return read_complete_rows(X, self._schema)
        return validate_table(X, self._schema), None

    @cached_property
    def _reducer(self) -> Reducer:
        """The map from encoded rows to the inputs of the predictor."""
        if predictor := self._predictor:
            return Reducer(self.mean, self.directions, predictor.outlier_bounds, predictor.sentinels)
        return Reducer(self.mean, self.directions)

    @cached_property
    def _transform_reducer(self) -> Reducer:
        """The reducer of `transform`. The outlier bounds of a `LinkPredictor` apply to predictions only."""
        return Reducer(self.mean, self.directions) if isinstance(self._predictor, LinkPredictor) else self._reducer

    def _map_rows(
        self,
        predict: PredictFunction,
        X: NewData,
        threads: int | None,
        column_count: int = 0,
        are_labels: bool = False,
    ) -> NDArray[Any]:
        """Return `predict`, which gives `column_count` values beside the predictor's own, for each row of `X`."""
        check_count(threads, "threads", 1)
        if (inputs := self._try_compute_inputs(X, self._reducer)) is not None:
            return predict(inputs, SINGLE_DRAW)
        width = self._require_predictor().output_count + column_count
        table, is_complete = self._validate_input(X)
        return insert_missing_rows(self._reducer.map_rows(predict, table, width, threads), is_complete, are_labels)

    def _reorder_classes(self, class_order: tuple[str, ...] | None) -> Self:
        """Return this fit with its classes in `class_order`, the order of an ordered categorical."""
        if class_order is None or self.classes is None:
            return self
        permutation = argsort_classes(self.classes, class_order)
        return replace(
            self,
            classes=self.classes[permutation],
            slice_sizes=None if self.slice_sizes is None else self.slice_sizes[permutation],
            _marginal_effects=None if self._marginal_effects is None else self._marginal_effects[:, permutation],
            _predictor=self._predictor and self._predictor.reorder_classes(permutation),
        )

    def _require_predictor(self) -> Predictor | LinkPredictor:
        """Return the predictor, or raise ValueError with the reason that this fit has none."""
        if self._predictor:
            return self._predictor
        if self.method == "auto":
            raise _make_not_stored_error("the parameters of the link")
        raise ValueError(
            f"method={self.method!r} estimates directions but no link to predict with; use method='auto', or fit"
            " another model to transform(X)"
        )

    def predict(self, X: NewData, *, threads: int | None = None) -> NDArray[Any]:
        """Predict the mean of y, or the most probable class. Requires ``method="auto"``.

        For censored y, it is the restricted mean: the mean of the smaller of the event time and `horizon`.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features), dict or list of dict
            Input data. Columns and keys are matched by name, and extra ones are ignored. A dict is one row.
        threads : int, optional
            Maximum number of threads. The default is the number of available CPUs.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_responses)
            The predictions in the units of y, with one column per response if there are several.
        """
        return self._map_rows(self._require_predictor().predict_values, X, threads, are_labels=self.classes is not None)

    def predict_proba(self, X: NewData, *, threads: int | None = None) -> FloatArray:
        """Predict class probabilities. Requires ``method="auto"`` and one categorical response.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features), dict or list of dict
            Input data. Columns and keys are matched by name, and extra ones are ignored. A dict is one row.
        threads : int, optional
            Maximum number of threads. The default is the number of available CPUs.

        Returns
        -------
        probabilities : ndarray of shape (n_samples, n_classes)
            Column j is the probability of ``self.classes[j]``.
        """
        predictor = self._require_predictor()
        if self.classes is None:
            raise ValueError("predict_proba needs a fit to one categorical response; pass slices='classes' to fit")
        return self._map_rows(predictor.compute_expectations, X, threads)

    def _require_numeric_models(self, method_name: str) -> list[NumericModel]:
        """Return the model of each response, or raise ValueError with the reason that `method_name` cannot be used."""
        predictor = self._require_predictor()
        if isinstance(predictor, LinkPredictor):
            raise _make_not_stored_error("the parameters of the conditional distribution of y")
        for model in predictor.models:
            if not isinstance(model, NumericModel):
                raise ValueError(
                    f"{method_name} needs a numeric y, but y is categorical, with the classes"
                    f" {summaries.format_list(model.decoder.classes.tolist())}; use predict_proba, or pass"
                    " slices='numbers' to fit if the labels are numbers"
                )
        return [model for model in predictor.models if isinstance(model, NumericModel)]

    def predict_quantiles(self, X: NewData, quantiles: ArrayLike, *, threads: int | None = None) -> NDArray[Any]:
        """Predict conditional quantiles of y. Requires ``method="auto"`` and a numeric response.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features), dict or list of dict
            Input data. Columns and keys are matched by name, and extra ones are ignored. A dict is one row.
        quantiles : float or array-like of shape (k,)
            Probabilities from 0 to 1. ``[0.05, 0.95]`` gives a 90% prediction interval.
        threads : int, optional
            Maximum number of threads. The default is the number of available CPUs.

        Returns
        -------
        ndarray of shape (n_samples, k), or (n_samples,) for a scalar
            The quantiles in the units of y, within the range of the training y. With several responses, the shape is
            (n_samples, n_responses, k). For censored y, a quantile beyond `horizon` is inf, or NaT for durations and
            dates.
        """
        models = self._require_numeric_models("predict_quantiles")
        probabilities = validate_probabilities(quantiles)

        def predict(inputs: FloatArray, draw_weights: FloatArray) -> NDArray[Any]:
            """Return the quantiles of each response."""
            return stack_responses([model.predict_quantiles(inputs, draw_weights, probabilities) for model in models])

        values = self._map_rows(predict, X, threads, len(models) * len(probabilities))
        return values if np.ndim(quantiles) else values[..., 0]

    def predict_cdf(self, X: NewData, thresholds: ArrayLike, *, threads: int | None = None) -> FloatArray:
        """Predict P(y <= threshold). Requires ``method="auto"`` and a numeric response.

        For censored y, 1 minus this is the survival function. Beyond `horizon`, it keeps its value there, which is a
        lower bound.

        Parameters
        ----------
        X : array-like, sparse matrix or DataFrame of shape (n_samples, n_features), dict or list of dict
            Input data. Columns and keys are matched by name, and extra ones are ignored. A dict is one row.
        thresholds : scalar or array-like of shape (k,)
            Values of y. They are dates or durations if y was.
        threads : int, optional
            Maximum number of threads. The default is the number of available CPUs.

        Returns
        -------
        ndarray of shape (n_samples, k), or (n_samples,) for a scalar
            The probabilities. With several responses, the shape is (n_samples, n_responses, k).
        """
        models = self._require_numeric_models("predict_cdf")
        model_thresholds = [(model, validate_thresholds(thresholds, model.origin)) for model in models]

        def predict(inputs: FloatArray, draw_weights: FloatArray) -> NDArray[Any]:
            """Return the probabilities for each response."""
            return stack_responses(
                [model.predict_cdf(inputs, draw_weights, values) for model, values in model_thresholds]
            )

        probabilities = self._map_rows(predict, X, threads, len(models) * np.size(thresholds))
        return probabilities if np.ndim(thresholds) else probabilities[..., 0]

    @property
    def horizon(self) -> Any:
        """The time up to which an automatic fit to censored y predicts: the last event time.

        Returns
        -------
        float, numpy.timedelta64, numpy.datetime64 or None
            In the units of y. None if y is not censored, or if the method does not predict.
        """
        model = self._predictor.models[0] if isinstance(self._predictor, Predictor) else None
        return model.horizon if isinstance(model, NumericModel) else None

    @property
    def marginal_effects(self) -> FloatArray:
        """The average change in the prediction with each column, in the units of y. Requires ``method="auto"``.

        For a numeric column, it is the change per standard deviation. For a level of a factor, it is relative to the
        average over the levels. The other columns are held at their observed values.

        Returns
        -------
        ndarray of shape (p,), (p, n_classes) or (p, n_responses)
            For classes, the changes in their probabilities. For dates and durations, in seconds.
        """
        self._require_predictor()
        if self._marginal_effects is None:
            raise _make_not_stored_error("the marginal effects")
        return self._marginal_effects

    def save(self, path: PathOrFile) -> None:
        """Write a checkpoint that `fastsdr.load` reads.

        Parameters
        ----------
        path : str, path-like or binary file object
            The destination. An existing file is replaced atomically and keeps its permissions. A file object is
            left open.
        """
        write_checkpoint(path, self)

    def __repr__(self) -> str:
        return summaries.format_fit(self)
