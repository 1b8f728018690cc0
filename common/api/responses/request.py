"""`POST /v1/responses`: builds the prompt of a request, and formats and stores its response object.

`load_body` in `routes.py` first reads the items that the body refers to from the response store.
`common/api/routes.py` then constructs the `ResponsesRequest`, and passes it to a `RequestHandler`.
"""

import asyncio
import time
from collections.abc import Sequence
from typing import NamedTuple, Self

import msgspec

from ...protocol.engine import Export, Role
from ..backend import ServedModel
from ..conversation.answer import AnswerReader
from ..conversation.messages import Conversation
from ..conversation.turn import count_prompt_tokens
from ..errors import ApiError
from ..generation import GenerationRequest
from ..http.json_decoding import encode_exactly
from ..http.json_encoding import DONE, VALUES_PER_SLICE, Slices, json_slices, to_json
from ..images.sources import ImageSource, find_images
from ..inputs.request import EventWriter
from ..inputs.sampling_params import FieldValue
from ..openai.token_details import TokenDetails
from ..structured_output.fields import StructuredOutput, at_most_one, parse_structured_output
from ..text.output_processor import SampleOutput
from .body import ResponsesBody, TextFormat
from .events import EventStream, encode_events, failure_events
from .ids import new_response_id
from .items import Item, ItemReference, parse_stored_items, translate_items
from .output import Json, OutputBuilder
from .store.responses import ResponseStore, StoredInput
from .truncation import truncate


class LoadedBody(NamedTuple):
    """A request's body, with the stored items that it refers to."""

    body: ResponsesBody
    stored: StoredInput
    store: ResponseStore
    history: Sequence[Item]
    own_items: Sequence[Item]  # the request's `input`, with each reference replaced by its item

    @classmethod
    def of(cls, body: ResponsesBody, stored: StoredInput, store: ResponseStore) -> Self:
        """Parses the stored items, which is slow if they are large."""
        history = parse_stored_items(stored.history, "previous_response_id") if stored.history else []
        referenced = iter(
            parse_stored_items(stored.referenced.values(), "input") if stored.referenced else ()
        )
        own_items = [next(referenced) if isinstance(item, ItemReference) else item for item in body.items]
        return cls(body, stored, store, history, own_items)

    def image_sources(self) -> list[ImageSource]:
        earlier = (each._replace(param="previous_response_id") for each in find_images(self.history, ""))
        return [*earlier, *find_images(self.own_items, "input")]

    def conversation(self, model: ServedModel) -> Conversation:
        """Returns the stored history followed by the request's own input, truncated if the request asks."""
        body, items = self.body, [(item, "previous_response_id") for item in self.history]
        items += ((item, f"input[{index}]") for index, item in enumerate(self.own_items))
        conversation = body.conversation(translate_items(items))
        if body.truncation == "auto":
            return truncate(conversation, model, body.max_output_tokens)
        return conversation


def count_input_tokens(loaded: LoadedBody, model: ServedModel) -> Json:
    """Answers `/v1/responses/input_tokens`."""
    num_tokens = count_prompt_tokens(loaded.conversation(model), model)
    return {"object": "response.input_tokens", "input_tokens": num_tokens}


class ResponsesRequest(GenerationRequest):
    """A validated Responses request, which always has one prompt and one sample."""

    def __init__(self, loaded: LoadedBody, model: ServedModel, role: Role | None) -> None:
        body = loaded.body
        super().__init__(body, model, role, "")
        self._input_items = loaded.stored.expand(list(map(to_json, body.items)))
        self._details = TokenDetails(tokenizer=model.tokenizer, num_top=body.num_top_logprobs)
        self._add_conversation(
            loaded.conversation(model),
            at_most_one(
                [StructuredOutput(body.text.constraint()), parse_structured_output(model.tokenizer, body)]
            ),
            FieldValue("max_output_tokens", body.max_output_tokens),
            scoring=self._details.scoring,
        )
        self.id = new_response_id()  # `rid` stays the prompt's id, by which `/abort_request` finds it
        is_prefill_half = isinstance(self.prompts[0].submit.handoff, Export)
        self._store = loaded.store if body.store and loaded.store.is_enabled and not is_prefill_half else None
        if self._store:
            self._store.check_size(self._input_items)
        self._responses_body = body
        self._initial_response = self._describe(body)

    def event_writer(self, output: SampleOutput) -> EventWriter:
        self._builder = self._create_builder(output)
        self._events = EventStream(self._builder, self._initial_response)
        return self._events.write

    async def before_end(self, outputs: Sequence[SampleOutput]) -> None:
        """Completes the response and stores it, so that a client which has seen its end can continue it."""
        (output,) = outputs
        assert output.finish
        if not self.stream:
            self._builder, end = self._create_builder(output), len(output.tokens)
            if end > VALUES_PER_SLICE:
                await asyncio.to_thread(self._builder.read, 0, end, output.finish)
            else:
                self._builder.read(0, end, output.finish)
        reason = output.finish.reason
        self._outcome: Json = {
            "status": "completed" if reason == "stop" else "incomplete",
            "completed_at": int(time.time()) if reason == "stop" else None,
            "incomplete_details": {"reason": "max_output_tokens"} if reason == "length" else None,
            "usage": _usage(output, self._builder.reader.reasoning_tokens),
        }
        if self._store:
            response = self._current_response(with_logprobs=False) | self._outcome
            await self._store.save(self.id, response, self._input_items)

    def full_response(self, outputs: Sequence[SampleOutput]) -> Slices:
        return json_slices(self._current_response(with_logprobs=True) | self._outcome)

    def final_events(self, outputs: Sequence[SampleOutput]) -> bytes | Slices:
        def encode() -> Slices:
            response = self._current_response(with_logprobs=True) | self._outcome
            last_event = {"type": f"response.{response['status']}", "response": response}
            yield from encode_events([last_event], self._events.sequence_numbers)
            yield DONE

        num_values = outputs[0].count_values(0, len(outputs[0].tokens))
        is_large = num_values > VALUES_PER_SLICE or self._events.repeats_large_request
        return encode() if is_large else b"".join(encode())

    def failure_events(self, error: ApiError) -> bytes:
        if self._builder.items and not self._builder.output.finish:
            self._builder.items[-1].status = "incomplete"
        response = self._current_response(with_logprobs=False)
        return failure_events(error, response, self._events.sequence_numbers)

    def _create_builder(self, output: SampleOutput) -> OutputBuilder:
        reader = AnswerReader(output)
        return OutputBuilder(self.id, self._responses_body, output, reader, self._details)

    def _current_response(self, *, with_logprobs: bool) -> Json:
        items = [item.full_object(with_logprobs=with_logprobs) for item in self._builder.items]
        return self._initial_response | {"output": items}

    def _describe(self, body: ResponsesBody) -> Json:
        """Returns the response object before its first token. Its large fields are encoded once, here."""
        sampling = self.prompts[0].submit.sampling
        from_request = {
            "instructions": body.instructions,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "text": {
                "format": body.text.format or TextFormat(),
                "verbosity": body.text.verbosity or "medium",
            },
            "metadata": body.metadata or {},
            "prompt_cache_key": body.prompt_cache_key,
            "safety_identifier": body.safety_identifier,
            "user": body.user,
        }
        return {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "incomplete_details": None,
            "error": None,
            "model": self.model_name,
            "output": [],
            "usage": None,
            "previous_response_id": body.previous_response_id,
            "store": self._store is not None,
            "background": False,
            "service_tier": "default",
            **{name: msgspec.Raw(encode_exactly(value)) for name, value in from_request.items()},
            "parallel_tool_calls": body.parallel_tool_calls,
            "reasoning": {
                "effort": body.reasoning.effort,
                "summary": body.reasoning.summary or body.reasoning.generate_summary,
            },
            "truncation": body.truncation,
            "max_output_tokens": body.max_output_tokens,
            "max_tool_calls": body.max_tool_calls,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "presence_penalty": body.presence_penalty,
            "frequency_penalty": body.frequency_penalty,
            "top_logprobs": body.top_logprobs,
        }


def _usage(output: SampleOutput, reasoning_tokens: int) -> Json:
    input_tokens, output_tokens = len(output.prompt.tokens), len(output.tokens)
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {
            "cached_tokens": output.prompt_output.cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
        "total_tokens": input_tokens + output_tokens,
    }
