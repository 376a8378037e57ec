"""Making sweeps. `kernels` holds the arithmetic, and `stages` says which kernels make a sweep.

Two drivers run the same stages: `compiled` in one loop on the CPU, and `launched` as launches on
any back end.
"""
