"""CPU kernels: numba, BLAS and SciPy."""
