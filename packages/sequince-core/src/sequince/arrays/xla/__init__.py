"""Faster forms of the operations that XLA runs slowly over many particles. It imports JAX."""
