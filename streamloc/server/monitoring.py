"""Monitoring routes: `/healthz`, and `/metrics` for Prometheus."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from streamloc.live.analyzer import Analyzer

type RunSummary = dict[str, Any]
type MetricDefinitions = dict[str, tuple[str, Callable[[RunSummary], float]]]  # name: (help text, value getter)


def _count_queued_frames(run: RunSummary) -> int:
    handled_count = run["frames_analyzed"] + run["frames_dropped"] + run["frames_previewed"]
    return int(max(run["frames_offered"] - handled_count, 0))


COUNTERS: MetricDefinitions = {
    "frames_offered": ("Frames that senders have numbered", lambda run: run["frames_offered"]),
    "frames_analyzed": ("Frames analyzed and recorded", lambda run: run["frames_analyzed"]),
    "frames_dropped": ("Frames that were lost or refused", lambda run: run["frames_dropped"]),
    "frames_previewed": ("Frames analyzed in preview, and not recorded", lambda run: run["frames_previewed"]),
    "localizations": ("Localizations recorded", lambda run: run["localizations"]),
}
GAUGES: MetricDefinitions = {
    "frames_queued": ("Frames received and waiting for analysis", _count_queued_frames),
    "runs_open": ("Runs that are receiving frames", lambda run: run["state"] == "running"),
    "runs_interrupted": ("Runs whose sender disconnected", lambda run: run["state"] == "interrupted"),
    "runs_failed": ("Runs that could not be stored or analyzed", lambda run: run["state"] == "failed"),
    "lasers_armed": ("Lasers under feedback control", lambda run: run["feedback"]["armed"]),
}


def _build_counter(name: str, help_text: str, label: str, counts: dict[str, int]) -> Metric:
    family = CounterMetricFamily(f"streamloc_{name}", help_text, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


class MetricsCollector(Collector):
    """Reads the metrics from the analyzer at scrape time, so that they add no cost per frame."""

    def __init__(self, analyzer: Analyzer) -> None:
        self._analyzer = analyzer

    def collect(self) -> Iterator[Metric]:
        registry, keyring = self._analyzer.registry, self._analyzer.keyring
        runs: defaultdict[str, list[RunSummary]] = defaultdict(list)
        runs.update({name: [] for name in (keyring.read_public_keys() if keyring else ["local"])})
        for run in registry.list_live_runs():
            runs[run.info.microscope or "local"].append(run.get_summary())
        for family_class, definitions in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for name, (help_text, get_value) in definitions.items():
                family = family_class(f"streamloc_{name}", help_text, labels=["microscope"])
                for microscope, summaries in runs.items():
                    family.add_metric([microscope], sum(map(get_value, summaries)))
                yield family
        yield _build_counter(
            "refusals", "Senders, messages and requests refused", "reason", registry.refusals.get_counts()
        )
        if cluster_monitor := self._analyzer.cluster_monitor:
            yield GaugeMetricFamily(
                "streamloc_cluster_threads", "Dask worker threads available", cluster_monitor.cluster.thread_count
            )
            yield _build_counter(
                "cluster_chunks", "Chunks of frames sent to Dask", "outcome", dict(cluster_monitor.chunk_counts)
            )
        yield GaugeMetricFamily(
            "streamloc_behind", "1 while frames wait over 0.1 s", registry.load_monitor.is_overloaded
        )
        with suppress(OSError):  # omit the metric if the disk is unavailable
            free_bytes = shutil.disk_usage(registry.runs_directory).free
            yield GaugeMetricFamily("streamloc_disk_free_bytes", "Free disk space for runs", free_bytes)


def create_monitoring_router(analyzer: Analyzer) -> APIRouter:
    router, collectors = APIRouter(), CollectorRegistry()
    collectors.register(MetricsCollector(analyzer))
    ProcessCollector(registry=collectors)

    @router.get("/healthz")
    async def get_health() -> PlainTextResponse:
        """Report only whether the analyzer is listening, since this route needs no token."""
        return PlainTextResponse("ok\n") if analyzer.is_listening else PlainTextResponse("not taking frames\n", 503)

    @router.get("/metrics")
    def get_metrics() -> Response:
        return Response(generate_latest(collectors), media_type=CONTENT_TYPE_LATEST)

    return router
