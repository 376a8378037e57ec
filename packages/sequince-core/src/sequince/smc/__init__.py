"""The sequential Monte Carlo runner, with its state, targets and result."""
