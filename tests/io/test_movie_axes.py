"""Channels and slices stay separate when a TIFF's metadata is lost, inconsistent, or labels time as z."""

import warnings
from contextlib import ExitStack

import numpy as np
import pytest
import tifffile
from test_movies import FRAMES, read_all_frames

from streamloc import InputError
from streamloc.calibration.psf.sources import open_stacks
from streamloc.io.movies import IncompleteMovieWarning, MovieChoice

pytestmark = pytest.mark.filterwarnings("error")


def simulate_channel(seed, frame_count=60):
    """Return frames whose bright pixels each last 3 frames. All seeds give the same statistics."""
    rng = np.random.default_rng(seed)
    onsets = rng.random((frame_count + 2, 18, 26)) < 0.01
    return rng.poisson(100 + 300 * (onsets[2:] | onsets[1:-1] | onsets[:-2])).astype(np.uint16)


def write_channels(path, channel_count, **options):
    stack = np.stack([simulate_channel(seed) for seed in range(channel_count)], axis=1)
    tifffile.imwrite(path, stack, ome=True, photometric="minisblack", metadata={"axes": "TCYX"}, **options)
    return stack


@pytest.mark.parametrize("options", [{}, {"compression": "zlib"}, {"bigtiff": True}], ids=str)
@pytest.mark.parametrize("channel_count", [2, 3])
def test_channels_of_a_truncated_ome_tiff_are_not_interleaved(channel_count, options, tmp_path):
    stack = write_channels(path := tmp_path / "movie.tif", channel_count, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=f"metadata is lost.*{channel_count} channels.*--channel all"):
        read_all_frames(path)
    with warnings.catch_warnings(action="ignore", category=IncompleteMovieWarning):
        channel, pages = read_all_frames(path, channel=1), read_all_frames(path, channel="all")
    assert len(channel) >= 28
    np.testing.assert_array_equal(channel, stack[: len(channel), 1])
    np.testing.assert_array_equal(pages[1::channel_count], channel)


def test_truncated_ome_tiff_of_one_channel_is_read_with_a_warning(tmp_path):
    stack = write_channels(path := tmp_path / "movie.ome.tif", 1)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.warns(IncompleteMovieWarning, match="metadata is lost"):
        frames = read_all_frames(path)
    np.testing.assert_array_equal(frames, stack[: len(frames), 0])


def test_axes_are_read_from_the_remainder_of_truncated_xml(tmp_path):
    stack = FRAMES.reshape(2, 6, 18, 26)
    tifffile.imwrite(path := tmp_path / "movie.ome.tif", stack, metadata={"axes": "CTYX"})
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="2 channels"):
        read_all_frames(path)
    with pytest.warns(IncompleteMovieWarning):
        np.testing.assert_array_equal(read_all_frames(path, channel=1), stack[1])


def test_channel_that_only_the_tiff_data_declares_can_be_selected(tmp_path):
    planes = "".join(f'<TiffData FirstC="{i % 2}" FirstT="{i // 2}" IFD="{i}" PlaneCount="1"/>' for i in range(12))
    xml = (
        '<?xml version="1.0"?><OME xmlns="urn:ome"><Image ID="Image:0"><Pixels DimensionOrder="XYCZT" Type="uint16" '
        f'SizeX="26" SizeY="18" SizeC="1" SizeZ="1" SizeT="6"><Channel ID="Channel:0"/>{planes}</Pixels></Image></OME>'
    )
    tifffile.imwrite(path := tmp_path / "movie.tif", FRAMES, description=xml, metadata=None)
    with pytest.raises(InputError, match="2 channels"):
        read_all_frames(path)
    np.testing.assert_array_equal(read_all_frames(path, channel=1), FRAMES[1::2])


@pytest.mark.parametrize(
    ("options", "metadata"),
    [
        ({"imagej": True}, {"spacing": 0.05, "unit": "um"}),
        ({"ome": True}, {"PhysicalSizeZ": 0.05}),
        ({"ome": True}, {"Plane": {"PositionZ": list(range(12))}}),
    ],
)
def test_z_stack_is_read_as_frames_only_on_request_or_as_beads(options, metadata, tmp_path):
    tifffile.imwrite(path := tmp_path / "stack.tif", FRAMES, metadata={"axes": "ZYX", **metadata}, **options)
    with pytest.raises(InputError, match=r"12 slices.*--slice all"):
        read_all_frames(path)
    np.testing.assert_array_equal(read_all_frames(path, slice="all"), FRAMES)
    with ExitStack() as exit_stack:
        [(_, stack)] = open_stacks(path, MovieChoice(), exit_stack)
        np.testing.assert_array_equal(stack.read(0, 12).pixels, FRAMES)
