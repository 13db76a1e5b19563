import re

import pytest
from playwright.sync_api import expect


def test_set_point_region_arm_and_laser_off_controls(page, server, acquisition, wait_until):
    def get_goal():
        return server.analyzer.get_run(acquisition.client.run_id).feedback.goal

    expect(page.locator(".feedback header")).to_contain_text("Manual")
    page.get_by_label("Unit of the set point").select_option("per_frame")
    expect(page.locator(".feedback dd").first).to_contain_text("per frame")
    page.get_by_role("spinbutton", name="Set point").fill("2")
    page.keyboard.press("Enter")
    wait_until(lambda: (get_goal().unit, get_goal().set_point) == ("per_frame", 2))

    box = page.locator(".image canvas").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    scale = max(6400 / box["width"], 4800 / box["height"])
    page.get_by_role("button", name="Region", exact=True).click()
    expect(page.locator(".shape-overlay.drawing")).to_be_visible()
    page.mouse.move(x + 2000 / scale, y + 1000 / scale)
    page.mouse.down()
    page.mouse.move(x - 1000 / scale, y - 2000 / scale, steps=3)
    page.mouse.up()
    expect(page.locator(".frame .region")).to_be_visible()
    assert list(get_goal().region.model_dump().values()) == pytest.approx([2200, 400, 3000, 3000], abs=20)
    page.get_by_role("button", name="Clear region").click()
    expect(page.locator(".region")).to_have_count(0)

    assert acquisition.commanded_levels == []
    page.get_by_role("button", name="Arm", exact=True).click()
    expect(page.locator(".feedback header")).to_contain_text("Armed")
    wait_until(lambda: acquisition.level < 4)
    page.set_viewport_size({"width": 420, "height": 600})
    page.locator(".chart").last.scroll_into_view_if_needed()
    expect(page.get_by_role("button", name="Laser off")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Laser off").click()
    wait_until(lambda: acquisition.level == 0)
    expect(page.locator(".feedback header")).to_contain_text("Manual")


def test_laser_off_works_by_key_and_by_click_while_a_drawer_is_open(page, acquisition, wait_until):
    off_button = page.get_by_role("button", name="Laser off")
    for turn_off in (off_button.click, lambda: page.keyboard.press("Alt+o")):
        page.get_by_role("button", name="Arm", exact=True).click()
        expect(page.locator(".feedback header")).to_contain_text("Armed")
        page.get_by_role("button", name="Keys").click()
        expect(page.get_by_role("dialog")).to_contain_text("Alt+O")
        turn_off()
        expect(page.locator(".feedback header")).to_contain_text("Manual")
        wait_until(lambda: acquisition.level == 0)
        page.keyboard.press("Escape")
        expect(page.get_by_role("dialog")).to_have_count(0)
    page.get_by_role("checkbox", name="DNA-PAINT").click()
    expect(page.get_by_role("button", name="Arm", exact=True)).to_be_disabled()


def test_laser_is_shown_as_unknown_with_its_last_level_once_the_sender_is_gone(page, acquisition, wait_until):
    level = page.locator(".feedback dd").last
    expect(level).to_have_text("4 of 10")
    page.get_by_role("button", name="Arm", exact=True).click()
    wait_until(lambda: acquisition.commanded_levels)
    acquisition.disconnect()
    expect(page.get_by_role("status")).to_have_text("interrupted")
    expect(level).to_have_text("unknown")
    last_level = re.compile(r"Last level: [\d.]+ at .*\d\d:\d\d:\d\d")
    expect(page.get_by_role("alert").filter(has_text="The laser's state is unknown")).to_contain_text(last_level)
    expect(page.locator(".feedback-message")).to_contain_text(last_level)
    expect(page.locator(".feedback")).not_to_contain_text("Laser off")


def test_settings_and_presets_apply_from_a_recorded_frame(page, server, acquisition):
    def get_summary():
        return server.analyzer.get_run(acquisition.client.run_id).get_summary()

    expect(page.get_by_role("status")).to_have_text("running")
    page.get_by_role("button", name="Settings").click()
    drawer = page.get_by_role("dialog")
    drawer.get_by_label("Threshold").fill("7.5")
    drawer.get_by_label("Box").fill("9")
    drawer.get_by_label("Overlapping spots").select_option("reject")
    drawer.get_by_role("button", name="Apply").click()
    expect(drawer.get_by_role("listitem")).to_contain_text(
        "Overlapping spots = Reject; Detection threshold = 7.5; Fit box size, px = 9"
    )
    expect(drawer.get_by_role("listitem")).to_contain_text(f"From frame {get_summary()['changes'][0]['frame']:,}:")
    expect(drawer).to_contain_text("Applies to this run")

    drawer.get_by_role("button", name="DNA-PAINT").click()
    drawer.get_by_role("button", name="Apply").click()
    expect(page.get_by_role("checkbox", name="DNA-PAINT")).to_be_checked()
    expect(drawer.get_by_label("Overlapping spots")).to_have_value("fit")
    drawer.get_by_role("button", name="Close").click()
    expect(drawer).to_have_count(0)


def test_preview_enlarges_the_camera_and_records_nothing(page, server, blinking_movie):
    page.get_by_role("switch", name="Preview").click()
    expect(page.get_by_role("alert")).to_contain_text("nothing is being recorded")
    with server.create_client() as client:
        for frame in blinking_movie[:5]:
            client.send(frame)
        expect(page.locator(".frame .caption")).to_have_text("frame 4")
        expect(page.get_by_role("status")).to_have_text("previewing")
        expect(page.locator(".image .message")).to_have_text("Nothing is recorded yet.")
        assert page.locator(".frame").bounding_box()["width"] > page.locator(".image").bounding_box()["width"]

        page.get_by_role("switch", name="Preview").click()
        expect(page.get_by_role("status")).to_have_text("running")
        for frame in blinking_movie[5:8]:
            client.send(frame)
    expect(page.get_by_role("status")).to_have_text("finished")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert server.analyzer.get_run(client.run_id).get_summary()["frames_analyzed"] == 3
