"""From a plain Python density to a portable kernel, and from a portable kernel to CUDA.

`statements` and `expressions` walk the syntax that `definitions` finds. `functions` lists the calls
that are understood: `elementwise`, `indexing`, `reductions` and `routines` give them their meaning,
and `labels` adds the rules of pandas. `program` collects the resulting loops as one portable
kernel, and `inputs` notes the data that went into it. On the CPU the kernel calls the functions of
`simd`. `cuda` translates any portable kernel.
"""
