"""A plain Python log density of one point, as a kernel over a batch.

`statements` and `expressions` walk the function's source, `operations` gives NumPy's operations
their meaning, and `labels` adds pandas' rules. `program` collects the resulting loops as one
portable kernel, which on the CPU calls the functions of `simd`.
"""
