"""Whether what prefill has sampled answers the request that decode was given."""

from ..engine.request import Request
from ..transfer.protocol import Done


def misfit(done: Done, request: Request, vocab_size: int) -> str | None:
    """The two sides get their requests separately, so nothing else shows that they differ."""
    samples, scoring = request.sampling.samples, request.sampling.scoring
    counts = {
        "first tokens": (len(done.first_tokens), samples),
        "logprobs of first tokens": (len(done.logprobs), samples if scoring else 0),
        "prompt logprobs": (len(done.prompt_logprobs), request.prompt_length - request.next_scored),
    }
    if scoring and done.logprobs:
        counts["top logprobs"] = len(done.logprobs[0].top), min(scoring.top, vocab_size)
        counts["logprobs of named tokens"] = len(done.logprobs[0].of_token_ids), len(scoring.token_ids)
    for name, (sent, wanted) in counts.items():
        if sent != wanted:
            return f"the requests differ: prefill sent {sent} {name}, and decode was asked for {wanted}"
    mask = request.constraint and request.constraint.mask
    for token in done.first_tokens:
        if token >= vocab_size:
            return f"the first token {token} is outside the vocabulary of {vocab_size}"
        if mask and not mask[token // 8] >> token % 8 & 1:
            return f"the requests differ: decode's grammar does not allow prefill's first token {token}"
    return None
