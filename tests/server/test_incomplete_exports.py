"""Every export of a run that lacks frames says so, in its record and to whoever requested it."""

import io
import shutil
import zipfile
from pathlib import Path

import pytest

from streamloc.cli import main

SUFFIXES = (".csv", ".smap.csv", ".hdf5", ".parquet", ".png", ".tif", ".colour.tif")
DOWNLOAD_NAMES = (
    "report.html",
    *(f"table{suffix}" for suffix in SUFFIXES[:4]),
    *(f"image{suffix}" for suffix in SUFFIXES[4:]),
)
SIDECAR_NAMES = {".csv": "out.csv.json", ".smap.csv": "out.smap.csv.json", ".hdf5": "out.yaml"}


def contains_text(content, text):
    return text.encode() in b" ".join(content.replace(b"\0", b"").split())  # TIFF has UTF-16, and YAML wraps lines


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize(
    ("fault", "expected_warning"),
    [
        (None, ""),
        ("dropped", "the run lacks 7 of its 47 frames, which were dropped"),
        ("damaged", "the run is damaged: only 20 of its 40 frames can be read"),
        ("unclosed", "so any later frames are missing"),
    ],
)
def test_every_export_states_the_missing_frames(
    server, http_client, blinking_movie, wait_until, tmp_path, capsys, fault, expected_warning
):
    with server.create_client() as client:
        for frames in (blinking_movie[:20], blinking_movie[20:]):
            for frame in frames:
                client.send(frame)
            wait_until(lambda: client.stored == client.offered)
        run_directory = server.analyzer.get_run(client.run_id).directory
        shutil.copytree(run_directory, tmp_path / "unclosed")
        client.skip(7 * (fault == "dropped"))
    server.close()
    if fault == "unclosed":
        shutil.rmtree(run_directory)
        (tmp_path / "unclosed").rename(run_directory)
    if fault == "damaged":
        stream = run_directory / "localizations-000.arrows"
        stream.write_bytes(stream.read_bytes()[:-100])
    server.start()

    main_arguments = ["export", str(run_directory), *(f"--output={tmp_path}/out{suffix}" for suffix in SUFFIXES)]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(main_arguments)
    stderr = capsys.readouterr().err
    assert expected_warning in stderr and stderr.count("Warning: the run") == bool(fault)
    for suffix in SUFFIXES:
        assert contains_text(Path(tmp_path, SIDECAR_NAMES.get(suffix, f"out{suffix}")).read_bytes(), expected_warning)

    for name in DOWNLOAD_NAMES:
        response = http_client.get(f"/api/runs/{client.run_id}/download/{name}").raise_for_status()
        assert expected_warning in response.headers.get("Streamloc-Warning", "")
        assert ("_incomplete." in response.headers["Content-Disposition"]) == bool(fault)
        content = response.content
        if name.endswith(".hdf5"):
            content = zipfile.ZipFile(io.BytesIO(content)).read(f"{run_directory.name}.yaml")
        assert name.endswith(".csv") or contains_text(content, expected_warning), name
