"""Our figures again, under the names that dashboards made for SGLang read."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..config.telemetry import SGLANG_PREFIX
from ..protocol.engine import EngineStats
from ..protocol.worker_info import WorkerInfo
from .histograms import histogram

_REPLICA = ["model_name", "dp_rank"]
_QUEUES = {
    "num_grammar_queue_reqs": "grammar",
    "num_prefill_bootstrap_queue_reqs": "reservation",
    "num_prefill_inflight_queue_reqs": "transfer",
    "num_decode_prealloc_queue_reqs": "admission",
    "num_decode_transfer_queue_reqs": "receive",
}
_API_FAMILIES = {
    "twostroke_requests": "sglang:num_requests",
    "twostroke_time_to_first_token_seconds": "sglang:time_to_first_token_seconds",
    "twostroke_time_per_output_token_seconds": "sglang:time_per_output_token_seconds",
    "twostroke_e2e_request_latency_seconds": "sglang:e2e_request_latency_seconds",
}


def with_prefix(families: Sequence[Metric], prefix: str) -> Iterator[Metric]:
    """Renames the twins. One whose new name is one of ours gives way."""
    ours = {family.name for family in families if not family.name.startswith(SGLANG_PREFIX)}
    for family in families:
        if family.name in ours or prefix == SGLANG_PREFIX:
            yield family
        elif (name := prefix + family.name.removeprefix(SGLANG_PREFIX)) not in ours:
            yield _renamed(family, name, {})


def api_twins(families: Iterable[Metric], model_name: str) -> Iterator[Metric]:
    for family in families:
        if name := _API_FAMILIES.get(family.name):
            yield _renamed(family, name, {"model_name": model_name})
        if family.name == "twostroke_requests":
            aborted = CounterMetricFamily(
                "sglang:num_aborted_requests_total", "Requests that their client left", labels=["model_name"]
            )
            left = sum(sample.value for sample in family.samples if sample.labels["status"] == "499")
            aborted.add_metric([model_name], left)
            yield aborted


def engine_twins(replicas: Sequence[tuple[WorkerInfo, EngineStats, float]]) -> Iterable[Metric]:
    """Takes each replica that answered, with the tokens that it makes a second."""
    families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
    for info, stats, tokens_per_s in replicas:
        for name, (description, value) in _engine_figures(info, stats, tokens_per_s).items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"sglang:{name}", description, labels=_REPLICA)
            families.setdefault(name, family).add_metric([info.served_model_name, str(info.dp_rank)], value)
    return [*families.values(), *_histograms(replicas)] if replicas else []


def _renamed(family: Metric, name: str, more_labels: dict[str, str]) -> Metric:
    twin = Metric(name, family.documentation, family.type)
    for sample in family.samples:
        twin.add_sample(sample.name.replace(family.name, name), sample.labels | more_labels, sample.value)
    return twin


def _histograms(replicas: Sequence[tuple[WorkerInfo, EngineStats, float]]) -> Iterator[Metric]:
    each = [([info.served_model_name, str(info.dp_rank)], stats.timings) for info, stats, _ in replicas]
    queue = [(values, timings.stages["queue"].seconds) for values, timings in each]
    yield histogram("sglang:queue_time_seconds", "The wait for the scheduler", _REPLICA, queue)
    gaps = [(values, timings.token_gaps_s) for values, timings in each]
    yield histogram("sglang:inter_token_latency_seconds", "Each gap between two tokens", _REPLICA, gaps)
    sends = [(values, timings.stages["transfer"].seconds) for values, timings in each]
    yield histogram(
        "sglang:kv_transfer_latency_ms", "From a prompt's end to its last write", _REPLICA, sends, 1000
    )
    speeds = [(values, timings.transfers_gb_s) for values, timings in each]
    yield histogram("sglang:kv_transfer_speed_gb_s", "How fast each hand-off was sent", _REPLICA, speeds)
    stays = [
        ([*values, stage], it.seconds) for values, timings in each for stage, it in timings.stages.items()
    ]
    yield histogram("sglang:per_stage_req_latency_seconds", "Time in each stage", [*_REPLICA, "stage"], stays)


def _engine_figures(
    info: WorkerInfo, stats: EngineStats, tokens_per_s: float
) -> dict[str, tuple[str, float]]:
    cached, used = stats.prompt_tokens_cached_total, stats.kv_pages_held * info.page_size // info.kv_groups
    prompt = cached + stats.prompt_tokens_computed_total
    kept, drafts = stats.spec_accepted_tokens_total, stats.spec_drafts_total
    return {
        "prompt_tokens_total": ("Prompt tokens computed or found in the cache", prompt),
        "generation_tokens_total": ("Tokens sampled", stats.generation_tokens_total),
        "cached_tokens_total": ("Prompt tokens found in the cache", cached),
        "num_retracted_requests_total": ("Requests put back for lack of pages", stats.num_retractions_total),
        "num_transfer_failed_reqs_total": ("Hand-offs that failed", stats.kv_transfers_failed_total),
        "num_running_reqs": ("Requests running", stats.num_running_reqs),
        "num_queue_reqs": ("Requests waiting", stats.num_queue_reqs),
        "num_used_tokens": ("Tokens in the pages that are held", used),
        "max_total_num_tokens": ("Tokens in the pool", info.max_total_num_tokens),
        "token_usage": ("The share of the pool that is held", used / info.max_total_num_tokens),
        "cache_hit_rate": ("The share of all prompt tokens so far that were cached", cached / (prompt or 1)),
        "gen_throughput": ("Tokens sampled a second", tokens_per_s),
        "spec_accept_length": ("Tokens that each draft's step has brought", (kept + drafts) / (drafts or 1)),
        "spec_accept_rate": (
            "The share of drafted tokens kept",
            kept / (stats.spec_drafted_tokens_total or 1),
        ),
    } | {
        name: (f"Requests in the stage `{stage}`", stats.timings.stages[stage].requests)
        for name, stage in _QUEUES.items()
    }
