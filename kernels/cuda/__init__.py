"""GPU kernels: CUDA source through CuPy, cuBLAS and cuFFT. CuPy is imported only to run one."""
