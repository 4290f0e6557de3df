"""The result types of the public functions, with their text summaries and serialization."""

from .base import Result
from .bootstrap import Bootstrap
from .fit import Fit
from .hypothesis_tests import CoordinateTest, DimensionTest, DropOne, Selection

__all__ = ["Bootstrap", "CoordinateTest", "DimensionTest", "DropOne", "Fit", "Result", "Selection"]
