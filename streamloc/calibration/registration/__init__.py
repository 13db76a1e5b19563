"""Measure the transform between two views of one field."""
