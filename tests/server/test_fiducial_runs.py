"""One drifting movie with and without beads, through Python, the commands and the server."""

import io
import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

import streamloc
from streamloc.cli import main
from streamloc.io.runs.batch import FIDUCIAL_COLUMNS, Batch
from streamloc.io.runs.extras import ANALYSIS_FILE, write_extra
from streamloc.io.runs.writer import RunWriter, create_run
from streamloc.simulation import SCMOS, Scene, draw, simulate

FRAME_COUNT, DRIFT_NM_PER_FRAME = 600, 0.5
BEAD_X_NM, BEAD_Y_NM = np.array([1000, 2900, 4700]), np.array([7250, 7400, 7330])
VIEW = {"left_nm": 0, "top_nm": 0, "pixel_nm": 20, "width": 320, "height": 400}
MOLECULE_ROWS = 64  # of pixels; the beads are below them, so that both movies have the same molecules' pixels


@pytest.fixture(scope="module")
def movies():
    """The movie without beads, and the one with them."""
    scene = Scene(shape=(MOLECULE_ROWS, 64), structure="filaments", density_per_um2=0.15, on_frames=2)
    molecules = simulate(FRAME_COUNT, scene, drift_nm=(DRIFT_NM_PER_FRAME, 0, 0))[0]
    frames = np.arange(FRAME_COUNT)[:, None]
    x_nm, y_nm = BEAD_X_NM + DRIFT_NM_PER_FRAME * frames, BEAD_Y_NM - MOLECULE_ROWS * SCMOS.pixel_size_nm
    strips = (draw(Scene(shape=(18, 64), seed=1), x_nm, y_nm, frame=frames, photons=n)[0] for n in (0, 8000))
    return [np.concatenate([molecules, strip], axis=1) for strip in strips]


@pytest.fixture(scope="module")
def table(movies):
    return streamloc.localize(movies[1], SCMOS)


def is_bead_row(table):
    return (abs(table["y_nm"][:, None] - BEAD_Y_NM) < 100).any(axis=1) & (table["photons"] > 4000)


@pytest.fixture
def fetch_json(http_client):
    return lambda path, **query: http_client.get(f"/api/runs/{path}", params=query).json()


@pytest.fixture
def fetch_image(http_client, wait_until):
    def fetch_if_complete(path, **query):
        body = http_client.get(f"/api/runs/{path}", params=VIEW | query).content
        header = json.loads(body[4 : 4 + (size := int.from_bytes(body[:4], "little"))])
        values = np.frombuffer(body, "<f4", offset=4 + size).reshape(header["height"], header["width"])
        return header.get("complete", 1) == 1 and (header, values)

    return lambda path, **query: wait_until(lambda: fetch_if_complete(path, **query))


@pytest.fixture
def wait_for_analysis(fetch_json, wait_until):
    return lambda run_id: wait_until(lambda: (report := fetch_json(f"{run_id}/analysis")).get("final") and report)


def test_localize_marks_beads_for_any_worker_count(movies, table):
    after_first_update = table[table["frame"] >= 16]
    assert np.array_equal(after_first_update["fiducial"], is_bead_row(after_first_update))
    assert streamloc.localize(movies[1], SCMOS, workers=3) == table
    assert not streamloc.localize(movies[0], SCMOS)["fiducial"].any()
    assert streamloc.remove_fiducials(table)["frame"].tolist() == table["frame"][~is_bead_row(table)].tolist()


def test_command_removes_beads_after_drift_correction(movies, table, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("movie.npy", movies[1])
    camera_flags = f"--pixel-size 100 --offset 100 --electrons-per-adu 0.5 --read-noise {SCMOS.read_noise_e}"
    for flags in ("-o all.csv -o all.png", "-o molecules.hdf5 -o molecules.png --remove-fiducials"):
        with pytest.raises(SystemExit, match="0"):
            main(f"localize movie.npy {camera_flags} {flags}".split())
    complete, molecules = streamloc.read_table("all.csv"), streamloc.read_table("molecules.hdf5")
    assert f"Wrote {len(molecules):,} localizations" in (output := capsys.readouterr().out)
    assert "3 found, and removed" in output
    assert np.array_equal(complete["fiducial"], is_bead_row(table))
    assert molecules["x_nm"] == pytest.approx(complete.select_molecules()["x_nm"], abs=0.01)
    with_beads, without_beads = (np.asarray(Image.open(f"{name}.png")) for name in ("all", "molecules"))
    assert np.array_equal(with_beads[:640], without_beads[:640])  # so the beads did not change the contrast
    assert (with_beads[724, 100], without_beads[724, 100]) == (255, 0)


def test_beads_leave_the_statistics_of_a_live_run_unchanged(server, movies, table, fetch_json, wait_for_analysis):
    run_ids = [server.record_run(movie) for movie in movies]
    expected, actual = map(wait_for_analysis, run_ids)
    assert expected["fiducials"] == {"count": 0, "localizations": 0}
    assert actual["fiducials"] == {"count": 3, "localizations": 3 * FRAME_COUNT}
    # The beads contribute to the estimated PSF width and drift, so the rows differ slightly.
    assert actual["blinks"] == pytest.approx(expected["blinks"], rel=0.02)
    assert actual["nena"]["precision_nm"] == pytest.approx(expected["nena"]["precision_nm"], rel=0.03)
    assert actual["frc"]["resolution_nm"] == pytest.approx(expected["frc"]["resolution_nm"], rel=0.1)
    runs = [streamloc.open_run(fetch_json(run_id)["folder"]) for run_id in run_ids]
    assert runs[1].localizations() == table
    assert fetch_json(run_ids[1])["fiducial_localizations"] == table["fiducial"].sum()
    for name in ("detections", "localizations", "photons", "brightest_adu"):
        expected_mean, actual_mean = (run.statistics()[name][16:].mean() for run in runs)
        assert actual_mean == pytest.approx(expected_mean, rel=0.02)
    expected_density, actual_density = (fetch_json(f"{run_id}/history")["density_per_um2"] for run_id in run_ids)
    assert np.median(actual_density) == pytest.approx(np.median(expected_density), rel=0.15)


def test_view_option_removes_beads_from_every_route(
    server, movies, table, http_client, fetch_json, fetch_image, wait_for_analysis, tmp_path
):
    wait_for_analysis(run_id := server.record_run(movies[1]))
    (header, image), (removed_header, removed_image) = (
        fetch_image(f"{run_id}/image", remove_fiducials=remove) for remove in (False, True)
    )
    marked_count, pixel_area_um2 = 3 * FRAME_COUNT, header["pixel_nm"] ** 2 / 1e6
    assert (image - removed_image).sum() * pixel_area_um2 == pytest.approx(marked_count, rel=0.03)
    masked_indices = np.concatenate([np.arange(*span) for span in header["fiducial_spans"]])
    assert np.isin(masked_indices, np.flatnonzero(image != removed_image)).all()
    assert not removed_image[image.argmax() // image.shape[1]].any()  # nor do a bead's first, unmarked rows remain
    assert removed_header["fiducial_spans"] == []
    frame_header, frame = fetch_image(f"{run_id}/frame")
    assert any(start <= frame.argmax() < stop for start, stop in frame_header["fiducial_spans"])

    histograms = fetch_json(f"{run_id}/histograms", remove_fiducials=True)
    assert sum(histograms["photons"]["counts"]) == len(table) - marked_count
    line = {"x0_nm": 800, "y0_nm": 7250, "x1_nm": 1200, "y1_nm": 7250}
    kept, removed = (sum(fetch_json(f"{run_id}/profile", **line, remove_fiducials=x)["counts"]) for x in (False, True))
    assert kept == pytest.approx(FRAME_COUNT, rel=0.01)
    assert kept - removed == pytest.approx(marked_count / 3, rel=0.01)
    for merged in (False, True):
        query = {"remove_fiducials": True, "merged": merged}
        content = http_client.get(f"/api/runs/{run_id}/download/table.parquet", params=query).content
        (tmp_path / "table.parquet").write_bytes(content)
        rows = streamloc.read_table(tmp_path / "table.parquet")
        assert (rows["detections"].sum() if merged else len(rows)) == len(table) - 3 * FRAME_COUNT
        assert fetch_json(f"{run_id}/count", **query)["selected"] == len(rows)
    assert "fiducials were left out" in http_client.get(f"/api/runs/{run_id}/download/report.html").text


def test_widefield_masks_the_beads_of_a_live_and_of_a_reopened_run(
    server, movies, send_frames, fetch_json, fetch_image
):
    def check_mask(run_id):
        header, image = fetch_image(f"{run_id}/widefield")
        mask = np.zeros(image.shape, bool)
        for start, stop in header["fiducial_spans"]:
            mask.ravel()[start:stop] = True
        assert image[~mask].max() < 0.2 * image.max()
        assert not mask[:MOLECULE_ROWS].any()

    with server.create_client() as client:
        send_frames(client, movies[1])
        check_mask(client.run_id)
    run_directory = Path(fetch_json(client.run_id)["folder"])
    for has_stored_positions in (True, False):
        server.close()
        if not has_stored_positions:
            (run_directory / "widefield.json").unlink()
        server.start()
        check_mask(client.run_id)


def test_beads_are_found_in_a_run_of_format_1_and_in_an_imported_table(
    server, movies, http_client, fetch_json, fetch_image, wait_for_analysis, tmp_path
):
    expected = wait_for_analysis(run_id := server.record_run(movies[1]))
    run = streamloc.open_run(fetch_json(run_id)["folder"])
    server.close()
    unmarked = streamloc.Localizations({k: v for k, v in run.localizations().columns.items() if k != "fiducial"})
    old_directory = create_run(server.runs_directory, run.info.model_copy(update={"id": "1" * 16, "format": 1}))
    with closing(RunWriter(old_directory)) as writer:
        writer.append(Batch({k: v for k, v in run.frames().items() if k not in FIDUCIAL_COLUMNS}, unmarked))
    outdated_report = {k: v for k, v in expected.items() if k != "fiducials"} | {"blinks": None, "frc": None}
    write_extra(old_directory, ANALYSIS_FILE, outdated_report)
    server.start()
    pyarrow.parquet.write_table(unmarked.to_arrow(), content := io.BytesIO())
    headers = {"Authorization": f"Bearer {server.token}"}
    imported = http_client.post("/api/tables?name=a.parquet", content=content.getvalue(), headers=headers).json()
    for unmarked_run_id in ("1" * 16, imported["id"]):
        actual = wait_for_analysis(unmarked_run_id)
        assert actual["fiducials"] == expected["fiducials"]
        assert actual["blinks"] == pytest.approx(expected["blinks"])
        assert actual["frc"]["resolution_nm"] == pytest.approx(expected["frc"]["resolution_nm"], rel=0.02)
        header, image = fetch_image(f"{unmarked_run_id}/image", remove_fiducials=True)
        row_count = image.sum() * header["pixel_nm"] ** 2 / 1e6
        assert row_count == pytest.approx(len(unmarked) - 3 * FRAME_COUNT, rel=0.05)
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(old_directory), "-o", str(tmp_path / "old.csv"), "--remove-fiducials"])
    assert len(streamloc.read_table(tmp_path / "old.csv")) == len(unmarked) - 3 * FRAME_COUNT
