"""The CPU back end: numba kernels on SIMD lanes."""
