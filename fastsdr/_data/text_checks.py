"""Detect numbers and dates that are stored as text, which must not be read as levels or classes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from .column_blocks import MISSING_LEVEL, CategoricalColumn
from .input_types import IndexArray
from .labels import normalize_text

MAX_SMALL_LEVEL_COUNT = 20  # Maximum number of text levels if the typical level has few rows.
INSPECTED_LEVEL_COUNT = 200  # Maximum number of levels inspected to detect numbers or dates stored as text.
MAX_QUOTED_LENGTH = 60  # Maximum number of characters of a value in an error message.

_SIGN = r"[-+\u2212(<>=~']*"
_CURRENCY = r"(?:[A-Z]{0,3}[$\u00a2-\u00a5\u20a0-\u20bf]|USD|EUR|GBP|CHF)?"
_DIGITS = r"[.,]?\d[\d.,'\u2019_\s]*(?:e[-+]?\d+)?"
_NUMBER = re.compile(rf"\"?{_SIGN}\s?{_CURRENCY}\s?{_SIGN}\"?{_DIGITS}{_CURRENCY}[%)\-\"]*", re.IGNORECASE)
_NUMBER_WITH_UNIT = re.compile(rf"{_SIGN}(\D*?){_DIGITS}(\D*)")
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    "|nov(?:ember)?|dec(?:ember)?)"
)
_DATE = re.compile(
    rf"\d+([-/.])\d\d?\1\d+\b|(?:19|20)\d\d[-/]\d\d$|\d\d?/(?:19|20)\d\d$|\d\d?:\d\d(?::\d\d|\s?[ap]m|$)"
    rf"|(?:[a-z]+,? )?(?:\d\d?\w*\W*{_MONTH}\W*\d+|{_MONTH}\W+\d+)",
    re.IGNORECASE,
)
_PLAIN_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?", re.IGNORECASE)
_INTEGER = re.compile(r"-?\d+")
_BAND = re.compile(r"[<>\u2264\u2265].*\d.*|\D*\d[\d.,]*\D?\s?(?:\+|(?:[-\u2013]|to)\s?\D?\d[\d.,]*\D*)")
_MISSING_MARKER = re.compile(r"[-\u2013\u2014.?*]+|n[./]?a\.?|nan|null|\\n|#.+[!?]|#n/a", re.IGNORECASE)
CATEGORICAL_ADVICE = "or make it a categorical if it is a factor"


def is_numeric_text(text: str) -> bool:
    """Return whether `text` is a formatted number, with optional sign, currency, separators or percent sign."""
    return bool(_NUMBER.fullmatch(text))


def _are_measurements(levels: list[str]) -> bool:
    """Return whether `levels` is numerous and mostly numbers with one unit suffix, such as "72.5 kg"."""
    affix_counts = Counter(match.groups() for level in levels if (match := _NUMBER_WITH_UNIT.fullmatch(level)))
    threshold = max(MAX_SMALL_LEVEL_COUNT, len(levels) / 2)
    return any(not prefix and count > threshold for (prefix, _), count in affix_counts.items())


class UnparsableCell(NamedTuple):
    """Hold the first value of a text column that is not a plain number, and its location, such as "row 7"."""

    text: str
    location: str

    def mark_batch_relative(self) -> UnparsableCell:
        """Return a copy whose location states that the row index is relative to a batch."""
        suffix = " of its batch"
        return self._replace(location=self.location.removesuffix(suffix) + suffix)


def _is_unparsable(level: str) -> bool:
    """Return whether `level` is neither missing nor a plain number."""
    return level != MISSING_LEVEL and not _PLAIN_NUMBER.fullmatch(level.strip())


def find_unparsable_cell(
    levels: Sequence[str], codes: IndexArray, rows: IndexArray | None = None
) -> UnparsableCell | None:
    """Return the first of `levels[codes]` that is neither missing nor a plain number, or None.

    `rows` holds the caller's row index for each of `codes`, if they differ from 0, 1, ...
    """
    index = 0
    if not (len(codes) and _is_unparsable(levels[codes[0]])):  # In most text columns, the first value is unparsable.
        if not (mask := np.array(list(map(_is_unparsable, levels)))[codes]).any():
            return None
        index = int(mask.argmax())
    return UnparsableCell(levels[codes[index]][:MAX_QUOTED_LENGTH], f"row {index if rows is None else rows[index]}")


def _make_numeric_text_error(name: str, example: str, cell: UnparsableCell | None, advice: str) -> ValueError:
    """Return the error that `name` holds numbers as text, such as `example`, and that `cell` does not parse."""
    detail = f"; the first value that does not parse is {cell.text!r} at {cell.location}" if cell else ""
    return ValueError(
        f"{name} holds numbers as text, such as {example[:MAX_QUOTED_LENGTH]!r}{detail}; read it as numbers, with its"
        f" decimal separator and missing-value markers and without units, {advice}"
    )


def _find_numeric_class(levels: list[str]) -> str | None:
    """Return one of the class `levels` if they look like numbers stored as text, and otherwise None.

    Integers are common class labels, and so are a few numbers of any format that include no missing-value marker.
    """
    normalized = list(map(normalize_text, levels))
    numbers = list(filter(is_numeric_text, normalized))
    if len(levels) <= MAX_SMALL_LEVEL_COUNT:
        marker_count = sum(bool(_MISSING_MARKER.fullmatch(level)) for level in normalized)
        return numbers[0] if len(numbers) > 1 and 0 < marker_count == len(levels) - len(numbers) else None
    # Padded integers, such as " 12", are what a CSV reader leaves of a numeric column.
    if all(map(_INTEGER.fullmatch, normalized)) and 2 * sum(map(str.__eq__, levels, normalized)) > len(levels):
        return None
    if 2 * len(numbers) >= len(levels):
        return numbers[0]
    return normalized[len(levels) // 2] if _are_measurements(normalized) else None


def check_class_labels(levels: list[str], codes: IndexArray, rows: IndexArray | None, name: str) -> None:
    """Raise ValueError if the classes `levels[codes]` of response `name`, at `rows`, look like numbers as text."""
    if example := _find_numeric_class(levels):
        cell = find_unparsable_cell(levels, codes, rows)
        raise _make_numeric_text_error(name, example, cell, "or make it a categorical if it holds classes")


def _are_bands(levels: list[str]) -> bool:
    """Return whether `levels` are a few bands, such as "<=20", "20-50" and "51+", possibly beside integers or words."""
    other_levels = [level for level in levels if not _BAND.fullmatch(level)]
    has_band = len(other_levels) < len(levels) <= MAX_SMALL_LEVEL_COUNT
    return has_band and all(map(_INTEGER.fullmatch, filter(is_numeric_text, other_levels)))


def check_text_levels(levels: Iterable[str], name: str, cell: UnparsableCell | None) -> None:
    """Raise ValueError if at least half of the inspected `levels` of column `name` are dates, or numbers, as text.

    `cell` is the column's first value that is not a plain number.
    """
    inspected = [level for level in levels if level != MISSING_LEVEL][:INSPECTED_LEVEL_COUNT]
    dates = list(filter(_DATE.match, inspected))
    numbers = list(filter(is_numeric_text, inspected))
    if dates and 2 * len(dates) >= len(inspected):
        raise ValueError(
            f"{name} holds dates or times as text, such as {dates[0][:MAX_QUOTED_LENGTH]!r}; convert it to a date or"
            f" duration dtype or to numbers, {CATEGORICAL_ADVICE}"
        )
    if (numbers and 2 * len(numbers) >= len(inspected) and not _are_bands(inspected)) or _are_measurements(inspected):
        raise _make_numeric_text_error(name, (numbers or inspected)[0], cell, CATEGORICAL_ADVICE)


def find_unparsable_label(labels: CategoricalColumn) -> UnparsableCell | None:
    """Return the first cell of `labels` that is not a plain number, with its row index before any row selection."""
    return find_unparsable_cell(labels.levels, labels.source_codes)
