"""Render localizations and camera frames as raw intensities, which a viewer maps to colours."""
