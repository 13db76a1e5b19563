import httpx
import pytest


@pytest.fixture
def http_client(server):
    # A settings request may compile kernels, which takes longer than the default timeout.
    with httpx.Client(base_url=server.url, headers=server.headers, trust_env=False, timeout=300) as client:
        yield client


@pytest.fixture
def put_json(http_client):
    """A function that sends its keyword arguments as the JSON body of an authorized PUT to `/api/PATH`."""
    return lambda path, **body: http_client.put(f"/api/{path}", json=body)


@pytest.fixture
def send_frames(http_client, wait_until):
    """A function that sends frames, waits until the server has processed them, and returns the run's summary."""

    def send(client, frames):
        for frame in frames:
            client.send(frame)

        def get_summary_if_processed():
            run = http_client.get(f"/api/runs/{client.run_id}").json()
            return run.get("frames_analyzed", 0) + run.get("frames_previewed", 0) == client.offered and run

        return wait_until(get_summary_if_processed)

    return send
