"""A chat template that is quadratic in the number of messages cannot keep a thread for minutes."""

import json

from support.servers.replies import CHAT, assert_error
from twostroke.common.api.text import template_budget

TEMPLATE = (
    "{% for m in messages %}{% if quadratic %}{% for other in messages if other.role == 'tool' %}!"
    "{% endfor %}{% endif %}{{ m | tojson }}{{ m.get('name', '') }}{{ m['content'] }}{% endfor %}"
)
MESSAGE = {"role": "user", "content": "a"}


def test_a_quadratic_template_is_stopped_and_a_linear_one_is_not(start_front, monkeypatch):
    with start_front(context_length=2**17, chat_template=TEMPLATE) as front:
        assert front.router.post(CHAT, {"messages": [MESSAGE] * 1000, "max_tokens": 1})[0] == 200
        assert front.engine.submits[-1].prompt == front.encode(f"{json.dumps(MESSAGE)}a" * 1000)

        monkeypatch.setattr(template_budget, "BASE_CPU_S", 0.1)
        monkeypatch.setattr(template_budget, "CPU_S_PER_MESSAGE", 0)
        body = {"messages": [MESSAGE] * 2000, "chat_template_kwargs": {"quadratic": True}, "max_tokens": 1}
        assert_error(front.router.post(CHAT, body), 400, "CPU time for 2000 messages", "messages")


def test_tool_calls_count_towards_the_checked_size(start_front, monkeypatch):
    monkeypatch.setattr(template_budget, "BASE_CPU_S", 0.1)
    monkeypatch.setattr(template_budget, "CPU_S_PER_MESSAGE", 0)
    template = (
        "{% for m in messages %}{{ m | tojson }}{% for call in m.tool_calls %}"
        "{% for other in m.tool_calls if other.id == 'none' %}!{% endfor %}{% endfor %}{% endfor %}"
    )
    reply = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}] * 2000}
    with start_front(context_length=2**17, chat_template=template) as front:
        assert_error(front.router.post(CHAT, {"messages": [MESSAGE, reply]}), 400, "CPU time", "messages")
