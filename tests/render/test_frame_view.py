import numpy as np

from streamloc import Camera, Localizations
from streamloc.core.spots import Spots, SpotStatus
from streamloc.render.frame import MAX_MARKERS, build_spot_markers, render_frame
from streamloc.render.raster import Raster, View

CAMERA = Camera(pixel_size_nm=100, offset=100, electrons_per_adu=0.5)


def test_downsampled_view_is_max_pooled_in_photons():
    pixels = np.full((50, 101), 100, np.uint16)
    pixels[49, 100] = 300
    pixels[3:6, 9:12] = 90
    raster = render_frame(pixels, CAMERA, View(left_nm=0, top_nm=0, pixel_nm=260, width=40, height=40))
    expected = np.zeros((17, 34))
    expected[16, 33], expected[1, 3] = 100, -5
    np.testing.assert_array_equal(raster.values, expected)
    assert raster.pixel_nm == 300


def test_magnified_view_is_cropped_at_pixel_borders():
    pixels = np.arange(600, dtype=np.uint16).reshape(20, 30)
    raster = render_frame(pixels, CAMERA, View(left_nm=1050, top_nm=-200, pixel_nm=10, width=30, height=45))
    assert (raster.left_nm, raster.top_nm, raster.pixel_nm) == (1000, 0, 100)
    np.testing.assert_array_equal(raster.values, (pixels[:3, 10:14] - 100.0) / 2)


def test_view_outside_the_frame_is_empty():
    view = View(left_nm=-900, top_nm=0, pixel_nm=10, width=30, height=30)
    assert render_frame(np.ones((20, 30), np.uint16), CAMERA, view).values.size == 0


def test_markers_are_grouped_by_status_clipped_to_the_view_and_limited():
    statuses = np.array(
        [SpotStatus.ACCEPTED, SpotStatus.OVERLAP, SpotStatus.OVERLAP, *[SpotStatus.FAINT] * 5000], np.uint8
    )
    x = np.resize(np.float32([150, 250, 950]), len(statuses))
    spots = Spots(np.zeros(len(x), np.int64), x, np.full_like(x, 50), statuses, np.zeros(len(x), bool))
    fitted = Localizations({"frame": [0], "x_nm": [162.2], "y_nm": [40.7]})
    markers = build_spot_markers(spots, fitted, Raster(0, 0, 100, np.zeros((2, 5), np.float32)))
    assert (markers["accepted"], markers["overlap"], markers["edge"]) == ([[162, 41]], [[250, 50]], [])
    assert MAX_MARKERS / 2 < len(markers["faint"]) <= MAX_MARKERS
