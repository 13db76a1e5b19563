"""The stored set-up, the settings form and the alerts, at desktop and phone width."""

import re
import subprocess
import sys
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

import streamloc
from streamloc.simulation import SCMOS

PHONE = {"width": 360, "height": 640}
SERVE_SCRIPT = """
import pathlib, sys, streamloc
from streamloc.live.analyzer import Analyzer
from streamloc.server.dashboard import bind_listener, serve_dashboard
with Analyzer(sys.argv[1], pathlib.Path(sys.argv[2]), streamloc.Settings(), 1) as analyzer:
    with serve_dashboard(analyzer, bind_listener(int(sys.argv[3]))):
        print(flush=True)
        input()
"""
# Returns the elements that extend past the window, or past the panel or drawer that clips them.
FIND_OVERFLOW_JS = """() => [...document.querySelectorAll("button, select, input, dd, td, pre, .panel, .drawer")]
  .filter((element) => {
    const { right, width } = element.getBoundingClientRect(), parent = element.parentElement.closest(".panel, .drawer");
    const limit = parent ? parent.getBoundingClientRect().right : innerWidth;
    return width && !element.matches(".divider-slider") && right > limit + 1;
  })
  .map((element) => element.outerHTML.slice(0, 100))"""

allow_request_errors = pytest.mark.parametrize("page", ["net::ERR_|WebSocket|422"], indirect=True)


@contextmanager
def serve_in_subprocess_then_kill(server):
    """Replace `server` with a process on the same ports and directory."""
    server.close()
    arguments = [sys.executable, "-c", SERVE_SCRIPT, server.analyzer.address, server.runs_directory, str(server.port)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


def open_settings(page):
    page.get_by_role("button", name="Settings").click()
    return page.get_by_role("dialog")


def apply_settings(drawer):
    drawer.get_by_role("button", name="Apply").click()
    expect(drawer.get_by_role("button", name="DNA-PAINT")).to_be_enabled(timeout=300_000)  # allows for compilation
    expect(drawer.get_by_role("button", name="Apply")).to_be_disabled()


@allow_request_errors
def test_killed_server_restarts_with_a_notice_true_counts_and_the_same_setup(
    page, server, make_acquisition, astigmatic_dataset, wait_until
):
    streamloc.localize(astigmatic_dataset[1][:2], SCMOS, psf=astigmatic_dataset[0])  # compiles for both processes
    set_point = page.get_by_role("spinbutton", name="Set point")
    with serve_in_subprocess_then_kill(server):
        drawer = open_settings(page)
        drawer.get_by_role("button", name="PALM").click()
        drawer.get_by_label("Upload").set_input_files(astigmatic_dataset[0])
        expect(drawer).to_contain_text("Model astigmatic", timeout=300_000)
        apply_settings(drawer)
        acquisition_context = make_acquisition(server)
        acquisition = acquisition_context.thing
        expect(drawer).to_contain_text("keeps its own")
        page.keyboard.press("Escape")
        set_point.fill("20")
        with page.expect_response("**/goal"):
            page.keyboard.press("Enter")
        page.get_by_role("button", name="Arm", exact=True).click()
        wait_until(lambda: acquisition.commanded_levels and acquisition.client.stored > 20)
        open_settings(page).get_by_label("Threshold").fill("7")
        apply_settings(drawer)
        page.keyboard.press("Escape")
        with page.expect_response("**/preview"):
            page.get_by_role("switch", name="Preview").click()
        expect(page.get_by_role("alert")).to_contain_text(re.compile("Frames previewed: [1-9]"))
    with acquisition_context:
        address = server.analyzer.address
        server.start()  # on another address, so that the run does not resume yet
        stored_run = streamloc.open_run(server.analyzer.get_run(acquisition.client.run_id).directory)
        frame_count, row_count = len(stored_run.frames()["frame"]), len(stored_run.localizations())
        notice = page.get_by_role("alert").filter(has_text="was restarted")
        expect(notice).to_contain_text(f"{frame_count:,} frames and {row_count:,} localizations are saved")
        expect(page.locator(".runs td.number").first).to_contain_text(re.compile(rf"{frame_count:,}\+ \d+ previewed"))

        server.close()
        server.start(address)
        expect(notice).to_contain_text("The run resumed with the same set-up. Feedback is disarmed.")
        expect(page.get_by_role("status")).to_have_text("previewing")
        expect(page.get_by_role("button", name="Arm", exact=True)).to_be_disabled()
        expect(set_point).to_have_value("20")
        expect(page.get_by_role("tab", name="Side view")).to_be_visible()
        open_settings(page)
        expect(drawer.get_by_role("listitem")).to_contain_text("Detection threshold = 7")
        expect(drawer.get_by_role("button", name="PALM")).to_have_attribute("aria-pressed", "true")
        expect(drawer.get_by_label("PSF calibration")).to_have_value(re.compile("beads-"))
        acquisition.level = 3.0
        page.get_by_role("button", name="Laser off").click()
        wait_until(lambda: acquisition.level == 0)
        notice.get_by_role("button", name="Dismiss").click()
        expect(notice).to_have_count(0)


@allow_request_errors
def test_laser_off_and_its_failures_stay_in_view_on_a_phone(page, acquisition, monkeypatch):
    def click_laser_off_and_expect(text):
        page.locator(".chart").last.scroll_into_view_if_needed()
        expect(off_button).to_be_in_viewport(ratio=1)
        off_button.click()
        expect(alert := page.get_by_role("alert").filter(has_text=text)).to_be_in_viewport(ratio=1)
        assert page.evaluate("scrollY") > PHONE["height"]
        return alert

    def raise_device_error(level):
        raise OSError("COM3 timed out")

    page.set_viewport_size(PHONE)
    off_button = page.get_by_role("button", name="Laser off")
    page.route("**/api/off", lambda route: route.abort())
    alert = click_laser_off_and_expect("Laser off failed: the streamloc server does not answer")
    alert_box, drawer = alert.bounding_box(), open_settings(page)
    assert drawer.bounding_box()["y"] >= alert_box["y"] + alert_box["height"]
    drawer.get_by_role("button", name="Close").click()

    page.unroute("**/api/off")
    with monkeypatch.context() as patch:
        patch.setattr(acquisition, "set_level", raise_device_error)
        click_laser_off_and_expect(re.compile("Laser off failed.*COM3 timed out"))
    expect(page.get_by_role("alert")).to_have_count(0)
    assert acquisition.level == 0


@allow_request_errors
def test_invalid_values_are_refused_at_their_fields_in_their_units(page, server, make_acquisition):
    drawer = open_settings(page)
    for text in ("1.3", "1,3"):
        (field := drawer.get_by_label("PSF width")).fill(text)
        drawer.get_by_role("button", name="Apply").click()
        expect(field).to_have_attribute("aria-invalid", "true")
        expect(field).to_have_accessible_description("Enter 20 to 1,550 nm, not pixels")
    drawer.get_by_role("button", name="Discard").click()
    page.keyboard.press("Escape")
    with make_acquisition(server):
        (set_point := page.get_by_role("spinbutton", name="Set point")).fill("95")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_have_text("95 is not applied: enter 0.01 to 90 % overlap.")
        expect(set_point).to_have_value("35")


def test_refused_sender_is_shown_beside_newer_alerts_until_it_is_accepted(page, server, blinking_movie):
    drawer = open_settings(page)
    drawer.get_by_label("PSF width").fill("30")
    apply_settings(drawer)
    with pytest.raises(streamloc.StreamlocError):
        server.record_run(blinking_movie[:2], "cell 1")
    page.get_by_role("switch", name="Preview").click()
    expect(page.get_by_role("alert")).to_contain_text(["“cell 1”: a PSF width of 30 nm", "nothing is being recorded"])
    page.get_by_role("switch", name="Preview").click()
    open_settings(page).get_by_label("PSF width").fill("")
    apply_settings(drawer)
    server.record_run(blinking_movie[:2], "cell 1")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_typed_settings_survive_a_preset_and_closing_the_drawer(page, server):
    drawer = open_settings(page)
    drawer.get_by_label("Threshold").fill("8")
    drawer.get_by_label("Min. photons").fill("300")
    drawer.get_by_role("button", name="PALM").click()
    page.keyboard.press("Escape")
    expect(page.get_by_role("alert")).to_contain_text("not applied yet")
    expect(open_settings(page).get_by_label("Threshold")).to_have_value("8")
    apply_settings(drawer)
    state = server.analyzer.registry.setups.get_state(None)
    assert (state.preset, state.settings.threshold, state.settings.min_photons) == ("PALM", 8, 300)


def test_psf_list_is_usable_by_keyboard(page, server, astigmatic_dataset):
    names = []
    for name in "ab":
        copy = server.runs_directory.parent / f"{name}.psf"
        copy.write_bytes(astigmatic_dataset[0].read_bytes())
        names.append(server.analyzer.registry.psf_store.add(copy, None).name)
    drawer = open_settings(page)
    expect((psf_list := drawer.get_by_label("PSF calibration")).locator("option")).to_have_count(3)
    psf_list.focus()
    for name in names:
        page.keyboard.press("ArrowDown")
        expect(drawer.locator(".calibration small")).to_contain_text(name)
        expect(psf_list).to_be_focused()
    apply_settings(drawer)
    assert server.analyzer.registry.setups.get_state(None).settings.psf.endswith(names[1])


@pytest.mark.parametrize("width", [PHONE["width"], 1280])
def test_nothing_overflows_and_long_names_are_readable(page, server, blinking_movie, width):
    page.set_viewport_size(PHONE | {"width": width})
    expect(page.locator(".empty-state")).to_be_visible()
    assert page.evaluate(FIND_OVERFLOW_JS) == []
    name = "U2OS_Nup96-SNAP_AF647_" * 5
    with server.create_client(name) as client:
        for frame in blinking_movie:
            client.send(frame)
        for tab_name in ("Trends", "Filters", "Profile", "Frames"):
            page.get_by_role("tab", name=tab_name).click()
            expect(page.get_by_role("tabpanel", name=tab_name)).to_be_visible()
            assert page.evaluate(FIND_OVERFLOW_JS) == []
        for drawer_name, text in {"Settings": "Apply", "Download": "TIFF", "Keys": "Alt+O", "Runs": name}.items():
            page.get_by_role("button", name=drawer_name).click()
            expect(page.get_by_role("dialog", name=drawer_name)).to_contain_text(text)
            assert page.evaluate(FIND_OVERFLOW_JS) == []
    assert page.get_by_role("button", name=name).evaluate("(button) => button.scrollWidth <= button.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_extreme_numbers_are_short(page):
    script = "async () => [1e-19, 0, 0.0125, 48200, 1e21].map((await import('./js/ui.js')).formatCompact)"
    assert page.evaluate(script) == ["1.0e-19", "0", "0.0125", "48.2k", "1.0e+21"]
