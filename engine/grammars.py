"""Grammars, with llguidance. All its work runs on other threads, which post their results to the loop."""

import logging
import threading
from collections.abc import Callable, Collection
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ..common.messages import Failure
from ..common.reactor import Post
from .request import Request

log = logging.getLogger(__name__)

_COMPILING_THREADS = 8
_MASK_THREADS = 4  # of one request's own, so that its masks never wait for another's
_MAX_REASON_CHARS = 1000
_DEAD_END = "it allows none of the model's tokens here"

Bits = NDArray[np.uint8]


class _Refusal(Exception):
    """Its text is for the client."""


class Grammars:
    def __init__(self, tokenizer_path: str, vocab_size: int, eos_token_ids: list[int], post: Post) -> None:
        self.eos_token_ids = frozenset(eos_token_ids)
        self.post = post
        self.compilers = ThreadPoolExecutor(_COMPILING_THREADS, "grammar")
        self._path = tokenizer_path
        self._vocab_size = vocab_size
        self._vocabulary = self.bits(slice(vocab_size))
        self._loading = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def constrain(self, request: Request, fail: Callable[[Failure], None]) -> None:
        """`fail` is called on the loop, if the grammar is bad or turns out to be."""
        # These threads start with the first token, and end when the last constraint is dropped.
        maskers = ThreadPoolExecutor(min(request.sampling.samples, _MASK_THREADS), "mask")
        request.constraint = constraint = _Constraint(self, maskers, request, fail)
        constraint.compile()

    def bits(self, tokens: Collection[int] | slice) -> Bits:
        """A mask is a whole number of 32-bit words."""
        chosen = np.zeros(-(-self._vocab_size // 32) * 32, bool)
        chosen[tokens if isinstance(tokens, slice) else list(tokens)] = True
        return np.packbits(chosen, bitorder="little")

    def matcher(self, grammar: str) -> LLMatcher:
        """Blocks, with no bound on time or memory: the sender must have tried the grammar first."""
        with self._loading:
            tokenizer = self._tokenizer = self._tokenizer or self._load_tokenizer()
        return LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))

    def allowed_by(self, matcher: LLMatcher) -> Bits:
        """Blocks."""
        found = matcher.compute_bitmask()
        if matcher.is_error():  # its mask would then allow EOS, as if the match were complete
            reason = matcher.get_error().removesuffix("<non-verbose/>").strip()[:_MAX_REASON_CHARS]
            raise _Refusal(f"{_DEAD_END} ({reason})" if reason.startswith("NoExtension") else reason)
        allowed = np.frombuffer(found, np.uint8, len(self._vocabulary)) & self._vocabulary
        if not allowed.any():
            raise _Refusal(_DEAD_END)
        return allowed

    def _load_tokenizer(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer
        from transformers import AutoTokenizer

        if not self.eos_token_ids:
            raise _Refusal("the model's config names no EOS token, with which a match would end")
        pretrained: Any = AutoTokenizer.from_pretrained(self._path, trust_remote_code=False)
        size = max(self._vocab_size, len(pretrained))  # some add a padding token that has no embedding
        return from_tokenizer(pretrained, size, sorted(self.eos_token_ids))


class _Constraint:
    """At most one job of it is under way, and only that job touches the matcher."""

    def __init__(
        self, grammars: Grammars, maskers: Executor, request: Request, fail: Callable[[Failure], None]
    ) -> None:
        self.mask: bytes | None = None
        self.masks_ahead: list[bytes] | None = None
        self._grammars = grammars
        self._maskers = maskers
        self._request = request
        self._fail = fail
        self._matcher: LLMatcher
        self._shared: threading.Lock | None = None  # while the matcher is the prompt's, for samples to copy
        self._not_stops: Bits | None = None
        self._consumed = 0
        self._is_working = False
        self._unconsumed: list[int] = []
        self._draft: list[int] = []

    def compile(self) -> None:
        if self._request.will_fork:
            self._shared = threading.Lock()
        self._is_working = True
        self._grammars.compilers.submit(self._work, self._compile)

    def advance(self, token: int) -> None:
        self.mask, self._draft = None, []
        self._unconsumed.append(token)
        self._go_on()

    def foresee(self, draft: list[int]) -> None:
        self.masks_ahead, self._draft = None, draft
        self._go_on()

    def fork(self, sample: Request) -> "_Constraint":
        fork = _Constraint(self._grammars, self._maskers, sample, self._fail)
        fork._matcher, fork._shared, fork._not_stops = self._matcher, self._shared, self._not_stops
        return fork

    def _go_on(self) -> None:
        if self._is_working:
            return
        if self._unconsumed:
            tokens, self._unconsumed, self._is_working = self._unconsumed, [], True
            self._maskers.submit(self._work, partial(self._consume, tokens))
        elif self._draft and self.masks_ahead is None and self.mask is not None:
            self._is_working = True
            self._maskers.submit(self._look_ahead, self.mask, self._draft)

    def _compile(self) -> None:
        request, sampling = self._request, self._request.sampling
        self._matcher = self._grammars.matcher(sampling.grammar or "")
        if request.resumed:
            self._consume(request.tokens[request.output_start : request.prompt_length])
        if sampling.min_new_tokens:
            self._not_stops = ~self._grammars.bits(sampling.stop_token_ids)

    def _consume(self, tokens: list[int]) -> None:
        if self._shared is not None:
            with self._shared:
                self._matcher, self._shared = self._matcher.deep_copy(), None
        for token in tokens:
            self._matcher.consume_token(token)
        self._consumed += len(tokens)

    def _work(self, move: Callable[[], None]) -> None:
        if self._request.finished:
            return
        result: bytes | Failure
        try:
            move()
            result = self._mask_of(self._matcher, self._consumed)
        except _Refusal as refusal:
            result = Failure(400, f"the grammar cannot be used: {refusal}")
        except BaseException as error:  # a panic in Rust is no `Exception`, and a stream must not hang on it
            log.exception("cannot follow a grammar")
            result = Failure(500, f"this worker cannot follow grammars: {str(error)[:_MAX_REASON_CHARS]}")
        self._grammars.post(partial(self._take, result))

    def _look_ahead(self, mask: bytes, draft: list[int]) -> None:
        """On a copy, since not every grammar can be rolled back. A failure counts only if it is reached."""
        masks: list[bytes] = []
        with suppress(BaseException):
            matcher = None
            for consumed, token in enumerate(draft, self._consumed + 1):
                if self._request.finished or not mask[token // 8] >> token % 8 & 1:
                    break
                matcher = self._matcher.deep_copy() if matcher is None else matcher
                matcher.consume_token(token)
                masks.append(mask := self._mask_of(matcher, consumed))
        self._grammars.post(partial(self._take_ahead, draft, masks))

    def _mask_of(self, matcher: LLMatcher, consumed: int) -> bytes:
        allowed = self._grammars.allowed_by(matcher)
        if self._not_stops is not None and consumed < self._request.sampling.min_new_tokens:
            going_on = allowed & self._not_stops
            allowed = going_on if going_on.any() else allowed  # a grammar that must stop may
        return allowed.tobytes()

    def _take(self, result: bytes | Failure) -> None:
        if isinstance(result, bytes):
            self.mask, self._is_working = None if self._unconsumed else result, False
            self._go_on()
        elif not self._request.finished:
            self._fail(result)

    def _take_ahead(self, draft: list[int], masks: list[bytes]) -> None:
        self._is_working = False
        if draft is self._draft:
            self.masks_ahead = masks
        self._go_on()
