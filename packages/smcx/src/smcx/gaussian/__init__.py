"""Gaussian state-space models: filters, smoothers, forecasts and streams."""
