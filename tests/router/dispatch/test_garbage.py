"""Full garbage collections are rare, so a request that has ended must be freed without one."""

import gc

import pytest

from support.servers.fake_servers import next_submit
from support.servers.processes import wait_until
from twostroke.common.api.request_handler import RequestHandler
from twostroke.common.protocol.engine import Failure


def live_handlers():
    return sum(type(each) is RequestHandler for each in gc.get_objects())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ending", ["answered", "refused", "abandoned"])
def test_a_request_leaves_no_reference_cycle(servers, ending, stream):
    prefill, decode = servers.worker("prefill"), servers.worker("decode")
    router = servers.router([prefill], [decode]).wait_ready()
    decode.engine.script = [64] if ending == "answered" else None
    decode.engine.failure = Failure(429, "full") if ending == "refused" else None
    gc.collect()
    gc.disable()
    try:
        before = live_handlers()
        for seen in range(5):
            with router.begin(
                "/v1/completions", {"prompt": "Hi", "max_tokens": 3, "stream": stream}
            ) as request:
                next_submit(decode.engine, seen) if ending == "abandoned" else request.response.read()
        wait_until(lambda: live_handlers() <= before, 10)
    finally:
        gc.enable()
