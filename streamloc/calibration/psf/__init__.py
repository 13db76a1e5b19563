"""Build a `PsfCalibration` from z-stacks of beads or from the optics. The entry point is `calibrate.py`."""
