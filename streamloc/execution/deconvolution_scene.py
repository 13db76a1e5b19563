"""Estimate the forward model for deconvolution from a movie in which all spots may overlap."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from streamloc.core.camera import Camera
from streamloc.core.frames import Frame, FrameChunk, Pixels
from streamloc.core.maps import PixelMaps
from streamloc.deconvolution.fluctuations import measure_crowded_noise, measure_persistence, measure_width
from streamloc.deconvolution.forward_model import ForwardModel, Stack
from streamloc.deconvolution.steady_light import SteadyLight, estimate_steady_light, subtract_steady_light
from streamloc.detection.background import SteadyImage, compute_steady_image
from streamloc.detection.masked_mean import WeightedSum
from streamloc.detection.scmos import compute_extra_variance, correct_offset_and_gain, downweight_noisy_pixels
from streamloc.execution.pipeline import SAMPLE_COUNT
from streamloc.io.movies import Movie
from streamloc.localization.localizer import localize_chunk
from streamloc.localization.scene import Scene
from streamloc.localization.scene_estimation import (
    MIN_BACKGROUND_FRAMES,
    check_psf_settings,
    estimate_initial_scene,
    update_scene,
)
from streamloc.localization.scene_estimation_2d import SIGMA_RANGE
from streamloc.localization.settings import Settings
from streamloc.localization.steady_sources import find_steady_sources
from streamloc.noise.poisson import AduNoise, Poisson
from streamloc.simd import RUN_LENGTH

CLIP_COUNT, CLIP_PIXELS = 4, 1 << 20  # the number and size of the frame ranges that the model is estimated from
STEADY_PIXELS, STEADY_FRAME_RANGE = 1 << 24, (24, 256)  # the size of the sample that steady light is estimated from
CONTEXT_PX = 128  # estimation uses a margin of half this around the region, which may be too small on its own
MIN_ISOLATED_SPOTS = 25  # in one frame, for their fitted width to limit the width measured from fluctuations
MAX_BOX_COVERAGE = 0.25  # fraction of a frame inside spots' boxes, above which neighbours bias the fitted width


@dataclass(frozen=True)
class Window:
    """A rectangle of pixels."""

    rows: range
    columns: range

    def add_margin(self, margin: int, shape: tuple[int, int]) -> Window:
        axes = zip((self.rows, self.columns), shape, strict=True)
        return Window(*(range(max(axis.start - margin, 0), min(axis.stop + margin, size)) for axis, size in axes))

    def get_slices_in(self, outer: Window, zoom: int = 1) -> tuple[slice, slice]:
        """Return the row and column slices of this window in an image of `outer`, magnified by `zoom`."""
        top, left = self.rows.start - outer.rows.start, self.columns.start - outer.columns.start
        return slice(top * zoom, (top + len(self.rows)) * zoom), slice(left * zoom, (left + len(self.columns)) * zoom)

    def crop_camera_maps(self, camera: Camera) -> Camera:
        """Return `camera` with its full-frame pixel maps cropped to this window."""
        if camera.maps is None:
            return camera
        rows, columns = self.get_slices_in(Window(range(camera.maps.height), range(camera.maps.width)))
        maps = PixelMaps.from_planes(camera.maps.planes[:, rows, columns], name=camera.maps.name)
        return camera.model_copy(update={"maps": maps})

    def read_pixels(self, movie: Movie, frames: range) -> Pixels:
        """Return this window's pixels in `frames`. Only a few full frames are in memory at once."""
        rows, columns = self.get_slices_in(Window(*map(range, movie.shape)))
        return np.concatenate([chunk.pixels[:, rows, columns].copy() for chunk in movie.iter_chunks(frames=frames)])


@dataclass(frozen=True)
class CrowdedScene:
    model: ForwardModel
    camera: Camera
    window: Window
    hot_pixel_excess_adu: NDArray[np.float32]  # over `window`

    def crop_model(self, window: Window) -> ForwardModel:
        if self.model.steady_photons is None:
            return self.model
        return replace(self.model, steady_photons=self.model.steady_photons[window.get_slices_in(self.window)])

    def to_photons(self, pixels: Pixels, window: Window) -> Stack:
        pixels = _equalize_pixels(pixels, window.crop_camera_maps(self.camera))
        excess_adu = self.hot_pixel_excess_adu[window.get_slices_in(self.window)]
        return _convert_to_photons(_remove_hot_pixels(pixels, excess_adu, self.camera), self.camera)


def _equalize_pixels(pixels: Pixels, camera: Camera) -> Pixels:
    """Apply the per-pixel corrections of detection, since deconvolution assumes one noise model for all pixels."""
    return downweight_noisy_pixels(
        correct_offset_and_gain(pixels, camera, np.inf), camera, compute_extra_variance(camera)
    )


def _remove_hot_pixels(pixels: Pixels, excess_adu: NDArray[np.float32], camera: Camera) -> Pixels:
    """Subtract `excess_adu`, and downweight the pixels by its shot noise, which remains."""
    if not excess_adu.any():
        return pixels
    variance = excess_adu * np.float32(AduNoise.from_camera(camera, Poisson.from_camera(camera)).slope)
    return downweight_noisy_pixels(np.ascontiguousarray(pixels - excess_adu, np.float32), camera, variance)


def _convert_to_photons(pixels: Pixels, camera: Camera) -> Stack:
    return (pixels.astype(np.float32) - np.float32(camera.offset)) * np.float32(camera.photons_per_adu)


def estimate_crowded_scene(
    movie: Movie, camera: Camera, region: Window, frames: range, zoom: int, psf_sigma_nm: float | None
) -> CrowdedScene:
    """Estimate the PSF width (unless `psf_sigma_nm` is given), noise, persistence, hot pixels and steady light."""
    settings = Settings(psf_sigma_nm=psf_sigma_nm, overlaps="reject")
    check_psf_settings(camera, settings)
    window = region.add_margin(CONTEXT_PX // 2, movie.shape)
    clip_length = max(CLIP_PIXELS // (len(window.rows) * len(window.columns)), 3)
    starts = frames[:: max(len(frames) // CLIP_COUNT, clip_length)]
    clip_ranges = [range(start, min(start + clip_length, frames.stop)) for start in starts]
    pixels = [
        window.read_pixels(movie, clip_range) for clip_range in clip_ranges if len(clip_range) >= min(len(frames), 3)
    ]
    camera_with_maps = camera.crop_maps(movie.shape, movie.placement)
    pixels = [_equalize_pixels(clip, window.crop_camera_maps(camera_with_maps)) for clip in pixels]
    camera = camera.model_copy(update={"maps": None})
    samples = [frame for clip in pixels for frame in clip]
    samples = samples[:: max(len(samples) // SAMPLE_COUNT, 1)][:SAMPLE_COUNT]
    initial_scene = estimate_initial_scene(samples[0], camera, settings)
    scene = update_scene(initial_scene, samples, settings)

    hot_pixel_excess_adu = _measure_hot_pixel_excess(samples, scene)
    clips = [_convert_to_photons(_remove_hot_pixels(clip, hot_pixel_excess_adu, camera), camera) for clip in pixels]
    noise = measure_crowded_noise(clips, Poisson.from_camera(camera))
    model = ForwardModel(scene.sigma, zoom, noise, measure_persistence(clips))
    crowded_scene = CrowdedScene(model, camera_with_maps, window, hot_pixel_excess_adu)
    if steady := estimate_steady_light(_read_steady_samples(movie, frames, crowded_scene), model):
        # Its flicker would otherwise count as the blinking of wide spots.
        clips = [subtract_steady_light(clip, steady, model) for clip in clips]
        model = replace(
            model, persistence=measure_persistence(clips), steady_photons=_subtract_point_sources(steady, scene)
        )

    sigma = (None if psf_sigma_nm else measure_width(clips, SIGMA_RANGE)) or scene.sigma
    result = localize_chunk(FrameChunk(0, samples[0][None]), initial_scene, settings)
    box_coverage = result.get_status_counts().sum() * initial_scene.box_size**2 / samples[0].size
    # Defocused spots inflate the width measured from fluctuations, but not the fitted one.
    if len(result.localizations) >= MIN_ISOLATED_SPOTS and box_coverage < MAX_BOX_COVERAGE:
        sigma = min(sigma, initial_scene.sigma)
    return replace(crowded_scene, model=replace(model, sigma=sigma))


def _measure_hot_pixel_excess(samples: list[Frame], scene: Scene) -> NDArray[np.float32]:
    """Return the ADU by which each hot pixel exceeds its neighbours, and 0 for other pixels."""
    noise, shape = AduNoise.from_camera(scene.camera, scene.noise), samples[0].shape
    excess = None
    if len(samples) >= MIN_BACKGROUND_FRAMES:
        excess = compute_steady_image(samples, noise, scene.sigma, scene.saturation_adu).hot_pixels
    return np.zeros(shape, np.float32) if excess is None else excess[:, : shape[1]]


def _read_steady_samples(movie: Movie, frames: range, scene: CrowdedScene) -> Stack:
    """Return the photons in `scene.window` of evenly spaced `frames`, so that a long blink is in few of them."""
    window = scene.window
    count = min(int(np.clip(STEADY_PIXELS // scene.hot_pixel_excess_adu.size, *STEADY_FRAME_RANGE)), len(frames))
    indices = (frames[index * len(frames) // count] for index in range(count))
    return np.concatenate(
        [scene.to_photons(window.read_pixels(movie, range(index, index + 1)), window) for index in indices]
    )


def _subtract_point_sources(steady: SteadyLight, scene: Scene) -> Stack:
    """Return the photons of `steady` without point sources such as fiducials, which are emitters, as in `localize`."""
    image = (steady.photons / scene.camera.photons_per_adu + scene.camera.offset).astype(np.float32)
    weight = np.maximum(steady.clear_counts, 1)
    sums = WeightedSum(*(np.pad(plane, ((0, 0), (0, RUN_LENGTH))) for plane in (image * weight, weight)))
    sources_adu = find_steady_sources(SteadyImage(sums, image, None), scene).image_adu
    if sources_adu is None:
        return steady.photons
    return np.maximum(steady.photons - sources_adu * np.float32(scene.camera.photons_per_adu), steady.photons.min())
