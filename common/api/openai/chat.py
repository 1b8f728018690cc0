"""`/v1/chat/completions`: translates a chat into a `Conversation`, and the answer into an assistant message.

`ChatBody` declares the request's fields. `ChatRequest` passes their `Conversation` to `conversation/turn.py`,
which applies the chat template and tokenises. `ChatChoice` formats the answer's reasoning, text and tool
calls, as a whole message or as the deltas of a stream.

`_prepare` in `common/api/routes.py` constructs the `ChatRequest`. The route then passes it to a
`RequestHandler`, which submits the prompt and calls back here to format the output.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from ...protocol.engine import MAX_TOP_LOGPROBS, Role, Scoring
from ..backend import ServedModel
from ..conversation.answer import AnswerReader
from ..conversation.messages import MAX_MESSAGES, Conversation
from ..conversation.parts import CallStart, Reasoning, Text
from ..errors import ApiError
from ..generation import TemplateVariables
from ..http.json_encoding import HOLE, json_list
from ..structured_output.fields import parse_structured_output
from ..text.output_processor import Finish, SampleOutput
from ..text.tokenizer import Tokenizer
from .base import Choice, OpenAiBody, OpenAiRequest
from .chat_messages import ChatMessage, ChatToolChoice, FunctionTool, translate_tool_choice


class ChatBody(OpenAiBody, kw_only=True):
    """The fields of a chat request. `OpenAiBody` has the sampling fields."""

    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    chat_template_kwargs: TemplateVariables | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    tools: list[FunctionTool] | None = None
    tool_choice: ChatToolChoice = "auto"
    parallel_tool_calls: bool = True

    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {
        **OpenAiBody.unsupported_field_defaults,
        "modalities": ["text"],
        "best_of": 1,
        "echo": False,
    }

    @property
    def needs_grammar_check(self) -> bool:
        return super().needs_grammar_check or bool(self.tools)

    def conversation(self) -> Conversation:
        return Conversation(
            messages=[each.translate(f"messages[{index}]") for index, each in enumerate(self.messages)],
            tools=[each.translate(f"tools[{index}]") for index, each in enumerate(self.tools or ())],
            tool_choice=translate_tool_choice(self.tool_choice, self.parallel_tool_calls),
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
            template_variables=self.chat_template_kwargs or {},
        )


class ChatRequest(OpenAiRequest):
    """A validated chat request, which always has exactly one prompt."""

    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel, role: Role | None) -> None:
        super().__init__(body, model, role)
        limit = body.token_limit
        if limit.value == 0:
            raise ApiError(400, f"`{limit.param}` is invalid: Expected `int` >= 1", limit.param)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        self._streams_reasoning = body.stream_reasoning
        self._add_conversation(
            body.conversation(),
            parse_structured_output(model.tokenizer, body, body.response_format),
            limit,
            scoring=Scoring(top=body.top_logprobs) if body.logprobs else None,
            separates_reasoning=body.separate_reasoning,
        )

    def _create_choice(self, output: SampleOutput) -> Choice:
        return ChatChoice(output, self.model.tokenizer, self._answer_reader(output), self._streams_reasoning)


class ChatChoice(Choice):
    """Formats one output as an assistant message."""

    def __init__(
        self, output: SampleOutput, tokenizer: Tokenizer, reader: AnswerReader, streams_reasoning: bool
    ) -> None:
        super().__init__(output)
        self._label = tokenizer.token_label
        self._reader = reader
        self._streams_reasoning = streams_reasoning
        self._has_logprobs = output.prompt.submit.sampling.scoring is not None
        self._unsent_reasoning = ""
        self._call_index = 0  # of the call that began last
        if reader.is_plain_text and not self._has_logprobs:
            self.text_only_delta = {"delta": {"content": HOLE}}

    def full_response(self, finish: Finish) -> dict[str, Any]:
        reasoning_text, content, calls = self._parse(0, end := len(self._output.tokens), is_last=True)
        message = {
            "role": "assistant",
            "content": None if calls and not content else content,
            "reasoning_content": reasoning_text or None,
            "tool_calls": calls or None,
        }
        return {"message": message, "logprobs": self._logprobs(0, end)}

    def delta(self, start: int, end: int, finish: Finish | None) -> dict[str, Any]:
        reasoning_text, content, calls = self._parse(start, end, is_last=finish is not None)
        if not self._streams_reasoning:  # the reasoning is held back until something follows it
            reasoning_text, self._unsent_reasoning = self._unsent_reasoning + reasoning_text, ""
            if not (content or calls or finish):
                reasoning_text, self._unsent_reasoning = "", reasoning_text
        delta: dict[str, Any] = {} if start else {"role": "assistant"}
        if reasoning_text:
            delta["reasoning_content"] = reasoning_text
        if calls:
            delta["tool_calls"] = calls
        if content or not (reasoning_text or calls):
            delta["content"] = content
        return {"delta": delta, "logprobs": self._logprobs(start, end)}

    def finish_reason(self, finish: Finish) -> str:
        return self._reader.finish_reason(finish)

    def _parse(self, start: int, end: int, *, is_last: bool) -> tuple[str, str, list[dict[str, Any]]]:
        """Returns the reasoning, the content and the `tool_calls` in the tokens from `start` to `end`.

        Only the first delta of a call has its id and name.
        """
        reasoning_text = content = ""
        calls: list[dict[str, Any]] = []
        for part in self._reader.read(start, end, is_last=is_last):
            if isinstance(part, Text):
                content += part.text
            elif isinstance(part, Reasoning):
                reasoning_text += part.text
            elif isinstance(part, CallStart):
                self._call_index, function = part.index, {"name": part.name, "arguments": ""}
                calls.append({"index": part.index, "id": part.id, "type": "function", "function": function})
            elif calls:
                calls[-1]["function"]["arguments"] += part.text
            else:
                calls.append({"index": self._call_index, "function": {"arguments": part.text}})
        self.reasoning_tokens = self._reader.reasoning_tokens
        return reasoning_text, content, calls

    def _logprobs(self, start: int, end: int) -> dict[str, Any] | None:
        if not self._has_logprobs:
            return None
        content = json_list(self._logprob_entries, start, end, self._output.prompt.values_per_token)
        return {"content": content, "refusal": None}

    def _logprob_entries(self, start: int, end: int) -> list[dict[str, Any]]:
        output = self._output
        return [
            self._logprob_entry(token, score.logprob)
            | {"top_logprobs": list(map(self._logprob_entry, score.top_tokens, score.top))}
            for token, score in zip(output.tokens[start:end], output.logprobs.rows(start, end), strict=True)
        ]

    def _logprob_entry(self, token: int, logprob: float) -> dict[str, Any]:
        text, data = self._label(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}
