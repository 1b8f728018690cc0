"""Real routers that are told to stop, in front of fake engines."""

import contextlib
import signal

import pytest

from support.servers.clusters import SPLIT, greedy
from support.servers.fake_servers import FakeServers, PendingRequest, next_submit
from support.servers.processes import open_request, start, status_of, stream_events, wait_until
from twostroke.common.net.address import Address

BODY = greedy([1, 2, 3], 3)


@pytest.fixture
def workers(tiny_tokenizer):
    """A prefill worker, and two decode workers that send tokens only when told to."""
    with FakeServers(tiny_tokenizer) as servers:
        workers = [servers.worker(role).wait_ready() for role in ("prefill", "decode", "decode")]
        for decode in workers[1:]:
            decode.engine.script = None
        yield workers


@contextlib.contextmanager
def router_with_a_stream(workers, *flags):
    """Gives the router, the response after its first token, and the decode workers, the busy one first."""
    prefill, *decodes = workers
    urls = ("--prefill", prefill.url, "--decode", decodes[0].url, "--decode", decodes[1].url)
    with start("router", *urls, *SPLIT, *flags) as router, contextlib.ExitStack() as stack:
        wait_until(lambda: router.metric("twostroke_worker_healthy") == 3)
        request = stack.enter_context(
            PendingRequest(address_of(router), "/generate", BODY | {"stream": True}, {})
        )
        wait_until(lambda: any(decode.engine.submits for decode in decodes))
        decodes.sort(key=lambda decode: not decode.engine.submits)
        decodes[0].engine.emit(next_submit(decodes[0].engine), 64)
        assert request.next_event()["output_ids"] == [64]
        yield router, request, decodes
        assert router.wait_exit() == 0
        assert "Traceback" not in router.log


def address_of(server):
    return Address.parse(server.url.removeprefix("http://"))


def begin_drain(router):
    router.process.terminate()
    wait_until(lambda: status_of(f"{router.url}/readiness") == 503)
    assert status_of(f"{router.url}/health") == 200
    for path, body in (("/generate", BODY), ("/v1/embeddings", {"input": "A river"})):
        with open_request(router.url + path, body) as refusal:
            assert (refusal.status, refusal.headers["retry-after"]) == (503, "1")
            assert refusal.headers["connection"] == "close"  # or a retry would come to this router again
            assert b"draining" in refusal.read()


def assert_ends_in_an_error(request):
    error = request.next_event()["error"]
    assert error["code"] == 503 and "has stopped before the answer was complete" in error["message"]
    assert request.next_event() is None
    assert request.response.read() == b"\n"  # which raises if the last chunk is missing


def test_a_draining_router_still_moves_a_stream_and_exits_when_it_has_ended(workers):
    with router_with_a_stream(workers, "--shutdown-grace-period-secs", 120) as (
        router,
        request,
        (first, second),
    ):
        begin_drain(router)
        first.close()
        second.engine.emit(next_submit(second.engine), 65, 66, finish="length")
        assert list(stream_events(request.response))[-1]["output_ids"] == [64, 65, 66]


def test_a_draining_proxy_exits_when_its_stream_has_ended(workers):
    with router_with_a_stream(workers, "--mini-lb", "--shutdown-grace-period-secs", 120) as (
        router,
        request,
        (busy, _),
    ):
        begin_drain(router)
        busy.engine.emit(next_submit(busy.engine), 65, 66, finish="length")
        assert list(stream_events(request.response))[-1]["output_ids"] == [64, 65, 66]


@pytest.mark.parametrize("kind", [(), ("--mini-lb",)], ids=["router", "mini-lb"])
def test_at_the_deadline_open_requests_get_a_well_formed_error(workers, kind):
    with (
        router_with_a_stream(workers, *kind, "--shutdown-grace-period-secs", 0.3) as (
            router,
            request,
            decodes,
        ),
        PendingRequest(address_of(router), "/generate", BODY, {}) as whole,
    ):
        wait_until(lambda: sum(len(decode.engine.live) for decode in decodes) == 2)
        router.process.terminate()
        assert_ends_in_an_error(request)
        assert (whole.result()[0], whole.response.headers["retry-after"]) == (503, "1")
        assert "not drained within --shutdown-grace-period-secs 0.3" in router.log


def test_ctrl_c_ends_a_drain(workers):
    with router_with_a_stream(workers, "--mini-lb", "--shutdown-grace-period-secs", 120) as (
        router,
        request,
        _,
    ):
        begin_drain(router)
        router.process.send_signal(signal.SIGINT)
        assert_ends_in_an_error(request)
