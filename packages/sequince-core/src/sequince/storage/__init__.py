"""Saving results and runs, for every sampler.

`files` writes one tree of plain data, and `folders` builds checkpoints from such files, under a
lock from `locks`. `pacing` says when a save is due, and `signals` makes a run save when it is told
to stop. `journal` keeps the density's calls between saves, and `rechecking` finds a density that
has changed since.
"""
