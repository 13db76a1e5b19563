"""The steps of `localize_chunk` that differ between 2D and 3D."""
