"""Validate user input once, and convert it to the internal data types."""

from .column_blocks import format_label
from .dataset import EMPTY, Dataset, MissingPolicy, check_complete_responses, read_batch, validate_dataset
from .encoding import Encoding
from .errors import TooFewRowsError
from .events import split_survival_records
from .labels import describe_case_variants
from .options import (
    CLASS_SLICES,
    DEFAULT_SLICES,
    Options,
    SliceSpec,
    check_count,
    check_memory,
    validate_options,
    validate_slices,
)
from .predictors import encode_table, read_table, validate_table
from .response import Response, validate_responses
from .table import ColumnSchema, DataMetadata, Table

__all__ = [
    "CLASS_SLICES",
    "DEFAULT_SLICES",
    "EMPTY",
    "ColumnSchema",
    "DataMetadata",
    "Dataset",
    "Encoding",
    "MissingPolicy",
    "Options",
    "Response",
    "SliceSpec",
    "Table",
    "TooFewRowsError",
    "check_complete_responses",
    "check_count",
    "check_memory",
    "describe_case_variants",
    "encode_table",
    "format_label",
    "read_batch",
    "read_table",
    "split_survival_records",
    "validate_dataset",
    "validate_options",
    "validate_responses",
    "validate_slices",
    "validate_table",
]
