"""Multi-file movies and non-TIFF formats. The test files are written from each format's specification."""

import json
import struct
import sys
from itertools import product

import numpy as np
import pytest
import tifffile
import zarr

from streamloc import InputError
from streamloc.io.movies import IncompleteMovieWarning, MovieChoice, open_movie
from streamloc.io.movies.series import list_axis_choices
from streamloc.io.movies.stage import read_stage_positions

pytestmark = pytest.mark.filterwarnings("error")

FRAMES = np.random.default_rng(1).integers(1, 60000, (50, 18, 26), dtype=np.uint16)
INF = "data type = 16 bit integers (binary, big endian)\nframe dimensions = 26 x 18\nnumber of frames = 50\n"
YAML = "Byte Order: <\nData Type: uint16\nFrames: 50\nHeight: 18\nWidth: 26\n"


def assert_movie_equals(source, expected, pixel_size_nm=None, **choice):
    with open_movie(source, MovieChoice(**choice)) as movie:
        np.testing.assert_array_equal(np.concatenate([chunk.pixels for chunk in movie.iter_chunks(7)]), expected)
        assert movie.pixel_size_nm == pixel_size_nm


def assert_rejected(source, message, **choice):
    with pytest.raises(InputError, match=message):
        assert_movie_equals(source, None, **choice)


def write_dax(directory, text=INF):
    FRAMES.astype(">u2").tofile(directory / "a.1.dax")
    (directory / "a.1.inf").write_bytes(text.encode())
    return directory / "a.1.dax"


def write_raw(directory, text=YAML):
    FRAMES.tofile(directory / "a.raw")
    (directory / "a.yaml").write_bytes(text.encode())
    return directory / "a.raw"


def write_npy(directory, frames=FRAMES):
    np.save(directory / "a.npy", frames)
    return directory / "a.npy"


def write_spe(directory, stamp=b""):
    header, body = bytearray(4100), b"".join(frame.tobytes() + stamp for frame in FRAMES)
    fields = [(42, "<H", 26), (656, "<H", 18), (108, "<h", 3), (1446, "<i", 50)]
    for offset, field_format, value in fields + [(1992, "<f", 3), (678, "<Q", 4100 + len(body))] * bool(stamp):
        struct.pack_into(field_format, header, offset, value)
    (directory / "a.SPE").write_bytes(header + body + b"<SpeFormat/>" * bool(stamp))
    return directory / "a.SPE"


@pytest.mark.parametrize(
    "write", [write_dax, write_raw, write_npy, write_spe, lambda directory: write_spe(directory, stamp=b"t" * 16)]
)
def test_raw_format_reads_all_frames_and_warns_if_truncated(write, tmp_path):
    assert_movie_equals(path := write(tmp_path), FRAMES)
    assert_rejected(path, "omit --channel", channel=1)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.warns(IncompleteMovieWarning, match="48 complete frames of 50"):
        assert_movie_equals(path, FRAMES[:48])


def test_npy_accepts_fortran_order_big_endian_and_singleton_axes(tmp_path):
    for frames in (np.asfortranarray(FRAMES), FRAMES[:, None], FRAMES.astype(">f4")):
        assert_movie_equals(write_npy(tmp_path, frames), FRAMES)
    assert_rejected(write_npy(tmp_path, FRAMES.reshape(25, 2, 18, 26)), r"\(frames, height, width\)")
    assert_rejected(write_npy(tmp_path, FRAMES.astype(object)), "integers or floats")


def test_sidecar_tolerates_bom_case_whitespace_and_python_tags(tmp_path):
    assert_movie_equals(
        write_dax(tmp_path, "\ufeff" + INF.upper().replace("\n", " \r\n\r\n").replace(" = ", "=")), FRAMES
    )
    history = "Camera.Pixelsize: 160\nROI: !!python/tuple [1, 2]\n---\nFrames: 7\n"
    assert_movie_equals(write_raw(tmp_path, "\ufeff" + YAML.replace("\n", "\r\n") + history), FRAMES, 160)


@pytest.mark.parametrize(
    ("write", "text", "message"),
    [
        (write_dax, INF.replace("26 x", "13 x"), "46,800 bytes, but a.1.inf describes 50 frames of 13 x 18"),
        (write_dax, INF.replace(", big endian", ""), '"data type" .*little endian'),
        (write_dax, INF + "number of frames = 5\n", "both 50 and 5"),
        (write_dax, INF.replace("26 x", "0 x"), "outside the limit"),
        (write_raw, YAML.replace("Width: 26\n", ""), 'a.yaml has no "Width"'),
        (write_raw, YAML.replace("50", "1.000"), '"Frames" as "1.000": write a non-negative integer'),
        (write_raw, YAML.replace("<", ">"), "with the quotes"),
        (write_raw, "a: b: c", "not valid YAML"),
    ],
)
def test_invalid_or_inconsistent_sidecar_is_rejected(write, text, message, tmp_path):
    assert_rejected(write(tmp_path, text), message)


def test_missing_sidecar_error_names_the_file(tmp_path):
    write_dax(tmp_path).with_suffix(".inf").unlink()
    assert_rejected(tmp_path / "a.1.dax", r"metadata file a\.1\.inf is missing")


def write_tiffs(directory, names, images=FRAMES):
    for name, image in zip(names, images, strict=True):
        tifffile.imwrite(directory / name, image, photometric="minisblack", ome=False)


@pytest.mark.parametrize("name", ["{}.tif", "647nm µ_{:04}.TIFF", "img_channel000_position000_time{:09}_z000.tif"])
def test_directory_is_read_in_numeric_order(name, tmp_path):
    write_tiffs(tmp_path, map(name.format, range(1, 51)))
    (tmp_path / "._1.tif").touch()
    (tmp_path / "metadata.txt").touch()
    assert_movie_equals(tmp_path, FRAMES)
    (last := tmp_path / name.format(50)).write_bytes(last.read_bytes()[:500])
    with pytest.warns(IncompleteMovieWarning, match="49 complete frames of 50"):
        assert_movie_equals(tmp_path, FRAMES[:49])
    last.unlink()
    (tmp_path / name.format(10)).unlink()
    assert_rejected(tmp_path, "a file is missing between .*9.* and .*11")
    assert_movie_equals(tmp_path, np.delete(FRAMES[:49], 9, axis=0), join=True)


@pytest.mark.parametrize(
    ("name", "channels"), [("img_channel{1:03}_time{0:09}.tif", [0, 1]), ("img_{:09}_{}_000.tif", ["DAPI", "Cy5"])]
)
def test_directory_with_several_channels_requires_a_choice(name, channels, tmp_path):
    write_tiffs(tmp_path, (name.format(*indices) for indices in product(range(25), channels)))
    assert_rejected(tmp_path, "2 channels")
    assert_movie_equals(tmp_path, FRAMES[1::2], channel=channels[1])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["a1.tif", "b2.tif"], "not named as one"),
        (["1_1.tif", "2_2.tif"], "no unique order"),
        (["1.tif", "01.tif"], "no unique order"),
    ],
)
def test_directory_of_unrelated_files_is_rejected(names, message, tmp_path):
    write_tiffs(tmp_path, names, FRAMES[:2])
    assert_rejected(tmp_path, message)


def test_directory_of_stacks_requires_join(tmp_path):
    write_tiffs(tmp_path, ["cell.tif", *(f"cell_{part}.tif" for part in range(1, 12))], np.array_split(FRAMES, 12))
    assert_rejected(tmp_path, "pass --join")
    assert_movie_equals(tmp_path, FRAMES, join=True)
    assert_movie_equals(tmp_path / "cell.tif", FRAMES[:5])


def format_part_name(position, part):
    return f"run_MMStack_Pos{position}{f'_{part}' if part else ''}.ome.tif"


def test_resaved_mmstack_parts_are_grouped_by_file_name(tmp_path):
    write_tiffs(tmp_path, [format_part_name(0, part) for part in range(12)], np.array_split(FRAMES, 12))
    assert_movie_equals(tmp_path / format_part_name(0, 0), FRAMES)
    assert_movie_equals(tmp_path, FRAMES)


def encode_tiff_frames(start, frames, frame_metadata):
    """Return the frames' bytes and directory offsets, in Micro-Manager's layout.

    Each frame is a directory of 162 bytes (174 for floats), the pixels, 16 bytes of resolution, and JSON.
    """
    content, offsets = b"", []
    directory_bytes, sample_format = (174, 3) if frames.dtype.kind == "f" else (162, 1)
    for frame_number, (frame, metadata) in enumerate(zip(frames, frame_metadata, strict=True), 1):
        offsets.append(offset := start + len(content))
        json_offset = offset + directory_bytes + frame.nbytes + 16
        tag_values = {256: 26, 257: 18, 258: 8 * frame.itemsize, 259: 1, 262: 1, 273: offset + directory_bytes}
        tag_values |= {278: 18, 279: frame.nbytes, 339: sample_format}
        tags = b"".join(struct.pack("<HHII", code, 4, 1, value) for code, value in tag_values.items())
        tags += struct.pack(
            "<HHIII", 51123, 2, 200, json_offset, json_offset + 200 if frame_number < len(frames) else 0
        )
        content += (
            (struct.pack("<H", 10) + tags).ljust(directory_bytes) + frame.tobytes() + struct.pack("<4I", 1, 1, 1, 1)
        )
        content += json.dumps({"PixelSizeUm": 0.108, **metadata}).encode().ljust(200)
    return content, offsets


def write_mmstack(path, frames, axis_indices, indexed=True, tags=None, **summary):
    """Write an MMStack file. `axis_indices` has a (channel, slice, time, position) for each frame."""
    summary = json.dumps({"MicroManagerVersion": "2.0", "Prefix": "run", **summary}).encode().ljust(300)
    start = 340 + 8 + 20 * len(frames)
    keys = "ChannelIndex", "SliceIndex", "FrameIndex", "PositionIndex"
    body, offsets = encode_tiff_frames(
        start, frames, [dict(zip(keys, indices, strict=True)) | (tags or {}) for indices in axis_indices]
    )
    header = struct.pack("<2sH9I", b"II", 42, start, 54773648, 340 * indexed, 0, 0, 0, 0, 2355492, 300) + summary
    index = b"".join(
        struct.pack("<5I", *indices, offset) for indices, offset in zip(axis_indices, offsets, strict=True)
    )
    path.write_bytes(header + struct.pack("<2I", 3453623, len(frames)) + index + body)


@pytest.mark.parametrize("indexed", [True, False])
def test_mmstack_parts_that_split_a_time_point_yield_all_frames(indexed, tmp_path):
    (directory := tmp_path / "[1] µ").mkdir()
    axis_indices = [(channel, 0, time, 0) for time, channel in product(range(25), range(2))]
    paths = [directory / format_part_name(0, part).replace("run", "renamed") for part in range(12)]
    for path, frame_indices in zip(paths, np.array_split(range(50), 12), strict=True):
        write_mmstack(
            path,
            FRAMES[frame_indices],
            [axis_indices[index] for index in frame_indices],
            indexed,
            Frames=25,
            ChNames=["GFP", "Cy5"],
        )
    assert_rejected(paths[0], "pass --channel GFP or Cy5")
    for source in (paths[0], paths[11], directory):
        assert_movie_equals(source, FRAMES[1::2], 108, channel="Cy5")
        assert_movie_equals(source, FRAMES[::2], 108, channel=0)
    paths[11].write_bytes(paths[11].read_bytes()[:-500] + bytes(5000))  # as after a crash, in a preallocated file
    with pytest.warns(IncompleteMovieWarning, match="24 complete frames of 25"):
        assert_movie_equals(directory, FRAMES[1:48:2], 108, channel=1)
    paths[2].unlink()
    assert_rejected(directory, "frame 5 is missing", channel=1)


def test_position_file_selects_its_position_and_directory_requires_a_choice(tmp_path):
    for position, frames in enumerate(np.split(FRAMES, 2)):
        write_mmstack(
            tmp_path / format_part_name(position, 0), frames, [(0, 0, time, position) for time in range(25)], Frames=25
        )
    assert_movie_equals(tmp_path / format_part_name(1, 0), FRAMES[25:], 108)
    assert_rejected(tmp_path, "2 positions")
    assert_movie_equals(tmp_path, FRAMES[25:], 108, position=1)


def test_similarly_named_acquisition_is_not_merged(tmp_path):
    for number, frames in enumerate((FRAMES[:10], FRAMES[10:])):
        axis_indices = [(0, 0, time, 0) for time in range(len(frames))]
        write_mmstack(tmp_path / f"cell_{number}.tif", frames, axis_indices, Frames=len(frames), StartTime=number)
    assert_movie_equals(tmp_path / "cell_0.tif", FRAMES[:10], 108)


def test_mmstack_files_without_prefix_form_one_acquisition(tmp_path):
    for part, times in enumerate(np.split(np.arange(50), 2)):
        path = tmp_path / format_part_name(0, part).removeprefix("run_")
        write_mmstack(path, FRAMES[times], [(0, 0, time, 0) for time in times.tolist()], Frames=50)
    write_mmstack(tmp_path / "MMStack_Pos1.ome.tif", FRAMES[:3], [(0, 0, time, 1) for time in range(3)], Frames=50)
    assert_movie_equals(tmp_path, FRAMES, 108, position=0)


def test_mmstack_lists_its_positions_and_slices_from_any_of_its_files(tmp_path):
    summary = {"z-step_um": -0.4, "StagePositions": [{"Label": "left"}, {"Label": "right"}]}
    for position, frames in enumerate((FRAMES[:6], FRAMES[6:12])):
        axis_indices = [(0, z, time, position) for time in range(3) for z in range(2)]
        write_mmstack(path := tmp_path / format_part_name(position, 0), frames, axis_indices, **summary)
    positions = list_axis_choices(path, MovieChoice(position="all"), "position")
    assert list(positions) == ["left", "right"]
    slices = list_axis_choices(path, positions["left"], "slice")
    assert_movie_equals(path, FRAMES[1:6:2], 108, **slices["1"].model_dump())
    assert read_stage_positions(path, 2) == [0, -400]


def test_duplicate_frame_replaces_earlier_one_with_warning(tmp_path):
    write_mmstack(
        path := tmp_path / format_part_name(0, 0), FRAMES[:4], [(0, 0, time, 0) for time in (0, 1, 1, 2)], Frames=3
    )
    with pytest.warns(UserWarning, match="left out 1 frames"):
        assert_movie_equals(path, FRAMES[[0, 2, 3]], 108)


def write_ndtiff(directory, channels=("GFP", "Cy5"), frame_count=50, **summary):
    index = b""
    for part, frame_indices in enumerate(np.array_split(range(frame_count), 3)):
        name = f"run_NDTiffStack{f'_{part}' if part else ''}.tif"
        body, offsets = encode_tiff_frames(128, FRAMES[frame_indices], [{}] * len(frame_indices))
        header = struct.pack("<2sH6I", b"II", 42, 128, 483729, 3, 3, 2355492, 100)
        header += json.dumps(summary).encode().ljust(100)
        (directory / name).write_bytes(header + body)
        for frame_index, offset in zip(frame_indices.tolist(), offsets, strict=True):
            axes = json.dumps(
                {"channel": channels[frame_index % len(channels)], "time": frame_index // len(channels)}
            ).encode()
            index += b"".join(struct.pack("<I", len(text)) + text for text in (axes, name.encode()))
            index += struct.pack("<8I", offset + 162, 26, 18, 1, 0, offset + 178 + FRAMES[0].nbytes, 200, 0)
    (directory / "NDTiff.index").write_bytes(index)
    return name, index


def test_ndtiff_is_read_by_its_index(tmp_path):
    name, index = write_ndtiff(tmp_path)
    (tmp_path / "NDTiff.index").unlink()
    assert_rejected(tmp_path / name, r"frame index NDTiff\.index is missing")
    (tmp_path / "NDTiff.index").write_bytes(index + bytes(99))
    assert_rejected(tmp_path, "pass --channel GFP or Cy5")
    assert_movie_equals(tmp_path, FRAMES[1::2], 108, channel="Cy5")
    assert_movie_equals(tmp_path / name, FRAMES[::2], 108, channel="GFP")
    (tmp_path / "NDTiff.index").write_bytes(index[:-10])
    with pytest.warns(IncompleteMovieWarning, match="24 complete frames"):
        assert_movie_equals(tmp_path, FRAMES[1:48:2], 108, channel="Cy5")


def test_ndtiff_channel_indices_get_the_names_in_the_summary(tmp_path):
    write_ndtiff(tmp_path, channels=(0, 1), ChNames=["GFP", "Cy5"])
    assert_rejected(tmp_path, "pass --channel GFP or Cy5")
    assert_movie_equals(tmp_path, FRAMES[1::2], 108, channel="Cy5")
    assert_movie_equals(tmp_path, FRAMES[::2], 108, channel=0)


def write_time_series(directory, frames=FRAMES[:5], **options):
    path = directory / format_part_name(0, 0)
    write_mmstack(path, frames, [(0, 0, time, 0) for time in range(len(frames))], **options)
    return path


@pytest.mark.parametrize("indexed", [True, False])
def test_float32_mmstack_is_not_shifted(indexed, tmp_path):
    assert_movie_equals(write_time_series(tmp_path, FRAMES.astype("f4"), indexed=indexed), FRAMES, 108)


def test_summary_pixel_size_is_used_if_the_frames_have_none(tmp_path):
    assert_movie_equals(write_time_series(tmp_path, tags={"PixelSizeUm": None}, PixelSize_um=0.13), FRAMES[:5], 130)
    assert_movie_equals(write_time_series(tmp_path, PixelSize_um=0.13), FRAMES[:5], 108)


@pytest.mark.parametrize(("start", "expected_corner"), [(("26", "18"), None), (("8", "16"), (8, 16))])
def test_frame_size_in_roi_start_tags_is_not_a_corner(start, expected_corner, tmp_path):
    with open_movie(write_time_series(tmp_path, tags={"ROI-X-start": start[0], "ROI-Y-start": start[1]})) as movie:
        assert movie.placement.corner == expected_corner


def test_stopped_acquisition_is_not_truncated_unless_its_file_is(tmp_path):
    content = bytearray((path := write_time_series(tmp_path, Frames=1000)).read_bytes())
    struct.pack_into("<2I", content, 16, 483765892, len(content))  # closing appends the display settings
    path.write_bytes(content + struct.pack("<2I", 347834724, 2) + b"{}")
    assert_movie_equals(path, FRAMES[:5], 108)
    path.write_bytes(content[:-1000])
    with pytest.warns(IncompleteMovieWarning, match="4 complete frames of 1,000"):
        assert_movie_equals(path, FRAMES[:4], 108)


def test_mmstack_z_stack_is_not_read_as_time(tmp_path):
    axis_indices = [(0, z, 0, 0) for z in range(50)]
    write_mmstack(path := tmp_path / format_part_name(0, 0), FRAMES, axis_indices, **{"z-step_um": 0.02})
    assert_rejected(path, "50 slices.*--slice all")
    assert_movie_equals(path, FRAMES[7:8], 108, slice=7)
    assert_movie_equals(path, FRAMES, 108, slice="all")
    write_mmstack(path, FRAMES, axis_indices, **{"z-step_um": 0})
    assert_movie_equals(path, FRAMES, 108)


def write_ome_zarr(group, frames, declared_count):
    group.create_array("0", shape=(declared_count, 2, 18, 26), chunks=(1, 1, 18, 26), dtype="u2")[: len(frames)] = (
        frames
    )
    axes = [{"name": "t", "type": "time"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "yx"]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 0.13, 0.13]}]}
    ome = {
        "multiscales": [{"axes": axes, "datasets": [level]}],
        "omero": {"channels": [{"label": "a"}, {"label": "b"}]},
    }
    group.attrs.update({"ome": ome} if group.metadata.zarr_format == 3 else ome)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_yields_written_frames_of_selected_image(zarr_format, tmp_path):
    root, stack = zarr.create_group(path := tmp_path / "run", zarr_format=zarr_format), FRAMES[:8].reshape(4, 2, 18, 26)
    write_ome_zarr(root.create_group("p0"), stack, declared_count=4)
    write_ome_zarr(root.create_group("p1"), stack[1:], declared_count=9)
    assert_rejected(path, "pass --position p0 or p1")
    assert_rejected(path / "p0", "pass --channel a or b")
    assert_movie_equals(path / "p0", stack[:, 1], 130, channel="b")
    with pytest.warns(IncompleteMovieWarning, match="3 complete frames of 9"):
        assert_movie_equals(path, stack[1:, 0], 130, position=1, channel=0)


def test_missing_optional_package_error_gives_install_command(tmp_path, monkeypatch):
    (tmp_path / "a.nd2").write_bytes(bytes(500))
    assert_rejected(tmp_path / "a.nd2", r"a\.nd2 cannot be read")
    monkeypatch.setitem(sys.modules, "nd2", None)
    monkeypatch.delitem(sys.modules, "streamloc.io.movies.nikon")
    assert_rejected(tmp_path / "a.nd2", r'pip install "streamloc\[nd2\]"')
