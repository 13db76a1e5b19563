"""Emitters at given positions, without blinking or drift: test patterns and bead stacks."""

from collections.abc import Iterator
from math import ceil
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamloc.core.errors import InputError
from streamloc.core.localizations import Localizations
from streamloc.simulation.imager import Imager, RandomStreams, sample_orientations
from streamloc.simulation.microscope import Exposure, collect_movie
from streamloc.simulation.optics import MAX_Z_NM, Floats
from streamloc.simulation.scene import Scene

EMITTER_COLUMNS = ("frame", "z_nm", "photons", "polar_deg", "azimuth_deg", "molecule")
MAX_PLANES = 10_000


def draw(scene: Scene, x_nm: ArrayLike, y_nm: ArrayLike, **columns: ArrayLike) -> Exposure:
    """Return a movie of the given emitters, with the optics, background and camera of `scene`, and its ground truth.

    `columns` may be `frame`, `z_nm`, `photons`, `polar_deg`, `azimuth_deg` and `molecule`. All are broadcast together.
    `frame` and `z_nm` default to 0, and photons and angles to those of `scene`.
    """
    return collect_movie(
        _iter_noisy_frames(_iter_expected_frames(scene, x_nm, y_nm, columns)),
        int(np.max(np.asarray(columns.get("frame", 0)), initial=0)) + 1,
    )


def expected(scene: Scene, x_nm: ArrayLike, y_nm: ArrayLike, **columns: ArrayLike) -> Floats:
    """Return the noise-free frames of `draw`, in photons."""
    return np.array([photons for _, photons, _ in _iter_expected_frames(scene, x_nm, y_nm, columns)])


def _iter_expected_frames(
    scene: Scene, x_nm: ArrayLike, y_nm: ArrayLike, columns: dict[str, ArrayLike]
) -> Iterator[tuple[Imager, Floats, Localizations]]:
    if unknown := columns.keys() - EMITTER_COLUMNS:
        raise InputError(
            f"unknown emitter column {', '.join(sorted(unknown))}: choose from {', '.join(EMITTER_COLUMNS)}"
        )
    if scene.psf != "dipole" and columns.keys() & {"polar_deg", "azimuth_deg"}:
        raise InputError(f"polar_deg and azimuth_deg need the dipole PSF, not {scene.psf}")
    if "z_nm" in columns and not scene.has_z:
        scene = scene.replace_fields(z_range_nm=(0, 0))
    inputs = {"x_nm": x_nm, "y_nm": y_nm, "frame": 0, "photons": scene.photons} | ({"z_nm": 0} if scene.has_z else {})
    inputs |= columns
    emitters = {
        name: column.astype(int if name in ("frame", "molecule") else float).ravel()
        for name, column in zip(inputs, np.broadcast_arrays(*inputs.values()), strict=True)
    }
    if not all(np.isfinite(emitters[name]).all() for name in emitters if not name.endswith("_deg")):
        raise InputError("the emitters' positions and photons must be finite")
    frames = emitters.pop("frame")
    if (frames < 0).any() or (emitters["photons"] < 0).any():
        raise InputError("an emitter's frame and photons must not be negative")
    defaults: dict[str, NDArray[Any]] = {"molecule": np.arange(len(frames))}
    emitters = defaults | sample_orientations(RandomStreams.from_scene(scene).dipoles, scene, len(frames)) | emitters
    imager, order = Imager(scene), np.argsort(frames, kind="stable")
    for frame, rows in enumerate(np.split(order, np.cumsum(np.bincount(frames))[:-1])):
        yield imager, *imager.render_frame(frame, {name: column[rows] for name, column in emitters.items()})


def _iter_noisy_frames(exposures: Iterator[tuple[Imager, Floats, Localizations]]) -> Iterator[Exposure]:
    return ((imager.simulate_readout(photons), truth) for imager, photons, truth in exposures)


def grid(scene: Scene, count: int, frames: int = 1) -> tuple[Floats, Floats]:
    """Return x and y in nm, of shape (frames, count): a regular grid over the field, jittered by up to a pixel."""
    width, height = scene.size_nm
    column_count = min(ceil((count * width / height) ** 0.5), count)
    row, column = np.divmod(np.arange(count), column_count)
    jitter_x, jitter_y = (
        RandomStreams.from_scene(scene).beads.uniform(-1, 1, (2, frames, count)) * scene.camera.pixel_size_nm
    )
    return (column + 0.5) * width / column_count + jitter_x, (row + 0.5) * height / ceil(
        count / column_count
    ) + jitter_y


def bead_stack(
    scene: Scene,
    planes: int,
    step_nm: float,
    *,
    places_nm: ArrayLike | None = None,
    heights_nm: ArrayLike = 0,
    brightness: ArrayLike = 1,
    **changes: Any,
) -> Exposure:
    """Return a z-stack of beads and its ground truth. In plane k, z = (k − (planes − 1)/2) × step_nm + `heights_nm`.

    `places_nm` has a row of (x, y) per bead. By default the beads lie on a grid: `scene.beads` of them, or one per
    5 µm square. Each emits `scene.bead_photons` × `brightness`. Other keywords set fields of `scene`.
    """
    return collect_movie(
        iter_bead_planes(scene.replace_fields(**changes), planes, step_nm, places_nm, heights_nm, brightness), planes
    )


def iter_bead_planes(
    scene: Scene,
    planes: int,
    step_nm: float,
    places_nm: ArrayLike | None = None,
    heights_nm: ArrayLike = 0,
    brightness: ArrayLike = 1,
) -> Iterator[Exposure]:
    """Return an iterator over the planes of `bead_stack`."""
    if not 1 <= planes <= MAX_PLANES:
        raise InputError(f"a stack has 1 to {MAX_PLANES:,} planes, not {planes:,}")
    if not abs(step_nm) * (planes - 1) <= 2 * MAX_Z_NM:
        raise InputError(f"{planes} planes, {step_nm:g} nm apart, extend more than {MAX_Z_NM} nm from focus")
    if places_nm is None:
        x_nm, y_nm = grid(scene, scene.beads or max(int(scene.size_nm[0] // 5000 * (scene.size_nm[1] // 5000)), 1))
    else:
        x_nm, y_nm = np.reshape(places_nm, (-1, 2)).T
    plane = np.arange(planes)[:, None]
    columns: dict[str, ArrayLike] = {
        "frame": plane,
        "z_nm": (plane - (planes - 1) / 2) * step_nm + np.asarray(heights_nm),
        "photons": scene.bead_photons * np.asarray(brightness),
        "molecule": np.arange(-x_nm.size, 0),
    }
    if scene.psf == "dipole":
        columns |= {"polar_deg": np.nan, "azimuth_deg": np.nan}
    return _iter_noisy_frames(_iter_expected_frames(scene, x_nm, y_nm, columns))
