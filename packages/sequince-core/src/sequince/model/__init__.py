"""The user's model: priors, transforms, and evaluating a density here or on a pool."""
