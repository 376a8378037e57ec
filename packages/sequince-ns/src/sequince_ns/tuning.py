"""The constants that steer `sample`.

`tools/benchmarks/run.py ablation` changes each in turn, and docs/benchmarks/smc.md has the results.
"""

# Which kind of search to make.
RUGGED_TURNS = 12
"""The peaks and troughs along one axis of the prior that make a likelihood rugged."""
SWEEP_DIMENSIONS = 6
"""Up to this many parameters, the prior of a smooth batched likelihood is swept."""
MANY_PARAMETERS = 40
"""Above this many, a gradient takes the place of the searches."""

# A search of a smooth likelihood.
REFILL_BELOW, REFILL_TO = 0.42, 1.35
"""In `num_particles`. Refilling at every other level halves the fits, and doubles the batches that
a pool's workers share."""

# A search of a rugged likelihood.
FIRST_POPULATION = 0.3
"""The first search's particles, over `num_particles`."""
GROWTH = 1.12
"""Each search's particles, over those of the one before."""
SWEEPS = 6
"""The moves of each particle at each level."""
MOVE_SHARES = (0.125, 0.25, 0.25, 0.25, 0.125)
"""Redraw some coordinates; redraw the loose ones; step; differential evolution; copy."""
TOLERANCE = 1.0
"""A search ends once its particles can add at most this many times the evidence so far."""

# When to stop searching.
AGREEING_SEARCHES = 4
"""So many searches of a rugged likelihood must have reached its highest peak."""
NEW_MASS = 0.01
"""A search that adds this part of the evidence is followed by another."""
MOST_SEARCHES = 20

# Which points to climb from.
NEGLECT = 30.0
"""A point is neglected if its importance weight is this many times the mean."""
BUMP = 25.0
"""A point is a bump if it lies this many median residuals above a smooth surface."""
DEAD_END = 1.7
"""A point is a dead end if its nearest better one is this many times as far as is usual."""
RUGGED_LEADS = 16
DEAD_END_LEADS = 4
SMOOTH_LEADS = 2
HARMONIC_LEADS = 2
"""The climbs that are made at once."""

# Importance sampling.
NEGLIGIBLE = 0.05
"""A mode whose share of the evidence is under this part of `precision` gets no part of its own."""
OUTSKIRTS_SHARE = 0.2
"""The weight that a fit gives to the outskirts of its mode."""
FIRST_ROUND = 1500
"""The draws of the first round, for one mode."""
ROUGH_PRECISION, ROUGH_CALLS = 0.03, 20_000
"""The goal and the budget for weighing the modes between two searches."""
