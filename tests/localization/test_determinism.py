"""The table depends only on the frames and the settings."""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, pairwise
from unittest.mock import patch

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

import streamloc
from streamloc.core.frames import FrameChunk
from streamloc.execution.pipeline import Pipeline
from streamloc.localization.localizer import localize_chunk
from streamloc.simulation import CELL, SCMOS, simulate


@pytest.fixture(scope="module")
def movie():
    return simulate(
        300,
        CELL,
        shape=(48, 70),
        molecules=50_000,
        density_per_um2=0.4,
        beads=1,
        hot_pixels=2,
        autofluorescence=30,
        flicker=0.05,
    )[0]


@pytest.fixture(scope="module")
def table(movie):
    table = streamloc.localize(movie, SCMOS, workers=1)
    assert len(table) > 1000
    return table


@settings(max_examples=12, deadline=None, derandomize=True)
@given(sizes=st.lists(st.integers(1, 150), min_size=1, max_size=5), workers=st.integers(1, 4))
def test_table_is_independent_of_chunk_size_and_worker_count(movie, table, sizes, workers):
    futures, start, size_cycle = [], 0, cycle(sizes)
    with ThreadPoolExecutor(workers) as executor:
        pipeline = Pipeline(SCMOS, streamloc.Settings(), executor)
        while start < len(movie):
            chunk = FrameChunk(start, movie[start : start + next(size_cycle)])
            futures += pipeline.submit(chunk)
            start += len(chunk)
    assert streamloc.Localizations.concatenate(future.result().localizations for future in futures) == table


def test_table_is_unchanged_when_caller_reuses_its_buffer(movie, table):
    buffer, tables = np.empty_like(movie[:5]), []
    with ThreadPoolExecutor(2) as executor:
        pipeline = Pipeline(SCMOS, streamloc.Settings(), executor)
        for start in range(0, len(movie), 5):
            buffer[:] = movie[start : start + 5]
            tables += [future.result().localizations for future in pipeline.submit(FrameChunk(start, buffer))]
    assert streamloc.Localizations.concatenate(tables) == table


@pytest.mark.parametrize("frame_count", [1, 5, 6, 15, 16, 17, 40])
def test_each_frame_of_a_short_movie_is_localized_once_for_any_chunk_size(movie, frame_count, monkeypatch):
    expected = streamloc.localize(movie[:frame_count], SCMOS, workers=1)
    monkeypatch.setattr("streamloc.io.movies.movie.CHUNK_PIXELS", 1)
    with patch("streamloc.execution.pipeline.localize_chunk", wraps=localize_chunk) as localizer:
        assert streamloc.localize(movie[:frame_count], SCMOS, workers=2) == expected
    chunks = [call.args[0] for call in localizer.call_args_list]
    assert sorted(chunk.first_frame for chunk in chunks) == list(range(frame_count))
    assert all(np.shares_memory(chunk.pixels, movie) for chunk in chunks)


@pytest.mark.parametrize(("block_frame_count", "has_background"), [(16, True), (12, True), (5, False)])
def test_first_block_has_a_background_and_the_second_epoch_reuses_a_complete_one(
    movie, block_frame_count, has_background
):
    with ThreadPoolExecutor(1) as executor:
        pipeline = Pipeline(SCMOS, streamloc.Settings(), executor, localizer=lambda chunk, scene, settings: scene)
        futures = pipeline.submit(FrameChunk(100, movie[:block_frame_count]))
        futures += pipeline.submit(FrameChunk(116, movie[16:33]))
        first, second, third = (future.result() for future in futures)
    assert first.background.is_known == has_background and (second is first) == (block_frame_count == 16)
    assert third is not second


def test_table_from_file_equals_table_from_array(movie, table, tmp_path):
    tifffile.imwrite(tmp_path / "movie.tif", movie)
    assert streamloc.localize(tmp_path / "movie.tif", SCMOS) == table


@pytest.mark.parametrize("dtype", [">u2", "i4", "f4", "f8"])
def test_table_is_independent_of_pixel_dtype(movie, table, dtype):
    assert streamloc.localize(movie.astype(dtype), SCMOS) == table


def test_later_frames_do_not_change_earlier_rows(movie, table):
    assert streamloc.localize(movie[:77], SCMOS) == table[table["frame"] < 77]


def test_scene_of_huge_frames_applies_one_epoch_after_its_update(movie, monkeypatch):
    monkeypatch.setattr("streamloc.execution.pipeline.HUGE_FRAME_PIXELS", 0)
    frames = np.concatenate([movie] * 6)[:700]
    with ThreadPoolExecutor(2) as executor:
        epochs = Pipeline(SCMOS, streamloc.Settings(), executor).iter_epochs(range(len(frames)), frames.__getitem__)
        scenes = [(epoch.start, scene.result()) for epoch, scene in epochs]
    assert [start for (_, previous), (start, scene) in pairwise(scenes) if scene is not previous] == [256, 640]
