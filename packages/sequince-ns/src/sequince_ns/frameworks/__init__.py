"""Adapters that let other frameworks call `sample`. Each imports its framework."""
