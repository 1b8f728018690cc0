"""A router in front of fake engines, for tests of the API. It has to learn the workers' options."""

import contextlib
from types import SimpleNamespace

import pytest

from support.models.chat_tokenizer import write_chat_tokenizer
from support.servers.fake_servers import FakeServers, cached_tokenizer
from support.servers.processes import wait_until
from twostroke.common.config.api import ApiOptions


@pytest.fixture(scope="session")
def chat_tokenizer(tmp_path_factory):
    return write_chat_tokenizer(tmp_path_factory.mktemp("chat_tokenizer"))


@pytest.fixture(scope="module")
def start_front(chat_tokenizer):
    """Takes `ApiOptions` fields. Gives the `router`, its two workers, decode's `engine`, and `encode`."""

    @contextlib.contextmanager
    def start(context_length=256, **options):
        with FakeServers(chat_tokenizer) as servers:
            info = {"api": ApiOptions(**options), "context_length": context_length}
            prefill, decode = (servers.worker(role, **info).wait_ready() for role in ("prefill", "decode"))
            router = servers.router([prefill], [decode]).wait_ready()
            encode = cached_tokenizer(chat_tokenizer).encode
            yield SimpleNamespace(
                router=router, prefill=prefill, decode=decode, engine=decode.engine, encode=encode
            )

    return start


@pytest.fixture(scope="module")
def shared_front(start_front):
    with start_front(context_length=2**17) as front:
        yield front


@pytest.fixture
def front(shared_front):
    engines = shared_front.engine, shared_front.prefill.engine
    for engine in engines:
        engine.script, engine.cached_tokens = [64], 0
        engine.submits.clear()
    yield shared_front
    wait_until(lambda: not any(engine.live for engine in engines), what="the engines to be idle")
