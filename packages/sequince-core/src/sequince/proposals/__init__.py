"""Distributions and moves that are fitted to a population, to propose from."""
