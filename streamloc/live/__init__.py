"""Live runs: receive frames, localize them, store the results and update the reconstruction."""
