"""Localize the emitters in a chunk of frames, and estimate the scene parameters that this requires."""
