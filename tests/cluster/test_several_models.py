"""One router serves two real models that differ in weights, tokenizer, chat template and defaults."""

import contextlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from support.models.chat_tokenizer import write_chat_tokenizer
from support.models.tiny_models import reference_tokens
from support.servers.clusters import CPU, STRICT, greedy, wait_until_healthy
from support.servers.processes import get_json, run, start, wait_until

pytestmark = pytest.mark.slow

ROLES = ("prefill", "decode")
MESSAGES = [{"role": "user", "content": "Name three rivers."}]
TOKENS = 8


def expected_chat(folder):
    """Returns transformers' prompt length and greedy text for the files that are in the folder now."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    answer = reference_tokens(str(folder), prompt, TOKENS)
    return len(prompt), tokenizer.decode(answer, skip_special_tokens=True)


def chat(router, name, **fields):
    body = {"model": name, "messages": MESSAGES, "max_tokens": TOKENS, "ignore_eos": True} | fields
    status, reply = router.post("/v1/chat/completions", body)
    assert (status, reply.get("model")) == (200, name), reply
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"]


def start_pair(stack, folder, name):
    flags = "--model", folder, "--served-model-name", name, *CPU, "--max-total-tokens", 1024
    flags += "--reasoning-parser", "none"
    return [stack.enter_context(start(role, *flags)) for role in ROLES]


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    """Starts a pair for each model, edits one model's template on disk, and only then starts the routers."""
    root = tmp_path_factory.mktemp("models")
    folders = {
        name: Path(shutil.copytree(tiny_model(family), root / name))
        for name, family in (("chat", "llama"), ("coder", "qwen2"))
    }
    write_chat_tokenizer(folders["coder"])
    (folders["coder"] / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    with contextlib.ExitStack() as stack:
        pairs = {name: start_pair(stack, folder, name) for name, folder in folders.items()}
        expected = {name: expected_chat(folder) for name, folder in folders.items()}
        flags = [
            word
            for pair in pairs.values()
            for role, worker in zip(ROLES, pair, strict=True)
            for word in (f"--{role}", worker.wait_ready().url)
        ]
        (folders["chat"] / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
        routers = [stack.enter_context(start("router", *flags, *own)) for own in (STRICT, ["--mini-lb"])]
        for router in routers:
            wait_until_healthy(router)
        yield SimpleNamespace(routers=routers, pairs=pairs, folders=folders, expected=expected, stack=stack)


def test_each_name_gets_its_own_models_answer(cluster):
    assert cluster.expected["chat"] != cluster.expected["coder"]
    for router in cluster.routers:
        assert [card["id"] for card in get_json(f"{router.url}/v1/models")["data"]] == ["chat", "coder"]
        for name in ("chat", "chat", "coder", "coder"):
            assert chat(router, name, temperature=0) == cluster.expected[name]
            answer = router.post("/generate", greedy([1, 2, 3], TOKENS) | {"model": name})[1]["output_ids"]
            assert answer == reference_tokens(str(cluster.folders[name]), [1, 2, 3], TOKENS)
        assert chat(router, "coder") == cluster.expected["coder"]  # its default top_k of 1 is greedy
        assert chat(router, "chat", seed=0) != cluster.expected["chat"]
        counts = [router.post("/tokenize", {"prompt": "<think>", "model": name}) for name in cluster.pairs]
        assert [reply["count"] for _, reply in counts] == [7, 1]
        assert router.post("/generate", greedy([1], 1) | {"model": "other"})[0] == 404


def test_the_doctor_says_that_workers_of_two_names_do_not_pair(cluster):
    prefill, decode = cluster.pairs["coder"][0], cluster.pairs["chat"][1]
    result = run("doctor", "--prefill", prefill.url, "--decode", decode.url)
    assert result.returncode == 1 and "'coder' on prefill, 'chat' on decode" in result.stdout


def test_edited_files_take_effect_with_new_workers_and_no_other_model_answers_meanwhile(cluster):
    folder = cluster.folders["chat"]
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    for worker in cluster.pairs["chat"]:
        worker.process.terminate()
    new_pair = start_pair(cluster.stack, folder, "chat")
    for worker in cluster.pairs["chat"]:
        worker.process.wait()
    for router in cluster.routers:
        assert router.post("/generate", greedy([1], 1) | {"model": "chat"})[0] == 503
        assert chat(router, "coder") == cluster.expected["coder"]
    expected = expected_chat(folder)
    assert expected[0] != cluster.expected["chat"][0]
    for router in cluster.routers:
        for role, worker in zip(ROLES, new_pair, strict=True):
            assert router.post("/workers", {"url": worker.wait_ready().url, "worker_type": role})[0] == 202
        wait_until(lambda router=router: get_json(f"{router.url}/readiness")["status"] == "ready")
        assert chat(router, "chat") == expected
