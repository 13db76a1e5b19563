"""Activation feedback: measure the density, validate the reading and control the laser. See docs/feedback.md."""
