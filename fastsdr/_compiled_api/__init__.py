"""The kernels behind `fastsdr.compiled`, and their linking into the Numba functions of users."""
