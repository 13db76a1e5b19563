"""Render emitters into a frame, with the scene's PSF, its one or two views, the background and the camera."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from streamloc.core.localizations import Localizations
from streamloc.simulation.background import Background
from streamloc.simulation.detector import simulate_readout
from streamloc.simulation.excitation import Excitation
from streamloc.simulation.optics import Airy, Diffraction, Floats, Gaussian, Psf, add_spots
from streamloc.simulation.pupil import Pupil
from streamloc.simulation.scene import Scene
from streamloc.simulation.structures import Points, is_in_field

Emitters = Mapping[str, NDArray[Any]]  # x_nm, y_nm, photons; optionally z_nm, polar_deg and azimuth_deg

_get_diffraction_psf = lru_cache(maxsize=16)(Diffraction)  # each instance caches its computed planes


class RandomStreams(NamedTuple):
    """Independent generators, so that changing the camera or the background does not change which molecules blink."""

    structure: Generator
    blinking: Generator
    beads: Generator
    background: Generator
    noise: Generator
    dipoles: Generator
    drift: Generator
    flicker: Generator

    @classmethod
    def from_scene(cls, scene: Scene) -> Self:
        return cls(*np.random.default_rng(scene.seed).spawn(len(cls._fields)))


def build_psf(scene: Scene, widening: float = 1) -> Psf:
    index, pixel_nm = scene.immersion_index, scene.camera.pixel_size_nm
    sigma = widening * scene.psf_sigma_nm / pixel_nm
    if scene.psf == "gaussian":
        return Gaussian(sigma, rayleigh_nm=4 * np.pi * index * scene.psf_sigma_nm**2 / scene.wavelength_nm)
    if scene.psf == "airy":
        pupil = Pupil("paraxial", 0.21 * scene.wavelength_nm / scene.psf_sigma_nm, scene.wavelength_nm, index, index)
        return _get_diffraction_psf(pupil, pixel_nm / widening) if scene.has_z else Airy(sigma)
    mismatched = scene.psf == "gibson-lanni"
    pupil = Pupil(
        "scalar" if mismatched else "vectorial",
        scene.numerical_aperture,
        scene.wavelength_nm,
        index,
        scene.sample_index or (1.33 if mismatched else index),
        2000 * mismatched if scene.depth_nm is None else scene.depth_nm,
        200 * (scene.psf == "astigmatic") if scene.astigmatism_nm is None else scene.astigmatism_nm,
        scene.astigmatism_angle_deg,
        double_helix=scene.psf == "double-helix",
    )
    return _get_diffraction_psf(pupil, pixel_nm / widening, fixed_dipoles=scene.psf == "dipole")


def sample_orientations(rng: Generator, scene: Scene, count: int) -> dict[str, Floats]:
    """Return the angle columns of `count` fixed dipoles: those of `scene` if set, else uniform over a hemisphere.

    The result is empty for other PSFs.
    """
    if scene.psf != "dipole":
        return {}
    sampled = {"polar_deg": np.degrees(np.arccos(rng.random(count))), "azimuth_deg": rng.uniform(0, 360, count)}
    return sampled | {name: np.full(count, angle) for name in sampled if (angle := getattr(scene, name)) is not None}


def compute_dipole_axes(emitters: Emitters) -> Floats:
    """Return a unit vector per emitter, or zeros for an emitter without angles, which rotates freely."""
    missing = np.full(len(emitters["photons"]), np.nan)
    polar, azimuth = (np.radians(emitters.get(name, missing)) for name in ("polar_deg", "azimuth_deg"))
    axes = np.column_stack([np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)])
    return np.asarray(np.nan_to_num(axes))


def iter_views(scene: Scene, positions: Points) -> Iterator[tuple[Points, float, float]]:
    """Yield (image positions before mirroring, in-focus z in nm, fraction of the photons) for each view."""
    if not (biplane := scene.biplane):
        yield positions, 0, 1
        return
    centre, similarity = complex(*scene.size_nm) / 2, biplane.scale * np.exp(1j * np.radians(biplane.rotation_deg))
    yield positions, -biplane.separation_nm / 2, biplane.split
    yield (
        centre + similarity * (positions - centre) + complex(*biplane.shift_nm),
        biplane.separation_nm / 2,
        1 - biplane.split,
    )


class Imager:
    def __init__(self, scene: Scene) -> None:
        streams = RandomStreams.from_scene(scene)
        self.psf = build_psf(scene)
        self._scene, self._noise_rng = scene, streams.noise
        self._background = Background(streams.background, scene)
        self._excitation = Excitation(streams.flicker, scene)

    def render_frame(self, frame: int, emitters: Emitters, drift_nm: complex = 0) -> tuple[Floats, Localizations]:
        """Return the expected photons per pixel, and the ground truth of the `emitters` inside the field and its stop.

        `drift_nm` = x + iy displaces the autofluorescence. The positions of `emitters` already include it.
        """
        scene, pixel_nm = self._scene, self._scene.camera.pixel_size_nm
        intensity = self._excitation.sample_intensity()
        illuminated = self._excitation.is_illuminated(emitters["x_nm"] + 1j * emitters["y_nm"])
        emitters = {name: column[illuminated] for name, column in emitters.items()}
        emitters["photons"] = intensity * emitters["photons"]
        positions = emitters["x_nm"] + 1j * emitters["y_nm"]
        z_nm, dipoles = emitters.get("z_nm", np.zeros(len(positions))), compute_dipole_axes(emitters)
        background = self._background.compute_photons(frame, drift_nm)
        background *= intensity * self._excitation.profile
        images = []
        for projected, focus_nm, fraction in iter_views(scene, positions):
            images.append(background * (2 * fraction) if scene.biplane else background.copy())
            x, y = projected.real / pixel_nm, projected.imag / pixel_nm
            add_spots(images[-1], self.psf, x, y, fraction * emitters["photons"], z_nm - focus_nm, dipoles)
        photons = images[0]
        if biplane := scene.biplane:
            photons = np.concatenate(
                [photons, np.flip(images[1], biplane.axis) if biplane.mirror else images[1]], biplane.axis
            )
        photons[self._background.hot_pixels] += self._background.hot_photons

        inside = is_in_field(positions, scene.size_nm)
        columns = {name: column[inside] for name, column in emitters.items()}
        local_background = background[
            (columns["y_nm"] / pixel_nm).astype(int), (columns["x_nm"] / pixel_nm).astype(int)
        ]
        leading = {name: columns.pop(name) for name in ("x_nm", "y_nm", "photons")}
        return photons, Localizations(
            {"frame": np.full(len(local_background), frame), **leading, "background": local_background, **columns}
        )

    def simulate_readout(self, photons: Floats) -> NDArray[np.uint16]:
        return simulate_readout(self._noise_rng, photons, self._scene.camera)
