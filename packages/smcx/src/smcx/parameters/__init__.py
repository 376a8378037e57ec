"""Posteriors of fixed parameters, from particle estimates of the likelihood."""
