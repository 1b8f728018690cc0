"""A router with an API key in front of fake engines that have Qwen3's template, and a real client for it."""

from types import SimpleNamespace

import anthropic
import pytest

from support.models.real_templates import real_template
from support.servers.fake_servers import FakeServers, cached_tokenizer
from twostroke.common.config.api import ApiOptions
from twostroke.common.config.telemetry import TelemetrySettings


@pytest.fixture(scope="module")
def messages_servers(chat_tokenizer):
    with FakeServers(chat_tokenizer) as servers:
        info = {"api": ApiOptions(chat_template=real_template("qwen3")), "context_length": 4096}
        prefill, decode = (servers.worker(role, **info).wait_ready() for role in ("prefill", "decode"))
        telemetry = TelemetrySettings(log_requests=True)
        router = servers.router(
            [prefill], [decode], api_key="user", admin_api_key="admin", telemetry=telemetry
        )
        with anthropic.Anthropic(base_url=router.wait_ready().url, api_key="user", max_retries=0) as client:
            yield SimpleNamespace(router=router, prefill=prefill, decode=decode, client=client)


@pytest.fixture
def api(messages_servers, chat_tokenizer):
    """Adds decode's `engine`, `say` to script the next answers, and `prompt` for the last prompt's text."""
    tokenizer, engine = cached_tokenizer(chat_tokenizer), messages_servers.decode.engine

    def say(text):
        engine.script = tokenizer.encode(text + "<|end|>")

    for each in (engine, messages_servers.prefill.engine):
        each.cached_tokens, each.failure = 0, None
        each.submits.clear()
    say("ok")
    return SimpleNamespace(
        **vars(messages_servers),
        engine=engine,
        say=say,
        encode=tokenizer.encode,
        prompt=lambda: tokenizer.decode(engine.submits[-1].prompt),
    )
