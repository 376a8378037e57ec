"""Nested-sampling SMC as specified: its steps, schedules and shells, and their pipeline."""
