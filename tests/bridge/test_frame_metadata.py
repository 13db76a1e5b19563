from datetime import UTC, datetime

import pytest

from streamloc import InputError
from streamloc.bridge.camera_resolver import CameraResolver
from streamloc.bridge.frame_router import FrameSequenceTracker
from streamloc.bridge.metadata import FrameInfo, parse_acquisition_time

CAMERA_FIELDS = {"offset": 100, "electrons_per_adu": 0.5}


def test_string_tags_are_parsed_and_binning_is_not_applied_twice():
    tags = {"Camera": "Zyla", "Zyla-Exposure": "50.00", "Binning": "2x2", "ROI": "488-468-927-927"}
    info = FrameInfo.from_tags(tags | {"PixelSizeUm": "0.108", "ImageNumber": "1088", "Channel": "Default"})
    assert info.number == 1088
    assert info.to_source_metadata() == {
        "camera": "Zyla",
        "pixel_size_nm": 108,
        "exposure_ms": 50,
        "binning": "2x2",
        "roi_x": 488,
        "roi_y": 468,
    }
    assert CameraResolver(**CAMERA_FIELDS).resolve_camera(info).pixel_size_nm == 108


@pytest.mark.parametrize("size", [0, 0.0, "0.0000", "", None, "NaN", "inf", -1, 6.5, {}])
def test_placeholder_pixel_size_is_rejected_unless_overridden(size):
    info = FrameInfo.from_tags({"PixelSizeUm": size})
    with pytest.raises(InputError, match="--pixel-size"):
        CameraResolver(**CAMERA_FIELDS).resolve_camera(info)
    assert CameraResolver(**CAMERA_FIELDS, pixel_size_nm=130).resolve_camera(info).pixel_size_nm == 130


def test_pixel_size_mismatch_logs_a_warning(caplog):
    CameraResolver(**CAMERA_FIELDS, pixel_size_nm=130).resolve_camera(FrameInfo(pixel_size_nm=260))
    assert "130 nm" in caplog.text and "260 nm" in caplog.text


def test_electrons_per_adu_is_required():
    with pytest.raises(InputError, match="electrons_per_adu"):
        CameraResolver(offset=100)


def test_channels_with_the_same_name_get_distinct_labels():
    first, second = (FrameInfo.from_tags({"Channel": "647", "ChannelIndex": index}) for index in (0, 1))
    assert first.channel != second.channel


def test_number_gaps_count_as_lost_frames_but_restarts_do_not():
    tracker = FrameSequenceTracker(None)
    assert [tracker.count_lost_frames(n) for n in (101, 102, 110, 0, 1, 1, None, 7, 9)] == [0, 0, 7, 0, 0, 0, 0, 0, 1]


def test_delay_estimate_tracks_buffering_but_not_clock_drift(monkeypatch):
    def iter_delays(pairs):
        tracker = FrameSequenceTracker(None)
        for now_s, elapsed_ms in pairs:
            monkeypatch.setattr("streamloc.bridge.frame_router.time.monotonic", lambda now_s=now_s: now_s)
            yield tracker.estimate_delay_s(elapsed_ms)
            monkeypatch.undo()

    assert list(iter_delays([(50, 0), (51, 100), (52, 200), (52, 2000)])) == pytest.approx([0, 0.9, 1.8, 0], abs=0.01)
    assert list(iter_delays([(50, 7), (55, 7), (60, 0), (61, None)])) == [
        0,
        0,
        0,
        0,
    ]  # constant timestamp, then a clock restart
    assert (
        max(iter_delays((t * 1.0002, t * 1000) for t in range(0, 40_000, 100))) < 1e-6
    )  # a clock that is 0.02% slow, for 11 hours


def test_frame_size_in_roi_start_tags_does_not_replace_the_corner_from_the_core():
    tags = {"roi_x": 8, "roi_y": 16, "ROI-X-start": "48", "ROI-Y-start": "32"}
    assert FrameInfo.from_tags(tags, frame_width=48).corner == (8, 16)
    assert FrameInfo.from_tags(tags, frame_width=64).corner == (48, 32)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"ReceivedTime": "2024-05-06 09:11:45.250 +0200"}, datetime(2024, 5, 6, 7, 11, 45, 250_000, UTC)),
        ({"Time": "2024-05-06 24:11:45 -"}, datetime(2024, 5, 6, 0, 11, 46)),
        (
            {"UserData": {"TimeReceivedByCore": {"type": "STRING", "scalar": "2024-05-06 09:11:45.000125"}}},
            datetime(2024, 5, 6, 9, 11, 45, 125),
        ),
        ({"ReceivedTime": "2024-13-45 09:11:45", "UserData": 3}, None),
    ],
)
def test_acquisition_time_is_parsed_from_the_tags_of_each_engine(tags, expected):
    assert parse_acquisition_time(tags) == (expected and expected.timestamp())
