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
import time
from collections.abc import Callable

import msgspec
import psutil
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ...protocol.engine import GRAMMAR_STACK_BYTES, MAX_GRAMMAR_CHARS
from ...protocol.grammar_cost import too_complex
from ..http.json_decoding import decode_exactly
from .gbnf import lark_of
from .sandbox_messages import MAX_MEMORY_BYTES, MAX_REASON_CHARS, Convert, ConvertSchema, Trial, Verdict
from .schema_to_lark import lark_of_schema

_MASKS = 64  # shared among a task's grammars
_SLOW_COMPILE_S = 0.05
_GRAMMARS_PER_TIME_LIMIT = 200  # a check gets its time limit once more for this many further grammars
# Random bytes seldom form words, and a pattern that counts words may become too complex only on those.
_PROSE = b"the committee published its extraordinarily long report on a day in spring " * 5
_PROSE_CPU_S = 0.3


class _Bytes:
    """The added tokens at their own ids, then a token for each byte, EOS, and two long words.

    The words are never chosen. They make a mask look as far ahead as it does with a real vocabulary.
    """

    bos_token_id = None

    def __init__(self, added_token_ids: tuple[int, ...]) -> None:
        self._first = max(added_token_ids, default=-1) + 1
        self.eos_token_id = self._first + 256
        self.tokens = [b""] * self._first + [bytes([byte]) for byte in range(256)] + [b""]
        self.tokens += [b"responsibilities", b" responsibilities"]
        for token in (*added_token_ids, self.eos_token_id):
            self.tokens[token] = b"\xff<%d>" % token  # llguidance's mark of a special token

    def __call__(self, text: bytes) -> list[int]:
        return [self._first + byte for byte in text]


@functools.lru_cache(4)
def _tokenizer(added_token_ids: tuple[int, ...]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes(added_token_ids)))


def _fault(matcher: LLMatcher, tokenizer: LLTokenizer, masks: int, wanted: bytes = b"") -> str | None:
    """Writes the next byte of `wanted` wherever the grammar allows it, and a random byte elsewhere."""
    rng, byte_tokens = random.Random(0), range(tokenizer.eos_token - 256, tokenizer.eos_token)
    wishes, deadline_s = [byte_tokens[byte] for byte in reversed(wanted)], time.process_time() + _PROSE_CPU_S
    for step in range(masks):
        mask = int.from_bytes(matcher.compute_bitmask(), "little") >> byte_tokens.start
        if matcher.is_error():
            if not matcher.get_error().startswith("NoExtension"):
                return matcher.get_error()
            return None if step else "no text matches it"  # a model may well avoid a later dead end
        if wanted and time.process_time() > deadline_s:
            break
        if wishes and mask >> wishes[-1] - byte_tokens.start & 1:
            matcher.consume_token(wishes.pop())
        elif allowed := [token for byte, token in enumerate(byte_tokens) if mask >> byte & 1]:
            matcher.consume_token(rng.choice(allowed))
        else:
            break
    return None


def _follow(grammars: list[str], tokenizer: LLTokenizer, max_compile_s: float) -> Verdict:
    """The last grammar is the one that engines get."""
    bytes_before, slow_compiled_bytes = _address_space_bytes(), None
    for index, grammar in enumerate(grammars):
        started_s = time.process_time()
        matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if (compile_s := time.process_time() - started_s) > max_compile_s:
            return Verdict("out of time")
        if index == len(grammars) - 1 and compile_s > _SLOW_COMPILE_S:
            slow_compiled_bytes = max(0, _address_space_bytes() - bytes_before)
        fault = _fault(matcher.deep_copy(), tokenizer, max(2, _MASKS // len(grammars)))
        if fault := fault or _fault(matcher, tokenizer, len(_PROSE) // len(grammars), _PROSE):
            return Verdict("invalid", _reason(fault), index)
    return Verdict("passed", slow_compiled_bytes=slow_compiled_bytes)


def _address_space_bytes() -> int:
    return psutil.Process().memory_info().vms


def _reason(fault: str) -> str:
    """llguidance's complaint, less its listing of a grammar that the client never wrote."""
    reason = re.sub(r"at \d+\(\d+\): |<non-verbose/>", "", re.split(r"\n *\d+ \| ", fault)[0])
    if "regex parse error" in reason:  # it repeats the whole pattern before it gives the cause
        reason = "regex: " + reason.rpartition("error: ")[2]
    reason = " ".join(reason.split())
    return (too_complex(reason) or reason)[:MAX_REASON_CHARS]


def _convert(gbnf: str) -> Verdict:
    return Verdict("passed", lark_of(gbnf))


def _convert_schema(task: ConvertSchema) -> Verdict:
    lark = lark_of_schema(decode_exactly(task.schema_json), task.strict)
    if len(lark) > MAX_GRAMMAR_CHARS:
        raise ValueError(f"it has {len(lark)} characters as a grammar, and the limit is {MAX_GRAMMAR_CHARS}")
    return Verdict("passed", lark)


def _within_limits(work: Callable[[], Verdict], cpu_s: float) -> bytes:
    """Returns the encoded verdict. Whatever the work or the encoding raises is a verdict on the grammar."""
    for kind, limit in (
        (resource.RLIMIT_AS, _address_space_bytes() + MAX_MEMORY_BYTES),
        (resource.RLIMIT_STACK, GRAMMAR_STACK_BYTES // 2),  # so what passes here has room in an engine
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, cpu_s)
    try:
        return msgspec.json.encode(work())
    except MemoryError:
        verdict = Verdict("out of memory")
    except RecursionError:
        verdict = Verdict("invalid", "it is nested too deeply")
    except BaseException as error:  # the converter raises plain exceptions, and a panic in Rust is not one
        verdict = Verdict("invalid", _reason(str(error)).encode(errors="backslashreplace").decode())
    return msgspec.json.encode(verdict)


def _in_a_fork(work: Callable[[], Verdict], cpu_s: float) -> bytes:
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            silence = os.open(os.devnull, os.O_WRONLY)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(silence, stream.fileno())
            os.close(reading)
            with open(writing, "wb") as pipe:
                pipe.write(_within_limits(work, cpu_s))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        verdict = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if code == -signal.SIGPROF:
        return msgspec.json.encode(Verdict("out of time"))
    # These are how Rust meets the end of the heap or of the stack, and how Python fails to report a failure.
    if code > 0 or -code in (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGTRAP):
        return msgspec.json.encode(Verdict("out of memory"))
    if code:  # a signal from outside says nothing about the grammar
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
        elif isinstance(task, ConvertSchema):
            work = functools.partial(_convert_schema, task)
        else:
            work = functools.partial(_follow, task.grammars, _tokenizer(task.added_token_ids), trial.cpu_s)
            trial.cpu_s *= 1 + (len(task.grammars) - 1) / _GRAMMARS_PER_TIME_LIMIT
        sys.stdout.buffer.write(_in_a_fork(work, trial.cpu_s) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
