"""`/v1/chat/completions`: turns a conversation into one prompt, and the output into an assistant message.

`ChatBody` declares the request's fields. `ChatRequest` renders the messages and tools with the model's chat
template, tokenises the result, and builds a grammar if the request has structured output or forces a tool
call. `ChatChoice` splits the generated text into reasoning, content and tool calls, for a whole response or
for the deltas of a stream.

`_prepare` in `common/api/routes.py` constructs the `ChatRequest`. The route then passes it to a
`RequestHandler`, which submits the prompt and calls back here to format the output.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

from msgspec import Meta

from ...protocol.engine import MAX_TOP_LOGPROBS, Role, Scoring
from ..backend import ServedModel
from ..errors import ApiError
from ..http.json_encoding import HOLE, json_list
from ..inputs.prompt import prompt_tokens
from ..parsers.reasoning import ReasoningSection, ReasoningSplitter
from ..parsers.tool_calls import CallDelta, merge_deltas
from ..structured_output.fields import parse_structured_output
from ..structured_output.grammar import Constraint, build_grammar
from ..text.output_processor import Finish, SampleOutput
from ..text.tokenizer import Tokenizer
from ..tool_formats.base import ToolFormat
from ..tool_formats.constraint import NamedTool, Tool, tool_constraint
from ..tool_formats.registry import DEFAULT_TOOL_FORMAT
from .base import Choice, OpenAiBody, OpenAiRequest
from .chat_messages import (
    FunctionTool,
    Message,
    ToolChoice,
    offered_tools,
    reasoning_format_of,
    template_message,
    tool_format_of,
)

MAX_MESSAGES = 16_384
MAX_TEMPLATE_VARIABLES = 1024  # Jinja copies them all, which for a huge number pauses other streams


class ChatBody(OpenAiBody, kw_only=True):
    """The fields of a chat request. `OpenAiBody` has the sampling fields."""

    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    chat_template_kwargs: Annotated[dict[str, Any], Meta(max_length=MAX_TEMPLATE_VARIABLES)] | None = None
    reasoning_effort: str | None = None
    continue_final_message: bool = False
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    tools: list[FunctionTool] | None = None
    tool_choice: ToolChoice = "auto"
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


class ChatRequest(OpenAiRequest):
    """A validated chat request, which always has exactly one prompt."""

    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ServedModel, role: Role | None) -> None:
        super().__init__(body, model, role)
        limit = body.either("max_tokens", "max_completion_tokens")
        if limit.value == 0:
            raise ApiError(400, f"`{limit.param}` is invalid: Expected `int` >= 1", limit.param)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs` to be true", "top_logprobs")

        # Structured output and forced tool calls become one constraint on the output.
        added_tokens = model.tokenizer.added_tokens
        structure = parse_structured_output(model.tokenizer, body, body.response_format)
        tools = offered_tools(body.tools or [], body.tool_choice)
        tool_format = tool_format_of(model, body.tool_choice) if tools else None
        constraint = _tool_constraint(
            body, tool_format or DEFAULT_TOOL_FORMAT, structure.constraint, added_tokens
        )

        messages = [template_message(each, f"messages[{index}]") for index, each in enumerate(body.messages)]
        # As in SGLang, only a final message from the assistant can be continued.
        continues = body.continue_final_message and messages[-1]["role"] == "assistant"
        text = model.tokenizer.render_chat(
            messages,
            template=model.options.chat_template,
            tools=tools or None,
            continue_final_message=continues,
            variables=_template_variables(body, model),
        )

        # The template may already have opened or closed the reasoning section, which the parser must know.
        reasoning_format, reasoning = reasoning_format_of(model), None
        if reasoning_format:
            reasoning = reasoning_format.section_after(text, messages[-1]["content"] if continues else "")
        # The parsers look for markers such as `<think>`, so those special tokens must stay in the text.
        markers = [marker for each in (tool_format, reasoning_format) if each for marker in each.markers]
        marker_tokens = {added_tokens[marker] for marker in markers if marker in added_tokens}

        self._add_prompts(
            [prompt_tokens(model, text, "messages", add_special_tokens=False)],
            default_max_tokens=None,
            scoring=Scoring(top=body.top_logprobs) if body.logprobs else None,
            grammar=constraint and build_grammar(constraint, reasoning, added_tokens),
            kept_tokens=structure.kept_tokens | marker_tokens,
        )
        names = [tool["function"]["name"] for tool in tools]
        self._parsers = ParserSettings(
            reasoning, body.separate_reasoning, body.stream_reasoning, tool_format, names
        )

    def _create_choice(self, output: SampleOutput) -> Choice:
        return ChatChoice(output, self.model.tokenizer, self._parsers)


class ParserSettings(NamedTuple):
    """How the outputs of one request are split into reasoning, content and tool calls."""

    reasoning: ReasoningSection | None
    separates_reasoning: bool
    streams_reasoning: bool
    tool_format: ToolFormat | None
    tool_names: list[str]


class ChatChoice(Choice):
    """Formats one output as an assistant message.

    A whole message goes through the same incremental parsers as a stream, so the two cannot differ.
    """

    def __init__(self, output: SampleOutput, tokenizer: Tokenizer, settings: ParserSettings) -> None:
        super().__init__(output)
        self._label = tokenizer.token_label
        self._settings = settings
        self._has_logprobs = output.prompt.submit.sampling.scoring is not None
        self._reasoning_parser = ReasoningSplitter(settings.reasoning) if settings.reasoning else None
        self._tool_parser = settings.tool_format and settings.tool_format.parser(settings.tool_names)
        self._unsent_reasoning = ""
        if not (self._has_logprobs or self._reasoning_parser or self._tool_parser):
            self.text_only_delta = {"delta": {"content": HOLE}}

    def full_response(self, finish: Finish) -> dict[str, Any]:
        reasoning_text, content, calls = self._parse(0, end := len(self._output.tokens), is_last=True)
        message = {
            "role": "assistant",
            "content": None if calls and not content else content,
            "reasoning_content": reasoning_text or None,
            "tool_calls": list(map(_tool_call_json, calls)) or None,
        }
        return {"message": message, "logprobs": self._logprobs(0, end)}

    def delta(self, start: int, end: int, finish: Finish | None) -> dict[str, Any]:
        reasoning_text, content, calls = self._parse(start, end, is_last=finish is not None)
        if not self._settings.streams_reasoning:  # the reasoning is held back until something follows it
            reasoning_text, self._unsent_reasoning = self._unsent_reasoning + reasoning_text, ""
            if not (content or calls or finish):
                reasoning_text, self._unsent_reasoning = "", reasoning_text
        delta: dict[str, Any] = {} if start else {"role": "assistant"}
        if reasoning_text:
            delta["reasoning_content"] = reasoning_text
        if calls:
            delta["tool_calls"] = list(map(_tool_call_json, calls))
        if content or not (reasoning_text or calls):
            delta["content"] = content
        return {"delta": delta, "logprobs": self._logprobs(start, end)}

    def finish_reason(self, finish: Finish) -> str:
        has_calls = self._tool_parser and self._tool_parser.num_calls
        return "tool_calls" if has_calls and finish.reason == "stop" else finish.reason

    def _parse(self, start: int, end: int, *, is_last: bool) -> tuple[str, str, list[CallDelta]]:
        """Returns the reasoning, the content and the tool calls in the tokens from `start` to `end`."""
        pieces = self._output.pieces[start:end]
        reasoning_text, content = "", "".join(pieces)
        if parser := self._reasoning_parser:
            splits = [*map(parser.add, pieces), parser.finish() if is_last else ("", "")]
            self.reasoning_tokens = parser.reasoning_tokens
            if self._settings.separates_reasoning:
                reasoning_text, content = map("".join, zip(*splits, strict=True))
        if not self._tool_parser:
            return reasoning_text, content, []
        parts = self._tool_parser.add(content) + (self._tool_parser.finish() if is_last else [])
        calls = merge_deltas(part for part in parts if isinstance(part, CallDelta))
        content = "".join(part for part in parts if isinstance(part, str))
        return reasoning_text, content, [call for call in calls if isinstance(call, CallDelta)]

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


def _tool_call_json(delta: CallDelta) -> dict[str, Any]:
    """Formats a tool call or a part of one. Only a call's first part has its id and name."""
    if delta.id is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"index": delta.index, "id": delta.id, "type": "function", "function": function}


def _tool_constraint(
    body: ChatBody, tool_format: ToolFormat, otherwise: Constraint | None, added_tokens: Mapping[str, int]
) -> Constraint | None:
    """Returns the constraint that `tools` and `tool_choice` impose, combined with the `otherwise` one."""
    functions = (tool.function for tool in body.tools or ())
    choice = body.tool_choice
    return tool_constraint(
        tool_format,
        [Tool(each.name, each.parameters, bool(each.strict)) for each in functions],
        choice if isinstance(choice, str) else NamedTool(choice.function.name),
        added_tokens,
        parallel=body.parallel_tool_calls,
        otherwise=otherwise,
    )


def _template_variables(body: ChatBody, model: ServedModel) -> dict[str, Any]:
    """Returns the extra variables for the chat template. Raises a 400 for a reserved name."""
    variables = body.chat_template_kwargs or {}
    if reserved := min(variables.keys() & model.tokenizer.reserved_variables, default=None):
        param = f"chat_template_kwargs.{reserved}"
        raise ApiError(400, f"`{param}` is not supported: the chat template reserves that name", param)
    effort = {} if body.reasoning_effort is None else {"reasoning_effort": body.reasoning_effort}
    return effort | variables
