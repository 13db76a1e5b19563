import shutil

import pytest

VIEW = "left_nm=0&top_nm=0&pixel_nm=50&width=128&height=96"


@pytest.mark.filterwarnings("ignore")
def test_corrupt_run_never_causes_a_server_error(
    server, http_client, blinking_movie, wait_until, corrupt_files, tmp_path
):
    intact_id = server.record_run(blinking_movie[:10])
    (run_directory,) = server.runs_directory.iterdir()
    wait_until((run_directory / "analysis.json").exists)
    original = shutil.copytree(run_directory, tmp_path / "original")
    for seed in corrupt_files(original.iterdir(), 20):
        copy = shutil.copytree(original, server.runs_directory / f"copy-{seed}")
        run_ids = {run["id"] for run in http_client.get("/api/runs").raise_for_status().json()}
        assert intact_id in run_ids
        for run_id in run_ids - {intact_id}:
            for resource in ("history", "analysis", f"image?{VIEW}", f"widefield?{VIEW}", "download/table.csv"):
                response = http_client.get(f"/api/runs/{run_id}/{resource}")
                assert response.status_code < 500, (seed, resource, response.text)
            server.analyzer.remove_run(run_id)
        shutil.rmtree(copy)
