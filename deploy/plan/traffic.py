"""The two kinds of traffic for which `plan --compare-devices` finds the goodput. `comparison.py` draws them.

Chat has unrelated prompts. Agent traffic follows what has been published of coding agents: a context grows
from 12,000 to 80,000 tokens, 94% of a prompt was in the previous one, and 131 tokens are read for each that
is written.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from ..bench.settings import Lengths
from ..bench.workload import Arrival, draw_arrivals
from .sizing import Load
from .workload import BLOCK_TOKENS, Workload

_CHAT_PROMPTS, _CHAT_ANSWERS = Lengths(1024, 3072), Lengths(256, 256)
_CHAT_LOAD, _AGENT_LOAD = Load(1, 2048, 256), Load(1, 46_000, 350, 0.94 * 46_000)
_AGENT_CONTEXTS = [12_000 + 68_000 * turn // 31 for turn in range(32)]
_AGENT_ANSWERS = Lengths(200, 500)
_TURN_INTERVAL_S = 10.0  # the mean time from one request of an agent to its next
_CACHES_FILLED_MS = 1e9  # `predict` skips the idle time until then
_MIN_MEASURED = 300


@dataclass(frozen=True)
class Traffic:
    """A kind of traffic. `load` has its mean lengths, at one request per second."""

    description: str
    load: Load
    draw: Callable[[float], Workload]  # takes the request rate
    reused_tokens: float = 0.0  # that the prefix caches must keep, at one request per second


def _measured_slice(rate: float, answer_s: float) -> slice:
    """Returns the requests to judge. Earlier ones fill the batches, for about as long as an answer takes."""
    first = round(rate * answer_s)
    return slice(first, first + max(_MIN_MEASURED, 2 * first))


def _draw_chat(rate: float) -> Workload:
    measured = _measured_slice(rate, answer_s=4.0)
    arrivals = draw_arrivals(rate, _CHAT_PROMPTS, _CHAT_ANSWERS, measured.stop + measured.start // 2)
    return Workload(replace(_CHAT_LOAD, requests_per_s=rate), arrivals, measured)


def _draw_agents(rate: float) -> Workload:
    """Returns the requests of agents that are at random turns, and that start a new task after their last.

    Each agent's previous prompt is sent beforehand, so that the prefix caches are in their steady state.
    """
    random, tasks, measured = Random(0), itertools.count(), _measured_slice(rate, _TURN_INTERVAL_S)
    num_agents, count = max(1, round(rate * _TURN_INTERVAL_S)), measured.stop + measured.start // 2
    interval_ms, earlier, arrivals = 1000 * num_agents / rate, [], []

    def request(at_ms: float, task: int, turn: int, answer_length: int) -> Arrival:
        first_id, length = task * _AGENT_CONTEXTS[-1], _AGENT_CONTEXTS[turn]
        hash_ids = tuple(range(first_id, first_id + length // BLOCK_TOKENS))
        return Arrival(at_ms, length, answer_length, hash_ids)

    for agent in range(num_agents):
        task, turn = next(tasks), random.randrange(len(_AGENT_CONTEXTS))
        earlier.append(request(1000 * agent / rate, task, turn, 2))
        at_ms = _CACHES_FILLED_MS + interval_ms * random.random()
        while at_ms < _CACHES_FILLED_MS + 1000 * count / rate:
            if not (turn := (turn + 1) % len(_AGENT_CONTEXTS)):
                task = next(tasks)
            answer_length = random.randint(_AGENT_ANSWERS.shortest, _AGENT_ANSWERS.longest)
            arrivals.append(request(at_ms, task, turn, answer_length))
            at_ms += interval_ms * random.uniform(0.5, 1.5)
    arrivals.sort(key=lambda arrival: arrival.timestamp)
    measured = slice(num_agents + measured.start, num_agents + measured.stop)
    return Workload(replace(_AGENT_LOAD, requests_per_s=rate), earlier + arrivals, measured)


TRAFFIC = {
    "chat": Traffic("1,024 to 3,072 tokens in and 256 out, none cached", _CHAT_LOAD, _draw_chat),
    "agent": Traffic(
        "12,000 to 80,000 tokens in over 32 turns, 94% of them cacheable, and 200 to 500 out",
        _AGENT_LOAD,
        _draw_agents,
        _TURN_INTERVAL_S * _AGENT_LOAD.prompt_tokens,
    ),
}
