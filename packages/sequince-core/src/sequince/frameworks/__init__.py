"""Models that were written for other frameworks. Each framework is imported on use."""
