"""Compile or load the kernels in advance, so that the first frames are not delayed."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from streamloc.backends.cpu.blur import UNROLLED_RADII
from streamloc.core.camera import Camera
from streamloc.core.frames import FIRST_BLOCK_FRAMES, FrameChunk, Pixels
from streamloc.core.maps import PLANE_COUNT, PixelMaps
from streamloc.execution.pipeline import Pipeline, compute_epoch_length
from streamloc.localization.scene_estimation_3d import make_warm_up_frames
from streamloc.localization.settings import Settings

FIRST_UPDATE_FRAME = FIRST_BLOCK_FRAMES + compute_epoch_length(FIRST_BLOCK_FRAMES)


def warm_up(settings: Settings, *, all_noise_models: bool = False) -> None:
    """Run the pipeline with `settings` on synthetic 16-bit frames.

    With `all_noise_models`, also run it with pixel maps, with float frames, and with an EMCCD at low light.
    """
    camera = Camera(pixel_size_nm=100, offset=0, electrons_per_adu=1)
    chunk = FrameChunk(0, np.zeros((FIRST_BLOCK_FRAMES, 32, 32), np.uint16))
    chunk.pixels[:, 6:9, 6:9] = chunk.pixels[:, 20:23, 18:24] = 100  # one isolated spot and one overlapping pair
    radii = (*UNROLLED_RADII, max(UNROLLED_RADII) + 1)
    variants = [settings.model_copy(update={"psf_sigma_nm": None, "box": 2 * radius + 1}) for radius in radii]
    if settings.psf:
        (camera, chunk), variants = make_warm_up_frames(settings.psf, FIRST_BLOCK_FRAMES), [settings]
    cases = [(camera, chunk)]
    if all_noise_models:
        cases += [(_add_pixel_maps(camera, chunk), chunk), (camera, FrameChunk(0, chunk.pixels.astype(np.float32)))]
        cases += [_build_low_light_case(camera, chunk)]
    with ThreadPoolExecutor(1) as executor:
        for camera, chunk in cases:
            for variant in variants:
                _run_pipeline(Pipeline(camera, variant, executor, immutable_pixels=True), chunk.pixels)


def _run_pipeline(pipeline: Pipeline, block_pixels: Pixels) -> None:
    """Localize with each kind of scene: the provisional one, that of the first block, and an updated one."""
    pipeline.submit(first_chunk := FrameChunk(0, block_pixels[:1]))
    futures = [pipeline.submit_provisional(first_chunk)]
    futures += pipeline.submit(FrameChunk(1, block_pixels[1:]))
    futures += pipeline.submit(FrameChunk(FIRST_UPDATE_FRAME, block_pixels[:1]))
    for future in futures:
        future.result()


def _add_pixel_maps(camera: Camera, chunk: FrameChunk) -> Camera:
    maps = PixelMaps.from_planes(np.ones((PLANE_COUNT, *chunk.pixels.shape[1:])), name="warm-up")
    return camera.model_copy(update={"maps": maps})


def _build_low_light_case(camera: Camera, chunk: FrameChunk) -> tuple[Camera, FrameChunk]:
    """Return an EMCCD with 0.1 photons per ADU and 0.1 photons of read noise, and frames with no background."""
    emccd = camera.model_copy(update={"offset": 1.0, "em_gain": 100.0, "electrons_per_adu": 10.0, "read_noise_e": 10.0})
    return emccd, FrameChunk(0, 10 * chunk.pixels)
