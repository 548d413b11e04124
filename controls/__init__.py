"""The built-in controls: small correct kernels, called baselines, with bugs to plant in them. Nothing is public."""
