"""The JAX body: one scan over the factored update, for every method and device."""
