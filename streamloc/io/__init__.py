"""File input and output: movies, tables, images and run directories."""
