"""Batches, and the flags that select a part of a movie."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile

import streamloc
from streamloc import Localizations
from streamloc.core.maps import PixelMaps
from streamloc.io.movies.stage import read_stage_positions
from streamloc.simulation import SCMOS

CAMERA_FLAGS = "--pixel-size 100 --offset 100 --electrons-per-adu 0.5"


def test_batch_continues_after_an_unreadable_movie_and_skips_what_is_done(run_cli, blinking_movie):
    np.save("=a.npy", blinking_movie[:10])
    Path("b.npy").write_text("not a movie")
    np.save("c.npy", blinking_movie)
    command = f"localize *.npy -o new/tables/ -o new/{{movie}}.png {CAMERA_FLAGS}"
    assert "1 of 3 movies failed: b.npy" in run_cli(command, status=1)
    summary = pd.read_csv("new/tables/localize_summary.csv")
    assert (list(summary["input"]), list(summary["status"])) == (
        ["'=a.npy", "b.npy", "c.npy"],
        ["done", "failed", "done"],
    )
    assert summary["rows"][2] == len(streamloc.read_table("new/tables/c.csv")) and "b.npy" in summary["error"][1]

    np.save("b.npy", blinking_movie[:5])
    Path("new/c.png").unlink()
    output = run_cli(command)
    assert "Skipping =a.npy" in output and output.count("Wrote") == 2 and Path("new/c.png").exists()
    assert list(pd.read_csv("new/tables/localize_summary.csv")["frames"]) == [10, 5, 40]
    assert "Wrote" not in run_cli(command)

    original = Path("new/tables/c.csv").read_bytes()
    assert "c.csv exists: pass --overwrite" in run_cli(f"{command} --threshold 9", status=1)
    assert Path("new/tables/c.csv").read_bytes() == original
    assert run_cli("export new/tables/*.csv -o converted/{table}.hdf5").count("Wrote") == 3


def test_batch_replaces_neither_an_edited_output_nor_a_foreign_summary(run_cli, blinking_movie):
    np.save("a.npy", blinking_movie[:5])
    command = f"localize a.npy -o {{movie}}.csv -o {{movie}}.png {CAMERA_FLAGS}"
    Path("notes.csv").write_text("notes")
    assert "notes.csv exists" in run_cli(f"{command} --summary notes.csv", status=1)
    run_cli(command)
    Path("a.csv").write_text("edited")
    Path("a.png").unlink()
    assert "a.csv exists" in run_cli(command, status=1)
    assert (Path("a.csv").read_text(), Path("notes.csv").read_text()) == ("edited", "notes")


def test_position_all_writes_each_position(run_cli, blinking_movie):
    with tifffile.TiffWriter("grid.ome.tif", ome=True) as writer:
        for name, frames in {"1": blinking_movie[:6], "../0": blinking_movie[6:9]}.items():
            writer.write(frames, photometric="minisblack", metadata={"axes": "TYX", "Name": name})
    np.save("single.npy", blinking_movie[:4])
    run_cli(f"localize grid.ome.tif single.npy --position all -o out/{{movie}}.parquet {CAMERA_FLAGS}")
    frame_counts = {path.stem: streamloc.read_table(path)["frame"].max() + 1 for path in Path("out").glob("*.parquet")}
    assert frame_counts == {"grid_1": 6, "grid_.._0": 3, "single": 4}


@pytest.mark.parametrize(
    "line",
    [
        "localize a.tif -o a.csv --position 0 --position 1",
        "export a -o b.csv --drift --no-drift",
        "calibrate psf a --z-step 1 --z-step 2",
    ],
)
def test_repeated_flag_is_a_usage_error(line, run_cli):
    assert "is given 2 times" in run_cli(line, status=2)


def test_camera_values_are_read_from_the_settings_file(run_cli, blinking_movie):
    np.save("a.npy", blinking_movie[:4])
    Path("lab.toml").write_text("pixel-size = 108\noffset = 90\nelectrons_per_adu = 0.5\nthreshold = 6")
    run_cli("localize a.npy -o a.csv --settings lab.toml --offset 100")
    record = json.loads(Path("a.csv.json").read_bytes())
    assert (record["camera"]["pixel_size_nm"], record["camera"]["offset"], record["settings"]["threshold"]) == (
        108,
        100,
        6,
    )
    Path("lab.toml").write_text("em-gain = 0")
    assert "em_gain in lab.toml" in run_cli("localize a.npy -o b.csv --settings lab.toml", status=1)


def test_frames_and_roi_keep_the_frame_numbers_and_coordinates(run_cli, blinking_movie):
    tifffile.imwrite("a.tif", blinking_movie)
    run_cli(f"localize a.tif -o a.parquet -o roi.tif --frames 10:30 --roi 20 8 40 32 --no-drift {CAMERA_FLAGS}")
    table, cropped = streamloc.read_table("a.parquet"), streamloc.localize(blinking_movie[10:30, 8:40, 20:60], SCMOS)
    offsets = {"frame": 10, "x_nm": 2000, "y_nm": 800}
    assert table == Localizations(cropped.columns | {name: cropped[name] + offset for name, offset in offsets.items()})
    assert table == streamloc.localize("a.tif", SCMOS, frame_range=(10, 30), roi=(20, 8, 40, 32))
    image = tifffile.imread("roi.tif")
    assert (image.shape, image.sum()) == ((320, 400), pytest.approx(len(table), rel=0.05))
    for flags, message in {
        "--frames 40:": "include none",
        "--frames 5": "START:STOP",
        "--roi 30 0 40 9": "not inside",
    }.items():
        assert message in run_cli(f"localize a.tif -o b.csv {flags} {CAMERA_FLAGS}", status=1)


def test_roi_crops_the_camera_maps(blinking_movie):
    planes = np.stack([np.random.default_rng(0).integers(40, size=(48, 64)), np.zeros((48, 64)), np.ones((48, 64))])
    movie = (blinking_movie[:8] + planes[0]).astype(np.uint16)
    camera, cropped_camera = (
        SCMOS.model_copy(update={"maps": PixelMaps.from_planes(each, name="a")})
        for each in (planes, planes[:, 8:, 20:])
    )
    expected = streamloc.localize(movie[:, 8:, 20:], cropped_camera)
    assert streamloc.localize(movie, camera, roi=(20, 8, 44, 40)) == expected.translate(2000, 800)


@pytest.mark.parametrize("direction", [1, -1])
def test_join_slices_recovers_a_tilted_plane_for_either_stage_direction(direction):
    rng, tables = np.random.default_rng(0), []
    for focus_nm in (0, 400, 800):
        x, y = rng.uniform(0, 5000, (2, 5000))
        z = 0.3 * x - 300 - focus_nm + rng.normal(0, 20, 5000)
        tables.append(Localizations({"frame": np.arange(5000) // 50, "x_nm": x, "y_nm": y, "z_nm": z})[abs(z) < 400])
    volume = streamloc.join_slices(tables, 7000 + direction * np.array([0, 500, 1000]), focal_shift=0.8)
    assert abs(volume["z_nm"] - (0.3 * volume["x_nm"] - 300)).mean() < 20
    np.testing.assert_array_equal(volume["slice"], volume["frame"] // 100)


def test_slices_are_joined_at_their_recorded_positions(run_cli, astigmatic_dataset):
    psf, frames = astigmatic_dataset
    planes = {"PositionZ": [12.0, 12.5] * 20, "PositionZUnit": ["µm"] * 40}
    tifffile.imwrite("a.ome.tif", frames.reshape(20, 2, 48, 64), metadata={"axes": "TZYX", "Plane": planes})
    output = run_cli(f"localize a.ome.tif -o a.parquet -o a.stack.tif --join-slices {CAMERA_FLAGS} --psf", psf)
    assert "slice 1: " in output
    volume, upper = streamloc.read_table("a.parquet"), streamloc.localize(frames[1::2], SCMOS, psf=psf)
    np.testing.assert_allclose(volume["z_nm"][volume["slice"] == 1], upper["z_nm"] + 500, atol=0.01)
    tifffile.imwrite("b.tif", frames.reshape(20, 2, 48, 64), imagej=True, metadata={"axes": "TZYX"})
    assert "pass --z-step" in run_cli(f"localize b.tif -o b.csv --join-slices {CAMERA_FLAGS} --psf", psf, status=1)
    tifffile.imwrite("c.tif", frames[:2], imagej=True, metadata={"axes": "ZYX", "spacing": 0.3, "unit": "um"})
    assert read_stage_positions(Path("c.tif"), 2) == [0, 300]
