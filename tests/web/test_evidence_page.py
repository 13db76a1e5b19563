"""The page gives each measurement with its uncertainty, or says that there is not enough data."""

import re
import time

import numpy as np
import pytest
from playwright.sync_api import expect

from streamloc import Client, Laser
from streamloc.simulation import SCMOS, Microscope, Scene, simulate

NUMBER = r"([\d.]+)"
ESTIMATE = rf"{NUMBER}\snm \({NUMBER}\sto\s{NUMBER}\snm\)"
RECORD_CANVAS_TEXT = """() => {
  const { fillText } = CanvasRenderingContext2D.prototype;
  CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
    this.canvas.labels = { ...this.canvas.labels, [text]: [x, y] };
    fillText.call(this, text, x, y);
  };
}"""


def get_card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def read_numbers(locator, pattern):
    expect(locator).to_contain_text(re.compile(pattern))
    return [float(text) for text in re.search(pattern, locator.inner_text()).groups()]


def open_bar(page, path, blink_count):
    """Import a bar, 120 nm wide in x and in z, at z = 200 nm in a field of 3,000 nm, and draw a line across it."""
    rng = np.random.default_rng(0)
    x, y, z = rng.uniform((1440, 1460, 140), (1560, 1540, 260), (blink_count, 3)).T
    rows = np.r_[np.c_[5 * np.arange(blink_count) + 1, x, y, z], [[1, 10, 10, 200], [1, 2990, 2990, 200]]]
    np.savetxt(path, rows, "%g", ",", header="frame,x [nm],y [nm],z [nm]", comments="")
    page.get_by_label("Table").set_input_files(path)
    page.get_by_role("button", name="Open").click()
    page.get_by_role("button", name="Line").click()
    (canvas := page.locator(".image canvas")).scroll_into_view_if_needed()
    box = canvas.bounding_box()
    x, y, half_length = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, min(box["width"], box["height"]) / 10
    page.mouse.move(x - half_length, y)
    page.mouse.down()
    page.mouse.move(x + half_length, y, steps=2)
    page.mouse.up()


def test_few_localizations_give_no_width_resolution_or_precision(page, tmp_path):
    page.set_viewport_size({"width": 360, "height": 740})
    open_bar(page, tmp_path / "bar.csv", 12)
    expect(get_card(page, "Along z")).to_contain_text("Not enough data yet")
    page.get_by_role("tab", name="Profile").click()
    expect(page.locator(".profile")).to_contain_text("Not enough data yet")
    expect(page.locator(".profile dd")).to_have_text("–")
    expect(get_card(page, "Resolution").locator("strong")).to_have_text("Not enough data")
    expect(get_card(page, "Resolution")).to_contain_text("(NeNA): not enough data")
    expect(get_card(page, "Drift")).to_contain_text("Not measurable")


def test_widths_have_intervals_and_z_labels_match_the_side_view(page, tmp_path, read_canvas_rgb, wait_until):
    page.evaluate(RECORD_CANVAS_TEXT)
    open_bar(page, tmp_path / "bar.csv", 1000)
    interval = rf"95% interval: {NUMBER}\sto\s{NUMBER}\snm"
    low, high = read_numbers(get_card(page, "Along z"), interval)
    assert 95 < low < 120 < high < 145

    side_view = get_card(page, "Side view")
    wait_until(lambda: read_canvas_rgb(side_view)[:, :, 100:].max() > 100)
    labels = side_view.locator("canvas").evaluate("(canvas) => canvas.labels")
    row_sums = read_canvas_rgb(side_view)[:, :, 100:].max(axis=0).clip(0, 60).sum(axis=1)
    bar_rows = np.flatnonzero(row_sums > row_sums.max() / 2)
    (x_100, y_100), (_, y_200) = labels["100 nm"], labels["200 nm"]
    assert 200 + (bar_rows[[0, -1]] - y_200) * 100 / (y_200 - y_100) == pytest.approx([260, 140], abs=45)
    assert read_canvas_rgb(side_view)[:, round(y_100) - 5 : round(y_100) + 5, x_100:45].max() > 100  # not clipped

    page.get_by_role("tab", name="Profile").click()
    low, high = read_numbers(page.locator(".profile"), interval)
    assert 95 < low < 120 < high < 145


def test_finished_run_confirms_the_forecast_on_the_page(page, server, monkeypatch, wait_until):
    monkeypatch.setattr("streamloc.live.monitoring.analysis_worker.FRC_INTERVAL_S", 0)
    monkeypatch.setattr("streamloc.live.monitoring.analysis_worker.NENA_INTERVAL_S", 0)
    movie = simulate(1800, shape=(48, 48), structure="filaments", density_per_um2=0.25, on_frames=1, seed=1)[0]
    stopping, resolution = get_card(page, "May I stop?"), get_card(page, "Resolution")
    with server.create_client() as client:

        def send_frames(start, stop):  # with the timestamps of a camera at 20 fps
            for index in range(start, stop):
                client.send(movie[index], wait=True, age_s=time.time() - start_s - index / 20)

        start_s = time.time() - 90
        send_frames(0, 30)
        expect(stopping).to_contain_text("Not enough data yet for a forecast")
        for name in ("Resolution", "Drift"):
            expect(get_card(page, name).locator("strong")).to_have_text("Not enough data yet")
        send_frames(30, 600)
        worker = server.analyzer.list_runs()[0].analysis_worker
        wait_until(lambda: worker.report["frames"] == 600)
        page.reload()
        forecast_nm, low, high = read_numbers(stopping, rf"1\smin should give {ESTIMATE}")
        precision_nm, *_ = read_numbers(resolution, rf"NeNA\): {ESTIMATE}")
        assert 2.34 * precision_nm <= low <= forecast_nm <= high
        send_frames(600, 1800)
    expect(stopping).to_contain_text("Ended")
    expect(stopping).not_to_contain_text("Refining")
    assert low <= read_numbers(resolution.locator("strong"), NUMBER)[0] <= high
    report = page.request.get(
        f"{server.url}/api/runs/{client.run_id}/download/report.html", headers=server.headers
    ).text()
    assert report.count("95% interval") == 4  # of NeNA and FRC, in the results and in the methods


@pytest.mark.parametrize("is_reported", [True, False])
def test_lowering_the_laser_is_not_reported_as_bleaching_or_lost_focus(page, server, wait_until, is_reported):
    microscope = Microscope(Scene(shape=(48, 64), density_per_um2=0.4, molecules=10**6))
    laser = Laser(set=lambda level: None, get=lambda: microscope.activation, ceiling=1) if is_reported else None
    with Client(server.analyzer.address, SCMOS, laser=laser) as client:
        client.send(microscope.snap()[0])
        (run,) = wait_until(server.analyzer.list_runs)
        for level in (1, 0.06):
            microscope.activation = level
            wait_until(lambda level=level: not is_reported or run.feedback.get_status()["level"] == level)
            for _ in range(300):
                client.send(microscope.snap()[0], wait=True)
        wait_until(lambda: run.get_analysis()["frames"] == 601)
        page.reload()
        expect(get_card(page, "Sample").locator("strong")).to_have_text("Good" if is_reported else "Rate dropped")
        expect(get_card(page, "May I stop?").locator("strong")).to_have_text("Not yet")


def test_falling_behind_ends_when_the_analysis_has_caught_up(page, server):
    movie, sample = simulate(130, shape=(48, 64), density_per_um2=0.3)[0], get_card(page, "Sample")
    with server.create_client() as client:
        for frame in movie:
            client.send(frame, wait=True, age_s=10)
        expect(sample).to_contain_text(re.compile("Earlier, .*behind the camera"))
        expect(sample.locator("strong")).to_have_text("Good")
    expect(get_card(page, "May I stop?")).to_contain_text("Ended")
    expect(sample.locator("strong")).to_have_text("Good")


def test_stopping_is_advised_only_for_a_small_forecast_gain_or_a_bleached_sample(page):
    script = """async ([gains, kind, level]) => (await import("/js/assessments.js")).assessStopping(
      { state: "running", feedback: { level } },
      {
        frc: {
          resolution_nm: 40,
          forecast: gains.map(([minutes, gain]) => ({ minutes, gain, resolution_nm: 39, range_nm: [35, 42] })),
        },
        findings: [{ kind, current: true }],
      },
    ).headline"""
    small_gains = [[1, 0.002], [10, 0.02], [30, 0.08]]
    for *arguments, expected in [
        ([], None, None, "Not yet"),
        ([[1, 0.01]], None, None, "Not yet"),
        ([[1, 0.01], [10, 0.12]], None, None, "Not yet"),
        (small_gains, None, None, "Yes"),
        (small_gains, "focus_lost", None, "Not yet"),
        (small_gains, "rate_dropped", None, "Not yet"),
        (small_gains, "low_activation", 1, "Not yet"),
        ([], "used_up", 10, "Yes"),
        ([], "used_up", None, "Probably"),
    ]:
        assert page.evaluate(script, arguments) == expected
