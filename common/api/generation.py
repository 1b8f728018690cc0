"""The request fields and the prompt building that the chat, completions, Responses and Messages APIs share.

Each API subclasses `GenerationBody` with its own fields, and `GenerationRequest` with its response format.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

from msgspec import Meta

from ..protocol.engine import Priority, Role
from ..protocol.images import PromptImage
from .backend import ServedModel
from .conversation.messages import Conversation
from .conversation.turn import prepare_turn
from .errors import ApiError
from .images.sources import ImageSource, RequestImages
from .inputs.bootstrap_fields import Hosts, Ports, Rooms, handoffs
from .inputs.prompt import TEMPLATED_PROMPT, CacheSalt, Rid, TokenizeOptions
from .inputs.request import ApiRequest, LoraPath
from .inputs.sampling_params import (
    FieldValue,
    Natural,
    SamplingFields,
    SamplingInputs,
    make_prompt,
    shared_fields,
)
from .structured_output.fields import StructuredOutput
from .text.stop_checker import SearchBudget

MAX_TEMPLATE_VARIABLES = 1024  # Jinja copies them all, which for a huge number pauses other streams

TemplateVariables = Annotated[dict[str, Any], Meta(max_length=MAX_TEMPLATE_VARIABLES)]


def reasoning_field_advice(off: str, effort: str) -> dict[str, str]:
    """Returns one API's `advice_for_fields` for the names under which other servers control reasoning."""
    advice = f"send `{off}` to turn reasoning off, or set `{effort}` to turn it on"
    return dict.fromkeys(("enable_thinking", "thinking", "think", "reasoning", "reasoning_effort"), advice)


class GenerationBody(SamplingFields, kw_only=True, dict=True):
    """The fields that all four APIs accept. Most are SGLang's extensions."""

    model: str | None = None
    stream: bool = False
    min_tokens: Natural = 0
    seed: int | None = None
    rid: Rid | None = None
    priority: Priority = 0
    cache_salt: CacheSalt | None = None
    lora_path: LoraPath = None
    bootstrap_host: Hosts = None
    bootstrap_port: Ports = None
    bootstrap_room: Rooms = None
    mm_processor_kwargs: dict[str, Any] | None = None  # vLLM's options for the image processor

    @cached_property
    def images(self) -> RequestImages:
        return RequestImages(self.mm_processor_kwargs or {})

    def image_sources(self) -> list[ImageSource]:
        """Returns the images that the route must load into `images`."""
        return []

    def either(self, first: str, second: str) -> FieldValue:
        """Returns the value of a field that has two names. Raises a 400 if both are given and differ."""
        one, other = getattr(self, first), getattr(self, second)
        if one is not None and other is not None and one != other:
            raise ApiError(400, f"`{first}` and `{second}` differ; give one", first)
        return FieldValue(first, one) if other is None else FieldValue(second, other)


class GenerationRequest(ApiRequest):
    """A request on one of the four APIs. A subclass's constructor adds either prompts or a conversation."""

    def __init__(self, body: GenerationBody, model: ServedModel, role: Role | None, id_prefix: str) -> None:
        super().__init__(body, model, role)
        self.id = body.rid or f"{id_prefix}{self.id}"
        self.stream = body.stream
        self._body = body
        self._role = role

    def _add_prompts(
        self,
        prompts: Sequence[list[int]],
        max_tokens: FieldValue,
        images: tuple[PromptImage, ...] = (),
        **more: Any,
    ) -> None:
        """Adds the tokenised prompts. `more` holds the route's own fields of `SamplingInputs`."""
        body, options = self._body, self.model.options
        inputs = SamplingInputs(
            fields=body,
            defaults=options.sampling_defaults,
            max_tokens=max_tokens,
            min_tokens=FieldValue("min_tokens", body.min_tokens),
            seed=body.either("seed", "sampling_seed"),
            budget=SearchBudget(),
            **more,
        )
        count = len(prompts)
        sides = handoffs(body, self._role, options.default_bootstrap_port, count, count * body.n)
        shared = shared_fields(self.model, inputs, count)
        for tokens, side in zip(prompts, sides, strict=True):
            self._add(make_prompt(self.model, inputs, shared, self.id, tokens, side, images), count)

    def _add_conversation(
        self,
        conversation: Conversation,
        structure: StructuredOutput,
        max_tokens: FieldValue,
        *,
        tokenize: TokenizeOptions = TEMPLATED_PROMPT,
        separates_reasoning: bool = True,
        **more: Any,
    ) -> None:
        """Adds the one prompt that asks for the conversation's next message. `_add_prompts` gets `more`."""
        turn = prepare_turn(
            conversation,
            self.model,
            structure,
            tokenize,
            max_tokens=max_tokens.value,
            separates_reasoning=separates_reasoning,
        )
        self._add_prompts(
            [turn.prompt.tokens],
            max_tokens,
            turn.prompt.images,
            default_max_tokens=None,
            grammar=turn.grammar,
            kept_tokens=turn.kept_tokens,
            parsers=turn.parsers,
            end_of_turn=turn.end_of_turn,
            **more,
        )
