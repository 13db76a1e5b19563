"""Estimate and correct drift in x, y and z."""
