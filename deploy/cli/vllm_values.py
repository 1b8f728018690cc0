"""Converts the values of vLLM's flags to Twostroke's flags, for the `Converted` rules of `vllm_flags.py`.

Each function takes the flag's value and the values of all flags, by their long names. It raises `ValueError`
with the reason if the value has no equivalent.
"""

import json
from collections.abc import Mapping
from typing import Any

from ...common.net.address import Address, bare_host
from ...common.protocol.images import MAX_IMAGES
from .rules import expand_suffix

_SUFFIXES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_DEFAULT_BLOCK_SIZE = 16
_DEFAULT_MASTER_PORT = 29501
_TRANSFER_BACKENDS = {"NixlConnector": "nixl", "MooncakeConnector": "mooncake"}
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}


def context_length(value: str, _: Mapping[str, str]) -> list[str]:
    return [] if value.lower() in ("-1", "auto") else ["--context-length", expand_suffix(value, _SUFFIXES)]


def chunk_size(value: str, given: Mapping[str, str]) -> list[str]:
    is_chunked = "--no-enable-chunked-prefill" not in given
    return ["--chunked-prefill-size", expand_suffix(value, _SUFFIXES) if is_chunked else "-1"]


def pool_size(value: str, given: Mapping[str, str]) -> list[str]:
    block_size = _count(given, "--block-size", _DEFAULT_BLOCK_SIZE)
    return ["--max-total-tokens", str(_count(given, "--num-gpu-blocks-override", 0) * block_size)]


def host_tier_size(value: str, given: Mapping[str, str]) -> list[str]:
    try:
        gb_per_rank = float(value) * 2**30 / 10**9 / _count(given, "--tp-size", 1)
    except ValueError:
        raise ValueError("its value and the TP size must be numbers") from None
    return ["--enable-hierarchical-cache", "--hicache-size", f"{gb_per_rank:.4g}"]


def expert_parallel_size(_: str, given: Mapping[str, str]) -> list[str]:
    """vLLM's TP size is that of one DP rank, whereas `--tp-size` counts the ranks of all of them."""
    dp_size = _count(given, "--dp-size", 1)
    ranks = str(dp_size * _count(given, "--tp-size", 1))
    return ["--ep-size", ranks, *(["--tp-size", ranks, "--enable-dp-attention"] if dp_size > 1 else [])]


def all_to_all_backend(value: str, _: Mapping[str, str]) -> list[str]:
    return [] if value in ("naive", "allgather_reducescatter") else ["--moe-a2a-backend", "torch"]


def rendezvous_address(_: str, given: Mapping[str, str]) -> list[str]:
    host = bare_host(given.get("--master-addr", "127.0.0.1"))
    return ["--dist-init-addr", str(Address(host, _count(given, "--master-port", _DEFAULT_MASTER_PORT)))]


def sampling_defaults(value: str, _: Mapping[str, str]) -> list[str]:
    if value not in ("auto", "vllm"):
        raise ValueError("only the generation_config.json in the model's own folder is read")
    return ["--sampling-defaults", "model" if value == "auto" else "openai"]


def speculation(value: str, _: Mapping[str, str]) -> list[str]:
    config = parse_json_object(value)
    model = config.get("model")
    method = str(config.get("method") or _implied_speculative_method(str(model).lower()))
    path = ["--speculative-draft-model-path", str(model)] if model else []
    if method in ("ngram", "ngram_gpu"):
        words = ["--speculative-algorithm", "NGRAM"]
    elif method == "mtp" or method.endswith("_mtp"):  # such as `deepseek_mtp`, vLLM's former names
        words = ["--speculative-algorithm", "NEXTN", *path]
    elif method in ("eagle3", "draft_model") and model:
        words = ["--speculative-algorithm", "EAGLE3" if method == "eagle3" else "STANDALONE", *path]
    else:
        raise ValueError(
            "the only methods are `mtp` and `ngram`, and `eagle3` and `draft_model` with a `model`"
        )
    tokens = config.get("num_speculative_tokens")
    return words if tokens is None else [*words, "--speculative-num-steps", str(tokens)]


def _implied_speculative_method(model: str) -> str:
    """Returns the method that vLLM takes from the name in `model`, if the configuration states none."""
    if model in ("ngram", "[ngram]"):
        return "ngram"
    return "eagle3" if "eagle3" in model else "draft_model"


def disaggregation(value: str, _: Mapping[str, str]) -> list[str]:
    config = parse_json_object(value)
    backend = _TRANSFER_BACKENDS.get(str(config.get("kv_connector")))
    if backend is None:
        raise ValueError(
            "only NixlConnector and MooncakeConnector have one; use `twostroke prefill` and "
            "`twostroke decode` to disaggregate, or --enable-hierarchical-cache to offload the KV cache"
        )
    role = _ROLES.get(str(config.get("kv_role")))
    return ["--disaggregation-transfer-backend", backend, *(["--disaggregation-mode", role] if role else [])]


def image_limit(value: str, _: Mapping[str, str]) -> list[str]:
    limit = parse_json_object(value).get("image")
    if (count := limit.get("count") if isinstance(limit, dict) else limit) is None:
        return []
    if type(count) is not int or count < 0:
        raise ValueError("its `image` must be a count")
    return ["--max-images-per-request", str(min(count, MAX_IMAGES))] if count else ["--language-model-only"]


def _count(given: Mapping[str, str], flag: str, default: int) -> int:
    text = given.get(flag, str(default))
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise ValueError(f"{flag} must be a positive integer")
    return int(text)


def parse_json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(config := json.loads(text), dict):
            return config
    except (ValueError, RecursionError):
        pass
    raise ValueError("its value must be a JSON object")
