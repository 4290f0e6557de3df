"""Compute the mergeable level counts, missing-value statistics and quantiles that determine an `Encoding`."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from .._kernels.quantiles import compute_quantiles
from .._typing import FloatArray
from .column_blocks import ALL, MISSING_LEVEL, CategoricalColumn, SparseBlock, iterate_column_chunks, to_dense
from .encoding import Encoding
from .factors import MAX_STREAM_LEVEL_COUNT, MIN_LEVEL_SIZE, Factor, LevelCounts
from .response import Response
from .splines import NO_ROW_COUNTS, QuantileSummary, Spline
from .table import ColumnSchema, Table
from .text_checks import check_text_levels, find_unparsable_label

MAX_TIE_BREAK_COLUMNS = 12  # Maximum number of columns of X used to order levels with equal row counts.


def _compute_median(values: FloatArray, weights: FloatArray) -> float:
    """Return the weighted median of `values`. Empty `weights` means equal weights."""
    total_weight = weights.sum() if len(weights) else len(values)
    return float(compute_quantiles(values, weights, np.array([total_weight / 2])).values[0])


class MissingValueStatistics(NamedTuple):
    """Hold the count and weight of one column's missing values, and each batch's median of the observed values."""

    missing_count: int
    missing_weight: float
    medians: tuple[float, ...]
    weights: tuple[float, ...]  # the total weight of the observed values behind each median

    @classmethod
    def from_column(cls, values: FloatArray, weights: FloatArray, weight_scale: float, row_counts: FloatArray) -> Self:
        """Compute the statistics of one batch of `values`, ignoring rows with zero weight.

        `row_counts` is as in `Dataset`.
        """
        if len(weights):
            values = values[weights > 0]
            weights = weights[weights > 0]
        is_missing = np.isnan(values)
        missing_count = int(is_missing.sum())
        if len(weights):
            observed_weights = weights[~is_missing]
            missing_weight = float(weights[is_missing].sum())
            observed_weight = float(observed_weights.sum())
        else:
            observed_weights = weights
            missing_weight = float(missing_count)
            observed_weight = float(len(values) - missing_count)
        if len(row_counts):
            missing_count = int(row_counts[row_counts > 0] @ is_missing)
        if is_missing.all():
            return cls(missing_count, weight_scale * missing_weight, (), ())
        median = _compute_median(values[~is_missing], observed_weights)
        return cls(missing_count, weight_scale * missing_weight, (median,), (weight_scale * observed_weight,))

    def merge(self, other: MissingValueStatistics) -> MissingValueStatistics:
        """Return the statistics of the batches of `self` and `other` together."""
        return MissingValueStatistics(
            self.missing_count + other.missing_count,
            self.missing_weight + other.missing_weight,
            self.medians + other.medians,
            self.weights + other.weights,
        )

    def compute_imputed_value(self) -> float:
        """Return the weighted median of the batch medians, or 0 if no value was observed."""
        return _compute_median(np.array(self.medians), np.array(self.weights)) if self.medians else 0.0

    def to_level_counts(self) -> LevelCounts:
        """Return the counts of a factor whose only level is the missing level."""
        return LevelCounts({MISSING_LEVEL: self.missing_count}, {MISSING_LEVEL: self.missing_weight}, is_declared=True)


def _iterate_tie_breakers(X: Table, y: tuple[Response, ...], row_counts: FloatArray) -> Iterator[FloatArray]:
    """Yield vectors with one value per row, whose sums order levels that have equal row counts.

    The values do not depend on level names, except for those of categorical responses, which therefore come last.
    """
    yield from (response.values for response in y if not response.is_categorical)
    for block in X.blocks[:MAX_TIE_BREAK_COLUMNS]:
        if isinstance(block, CategoricalColumn):
            yield np.bincount(block.codes, row_counts if len(row_counts) else None)[block.codes] + 0.0
        else:
            yield np.nan_to_num(to_dense(block, ALL, slice(1))[:, 0].astype(np.float64), posinf=0, neginf=0)
    yield from (response.values for response in y if response.is_categorical)


class EncodingStatistics(NamedTuple):
    """Hold the level counts, missing-value statistics and quantile summaries of X, keyed by input column index."""

    schema: ColumnSchema
    row_count: int
    level_counts: dict[int, LevelCounts]
    missing_statistics: dict[int, MissingValueStatistics] | None = None  # None unless missing values are imputed
    quantile_summaries: dict[int, QuantileSummary] | None = None  # of the dense numeric columns, for splines

    @classmethod
    def from_table(
        cls,
        X: Table,
        y: tuple[Response, ...],
        weights: FloatArray,
        weight_scale: float,
        impute: bool,
        splines: bool = False,
        row_counts: FloatArray = NO_ROW_COUNTS,
    ) -> Self:
        """Count the levels of the unencoded `X` and, if `impute`, its missing values. `y` only breaks ties.

        If `splines` is true, also summarize the quantiles of each dense numeric column. `row_counts` is as in
        `Dataset`.
        """
        level_counts = {}
        missing_statistics = {}
        summaries = {}
        has_missing = X.nonfinite.columns if impute else np.zeros(X.p, bool)
        for block, columns in X.iterate_blocks():
            if isinstance(block, CategoricalColumn):
                tie_breakers = _iterate_tie_breakers(X, y, row_counts)
                level_counts[columns.start] = LevelCounts.from_column(
                    block, weights, weight_scale, tie_breakers, row_counts
                )
                continue
            if splines and not isinstance(block, SparseBlock):
                column_values = (values for chunk in iterate_column_chunks(block) for values in chunk.T)
                for j, values in enumerate(column_values, columns.start):
                    summaries[j] = QuantileSummary.from_column(values, weights, weight_scale, row_counts)
            for j in np.flatnonzero(has_missing[columns]).tolist():
                values = to_dense(block, ALL, slice(j, j + 1))[:, 0].astype(np.float64)
                statistics = MissingValueStatistics.from_column(values, weights, weight_scale, row_counts)
                missing_statistics[columns.start + j] = statistics
        row_count = int(np.count_nonzero(weights)) if len(weights) else X.n
        row_count = int(row_counts.sum()) if len(row_counts) else row_count
        return cls(X.schema, row_count, level_counts, missing_statistics if impute else None, summaries or None)

    def _describe_column(self, column: int) -> str:
        """Return the name of input column `column` for error messages."""
        return f"column {self.schema.format_column(column)} of X"

    def _get_level_counts(self, column: int, reference_counts: LevelCounts) -> LevelCounts:
        """Return the level counts of `column`, which is a factor with `reference_counts` in some batch.

        A column with only missing values has been read as numeric. Any other numeric column is an error.
        """
        if column in self.level_counts:
            return self.level_counts[column]
        statistics = (self.missing_statistics or {}).get(column)
        if statistics and statistics.missing_count == self.row_count:
            return statistics.to_level_counts()
        name = self._describe_column(column)
        cell = reference_counts.unparsable_cell
        check_text_levels(reference_counts.row_counts, name, cell and cell.mark_batch_relative())
        example = next(iter(reference_counts.row_counts))
        raise TypeError(f"{name} holds numbers in some batches, and {example!r} in others")

    def merge(self, other: EncodingStatistics) -> EncodingStatistics:
        """Return the statistics of the rows of `self` and `other` together."""
        level_counts = {}
        for column, reference_counts in sorted((self.level_counts | other.level_counts).items()):
            counts = self._get_level_counts(column, reference_counts)
            counts = counts.merge(other._get_level_counts(column, reference_counts))
            if len(counts.row_counts) > MAX_STREAM_LEVEL_COUNT + 1:
                counts.check_is_factor(self._describe_column(column))
            level_counts[column] = counts
        missing_statistics = None
        if self.missing_statistics is not None and other.missing_statistics is not None:
            missing_statistics = self.missing_statistics | other.missing_statistics
            for j in self.missing_statistics.keys() & other.missing_statistics.keys():
                missing_statistics[j] = self.missing_statistics[j].merge(other.missing_statistics[j])
        summaries = dict(self.quantile_summaries or {})
        for j, summary in (other.quantile_summaries or {}).items():
            summaries[j] = summaries[j].merge(summary) if j in summaries else summary
        row_count = self.row_count + other.row_count
        return EncodingStatistics(self.schema, row_count, level_counts, missing_statistics, summaries or None)

    def reorder_columns(self, schema: ColumnSchema) -> EncodingStatistics:
        """Return the level counts keyed by the indices in `schema`, which has the same columns in another order."""
        assert schema.names and self.schema.names
        level_counts = {schema.names.index(self.schema.names[j]): counts for j, counts in self.level_counts.items()}
        return EncodingStatistics(schema, self.row_count, level_counts)

    def _iterate_splines(self) -> Iterator[Spline]:
        """Yield the spline of each summarized column that has enough distinct values, by increasing column."""
        for j, summary in sorted((self.quantile_summaries or {}).items()):
            missing = (self.missing_statistics or {}).get(j, MissingValueStatistics(0, 0.0, (), ()))
            if spline := summary.to_spline(j, missing.compute_imputed_value(), missing.missing_weight):
                yield spline

    def to_encoding(self) -> Encoding:
        """Validate the factors, and return the encoding with its imputed values, indicators and splines."""
        factors = list[Factor]()
        for column, counts in self.level_counts.items():
            counts.check_is_factor(self._describe_column(column))
            factors.append(counts.to_factor(column))
        splines = tuple(self._iterate_splines())
        if self.missing_statistics is None:
            return Encoding(self.schema.p, self.schema.names, tuple(factors), splines=splines)
        numeric_statistics = {
            j: statistics for j, statistics in sorted(self.missing_statistics.items()) if j not in self.level_counts
        }
        imputed_values = tuple(
            numeric_statistics[j].compute_imputed_value() if j in numeric_statistics else None
            for j in range(self.schema.p)
        )
        indicator_columns = tuple(
            j
            for j, statistics in numeric_statistics.items()
            if MIN_LEVEL_SIZE <= statistics.missing_count < self.row_count
        )
        unobserved_columns = tuple(
            j for j, statistics in numeric_statistics.items() if statistics.missing_count == self.row_count
        )
        return Encoding(
            self.schema.p,
            self.schema.names,
            tuple(factors),
            imputed_values,
            indicator_columns,
            unobserved_columns,
            splines,
        )


def make_declared_encoding(X: Table) -> Encoding:
    """Return an encoding with exactly one indicator per declared level of `X`, for a single-pass stream."""
    factors = []
    for block, columns in X.iterate_blocks():
        if isinstance(block, CategoricalColumn):
            name = f"column {X.schema.format_column(columns.start)} of X"
            levels = sorted(set(block.levels) - {MISSING_LEVEL})
            if not (block.is_declared and levels):
                check_text_levels(levels, name, find_unparsable_label(block))
                raise TypeError(
                    f"{name} holds text, such as {block.levels[-1]!r}, whose levels a single pass cannot determine;"
                    " make it a categorical that declares all levels, or use fit_batches"
                )
            factors.append(Factor(columns.start, tuple((level,) for level in levels), proportions=()))
    return Encoding(X.p, X.names, tuple(factors))
