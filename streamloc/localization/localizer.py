"""Localize a chunk of frames. It is stateless, so any worker can run it."""

from typing import Any

import numpy as np

from streamloc.backends.cpu.emitter_columns import BACKGROUND, COLUMN_COUNT, FRAME, PRECISION, STATUS, Emitters
from streamloc.core.frames import FrameChunk, Pixels
from streamloc.core.localizations import Localizations
from streamloc.core.spots import Peaks, Spots, SpotStatus
from streamloc.detection.scmos import correct_offset_and_gain
from streamloc.localization.photon_limits import apply_photon_limits
from streamloc.localization.result import ChunkResult
from streamloc.localization.scene import Scene
from streamloc.localization.settings import Settings
from streamloc.localization.strategies.base import Strategy
from streamloc.localization.strategies.depth.strategy import DepthStrategy
from streamloc.localization.strategies.planar import PlanarStrategy
from streamloc.psf.model import PHOTONS, X, Y

MAX_CLIPPED_PHOTON_FRACTION = 0.5  # of the median; a dimmer spot at a field stop is the tail of one behind it


def create_strategy(raw_pixels: Pixels, scene: Scene, settings: Settings) -> Strategy[Any]:
    """Return the strategy for `raw_pixels`. It is valid until this thread's next call, which reuses a buffer."""
    pixels = correct_offset_and_gain(raw_pixels, scene.camera, scene.saturation_adu, reuse=True)
    return (DepthStrategy if scene.optics else PlanarStrategy)(pixels, scene, settings)


def localize_chunk(
    chunk: FrameChunk, scene: Scene, settings: Settings, detected: tuple[Peaks, Peaks] | None = None
) -> ChunkResult:
    """Localize `chunk`. `detected` is the result of `Strategy.detect` for it, if that is already known."""
    strategy = create_strategy(chunk.pixels, scene, settings)
    peaks, dense_peaks = detected or strategy.detect()
    emitters = strategy.fit(strategy.initialize(peaks))
    if settings.overlaps == "fit" and len(emitters):
        emitters = strategy.resolve_overlaps(emitters)
    strategy.refine(emitters)
    strategy.classify(emitters)
    if (field_stop := scene.background.field_stop) is not None:
        is_dim = emitters[:, PHOTONS] < MAX_CLIPPED_PHOTON_FRACTION * scene.photon_prior.median_photons
        emitters[is_dim & field_stop.covers(emitters[:, X], emitters[:, Y]), STATUS] = SpotStatus.EDGE
    strategy.widen_precisions(emitters)
    if len(dense_peaks):
        emitters = np.concatenate((emitters, _build_dense_rows(dense_peaks)))
    return apply_photon_limits(_build_result(chunk, emitters, strategy), settings)


def _build_dense_rows(peaks: Peaks) -> Emitters:
    emitters = np.zeros((len(peaks), COLUMN_COUNT), np.float32)
    emitters[:, [FRAME, Y, X]], emitters[:, STATUS] = peaks + np.array([0, 0.5, 0.5]), SpotStatus.DENSE
    return emitters


def _build_result(chunk: FrameChunk, emitters: Emitters, strategy: Strategy[Any]) -> ChunkResult:
    pixel_nm = np.float32(strategy.scene.camera.pixel_size_nm)
    columns = emitters.take(np.argsort(emitters[:, FRAME], kind="stable"), axis=0).T
    frames = columns[FRAME].astype(np.int64) + chunk.first_frame
    x_nm, y_nm = columns[X] * pixel_nm, columns[Y] * pixel_nm
    is_fiducial = strategy.scene.source_tracks.find_fiducial_spots(frames, x_nm, y_nm)
    spots = Spots(frames, x_nm, y_nm, columns[STATUS].astype(np.uint8), is_fiducial)
    accepted = np.flatnonzero(spots.status == SpotStatus.ACCEPTED.value)
    model_columns = strategy.build_columns(columns, accepted)
    table = {
        "frame": frames[accepted],
        "x_nm": spots.x_nm[accepted],
        "y_nm": spots.y_nm[accepted],
        "photons": columns[PHOTONS][accepted],
        "background": columns[BACKGROUND][accepted],
        "sigma_nm": model_columns["sigma_nm"],
        "precision_nm": columns[PRECISION][accepted] * pixel_nm,
    }
    psf_sigma_nm = strategy.scene.sigma * strategy.scene.camera.pixel_size_nm
    table |= model_columns | {"fiducial": is_fiducial[accepted]}
    return ChunkResult(chunk, Localizations(table), spots, psf_sigma_nm, strategy.single_box_size)
