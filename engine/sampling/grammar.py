"""Grammars, with llguidance. All its work runs on other threads, which post their results to the loop."""

import tempfile
import threading
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ...common.config.engine import EngineSettings
from ...common.net.reactor import Post
from ...common.protocol.engine import Failure
from ..request import Request
from .matcher_pool import GrammarError, MatcherPool, StreamMatcher, dead_end, raise_if_failed

# A trial has llguidance's default of 200,000, and a mask over a real vocabulary takes up to ten times the
# fuel of a trial's. This much takes about 0.1 s.
_MASK_FUEL = 2_000_000
_TOKENIZER_FILES = (
    "config.json",
    "*token*.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "tekken.json",
)

Bits = NDArray[np.uint8]


class Grammars:
    def __init__(
        self,
        tokenizer_path: str,
        vocab_size: int,
        eos_token_ids: list[int],
        post: Post,
        cache_size_mb: int = EngineSettings.grammar_cache_size_mb,
        num_cores: int = 1,
    ) -> None:
        self.eos_token_ids = frozenset(eos_token_ids)
        self.post = post
        self.pool = MatcherPool(self._compile, cache_size_mb * 2**20, num_cores)
        self._path = tokenizer_path
        self._files_at_start = _read_tokenizer_files(tokenizer_path)
        self._vocab_size = vocab_size
        self._vocabulary = self.bits(slice(vocab_size))
        self._loading = threading.Lock()
        self._tokenizer: LLTokenizer | None = None

    def constrain(self, request: Request, fail: Callable[[Failure], None]) -> None:
        """`fail` is called on the loop, if the grammar is bad or turns out to be."""
        request.constraint = constraint = _Constraint(self, request, fail)
        constraint.start(request.tokens[request.output_start : request.prompt_length])

    def open_stream(self, request: Request) -> StreamMatcher:
        """Compiling has no bound on time or memory: the sender must have tried the grammar first."""
        return self.pool.open(request.sampling.grammar or "", lambda: request.finished)

    def bits(self, tokens: Collection[int] | slice) -> Bits:
        """A mask is a whole number of 32-bit words."""
        chosen = np.zeros(-(-self._vocab_size // 32) * 32, bool)
        chosen[tokens if isinstance(tokens, slice) else list(tokens)] = True
        return np.packbits(chosen, bitorder="little")

    def allowed_by(self, matcher: LLMatcher) -> Bits:
        """Blocks."""
        found = matcher.compute_bitmask()
        raise_if_failed(matcher)
        allowed = np.frombuffer(found, np.uint8, len(self._vocabulary)) & self._vocabulary
        if not allowed.any():
            raise dead_end()
        return allowed

    def _compile(self, grammar: str) -> LLMatcher:
        with self._loading:
            tokenizer = self._tokenizer = self._tokenizer or self._load_tokenizer()
        limits = LLParserLimits(step_lexer_fuel=_MASK_FUEL, verbose_errors=True)
        return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)

    def _load_tokenizer(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer
        from transformers import AutoTokenizer

        if not self.eos_token_ids:
            raise GrammarError("the model's config names no EOS token, with which a match would end")
        with tempfile.TemporaryDirectory() as copy:
            for name, content in self._files_at_start.items():
                Path(copy, name).write_bytes(content)
            source = copy if self._files_at_start else self._path
            pretrained: Any = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        size = max(self._vocab_size, len(pretrained))  # some add a padding token that has no embedding
        return from_tokenizer(pretrained, size, sorted(self.eos_token_ids))


def _read_tokenizer_files(path: str) -> dict[str, bytes]:
    """The tokenizer's files in a local folder, by name. A hub name has none.

    The engine loads its tokenizer only for the first grammar, because that takes seconds. By then the folder
    may hold the files of a newer model, whose token ids would give wrong masks.
    """
    files = (file for pattern in _TOKENIZER_FILES for file in Path(path).glob(pattern)) if path else ()
    return {file.name: file.read_bytes() for file in files if file.is_file()}


class _Constraint:
    """At most one job of it is under way."""

    def __init__(self, grammars: Grammars, request: Request, fail: Callable[[Failure], None]) -> None:
        self.mask: bytes | None = None
        self.draft_masks: list[bytes] | None = None
        self._grammars = grammars
        self._request = request
        self._fail = fail
        self._stream = grammars.open_stream(request)
        self._not_stops: Bits | None = None
        self._consumed = 0
        self._is_working = False
        self._unconsumed: list[int] = []
        self._draft: list[int] = []

    def start(self, resumed_tokens: list[int]) -> None:
        """Has the first mask made. `resumed_tokens` are those of the answer that another worker sampled."""
        self._request_mask(resumed_tokens)

    def advance(self, token: int) -> None:
        self.mask, self._draft = None, []
        self._unconsumed.append(token)
        self._go_on()

    def start_draft_masks(self, draft: list[int]) -> None:
        self.draft_masks, self._draft = None, draft
        self._go_on()

    def fork(self, sample: Request) -> "_Constraint":
        fork = _Constraint(self._grammars, sample, self._fail)
        fork._not_stops = self._not_stops
        return fork

    def _go_on(self) -> None:
        if self._is_working:
            return
        if self._unconsumed:
            tokens, self._unconsumed = self._unconsumed, []
            self._request_mask(tokens)
        elif self._draft and self.draft_masks is None and self.mask is not None:
            self._request_masks_ahead(self.mask, self._draft)

    def _request_mask(self, tokens: list[int]) -> None:
        self._is_working = True
        self._consumed += len(tokens)
        masks: list[bytes] = []
        self._stream.run(
            tokens,
            lambda matcher: masks.append(self._mask_of(matcher, self._consumed)),
            lambda failure: self._grammars.post(partial(self._take, masks, failure)),
        )

    def _request_masks_ahead(self, first_mask: bytes, draft: list[int]) -> None:
        """Works on a copy, since not every grammar can be rolled back.

        A failure only ends the masks early, because the stream may never reach the token that caused it.
        """
        self._is_working = True
        masks: list[bytes] = []

        def look_ahead(matcher: LLMatcher) -> None:
            masks.clear()
            mask, copy = first_mask, matcher.deep_copy()
            for consumed, token in enumerate(draft, self._consumed + 1):
                if self._request.finished or not mask[token // 8] >> token % 8 & 1:
                    break
                copy.consume_token(token)
                masks.append(mask := self._mask_of(copy, consumed))

        self._stream.run(
            [], look_ahead, lambda _: self._grammars.post(partial(self._take_ahead, draft, masks))
        )

    def _mask_of(self, matcher: LLMatcher, consumed: int) -> bytes:
        allowed, sampling = self._grammars.allowed_by(matcher), self._request.sampling
        if consumed < sampling.min_new_tokens:
            if self._not_stops is None:
                self._not_stops = ~self._grammars.bits(sampling.stop_token_ids)
            going_on = allowed & self._not_stops
            allowed = going_on if going_on.any() else allowed  # a grammar that must stop may
        return allowed.tobytes()

    def _take(self, masks: list[bytes], failure: Failure | None) -> None:
        if self._request.finished:
            return
        if failure is not None:
            self._fail(failure)
        else:
            self.mask, self._is_working = None if self._unconsumed else masks[-1], False
            self._go_on()

    def _take_ahead(self, draft: list[int], masks: list[bytes]) -> None:
        self._is_working = False
        if draft is self._draft:
            self.draft_masks = masks
        self._go_on()
