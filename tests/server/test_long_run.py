import json
from statistics import median

import psutil
from websockets.sync.client import connect

import streamloc
from streamloc.simulation import SCMOS, simulate

FRAME_COUNT = 100_000


def test_memory_stays_bounded_over_100_000_frames_with_a_viewer_that_never_reads(server, http_client):
    movie, rss_samples = simulate(500, shape=(56, 56), density_per_um2=0.01)[0], []
    with (
        connect(
            server.status_url, origin=server.url, proxy=None, max_queue=1, ping_interval=None, close_timeout=0
        ) as viewer,
        streamloc.Client(server.analyzer.address, SCMOS, buffer_bytes=4 << 20) as client,
    ):
        for index in range(FRAME_COUNT):
            client.send(movie[index % len(movie)], wait=True)
            if index % 1000 == 0:
                rss_samples.append(psutil.Process().memory_info().rss)
                viewer.send(json.dumps({"run": None}))
    run = http_client.get(f"/api/runs/{client.run_id}").json()
    assert (client.totals.analyzed, client.totals.dropped) == (FRAME_COUNT, 0)
    assert (run["frames_offered"], run["frames_analyzed"]) == (FRAME_COUNT, FRAME_COUNT)
    # Medians ignore transient buffers. The frames sent between the two intervals total 500 MB.
    assert median(rss_samples[-20:]) - median(rss_samples[:20]) < 50e6
