"""Passes over rows: slicing, slice moments, subsampling, duplicate detection and the row sources."""
