"""Fake engines whose chat template shows every part of a message, behind a router and behind `--mini-lb`."""

import contextlib
from types import SimpleNamespace

import openai
import pytest

from support.models.tiny_models import EOS
from support.servers.fake_servers import FakeServers, cached_tokenizer
from twostroke.common.config.api import ApiOptions

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}{{ verbosity }}{{ reasoning_effort }}"
    "{% for m in messages %}<|start|>{{ m.role }} {{ m.tool_call_id }} {{ m.name }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call | tojson }}</tool_call>{% endfor %}"
    "<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="session")
def start_pair(chat_tokenizer):
    """Starts two workers. `router(**settings)` puts a router in front, and `say` scripts the answer."""

    @contextlib.contextmanager
    def start(context_length=2**17, reasoning_parser="qwen3"):
        options = ApiOptions(TEMPLATE, tool_call_parser="hermes", reasoning_parser=reasoning_parser)
        with FakeServers(chat_tokenizer) as servers:
            info = {"api": options, "context_length": context_length}
            prefill, decode = (servers.worker(role, **info).wait_ready() for role in ("prefill", "decode"))
            encode = cached_tokenizer(chat_tokenizer).encode

            def say(text):
                decode.engine.script = [*encode(text, add_special_tokens=False), EOS]

            def router(**settings):
                return servers.router([prefill], [decode], **settings).wait_ready()

            yield SimpleNamespace(
                servers=servers,
                prefill=prefill,
                decode=decode,
                engine=decode.engine,
                encode=encode,
                say=say,
                router=router,
                last_prompt=lambda: decode.engine.submits[-1].prompt,
            )

    return start


@pytest.fixture(scope="module")
def shared_pair(start_pair):
    with start_pair() as pair:
        pair.fronts = {"router": pair.router(), "mini-lb": pair.router(mini_lb=True)}
        yield pair


@pytest.fixture
def pair(shared_pair):
    shared_pair.say("Hello")
    shared_pair.engine.cached_tokens = 0
    shared_pair.engine.submits.clear()
    return shared_pair


@pytest.fixture
def router(pair):
    return pair.fronts["router"]


@pytest.fixture(params=["router", "mini-lb"])
def server(pair, request):
    """The router, and then `--mini-lb`, which must behave in the same way."""
    return pair.fronts[request.param]


@pytest.fixture(scope="session")
def client_of():
    with openai.OpenAI(api_key="none", max_retries=0) as client:
        yield lambda server: client.with_options(base_url=f"{server.url}/v1")


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
