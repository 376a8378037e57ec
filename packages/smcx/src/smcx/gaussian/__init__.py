"""Kalman filters and the smoother, on one factored Gaussian update."""
