"""Spot detection, and estimation of the background and noise that it depends on."""
