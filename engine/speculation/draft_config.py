"""Derives the draft model's configuration for the loader, and checks that it suits the target model."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ...common.config.engine import EngineSettings
from ...common.distributed.ranks import Ranks
from ...common.errors import SetupError
from ..loader.hub import model_folder
from ..loader.rank_config import RankConfig, build_rank_config
from ..loader.tokenizer_ids import plain_vocabulary
from ..models.source import read_model
from .draft_lengths import MAX_DRAFT_MODEL_REQUESTS

_CHUNK_TOKENS = {"cuda": 512, "cpu": 64}  # the draft model's prefill between two decode steps


def build_draft_config(model: RankConfig, cache_folder: Path) -> RankConfig | None:
    """Returns the draft model's configuration, or None if the worker has no draft model."""
    settings, device = model.settings, model.device
    if (path := settings.speculative_draft_model_path) is None or settings.uses_draft_head:
        return None
    with draft_model_errors(path):
        _check_vocabularies(settings.model_path, model.source.config.vocab_size, path)
        draft = build_rank_config(_draft_settings(settings, path, device), Ranks(), device, cache_folder)
        if not (draft.has_lm_head or draft.lacks_weights):
            raise SetupError("its checkpoint has no LM head; choose a model that generates")
        if draft.kv_specs.state:
            raise SetupError(
                "it has recurrent (linear attention) layers, which a draft model may not have; "
                "choose a model with only attention layers"
            )
        return draft


@contextmanager
def draft_model_errors(path: str) -> Iterator[None]:
    """Adds the draft model's path to a `SetupError`, which would seem to be about the target model."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"cannot use the draft model {path!r}: {error}") from None


def _draft_settings(settings: EngineSettings, path: str, device: torch.device) -> EngineSettings:
    """Returns the draft model's engine settings.

    The draft model runs unsharded on rank 0, so its head count need not be divisible by the TP size.
    """
    return EngineSettings(
        model_path=path,
        load_format=settings.load_format,
        language_model_only=True,
        device=settings.device,
        dtype=settings.dtype,
        page_size=settings.page_size,
        max_total_tokens=settings.max_total_tokens,
        max_running_requests=min(MAX_DRAFT_MODEL_REQUESTS, settings.max_running_requests),
        chunked_prefill_size=_CHUNK_TOKENS[device.type],
        disable_radix_cache=settings.disable_radix_cache,
        disable_cuda_graph=settings.disable_cuda_graph,
        cpu_threads=settings.cpu_threads,
    )


def _check_vocabularies(model: str, size: int, draft: str) -> None:
    """Raises `SetupError` unless both models give ordinary tokens the same ids.

    Models of one family pad their vocabularies differently, and may add special tokens of their own.
    """
    draft_size = read_model(model_folder(draft, with_weights=False)).config.vocab_size
    tokens, draft_tokens = plain_vocabulary(model), plain_vocabulary(draft)
    if not (tokens and draft_tokens):
        reason = size != draft_size and f"it has {draft_size} tokens and the model has {size}"
    elif odd := next((text for text, token in tokens.items() if draft_tokens.get(text) != token), None):
        reason = f"its id for {odd!r} is {draft_tokens.get(odd)} and the model's is {tokens[odd]}"
    else:
        reason = draft_size < min(size, len(tokens)) and f"it embeds {draft_size} of the {len(tokens)} tokens"
    if reason:
        raise SetupError(f"its vocabulary does not fit: {reason}; choose one with the model's tokenizer")
