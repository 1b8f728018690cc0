"""Tries clients' grammars, each in a fork that the kernel ends when it takes too much time or memory.

llguidance's own limits do not bound the building of a matcher, and a thread cannot be stopped.
This process ends when its input does, and so with the API's.
"""

import functools
import os
import random
import re
import resource
import signal
import sys
from collections.abc import Callable

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ...messages import GRAMMAR_STACK_BYTES
from .gbnf import lark_of
from .trial_messages import MAX_MEMORY_BYTES, MAX_REASON_CHARS, Convert, Trial, Verdict

_MASKS = 64  # shared among a task's grammars


class _Bytes:
    """The added tokens at their own ids, then a token for each byte, then EOS."""

    bos_token_id = None

    def __init__(self, added_token_ids: tuple[int, ...]) -> None:
        self._first = max(added_token_ids, default=-1) + 1
        self.eos_token_id = self._first + 256
        self.tokens = [b""] * self._first + [bytes([byte]) for byte in range(256)] + [b""]
        for token in (*added_token_ids, self.eos_token_id):
            self.tokens[token] = b"\xff<%d>" % token  # llguidance's mark of a special token

    def __call__(self, text: bytes) -> list[int]:
        return [self._first + byte for byte in text]


@functools.lru_cache(4)
def _tokenizer(added_token_ids: tuple[int, ...]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes(added_token_ids)))


def _fault(grammar: str, tokenizer: LLTokenizer, masks: int) -> str | None:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    rng, byte_tokens = random.Random(0), range(tokenizer.eos_token - 256, tokenizer.eos_token)
    for step in range(masks):
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            if not matcher.get_error().startswith("NoExtension"):
                return matcher.get_error()
            return None if step else "no text matches it"  # a model may well avoid a later dead end
        allowed = [token for token in byte_tokens if mask[token // 8] >> token % 8 & 1]
        if not allowed:
            break
        matcher.consume_token(rng.choice(allowed))
    return None


def _follow(grammars: list[str], tokenizer: LLTokenizer) -> Verdict:
    for index, grammar in enumerate(grammars):
        if fault := _fault(grammar, tokenizer, max(2, _MASKS // len(grammars))):
            return Verdict("invalid", _reason(fault), index)
    return Verdict("passed")


def _reason(fault: str) -> str:
    """llguidance's complaint, less its listing of a grammar that the client never wrote."""
    reason = re.sub(r"at \d+\(\d+\): |<non-verbose/>", "", re.split(r"\n *\d+ \| ", fault)[0])
    if "regex parse error" in reason:  # it repeats the whole pattern before it gives the cause
        reason = "regex: " + reason.rpartition("error: ")[2]
    return " ".join(reason.split())[:MAX_REASON_CHARS]


def _convert(gbnf: str) -> Verdict:
    return Verdict("passed", lark_of(gbnf))


def _within_limits(work: Callable[[], Verdict], cpu_s: float) -> Verdict:
    for kind, limit in (
        (resource.RLIMIT_AS, MAX_MEMORY_BYTES),
        (resource.RLIMIT_STACK, GRAMMAR_STACK_BYTES // 2),  # so what passes here has room in an engine
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    try:
        return work()
    except MemoryError:
        return Verdict("out of memory")
    except RecursionError:
        return Verdict("invalid", "it is nested too deeply")
    except BaseException as error:  # the converter raises plain exceptions, and a panic in Rust is not one
        return Verdict("invalid", str(error)[:MAX_REASON_CHARS])


def _in_a_fork(work: Callable[[], Verdict], cpu_s: float) -> bytes:
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            silence = os.open(os.devnull, os.O_WRONLY)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(silence, stream.fileno())
            os.close(reading)
            with open(writing, "wb") as pipe:
                pipe.write(msgspec.json.encode(_within_limits(work, cpu_s)))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        verdict = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code == -signal.SIGPROF:
        return msgspec.json.encode(Verdict("out of time"))
    if code in (-signal.SIGABRT, -signal.SIGSEGV):  # how Rust meets the end of the heap or of the stack
        return msgspec.json.encode(Verdict("out of memory"))
    if code:  # which says nothing about the grammar
        sys.exit(f"the trial of a grammar ended with status {code}")
    return verdict


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # it ends with its input, and a draining server needs it
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for line in sys.stdin.buffer:
        trial = msgspec.json.decode(line, type=Trial)
        if isinstance(task := trial.task, Convert):
            work = functools.partial(_convert, task.gbnf)
        else:
            work = functools.partial(_follow, task.grammars, _tokenizer(task.added_token_ids))
        sys.stdout.buffer.write(_in_a_fork(work, trial.cpu_s) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
