"""Read records, which map column names to values as JSON objects do, as the input columns of a fit."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from enum import Enum
from math import nan
from operator import itemgetter
from typing import Any, TypeIs

import numpy as np

from .arrays import is_blank, is_missing, is_number
from .column_blocks import MISSING_LEVEL, CategoricalColumn, ColumnBlock
from .column_types import ColumnType, are_compatible, get_value_type
from .encoding import Encoding
from .factors import Factor
from .input_types import Record, Records
from .table import Table
from .text_checks import MAX_QUOTED_LENGTH
from .times import parse_iso_days, to_numeric_predictor

MAX_LISTED_KEY_COUNT = 20  # Maximum number of missing keys named in an error message.
_LIST_CLASSES = (list, tuple, np.ndarray)
_EXPECTATIONS: dict[ColumnType, str] = {
    "number": "a number is expected",
    "date": "a date is expected, as a date object or as ISO 8601 text such as 2024-01-31",
    "duration": "a duration is expected, as a duration object or as ISO 8601 text such as P2DT3H",
    None: "a number, a date or a duration is expected",
}


def is_records(X: object) -> TypeIs[Records]:
    """Return whether `X` is a mapping, or a list or tuple that is empty or starts with a mapping."""
    if isinstance(X, list | tuple):
        return not X or isinstance(X[0], Mapping)
    return isinstance(X, Mapping) and not hasattr(X, "tocsr")  # A sparse DOK matrix is a dict.


def convert_number(value: Any, column_type: ColumnType) -> float:
    """Convert one `value` of a column of `column_type` to a float, or raise an error that states what is expected."""
    if value is None:
        return nan
    if isinstance(value, str):
        if (number := parse_iso_days(value)) is None:
            if is_blank(value):
                return nan
            raise ValueError(_EXPECTATIONS[column_type])
    elif isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        if len(value) == 1:  # A list column of length 1 has the name of a scalar column.
            return convert_number(value[0], column_type)
        raise TypeError("one value is expected; pass several rows as a list of records")
    else:
        try:
            if not isinstance(value, int | float):
                number = float(to_numeric_predictor(np.fromiter([value], object), "")[0])
            elif column_type == "number":  # The most frequent case needs no type check.
                return float(value)
            else:
                number = float(value)
        except OverflowError:
            raise ValueError("it is outside the range of float64") from None
        except TypeError:
            raise TypeError(_EXPECTATIONS[column_type]) from None
    if number == number and not are_compatible(get_value_type(value), column_type):
        raise TypeError(_EXPECTATIONS[column_type])
    return number


def _describe_value(value: object, name: str, row: int) -> str:
    """Return the start of an error message about `value`, which record `row` has for the column `name`."""
    return f"record {row} of X has {repr(value)[:MAX_QUOTED_LENGTH]} for {name!r}"


class RecordReader:
    """Select the input columns of `encoding` from records, by name, and convert them to the blocks of a frame."""

    def __init__(self, encoding: Encoding, column_types: Sequence[ColumnType]) -> None:
        if not encoding.names:
            raise ValueError(
                "X holds records, but the fit has no column names to match their keys with; fit a data frame, or pass"
                f" an array of shape (n_samples, {encoding.p})"
            )
        self.encoding = encoding
        self.names = encoding.names
        self.column_types = column_types
        self._get_items = itemgetter(*self.names, self.names[0])  # With one key, the result would not be a tuple.
        self._list_elements: dict[str, list[str]] = {}  # The names "a[0]", "a[1]", ... of each list column "a".
        for name in self.names:
            key = name.rpartition("[")[0]
            if name == f"{key}[{len(self._list_elements.get(key, ()))}]":
                self._list_elements.setdefault(key, []).append(name)

    def _expand_lists(self, record: Record, row: int) -> dict[str, Any]:
        """Return a copy of `record` with text keys, and with an item for each element of a list column."""
        items = {str(key): value for key, value in record.items()}
        for key, names in self._list_elements.items():
            if key not in items or names[0] in items:
                continue
            values = items[key]
            if not isinstance(values, _LIST_CLASSES) and is_missing(values):
                values = [None] * len(names)
            if not isinstance(values, _LIST_CLASSES) or len(values) != len(names):
                raise ValueError(f"{_describe_value(values, key, row)}, but a list of {len(names)} numbers is expected")
            items.update(zip(names, values))
        return items

    def select_values(self, record: Record, row: int) -> tuple[Any, ...]:
        """Return the value of each input column in `record`, whose index in X is `row`."""
        if type(record) is dict:  # A subclass may supply a default for a missing key.
            try:
                return self._get_items(record)[:-1]
            except KeyError:
                pass
        elif not isinstance(record, Mapping):
            raise TypeError(f"X must hold only records, but its element {row} has the type {type(record).__name__}")
        items = self._expand_lists(record, row)
        try:
            return self._get_items(items)[:-1]
        except KeyError:
            list_keys = {
                name: key for key, names in self._list_elements.items() if names[0] not in items for name in names
            }
            keys = list(dict.fromkeys(list_keys.get(name, name) for name in self.names if name not in items))
            raise ValueError(
                f"record {row} of X does not have the expected keys: missing {keys[:MAX_LISTED_KEY_COUNT]}; write a"
                " missing value as None"
            ) from None

    def read_labels(self, values: Sequence[Any], factor: Factor) -> CategoricalColumn:
        """Convert the `values` of `factor` to a categorical column. Numbers and ISO dates match levels by value."""
        name = self.names[factor.column]
        code_by_label: dict[Any, int] = {}
        codes = []
        for row, value in enumerate(values):
            try:
                codes.append(code_by_label.setdefault(value, len(code_by_label)))
            except TypeError:
                raise TypeError(f"{_describe_value(value, name, row)}, but one label is expected") from None
        labels: list[Any] = [MISSING_LEVEL if is_missing(label) else label for label in code_by_label]
        numbers = [label for label in labels if is_number(label) and not isinstance(label, Enum)]
        if numbers:
            level_by_number = dict(zip(numbers, self.encoding.match_numbers(numbers, factor)))
            labels = [level_by_number.get(label, label) for label in labels]
        known_levels = set(factor.neutral_levels).union(*factor.groups)
        for code, label in enumerate(labels):
            if isinstance(label, str) and label not in known_levels and parse_iso_days(label) is not None:
                with suppress(ValueError):  # A duration stays text.
                    labels[code] = datetime.fromisoformat(label)
        return CategoricalColumn.from_codes(np.array(codes, np.int64), labels)

    def _read_column(self, values: Sequence[Any], column: int) -> ColumnBlock:
        """Convert the `values` of input column `column` to a block."""
        if factor := self.encoding.factors_by_column.get(column):
            return self.read_labels(values, factor)
        column_type = self.column_types[column]
        accepts_floats = are_compatible("number", column_type)
        numbers = []
        for row, value in enumerate(values):
            try:
                numbers.append(value if type(value) is float and accepts_floats else convert_number(value, column_type))
            except (TypeError, ValueError) as error:
                if not (isinstance(value, str) and column in self.encoding.unobserved_columns):
                    raise type(error)(f"{_describe_value(value, self.names[column], row)}, but {error}") from None
                numbers.append(nan)  # The fit saw no value of this column, which may be a factor.
        return np.array(numbers, np.float64)[:, None]

    def read_table(self, X: Records) -> Table:
        """Convert one record, or a sequence of them, to an unencoded `Table`."""
        records = [X] if isinstance(X, Mapping) else X
        rows = [self.select_values(record, row) for row, record in enumerate(records)]
        columns = zip(*rows) if rows else [()] * len(self.names)
        return Table([self._read_column(values, column) for column, values in enumerate(columns)], self.names)
