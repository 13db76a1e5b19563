"""Colour coding by z, the side view, and exported 3D images."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from streamloc import Camera, InputError, Localizations
from streamloc.export.exporter import export_localizations
from streamloc.export.options import ExportOptions
from streamloc.io.tables import TableInfo
from streamloc.render.points import BLOCK_ROWS
from streamloc.render.profile import compute_line_profile
from streamloc.render.raster import View, get_zero_shift
from streamloc.render.reconstruction import Reconstruction
from streamloc.render.section import Section
from streamloc.render.view_options import ViewOptions

SITES = np.array([[1005, 1005, -200], [2005, 2005, 300], [2005, 505, 0]])  # the last is off the line
AZIMUTHS = np.array([30, 359, 270])
ROWS = BLOCK_ROWS + 1001
LINE = Section(x0_nm=505, y0_nm=505, x1_nm=2505, y1_nm=2505, z_bottom_nm=-500, z_top_nm=500)


def compute_drift(frames):
    return np.outer(frames, [0, 0, 0.2])


@pytest.fixture(scope="module")
def table():
    rng, site = np.random.default_rng(0), np.arange(ROWS) % 3
    x, y, z = rng.normal(SITES[site], (4, 4, 20)).T
    columns = {"frame": np.arange(ROWS) // 100, "x_nm": x, "y_nm": y, "z_nm": z}
    columns |= {"precision_nm": np.full(ROWS, 4), "z_precision_nm": np.where(site, 20, 10)}
    return Localizations(columns | {"azimuth_deg": rng.normal(AZIMUTHS[site], 5) % 360})


@pytest.fixture(scope="module")
def reconstruction(table):
    """A reconstruction of `table` with drift added in z."""
    reconstruction = Reconstruction(3000, 3000)
    reconstruction.add(Localizations.empty())
    reconstruction.add(Localizations(table.columns | {"z_nm": table["z_nm"] + compute_drift(table["frame"])[:, 2]}))
    return reconstruction


def make_full_view(pixel_nm):
    return View(left_nm=0, top_nm=0, pixel_nm=pixel_nm, width=3000 // pixel_nm, height=3000 // pixel_nm)


def sample_plane(image, plane, positions):
    columns, rows = (np.array(positions)[:, :2] // image.pixel_nm).astype(int).T
    return plane[rows, columns]


@pytest.mark.parametrize("pixel_nm", [5, 30])
def test_colour_plane_holds_mean_z_or_azimuth(reconstruction, pixel_nm):
    image = reconstruction.render(make_full_view(pixel_nm), shift=compute_drift, by="depth")
    assert sample_plane(image, image.colour_plane, SITES) == pytest.approx(SITES[:, 2], abs=2)
    assert image.colour_span == (-250, 350)
    np.testing.assert_array_equal(
        image.values, reconstruction.render(make_full_view(pixel_nm), shift=compute_drift).values
    )
    image = reconstruction.render(make_full_view(pixel_nm), by="azimuth")
    assert sample_plane(image, image.colour_plane, SITES) == pytest.approx(AZIMUTHS % 180, abs=0.5)


def test_z_filter_applies_after_drift_correction_and_sets_colour_span(reconstruction, table):
    for view_options in ViewOptions(z_nm_min=-190, z_nm_max=310), ViewOptions(z_precision_nm_max=15):
        image = reconstruction.render(make_full_view(30), view_options, compute_drift, by="depth")
        assert image.values.sum() * 0.03**2 == pytest.approx(len(view_options.filter_table(table)), rel=0.01)
    assert reconstruction.render(
        make_full_view(30), ViewOptions(z_nm_min=-190, z_nm_max=310), compute_drift, by="depth"
    ).colour_span == (-190, 310)
    edges, counts = map(np.array, reconstruction.build_histograms(compute_drift)["z_nm"].values())
    assert counts[abs(edges[1:] - 300) < 100].sum() == pytest.approx(ROWS / 3, rel=0.02)


@pytest.mark.parametrize("pixel_nm", [5, 30])
def test_side_view_maps_distance_to_x_and_z_upwards(reconstruction, pixel_nm):
    image = reconstruction.render(make_full_view(pixel_nm), shift=compute_drift, by="depth", section=LINE)
    assert image.values.sum() * (image.pixel_nm / 1000) ** 2 == pytest.approx(2 * ROWS / 3, rel=0.01)
    assert sample_plane(image, image.colour_plane, [[707, 700], [2121, 200]]) == pytest.approx(
        [-200, 300], abs=pixel_nm / 2 + 3
    )
    assert sample_plane(image, image.values, [[707, 200], [2121, 700]]).max() == 0


def test_z_profile_measures_layer_position_and_thickness(reconstruction):
    profile = compute_line_profile(reconstruction, LINE, ViewOptions(z_nm_min=100), compute_drift)
    assert (profile["from_nm"] + profile["to_nm"]) / 2 == pytest.approx(300, abs=2)
    assert profile["fwhm_nm"] == pytest.approx(2.355 * 20, rel=0.06)


def test_side_view_is_blank_for_an_empty_run_and_raises_for_a_2d_run(table):
    reconstruction = Reconstruction(3000, 3000)
    assert not reconstruction.render(make_full_view(30), by="depth", section=LINE).values.any()
    assert compute_line_profile(reconstruction, LINE, ViewOptions(), get_zero_shift)["fwhm_nm"] is None
    reconstruction.add(Localizations({name: table[name] for name in ("frame", "x_nm", "y_nm")}))
    with pytest.raises(InputError, match="no z"):
        reconstruction.render(make_full_view(30), section=LINE)


def test_exported_images_are_coloured_by_z_and_stack_has_z_calibration(table, tmp_path, monkeypatch):
    monkeypatch.setattr("streamloc.render.image.MAX_PIXELS_PER_PASS", 4 * 300**2)
    camera = Camera(pixel_size_nm=100, offset=0, electrons_per_adu=1)
    info = TableInfo(source={}, width=30, height=30, frames=1, camera=camera, settings={})
    paths = png, colour, projection, stack = [
        tmp_path / f"a{suffix}" for suffix in (".png", ".colour.tif", ".tif", ".stack.TIF")
    ]
    export_localizations([table[:3000]], info, paths, ExportOptions(drift=False, z_slice_nm=40, scale_bar=False))

    pixels = np.asarray(image := Image.open(png))
    assert json.loads(image.text["Description"])["colours_z_nm"] == [-250, 350]
    assert [pixels[y // 10, x // 10].argmax() for x, y, _ in SITES] == [2, 0, 1]  # blue, red and green
    assert pixels[300:].any()  # the colour bar
    np.testing.assert_array_equal(tifffile.imread(colour), pixels)

    with tifffile.TiffFile(stack) as file:
        slices, metadata = file.asarray(), file.imagej_metadata
    np.testing.assert_allclose(slices.sum(axis=0), tifffile.imread(projection), rtol=0.005, atol=1e-3)
    z_nm = (np.arange(metadata["slices"]) - metadata["zorigin"]) * metadata["spacing"] * 1000
    mean_z_nm = [np.average(z_nm, weights=slices[:, y // 10, x // 10]) for x, y, _ in SITES]
    assert mean_z_nm == pytest.approx(SITES[:, 2], abs=3)
