"""The main program of a sandbox process, which runs the tasks that `sandbox.py` sends on its stdin.

Each task runs in a fork with limits on CPU time, address space and stack, so the kernel ends a fork whose
grammar is too costly. llguidance's own limits do not cover compilation. The process exits when its stdin
closes, so it never outlives the API server.
"""

import os
import re
import resource
import signal
import sys
import time

import msgspec
import psutil
from llguidance import LLMatcher, LLParserLimits

from ...protocol.engine import GRAMMAR_STACK_BYTES, MAX_GRAMMAR_CHARS
from ...protocol.grammar_cost import too_complex
from ..http.json_decoding import decode_exactly
from ..tool_formats.non_json.lark_writers import arguments_to_lark
from .gbnf import gbnf_to_lark
from .json_schema.to_lark import schema_to_lark
from .sandbox_messages import (
    MAX_REASON_CHARS,
    CheckGrammars,
    CheckRequest,
    CheckResult,
    ConvertArguments,
    ConvertGbnf,
)
from .trial_run import generation_error, trial_tokenizer

MAX_MEMORY_BYTES = 128 * 2**20  # what a task may allocate, beyond the memory that its fork starts with
_SLOW_COMPILE_S = 0.05
_GRAMMARS_PER_TIME_LIMIT = 200  # a check gets its time limit once more for this many further grammars
_OUT_OF_MEMORY = f"compiling it takes more than the limit of {MAX_MEMORY_BYTES >> 20} MiB of memory"


def _check_grammars(task: CheckGrammars, max_compile_s: float) -> CheckResult:
    """Compiles each grammar, and generates random bytes and then English prose under it."""
    grammars, tokenizer = task.grammars, trial_tokenizer(task.added_token_ids)
    bytes_before, slow_compiled_bytes = _address_space_bytes(), None
    for index, grammar in enumerate(grammars):
        started_s = time.process_time()
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if (compile_s := time.process_time() - started_s) > max_compile_s:
            return _timed_out(max_compile_s)
        if index == len(grammars) - 1 and compile_s > _SLOW_COMPILE_S:
            slow_compiled_bytes = max(0, _address_space_bytes() - bytes_before)
        if error := generation_error(matcher, tokenizer, len(grammars)):
            return CheckResult(error=_reason(error), index=index)
    return CheckResult(slow_compiled_bytes=slow_compiled_bytes)


def _timed_out(cpu_s: float) -> CheckResult:
    return CheckResult(error=f"compiling it takes over the limit of {cpu_s:g} s of CPU time", timed_out=True)


def _address_space_bytes() -> int:
    return psutil.Process().memory_info().vms


def _reason(error: str) -> str:
    """Shortens llguidance's error for the client, who never wrote the Lark source that it quotes."""
    reason = re.sub(r"at \d+\(\d+\): |<non-verbose/>", "", re.split(r"\n *\d+ \| ", error)[0])
    if "regex parse error" in reason:  # it repeats the whole pattern before it gives the cause
        reason = "regex: " + reason.rpartition("error: ")[2]
    reason = " ".join(reason.split())
    return (too_complex(reason) or reason)[:MAX_REASON_CHARS]


def _run_task(request: CheckRequest) -> CheckResult:
    if isinstance(task := request.task, CheckGrammars):
        return _check_grammars(task, request.cpu_s)
    if isinstance(task, ConvertGbnf):
        return CheckResult(gbnf_to_lark(task.gbnf))
    schema = decode_exactly(task.schema_json)
    if isinstance(task, ConvertArguments):
        lark = arguments_to_lark(schema, task.strict, task.syntax)
    else:
        lark = schema_to_lark(schema, task.strict, task.only_objects, task.whitespace_pattern)
    if len(lark) > MAX_GRAMMAR_CHARS:
        raise ValueError(f"it has {len(lark)} characters as a grammar, and the limit is {MAX_GRAMMAR_CHARS}")
    return CheckResult(lark)


def _run_within_limits(request: CheckRequest, cpu_s: float) -> bytes:
    """Sets this fork's limits and returns the encoded result. Any exception counts as the grammar's fault."""
    for kind, limit in (
        (resource.RLIMIT_AS, _address_space_bytes() + MAX_MEMORY_BYTES),
        (resource.RLIMIT_STACK, GRAMMAR_STACK_BYTES // 2),  # so a grammar that passes fits an engine's stack
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    try:
        return msgspec.json.encode(_run_task(request))
    except MemoryError:
        reason = _OUT_OF_MEMORY
    except RecursionError:
        reason = "it is nested too deeply"
    except BaseException as error:  # a panic in llguidance's Rust code is not an `Exception`
        reason = _reason(str(error)).encode(errors="backslashreplace").decode()
    return msgspec.json.encode(CheckResult(error=reason))


def _run_in_fork(request: CheckRequest) -> bytes:
    """Returns the encoded result of the task, also if the kernel ends its fork."""
    cpu_s = request.cpu_s
    if isinstance(task := request.task, CheckGrammars):
        trial_tokenizer(
            task.added_token_ids
        )  # built before the fork, so that later tasks find it in the cache
        cpu_s *= 1 + (len(task.grammars) - 1) / _GRAMMARS_PER_TIME_LIMIT
    read_fd, write_fd = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            devnull = os.open(os.devnull, os.O_WRONLY)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(devnull, stream.fileno())
            os.close(read_fd)
            with open(write_fd, "wb") as pipe:
                pipe.write(_run_within_limits(request, cpu_s))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(write_fd)
    with open(read_fd, "rb") as pipe:
        result = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code == -signal.SIGPROF:
        return msgspec.json.encode(_timed_out(round(cpu_s, 1)))
    # Rust dies of these signals when it runs out of heap or stack, and Python exits if it cannot report that.
    if code > 0 or -code in (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGTRAP):
        return msgspec.json.encode(CheckResult(error=_OUT_OF_MEMORY))
    if code:  # a signal from outside says nothing about the grammar
        sys.exit(f"the check of a grammar ended with status {code}")
    return result


def main() -> None:
    trial_tokenizer(())  # every conversion of a schema may need it
    for number in (signal.SIGINT, signal.SIGTERM):  # a draining server still needs this process
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        sys.stdout.buffer.write(_run_in_fork(msgspec.json.decode(line, type=CheckRequest)) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
