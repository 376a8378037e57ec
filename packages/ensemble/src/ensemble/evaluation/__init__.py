"""Calling the log density: its forms, and the threads, pools and devices that evaluate it."""
