"""The entries of a prior, each as a map from standard normal coordinates."""
