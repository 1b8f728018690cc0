"""The router's HTTP port: the API over a cluster, and a view of its workers."""

from collections.abc import Iterable

from fastapi import FastAPI, Response
from prometheus_client.core import GaugeMetricFamily, Metric

from ..common.api.app import create_app, json_response
from ..common.settings import RouterSettings
from ..common.trust import Trust
from .cluster import Cluster
from .workers import Worker


def create_router_app(settings: RouterSettings, trust: Trust) -> FastAPI:
    """Raises `SetupError` for a worker's URL that cannot be right."""
    cluster = Cluster(settings, trust)

    async def worker_metrics() -> Iterable[Metric]:
        labels = ["worker", "role"]
        healthy = GaugeMetricFamily("twostroke_worker_healthy", "1 if the worker is usable", labels=labels)
        load = GaugeMetricFamily("twostroke_worker_load", "Our requests on the worker", labels=labels)
        for worker in cluster.workers:
            healthy.add_metric([worker.name, worker.role], int(not worker.problem))
            load.add_metric([worker.name, worker.role], worker.load)
        return [healthy, load]

    app = create_app(cluster.dispatcher, cluster.run, worker_metrics)

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/workers")
    async def workers() -> Response:
        roles = [worker.role for worker in cluster.workers]
        stats = {
            "prefill_count": roles.count("prefill"),
            "decode_count": roles.count("decode"),
            "regular_count": 0,
        }
        entries = [_describe(worker) for worker in cluster.workers]
        return json_response({"workers": entries, "total": len(entries), "stats": stats})

    return app


def _describe(worker: Worker) -> dict[str, object]:
    return {
        "id": worker.id,
        "url": worker.http.url,
        "dp_rank": worker.dp_rank,
        "model_id": worker.model.name if worker.life else "unknown",
        "worker_type": worker.role,
        "is_healthy": not worker.problem,
        "load": worker.load,
        "bootstrap_port": worker.bootstrap_port,
        "problem": worker.problem,
    }
