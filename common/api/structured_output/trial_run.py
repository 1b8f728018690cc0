"""Runs a grammar on a small vocabulary of bytes, to find out whether an engine could generate under it.

The sandbox process calls this module, both to check whole grammars and while it converts a JSON schema.
"""

import functools
import random
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

_NUM_MASKS = 64  # the token masks that a check computes, shared among its grammars
# Random bytes seldom form words, and a pattern that counts words may become too complex only on those.
_PROSE = b"the committee published its extraordinarily long report on a day in spring " * 5
_PROSE_CPU_S = 0.6  # for all of the prose; a word limit can take 0.45 s to fail on a busy core


class _ByteVocabulary:
    """A small stand-in for the model's vocabulary, which would be too slow to load in every process.

    It has the added tokens at their real ids, then a token for each byte, EOS, and two long words. The words
    are never chosen. They make llguidance look as far ahead for a mask as it does with a real vocabulary.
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
def trial_tokenizer(added_token_ids: tuple[int, ...]) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_ByteVocabulary(added_token_ids)))


def _walk(matcher: LLMatcher, tokenizer: LLTokenizer, masks: int, preferred: bytes = b"") -> str | None:
    """Generates text under the grammar, and returns llguidance's error if computing a mask fails.

    It takes the next byte of `preferred` wherever the grammar allows that, and a random byte elsewhere.
    """
    rng, byte_tokens = random.Random(0), range(tokenizer.eos_token - 256, tokenizer.eos_token)
    upcoming = [byte_tokens[byte] for byte in reversed(preferred)]
    deadline_s = time.process_time() + _PROSE_CPU_S * max(masks / len(_PROSE), 0.5)
    for step in range(masks):
        mask = int.from_bytes(matcher.compute_bitmask(), "little") >> byte_tokens.start
        if matcher.is_error():
            if not matcher.get_error().startswith("NoExtension"):
                return matcher.get_error()
            return None if step else "no text matches it"  # a model may avoid a later dead end
        if preferred and time.process_time() > deadline_s:
            break
        if upcoming and mask >> upcoming[-1] - byte_tokens.start & 1:
            matcher.consume_token(upcoming.pop())
        elif allowed := [token for byte, token in enumerate(byte_tokens) if mask >> byte & 1]:
            matcher.consume_token(rng.choice(allowed))
        else:
            break
    return None


def generation_error(matcher: LLMatcher, tokenizer: LLTokenizer, num_grammars: int = 1) -> str | None:
    """Generates random bytes and then English prose, and returns llguidance's error if there is one.

    The `num_grammars` of one check share a number of masks.
    """
    error = _walk(matcher.deep_copy(), tokenizer, max(2, _NUM_MASKS // num_grammars))
    return error or _walk(matcher, tokenizer, len(_PROSE) // num_grammars, _PROSE)


@functools.cache
def trial_error(grammar: str) -> str | None:
    """Returns the `generation_error` of a grammar that names no added token."""
    tokenizer = trial_tokenizer(())
    return generation_error(LLMatcher(tokenizer, grammar, log_level=0), tokenizer)


def byte_matcher(grammar: str, limits: LLParserLimits | None = None) -> LLMatcher:
    """Returns a matcher in which the id of each token is its byte."""
    return LLMatcher(trial_tokenizer(()), grammar, log_level=0, limits=limits)
