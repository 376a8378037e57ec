"""The sampler's arithmetic, as portable kernels that run on the CPU and on CUDA."""
