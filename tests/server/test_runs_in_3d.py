"""Select a PSF calibration through the API, and check the resulting 3D runs."""

import hashlib
import io
import json
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import yaml

import streamloc
from streamloc.core.localizations import ELLIPSE_COLUMNS
from streamloc.simulation import SCMOS


@pytest.fixture
def upload_file(server, http_client):
    def post(name, content, path="psfs", token=None, **query):
        headers = {"Authorization": f"Bearer {server.token if token is None else token}"}
        return http_client.post(f"/api/{path}", params={"name": name, **query}, content=content, headers=headers)

    return post


def test_uploaded_calibration_is_selected_by_name_and_never_by_path(
    server, http_client, put_json, upload_file, astigmatic_dataset
):
    path, _ = astigmatic_dataset
    assert upload_file("beads.psf", path.read_bytes(), token="none").status_code == 403
    assert upload_file("notes.psf", b"cell 3").json()["detail"].startswith("notes.psf is damaged")
    name = upload_file("..\\..\\CON.psf", path.read_bytes()).json()["file"]
    assert [file.relative_to(server.runs_directory) for file in server.runs_directory.rglob("*.psf")] == [
        Path("calibrations", name)
    ]
    assert upload_file(name, path.read_bytes()).json()["file"] == name
    assert [(psf["file"], psf["model"]) for psf in http_client.get("/api/psfs").json()] == [(name, "astigmatic")]
    with server.create_client() as client:
        for invalid_name in (
            str(path),
            str(server.runs_directory / "calibrations" / name),
            f"../calibrations/{name}",
            "",
            [name],
        ):
            assert "not one of this server's" in put_json("settings", psf=invalid_name).json()["detail"]
            assert put_json(f"runs/{client.run_id}/settings", psf=invalid_name).status_code in (404, 422)
    assert put_json("settings", psf=name).json()["settings"]["psf"] == name
    assert put_json("settings", threshold=6).json()["settings"]["psf"] == name
    assert put_json("settings", psf=None).json()["settings"]["psf"] is None


def test_run_accepts_a_calibration_until_recording_and_resumes_with_its_copy(
    server, http_client, put_json, upload_file, send_frames, astigmatic_dataset
):
    path, movie = astigmatic_dataset
    name = upload_file("beads.psf", path.read_bytes()).json()["file"]
    put_json("preview", on=True)
    with server.create_client() as client:
        send_frames(client, movie[:4])
        run = f"runs/{client.run_id}"
        assert put_json(f"{run}/settings", psf=name).json()["psf"]["file"] == name
        put_json("preview", on=False)
        assert send_frames(client, movie[4:20])["columns"] == ["z_nm", "z_precision_nm", *ELLIPSE_COLUMNS]
        assert "keeps its PSF calibration" in put_json(f"{run}/settings", psf=None).json()["detail"]
        assert put_json(f"{run}/settings", psf=name, threshold=6).json()["changes"][0]["frame"] == 20
        server.close()
        shutil.rmtree(server.runs_directory / "calibrations")
        server.start(client.address)
        send_frames(client, movie[20:])
    stored = streamloc.open_run(client.totals.folder)
    assert (stored.directory / stored.info.settings["psf"]).read_bytes() == path.read_bytes()
    table, expected = stored.localizations(), streamloc.localize(movie[4:20], SCMOS, psf=path)
    assert list(table["z_nm"][table["frame"] < 20]) == list(expected["z_nm"])
    after_restart = streamloc.localize(movie[20:], SCMOS, psf=path, threshold=6)
    assert list(table["z_nm"][table["frame"] >= 20]) == list(after_restart["z_nm"])
    assert table["frame"][-1] == 39

    with zipfile.ZipFile(io.BytesIO(http_client.get(f"/api/{run}/download/table.hdf5").content)) as archive:
        record = yaml.safe_load(archive.read(max(archive.namelist())))["streamloc"]["psf"]
    assert (record["file"], record["sha256"]) == (name, hashlib.sha256(path.read_bytes()).hexdigest())
    report = http_client.get(f"/api/{run}/download/report.html").text
    assert f"The PSF calibration was {name}" in report and "Out of the z range" in report


def test_calibration_for_another_pixel_size_is_rejected_and_the_run_continues(
    server, put_json, upload_file, send_frames, astigmatic_dataset
):
    path, movie = astigmatic_dataset
    name = upload_file("beads.psf", path.read_bytes()).json()["file"]
    put_json("preview", on=True)
    with streamloc.Client(server.analyzer.address, SCMOS.model_copy(update={"pixel_size_nm": 130})) as client:
        send_frames(client, movie[:2])
        assert "pixels of 100 nm" in put_json(f"runs/{client.run_id}/settings", psf=name).json()["detail"]
        assert send_frames(client, movie[2:4])["state"] == "running"


def test_imported_table_keeps_its_field_size_and_reader_warnings(upload_file, tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["locs"] = np.rec.fromarrays([[0, 1], [3.0, 4.0], [2.0, 2.0], [50.0, np.nan]], names="frame,x,y,z")
    sidecar = json.dumps({"Width": 64, "Height": 32, "Pixelsize": 160}).encode()
    run = upload_file(
        "a.hdf5", sidecar + (tmp_path / "a.hdf5").read_bytes(), "tables", sidecar_bytes=len(sidecar)
    ).json()
    assert (run["width"], run["height"], run["camera"]["pixel_size_nm"]) == (64, 32, 160)
    assert run["source"]["warnings"][0] == "left out 1 rows without a position, from row 2"
