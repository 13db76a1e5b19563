"""Measure a camera's offset, gain and noise, and store them as a profile."""
