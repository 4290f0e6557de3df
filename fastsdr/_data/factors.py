"""Decide which text columns are factors and which of their levels get a column, and build their indicator rows."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_array

from .._typing import FloatArray
from .column_blocks import MISSING_LEVEL, CategoricalColumn, SparseBlock
from .labels import group_by_casefold, normalize_text
from .text_checks import (
    CATEGORICAL_ADVICE,
    MAX_QUOTED_LENGTH,
    MAX_SMALL_LEVEL_COUNT,
    UnparsableCell,
    check_text_levels,
    find_unparsable_label,
)

MIN_LEVEL_SIZE = 5  # Minimum row count for a level to get its own column, unless the typical level is smaller.
MAX_LEVEL_COUNT = 1000  # Maximum number of text levels with at least MIN_LEVEL_SIZE rows.
MAX_STREAM_LEVEL_COUNT = 100_000  # Maximum number of text levels that a stream counts.


def _parse_level_number(level: str) -> float:
    """Parse `level` as a boolean, an integer or a float, or raise ValueError."""
    if level in ("False", "True"):
        return level == "True"
    return int(level) if level.lstrip("-").isdecimal() else float(level)


class Factor(NamedTuple):
    """Encode one input column as one indicator per group of levels. Rare levels are pooled in the last group."""

    column: int
    groups: tuple[tuple[str, ...], ...]
    # The weighted proportion of each group. This is the neutral row, which encodes a level that is in no group.
    # It is empty if such a level is an error.
    proportions: tuple[float, ...]
    neutral_levels: tuple[str, ...] = ()  # observed levels that are too rare, even together, to form a group

    def get_observed_levels(self) -> list[str]:
        """Return the levels that the fit has seen, other than the missing level."""
        proportions = self.proportions or (1.0,) * len(self.groups)
        groups = [group for group, proportion in zip(self.groups, proportions) if proportion]
        return [level for group in (*groups, self.neutral_levels) for level in group if level != MISSING_LEVEL]

    def get_levels_by_number(self) -> dict[float, str]:
        """Return the levels in `groups` that spell a number or a boolean, keyed by its value."""
        level_by_number: dict[float, str] = {}
        for group in self.groups:
            for level in group:
                with suppress(ValueError):
                    level_by_number.setdefault(_parse_level_number(level), level)
        return level_by_number

    def match_levels(self, labels: CategoricalColumn) -> CategoricalColumn:
        """Return `labels` with each unknown level renamed to the known level that it is a spelling of, if any.

        A level that differs in letter case must match exactly one known level. It does not match while the levels are
        being declared, which is when `proportions` is empty.
        """
        known_levels = {MISSING_LEVEL, *self.neutral_levels}.union(*self.groups)
        if known_levels.issuperset(labels.levels):
            return labels
        level_by_text = {normalize_text(level): level for level in sorted(known_levels, reverse=True)}
        case_groups = group_by_casefold(self.get_observed_levels() if self.proportions else ())
        level_by_casefold = {key: group[0] for key, group in case_groups.items() if len(group) == 1}
        levels = [level_by_text.get(level, level_by_casefold.get(level.casefold(), level)) for level in labels.levels]
        return CategoricalColumn(labels.codes, levels, labels.is_declared, labels.source_codes)

    def get_group_names(self) -> list[str]:
        """Return the display name of each group: its level, "(missing)" or "(rare)"."""
        return [(group[0] or "(missing)") if len(group) == 1 else "(rare)" for group in self.groups]

    def make_indicator_rows(self, levels: list[str], impute: bool) -> csr_array:
        """Return a CSR matrix with the indicator row of each of `levels`.

        A level in no group, or in a group with proportion 0, gets the neutral row. The missing level gets NaN unless
        `impute` is true.
        """
        proportions = self.proportions or (1.0,) * len(self.groups)
        group_by_level = {level: j for j, group in enumerate(self.groups) if proportions[j] for level in group}
        values: list[float] = []
        column_indices: list[int] = []
        row_starts = [0]
        for level in levels:
            if level == MISSING_LEVEL and not impute:
                values.append(np.nan)
                column_indices.append(0)
            elif level in group_by_level:
                values.append(1.0)
                column_indices.append(group_by_level[level])
            else:
                values += proportions
                column_indices += range(len(proportions))
            row_starts.append(len(values))
        arrays = np.array(values), np.array(column_indices, np.int32), np.array(row_starts, np.int32)
        return csr_array(arrays, (len(levels), len(proportions)))

    def encode(self, labels: CategoricalColumn, impute: bool, name: str) -> SparseBlock:
        """Return the indicators of `labels` as a sparse block. `name` identifies the column in error messages."""
        known_levels = {MISSING_LEVEL}.union(*self.groups)
        unknown_codes = [code for code, level in enumerate(labels.levels) if level not in known_levels]
        if unknown_codes and not self.proportions and len(used_codes := np.intersect1d(unknown_codes, labels.codes)):
            raise ValueError(
                f"{name} holds the level {labels.levels[used_codes[0]]!r}, which was not declared; give the first batch"
                " a categorical with all levels, or use fit_batches"
            )
        if len(unknown_codes) < 2:
            return SparseBlock(self.make_indicator_rows(labels.levels, impute), labels.codes)
        merged_codes = np.arange(len(labels.levels))
        merged_codes[unknown_codes] = unknown_codes[0]  # All unknown levels share one neutral row.
        kept_codes, row_by_code = np.unique(merged_codes, return_inverse=True)
        matrix = self.make_indicator_rows([labels.levels[code] for code in kept_codes], impute)
        return SparseBlock(matrix, row_by_code.astype(labels.codes.dtype)[labels.codes])


class LevelCounts(NamedTuple):
    """Hold the row count and the total weight of each observed level of one column."""

    row_counts: dict[str, int]
    weights: dict[str, float]
    is_declared: bool
    unparsable_cell: UnparsableCell | None = None  # for the error that the column holds numbers as text

    @classmethod
    def from_column(
        cls,
        labels: CategoricalColumn,
        weights: FloatArray,
        weight_scale: float,
        tie_breakers: Iterable[FloatArray],
        frequencies: FloatArray,
    ) -> Self:
        """Count the levels of `labels` over the rows with positive weight, in order of decreasing row count.

        Levels with equal counts are ordered by their sums of `tie_breakers`, so that their names have no effect.
        `frequencies` is empty, or holds the number of observations with positive weight in each row.
        """
        levels = list(dict.fromkeys(labels.levels))
        codes = labels.codes
        if len(levels) < len(labels.levels):  # Some labels became equal when they were normalized.
            code_by_level = {level: code for code, level in enumerate(levels)}
            codes = np.array([code_by_level[level] for level in labels.levels])[codes]
        counts = frequencies if len(frequencies) else weights > 0 if len(weights) else None
        row_counts = np.bincount(codes, counts, len(levels)).astype(np.int64)
        weight_sums = weight_scale * (
            row_counts if counts is None else np.bincount(codes, weights if len(weights) else None, len(levels))
        )
        sort_keys: list[NDArray[Any]] = [-row_counts]
        is_frequent = row_counts >= min(MIN_LEVEL_SIZE, max(_compute_typical_level_size(row_counts.tolist()), 2))
        tie_breakers = iter(tie_breakers)
        while len(set(zip(*(key[is_frequent].tolist() for key in sort_keys)))) < is_frequent.sum():
            if (tie_breaker := next(tie_breakers, None)) is None:
                break
            sums = np.bincount(codes, tie_breaker if counts is None else tie_breaker * counts, len(levels))
            sort_keys.append((sums / (abs(sums).max() or 1.0)).round(9))
        order = [code for code in np.lexsort(sort_keys[::-1]).tolist() if row_counts[code]]
        return cls(
            row_counts={levels[code]: int(row_counts[code]) for code in order},
            weights={levels[code]: float(weight_sums[code]) for code in order},
            is_declared=labels.is_declared,
            unparsable_cell=None if labels.is_declared else find_unparsable_label(labels),
        )

    def merge(self, other: LevelCounts) -> LevelCounts:
        """Return the sums of the counts and weights of `self` and `other`, by level."""
        row_counts = Counter(self.row_counts)
        row_counts.update(other.row_counts)
        weights = Counter(self.weights)
        weights.update(other.weights)
        cell = self.unparsable_cell or other.unparsable_cell
        return LevelCounts(
            row_counts, dict(weights), self.is_declared and other.is_declared, cell and cell.mark_batch_relative()
        )

    def check_is_factor(self, name: str) -> None:
        """Raise ValueError if the levels of column `name` look like numbers, dates, identifiers or free text."""
        sizes = [row_count for level, row_count in self.row_counts.items() if level != MISSING_LEVEL]
        if not self.is_declared:
            check_text_levels(self.row_counts, name, self.unparsable_cell)
        if len(sizes) < 2:
            return
        typical_size = _compute_typical_level_size(sizes)
        total_count = sum(sizes) + self.row_counts.get(MISSING_LEVEL, 0)
        has_too_many_levels = (
            (typical_size < MIN_LEVEL_SIZE and len(sizes) > MAX_SMALL_LEVEL_COUNT)
            or sum(size >= MIN_LEVEL_SIZE for size in sizes) > MAX_LEVEL_COUNT
            or len(sizes) > MAX_STREAM_LEVEL_COUNT
        )
        is_mostly_missing = len(sizes) <= MAX_SMALL_LEVEL_COUNT and 2 * sum(sizes) < total_count
        if (typical_size == 1 and not is_mostly_missing) or (has_too_many_levels and not self.is_declared):
            example = next(level for level in self.row_counts if level != MISSING_LEVEL)[:MAX_QUOTED_LENGTH]
            raise ValueError(
                f"{name} has {len(sizes):,} different values in {total_count:,} rows, such as {example!r}, so it looks"
                " like an identifier or free text; drop it, or pass it as clusters"
                + ("" if typical_size == 1 else f", {CATEGORICAL_ADVICE}")
            )

    def to_factor(self, column: int) -> Factor:
        """Return the factor for input column `column`, with its groups in order of decreasing row count.

        Rare levels are pooled in a last group. If that group is still rare, it is omitted and its levels are neutral.
        """
        levels = sorted(self.row_counts, key=lambda level: -self.row_counts[level])
        min_size = min(MIN_LEVEL_SIZE, _compute_typical_level_size(self.row_counts.values()))
        groups: list[tuple[str, ...]] = [(level,) for level in levels if self.row_counts[level] >= min_size]
        rare_levels = tuple(levels[len(groups) :])
        if sum(self.row_counts[level] for level in rare_levels) >= min_size:
            groups.append(rare_levels)
            rare_levels = ()
        weights = np.array([sum(self.weights[level] for level in group) for group in groups])
        return Factor(column, tuple(groups), tuple((weights / weights.sum()).tolist()), rare_levels)


def _compute_typical_level_size(sizes: Iterable[int]) -> int:
    """Return the size of the level that contains the median row, when rows are sorted by their level's size."""
    sorted_sizes = sorted(sizes)
    cumulative_sizes = list(accumulate(sorted_sizes))
    return sorted_sizes[min(bisect_right(cumulative_sizes, cumulative_sizes[-1] / 2), len(sorted_sizes) - 1)]
