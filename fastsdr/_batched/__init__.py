"""Fit many small problems in one call."""

from .fits import Fits
from .fitting import fit_many

__all__ = ["Fits", "fit_many"]
