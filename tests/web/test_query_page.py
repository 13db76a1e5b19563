"""The page and its downloads show the same rows in the same colours, and say what is missing."""

import io
import json
import re
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect

from streamloc.render.palettes import PALETTES

FIELD_NM, FRAME_COUNT = 3000, 600
PATCHES_NM = np.array([[600, 700, -300], [1500, 1500, 0], [2400, 2300, 300]])  # the x, y and z of their centres
allow_refusals = pytest.mark.parametrize("page", [r"status of 4\d\d"], indirect=True)


@pytest.fixture(scope="module")
def table():
    """Blinks of two frames in three square patches. Each patch has its own z and its own third of the frames."""
    rng, blink_count = np.random.default_rng(0), 4500
    patch = np.arange(blink_count) % 3
    frame = (patch + rng.random(blink_count)) * (FRAME_COUNT - 2) // 3
    positions = PATCHES_NM[patch] + rng.uniform(-1, 1, (blink_count, 3)) * [400, 400, 10]
    x, y, z = rng.normal(np.tile(positions, (2, 1)), 4).T
    columns = {"frame": np.r_[frame + 1, frame + 2].astype(int), "x [nm]": x, "y [nm]": y, "z [nm]": z}
    columns |= {
        "intensity [photon]": rng.lognormal(7, 0.5, len(x)),
        "uncertainty_xy [nm]": 15,
        "uncertainty_z [nm]": 20,
    }
    table = pd.DataFrame(columns)
    table.loc[0, ["x [nm]", "y [nm]"]] = FIELD_NM - 1
    return table


def open_files(page, *paths):
    page.get_by_label("Table").set_input_files(paths)
    page.get_by_role("button", name="Open").click()


@pytest.fixture
def image_panel(page, server, table, tmp_path, wait_until):
    """The reconstruction of `table`, once it is imported and analyzed."""
    table.to_csv(tmp_path / "patches.csv", index=False)
    open_files(page, tmp_path / "patches.csv")
    expect(panel := page.get_by_role("region", name="Reconstruction")).to_contain_text(f"{len(table):,} localizations")
    (run,) = server.analyzer.registry.runs.values()
    wait_until(lambda: run.analysis_worker.report["final"])
    return panel


def download_file(page, name):
    """Return the name and the content of the download `name`. The drawer stays open."""
    if not page.get_by_role("dialog", name="Download").is_visible():
        page.get_by_role("button", name="Download").click()
    with page.expect_download() as download:
        page.get_by_role("link", name=name).click()
    return download.value.suggested_filename, io.BytesIO(download.value.path().read_bytes())


def enter_text(field, text):
    field.fill("")
    field.press_sequentially(text)
    field.press("Enter")


def test_page_and_file_have_the_same_count_and_an_empty_result_is_said(page, image_panel, table):
    caption = image_panel.locator("header .caption")
    image_panel.get_by_role("switch", name="Merge blinks").click()
    expect(caption).to_have_text(re.compile(r"^[\d,]+ blinks$"))
    total = len(pd.read_csv(download_file(page, "ThunderSTORM")[1]))
    expect(caption).to_have_text(f"{total:,} blinks")
    page.keyboard.press("Escape")

    enter_text(image_panel.get_by_label("Lowest z"), "0.5")
    page.get_by_role("tab", name="Filters").click()
    for _ in range(25):
        page.get_by_role("region", name="Photons").get_by_role("slider").first.press("ArrowRight")
    rows = pd.read_csv(download_file(page, "ThunderSTORM")[1])
    assert 0 < len(rows) < total / 2 and rows["z [nm]"].min() >= 0.5
    expect(caption).to_have_text(expected_text := f"{len(rows):,} of {total:,} blinks")
    expect(page.get_by_role("dialog").locator(".caption")).to_contain_text(expected_text)
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(f".csv with {expected_text}")
    page.keyboard.press("Escape")

    enter_text(image_panel.get_by_label("Lowest z"), "5000")
    expect(caption).to_have_text(f"0 of {total:,} blinks")
    expect(image_panel).to_contain_text("Nothing passes the filters")
    assert len(pd.read_csv(download_file(page, "ThunderSTORM")[1])) == 0
    expect(page.get_by_role("dialog")).to_contain_text("Nothing passes the filters")
    assert not np.asarray(Image.open(download_file(page, "PNG")[1]))[: FIELD_NM * 8 // 100].any()  # above the scale bar


def measure_patch_colours(pixels, left, top, pixels_per_nm):
    """Return the mean RGB colour in the inner part of each patch. `left` and `top` are the field's corner."""
    boxes = (PATCHES_NM[:, :2, None] + [-300, 300]) * pixels_per_nm + [[left], [top]]
    return np.array([pixels[slice(*rows), slice(*columns)].mean(axis=(0, 1)) for columns, rows in boxes.astype(int)])


def test_png_has_the_colours_and_the_contrast_of_the_screen(page, image_panel, read_canvas_rgb, wait_until):
    def check_png():
        png = Image.open(download_file(page, "PNG")[1])
        page.keyboard.press("Escape")
        expected = measure_patch_colours(np.asarray(png.convert("RGB")), 0, 0, 0.1)
        assert expected.max() > 50

        def matches_screen():
            pixels = np.moveaxis(read_canvas_rgb(image_panel), 0, -1)
            side = min(height := len(pixels), width := pixels.shape[1])
            colours = measure_patch_colours(pixels, (width - side) / 2, (height - side) / 2, side / FIELD_NM)
            return abs(colours - expected).max() < 8

        wait_until(matches_screen)
        return json.loads(png.text["Description"])["colours"]

    assert check_png()["palette"] == "Depth"
    image_panel.get_by_label("Colours").select_option("Time")
    enter_text(image_panel.get_by_label("Lowest z"), "-100")  # which hides the first third of the frames
    assert check_png().items() >= {"palette": "Time", "colour_min": 0}.items()
    image_panel.get_by_label("Colours").select_option("Ocean")
    image_panel.get_by_role("switch", name="Auto").click()
    enter_text(image_panel.get_by_label("White"), "25000")
    enter_text(image_panel.get_by_label("Black"), "1000")
    assert check_png() == {"palette": "Ocean", "black": 1000, "white": 25000}


def test_page_and_export_have_the_same_palettes(page):
    script = """async () => Object.entries((await import("/js/colour.js")).PALETTES).map(([name, palette]) => {
      const image = { values: Float32Array.of(0.1, 0.4, 1), colourPlane: Float32Array.of(0.2, 0.55, 1), span: [0, 1] };
      const pixels = new Uint32Array(3);
      palette.fill(pixels, image, { low: 0, high: 1 });
      return [name, palette.by, [...new Uint8Array(pixels.buffer)]];
    })"""
    results = page.evaluate(script)
    assert [(name, by) for name, by, _ in results] == [(name, palette.by) for name, palette in PALETTES.items()]
    for name, by, pixels in results:
        colours, levels = PALETTES[name].build_lookup_table(), np.array([0.1, 0.4, 1]) ** PALETTES[name].gamma
        expected = colours[[51, 140, 255]] * levels[:, None] if by else colours[np.rint(255 * levels).astype(int)]
        assert np.reshape(pixels, (3, 4))[:, :3] == pytest.approx(expected.astype(float), abs=4), name


@allow_refusals
@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_damaged_or_moved_run_is_said_on_the_page(page, server, image_panel, tmp_path):
    (run_directory,) = server.runs_directory.glob("*patches*")
    page.get_by_role("button", name="Download").click()
    drawer = page.get_by_role("dialog", name="Download")
    stream = run_directory / "localizations-000.arrows"
    stream.write_bytes(stream.read_bytes()[: stream.stat().st_size // 2])
    for name in ("ThunderSTORM", "Picasso", "PNG", "Report"):
        file_name, _ = download_file(page, name)
        assert "_incomplete." in file_name
        expect(drawer).to_contain_text(re.compile(rf"{re.escape(file_name)} with .* The run is damaged: only \d+ of"))
    page.reload()
    expect(image_panel.get_by_role("alert")).to_contain_text("The run is damaged")

    page.get_by_role("button", name="Download").click()
    expect(drawer).to_contain_text("The run is damaged")
    run_directory.rename(tmp_path / "moved")
    drawer.get_by_role("link", name="ThunderSTORM").click()
    expect(drawer).to_contain_text(re.compile(r"Not done: the run's files .* move them back"))


def test_invalid_z_limit_is_marked_and_the_field_shows_the_applied_one(page, image_panel, table):
    page.set_viewport_size({"width": 360, "height": 740})
    lowest, highest = image_panel.get_by_label("Lowest z"), image_panel.get_by_label("Highest z")
    enter_text(lowest, "-150")
    for text, expected_message in (("-200", "-200 was not applied: enter at least -150"), ("1e", "enter a number")):
        enter_text(highest, text)
        expect(image_panel.get_by_role("alert")).to_contain_text(expected_message)
        expect(highest).to_have_attribute("aria-invalid", "true")
        expect(highest).to_have_value("")
        assert not highest.evaluate("(input) => input.validity.badInput")
    enter_text(highest, "150")
    expect(highest).to_have_attribute("aria-invalid", "false")
    lowest.fill("900")
    lowest.press("Tab")
    expect(lowest).to_have_attribute("aria-invalid", "true")
    expect(lowest).to_have_value("-150")
    expect(image_panel).to_contain_text(f"{len(table) // 3:,} of {len(table):,} localizations")
    box = image_panel.get_by_role("alert").bounding_box()
    assert 0 <= box["x"] <= box["x"] + box["width"] <= 360


def test_round_trip_keeps_the_coordinates_and_columns_of_a_csv(page, tmp_path):
    rng = np.random.default_rng(0)
    columns = {"id": np.arange(200, 0, -1), "frame": np.arange(1, 201), "channel": np.arange(200) % 2}
    columns |= {"x [nm]": rng.uniform(-9000, 9000, 200), "y [nm]": rng.uniform(-5000, -2000, 200)}
    columns |= {name: rng.uniform(1, 50, 200) for name in ("offset [photon]", "bkgstd [photon]", "chi2")}
    (source := pd.DataFrame(columns)).assign(dye="AF647").to_csv(tmp_path / "other.csv", index=False)
    open_files(page, tmp_path / "other.csv")
    expect(page.get_by_text('"dye" is not numeric, and is left out')).to_be_visible()
    expect(page.get_by_text("the table has no precision in x and y")).to_be_attached()
    saved = pd.read_csv(download_file(page, "ThunderSTORM")[1])
    np.testing.assert_allclose(saved[list(columns)], source, rtol=0, atol=0.002)
    download_file(page, "Picasso")
    expect(page.get_by_role("dialog")).to_contain_text("Picasso will not show 200 rows")


@allow_refusals
def test_picasso_table_gets_advice_on_its_yaml_and_keeps_its_fields(page, tmp_path):
    names = ("x", "y", "photons", "sx", "sy", "bg", "lpx", "lpy", "net_gradient")
    locs = np.zeros(200, [("frame", "u4"), *((name, "f4") for name in names), ("group", "i4")])
    for seed, name in enumerate(locs.dtype.names):
        locs[name] = np.sort(np.random.default_rng(seed).uniform(1, 200, len(locs)))
    with h5py.File(tmp_path / "cell.hdf5", "w") as file:
        file["locs"] = locs
    open_files(page, tmp_path / "cell.hdf5")
    advice = "cell.yaml is missing, which holds the pixel size: supply both files together, or give the pixel size"
    expect(page.get_by_role("alert")).to_contain_text(advice)
    (tmp_path / "cell.yaml").write_text("Camera.Pixelsize: 160\n---\nPixelsize: 130\nWidth: 256\nHeight: 256\n")
    open_files(page, tmp_path / "cell.hdf5", tmp_path / "cell.yaml")
    expect(page.get_by_text("but of 160 nm for the camera")).to_be_visible()
    file_name, content = download_file(page, "Picasso")
    archive = zipfile.ZipFile(content)
    with h5py.File(io.BytesIO(archive.read(file_name.replace(".zip", ".hdf5")))) as file:
        assert set(file["locs"].dtype.names) == {*locs.dtype.names, "fiducial"}
        for name in locs.dtype.names:
            np.testing.assert_allclose(file["locs"][name], locs[name], rtol=1e-6)
