"""`localize` and `export` in every format, in this process."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy.special import erf

import streamloc
from streamloc.render.colours import compute_white_level, quantize_image
from streamloc.render.image import choose_image_grid, render_image
from streamloc.simulation import SCMOS, simulate

GAIN_FLAGS = "--offset 100 --electrons-per-adu 0.5"
CAMERA_FLAGS = f"--pixel-size 100 {GAIN_FLAGS}"
TABLES = ("a.csv", "a.smap.csv", "a.hdf5", "a.parquet")
ALL_OUTPUT_FLAGS = " ".join(f"-o {name}" for name in (*TABLES, "a.tif", "a.png"))
FRAMES = simulate(20, shape=(48, 64), density_per_um2=0.3)[0]


@pytest.mark.parametrize(("top", "left"), [(0, 0), (5, 9)])
def test_spot_position_is_consistent_across_crops_and_export_formats(top, left, run_cli):
    x, y = 2234.0, 1571.0
    x_profile, y_profile = (np.diff(erf((np.arange(41) * 100 - centre) / 130 / 2**0.5)) / 2 for centre in (x, y))
    np.save("spot.npy", (140 + 20000 * np.outer(y_profile, x_profile))[top:36, left:].round().astype(np.uint16))
    run_cli(f"localize spot.npy {ALL_OUTPUT_FLAGS} {CAMERA_FLAGS} --image-pixel 5")
    expected = pytest.approx([x - 100 * left, y - 100 * top], abs=1)
    for table in map(streamloc.read_table, TABLES):
        assert [*table["x_nm"], *table["y_nm"]] == expected
        assert list(table["frame"]) == [0]
    image = tifffile.imread("a.tif")
    assert (image.shape, image.sum()) == ((20 * (36 - top), 20 * (40 - left)), pytest.approx(1, abs=0.03))
    rows, columns = np.indices(image.shape)
    assert [5 * np.average(axis + 0.5, weights=image) for axis in (columns, rows)] == expected
    with Image.open("a.png") as png:
        assert np.asarray(png).argmax() == image.argmax()
        assert json.loads(png.text["Description"])["image_pixel_nm"] == 5


def test_export_writes_the_table_without_modifying_the_run(run_cli, server, tmp_path):
    run_directory = server.analyzer.get_run(server.record_run(FRAMES, name="=cell µ")).directory
    original_bytes = {file: file.read_bytes() for file in run_directory.glob("*.arrows")}
    expected = streamloc.localize(FRAMES, SCMOS)
    assert f"Wrote {len(expected)} localizations" in run_cli(f"export {ALL_OUTPUT_FLAGS} --no-drift", run_directory)
    assert streamloc.read_table("a.parquet") == expected
    sidecar = json.loads((tmp_path / "a.csv.json").read_bytes())
    assert (sidecar["source"]["run"]["name"], sidecar["frames"], sidecar["settings"]["method"]) == (
        "=cell µ",
        20,
        "mle",
    )
    assert "a.csv exists: pass --overwrite" in run_cli("export -o new.csv -o a.csv", run_directory, status=1)
    assert not (tmp_path / "new.csv").exists()
    assert "Drift: " in run_cli("export -o a.csv --overwrite", run_directory)
    assert "no beads that stay on" in run_cli("export -o a.csv --overwrite --drift-source fiducials", run_directory)
    assert original_bytes == {file: file.read_bytes() for file in original_bytes}


def test_batch_writes_a_table_per_movie_and_continues_after_an_error(run_cli, tmp_path):
    corrupted = FRAMES.astype(np.float32)
    corrupted[9, 0, 0] = np.nan
    for name, frames in {"a": FRAMES[:10], "b": corrupted, "c": FRAMES}.items():
        np.save(f"{name}.npy", frames)
    assert "put {movie} in --output" in run_cli(f"localize a.npy c.npy -o one.csv {CAMERA_FLAGS}", status=1)
    output = run_cli(f"localize *.npy a.npy -o {{movie}}_locs.parquet {CAMERA_FLAGS}", status=1)
    assert "frame 9 has a NaN" in output and "1 of 3 movies failed: b.npy" in output
    assert [streamloc.read_table(f"{name}_locs.parquet")["frame"].max() for name in "ac"] == [9, 19]
    (tmp_path / "out").mkdir()
    run_cli(f"localize a.npy c.npy -o out {CAMERA_FLAGS}")
    written = {file.name for file in tmp_path.rglob("*.*") if file.suffix not in (".npy", ".json")}
    assert written == {"a_locs.parquet", "c_locs.parquet", "a.csv", "c.csv", "localize_summary.csv"}


def test_recorded_pixel_size_is_used_and_multichannel_movie_requires_channel(run_cli):
    stack = np.stack([FRAMES[::-1], FRAMES], axis=1)
    tifffile.imwrite("two.tif", stack, imagej=True, resolution=(10, 10), metadata={"axes": "TCYX", "unit": "um"})
    assert "pass --channel 0 to 1" in run_cli(f"localize two.tif -o a.parquet {GAIN_FLAGS}", status=1)
    assert "px of 100 nm" in run_cli(f"localize two.tif -o a.parquet --channel 1 --no-drift {GAIN_FLAGS}")
    assert streamloc.read_table("a.parquet") == streamloc.localize("two.tif", SCMOS, channel=1)
    assert streamloc.read_table("a.parquet") == streamloc.localize(FRAMES, SCMOS)
    output = run_cli(f"localize two.tif -o b.csv --channel 1 --pixel-size 108 {GAIN_FLAGS}")
    assert "Warning: two.tif records a pixel size of 100 nm: using --pixel-size 108" in output


def test_oversized_image_is_rejected_before_any_output_is_written(run_cli, tmp_path):
    np.save("wide.npy", np.zeros((1, 2048, 2048), np.uint8))
    assert "choose 8.9 to" in run_cli(f"localize wide.npy -o a.csv -o a.png --image-pixel 1 {CAMERA_FLAGS}", status=1)
    assert [file.name for file in tmp_path.iterdir()] == ["wide.npy"]
    assert choose_image_grid(204_800, 102_400) == (25, (4096, 8192))


def test_imported_table_with_invalid_precisions_renders(tmp_path):
    rows = "".join(f"1,500,500,{precision}\n" for precision in ("1e6", "Infinity", "NaN", "-1", "0"))
    (tmp_path / "a.csv").write_text(f"frame,x [nm],y [nm],uncertainty [nm]\n{rows}")
    image = render_image([streamloc.read_table(tmp_path / "a.csv")], *choose_image_grid(1000, 1000))
    assert image.sum() == pytest.approx(5, rel=0.03)
    assert [quantize_image(each, compute_white_level(each, 0.997)).max() for each in (image, 0 * image)] == [255, 0]
