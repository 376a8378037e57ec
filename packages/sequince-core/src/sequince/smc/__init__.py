"""What a run of sequential Monte Carlo works on: its state, context, target and result."""
