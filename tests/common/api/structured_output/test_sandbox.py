"""The grammar sandbox refuses costly grammars within its limits, so that they never reach an engine."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import psutil
import pytest

from support.servers.processes import is_alive, wait_until
from support.servers.replies import CHAT, COMPLETIONS, ask, assert_error
from twostroke.common.api.conversation.messages import Tool, ToolChoice
from twostroke.common.api.errors import ApiError
from twostroke.common.api.structured_output import grammar, sandbox
from twostroke.common.api.structured_output.sandbox_messages import ConvertGbnf
from twostroke.common.api.tool_formats.constraint import MAX_TOOLS, tool_constraint
from twostroke.common.api.tool_formats.registry import TOOL_FORMATS

DOUBLING = "root ::= r0\n" + "".join(f"r{i} ::= r{i + 1} r{i + 1}\n" for i in range(16)) + 'r16 ::= "a"?'
MANY_DIVISORS = {"properties": {f"p{i}": {"minimum": 0, "multipleOf": 20011 + 10 * i} for i in range(100)}}


@pytest.fixture
def quick_sandbox(monkeypatch):
    """Gives the test a sandbox of its own, with much shorter time limits."""
    monkeypatch.setattr(sandbox, "FAST_CPU_S", 0.05)
    monkeypatch.setattr(sandbox, "MAX_CPU_S", 0.2)
    monkeypatch.setattr(sandbox, "MAX_SLOW_CHECKS", 2)
    own = sandbox.GrammarSandbox()
    monkeypatch.setattr(grammar, "SANDBOX", own)
    yield own
    own.close()


def sandbox_processes(parent=None):
    children = psutil.Process(parent).children()
    return {each for each in children if is_alive(each) and "sandbox_process" in " ".join(each.cmdline())}


def build(pattern):
    """Builds a regex without the limit on optional parts, so that only the sandbox can refuse it."""
    return grammar.build_grammar(grammar.Constraint("regex", f"/{pattern}/"), None, {})


def test_costly_grammars_reach_no_engine(front, quick_sandbox):
    tool = {"function": {"name": "f", "parameters": MANY_DIVISORS}}
    for fields, cause, param in [
        ({"ebnf": DOUBLING}, "optional parts", "ebnf"),
        ({"ebnf": DOUBLING.replace("r0", f'"{"b" * 99}" r0* "z"', 1)}, "optional parts", "ebnf"),
        ({"regex": "a?" * 32_000}, "optional parts", "regex"),
        ({"regex": "a?" * 1000}, "", "regex"),  # fails only at its second mask
        ({"json_schema": MANY_DIVISORS}, "CPU time", "json_schema"),
        ({"tools": [tool], "tool_choice": "required"}, "CPU time", "tools[0].function.parameters"),
    ]:
        body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
        assert_error(front.router.post(CHAT, body), 400, cause, param)
    assert not front.engine.submits
    ask(front.router, COMPLETIONS, {"prompt": "a", "regex": "yes|no"})
    assert len(front.engine.submits) == 1


def test_the_schemas_of_all_tools_share_one_cpu_budget(monkeypatch):
    monkeypatch.setattr(grammar, "BASE_CONVERSION_S", 0.1)
    slow = [{"type": "integer", "minimum": 0, "multipleOf": 20011 + 10 * index} for index in range(512)]
    tools = [Tool(f"f{index}", {"properties": {"a": each}}) for index, each in enumerate(slow)]
    with pytest.raises(ApiError, match=r"its first \d schemas") as caught:
        tool_constraint(TOOL_FORMATS["hermes"], tools, ToolChoice("required"), {})
    assert (caught.value.status, caught.value.param) == (400, "tools")


def test_the_maximum_number_of_tools_may_each_have_a_fractional_bound():
    schemas = [
        {"properties": {"a": {"type": "number", "maximum": index + 0.5}}} for index in range(MAX_TOOLS)
    ]
    tools = [Tool(f"f{index}", schema) for index, schema in enumerate(schemas)]
    assert grammar.build_grammar(
        tool_constraint(TOOL_FORMATS["hermes"], tools, ToolChoice("required"), {}), None, {}
    )


def test_memory_is_limited_even_with_time_to_spare(monkeypatch, quick_sandbox):
    monkeypatch.setattr(quick_sandbox._slow, "cpu_s", 20)
    with pytest.raises(ApiError, match="128 MiB"):
        build("a?" * 9000)


def test_slow_grammars_have_their_own_bounded_queue(quick_sandbox):
    with ThreadPoolExecutor(3) as threads, quick_sandbox._slow.acquire(), quick_sandbox._slow.acquire():
        slow = [threads.submit(build, "a?" * (32_000 + i)) for i in range(3)]
        assert next(as_completed(slow, 60)).exception().status == 429
        assert "yes|no" in build("yes|no")
        assert sum(each.done() for each in slow) == 1
    assert sorted(each.exception().status for each in slow) == [400, 400, 429]


def test_the_result_cache_evicts_the_least_recently_used(monkeypatch, quick_sandbox):
    monkeypatch.setattr(sandbox, "_CACHE_CHARS", 700)
    a, b, c = (ConvertGbnf(f'root ::= "{text}"') for text in "abc")
    first = {task.gbnf: quick_sandbox.run(task, "x") for task in (a, b, a, c)}
    assert quick_sandbox.run(a, "x") is first[a.gbnf]
    assert quick_sandbox.run(b, "x") is not first[b.gbnf]


def test_a_frozen_process_gives_a_503_and_is_replaced(monkeypatch, quick_sandbox):
    others = sandbox_processes()
    build("a")
    [process] = sandbox_processes() - others
    process.suspend()
    with monkeypatch.context() as patch, pytest.raises(ApiError) as caught:
        patch.setattr(sandbox, "_MAX_SILENCE_S", 0.05)
        build("b")
    assert caught.value.status == 503 and not is_alive(process)
    assert build("b")


def test_the_process_dies_with_its_parent():
    script = (
        f"import {grammar.__name__} as g; g.ebnf_constraint('root ::= [a]', ''); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1) as parent:
        parent.stdout.readline()
        [process] = sandbox_processes(parent.pid)
        os.kill(parent.pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(process))
