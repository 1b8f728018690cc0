"""In deterministic mode and bf16, a cluster gives the bits of one idle worker, also after a failover."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.models.tiny_models import write_draft_of
from support.servers.clusters import CPU, SPLIT, greedy, info_of, kv_bytes, wait_until_healthy
from support.servers.processes import start, wait_until
from support.servers.replies import GENERATE, ask, body_of

pytestmark = pytest.mark.slow

MODE = "--enable-deterministic-inference"
TEXT = "Prefill and decode run on separate workers, and the KV cache moves between them."
BODIES = [
    body_of(GENERATE, prompt=prompt, max_tokens=12, ignore_eos=True, **fields)
    for prompt, fields in (
        (TEXT, {"temperature": 0, "logprobs": 5, "echo": True}),
        (TEXT + " Why?", {"temperature": 0.8, "top_p": 0.9, "seed": 1, "n": 2, "logprobs": 0}),
        ("a", {"temperature": 1, "seed": 2, "frequency_penalty": 0.5, "logprobs": 2}),
    )
]


@pytest.fixture(scope="module")
def servers(tiny_model, tmp_path_factory):
    """The cluster's second decode worker is in the default mode, and its first one speculates."""
    model = tiny_model("qwen3_moe")
    draft = write_draft_of(model, tmp_path_factory.mktemp("draft"))
    commands = {
        "alone": ("serve", MODE, "--disable-radix-cache"),
        "prefill": ("prefill", MODE, "--chunked-prefill-size", 23, "--cpu-threads", 2),
        "decode": (
            "decode",
            MODE,
            "--speculative-algorithm",
            "STANDALONE",
            "--speculative-draft-model",
            draft,
        ),
        "default": ("decode",),
    }
    flags = "--model", model, "--dtype", "bfloat16", "--max-total-tokens", 1024, *CPU
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(start(role, *flags, *own)) for name, (role, *own) in commands.items()
        }
        pools = [each for name in ("decode", "default") for each in ("--decode", started[name].url)]
        router = stack.enter_context(start("router", "--prefill", started["prefill"].url, *pools, *SPLIT))
        wait_until_healthy(router.wait_ready())
        yield started | {"router": router}


def answer(server, body, **options):
    """Returns the tokens and the logprobs of each sample."""
    choices = ask(server, GENERATE, body, **options)["choices"]
    return [{key: each[key] for key in each if key.endswith(("_ids", "_logprobs"))} for each in choices]


def test_a_hand_off_a_cached_prefix_and_speculation_change_no_bit(servers):
    expected = [answer(servers["alone"], body) for body in BODIES]
    assert all(len(sample["output_token_logprobs"]) == 12 for samples in expected for sample in samples)

    def has_cached_and_speculated():
        """On a busy machine speculation may pause itself, so this may take several calls."""
        with ThreadPoolExecutor(len(BODIES)) as threads:
            assert list(threads.map(lambda body: answer(servers["router"], body), BODIES)) == expected
        accepted = servers["decode"].metric("twostroke_spec_accepted_tokens_total")
        return accepted and servers["prefill"].metric("twostroke_prompt_tokens_cached_total")

    wait_until(has_cached_and_speculated, 120)
    assert kv_bytes(servers["decode"]) and not kv_bytes(servers["default"])


def test_workers_in_different_modes_refuse_each_other_whatever_router_pairs_them(servers):
    prefill = info_of(servers["prefill"])
    assert "TP 1" in prefill["deterministic"] and info_of(servers["default"])["deterministic"] is None
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": prefill["disaggregation_bootstrap_port"]}
    status, reply = servers["default"].post(GENERATE, greedy([1, 2, 3], 2) | room | {"bootstrap_room": 7})
    assert status == 503
    assert f"{MODE} is on ({prefill['deterministic']}) on prefill and off on decode" in str(reply)


def test_a_failover_changes_no_bit_and_stays_in_the_mode(servers):
    """This runs last, because it kills the decode worker. The prefill worker then finishes the request."""
    body = body_of(GENERATE, prompt=TEXT, max_tokens=150, ignore_eos=True, temperature=1, seed=3, logprobs=2)

    def kill_decode_midway(events):
        for index, event in enumerate(events):
            if index == 3:
                servers["decode"].kill()
            yield event

    moved = answer(servers["router"], body, stream=True, watch=kill_decode_midway)
    assert moved == answer(servers["alone"], body)
    assert servers["router"].metric("twostroke_retries_total") == 1
