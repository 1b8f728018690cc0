"""From a client's message to a request, and the reasons for which an engine cannot take one."""

from msgspec.structs import replace

from ..common.protocol.engine import MAX_PROMPT_LOGPROBS, Export, Failure, Submit
from .request import Request, sampling_of
from .scheduler.config import Limits


def request_of(submit: Submit, client: bytes, eos_token_ids: frozenset[int]) -> Request:
    sampling, sample, resumed = submit.sampling, 0, 0
    if submit.resume:
        sample, resumed = submit.resume.sample, submit.resume.output_length
        scoring = sampling.scoring and replace(sampling.scoring, prompt_from=None)
        sampling = replace(sampling_of(sampling, sample), scoring=scoring)
    if isinstance(submit.handoff, Export) or submit.embed:
        sampling = replace(sampling, max_new_tokens=resumed + 1)
    # Nothing can follow the end of a match.
    if sampling.grammar is not None and not eos_token_ids <= sampling.stop_token_ids:
        sampling = replace(sampling, stop_token_ids=sampling.stop_token_ids | eos_token_ids)
    return Request(
        submit.request_id,
        submit.prompt,
        sampling,
        client,
        submit.attempt,
        submit.embed,
        sample,
        submit.priority,
        resumed,
        rid=submit.rid,
        trace=submit.trace,
        is_paced=submit.paced,
        hash_seed=submit.hash_seed,
        adapter=submit.adapter,
    )


def objection(submit: Submit, request: Request, vocab_size: int, limits: Limits) -> Failure | None:
    if submit.omits_shared_fields:
        return Failure(503, "the worker lost touch with the request's sender, and has forgotten its batch")
    reason = _unknown_token(submit, vocab_size) or _excess(request, vocab_size, limits.context_length)
    if submit.adapter is not None and submit.adapter not in limits.adapters:
        reason = f"this worker has no adapter with the digest {submit.adapter!r}"
    sampling, has_grammar = submit.sampling, submit.sampling.grammar is not None
    if submit.embed and (submit.handoff or sampling.samples > 1 or sampling.scoring or has_grammar):
        reason = "an embedding takes no hand-off, samples, logprobs or grammar"
    if (resume := submit.resume) and (
        submit.embed
        or resume.sample >= sampling.samples
        or resume.output_length >= min(len(submit.prompt), sampling.max_new_tokens)
    ):
        reason = f"the request has no sample {resume.sample} to resume after {resume.output_length} tokens"
    return Failure(400, reason) if reason else None


def _unknown_token(submit: Submit, vocab_size: int) -> str | None:
    sampling = submit.sampling
    named = {
        "the prompt": submit.prompt,
        "stop_token_ids": sampling.stop_token_ids,
        "logit_bias": [token for token, _ in sampling.logit_bias],
        "the tokens to score": sampling.scoring.token_ids if sampling.scoring else (),
    }
    for name, tokens in named.items():
        if (token := max(tokens, default=0)) >= vocab_size:
            return f"the token id {token} is outside the vocabulary of {vocab_size}, in {name}"
    return None


def _excess(request: Request, vocab_size: int, limit: int) -> str | None:
    sampling, prompt = request.sampling, request.output_start
    wanted = 0 if request.embed else sampling.max_new_tokens
    if prompt + wanted > limit:
        return f"{prompt} prompt and {wanted} new tokens exceed this worker's limit of {limit}"
    if sampling.min_new_tokens and len(sampling.stop_token_ids) == vocab_size:
        return f"all {vocab_size} tokens are stop tokens, so min_new_tokens leaves none to sample"
    if sampling.scoring is not None:
        scored, each = request.prompt_length - request.next_scored, sampling.scoring.values
        if scored * each > MAX_PROMPT_LOGPROBS:
            return (
                f"{each} logprobs for each of {scored} prompt tokens exceed the limit of "
                f"{MAX_PROMPT_LOGPROBS}; ask for fewer, or start later in the prompt"
            )
    return None
