"""A request counts towards a worker's load from its submission, and not only from its first token."""

import contextlib

from support.servers.fake_servers import FakeServers
from support.servers.processes import get_json, wait_until


def test_long_prompts_with_short_answers_spread_over_the_prefill_workers(tiny_tokenizer):
    with FakeServers(tiny_tokenizer) as servers, contextlib.ExitStack() as requests:
        *prefills, decode = workers = [servers.worker(role) for role in ("prefill", "prefill", "decode")]
        for worker in workers:
            worker.engine.script = None
        router = servers.router(prefills, [decode])
        wait_until(lambda: all(each["is_healthy"] for each in get_json(f"{router.url}/workers")["workers"]))
        for token in range(32):
            body = {"prompt": [token] * 250, "max_tokens": 1, "stream": True}
            requests.enter_context(router.begin("/v1/completions", body))
        wait_until(lambda: sum(len(worker.engine.submits) for worker in prefills) == 32)
        assert [len(worker.engine.submits) for worker in prefills] == [16, 16]
