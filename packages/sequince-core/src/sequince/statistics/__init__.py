"""Estimators that know nothing of samplers: resampling, autocorrelation and summaries."""
