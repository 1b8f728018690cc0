"""A client can send a reply with tool calls back, whichever family's chat template the workers have."""

import pytest

from support.models.real_templates import real_template
from support.servers.fake_servers import cached_tokenizer
from support.servers.replies import CHAT

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "pattern": "^[A-Z]"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
CITIES = ("Oslo", "Rome", "Bern")
CALLS = "".join(
    f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>' for city in CITIES
)


@pytest.mark.parametrize("family", ["deepseek-v3", "deepseek-v3.1", "gemma3", "llama3.1", "mistral-v0.3"])
def test_a_reply_with_three_calls_is_accepted_back(start_front, chat_tokenizer, family):
    # The tiny tokenizer has the tokens of only one format.
    options = {"chat_template": real_template(family), "tool_call_parser": "hermes"}
    with start_front(context_length=2**14, **options) as front:
        front.engine.script = front.encode(CALLS + "<|end|>")
        body = {"messages": [{"role": "user", "content": "Where is it warm?"}], "tools": TOOLS}
        reply = front.router.post(CHAT, body)[1]["choices"][0]["message"]
        assert reply["content"] is None
        body["messages"].append(reply)
        for call, city in zip(reply["tool_calls"], CITIES, strict=True):
            body["messages"].append(
                {"role": "tool", "tool_call_id": call["id"], "content": f"Sun over {city}"}
            )

        assert front.router.post(CHAT, body)[0] == 200
        prompt = cached_tokenizer(chat_tokenizer).decode(front.engine.submits[-1].prompt)
    assert "^[A-Z]" in prompt
    for city in CITIES:
        assert prompt.index(f'{{"city": "{city}"}}') < prompt.index(f"Sun over {city}")


def test_qwen3_does_not_think_with_a_reasoning_effort_of_none(start_front):
    with start_front(chat_template=real_template("qwen3")) as front:
        body = {"messages": [{"role": "user", "content": "Hi"}], "reasoning_effort": "none", "max_tokens": 1}
        assert front.router.post(CHAT, body)[0] == 200
        closed = front.encode("<think>\n\n</think>\n\n")
        assert front.engine.submits[-1].prompt[-len(closed) :] == closed
