"""`/v1/chat/completions`: translates a chat into a `Conversation`, and the answer into an assistant message.

`ChatBody` declares the request's fields. `ChatRequest` passes their `Conversation` to `conversation/turn.py`,
which applies the chat template and tokenises. `ChatChoice` formats the answer's reasoning, text and tool
calls, as a whole message or as the deltas of a stream.

`_prepare` in `common/api/routes.py` constructs the `ChatRequest`. The route then passes it to a
`RequestHandler`, which submits the prompt and calls back here to format the output.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from msgspec import Meta

from ...protocol.engine import Role
from ..backend import ServedModel
from ..conversation.answer import AnswerReader
from ..conversation.formats import model_formats
from ..conversation.messages import MAX_MESSAGES, Conversation
from ..conversation.parts import CallStart, Reasoning, Text
from ..errors import ApiError
from ..generation import TemplateVariables, reasoning_field_advice
from ..http.body import Fields
from ..http.json_encoding import HOLE
from ..images.sources import ImageSource, find_images, without_markers
from ..inputs.sampling_params import FieldValue, Natural
from ..text.output_processor import Finish, SampleOutput
from .base import Choice, NumTopLogprobs, OpenAiBody, OpenAiRequest
from .chat_messages import ChatMessage, translate_messages
from .chat_tools import ChatToolChoice, FunctionTool, translate_tool_choice
from .token_details import TokenDetails

ChatMessages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


class ReasoningOptions(Fields):
    """The `reasoning` object of OpenRouter and SGLang."""

    effort: str | None = None
    enabled: bool | None = None
    exclude: bool = False
    max_tokens: Natural | None = None

    without_effect: ClassVar[frozenset[str]] = frozenset({"summary"})  # a reply has the whole reasoning


class ThinkingOptions(Fields):
    """The `thinking` object of DeepSeek, GLM and SGLang."""

    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    effort: str | None = None
    budget_tokens: Natural | None = None


class ChatBody(OpenAiBody, kw_only=True):
    """The fields of a chat request. `OpenAiBody` has the sampling fields."""

    messages: ChatMessages
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    chat_template_kwargs: TemplateVariables | None = None
    verbosity: str | None = None
    documents: list[dict[str, str]] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    echo: bool = False
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions | None = None
    thinking: ThinkingOptions | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1)] = -1  # -1 sets no limit
    include_reasoning: bool = True
    separate_reasoning: bool = True
    stream_reasoning: bool = True
    tools: list[FunctionTool] | None = None
    tool_choice: ChatToolChoice = "auto"
    parallel_tool_calls: bool = True

    unsupported_field_defaults: ClassVar[Mapping[str, object]] = {
        **OpenAiBody.unsupported_field_defaults,
        "modalities": ["text"],
        "best_of": 1,
    }
    absent_if_empty: ClassVar[frozenset[str]] = OpenAiBody.absent_if_empty | {
        *("verbosity", "documents", "reasoning", "thinking")
    }
    advice_for_fields: ClassVar[Mapping[str, str]] = reasoning_field_advice(
        '"reasoning_effort": "none"', "reasoning_effort"
    )

    @property
    def needs_grammar_check(self) -> bool:
        return super().needs_grammar_check or bool(self.tools) or self.reasoning_budget.value is not None

    @property
    def reasoning_budget(self) -> FieldValue:
        """The most tokens of reasoning, from the first of its three fields that is given."""
        if self.thinking_token_budget >= 0:
            return FieldValue("thinking_token_budget", self.thinking_token_budget)
        if self.thinking and self.thinking.budget_tokens is not None:
            return FieldValue("thinking.budget_tokens", self.thinking.budget_tokens)
        return FieldValue("reasoning.max_tokens", self.reasoning.max_tokens if self.reasoning else None)

    def image_sources(self) -> list[ImageSource]:
        return list(find_images(self.messages, "messages"))

    def conversation(self) -> Conversation:
        reasoning, thinking = self.reasoning or ReasoningOptions(), self.thinking
        variables: dict[str, Any] = {"verbosity": self.verbosity} if self.verbosity else {}
        is_on = thinking.type != "disabled" if thinking else reasoning.enabled
        efforts = {
            "thinking.effort": thinking.effort if thinking else None,
            "reasoning.effort": reasoning.effort,
            "reasoning_effort": self.reasoning_effort,
        }
        effort_param = next((param for param, effort in efforts.items() if effort), "reasoning_effort")
        return Conversation(
            messages=translate_messages(self.messages),
            tools=[each.translate(f"tools[{index}]") for index, each in enumerate(self.tools or ())],
            tool_choice=translate_tool_choice(self.tool_choice, self.parallel_tool_calls),
            thinking=is_on,
            reasoning_effort=efforts[effort_param] or None,
            effort_param=effort_param,
            reasoning_budget=self.reasoning_budget.value,
            continue_final_message=self.continue_final_message or self.messages[-1].prefix,
            add_generation_prompt=self.add_generation_prompt,
            template_variables=variables | (self.chat_template_kwargs or {}),
            documents=self.documents or (),
            images=self.images,
        )


class MessageStyle(NamedTuple):
    """What a request's assistant messages show besides the answer's text and calls."""

    echoed_text: str  # precedes the content
    shows_reasoning: bool
    streams_reasoning: bool


class ChatRequest(OpenAiRequest):
    """A validated chat request, which always has exactly one prompt."""

    id_prefix = "chatcmpl"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_one_prompt = True

    def __init__(self, body: ChatBody, model: ServedModel, role: Role | None) -> None:
        super().__init__(body, model, role, body.top_logprobs if body.logprobs else None)
        limit = body.token_limit
        if limit.value == 0:
            raise ApiError(400, f"`{limit.param}` is invalid: Expected `int` >= 1", limit.param)
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        conversation = body.conversation()
        if conversation.reasoning_budget and conversation.budget_within(limit.value, model.context_length):
            _check_budget_is_enforceable(model, body.reasoning_budget.param)
        last_message = conversation.messages[-1]
        is_echoed = body.echo and last_message.role == "assistant"
        self._style = MessageStyle(
            echoed_text=without_markers(last_message.text) if is_echoed else "",
            shows_reasoning=body.include_reasoning and not (body.reasoning and body.reasoning.exclude),
            streams_reasoning=body.stream_reasoning,
        )
        self._add_conversation(
            conversation,
            body.structured_output(model),
            limit,
            tokenize=body.tokenize_options(adds_special_tokens_by_default=False),
            separates_reasoning=body.separate_reasoning or not self._style.shows_reasoning,
            **self._sampling_inputs(body),
        )

    def _create_choice(self, output: SampleOutput) -> Choice:
        return ChatChoice(output, self._details, AnswerReader(output), self._style)


def _check_budget_is_enforceable(model: ServedModel, param: str) -> None:
    """Only chat refuses such a budget. The Messages API cannot, since its clients must always send one."""
    reasoning_format = model_formats(model).reasoning
    if reasoning_format and not reasoning_format.can_enforce_budget(model.tokenizer.added_tokens):
        raise ApiError(400, f"`{param}` is not supported with this model's reasoning format", param)


class ChatChoice(Choice):
    """Formats one output as an assistant message."""

    def __init__(
        self, output: SampleOutput, details: TokenDetails, reader: AnswerReader, style: MessageStyle
    ) -> None:
        super().__init__(output)
        self._details = details
        self._reader = reader
        self._style = style
        self._has_logprobs = details.num_top is not None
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
        if reasoning_text:
            message["reasoning"] = reasoning_text  # vLLM's name for it
        return {"message": message, "logprobs": self._logprobs(0, end)}

    def delta(self, start: int, end: int, finish: Finish | None) -> dict[str, Any]:
        reasoning_text, content, calls = self._parse(start, end, is_last=finish is not None)
        if not self._style.streams_reasoning:  # the reasoning is held back until something follows it
            reasoning_text, self._unsent_reasoning = self._unsent_reasoning + reasoning_text, ""
            if not (content or calls or finish):
                reasoning_text, self._unsent_reasoning = "", reasoning_text
        delta: dict[str, Any] = {} if start else {"role": "assistant"}
        if reasoning_text:
            delta["reasoning_content"] = delta["reasoning"] = reasoning_text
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
        reasoning_text, content = "", "" if start else self._style.echoed_text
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
        return reasoning_text if self._style.shows_reasoning else "", content, calls

    def _logprobs(self, start: int, end: int) -> dict[str, Any] | None:
        if not self._has_logprobs:
            return None
        return {"content": self._details.message_logprobs(self._output, start, end), "refusal": None}
