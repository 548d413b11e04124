"""Races for gate 2: kernels for a GPU, and a model of one."""
