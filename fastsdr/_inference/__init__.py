"""Dimension tests, coordinate tests, their null distributions, and the bootstrap."""
