"""The runner that drives a list of steps, and the standard pipelines."""
