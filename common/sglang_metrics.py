"""Our figures again, under the names that dashboards made for SGLang read."""

from collections.abc import Iterable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from .messages import EngineStats, WorkerInfo

_API_FAMILIES = {
    "twostroke_requests": "sglang:num_requests",
    "twostroke_time_to_first_token_seconds": "sglang:time_to_first_token_seconds",
    "twostroke_time_per_output_token_seconds": "sglang:time_per_output_token_seconds",
    "twostroke_e2e_request_latency_seconds": "sglang:e2e_request_latency_seconds",
}


def api_twins(families: Iterable[Metric], model_name: str) -> Iterator[Metric]:
    for family in families:
        if name := _API_FAMILIES.get(family.name):
            twin = Metric(name, family.documentation, family.type)
            for sample in family.samples:
                labels = sample.labels | {"model_name": model_name}
                twin.add_sample(sample.name.replace(family.name, name), labels, sample.value)
            yield twin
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
            family = kind(f"sglang:{name}", description, labels=["model_name", "dp_rank"])
            families.setdefault(name, family).add_metric([info.served_model_name, str(info.dp_rank)], value)
    return families.values()


def _engine_figures(
    info: WorkerInfo, stats: EngineStats, tokens_per_s: float
) -> dict[str, tuple[str, float]]:
    cached, used = stats.prompt_tokens_cached_total, stats.kv_pages_held * info.page_size
    prompt = cached + stats.prompt_tokens_computed_total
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
    }
