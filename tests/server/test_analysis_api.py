"""Import a drifting sample's table through the API, then render, measure and download it."""

import io
import json
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
import tifffile
from PIL import Image

import streamloc
from streamloc import Localizations
from streamloc.io.tables import TableInfo, read_table, write_table
from streamloc.simulation import SCMOS

FRAME_COUNT, DRIFT_NM, PRECISION_NM = 1200, 150, 5
FULL_VIEW = {"left_nm": 0, "top_nm": 0, "pixel_nm": 20, "width": 300, "height": 300}
LINE_ACROSS_SITE = {"x0_nm": 900, "y0_nm": 1000, "x1_nm": 1300, "y1_nm": 1000}


@pytest.fixture(scope="module")
def table():
    """Sites that blink for two frames while the sample drifts along x. Those at x < 3,000 nm are bright."""
    rng = np.random.default_rng(0)
    sites = np.r_[[[1000, 1000]] * 10, rng.uniform(1500, 4500, (150, 2))]
    blinks = np.repeat(sites[rng.integers(len(sites), size=4 * FRAME_COUNT)], 2, axis=0)
    frame = np.repeat(rng.integers(FRAME_COUNT - 1, size=4 * FRAME_COUNT), 2) + np.tile([0, 1], 4 * FRAME_COUNT)
    x, y = (blinks + rng.normal(0, PRECISION_NM, blinks.shape)).T
    constants = {"background": 10, "sigma_nm": 130, "precision_nm": PRECISION_NM}
    columns = {"frame": frame, "x_nm": x + DRIFT_NM * frame / FRAME_COUNT, "y_nm": y}
    columns |= {"photons": np.where(blinks[:, 0] < 3000, 4000, 500)} | {
        k: np.full(len(x), v) for k, v in constants.items()
    }
    return Localizations(columns)[np.argsort(frame, kind="stable")]


def serialize_table(table, path):
    write_table(path, [table], TableInfo(source={}, width=50, height=50, frames=FRAME_COUNT, camera=SCMOS, settings={}))
    return path.read_bytes()


@pytest.fixture
def upload_table(http_client):
    def post(body, name, **query):
        return http_client.post("/api/tables", params={"name": name, **query}, content=body)

    return post


@pytest.fixture
def run_path(table, upload_table, tmp_path, http_client, wait_until):
    """The API path of `table`, imported and fully analyzed."""
    path = f"/api/runs/{upload_table(serialize_table(table, tmp_path / 'a.csv'), '<b>cell</b>.csv').json()['id']}"
    wait_until(lambda: http_client.get(f"{path}/analysis").json()["final"])
    wait_until(lambda: decode_image(http_client.get(f"{path}/image", params=FULL_VIEW))[0]["complete"] == 1)
    return path


def decode_image(response):
    """Return the header, the localization count per pixel, and any further planes."""
    header_size = int.from_bytes(response.content[:4], "little")
    header = json.loads(response.content[4 : 4 + header_size])
    planes = np.frombuffer(response.content, "<f4", offset=4 + header_size).reshape(
        -1, header["height"], header["width"]
    )
    return header, planes[0] * (header["pixel_nm"] / 1000) ** 2, *planes[1:]


def test_imported_run_is_measured_and_rendered_with_drift_corrected(run_path, http_client, wait_until):
    analysis = http_client.get(f"{run_path}/analysis").json()
    assert analysis["drift"]["largest_nm"] == pytest.approx(DRIFT_NM, abs=3)
    assert analysis["nena"]["precision_nm"] == pytest.approx(PRECISION_NM, rel=0.1)
    assert 8 < analysis["frc"]["resolution_nm"] < 25
    assert 2 <= analysis["blinks"]["detections"] < 2.2  # consecutive blinks of one site merge
    history = wait_until(
        lambda: (latest := http_client.get(f"{run_path}/history").json())["frame"][-1:] == [FRAME_COUNT - 1] and latest
    )
    assert (history["drift_x_nm"][-1], history["sigma_nm"][-1]) == pytest.approx((DRIFT_NM, 130), abs=3)
    corrected_profile = http_client.get(f"{run_path}/profile", params=LINE_ACROSS_SITE).json()
    assert corrected_profile["fwhm_nm"] == pytest.approx(2.355 * PRECISION_NM, rel=0.05)
    assert (corrected_profile["from_nm"] + corrected_profile["to_nm"]) / 2 == pytest.approx(100, abs=3)
    raw_profile = http_client.get(f"{run_path}/profile", params=LINE_ACROSS_SITE | {"drift": False}).json()
    assert raw_profile["fwhm_nm"] == pytest.approx(DRIFT_NM, rel=0.05)
    _, counts, mean_frames = decode_image(
        http_client.get(f"{run_path}/image", params=FULL_VIEW | {"drift": False, "by": "time"})
    )
    assert mean_frames[50, 51:57] == pytest.approx(np.arange(30, 150, 20) / DRIFT_NM * FRAME_COUNT, abs=80)
    assert decode_image(http_client.get(f"{run_path}/image", params=FULL_VIEW))[1].max() > 2 * counts.max()


def test_filters_and_merging_apply_per_request(run_path, http_client, table, wait_until):
    def count_rendered(**view_options):
        return decode_image(http_client.get(f"{run_path}/image", params=FULL_VIEW | view_options))[1].sum()

    bright_count = np.count_nonzero(table["photons"] > 1000)
    assert [
        count_rendered(photons_min=1000),
        count_rendered(photons_max=1000),
        count_rendered(precision_nm_max=4),
        count_rendered(),
    ] == pytest.approx([bright_count, len(table) - bright_count, 0, len(table)], rel=1e-3)
    edges, counts = http_client.get(f"{run_path}/histograms").json()["photons"].values()
    assert (counts[0], counts[-1]) == (len(table) - bright_count, bright_count)
    assert edges[0] <= 500 < edges[1] and edges[-2] <= 4000 < edges[-1]
    blink_count = http_client.get(f"{run_path}/analysis").json()["blinks"]["count"]
    assert wait_until(lambda: count_rendered(merged=True) == pytest.approx(blink_count, rel=1e-3))


def test_every_download_is_readable_and_applies_the_view_options(run_path, http_client, table, tmp_path):
    bright = table[table["photons"] > 1000]
    for file in ["table.csv", "table.smap.csv", "table.parquet", "table.hdf5"]:
        response = http_client.get(f"{run_path}/download/{file}", params={"photons_min": 1000})
        path = tmp_path / file
        path.write_bytes(response.content)
        if file.endswith("hdf5"):
            zipfile.ZipFile(path).extractall(tmp_path / "zip")
            (path,) = (tmp_path / "zip").glob("*.hdf5")
        shifts_nm = bright["x_nm"] - read_table(path, pixel_size_nm=100)["x_nm"]
        assert shifts_nm == pytest.approx(DRIFT_NM * bright["frame"] / FRAME_COUNT, abs=3)
    (path := tmp_path / "raw.parquet").write_bytes(
        http_client.get(f"{run_path}/download/table.parquet?drift=false").content
    )
    assert read_table(path)["x_nm"] == pytest.approx(table["x_nm"], abs=0.1)
    merged_row_count = http_client.get(f"{run_path}/download/table.csv?merged=true").text.count("\n") - 1
    assert merged_row_count == http_client.get(f"{run_path}/analysis").json()["blinks"]["count"]
    with tifffile.TiffFile(
        io.BytesIO(http_client.get(f"{run_path}/download/image.tif?image_pixel_nm=20").content)
    ) as tiff:
        assert tiff.pages[0].resolution == (50, 50)
        assert float(tiff.asarray().sum()) == pytest.approx(len(table), rel=0.003)
    assert Image.open(io.BytesIO(http_client.get(f"{run_path}/download/image.png").content)).format == "PNG"
    report = http_client.get(f"{run_path}/download/report.html?photons_min=1000")
    assert "attachment" in report.headers["Content-Disposition"]
    assert "<b>" not in report.text and "&lt;b&gt;cell" in report.text and "http" not in report.text.split("base64")[0]
    assert "at least 1000 photons" in report.text and report.text.count("image/svg+xml") >= 10
    assert http_client.get(f"{run_path}/download/run.json").status_code == 404


def test_runs_are_unchanged_after_a_restart(run_path, server, http_client, blinking_movie, wait_until):
    recorded_path = f"/api/runs/{server.record_run(blinking_movie)}"
    wait_until(lambda: http_client.get(f"{recorded_path}/analysis").json()["final"])
    paths = [
        f"{run_path}/analysis",
        f"{run_path}/image",
        f"{recorded_path}/widefield",
        f"{recorded_path}/analysis",
        f"{recorded_path}/image",
    ]
    before = [http_client.get(path, params=FULL_VIEW).content for path in paths]
    rejected = http_client.get(recorded_path).json()["rejected"]
    server.close()
    first_directory, _ = sorted(server.runs_directory.iterdir())
    shutil.copytree(first_directory, server.runs_directory / "zz copy")
    (server.runs_directory / "damaged").mkdir()
    (server.runs_directory / "damaged" / "run.json").write_text("{")
    server.start()
    runs = http_client.get("/api/runs").json()
    assert len({summary["id"] for summary in runs}) == 3 and all(summary["localizations"] for summary in runs)
    assert http_client.get(paths[0]).content == before[0]  # available at once, since the analysis was saved
    assert wait_until(lambda: [http_client.get(path, params=FULL_VIEW).content for path in paths] == before)
    assert wait_until(lambda: http_client.get(recorded_path).json()["rejected"] == rejected)


def test_picasso_table_imports_with_a_sidecar_or_a_pixel_size(table, upload_table, tmp_path):
    body, sidecar = serialize_table(table, tmp_path / "a.hdf5"), (tmp_path / "a.yaml").read_bytes()
    doubled_sidecar = sidecar.replace(b"Pixelsize: 100", b"Pixelsize: 200")
    for response in [
        upload_table(doubled_sidecar + body, "a.hdf5", sidecar_bytes=len(doubled_sidecar)),
        upload_table(body, "a.hdf5", pixel_size_nm=200),
    ]:
        rows = streamloc.open_run(response.json()["folder"]).localizations()
        assert rows["x_nm"] == pytest.approx(2 * table["x_nm"], abs=0.1)


def test_invalid_table_error_names_the_upload_and_leaves_no_files(server, http_client, upload_table):
    excessive_frame_table = b'"frame","x [nm]","y [nm]"\n1,5,5\n900000000,6,6\n'
    for body, name in [
        (b"a,b\n1,2\n", "odd.csv"),
        (b"nonsense", "odd.hdf5"),
        (b"", "odd.exe"),
        (excessive_frame_table, "odd.csv"),
    ]:
        response = upload_table(body, name)
        assert (response.status_code, name in response.text, "streamloc-upload" in response.text) == (422, True, False)
    no_token = {"Authorization": ""}
    assert (
        http_client.post("/api/tables?name=a.csv", content=excessive_frame_table, headers=no_token).status_code == 403
    )
    assert list(server.runs_directory.iterdir()) == []


@pytest.mark.filterwarnings("error:.*damaged")
def test_frame_gaps_need_no_storage_and_count_as_analyzed(upload_table, http_client, wait_until):
    summary = upload_table(b"frame,x [nm],y [nm],z [nm]\n1,100,100,5\n19000000,100,100,9\n", "gap.csv").json()
    run_path, run = f"/api/runs/{summary['id']}", streamloc.open_run(summary["folder"])
    assert sum(path.stat().st_size for path in run.directory.glob("*.arrows")) < 2 << 20
    assert run.localizations()["frame"].tolist() == [0, 18_999_999]
    assert (summary["frames_analyzed"], summary["frames_dropped"]) == (19_000_000, 0)
    wait_until(lambda: (report := http_client.get(f"{run_path}/analysis").json())["final"] or report["error"])
    report = http_client.get(f"{run_path}/analysis").json()
    assert (report["frames"], report["error"]) == (19_000_000, None)
    assert wait_until(lambda: http_client.get(f"{run_path}/history").json()["fps"])[0] == pytest.approx(100, rel=0.01)
    assert len(http_client.get(f"{run_path}/download/table.csv").text.splitlines()) == 3


def test_coincident_rows_are_analyzed_in_bounded_memory(upload_table, http_client, wait_until):
    body = b"frame,x [nm],y [nm]\n" + b"1,100,100\n2,100,100\n" * 5000
    tracemalloc.start()
    try:
        run_path = f"/api/runs/{upload_table(body, 'coincident.csv').json()['id']}"
        wait_until(lambda: http_client.get(f"{run_path}/analysis").json()["final"])
        assert tracemalloc.get_traced_memory()[1] < 300 << 20
    finally:
        tracemalloc.stop()


def test_table_with_only_positions_imports(upload_table, http_client, wait_until):
    run_path = (
        "/api/runs/" + upload_table(b'"x [nm]","y [nm]"\n-5000,500\n-2000,300\n600,700\n', "bare.csv").json()["id"]
    )
    assert wait_until(lambda: decode_image(http_client.get(f"{run_path}/image", params=FULL_VIEW))[0]["complete"] == 1)
    counts = decode_image(http_client.get(f"{run_path}/image", params=FULL_VIEW))[1]
    left, middle, right = (third.sum() for third in np.array_split(counts, 3, axis=1))
    # A Gaussian of σ = 0.5 pixels, sampled at pixel centres, sums to 1 ± 2.9% depending on its subpixel position.
    assert middle == pytest.approx(1, rel=0.03)
    assert 0.45 < left < 1.03 and 0.45 < right < 1.03  # at the field's edge, up to half of a Gaussian is clipped
    assert http_client.get(f"{run_path}/histograms").json()["photons"] == {"edges": [], "counts": []}
    assert [http_client.get(f"{run_path}/{path}").status_code for path in ["history", "download/report.html"]] == [
        200,
        200,
    ]
    analysis = http_client.get(f"{run_path}/analysis").json()
    assert (analysis["error"], set(analysis["status"].values())) == (None, {"not enough data yet"})
    assert http_client.get(f"{run_path}/download/report.html").text.count("not enough data yet") >= 2


def test_stored_run_is_measured_again_with_another_drift_source(run_path, server, http_client, wait_until):
    def get_drift_report():
        return wait_until(lambda: (report := http_client.get(f"{run_path}/analysis").json())["final"] and report)[
            "drift"
        ]

    assert get_drift_report().items() >= {"source": "image", "disagreement_nm": None, "complete": True}.items()
    server.close()
    server.start(drift_source="fiducials")
    assert get_drift_report().items() >= {"source": None, "applied": False, "complete": False}.items()
    assert "no beads" in get_drift_report()["text"]
    assert "Drift could not be measured" in http_client.get(f"{run_path}/download/report.html").text
