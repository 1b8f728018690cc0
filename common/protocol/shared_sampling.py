"""Sends the large sampling fields that the prompts of a batch share only once to each engine.

A grammar may have 1 MiB and `logit_bias` 4,096 entries, and a batch may have 2,048 prompts. The API gives the
prompts that share such fields the same `Submit.shared_id`. The first of them to reach an engine carries the
fields, and later ones leave them out. The engine then also holds one copy for all of them.

Each end of a connection keeps the fields of the last `MAX_SHARED_IDS` ids that were sent in full. Both ends
see the same messages in the same order, so the sender knows what the engine holds without asking.
"""

from msgspec.structs import replace

from .engine import Sampling, Submit

MAX_SHARED_IDS = 32
_EMPTY = Sampling(1)


class SharedSamplingSender:
    """The client's end of one connection."""

    def __init__(self) -> None:
        self._sent_ids: dict[str, None] = {}

    def shorten(self, submit: Submit) -> Submit:
        """A retry carries the fields again, because an engine forgets them when it drops a silent client."""
        if submit.shared_id is None:
            return submit
        if submit.shared_id in self._sent_ids and not submit.attempt:
            return replace(_with_shared_fields(submit, _EMPTY), omits_shared_fields=True)
        self._sent_ids.pop(submit.shared_id, None)
        self._sent_ids[submit.shared_id] = None
        if len(self._sent_ids) > MAX_SHARED_IDS:
            del self._sent_ids[next(iter(self._sent_ids))]
        return submit


class SharedSamplingReceiver:
    """The engine's end of one connection."""

    def __init__(self) -> None:
        self._by_id: dict[str, Sampling] = {}

    def restore(self, submit: Submit) -> Submit:
        """Puts the shared fields back. If they are unknown, `omits_shared_fields` stays true."""
        if submit.shared_id is None:
            return submit
        if submit.omits_shared_fields:
            known = self._by_id.get(submit.shared_id)
            return replace(_with_shared_fields(submit, known), omits_shared_fields=False) if known else submit
        self._by_id.pop(submit.shared_id, None)
        self._by_id[submit.shared_id] = submit.sampling
        if len(self._by_id) > MAX_SHARED_IDS:
            del self._by_id[next(iter(self._by_id))]
        return submit


def _with_shared_fields(submit: Submit, source: Sampling) -> Submit:
    sampling = replace(
        submit.sampling,
        grammar=source.grammar,
        logit_bias=source.logit_bias,
        stop_token_ids=source.stop_token_ids,
    )
    return replace(submit, sampling=sampling)
