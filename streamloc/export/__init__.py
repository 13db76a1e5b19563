"""Write tables and images with their provenance."""
