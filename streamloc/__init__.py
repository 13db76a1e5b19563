"""Live analysis for single-molecule localization microscopy.

Names load on first use, so that an acquisition program that only sends frames never imports numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamloc.analysis.drift.tracker import correct_drift
    from streamloc.analysis.evaluation import evaluate
    from streamloc.analysis.fiducials import remove_fiducials
    from streamloc.analysis.volume import join_slices
    from streamloc.bridge.embedded import ImageHook, attach
    from streamloc.bridge.properties import property_laser
    from streamloc.calibration.camera.profile import load_camera
    from streamloc.calibration.psf.calibrate import calibrate_psf
    from streamloc.core.camera import Camera
    from streamloc.core.errors import InputError, StreamlocError
    from streamloc.core.localizations import Localizations
    from streamloc.execution.deconvolution_job import deconvolve
    from streamloc.execution.movie import localize
    from streamloc.export.functions import export_table, filter_table, render_image, write_table
    from streamloc.io.movies import open_movie
    from streamloc.io.runs.reader import open_run
    from streamloc.io.tables import read_table
    from streamloc.live.reporting.offline import analyze_table
    from streamloc.localization.settings import Settings
    from streamloc.simulation import crlb, simulate
    from streamloc.wire.client import Client
    from streamloc.wire.goal import Goal
    from streamloc.wire.laser import Laser

_HOMES = {
    "Camera": "core.camera",
    "Client": "wire.client",
    "Goal": "wire.goal",
    "ImageHook": "bridge.embedded",
    "InputError": "core.errors",
    "Laser": "wire.laser",
    "Localizations": "core.localizations",
    "Settings": "localization.settings",
    "StreamlocError": "core.errors",
    "analyze_table": "live.reporting.offline",
    "attach": "bridge.embedded",
    "calibrate_psf": "calibration.psf.calibrate",
    "correct_drift": "analysis.drift.tracker",
    "crlb": "simulation",
    "deconvolve": "execution.deconvolution_job",
    "evaluate": "analysis.evaluation",
    "export_table": "export.functions",
    "filter_table": "export.functions",
    "join_slices": "analysis.volume",
    "load_camera": "calibration.camera.profile",
    "localize": "execution.movie",
    "open_movie": "io.movies",
    "open_run": "io.runs.reader",
    "property_laser": "bridge.properties",
    "read_table": "io.tables",
    "remove_fiducials": "analysis.fiducials",
    "render_image": "export.functions",
    "simulate": "simulation",
    "write_table": "export.functions",
}
__all__ = [
    "Camera",
    "Client",
    "Goal",
    "ImageHook",
    "InputError",
    "Laser",
    "Localizations",
    "Settings",
    "StreamlocError",
    "analyze_table",
    "attach",
    "calibrate_psf",
    "correct_drift",
    "crlb",
    "deconvolve",
    "evaluate",
    "export_table",
    "filter_table",
    "join_slices",
    "load_camera",
    "localize",
    "open_movie",
    "open_run",
    "property_laser",
    "read_table",
    "remove_fiducials",
    "render_image",
    "simulate",
    "write_table",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'streamloc' has no attribute {name!r}")
    return getattr(import_module(f"streamloc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
