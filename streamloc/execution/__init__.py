"""Run the localization or deconvolution of a movie in frame order, on threads or on a Dask cluster."""
