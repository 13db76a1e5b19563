"""Acquisitions with custom axes, or with more runs than may be open at once."""

from itertools import product

import numpy as np
import pytest
from test_directory_watcher import assert_matches_offline, open_stored_runs

from streamloc.bridge import destination as destination_module
from streamloc.bridge import frame_router, frame_spool
from streamloc.bridge.camera_resolver import CameraResolver
from streamloc.bridge.destination import Destination
from streamloc.bridge.frame_router import FrameRouter


@pytest.fixture
def destination(analyzer):
    return Destination(CameraResolver(pixel_size_nm=100, offset=100, electrons_per_adu=0.5), analyzer.address)


def count_frames_by_name(destination):
    destination.close()
    counts = {name: run.info.frames_analyzed for name, run in open_stored_runs(destination).items()}
    assert (len(counts), destination.errors) == (len(destination.totals), [])
    return counts


@pytest.mark.parametrize(
    ("build_axes", "expected_counts"),
    [
        (lambda i: {"frame": i}, {"a": 40}),
        (lambda i: {"shot": i}, {"a": 40}),
        (lambda i: {"time": i, "pulse": 5 * i}, {"a": 40}),
        (lambda i: {"shot": i // 2, "channel": "xy"[i % 2]}, {"a x": 20, "a y": 20}),
        (lambda i: {"shot": i // 2, "filter": i % 2}, {"a filter 0": 20, "a filter 1": 20}),
        (lambda i: {"time": i, "filter": i % 2}, {"a filter 0": 20, "a filter 1": 20}),
        (lambda i: {"time": i % 35, "round": i // 35}, {"a round 0": 35, "a round 1": 5}),
    ],
)
def test_custom_axis_is_time_only_if_it_counts_time_points(build_axes, expected_counts, destination, blinking_movie):
    router = FrameRouter(destination, "a")
    for index, frame in enumerate(blinking_movie[:40]):
        router.send(frame, {"Axes": build_axes(index)})
    router.end_runs()
    assert count_frames_by_name(destination) == expected_counts


def test_cycling_through_more_runs_than_may_be_open_splits_none(destination, blinking_movie):
    router, pixels = FrameRouter(destination, "a"), np.empty_like(blinking_movie[0])
    for number, (time, position, channel) in enumerate(product(range(20), range(9), "xy")):
        pixels[:] = blinking_movie[time + position]  # a camera may reuse its buffer
        router.send(pixels, {"Axes": {"time": time, "position": position, "channel": channel}, "ImageNumber": number})
    assert list(count_frames_by_name(destination).values()) == [20] * 18
    assert_matches_offline(open_stored_runs(destination)["a position 8 y"], blinking_movie[8:28])


def test_complete_runs_are_closed_so_that_later_positions_are_live(
    destination, analyzer, blinking_movie, monkeypatch, wait_until
):
    monkeypatch.setattr(frame_router, "MAX_OPEN_RUNS", 2)
    router = FrameRouter(destination, "a")
    for position, time in product(range(4), range(3)):
        router.send(blinking_movie[time], {"PositionIndex": position, "PlannedFrames": 3})
    wait_until(lambda: len(analyzer.list_runs()) == 4)
    assert list(count_frames_by_name(destination).values()) == [3] * 4


def test_frames_that_cannot_be_spooled_count_as_dropped(destination, blinking_movie, monkeypatch):
    monkeypatch.setattr(frame_router, "MAX_OPEN_RUNS", 0)
    router = FrameRouter(destination, "a")
    for number in (0, 1, 5):
        router.send(blinking_movie[number], {"ImageNumber": number})
    monkeypatch.setattr(frame_spool, "MAX_QUEUED_BYTES", -1)
    router.send(blinking_movie[6], {"ImageNumber": 6})
    destination.close()
    [totals] = destination.totals
    assert (totals.offered, totals.analyzed, totals.dropped) == (7, 3, 4)


def test_invalid_frame_does_not_end_a_spooled_run(destination, blinking_movie, monkeypatch):
    monkeypatch.setattr(frame_router, "MAX_OPEN_RUNS", 0)
    router, frames = FrameRouter(destination, "a"), blinking_movie[:4].astype(np.float32)
    frames[1] = np.nan
    for frame in frames:
        router.send(frame, {})
    destination.close()
    [totals], [error] = destination.totals, destination.errors
    assert (totals.analyzed, totals.dropped) == (3, 1) and "NaN" in error


def test_spooled_run_is_reported_if_no_analyzer_answers(destination, analyzer, blinking_movie, monkeypatch):
    monkeypatch.setattr(frame_router, "MAX_OPEN_RUNS", 0)
    monkeypatch.setattr(destination_module, "SPOOL_TIMEOUT_S", 0.2)
    analyzer.__exit__(None, None, None)
    FrameRouter(destination, "a").send(blinking_movie[0], {})
    destination.close(wait_for_connection=False)
    assert "no analyzer answers" in destination.errors[0]
