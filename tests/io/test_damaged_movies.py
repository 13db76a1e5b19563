"""A corrupt or truncated movie yields frames or an `InputError`, with bounded memory use."""

import tracemalloc
import warnings
from contextlib import suppress

import numpy as np
import pytest
import test_movie_formats as formats
import test_movies as tiffs
import tifffile
import vendor_movies as vendors

from streamloc import InputError
from streamloc.io.movies import open_movie

pytestmark = pytest.mark.filterwarnings("ignore")


def make_tiff_writer(variant):
    def write_movie(directory):
        tiffs.TIFF_WRITERS[variant](directory / "a.tif")
        return directory / "a.tif"

    return write_movie


def make_mmstack_writer(indexed):
    def write_movie(directory):
        for part in (0, 1):
            path, times = directory / formats.format_part_name(0, part), range(3 * part, 3 * part + 3)
            axis_indices = [(0, 0, time, 0) for time in times]
            formats.write_mmstack(path, formats.FRAMES[times], axis_indices, indexed, Frames=6, ChNames=["Cy5"])
        return directory

    return write_movie


def write_ndtiff_directory(directory):
    formats.write_ndtiff(directory, channels=["Cy5"], frame_count=6)
    return directory


WRITERS = {variant: make_tiff_writer(variant) for variant in tiffs.TIFF_WRITERS} | {
    "dax": formats.write_dax,
    "raw": formats.write_raw,
    "npy": formats.write_npy,
    "spe": formats.write_spe,
    "ndtiff": write_ndtiff_directory,
    "stamped spe": lambda directory: formats.write_spe(directory, b"t" * 16),
    "mmstack": make_mmstack_writer(True),
    "mmstack without index": make_mmstack_writer(False),
    "dcimg": vendors.write_dcimg,
    "dcimg version 0": lambda directory: vendors.write_dcimg(directory, version=7),
    "sif": vendors.write_sif,
    "czi": vendors.write_czi,
    "lsm": vendors.write_lsm,
    "lif": vendors.write_lif,
    "stk": vendors.write_stk,
    "fits": vendors.write_fits,
    "hdf5": vendors.write_hdf5,
    "nd2": vendors.write_nd2,
    "imagej signed": vendors.write_imagej_signed,
    "image files": lambda directory: vendors.write_image_files(directory, vendors.FRAMES[None, None, :3]),
}


def list_files(directory):
    return [file for file in directory.rglob("*") if file.is_file()]


def read_frames(path):
    with open_movie(path) as movie:
        return np.concatenate([chunk.pixels for chunk in movie.iter_chunks(7, mapped=True)])


@pytest.mark.parametrize("variant", WRITERS)
def test_corrupt_file_raises_only_input_error_with_bounded_memory(variant, tmp_path, corrupt_files):
    read_frames(path := WRITERS[variant](tmp_path))
    tracemalloc.start()
    try:
        for seed in corrupt_files(list_files(tmp_path), 15):
            with suppress(InputError):
                read_frames(path)
            assert tracemalloc.get_traced_memory()[1] < 100e6, seed
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("variant", WRITERS)
def test_truncated_file_yields_correct_prefix_with_warning_or_raises(variant, tmp_path):
    expected, rng = read_frames(path := WRITERS[variant](tmp_path)), np.random.default_rng(0)
    for file in list_files(tmp_path):
        content = file.read_bytes()
        for end in rng.integers(len(content), size=12):
            file.write_bytes(content[:end])
            with suppress(InputError), warnings.catch_warnings(record=True, action="always") as caught:
                frames = read_frames(path)
                np.testing.assert_array_equal(frames, expected[: len(frames)], f"{file.name} at {end}")
                assert caught or len(frames) == len(expected), f"{file.name} at {end}"
        file.write_bytes(content)


def test_ome_metadata_over_plane_limit_is_rejected(tmp_path):
    path = WRITERS["ome"](tmp_path)
    tifffile.tiffcomment(path, tifffile.tiffcomment(path).replace('SizeT="12"', 'SizeT="200000000"'))
    with pytest.raises(InputError, match="declares over"):
        open_movie(path)
