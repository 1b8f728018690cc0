"""Real workers switch roles and are cordoned under load, with retries and fallback turned off."""

import contextlib
import itertools
import operator
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.models.tiny_models import random_prompts, reference_tokens
from support.servers.clusters import (
    CPU,
    STRICT,
    free_port,
    generate,
    info_of,
    stream,
    wait_until_empty,
    workers_of,
)
from support.servers.processes import start, wait_until
from support.servers.replies import assert_error

pytestmark = pytest.mark.slow

CLIENTS, ANSWER, LONG_ANSWER = 4, 4, 120
COMPUTED, SAMPLED = "twostroke_prompt_tokens_computed_total", "twostroke_generation_tokens_total"
CUDA_IPC = ("--device", "cuda", "--gpu-id-step", 0, "--disaggregation-transfer-backend", "cuda-ipc")


@contextlib.contextmanager
def load(router, model):
    """Runs clients that check every answer.

    Yields a function that waits for more answers from each client.
    """
    prompts = random_prompts(1, 16, 17, 40, 75, 100, 130)
    expected = [reference_tokens(model, prompt, ANSWER) for prompt in prompts]
    answers, ending = [0] * CLIENTS, threading.Event()

    def client(number):
        for turn in itertools.takewhile(lambda _: not ending.is_set(), itertools.count(number)):
            assert generate(router, prompts[turn % len(prompts)], ANSWER) == expected[turn % len(prompts)]
            answers[number] += 1

    def wait_for_answers(count):
        goals = [each + count for each in answers]
        wait_until(lambda: any(each.done() for each in clients) or all(map(operator.ge, answers, goals)), 120)
        assert not any(each.result() for each in clients if each.done())  # raises a client's error

    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(client, number) for number in range(CLIENTS)]
        try:
            yield wait_for_answers
        finally:
            ending.set()
        for each in clients:
            each.result()


def identities(workers):
    """Returns each worker's boot id and process ids, which change only if it restarts."""
    return [(info_of(each)["boot_id"], {process.pid for process in each.descendants()}) for each in workers]


@pytest.mark.parametrize(
    "device", [CPU, pytest.param(CUDA_IPC, marks=pytest.mark.gpu)], ids=["tcp", "cuda-ipc"]
)
def test_roles_switch_both_ways_under_load_with_no_failed_request(tiny_model, tmp_path, device):
    model, bootstrap_port = tiny_model("qwen3"), free_port()
    folder = shutil.copytree(model, tmp_path / "model")
    flags = ("--model", folder, *device, "--max-total-tokens", 2048, "--chunked-prefill-size", 50)
    flags += ("--disaggregation-enable-kv-checksum",)
    with contextlib.ExitStack() as stack:
        router = stack.enter_context(start("router", *STRICT, "--policy", "round_robin"))
        own = (
            ("prefill", "--tp-size", 2),
            ("prefill", "--dp-size", 2),
            ("decode", "--disaggregation-bootstrap-port", bootstrap_port),
        )
        workers = tp2, prefill, decode = [
            stack.enter_context(start(*each, *flags, "--pdlb-url", router.url)) for each in own
        ]
        wait_until(lambda: all(each.url for each in workers) and num_healthy(router) == 4, 240)
        before = identities(workers)
        for weights in folder.glob("*.safetensors"):
            weights.rename(weights.with_suffix(".gone"))

        def admin(worker, action, **body):
            return router.post(f"/workers/{worker.url}/{action}", body)

        def switch(worker, role):
            assert admin(worker, "role", role=role)[0] == 200

        def observed_roles():
            """Returns the role that each worker is seen to play from now on, or False for an idle one."""
            wait_for_answers(1)
            counts = [(each.metric(COMPUTED), each.metric(SAMPLED)) for each in workers]
            wait_for_answers(2)
            return [
                "prefill" if each.metric(COMPUTED) > computed else each.metric(SAMPLED) > sampled and "decode"
                for each, (computed, sampled) in zip(workers, counts, strict=True)
            ]

        with load(router, model) as wait_for_answers:
            assert observed_roles() == ["prefill", "prefill", "decode"]
            assert_error(admin(decode, "role", role="prefill"), 409, "the router has no decode worker")
            with stream(router, [1, 2, 3], LONG_ANSWER) as events:
                next(events)
                switch(tp2, "decode")
                with socket.create_server(("127.0.0.1", bootstrap_port)):
                    assert_error(admin(decode, "role", role="prefill"), 409, f"port {bootstrap_port} on")
                switch(decode, "prefill")
                switch(prefill, "decode")
                assert observed_roles() == ["decode", "decode", "prefill"]
                assert [info_of(each)["role"] for each in workers] == ["decode", "decode", "prefill"]
                assert admin(tp2, "cordon")[0] == 200
                streamed = list(events)[-1]["output_ids"]
            assert observed_roles() == [False, "decode", "prefill"]
            assert admin(tp2, "uncordon")[0] == 200
            switch(tp2, "prefill")
            for role in ["decode", "prefill"] * 5 + ["decode"]:
                switch(decode, role)
            switch(prefill, "prefill")
            assert observed_roles() == ["prefill", "prefill", "decode"]

        assert streamed == reference_tokens(model, [1, 2, 3], LONG_ANSWER)
        wait_until_empty(*workers)
        assert identities(workers) == before
        assert [each.metric("twostroke_kv_transfers_failed_total") for each in workers] == [0] * 3
        assert router.metric("twostroke_unsplit_requests_total") == 0
        assert not any("Traceback" in each.log or "has left" in each.log for each in (router, *workers))


def num_healthy(router):
    return sum(each["is_healthy"] for each in workers_of(router))
