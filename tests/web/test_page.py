import re
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from streamloc import Client, InputError, StreamlocError
from streamloc.render.reconstruction import Reconstruction
from streamloc.simulation import SCMOS

# Waits until the canvas is stable, then returns the centroid of its "bright" or "green" pixels, in CSS pixels.
FIND_CENTROID_JS = """async (canvas, predicateName) => {
  const matches = { bright: (r) => r > 200, green: (r, g) => g > r + 60 }[predicateName];
  for (let previousX, stableCount = 0, attempt = 0; attempt < 600; attempt++) {
    await new Promise((resolve) => setTimeout(resolve, 40));
    const { data, width } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    let n = 0, x = 0, y = 0;
    for (let k = 0; k < data.length / 4; k++) {
      if (matches(data[4 * k], data[4 * k + 1])) n++, (x += (k % width) + 0.5), (y += Math.floor(k / width) + 0.5);
    }
    stableCount = n && x === previousX ? stableCount + 1 : 0;
    previousX = x;
    if (stableCount === 5) return [x / n, y / n];
  }
}"""


def simulate_single_molecule(frame_count=30):
    """Return a movie of one spot at x = 1,650 nm, y = 3,250 nm in a field of 6,400 by 4,800 nm."""
    y, x = np.indices((48, 64))
    photons = 20 + 300 * np.exp(-((x - 16) ** 2 + (y - 32) ** 2) / (2 * 1.3**2))
    return (100 + 2 * np.random.default_rng(0).poisson(photons, (frame_count, 48, 64))).astype(np.uint16)


def compute_fitted_position(canvas):
    """Return that spot's expected position in CSS pixels when the whole field is shown, and the nm per CSS pixel."""
    size = np.array(canvas.evaluate("(canvas) => [canvas.clientWidth, canvas.clientHeight]"))
    scale = max(np.array([6400, 4800]) / size)
    return size / 2 + np.array([1650 - 3200, 3250 - 2400]) / scale, scale


def locate_detail(page, name):
    """Open the Frames tab, and return the locator of the value labelled `name`."""
    page.get_by_role("tab", name="Frames").click()
    return page.locator(f"dt:text-is('{name}') + dd")


def test_page_updates_during_a_live_run(page, server, blinking_movie):
    expect(page.locator(".empty-state")).to_contain_text(server.analyzer.address)
    assert "token" not in page.url
    with server.create_client() as client:
        for sent_count in (20, 40):
            for frame in blinking_movie[sent_count - 20 : sent_count]:
                client.send(frame)
            expect(locate_detail(page, "Analyzed")).to_have_text(str(sent_count))
            expect(page.locator(".frame .caption")).to_have_text(f"frame {sent_count - 1}")
            expect(page.get_by_role("status")).to_have_text("running")
        assert page.locator(".image canvas").evaluate(FIND_CENTROID_JS, "bright")
    expect(page.get_by_role("status")).to_have_text("finished")
    run = server.analyzer.get_run(client.run_id).get_summary()
    expect(page.locator(".image .caption")).to_have_text(f"{run['localizations']:,} localizations")
    for status, count in {"accepted": run["localizations"], **run["rejected"]}.items():
        expect(page.locator(f".legend .{status} b")).to_have_text(f"{count:,}")
    expect(locate_detail(page, "Box")).to_have_text(f"{run['box']} × {run['box']} px")
    expect(page.locator(".chart .readout b")).to_have_text([re.compile(r"\d")] * 3)
    page.keyboard.press("ArrowDown")
    expect(page.get_by_role("tab", name="Trends")).to_be_focused()
    expect(page.locator(".chart .readout b")).to_have_text([re.compile(r"\d")] * 5)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_molecule_is_drawn_at_its_position_under_pan_and_zoom(page, server):
    server.record_run(simulate_single_molecule())
    camera = page.locator(".frame canvas")
    for predicate_name in ("bright", "green"):
        assert camera.evaluate(FIND_CENTROID_JS, predicate_name) == pytest.approx(
            compute_fitted_position(camera)[0], abs=1.5
        )

    canvas, scale_bar = page.locator(".image canvas"), page.locator(".image .scale-bar")
    fitted_position, scale = compute_fitted_position(canvas)
    box = canvas.bounding_box()
    corner, centre = np.array([box["x"], box["y"]]), np.array([box["width"], box["height"]]) / 2

    def assert_spot_at(expected, tolerance=2):
        assert canvas.evaluate(FIND_CENTROID_JS, "bright") == pytest.approx(expected, abs=tolerance)

    assert_spot_at(fitted_position)
    expect(scale_bar).to_have_text("1 µm")
    assert scale_bar.locator("i").bounding_box()["width"] == pytest.approx(1000 / scale, abs=0.5)

    page.mouse.move(*corner + fitted_position)
    page.mouse.wheel(0, -700)
    expect(scale_bar).to_have_text("200 nm")
    assert_spot_at(fitted_position, tolerance=7)
    zoomed = np.array(canvas.evaluate(FIND_CENTROID_JS, "bright"))
    page.mouse.down()
    page.mouse.move(*corner + fitted_position + (120, -70), steps=4)
    page.mouse.up()
    assert_spot_at(zoomed + np.array([120, -70]))
    page.keyboard.press("ArrowLeft")
    assert_spot_at(zoomed + np.array([200, -70]))
    page.reload()
    assert_spot_at(zoomed + np.array([200, -70]))

    page.locator(".image").get_by_role("button", name="Fit").click()
    assert_spot_at(fitted_position)
    page.locator(".image").get_by_role("button", name="Zoom in").click()
    assert_spot_at(centre + 1.6 * (fitted_position - centre), tolerance=3)
    canvas.dblclick()
    assert_spot_at(fitted_position)

    touch = page.context.new_cdp_session(page)
    x, y = corner + centre
    for kind, offset in [("touchStart", 100), ("touchMove", 120), ("touchMove", 150), ("touchEnd", 0)]:
        touch_points = [{"x": x + sign * offset, "y": y} for sign in (-1, 1) if offset]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touch_points})
    assert_spot_at(centre + 1.5 * (fitted_position - centre), tolerance=3)


def test_contrast_palette_spot_marker_and_widefield_controls(page, server, read_canvas_rgb, wait_until):
    server.record_run(simulate_single_molecule())
    image, camera = page.locator(".image"), page.locator(".frame")

    def count_pixels(panel, predicate):
        return predicate(*read_canvas_rgb(panel)).sum()

    wait_until(lambda: count_pixels(camera, lambda r, g, b: g > r + 60))
    camera.get_by_role("switch", name="Spots").click()
    wait_until(lambda: not count_pixels(camera, lambda r, g, b: g > r + 60))

    wait_until(lambda: count_pixels(image, lambda r, g, b: r > b + 60))
    image.get_by_label("Colours").select_option("Cyan")
    wait_until(
        lambda: count_pixels(image, lambda r, g, b: b > r + 60) and not count_pixels(image, lambda r, g, b: r > b + 60)
    )

    for panel in (camera, image):
        panel.get_by_role("switch", name="Auto").click()
        panel.get_by_label("White", exact=True).fill("1e9")
        page.keyboard.press("Enter")
        wait_until(lambda panel=panel: not read_canvas_rgb(panel).any())
        panel.get_by_label("Brightness").press("End")
        panel.get_by_label("Black").fill("20")
        page.keyboard.press("Enter")
        expect(panel.locator(".colour-bar")).to_contain_text("20 – 21")
        panel.get_by_role("switch", name="Auto").click()
        expect(panel.locator(".colour-bar")).not_to_contain_text("20 – 21")

    # The molecule is left of the middle, and in widefield it is as wide as the PSF.
    image.get_by_role("switch", name="Widefield").click()
    scale = compute_fitted_position(image.locator("canvas"))[1]
    wait_until(lambda: count_pixels(image, lambda r, g, b: r > 150) * scale**2 > np.pi * 130**2)
    image.get_by_label("Divider").press("Home")
    wait_until(lambda: 0 < count_pixels(image, lambda r, g, b: b > 150) * scale**2 < np.pi * 50**2)


def test_finding_is_shown_with_its_action(page, server, blinking_movie):
    server.record_run(np.minimum(blinking_movie, np.quantile(blinking_movie, 0.99).astype(np.uint16)))
    sample = page.get_by_role("region", name="Sample")
    expect(sample.locator("strong")).to_contain_text("Saturated")
    expect(sample.locator("li b").first).to_have_text(re.compile(r"\w"))


def test_page_follows_the_newest_run_until_another_is_selected(page, server, blinking_movie):
    name = '<img src="x"> & µ'
    server.record_run(blinking_movie[:3], name)
    runs_button = page.get_by_role("button", name="Runs")
    expect(runs_button).to_contain_text(name)
    server.record_run(blinking_movie[:4, :32])
    expect(runs_button).to_contain_text("Unnamed run")
    expect(locate_detail(page, "Frame")).to_have_text("64 × 32 px")
    runs_button.click()
    page.get_by_role("searchbox").fill("IMG")
    expect(page.locator(".runs tbody tr")).to_have_count(1)
    page.get_by_role("button", name=name).click()
    expect(runs_button).to_contain_text(name)
    server.record_run(blinking_movie[:5])
    page.reload()
    expect(locate_detail(page, "Analyzed")).to_have_text("3")
    page.get_by_role("button", name="Follow live").click()
    expect(runs_button).to_contain_text("Unnamed run")
    expect(locate_detail(page, "Analyzed")).to_have_text("5")


def test_empty_run_and_dropped_frames_show_advice(page, server):
    with server.create_client() as client:
        client.send(np.full((32, 32), 100, np.uint16))
        with pytest.raises(InputError):
            client.send(np.zeros((8, 8), np.uint16))
    expect(page.locator(".image .message")).to_contain_text("Check the focus")
    expect(page.get_by_role("alert")).to_contain_text("Dropped frames: 1")
    expect(locate_detail(page, "Dropped")).to_have_text("1")
    expect(page.locator(".frame-counts dd")).to_have_text(["2", "1", "1"])


@pytest.mark.parametrize("share_memory", [True, False])
def test_details_show_the_transport(page, server, blinking_movie, share_memory):
    with Client(server.analyzer.address, SCMOS, share_memory=share_memory) as client:
        for frame in blinking_movie[:16]:
            client.send(frame)
        expect(locate_detail(page, "Analyzed")).to_have_text("16")
        expected = "Via shared memory" if share_memory and sys.platform in ("linux", "win32") else "Via socket"
        expect(page.locator(".details footer span")).to_have_text(expected)


def test_table_keys_in_a_senders_source_do_not_make_the_run_a_table(page, server, blinking_movie):
    with Client(server.analyzer.address, SCMOS, source={"table": "optical", "warnings": 0.5, "moved_nm": 3}) as client:
        client.send(blinking_movie[0])
        expect(page.locator(".frame .caption")).to_have_text("frame 0")
        expect(locate_detail(page, "Frame")).to_have_text("64 × 48 px")
        expect(page.get_by_role("region", name="Sample")).not_to_contain_text("table")


def test_notice_is_shown_while_the_analyzer_compiles(page, server, blinking_movie):
    with server.create_client() as client:
        client.send(blinking_movie[0])
        server.analyzer.compile_listener.on_start(None)
        expect(page.get_by_role("alert")).to_contain_text("Compiling for this computer")
        server.analyzer.compile_listener.on_end(None)
        expect(page.get_by_role("alert")).to_have_count(0)


def test_page_reports_disconnection_and_reconnects(page, server, blinking_movie):
    server.record_run(blinking_movie[:3])
    expect(locate_detail(page, "Analyzed")).to_have_text("3")
    server.close()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(locate_detail(page, "Analyzed")).to_have_text("3")
    server.start()
    expect(page.locator(".empty-state .runs tbody tr")).to_have_count(1)
    server.record_run(blinking_movie[:7], "Second")
    expect(page.get_by_role("button", name="Runs")).to_contain_text("Second")
    expect(locate_detail(page, "Analyzed")).to_have_text("7")
    expect(page.get_by_role("alert")).to_have_count(0)

    page.get_by_role("button", name="Runs").click()
    page.get_by_role("button", name="Unnamed run").click()
    expect(page.get_by_role("button", name="Runs")).to_contain_text("Unnamed run")
    assert page.locator(".image canvas").evaluate(FIND_CENTROID_JS, "bright")


def test_failed_run_shows_its_error(page, server, blinking_movie, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError("cannot allocate the image")

    monkeypatch.setattr(Reconstruction, "add", raise_memory_error)
    with pytest.raises(StreamlocError):
        server.record_run(blinking_movie[:3])
    expect(page.get_by_role("status")).to_have_text("failed")
    expect(page.get_by_role("alert")).to_contain_text("cannot allocate the image")
