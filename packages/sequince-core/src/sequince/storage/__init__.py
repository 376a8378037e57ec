"""Data-only files and checkpoint folders."""
