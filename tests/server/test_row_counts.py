"""The count of a selection equals the rows of its download, for an open and for a closed run."""

import pytest

QUERIES = [{}, {"photons_min": 1500}, {"merged": True, "precision_nm_max": 4}, {"photons_max": 0}]


def test_count_equals_the_rows_of_the_download(server, http_client, blinking_movie, wait_until):
    def check_counts(run_path):
        for query in QUERIES:
            count = http_client.get(f"{run_path}/count", params=query).json()
            download = http_client.get(f"{run_path}/download/table.csv", params=query)
            assert count["selected"] == download.text.count("\n") - 1
            assert download.headers["Streamloc-Rows"] == f"{count['selected']}/{count['total']}"
            assert (count["selected"] < count["total"]) == bool(query) and not count["damaged"]

    with server.create_client() as client:
        for frame in blinking_movie:
            client.send(frame)
        wait_until(lambda: client.stored == client.offered)
        check_counts(f"/api/runs/{client.run_id}")
    check_counts(f"/api/runs/{client.run_id}")


@pytest.mark.parametrize(
    ("resource", "expected_message"),
    [
        ("count?z_nm_min=5&z_nm_max=1", "z_nm_min (5) must not exceed z_nm_max (1)"),
        ("download/table.csv?photons_min=5&photons_max=1", "photons_min (5) must not exceed"),
        ("download/image.png?black=5&white=5", "white (5) must be above black (5)"),
        ("download/image.png?palette=Depth", "no column z_nm"),
    ],
)
def test_invalid_query_is_rejected(server, http_client, blinking_movie, resource, expected_message):
    response = http_client.get(f"/api/runs/{server.record_run(blinking_movie[:3])}/{resource}")
    assert response.status_code == 422 and expected_message in response.text
