"""The router uses the tokenizer, chat template and defaults that its workers have loaded."""

import shutil
from pathlib import Path

import pytest

from support.harness.dispatcher import DispatchHarness, worker
from support.servers.fake_servers import next_submit
from support.servers.processes import get_json, wait_until
from twostroke.common.api.text.tokenizer import load_tokenizer, restore_tokenizer
from twostroke.common.api.worker import app as worker_api
from twostroke.common.config.api import ApiOptions, SamplingDefaults
from twostroke.common.errors import SetupError
from twostroke.common.protocol.worker_info import WorkerInfo

ROLES = ("prefill", "decode")
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}


@pytest.fixture
def folder(tiny_tokenizer, tmp_path):
    return Path(shutil.copytree(tiny_tokenizer, tmp_path / "model"))


def set_prompt_length(folder, tokens):
    (folder / "chat_template.jinja").write_text(f"{{{{ messages[0].content[:{tokens}] }}}}")


def prompt_length(router, **fields):
    status, reply = router.post("/v1/chat/completions", CHAT | fields)
    assert status == 200, reply
    return reply["usage"]["prompt_tokens"]


def start_pair(servers, folder, **fields):
    return [servers.worker(role, tokenizer_path=str(folder), **fields) for role in ROLES]


def wait_for_workers(router):
    wait_until(lambda: all(each["is_healthy"] for each in get_json(f"{router.url}/workers")["workers"]))
    return router


def replace_worker(servers, router, old, folder):
    role = old.engine.info.role
    new = servers.worker(role, tokenizer_path=str(folder))
    assert router.call("POST", "/workers", {"url": new.url, "worker_type": role})[0] == 202
    wait_for_workers(router)
    assert router.call("DELETE", f"/workers/{old.url}")[0] == 202


@pytest.fixture
def older_release(monkeypatch):
    """Workers leave the digest of their tokenizer out of `/server_info`, as those of older releases do."""
    replace = worker_api.msgspec.structs.replace

    def without_digest(struct, **fields):
        return replace(
            struct, **fields | ({"tokenizer_digest": None} if isinstance(struct, WorkerInfo) else {})
        )

    monkeypatch.setattr(worker_api.msgspec.structs, "replace", without_digest)


@pytest.mark.parametrize("release", ["this", "older"])
def test_an_edited_template_takes_effect_as_workers_are_replaced_one_at_a_time(
    servers, folder, release, request
):
    if release == "older":
        request.getfixturevalue("older_release")
    set_prompt_length(folder, 2)
    prefill, decode = start_pair(servers, folder)
    router = servers.router([prefill], [decode], disable_single_role_fallback=True).wait_ready()
    set_prompt_length(folder, 3)
    assert prompt_length(router) == 2
    replace_worker(servers, router, decode, folder)
    assert prompt_length(router) == 2  # the only pair has the prefill worker's template
    replace_worker(servers, router, prefill, folder)
    assert prompt_length(router) == 3


def test_a_router_that_joins_later_ignores_what_has_happened_to_the_folder(servers, folder):
    set_prompt_length(folder, 2)
    prefill, decode = start_pair(servers, folder)
    set_prompt_length(folder, 3)
    assert prompt_length(servers.router([prefill], [decode]).wait_ready()) == 2
    shutil.rmtree(folder)
    assert prompt_length(servers.router([prefill], [decode]).wait_ready()) == 2


def test_the_routers_own_tokenizer_holds_until_it_has_a_second_model(servers, folder, caplog):
    set_prompt_length(folder, 2)
    chat = start_pair(servers, folder, served_model_name="chat")
    set_prompt_length(folder, 3)
    coder = start_pair(servers, folder, served_model_name="coder")
    set_prompt_length(folder, 4)
    router = servers.router(chat[:1], chat[1:], tokenizer_path=str(folder)).wait_ready()
    assert prompt_length(router) == 4 and "replaces the different tokenizer" in caplog.text
    for role, each in zip(ROLES, coder, strict=True):
        assert router.call("POST", "/workers", {"url": each.url, "worker_type": role})[0] == 202
    wait_for_workers(router)
    assert [prompt_length(router, model=name) for name in ("chat", "coder")] == [2, 3]


def test_an_older_workers_tokenizer_comes_from_the_flag_or_from_a_peer(
    servers, older_release, tiny_tokenizer, tmp_path, caplog
):
    prefill, decode = start_pair(servers, missing := tmp_path / "missing")
    router = servers.router([prefill], [decode])
    wait_until(lambda: str(missing) in str(router.call("GET", "/readiness")[1]))
    assert prompt_length(servers.router([prefill], [decode], tokenizer_path=tiny_tokenizer).wait_ready())
    readable = servers.worker("decode")
    assert prompt_length(servers.router([prefill], [readable]).wait_ready())
    assert next_submit(readable.engine) and "cannot check that the files" in caplog.text


def test_workers_pair_with_those_of_the_same_defaults():
    cold = ApiOptions(sampling_defaults=SamplingDefaults(temperature=0.25))
    old, new = [worker(role) for role in ROLES], [worker(role, api=cold) for role in ROLES]
    harness = DispatchHarness([old[0], new[0], new[1], old[1]])
    for _ in range(4):
        model = harness.dispatcher.choose_model()
        assert harness.submit(model=model) == tuple(new if model.options == cold else old)
    assert {receiver for receiver, _ in harness.sent} == {*old, *new}


def test_a_decode_worker_does_not_prefill_a_prompt_from_another_chat_template():
    pair = worker("prefill", api=ApiOptions(chat_template="messages")), worker("decode")
    assert DispatchHarness(list(pair), local_prefill_tokens=128).submit() == pair


def test_a_restored_tokenizer_equals_the_one_that_was_loaded(folder):
    (folder / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools | length }} tools")
    loaded = load_tokenizer(str(folder))
    restored = restore_tokenizer(loaded.snapshot, loaded.digest)
    assert restored.digest == loaded.digest
    assert restored.render_chat(CHAT["messages"]) == "<|start|>Hello<|end|>"
    assert restored.render_chat(CHAT["messages"], tools=[{"type": "function"}]) == "1 tools"
    assert restored.encode("qa 🦩<|end|>") == loaded.encode("qa 🦩<|end|>")
    with pytest.raises(SetupError, match="does not match the digest"):
        restore_tokenizer(loaded.snapshot + b" ", loaded.digest)
