"""Measure the error of the gain estimated from a blinking movie, over random scenes and cameras.

python benchmarks/gain.py [SCENES]
"""

import sys

import numpy as np
from scipy.ndimage import gaussian_filter
from scipy.special import ndtr

import streamloc
from streamloc.calibration.camera.gain_from_blinking import estimate_transfer_from_blinking

FRAME_COUNT, FRAME_SIZE = 600, 96
RANGES = {  # each is sampled log-uniformly
    "sigma_px": (0.65, 2),
    "photons": (400, 30_000),
    "background": (2, 200),
    "spots": (4, 80),  # per frame
    "on_frames": (0.7, 8),
    "unevenness": (0.02, 0.6),
    "gain_std": (0.003, 0.02),
    "electrons_per_adu": (0.2, 2),
}


def render_frames(rng: np.random.Generator, scene: dict[str, float]) -> np.ndarray:
    """Return expected photons: Gaussian spots, which are sharper than real ones, on an uneven, bleaching background."""
    blink_count = round(FRAME_COUNT * scene["spots"] / scene["on_frames"])
    positions = FRAME_SIZE * rng.random((2, blink_count, 1))
    y_profiles, x_profiles = np.diff(ndtr((np.arange(FRAME_SIZE + 1) - positions) / scene["sigma_px"]))
    photons, start = scene["photons"] * rng.lognormal(0, 0.5, blink_count), FRAME_COUNT * rng.random(blink_count)
    end = start + rng.exponential(scene["on_frames"], blink_count)
    pattern = gaussian_filter(rng.normal(size=(FRAME_SIZE, FRAME_SIZE)), 6)
    background = scene["background"] * np.exp(scene["unevenness"] * pattern / pattern.std())
    frames = np.empty((FRAME_COUNT, FRAME_SIZE, FRAME_SIZE))
    for index in range(FRAME_COUNT):
        on_fraction = np.minimum(end, index + 1) - np.maximum(start, index)
        is_on = on_fraction > 0
        spots = (y_profiles[is_on].T * (on_fraction * photons)[is_on]) @ x_profiles[is_on]
        frames[index] = spots + background * np.exp(-index / FRAME_COUNT)
    return frames


def measure_gain_error(seed: int) -> float:
    """Return the relative gain error. A third of the cameras are EMCCDs; the rest have offset and read noise maps."""
    rng, shape = np.random.default_rng(seed), (FRAME_SIZE, FRAME_SIZE)
    scene = {name: float(np.exp(rng.uniform(*np.log(limits)))) for name, limits in RANGES.items()}
    electrons = rng.poisson(render_frames(rng, scene)) * rng.normal(1, scene["gain_std"], shape)
    if (em_gain := 1 if seed % 3 else 100) > 1:
        scene["electrons_per_adu"] *= 10
        electrons = rng.normal(rng.gamma(electrons, em_gain), 50)
    else:
        electrons = rng.normal(electrons + rng.normal(0, 1, shape), np.maximum(1.1 + 1.1 * rng.pareto(2.7, shape), 1.4))
    movie = np.rint(200 + electrons / scene["electrons_per_adu"]).clip(0, 65535).astype(np.uint16)
    try:
        estimated = estimate_transfer_from_blinking(streamloc.open_movie(movie)).compute_electrons_per_adu(em_gain)
    except streamloc.InputError:
        estimated = np.nan
    relative_error = estimated / scene["electrons_per_adu"] - 1
    print(
        f"{relative_error:+7.1%}  em_gain {em_gain},", ", ".join(f"{name} {value:.3g}" for name, value in scene.items())
    )
    return relative_error


if __name__ == "__main__":
    errors = np.abs([measure_gain_error(seed) for seed in range(int(sys.argv[1]) if sys.argv[1:] else 60)])
    print(f"Median {np.nanmedian(errors):.1%}, worst {np.nanmax(errors):.1%}; {np.isnan(errors).sum()} refused")
