"""The controls of the five gates, for CUDA, OpenCL, HIP and Metal sources."""
