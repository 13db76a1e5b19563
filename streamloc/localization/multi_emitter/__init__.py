"""Fit overlapping emitters jointly, and select their number."""
