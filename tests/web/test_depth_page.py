"""The dashboard's 3D features."""

import io
import re

import numpy as np
import pytest
import tifffile
from playwright.sync_api import expect

CSV_HEADER = "frame,x [nm],y [nm],z [nm],uncertainty_xy [nm],uncertainty_z [nm],azimuth [deg],intensity [ADU]"
ROW_COUNT, Z_DRIFT_NM = 6000, 120


@pytest.fixture
def page_3d(page, tmp_path):
    """The page with an imported table: a bar at low z on the left and one at high z on the right, drifting in z."""
    rng, bar_index, frame = np.random.default_rng(0), np.arange(ROW_COUNT) % 2, np.arange(ROW_COUNT) // 4
    x, y = rng.normal(1000 + 1000 * bar_index, 60), rng.uniform(0, 3000, ROW_COUNT)
    z = rng.normal(500 * bar_index - 200, 15) + Z_DRIFT_NM * frame / frame[-1]
    columns = np.broadcast_arrays(frame + 1, np.r_[x[:-1], 2990], y, z, 8, 15, 60 + 60 * bar_index, 999)
    np.savetxt(tmp_path / "layers.csv", np.transpose(columns), "%g", ",", header=CSV_HEADER, comments="")
    page.get_by_label("Table").set_input_files(tmp_path / "layers.csv")
    page.get_by_role("button", name="Open").click()
    expect(page.get_by_role("region", name="Drift")).to_contain_text(re.compile(r"in z, corrected, up to 1[12]\d\."))
    expect(page.get_by_role("region", name="May I stop?")).not_to_contain_text("Refining")
    return page


def find_dominant_channels(planes):
    """Return the strongest channel ("r", "g" or "b") of the left and of the right half, or None for a dark half."""
    halves = [half.sum(axis=(1, 2)) for half in np.array_split(planes, 2, axis=2)]
    return ["rgb"[half.argmax()] if np.ptp(half) > 3000 else None for half in halves]


def test_3d_table_is_coloured_by_depth_and_filtered_by_z_range(page_3d, read_canvas_rgb, wait_until):
    image = page_3d.locator(".image")
    expect(page_3d.get_by_role("region", name="Sample")).to_contain_text('"intensity [ADU]" is not in photons')
    expect(image.get_by_label("Colours")).to_have_value("Depth")
    expect(image.locator(".colour-bar")).to_have_text("z -250 to 350 nm")
    wait_until(lambda: find_dominant_channels(read_canvas_rgb(image)) == ["b", "r"])

    image.get_by_label("Lowest z").fill("280")
    page_3d.keyboard.press("Enter")
    image.get_by_label("Highest z").fill("2000")
    page_3d.keyboard.press("Enter")
    expect(image.locator(".colour-bar")).to_have_text("z 280 to 2,000 nm")
    wait_until(lambda: find_dominant_channels(read_canvas_rgb(image)) == [None, "b"])
    page_3d.get_by_role("tab", name="Filters").click()
    expect(page_3d.get_by_role("region", name="z", exact=True)).to_contain_text(re.compile(r"280 to 2k keeps 4\d"))

    image.get_by_role("button", name="Clear filters").click()
    image.get_by_label("Colours").select_option("Azimuth")
    expect(image.locator(".colour-bar")).to_have_text("0° to 180°")
    wait_until(lambda: find_dominant_channels(read_canvas_rgb(image)) == ["g", "b"])

    page_3d.get_by_role("button", name="Download").click()
    page_3d.get_by_label("Slice, nm").fill("200")
    page_3d.keyboard.press("Enter")
    expect(page_3d.get_by_role("link", name="z-stack")).to_have_attribute("href", re.compile("z_slice_nm=200"))
    with page_3d.expect_download() as download:
        page_3d.get_by_role("link", name="z-stack").click()
    assert download.value.suggested_filename.endswith(".stack.tif")
    assert len(tifffile.imread(io.BytesIO(download.value.path().read_bytes()))) == 4


def test_drawing_a_line_opens_the_side_view(page_3d, read_canvas_rgb, wait_until):
    page_3d.get_by_role("button", name="Line").click()
    box = page_3d.locator(".image canvas").bounding_box()
    x, y, half_length = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, box["height"] / 3
    page_3d.mouse.move(x - half_length, y)
    page_3d.mouse.down()
    page_3d.mouse.move(x + half_length, y, steps=2)
    page_3d.mouse.up()
    page_3d.get_by_label("Width, nm").fill("2000")
    page_3d.keyboard.press("Enter")
    side_view = page_3d.get_by_role("region", name="Side view")
    wait_until(
        lambda: (
            [find_dominant_channels(half) for half in np.array_split(read_canvas_rgb(side_view), 2, axis=1)]
            == [[None, "r"], ["b", None]]
        )
    )
    expect(page_3d.get_by_role("region", name="Along z")).to_contain_text(re.compile(r"FWHM 3\d"))
    side_view.get_by_role("button", name="Remove line").click()
    expect(side_view).to_have_count(0)


def test_uploaded_calibration_applies_to_the_next_run(page, server, astigmatic_dataset):
    path, movie = astigmatic_dataset
    page.get_by_role("button", name="Settings").click()
    drawer = page.get_by_role("dialog")
    drawer.get_by_label("Upload").set_input_files(path)
    expect(drawer).to_contain_text("Model astigmatic, z from", timeout=300_000)  # allows for kernel compilation
    expect(drawer.get_by_label("Method").locator("option")).to_have_text(["Maximum likelihood", "Least squares"])
    expect(drawer.get_by_label("PSF model")).to_have_count(0)
    with server.create_client() as client:
        for frame in movie:
            client.send(frame)
        expect(drawer).to_contain_text("keeps its own")
        drawer.get_by_label("PSF calibration").select_option("")
        with page.expect_response("**/api/settings?*"):
            drawer.get_by_role("button", name="Apply").click()
        drawer.get_by_role("button", name="Close").click()
        expect(page.locator(".image .colour-bar")).to_contain_text(re.compile(r"z -\d+ to \d+ nm"))
        page.get_by_role("tab", name="Frames").click()
        expect(page.locator(".details")).to_contain_text("beads-")
    server.record_run(movie[:3])
    expect(page.get_by_label("Colours")).to_have_value("Hot")
    expect(page.get_by_role("tab", name="Side view")).to_have_count(0)
