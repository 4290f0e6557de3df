"""Simulation studies and benchmarks that print the tables of the manual."""
