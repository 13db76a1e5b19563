"""The dashboard on an imported table with known ground truth: drifting pairs of sites 20 nm apart."""

import io
import re

import h5py
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

FRAME_COUNT, DRIFT_NM, SIGMA_NM = 1000, 100, 3
CSV_HEADER = "frame,x [nm],y [nm],sigma [nm],intensity [photon],offset [photon],uncertainty_xy [nm]"


@pytest.fixture(scope="module")
def table():
    """Two-frame blinks, dim in the first half of the run. One pair is at the centre of a field of 3,200 nm."""
    rng = np.random.default_rng(0)
    pairs = np.vstack([[1600, 1600], [3150, 3070], rng.uniform(200, 1300, (8, 2)), rng.uniform(1900, 3050, (8, 2))])
    sites = np.vstack([pairs - [10, 0], pairs + np.array([10, 0])])
    starts = np.repeat(np.arange(0, FRAME_COUNT, 2), 3)
    frame = np.concatenate([starts, starts + 1])
    positions = np.tile(sites[rng.integers(len(sites), size=len(starts))], (2, 1))
    x, y = rng.normal(positions, SIGMA_NM).T
    photons = np.where(frame < FRAME_COUNT / 2, 500, 5000) * rng.uniform(0.9, 1.1, len(frame))
    return np.rec.fromarrays([frame, x, y + DRIFT_NM * frame / FRAME_COUNT, photons], names="frame,x,y,photons")


def import_files(page, *paths):
    form = page.locator(".empty-state")
    form.get_by_label("Table").set_input_files(paths)
    form.get_by_role("button", name="Open").click()
    expect(page.get_by_role("region", name="May I stop?")).to_contain_text("Ended")
    expect(page.get_by_role("region", name="May I stop?")).not_to_contain_text("Refining")


def read_last_nm(locator):
    """Return the last value in nm in the text of `locator`."""
    expect(locator).to_contain_text(re.compile(r"\d"))
    return float(re.findall(r"\d[\d.]*(?=\snm)", locator.inner_text())[-1])


def download_bytes(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.path().read_bytes()


def test_picasso_table_is_analyzed_and_a_profile_is_drawn_by_keyboard(
    page, table, tmp_path, read_canvas_rgb, wait_until
):
    columns = {"x": table.x / 100 - 0.5, "y": table.y / 100 - 0.5, "photons": table.photons, "bg": 10}
    columns |= {"sx": 1.3, "sy": 1.3, "lpx": SIGMA_NM / 100, "lpy": SIGMA_NM / 100}
    locs = np.zeros(len(table), [("frame", "u4"), *((name, "f4") for name in columns)])
    for name, values in {"frame": table.frame, **columns}.items():
        locs[name] = values
    with h5py.File(tmp_path / "pairs.hdf5", "w") as file:
        file["locs"] = locs
    (tmp_path / "pairs.yaml").write_text(f"Width: 32\nHeight: 32\nFrames: {FRAME_COUNT}\nPixelsize: 100\n")
    page.get_by_label("Table").set_input_files(tmp_path / "pairs.yaml")
    expect(page.get_by_role("alert")).to_contain_text("Choose one table")
    import_files(page, tmp_path / "pairs.hdf5", tmp_path / "pairs.yaml")

    drift, resolution = (page.get_by_role("region", name=name) for name in ("Drift", "Resolution"))
    assert read_last_nm(drift.locator("strong")) == pytest.approx(DRIFT_NM, abs=4)
    assert float(re.search(r"NeNA\): ([\d.]+)", resolution.inner_text())[1]) == pytest.approx(SIGMA_NM, rel=0.15)
    assert read_last_nm(resolution.locator("strong")) < 20

    image = page.locator(".image")
    for _ in range(7):
        image.locator("canvas").press("+")
    box = image.locator("canvas").bounding_box()
    scale = 3200 / min(box["width"], box["height"]) / 1.6**7

    def are_sites_resolved():
        column_sums = read_canvas_rgb(image).sum(axis=(0, 1))
        left, between, right = (column_sums[round(len(column_sums) / 2 + nm / scale)] for nm in (-10, 0, 10))
        return between < 0.6 * min(left, right)

    wait_until(are_sites_resolved)
    image.get_by_role("button", name="Line").press("Enter")
    expect(image.locator("canvas")).to_be_focused()
    for key in ["ArrowUp"] * 3 + ["Enter"]:
        page.keyboard.press(key)
    expect(image.locator(".line")).to_be_attached()
    for key in ["ArrowDown"] * 7 + ["Enter"]:
        page.keyboard.press(key)
    fwhm = page.locator(".profile dd")
    assert read_last_nm(fwhm) == pytest.approx(2.355 * SIGMA_NM, rel=0.35)

    page.get_by_label("Width, nm").fill("2")
    with page.expect_response(re.compile(r"profile.*width_nm=2&")):
        page.keyboard.press("Enter")
    page.get_by_role("button", name="Remove line").click()
    expect(image.locator(".line")).to_have_count(0)

    def measure_height_nm():
        return (read_canvas_rgb(image).sum(axis=0) > 100).any(axis=1).sum() * scale

    for _ in range(2):
        image.locator("canvas").press("ArrowUp")
    wait_until(lambda: 0 < measure_height_nm() < 35)
    drift.get_by_role("switch").press("Space")
    expect(drift).to_contain_text("Not corrected")
    wait_until(lambda: measure_height_nm() > 45)


def test_filters_colour_by_time_and_downloads_of_a_thunderstorm_table(
    page, table, tmp_path, read_canvas_rgb, wait_until
):
    columns = np.broadcast_arrays(table.frame + 1, table.x, table.y, 130, table.photons, 10, SIGMA_NM)
    np.savetxt(tmp_path / "pairs.csv", np.transpose(columns), "%g", ",", header=CSV_HEADER, comments="")
    page.get_by_label("Pixel, nm").fill("160")
    with page.expect_request(re.compile("tables.*pixel_size_nm=160")):
        import_files(page, tmp_path / "pairs.csv")
    image = page.locator(".image")
    expect(image.locator(".caption")).to_have_text(f"{len(table):,} localizations")

    def compute_red_blue_contrast():
        red, _, blue = read_canvas_rgb(image).sum(axis=(1, 2))
        return (red - blue) / (red + blue + 1)

    image.get_by_label("Colours").select_option("Time")
    expect(image.locator(".colour-bar")).to_have_text(f"frames 0 – {FRAME_COUNT - 1}")
    page.get_by_role("tab", name="Filters").click()
    photons = page.get_by_role("region", name="Photons")
    box = photons.locator(".bars").bounding_box()
    for start, is_expected_colour in [
        (box["width"] - 10, lambda: compute_red_blue_contrast() < -0.3),
        (10, lambda: compute_red_blue_contrast() > 0.3),
    ]:
        if start == 10:
            image.get_by_role("button", name="Clear filters").click()
            expect(photons.locator(".readout")).to_have_text("all")
        page.mouse.move(box["x"] + start, box["y"] + box["height"] / 2)
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=2)
        page.mouse.up()
        expect(photons).to_contain_text("keeps 50.0%")
        wait_until(is_expected_colour)

    page.reload()
    expect(photons).to_contain_text("keeps 50.0%")
    snapshot = Image.open(io.BytesIO(download_bytes(page, image.get_by_role("button", name="Snapshot"))))
    assert snapshot.size == read_canvas_rgb(image).shape[:0:-1]

    page.get_by_role("button", name="Download").click()
    assert download_bytes(page, page.get_by_role("link", name="ThunderSTORM")).count(b"\n") == 1 + len(table) / 2
    page.get_by_label("Image pixel").fill("20")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="PNG")).to_have_attribute("href", re.compile("image_pixel_nm=20"))
    signatures = {
        "PNG": b"\x89PNG",
        "TIFF": b"II*",
        "Picasso": b"PK",
        "SMAP": b"frame",
        "Parquet": b"PAR1",
        "Report": b"<!",
    }
    for name, signature in signatures.items():
        assert download_bytes(page, page.get_by_role("link", name=name)).startswith(signature)

    page.keyboard.press("Escape")
    image.get_by_role("button", name="Clear filters").click()
    image.get_by_role("switch", name="Merge blinks").click()
    expect(image.locator(".caption")).to_contain_text("blinks")
    page.get_by_role("button", name="Download").click()
    assert download_bytes(page, page.get_by_role("link", name="ThunderSTORM")).count(b"\n") <= 1 + len(table) / 2


@pytest.mark.parametrize("page", [r"status of 4\d\d"], indirect=True)
def test_rejected_table_or_download_shows_the_error(page, server, blinking_movie, tmp_path):
    (tmp_path / "notes.csv").write_text("cell,dye\n1,AF647\n")
    page.get_by_label("Table").set_input_files(tmp_path / "notes.csv")
    page.get_by_role("button", name="Open").click()
    expect(page.get_by_role("alert")).to_contain_text("notes.csv")

    server.record_run(blinking_movie[:3])
    page.get_by_role("button", name="Download").click()
    page.get_by_label("Image pixel").fill("1e6")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="PNG")).to_have_attribute("href", re.compile("image_pixel_nm"))
    page.get_by_role("link", name="PNG").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot have pixels of")


def test_beads_do_not_change_the_contrast_and_can_be_removed(page, table, tmp_path, read_canvas_rgb, wait_until):
    frames = np.arange(FRAME_COUNT)
    rows = [np.c_[table.frame + 1, table.x, table.y]]
    rows += [np.c_[frames + 1, 0 * frames + x, 2500 + DRIFT_NM * frames / FRAME_COUNT] for x in (400, 800, 1200)]
    rows = np.concatenate(rows) + np.random.default_rng(0).normal(0, (0, 1, 1), (len(table) + 3 * FRAME_COUNT, 3))
    columns = np.c_[rows, np.tile([130, 2000, 10, SIGMA_NM], (len(rows), 1))]
    np.savetxt(tmp_path / "beads.csv", columns, "%g", ",", header=CSV_HEADER, comments="")
    import_files(page, tmp_path / "beads.csv")
    panel = page.get_by_role("region", name="Reconstruction")
    expect(panel).to_contain_text(f"{len(rows):,} localizations")
    page.wait_for_timeout(1000)  # for the image with the refined drift
    with_beads = read_canvas_rgb(panel)
    panel.get_by_label("Remove fiducials").check()
    expect(panel).to_contain_text(f"{len(table):,} localizations")
    wait_until(lambda: read_canvas_rgb(panel).sum() < with_beads.sum())
    changed_rows, _ = np.nonzero((read_canvas_rgb(panel) != with_beads).any(axis=0))
    assert np.ptp(changed_rows) / with_beads.shape[1] * 3200 < 2 * DRIFT_NM  # only the beads' band of the field
    page.get_by_role("button", name="Download").click()
    expect(page.get_by_role("dialog", name="Download")).to_contain_text("fiducials removed")
    assert download_bytes(page, page.get_by_role("link", name="ThunderSTORM")).count(b"\n") == len(table) + 1
