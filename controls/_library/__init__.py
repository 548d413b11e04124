"""The controls of the library runner, which we ship built for the CPU and for CUDA."""
