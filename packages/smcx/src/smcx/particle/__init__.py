"""Particle filters, on one loop."""
