"""Fluorophore positions. Each structure returns `count` sites inside a field of `size` = (width, height) in nm."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import KDTree

Points = NDArray[np.complex128]
Sites = NDArray[np.void]
Size = tuple[float, float]
Structure = Callable[[Generator, int, Size], Sites]

# `position` is x + iy. z is `z_fraction` (0 to 1) of the sample's z range, plus `z_offset_nm` for fixed-size detail.
SITE_DTYPE = np.dtype([("position", complex), ("z_fraction", float), ("z_offset_nm", float)])

VERTEX_SPACING_NM = 25.0  # along a filament
TUBE_RADIUS_NM = 20.0  # a microtubule with its antibodies
PORE_RADIUS_NM = 53.5  # the Nup96 ring of a nuclear pore, which has eight corners
PORE_HEIGHT_NM = 50.0  # between its two rings
LINKER_SIGMA_NM = 3.0  # offset of a fluorophore from its target
BAR_PERIODS_NM = (100, 200, 300, 400)  # of the bar target's bands, from the top


def sample_uniform_points(rng: Generator, count: int, size: Size) -> Points:
    return rng.uniform(0, size[0], count) + 1j * rng.uniform(0, size[1], count)


def generate_uniform_sites(rng: Generator, count: int, size: Size) -> Sites:
    return _build_sites(sample_uniform_points(rng, count, size), _spawn_z_rng(rng).random(count))


def generate_bars(rng: Generator, count: int, size: Size) -> Sites:
    """Generate vertical bars with a 50% duty cycle, in a band per `BAR_PERIODS_NM`, on a plane tilted along x."""
    points = sample_uniform_points(rng, 3 * count + 1000, size)
    points = points[compute_bar_phase(points.real, points.imag, size)[0] < 0.5]
    return _select_sites(rng, _build_sites(points, points.real / size[0]), count, size)


def compute_bar_phase(
    x_nm: NDArray[Any], y_nm: NDArray[Any], size: Size
) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return each position's phase in the bar pattern (0 to 1; the bar is below 0.5), and its period in nm."""
    periods = np.take(BAR_PERIODS_NM, (len(BAR_PERIODS_NM) * y_nm / size[1]).astype(int), mode="clip")
    return x_nm / periods % 1, periods


def generate_filaments(rng: Generator, count: int, size: Size) -> Sites:
    """Generate gently curved tubes that cross the field in all directions."""
    path_count, step_count = round(np.sqrt(size[0] * size[1]) / 1000) + 3, int(max(size) / VERTEX_SPACING_NM) + 2
    paths: NDArray[Any] = np.cumsum(
        VERTEX_SPACING_NM
        * np.exp(1j * (_sample_headings(rng, path_count, 2 * step_count) + _sample_angles(rng, path_count)[:, None])),
        axis=1,
    )
    paths += sample_uniform_points(rng, path_count, size)[:, None] - paths[:, [step_count]]
    return _select_sites(rng, _sample_tube_sites(rng, 4 * count + 1000, paths), count, size)


def generate_pores(rng: Generator, count: int, size: Size) -> Sites:
    """Generate nuclear pores, viewed along their axis, at up to 4 per µm²."""
    centres = _enforce_min_distance(
        sample_uniform_points(rng, int(4e-6 * size[0] * size[1]) + 1, size), 3.5 * PORE_RADIUS_NM
    )
    return _select_sites(rng, _sample_pore_sites(rng, count + 1000, centres, centres.real / size[0]), count, size)


def generate_cell(rng: Generator, count: int, size: Size) -> Sites:
    """Generate a nucleus with pores, microtubules that radiate from a centrosome beside it, and coated pits."""
    min_size = min(size)
    nucleus, radius = complex(0.58 * size[0], 0.56 * size[1]), 0.16 * min_size
    stretch = 0.16 * np.exp(1.2j)

    def warp_points(points: Points) -> Points:  # the nucleus is generated as a circle at the origin
        return np.asarray(nucleus + points + stretch * points.conj())

    tubes = _sample_tube_sites(
        rng, 2 * count + 1000, warp_points(_trace_aster_paths(rng, radius, length_nm=0.8 * min_size))
    )
    pore_centres = _enforce_min_distance(
        _sample_annulus(rng, int(20e-6 * radius**2) + 1, 0, 0.96 * radius), 3.5 * PORE_RADIUS_NM
    )
    pit_centres = _enforce_min_distance(
        _sample_annulus(rng, int(4e-7 * min_size**2) + 1, 1.3 * radius, 0.7 * min_size), 400
    )
    envelope: NDArray[Any] = radius * np.exp(1j * _sample_angles(rng, count // 25))
    parts = [
        _sample_pore_sites(rng, count // 8, warp_points(pore_centres), 1 - abs(pore_centres / radius) ** 2 / 2),
        _sample_pit_sites(rng, count // 10, warp_points(pit_centres)),
        _build_sites(warp_points(envelope) + _sample_offsets(rng, len(envelope), TUBE_RADIUS_NM), 0.5),
    ]
    return _select_sites(rng, np.concatenate([tubes, *parts]), count, size)


STRUCTURES: dict[str, Structure] = {
    "uniform": generate_uniform_sites,
    "filaments": generate_filaments,
    "pores": generate_pores,
    "cell": generate_cell,
    "bars": generate_bars,
}


def _build_sites(positions: Points, z_fraction: ArrayLike, z_offset_nm: ArrayLike = 0) -> Sites:
    sites = np.empty(len(positions), SITE_DTYPE)
    sites["position"], sites["z_fraction"], sites["z_offset_nm"] = positions, z_fraction, z_offset_nm
    return sites


def _spawn_z_rng(rng: Generator) -> Generator:
    """Return a separate generator for z, so that sampling z does not change the lateral positions."""
    return rng.spawn(1)[0]


def _sample_angles(rng: Generator, count: int) -> NDArray[np.float64]:
    return rng.uniform(0, 2 * np.pi, count)


def _sample_offsets(rng: Generator, count: int, sigma_nm: float) -> Points:
    return rng.normal(0, sigma_nm, count) + 1j * rng.normal(0, sigma_nm, count)


def _sample_annulus(rng: Generator, count: int, inner: float, outer: float) -> Points:
    return np.asarray(np.sqrt(rng.uniform(inner**2, outer**2, count)) * np.exp(1j * _sample_angles(rng, count)))


def _enforce_min_distance(points: Points, distance_nm: float) -> Points:
    """Return `points` without the later one of each pair that is closer than `distance_nm`."""
    pairs = KDTree(np.column_stack([points.real, points.imag])).query_pairs(distance_nm, output_type="ndarray")
    return np.delete(points, pairs[:, 1])


def is_in_field(points: Points, size: Size) -> NDArray[np.bool_]:
    return (points.real >= 0) & (points.real < size[0]) & (points.imag >= 0) & (points.imag < size[1])


def _select_sites(rng: Generator, sites: Sites, count: int, size: Size) -> Sites:
    inside = sites[is_in_field(sites["position"], size)]
    if not len(inside):  # the field is smaller than one element of the structure
        return generate_uniform_sites(rng, count, size)
    return rng.choice(inside, count, replace=len(inside) < count)


def _sample_headings(rng: Generator, path_count: int, step_count: int) -> NDArray[np.float64]:
    """Return the heading at each step of `path_count` worm-like chains, whose curvature varies over about 1 µm."""
    return np.asarray(np.cumsum(gaussian_filter1d(rng.normal(0, 0.028, (path_count, step_count)), 25), axis=1))


def _trace_aster_paths(rng: Generator, radius: float, length_nm: float) -> Points:
    """Return paths from a centrosome along randomly perturbed streamlines around a nucleus at the origin."""
    path_count, step_count = 72, int(length_nm / VERTEX_SPACING_NM) + 2
    centrosome = 1.7 * radius * np.exp(-2.45j)
    image_source = radius**2 / centrosome.conj()  # Milne-Thomson's circle theorem keeps the flow out of the nucleus
    deviations = gaussian_filter1d(rng.normal(0, 6, (path_count, step_count)), 70)
    start_angles = 2 * np.pi * (np.arange(path_count) + rng.random(path_count)) / path_count
    point = centrosome + radius * rng.uniform(0.03, 0.3, path_count) * np.exp(1j * start_angles)
    paths = np.empty((path_count, step_count), complex)
    for step in range(step_count):
        paths[:, step] = point
        flow = np.conj(1 / (point - centrosome) + 1 / (point - image_source) - 1 / point)
        deviation_scale = np.tanh(2 * (abs(point) / radius - 1))
        point = point + VERTEX_SPACING_NM * flow / abs(flow) * np.exp(1j * deviation_scale * deviations[:, step])
    return paths


def _sample_tube_sites(rng: Generator, count: int, paths: Points) -> Sites:
    """Sample labels on the walls of hollow tubes along `paths`, whose z varies sinusoidally with a 20 µm period."""
    path, step = rng.integers(len(paths), size=count), rng.integers(paths.shape[1] - 1, size=count)
    start = paths[path, step]
    tangent = paths[path, step + 1] - start
    angle = _sample_angles(rng, count)
    radial = 1j * tangent / abs(tangent) * TUBE_RADIUS_NM * np.cos(angle)
    positions = start + rng.random(count) * tangent + radial + _sample_offsets(rng, count, LINKER_SIGMA_NM)
    z_wave = np.sin(_sample_angles(_spawn_z_rng(rng), len(paths))[path] + 2 * np.pi * step * VERTEX_SPACING_NM / 20_000)
    return _build_sites(positions, (1 + z_wave) / 2, TUBE_RADIUS_NM * np.sin(angle))


def _sample_pore_sites(rng: Generator, count: int, centres: Points, z_fractions: NDArray[np.float64]) -> Sites:
    pore = rng.integers(len(centres), size=count)
    corner_angle = _sample_angles(rng, len(centres))[pore] + rng.integers(8, size=count) * np.pi / 4
    positions = (
        centres[pore] + PORE_RADIUS_NM * np.exp(1j * corner_angle) + _sample_offsets(rng, count, LINKER_SIGMA_NM)
    )
    return _build_sites(positions, z_fractions[pore], PORE_HEIGHT_NM * _spawn_z_rng(rng).choice([-0.5, 0.5], count))


def _sample_pit_sites(rng: Generator, count: int, centres: Points) -> Sites:
    """Sample labels on hemispherical coats at the bottom of the cell, which project to discs with a bright edge."""
    pit = rng.integers(len(centres), size=count)
    radius, height = rng.uniform(55, 95, len(centres))[pit], rng.random(count)
    radial = radius * np.sqrt(1 - height**2) * np.exp(1j * _sample_angles(rng, count))
    return _build_sites(centres[pit] + radial + _sample_offsets(rng, count, LINKER_SIGMA_NM), 0, radius * height)
