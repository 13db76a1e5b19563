"""Localization in 3D with a calibrated PSF."""
