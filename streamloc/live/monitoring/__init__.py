"""Statistics, drift, resolution and findings for the dashboard, computed beside the localization."""
