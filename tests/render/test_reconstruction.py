from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from streamloc import InputError, Localizations
from streamloc.render.points import BLOCK_ROWS
from streamloc.render.raster import View
from streamloc.render.reconstruction import MAX_SPLAT_POINTS, Reconstruction

WIDTH, HEIGHT = 20_000, 12_000


def make_table(x, y, precision):
    x, y, precision = np.broadcast_arrays(np.atleast_1d(x), y, precision)
    return Localizations({"frame": np.zeros(len(x)), "x_nm": x, "y_nm": y, "precision_nm": precision})


def make_random_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    return make_table(
        rng.uniform(0, WIDTH, row_count), rng.uniform(0, HEIGHT, row_count), rng.uniform(4, 15, row_count)
    )


def build_reconstruction(*tables):
    reconstruction = Reconstruction(WIDTH, HEIGHT)
    for part in tables:
        reconstruction.add(part)
    return reconstruction


def make_centred_view(x, y, pixel_nm, size=400):
    half = size * pixel_nm / 2
    return View(left_nm=x - half, top_nm=y - half, pixel_nm=pixel_nm, width=size, height=size)


def count_localizations(raster):
    return raster.values.sum(dtype=float) * (raster.pixel_nm / 1000) ** 2


def compute_moments(raster, axis):
    """Return the mean and standard deviation in nm along x (`axis` 0) or y (`axis` 1)."""
    weights = raster.values.sum(axis, dtype=float)
    centres = (raster.left_nm, raster.top_nm)[axis] + (np.arange(len(weights)) + 0.5) * raster.pixel_nm
    mean = np.average(centres, weights=weights)
    return mean, np.sqrt(np.average((centres - mean) ** 2, weights=weights))


@pytest.mark.parametrize("row_count", [1, BLOCK_ROWS + 5, MAX_SPLAT_POINTS + 1])
@pytest.mark.parametrize("pixel_nm", [1, 4, 9, 50, 700])
def test_position_and_count_are_preserved_at_every_pixel_size(pixel_nm, row_count):
    raster = build_reconstruction(make_table(np.full(row_count, 13_003.0), 4_321.0, 8)).render(
        make_centred_view(13_000, 4_300, pixel_nm)
    )
    assert count_localizations(raster) == pytest.approx(row_count, rel=0.01)
    assert compute_moments(raster, 0)[0] == pytest.approx(13_003, abs=raster.pixel_nm / 2 + 1e-3)
    assert compute_moments(raster, 1)[0] == pytest.approx(4_321, abs=raster.pixel_nm / 2 + 1e-3)


@pytest.mark.parametrize(("precision", "pixel_nm"), [(2, 1), (8, 1), (30, 1), (30, 20)])
def test_splat_width_equals_precision(precision, pixel_nm):
    raster = build_reconstruction(make_table(5_000.3, 7_000.6, precision)).render(
        make_centred_view(5_000, 7_000, pixel_nm)
    )
    assert compute_moments(raster, 0) == pytest.approx((5_000.3, precision), abs=0.03 * precision)
    assert compute_moments(raster, 1) == pytest.approx((7_000.6, precision), abs=0.03 * precision)


def test_magnified_view_equals_the_sum_of_gaussians():
    rows = make_random_table(2 * BLOCK_ROWS + 100)
    raster = build_reconstruction(rows).render(make_centred_view(9_380, 5_630, 4, size=150))
    rows = rows[np.hypot(rows["x_nm"] - 9_380, rows["y_nm"] - 5_630) < 600]
    sigma = rows["precision_nm"][:, None]

    def compute_profiles(name, start_nm, pixel_count):
        distance = start_nm + (np.arange(pixel_count) + 0.5) * raster.pixel_nm - rows[name][:, None]
        return np.exp(-0.5 * (distance / sigma) ** 2) / (np.sqrt(2 * np.pi) * sigma / 1000)

    height, width = raster.values.shape
    expected = compute_profiles("y_nm", raster.top_nm, height).T @ compute_profiles("x_nm", raster.left_nm, width)
    np.testing.assert_allclose(raster.values, expected, atol=0.03 * expected.max())


@pytest.mark.parametrize("pixel_nm", [3, 30])
def test_image_is_independent_of_chunk_size(pixel_nm):
    rows = make_random_table(BLOCK_ROWS * 2 + 77)
    chunks = [rows[start:stop] for start, stop in [(0, 0), (0, 3), (3, BLOCK_ROWS), (BLOCK_ROWS, None)]]
    view = make_centred_view(8_000, 6_000, pixel_nm)
    np.testing.assert_array_equal(
        build_reconstruction(*chunks).render(view).values, build_reconstruction(rows).render(view).values
    )


def test_concurrent_render_includes_only_complete_batches():
    reconstruction, batch = build_reconstruction(), make_random_table(10_000)
    full_view = View(left_nm=0, top_nm=0, pixel_nm=64, width=400, height=400)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(reconstruction.add, batch) for _ in range(60)]
        batch_counts = [count_localizations(reconstruction.render(full_view)) / len(batch) for _ in range(30)]
    assert [future.exception() for future in futures] == [None] * 60
    np.testing.assert_allclose(batch_counts, np.round(batch_counts), atol=1e-3)
    assert count_localizations(reconstruction.render(full_view)) == pytest.approx(len(reconstruction)) == 600_000


@pytest.mark.parametrize("pixel_nm", [2, 40])
def test_invalid_positions_are_dropped_and_extreme_precisions_are_clipped(pixel_nm):
    x = np.tile([500, 500, 500, np.nan, -1e30, np.inf], BLOCK_ROWS // 6 + 1)
    precision = np.resize([1e6, np.nan, 0, 5, 5, 5], len(x))
    raster = build_reconstruction(make_table(x, 500, precision)).render(make_centred_view(500, 500, pixel_nm))
    assert count_localizations(raster) == pytest.approx(len(x) / 2, rel=0.02)


@pytest.mark.parametrize("pixel_nm", [2, 40])
def test_view_is_clipped_to_the_field(pixel_nm):
    reconstruction = build_reconstruction(make_random_table(1_000))
    corner = reconstruction.render(make_centred_view(0, HEIGHT, pixel_nm))
    assert (corner.left_nm, corner.bottom_nm) == (0, HEIGHT)
    assert reconstruction.render(make_centred_view(-50_000, 0, pixel_nm)).values.size == 0


def test_incremental_render_preserves_brightness_and_converges_to_the_exact_image(monkeypatch):
    rows, view = make_random_table(5 * BLOCK_ROWS + 9), View(left_nm=0, top_nm=0, pixel_nm=64, width=400, height=400)
    expected = build_reconstruction(rows).render(view)
    monkeypatch.setattr("streamloc.render.reconstruction.ROWS_PER_REQUEST", 2 * BLOCK_ROWS)
    monkeypatch.setattr("streamloc.render.points.SLAB_BLOCKS", 2)
    reconstruction = build_reconstruction(rows)
    images = [reconstruction.render(view) for _ in range(3)]
    assert [image.drawn_fraction for image in images] == pytest.approx([0.4, 0.8, 1], abs=1e-3)
    assert list(map(count_localizations, images)) == pytest.approx([len(rows)] * 3, rel=1e-3)
    np.testing.assert_array_equal(images[-1].values, expected.values)


@pytest.mark.parametrize("frame_count", [1_000, 5_000_000])
def test_cached_view_is_redrawn_when_drift_changes(frame_count):
    frame = np.linspace(0, frame_count, 2 * BLOCK_ROWS + 50).astype(int)

    def compute_shift(frame):
        return np.outer(frame / frame_count, [3_000, -2_000])

    x, y = (compute_shift(frame) + 5_000).T
    reconstruction = build_reconstruction(Localizations(make_table(x, y, 5).columns | {"frame": frame}))
    view = make_centred_view(5_000, 5_000, 2, size=100)
    assert count_localizations(reconstruction.render(view)) < len(frame) / 10
    image = reconstruction.render(view, shift=compute_shift, by="time")
    assert count_localizations(image) == pytest.approx(len(frame), rel=0.01)
    assert compute_moments(image, 0) + compute_moments(image, 1) == pytest.approx((5_000, 5) * 2, abs=0.2)
    assert image.colour_plane.flat[image.values.argmax()] == pytest.approx(frame_count / 2, rel=0.01)


def test_oversized_view_is_rejected():
    with pytest.raises(InputError, match="width"):
        make_centred_view(0, 0, 10, size=5_000)
