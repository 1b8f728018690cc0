"""A router in front of fake engines whose model takes images."""

import contextlib
from types import SimpleNamespace

import pytest

from support.models.image_inputs import SPEC, write_image_tokenizer
from support.servers.fake_servers import FakeServers, cached_tokenizer, next_submit
from twostroke.common.config.images import ImageSettings


@pytest.fixture(scope="session")
def image_tokenizer(tmp_path_factory):
    return write_image_tokenizer(tmp_path_factory.mktemp("image_tokenizer"))


@pytest.fixture(scope="module")
def start_image_front(image_tokenizer):
    """Takes `ImageSettings` fields. `submitted` posts a body, and returns what the prefill engine gets."""

    @contextlib.contextmanager
    def start(mini_lb=False, router_settings=None, **settings):
        with FakeServers(image_tokenizer) as servers:
            own, info = {"images": ImageSettings(**settings)}, {"images": SPEC, "context_length": 4096}
            prefill, decode = (servers.worker(role, settings=own, **info) for role in ("prefill", "decode"))
            router = servers.router([prefill], [decode], mini_lb=mini_lb, **own, **router_settings or {})
            router.wait_ready()

            def submitted(body, path="/v1/chat/completions"):
                seen = len(prefill.engine.submits)
                status, reply = router.post(path, body)
                assert status == 200, reply
                return next_submit(prefill.engine, seen)

            tokenizer = cached_tokenizer(image_tokenizer)
            yield SimpleNamespace(
                router=router, prefill=prefill, decode=decode, submitted=submitted, tokenizer=tokenizer
            )

    return start


@pytest.fixture(scope="module")
def image_front(start_image_front):
    with start_image_front() as front:
        yield front
