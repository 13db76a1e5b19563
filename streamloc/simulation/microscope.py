"""The simulated microscope, which combines sample, optics and camera."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.simulation.imager import Imager, RandomStreams, build_psf, sample_orientations
from streamloc.simulation.photophysics import Fluorophores
from streamloc.simulation.scene import Scene
from streamloc.simulation.structures import STRUCTURES, sample_uniform_points

Exposure = tuple[NDArray[np.uint16], Localizations]


class Microscope:
    """An unbounded source of frames: `snap`, or iteration, returns the next frame and its ground truth.

    The truth has a row per emitter, with `frame`, `x_nm`, `y_nm`, expected `photons` (including those outside the
    frame), `background` and `molecule`, which is negative for beads. Depending on the scene, it also has `z_nm`, a
    dipole's `polar_deg` and `azimuth_deg`, and `drift_x_nm`, `drift_y_nm` and `drift_z_nm`. Positions include drift.
    """

    def __init__(self, scene: Scene) -> None:
        self.scene = scene
        self.camera = scene.camera
        self.frame_index = 0  # of the next frame
        self.activation = 1.0
        self.drift_nm = np.zeros(3)  # (x, y, z) in the next frame
        streams = RandomStreams.from_scene(scene)
        sites = STRUCTURES[scene.structure](streams.structure, scene.molecules, scene.size_nm)
        beads = 0.8 * sample_uniform_points(streams.beads, scene.beads, scene.size_nm) + 0.1 * complex(*scene.size_nm)
        self._positions = np.concatenate([sites["position"], beads])
        self._molecule_columns = {
            name: np.append(column, np.full(scene.beads, np.nan))
            for name, column in sample_orientations(streams.dipoles, scene, scene.molecules).items()
        }
        if scene.has_z:
            low, high = scene.z_range_nm or (0, 0)
            z_nm = np.clip(low + (high - low) * sites["z_fraction"] + sites["z_offset_nm"], low, high)
            self._molecule_columns["z_nm"] = np.append(z_nm, np.zeros(scene.beads))
        self._fluorophores = Fluorophores(streams.blinking, scene)
        self._drift_rng = streams.drift
        self._imager = Imager(scene)

    def defocus(self, widening: float) -> None:
        """Widen the spots of all later frames by the factor `widening`; 1 is in focus."""
        if not 1 <= widening <= 20:
            raise InputError(f"widening must be a factor from 1 to 20, not {widening}")
        self._imager.psf = build_psf(self.scene, widening)

    @property
    def activation(self) -> float:
        """The activation laser's level. The activation rate is proportional to it; 1 gives the scene's density."""
        return self._activation

    @activation.setter
    def activation(self, level: float) -> None:
        if not 0 <= level < np.inf:
            raise InputError(f"the activation level must be finite and not negative, but is {level}")
        self._activation = level

    @property
    def unbleached_count(self) -> int:
        """The number of molecules that can still blink."""
        return self._fluorophores.unbleached_count

    def snap(self) -> Exposure:
        """Return the next frame and its ground truth."""
        scene = self.scene
        molecules, photons = self._fluorophores.advance_frame(self.activation)
        molecules = np.concatenate([molecules, np.arange(-scene.beads, 0)])
        lateral_drift_nm = complex(*self.drift_nm[:2])
        positions = self._positions[molecules] + lateral_drift_nm
        emitters = {
            "x_nm": positions.real,
            "y_nm": positions.imag,
            "photons": np.concatenate([photons, np.full(scene.beads, scene.bead_photons)]),
            "molecule": molecules,
            **{name: column[molecules] for name, column in self._molecule_columns.items()},
        }
        if scene.has_z:
            emitters["z_nm"] += self.drift_nm[2]
        if any(scene.drift_nm + scene.wander_nm):
            for axis, drift in zip("xyz", self.drift_nm, strict=True):
                emitters[f"drift_{axis}_nm"] = np.full(len(molecules), drift)
            self.drift_nm = self.drift_nm + self._drift_rng.normal(scene.drift_nm, scene.wander_nm)
        image, truth = self._imager.render_frame(self.frame_index, emitters, lateral_drift_nm)
        self.frame_index += 1
        return self._imager.simulate_readout(image), truth

    def __iter__(self) -> Iterator[Exposure]:
        while True:
            yield self.snap()


def simulate(frames: int, scene: Scene | None = None, **changes: Any) -> Exposure:
    """Return a movie of shape (frames, height, width) and its ground truth. Keywords set fields of `Scene`."""
    if frames < 1:
        raise InputError(f"a movie needs at least 1 frame, not {frames}")
    return collect_movie(iter(Microscope((scene or Scene()).replace_fields(**changes))), frames)


def collect_movie(exposures: Iterator[Exposure], frame_count: int) -> Exposure:
    """Return the next `frame_count` of `exposures` as one movie, preallocated to avoid a second copy in memory."""
    first, truth = next(exposures)
    movie, truths = np.empty((frame_count, *first.shape), np.uint16), [truth]
    movie[0] = first
    for frame in movie[1:]:
        frame[:], truth = next(exposures)
        truths.append(truth)
    return movie, Localizations.concatenate(truths)
