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
    """Removes the shared fields that the engine already has. `EngineClient` has one for each connection."""

    def __init__(self) -> None:
        self._sent_ids: dict[str, Sampling] = {}  # only the keys matter here

    def shorten(self, submit: Submit) -> Submit:
        """Returns the message to send. A retry is sent in full, because an engine that has dropped a silent
        client has forgotten the fields.
        """
        if submit.shared_id is None:
            return submit
        if submit.shared_id in self._sent_ids and not submit.attempt:
            return replace(_with_shared_fields(submit, _EMPTY), omits_shared_fields=True)
        _remember(self._sent_ids, submit.shared_id, _EMPTY)
        return submit


class SharedSamplingReceiver:
    """Restores the shared fields in the engine, which has one receiver for each client."""

    def __init__(self) -> None:
        self._by_id: dict[str, Sampling] = {}

    def restore(self, submit: Submit) -> Submit:
        """Puts the shared fields back. If they are unknown, `omits_shared_fields` stays true."""
        if submit.shared_id is None:
            return submit
        if submit.omits_shared_fields:
            known = self._by_id.get(submit.shared_id)
            return replace(_with_shared_fields(submit, known), omits_shared_fields=False) if known else submit
        _remember(self._by_id, submit.shared_id, submit.sampling)
        return submit


def _remember(recent: dict[str, Sampling], shared_id: str, sampling: Sampling) -> None:
    """Adds an id as the newest, and evicts the oldest. Both ends use it, so they evict the same ids."""
    recent.pop(shared_id, None)
    recent[shared_id] = sampling
    if len(recent) > MAX_SHARED_IDS:
        del recent[next(iter(recent))]


def _with_shared_fields(submit: Submit, source: Sampling) -> Submit:
    sampling = replace(
        submit.sampling,
        grammar=source.grammar,
        logit_bias=source.logit_bias,
        stop_token_ids=source.stop_token_ids,
    )
    return replace(submit, sampling=sampling)
