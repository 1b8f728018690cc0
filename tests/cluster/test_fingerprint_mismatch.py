"""Workers with different fingerprints are never paired, while matching pairs behind the same router serve."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support.models.tiny_models import random_prompts, reference_tokens
from support.servers.clusters import (
    CPU,
    NO_HANDOFF_TIMEOUT,
    STRICT,
    generate,
    greedy,
    info_of,
    wait_until_empty,
    wait_until_healthy,
)
from support.servers.processes import run, start, wait_until

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def revisions(tiny_model, tmp_path_factory):
    """Returns two checkpoints that differ in one tensor, the chat template and the ids of two tokens."""
    altered = shutil.copytree(tiny_model("llama"), tmp_path_factory.mktemp("altered") / "model")
    for path in Path(altered).glob("*.safetensors"):
        tensors, name = load_file(path), "model.layers.0.self_attn.v_proj.weight"
        if name in tensors:
            save_file(tensors | {name: -tensors[name]}, path, {"format": "pt"})
    Path(altered, "chat_template.jinja").write_text("{{ messages[0].content }} Answer:")
    tokenizer = json.loads(Path(altered, "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["H"], vocab["i"] = vocab["i"], vocab["H"]
    Path(altered, "tokenizer.json").write_text(json.dumps(tokenizer))
    return tiny_model("llama"), str(altered)


@pytest.fixture(scope="module")
def workers(revisions):
    old, new = revisions
    kinds = {
        "old prefill": (old,),
        "old decode": (old,),
        "new prefill": (new,),
        "new decode": (new,),
        "bfloat16 prefill": (old, "--dtype", "bfloat16"),
        "float16 decode": (old, "--dtype", "float16", "--page-size", 32),
    }
    flags = (*CPU, *NO_HANDOFF_TIMEOUT, "--max-total-tokens", 1024, "--served-model-name", "one-name")
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(start(name.split()[1], *flags, "--model", *own))
            for name, own in kinds.items()
        }
        yield {name: worker.wait_ready() for name, worker in started.items()}


def router_for(workers, *names):
    flags = [word for name in names for word in (f"--{name.split()[1]}", workers[name].url)]
    return start("router", "--policy", "round_robin", *STRICT, *flags)


@pytest.mark.parametrize(
    ("prefill", "decode", "reasons"),
    [
        ("old prefill", "new decode", ["weights is "]),
        (
            "bfloat16 prefill",
            "float16 decode",
            [
                "dtype is bfloat16 on prefill and float16 on decode",
                "page_size is 16 on prefill and 32 on decode",
            ],
        ),
    ],
)
def test_the_workers_refuse_each_other_whatever_router_pairs_them(workers, prefill, decode, reasons):
    prefill, decode = workers[prefill], workers[decode]
    port, sent = info_of(prefill)["disaggregation_bootstrap_port"], "twostroke_kv_transfer_bytes_total"
    before = prefill.metric(sent)
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 7}
    status, answer = decode.post("/generate", greedy([1, 2, 3], 2) | room)
    assert status == 503 and all(reason in str(answer) for reason in reasons)
    doctor = run("doctor", "--prefill", prefill.url, "--decode", decode.url)
    assert doctor.returncode == 1 and "FAIL  Fingerprints" in doctor.stdout
    assert all(words in doctor.stdout for words in (*reasons, "start both with the same model"))
    assert prefill.metric(sent) == before
    wait_until_empty(prefill, decode)


def test_a_router_with_no_matching_pair_reports_both_fingerprints(workers):
    with router_for(workers, "bfloat16 prefill", "float16 decode") as router:

        def refusal():
            status, answer = router.post("/generate", greedy([1, 2, 3], 2))
            assert status == 503
            return answer["error"]["message"]

        message = wait_until(lambda: "the fingerprints differ" in (text := refusal()) and text)
    assert "bfloat16, page size 16" in message and " float16, page size 32" in message


def test_during_a_rollout_every_answer_comes_from_one_revision(workers, revisions):
    (prompt,) = random_prompts(50)
    baselines = {tuple(reference_tokens(model, prompt, 12)) for model in revisions}
    assert len(baselines) == 2
    with router_for(
        workers, "old prefill", "new prefill", "float16 decode", "new decode", "old decode"
    ) as router:
        wait_until_healthy(router)
        assert {tuple(generate(router, prompt, 12)) for _ in range(8)} == baselines
        assert {chat(router) for _ in range(4)} == {reference_chat(model) for model in revisions}


def chat(router):
    body = {"messages": MESSAGES, "max_tokens": 12, "temperature": 0, "ignore_eos": True}
    _, answer = router.post("/v1/chat/completions", body)
    return answer["usage"]["prompt_tokens"], answer["choices"][0]["message"]["content"]


def reference_chat(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    return len(prompt), tokenizer.decode(reference_tokens(model, prompt, 12), skip_special_tokens=True)
