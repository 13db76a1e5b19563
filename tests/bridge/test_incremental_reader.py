import json
from contextlib import suppress
from itertools import islice

import mock_mmstack
import numpy as np
import pytest
import tifffile
from mock_mmstack import MMStackWriter
from mock_ndtiff import NDTiffWriter
from ndstorage import NDTiffDataset, ndtiff_file

from streamloc import InputError
from streamloc.bridge import incremental_reader
from streamloc.bridge.incremental_reader import IncrementalStackReader, find_first_part
from streamloc.bridge.metadata import FrameInfo

FRAMES = np.random.default_rng(0).integers(1, 60000, (36, 6, 10), np.uint16)


def read_new_frames(reader):
    return np.array([pixels for pixels, _ in reader.iter_new_frames()]).reshape(-1, 6, 10)


def test_mock_writer_output_is_readable_by_tifffile(tmp_path):
    writer = MMStackWriter(tmp_path)
    for frame in FRAMES:
        writer.write(frame)
    writer.close()
    with tifffile.TiffFile(writer.paths[0]) as tiff:
        assert np.array_equal([page.asarray() for page in tiff.pages], FRAMES)


def test_frame_is_read_only_when_complete_and_without_stale_zeros(tmp_path):
    writer = MMStackWriter(tmp_path)
    reader = IncrementalStackReader(writer.paths[0])
    for frame in FRAMES[:2]:
        frame_offset, data = writer.prepare_frame(frame)
        for offset in range(len(data) - 1):  # the last byte is the JSON's NUL terminator
            assert not len(read_new_frames(reader)), offset
            writer.write_bytes(frame_offset + offset, data[offset : offset + 1])
        assert np.array_equal(read_new_frames(reader), [frame])
    assert not reader.finished
    writer.close()
    assert not len(read_new_frames(reader))
    assert reader.finished


@pytest.mark.parametrize("content", [b"", bytes(5000), b"II*\0"])
def test_file_without_a_header_yields_no_frames_and_stays_unfinished(tmp_path, content):
    (path := tmp_path / "a_MMStack.ome.tif").write_bytes(content)
    reader = IncrementalStackReader(path)
    assert not len(read_new_frames(reader))
    assert not reader.finished


def test_parts_are_read_in_numeric_order_across_pauses(tmp_path):
    writer = MMStackWriter(tmp_path, frames_per_part=3)
    live_reader, frames = IncrementalStackReader(writer.paths[0]), []
    for frame in FRAMES:
        writer.write(frame)
        if writer.index_row_count == 3:
            writer.end_part()
        frames.extend(read_new_frames(live_reader))
        assert not live_reader.finished
    writer.close()
    assert writer.paths[-1].name.endswith("Pos0_11.ome.tif")
    late_reader = IncrementalStackReader(writer.paths[0])
    assert np.array_equal([*frames, *read_new_frames(live_reader)], FRAMES)
    assert np.array_equal(read_new_frames(late_reader), FRAMES)
    assert live_reader.finished and late_reader.finished


def test_position_name_with_numeric_suffix_is_not_a_part(tmp_path):
    writer = MMStackWriter(tmp_path, "Pos_1", frames_per_part=1)
    writer.write(FRAMES[0])
    writer.write(FRAMES[1])
    writer.close()
    assert [find_first_part(path) for path in writer.paths] == [writer.paths[0]] * 2


def test_blank_frames_of_an_aborted_acquisition_are_skipped(tmp_path):
    writer = MMStackWriter(tmp_path)
    writer.write(FRAMES[0])
    writer.write_blank(FRAMES[0])
    writer.close()
    reader = IncrementalStackReader(writer.paths[0])
    assert np.array_equal(read_new_frames(reader), FRAMES[:1])
    assert reader.finished


def test_corrupt_frame_is_skipped_once_the_writer_advances(tmp_path):
    writer = MMStackWriter(tmp_path)
    reader = IncrementalStackReader(writer.paths[0])
    frame_offset, data = writer.prepare_frame(FRAMES[0])
    writer.write_bytes(frame_offset, data[:-9])
    assert not len(read_new_frames(reader))
    writer.write(FRAMES[1])
    writer.close()
    assert np.array_equal(read_new_frames(reader), FRAMES[1:2])


@pytest.mark.parametrize("dtype", [np.uint16, np.uint8])
def test_ndtiff_is_read_across_parts_before_its_index_is_flushed(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(ndtiff_file, "MAX_FILE_SIZE", 5_002_000)
    monkeypatch.setattr(incremental_reader, "FULL_PART_BYTES", 1000)
    dataset = NDTiffDataset(str(tmp_path), name="cell", writable=True)
    dataset.initialize({})
    reader = None
    for time, frame in enumerate(FRAMES.astype(dtype)):
        dataset.put_image({"time": time}, frame, {"Axes": {"time": time}})
        reader = reader or IncrementalStackReader(next(tmp_path.rglob("*NDTiffStack.tif")))
        assert np.array_equal(read_new_frames(reader), [frame])
        assert not reader.finished and not reader.is_closed()
    assert next(tmp_path.rglob("NDTiff.index")).stat().st_size == 0
    assert reader.path != reader.first_path
    dataset.finish()
    dataset.close()
    monkeypatch.setattr(incremental_reader, "FULL_PART_BYTES", 1)
    assert not len(read_new_frames(reader))
    assert not reader.finished  # another part may follow a full one
    monkeypatch.setattr(incremental_reader, "NEXT_PART_TIMEOUT_S", -1)
    assert not len(read_new_frames(reader))
    assert reader.finished and reader.is_closed()


def test_unsupported_tiff_layout_error_names_the_file(tmp_path):
    tifffile.imwrite(path := tmp_path / "a_MMStack.ome.tif", FRAMES, bigtiff=True)
    with pytest.raises(InputError, match=r"a_MMStack.*localize"):
        read_new_frames(IncrementalStackReader(path))


def test_corrupt_files_yield_frames_or_raise_input_error(tmp_path, corrupt_files, monkeypatch):
    monkeypatch.setattr(mock_mmstack, "INDEX_ROW_COUNT", 4)
    writer = MMStackWriter(tmp_path, frames_per_part=3)
    for frame in FRAMES[:6]:
        writer.write(frame, ROI="0-0-10-6", Binning=1, ChannelIndex=0, Axes={"time": 0}, **{"ElapsedTime-ms": 5})
    writer.close()
    for seed in corrupt_files(writer.paths, 150):
        with suppress(InputError):
            infos = [
                FrameInfo.from_tags(tags)
                for _, tags in islice(IncrementalStackReader(writer.paths[0]).iter_new_frames(), 99)
            ]
            assert len(infos) <= 6, seed


def test_truncated_closed_file_raises_after_the_stall_timeout(tmp_path, monkeypatch):
    writer = MMStackWriter(tmp_path)
    writer.write(FRAMES[0])
    truncated_size = writer.end_offset + 200
    writer.write(FRAMES[1])
    writer.write(FRAMES[2])
    writer.close()
    writer.paths[0].write_bytes(writer.paths[0].read_bytes()[:truncated_size])
    reader = IncrementalStackReader(writer.paths[0])
    assert np.array_equal(read_new_frames(reader), FRAMES[:1]) and not len(
        read_new_frames(reader)
    )  # no error yet: a copy may be in progress
    monkeypatch.setattr(incremental_reader, "STALL_TIMEOUT_S", -1)
    with pytest.raises(InputError, match=r"Pos0\.ome\.tif is damaged or cut off"):
        read_new_frames(reader)


def test_frame_info_accepts_arbitrary_tag_values():
    names = "Camera Axes ImageNumber PixelSizeUm Channel ChannelIndex PositionName ElapsedTime-ms Exposure Binning ROI"
    for value in (None, True, [], {}, {"a": []}, "", "x", "9" * 5000 + "-0-1-1", -1, 1e999, 10**400):
        assert json.dumps(
            FrameInfo.from_tags(dict.fromkeys(names.split(), value)).to_source_metadata(), allow_nan=False
        )


def test_ndtiff_frame_without_axes_is_read_once_its_index_entry_is_written(tmp_path, monkeypatch):
    writer = NDTiffWriter(tmp_path, ChNames=["GFP", "Cy5"])
    reader = IncrementalStackReader(writer.path)
    for axes, expected_label in (({"channel": 1}, "Cy5 #2"), ({"time": 1}, "GFP"), ({"channel": 0}, "GFP")):
        fields = writer.write_frame(FRAMES[0])
        assert not len(read_new_frames(reader))
        writer.write_entry(fields, axes)
        assert [FrameInfo.from_tags(tags).channel for _, tags in reader.iter_new_frames()] == [expected_label]
    writer.write_frame(FRAMES[0])
    writer.close()
    assert not len(read_new_frames(reader))
    monkeypatch.setattr(incremental_reader, "STALL_TIMEOUT_S", -1)
    with pytest.raises(InputError, match=r"NDTiff\.index is missing or incomplete"):
        read_new_frames(reader)


def test_mmstack_frames_get_channel_names_and_pixel_size_from_the_summary(tmp_path):
    writer = MMStackWriter(tmp_path, summary={"ChNames": ["GFP", "Cy5"], "PixelSize_um": 0.13})
    writer.write(FRAMES[0], ChannelIndex=1, PixelSizeUm=0)
    writer.close()
    [info] = [FrameInfo.from_tags(tags) for _, tags in IncrementalStackReader(writer.paths[0]).iter_new_frames()]
    assert (info.channel, info.pixel_size_nm) == ("Cy5 #2", 130)
