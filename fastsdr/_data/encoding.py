"""Encode input columns as numbers: expand factors and splines, and impute missing values. A fit stores this."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from .._typing import FloatArray, IntArray
from .column_blocks import MISSING_LEVEL, CategoricalColumn, ColumnBlock, LazyBlock, SparseBlock, format_label, to_dense
from .factors import Factor
from .input_types import ColumnIndexer, RowIndexer
from .labels import describe_case_variants
from .splines import Spline, make_basis_block
from .text_checks import MAX_QUOTED_LENGTH, check_text_levels, find_unparsable_label


def _read_imputed(
    block: ColumnBlock, imputed_values: FloatArray, rows: RowIndexer, columns: ColumnIndexer
) -> FloatArray:
    """Return `rows` and `columns` of `block`, with each NaN replaced by its column's entry in `imputed_values`."""
    values = to_dense(block, rows, columns)
    return np.where(np.isnan(values), imputed_values[columns], values)


def _read_missing_indicators(
    block: ColumnBlock, source_columns: IntArray, rows: RowIndexer, columns: ColumnIndexer
) -> NDArray[np.bool_]:
    """Return a mask of the missing values in `rows` and the columns `source_columns[columns]` of `block`."""
    return np.isnan(to_dense(block, rows, source_columns[columns]))


def _impute_block(block: ColumnBlock, imputed_values: FloatArray) -> ColumnBlock:
    """Return `block` with each NaN replaced by its column's entry in `imputed_values`, lazily unless it is sparse."""
    if isinstance(block, SparseBlock):
        matrix = block.matrix.copy()
        matrix.data = np.where(np.isnan(matrix.data), imputed_values[matrix.indices], matrix.data)
        return SparseBlock(matrix, block.row_indices)
    if isinstance(block, np.ndarray) and (block.dtype.kind != "f" or not np.isnan(block.max(initial=0))):
        return block
    return LazyBlock(block.shape, partial(_read_imputed, block, imputed_values))


@dataclass(frozen=True)
class Encoding:
    """Map `p` input columns to numeric encoded columns.

    Each factor is replaced by its indicators, in the same position. The missing-value indicators of
    `missing_indicator_columns` follow the input columns, and the basis columns of `splines` come last.
    """

    p: int
    names: tuple[str, ...] | None  # of the input columns
    factors: tuple[Factor, ...] = ()
    # None if missing values are not imputed. An entry is None if its column had no missing value.
    imputed_values: tuple[float | None, ...] | None = None
    missing_indicator_columns: tuple[int, ...] = ()
    unobserved_columns: tuple[int, ...] = ()  # read as numeric because every value was missing
    splines: tuple[Spline, ...] = ()  # by increasing column

    @cached_property
    def factors_by_column(self) -> dict[int, Factor]:
        """The factors, keyed by input column index."""
        return {factor.column: factor for factor in self.factors}

    @cached_property
    def source_columns(self) -> IntArray:
        """The index of the input column that each encoded column comes from."""
        widths = np.ones(self.p, np.int64)
        widths[list(self.factors_by_column)] = [len(factor.groups) for factor in self.factors]
        basis_sources = [spline.column for spline in self.splines for _ in range(spline.width)]
        appended_sources = np.array([*self.missing_indicator_columns, *basis_sources], np.int64)
        return np.concatenate([np.repeat(np.arange(self.p), widths), appended_sources])

    @cached_property
    def basis_start(self) -> int:
        """The number of encoded columns before the basis columns of the splines."""
        return len(self.source_columns) - sum(spline.width for spline in self.splines)

    @cached_property
    def spline_indices(self) -> list[IntArray]:
        """For each spline, the indices of its encoded columns: the linear term, and then the basis."""
        starts = accumulate((spline.width for spline in self.splines), initial=self.basis_start)
        return [
            np.r_[self.start_indices[spline.column], start : start + spline.width]
            for spline, start in zip(self.splines, starts)
        ]

    @cached_property
    def start_indices(self) -> IntArray:
        """The index of the first encoded column of each input column."""
        return np.unique(self.source_columns, return_index=True)[1]

    def get_factor_slice(self, factor: Factor) -> slice:
        """Return the slice of the encoded columns that hold the indicators of `factor`."""
        start = int(self.start_indices[factor.column])
        return slice(start, start + len(factor.groups))

    @cached_property
    def is_indicator(self) -> NDArray[np.bool_]:
        """A mask of the encoded columns that indicate a level or a missing value."""
        mask = np.isin(self.source_columns, list(self.factors_by_column))
        mask[self.basis_start - len(self.missing_indicator_columns) : self.basis_start] = True
        return mask

    def extend_to_basis(self, mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return the 2-D `mask` of encoded values, in which each basis column has the mask of its linear term."""
        if not self.splines:
            return mask
        return mask[:, np.r_[: self.basis_start, self.start_indices[self.source_columns[self.basis_start :]]]]

    def get_column_name(self, column: int) -> str:
        """Return the name of input column `column`, which is "x0", "x1", ... if X has no names."""
        return self.names[column] if self.names else f"x{column}"

    @cached_property
    def encoded_names(self) -> tuple[str, ...] | None:
        """The names of the encoded columns, such as "color=red", or None if they are the unnamed input columns."""
        if not (self.names or self.missing_indicator_columns or self.splines):
            return None
        names = []
        for j in range(self.p):
            name = self.get_column_name(j)
            if factor := self.factors_by_column.get(j):
                names += [f"{name}={group_name}" for group_name in factor.get_group_names()]
            else:
                names.append(name)
        names += [f"{self.get_column_name(j)}=(missing)" for j in self.missing_indicator_columns]
        for spline in self.splines:
            names += [f"{self.get_column_name(spline.column)}=(spline {j + 1})" for j in range(spline.width)]
        return tuple(names)

    def attach_neutral_values(self, mean: FloatArray) -> Encoding:
        """Return a copy that uses the fitted `mean` for unknown levels, and to impute columns that were complete."""
        factors = tuple(
            factor._replace(proportions=tuple(mean[self.get_factor_slice(factor)].tolist())) for factor in self.factors
        )
        column_means = mean[self.start_indices].tolist()
        imputed_values = self.imputed_values and tuple(
            column_mean if value is None else value for value, column_mean in zip(self.imputed_values, column_means)
        )
        return replace(self, factors=factors, imputed_values=imputed_values)

    def match_numbers(self, numbers: list[float], factor: Factor) -> list[str | float]:
        """Return `numbers`, with each replaced by the level of `factor` that has its value, if there is one."""
        level_by_number = factor.get_levels_by_number()
        if numbers and not level_by_number and (observed := factor.get_observed_levels()):
            name = self._describe_column(factor.column)
            raise TypeError(
                f"{name} held labels such as {observed[0]!r} before, but now holds {format_label(numbers[0])}"
            )
        return [level_by_number.get(number, number) for number in numbers]

    def _to_categorical(self, block: ColumnBlock, factor: Factor) -> CategoricalColumn:
        """Convert the numeric `block` to levels of `factor`, matched by numeric value.

        A factor can arrive as numbers: a column of missing values has no type, and a file may lose a categorical dtype.
        """
        values = to_dense(block)[:, 0]
        numbers, codes = np.unique(values, return_inverse=True)
        levels = self.match_numbers(numbers[~np.isnan(numbers)].tolist(), factor)
        return CategoricalColumn.from_codes(np.where(np.isnan(values), -1, codes), levels)

    def _to_numeric(self, labels: CategoricalColumn, name: str) -> FloatArray:
        """Convert `labels`, in a column that must be numeric, to NaN. Raise an error unless every label is missing."""
        values = to_dense(labels)
        if len(labeled_rows := np.flatnonzero(values == 0)):
            cell = find_unparsable_label(labels)
            check_text_levels(labels.levels, name, cell)
            example = labels.levels[labels.codes[labeled_rows[0]]][:MAX_QUOTED_LENGTH]
            description = f"{cell.text!r} at {cell.location}" if cell else repr(example)
            raise TypeError(f"{name} held numbers before, but now holds {description}")
        return values

    def _iterate_blocks(self, blocks: Sequence[ColumnBlock]) -> Iterator[tuple[int, ColumnBlock]]:
        """Yield the index of the first input column of each of `blocks`, and the block."""
        return zip(accumulate((block.shape[1] for block in blocks), initial=0), blocks)

    def _describe_column(self, column: int) -> str:
        """Return the name of input column `column` for messages."""
        return f"column {self.get_column_name(column)!r} of X"

    def match_levels(self, blocks: Sequence[ColumnBlock]) -> list[ColumnBlock]:
        """Return the input `blocks`, with the labels of each factor spelled as its levels are."""
        return [
            self.factors_by_column[column].match_levels(block)
            if column in self.factors_by_column and isinstance(block, CategoricalColumn)
            else block
            for column, block in self._iterate_blocks(blocks)
        ]

    def describe_unseen_levels(self, blocks: Sequence[ColumnBlock]) -> list[str]:
        """Return a description of each input column in `blocks` in which most rows have a level that is unobserved."""
        descriptions = []
        for column, block in self._iterate_blocks(blocks):
            name = self._describe_column(column)
            factor = self.factors_by_column.get(column)
            if factor and not isinstance(block, CategoricalColumn):
                block = self._to_categorical(block, factor)
            if not isinstance(block, CategoricalColumn):
                continue
            known_levels = {MISSING_LEVEL, *(factor.get_observed_levels() if factor else ())}
            if known_levels.issuperset(block.levels):
                continue
            is_unseen = np.array([level not in known_levels for level in block.levels])[block.codes]
            if 2 * (unseen_count := np.count_nonzero(is_unseen)) > len(is_unseen):
                example = block.levels[block.codes[is_unseen.argmax()]][:MAX_QUOTED_LENGTH]
                descriptions.append(
                    f"{name} has levels that the fit has not seen, such as {example!r}, in {unseen_count:,} of"
                    f" {len(is_unseen):,} rows"
                )
        return descriptions

    def describe_case_variants(self) -> list[str]:
        """Return one note for each factor that has levels that differ only in letter case."""
        return [
            note
            for factor in self.factors
            for note in describe_case_variants(factor.get_observed_levels(), self._describe_column(factor.column))
        ]

    def encode(self, blocks: Sequence[ColumnBlock]) -> list[ColumnBlock]:
        """Return the blocks of the encoded columns, given the `blocks` of the input columns."""
        encoded_blocks: list[ColumnBlock] = []
        indicator_blocks: list[ColumnBlock] = []
        basis_blocks: list[ColumnBlock] = []
        spline_columns = [spline.column for spline in self.splines]
        imputed_values = None if self.imputed_values is None else np.array(self.imputed_values, np.float64)
        indicator_columns = np.array(self.missing_indicator_columns, np.int64)
        for start, block in self._iterate_blocks(blocks):
            stop = start + block.shape[1]
            name = self._describe_column(start)
            if factor := self.factors_by_column.get(start):
                labels = block if isinstance(block, CategoricalColumn) else self._to_categorical(block, factor)
                encoded_blocks.append(factor.encode(labels, imputed_values is not None, name))
                continue
            if isinstance(block, CategoricalColumn):
                block = (
                    np.full(block.shape, np.nan) if start in self.unobserved_columns else self._to_numeric(block, name)
                )
            if imputed_values is None or np.isnan(imputed_values[start:stop]).all():
                encoded_blocks.append(block)
            else:
                encoded_blocks.append(_impute_block(block, imputed_values[start:stop]))
            if splines := self.splines[bisect_left(spline_columns, start) : bisect_left(spline_columns, stop)]:
                basis_blocks.append(make_basis_block(encoded_blocks[-1], start, splines))
            if len(indicator_columns):
                columns = indicator_columns[(start <= indicator_columns) & (indicator_columns < stop)]
                if len(columns):
                    read = partial(_read_missing_indicators, block, columns - start)
                    indicator_blocks.append(LazyBlock((block.shape[0], len(columns)), read))
        return encoded_blocks + indicator_blocks + basis_blocks

    def get_levels(self) -> dict[str, tuple[str | None, ...]]:
        """Return the levels of each factor, keyed by column name, with None for the missing level."""
        return {
            self.get_column_name(factor.column): tuple(
                None if level == MISSING_LEVEL else level for group in factor.groups for level in group
            )
            for factor in self.factors
        }
