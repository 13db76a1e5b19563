"""Per-pixel correction of sCMOS frames (Huang et al. 2013), so that later stages can assume uniform pixels."""

import math
import threading

import numpy as np
from numpy.typing import NDArray

from streamloc.backends.cpu.blur import mirror_index
from streamloc.core.camera import Camera
from streamloc.core.errors import InputError
from streamloc.core.frames import Frame, Pixels, as_read_only
from streamloc.core.maps import OFFSET, RESPONSE, VARIANCE
from streamloc.noise.poisson import AduNoise, Poisson
from streamloc.simd import RUN_LENGTH, Lanes, inlined, kernel, load_run, store_run, where

Map = NDArray[np.float32]
Stencil = tuple[Lanes, Lanes, Lanes, Lanes, Lanes]  # a pixel and its four neighbours

DOWNWEIGHT_BATCH_PIXELS = 1 << 19  # pixels to downweight and search at once, so that they stay in the cache
PATTERN_CHECK_SIZE = 512
PATTERN_SIGNIFICANCE = 5.0  # standard errors

_thread_buffers = threading.local()


def compute_extra_variance(camera: Camera) -> Map | None:
    """Return each pixel's excess variance in ADU² after `correct_offset_and_gain`, or None without maps."""
    if camera.maps is None:
        return None
    return np.asarray(camera.maps.planes[VARIANCE] / camera.maps.planes[RESPONSE] ** 2, np.float32)


def correct_offset_and_gain(pixels: Pixels, camera: Camera, saturation_adu: float, *, reuse: bool = False) -> Pixels:
    """Return `pixels` corrected to the camera's uniform offset and gain. Saturated pixels equal `saturation_adu`.

    With `reuse`, the result is a thread-local buffer that the next such call overwrites.
    """
    if camera.saturation_adu and pixels.max() > saturation_adu:
        pixels = np.minimum(pixels, pixels.dtype.type(saturation_adu))
    if camera.maps is None:
        return pixels
    corrected = _get_scratch_buffer("corrected", pixels.shape, reuse)
    _correct_offset_and_gain(
        as_read_only(pixels), camera.maps.planes, np.float32(camera.offset), np.float32(saturation_adu), corrected
    )
    return corrected


@kernel
def _correct_offset_and_gain(
    pixels: Pixels, planes: Map, offset: np.float32, saturation_adu: np.float32, corrected: Pixels
) -> None:
    for frame in range(len(pixels)):
        for y in range(pixels.shape[1]):
            raw, row, offsets, response = pixels[frame, y], corrected[frame, y], planes[OFFSET, y], planes[RESPONSE, y]
            for x in range(len(raw)):
                value = np.float32(raw[x])
                corrected_value = (value - offset - offsets[x]) / response[x] + offset
                row[x] = value if value == saturation_adu else corrected_value


def downweight_noisy_pixels(
    corrected: Pixels, camera: Camera, extra_variance: Map | None, *, reuse: bool = False
) -> Pixels:
    """Return frames for detection, with each noisy pixel's deviation from its neighbours weighted by 1 ÷ its variance.

    `reuse` is as for `correct_offset_and_gain`.
    """
    if extra_variance is None:
        return corrected
    output = _get_scratch_buffer("downweighted", corrected.shape, reuse)
    _downweight_noisy_pixels(
        as_read_only(corrected), extra_variance, AduNoise.from_camera(camera, Poisson.from_camera(camera)), output
    )
    return output


def _get_scratch_buffer(key: str, shape: tuple[int, ...], reuse: bool) -> Pixels:
    """Return a float32 array of `shape`. `reuse` caches it per thread: page faults cost more than filling it."""
    buffers, size = vars(_thread_buffers) if reuse else {}, math.prod(shape)
    if len(buffers.get(key, ())) < size:
        buffers[key] = np.empty(size, np.float32)
    return np.reshape(buffers[key][:size], shape)


@inlined
def _downweight_pixel(values: Stencil, extras: Stencil, noise: AduNoise) -> Lanes:
    dark_variance = 2 * noise.floor
    a = 1 / (dark_variance + extras[1])
    b = 1 / (dark_variance + extras[2])
    c = 1 / (dark_variance + extras[3])
    d = 1 / (dark_variance + extras[4])
    neighbour_mean = (a * values[1] + b * values[2] + c * values[3] + d * values[4]) / (a + b + c + d)
    shot_variance = noise.slope * neighbour_mean + noise.intercept - dark_variance
    # dark_variance + max(shot_variance, 0), in a form that compiles for both lanes and scalars
    base_variance = dark_variance + 0.5 * (shot_variance + abs(shot_variance))
    return neighbour_mean + (values[0] - neighbour_mean) * base_variance / (base_variance + extras[0])


@inlined
def _load_stencil(rows: tuple[Map, Map, Map], x: int) -> Stencil:
    above, row, below = rows
    return row[x], above[x], below[x], row[mirror_index(x - 1, len(row))], row[mirror_index(x + 1, len(row))]


@inlined
def _load_stencil_run(rows: tuple[Map, Map, Map], x: int) -> Stencil:
    above, row, below = rows
    return load_run(row, x), load_run(above, x), load_run(below, x), load_run(row, x - 1), load_run(row, x + 1)


@kernel
def _downweight_noisy_pixels(corrected: Pixels, extra: Map, noise: AduNoise, output: Pixels) -> None:
    frame_count, height, width = corrected.shape
    min_extra = 2 * noise.floor  # pixels below this excess variance barely affect a score
    has_runs = width >= RUN_LENGTH + 2
    for frame in range(frame_count):
        for y in range(height):
            up, down, target = mirror_index(y - 1, height), mirror_index(y + 1, height), output[frame, y]
            values = (corrected[frame, up], corrected[frame, y], corrected[frame, down])
            extras = (extra[up], extra[y], extra[down])
            for x in range(0, width, width - 1 if has_runs else 1):
                downweighted = _downweight_pixel(_load_stencil(values, x), _load_stencil(extras, x), noise)
                target[x] = downweighted if extra[y, x] > min_extra else corrected[frame, y, x]
            for start in range(1, width - 1 if has_runs else 0, RUN_LENGTH):
                x = min(start, width - 1 - RUN_LENGTH)
                run, variances = _load_stencil_run(values, x), _load_stencil_run(extras, x)
                store_run(target, x, where(variances[0] > min_extra, _downweight_pixel(run, variances, noise), run[0]))


def check_fixed_pattern(frames: list[Frame], camera: Camera) -> None:
    """Raise `InputError` if the offset map's pattern is clearly absent from `frames`.

    The maps then belong to another region of the sensor, or to another camera.
    """
    if camera.maps is None or min(frames[0].shape) < 2:
        return
    region = np.s_[:PATTERN_CHECK_SIZE, :PATTERN_CHECK_SIZE]
    median_image = np.median([frame[region] for frame in frames], axis=0)
    expected, observed = (
        np.diff(np.diff(image, axis=0)).ravel() for image in (camera.maps.planes[OFFSET][region], median_image)
    )
    # Exclude hot pixels, whose dark current depends on the exposure time.
    inliers = np.abs(expected) <= np.quantile(np.abs(expected), 0.95)
    inliers &= np.abs(observed) <= 5 * np.quantile(np.abs(observed), 0.75)
    expected, observed = expected[inliers].astype(float), observed[inliers]
    if (power := float(np.sum(expected**2))) > 0:  # not a dot product: BLAS would leave its threads spinning
        slope = float(np.sum(expected * observed)) / power
        error = 1.5 * math.sqrt(np.mean((observed - slope * expected) ** 2) / power)  # neighbouring cells share pixels
        if slope + PATTERN_SIGNIFICANCE * error < 0.5:
            raise InputError(
                f"the pixel pattern of camera {camera.maps.name} is not in these frames: they come from another "
                "region, readout mode or camera, or were processed. Check --corner, or calibrate again"
            )
