"""Files that the first release stored open with all their content. The expected values come from generic readers."""

import json
import shutil
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pytest

import streamloc
from streamloc.psf.calibration import read_psf
from streamloc.simulation import SCMOS, Biplane, Scene, draw

STORED_DIRECTORY = Path(__file__).with_name("version_1")
RUN_SUMMARIES = {  # state on the dashboard, analyzed frames, rows
    "cell-2D": ("finished", 200, 815),
    "cell-3D": ("finished", 60, 133),
    "interrupted": ("interrupted", 40, 167),
    "killed": ("interrupted", 40, 167),
    "imported": ("finished", 40, 167),
}
SPLITTER = Biplane(split=0.55, rotation_deg=1, shift_nm=(130, -70), mirror=True)
CALIBRATED_SCENES = {
    "astigmatic": Scene(psf="astigmatic"),
    "spline": Scene(psf="astigmatic"),
    "biplane": Scene(psf="richards-wolf", biplane=SPLITTER, shape=(128, 256)),
    "double-helix": Scene(psf="double-helix"),
    "dipole": Scene(psf="dipole", sample_index=1.33),
}


def find_run_directory(name):
    (run_directory,) = STORED_DIRECTORY.glob(f"runs/*_{name}*")
    return run_directory


def read_json(path):
    return json.loads(path.read_bytes())


def assert_contains(actual, expected):
    """Later versions may add keys, but must keep each stored value."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    else:
        assert actual == expected


def assert_matches_streams(columns, paths):
    start = 0
    for path in sorted(paths):
        segment = pa.ipc.open_stream(path.read_bytes()).read_all()
        for name in segment.column_names:
            assert np.array_equal(columns[name][start : start + len(segment)], segment[name].to_numpy()), name
        start += len(segment)
    assert len(columns["frame"]) == start


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", RUN_SUMMARIES)
def test_open_run_returns_every_stored_value(name):
    run_directory = find_run_directory(name)
    run = streamloc.open_run(run_directory)
    table, frames = run.localizations(), run.frames()
    assert (len(frames["frame"]), len(table)) == RUN_SUMMARIES[name][1:]
    assert_matches_streams(table, run_directory.glob("localizations-*.arrows"))
    assert_matches_streams(frames, run_directory.glob("frames-*.arrows"))
    assert run.info.kind == ("table" if name == "imported" else "acquisition")
    stored_info = read_json(run_directory / "run.json")
    del stored_info["format"]
    assert_contains(run.info.model_dump(mode="json"), stored_info)


def test_laser_log_returns_every_stored_event():
    run_directory = find_run_directory("cell-2D")
    expected = [json.loads(line) for line in (run_directory / "laser.jsonl").read_bytes().splitlines()]
    assert {"laser", "armed", "command"} <= {event["event"] for event in expected}
    assert_contains(streamloc.open_run(run_directory).laser_log(), expected)


@pytest.mark.parametrize("name", RUN_SUMMARIES)
def test_server_shows_and_exports_stored_run(name, server, wait_until, tmp_path):
    run_directory = find_run_directory(name)
    server.close()
    shutil.copytree(run_directory, tmp_path / "runs" / run_directory.name)
    server.start()
    run_id = read_json(run_directory / "run.json")["id"]
    with httpx.Client(base_url=f"{server.url}/api/runs/", headers=server.headers, trust_env=False, timeout=120) as http:
        wait_until(lambda: http.get(f"{run_id}/analysis").json().get("final"))
        summary = http.get(run_id).json()
        assert (summary["state"], summary["frames_analyzed"], summary["localizations"]) == RUN_SUMMARIES[name]
        (tmp_path / "table.csv").write_bytes(http.get(f"{run_id}/download/table.csv").content)
        assert len(streamloc.read_table(tmp_path / "table.csv")) == summary["localizations"]
        for file_name, route in ("analysis.json", "analysis"), ("feedback.json", "history"):
            if (run_directory / file_name).exists():
                stored = read_json(run_directory / file_name)
                del stored["format"], stored["crc32"]
                assert_contains(http.get(f"{run_id}/{route}").json(), stored.get("series", stored))
        if (run_directory / "widefield.npy").exists():
            view = {"left_nm": 0, "top_nm": 0, "pixel_nm": 100, "width": 64, "height": 48}
            body = http.get(f"{run_id}/widefield", params=view).content
            photons = np.frombuffer(body, "<f4", offset=4 + int.from_bytes(body[:4], "little"))
            expected = (np.load(run_directory / "widefield.npy") - SCMOS.offset) * SCMOS.electrons_per_adu
            assert photons == pytest.approx(expected.ravel())


@pytest.mark.parametrize("model", CALIBRATED_SCENES)
def test_stored_psf_opens_and_localizes_an_emitter(model):
    path, scene = STORED_DIRECTORY / "psfs" / f"{model}.psf", CALIBRATED_SCENES[model]
    calibration = read_psf(path)
    with np.load(path) as archive:
        stored_header = json.loads(archive["header"].item())
        del stored_header["format"]
        assert_contains(calibration.header.model_dump(mode="json"), stored_header)
        assert np.array_equal(calibration.images, archive["images"])
    orientation = {"polar_deg": 60, "azimuth_deg": 30} if model == "dipole" else {}
    frames, _ = draw(scene, 6130, 5270, z_nm=200, photons=8000, **orientation)
    table = streamloc.localize(frames, scene.camera, psf=path)
    assert len(table) == 1
    assert [table[name][0] for name in ("x_nm", "y_nm", "z_nm")] == pytest.approx([6130, 5270, 200], abs=30)


def test_stored_camera_profile_opens_with_its_maps():
    camera = streamloc.load_camera(STORED_DIRECTORY / "cameras" / "scmos")
    with np.load(STORED_DIRECTORY / "cameras" / "scmos" / "binning-1.npz") as archive:
        assert_contains(camera.model_dump(mode="json"), json.loads(archive["header"].item())["camera"])
        assert np.array_equal(camera.maps.planes, archive["maps"])
