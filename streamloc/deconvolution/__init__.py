"""Reconstruct emitter density from movies that are too crowded to localize."""
