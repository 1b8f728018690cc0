"""Computes the token masks of structured output, with llguidance.

`OpenRequests` in `intake.py` calls `Grammars.constrain`, which gives a request a `Constraint`. The scheduler
advances that with each sampled token, and passes its masks to the logits processors. All of llguidance's work
runs on the threads of a `MatcherPool`, which post their results to the event loop, so a slow grammar blocks
no batch.
"""

import tempfile
import threading
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ...common.api.text.tokenizer_files import load_pretrained
from ...common.config.engine import EngineSettings
from ...common.net.reactor import Post
from ...common.protocol.engine import Failure
from ..request import Request
from .matcher_pool import GrammarError, MatcherPool, SequenceMatcher, dead_end, raise_if_failed

# llguidance's limit on the lexer's work for one mask. The API's sandbox checks grammars with the default of
# 200,000, and a real vocabulary needs up to ten times as much as the sandbox's. This much takes about 0.1 s.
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
    """An engine's grammar back end: the tokenizer, the matcher pool and the vocabulary's bitmask."""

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
        """Starts compiling the request's grammar. If it fails, now or later, the event loop calls `fail`."""
        request.constraint = constraint = _Constraint(self, request, fail)
        constraint.submit_mask(request.tokens[request.output_start : request.prompt_length])

    def open_matcher(self, request: Request) -> SequenceMatcher:
        """Returns a matcher at the start of the request's grammar.

        Compiling has no bound on time or memory, so the API's sandbox must have checked the grammar.
        """
        return self.pool.open(request.sampling.grammar or "", lambda: request.finished)

    def bits(self, tokens: Collection[int] | slice) -> Bits:
        """Returns the bitmask of these tokens, padded to whole 32-bit words."""
        chosen = np.zeros(-(-self._vocab_size // 32) * 32, bool)
        chosen[tokens if isinstance(tokens, slice) else list(tokens)] = True
        return np.packbits(chosen, bitorder="little")

    def allowed_by(self, matcher: LLMatcher) -> Bits:
        """Computes the bitmask of the tokens that may come next. It blocks, so only the pool calls it."""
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

        if not self.eos_token_ids:
            raise GrammarError("the model's config names no EOS token, with which the output would end")
        with tempfile.TemporaryDirectory() as copy:
            for name, content in self._files_at_start.items():
                Path(copy, name).write_bytes(content)
            source = copy if self._files_at_start else self._path
            pretrained = load_pretrained(source)
        size = max(self._vocab_size, len(pretrained))  # some add a padding token that has no embedding
        return from_tokenizer(pretrained, size, sorted(self.eos_token_ids))


def _read_tokenizer_files(path: str) -> dict[str, bytes]:
    """Returns the tokenizer's files in a local folder, by name. A hub name has none.

    The engine loads its tokenizer only for the first grammar, because that takes seconds. By then the folder
    may hold the files of a newer model, whose token ids would give wrong masks.
    """
    files = (file for pattern in _TOKENIZER_FILES for file in Path(path).glob(pattern)) if path else ()
    return {file.name: file.read_bytes() for file in files if file.is_file()}


class _Constraint:
    """Implements `Constraint`. It has at most one job in the pool, and submits the next when that ends."""

    def __init__(self, grammars: Grammars, request: Request, fail: Callable[[Failure], None]) -> None:
        self.mask: bytes | None = None
        self.draft_masks: list[bytes] | None = None
        self._grammars = grammars
        self._request = request
        self._fail = fail
        self._matcher = grammars.open_matcher(request)
        self._not_stops: Bits | None = None
        self._consumed = 0
        self._has_job = False
        self._unconsumed: list[int] = []
        self._draft: list[int] = []

    def advance(self, token: int) -> None:
        self.mask, self._draft = None, []
        self._unconsumed.append(token)
        self._submit_next()

    def start_draft_masks(self, draft: list[int]) -> None:
        self.draft_masks, self._draft = None, draft
        self._submit_next()

    def fork(self, sample: Request) -> "_Constraint":
        fork = _Constraint(self._grammars, sample, self._fail)
        fork._not_stops = self._not_stops
        return fork

    def _submit_next(self) -> None:
        if self._has_job:
            return
        if self._unconsumed:
            tokens, self._unconsumed = self._unconsumed, []
            self.submit_mask(tokens)
        elif self._draft and self.draft_masks is None and self.mask is not None:
            self._submit_draft_masks(self.mask, self._draft)

    def submit_mask(self, tokens: list[int]) -> None:
        """Starts computing the mask that follows `tokens`. At the start, those are any resumed tokens."""
        self._has_job = True
        self._consumed += len(tokens)
        masks: list[bytes] = []
        self._matcher.run(
            tokens,
            lambda matcher: masks.append(self._mask_of(matcher, self._consumed)),
            lambda failure: self._grammars.post(partial(self._on_mask, masks, failure)),
        )

    def _submit_draft_masks(self, first_mask: bytes, draft: list[int]) -> None:
        """Walks the draft on a copy of the matcher, because not every grammar can be rolled back.

        A failure only ends the masks early, because the request may never reach the token that caused it.
        """
        self._has_job = True
        masks: list[bytes] = []

        def walk_draft(matcher: LLMatcher) -> None:
            masks.clear()
            mask, copy = first_mask, matcher.deep_copy()
            for consumed, token in enumerate(draft, self._consumed + 1):
                if self._request.finished or not mask[token // 8] >> token % 8 & 1:
                    break
                copy.consume_token(token)
                masks.append(mask := self._mask_of(copy, consumed))

        self._matcher.run(
            [], walk_draft, lambda _: self._grammars.post(partial(self._on_draft_masks, draft, masks))
        )

    def _mask_of(self, matcher: LLMatcher, consumed: int) -> bytes:
        allowed, sampling = self._grammars.allowed_by(matcher), self._request.sampling
        if consumed < sampling.min_new_tokens:
            if self._not_stops is None:
                self._not_stops = ~self._grammars.bits(sampling.stop_token_ids)
            non_stops = allowed & self._not_stops
            allowed = non_stops if non_stops.any() else allowed  # A grammar that can only stop may do so.
        return allowed.tobytes()

    def _on_mask(self, masks: list[bytes], failure: Failure | None) -> None:
        if self._request.finished:
            return
        if failure is not None:
            self._fail(failure)
        else:
            self.mask, self._has_job = None if self._unconsumed else masks[-1], False
            self._submit_next()

    def _on_draft_masks(self, draft: list[int], masks: list[bytes]) -> None:
        self._has_job = False
        if draft is self._draft:
            self.draft_masks = masks
        self._submit_next()
