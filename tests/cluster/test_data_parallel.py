"""Data-parallel replicas on both roles, with default addresses and ports, in an empty network namespace."""

import os
import re
import signal

import pytest

from support.models.tiny_models import random_prompts, reference_tokens
from support.servers.clusters import CPU, STRICT, generate, generate_together, sockets_in, wait_until_empty
from support.servers.processes import get_json, read_samples, start, wait_until
from support.system import namespaces

pytestmark = pytest.mark.system  # a network namespace

SIDE_PORTS = ["token_port", *(f"disaggregation_{kind}_port" for kind in ("bootstrap", "control", "transfer"))]


def by_replica(worker, name):
    samples = read_samples(worker.url, f"twostroke_{name}")
    return [samples[f'dp_rank="{rank}"'] for rank in range(2)]


def test_every_replica_gives_the_right_tokens_and_a_dead_one_ends_its_worker(tiny_model):
    model, prompts = tiny_model("qwen2"), random_prompts(*range(40, 48))
    expected = [reference_tokens(model, prompt, 10) for prompt in prompts]
    flags = ("--model", model, "--dp-size", 2, "--max-total-tokens", 1024)
    flags += ("--disaggregation-transfer-backend", "tcp")
    urls = ("--prefill", "http://127.0.0.1:7000", "--decode", "http://127.0.0.1:7001")
    with (
        namespaces.private() as host,
        host.entered(),
        start("prefill", *flags, *CPU, "--port", 7000) as prefill,
        start("decode", *flags, "--port", 7001, env={"CUDA_VISIBLE_DEVICES": ""}) as decode,
        start("router", *urls, *STRICT, "--port", 7002, "--policy", "round_robin") as router,
    ):
        infos = [
            get_json(f"{each.url}/server_info?dp_rank={k}") for each in (prefill, decode) for k in (0, 1)
        ]
        assert len({info["boot_id"] for info in infos}) == 4
        assert [info["disaggregation_bootstrap_port"] for info in infos].count(8998) == 1
        ports = {7000, 7001, 7002} | {info[name] for info in infos for name in SIDE_PORTS if info[name]}
        assert sockets_in(host, "listening") == {f"127.0.0.1:{port}" for port in ports}

        wait_until(lambda: router.metric("twostroke_worker_healthy") == 4)
        assert generate_together(router, prompts, 10) == expected
        assert by_replica(prefill, "generation_tokens_total") == [4, 4]
        assert by_replica(decode, "generation_tokens_total") == [4 * 9, 4 * 9]
        assert by_replica(decode, "prompt_tokens_computed_total") == [0, 0]
        assert read_samples(decode.url, "twostroke_kv_transfer_path") == {
            f'backend="tcp",dp_rank="{rank}",path="tcp"': 1 for rank in (0, 1)
        }

        assert [generate(decode, prompt, 10) for prompt in prompts[:2]] == expected[:2]
        assert by_replica(decode, "generation_tokens_total") == [4 * 9 + 10] * 2
        wait_until_empty(prefill, decode)

        os.kill(decode.engine_pid, signal.SIGKILL)
        assert decode.wait_exit() == 1
        assert re.search(
            r"error: the engine of replica \d was ended by signal 9", decode.log.splitlines()[-1]
        )
        assert "Traceback" not in prefill.log + decode.log + router.log
