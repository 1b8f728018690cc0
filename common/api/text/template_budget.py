"""Bounds the CPU time that a chat template may spend on a long chat.

`Tokenizer.render_chat` renders under this budget. Some templates loop over all messages for each message,
which takes minutes for 16,384 messages. Jinja has no time limit, but its sandbox calls a Python function for
every attribute access, so a trace function can interrupt it.
"""

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator

from ..conversation.messages import MAX_MESSAGES
from ..errors import ApiError

MAX_UNCHECKED_MESSAGES = 512  # tracing slows a template, and even a quadratic one renders these in a second
BASE_CPU_S = 2.0
CPU_S_PER_MESSAGE = 0.5e-3
_CALLS_PER_CHECK = 1024


@contextlib.contextmanager
def template_cpu_budget(num_messages: int, num_calls: int) -> Iterator[None]:
    """Raises a 400 inside the block once this thread has used the CPU time for that many messages."""
    if num_messages + num_calls <= MAX_UNCHECKED_MESSAGES:  # some templates loop over calls for each result
        yield
        return
    budget_s = BASE_CPU_S + CPU_S_PER_MESSAGE * min(num_messages + num_calls, MAX_MESSAGES)
    calls = itertools.count()
    deadline = time.thread_time() + budget_s

    def on_call(frame: object, event: str, argument: object) -> None:
        if next(calls) % _CALLS_PER_CHECK == 0 and time.thread_time() > deadline:
            cause = f"the chat template takes over {budget_s:.1f} s of CPU time for {num_messages} messages"
            raise ApiError(400, f"{cause}; send fewer messages", "messages")

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
