import itertools
import json
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import streamloc
from streamloc.core.localizations import COLUMNS, ELLIPSE_COLUMNS
from streamloc.export.exporter import export_run
from streamloc.export.options import ExportOptions
from streamloc.io.runs.batch import FRAME_COLUMNS, Batch, build_frame_table
from streamloc.io.runs.extras import read_extra, read_widefield, write_extra, write_widefield
from streamloc.io.runs.info import RunInfo, write_info
from streamloc.io.runs.laser_log import append_events
from streamloc.io.runs.writer import RunWriter, create_run, find_run

CAMERA = streamloc.Camera(pixel_size_nm=100, offset=100, electrons_per_adu=0.5)


def make_run_info(**changes):
    fields = {"id": "0123456789abcdef", "name": "cell", "width": 8, "height": 6, "settings": {"method": "mle"}}
    return RunInfo(**fields | changes, started=datetime(2027, 1, 2, 3, 4, 5, tzinfo=UTC), camera=CAMERA)


def make_batch(frame, row_count=5):
    values = np.random.default_rng(frame).uniform(1, 1000, (len(COLUMNS), row_count))
    table = streamloc.Localizations({**dict(zip(COLUMNS, values, strict=True)), "frame": np.full(row_count, frame)})
    return Batch(build_frame_table(1, **{**dict.fromkeys(FRAME_COLUMNS, 1), "frame": frame}), table)


def write_batches(run_directory, batches):
    writer = RunWriter(run_directory)
    for stored_batch in batches:
        writer.append(stored_batch)
    writer.close()


def count_verified_batches(run_directory):
    """Return the number of readable batches, after asserting that they are an unchanged prefix of those written."""
    batches = list(streamloc.open_run(run_directory).batches())
    for frame, stored_batch in enumerate(batches):
        assert stored_batch.localizations == make_batch(frame).localizations
        assert all(
            np.array_equal(stored_batch.frames[name], column) for name, column in make_batch(frame).frames.items()
        )
    return len(batches)


@pytest.fixture
def run_directory(tmp_path):
    run_directory = create_run(tmp_path / "données", make_run_info())
    write_batches(run_directory, map(make_batch, range(3)))
    return run_directory


def test_run_round_trips_rows_settings_and_provenance(tmp_path):
    batches = [make_batch(0, row_count=0), make_batch(1), make_batch(5, row_count=1000)]
    write_batches(create_run(tmp_path, make_run_info()), batches)
    run = streamloc.open_run(find_run(tmp_path, make_run_info().id))
    assert run.info == make_run_info()
    assert run.localizations() == Batch.concatenate(batches).localizations
    assert run.frames()["frame"].tolist() == [0, 1, 5]


def test_run_without_frames_has_empty_tables(tmp_path):
    write_batches(run_directory := create_run(tmp_path, make_run_info()), [])
    assert streamloc.open_run(run_directory).localizations() == streamloc.Localizations.empty()
    assert list(streamloc.open_run(run_directory).frames()) == list(FRAME_COLUMNS)


def test_each_batch_is_readable_as_soon_as_it_is_appended(tmp_path):
    writer = RunWriter(run_directory := create_run(tmp_path, make_run_info()))
    for frame in range(3):
        writer.append(make_batch(frame))
        assert count_verified_batches(run_directory) == frame + 1
    writer.close()


def test_streams_are_readable_by_pyarrow(run_directory):
    with (run_directory / "localizations-000.arrows").open("rb") as file:
        table = pa.ipc.open_stream(file).read_all()
    assert table.equals(streamloc.open_run(run_directory).localizations().to_arrow())


@pytest.mark.parametrize("name", ["localizations-000.arrows", "frames-000.arrows"])
@pytest.mark.parametrize("tail", [b"", b"\0"], ids=["truncated", "zeroed"])
def test_truncated_stream_yields_complete_batches(run_directory, name, tail):
    data = (run_directory / name).read_bytes()
    counts = []
    for size in [*range(0, len(data), 13), len(data)]:
        (run_directory / name).write_bytes(data[:size] + tail * (len(data) - size))
        counts.append(count_verified_batches(run_directory))
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2, 3}


@pytest.mark.parametrize("name", ["localizations-000.arrows", "frames-000.arrows"])
def test_corrupt_byte_never_yields_wrong_rows(run_directory, name):
    data = (run_directory / name).read_bytes()
    rng = np.random.default_rng(0)
    counts = set()
    for _ in range(200):
        corrupted = bytearray(data)
        corrupted[rng.integers(len(data))] ^= rng.integers(1, 256)
        (run_directory / name).write_bytes(corrupted)
        counts.add(count_verified_batches(run_directory))
    assert counts == {0, 1, 2, 3}


def test_resumed_run_does_not_duplicate_partially_written_batch(run_directory):
    frames = run_directory / "frames-000.arrows"
    frames.write_bytes(frames.read_bytes()[:-100])
    assert count_verified_batches(run_directory) == 2
    write_batches(run_directory, map(make_batch, range(2, 5)))
    assert count_verified_batches(run_directory) == 5


def test_missing_frames_in_closed_run_warn(run_directory):
    write_info(run_directory, make_run_info(state="finished", frames_analyzed=3))
    (run_directory / "frames-000.arrows").unlink()
    with pytest.warns(UserWarning, match="only 0 of its 3 frames"):
        streamloc.open_run(run_directory).localizations()


@pytest.mark.parametrize("name", ["../../etc", "C:\\x", "NUL", "a/b\0c\n", "", ". ", "細胞" * 100, "𠀀" * 200, "*?"])
def test_run_name_is_sanitized_to_directory_inside_root(tmp_path, name):
    run_directory = create_run(tmp_path, make_run_info(name=name))
    assert list(tmp_path.iterdir()) == [run_directory] == [find_run(tmp_path, make_run_info().id)]
    assert run_directory.name.replace("-", "").replace("_", "").isalnum()
    assert streamloc.open_run(run_directory).info.name == name


def test_run_name_does_not_match_as_run_id(tmp_path):
    create_run(tmp_path, make_run_info(name="x_aaaaaaaa", id="b-aaaaaaaa"))
    assert find_run(tmp_path, "aaaaaaaa") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"format": 3}), "update streamloc"),
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"format": 1}', "damaged"),
    ],
)
def test_invalid_run_json_is_rejected(run_directory, text, message):
    (run_directory / "run.json").write_text(text)
    with pytest.raises(streamloc.InputError, match=message):
        streamloc.open_run(run_directory)


def test_directory_without_run_json_is_rejected(tmp_path):
    with pytest.raises(streamloc.InputError, match="is not a run"):
        streamloc.open_run(tmp_path)


@pytest.mark.filterwarnings("ignore:Picasso will not show")
def test_round_spots_get_equal_widths_when_concatenated_with_elliptical(tmp_path):
    round_batch, widths = (
        make_batch(1),
        {"sigma1_nm": np.full(5, 150), "sigma2_nm": np.full(5, 110), "angle_deg": np.full(5, 30)},
    )
    run_directory = create_run(tmp_path, make_run_info())
    write_batches(
        run_directory,
        [
            make_batch(0),
            Batch(round_batch.frames, streamloc.Localizations(round_batch.localizations.columns | widths)),
            make_batch(2),
        ],
    )
    run = streamloc.open_run(run_directory)
    export_run(run, [tmp_path / "table.hdf5"], ExportOptions(drift=False))
    for table in run.localizations(), streamloc.read_table(tmp_path / "table.hdf5"):
        np.testing.assert_allclose(table["sigma2_nm"], np.where(table["frame"] == 1, 110, table["sigma_nm"]), rtol=1e-6)
        assert list(table["angle_deg"]) == [0] * 5 + [30] * 5 + [0] * 5


def test_concatenating_2d_and_3d_rows_is_rejected():
    table_2d = make_batch(0).localizations
    with pytest.raises(streamloc.InputError, match="only some of the rows have z_nm"):
        streamloc.Localizations.concatenate(
            [table_2d, streamloc.Localizations(table_2d.columns | {"z_nm": table_2d["x_nm"]})]
        )


def test_rename_is_retried_while_file_is_locked(run_directory, monkeypatch):
    replace, attempts = Path.replace, itertools.count(1)

    def replace_if_unlocked(path, target):
        if next(attempts) % 3:
            raise PermissionError(13, "The process cannot access the file because it is being used by another process")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_if_unlocked)
    write_info(run_directory, make_run_info(state="finished"))
    write_extra(run_directory, "analysis.json", {"rows": 3})
    assert streamloc.open_run(run_directory).info.state == "finished" and read_extra(
        run_directory, "analysis.json"
    ) == {"rows": 3}


@pytest.mark.filterwarnings("ignore")
def test_corrupt_run_yields_correct_rows_or_input_error(run_directory, corrupt_files):
    append_events(run_directory, [{"kind": "command", "level": 1.5}] * 3)
    write_extra(run_directory, "analysis.json", {"rows": 3})
    write_widefield(run_directory, np.ones((6, 8), np.float32), np.ones((1, 2)))
    for seed in corrupt_files(run_directory.iterdir(), 100):
        with suppress(streamloc.InputError):
            count_verified_batches(run_directory)
            assert all(isinstance(event, dict) for event in streamloc.open_run(run_directory).laser_log()), seed
        assert read_extra(run_directory, "analysis.json") in ({}, {"rows": 3}), seed
        assert (image := read_widefield(run_directory)) is None or image.ndim == 2, seed


def test_missing_segment_neither_hides_nor_precedes_later_ones(tmp_path):
    run_directory = create_run(tmp_path, make_run_info())
    for frame in range(2):
        write_batches(run_directory, [make_batch(frame)])
    (run_directory / "localizations-000.arrows").unlink()
    write_batches(run_directory, [make_batch(2)])
    assert streamloc.open_run(run_directory).frames()["frame"].tolist() == [1, 2]


def test_reader_continues_into_segment_added_by_column_change(tmp_path):
    writer = RunWriter(run_directory := create_run(tmp_path, make_run_info()))
    elliptical = make_batch(1).localizations.with_columns(ELLIPSE_COLUMNS)
    writer.append(make_batch(0))
    batch_iterator = streamloc.open_run(run_directory).batches()
    assert next(batch_iterator).localizations == make_batch(0).localizations
    writer.append(Batch(make_batch(1).frames, elliptical))
    assert next(batch_iterator).localizations == elliptical
    writer.close()
