import struct
import subprocess
import sys
import tracemalloc
import uuid
import warnings

import numpy as np
import pytest
import tifffile

from streamloc import InputError
from streamloc.io.movies import IncompleteMovieWarning, MovieChoice, open_movie

FRAMES = np.random.default_rng(0).integers(0, 60000, (12, 18, 26), dtype=np.uint16)


def make_stack_writer(**options):
    return lambda path: tifffile.imwrite(path, FRAMES, **options)


def make_appending_writer(frames_per_write, **options):
    def write_movie(path):
        for part in np.split(FRAMES, len(FRAMES) // frames_per_write):
            tifffile.imwrite(path, part.squeeze(), append=True, **options)

    return write_movie


TIFF_WRITERS = {
    "plain": make_stack_writer(),
    "no description": make_stack_writer(metadata=None),
    "bigtiff": make_stack_writer(bigtiff=True),
    "deflate": make_stack_writer(compression="zlib", predictor=True),
    "tiled": make_stack_writer(tile=(16, 16)),
    "ome": make_stack_writer(ome=True, metadata={"axes": "TYX"}),
    "ome deflate": make_stack_writer(ome=True, compression="zlib", metadata={"axes": "TYX"}),
    "imagej big-endian slices": make_stack_writer(imagej=True, byteorder=">", metadata={"axes": "ZYX"}),
    "imagej unlabelled": make_stack_writer(imagej=True),
    "imagej over 4 GB": make_stack_writer(imagej=True, truncate=True, byteorder=">", metadata={"axes": "TYX"}),
    "frame by frame": make_appending_writer(1),
    "big-endian strips": make_appending_writer(1, byteorder=">", rowsperstrip=4, metadata=None),
    "stack by stack": make_appending_writer(6),
}


def read_all_frames(source, frames_per_chunk=5, **choice):
    with open_movie(source, MovieChoice(**choice)) as movie:
        chunks = list(movie.iter_chunks(frames_per_chunk))
        assert [chunk.first_frame for chunk in chunks] == list(range(0, len(movie), frames_per_chunk))
        pixels = np.concatenate([chunk.pixels for chunk in chunks])
        np.testing.assert_array_equal(np.concatenate([c.pixels for c in movie.iter_chunks(5, mapped=True)]), pixels)
        assert pixels.shape == (len(movie), *movie.shape)
    return pixels


@pytest.mark.parametrize("variant", TIFF_WRITERS)
@pytest.mark.filterwarnings("error")
def test_every_tiff_variant_yields_all_frames(variant, tmp_path):
    TIFF_WRITERS[variant](tmp_path / "µ样品 1.TIF")
    np.testing.assert_array_equal(read_all_frames(tmp_path / "µ样品 1.TIF"), FRAMES, strict=True)


def iter_truncations(variant, path):
    """Truncate the file at `path` to many sizes. After each, yield the number of frames whose pixels are intact."""
    TIFF_WRITERS[variant](path)
    content = path.read_bytes()
    with tifffile.TiffFile(path) as tiff:
        frame_ends = [max(np.add(page.dataoffsets, page.databytecounts)) for page in tiff.pages]
    if len(frame_ends) == 1:  # one TIFF directory, followed by all frames
        frame_ends = frame_ends[0] + FRAMES[0].nbytes * np.arange(len(FRAMES))
    for size in range(0, len(content), 173):
        path.write_bytes(content[:size])
        yield np.searchsorted(frame_ends, size, "right")


@pytest.mark.parametrize("variant", TIFF_WRITERS)
def test_truncated_tiff_yields_correct_frames_with_warning(variant, tmp_path):
    for complete_count in iter_truncations(variant, path := tmp_path / "movie.tif"):
        if complete_count == 0:
            with pytest.raises(InputError, match=r"movie\.tif"):
                open_movie(path)
            continue
        with warnings.catch_warnings(record=True, action="always") as caught:
            pixels = read_all_frames(path)
        np.testing.assert_array_equal(pixels, FRAMES[: len(pixels)])
        assert len(pixels) == len(FRAMES) or [warning.category for warning in caught] == [IncompleteMovieWarning]


@pytest.mark.parametrize("variant", TIFF_WRITERS)
@pytest.mark.filterwarnings("ignore::streamloc.io.movies.IncompleteMovieWarning")
def test_truncated_tiff_yields_every_complete_frame(variant, tmp_path):
    for complete_count in iter_truncations(variant, path := tmp_path / "movie.tif"):
        if complete_count > 0:
            with open_movie(path) as movie:
                assert len(movie) == complete_count


def test_cyclic_directory_chain_terminates(tmp_path):
    path = tmp_path / "movie.tif"
    TIFF_WRITERS["frame by frame"](path)
    with tifffile.TiffFile(path) as tiff:
        last_pointer_offset, first_offset = tiff.pages.next_page_offset, tiff.pages.first.offset
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, last_pointer_offset, first_offset)
    path.write_bytes(content)
    with pytest.warns(IncompleteMovieWarning):
        np.testing.assert_array_equal(read_all_frames(path), FRAMES)


@pytest.fixture
def ome_parts(tmp_path):
    paths = [tmp_path / f"movie_{index}.ome.tif" for index in range(3)]
    urns = [uuid.UUID(int=index).urn for index in range(3)]
    planes = "".join(
        f'<TiffData FirstT="{4 * index}" IFD="0" PlaneCount="4"><UUID FileName="{path.name}">{urn}</UUID></TiffData>'
        for index, (path, urn) in enumerate(zip(paths, urns, strict=True))
    )
    image = (
        '<Image ID="Image:0"><Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="26" SizeY="18" SizeC="1" SizeZ="1" '
        f'SizeT="12">{planes}</Pixels></Image>'
    )
    link = f'<BinaryOnly MetadataFile="{paths[0].name}" UUID="{urns[0]}"/>'
    for path, urn, part, body in zip(paths, urns, np.split(FRAMES, 3), (image, image, link), strict=True):
        xml = f'<?xml version="1.0"?><OME xmlns="urn:ome" UUID="{urn}">{body}</OME>'
        tifffile.imwrite(path, part, description=xml, metadata=None, photometric="minisblack")
    return paths


def test_multi_file_ome_tiff_is_one_movie(ome_parts):
    np.testing.assert_array_equal(read_all_frames(ome_parts[0]), FRAMES)
    np.testing.assert_array_equal(read_all_frames(ome_parts[1]), FRAMES)
    with pytest.raises(InputError, match=r"pass movie_0\.ome\.tif"):
        open_movie(ome_parts[2])


def test_missing_ome_part_is_not_zero_filled(ome_parts):
    ome_parts[1].unlink()
    with pytest.raises(InputError, match="frame 4 is missing"):
        open_movie(ome_parts[0])
    ome_parts[2].unlink()
    with pytest.warns(IncompleteMovieWarning, match="4 complete frames of 12"):
        np.testing.assert_array_equal(read_all_frames(ome_parts[0]), FRAMES[:4])


def make_two_stack_writer(second_stack, **options):
    def write_movie(path):
        with tifffile.TiffWriter(path, ome=options.pop("ome", False)) as writer:
            writer.write(FRAMES, **options)
            writer.write(second_stack, **options)

    return write_movie


def make_hyperstack_writer(axes, **options):
    return lambda path: tifffile.imwrite(path, FRAMES.reshape(6, 2, 18, 26), metadata={"axes": axes}, **options)


@pytest.mark.parametrize(
    ("write_movie", "message"),
    [
        (lambda path: None, "does not exist"),
        (lambda path: path.mkdir(), "no TIFF file"),
        (lambda path: path.write_bytes(b""), "not a TIFF"),
        (lambda path: path.write_text("frame,x,y\n"), "not a TIFF"),
        (lambda path: tifffile.imwrite(path, np.zeros((5, 9, 9, 3), np.uint8)), "RGB"),
        (lambda path: tifffile.imwrite(path, np.zeros((5, 9, 9), np.complex64)), "integers or floats"),
        (make_hyperstack_writer("TCYX"), "2 channels"),
        (make_hyperstack_writer("TCYX", imagej=True), "2 channels"),
        (make_hyperstack_writer("TZYX", ome=True), "2 slices"),
        (make_two_stack_writer(FRAMES, ome=True), "2 positions"),
        (make_two_stack_writer(FRAMES, truncate=True), "several stacks"),
        (make_two_stack_writer(FRAMES[0, :9]), "frame 12 .* not stored like the first"),
    ],
)
def test_invalid_or_ambiguous_movie_error_names_the_file(write_movie, message, tmp_path):
    write_movie(tmp_path / "movie.tif")
    with pytest.raises(InputError, match=rf"movie\.tif.*{message}"):
        open_movie(str(tmp_path / "movie.tif"))


@pytest.mark.parametrize(
    "options",
    [{}, {"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}, {"ome": True, "compression": "zlib"}],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_channel_and_slice_are_selected_from_hyperstack(options, tmp_path):
    stack = FRAMES.reshape(3, 2, 2, 18, 26)
    tifffile.imwrite(path := tmp_path / "movie.tif", stack, metadata={"axes": "TZCYX"}, **options)
    for z, channel in np.ndindex(2, 2):
        np.testing.assert_array_equal(read_all_frames(path, 2, slice=z, channel=channel), stack[:, z, channel])
    with pytest.raises(InputError, match="2 channels, so pass --channel 0 to 1"):
        read_all_frames(path, slice=0)
    with pytest.raises(InputError, match="2 does not identify one channel"):
        read_all_frames(path, slice=0, channel=2)
    with pytest.raises(InputError, match="omit --position"):
        read_all_frames(path, slice=0, channel=0, position=1)


def test_ome_position_and_channel_are_selected_by_name(tmp_path):
    stack = FRAMES.reshape(2, 2, 3, 18, 26)
    with tifffile.TiffWriter(path := tmp_path / "movie.ome.tif") as writer:
        for name, position in zip(("left", "right"), stack, strict=True):
            metadata = {"axes": "CTYX", "Name": name, "Channel": {"Name": ["1", "Cy5"]}}
            writer.write(position, photometric="minisblack", metadata=metadata)
    np.testing.assert_array_equal(read_all_frames(path, position="right", channel="cy5"), stack[1, 1])
    np.testing.assert_array_equal(read_all_frames(path, position=0, channel=1), stack[0, 0])


def make_imagej_options(pixels_per_unit, unit):
    return {"imagej": True, "resolution": pixels_per_unit, "metadata": {"unit": unit, "axes": "TYX"}}


@pytest.mark.parametrize(
    ("options", "expected_nm"),
    [
        (make_imagej_options((1 / 0.108, 1 / 0.108), "micron"), 108),
        (make_imagej_options((1 / 97, 1 / 97), "nm"), 97),
        ({"ome": True, "metadata": {"axes": "TYX", "PhysicalSizeX": 0.16, "PhysicalSizeY": 0.16}}, 160),
        ({"resolution": (1e5, 1e5), "resolutionunit": "centimeter"}, 100),
        ({}, None),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"ome": True, "metadata": {"axes": "TYX", "PhysicalSizeX": 0.0}}, None),
        *((make_imagej_options((1, 1), unit), None) for unit in ("um", "nm", "cm", "pixel")),
        (make_imagej_options((1 / 6.5, 1 / 6.5), "um"), None),
        (make_imagej_options((10, 5), "um"), None),
    ],
)
def test_pixel_size_is_read_only_from_plausible_calibration(options, expected_nm, tmp_path):
    tifffile.imwrite(tmp_path / "movie.tif", FRAMES, **options)
    with open_movie(tmp_path / "movie.tif") as movie:
        assert movie.pixel_size_nm == expected_nm


def test_unknown_suffix_error_lists_supported_suffixes(tmp_path):
    (tmp_path / "movie.avi").touch()
    with pytest.raises(InputError, match=r"\.tif, \.tiff"):
        open_movie(tmp_path / "movie.avi")


@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "f4", "f8"])
def test_pixel_values_are_preserved_for_each_dtype(dtype, tmp_path):
    tifffile.imwrite(tmp_path / "movie.tif", (FRAMES % 200).astype(dtype))
    np.testing.assert_array_equal(read_all_frames(tmp_path / "movie.tif"), FRAMES % 200)


def test_nan_error_names_the_frame(tmp_path):
    frames = FRAMES.astype(np.float32)
    frames[7, 2, 3] = np.nan
    tifffile.imwrite(tmp_path / "movie.tif", frames)
    with pytest.raises(InputError, match="frame 7 has a NaN"):
        read_all_frames(tmp_path / "movie.tif")


def test_buffer_is_reused_only_when_unreferenced(tmp_path):
    tifffile.imwrite(tmp_path / "movie.tif", FRAMES)
    with open_movie(tmp_path / "movie.tif") as movie:
        views = [chunk.pixels[1, 2:] for chunk in movie.iter_chunks(2)]
        np.testing.assert_array_equal(views, FRAMES[1::2, 2:])
        assert len({chunk.pixels.ctypes.data for chunk in movie.iter_chunks(1)}) <= 3


@pytest.mark.parametrize("mapped", [False, True])
def test_file_truncated_after_opening_raises_input_error(mapped, tmp_path):
    tifffile.imwrite(path := tmp_path / "movie.tif", FRAMES)
    with open_movie(path) as movie, pytest.raises(InputError, match=r"movie\.tif"):
        path.write_bytes(b"short")
        movie.read(3, 9, mapped=mapped)


def test_chunked_tiff_read_has_bounded_memory(tmp_path):
    tifffile.imwrite(tmp_path / "movie.tif", shape=(200, 256, 256), dtype=np.uint16)
    open_movie(tmp_path / "movie.tif").close()
    tracemalloc.start()
    with open_movie(tmp_path / "movie.tif") as movie:
        assert sum(map(len, movie.iter_chunks(2))) == 200
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 20 * 256 * 256 * 2


@pytest.mark.parametrize("frames", [FRAMES, FRAMES[3]])
def test_array_is_not_copied(frames):
    with open_movie(frames) as movie:
        assert (len(movie), movie.shape) == (frames.size // (18 * 26), (18, 26))
        assert all(np.shares_memory(chunk.pixels, frames) for chunk in movie.iter_chunks(5))


def test_list_of_frames_is_a_movie():
    np.testing.assert_array_equal(read_all_frames(list(FRAMES)), FRAMES)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (np.zeros((20, 20, 3)), "RGB"),
        (np.zeros((5, 20, 20, 3)), "RGB"),
        (np.zeros((5, 2, 20, 20)), "2 axes"),
        (np.zeros(20), r"\(frames, height, width\)"),
        (np.zeros((5, 20, 20), bool), "integers or floats"),
        ([FRAMES[0], FRAMES[1, :9]], "differ in shape"),
    ],
)
def test_array_of_invalid_shape_or_dtype_is_rejected(frames, message):
    with pytest.raises(InputError, match=message):
        open_movie(frames)


def test_array_does_not_import_tifffile():
    code = "import sys, streamloc.io.movies as m; m.open_movie([[1.0] * 9] * 9); print('tifffile' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_open_movie_as_source_is_not_closed(tmp_path):
    frames = np.arange(5 * 8 * 6, dtype=np.uint16).reshape(5, 8, 6)
    tifffile.imwrite(tmp_path / "movie.tif", frames, compression="zlib", photometric="minisblack")
    with open_movie(tmp_path / "movie.tif") as movie:
        movie.read(0, 1)
        with open_movie(movie) as reopened:
            np.testing.assert_array_equal(reopened.read(0, 5).pixels, frames)
        chunks = movie.iter_chunks(2, frames=range(1, 4))
        assert [(chunk.first_frame, len(chunk)) for chunk in chunks] == [(1, 2), (3, 1)]
