"""What nested sampling returns, and its files."""
