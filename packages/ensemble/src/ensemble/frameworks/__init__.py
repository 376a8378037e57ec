"""Adapters through which other frameworks run this package's samplers."""
