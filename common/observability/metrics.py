"""Builds the Prometheus metrics of `GET /metrics`, for routers and workers.

The API server's own metrics are kept in `ApiMetrics`. An engine's are built at each scrape from its
`EngineStats`. Many are exported a second time under SGLang's names, so that SGLang's dashboards work; those
copies are called aliases here.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import get_args, get_type_hints

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from ..config.telemetry import SGLANG_PREFIX
from ..protocol.engine import EngineStats, ExpertStats
from ..protocol.worker_info import WorkerInfo
from .request_timing import BUCKETS, HistogramData, Timings

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_MODEL = "twostroke_model"
_ENGINE_DESCRIPTIONS = {
    name: get_args(hint)[1].description
    for name, hint in get_type_hints(EngineStats, include_extras=True).items()
    if name not in ("timings", "experts")
}

_SGLANG_LABELS = ["model_name", "dp_rank"]
_SGLANG_QUEUE_STAGES = {
    "num_grammar_queue_reqs": "grammar",
    "num_prefill_bootstrap_queue_reqs": "reservation",
    "num_prefill_inflight_queue_reqs": "transfer",
    "num_decode_prealloc_queue_reqs": "admission",
    "num_decode_transfer_queue_reqs": "receive",
}
_SGLANG_API_NAMES = {
    "twostroke_requests": "sglang:num_requests",
    "twostroke_time_to_first_token_seconds": "sglang:time_to_first_token_seconds",
    "twostroke_time_per_output_token_seconds": "sglang:time_per_output_token_seconds",
    "twostroke_e2e_request_latency_seconds": "sglang:e2e_request_latency_seconds",
}


class ApiMetrics:
    """The request metrics of an API server. Each is updated once per request, and never per token."""

    def __init__(self, alias_prefix: str) -> None:
        self._alias_prefix = alias_prefix
        disable_created_metrics()  # type: ignore[no-untyped-call]  # drops the `_created` series
        self._registry = CollectorRegistry()
        self._by_model: dict[str, ApiMetrics] = {}
        self.requests = Counter(
            "twostroke_requests_total",
            "Finished generation requests; status 499 means that the client disconnected",
            ["route", "status"],
            registry=self._registry,
        )
        self.in_flight = Gauge(
            "twostroke_requests_in_flight", "Requests being read or answered", registry=self._registry
        )
        self.tokenize_s = self._add_histogram("tokenize", "Time to read and tokenise a request")
        self.ttft_s = self._add_histogram("time_to_first_token", "Time to first token (TTFT)")
        self.tpot_s = self._add_histogram("time_per_output_token", "The mean ITL of each answer (TPOT)")
        self.latency_s = self._add_histogram("e2e_request_latency", "Time from arrival to the last token")

    def render(self, others: Iterable[Metric]) -> bytes:
        """Returns the body of `GET /metrics`. It has the API's aliases if `others` has a `model_metric`."""
        native, aliases = [*self._registry.collect(), *others], []
        if model := next((family for family in native if family.name == _MODEL), None):
            names = [sample.labels["model_name"] for sample in model.samples]
            aliases = [*_api_aliases(native, names[0])] if len(names) == 1 else self._aliases_by_model(names)
        return generate_latest(_Snapshot(list(_with_prefix(native + aliases, self._alias_prefix))))

    def for_model(self, name: str) -> "ApiMetrics":
        """Returns separate metrics for one model. The aliases need them if a router serves several models."""
        if name not in self._by_model:
            self._by_model[name] = ApiMetrics(self._alias_prefix)
        return self._by_model[name]

    def _aliases_by_model(self, names: list[str]) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for name in names:
            for alias in _api_aliases(self.for_model(name)._registry.collect(), name):
                if merged.setdefault(alias.name, alias) is not alias:
                    merged[alias.name].samples += alias.samples
        return list(merged.values())

    def _add_histogram(self, name: str, text: str) -> Histogram:
        return Histogram(f"twostroke_{name}_seconds", text, buckets=BUCKETS, registry=self._registry)


@dataclass
class _Snapshot(Collector):
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def model_metric(can_serve: Mapping[str, bool]) -> Metric:
    """Returns the gauge that says, for each served model name, whether the model can be served now."""
    models = GaugeMetricFamily(_MODEL, "1 if the model can be served", labels=["model_name"])
    for name, is_served in can_serve.items():
        models.add_metric([name], int(is_served))
    return models


def engine_metrics(infos: Sequence[WorkerInfo], stats: Sequence[EngineStats | None]) -> Iterator[Metric]:
    """Yields the engines' metrics. `infos` and `stats` have one entry for each replica.

    A replica that did not answer the scrape has no values, rather than stale ones. Replicas are labelled and
    not summed, because a summed counter would fall whenever one of them missed a scrape.
    """
    labels = ["dp_rank"] if len(infos) > 1 else []
    ranks = [[str(rank)] if labels else [] for rank in range(len(infos))]

    up = GaugeMetricFamily("twostroke_engine_up", "1 if the engine answered this scrape", labels=labels)
    path = GaugeMetricFamily(
        "twostroke_kv_transfer_path", "The transport of KV pages", labels=[*labels, "backend", "path"]
    )
    for rank, info, reported in zip(ranks, infos, stats, strict=True):
        up.add_metric(rank, int(reported is not None))
        backend, transfer_path = info.disaggregation_transfer_backend, info.disaggregation_transfer_path
        if backend and transfer_path:
            path.add_metric([*rank, backend, transfer_path], 1)
    yield up
    if path.samples:
        yield path

    answered = [(rank, reported) for rank, reported in zip(ranks, stats, strict=True) if reported]
    if not answered:
        return
    for name, description in _ENGINE_DESCRIPTIONS.items():
        family = _counter_or_gauge(f"twostroke_{name}", description, labels)
        for rank, reported in answered:
            family.add_metric(rank, getattr(reported, name))
        yield family
    yield from _timing_metrics(labels, [(rank, reported.timings) for rank, reported in answered])
    if experts := [(rank, reported.experts) for rank, reported in answered if reported.experts]:
        yield from _expert_metrics(labels, experts)


def _counter_or_gauge(name: str, text: str, labels: list[str]) -> CounterMetricFamily | GaugeMetricFamily:
    return (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, text, labels=labels)


def _expert_metrics(labels: list[str], replicas: list[tuple[list[str], ExpertStats]]) -> Iterator[Metric]:
    tokens = CounterMetricFamily(
        "twostroke_expert_tokens_total",
        "Tokens routed to each expert, summed over the MoE layers",
        labels=[*labels, "expert"],
    )
    sent = CounterMetricFamily(
        "twostroke_moe_sent_bytes_total",
        "Bytes that an attention rank's first TP rank has sent in dispatch and combine",
        labels=[*labels, "path"],
    )
    overlapped = CounterMetricFamily(
        "twostroke_overlapped_steps_total", "Steps that used two-batch overlap", labels=labels
    )
    for rank, stats in replicas:
        overlapped.add_metric(rank, stats.overlapped_steps)
        for expert, count in enumerate(stats.tokens):
            tokens.add_metric([*rank, str(expert)], count)
        for path, count in stats.sent_bytes.items():
            sent.add_metric([*rank, path], count)
    yield from (tokens, sent, overlapped)


def _timing_metrics(labels: list[str], replicas: list[tuple[list[str], Timings]]) -> Iterator[Metric]:
    by_stage = [*labels, "stage"]
    stages = [([*rank, stage], each) for rank, timings in replicas for stage, each in timings.stages.items()]
    requests = GaugeMetricFamily("twostroke_stage_reqs", "Requests in each stage", labels=by_stage)
    for values, each in stages:
        requests.add_metric(values, each.requests)
    yield requests
    durations = [(values, each.seconds) for values, each in stages]
    yield _histogram("twostroke_stage_seconds", "Time spent in each stage", by_stage, durations)
    itls = [(rank, timings.token_gaps_s) for rank, timings in replicas]
    yield _histogram("twostroke_inter_token_latency_seconds", "Inter-token latency (ITL)", labels, itls)


def _histogram(
    name: str,
    description: str,
    labels: Sequence[str],
    series: Iterable[tuple[Sequence[str], HistogramData]],
    scale: float = 1,
) -> HistogramMetricFamily:
    """Converts an engine's histograms for Prometheus. Each entry of `series` starts with its label values.

    `scale` multiplies the bucket edges and the sum, such as by 1,000 for milliseconds.
    """
    family = HistogramMetricFamily(name, description, labels=labels)
    edges = [*(floatToGoString(round(edge * scale, 9)) for edge in BUCKETS), "+Inf"]  # type: ignore[no-untyped-call]
    for values, data in series:
        family.add_metric(values, list(zip(edges, accumulate(data.counts), strict=True)), data.total * scale)
    return family


def _with_prefix(families: Sequence[Metric], prefix: str) -> Iterator[Metric]:
    """Gives the aliases the `--metrics-prefix`. An alias is dropped if a native metric has its new name."""
    ours = {family.name for family in families if not family.name.startswith(SGLANG_PREFIX)}
    for family in families:
        if family.name in ours or prefix == SGLANG_PREFIX:
            yield family
        elif (name := prefix + family.name.removeprefix(SGLANG_PREFIX)) not in ours:
            yield _renamed(family, name, {})


def _api_aliases(families: Iterable[Metric], model_name: str) -> Iterator[Metric]:
    """Yields the aliases of the API server's metrics, with the label `model_name`."""
    for family in families:
        if name := _SGLANG_API_NAMES.get(family.name):
            yield _renamed(family, name, {"model_name": model_name})
        if family.name == "twostroke_requests":
            aborted = CounterMetricFamily(
                "sglang:num_aborted_requests_total", "Requests aborted by the client", labels=["model_name"]
            )
            num_aborted = sum(sample.value for sample in family.samples if sample.labels["status"] == "499")
            aborted.add_metric([model_name], num_aborted)
            yield aborted


def sglang_engine_metrics(replicas: Sequence[tuple[WorkerInfo, EngineStats, float]]) -> Iterable[Metric]:
    """Returns the engines' aliases. Each entry is a replica that answered, with its tokens per second."""
    families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for info, stats, tokens_per_s in replicas:
        for name, (description, value) in _sglang_engine_values(info, stats, tokens_per_s).items():
            family = _counter_or_gauge(f"sglang:{name}", description, _SGLANG_LABELS)
            families.setdefault(name, family).add_metric([info.served_model_name, str(info.dp_rank)], value)
    return [*families.values(), *_sglang_histograms(replicas)] if replicas else []


def _renamed(family: Metric, name: str, more_labels: dict[str, str]) -> Metric:
    alias = Metric(name, family.documentation, family.type)
    for sample in family.samples:
        alias.add_sample(sample.name.replace(family.name, name), sample.labels | more_labels, sample.value)
    return alias


def _sglang_histograms(replicas: Sequence[tuple[WorkerInfo, EngineStats, float]]) -> Iterator[Metric]:
    each = [([info.served_model_name, str(info.dp_rank)], stats.timings) for info, stats, _ in replicas]
    queue = [(values, timings.stages["queue"].seconds) for values, timings in each]
    yield _histogram("sglang:queue_time_seconds", "Time in the scheduler's queue", _SGLANG_LABELS, queue)
    itls = [(values, timings.token_gaps_s) for values, timings in each]
    yield _histogram("sglang:inter_token_latency_seconds", "Inter-token latency (ITL)", _SGLANG_LABELS, itls)
    transfers = [(values, timings.stages["transfer"].seconds) for values, timings in each]
    yield _histogram(
        "sglang:kv_transfer_latency_ms",
        "KV transfer time after prefill ends",
        _SGLANG_LABELS,
        transfers,
        1000,
    )
    speeds = [(values, timings.transfers_gb_s) for values, timings in each]
    yield _histogram("sglang:kv_transfer_speed_gb_s", "The speed of each KV transfer", _SGLANG_LABELS, speeds)
    durations = [
        ([*values, stage], it.seconds) for values, timings in each for stage, it in timings.stages.items()
    ]
    yield _histogram(
        "sglang:per_stage_req_latency_seconds", "Time in each stage", [*_SGLANG_LABELS, "stage"], durations
    )


def _sglang_engine_values(
    info: WorkerInfo, stats: EngineStats, tokens_per_s: float
) -> dict[str, tuple[str, float]]:
    """Returns the help text and the value of each counter and gauge, by SGLang's name."""
    cached, used = stats.prompt_tokens_cached_total, stats.kv_pages_held * info.page_size // info.kv_groups
    prompt = cached + stats.prompt_tokens_computed_total
    accepted, drafts = stats.spec_accepted_tokens_total, stats.spec_drafts_total
    drafted = stats.spec_drafted_tokens_total or 1
    return {
        "prompt_tokens_total": ("Prompt tokens computed or found in a cache", prompt),
        "generation_tokens_total": ("Tokens sampled", stats.generation_tokens_total),
        "cached_tokens_total": ("Prompt tokens found in a cache", cached),
        "num_retracted_requests_total": ("Requests retracted for lack of pages", stats.num_retractions_total),
        "num_transfer_failed_reqs_total": ("Hand-offs that failed", stats.kv_transfers_failed_total),
        "num_running_reqs": ("Requests running", stats.num_running_reqs),
        "num_queue_reqs": ("Requests waiting", stats.num_queue_reqs),
        "num_used_tokens": ("Tokens in held KV pages", used),
        "max_total_num_tokens": ("The KV pool's capacity in tokens", info.max_total_num_tokens),
        "token_usage": ("The held share of the KV pool", used / info.max_total_num_tokens),
        "cache_hit_rate": ("The cached share of all prompt tokens since start-up", cached / (prompt or 1)),
        "gen_throughput": ("Tokens sampled per second", tokens_per_s),
        "spec_accept_length": ("Mean tokens per verified draft", (accepted + drafts) / (drafts or 1)),
        "spec_accept_rate": ("The accepted share of draft tokens", accepted / drafted),
    } | {
        name: (f"Requests in the stage `{stage}`", stats.timings.stages[stage].requests)
        for name, stage in _SGLANG_QUEUE_STAGES.items()
    }
