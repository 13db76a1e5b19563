"""Data types and errors that all other layers share."""
