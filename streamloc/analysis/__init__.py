"""Analyses of a table or a run. Each has a function for a complete table and an incremental class for a live run."""

from streamloc.analysis.blinks import BlinkMerger, merge_blinks
from streamloc.analysis.drift.curve import Drift, DriftSource
from streamloc.analysis.drift.tracker import DriftTracker, correct_drift, estimate_drift
from streamloc.analysis.fiducials import Fiducials, FiducialTracker, mark_fiducials, remove_fiducials
from streamloc.analysis.health import Finding, HealthMonitor, diagnose
from streamloc.analysis.precision import Nena, NenaTracker, nena
from streamloc.analysis.resolution import Frc, FrcTracker, frc

__all__ = [
    "BlinkMerger",
    "Drift",
    "DriftSource",
    "DriftTracker",
    "FiducialTracker",
    "Fiducials",
    "Finding",
    "Frc",
    "FrcTracker",
    "HealthMonitor",
    "Nena",
    "NenaTracker",
    "correct_drift",
    "diagnose",
    "estimate_drift",
    "frc",
    "mark_fiducials",
    "merge_blinks",
    "nena",
    "remove_fiducials",
]
