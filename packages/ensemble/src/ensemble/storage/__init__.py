"""Checkpoint folders: what they hold, and saving a run as it goes."""
