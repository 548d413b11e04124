"""Arrays on a GPU that NumPy's functions accept, so that one interval arithmetic serves the host and the device."""
