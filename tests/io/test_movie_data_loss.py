"""A movie that loses data during its analysis gives an `InputError`, never a crash or a wrong table."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import streamloc
from streamloc.cli import main
from streamloc.execution import pipeline
from streamloc.io.movies import column_major, mapping, open_movie
from streamloc.simulation import SCMOS

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux memory-maps movies")


@linux_only
@pytest.mark.parametrize("lost_bytes", [2, 200_000])
def test_truncation_of_mapped_frames_fails_one_movie_of_a_batch(
    lost_bytes, blinking_movie, tmp_path, monkeypatch, capsys
):
    def truncate_and_localize(*arguments):
        os.truncate(paths[0], paths[1].stat().st_size - lost_bytes)
        return localize_chunk(*arguments)

    paths, localize_chunk = [tmp_path / "a.npy", tmp_path / "b.npy"], pipeline.localize_chunk
    for path in paths:
        np.save(path, blinking_movie)
    monkeypatch.setattr(pipeline, "localize_chunk", truncate_and_localize)
    camera_arguments = ["--pixel-size", "100", "--offset", "100", "--electrons-per-adu", "0.5"]
    with pytest.raises(SystemExit, match="1"):
        main(["localize", *map(str, paths), "-o", str(tmp_path), *camera_arguments])
    assert "a.npy: it became shorter or unreadable" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        *("a.npy", "b.csv", "b.csv.json", "b.npy"),
        *("localize_summary.csv", "localize_summary.csv.json"),
    ]


@linux_only
def test_fault_is_reported_even_if_the_file_is_whole_again(blinking_movie, tmp_path):
    """As when a network drive reconnects."""
    np.save(path := tmp_path / "a.npy", blinking_movie)
    with open_movie(path) as movie, pytest.raises(streamloc.InputError, match="drive"), movie.guard_mappings():
        pixels = movie.read(0, len(movie), mapped=True).pixels
        os.truncate(path, 0)
        assert not pixels.any()
        np.save(path, blinking_movie)
    assert streamloc.localize(path, SCMOS) == streamloc.localize(blinking_movie, SCMOS)


@linux_only
def test_bus_error_in_another_mapping_still_ends_the_process(blinking_movie, tmp_path):
    np.save(tmp_path / "a.npy", blinking_movie)
    code = (
        "import os, resource, numpy, streamloc; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "chunk = streamloc.open_movie('a.npy').read(0, 9, mapped=True);"
        "other = numpy.load('a.npy', mmap_mode='r'); os.truncate('a.npy', 0); other.sum()"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, timeout=120).returncode == -signal.SIGBUS


@linux_only
def test_mapping_stays_registered_until_it_is_unmapped(blinking_movie, tmp_path):
    np.save(path := tmp_path / "a.npy", blinking_movie)
    with open_movie(path) as movie:
        pixels = movie.read(0, 9, mapped=True).pixels[3:]
        (addresses,) = (addresses for addresses in mapping._mappings if pixels.ctypes.data in addresses)
        del pixels
        assert addresses not in mapping._mappings
        assert str(path) not in Path("/proc/self/maps").read_text()


def test_fortran_order_movie_is_read_in_passes_and_reports_truncation(blinking_movie, tmp_path, monkeypatch):
    monkeypatch.setattr(column_major, "MAX_CACHE_PIXELS", 10 * blinking_movie[0].size)
    monkeypatch.setattr(column_major, "BLOCK_PIXELS", 1000)
    np.save(path := tmp_path / "a.npy", np.asfortranarray(blinking_movie))
    with open_movie(path) as movie:
        assert np.array_equal(np.concatenate([chunk.pixels for chunk in movie.iter_chunks(3)]), blinking_movie)
        os.truncate(path, 5000)
        with pytest.raises(streamloc.InputError, match="became shorter"):
            movie.read(0, 3)
    with pytest.raises(streamloc.InputError, match="truncated"):
        open_movie(path)
