"""Follows a constraint byte by byte with the real llguidance, as an engine would."""

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

BYTES = LLTokenizer("byte")


def matcher_of(grammar):
    matcher = LLMatcher(BYTES, grammar, log_level=0, limits=LLParserLimits(step_lexer_fuel=10**6))
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(matcher, text):
    copy = matcher.deep_copy()
    copy.compute_bitmask()  # which refills the lexer's fuel
    return copy.consume_tokens(list(text.encode())) and copy.is_accepting()


def random_text(matcher, rng, max_bytes=400):
    """Returns a random match that favours closing brackets, or None if it is too long. A dead end fails."""
    copy, text = matcher.deep_copy(), bytearray()
    while len(text) < max_bytes:
        allowed = np.flatnonzero(np.frombuffer(copy.compute_logit_bias(), np.uint8)[:256]).tolist()
        assert not copy.is_error(), (bytes(text), copy.get_error()[:200])
        if copy.is_accepting() and (not allowed or rng.random() < 0.2):
            return text.decode()
        closers = [byte for byte in b'"]},' if byte in allowed]
        visible = [byte for byte in allowed if byte not in b" \t\r\n"]
        text.append(rng.choice(closers if closers and rng.random() < 0.4 else visible or allowed))
        assert copy.consume_token(text[-1])
    return None
