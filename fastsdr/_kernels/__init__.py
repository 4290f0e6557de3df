"""Compiled loops over rows and shared numerical routines. They take and return arrays, and validate nothing."""
