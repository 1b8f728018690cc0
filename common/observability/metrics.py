"""What `GET /metrics` reports, in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args, get_type_hints

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..protocol.engine import EngineStats
from ..protocol.worker_info import WorkerInfo
from .histograms import histogram
from .request_timing import BUCKETS, Timings
from .sglang_metrics import api_twins, with_prefix

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_MODEL = "twostroke_model"
_ENGINE_DESCRIPTIONS = {
    name: get_args(hint)[1].description
    for name, hint in get_type_hints(EngineStats, include_extras=True).items()
    if name != "timings"
}


class ApiMetrics:
    """The API's own figures. Each is updated once a request, never for a token."""

    def __init__(self, twins_prefix: str) -> None:
        self._twins_prefix = twins_prefix
        disable_created_metrics()  # type: ignore[no-untyped-call]  # or each series has a `_created` twin
        self._registry = CollectorRegistry()
        self._by_model: dict[str, ApiMetrics] = {}
        self.requests = Counter(
            "twostroke_requests_total",
            "Generation requests by how they ended; status 499 means that the client left",
            ["route", "status"],
            registry=self._registry,
        )
        self.in_flight = Gauge(
            "twostroke_requests_in_flight", "Requests being answered", registry=self._registry
        )
        self.tokenize_s = self._histogram("tokenize", "From arrival until the body is read and tokenised")
        self.first_token_s = self._histogram("time_to_first_token", "From arrival to the first token")
        self.token_gap_s = self._histogram("time_per_output_token", "An answer's mean gap between tokens")
        self.latency_s = self._histogram("e2e_request_latency", "From arrival to an answer's last token")

    def render(self, others: Iterable[Metric]) -> bytes:
        """With a `model_metric` among the others, the API's figures appear under SGLang's names too."""
        families = [*self._registry.collect(), *others]
        if model := next((family for family in families if family.name == _MODEL), None):
            names = [sample.labels["model_name"] for sample in model.samples]
            families += (
                list(api_twins(families, names[0])) if len(names) == 1 else self._twins_by_model(names)
            )
        return generate_latest(_Snapshot(list(with_prefix(families, self._twins_prefix))))

    def of_model(self, name: str) -> "ApiMetrics":
        """The same figures for one model's requests, which SGLang's names need where there are several."""
        if name not in self._by_model:
            self._by_model[name] = ApiMetrics(self._twins_prefix)
        return self._by_model[name]

    def _twins_by_model(self, names: list[str]) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for name in names:
            for twin in api_twins(self.of_model(name)._registry.collect(), name):
                if merged.setdefault(twin.name, twin) is not twin:
                    merged[twin.name].samples += twin.samples
        return list(merged.values())

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"twostroke_{name}_seconds", text, buckets=BUCKETS, registry=self._registry)


@dataclass
class _Snapshot(Collector):
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def model_metric(can_serve: Mapping[str, bool]) -> Metric:
    """Takes the served names, each with whether it can be served now."""
    models = GaugeMetricFamily(_MODEL, "1 if the model can be served", labels=["model_name"])
    for name, is_served in can_serve.items():
        models.add_metric([name], int(is_served))
    return models


def engine_metrics(infos: Sequence[WorkerInfo], stats: Sequence[EngineStats | None]) -> Iterator[Metric]:
    """Takes one of each for each replica. One that did not answer has no figures, rather than stale ones.

    Replicas are labelled and not summed, or a counter would fall whenever one missed a scrape.
    """
    labels = ["dp_rank"] if len(infos) > 1 else []
    ranks = [[str(rank)] if labels else [] for rank in range(len(infos))]

    up = GaugeMetricFamily("twostroke_engine_up", "1 if the engine answered", labels=labels)
    path = GaugeMetricFamily(
        "twostroke_kv_transfer_path", "What KV pages travel over", labels=[*labels, "backend", "path"]
    )
    for rank, info, figures in zip(ranks, infos, stats, strict=True):
        up.add_metric(rank, int(figures is not None))
        if info.disaggregation_transfer_backend and info.disaggregation_transfer_path:
            path.add_metric(
                [*rank, info.disaggregation_transfer_backend, info.disaggregation_transfer_path], 1
            )
    yield up
    if path.samples:
        yield path

    for name, description in _ENGINE_DESCRIPTIONS.items():
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        family = kind(f"twostroke_{name}", description, labels=labels)
        for rank, figures in zip(ranks, stats, strict=True):
            if figures is not None:
                family.add_metric(rank, getattr(figures, name))
        if family.samples:
            yield family
    if answered := [(rank, figures.timings) for rank, figures in zip(ranks, stats, strict=True) if figures]:
        yield from _timing_metrics(labels, answered)


def _timing_metrics(labels: list[str], replicas: list[tuple[list[str], Timings]]) -> Iterator[Metric]:
    by_stage = [*labels, "stage"]
    stages = [([*rank, stage], each) for rank, timings in replicas for stage, each in timings.stages.items()]
    requests = GaugeMetricFamily("twostroke_stage_reqs", "Requests that are in the stage", labels=by_stage)
    for values, each in stages:
        requests.add_metric(values, each.requests)
    yield requests
    stays = [(values, each.seconds) for values, each in stages]
    yield histogram("twostroke_stage_seconds", "How long requests stayed in the stage", by_stage, stays)
    gaps = [(rank, timings.token_gaps_s) for rank, timings in replicas]
    yield histogram("twostroke_inter_token_latency_seconds", "Each gap between two tokens", labels, gaps)
