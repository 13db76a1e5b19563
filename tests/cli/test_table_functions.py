"""The Python functions for tables, and `export` of a table."""

import json
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image

import streamloc
from streamloc import InputError, Localizations, analysis
from streamloc.export.drift_files import read_drift_curve, write_drift_curve
from streamloc.simulation import SCMOS

POINTS = {"x_nm": [1005.0, 3005.0], "y_nm": [505.0, 2005.0], "channel": [1, 0]}


@pytest.mark.parametrize("name", ["a.csv", "a.smap.csv", "a.hdf5", "a.parquet"])
def test_write_table_round_trips_a_data_frame(name, tmp_path):
    streamloc.write_table(pd.DataFrame(POINTS | {"frame": [3, 1]}), tmp_path / name)
    table = streamloc.read_table(tmp_path / name)
    for column_name, expected in (POINTS | {"frame": [3, 1]}).items():
        np.testing.assert_allclose(table[column_name], expected, atol=0.01)
    with pytest.raises(InputError, match="exists"):
        streamloc.write_table(POINTS, tmp_path / name)
    with pytest.raises(InputError, match="label are not numeric"):
        streamloc.write_table(POINTS | {"label": ["a", "b"]}, tmp_path / name, overwrite=True)


def test_render_image_returns_the_array_that_it_writes(tmp_path):
    image = streamloc.render_image(POINTS, size_nm=(4000, 3000))
    assert (image.shape, image.sum()) == ((300, 400), pytest.approx(2, rel=0.03))
    assert np.argwhere(image > 0.99 * image.max()).tolist() == [[50, 100], [200, 300]]
    streamloc.render_image(POINTS, tmp_path / "a.tif", size_nm=(4000, 3000))
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "a.tif"), image)
    with pytest.raises(InputError, match="'merged' is not one of image_pixel_nm"):
        streamloc.render_image(POINTS, merged=True)


@pytest.mark.parametrize("palette", ["Grey", "Time"])
def test_png_has_a_scale_bar_of_the_recorded_length(palette, tmp_path):
    images = {}
    for scale_bar in (True, False):
        path = tmp_path / f"{scale_bar}.png"
        streamloc.render_image(POINTS, path, size_nm=(9000, 6000), palette=palette, scale_bar=scale_bar)
        with Image.open(path) as png:
            images[scale_bar] = np.asarray(png.convert("L"))
            assert json.loads(png.text["Description"]).get("scale_bar_nm") == (2000 if scale_bar else None)
    assert (images[True].astype(int) - images[False] == 255).sum(axis=1).max() == 200


@pytest.mark.parametrize("convert", [lambda table: table.columns, Localizations.to_pandas, Localizations.to_arrow])
def test_analysis_functions_take_any_columnar_type(convert, drifting_table):
    table = drifting_table[:4000]
    functions = analysis.correct_drift, analysis.merge_blinks, analysis.mark_fiducials, analysis.remove_fiducials
    assert all(function(convert(table)) == function(table) for function in functions)
    assert analysis.nena(convert(table)).precision_nm == analysis.nena(table).precision_nm
    assert analysis.frc(convert(table)).blinks > 500
    assert streamloc.filter_table(convert(table), photons_max=900) == table[table["photons"] <= 900]
    assert streamloc.evaluate(convert(table), convert(table)) is not None
    with pytest.raises(InputError, match="lacks frame"):
        analysis.nena(POINTS)


def test_command_python_and_page_select_the_same_rows(run_cli, drifting_table, server):
    streamloc.write_table(drifting_table, "raw.parquet", camera=SCMOS)
    output = run_cli("export raw.parquet -o shell.parquet --merged --remove-fiducials --precision-max 4")
    streamloc.export_table(drifting_table, "python.parquet", merged=True, remove_fiducials=True, precision_nm_max=4)
    table = streamloc.read_table("shell.parquet")
    assert table == streamloc.read_table("python.parquet")
    assert f"Wrote {len(table):,} " in output and "Filters:  removed" in output
    assert 3000 < len(table) < 6000 and table["precision_nm"].max() <= 4 and table["detections"].max() < 20

    run_id = httpx.post(
        f"{server.url}/api/tables",
        params={"name": "raw.parquet"},
        content=Path("raw.parquet").read_bytes(),
        headers=server.headers,
    ).json()["id"]
    url = f"{server.url}/api/runs/{run_id}/download/table.parquet?merged=true&remove_fiducials=true&precision_nm_max=4"
    Path("page.parquet").write_bytes(httpx.get(url, headers=server.headers, timeout=120).content)
    page_table = streamloc.read_table("page.parquet")
    np.testing.assert_allclose(np.sort(page_table["x_nm"]), np.sort(table["x_nm"]), atol=0.5)


def test_saved_drift_curve_gives_the_measured_correction(run_cli, drifting_table):
    streamloc.write_table(drifting_table, "raw.parquet")
    run_cli("export raw.parquet -o measured.parquet -o a.drift.csv -o a.beads.csv")
    curve, beads = pd.read_csv("a.drift.csv"), pd.read_csv("a.beads.csv")
    np.testing.assert_allclose(curve["drift_x_nm"], np.arange(2000) / 20, atol=3)
    assert sorted(beads.groupby("bead")["y_nm"].mean()) == pytest.approx([300, 5700], abs=1)
    assert np.polyfit(*beads[beads["bead"] == 0][["frame", "x_nm"]].values.T, 1)[0] == pytest.approx(0.05, rel=0.02)
    curve.to_csv("excel.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    assert "from excel.csv" in run_cli("export raw.parquet -o applied.parquet --drift-curve excel.csv")
    applied, measured = map(streamloc.read_table, ("applied.parquet", "measured.parquet"))
    np.testing.assert_allclose(applied["x_nm"], measured["x_nm"], atol=0.001)
    curve[:1000].to_csv("short.csv")
    assert "ends at frame 999" in run_cli("export raw.parquet -o b.parquet --drift-curve short.csv")
    assert "lacks the columns" in run_cli("export raw.parquet -o c.parquet --drift-curve a.beads.csv", status=1)


@pytest.mark.parametrize("name", ["a.csv", "a.hdf5", "a.parquet"])
def test_export_keeps_the_record_and_never_replaces_its_input(name, run_cli):
    streamloc.write_table(POINTS, name, camera=SCMOS.model_copy(update={"pixel_size_nm": 108.0}))
    run_cli(f"export {name} -o b.csv --no-drift")
    record = json.loads(Path("b.csv.json").read_bytes())
    assert (record["camera"]["pixel_size_nm"], record["camera"]["offset"], record["source"]["table"]) == (
        108,
        100,
        name,
    )
    assert "another input" in run_cli(f"export {name} -o {name} --overwrite", status=1)


def test_negative_coordinates_are_kept_in_tables_and_drawn_in_images(run_cli):
    streamloc.write_table({"x_nm": [-5000, 0, 900], "y_nm": [900, -3000, 0]}, "a.parquet")
    run_cli("export a.parquet -o b.parquet -o b.tif")
    assert streamloc.read_table("b.parquet")["x_nm"].tolist() == [-5000, 0, 900]
    assert tifffile.imread("b.tif").sum() > 1.9


def test_corrupt_drift_curve_is_read_or_rejected(corrupt_files, tmp_path):
    drift = analysis.Drift(np.array([0.0, 50]), np.array([[0.0, 0, 0], [30, -20, 10]]))
    write_drift_curve(path := tmp_path / "a.drift.csv", drift, 50, overwrite=False)
    for _ in corrupt_files([path], 100):
        with suppress(InputError):
            assert np.isfinite(read_drift_curve(path).at(np.arange(60))).all()
