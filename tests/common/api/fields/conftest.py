"""A router and a `--mini-lb` proxy over the same two fake workers, shared by the tests of request fields."""

from types import SimpleNamespace

import pytest

from support.servers.fake_servers import FakeServers, cached_tokenizer
from twostroke.common.config.telemetry import TelemetrySettings


@pytest.fixture(scope="module")
def shared_servers(chat_tokenizer):
    settings = {"telemetry": TelemetrySettings(log_requests=True)}
    with FakeServers(chat_tokenizer) as servers:
        prefill, decode = (servers.worker(role, settings=settings) for role in ("prefill", "decode"))
        pair = [prefill.wait_ready()], [decode.wait_ready()]
        router, proxy = (servers.router(*pair, mini_lb=each, **settings) for each in (False, True))
        yield SimpleNamespace(
            router=router.wait_ready(),
            proxy=proxy.wait_ready(),
            prefill=prefill,
            worker=decode,
            engine=decode.engine,
            tokenizer=cached_tokenizer(chat_tokenizer),
        )


@pytest.fixture
def servers(shared_servers):
    for engine in (shared_servers.engine, shared_servers.prefill.engine):
        engine.script = [64]
        engine.submits.clear()
    return shared_servers


@pytest.fixture(params=["router", "worker", "proxy"])
def server(servers, request):
    return getattr(servers, request.param)
