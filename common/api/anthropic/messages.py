"""`/v1/messages` and `/v1/messages/count_tokens`: builds the prompt, and writes the reply's outer object.

`common/api/routes.py` constructs a `MessagesRequest` from a `MessagesBody`, and passes it to a
`RequestHandler`, which submits the prompt and calls back here to format the output.
"""

from collections.abc import Sequence
from typing import Any

from ...protocol.engine import Role
from ..backend import ServedModel
from ..conversation.answer import AnswerReader
from ..conversation.turn import count_prompt_tokens
from ..errors import MESSAGES_PATH, ApiError
from ..generation import GenerationRequest
from ..http.json_encoding import Slices, event, to_json
from ..inputs.request import EventWriter
from ..inputs.sampling_params import FieldValue
from ..structured_output.fields import StructuredOutput, at_most_one, parse_structured_output
from ..structured_output.grammar import json_schema_constraint
from ..text.output_processor import Finish, SampleOutput
from .body import CountTokensBody, MessagesBody
from .output_blocks import Content, typed_event


def count_tokens(body: CountTokensBody, model: ServedModel) -> dict[str, int]:
    return {"input_tokens": count_prompt_tokens(body.conversation(), model)}


class MessagesRequest(GenerationRequest):
    """A validated Messages request, which has one prompt and one output."""

    def __init__(self, body: MessagesBody, model: ServedModel, role: Role | None) -> None:
        super().__init__(body, model, role, "msg_")
        self._max_tokens = body.max_tokens
        self._omits_reasoning = body.thinking is not None and body.thinking.display == "omitted"
        # Agents ask for tens of thousands of tokens however long the prompt is, so the limit must shrink.
        self._add_conversation(
            body.conversation(),
            _structured_output(body, model),
            FieldValue("max_tokens", body.max_tokens, shrinks_to_fit=True),
        )

    def full_response(self, outputs: Sequence[SampleOutput]) -> Slices:
        (output,) = outputs
        assert output.finish
        reader, content = AnswerReader(output), Content(self._omits_reasoning)
        content.add(reader.read(0, len(output.tokens), is_last=True))
        message = self._message([block.whole() for block in content.blocks], _final_usage(output, reader))
        yield to_json(message | self._stop_fields(output, output.finish, content))

    def event_writer(self, output: SampleOutput) -> EventWriter:
        reader, content = AnswerReader(output), Content(self._omits_reasoning)

        def write(start: int, end: int, finish: Finish | None) -> bytes:
            events = content.add(reader.read(start, end, is_last=finish is not None))
            if not start:
                events = typed_event("message_start", message=self._message([], _usage(output, 0))) + events
            if finish:
                delta, usage = self._stop_fields(output, finish, content), _final_usage(output, reader)
                events += content.stop() + typed_event("message_delta", delta=delta, usage=usage)
            return events

        return write

    def final_events(self, outputs: Sequence[SampleOutput]) -> bytes:
        return typed_event("message_stop")

    def failure_events(self, error: ApiError) -> bytes:
        return event(error.body(MESSAGES_PATH), "error")

    def _message(self, content: list[dict[str, Any]], usage: dict[str, Any]) -> dict[str, Any]:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _stop_fields(self, output: SampleOutput, finish: Finish, content: Content) -> dict[str, str | None]:
        """Returns why the answer ended. Only `tool_use` tells a client to run the calls."""
        inputs, sequence = content.tool_inputs, None
        if finish.reason != "stop":
            available = self.model.context_length - len(output.prompt.tokens)
            fills_context = available <= len(output.tokens) < self._max_tokens
            reason = "model_context_window_exceeded" if fills_context else "max_tokens"
        elif isinstance(finish.matched, str):
            reason, sequence = "stop_sequence", finish.matched
        elif not all(each.is_valid for each in inputs):
            reason = "schema_enforcement_failed"
        else:
            reason = "tool_use" if inputs else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _structured_output(body: MessagesBody, model: ServedModel) -> StructuredOutput:
    """Returns the request's one constraint, from Anthropic's fields or from an extension such as `regex`."""
    formats = {"output_config.format": body.output_config.format, "output_format": body.output_format}
    schemas = (
        StructuredOutput(json_schema_constraint(given.schema, f"{param}.schema"))
        for param, given in formats.items()
        if given
    )
    return at_most_one([parse_structured_output(model.tokenizer, body), *schemas])


def _usage(output: SampleOutput, output_tokens: int) -> dict[str, Any]:
    """Returns a `usage` object. Unlike OpenAI's `prompt_tokens`, `input_tokens` leaves out cached tokens."""
    cached = output.prompt_output.cached_tokens
    return {
        "input_tokens": len(output.prompt.tokens) - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }


def _final_usage(output: SampleOutput, reader: AnswerReader) -> dict[str, Any]:
    details = {"thinking_tokens": reader.reasoning_tokens}
    return _usage(output, len(output.tokens)) | {"output_tokens_details": details}
